"""Spatial data structures: the k-d tree, neighbor graphs, local planes and winding numbers."""
