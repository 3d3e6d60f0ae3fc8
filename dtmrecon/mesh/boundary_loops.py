"""Extraction of boundary loops, and their classification as holes or outer boundaries.

A flat cap across a hole has about the normal of the surface around it. A cap across an outer
boundary lies back to back with its component, so it has about the opposite normal.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Indices, normalize_rows
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import compute_connectivity, find_boundary_edges
from dtmrecon.mesh.one_ring import compute_areas_and_volumes, compute_vertex_normals

# A loop is a hole if its `cap_cosine` exceeds minus this value; for a wide loop, this value.
CAP_COSINE_THRESHOLD = 0.5
# A loop is wide if a disk of its diameter has this fraction of its component's area. For a
# hemisphere the fraction is 0.5.
WIDE_LOOP_AREA_FRACTION = 0.2
# The diameter takes quadratic time, so it is measured on at most this many vertices.
MAX_DIAMETER_SAMPLE_COUNT = 2000


class BoundaryLoop(NamedTuple):
    """A simple cycle of boundary edges."""

    vertex_indices: Indices  # in the winding order of a cap
    diameter: float
    cap_cosine: float  # between a flat cap's normal and the vertex normals, averaged by length


def find_holes(mesh: Mesh, max_diameter: float) -> list[BoundaryLoop]:
    """Find the boundary loops of at most `max_diameter` that are not outer boundaries."""
    connectivity = compute_connectivity(mesh)
    labels = connectivity.component_labels
    component_areas = np.bincount(labels, compute_areas_and_volumes(mesh.vertices, mesh.faces)[0])
    vertex_component_areas = np.zeros(len(mesh.vertices))
    vertex_component_areas[mesh.faces] = component_areas[labels, None]

    def is_hole(loop: BoundaryLoop) -> bool:
        component_area = vertex_component_areas[loop.vertex_indices[0]]
        is_wide = np.pi * loop.diameter**2 / 4 > WIDE_LOOP_AREA_FRACTION * component_area
        return loop.cap_cosine > (CAP_COSINE_THRESHOLD if is_wide else -CAP_COSINE_THRESHOLD)

    loops = measure_boundary_loops(mesh, find_boundary_edges(mesh, connectivity))
    return [loop for loop in loops if loop.diameter <= max_diameter and is_hole(loop)]


def measure_boundary_loops(mesh: Mesh, edges: Indices) -> Iterator[BoundaryLoop]:
    """Yield each loop of nonzero diameter that `edges` form.

    `edges` has shape (edge_count, 2), and holds rows of `find_boundary_edges`.
    """
    from scipy.spatial.distance import pdist

    normals = compute_vertex_normals(mesh.vertices, mesh.faces)
    for loop in _find_simple_cycles(edges[:, ::-1]):
        points = mesh.vertices[loop] - mesh.vertices[loop[0]]
        if not (diameter := pdist(points[:: 1 + len(points) // MAX_DIAMETER_SAMPLE_COUNT]).max()):
            continue
        next_points = np.roll(points, -1, axis=0)
        lengths = np.linalg.norm(next_points - points, axis=1)
        cap_normal = normalize_rows(np.cross(points, next_points).sum(axis=0, keepdims=True))[0]
        yield BoundaryLoop(loop, diameter, lengths @ normals[loop] @ cap_normal / lengths.sum())


def _find_simple_cycles(edges: Indices) -> list[Indices]:
    """Decompose directed edges into cycles of three or more distinct vertices."""
    successors: dict[int, list[int]] = defaultdict(list)
    for start, end in edges.tolist():
        successors[start].append(end)
    cycles = []
    for vertex in list(successors):
        path = {vertex: 0}  # maps each vertex to its index in the path
        while successors[vertex]:
            vertex = successors[vertex].pop()
            if vertex in path:
                cycles.append([path.popitem()[0] for _ in range(len(path) - path[vertex])])
            path[vertex] = len(path)
    return [np.array(cycle[::-1]) for cycle in cycles if len(cycle) > 2]
