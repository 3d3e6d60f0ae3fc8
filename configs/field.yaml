# The distance to the measure, and its grid.
field:
  # The mass parameter, as a fraction of the whole cloud. Give m0 or k. null: chosen from
  # the data.
  m0: null
  # The mass parameter, as a count of points.
  k: null
  # The exponent of the mean distance, for fields and offset surfaces.
  q: 2.0
  # Nodes along the grid's longest side. Give resolution or voxel_size. null: chosen from
  # the data.
  resolution: null
  # The spacing of the grid's nodes, in the input's units.
  voxel_size: null
