"""A conservative test that a segment or a triangle lies within a distance of a mesh, for kernels.

The envelope is the set of points within `radius` of the mesh. The distance to one triangle is
convex, so a triangle covers a polygon if it is within `radius` of each of the polygon's vertices.
A polygon that no single triangle covers is split recursively, parallel to an edge of the nearest
triangle if the polygon extends past that edge.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices
from dtmrecon.mesh.corner_table import CornerTable, walk_toward_point
from dtmrecon.mesh.queries.bvh_traversal import MAX_DEPTH, find_nearest_triangle
from dtmrecon.mesh.queries.triangles import (
    Triangle,
    compute_squared_triangle_distance,
    compute_triangle_normal,
    get_triangle,
)
from dtmrecon.runtime.jit import kernel_helper
from dtmrecon.spatial.vector3 import (
    Vector,
    add_scaled,
    cross,
    dot,
    get_vector,
    normalize_vector,
    set_vector,
    subtract_vectors,
)

# The test fails if it needs more pending polygons, or a polygon with more vertices.
MAX_POLYGON_COUNT, MAX_POLYGON_SIZE = 64, 16
# It also fails if it needs polygons smaller than this fraction of the radius.
MIN_SIZE_FRACTION = 0.02
# The search for the nearest triangle stops at one within this fraction of the radius.
EARLY_EXIT_FRACTION = 0.5
# A triangle covers about this fraction of the radius beyond its edges, so splits are offset by it.
SPLIT_OFFSET_FRACTION = 0.6
# The capacity of a list of covering faces.
MAX_COVERING_FACES = 4
# Sentinels in such a list: an unused slot, and in slot 0, more faces than the list can hold.
EMPTY_SLOT, COVERING_OVERFLOW = -1, -2


class EnvelopeWorkspace(NamedTuple):
    """The buffers of `is_inside_envelope`."""

    polygons: Floats  # a stack with `MAX_POLYGON_SIZE` rows per polygon, then one scratch polygon
    polygon_sizes: Indices  # the vertex count of each
    covering_faces: Indices  # output: the faces that cover the last shape that passed
    last_triangle: Indices  # shape (1,): the triangle index at which the next search starts
    node_stack: Indices  # for `find_nearest_triangle`
    distance_stack: Floats


def allocate_envelope_workspace() -> EnvelopeWorkspace:
    polygon_sizes, covering_faces, last_triangle, node_stack = (
        np.zeros(size, np.int32) for size in (MAX_POLYGON_COUNT, MAX_COVERING_FACES, 1, MAX_DEPTH)
    )
    polygons = np.empty(((MAX_POLYGON_COUNT + 1) * MAX_POLYGON_SIZE, 3))
    return EnvelopeWorkspace(
        polygons, polygon_sizes, covering_faces, last_triangle, node_stack, np.empty(MAX_DEPTH)
    )


@kernel_helper
def _find_farthest_vertex(
    triangle: Triangle, polygons: Floats, start: int, size: int
) -> tuple[float, Vector]:
    """Return the squared distance and the position of the vertex farthest from `triangle`."""
    max_squared, farthest = -1.0, start
    for index in range(start, start + size):
        squared_distance = compute_squared_triangle_distance(triangle, get_vector(polygons, index))
        if squared_distance > max_squared:
            max_squared, farthest = squared_distance, index
    return max_squared, get_vector(polygons, farthest)


@kernel_helper
def _find_facing_edge(triangle: Triangle, point: Vector) -> tuple[Vector, Vector]:
    """Return the start and the outward unit normal of the edge that `point` is farthest outside."""
    normal, max_distance, origin, outward = compute_triangle_normal(triangle), -np.inf, point, point
    for edge in range(3):
        direction = normalize_vector(
            cross(subtract_vectors(triangle[(edge + 1) % 3], triangle[edge]), normal)
        )
        distance = dot(subtract_vectors(point, triangle[edge]), direction)
        if distance > max_distance:
            max_distance, origin, outward = distance, triangle[edge], direction
    return origin, outward


@kernel_helper
def _split_polygon(workspace: EnvelopeWorkspace, top: int, origin: Vector, normal: Vector) -> None:
    """Split polygon `top` by a plane, into `top` behind the plane and `top + 1` in front of it."""
    polygons, sizes, scratch = (
        workspace.polygons,
        workspace.polygon_sizes,
        MAX_POLYGON_COUNT * MAX_POLYGON_SIZE,
    )
    size, sizes[top], sizes[top + 1] = sizes[top], 0, 0
    for vertex in range(size):
        set_vector(
            polygons, scratch + vertex, get_vector(polygons, top * MAX_POLYGON_SIZE + vertex)
        )
    for vertex in range(size):
        a, b = (
            get_vector(polygons, scratch + vertex),
            get_vector(polygons, scratch + (vertex + 1) % size),
        )
        height_a, height_b = (
            dot(subtract_vectors(a, origin), normal),
            dot(subtract_vectors(b, origin), normal),
        )
        target = top + (height_a > 0)
        set_vector(polygons, target * MAX_POLYGON_SIZE + sizes[target], a)
        sizes[target] += 1
        if (height_a > 0) != (height_b > 0) and (size > 2 or vertex == 0):
            for target in range(top, top + 2):
                intersection = add_scaled(
                    a, height_a / (height_a - height_b), subtract_vectors(b, a)
                )
                set_vector(polygons, target * MAX_POLYGON_SIZE + sizes[target], intersection)
                sizes[target] += 1


@kernel_helper
def _record_covering_face(covering_faces: Indices, face: int) -> None:
    for slot in range(MAX_COVERING_FACES):
        if covering_faces[slot] == face or covering_faces[slot] == EMPTY_SLOT:
            covering_faces[slot] = face
            return
    covering_faces[0] = COVERING_OVERFLOW


@kernel_helper
def is_inside_envelope(
    shape: Triangle, size: int, mesh: CornerTable, radius: float, workspace: EnvelopeWorkspace
) -> bool:
    """Test whether all of a segment or a triangle is within `radius` of `mesh`.

    The first `size` corners of `shape` are used: 2 for a segment, or 3. False can also mean that
    the subdivision reached its limits. On success, `workspace.covering_faces` lists the faces used.
    """
    polygons, sizes, covering_faces, nearest, stack, bounds = workspace
    for vertex in range(size):
        set_vector(polygons, vertex, shape[vertex])
    for slot in range(MAX_COVERING_FACES):
        covering_faces[slot] = EMPTY_SLOT
    top, sizes[0], squared_radius, bvh = 0, size, radius * radius, mesh.bvh
    while top >= 0:
        start, size, center = top * MAX_POLYGON_SIZE, sizes[top], (0.0, 0.0, 0.0)
        anchor = get_vector(polygons, start)
        for vertex in range(start, start + size):
            center = add_scaled(
                center, 1 / size, subtract_vectors(get_vector(polygons, vertex), anchor)
            )
        center = add_scaled(anchor, 1.0, center)

        # Find a triangle near the polygon's center, and test whether it covers the polygon.
        nearest[0] = walk_toward_point(mesh, nearest[0], center)
        squared_distance = min(
            compute_squared_triangle_distance(get_triangle(bvh.triangles, nearest[0]), center),
            squared_radius,
        )
        squared_distance, nearest[0] = find_nearest_triangle(
            bvh,
            center,
            squared_distance,
            nearest[0],
            EARLY_EXIT_FRACTION**2 * squared_radius,
            stack,
            bounds,
        )
        if squared_distance >= squared_radius:
            return False
        triangle = get_triangle(bvh.triangles, nearest[0])
        max_squared, farthest = _find_farthest_vertex(triangle, polygons, start, size)
        if max_squared <= squared_radius:
            _record_covering_face(covering_faces, bvh.face_indices[nearest[0]])
            top -= 1
            continue

        # Split parallel to the facing edge, or through the center if that would leave a sliver.
        radial = subtract_vectors(farthest, center)
        if (
            dot(radial, radial) < MIN_SIZE_FRACTION**2 * squared_radius
            or top + 2 > MAX_POLYGON_COUNT
            or size == MAX_POLYGON_SIZE
        ):
            return False
        origin, normal = _find_facing_edge(triangle, farthest)
        if (
            dot(subtract_vectors(farthest, origin), normal)
            > (SPLIT_OFFSET_FRACTION + 2 * MIN_SIZE_FRACTION) * radius
        ):
            origin = add_scaled(origin, SPLIT_OFFSET_FRACTION * radius, normal)
        inner_width = 0.0
        for vertex in range(start, start + size):
            inner_width = max(
                inner_width, dot(subtract_vectors(origin, get_vector(polygons, vertex)), normal)
            )
        if (
            min(inner_width, dot(subtract_vectors(farthest, origin), normal))
            < MIN_SIZE_FRACTION * radius
        ):
            origin, normal = center, radial
        _split_polygon(workspace, top, origin, normal)
        top += 1
    return True
