"""The stage that turns a raw point cloud into oriented samples of its surface.

`compute_samples` is the entry point for a cloud in memory, and `compute_tile_samples` for one tile.
Both run `_sample_surface`, which lists the steps in order.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Colors, Floats, Indices, Mask, Points
from dtmrecon.core.errors import NoSurfaceError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.pointcloud.denoising import fit_patches
from dtmrecon.pointcloud.noise import MIN_RELATIVE_NOISE
from dtmrecon.pointcloud.orientation.coarse_field import CoarseDipoleField, build_coarse_field
from dtmrecon.pointcloud.orientation.estimation import OrientationResult, estimate_normals_and_noise
from dtmrecon.pointcloud.orientation.priors import (
    NO_PRIORS,
    OrientationPriors,
    compute_point_priors,
    drop_orientation_viewpoints,
)
from dtmrecon.pointcloud.outliers.artifacts import find_artifacts
from dtmrecon.pointcloud.outliers.inliers import find_inliers
from dtmrecon.pointcloud.outliers.mixture import MixtureFit, fit_mixture, recover_inliers
from dtmrecon.pointcloud.pilot import PilotSurface, fit_pilot
from dtmrecon.pointcloud.quantization import WeightedPoints
from dtmrecon.pointcloud.samples import MIN_ONE_SIDED_FRACTION, OrientedSamples
from dtmrecon.pointcloud.scale import (
    MIN_INLIER_COUNT,
    NO_SURFACE_MESSAGE,
    LocalScale,
    estimate_scale,
    prune_to_surface,
)
from dtmrecon.pointcloud.scan_pattern import PreprocessedCloud, RoundingSteps, remove_scan_pattern
from dtmrecon.pointcloud.sensors.mixed_pixels import find_mixed_pixels
from dtmrecon.runtime.memory import get_memory_budget, require_memory
from dtmrecon.spatial.connected_components import label_components, sum_by_label
from dtmrecon.spatial.duplicates import merge_duplicates
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbor_graph import NeighborGraph
from dtmrecon.spatial.planes import compute_row_dots
from dtmrecon.spatial.point_ids import build_canonical_kdtree, compute_point_ids

logger = logging.getLogger(__name__)

# Enough neighbors for a stable plane fit, and few enough to lie on one side of a thin wall.
DEFAULT_K = 24
# The inlier test also uses k / 2 neighbors, which must still span a plane.
MIN_K = 8
BYTES_PER_NEIGHBOR = 8
# The curvature bias is corrected down to this radius of curvature.
MIN_CURVATURE_RADIUS_IN_SIGMAS = 2.5
# Standard deviation along a ray that rounding and dithering leave: √(1/12 + 1/12).
ROUNDING_NOISE_IN_STEPS = 6**-0.5
# The pixels in one matching window of a depth camera have correlated errors, as do the rays that
# stop in one splat. Such noise averages out like independent noise that is this many times larger.
CORRELATED_NOISE_FACTOR = 3.0
# Posterior-to-noise variance ratio above which a sample counts as unfitted.
MAX_VARIANCE_RATIO = 0.3
# It is dropped only if the ratio also exceeds its neighbors' median by this factor, which keeps
# rough ground.
MAX_VARIANCE_RATIO_IN_MEDIANS = 3.0
# A logged median is taken over about this many values, so that its cost is negligible.
LOGGED_VALUE_COUNT = 1000


class SamplingParameters(NamedTuple):
    """The user's settings, and the properties of the whole cloud that every tile shares."""

    total_point_count: int
    k: int  # neighbor count at which the scale selection starts
    noise: float | None  # standard deviation of the points; None to estimate it locally
    smoothing: float  # factor on the noise in the final fit
    priors: OrientationPriors
    # Probes are as sparse as in a cloud of this size, so that overlapping tiles use the same ones.
    coarse_point_count: int = 0
    rounding: RoundingSteps | None = None  # None to estimate the steps from the points


