"""Persistence of the DTM d for a cloud of widely separated objects, with one grid per group.

A single grid would be too coarse for such a cloud. Below the level at which the first two groups
merge, the diagram is the union of the groups' diagrams. The merge levels are estimated between the
groups' nearest points, and a coarse grid supplies the loops and cavities that are born later.
"""

from __future__ import annotations

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from dtmrecon.analysis.topology.persistence import (
    PersistenceDiagram,
    build_sorted_diagram,
    persistence,
    validate_persistence_grid_size,
)
from dtmrecon.core.arrays import Floats, Points
from dtmrecon.core.geometry import Grid
from dtmrecon.dtm.distance import DTM
from dtmrecon.dtm.levels import GRID_MARGIN_IN_ETAS, build_enclosing_grid, compute_sublevel_bounds

# Groups are separated by over this multiple of `max_level`, so they merge only far above it.
MIN_GROUP_GAP_IN_LEVELS = 8
MAX_GROUP_COUNT = 64
# Subsample sizes: of the cloud, to find the groups, and of each group, to find the merge levels.
GROUPING_POINT_COUNT, MERGE_POINT_COUNT = 200_000, 300
# The resolution of the grid for the features that span several groups.
COARSE_RESOLUTION = 64


class GridGroup(NamedTuple):
    """A group of nearby objects, and its grid."""

    grid: Grid
    points: Points  # possibly a subsample


class GridLimits(NamedTuple):
    """Limits on the extent and on the total node count of the grids."""

    # The cloud's, shape (2, dimension). Projecting a position onto it never increases d.
    bounding_box: Floats
    min_node_count: float
    max_node_count: float


def plan_grid_groups(
    dtm: DTM, max_level: float, spacing: float, limits: GridLimits, subset: Points | None = None
) -> list[GridGroup]:
    """Plan grids that cover {d ≤ max_level} within `limits.bounding_box`.

    The cloud is split into groups only if one grid would exceed `limits.max_node_count`.

    Parameters
    ----------
    spacing : the preferred node spacing, which is adjusted to satisfy the limits on the node count
    subset : shape (n, dimension); if given, the grids cover only the region around these points
    """
    if subset is None:
        boxes = [np.clip(compute_sublevel_bounds(dtm, max_level), *limits.bounding_box)]
        point_groups = [dtm.points]
    else:
        boxes, point_groups = [_compute_padded_box(subset, max_level, limits)], [subset]
    if _count_nodes(boxes, spacing) > limits.max_node_count:
        subsample = point_groups[0][:: 1 + len(point_groups[0]) // GROUPING_POINT_COUNT]
        inliers = subsample[dtm(subsample) <= 2 * max_level]
        separated_groups = _split_at_gaps(inliers, MIN_GROUP_GAP_IN_LEVELS * max_level)
        if len(separated_groups) > 1:
            point_groups = separated_groups
            boxes = [_compute_padded_box(points, max_level, limits) for points in point_groups]
    exponent = 1 / dtm.points.shape[1]
    spacing *= min(_count_nodes(boxes, spacing) / limits.min_node_count, 1) ** exponent
    while (excess_ratio := _count_nodes(boxes, spacing) / limits.max_node_count) > 1:
        spacing *= 1.01 * excess_ratio**exponent
    return [
        GridGroup(build_enclosing_grid(box[0], box[1], spacing), points)
        for box, points in zip(boxes, point_groups, strict=True)
    ]


def compute_grouped_diagram(dtm: DTM, groups: list[GridGroup]) -> PersistenceDiagram:
    """Compute the persistence diagram of d from the grids of `groups`."""
    diagrams = [_compute_grid_diagram(dtm, group.grid) for group in groups]
    if len(groups) == 1:
        return diagrams[0]
    first_merge_level = _merge_essential_components(diagrams, _estimate_merge_levels(dtm, groups))
    corners = np.concatenate(
        [grid.get_positions(np.array([0, grid.size - 1])) for grid, _ in groups]
    )
    low, high = corners.min(axis=0), corners.max(axis=0)
    coarse = _compute_grid_diagram(
        dtm, build_enclosing_grid(low, high, (high - low).max() / COARSE_RESOLUTION)
    )
    subdiagrams = [
        diagram.select((diagram.births < first_merge_level) | (diagram.dimensions == 0))
        for diagram in diagrams
    ]
    subdiagrams.append(
        coarse.select((coarse.births >= first_merge_level) & (coarse.dimensions > 0))
    )
    dimensions, births, deaths = (
        np.concatenate([getattr(subdiagram, name) for subdiagram in subdiagrams])
        for name in ("dimensions", "births", "deaths")
    )
    return build_sorted_diagram(dimensions, births, deaths, coarse.dimension_count)


def _compute_grid_diagram(dtm: DTM, grid: Grid) -> PersistenceDiagram:
    validate_persistence_grid_size(grid.shape)
    return persistence(dtm.on_grid(grid))


def _compute_padded_box(points: Points, max_level: float, limits: GridLimits) -> Floats:
    margin = GRID_MARGIN_IN_ETAS * max_level
    corners = points.min(axis=0) - margin, points.max(axis=0) + margin
    return np.clip(corners, *limits.bounding_box)


def _count_nodes(boxes: list[Floats], spacing: float) -> float:
    return sum(math.prod((high - low) / spacing + 1) for low, high in boxes)


def _split_at_gaps(points: Points, min_gap: float) -> list[Points]:
    """Split `points` recursively at the widest empty axis-aligned slab wider than `min_gap`."""
    queue, groups = [points], list[Points]()
    while queue:
        group = queue.pop(0)
        sorted_coordinates = np.sort(group, axis=0)
        gaps = np.diff(sorted_coordinates, axis=0)
        if gaps.max(initial=0) <= min_gap or len(queue) + len(groups) + 1 >= MAX_GROUP_COUNT:
            groups.append(group)
            continue
        row, axis = np.unravel_index(gaps.argmax(), gaps.shape)
        is_below = group[:, axis] <= sorted_coordinates[row, axis]
        queue += [group[is_below], group[~is_below]]
    return groups


def _estimate_merge_levels(dtm: DTM, groups: list[GridGroup]) -> list[tuple[float, int, int]]:
    """Return (level, a, b) for each pair of groups a and b, in ascending order.

    The level is d at the midpoint of the groups' nearest points.
    """
    from scipy.spatial.distance import cdist

    subsamples = [group.points[:: 1 + len(group.points) // MERGE_POINT_COUNT] for group in groups]
    merges = []
    for a, b in combinations(range(len(groups)), 2):
        distances = cdist(subsamples[a], subsamples[b])
        i, j = np.unravel_index(distances.argmin(), distances.shape)
        # A third group near the midpoint would lower d there, so half the gap is a lower limit.
        level = max(dtm([(subsamples[a][i] + subsamples[b][j]) / 2])[0], distances.min() / 2)
        merges.append((float(level), a, b))
    return sorted(merges)


def _merge_essential_components(
    diagrams: list[PersistenceDiagram], merges: list[tuple[float, int, int]]
) -> float:
    """Set the deaths of the groups' essential components in place, by the elder rule.

    Returns the lowest merge level.
    """
    essential_indices = [int(np.argmax(diagram.deaths)) for diagram in diagrams]
    roots = list(range(len(diagrams)))
    for level, a, b in merges:
        if roots[a] != roots[b]:
            elder, younger = sorted(
                (roots[a], roots[b]),
                key=lambda root: diagrams[root].births[essential_indices[root]],
            )
            diagrams[younger].deaths[essential_indices[younger]] = level
            roots = [elder if root == younger else root for root in roots]
    return merges[0][0]
