"""Completion of thin walls of which only one side was scanned.

A scanner seldom sees the whole inside of a cup, a pipe or a housing. A cap across such a gap would
fill the concavity. If much of a solid is a wall of one thickness t, the missing side is instead
inferred from the scanned one: a sample at p with the normal n implies one at p − t n with the
normal −n. That sample is added where there is no other, and where the winding number at p is below
½. The second condition excludes the parts that are thicker than t and complete, such as a hub.
"""

from __future__ import annotations

import logging

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask
from dtmrecon.pointcloud.outliers.artifacts import is_small_component
from dtmrecon.pointcloud.samples import (
    GAP_DISTANCE_IN_SPACINGS,
    MIN_PARALLEL_COSINE,
    OrientedSamples,
)
from dtmrecon.spatial.connected_components import label_components
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbor_graph import NeighborGraph, compute_regional_quantiles
from dtmrecon.spatial.neighbors import Neighbors, find_nearest_point, map_neighbors
from dtmrecon.spatial.planes import compute_row_dots
from dtmrecon.spatial.random_variates import generate_uniform_variates
from dtmrecon.spatial.winding_number import BOUNDARY_WINDING_TOLERANCE, FastWindingNumber

logger = logging.getLogger(__name__)

# The fraction of the area that is a wall then has a standard error of 0.01.
PROBE_COUNT = 2000
# Two thicknesses are equal within this relative difference.
THICKNESS_TOLERANCE = 0.2
# Flanged pipes measure from 0.5, and figurines up to 0.15.
MIN_WALL_FRACTION = 1 / 3


def infer_wall_samples(samples: OrientedSamples, tree: KDTree) -> OrientedSamples:
    """Infer the samples of the missing sides. There are none unless much of the area is a wall.

    `samples` must be in the order of `tree`. Each result inherits the attributes of its parent.
    """
    is_probe = generate_uniform_variates(samples.ids, "walls") * len(samples.ids) < PROBE_COUNT
    probes = samples.select(is_probe)
    thicknesses = _measure_thicknesses(probes, samples, tree)
    has_opposite, weights = np.isfinite(thicknesses), probes.spacings**2
    candidates = np.append(thicknesses[has_opposite][::20], 0)[:, None]
    is_match = np.abs(thicknesses - candidates) < THICKNESS_TOLERANCE * candidates
    is_wall = is_match[(is_match @ weights).argmax()]
    thickness = float(np.median(thicknesses[is_wall])) if is_wall.any() else 0.0
    indices = np.empty(0, int)
    if np.average(is_wall, weights=weights) > MIN_WALL_FRACTION:
        is_near_wall = compute_regional_quantiles(
            probes.points[has_opposite], is_wall[has_opposite], 9, tree
        )
        indices = _find_unbacked_samples(samples, tree, np.flatnonzero(is_near_wall), thickness)
        logger.info("Walls: %d samples inferred at a thickness of %.3g", len(indices), thickness)
    parents = samples.select(indices)
    return parents._replace(
        points=parents.points - thickness * parents.normals,
        normals=-parents.normals,
        viewpoints=np.nan * parents.viewpoints,
    )


def _measure_thicknesses(probes: OrientedSamples, samples: OrientedSamples, tree: KDTree) -> Floats:
    """Measure the depth of the first opposite side behind each probe; infinite if there is none.

    The search doubles its depth, up to a tenth of the diagonal of the bounding box.
    """
    thicknesses = np.full(len(probes.ids), np.inf)
    depth, max_depth = (
        np.median(probes.spacings),
        np.linalg.norm(np.ptp(probes.points, axis=0)) / 10,
    )
    while depth < max_depth:
        indices = np.flatnonzero(np.isinf(thicknesses))
        points, normals = probes.points[indices], probes.normals[indices]
        nearest = find_nearest_point(tree, points - depth * normals)[0]
        depths = compute_row_dots(points - samples.points[nearest], normals)
        is_opposite = compute_row_dots(samples.normals[nearest], normals) < -MIN_PARALLEL_COSINE
        thicknesses[indices] = np.where(is_opposite & (depths > 0), depths, np.inf)
        depth *= 2
    return thicknesses


def _find_unbacked_samples(
    samples: OrientedSamples, tree: KDTree, indices: Indices, thickness: float
) -> Indices:
    """Select those of `indices` that have a winding deficit, and no sample behind them."""
    indices = indices[_is_vacant(samples, tree, indices, -thickness)]
    # A sample with a wall's other side in front of it faces the wrong way.
    indices = indices[_is_vacant(samples, tree, indices, thickness)]
    if not len(indices):
        return indices
    winding = FastWindingNumber(tree, samples.spacings)
    values = winding.evaluate_at_indices(samples.normals * samples.areas[:, None], indices)[0]
    deficits = compute_regional_quantiles(samples.points[indices], 0.5 - values, 24)
    labels = label_components(NeighborGraph(tree).find_mutual_neighbors(), len(samples.ids))
    is_flake = is_small_component(np.bincount(labels), len(labels))[labels[indices]]
    return indices[(deficits > BOUNDARY_WINDING_TOLERANCE / 2) & ~is_flake]


def _is_vacant(samples: OrientedSamples, tree: KDTree, indices: Indices, height: float) -> Mask:
    """Test whether no surface passes through the position at `height` above each sample."""
    normals = samples.normals[indices]
    positions = samples.points[indices] + height * normals

    def test_block(block: slice, neighbors: Neighbors) -> Mask:
        neighbor_normals = samples.normals[neighbors.indices]
        offsets = positions[block, None] - samples.points[neighbors.indices]
        is_opposite = np.einsum("qkx,qx->qk", neighbor_normals, normals[block]) < -0.5
        squared_heights = np.einsum("qkx,qkx->qk", neighbor_normals, offsets) ** 2
        # The edge of the other side may be as near as a neighbor, and any other surface as p is.
        min_distances = np.where(
            is_opposite & (4 * squared_heights < neighbors.squared_distances),
            GAP_DISTANCE_IN_SPACINGS / 2 * samples.spacings[neighbors.indices],
            (1 - THICKNESS_TOLERANCE) * abs(height),
        )
        return np.asarray((neighbors.squared_distances > min_distances**2).all(axis=1))

    return np.concatenate([np.empty(0, bool), *map_neighbors(test_block, tree, positions, 8)])