@dataclass(frozen=True, eq=False)
class SamplingResult:
    """Oriented samples, and the assignment of the input points to them."""

    samples: OrientedSamples  # in the order of `tree`
    tree: KDTree
    sample_indices: Indices  # shape (point_count,): each point's sample; -1 for an outlier
    parameters: SamplingParameters
    dipoles: CoarseDipoleField | None = None  # source of the orientation; None if priors gave it

    @property
    def inlier_mask(self) -> Mask:
        return self.sample_indices >= 0

    def build_tile_parameters(self, rounding: RoundingSteps) -> SamplingParameters:
        """Build parameters that impose this coarse result's orientation and `rounding` on tiles."""
        coarse_field = build_coarse_field(self.samples, self.tree, self.dipoles)
        return self.parameters._replace(
            priors=self.parameters.priors._replace(coarse_field=coarse_field), rounding=rounding
        )

    def get_point_normals(self) -> Points:
        """Return the normal of each point's sample; shape (point_count, 3), zero for outliers."""
        return np.where(self.inlier_mask[:, None], self.samples.normals[self.sample_indices], 0.0)


class _InlierSelection(NamedTuple):
    """The points that pass the density test and are not mixed pixels."""

    points: WeightedPoints  # unit masses; `source_indices` index the preprocessed cloud
    is_ambiguous: Mask  # one entry per point of the preprocessed cloud; see `InlierMasks`


class _FinalFit(NamedTuple):
    """The denoised pilot samples."""

    points: Points
    normals: Points
    standard_errors: Floats
    effective_noise: Floats  # the σ that the fit assumed, with smoothing and correlation applied


class _SampleAssignment(NamedTuple):
    """Samples in tree order, their tree, and each preprocessed point's sample index or -1."""

    samples: OrientedSamples
    tree: KDTree
    sample_indices: Indices


def compute_samples(
    cloud: PointCloud,
    priors: OrientationPriors = NO_PRIORS,
    *,
    k: int | None = None,
    noise: float | None = None,
    smoothing: float = 1.0,
    total_point_count: int | None = None,
) -> SamplingResult:
    """Compute oriented samples of the surface in `cloud`, and classify its points.

    Duplicate points count once, and points of zero weight are ignored. Raises `NoSurfaceError` if
    the cloud contains no surface.

    Parameters
    ----------
    priors : from `find_orientation_priors`
    k : the neighbor count at which the scale selection starts
        None means `DEFAULT_K`. Values below `MIN_K` are raised to it.
    noise : the standard deviation of the points, in their units; None to estimate it locally
    smoothing : a factor on the noise in the final fit
    total_point_count : the size of the whole cloud, if `cloud` is a uniform random subsample of it
    """
    first_occurrences, is_included, weights = merge_duplicates(cloud)
    if weights is not None:
        weights = weights / weights[is_included].mean()
    if is_included.sum() < 2 * (k := max(k or DEFAULT_K, MIN_K)):
        raise NoSurfaceError(
            f"{is_included.sum():,} distinct points are too few to find a surface: k = {k:,} needs "
            f"at least {2 * k:,}; use --surface offset for a shell around them"
        )
    max_k = int(get_memory_budget() / (BYTES_PER_NEIGHBOR * len(cloud)))
    require_memory(BYTES_PER_NEIGHBOR * k * len(cloud), f"k = {k:,}", f"lower it to {max_k:,}")
    ids = compute_point_ids(cloud.points)
    parameters = SamplingParameters(
        total_point_count or len(cloud), k, noise, smoothing, priors, int(is_included.sum())
    )
    result = compute_tile_samples(replace(cloud, weights=weights), ids, is_included, parameters)
    # A few clusters of outliers can pass for a small surface, which leaves the rest unexplained.
    if len(result.samples.ids) * result.inlier_mask[is_included].mean() < MIN_INLIER_COUNT / 4:
        raise NoSurfaceError(NO_SURFACE_MESSAGE)
    return replace(result, sample_indices=result.sample_indices[first_occurrences])


def compute_tile_samples(
    cloud: PointCloud, ids: Indices, is_included: Mask, parameters: SamplingParameters
) -> SamplingResult:
    """Compute oriented samples for one tile of a cloud, or for all of it.

    Parameters
    ----------
    cloud : the points of the tile and its halo
    ids : shape (point_count,), from `compute_point_ids`, which seed all random choices
    is_included : shape (point_count,), the points to use; the others get the sample index -1
    """
    tree, point_indices = build_canonical_kdtree(cloud.points, ids, is_included)
    cloud = drop_orientation_viewpoints(replace(cloud, properties={}), parameters.priors)
    scan = remove_scan_pattern(
        cloud.select(point_indices), tree, ids[point_indices], parameters.rounding
    )
    del tree
    result = _sample_surface(scan, parameters)
    sample_indices = np.full(len(cloud), -1, np.int32)
    sample_indices[point_indices[scan.source_indices[scan.is_measured]]] = result.sample_indices[
        scan.is_measured
    ]
    return replace(result, sample_indices=sample_indices)


