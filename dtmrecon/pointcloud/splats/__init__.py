"""Conversion of Gaussian splats to a point cloud, by ray casting."""
