"""Sensor localization, and the analysis of range images and lines of sight."""
