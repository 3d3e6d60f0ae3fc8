"""Outlier classification: by density, by the winding number, and by a mixture model."""
