"""Barycentric interpolation at closest points, and rasterization of faces to texels."""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.mesh.queries.triangles import (
    compute_squared_triangle_distance,
    find_closest_point,
    get_triangle,
)
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.runtime.parallel import map_rows, split_range
from dtmrecon.spatial.vector3 import get_vector, set_vector

# Points or faces in one kernel call. Ctrl-C takes effect only between calls.
BLOCK_SIZE = 1 << 14


def interpolate_corner_values(
    values: Floats, triangles: Floats, face_indices: Indices, points: Floats
) -> Floats:
    """Interpolate per-corner values at the closest point of each point's face.

    Parameters
    ----------
    values : shape (face_count, 3, channel_count)
    triangles : shape (face_count, 3, 3), the corner positions
    face_indices : shape (point_count,), the face of each point
    points : shape (point_count, 3)

    Returns
    -------
    interpolated : shape (point_count, channel_count)
    """
    interpolated = np.empty((len(points), values.shape[2]))

    def interpolate_block(block: slice) -> None:
        weights = compute_closest_barycentric(triangles, face_indices[block], points[block])
        interpolated[block] = np.einsum("nc,ncm->nm", weights, values[face_indices[block]])

    map_rows(interpolate_block, len(points), block_size=BLOCK_SIZE)
    return interpolated


def compute_closest_barycentric(triangles: Floats, face_indices: Indices, points: Floats) -> Points:
    """Compute the barycentric coordinates of the closest point of each point's face.

    The parameters are those of `interpolate_corner_values`. The result has shape (point_count, 3).
    """
    weights = np.empty((len(points), 3))
    _fill_barycentric(
        triangles, face_indices.astype(np.int64), np.ascontiguousarray(points, np.float64), weights
    )
    return weights


def rasterize_face_indices(triangles: Floats, size: int) -> Indices:
    """Assign the nearest face to each texel that bilinear filtering of a face can read.

    Parameters
    ----------
    triangles : shape (face_count, 3, 3), in texels. The texel in row i and column j is centered
        at (j, i, 0).
    size : the side of the image, in texels

    Returns
    -------
    face_image : shape (size, size); -1 at the other texels
    """
    face_image, distance_image = (
        np.full((size, size), -1, np.int32),
        np.full((size, size), np.inf, np.float32),
    )
    for block in split_range(len(triangles), BLOCK_SIZE):
        _rasterize_faces(triangles, block.start, block.stop, face_image, distance_image)
    return face_image


@kernel_helper
def _compute_scanline_span(triangles: Floats, face: int, row: int) -> tuple[float, float]:
    """Compute the range of x over the points of a face with |y − row| ≤ 1."""
    left, right = np.inf, -np.inf
    for corner in range(3):
        x, y = triangles[face, corner, 0], triangles[face, corner, 1]
        dx, dy = triangles[face, corner - 1, 0] - x, triangles[face, corner - 1, 1] - y
        if min(y, y + dy) <= row + 1 and max(y, y + dy) >= row - 1:
            for clip_y in (row - 1, row + 1):
                clip_x = x + dx * (min(max((clip_y - y) / dy, 0.0), 1.0) if dy else 0.0)
                left, right = min(left, clip_x), max(right, clip_x)
    return left, right


@kernel
def _rasterize_faces(
    triangles: Floats, start: int, stop: int, face_image: Indices, distance_image: Floats
) -> None:
    """Draw the faces in range(start, stop). `distance_image` is a z-buffer of squared distances."""
    last = len(face_image) - 1
    for face in range(start, stop):
        y0, y1, y2 = triangles[face, 0, 1], triangles[face, 1, 1], triangles[face, 2, 1]
        for row in range(
            max(math.floor(min(y0, y1, y2)), 0), min(math.ceil(max(y0, y1, y2)), last) + 1
        ):
            left, right = _compute_scanline_span(triangles, face, row)
            for column in range(max(math.floor(left), 0), min(math.ceil(right), last) + 1):
                squared_distance = compute_squared_triangle_distance(
                    get_triangle(triangles, face), (float(column), float(row), 0.0)
                )
                if squared_distance < distance_image[row, column]:
                    face_image[row, column], distance_image[row, column] = face, squared_distance


@kernel
def _fill_barycentric(triangles: Floats, faces: Indices, points: Points, weights: Floats) -> None:
    for index in range(len(points)):
        set_vector(
            weights,
            index,
            find_closest_point(get_triangle(triangles, faces[index]), get_vector(points, index))[0],
        )
