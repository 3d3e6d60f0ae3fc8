"""Density-based selection of inliers, before any surface is fitted.

With d the small-mass DTM and λ the density of the clutter, a point x is a candidate if

    d(x) < min(MAX_DTM_IN_CLUTTER_SPACINGS λ^(−1/3), MAX_VALLEY_DTM_RATIO d(v))

where v is the nearest probe in a valley, or if its neighborhood is flat, which clutter never is.
A candidate is an inlier if other candidates connect it to
a valley, so creases and thin features, which have no valley themselves, are accepted through their
neighbors. The remaining points are tested again on their own, since a sparse surface has a valley
only in the absence of an adjacent dense one.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask
from dtmrecon.pointcloud.scale import LocalScale
from dtmrecon.pointcloud.valleys import (
    DTM_NEIGHBOR_COUNT,
    MIN_VALLEY_CONTRAST,
    are_flat,
    compute_rms_distances,
    measure_valleys,
)
from dtmrecon.spatial.connected_components import (
    compute_principal_deviations,
    label_masked_components,
)
from dtmrecon.spatial.kdtree import KDTree, prune_kdtree
from dtmrecon.spatial.neighbor_graph import NeighborGraph, average_over_neighbors
from dtmrecon.spatial.neighbors import Neighbors, find_nearest_point, find_neighbors, map_neighbors
from dtmrecon.spatial.planes import fit_planes
from dtmrecon.spatial.random_variates import generate_uniform_variates

# In clutter the small-mass DTM is about 0.87 spacings, and exceeds this at most points.
MAX_DTM_IN_CLUTTER_SPACINGS = 0.75
# The clutter points that pass that threshold are spaced more widely than this.
MAX_SPACING_IN_CLUTTER_SPACINGS = 0.65
# A point is rejected once its DTM is this many times that of the nearest valley.
MAX_VALLEY_DTM_RATIO = 1.55
# Candidates within this many probe spacings of a valley probe seed the region growing.
SEED_RADIUS_IN_SPACINGS = 1.2
# By default the valley test runs on one point in this many.
MIN_POINTS_PER_PROBE = 4
# Small clouds get at least this many probes, or one per point, so that their features have some.
MIN_PROBE_COUNT = 5000
# Beyond the target count, the probes thin out to one in MAX_POINTS_PER_PROBE points.
TARGET_PROBE_COUNT, MAX_POINTS_PER_PROBE = 25_000, 10
# A region is a blob, a volumetric cluster, if thickness over length exceeds this both for the whole
# region and for its neighborhoods.
MIN_BLOB_THICKNESS = 0.3
# Its neighborhoods must also be this many times as thick as the valleys', which noise thickens too.
MIN_BLOB_THICKNESS_RATIO = 1.2


class InlierMasks(NamedTuple):
    """Two disjoint masks, with one entry per point."""

    certain: Mask
    # Blobs attached to a surface, and sparse surfaces: either foliage and bores, or clutter.
    ambiguous: Mask


def find_inliers(tree: KDTree, ids: Indices, scale: LocalScale, k: int) -> InlierMasks:
    """Classify the points of `tree`. `ids` seed the subsamples; `scale` was selected for `k`."""
    dtm, is_flat = _measure_neighborhoods(tree)
    clutter_spacings = np.where(is_flat, np.inf, scale.clutter_spacings)
    is_dense = dtm < MAX_DTM_IN_CLUTTER_SPACINGS * clutter_spacings
    variates = generate_uniform_variates(ids, "valleys")

    def search_level(in_level: Mask, is_eligible: Mask) -> tuple[Mask, Mask]:
        """Mark the eligible points connected to the level's valleys: on surfaces, and in blobs."""
        dense_count = max((in_level & is_dense).sum(), 1)
        default_fraction = np.clip(
            TARGET_PROBE_COUNT / dense_count, 1 / MAX_POINTS_PER_PROBE, 1 / MIN_POINTS_PER_PROBE
        )
        probe_fraction = min(max(default_fraction, MIN_PROBE_COUNT / dense_count), 1)
        is_valley = _find_valley_probes(
            tree, in_level, in_level & (variates < probe_fraction), is_dense, k, probe_fraction
        )
        is_candidate, is_seed = np.zeros((2, len(dtm)), bool)
        if not is_valley.any():
            return is_candidate, is_candidate
        valley_tree, valley_indices = prune_kdtree(tree, is_valley)
        graph, query_indices = NeighborGraph(valley_tree), np.flatnonzero(is_dense & is_eligible)
        nearest, distances = find_nearest_point(
            valley_tree, tree.points.take(query_indices, axis=0)
        )
        is_candidate[query_indices] = is_flat[query_indices] | (
            dtm[query_indices] < MAX_VALLEY_DTM_RATIO * graph.smooth(dtm[valley_indices])[nearest]
        )
        is_seed[query_indices] = distances < SEED_RADIUS_IN_SPACINGS * graph.spacings[nearest]
        valley_thickness = _measure_thickness(
            tree, valley_indices[:: 1 + len(valley_indices) // MIN_PROBE_COUNT]
        ).mean()
        return _grow_regions(tree, is_candidate, is_seed, clutter_spacings, valley_thickness)

    is_surface, is_blob = search_level(
        generate_uniform_variates(ids, "levels") < scale.subsample_fractions, is_dense
    )
    is_remaining = ~is_surface & ~is_blob
    return InlierMasks(
        is_surface, is_blob | np.logical_or(*search_level(is_remaining, is_remaining))
    )


def _measure_neighborhoods(tree: KDTree) -> tuple[Floats, Mask]:
    """Compute the small-mass DTM, and mark the points that lie on a plane with their neighbors."""
    neighbor_indices = np.empty((len(tree.points), DTM_NEIGHBOR_COUNT), np.int32)
    dtm, is_flat = np.empty(len(tree.points)), np.empty(len(tree.points), bool)

    def measure_block(block: slice, neighbors: Neighbors) -> None:
        neighbor_indices[block], dtm[block] = neighbors.indices, compute_rms_distances(neighbors)
        is_flat[block] = are_flat(fit_planes(tree.points, neighbors.indices))

    map_neighbors(measure_block, tree, tree.points, DTM_NEIGHBOR_COUNT)
    return dtm, is_flat & (average_over_neighbors(is_flat, neighbor_indices) > 0.7)


def _find_valley_probes(
    tree: KDTree, in_level: Mask, is_probe: Mask, is_dense: Mask, k: int, probe_fraction: float
) -> Mask:
    """Mark the dense probes that lie in a sufficiently large valley of the level's DTM."""
    valley_mask = np.zeros(len(in_level), bool)
    if (is_probe & is_dense).sum() < k:
        return valley_mask
    level_tree = tree if in_level.all() else prune_kdtree(tree, in_level)[0]
    probe_tree, probe_indices = prune_kdtree(tree, is_probe)
    graph, log_contrasts, is_valley = (
        NeighborGraph(probe_tree),
        np.zeros(len(probe_indices)),
        np.zeros(len(probe_indices), bool),
    )
    # The small neighborhood resolves each side of a thin wall, and the large one merges the sides.
    for neighbor_count in (k // 2, 2 * k):
        is_pending = is_dense[probe_indices] & ~is_valley
        log_contrasts[is_pending] = np.log(
            measure_valleys(level_tree, probe_tree.points[is_pending], neighbor_count).contrasts
        )
        is_valley |= np.minimum(log_contrasts, graph.smooth(log_contrasts)) > np.log(
            MIN_VALLEY_CONTRAST
        )
    labels = label_masked_components(is_valley, graph.neighbor_indices)
    valley_mask[probe_indices] = is_valley & (
        np.bincount(labels)[labels] >= max(k / 2, 2 * k * probe_fraction)
    )
    return valley_mask


def _grow_regions(
    tree: KDTree,
    is_candidate: Mask,
    is_seed: Mask,
    clutter_spacings: Floats,
    valley_thickness: float,
) -> tuple[Mask, Mask]:
    """Mark the candidates that are connected to a seed: those on surfaces, and those in blobs."""
    candidate_tree, indices = prune_kdtree(tree, is_candidate)
    graph, is_seed = NeighborGraph(candidate_tree), is_seed[indices]
    is_grown = ~is_seed & (
        graph.spacings < MAX_SPACING_IN_CLUTTER_SPACINGS * clutter_spacings[indices]
    )
    labels = label_masked_components(is_grown, graph.neighbor_indices)
    is_grown &= (np.bincount(labels, graph.smooth(is_seed)) > 0)[labels]
    is_attached_blob = _find_blobs(tree, indices, is_grown, labels, valley_thickness)
    is_surface = is_seed | (is_grown & ~is_attached_blob)
    is_isolated_blob = _find_blobs(
        tree,
        indices,
        is_surface,
        label_masked_components(is_surface, graph.neighbor_indices),
        valley_thickness,
    )
    masks = np.zeros((2, len(is_candidate)), bool)
    masks[:, indices] = is_surface & ~is_isolated_blob, is_attached_blob
    return masks[0], masks[1]


def _find_blobs(
    tree: KDTree, indices: Indices, mask: Mask, labels: Indices, valley_thickness: float
) -> Mask:
    """Mark the points in `mask` whose region is thick both as a whole and locally.

    `mask`, `labels` and the result have one entry per element of `indices`.
    """
    sizes = np.bincount(labels)
    is_blob = mask & (sizes < sizes.sum() / 2)[labels]
    regions = np.unique(labels[is_blob], return_inverse=True)[1]
    thicknesses, _, lengths = compute_principal_deviations(tree.points[indices[is_blob]], regions).T
    is_blob[is_blob] = (thicknesses > MIN_BLOB_THICKNESS * lengths)[regions]
    excess = _measure_thickness(tree, indices[is_blob]) - max(
        MIN_BLOB_THICKNESS_RATIO * valley_thickness, MIN_BLOB_THICKNESS
    )
    return is_blob & (np.bincount(labels[is_blob], excess, len(sizes)) > 0)[labels]


def _measure_thickness(tree: KDTree, indices: Indices) -> Floats:
    """Measure thickness over length for the smallest neighborhood of each point in `indices`."""
    deviations = fit_planes(
        tree.points, find_neighbors(tree, tree.points[indices], DTM_NEIGHBOR_COUNT).indices
    ).standard_deviations
    return deviations[:, 0] / (deviations[:, 2] + 1e-300)
