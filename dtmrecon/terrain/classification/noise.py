"""Detection of pits below the ground, and of isolated points high above it.

A rough ground candidate is a pit if no ground at its own height supports it, and

    median(dᵢ) > MIN_PIT_DEPTH + PIT_DEPTH_IN_MADS · MAD(dᵢ),

where dᵢ is its depth below the tangent plane of neighbor i, and MAD is the median absolute
deviation. High noise is found by its distance to the measure (DTM). Lengths are in meters.
"""

from __future__ import annotations

import logging

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.dtm.distance import DTM
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.terrain.classification.lowest_points import find_lowest_per_cell
from dtmrecon.terrain.classification.tangent_planes import (
    GroundPlanes,
    find_xy_neighbors,
    fit_ground_planes,
)

logger = logging.getLogger(__name__)

# Cells of 1, 4, 8 and 16 m. A cluster of low noise shows only in cells wider than itself.
PIT_LEVELS = (0, 2, 3, 4)
MIN_PIT_DEPTH = 1.0
PIT_DEPTH_IN_MADS = 4.0
# A point whose tangent plane has more inliers may be on the floor of a shaft or a courtyard.
MAX_PIT_INLIER_FRACTION = 0.5
# Ground that is seen through foliage or between roofs has neighbors at a similar height. They are
# sought among the lowest points of this many cells, of at least this level.
SUPPORT_CELL_COUNT, MIN_SUPPORT_LEVEL = 32, 2
# Two such neighbors could agree by chance.
MIN_SUPPORT_COUNT = 3
# Closer neighbors may belong to the same cluster of noise.
MIN_SUPPORT_DISTANCE_IN_CELLS = 1.3
# Heights are similar within this tolerance plus this slope times the distance.
SUPPORT_HEIGHT_TOLERANCE, SUPPORT_SLOPE_TOLERANCE = 0.4, 0.03
# An isolated point below this height may be a sparse survey's only return from a tree.
MIN_HIGH_NOISE_HEIGHT = 25.0
# Wires and tree crowns have a smaller DTM than this, with k counting the point and three neighbors.
MIN_HIGH_NOISE_DTM, HIGH_NOISE_NEIGHBOR_COUNT = 7.0, 4
# One neighbor beyond this distance puts the DTM above that threshold, wherever it lies.
HIGH_NOISE_INFLUENCE_RADIUS = MIN_HIGH_NOISE_DTM * HIGH_NOISE_NEIGHBOR_COUNT**0.5
POINTS_PER_BLOCK = 20_000


def find_pits(planes: GroundPlanes, neighbor_indices: Indices) -> Mask:
    """Mark the ground candidates that are low noise, given the results of `fit_ground_planes`."""
    points, is_pit = planes.points, np.zeros(len(neighbor_indices), bool)
    for level in PIT_LEVELS:
        indices = np.flatnonzero(~is_pit)
        lowest_indices, cell_labels = find_lowest_per_cell(
            points[indices], max(level, MIN_SUPPORT_LEVEL)
        )
        cell_minima = points[indices[lowest_indices]]
        level_planes, neighbors = (
            fit_ground_planes(cell_minima) if level else (planes, neighbor_indices)
        )
        if level:  # test only the cells whose lowest point is deep enough
            is_deep_cell = _compute_excess_depths(cell_minima, level_planes, neighbors)[0] > 0
            indices, neighbors = (
                indices[is_deep_cell[cell_labels]],
                neighbors[cell_labels[is_deep_cell[cell_labels]]],
            )
        is_rough = planes.inlier_fractions[indices] < MAX_PIT_INLIER_FRACTION
        excess_depths, gradients = _compute_excess_depths(
            points[indices[is_rough]], level_planes, neighbors[is_rough]
        )
        indices, is_deep = indices[is_rough][excess_depths > 0], excess_depths > 0
        min_distance = MIN_SUPPORT_DISTANCE_IN_CELLS * 2 ** max(level, MIN_SUPPORT_LEVEL)
        is_pit[indices] = (
            _count_support(points[indices], gradients[is_deep], cell_minima, min_distance)
            < MIN_SUPPORT_COUNT
        )
    logger.info(
        "Excluded %d candidates as pits: over %g m below their neighbors' planes, with fewer than "
        "%d neighbors at a similar height",
        np.count_nonzero(is_pit),
        MIN_PIT_DEPTH,
        MIN_SUPPORT_COUNT,
    )
    return is_pit


def find_high_noise(points: Points, heights: Floats) -> Mask:
    """Mark birds, haze and spurious returns, given each point's height above the ground."""
    is_noise, high_points = (
        heights > MIN_HIGH_NOISE_HEIGHT,
        points[heights > MIN_HIGH_NOISE_HEIGHT - HIGH_NOISE_INFLUENCE_RADIUS],
    )
    if is_noise.any() and len(high_points) >= HIGH_NOISE_NEIGHBOR_COUNT:
        is_noise[is_noise] = (
            DTM(high_points, k=HIGH_NOISE_NEIGHBOR_COUNT)(points[is_noise]) > MIN_HIGH_NOISE_DTM
        )
    return is_noise


def _compute_excess_depths(
    points: Points, planes: GroundPlanes, neighbor_indices: Indices
) -> tuple[Floats, Floats]:
    """Return each point's depth beyond the pit threshold, and its neighbors' median gradient."""
    excess_depths, gradients = np.empty(len(points)), np.empty((len(points), 2))

    def process_block(block: slice) -> None:
        neighbors = planes.select(neighbor_indices[block])
        offsets = points[block, None] - neighbors.points
        depths = np.einsum("nkx,nkx->nk", offsets[..., :2], neighbors.gradients) - offsets[..., 2]
        medians = _compute_medians(depths)
        excess_depths[block] = (
            medians
            - MIN_PIT_DEPTH
            - PIT_DEPTH_IN_MADS * _compute_medians(abs(depths - medians[:, None]))
        )
        gradients[block] = _compute_medians(neighbors.gradients)

    map_rows(process_block, len(points), block_size=POINTS_PER_BLOCK)
    return excess_depths, gradients


def _compute_medians(values: Floats) -> Floats:
    """Compute upper medians along axis 1, which is so short that sorting beats selection."""
    return np.sort(values, axis=1)[:, values.shape[1] // 2]


def _count_support(
    points: Points, gradients: Floats, cell_minima: Points, min_distance: float
) -> Indices:
    """Count the nearby `cell_minima` beyond `min_distance` that lie on each point's plane."""
    offsets = (
        cell_minima[find_xy_neighbors(cell_minima, points, SUPPORT_CELL_COUNT)] - points[:, None]
    )
    distances = np.hypot(offsets[..., 0], offsets[..., 1])
    residuals = abs(offsets[..., 2] - np.einsum("nkx,nx->nk", offsets[..., :2], gradients))
    return (
        (distances > min_distance)
        & (residuals < SUPPORT_HEIGHT_TOLERANCE + SUPPORT_SLOPE_TOLERANCE * distances)
    ).sum(axis=1)
