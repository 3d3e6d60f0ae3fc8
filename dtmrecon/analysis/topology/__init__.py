"""Persistent homology of the DTM's sublevel sets, and its confidence bands."""
