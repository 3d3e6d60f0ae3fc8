"""The steps that commands are composed of.

A step reads its settings from `run.config`, calls the algorithms, and returns a typed result. It
reports to the user through `run.record_metrics` and `logging`, and never reads a metric back.
"""
