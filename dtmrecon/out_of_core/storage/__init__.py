"""On-disk storage of points, samples and point labels in a scratch directory."""
