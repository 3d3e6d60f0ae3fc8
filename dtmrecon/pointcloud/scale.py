"""Selection of the local scale at which a cloud is a uniformly sampled surface.

Noise hides the valley of the DTM from a small neighborhood. Scan lines, slices and repeated
measurements make the neighborhood elongated or off-center. The DTM of a random fraction 1/s of the
points with k neighbors estimates that of all points with s k neighbors, so each halving of the
cloud tests twice the mass at half the cost. Among the levels with a valley, each region takes the
one that minimizes

    u² + HALVING_PENALTY √h + THICKNESS_PENALTY h t²

where h is the number of halvings and t the thickness of the neighborhood over its length. The
nonuniformity u is |∇d|² along the surface, for the DTM d, plus half the amount by which the
neighborhood's aspect ratio falls below that of random points on a surface.

The density of the clutter is estimated from the largest empty balls next to the valleys.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.errors import NoSurfaceError
from dtmrecon.pointcloud.valleys import measure_valleys
from dtmrecon.spatial.kdtree import KDTree, build_kdtree, prune_kdtree
from dtmrecon.spatial.neighbor_graph import average_over_neighbors, compute_regional_quantiles
from dtmrecon.spatial.neighbors import find_nearest_point, find_neighbors
from dtmrecon.spatial.random_variates import generate_uniform_variates

# The scale varies slowly, so it is measured at this many times √n of the n points.
PROBE_COUNT_FACTOR = 7
# Measurements are pooled over this many neighboring probes.
REGION_PROBE_COUNT = 24
# A single probe in clutter seldom reaches this valley contrast.
MIN_PROBE_CONTRAST = 1.8
# This fraction of a region's probes must lie in a valley; the others may be clutter.
MIN_VALLEY_FRACTION = 0.33
# Width over length of a neighborhood of random points on a surface.
EXPECTED_ASPECT_RATIO = 0.75
# The decrease in squared nonuniformity that justifies the first halving.
HALVING_PENALTY = 0.004
# A halving costs more where it thickens the neighborhood, which then spans a whole thin feature.
THICKNESS_PENALTY = 0.025
# From this many halvings, a neighborhood may contain one or two whole clusters of outliers.
MIN_COARSE_HALVING_COUNT = 3
# Limit on thickness over width at those levels, which rejects such clusters.
MAX_COARSE_THICKNESS = 0.7
# Below this nonuniformity a neighborhood is a uniform surface, and not a bundle of scan lines.
MAX_NONUNIFORMITY = 0.2
# Thickness over length of a neighborhood on one side of a wall, and of one that spans both sides.
MAX_SINGLE_LAYER_THICKNESS = 0.2
MIN_DOUBLE_LAYER_THICKNESS = 0.45
# A level with fewer neighborhoods is all boundary, and any cluster would pass the valley test.
MIN_NEIGHBORHOOD_COUNT = 12
# Clutter is probed at these multiples of the flank offset, clear of the surface's own points.
CLUTTER_OFFSET_MULTIPLES = (1, 2, 4)
# Poisson disks of this radius are slightly denser than random points at the same spacing.
CLUSTER_RADIUS_IN_SPACINGS = 0.55
# With this radius, the neighbors of a cluster include the adjacent scan lines.
CLUSTER_RADIUS_IN_LINE_GAPS = 0.3
# Enough points for a few patches.
MIN_INLIER_COUNT = 64
NO_SCAN_LINE_GAPS = np.zeros(1)
NO_SURFACE_MESSAGE = (
    "the cloud holds no surface: its points fill a volume, follow a line or are too few; "
    "check the coordinate columns, or use --surface offset for a shell around them"
)


class LocalScale(NamedTuple):
    """The selected scale, with one entry per point. Lengths are in the units of the cloud."""

    subsample_fractions: Floats  # fraction of the points at which k neighbors form a uniform valley
    spacings: Floats  # spacing of that subsample on the surface
    clutter_spacings: Floats  # λ^(−1/3), where λ is the number of clutter points per unit volume
    scan_line_gaps: Floats = NO_SCAN_LINE_GAPS  # distance between scan lines; 0 if unknown

    @property
    def cluster_radii(self) -> Floats:
        """The Poisson-disk radius that removes the sampling pattern below the selected scale."""
        return np.maximum(
            CLUSTER_RADIUS_IN_SPACINGS * self.spacings * np.sqrt(1 - self.subsample_fractions),
            CLUSTER_RADIUS_IN_LINE_GAPS * self.scan_line_gaps,
        )


def prune_to_surface(
    tree: KDTree, mask: Mask, positions: Points | None = None
) -> tuple[KDTree, Indices]:
    """Prune `tree` to the points in `mask`, and return it with their indices in `tree`.

    `positions`, of shape (point_count, 3), replaces the coordinates of the points.
    Raises `NoSurfaceError` if fewer than `MIN_INLIER_COUNT` points remain.
    """
    if mask.sum() < MIN_INLIER_COUNT:
        raise NoSurfaceError(NO_SURFACE_MESSAGE)
    return prune_kdtree(tree, mask, None if positions is None else positions.compress(mask, axis=0))


def estimate_scale(
    tree: KDTree,
    ids: Indices,
    k: int,
    scan_line_gaps: Floats = NO_SCAN_LINE_GAPS,
    reference_count: int | None = None,
) -> LocalScale:
    """Select the scale and estimate the clutter density at each point of `tree`.

    Raises `NoSurfaceError` if no level has a valley.

    Parameters
    ----------
    ids : shape (point_count,), the point ids that seed the subsamples
    k : the neighbor count at every level
    scan_line_gaps : shape (point_count,), the distance between scan lines; 0 where unknown
    reference_count : the size of cloud for which the probes are spaced; by default that of `tree`
    """
    variates = generate_uniform_variates(ids, "levels")
    probe_fraction = PROBE_COUNT_FACTOR / (reference_count or len(ids)) ** 0.5
    probe_tree = prune_kdtree(tree, generate_uniform_variates(ids, "scale") < probe_fraction)[0]
    probes, probe_count = probe_tree.points, len(probe_tree.points)
    regions = find_neighbors(probe_tree, probes, min(REGION_PROBE_COUNT, probe_count)).indices
    best_costs, fractions, spacings = np.full((3, probe_count), np.inf)
    # flank_offsets[0] belongs to the current level, and flank_offsets[1] to the best level.
    statistics, flank_offsets = np.zeros((4, probe_count)), np.zeros((2, probe_count, 3))
    is_surface, previous_thickness = np.zeros(probe_count, bool), np.zeros(probe_count)
    is_single_layer = np.zeros(probe_count, bool)
    is_active, level, halving_count = np.ones(probe_count, bool), tree, 0
    while is_active.any() and (not halving_count or len(level.points) > MIN_NEIGHBORHOOD_COUNT * k):
        max_thickness = MAX_COARSE_THICKNESS if halving_count >= MIN_COARSE_HALVING_COUNT else 1.0
        statistics[:, is_active], flank_offsets[0, is_active] = _measure_level(
            level, probes[is_active], k, max_thickness
        )
        is_valley, level_spacings = statistics[0] > 0, statistics[3]
        valley_fractions, nonuniformity, thickness = (
            average_over_neighbors(values, regions) for values in statistics[:3]
        )
        costs = (
            nonuniformity**2
            + HALVING_PENALTY * halving_count**0.5
            + THICKNESS_PENALTY * halving_count * thickness**2
        )
        is_active &= ~_is_near_finer_valley(
            probes, np.isfinite(best_costs), level_spacings * k**0.5
        )
        # The valley test fails when a flank hits the opposite side of a thin wall, so a surface
        # whose neighborhood became flatter remains a surface.
        is_surface = (is_valley & (valley_fractions >= MIN_VALLEY_FRACTION)) | (
            is_surface & (thickness < previous_thickness)
        )
        is_better = is_active & is_surface & (costs < best_costs)
        best_costs[is_better], fractions[is_better] = costs[is_better], 0.5**halving_count
        spacings[is_better], flank_offsets[1, is_better] = (
            level_spacings[is_better],
            flank_offsets[0, is_better],
        )
        # Stop once the neighborhood includes the opposite side of a wall: coarser levels would
        # merge both sides into one surface.
        is_single_layer |= (
            is_better
            & (nonuniformity < MAX_NONUNIFORMITY)
            & (thickness < MAX_SINGLE_LAYER_THICKNESS)
        )
        is_active &= ~(is_single_layer & (thickness > MIN_DOUBLE_LAYER_THICKNESS))
        halving_count, previous_thickness = halving_count + 1, thickness
        is_active &= best_costs > HALVING_PENALTY * halving_count**0.5
        level = prune_kdtree(tree, variates < 0.5**halving_count)[0]
    if not (has_scale := np.isfinite(best_costs)).any():
        raise NoSurfaceError(NO_SURFACE_MESSAGE)

    clutter_spacings = _estimate_clutter_spacings(
        tree, probes[has_scale], flank_offsets[1, has_scale]
    )
    probe_values = np.column_stack([fractions[has_scale], spacings[has_scale], clutter_spacings])
    if scan_line_gaps.any():
        is_probe = variates < 1 / 4
        scan_line_gaps = compute_regional_quantiles(
            tree.points[is_probe], scan_line_gaps[is_probe], REGION_PROBE_COUNT // 2, tree
        )
    fractions, spacings, clutter_spacings = compute_regional_quantiles(
        probes[has_scale], probe_values, REGION_PROBE_COUNT, tree
    ).T
    return LocalScale(fractions, spacings, clutter_spacings, scan_line_gaps)


def _measure_level(
    level: KDTree, probes: Points, k: int, max_thickness: float
) -> tuple[Floats, Points]:
    """Measure the neighborhood of each probe in one level.

    Returns
    -------
    statistics : shape (4, probe_count): valley indicator, nonuniformity, thickness and spacing
    flank_offsets : shape (probe_count, 3)
    """
    contrasts, deviations, squared_slopes, flank_offsets = measure_valleys(
        level, probes, k, max_thickness
    )
    if len(level.points) > MIN_NEIGHBORHOOD_COUNT * 2 * k:
        should_retry = contrasts < MIN_PROBE_CONTRAST
        contrasts[should_retry] = measure_valleys(
            level, probes[should_retry], 2 * k, max_thickness
        ).contrasts
    thickness, aspect_ratios = deviations[:, :2].T / (deviations[:, 2] + 1e-300)
    nonuniformity = squared_slopes + np.maximum(EXPECTED_ASPECT_RATIO - aspect_ratios, 0) / 2
    # k points of a surface fill a disk whose mean squared radius is k spacing² / 2π.
    spacings = np.linalg.norm(deviations, axis=1) * np.sqrt(2 * np.pi / k)
    # Clutter is never flat, so a flank that fails a flat neighborhood has hit the other side of a
    # wall.
    is_flat = (thickness < MAX_SINGLE_LAYER_THICKNESS * aspect_ratios) & (
        nonuniformity < MAX_NONUNIFORMITY
    )
    is_valley = is_flat | (contrasts > MIN_PROBE_CONTRAST)
    return np.array([is_valley, nonuniformity, thickness, spacings]), flank_offsets


def _is_near_finer_valley(probes: Points, has_scale: Mask, radii: Floats) -> Mask:
    """Mark the probes without a scale within `radii` of one that has it: its noise or clutter."""
    if not has_scale.any():
        return has_scale
    return ~has_scale & (find_nearest_point(build_kdtree(probes[has_scale]), probes)[1] < radii)


def _estimate_clutter_spacings(tree: KDTree, probes: Points, flank_offsets: Points) -> Floats:
    """Estimate λ^(−1/3) from the largest empty ball on the denser side of each valley."""
    radii = [
        np.max(
            [
                find_nearest_point(tree, probes + sign * multiple * flank_offsets)[1]
                for multiple in CLUTTER_OFFSET_MULTIPLES
            ],
            axis=0,
        )
        for sign in (1, -1)
    ]
    # The median volume of that ball in a Poisson process of unit density.
    median_volume = -np.log(1 - (1 - 0.5**0.5) ** (1 / len(CLUTTER_OFFSET_MULTIPLES)))
    return np.minimum(*radii) / np.cbrt(median_volume / (4 / 3 * np.pi))
