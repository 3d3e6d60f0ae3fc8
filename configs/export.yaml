# Output writing.
export:
  # Write PLY and STL as text.
  ascii: false
  # The input's up axis, which the ground faces and GLB rotates to +y: x, y, z, -x, -y or
  # -z.
  up: y
  # Bake the input's colors into an image this many pixels wide, for GLB and OBJ. null:
  # vertex colors.
  texture: null
  # Translate the mesh to the origin and report the shift; STL may need it.
  recenter: false
