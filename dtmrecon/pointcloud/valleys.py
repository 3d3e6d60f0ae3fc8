"""The valley test: the DTM increases on both sides of a surface, and does not in clutter.

For a query x, let b be the barycenter of its k nearest points, s their RMS distance from b, n their
axis of least variance, and t a unit tangent. With d the DTM of `DTM_NEIGHBOR_COUNT` neighbors and
c = FLANK_OFFSET_IN_RADII,

    contrast = min d(b ± c s n) / max(d(x), min d(b ± c s t))

The positions b ± c s n are the flanks of the valley. The tangential term rejects a compact cluster,
around which d increases in every direction. The test compares x with the clutter next to it, so it
does not depend on the absolute density of either.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Mask, Points, normalize_rows
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors
from dtmrecon.spatial.planes import (
    LocalPlanes,
    compute_row_dots,
    fit_planes,
    project_to_tangent_planes,
)

# The flanks lie just outside the neighborhood. The unit is its RMS radius.
FLANK_OFFSET_IN_RADII = 1.6
# Enough neighbors to ignore one outlier, and too few to extend from a flank to the surface.
DTM_NEIGHBOR_COUNT = 8
# The mean contrast of a neighborhood in clutter seldom exceeds this.
MIN_VALLEY_CONTRAST = 1.45
# Thickness over width of a flat neighborhood. Under 1% of those in clutter are this thin.
MAX_FLAT_THICKNESS = 0.1
# A direction that is unlikely to be tangent to any planar region.
GENERIC_DIRECTION = np.array([0.38, 0.53, 0.76])


class ValleyMeasurements(NamedTuple):
    """The result of the valley test, with one row per query."""

    contrasts: Floats
    spreads: Floats  # shape (query_count, 3): principal standard deviations, ascending
    squared_slopes: Floats  # |∇d|² along the surface, which is large at a boundary
    flank_offsets: Points  # c s n, the vector from the barycenter to one flank


def compute_small_mass_dtm(tree: KDTree, queries: Points) -> Floats:
    """Compute each query's RMS distance to its `DTM_NEIGHBOR_COUNT` nearest points in `tree`."""
    blocks = map_neighbors(
        lambda _, neighbors: compute_rms_distances(neighbors), tree, queries, DTM_NEIGHBOR_COUNT
    )
    return np.concatenate([[], *blocks])


def measure_valleys(
    tree: KDTree, queries: Points, k: int, max_thickness: float = 1.0
) -> ValleyMeasurements:
    """Run the valley test on the `k` nearest points of each query.

    A neighborhood whose thickness over its width exceeds `max_thickness` has a contrast of 1.
    """
    count = len(queries)
    valleys = ValleyMeasurements(
        np.empty(count), np.empty((count, 3)), np.empty(count), np.empty((count, 3))
    )

    def measure_block(block: slice, neighbors: Neighbors) -> None:
        centers, normals, deviations = fit_planes(tree.points, neighbors.indices)
        # A consistent sign keeps consecutive flanks close together, which speeds up their search.
        normals *= np.copysign(1, normals @ GENERIC_DIRECTION)[:, None]
        offset_lengths = (
            FLANK_OFFSET_IN_RADII * np.sqrt(compute_row_dots(deviations, deviations))[:, None]
        )
        flank_offsets, query_offsets = (
            offset_lengths * normals,
            project_to_tangent_planes(queries[block] - centers, normals),
        )
        tangent_offsets = offset_lengths * normalize_rows(
            project_to_tangent_planes(tree.points[neighbors.indices[:, 0]] - centers, normals)
        )
        # Each further evaluation can only lower the contrast, so most clutter is rejected early.
        (valley_dtm, flank_dtm), is_thin = (
            np.ones((2, len(offset_lengths))),
            deviations[:, 0] <= max_thickness * deviations[:, 1],
        )
        valley_dtm[is_thin], flank_dtm[is_thin] = (
            compute_small_mass_dtm(tree, positions[is_thin])
            for positions in (queries[block], centers + flank_offsets)
        )
        is_candidate = flank_dtm > valley_dtm
        flank_dtm[is_candidate] = np.minimum(
            flank_dtm[is_candidate],
            compute_small_mass_dtm(tree, (centers - flank_offsets)[is_candidate]),
        )
        is_candidate = flank_dtm > MIN_VALLEY_CONTRAST * valley_dtm
        tangent_dtms = [
            compute_small_mass_dtm(tree, (centers + sign * tangent_offsets)[is_candidate])
            for sign in (1, -1)
        ]
        valley_dtm[is_candidate] = np.maximum(valley_dtm[is_candidate], np.minimum(*tangent_dtms))
        valleys.contrasts[block] = flank_dtm / valley_dtm
        valleys.spreads[block], valleys.flank_offsets[block] = deviations, flank_offsets
        valleys.squared_slopes[block] = (
            compute_row_dots(query_offsets, query_offsets) / compute_rms_distances(neighbors) ** 2
        )

    map_neighbors(measure_block, tree, queries, k, label="finding the surface")
    return valleys


def are_flat(planes: LocalPlanes) -> Mask:
    """Test whether each neighborhood is a thin disk, and neither a volume nor a scan line."""
    thicknesses, widths, lengths = planes.standard_deviations.T
    return np.asarray((thicknesses < MAX_FLAT_THICKNESS * widths) & (4 * widths > lengths))


def compute_rms_distances(neighbors: Neighbors) -> Floats:
    """Compute each query's RMS distance to its neighbors, which is the DTM of their mass."""
    return np.sqrt(
        np.einsum("qk->q", neighbors.squared_distances) / neighbors.squared_distances.shape[1]
    )
