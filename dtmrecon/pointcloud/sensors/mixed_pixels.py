"""Detection of mixed pixels: rays that graze an edge and report a range between two surfaces.

Mixed pixels line up along the rays, and may be dense enough to resemble a surface. An adjacent
pixel j supports a pixel i if

    |rᵢ / rⱼ − 1| ≤ MAX_SURFACE_SLOPE α + ε

where r is the range, α the angle between the rays and ε the local tolerance for noise. A pixel is
mixed if it has too little support and does not lie on a plane with its neighbors.
"""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.pointcloud.sensors.range_images import RangeImage, iter_range_images
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.neighbor_graph import compute_regional_quantiles
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors
from dtmrecon.spatial.random_variates import generate_uniform_variates
from dtmrecon.spatial.vector3 import cross, dot, get_perpendicular, get_vector

ADJACENT_RAY_COUNT = 8
# A valid pixel has this many supporting neighbors, even at a corner. A mixed pixel has two.
MIN_SUPPORT_COUNT = 3
# Largest slope, relative to the image plane, of the segment between two points of one surface.
MAX_SURFACE_SLOPE = 4.0
# ε is this multiple of the typical relative range difference between pixels, which is due to noise.
NOISE_TOLERANCE_FACTOR = 3.0
# That difference is the median over this many probes, which are this fraction of the pixels.
REGION_PROBE_COUNT, PROBE_FRACTION = 24, 1 / 16
# On a steeper surface, the pixels fit a plane to within this fraction of their range differences.
MAX_PLANE_RESIDUAL_FRACTION = 0.15


def find_mixed_pixels(points: Points, viewpoints: Points | None, ids: Indices) -> Mask:
    """Mark the mixed pixels among `points`.

    `viewpoints`, NaN if unknown, and `ids`, which seed the probes, have one row per point.
    """
    is_mixed = np.zeros(len(points), bool)
    for image in iter_range_images(points, viewpoints):
        is_mixed[image.point_indices] = _classify_image(image, ids[image.point_indices])
    return is_mixed


def _classify_image(image: RangeImage, ids: Indices) -> Mask:
    rays, ranges = image.tree.points, image.ranges
    variates = generate_uniform_variates(ids, "pixels")
    probe_indices = np.flatnonzero(variates <= max(PROBE_FRACTION, variates.min()))

    def measure_differences(block: slice, neighbors: Neighbors) -> Floats:
        """Return each probe's second smallest relative range difference to another pixel."""
        differences = np.abs(ranges[neighbors.indices] / ranges[probe_indices[block], None] - 1)
        return np.sort(differences, axis=1)[:, 2]

    probes = rays[probe_indices]
    differences = np.concatenate(
        map_neighbors(measure_differences, image.tree, probes, ADJACENT_RAY_COUNT + 1)
    )
    tolerances = NOISE_TOLERANCE_FACTOR * compute_regional_quantiles(
        probes, differences, REGION_PROBE_COUNT, image.tree
    )

    def classify_block(block: slice, neighbors: Neighbors) -> Mask:
        return _classify_pixels(rays, ranges, tolerances, block.start, *neighbors)

    return np.concatenate(map_neighbors(classify_block, image.tree, rays, ADJACENT_RAY_COUNT + 1))


@kernel
def _classify_pixels(
    rays: Points,
    ranges: Floats,
    tolerances: Floats,
    start: int,
    neighbor_indices: Indices,
    squared_angles: Floats,
) -> Mask:
    """Mark the mixed pixels in the block that begins at index `start`."""
    is_mixed = np.zeros(len(neighbor_indices), np.bool_)
    for row in range(len(neighbor_indices)):
        pixel, support_count = start + row, -1  # a pixel is among its own neighbors
        for column, neighbor in enumerate(neighbor_indices[row]):
            difference = ranges[pixel] / ranges[neighbor] - 1
            support_count += (
                abs(difference)
                <= MAX_SURFACE_SLOPE * math.sqrt(squared_angles[row, column]) + tolerances[pixel]
            )
        is_mixed[row] = support_count < MIN_SUPPORT_COUNT and not _is_on_plane(
            rays, ranges, pixel, neighbor_indices[row]
        )
    return is_mixed


@kernel_helper
def _is_on_plane(rays: Points, ranges: Floats, pixel: int, neighbors: Indices) -> bool:
    """Test whether the inverse range is linear in the direction, as on ground at grazing angles."""
    u = get_perpendicular(get_vector(rays, pixel))
    v = cross(get_vector(rays, pixel), u)
    xx = xy = yy = xz = yz = zz = 0.0
    for neighbor in neighbors:
        x, y, z = (
            dot(get_vector(rays, neighbor), u),
            dot(get_vector(rays, neighbor), v),
            ranges[pixel] / ranges[neighbor] - 1,
        )
        xx, xy, yy = xx + x * x, xy + x * y, yy + y * y
        xz, yz, zz = xz + x * z, yz + y * z, zz + z * z
    ridge = 1e-3 * (xx + yy)  # regularizes pixels that all lie on one scan line
    xx, yy = xx + ridge, yy + ridge
    explained_sum_of_squares = (yy * xz * xz - 2 * xy * xz * yz + xx * yz * yz) / (
        xx * yy - xy * xy
    )
    return explained_sum_of_squares > (1 - MAX_PLANE_RESIDUAL_FRACTION**2) * zz
