"""Local repair of a mesh: defective vertices are removed, and the resulting holes are filled."""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Mask
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.boundary_loops import measure_boundary_loops
from dtmrecon.mesh.connectivity import (
    compute_boundary_vertex_mask,
    compute_connectivity,
    find_boundary_edges,
)
from dtmrecon.mesh.hole_filling import fill_boundary_loops
from dtmrecon.mesh.nonmanifold_vertices import remove_faces
from dtmrecon.mesh.one_ring import convert_indices_to_mask, dilate_vertex_mask
from dtmrecon.spatial.connected_components import label_components

# A hole whose patch would intersect the mesh is widened by one ring and filled again.
MAX_REFILL_ATTEMPTS = 3


def remesh_defects(mesh: Mesh, is_defective: Mask) -> Mesh:
    """Replace the faces around the vertices that `is_defective` marks.

    A crack whose vertices are all defective is closed. Any other boundary recedes.
    """
    for _ in range(MAX_REFILL_ATTEMPTS):
        is_adjacent = dilate_vertex_mask(is_defective, mesh.faces)
        is_face_removed = is_defective[mesh.faces].any(axis=1)
        # A component that consists only of adjacent vertices would be an island in a hole.
        labels = label_components(mesh.faces[~is_face_removed], len(is_defective))
        is_face_removed |= (np.bincount(labels, ~is_adjacent) == 0)[labels[mesh.faces[:, 0]]]
        is_new_boundary = is_adjacent & ~compute_boundary_vertex_mask(mesh)
        mesh, source_indices = remove_faces(mesh, is_face_removed)
        edges = find_boundary_edges(mesh, compute_connectivity(mesh))
        holes = list(
            measure_boundary_loops(mesh, edges[is_new_boundary[source_indices[edges]].all(axis=1)])
        )
        mesh, _, unfilled_count = fill_boundary_loops(mesh, holes)
        if not unfilled_count:
            break
        loop_vertices = np.concatenate([hole.vertex_indices for hole in holes])
        is_on_loop = convert_indices_to_mask(loop_vertices, len(mesh.vertices))
        is_defective = is_on_loop & compute_boundary_vertex_mask(mesh)
    return mesh
