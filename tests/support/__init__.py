"""Shapes, files and assertions that several test modules share."""
