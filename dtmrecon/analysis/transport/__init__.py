"""Wasserstein distances and the stability theorem."""
