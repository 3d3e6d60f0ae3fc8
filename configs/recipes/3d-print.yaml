# One watertight solid at the origin, as slicers require.
#
#   dtmrecon reconstruct scan.ply -c configs/recipes/3d-print.yaml -o scan.stl
#
# To keep only the triangles that the printer can resolve, add `--max-error` with about a quarter of
# its layer height, in the scan's units.
surface:
  kind: closed
  # The inner wall of a hollow object is a smaller component, so this also fills the object.
  largest: true
  max_faces: 500000
export:
  recenter: true
