"""Mean-shift clustering of points and colors."""
