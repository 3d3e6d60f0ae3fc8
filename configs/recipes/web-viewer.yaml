# A Z-up scan as a simplified mesh that is upright in a glTF viewer.
#
#   dtmrecon reconstruct scan.laz -c configs/recipes/web-viewer.yaml -o scan.glb
surface:
  min_part: 0.01
  max_faces: 100000
export:
  up: z
  # A scan with no colors gets no texture.
  texture: 2048
