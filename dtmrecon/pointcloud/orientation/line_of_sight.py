"""Visibility of surface samples from many positions, by depth buffers on cube maps.

Each sample is rendered as a disk in its tangent plane, with a radius of one spacing.
"""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Points
from dtmrecon.pointcloud.quantization import WeightedPoints
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.vector3 import Vector, add_scaled, dot, get_vector, subtract_vectors

# A ray at a smaller cosine with the normal does not determine the side that it meets.
MIN_VIEW_COSINE = 0.2


def compute_view_cosines(
    samples: WeightedPoints, normals: Points, viewpoints: Points, margins: Floats | float = 0.0
) -> Floats:
    """Compute the cosine between each normal and the direction to each viewpoint that sees it.

    Parameters
    ----------
    margins : per sample, the depth by which it may lie behind a disk and still count as visible

    Returns
    -------
    cosines : shape (viewpoint_count, sample_count); 0 where the sample is occluded
    """
    points, radii = samples.points, np.sqrt(samples.compute_areas())
    cosines, margins = np.zeros((len(viewpoints), len(points)), np.float32), margins + 0 * radii
    resolution = 3 * math.isqrt(len(points)) // 2  # a face has about two pixels per sample

    def render_block(block: slice) -> None:
        _render_views(
            points, normals, radii, margins, viewpoints[block], resolution, cosines[block]
        )

    map_rows(render_block, len(viewpoints), block_size=8)
    return cosines


@kernel
def _render_views(
    points: Points,
    normals: Points,
    radii: Floats,
    margins: Floats,
    viewpoints: Points,
    resolution: int,
    cosines: Floats,
) -> None:
    """Record the nearest disk in each pixel, then test each sample against that of its pixel."""
    depths = np.empty((6, resolution, resolution), np.float32)
    nearest_disks = np.empty((6, resolution, resolution), np.int32)
    pixels, scale = np.empty((len(points), 3), np.int32), 0.4999 * resolution
    for view in range(len(viewpoints)):
        depths.fill(np.inf)
        eye = get_vector(viewpoints, view)
        for sample in range(len(points)):
            p = subtract_vectors(get_vector(points, sample), eye)
            axis = 0 if abs(p[0]) >= max(abs(p[1]), abs(p[2])) else 1 + (abs(p[2]) > abs(p[1]))
            p, n = _roll_vector(p, axis), _roll_vector(get_vector(normals, sample), axis)
            face, depth = 2 * axis + (p[0] > 0), abs(p[0]) + 1e-300
            u, v = (p[1] / depth + 1) * scale, (p[2] / depth + 1) * scale
            pixels[sample, 0], pixels[sample, 1], pixels[sample, 2] = face, int(u), int(v)
            half_width = min(radii[sample] / depth, 2) * scale
            for row in range(max(int(u - half_width), 0), min(int(u + half_width) + 1, resolution)):
                for column in range(
                    max(int(v - half_width), 0), min(int(v + half_width) + 1, resolution)
                ):
                    ray = p[0] / depth, (row + 0.5) / scale - 1, (column + 0.5) / scale - 1
                    t = dot(p, n) / (dot(ray, n) + 1e-300)
                    offset = add_scaled(p, -t, ray)
                    if (
                        0 < t < depths[face, row, column]
                        and dot(offset, offset) < radii[sample] ** 2
                    ):
                        depths[face, row, column], nearest_disks[face, row, column] = t, sample
        for sample in range(len(points)):
            face, row, column = pixels[sample, 0], pixels[sample, 1], pixels[sample, 2]
            ray, n = subtract_vectors(eye, get_vector(points, sample)), get_vector(normals, sample)
            cosine = dot(ray, n) / (math.sqrt(dot(ray, ray)) + 1e-300)
            if depths[face, row, column] < np.inf:
                disk = nearest_disks[face, row, column]
                p, m = get_vector(points, disk), get_vector(normals, disk)
                # A disk that faces the same way may be a neighbor on a curved surface.
                facing = dot(subtract_vectors(eye, p), m)
                height = dot(subtract_vectors(p, get_vector(points, sample)), m) * np.sign(facing)
                if height > margins[sample] + radii[sample] * (facing * cosine > 0):
                    cosine = 0.0
            cosines[view, sample] = cosine


@kernel_helper
def _roll_vector(v: Vector, axis: int) -> Vector:
    """Permute the coordinates cyclically, so that `axis` comes first."""
    return v if axis == 0 else (v[1], v[2], v[0]) if axis == 1 else (v[2], v[0], v[1])