def _sample_surface(scan: PreprocessedCloud, parameters: SamplingParameters) -> SamplingResult:
    """Run the steps of the stage. The result's `sample_indices` refer to the points of `scan`."""
    # Separate the surface from the clutter, and orient it.
    scale = _select_scale(scan, parameters)
    inliers = _select_inliers(scan, scale, parameters.k)
    orientation = _estimate_orientation_and_noise(scan, inliers.points, scale, parameters)

    # Fit an initial surface, and remove the regions that are not part of the object.
    pilot = _fit_pilot_surface(inliers.points, orientation, scale, parameters.total_point_count)
    pilot = _remove_artifacts(scan, pilot, inliers.is_ambiguous, parameters.priors)

    # Weight every point against that surface, and fit the final samples to the weighted points.
    graph = NeighborGraph(pilot.tree)
    mixture = _assign_points(scan, pilot, graph, scale, parameters)
    fit = _fit_final_surface(scan, pilot, graph, mixture, parameters.smoothing)
    samples = _build_samples(scan, pilot, graph, mixture, fit, scale, parameters.k)

    # Drop the samples that the fit does not support, and keep the points that it does.
    assignment = _drop_unsupported_samples(samples, pilot.tree, graph, mixture, fit)
    del samples, mixture  # `assignment` holds filtered copies of their large arrays
    _recover_surface_points(scan, assignment)
    return SamplingResult(*assignment, parameters, orientation.dipoles)


def _select_scale(scan: PreprocessedCloud, parameters: SamplingParameters) -> LocalScale:
    """Select the neighborhood size at which the cloud is a uniform surface."""
    k, point_count = parameters.k, int(scan.is_measured.sum())
    reference_count = max(point_count, parameters.coarse_point_count)
    scale = estimate_scale(scan.tree, scan.ids, k, scan.scan_line_gaps, reference_count)
    logger.info(
        "Scale: the DTM has a uniform valley at k = %.0f (search started at %d), with spacing %.3g "
        "on the surface and %.3g in the clutter (medians)",
        k / _estimate_median(scale.subsample_fractions),
        k,
        _estimate_median(scale.spacings),
        _estimate_median(scale.clutter_spacings),
    )
    return scale


def _select_inliers(scan: PreprocessedCloud, scale: LocalScale, k: int) -> _InlierSelection:
    """Select the points that are connected to a valley of the DTM and are not mixed pixels."""
    cloud = scan.cloud
    masks = find_inliers(scan.tree, scan.ids, scale, k)
    is_inlier = masks.certain | masks.ambiguous
    candidate_count = np.count_nonzero(is_inlier)
    if cloud.viewpoints is not None:
        is_inlier[is_inlier] = ~find_mixed_pixels(
            cloud.points[is_inlier], cloud.viewpoints[is_inlier], scan.ids[is_inlier]
        )
    logger.info(
        "Inliers: %d of %d points are connected to a valley; "
        "%d of these are ambiguous, and %d are rejected as mixed pixels",
        candidate_count,
        len(is_inlier),
        np.count_nonzero(masks.ambiguous),
        candidate_count - np.count_nonzero(is_inlier),
    )
    tree, indices = prune_to_surface(scan.tree, is_inlier)
    points = WeightedPoints(tree, np.ones(len(indices)), indices, scan.ids[indices])
    return _InlierSelection(points, masks.ambiguous)


