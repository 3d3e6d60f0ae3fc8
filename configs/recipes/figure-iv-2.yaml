# Figure IV.2 of Chazal, Cohen-Steiner and Mérigot: a mechanical part with 10% outliers, and a
# level set of its distance to a measure.
#
#   dtmrecon reconstruct sample_data/part.ply -c configs/recipes/figure-iv-2.yaml -o walls.ply
#
# The result is two closed walls, one on each side of the part's surface. Add `-k 1` for the plain
# distance function, which puts a closed component around every outlier.
load:
  count: 72000
outliers:
  fraction: 0.1
  kind: uniform
field:
  k: 20
  resolution: 256
surface:
  kind: offset
  # In millimeters: above d on the surface, and below half the thinnest wall.
  eta: 3.2
