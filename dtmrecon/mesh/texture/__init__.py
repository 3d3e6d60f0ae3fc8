"""Texture atlases and color baking."""
