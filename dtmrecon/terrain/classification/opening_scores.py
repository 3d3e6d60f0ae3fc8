"""Evidence for objects from a sequence of morphological openings. Lengths are in meters.

The opening O(r) is the surface that a horizontal disk of radius r sweeps from below. An object
disappears from it abruptly, at the first radius that does not fit inside it, whereas a hill loses
a little height at every radius (Pingel, Clarke and McBride, "An Improved Simple Morphological
Filter for the Terrain Classification of Airborne LIDAR Data", 2013). The drop O(r − 1) − O(r) and
the height z − O(r) are each compared with what the surrounding relief explains, so there is no
slope parameter. Each level of a pyramid doubles the cell size, and with it the radii.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.terrain.classification.lowest_points import find_lowest_per_cell
from dtmrecon.terrain.classification.morphology import (
    RasterFunction,
    iter_openings,
    map_raster_blocks,
)

# Radii of up to 8 cells of up to 16 m remove roofs up to 250 m wide.
LEVEL_COUNT, MAX_RADIUS_IN_CELLS = 5, 8
# A point with a larger spacing skips the level, whose raster would be almost empty around it.
MAX_SPACING_IN_CELLS = 6
# From this level on, pits of at most this many cells are filled, since no disk could avoid them.
MIN_PIT_FILL_LEVEL, MAX_FILLED_PIT_CELLS = 3, 4
# The relief is the smoothed slope of an opening that is wide enough to remove houses and trees.
RELIEF_LEVEL, RELIEF_RADIUS_IN_CELLS = 2, 4
# The standard deviation and the truncation radius of its Gaussian filter.
RELIEF_SIGMA_IN_CELLS, RELIEF_FILTER_RADIUS_IN_CELLS = 5.0, 20
# The baselines that measure the slope of a hillside, and of narrow and of wide terraces.
BASELINES_IN_CELLS = (1, 3, 8)
# A hill keeps losing height, at a rate that is measured over this many further radii.
LOOKAHEAD_RADIUS_COUNT = 2
# Beyond that rate, ground may drop by these multiples of √r, and of the cell size or the spacing.
DROP_PER_SQRT_RADIUS, DROP_PER_CELL_SIZE = 0.42, 0.35
# The drop score is halved at this radius. Its sum over an object is then proportional to the
# perimeter, like the cost of a cut.
HALF_SCORE_RADIUS_IN_SPACINGS = 4.0
# Level ground may lie above an opening by these multiples of √r and of the spacing. Hills add
# slope × r to the first, which is more than a cone needs, since the slope omits cliffs.
HEIGHT_PER_SQRT_RADIUS, HEIGHT_PER_SPACING = 0.2, 0.45
# The openings and the relief at a cell depend only on the cells within these margins.
OPENING_MARGIN_IN_CELLS = 2 * (MAX_RADIUS_IN_CELLS + LOOKAHEAD_RADIUS_COUNT + 1)
RELIEF_MARGIN_IN_CELLS = (
    2 * RELIEF_RADIUS_IN_CELLS + max(BASELINES_IN_CELLS) + RELIEF_FILTER_RADIUS_IN_CELLS
)
# The scores of a point depend only on the points within this distance.
OPENING_INFLUENCE_RADIUS = 2.0 ** (LEVEL_COUNT - 1) * (OPENING_MARGIN_IN_CELLS + 1)
POINTS_PER_BLOCK = 100_000


class OpeningScores(NamedTuple):
    """Per-point scores, from 0 on the ground to 1 on an object. Each is a maximum over radii."""

    drop_scores: Floats  # from O(r − 1) − O(r)
    height_scores: Floats  # from z − O(r)


def compute_opening_scores(points: Points, spacings: Floats) -> OpeningScores:
    """Score the ground candidates at every level of the pyramid.

    Parameters
    ----------
    points : shape (point_count, 3), the lowest point of each 1 m cell, in Morton order
    spacings : shape (point_count,), the local distance between those points
    """
    scores, slopes = OpeningScores(*np.zeros((2, len(points)))), np.ones(len(points))

    def evaluate_level(
        function: RasterFunction, level: int, margin: int
    ) -> tuple[Indices, Indices, Floats]:
        """Return the points dense enough for `level`, their cells, and each cell's value."""
        indices = np.flatnonzero(spacings < MAX_SPACING_IN_CELLS * 2**level)
        dense_points = points if len(indices) == len(points) else points[indices]
        lowest_indices, cells = find_lowest_per_cell(dense_points, level)
        return (
            indices,
            cells,
            map_raster_blocks(function, dense_points.take(lowest_indices, axis=0), level, margin),
        )

    def score_block(
        indices: Indices, cells: Indices, profiles: Floats, cell_size: float, block: slice
    ) -> None:
        _update_scores(indices[block], cells[block], profiles, cell_size, spacings, slopes, *scores)

    indices, cells, cell_slopes = evaluate_level(
        _estimate_relief_slopes, RELIEF_LEVEL, RELIEF_MARGIN_IN_CELLS
    )
    slopes[indices] = cell_slopes[cells]
    for level in range(LEVEL_COUNT):
        indices, cells, profiles = evaluate_level(
            partial(_compute_opening_profiles, level), level, OPENING_MARGIN_IN_CELLS
        )
        map_rows(
            partial(score_block, indices, cells, profiles, 2.0**level),
            len(indices),
            block_size=POINTS_PER_BLOCK,
        )
    return scores


