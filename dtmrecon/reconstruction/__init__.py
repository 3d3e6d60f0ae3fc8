"""Surface reconstruction from oriented samples (see `surface.py`), and the offset surface."""
