"""Triangle mesh processing: connectivity, statistics, queries, repair, decimation and textures."""
