"""Distances, deviations and volumes between two surfaces or clouds."""
