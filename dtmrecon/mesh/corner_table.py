"""An editable corner table with a BVH, for kernels.

Corner 3 f + c is corner c of the triangle at index f of `bvh.triangles`. The corners at each
vertex form a singly linked list.
"""

from __future__ import annotations

from typing import NamedTuple

from dtmrecon.core.arrays import Indices
from dtmrecon.mesh.queries.bvh_traversal import BVH
from dtmrecon.mesh.queries.triangles import compute_triangle_normal, get_triangle
from dtmrecon.runtime.jit import kernel_helper
from dtmrecon.spatial.vector3 import Vector, cross, dot, subtract_vectors

# A walk with more steps costs more than a BVH query.
MAX_WALK_STEPS = 12


class CornerTable(NamedTuple):
    """A triangle mesh that supports adjacency queries, spatial queries and edge collapses."""

    bvh: BVH  # edits only enlarge its boxes
    face_leaves: Indices  # the BVH leaf of each triangle
    corner_vertices: Indices  # the vertex at each corner; -1 once its triangle is removed
    list_heads: Indices  # the first corner of each vertex, or -1
    list_links: Indices  # for each corner, the next corner at the same vertex, or -1


@kernel_helper
def get_next_corner(corner: int) -> int:
    """Return the next corner of the same triangle, counterclockwise."""
    return corner - 2 if corner % 3 == 2 else corner + 1


@kernel_helper
def get_previous_corner(corner: int) -> int:
    """Return the previous corner of the same triangle."""
    return corner + 2 if corner % 3 == 0 else corner - 1


@kernel_helper
def walk_toward_point(mesh: CornerTable, face: int, point: Vector) -> int:
    """Walk from `face` toward the triangle that contains the projection of `point`.

    Each step crosses the edge opposite the most negative barycentric coordinate. The walk also
    ends at a boundary or after `MAX_WALK_STEPS`. Returns the index of the last triangle.
    """
    vertices = mesh.corner_vertices
    for _ in range(MAX_WALK_STEPS):
        a, b, c = triangle = get_triangle(mesh.bvh.triangles, face)
        normal = compute_triangle_normal(triangle)
        rotated = cross(normal, subtract_vectors(point, a))
        # The barycentric coordinates of a, b and c, times |normal|².
        v, w = dot(rotated, subtract_vectors(c, a)), -dot(rotated, subtract_vectors(b, a))
        u = dot(normal, normal) - v - w
        min_coordinate = min(u, v, w)
        if min_coordinate >= 0:
            break
        opposite = 3 * face + (0 if u == min_coordinate else 1 if v == min_coordinate else 2)
        corner, edge_start = (
            mesh.list_heads[vertices[get_previous_corner(opposite)]],
            vertices[get_next_corner(opposite)],
        )
        while corner >= 0 and vertices[get_next_corner(corner)] != edge_start:
            corner = mesh.list_links[corner]
        if corner < 0:
            break
        face = corner // 3
    return face
