"""Removal of a mesh's small components, and measures of how well the mesh covers the samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from dtmrecon.core.arrays import Floats, Mask
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import extract_submesh
from dtmrecon.mesh.one_ring import compute_areas_and_volumes
from dtmrecon.mesh.statistics import compute_component_areas
from dtmrecon.pointcloud.samples import GAP_DISTANCE_IN_SPACINGS, OrientedSamples
from dtmrecon.spatial.kdtree import KDTree, build_kdtree
from dtmrecon.spatial.neighbors import find_nearest_point

# Coverage is estimated from about this many samples, or from three times as many faces.
COVERAGE_PROBE_COUNT = 5000
# The peak memory of component removal, hole filling or simplification.
POSTPROCESSING_BYTES_PER_FACE = 700


def select_small_components(areas: Floats, *, largest: bool = False, min_part: float = 0.0) -> Mask:
    """Mark the components to remove, given their `areas`.

    With `largest`, these are all but the largest. Otherwise they are the components with less than
    the fraction `min_part` of the largest one's area.
    """
    return np.arange(len(areas)) != areas.argmax() if largest else areas < min_part * areas.max()


def remove_components(mesh: Mesh, select_components: Callable[[Floats], Mask]) -> tuple[Mesh, int]:
    """Remove the components that `select_components` marks, given their areas.

    Returns the remaining mesh and the number of removed components.
    """
    face_labels, areas = compute_component_areas(mesh)
    is_removed = select_components(areas)
    if is_removed.any():
        mesh = extract_submesh(mesh, mesh.faces[~is_removed[face_labels]])
    return mesh, int(is_removed.sum())


def measure_unmeshed_fraction(
    meshes: Iterable[Mesh], samples: OrientedSamples, voxel_size: float
) -> float:
    """Estimate the fraction of the samples that are far from every vertex of `meshes`.

    The threshold is `GAP_DISTANCE_IN_SPACINGS` times the larger of the spacing and `voxel_size`.
    """
    probes = samples.select(
        np.arange(0, len(samples.ids), 1 + len(samples.ids) // COVERAGE_PROBE_COUNT)
    )
    radii = GAP_DISTANCE_IN_SPACINGS * np.maximum(probes.spacings, voxel_size)
    is_unmeshed = np.ones(len(radii), bool)
    for mesh in meshes:
        distances = find_nearest_point(build_kdtree(mesh.vertices), probes.points[is_unmeshed])[1]
        is_unmeshed[is_unmeshed] = distances > radii[is_unmeshed]
    return float(is_unmeshed.mean())


def measure_interpolated_area(
    mesh: Mesh, samples: OrientedSamples, tree: KDTree
) -> tuple[float, float]:
    """Estimate the area of `mesh` that spans gaps in the samples, and its total area."""
    faces = mesh.faces[:: 1 + len(mesh.faces) // (3 * COVERAGE_PROBE_COUNT)]
    nearest_indices, distances = find_nearest_point(tree, mesh.vertices[faces].mean(axis=1))
    areas = (
        compute_areas_and_volumes(mesh.vertices, faces)[0] * len(mesh.faces) / max(len(faces), 1)
    )
    is_in_gap = distances > GAP_DISTANCE_IN_SPACINGS * samples.spacings[nearest_indices]
    return float(areas @ is_in_gap), float(areas.sum())
