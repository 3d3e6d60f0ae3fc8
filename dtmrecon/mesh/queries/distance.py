"""Exact distances from points to the triangles of a mesh."""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.queries.bvh import build_bvh
from dtmrecon.mesh.queries.bvh_traversal import BVH, MAX_DEPTH, find_nearest_triangle
from dtmrecon.mesh.queries.triangles import compute_squared_triangle_distance, get_triangle
from dtmrecon.runtime.jit import kernel
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.morton import compute_morton_order
from dtmrecon.spatial.vector3 import get_vector

QUERIES_PER_BLOCK = 8192


def find_closest_faces(mesh: Mesh, points: Points) -> tuple[Floats, Indices]:
    """Find the closest face to each point. `mesh` must have at least one face.

    Returns
    -------
    distances : shape (point_count,), unsigned, in the units of the mesh
    face_indices : shape (point_count,), a face at that distance
    """
    bvh, queries = build_bvh(mesh.vertices, mesh.faces), np.ascontiguousarray(points, np.float64)
    order = compute_morton_order(queries)[0]
    squared_distances, triangle_indices = np.empty(len(queries)), np.empty(len(queries), np.int64)
    map_rows(
        lambda block: _query_bvh(bvh, queries, order[block], squared_distances, triangle_indices),
        len(queries),
        block_size=QUERIES_PER_BLOCK,
        label="Measuring distances",
    )
    return np.sqrt(squared_distances), bvh.face_indices[triangle_indices]


@kernel
def _query_bvh(
    bvh: BVH,
    queries: Points,
    query_indices: Indices,
    squared_distances: Floats,
    triangle_indices: Indices,
) -> None:
    """Bound each search by the result of the previous query, which is nearby in Morton order."""
    stack, bounds, nearest = np.empty(MAX_DEPTH, np.int32), np.empty(MAX_DEPTH), 0
    for query in query_indices:
        point = get_vector(queries, query)
        upper_bound = compute_squared_triangle_distance(get_triangle(bvh.triangles, nearest), point)
        squared_distances[query], nearest = find_nearest_triangle(
            bvh, point, upper_bound, nearest, 0.0, stack, bounds
        )
        triangle_indices[query] = nearest
