"""Parsing and formatting of numeric text."""
