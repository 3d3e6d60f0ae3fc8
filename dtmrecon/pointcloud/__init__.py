"""From raw points to oriented samples: scale, outliers, orientation, noise and denoising."""
