"""Oriented normals of all inliers: the energy at full resolution, guided by a coarse level."""

from __future__ import annotations

import logging
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Points, normalize_rows
from dtmrecon.pointcloud.layers import estimate_layers
from dtmrecon.pointcloud.noise import estimate_noise
from dtmrecon.pointcloud.orientation.coarse_field import CoarseDipoleField
from dtmrecon.pointcloud.orientation.coarse_level import orient_coarse_level
from dtmrecon.pointcloud.orientation.energy import SENSOR_WEIGHT, minimize_energy
from dtmrecon.pointcloud.orientation.line_of_sight import MIN_VIEW_COSINE
from dtmrecon.pointcloud.orientation.normals import estimate_unoriented_normals, relax_normals
from dtmrecon.pointcloud.orientation.priors import PointPriors
from dtmrecon.pointcloud.orientation.scene_terms import compute_convexity_evidence
from dtmrecon.pointcloud.quantization import WeightedPoints
from dtmrecon.spatial.connected_components import sum_by_label
from dtmrecon.spatial.planes import compute_row_dots

logger = logging.getLogger(__name__)

# No coarse level is oriented if this fraction of the clusters have a prior direction.
MIN_PRIOR_FRACTION = 0.9
# The coarse level decides smooth regions from about 25 of its own samples. From 2 to 10 the error
# is the same.
COARSE_FIELD_WEIGHT = 4.0
# A solid is misjudged only in small regions, as under a flake. With this weight the smoothness term
# restores those of up to 2,500 samples; with 0.15, rough regions go wrong.
SOLID_WEIGHT = 0.4


class OrientationResult(NamedTuple):
    """Oriented normals and noise, with one row per inlier."""

    normals: Points
    noise: Floats  # standard deviation about the surface
    dipoles: CoarseDipoleField | None  # the coarse level; None if priors gave the orientation


def estimate_normals_and_noise(
    inliers: WeightedPoints, cluster_radii: Floats, priors: PointPriors
) -> OrientationResult:
    """Minimize the energy of `energy.py` over all inliers, and measure the noise on each side.

    Parameters
    ----------
    inliers : points of unit mass
    cluster_radii : shape (inlier_count,), the radii of the clusters that share one normal
    priors : from `compute_point_priors`
    """
    clusters, labels = inliers.quantize(cluster_radii, priors.directions)
    priors = priors._replace(directions=normalize_rows(sum_by_label(labels, priors.directions)))
    field, prior_fraction = priors.coarse_field, priors.has_direction().mean()
    if prior_fraction >= MIN_PRIOR_FRACTION:
        field = None
        logger.info(
            "Orientation: %.0f%% of the inliers have a prior direction, so no dipoles are fitted",
            100 * prior_fraction,
        )
    elif field is None or _has_unresolved_walls(clusters, field):
        field = orient_coarse_level(clusters, priors)
    normals = _orient_clusters(clusters, priors.directions, field)[labels]
    return OrientationResult(normals, estimate_noise(inliers.tree, inliers.ids, normals), field)


def _has_unresolved_walls(clusters: WeightedPoints, field: CoarseDipoleField) -> bool:
    """Test whether most of a tile is walls that are too thin for the whole cloud's field."""
    spacing = float(np.median(field.spacings))
    thicknesses = estimate_layers(clusters, spacing).wall_thicknesses
    return bool(np.mean(thicknesses < spacing) > 0.5)


def _orient_clusters(
    clusters: WeightedPoints, prior_directions: Points, field: CoarseDipoleField | None
) -> Points:
    graph = clusters.graph
    if field is None:
        estimate, evidence = estimate_unoriented_normals(clusters), np.zeros_like(prior_directions)
    else:
        directions, is_solid, is_wall, is_unresolved, field_spacings = field.evaluate_directions(
            clusters.points
        )
        spacing_ratios = np.minimum(graph.spacings / field_spacings, 1)
        estimate = estimate_unoriented_normals(
            clusters, directions, is_solid, is_wall & (spacing_ratios > 0.5)
        )
        # This weight makes the field decide regions of the same size, whatever the finer spacing.
        weights = np.where(
            is_solid | is_unresolved, SOLID_WEIGHT, COARSE_FIELD_WEIGHT * spacing_ratios
        )
        evidence = weights[:, None] * directions
        if is_unresolved.any():  # what the coarse level misses is small, and hence convex
            convexity = compute_convexity_evidence(clusters, estimate.normals)
            evidence += 2 * SOLID_WEIGHT * convexity * is_unresolved[:, None]
        prior_directions = prior_directions * ~is_solid[:, None]
    fields = compute_row_dots(evidence + SENSOR_WEIGHT * prior_directions, estimate.normals)
    normals = relax_normals(
        clusters, estimate, minimize_energy(graph.neighbor_indices, estimate.couplings, fields)
    )
    # The relaxation knows no sensors, and may have turned a normal away from its own.
    normals[compute_row_dots(normals, prior_directions) < -MIN_VIEW_COSINE] *= -1
    return normals