def _estimate_orientation_and_noise(
    scan: PreprocessedCloud,
    inliers: WeightedPoints,
    scale: LocalScale,
    parameters: SamplingParameters,
) -> OrientationResult:
    """Estimate each inlier's oriented normal and noise. `parameters.noise` overrides the latter."""
    indices = inliers.source_indices
    priors = compute_point_priors(scan.cloud, indices, parameters.priors)
    normals, noise, dipoles = estimate_normals_and_noise(
        inliers, scale.cluster_radii[indices], priors
    )
    # The noise is at least the normal component of the rounding error along the ray.
    noise = np.maximum(
        noise,
        ROUNDING_NOISE_IN_STEPS
        * scan.range_steps[indices]
        * np.abs(compute_row_dots(normals, priors.directions)),
    )
    if parameters.noise is not None:
        noise = np.maximum(parameters.noise, MIN_RELATIVE_NOISE * scale.spacings[indices])
    logger.info(
        "Noise: median standard deviation %.3g, %s",
        _estimate_median(noise),
        "estimated from patch residuals" if parameters.noise is None else "set by the caller",
    )
    return OrientationResult(normals, noise, dipoles)


def _fit_pilot_surface(
    inliers: WeightedPoints,
    orientation: OrientationResult,
    scale: LocalScale,
    total_point_count: int,
) -> PilotSurface:
    """Fit an initial smooth surface to the inliers."""
    pilot = fit_pilot(inliers, orientation.normals, orientation.noise, scale, total_point_count)
    logger.info(
        "Pilot fit: %d inliers reduced to %d samples, at the separation that their noise and "
        "sampling pattern allow",
        len(inliers.ids),
        len(pilot.samples.points),
    )
    return pilot


def _remove_artifacts(
    scan: PreprocessedCloud, pilot: PilotSurface, is_ambiguous: Mask, priors: OrientationPriors
) -> PilotSurface:
    """Remove the pilot samples of regions that are surface-like only locally."""
    samples, tree = pilot
    indices, coarse_field = samples.source_indices, priors.coarse_field
    # In a tile, the surface outside the tile also contributes to the winding number.
    external_winding = 0.0 if coarse_field is None else coarse_field.compute_external_winding(tree)
    is_artifact = find_artifacts(
        samples,
        tree,
        scan.ids[indices],
        is_ambiguous[indices],
        external_winding=external_winding,
        has_viewpoint=scan.has_viewpoint[indices],
    )
    return samples.select(tree, ~is_artifact)


def _assign_points(
    scan: PreprocessedCloud,
    pilot: PilotSurface,
    graph: NeighborGraph,
    scale: LocalScale,
    parameters: SamplingParameters,
) -> MixtureFit:
    """Weight every point, earlier outliers included, as noise about the pilot or as clutter."""
    clutter_densities = scale.clutter_spacings[pilot.samples.source_indices] ** -3
    mixture = fit_mixture(
        scan.cloud,
        pilot.samples,
        pilot.tree,
        graph,
        clutter_densities,
        should_estimate_noise=parameters.noise is None,
    )
    logger.info(
        "Mixture: %d of %d points are explained as noise about the pilot (median standard "
        "deviation %.3g), and the others as clutter",
        np.count_nonzero(mixture.sample_indices >= 0),
        len(mixture.sample_indices),
        _estimate_median(mixture.noise),
    )
    return mixture


def _fit_final_surface(
    scan: PreprocessedCloud,
    pilot: PilotSurface,
    graph: NeighborGraph,
    mixture: MixtureFit,
    smoothing: float,
) -> _FinalFit:
    """Fit patches of every size to the weighted mean of each sample's points."""
    # Rounded ranges identify a depth camera, whose noise is correlated.
    rounded_fractions = graph.smooth(scan.range_steps[pilot.samples.source_indices] > 0)
    effective_noise = (
        smoothing * mixture.noise * (1 + (CORRELATED_NOISE_FACTOR - 1) * rounded_fractions)
    )
    del rounded_fractions
    fit = fit_patches(
        pilot.tree,
        scan.ids[pilot.samples.source_indices],
        mixture.means,
        mixture.projected_means,
        pilot.samples.normals,
        mixture.weights,
        effective_noise,
    )
    logger.debug(
        "Final fit: effective noise %.3g at smoothing %g, standard error %.3g (medians)",
        _estimate_median(effective_noise),
        smoothing,
        _estimate_median(fit.standard_errors),
    )
    return _FinalFit(fit.points, fit.normals, fit.standard_errors, effective_noise)


