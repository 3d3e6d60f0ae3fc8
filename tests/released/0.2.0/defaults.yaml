# Reading the input.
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
  # Where the sensor stood: one [x, y, z], or a list with one for each input. null: read
  # from the files, or found from the points.
  viewpoints: null
  # Points to draw from a mesh, uniform by area.
  count: 100000
  # Seed for drawing points from a mesh or splats, and for the bootstrap.
  seed: 0

# Spoiling the cloud on purpose, for experiments.
outliers:
  # Add outliers until they are this share of the cloud.
  fraction: 0.0
  # uniform: spread evenly through the box. clumps: in dense blobs.
  kind: uniform
  # How far the box reaches past the cloud, as a share of its longest side.
  margin: 0.1
  # How many clumps there are.
  clumps: 12
  # Standard deviation of a clump, as a share of the cloud's longest side.
  clump_size: 0.02
  # Standard deviation of the Gaussian noise added to each coordinate, in the input's units.
  noise: 0.0
  # Seed for the outliers and the noise.
  seed: 0

# The distance to the measure, and its grid.
field:
  # The mass parameter, as a share of the whole cloud. Give m0 or k. null: chosen from the
  # data.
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

# The mesh.
surface:
  # closed: watertight, through the data. open: a sheet that ends where the data ends.
  # offset: the level set d = eta. terrain: the bare earth, with one height a place. top:
  # the same for roofs and canopy. auto: offset if eta is given, and otherwise closed or
  # open, part by part.
  kind: auto
  # The level of the offset surface, in the input's units. null: chosen from the data.
  eta: null
  # Standard deviation of the points about the surface, in the input's units. null: chosen
  # from the data.
  noise: null
  # Above 1 the surface is smoother; below 1 it keeps more detail.
  smoothing: 1.0
  # auto closes a part whose gaps are narrower than this share of its diagonal.
  max_gap: 0.15
  # Turn the surface and its normals inside out.
  flip: false
  # Keep only the part with the largest area.
  largest: false
  # Drop the parts with less than this share of the largest part's area.
  min_part: 0.0
  # Simplify to at most this many triangles. null: no limit.
  max_faces: null
  # Simplify as far as the two meshes stay within this distance of each other, in the
  # input's units. null: only as far as max_faces asks.
  max_error: null
  # Close the holes that are up to this wide, in the input's units. null: leave them.
  fill_holes: null

# Writing the result.
export:
  # Write PLY and STL as text.
  ascii: false
  # The input's upward axis, which GLB stands upright: x, y, z, -x, -y or -z.
  up: y
  # Bake the input's colours into an image this many pixels wide, for GLB and OBJ. null:
  # colour the vertices.
  texture: null
  # Move the mesh to the origin and report the shift, as STL may need.
  recenter: false
