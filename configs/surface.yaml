# Surface extraction and postprocessing.
surface:
  # closed: watertight, through the data. open: ends where the data ends. offset: the level
  # set d = eta. terrain: the bare earth, as a height field. top: roofs and canopy, as a
  # height field. auto: offset if eta is given, and otherwise closed or open, per component.
  kind: auto
  # The level of the offset surface, in the input's units. null: chosen from the data.
  eta: null
  # Standard deviation of the points about the surface, in the input's units. null: chosen
  # from the data.
  noise: null
  # Above 1 the surface is smoother; below 1 it keeps more detail.
  smoothing: 1.0
  # auto closes a component whose gaps are narrower than this fraction of its diagonal.
  max_gap: 0.15
  # Reverse the orientation of the mesh and its normals.
  flip: false
  # Keep only the connected component with the largest area.
  largest: false
  # Drop components with less than this fraction of the largest one's area.
  min_part: 0.0
  # Simplify to at most this many triangles. null: no limit.
  max_faces: null
  # Simplify while the Hausdorff distance to the original stays within this, in the input's
  # units. null: only max_faces applies.
  max_error: null
  # Fill the holes that are up to this wide, in the input's units. null: no filling.
  fill_holes: null