def _build_samples(
    scan: PreprocessedCloud,
    pilot: PilotSurface,
    graph: NeighborGraph,
    mixture: MixtureFit,
    fit: _FinalFit,
    scale: LocalScale,
    k: int,
) -> OrientedSamples:
    """Correct the curvature bias of the fit, and attach the attributes of each sample."""
    cloud, indices, noise = scan.cloud, pilot.samples.source_indices, mixture.noise
    mean_curvatures, curvatures = graph.estimate_curvatures(fit.points, fit.normals)
    # Noise displaces more points to the convex side, which biases the fit by σ² × mean curvature.
    limit = 1 / MIN_CURVATURE_RADIUS_IN_SIGMAS
    bias = noise * np.clip(mean_curvatures * noise, -limit, limit)
    return OrientedSamples(
        ids=scan.ids[indices],
        points=fit.points - bias[:, None] * fit.normals,
        normals=fit.normals,
        spacings=graph.spacings,
        areas=graph.estimate_areas(fit.normals),
        curvatures=curvatures,
        is_one_sided=graph.compute_aligned_fractions(fit.normals) > MIN_ONE_SIDED_FRACTION,
        noise=noise,
        standard_errors=fit.standard_errors,
        weights=mixture.weights,
        neighbor_counts=k / scale.subsample_fractions[indices],
        component_labels=label_components(graph.neighbor_indices, len(indices)),
        viewpoints=(cloud.points[:, :0] if cloud.viewpoints is None else cloud.viewpoints)[indices],
        colors=_average_colors(cloud, mixture.sample_indices, len(indices)),
    )


def _drop_unsupported_samples(
    samples: OrientedSamples,
    tree: KDTree,
    graph: NeighborGraph,
    mixture: MixtureFit,
    fit: _FinalFit,
) -> _SampleAssignment:
    """Drop the samples that no patch fitted, and those to which no point is assigned."""
    sample_count, neighbor_count = graph.neighbor_indices.shape
    variance_ratios = (fit.standard_errors / fit.effective_noise) ** 2
    median_ratios = np.sort(variance_ratios[graph.neighbor_indices], axis=1)[:, neighbor_count // 2]
    is_unfitted = variance_ratios > np.maximum(
        MAX_VARIANCE_RATIO_IN_MEDIANS * median_ratios, MAX_VARIANCE_RATIO
    )
    has_points = np.isin(np.arange(sample_count), mixture.sample_indices)
    logger.debug(
        "Support: of %d samples, %d are unfitted and %d have no assigned point",
        sample_count,
        np.count_nonzero(is_unfitted),
        sample_count - np.count_nonzero(has_points),
    )
    tree, kept_indices = prune_to_surface(tree, ~is_unfitted & has_points, samples.points)
    del has_points
    new_indices = np.full(sample_count + 1, -1, np.int32)  # the extra entry maps -1 to -1
    new_indices[kept_indices] = np.arange(len(kept_indices))
    return _SampleAssignment(
        samples.select(kept_indices), tree, new_indices[mixture.sample_indices]
    )


def _recover_surface_points(scan: PreprocessedCloud, assignment: _SampleAssignment) -> None:
    """Assign the rejected points that lie on the final surface, in `assignment.sample_indices`."""
    samples, tree, sample_indices = assignment
    assigned_count = np.count_nonzero(sample_indices >= 0)
    recover_inliers(scan.cloud.points, sample_indices, tree, samples.normals, samples.spacings)
    inlier_count = np.count_nonzero(sample_indices >= 0)
    logger.info(
        "Samples: %d samples represent %d inliers, of which %d were recovered on the final surface",
        len(samples.ids),
        inlier_count,
        inlier_count - assigned_count,
    )


def _average_colors(cloud: PointCloud, sample_indices: Indices, sample_count: int) -> Colors:
    """Compute the mean color of each sample's points; shape (sample_count, 0) without colors."""
    if cloud.colors is None:
        return np.empty((sample_count, 0), np.uint8)
    is_inlier = sample_indices >= 0
    point_counts = np.maximum(np.bincount(sample_indices[is_inlier], minlength=sample_count), 1)[
        :, None
    ]
    means = (
        sum_by_label(sample_indices[is_inlier], cloud.colors[is_inlier], sample_count)
        / point_counts
    )
    return means.round().astype(np.uint8)


def _estimate_median(values: Floats) -> float:
    """Estimate a median for the log, from about `LOGGED_VALUE_COUNT` of the values."""
    return float(np.median(values[:: 1 + len(values) // LOGGED_VALUE_COUNT]))
