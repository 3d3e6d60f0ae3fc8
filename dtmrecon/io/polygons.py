"""Triangulation of polygonal faces.

Each polygon is first triangulated as a fan around its first corner. If a triangle of the fan is
oriented against the polygon's normal, the polygon is concave, and it is triangulated again by ear
clipping in a coordinate plane (Meisters, "Polygons Have Ears", 1975).
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.core.errors import InputError
from dtmrecon.io.tables.table import RaggedArray, concatenate_ranges

# The time of ear clipping is at least quadratic in the number of corners.
MAX_CONCAVE_CORNER_COUNT = 10_000


def validate_polygons(faces: RaggedArray, vertex_count: int) -> RaggedArray:
    """Return `faces` with int64 vertex indices, which must lie in [0, `vertex_count`)."""
    corners = faces.items
    if len(corners) and not 0 <= corners.min() <= corners.max() < vertex_count:
        raise InputError(
            f"a face refers to a vertex that is not among the file's {vertex_count}; "
            "copy or export it again"
        )
    return RaggedArray(corners.astype(np.int64), faces.sizes)


def triangulate_polygons(faces: RaggedArray, vertices: Points) -> Indices:
    """Triangulate each polygon, preserving its orientation.

    Parameters
    ----------
    faces : the vertex indices of each polygon; those with fewer than 3 are dropped
    vertices : shape (vertex_count, 3)

    Returns
    -------
    triangles : shape (triangle_count, 3), in the order of the polygons
    """
    corners, sizes = faces
    if (sizes == 3).all():
        return corners.reshape(-1, 3)
    starts = np.cumsum(sizes) - sizes
    starts, sizes = starts[sizes >= 3], sizes[sizes >= 3]
    second_corners = concatenate_ranges(starts + 1, sizes - 2)
    triangles = corners[
        np.column_stack([np.repeat(starts, sizes - 2), second_corners, second_corners + 1])
    ]
    if not len(triangles):
        return triangles

    fan_starts = np.cumsum(sizes - 2) - (sizes - 2)
    a, b, c = vertices[triangles.T]
    area_vectors = np.cross(b - a, c - a)
    area_vectors /= np.abs(area_vectors).max() or 1
    normals = np.add.reduceat(area_vectors, fan_starts)
    is_flipped = (area_vectors * np.repeat(normals, sizes - 2, axis=0)).sum(axis=1) < 0
    for face in np.flatnonzero(np.logical_or.reduceat(is_flipped, fan_starts)):
        loop = corners[starts[face] : starts[face] + sizes[face]]
        polygon = _project_to_coordinate_plane(vertices[loop] - vertices[loop[0]], normals[face])
        triangles[fan_starts[face] : fan_starts[face] + len(loop) - 2] = loop[_clip_ears(polygon)]
    return triangles


def _project_to_coordinate_plane(points: Points, normal: Floats) -> Points:
    """Drop the dominant axis of `normal`, so that the polygon becomes counterclockwise in 2D."""
    axis = np.abs(normal).argmax()
    plane_axes = [(axis + 1) % 3, (axis + 2) % 3]
    return points[:, plane_axes if normal[axis] > 0 else plane_axes[::-1]]


def _clip_ears(polygon: Points) -> Indices:
    """Triangulate a counterclockwise polygon of shape (n, 2) into indices of shape (n - 2, 3)."""
    if len(polygon) > MAX_CONCAVE_CORNER_COUNT:
        raise InputError(
            f"a concave face has {len(polygon)} corners and the limit is "
            f"{MAX_CONCAVE_CORNER_COUNT}; export the mesh as triangles"
        )
    remaining, triangles = list(range(len(polygon))), []
    index = failure_count = 0
    while len(remaining) > 3:
        index %= len(remaining)
        ear = [remaining[index - 1], remaining[index], remaining[(index + 1) % len(remaining)]]
        # A self-intersecting polygon may have no ear. After a full cycle of failures,
        # `failure_count` is no longer reset, and all remaining corners are clipped untested.
        if failure_count >= len(remaining) or _is_ear(polygon[ear], polygon[remaining]):
            triangles.append(ear)
            del remaining[index]
            failure_count *= failure_count > len(remaining)
        else:
            index += 1
            failure_count += 1
    return np.array([*triangles, remaining])


def _is_ear(triangle: Points, points: Points) -> bool:
    """Return whether `triangle` is counterclockwise and contains no point but its corners."""
    edges = np.roll(triangle, -1, axis=0) - triangle
    if edges[0, 0] * edges[1, 1] <= edges[0, 1] * edges[1, 0]:
        return False
    offsets = points[:, None] - triangle
    is_inside = (edges[:, 0] * offsets[..., 1] >= edges[:, 1] * offsets[..., 0]).all(axis=1)
    return not (is_inside & np.all(offsets.any(axis=2), axis=1)).any()
