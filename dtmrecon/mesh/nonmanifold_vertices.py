"""Splitting of non-manifold vertices into one vertex per triangle fan."""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Indices, Mask
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import compute_connectivity, get_fan_vertices, select_vertices
from dtmrecon.mesh.one_ring import average_one_ring, convert_indices_to_mask, extract_incident_faces

# Each copy of a vertex moves this fraction of the way to the mean of its neighbors. Other programs
# would report coincident copies as a self-intersection, and STL would weld them again.
SEPARATION_FRACTION = 0.05


def split_nonmanifold_vertices(mesh: Mesh) -> tuple[Mesh, Indices]:
    """Give each fan its own vertex, and drop the unreferenced vertices.

    Returns
    -------
    mesh : the faces keep their order
    source_indices : the input vertex of each output vertex
    """
    faces, source_indices = _index_faces_by_fan(mesh)
    return _offset_copies(mesh, faces, source_indices), source_indices


def remove_faces(mesh: Mesh, removed_mask: Mask) -> tuple[Mesh, Indices]:
    """Remove the faces in `removed_mask`, and split the vertices that become non-manifold.

    Returns what `split_nonmanifold_vertices` does, but computes fans only at the vertices of the
    removed faces.
    """
    vertex_count, faces = len(mesh.vertices), mesh.faces[~removed_mask]
    is_affected = convert_indices_to_mask(mesh.faces[removed_mask], vertex_count)[faces]
    adjacent = np.flatnonzero(is_affected[:, 0] | is_affected[:, 1] | is_affected[:, 2])
    fan_faces, source_indices = _index_faces_by_fan(Mesh(mesh.vertices, faces[adjacent]))
    faces[adjacent] = np.where(is_affected[adjacent], vertex_count + fan_faces, faces[adjacent])
    is_referenced = convert_indices_to_mask(faces, vertex_count + len(source_indices))
    source_indices = np.append(np.arange(vertex_count), source_indices)[is_referenced]
    faces = (np.cumsum(is_referenced, dtype=np.int32) - 1)[faces]
    return _offset_copies(mesh, faces, source_indices), source_indices


def _index_faces_by_fan(mesh: Mesh) -> tuple[Indices, Indices]:
    """Return the faces with fan labels instead of vertex indices, and the vertex of each fan."""
    connectivity = compute_connectivity(mesh)
    return connectivity.fan_labels.reshape(-1, 3), get_fan_vertices(mesh, connectivity)


def _offset_copies(mesh: Mesh, faces: Indices, source_indices: Indices) -> Mesh:
    """Build the mesh of `source_indices`, and move each duplicated vertex toward its neighbors."""
    result = select_vertices(mesh, source_indices, faces)
    vertices, is_copy = result.vertices, np.bincount(source_indices)[source_indices] > 1
    local_indices, local_faces = extract_incident_faces(is_copy, faces)
    offsets = average_one_ring(vertices[local_indices], local_faces) - vertices[local_indices]
    vertices[is_copy] += SEPARATION_FRACTION * offsets[is_copy[local_indices]]
    return result
