"""The pilot fit: an initial smooth surface, sampled as densely as the noise justifies.

The inliers are clustered, projected onto small patches, and thinned to Poisson disks. Noise also
displaces points along the surface, past its boundaries. Tweedie's formula

    E[x | y] = y + σ² ∇ log p(y)

moves them back, where y is a noisy position, x the true one, σ the standard deviation of the noise
and p the density of the noisy points.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points, normalize_rows
from dtmrecon.pointcloud.denoising import PatchLevel, fit_patches
from dtmrecon.pointcloud.patch_kernels import QUADRATIC_TERM_COUNT
from dtmrecon.pointcloud.quantization import WeightedPoints, assign_poisson_disk_seeds
from dtmrecon.pointcloud.scale import LocalScale, prune_to_surface
from dtmrecon.spatial.connected_components import sum_by_label
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbor_graph import GRAPH_NEIGHBOR_COUNT
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors
from dtmrecon.spatial.planes import project_to_tangent_planes

# Patches that are large enough for a stable normal, and too small to smooth out detail.
PILOT_PATCH_LEVELS = (
    PatchLevel(20, 5, QUADRATIC_TERM_COUNT),
    PatchLevel(40, 5, QUADRATIC_TERM_COUNT),
)
# With this cluster radius, a patch of clusters is wider than the noise band is thick.
CLUSTER_RADIUS_IN_SIGMAS = 1.5
# Below this radius few clusters would contain a second point, so none are formed.
MIN_CLUSTER_RADIUS_IN_SPACINGS = 0.55
# Minimum distance between fitted samples. No finer detail can be recovered from the noise.
MIN_SEPARATION_IN_SIGMAS = 1.3
# Larger clouds are thinned further where they are flat: the time saved outweighs a few percent of
# the error.
LARGE_CLOUD_POINT_COUNT = 250_000
# Their separation is the distance at which the surface leaves its tangent plane by this much.
MAX_SAGITTA_IN_SIGMAS = 0.08
# Upper bound on that separation.
MAX_SEPARATION_IN_SIGMAS = 3.5
# The curvature is measured at one sample in this many.
CURVATURE_PROBE_STRIDE = 6
# A point with a lower robust weight lies on none of the patches that cover it, and is dropped.
# Outliers seldom come in pairs, so for a cluster of several points the threshold is its square.
MIN_ROBUST_WEIGHT = 0.28
# Noise above this level displaces enough points past a boundary to widen the surface.
MIN_BLURRING_NOISE_IN_SPACINGS = 0.35
# Bandwidth of the Gaussian kernel that estimates ∇ log p.
KERNEL_BANDWIDTH_IN_SIGMAS = 2.5
# About this many clusters lie within the support of that kernel.
KERNEL_NEIGHBOR_COUNT = 32


class PilotSamples(NamedTuple):
    """The samples of the pilot fit, with one row per sample."""

    source_indices: Indices  # index of the input point that seeded the sample
    points: Points
    normals: Points
    noise: Floats  # standard deviation of the input points about the surface
    masses: Floats  # number of input points that the sample represents

    def select(self, tree: KDTree, mask: Mask) -> PilotSurface:
        """Select the samples in `mask`, and prune `tree`, whose order they have, to match."""
        tree, indices = prune_to_surface(tree, mask, self.points)
        return PilotSurface(
            PilotSamples._make(column.take(indices, axis=0) for column in self), tree
        )


class PilotSurface(NamedTuple):
    """Pilot samples in tree order, and their tree."""

    samples: PilotSamples
    tree: KDTree


def fit_pilot(
    inliers: WeightedPoints,
    normals: Points,
    noise: Floats,
    scale: LocalScale,
    total_point_count: int,
) -> PilotSurface:
    """Fit the pilot surface. Each side of a thin wall is fitted to its own points.

    Parameters
    ----------
    inliers : points of unit mass, whose `source_indices` index the arrays of `scale`
    normals : shape (inlier_count, 3), oriented unit normals
    noise : shape (inlier_count,), the standard deviation σ
    total_point_count : the size of the whole cloud, of which `inliers` may be one tile
    """
    min_radii, point_spacings = (
        scale.cluster_radii[inliers.source_indices],
        scale.spacings * np.sqrt(scale.subsample_fractions),
    )
    radii = (
        CLUSTER_RADIUS_IN_SIGMAS
        * noise
        * (
            CLUSTER_RADIUS_IN_SIGMAS * noise
            > MIN_CLUSTER_RADIUS_IN_SPACINGS * point_spacings[inliers.source_indices]
        )
    )
    clusters, labels = inliers.quantize(np.maximum(min_radii, radii), normals)
    if clusters is not inliers:
        normals, noise = (
            normalize_rows(sum_by_label(labels, normals)),
            np.bincount(labels, noise) / clusters.masses,
        )

    points, masses = clusters.points, clusters.masses
    fit = fit_patches(
        clusters.tree, clusters.ids, points, points, normals, masses, noise, PILOT_PATCH_LEVELS
    )
    blurred_indices = np.flatnonzero(
        noise > MIN_BLURRING_NOISE_IN_SPACINGS * point_spacings[clusters.source_indices]
    )
    shifts = _compute_tweedie_shifts(clusters, blurred_indices, noise[blurred_indices])
    fit.points[blurred_indices] += project_to_tangent_planes(shifts, fit.normals[blurred_indices])
    is_fitted = fit.robust_weights > MIN_ROBUST_WEIGHT ** np.minimum(masses, 2)
    pilot, tree = PilotSamples(
        clusters.source_indices, fit.points, fit.normals, noise, masses
    ).select(clusters.tree, is_fitted)

    ids = clusters.ids[is_fitted]
    radii = MIN_SEPARATION_IN_SIGMAS * pilot.noise
    if total_point_count > LARGE_CLOUD_POINT_COUNT:
        radii = np.maximum(
            radii,
            (1 - LARGE_CLOUD_POINT_COUNT / total_point_count) ** 0.5
            * _compute_adaptive_separations(pilot, tree),
        )
    seeds = assign_poisson_disk_seeds(tree, ids, radii, pilot.normals)
    masses = np.bincount(seeds, pilot.masses, len(seeds))
    return pilot._replace(masses=masses).select(tree, masses > 0)


def _compute_adaptive_separations(pilot: PilotSamples, tree: KDTree) -> Floats:
    """Compute the distance r at which the sagitta κ r² / 2 reaches its limit, for curvature κ."""
    probe_indices = np.arange(0, len(tree.points), CURVATURE_PROBE_STRIDE)

    def estimate_squared_curvatures(block: slice, neighbors: Neighbors) -> Floats:
        differences = (
            pilot.normals.take(neighbors.indices, axis=0)
            - pilot.normals[probe_indices[block], None]
        )
        return np.einsum("qkx,qkx->q", differences, differences) / (
            neighbors.squared_distances.sum(axis=1) + 1e-300
        )

    squared_curvatures = np.concatenate(
        map_neighbors(
            estimate_squared_curvatures, tree, tree.points[probe_indices], GRAPH_NEIGHBOR_COUNT
        )
    )
    # All samples in a leaf of the tree take the RMS curvature of the leaf's probes.
    offsets = tree.leaf_offsets
    leaf_sums = np.add.reduceat(
        np.repeat(squared_curvatures, CURVATURE_PROBE_STRIDE)[: offsets[-1]], offsets[:-1]
    )
    curvatures = np.repeat(np.sqrt(leaf_sums / np.diff(offsets)), np.diff(offsets))
    separations = np.sqrt(2 * MAX_SAGITTA_IN_SIGMAS * pilot.noise / (curvatures + 1e-300))
    return np.minimum(separations, MAX_SEPARATION_IN_SIGMAS * pilot.noise)


def _compute_tweedie_shifts(clusters: WeightedPoints, indices: Indices, noise: Floats) -> Points:
    """Estimate σ² ∇ log p at the clusters in `indices`, from their mean shift.

    A kernel of bandwidth h measures p blurred by h, so the mean shift is scaled by 1 + σ² / h².
    """

    def compute_mean_shifts(block: slice, neighbors: Neighbors) -> Points:
        weights = np.exp(
            -neighbors.squared_distances
            / (2 * (KERNEL_BANDWIDTH_IN_SIGMAS * noise[block, None]) ** 2)
        )
        weights *= clusters.masses[neighbors.indices]
        offsets = clusters.points[neighbors.indices] - clusters.points[indices[block], None]
        return np.einsum("qk,qkx->qx", weights, offsets) / weights.sum(axis=1, keepdims=True)

    shifts = map_neighbors(
        compute_mean_shifts, clusters.tree, clusters.points[indices], KERNEL_NEIGHBOR_COUNT
    )
    return (1 + KERNEL_BANDWIDTH_IN_SIGMAS**-2) * np.concatenate([np.empty((0, 3)), *shifts])
