"""Point-triangle distance and triangle-triangle intersection, for kernels."""

from __future__ import annotations

import math
from typing import TypeAlias

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.jit import kernel_helper
from dtmrecon.spatial.vector3 import (
    Vector,
    add_scaled,
    cross,
    dot,
    get_vector,
    scale_vector,
    subtract_vectors,
)

Triangle: TypeAlias = tuple[Vector, Vector, Vector]
AABB: TypeAlias = tuple[Vector, Vector]  # the lower and the upper corner of an axis-aligned box

# If the angle at its first corner has a smaller squared sine, a triangle has no reliable normal,
# and distances are measured to its edges.
MIN_SQUARED_SINE = 1e-16


@kernel_helper
def get_triangle(triangles: Floats, index: int) -> Triangle:
    """Return `triangles[index]`, where `triangles` has shape (triangle_count, 3, 3)."""
    return (
        (triangles[index, 0, 0], triangles[index, 0, 1], triangles[index, 0, 2]),
        (triangles[index, 1, 0], triangles[index, 1, 1], triangles[index, 1, 2]),
        (triangles[index, 2, 0], triangles[index, 2, 1], triangles[index, 2, 2]),
    )


@kernel_helper
def get_face_triangle(vertices: Points, faces: Indices, face: int) -> Triangle:
    """Return `vertices[faces[face]]`."""
    a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
    return get_vector(vertices, a), get_vector(vertices, b), get_vector(vertices, c)


@kernel_helper
def compute_triangle_normal(triangle: Triangle) -> Vector:
    """Compute the unnormalized normal, whose length is twice the area."""
    return cross(
        subtract_vectors(triangle[1], triangle[0]), subtract_vectors(triangle[2], triangle[0])
    )


@kernel_helper
def are_vectors_aligned(a: Vector, b: Vector, min_cosine: float) -> bool:
    """Test whether cos(a, b) ≥ `min_cosine`, which is non-negative. A zero vector passes."""
    return dot(a, b) * abs(dot(a, b)) >= min_cosine * min_cosine * dot(a, a) * dot(b, b)


@kernel_helper
def compute_triangle_box(triangle: Triangle) -> AABB:
    a, b, c = triangle
    return (
        (min(a[0], b[0], c[0]), min(a[1], b[1], c[1]), min(a[2], b[2], c[2])),
        (max(a[0], b[0], c[0]), max(a[1], b[1], c[1]), max(a[2], b[2], c[2])),
    )


@kernel_helper
def _project_on_segment(p: Vector, u: Vector) -> tuple[float, float]:
    """Return the t in [0, 1] that minimizes |p − t u|², and that minimum."""
    projection, squared_length = dot(p, u), dot(u, u)
    t = (
        0.0
        if projection <= 0
        else 1.0
        if projection >= squared_length
        else projection / squared_length
    )
    offset = add_scaled(p, -t, u)
    return t, dot(offset, offset)


@kernel_helper
def find_closest_point(triangle: Triangle, point: Vector) -> tuple[Vector, float]:
    """Find the point of `triangle` that is closest to `point`.

    Returns
    -------
    weights : its barycentric coordinates. On an edge or at a corner, those of the other corners
        are exactly 0.
    squared_distance : from `point`
    """
    u, v, p = (
        subtract_vectors(triangle[1], triangle[0]),
        subtract_vectors(triangle[2], triangle[0]),
        subtract_vectors(point, triangle[0]),
    )
    normal = cross(u, v)
    gram, rotated = dot(normal, normal), cross(normal, p)  # the Gram determinant of u and v
    b, c = dot(rotated, v), -dot(rotated, u)  # p projects to (b u + c v) / gram
    if gram > MIN_SQUARED_SINE * dot(u, u) * dot(v, v) and b >= 0 and c >= 0 and b + c <= gram:
        return scale_vector(1 / gram, (gram - b - c, b, c)), dot(p, normal) ** 2 / gram
    # tij and dij are the parameter and the squared distance on the edge from corner i to corner j.
    (t01, d01), (t02, d02) = _project_on_segment(p, u), _project_on_segment(p, v)
    t12, d12 = _project_on_segment(subtract_vectors(p, u), subtract_vectors(v, u))
    weights = (1 - t01, t01, 0.0) if d01 <= d02 else (1 - t02, 0.0, t02)
    return (0.0, 1 - t12, t12) if d12 < min(d01, d02) else weights, min(d01, d02, d12)


@kernel_helper
def compute_squared_triangle_distance(triangle: Triangle, point: Vector) -> float:
    return find_closest_point(triangle, point)[1]


@kernel_helper
def _project_on_axis(triangle: Triangle, origin: Vector, axis: Vector) -> tuple[float, float]:
    """Return the range of (x − origin) · axis over the points x of `triangle`."""
    a, b = (
        dot(subtract_vectors(triangle[0], origin), axis),
        dot(subtract_vectors(triangle[1], origin), axis),
    )
    c = dot(subtract_vectors(triangle[2], origin), axis)
    return min(a, b, c), max(a, b, c)


@kernel_helper
def _is_outside_edge(
    start: Vector, end: Vector, normal: Vector, other: Triangle, tolerance: float
) -> bool:
    """Test whether `other` lies outside the plane that contains an edge and its face's `normal`."""
    outward = cross(subtract_vectors(end, start), normal)
    penetration = min(_project_on_axis(other, start, outward)[0], 0.0)
    return penetration * penetration <= tolerance * tolerance * dot(outward, outward)


@kernel_helper
def _is_outside_any_edge(triangle: Triangle, other: Triangle, tolerance: float) -> bool:
    normal = compute_triangle_normal(triangle)
    return (
        _is_outside_edge(triangle[0], triangle[1], normal, other, tolerance)
        | _is_outside_edge(triangle[1], triangle[2], normal, other, tolerance)
        | _is_outside_edge(triangle[2], triangle[0], normal, other, tolerance)
    )


@kernel_helper
def _is_separating_axis(axis: Vector, a: Triangle, b: Triangle, tolerance: float) -> bool:
    (a_min, a_max), (b_min, b_max) = (
        _project_on_axis(a, a[0], axis),
        _project_on_axis(b, a[0], axis),
    )
    length = math.sqrt(dot(axis, axis))
    return length > 0 and min(a_max - b_min, b_max - a_min) <= tolerance * length


@kernel_helper
def are_triangles_intersecting(a: Triangle, b: Triangle, tolerance: float) -> bool:
    """Test whether two triangles penetrate, or overlap in one plane, by more than `tolerance`.

    This is the separating axis test. Triangles that only touch do not intersect, so adjacent faces
    need no special case. The in-plane edge normals come first, since they separate nearly all
    pairs; then come the face normals and the cross products of the edges.
    """
    if _is_outside_any_edge(a, b, tolerance) or _is_outside_any_edge(b, a, tolerance):
        return False
    normal = compute_triangle_normal(a)
    low, high = _project_on_axis(b, a[0], normal)
    if max(low * low, high * high) <= tolerance * tolerance * dot(normal, normal):
        return True  # coplanar
    if _is_separating_axis(normal, a, b, tolerance) or _is_separating_axis(
        compute_triangle_normal(b), a, b, tolerance
    ):
        return False
    for i in range(3):
        for j in range(3):
            axis = cross(
                subtract_vectors(a[i], a[(i + 1) % 3]), subtract_vectors(b[j], b[(j + 1) % 3])
            )
            if _is_separating_axis(axis, a, b, tolerance):
                return False
    return True
