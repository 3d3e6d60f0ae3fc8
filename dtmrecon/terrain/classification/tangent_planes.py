"""Robust tangent planes at the points of a height field. Lengths are in meters.

The plane through a point has the gradient g that minimizes

    Σ ρ(Δz − g · Δ) / (1 + |Δ|²)

over its neighbors in xy, whose offsets are Δ in xy and Δz in height. It is solved by iteratively
reweighted least squares. The loss ρ is redescending, so a plane fits one side of a wall only.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.jit import kernel
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import map_neighbors

# Two rings of neighbors, and the point itself.
NEIGHBOR_COUNT = 13
# The residual at which a neighbor at distance 0 has the Cauchy weight ½.
RESIDUAL_SCALE = 0.45
# The squared scale grows by this fraction per square meter of |Δ|², to allow for curvature.
SCALE_GROWTH_RATE = 0.1
# Keeps a plane horizontal in the directions that its neighbors do not constrain.
RIDGE_PENALTY = 0.1
# The iterations with Cauchy weights come first, then those with Geman-McClure weights.
CAUCHY_ITERATIONS, GEMAN_MCCLURE_ITERATIONS = 2, 2


class GroundPlanes(NamedTuple):
    """A non-vertical plane through each of a set of points."""

    points: Points  # shape (point_count, 3)
    gradients: Floats  # shape (point_count, 2): ∂z/∂x and ∂z/∂y
    inlier_fractions: Floats  # shape (point_count,): the soft fraction of neighbors on the plane

    def select(self, indices: Indices) -> GroundPlanes:
        """Return the planes at `indices`, which may have any shape."""
        return GroundPlanes(*(values.take(indices, axis=0) for values in self))


def map_xy_neighbors(
    function: Callable[[slice, Indices], object], points: Points, queries: Points, k: int
) -> None:
    """Call `function` with each block of queries and the indices of their `k` nearest points in xy.

    The farthest neighbor comes first. The search is fastest with queries in spatial order.
    """
    if not len(points):
        return
    # The k-d tree is fastest in three dimensions, so z is zeroed instead of dropped.
    tree = build_kdtree(points * (1, 1, 0))
    order = tree.order.astype(np.int32)
    map_neighbors(
        lambda block, neighbors: function(block, order[neighbors.indices]),
        tree,
        queries * (1, 1, 0),
        k,
    )


def find_xy_neighbors(points: Points, queries: Points, k: int) -> Indices:
    """Find each query's nearest points in xy, shape (query_count, min(k, point_count))."""
    neighbor_indices = np.empty((len(queries), min(k, len(points))), np.int32)
    map_xy_neighbors(neighbor_indices.__setitem__, points, queries, k)
    return neighbor_indices


def fit_ground_planes(points: Points) -> tuple[GroundPlanes, Indices]:
    """Fit the tangent plane at each point.

    Returns
    -------
    planes : one per point
    neighbor_indices : shape (point_count, min(NEIGHBOR_COUNT, point_count)), the points that each
        plane was fitted to. They include the point itself, and the farthest comes first.
    """
    planes = GroundPlanes(points, np.empty((len(points), 2)), np.empty(len(points)))
    neighbor_indices = np.empty((len(points), min(NEIGHBOR_COUNT, len(points))), np.int32)

    def fit_block(block: slice, indices: Indices) -> None:
        neighbor_indices[block] = indices
        _fit_gradients(points, indices, *(values[block] for values in planes))

    map_xy_neighbors(fit_block, points, points, NEIGHBOR_COUNT)
    return planes, neighbor_indices


@kernel
def _fit_gradients(
    points: Points, neighbors: Indices, centers: Points, gradients: Floats, inlier_fractions: Floats
) -> None:
    offsets = np.empty((3, neighbors.shape[1]))
    for point in range(len(neighbors)):
        for column in range(neighbors.shape[1]):
            for axis in range(3):
                offsets[axis, column] = (
                    points[neighbors[point, column], axis] - centers[point, axis]
                )
        gx = gy = inlier_sum = 0.0
        for iteration in range(CAUCHY_ITERATIONS + GEMAN_MCCLURE_ITERATIONS):
            # inlier_sum starts at -1 to exclude the point itself.
            xx, yy, xy, xz, yz, inlier_sum = RIDGE_PENALTY, RIDGE_PENALTY, 0.0, 0.0, 0.0, -1.0
            for column in range(neighbors.shape[1]):
                x, y, z = offsets[0, column], offsets[1, column], offsets[2, column]
                squared_scale = RESIDUAL_SCALE**2 * (1 + SCALE_GROWTH_RATE * (x * x + y * y))
                cauchy = squared_scale / (squared_scale + (z - gx * x - gy * y) ** 2)
                weight = (cauchy if iteration < CAUCHY_ITERATIONS else cauchy**2) / (
                    1 + x * x + y * y
                )
                xx, xy, yy = xx + weight * x * x, xy + weight * x * y, yy + weight * y * y
                xz, yz, inlier_sum = xz + weight * x * z, yz + weight * y * z, inlier_sum + cauchy
            determinant = xx * yy - xy * xy
            gx, gy = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
        gradients[point, 0], gradients[point, 1] = gx, gy
        inlier_fractions[point] = inlier_sum / (NEIGHBOR_COUNT - 1)
