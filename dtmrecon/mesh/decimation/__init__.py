"""Mesh simplification."""
