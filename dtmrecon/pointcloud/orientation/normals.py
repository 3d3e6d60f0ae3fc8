"""Unoriented normals from planes, and their refinement once they are oriented.

A cluster without a reliable plane, as on a thin edge, is aligned with the field of the winding
number w of the other clusters, as in the reference:

    n ← −∇w / |∇w|

References
----------
Hou, Wang, Wang, Qin, Qian and He, "Iterative Poisson Surface Reconstruction (iPSR) for Unoriented
Points", 2022.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Mask, Points, normalize_rows
from dtmrecon.pointcloud.orientation.energy import compute_couplings
from dtmrecon.pointcloud.quantization import WeightedPoints
from dtmrecon.pointcloud.samples import MIN_PARALLEL_COSINE
from dtmrecon.pointcloud.scale import MIN_INLIER_COUNT
from dtmrecon.spatial.neighbors import find_neighbors
from dtmrecon.spatial.planes import (
    LocalPlanes,
    compute_row_dots,
    fit_planes,
    project_to_tangent_planes,
)
from dtmrecon.spatial.random_variates import generate_uniform_variates
from dtmrecon.spatial.winding_number import FastWindingNumber

# A neighborhood has a reliable normal if its thickness over its width is below this.
MAX_PLANAR_THICKNESS = 0.33
# A neighborhood whose width over its length is below this lies on a single scan line.
MAX_SCAN_LINE_ASPECT_RATIO = 0.15
# Iterations of n ← −∇w / |∇w|. More have no effect.
RELAXATION_ITERATION_COUNT = 3
# A normal has converged once two estimates of it agree to this cosine.
CONVERGENCE_COSINE = 0.98


class UnorientedNormals(NamedTuple):
    """Normals of arbitrary sign, with one row per cluster."""

    normals: Points
    couplings: Floats  # the smoothness term, in the shape of the graph's `neighbor_indices`
    plane_normals: Points  # of the nearest neighbors
    is_reliable: Mask  # whether the normal needs no relaxation


def estimate_unoriented_normals(
    clusters: WeightedPoints,
    solid_normals: Points | float = 0.0,
    is_solid: Mask | np.bool_ = np.False_,
    is_resolved: Mask | np.bool_ = np.False_,
) -> UnorientedNormals:
    """Fit a plane to the neighbors of each cluster, or to more of them if they are not planar.

    Parameters
    ----------
    solid_normals : shape (cluster_count, 3), which replace the larger planes where `is_solid`
    is_resolved : where `solid_normals` come from a wall that is about as fine as the clusters
        There they also replace a plane that contradicts them: scan lines on the two sides of a thin
        wall span a plane across it.
    """
    neighbor_indices = clusters.graph.neighbor_indices
    planes = fit_planes(clusters.points, neighbor_indices, clusters.masses)
    is_planar = (_compute_thickness(planes) < MAX_PLANAR_THICKNESS) & (
        ~is_resolved | (np.abs((planes.normals * solid_normals).sum(axis=1)) > MIN_PARALLEL_COSINE)
    )
    positions, normals = _fit_larger_planes(
        clusters, planes, ~is_planar & ~is_solid, neighbor_indices.shape[1]
    )
    normals = np.where((is_solid & ~is_planar)[:, None], solid_normals, normals)
    couplings = compute_couplings(positions, normals, neighbor_indices)
    return UnorientedNormals(normals, couplings, planes.normals, is_planar | is_resolved)


def relax_normals(clusters: WeightedPoints, estimate: UnorientedNormals, signs: Floats) -> Points:
    """Apply `signs`, and iterate n ← −∇w / |∇w| where plane and neighbors leave n in doubt."""
    normals, graph = estimate.normals * signs[:, None], clusters.graph
    matches_plane = np.abs(compute_row_dots(estimate.plane_normals, normals)) > CONVERGENCE_COSINE
    is_confirmed = matches_plane & (graph.compute_aligned_fractions(normals) == 1)
    if not len(indices := np.flatnonzero(~estimate.is_reliable & ~is_confirmed)):
        return normals
    winding, areas = FastWindingNumber(clusters.tree, graph.spacings), clusters.compute_areas()
    for _ in range(RELAXATION_ITERATION_COUNT):
        gradients = winding.evaluate_at_indices(normals * areas[:, None], indices)[1]
        new_normals = -normalize_rows(gradients)
        has_changed = compute_row_dots(new_normals, normals[indices]) < CONVERGENCE_COSINE
        normals[indices], indices = new_normals, indices[has_changed]
    return normals


def _compute_thickness(planes: LocalPlanes) -> Floats:
    """Return the relative thickness, or 1 on a scan line, whose plane is not the surface's."""
    return np.where(
        planes.standard_deviations[:, 1]
        < MAX_SCAN_LINE_ASPECT_RATIO * planes.standard_deviations[:, 2],
        1.0,
        planes.relative_thickness,
    )


def _fit_larger_planes(
    clusters: WeightedPoints, planes: LocalPlanes, mask: Mask, k: int
) -> tuple[Points, Points]:
    """Return positions and normals, with those in `mask` taken from the thinnest larger plane.

    The larger planes are fitted to `k` neighbors in random subsamples of the clusters.
    """
    positions, normals, thickness = (
        clusters.points.copy(),
        planes.normals.copy(),
        _compute_thickness(planes),
    )
    indices, variates = np.flatnonzero(mask), generate_uniform_variates(clusters.ids, "planes")
    for fraction in (1 / 4, 1 / 16):
        if not len(indices) or fraction * len(positions) < 4 * MIN_INLIER_COUNT:
            break
        level = clusters.select(variates < fraction)
        level_planes = fit_planes(
            level.points,
            find_neighbors(level.tree, clusters.points[indices], k).indices,
            level.masses,
        )
        is_thinner = (level_thickness := _compute_thickness(level_planes)) < thickness[indices]
        updated, centers = indices[is_thinner], level_planes.centers[is_thinner]
        thickness[updated], normals[updated] = (
            level_thickness[is_thinner],
            level_planes.normals[is_thinner],
        )
        positions[updated] = centers + project_to_tangent_planes(
            clusters.points[updated] - centers, normals[updated]
        )
        indices = indices[thickness[indices] > MAX_PLANAR_THICKNESS]
    return positions, normals
