"""The tiled version of each stage, for a cloud that is stored on disk."""
