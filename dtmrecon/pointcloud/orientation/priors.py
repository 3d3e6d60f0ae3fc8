"""Orientation priors that precede any surface fit: lines of sight, and the normals in a file.

Stored normals are often unoriented, or all flipped toward one position, so they are validated
first. They are consistent if the smoothness term of the energy flips few of them.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points, normalize_rows
from dtmrecon.core.geometry import PointCloud
from dtmrecon.pointcloud.orientation.coarse_field import CoarseDipoleField
from dtmrecon.pointcloud.orientation.energy import compute_couplings, minimize_energy
from dtmrecon.pointcloud.samples import MIN_PARALLEL_COSINE
from dtmrecon.pointcloud.sensors.coverage import ViewCoverage
from dtmrecon.pointcloud.sensors.locator import LocatedSensor
from dtmrecon.pointcloud.sensors.range_images import group_by_viewpoint
from dtmrecon.spatial.neighbor_graph import NeighborGraph
from dtmrecon.spatial.planes import compute_row_dots
from dtmrecon.spatial.point_ids import build_canonical_kdtree, compute_point_ids
from dtmrecon.spatial.random_variates import generate_uniform_variates

logger = logging.getLogger(__name__)

# In a subsample this small, a seam between opposite orientations contains a measurable fraction.
PROBE_COUNT = 10_000
# A normal fits the surface if most neighbors have a parallel or antiparallel normal, and an
# elevation above its tangent plane of at most this sine.
MAX_ELEVATION_SINE = 0.4
# At least this fraction of consistent normals fit the surface. The others may belong to outliers.
MIN_FITTING_FRACTION = 0.15
# Their weight in the energy. At 0.02, they would outweigh the creases of a box.
STORED_NORMAL_WEIGHT = 0.004
# The smoothness term flips under this fraction of consistent normals. A flip toward one direction
# or position affects at least one face of a box, a sixth.
MAX_FLIPPED_FRACTION = 0.12
# An airborne survey is at least this many times wider than it is high.
MIN_SURVEY_ASPECT_RATIO = 1.5
# The median cosine between its normals and the vertical is at least this.
MIN_VERTICAL_COSINE = 0.7
# From this altitude, rays are effectively parallel.
ALTITUDE_IN_RADII = 20.0


class OrientationPriors(NamedTuple):
    """The orientation evidence that applies to a whole cloud."""

    # Shape (viewpoint_count, 3): positions in front of the surface that are not ray origins.
    orientation_viewpoints: Points
    has_consistent_normals: bool
    is_seen_from_above: bool
    # The orientation of a coarse level, which already accounts for the other fields.
    coarse_field: CoarseDipoleField | None = None
    up: Floats | None = None  # the unit vector against gravity, if it is known
    search_sensors: bool = True  # whether sensors may be inferred from the density


NO_PRIORS = OrientationPriors(
    np.empty((0, 3)), has_consistent_normals=False, is_seen_from_above=False
)


class PointPriors(NamedTuple):
    """The orientation evidence for a set of points."""

    directions: Points  # per point, a unit vector into its front half-space; zero if unknown
    orientation_viewpoints: Points  # positions that the surface as a whole faces
    coarse_field: CoarseDipoleField | None = None
    up: Floats | None = None
    search_sensors: bool = True

    def has_direction(self) -> Mask:
        return compute_row_dots(self.directions, self.directions) > 0


def find_orientation_priors(
    cloud: PointCloud,
    sensors: Sequence[LocatedSensor],
    *,
    is_survey: bool,
    search_sensors: bool = True,
) -> OrientationPriors:
    """Collect the orientation evidence of a cloud.

    A view from above, or a viewpoint estimated from the density, is used only in the absence of
    sensors and consistent normals.

    Parameters
    ----------
    sensors : `SensorLocator.sensors` after it has processed `cloud`
    is_survey : whether the file format implies that z points up
    search_sensors : False to estimate no viewpoint from the density
    """
    scans = {
        tuple(viewpoint): indices for viewpoint, indices in group_by_viewpoint(cloud.viewpoints)
    }

    def is_orientation_only(viewpoint: Floats, source: str) -> bool:
        """Test for a detected sensor without points, or a given one that cannot see its points."""
        if (indices := scans.get(tuple(viewpoint))) is None:
            return source == "found"
        return source == "given" and not ViewCoverage(cloud.points[indices]).is_visible_from(
            viewpoint
        )

    viewpoints = [sensor.viewpoint for sensor in sensors if is_orientation_only(*sensor)]
    has_consistent_normals = cloud.normals is not None and are_normals_consistent(
        cloud.points, cloud.normals
    )
    is_top_view = False
    if not sensors and cloud.viewpoints is None and not has_consistent_normals:
        coverage = ViewCoverage(cloud.points)
        is_top_view = is_survey and is_seen_from_above(cloud.points, coverage)
        if (
            search_sensors
            and not is_top_view
            and coverage.has_enough_probes
            and (estimate := coverage.estimate_orientation_viewpoint()) is not None
        ):
            viewpoints.append(estimate)
    logger.info(
        "Orientation priors: %d scans with a viewpoint, %d viewpoints for orientation only, "
        "consistent normals: %s, seen from above: %s",
        len(scans),
        len(viewpoints),
        has_consistent_normals,
        is_top_view,
    )
    return OrientationPriors(
        np.reshape(viewpoints, (-1, 3)),
        has_consistent_normals,
        is_top_view,
        search_sensors=search_sensors,
    )


def drop_orientation_viewpoints(cloud: PointCloud, priors: OrientationPriors) -> PointCloud:
    """Replace the per-point viewpoints that are not true ray origins by NaN."""
    if cloud.viewpoints is None or not len(priors.orientation_viewpoints):
        return cloud
    should_drop = np.any(
        [
            (cloud.viewpoints == viewpoint).all(axis=1)
            for viewpoint in priors.orientation_viewpoints
        ],
        axis=0,
    )
    return replace(cloud, viewpoints=np.where(should_drop[:, None], np.nan, cloud.viewpoints))


def compute_point_priors(
    cloud: PointCloud, indices: Indices, priors: OrientationPriors
) -> PointPriors:
    """Compute the prior direction of the points in `indices`.

    A line of sight overrides a consistent normal, which overrides the view from above.
    """
    directions = np.broadcast_to([0.0, 0.0, priors.is_seen_from_above], (len(indices), 3))
    if cloud.normals is not None and priors.has_consistent_normals:
        directions = normalize_rows(cloud.normals[indices].astype(float))
    if cloud.viewpoints is not None:
        view_vectors = cloud.viewpoints[indices] - cloud.points[indices]
        directions = np.where(np.isnan(view_vectors), directions, normalize_rows(view_vectors))
    # A coarse field already accounts for the orientation viewpoints. Applying them again would be
    # wrong for a tile on the far side of the surface that faces them.
    return PointPriors(
        directions,
        priors.orientation_viewpoints
        if priors.coarse_field is None
        else NO_PRIORS.orientation_viewpoints,
        priors.coarse_field,
        priors.up,
        priors.search_sensors,
    )


def are_normals_consistent(points: Points, normals: Points) -> bool:
    """Test whether `normals` fit the surface and are oriented. Zero normals are ignored."""
    normals = normalize_rows(normals.astype(float))
    has_normal = normals.any(axis=1)
    ids = compute_point_ids(points)
    variates = generate_uniform_variates(ids, "normals")
    if not (is_probe := has_normal & (variates * has_normal.sum() < PROBE_COUNT)).any():
        return False
    tree, indices = build_canonical_kdtree(points, ids, is_probe)
    points, normals, indices = tree.points, normals[indices], NeighborGraph(tree).neighbor_indices
    offsets = points[indices] - points[:, None]
    cosines = np.einsum("qx,qkx->qk", normals, normals[indices])
    signed_heights = np.einsum("qx,qkx->qk", normals, offsets)
    # is_symmetric: each of the two points is behind the other, or each is in front of the other.
    heights, is_symmetric = (
        np.abs(signed_heights),
        signed_heights * np.einsum("qkx,qkx->qk", normals[indices], offsets) < 0,
    )
    distances = np.linalg.norm(offsets, axis=2)
    fits_surface = (
        (np.abs(cosines) > MIN_PARALLEL_COSINE) & (heights <= MAX_ELEVATION_SINE * distances)
    ).mean(axis=1) > 0.5

    # Opposite normals also occur across a thin wall, but there the heights exceed the roughness.
    is_aligned = cosines > MIN_PARALLEL_COSINE
    roughness = np.sqrt(
        (is_aligned * heights**2).sum(axis=1) / np.maximum(is_aligned.sum(axis=1) - 1, 1)
    )
    is_across_wall = (
        (cosines < -MIN_PARALLEL_COSINE)
        & is_symmetric
        & (heights > 2 * roughness[:, None] + 0.01 * distances)
    )
    couplings = compute_couplings(points, normals, indices) * (
        fits_surface[:, None] & fits_surface[indices] & ~is_across_wall
    )
    signs = minimize_energy(indices, couplings, np.full(len(points), STORED_NORMAL_WEIGHT))
    flipped_count = np.count_nonzero(signs < 0)
    logger.debug(
        "Stored normals: %d of %d probes fit the surface, and the smoothness term flips %d",
        fits_surface.sum(),
        len(points),
        flipped_count,
    )
    return bool(
        fits_surface.mean() > MIN_FITTING_FRACTION
        and flipped_count < MAX_FLIPPED_FRACTION * fits_surface.sum()
    )


def is_seen_from_above(points: Points, coverage: ViewCoverage) -> bool:
    """Test whether a cloud is wide, mostly horizontal, and one layer in z apart from foliage."""
    low, high = np.quantile(points[:: 1 + len(points) // PROBE_COUNT], [0.01, 0.99], axis=0)
    if (high - low)[:2].max() < MIN_SURVEY_ASPECT_RATIO * (high - low)[2]:
        return False
    viewpoint = coverage.center + [0, 0, ALTITUDE_IN_RADII * coverage.radius]
    return not coverage.has_enough_probes or (
        coverage.is_visible_from(viewpoint)
        and coverage.compute_incidence_cosine(viewpoint) > MIN_VERTICAL_COSINE
    )
