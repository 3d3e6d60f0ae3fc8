"""Interpolation of terrain and top surfaces on a raster."""
