"""GeoTIFF elevation rasters."""
