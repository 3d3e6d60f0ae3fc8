"""Vertex welding: of the meshes of adjacent tiles, and of the seams within one mesh.

Boundary edges are matched, not vertices: two vertices merge only if they end oppositely directed
copies of an edge. Vertices that merely coincide stay separate.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dtmrecon.core.arrays import Indices, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import compute_connectivity, extract_submesh, find_boundary_edges
from dtmrecon.spatial.connected_components import label_components
from dtmrecon.spatial.duplicates import find_first_occurrences
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors

# Two tiles' copies of an edge differ by rounding, and always by under this fraction of its length.
SEAM_EDGE_TOLERANCE = 0.1
# Each boundary edge is compared with this many that have the nearest midpoints, itself included.
CANDIDATE_EDGE_COUNT = 4


def weld_seams(meshes: Sequence[Mesh], tolerance: float = 0.0) -> tuple[Mesh, Indices]:
    """Concatenate `meshes`, and merge the vertices of their matching boundary edges.

    Parameters
    ----------
    tolerance : the largest distance between matched endpoints, as a fraction of the edge's length

    Returns
    -------
    mesh : with normals and colors, if the first of `meshes` has them
    source_indices : shape (vertex_count,), each vertex's index among the concatenated vertices
    """
    vertex_counts = np.array([len(mesh.vertices) for mesh in meshes])
    attributes: dict[str, Any] = {
        name: np.concatenate([getattr(mesh, name) for mesh in meshes])
        for name in ("vertices", "normals", "colors")
        if getattr(meshes[0], name) is not None
    }
    offsets = np.cumsum(vertex_counts) - vertex_counts
    faces = np.concatenate(
        [mesh.faces + offset for mesh, offset in zip(meshes, offsets, strict=True)]
    )
    unwelded = Mesh(attributes["vertices"], faces)
    edges = find_boundary_edges(unwelded, compute_connectivity(unwelded))
    representatives = find_seam_representatives(unwelded.vertices, edges, vertex_counts, tolerance)
    source_indices, new_indices = np.unique(representatives, return_inverse=True)
    attributes = {name: values[source_indices] for name, values in attributes.items()}
    return Mesh(faces=new_indices[faces].astype(np.int32), **attributes), source_indices


def find_seam_representatives(
    positions: Points, edges: Indices, vertex_counts: Indices, tolerance: float
) -> Indices:
    """Find, for each vertex, the lowest index among itself and its copies in other meshes.

    Parameters
    ----------
    positions : shape (vertex_count, 3), the concatenated vertices of the meshes
    edges : shape (edge_count, 2), their directed boundary edges, as rows of `positions`
    vertex_counts : shape (mesh_count,)
    tolerance : as in `weld_seams`
    """
    if not len(edges):
        return np.arange(len(positions))
    mesh_indices = np.repeat(np.arange(len(vertex_counts)), vertex_counts)[edges[:, 0]]
    tree = build_kdtree(positions[edges].mean(axis=1))

    def match_edges(block: slice, neighbors: Neighbors) -> Indices:
        """Pair each edge with its closest reversed copy in another mesh, if it has one."""
        edge_indices, candidates = tree.order[block], tree.order[neighbors.indices]
        endpoints = positions[edges[edge_indices]]
        offsets = positions[edges[candidates, ::-1]] - endpoints[:, None]
        errors = np.linalg.norm(offsets, axis=3).max(axis=2)
        errors[mesh_indices[candidates] == mesh_indices[edge_indices, None]] = np.inf
        closest = candidates[np.arange(len(edge_indices)), errors.argmin(axis=1)]
        lengths = np.linalg.norm(endpoints[:, 0] - endpoints[:, 1], axis=1)
        return np.column_stack([edge_indices, closest])[errors.min(axis=1) <= tolerance * lengths]

    matches = np.concatenate(map_neighbors(match_edges, tree, tree.points, CANDIDATE_EDGE_COUNT))
    return _weld_edges(edges, matches, len(positions))


def stitch_boundary_edges(mesh: Mesh) -> Mesh:
    """Weld the seams within `mesh`, such as those of a texture.

    Endpoints must be exactly equal, and a pair of edges is merged only if no other boundary edge
    connects the same positions. Returns a copy, without the faces that have a repeated vertex.
    """
    edges = find_boundary_edges(mesh, compute_connectivity(mesh))
    endpoints = find_first_occurrences(mesh.vertices[edges.ravel()]).reshape(-1, 2)
    # For each edge, the first edge with the same direction, and the first with the opposite one.
    # An index of len(edges) or more means that there is none.
    same, opposite = np.split(find_first_occurrences(np.vstack([endpoints, endpoints[:, ::-1]])), 2)
    is_unique = np.bincount(same, minlength=2 * len(edges)) == 1
    matches = np.column_stack([same, opposite])[is_unique[same] & is_unique[opposite]]
    faces = _weld_edges(edges, matches, len(mesh.vertices)).astype(np.int32)[mesh.faces]
    return extract_submesh(mesh, faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)])


def _weld_edges(edges: Indices, matches: Indices, vertex_count: int) -> Indices:
    """Merge the endpoints of matched edges, and map each vertex to the lowest index of its set.

    `matches` has shape (match_count, 2): the indices in `edges` of two oppositely directed copies.
    """
    pairs = np.column_stack([edges[matches[:, 0]].ravel(), edges[matches[:, 1], ::-1].ravel()])
    labels = label_components(pairs, vertex_count)
    return np.unique(labels, return_index=True)[1][labels]
