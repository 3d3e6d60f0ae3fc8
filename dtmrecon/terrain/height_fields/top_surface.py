"""The surface seen from above: the top layer of each cell, without outliers, spikes and pits.

A point is an outlier if its distance to the measure (DTM), the RMS distance to its k nearest
points, is much larger than on a surface or in a tree crown (Chazal, Cohen-Steiner and Mérigot,
"Geometric Inference for Probability Measures", 2011). Returns from water are equally sparse, and
differ from haze by being coplanar. Lengths are in cells.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Mask, Points
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors
from dtmrecon.terrain.height_fields.sites import (
    average_per_cell,
    compute_taper_weights,
    fit_slopes,
    label_cells,
)

# Enough that a few birds together still have a large DTM.
DTM_NEIGHBOR_COUNT = 12
# Four times the DTM on open ground, which is √(k / 2π) spacings.
DTM_THRESHOLD_IN_SPACINGS = 5.5
# Branches and wires have a DTM of up to this, however dense the survey is.
MIN_DTM_THRESHOLD_IN_METERS = 1.5
# Sparse points are coplanar if their plane's RMS residual is at most this fraction of their DTM.
MAX_RESIDUAL_FRACTION = 0.03
# Points this far below the highest one of their cell are noisy samples of the same surface.
LAYER_THICKNESS_IN_METERS = 0.5
# Enough to surround a pit even where a fifth of the pulses pass through the crown.
PIT_NEIGHBOR_COUNT = 20
# Higher points beyond this radius surround a clearing or a courtyard, not a pit.
PIT_RADIUS_IN_SPACINGS = 3.0
# A pit has more than this fraction of higher neighbors. An alley over 2 spacings wide has less.
MIN_HIGHER_FRACTION = 0.5
# The largest angular gap between the higher neighbors of a pit. It is below half a turn, which is
# the gap at a straight edge up to rounding.
MAX_GAP_IN_TURNS = 0.45


def extract_top_points(
    points: Floats, *, spacing: float, cells_per_meter: float, search_radius: float
) -> Floats:
    """Reduce a survey to at most one point per cell on its top surface.

    Parameters
    ----------
    points : rows of x, y, z and any color channels. The result has the same columns.
    spacing : of the pulses, in cells
    search_radius : limits each neighbor search, so that the result depends only on nearby points
    """
    layer_thickness = LAYER_THICKNESS_IN_METERS * cells_per_meter
    max_dtm = max(
        DTM_THRESHOLD_IN_SPACINGS * spacing, MIN_DTM_THRESHOLD_IN_METERS * cells_per_meter
    )
    is_outlier = _find_outliers(points[:, :3], max_dtm, search_radius)
    top_points = _average_top_layers(points[~is_outlier], min(spacing, 1), layer_thickness)
    is_defect = _find_spikes_and_pits(top_points[:, :3], spacing, layer_thickness, search_radius)
    return _average_top_layers(top_points[~is_defect], 1, layer_thickness)


def _find_outliers(points: Points, max_dtm: float, search_radius: float) -> Mask:
    """Mark the points whose DTM exceeds `max_dtm`, unless they lie on a plane flatter than 45°."""
    is_outlier = np.ones(len(points), bool)
    if len(points) < DTM_NEIGHBOR_COUNT:
        return is_outlier
    tree = build_kdtree(points)

    def classify_block(block: slice, neighbors: Neighbors) -> None:
        squared_dtm, has_neighbors = (
            neighbors.squared_distances.mean(axis=1),
            neighbors.indices[:, 0] >= 0,
        )
        is_sparse = squared_dtm > max_dtm**2
        fit = fit_slopes(
            tree.points[neighbors.indices[is_sparse]],
            compute_taper_weights(neighbors.squared_distances[is_sparse]),
        )
        has_low_slope = np.hypot(*fit.slopes.T) < 1
        is_sparse[is_sparse] = ~has_low_slope | (
            fit.residual_variances > MAX_RESIDUAL_FRACTION**2 * squared_dtm[is_sparse]
        )
        is_outlier[tree.order[block]] = is_sparse | ~has_neighbors

    map_neighbors(classify_block, tree, tree.points, DTM_NEIGHBOR_COUNT, max_distance=search_radius)
    return is_outlier


def _average_top_layers(points: Floats, cell_size: float, thickness: float) -> Floats:
    """Average the top `thickness` of each cell. Noise would bias the highest point alone upward."""
    labels, max_heights = label_cells(points, cell_size), np.full(len(points), -np.inf)
    np.maximum.at(max_heights, labels, points[:, 2])
    return average_per_cell(points[points[:, 2] >= max_heights[labels] - thickness], cell_size)


def _find_spikes_and_pits(
    points: Points, spacing: float, thickness: float, search_radius: float
) -> Mask:
    """Mark the spikes and the pits.

    A spike lies above or below all its neighbors by more than their range plus `thickness`. A pit
    has mostly higher neighbors and, unlike the foot of a wall, is inside their convex hull in xy.
    """
    is_defect = np.zeros(len(points), bool)
    if len(points) < PIT_NEIGHBOR_COUNT:
        return is_defect
    tree = build_kdtree(points[:, :2])
    heights = points[tree.order, 2]

    def classify_block(block: slice, neighbors: Neighbors) -> None:
        indices, squared_distances = neighbors
        is_neighbor = (squared_distances > 0) & (squared_distances < squared_distances[:, :1])
        rises = np.where(is_neighbor, heights[indices] - heights[block, None], np.nan)
        min_rises, max_rises = np.fmin.reduce(rises, axis=1), np.fmax.reduce(rises, axis=1)
        is_spike = np.maximum(min_rises, -max_rises) > thickness + max_rises - min_rises
        is_close = is_neighbor & (squared_distances < (PIT_RADIUS_IN_SPACINGS * spacing) ** 2)
        is_higher = is_close & (rises > thickness)
        is_pit = is_higher.sum(axis=1) > MIN_HIGHER_FRACTION * is_close.sum(axis=1)
        offsets = tree.points[indices[is_pit]] - tree.points[block][is_pit, None]
        is_pit[is_pit] = _is_origin_surrounded(offsets, is_higher[is_pit])
        is_defect[tree.order[block]] = is_spike | is_pit

    map_neighbors(classify_block, tree, tree.points, PIT_NEIGHBOR_COUNT, max_distance=search_radius)
    return is_defect


def _is_origin_surrounded(offsets: Floats, mask: Mask) -> Mask:
    """Test whether each row's `offsets` in `mask` leave no angular gap of `MAX_GAP_IN_TURNS`."""
    turns = np.where(mask, np.arctan2(offsets[..., 1], offsets[..., 0]) / (2 * np.pi), np.nan)
    turns.sort(axis=1)
    gaps = np.diff(np.fmin(turns, turns[:, :1] + 1), append=turns[:, :1] + 1)
    return gaps.max(axis=1) < MAX_GAP_IN_TURNS
