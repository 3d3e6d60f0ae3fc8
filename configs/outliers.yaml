# Synthetic noise and outliers, for experiments.
outliers:
  # Add outliers until they are this fraction of the cloud.
  fraction: 0.0
  # uniform: uniform in an enclosing box. clumps: in Gaussian clumps.
  kind: uniform
  # The box's margin around the cloud, as a fraction of its longest side.
  margin: 0.1
  # Number of clumps.
  clumps: 12
  # Standard deviation of a clump, as a fraction of the cloud's longest side.
  clump_size: 0.02
  # Standard deviation of the Gaussian noise added to each coordinate, in the input's units.
  noise: 0.0
  # Seed for the outliers and the noise.
  seed: 0
