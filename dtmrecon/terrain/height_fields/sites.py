"""The interpolation sites of a height field: the mean of each cell's points, with its slope.

All lengths, including heights, are in cells, and the raster's nodes have integer coordinates. A
slope is that of the weighted least-squares plane through the nearest sites. A site at the distance
d has the weight 1 − d² / R², where R is the distance to the farthest. The weight vanishes at R, so
the result does not depend on how ties there are broken.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors

# One row per site: x, y, z, any color channels, and then the four columns below.
Sites: TypeAlias = Floats
# The gradient of the site's plane, the distance over which it holds, and the plane's RMS residual.
SLOPE_X, SLOPE_Y, SLOPE_RADIUS, ROUGHNESS = range(-4, 0)

# A site and one ring of neighbors.
SLOPE_NEIGHBOR_COUNT = 9
# In standard deviations of the neighbors' xy positions along their minor axis.
SLOPE_RADIUS_IN_DEVIATIONS = 3.0
# A ridge penalty, relative to the xy variance. It gives collinear sites no slope across their line.
RIDGE_FRACTION = 1e-12
# Two cell indices within this distance of the median fit in one int64. Only outliers lie farther.
MAX_CELL_OFFSET = 2**30


class SlopeFit(NamedTuple):
    """The weighted least-squares plane z(x, y) of each group of points."""

    slopes: Floats  # shape (group_count, 2): ∂z/∂x and ∂z/∂y
    minor_deviations: Floats  # the standard deviation of xy along its minor axis
    residual_variances: Floats  # the weighted mean of the squared residuals


def compute_cell_indices(points: Points, cell_size: float = 1.0) -> Floats:
    """Compute each point's cell (i, j), as floats, on a grid of `cell_size` raster cells."""
    return np.floor((points[:, :2] + 0.5) / cell_size)


def label_cells(points: Points, cell_size: float = 1.0) -> Indices:
    """Number the occupied cells from 0, and return the label of each point's cell."""
    cells = compute_cell_indices(points, cell_size)
    if len(cells):
        cells -= np.floor(np.median(cells[:: 1 + len(cells) // 1000], axis=0))
    i, j = cells.clip(-MAX_CELL_OFFSET, MAX_CELL_OFFSET).astype(np.int64).T
    return np.unique(4 * MAX_CELL_OFFSET * i + j, return_inverse=True)[1]


def average_per_cell(points: Floats, cell_size: float = 1.0) -> Floats:
    """Average the rows in each occupied cell, which reduces noise and preserves planes."""
    labels = label_cells(points, cell_size)
    sums = np.column_stack([np.bincount(labels, column) for column in points.T])
    return sums / np.bincount(labels)[:, None]


def make_flat_sites(points: Floats) -> Sites:
    """Convert rows of x, y, z and any colors to sites whose four plane columns are 0."""
    return np.pad(points, ((0, 0), (0, -SLOPE_X)))


def fit_sites(points: Floats, search_radius: float) -> Sites:
    """Convert rows of x, y, z and any colors to sites with fitted slopes.

    A site with fewer than `SLOPE_NEIGHBOR_COUNT` sites within `search_radius` remains flat.
    """
    sites = make_flat_sites(points)
    if len(points) < SLOPE_NEIGHBOR_COUNT:
        return sites
    tree = build_kdtree(points[:, :2])
    sorted_points = points[tree.order, :3]

    def fit_block(block: slice, neighbors: Neighbors) -> None:
        has_neighbors = neighbors.indices[:, 0] >= 0
        fit = fit_slopes(
            sorted_points[neighbors.indices[has_neighbors]],
            compute_taper_weights(neighbors.squared_distances[has_neighbors]),
        )
        site_indices = tree.order[block][has_neighbors]
        sites[site_indices, SLOPE_X:] = np.column_stack(
            [
                fit.slopes,
                SLOPE_RADIUS_IN_DEVIATIONS * fit.minor_deviations,
                np.sqrt(fit.residual_variances),
            ]
        )

    map_neighbors(fit_block, tree, tree.points, SLOPE_NEIGHBOR_COUNT, max_distance=search_radius)
    return sites


def compute_taper_weights(squared_distances: Floats) -> Floats:
    """Compute 1 − d² / R² for rows of squared distances d² that start with the largest, R²."""
    return 1 - squared_distances / squared_distances[:, :1]


def fit_slopes(groups: Floats, weights: Floats) -> SlopeFit:
    """Fit a plane to each group of points by weighted least squares in z.

    `groups` has shape (group_count, k, 3), and `weights` has shape (group_count, k).
    """
    weights = (weights / weights.sum(axis=1, keepdims=True))[:, None]
    offsets = groups - groups[:, :1]
    offsets -= weights @ offsets
    (xx, xy, xz), (_, yy, yz), (_, _, zz) = (weights * offsets.mT @ offsets).transpose(1, 2, 0)
    minor_variances = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)
    ridge = RIDGE_FRACTION * (xx + yy + RIDGE_FRACTION)
    xx, yy = xx + ridge, yy + ridge
    gx, gy = np.array([yy * xz - xy * yz, xx * yz - xy * xz]) / (xx * yy - xy * xy)
    residual_variances = (zz - gx * xz - gy * yz).clip(0)
    return SlopeFit(np.column_stack([gx, gy]), np.sqrt(minor_variances.clip(0)), residual_variances)
