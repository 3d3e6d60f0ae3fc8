"""Topological and geometric statistics of a mesh."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dtmrecon.core.arrays import Floats, Indices
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import compute_connectivity
from dtmrecon.mesh.one_ring import compute_areas_and_volumes


@dataclass(frozen=True)
class MeshStatistics:
    """Counts, topology and size of a mesh. The field names are keys of the `--json` output."""

    vertices: int
    faces: int
    closed: bool  # every edge has exactly two faces
    parts: int  # connected components
    closed_parts: int
    genus: int | None  # summed over the components; None unless oriented
    boundary_loops: int
    euler: int  # the Euler characteristic: referenced vertices − edges + faces
    area: float
    volume: float | None  # negative if the normals point inward; None unless closed and oriented
    manifold: bool  # no edge has more than two faces, and no vertex has more than one fan
    oriented: bool  # each shared edge has two faces, with consistent winding
    empty_faces: int  # faces with zero area


def compute_mesh_statistics(mesh: Mesh) -> MeshStatistics:
    """Compute the statistics. Faces are adjacent if they share vertex indices, not positions."""
    connectivity = compute_connectivity(mesh)
    edge_face_counts = connectivity.edge_face_counts
    component_labels = connectivity.component_labels
    face_count = len(mesh.faces)
    edge_count = int(np.count_nonzero(edge_face_counts))
    component_count = int(component_labels.max(initial=-1)) + 1
    fan_count = int(connectivity.fan_labels.max(initial=-1)) + 1
    loop_count = connectivity.boundary_loop_count
    referenced_vertex_count = int(np.count_nonzero(np.bincount(mesh.faces.ravel())))
    unpaired_edges = np.flatnonzero((edge_face_counts != 0) & (edge_face_counts != 2))
    is_edge_manifold = bool(edge_face_counts.max(initial=0) <= 2)
    is_closed = face_count > 0 and len(unpaired_edges) == 0
    is_oriented = is_edge_manifold and connectivity.inconsistent_edge_count == 0
    # With one vertex per fan, each component is a manifold, so χ = 2 − 2 genus − loops.
    genus = (2 * component_count - (fan_count - edge_count + face_count) - loop_count) // 2
    areas, volumes = compute_areas_and_volumes(mesh.vertices, mesh.faces)
    return MeshStatistics(
        vertices=len(mesh.vertices),
        faces=face_count,
        closed=is_closed,
        parts=component_count,
        closed_parts=component_count - len(np.unique(component_labels[unpaired_edges // 3])),
        genus=genus if is_oriented else None,
        boundary_loops=loop_count,
        euler=referenced_vertex_count - edge_count + face_count,
        area=float(areas.sum()),
        volume=float(volumes.sum()) if is_closed and is_oriented else None,
        manifold=is_edge_manifold and fan_count == referenced_vertex_count,
        oriented=is_oriented,
        empty_faces=int(np.count_nonzero(areas == 0)),
    )


def compute_component_areas(mesh: Mesh) -> tuple[Indices, Floats]:
    """Compute the area of each connected component.

    Returns
    -------
    component_labels : shape (face_count,)
    areas : shape (component_count,)
    """
    component_labels = compute_connectivity(mesh).component_labels
    return component_labels, np.bincount(
        component_labels, weights=compute_areas_and_volumes(mesh.vertices, mesh.faces)[0]
    ).astype(np.float64)