def _compute_opening_profiles(level: int, raster: Floats, cells: Indices) -> Floats:
    """Return a row per cell: its height, then its height in the openings of increasing radius.

    Above level 0 the small radii are omitted, since the previous level covers them.
    """
    if level >= MIN_PIT_FILL_LEVEL:
        fill_heights = ndimage.rank_filter(
            raster, MAX_FILLED_PIT_CELLS, 5, mode="constant", cval=np.inf
        )
        raster = np.maximum(raster, np.where(fill_heights < np.inf, fill_heights, -np.inf))
    radii = range(
        MAX_RADIUS_IN_CELLS // 2 if level else 0, MAX_RADIUS_IN_CELLS + LOOKAHEAD_RADIUS_COUNT + 1
    )
    return np.column_stack(
        [surface.take(cells) for surface in chain([raster], iter_openings(raster, radii))]
    )


def _estimate_relief_slopes(raster: Floats, cells: Indices) -> Floats:
    """Estimate the steepest sustained slope at each of `cells`, over all baselines.

    The sustained rise is the minmod of the backward and the forward difference, so it ignores a
    single wall but not a flight of terraces.
    """
    (opened,) = iter_openings(raster, range(RELIEF_RADIUS_IN_CELLS, RELIEF_RADIUS_IN_CELLS + 1))
    opened[raster == np.inf] = np.nan
    max_slopes = np.zeros(len(cells))
    for baseline in BASELINES_IN_CELLS:
        rises = [opened - np.roll(opened, baseline, axis) for axis in (0, 1)]
        sustained_rises = [
            np.median([rise, np.roll(rise, -baseline, axis), 0 * rise], axis=0)
            for axis, rise in enumerate(rises)
        ]
        slopes = (np.hypot(*sustained_rises) / (baseline * 2**RELIEF_LEVEL)).clip(max=1)
        slope_sums, weight_sums = (
            ndimage.gaussian_filter(
                values, RELIEF_SIGMA_IN_CELLS, radius=RELIEF_FILTER_RADIUS_IN_CELLS
            ).take(cells)
            for values in (np.nan_to_num(slopes), np.isfinite(slopes) * 1.0)
        )
        max_slopes = np.maximum(max_slopes, slope_sums / np.where(weight_sums > 0, weight_sums, 1))
    return max_slopes


@kernel
def _update_scores(
    indices: Indices,
    cells: Indices,
    profiles: Floats,
    cell_size: float,
    spacings: Floats,
    slopes: Floats,
    drop_scores: Floats,
    height_scores: Floats,
) -> None:
    """Raise the scores of the points at `indices` to the maximum over the radii of one level."""
    for slot, point in enumerate(indices):
        profile, spacing = profiles[cells[slot]], spacings[point]
        for column in range(2, len(profile) - LOOKAHEAD_RADIUS_COUNT):
            radius = cell_size * (
                MAX_RADIUS_IN_CELLS + LOOKAHEAD_RADIUS_COUNT + 1 + column - len(profile)
            )
            sqrt_radius = math.sqrt(radius)
            threshold = DROP_PER_SQRT_RADIUS * sqrt_radius + DROP_PER_CELL_SIZE * max(
                cell_size, spacing
            )
            threshold += (
                profile[column] - profile[column + LOOKAHEAD_RADIUS_COUNT]
            ) / LOOKAHEAD_RADIUS_COUNT
            score = _apply_soft_threshold(profile[column - 1] - profile[column], threshold)
            drop_scores[point] = max(
                drop_scores[point],
                score
                * HALF_SCORE_RADIUS_IN_SPACINGS
                / (HALF_SCORE_RADIUS_IN_SPACINGS + radius / spacing),
            )
            threshold = (
                HEIGHT_PER_SQRT_RADIUS + slopes[point] * radius
            ) * sqrt_radius + HEIGHT_PER_SPACING * spacing
            height_scores[point] = max(
                height_scores[point], _apply_soft_threshold(profile[0] - profile[column], threshold)
            )


@kernel_helper
def _apply_soft_threshold(height: float, threshold: float) -> float:
    """Map `height` smoothly to [0, 1], with the value ½ at `threshold`."""
    return 1 - 1 / (1 + (max(height, 0.0) / threshold) ** 4)
