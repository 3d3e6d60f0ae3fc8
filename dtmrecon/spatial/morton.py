"""Morton (Z-order) codes, which interleave the bits of integer cell coordinates.

In D dimensions, bit i of the coordinate on axis a becomes bit D i + a of the code. Sorting by code
therefore makes each cell of a quadtree or an octree a contiguous run.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.jit import kernel, kernel_helper

# The value bits of an int64, which the axes share equally.
CODE_BIT_COUNT = 63
# Dilation splits a coordinate into runs of these bit counts, in turn.
RUN_LENGTHS = (16, 8, 4, 2, 1)
# DILATION_MASKS[D - 2][step] has one run of set bits at every D-th multiple of the run's length.
DILATION_MASKS = tuple(
    tuple(
        sum(1 << bit for bit in range(CODE_BIT_COUNT) if bit // length % dimension == 0)
        for length in RUN_LENGTHS
    )
    for dimension in (2, 3)
)


@kernel_helper
def encode_coordinate(coordinate: int, axis: int, dimension: int) -> int:
    """Return the bits that `coordinate` on `axis` contributes to a 2D or 3D Morton code.

    `coordinate` must be non-negative and below 2 ** (CODE_BIT_COUNT // dimension).
    """
    bits = coordinate
    for step in range(len(RUN_LENGTHS)):
        shift = (dimension - 1) * RUN_LENGTHS[step]
        bits = (bits | bits << shift) & DILATION_MASKS[dimension - 2][step]
    return bits << axis


def compute_morton_order(points: Floats) -> tuple[Indices, Indices]:
    """Sort 3D points along the Morton curve of their bounding cube.

    Returns
    -------
    order : shape (point_count,), the permutation that sorts the points
    codes : shape (point_count,), their Morton codes in ascending order
    """
    codes = _encode_in_bounding_cube(np.ascontiguousarray(points, np.float64))
    order = np.argsort(codes)
    return order, codes[order]


@kernel
def _encode_in_bounding_cube(points: Points) -> Indices:
    low, extent, codes = np.empty(3), 1e-300, np.zeros(len(points), np.int64)
    for axis in range(3):
        low[axis], high = np.inf, -np.inf
        for index in range(len(points)):
            low[axis], high = min(low[axis], points[index, axis]), max(high, points[index, axis])
        extent = max(extent, high - low[axis])
    max_cell = 2 ** (CODE_BIT_COUNT // 3) - 1
    for index in range(len(points)):
        for axis in range(3):
            cell = int((points[index, axis] - low[axis]) / extent * max_cell)
            codes[index] |= encode_coordinate(cell, axis, 3)
    return codes
