"""The overlay of two meshes in the xy plane: their common area, and the volumes between them.

With h = z_mesh − z_query over the common area A, the volumes are ∫_A max(h, 0) and ∫_A max(−h, 0).
Each query triangle is clipped against each mesh triangle that it overlaps (Sutherland and Hodgman,
"Reentrant Polygon Clipping", 1974), in the latter's barycentric coordinates. Those are exactly 0
at a shared vertex, so identical meshes give volumes of exactly 0.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.queries.bvh import build_bvh
from dtmrecon.mesh.queries.bvh_traversal import BVH, CHILD, MAX_DEPTH, START, STOP, get_box
from dtmrecon.mesh.queries.triangles import AABB, Triangle, get_triangle
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.vector3 import Vector

# A polygon vertex is a row of three unnormalized barycentric coordinates, and the query's z.
Z_COLUMN = 3
# Three clips leave at most six vertices, or nine if rounding makes the polygon concave.
MAX_POLYGON_SIZE = 9
# An overlap below this fraction of the smaller triangle is rounding error between two that touch.
MIN_OVERLAP_FRACTION = 1e-10


def build_planar_bvh(mesh: Mesh) -> BVH:
    """Build a BVH whose boxes lie in the plane z = 0, and whose triangles keep their z."""
    bvh = build_bvh(mesh.vertices * [1, 1, 0], mesh.faces)
    bvh.triangles[..., 2] = mesh.vertices[:, 2][mesh.faces[bvh.face_indices]]
    return bvh


@kernel
def integrate_overlay(bvh: BVH, queries: Floats) -> Floats:
    """Integrate the overlap of each query triangle with a mesh.

    A pair of triangles with opposite orientations counts as negative, so a fold cancels itself.

    Parameters
    ----------
    bvh : the mesh, from `build_planar_bvh`
    queries : shape (query_count, 3, 3)

    Returns
    -------
    integrals : shape (query_count, 3): the common area in xy, the volume where the mesh is above
        the query, and the volume where it is below
    """
    integrals, stack = np.zeros((len(queries), 3)), np.empty(MAX_DEPTH, np.int32)
    polygons = np.empty((4, MAX_POLYGON_SIZE, 4))  # the subject, and the result of each clip
    for query in range(len(queries)):
        subject = get_triangle(queries, query)
        stack[0], depth = 0, 1
        while depth:
            depth -= 1
            node = stack[depth]
            if not _overlaps_box(subject, get_box(bvh.boxes, node)):
                continue
            child = bvh.nodes[node, CHILD]
            if child:
                stack[depth], stack[depth + 1] = child, child + 1
                depth += 2
                continue
            for index in range(bvh.nodes[node, START], bvh.nodes[node, STOP]):
                clipper = get_triangle(bvh.triangles, index)
                size = _clip_triangle(subject, clipper, polygons)
                if size:
                    _integrate_polygon(subject, clipper, polygons, size, integrals, query)
    return integrals


@kernel_helper
def _orient_2d(apex: Vector, a: Vector, b: Vector) -> float:
    """Return twice the signed area in xy, which is positive if counterclockwise."""
    return (a[0] - apex[0]) * (b[1] - apex[1]) - (a[1] - apex[1]) * (b[0] - apex[0])


@kernel_helper
def _overlaps_box(triangle: Triangle, box: AABB) -> bool:
    """Test for overlap in xy. Edges are tested too, since a sliver covers little of its own box."""
    (a, b, c), (low, high) = triangle, box
    for axis in range(2):
        if max(a[axis], b[axis], c[axis]) <= low[axis]:
            return False
        if min(a[axis], b[axis], c[axis]) >= high[axis]:
            return False
    orientation = _orient_2d(a, b, c)
    for start, end in ((a, b), (b, c), (c, a)):
        x = low[0] if orientation * (end[1] - start[1]) > 0 else high[0]
        y = high[1] if orientation * (end[0] - start[0]) > 0 else low[1]
        if orientation * _orient_2d((x, y, 0.0), start, end) <= 0:
            return False
    return True


@kernel_helper
def _clip_triangle(subject: Triangle, clipper: Triangle, polygons: Floats) -> int:
    """Write the intersection in xy to `polygons[3]`, and return its vertex count."""
    orientation = np.sign(_orient_2d(clipper[0], clipper[1], clipper[2]))
    for edge in range(3):
        start, end, max_coordinate = clipper[(edge + 1) % 3], clipper[(edge + 2) % 3], 0.0
        for vertex in range(3):
            polygons[0, vertex, edge] = orientation * _orient_2d(subject[vertex], start, end)
            max_coordinate = max(max_coordinate, polygons[0, vertex, edge])
        if not max_coordinate:
            return 0
        polygons[0, edge, Z_COLUMN] = subject[edge][2]
    size = 3
    for edge in range(3):
        new_size, previous = 0, size - 1
        for vertex in range(size):
            # d0 and d1 are proportional to the signed distances from the edge, positive inside.
            d0, d1 = polygons[edge, previous, edge], polygons[edge, vertex, edge]
            if d0 * d1 < 0:
                for column in range(4):
                    v0, v1 = polygons[edge, previous, column], polygons[edge, vertex, column]
                    polygons[edge + 1, new_size, column] = v0 + (v1 - v0) * d0 / (d0 - d1)
                new_size += 1
            if d1 >= 0:
                for column in range(4):
                    polygons[edge + 1, new_size, column] = polygons[edge, vertex, column]
                new_size += 1
            previous = vertex
        size = new_size
    return size


@kernel_helper
def _integrate_polygon(
    subject: Triangle, clipper: Triangle, polygons: Floats, size: int, integrals: Floats, query: int
) -> None:
    """Add the integrals over `polygons[3]` to `integrals[query]`, by a triangle fan."""
    determinant = _orient_2d(clipper[0], clipper[1], clipper[2])
    min_area = MIN_OVERLAP_FRACTION * min(
        abs(determinant), abs(_orient_2d(subject[0], subject[1], subject[2]))
    )
    a = b = (0.0, 0.0, 0.0)
    for vertex in range(size):
        height = 0.0
        for corner in range(3):
            height += polygons[3, vertex, corner] * (
                clipper[corner][2] - polygons[3, vertex, Z_COLUMN]
            )
        c = polygons[3, vertex, 0], polygons[3, vertex, 1], height / abs(determinant)
        if not vertex:
            a = b = c
        area = _orient_2d(a, b, c) / (2 * abs(determinant))
        if abs(area) > min_area:
            integrals[query, 0] += area
            integrals[query, 1] += area * _average_positive_part(a[2], b[2], c[2])
            integrals[query, 2] += area * _average_positive_part(-a[2], -b[2], -c[2])
        b = c


@kernel_helper
def _average_positive_part(a: float, b: float, c: float) -> float:
    """Average max(h, 0) over a triangle, where h is linear with the corner values a, b and c.

    If h changes sign, the region around the corner with the unique sign is a tetrahedron.
    """
    low, middle, high = min(a, b, c), max(min(a, b), min(max(a, b), c)), max(a, b, c)
    if high <= 0:
        return 0.0
    if middle <= 0:
        return high * high * high / (3 * (high - middle) * (high - low))
    if low < 0:
        return (a + b + c) / 3 - low * low * low / (3 * (middle - low) * (high - low))
    return (a + b + c) / 3
