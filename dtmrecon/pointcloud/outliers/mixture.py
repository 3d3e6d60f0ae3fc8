"""Assignment of the points to pilot samples, weighted by their probability of being inliers.

Near the pilot surface, the points are modeled as a mixture of Gaussian noise of standard deviation
σ and uniform clutter of λ points per unit volume. The model is fitted by expectation-maximization.
For a point at height h above a surface of ρ points per unit area, the E-step is the responsibility

    r = ρ N(h; 0, σ²) / (ρ N(h; 0, σ²) + λ)

where N is the normal density. The M-step pools σ² = Σ r h² / Σ r over the neighbor graph. λ, ρ and
σ all vary with position.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.core.geometry import PointCloud
from dtmrecon.pointcloud.pilot import PilotSamples
from dtmrecon.pointcloud.samples import GAP_DISTANCE_IN_SPACINGS
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.connected_components import sum_by_label
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbor_graph import NeighborGraph
from dtmrecon.spatial.neighbors import Neighbors, find_nearest_point, map_neighbors
from dtmrecon.spatial.planes import compute_row_dots, project_to_tangent_planes

# A point is a candidate for a sample up to this height above its tangent plane.
MAX_HEIGHT_IN_SIGMAS = 4.0
# The corresponding limit on the distance within the tangent plane.
MAX_TANGENTIAL_DISTANCE_IN_SPACINGS = 1.5
# Tolerance for the error of a sample's normal, as a slope. It matters for noise-free data.
NORMAL_SLOPE_TOLERANCE = 0.05
# The odds that a point at h = 0 is an outlier, in the absence of clutter.
MIN_OUTLIER_ODDS = 1e-3
# Below this ratio of clutter to surface points in the noise band, a sample's seed point is always
# an inlier: its height is surface detail.
NEGLIGIBLE_CLUTTER_RATIO = 0.002
EM_ITERATION_COUNT = 3
# Smoothing iterations on the neighbor graph, which pool a variance over about 100 samples.
VARIANCE_SMOOTHING_ITERATION_COUNT = 6
# The pilot overfits the noise slightly, so variances about it are too low by this factor.
OVERFIT_CORRECTION = 1.2
# Limit on the factor by which EM changes a variance, since unfitted detail resembles noise.
MAX_VARIANCE_CHANGE = 1.8
# Inlier threshold on r. It is below ½ because a lost inlier costs more than a retained outlier.
MIN_INLIER_RESPONSIBILITY = 0.2
# A rejected point is recovered within this distance of the tangent plane of a nearby sample.
MAX_RECOVERY_HEIGHT_IN_SPACINGS = 0.15
# Enough nearby samples to include one on each side of a crease.
RECOVERY_NEIGHBOR_COUNT = 4


class MixtureFit(NamedTuple):
    """The fitted mixture. All fields but the first have one row per sample."""

    sample_indices: Indices  # shape (point_count,): each point's sample; -1 for an outlier
    weights: Floats  # sum of responsibility × point weight over the sample's points
    means: Points  # weighted mean of those points
    projected_means: Points  # projection of that mean onto the pilot surface
    noise: Floats  # σ


def fit_mixture(
    cloud: PointCloud,
    pilot: PilotSamples,
    tree: KDTree,
    graph: NeighborGraph,
    clutter_densities: Floats,
    *,
    should_estimate_noise: bool,
) -> MixtureFit:
    """Fit the mixture to the points of `cloud`, which `pilot.source_indices` refer to.

    Parameters
    ----------
    tree, graph : of the pilot samples
    clutter_densities : shape (sample_count,), λ in points per unit volume
    should_estimate_noise : False to keep `pilot.noise` and run a single E-step
    """
    sample_count, normals, points = len(pilot.points), pilot.normals, cloud.points
    displacements = points.take(pilot.source_indices, axis=0) - pilot.points
    band_sigmas = np.maximum(
        pilot.noise, np.sqrt(graph.smooth(compute_row_dots(displacements, displacements)))
    )
    candidate_indices, assignments, offsets = _find_candidates(
        points, pilot, tree, band_sigmas, graph.spacings
    )
    squared_heights, variances = (
        compute_row_dots(offsets, normals.take(assignments, axis=0)) ** 2,
        pilot.noise**2,
    )
    candidate_counts = np.bincount(assignments, minlength=sample_count)
    # λ / ρ: clutter points per surface point, in a layer of unit height.
    clutter_ratios = (
        clutter_densities * graph.spacings**2 / (graph.smooth(candidate_counts, 2) + 1e-100)
    )
    for _ in range(EM_ITERATION_COUNT if should_estimate_noise else 1):
        outlier_odds = clutter_ratios * np.sqrt(2 * np.pi * variances) + MIN_OUTLIER_ODDS
        responsibilities = 1 / (
            1
            + outlier_odds[assignments]
            * np.exp(np.minimum(squared_heights / variances[assignments] / 2, 50))
        )
        if should_estimate_noise:
            zeroth_moments, second_moments = (
                graph.smooth(
                    np.bincount(assignments, responsibilities * term, sample_count),
                    VARIANCE_SMOOTHING_ITERATION_COUNT,
                )
                for term in (1, squared_heights)
            )
            variance_ratios = (
                OVERFIT_CORRECTION * second_moments / (zeroth_moments + 1e-300) / pilot.noise**2
            )
            variances = pilot.noise**2 * np.clip(
                variance_ratios, 1 / MAX_VARIANCE_CHANGE, MAX_VARIANCE_CHANGE
            )
    is_clutter_free = clutter_ratios * band_sigmas < NEGLIGIBLE_CLUTTER_RATIO
    responsibilities[
        (pilot.source_indices[assignments] == candidate_indices) & is_clutter_free[assignments]
    ] = 1

    sample_indices = np.full(len(points), -1, np.int32)
    sample_indices[candidate_indices] = np.where(
        responsibilities > MIN_INLIER_RESPONSIBILITY, assignments, -1
    )
    point_weights = responsibilities * (
        1 if cloud.weights is None else cloud.weights[candidate_indices]
    )
    sample_weights = np.bincount(assignments, point_weights, sample_count) + 1e-6
    shifts = (
        sum_by_label(assignments, offsets * point_weights[:, None], sample_count)
        / sample_weights[:, None]
    )
    # A sample of one point is already that point's projection along the true normal, of which
    # the sample's normal is only an estimate.
    projected_means = (
        pilot.points + project_to_tangent_planes(shifts, normals) * (candidate_counts > 1)[:, None]
    )
    return MixtureFit(
        sample_indices, sample_weights, pilot.points + shifts, projected_means, np.sqrt(variances)
    )


def recover_inliers(
    points: Points, sample_indices: Indices, tree: KDTree, normals: Points, spacings: Floats
) -> None:
    """Assign a sample to each rejected point that lies on the final surface.

    On noise-free data, the mixture rejects valid points at creases and between samples.

    Parameters
    ----------
    sample_indices : shape (point_count,); entries of -1 are updated in place
    tree, normals, spacings : of the final samples
    """
    rejected_indices, radii = (
        np.flatnonzero(sample_indices < 0),
        GAP_DISTANCE_IN_SPACINGS * spacings,
    )
    rejected_indices = rejected_indices[
        find_nearest_point(tree, points[rejected_indices], max_distance=radii.max())[0] >= 0
    ]

    def assign_block(block: slice, neighbors: Neighbors) -> None:
        offsets = points[rejected_indices[block], None] - tree.points[neighbors.indices]
        heights = (
            np.abs(np.einsum("qkx,qkx->qk", offsets, normals[neighbors.indices]))
            / spacings[neighbors.indices]
        )
        heights[neighbors.squared_distances > radii[neighbors.indices] ** 2] = np.inf
        best_samples = np.take_along_axis(
            neighbors.indices, heights.argmin(axis=1)[:, None], axis=1
        )[:, 0]
        sample_indices[rejected_indices[block]] = np.where(
            heights.min(axis=1) < MAX_RECOVERY_HEIGHT_IN_SPACINGS, best_samples, -1
        )

    map_neighbors(assign_block, tree, points[rejected_indices], RECOVERY_NEIGHBOR_COUNT)


def _find_candidates(
    points: Points, pilot: PilotSamples, tree: KDTree, band_sigmas: Floats, spacings: Floats
) -> tuple[Indices, Indices, Points]:
    """Return the indices of the points in the noise band, their samples, and offsets from those."""
    sample_indices = np.full(len(points), -1)
    sample_indices[pilot.source_indices] = np.arange(len(band_sigmas))
    max_distance = (
        MAX_HEIGHT_IN_SIGMAS * band_sigmas + MAX_TANGENTIAL_DISTANCE_IN_SPACINGS * spacings
    ).max()

    def filter_block(block: slice) -> tuple[Indices, Indices, Points]:
        assignments, positions = sample_indices[block], points[block]
        unassigned = np.flatnonzero(assignments < 0)
        assignments[unassigned] = find_nearest_point(
            tree, positions.take(unassigned, axis=0), max_distance=max_distance
        )[0]
        offsets = positions - pilot.points.take(assignments, axis=0)
        heights = np.abs(compute_row_dots(offsets, pilot.normals.take(assignments, axis=0)))
        tangential_distances = np.sqrt(np.abs(compute_row_dots(offsets, offsets) - heights**2))
        in_band = (
            heights
            < MAX_HEIGHT_IN_SIGMAS * band_sigmas[assignments]
            + NORMAL_SLOPE_TOLERANCE * tangential_distances
        ) & (tangential_distances < MAX_TANGENTIAL_DISTANCE_IN_SPACINGS * spacings[assignments])
        indices = np.flatnonzero(in_band & (assignments >= 0))
        return block.start + indices, assignments[indices], offsets.take(indices, axis=0)

    candidate_indices, assignments, offsets = map(
        np.concatenate, zip(*map_rows(filter_block, len(points)), strict=True)
    )
    return candidate_indices, assignments, offsets
