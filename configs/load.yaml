# Input loading.
load:
  # The coordinate columns: names, numbers or all. null: x, y and z.
  columns: null
  # The property or column with each point's weight. null: equal weights, or the opacity of
  # splats.
  weights: null
  # Keep the points in [xmin, ymin, zmin, xmax, ymax, zmax], or in [xmin, ymin, xmax, ymax]
  # at any height. null: keep all.
  crop: null
  # Keep the points of these classes, such as [2, 6], or all. null: all but the noise (7 and
  # 18) and the withheld points of LAS.
  classes: null
  # The sensor position: one [x, y, z], or a list with one per input. null: read from the
  # files, or estimated from the points.
  viewpoints: null
  # Estimate no sensor position from the points.
  no_sensor_search: false
  # Number of points to sample from a mesh, uniform by area.
  count: 100000
  # Seed for sampling a mesh or splats, and for the bootstrap.
  seed: 0
