"""Caps: the parts of a closed mesh that span gaps in the samples.

Each cap takes the shape of a thin plate under tension,

    Δ²x − Δx / ℓ² = 0

where x is the vertex position, Δ the cotangent Laplacian, and ℓ the bending width: the distance
over which the cap follows the slope of the surrounding surface. A hole in a smooth surface gets a
large ℓ and continues its curvature. An unscanned base gets a small ℓ and is nearly a membrane.

A gap may extend over many tiles, so the gaps of all tiles are welded and solved together.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points, normalize_rows
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import select_vertices
from dtmrecon.mesh.laplacian import build_cotangent_laplacian
from dtmrecon.mesh.one_ring import dilate_vertex_mask
from dtmrecon.mesh.sampling import compute_area_vectors
from dtmrecon.mesh.thin_plate import compute_bending_widths, compute_cap_stiffness, solve_thin_plate
from dtmrecon.mesh.welding import SEAM_EDGE_TOLERANCE, weld_seams
from dtmrecon.pointcloud.samples import GAP_DISTANCE_IN_SPACINGS
from dtmrecon.reconstruction.trimming import label_vertex_regions
from dtmrecon.spatial.connected_components import label_components, sum_by_label
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import find_nearest_point
from dtmrecon.spatial.planes import compute_row_dots

logger = logging.getLogger(__name__)

# A cap ends where the mesh is this close to a sample.
CAP_BOUNDARY_DISTANCE_IN_SPACINGS = 0.8
# If a cap's vector area is under this fraction of its area, it is not a base but a sleeve that
# bridges a break in a tube.
MIN_BASE_FLATNESS = 0.75
# Caps are solved in batches of about this many vertices, which bounds the memory of the LU factors.
BATCH_VERTEX_COUNT = 20_000
# A vertex takes the displacement of the nearest cap vertex within this distance. The match is not
# exact, since a tile's halo may have other vertices than the tile that owns the region.
MAX_MATCH_DISTANCE_IN_CELLS = 4.0


class GapMesh(NamedTuple):
    """A mesh with the per-vertex data that capping needs."""

    mesh: Mesh  # its normals are those of each vertex's nearest sample
    sample_distances: Floats  # to the nearest sample, in spacings; 0 where no cap is allowed
    max_gap_widths: Floats  # a wider gap gets a membrane-like cap; in the input's units

    def select_faces(self, faces: Indices) -> tuple[GapMesh, Indices]:
        """Extract the submesh of `faces`, shape (n, 3), and the original index of each vertex."""
        vertex_indices, corners = np.unique(faces, return_inverse=True)
        mesh = select_vertices(self.mesh, vertex_indices, corners.reshape(-1, 3).astype(np.int32))
        return GapMesh(
            mesh, self.sample_distances[vertex_indices], self.max_gap_widths[vertex_indices]
        ), vertex_indices


class CapDisplacements(NamedTuple):
    """The solved caps, with one row for each vertex in or around a gap."""

    positions: Points  # before the displacement
    displacements: Points
    cell_sizes: Floats  # the square root of the vertex's area


def find_gap_vertices(faces: Indices, sample_distances: Floats, is_boundary: Mask) -> Mask:
    """Mark the vertices that may lie on a cap.

    They form the connected regions off the samples that contain a gap or a boundary vertex. At a
    boundary, the gap may lie in another tile. `sample_distances` is per vertex, in spacings.
    """
    is_off_samples = sample_distances > CAP_BOUNDARY_DISTANCE_IN_SPACINGS
    is_seed = is_off_samples & (is_boundary | (sample_distances > GAP_DISTANCE_IN_SPACINGS))
    if not is_seed.any():
        return is_seed
    region_labels = label_vertex_regions(is_off_samples, faces)
    return (np.bincount(region_labels, is_seed) > 0)[region_labels]


def extract_gap_neighborhood(
    gaps: GapMesh, is_in_gap: Mask, select_owned_faces: Callable[[Mesh], Mask]
) -> GapMesh:
    """Extract a tile's faces within two rings of the vertices marked by `is_in_gap`.

    The two rings fix the position and the slope at a cap's boundary.
    """
    faces = gaps.mesh.faces
    faces = (
        faces[dilate_vertex_mask(is_in_gap, faces)[faces].any(axis=1)]
        if is_in_gap.any()
        else faces[:0]
    )
    return gaps.select_faces(faces[select_owned_faces(Mesh(gaps.mesh.vertices, faces))])[0]


def solve_cap_displacements(tile_gaps: Sequence[GapMesh]) -> CapDisplacements:
    """Weld the gap neighborhoods of all tiles, and solve the thin-plate equation on each cap."""
    mesh, source_indices = weld_seams([gaps.mesh for gaps in tile_gaps], SEAM_EDGE_TOLERANCE)
    welded_gaps = GapMesh(
        mesh,
        np.concatenate([gaps.sample_distances for gaps in tile_gaps])[source_indices],
        np.concatenate([gaps.max_gap_widths for gaps in tile_gaps])[source_indices],
    )
    displacements = np.zeros_like(mesh.vertices)
    labels = label_components(mesh.faces, len(source_indices))
    face_batches = (np.cumsum(np.bincount(labels)) // BATCH_VERTEX_COUNT)[labels[mesh.faces[:, 0]]]
    for batch_index in np.unique(face_batches):
        batch, vertex_indices = welded_gaps.select_faces(mesh.faces[face_batches == batch_index])
        displacements[vertex_indices] = _solve_batch(batch)
    cell_sizes = np.sqrt(build_cotangent_laplacian(mesh.vertices, mesh.faces).vertex_areas)
    logger.info("Caps: moved %d vertices in gaps onto thin plates", displacements.any(axis=1).sum())
    return CapDisplacements(mesh.vertices, displacements, cell_sizes)


def apply_cap_displacements(mesh: Mesh, is_in_gap: Mask, caps: CapDisplacements) -> Mesh:
    """Move each vertex marked by `is_in_gap` by the displacement of the nearest cap vertex."""
    if not is_in_gap.any() or not len(caps.positions):
        return mesh
    tree, vertices = build_kdtree(caps.positions), mesh.vertices.copy()
    nearest_indices, distances = find_nearest_point(tree, vertices[is_in_gap])
    nearest_indices = tree.order[nearest_indices]
    is_matched = distances < MAX_MATCH_DISTANCE_IN_CELLS * caps.cell_sizes[nearest_indices]
    vertices[is_in_gap] += caps.displacements[nearest_indices] * is_matched[:, None]
    return Mesh(vertices, mesh.faces)


def _solve_batch(gaps: GapMesh) -> Points:
    """Solve for the displacement of each vertex; it is zero outside the caps."""
    (mesh, sample_distances, max_gap_widths), displacements = (
        gaps,
        np.zeros_like(gaps.mesh.vertices),
    )
    cap_labels = label_vertex_regions(
        sample_distances > CAP_BOUNDARY_DISTANCE_IN_SPACINGS, mesh.faces
    )
    is_free = (np.bincount(cap_labels, sample_distances > GAP_DISTANCE_IN_SPACINGS) > 0)[cap_labels]
    component_labels = label_components(mesh.faces, len(is_free))
    # A component needs fixed vertices, or its system is singular.
    is_free &= (np.bincount(component_labels, ~is_free) > 2)[component_labels]
    if is_free.any():
        centered = Mesh(mesh.vertices - mesh.vertices[0], mesh.faces, mesh.normals)
        laplacian = build_cotangent_laplacian(centered.vertices, centered.faces)
        is_cap_boundary = is_free & (laplacian.build_weight_matrix() @ ~is_free > 0)
        widths = _choose_bending_widths(
            centered, cap_labels, laplacian.vertex_areas, is_cap_boundary, max_gap_widths
        )
        displacements[is_free] = solve_thin_plate(
            centered.vertices, laplacian, is_free, 1 / widths**2
        )
    return displacements


def _choose_bending_widths(
    mesh: Mesh,
    cap_labels: Indices,
    vertex_areas: Floats,
    is_cap_boundary: Mask,
    max_gap_widths: Floats,
) -> Floats:
    """Choose ℓ for each vertex, from the angle between its cap and the surrounding samples."""
    cap_areas = np.bincount(cap_labels, vertex_areas)[cap_labels]
    vector_areas = sum_by_label(
        cap_labels[mesh.faces.ravel()], np.repeat(compute_area_vectors(mesh) / 3, 3, axis=0)
    )[cap_labels]
    cosines = compute_row_dots(np.asarray(mesh.normals), normalize_rows(vector_areas))
    boundary_counts = np.maximum(np.bincount(cap_labels, is_cap_boundary), 1)
    mean_cosines = (np.bincount(cap_labels, cosines * is_cap_boundary) / boundary_counts)[
        cap_labels
    ]
    radii = np.sqrt(cap_areas / np.pi)
    is_sleeve = np.linalg.norm(vector_areas, axis=1) < MIN_BASE_FLATNESS * cap_areas
    stiffness = np.maximum(compute_cap_stiffness(mean_cosines), is_sleeve)
    return compute_bending_widths(radii, stiffness * (2 * radii < max_gap_widths))
