"""Out-of-core processing of large clouds, in tiles with halos, on one machine or a cluster."""
