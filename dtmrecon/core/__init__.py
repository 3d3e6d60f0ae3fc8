"""Geometry containers, array types, errors and coordinate reference systems."""
