"""Half-edge connectivity of a triangle mesh, which need not be manifold.

Corner 3 f + c is corner c of face f. The half-edge that starts at a corner has the same index.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dtmrecon.core.arrays import Indices, Mask
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.corner_table import get_next_corner
from dtmrecon.runtime.jit import kernel
from dtmrecon.spatial.union_find import label_sets, union_sets


@dataclass(frozen=True)
class MeshConnectivity:
    """The connected components, edges and vertex fans of a mesh.

    A fan is a set of corners at one vertex that are connected through edges with exactly two
    faces. A manifold mesh has one fan per vertex.

    Attributes
    ----------
    component_labels : shape (face_count,), from 0. Faces that share an edge are connected.
    edge_face_counts : shape (3 * face_count,). The number of faces on each edge, stored at its
        first half-edge; 0 at its other half-edges.
    twins : shape (3 * face_count,). The opposite half-edge, for edges with exactly two faces.
    fan_labels : shape (3 * face_count,). The fan of each corner, from 0.
    boundary_loop_count : the number of loops of edges with one face
    inconsistent_edge_count : the number of edges whose two half-edges have the same direction
    """

    component_labels: Indices
    edge_face_counts: Indices
    twins: Indices
    fan_labels: Indices
    boundary_loop_count: int
    inconsistent_edge_count: int


def compute_connectivity(mesh: Mesh) -> MeshConnectivity:
    """Compute the connectivity from the vertex indices, in time linear in the face count."""
    corner_vertices = np.ascontiguousarray(mesh.faces, dtype=np.int32).ravel()
    degrees = np.bincount(corner_vertices, minlength=len(mesh.vertices))
    face_counts, twins, fan_labels = np.zeros((3, len(corner_vertices)), np.int32)
    _match_half_edges(
        corner_vertices, degrees, np.full(len(degrees), -1, np.int32), twins, face_counts
    )
    component_labels, corner_sets = (
        np.arange(len(items), dtype=np.int32) for items in (mesh.faces, corner_vertices)
    )
    inconsistent_count = _label_components_and_fans(
        corner_vertices, twins, face_counts, component_labels, corner_sets, fan_labels
    )
    loop_roots = np.unique(corner_sets[face_counts == 1])
    secondary_half_edges = np.flatnonzero(face_counts == 0)
    twins[twins[secondary_half_edges]] = secondary_half_edges
    return MeshConnectivity(
        component_labels, face_counts, twins, fan_labels, len(loop_roots), inconsistent_count
    )


def get_fan_vertices(mesh: Mesh, connectivity: MeshConnectivity) -> Indices:
    """Return the vertex index of each fan, shape (fan_count,)."""
    fan_vertices = np.empty(connectivity.fan_labels.max(initial=-1) + 1, np.int32)
    fan_vertices[connectivity.fan_labels] = mesh.faces.ravel()
    return fan_vertices


def find_boundary_edges(mesh: Mesh, connectivity: MeshConnectivity) -> Indices:
    """Find the edges with one face, as (start, end) vertex pairs in that face's winding order."""
    face, corner = np.divmod(np.flatnonzero(connectivity.edge_face_counts == 1), 3)
    return np.column_stack([mesh.faces[face, corner], mesh.faces[face, corner - 2]])


def compute_boundary_vertex_mask(mesh: Mesh) -> Mask:
    """Mark the vertices that lie on a boundary edge, shape (vertex_count,)."""
    is_boundary = np.zeros(len(mesh.vertices), np.bool_)
    is_boundary[find_boundary_edges(mesh, compute_connectivity(mesh))] = True
    return is_boundary


def extract_submesh(mesh: Mesh, faces: Indices) -> Mesh:
    """Build a mesh from `faces`, which index `mesh.vertices`, without unreferenced vertices.

    The vertices keep their order, normals and colors.
    """
    is_referenced = np.zeros(len(mesh.vertices), np.bool_)
    is_referenced[faces] = True
    return select_vertices(
        mesh, is_referenced, (np.cumsum(is_referenced) - 1).astype(mesh.faces.dtype)[faces]
    )


def select_vertices(mesh: Mesh, selection: Indices | Mask, faces: Indices) -> Mesh:
    """Copy the selected vertices with their normals and colors. `faces` indexes the copies."""
    return Mesh(
        mesh.vertices[selection],
        faces,
        normals=None if mesh.normals is None else mesh.normals[selection],
        colors=None if mesh.colors is None else mesh.colors[selection],
    )


@kernel
def _match_half_edges(
    vertices: Indices, degrees: Indices, heads: Indices, twins: Indices, face_counts: Indices
) -> None:
    """Count each edge's half-edges at its first one, and point the `twins` of the others to it.

    `vertices` holds the vertex of each corner. The first half-edges form one linked list per
    vertex, which starts at `heads` and continues through their own entries of `twins`. An edge is
    listed at its endpoint of lower degree, which keeps the list of a high-degree vertex short.
    """
    for half_edge in range(len(vertices)):
        a, b = vertices[half_edge], vertices[get_next_corner(half_edge)]
        list_vertex = a if degrees[a] < degrees[b] or (degrees[a] == degrees[b] and a < b) else b
        first = heads[list_vertex]
        while first >= 0 and vertices[first] ^ vertices[get_next_corner(first)] != a ^ b:
            first = twins[first]
        if first < 0:
            twins[half_edge], heads[list_vertex], face_counts[half_edge] = (
                heads[list_vertex],
                half_edge,
                1,
            )
        else:
            twins[half_edge] = first
            face_counts[first] += 1


@kernel
def _label_components_and_fans(
    vertices: Indices,
    twins: Indices,
    face_counts: Indices,
    component_labels: Indices,
    corner_sets: Indices,
    fan_labels: Indices,
) -> int:
    """Fill both label arrays, and return the number of inconsistently oriented edges.

    `component_labels` and `corner_sets` start as union-find forests of singletons. On return, the
    half-edges of one boundary loop have the same value in `corner_sets`.
    """
    inconsistent_count = 0
    for corner in range(len(vertices)):
        if face_counts[corner]:
            continue
        twin, next_corner = twins[corner], get_next_corner(corner)
        union_sets(component_labels, corner // 3, twin // 3)
        if face_counts[twin] == 2:
            is_parallel = vertices[twin] == vertices[corner]
            inconsistent_count += is_parallel
            union_sets(corner_sets, corner if is_parallel else next_corner, twin)
            union_sets(corner_sets, next_corner if is_parallel else corner, get_next_corner(twin))
    label_sets(component_labels, component_labels)
    label_sets(corner_sets, fan_labels)

    for corner in range(len(vertices)):
        if face_counts[corner] == 1:
            union_sets(corner_sets, corner, get_next_corner(corner))
    for corner in range(len(vertices)):
        corner_sets[corner] = corner_sets[corner_sets[corner]]
    return inconsistent_count
