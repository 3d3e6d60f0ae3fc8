"""Normal orientation: from priors, from a dipole field, and by propagation."""
