"""The Stanford polygon format (PLY)."""
