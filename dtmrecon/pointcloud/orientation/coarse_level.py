"""Orientation of a coarse level of the whole cloud, on which every term of the energy is known.

A connected component is either an object, which bounds a solid and was scanned from outside, or a
part of a scene. The evidence v of `energy.py` is

    object:  winding number
    scene:   sensors + support planes + gravity + convexity + free space
             + winding number on the walls whose two sides were both scanned

Sensors are evidence for that choice, but an object ignores them, so a false sensor cannot outvote a
solid. `closedness.py` makes the choice.
"""

from __future__ import annotations

import logging

import numpy as np

from dtmrecon.core.arrays import Mask
from dtmrecon.pointcloud.noise import TRUNCATION_RATIO
from dtmrecon.pointcloud.orientation import scene_terms
from dtmrecon.pointcloud.orientation.closedness import measure_closedness
from dtmrecon.pointcloud.orientation.clustering import build_coarse_level
from dtmrecon.pointcloud.orientation.coarse_field import CoarseDipoleField
from dtmrecon.pointcloud.orientation.dipoles import fit_dipoles
from dtmrecon.pointcloud.orientation.energy import SENSOR_WEIGHT, minimize_energy
from dtmrecon.pointcloud.orientation.free_space import compute_free_space_evidence
from dtmrecon.pointcloud.orientation.interior_sensors import locate_interior_sensors
from dtmrecon.pointcloud.orientation.line_of_sight import MIN_VIEW_COSINE
from dtmrecon.pointcloud.orientation.normals import estimate_unoriented_normals
from dtmrecon.pointcloud.orientation.priors import PointPriors
from dtmrecon.pointcloud.outliers.artifacts import is_small_component
from dtmrecon.pointcloud.quantization import WeightedPoints
from dtmrecon.pointcloud.samples import MIN_ONE_SIDED_FRACTION
from dtmrecon.spatial.connected_components import (
    label_masked_components,
)
from dtmrecon.spatial.kdtree import prune_kdtree
from dtmrecon.spatial.planes import compute_row_dots

logger = logging.getLogger(__name__)

# The weights of the terms, in couplings of two neighbors on a plane, of which a sample has 11.
# The winding number decides smooth regions from about 200 samples. From 0.7 to 1.5 the error is the
# same; at 4, the boundary of an open surface gets two sides.
WINDING_WEIGHT = 1.5
# Free space decides regions from about 100 samples. The error changes little from 0.6 to 2.
FREE_SPACE_WEIGHT = 2.0
# Support planes, gravity and convexity decide only the regions that are weakly coupled to the rest.
SHAPE_WEIGHT = 0.3


def orient_coarse_level(clusters: WeightedPoints, priors: PointPriors) -> CoarseDipoleField:
    """Orient a coarse level of `clusters`. `priors.directions` has one row per cluster."""
    level = build_coarse_level(clusters, priors.directions)
    clusters, layers, graph = level.clusters, level.layers, level.clusters.graph

    # Fit a solid, and decide which components are objects.
    dipoles = fit_dipoles(clusters, layers)
    estimate = estimate_unoriented_normals(clusters)
    support, is_on_plane = scene_terms.compute_support_evidence(clusters, estimate.normals)
    closedness = measure_closedness(level, dipoles, support, priors.orientation_viewpoints)
    if (
        priors.search_sensors
        and not _is_mostly_scene(clusters, closedness > 0)
        and len(sensors := locate_interior_sensors(clusters, dipoles.directions))
    ):
        logger.info("Orientation: %d sensors inside the surface explain its density", len(sensors))
        level, closedness = level._replace(directions=-dipoles.directions), 0 * closedness
    is_object = closedness > 0
    is_wall = np.isfinite(layers.wall_thicknesses)
    is_clean_wall = (
        is_wall
        & (layers.noise < TRUNCATION_RATIO * graph.spacings)
        & (2 * layers.wall_thicknesses > graph.spacings)
    )
    is_clean_wall &= (
        graph.smooth(graph.compute_aligned_fractions(dipoles.directions), 2)
        < MIN_ONE_SIDED_FRACTION
    )
    solid_weights = dipoles.solid_weights * (is_object | is_clean_wall)
    winding_weights = WINDING_WEIGHT * solid_weights * np.where(is_object, closedness**2, 1)
    logger.info(
        "Orientation: of %d dipoles, %.0f%% are on objects and %.0f%% on large planes",
        len(is_object),
        100 * is_object.mean(),
        100 * is_on_plane.mean(),
    )

    # Minimize the energy. The free-space term depends on the others, so it is added last.
    estimate = estimate_unoriented_normals(clusters, dipoles.directions, solid_weights > 0.5)
    normals = estimate.normals
    scene_evidence = np.zeros_like(normals)
    if not is_object.all():
        # The more of a cloud is planes, the more of the rest is the concave corners between them.
        convexity_weight = max(1 - 2.5 * is_on_plane.mean(), 0.25)
        convexity_weights = convexity_weight * (estimate.is_reliable & ~is_on_plane)
        scene_evidence = SENSOR_WEIGHT * level.directions + SHAPE_WEIGHT * (
            support
            + scene_terms.compute_gravity_evidence(clusters, normals, is_on_plane, priors.up)
            + scene_terms.compute_convexity_evidence(clusters, normals) * convexity_weights[:, None]
        )

    fields = compute_row_dots(scene_evidence, normals) * ~is_object
    fields += winding_weights * compute_row_dots(dipoles.directions, normals)
    if is_scene := _is_mostly_scene(clusters, is_object):
        free_space = compute_free_space_evidence(
            clusters, normals, estimate.couplings, fields, priors.orientation_viewpoints
        )
        fields += FREE_SPACE_WEIGHT * compute_row_dots(free_space, normals) * ~is_object
    normals = normals * minimize_energy(graph.neighbor_indices, estimate.couplings, fields)[:, None]
    is_confirmed = compute_row_dots(normals, dipoles.directions) > -MIN_VIEW_COSINE
    is_solid = solid_weights * graph.smooth(is_confirmed) > 0.5
    moments = np.where(is_solid[:, None], dipoles.directions * dipoles.strengths[:, None], normals)
    # Beside an object, a component without dipoles is a flake, or too thin for this level.
    tree, indices = prune_kdtree(clusters.tree, is_scene | (dipoles.strengths > 0))
    moments *= clusters.compute_areas()[:, None]
    is_unresolved = is_object & ~layers.may_be_wall & (dipoles.deficits > 0)
    is_unresolved &= layers.noise < 2 * TRUNCATION_RATIO * graph.spacings  # noise is convex too
    regions = label_masked_components(is_unresolved, graph.neighbor_indices)
    # A large region with a deficit is an open surface.
    is_unresolved &= is_small_component(
        np.bincount(regions, clusters.masses), clusters.masses.sum()
    )[regions]
    masks = np.array([is_solid, is_solid & layers.may_be_wall, is_unresolved])
    return CoarseDipoleField(tree, moments[indices], graph.spacings[indices], *masks[:, indices])


def _is_mostly_scene(clusters: WeightedPoints, is_object: Mask) -> bool:
    """Test whether more than flakes lie outside the objects."""
    return bool(np.average(is_object, weights=clusters.masses) < 0.9)
