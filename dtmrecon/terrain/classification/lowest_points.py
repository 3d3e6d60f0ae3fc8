"""A quadtree of square cells in xy, and the lowest point of each cell.

Lengths are in meters. A cell at level l is 2**l meters wide.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Indices, Points
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.morton import encode_coordinate

# Far beyond any coordinate on Earth, and small enough that x and y fit in one int64 key.
MAX_CELL_COORDINATE = 2**30
# A layer of this thickness is opaque if it holds half of its cell's points, and at least this many.
# Isolated points below an opaque layer are noise.
LAYER_THICKNESS, MIN_LAYER_POINT_COUNT = 0.5, 4
# A point is isolated if the next one in its cell is at least this much higher.
ISOLATION_GAP = 0.25


def compute_cell_keys(points: Points, level: int = 0) -> Indices:
    """Compute the 2D Morton code of each point's cell at `level`, shape (point_count,)."""
    keys = np.empty(len(points), np.int64)
    _fill_cell_keys(np.ascontiguousarray(points), keys)
    return keys >> 2 * level


def find_run_offsets(keys: Indices) -> Indices:
    """Return the start of each run of equal non-negative keys, followed by `len(keys)`."""
    return np.flatnonzero(np.diff(keys, prepend=-1, append=-2))


def find_lowest_per_cell(points: Points, level: int = 0) -> tuple[Indices, Indices]:
    """Find the lowest point of each occupied cell at `level`.

    At level 0, isolated points below an opaque layer are skipped.

    Returns
    -------
    lowest_indices : shape (cell_count,), indices of `points`, in the Morton order of the cells
    cell_labels : shape (point_count,), each point's cell, as an index of `lowest_indices`
    """
    keys = compute_cell_keys(points, level)
    order = np.arange(len(keys)) if (keys[1:] >= keys[:-1]).all() else np.argsort(keys)
    offsets = find_run_offsets(keys[order])
    cell_labels = np.empty(len(points), np.int32)
    cell_labels[order] = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
    lowest_indices = np.empty(len(offsets) - 1, np.int64)
    _select_lowest(np.ascontiguousarray(points), order, offsets, level == 0, lowest_indices)
    return lowest_indices, cell_labels


@kernel
def _fill_cell_keys(points: Points, keys: Indices) -> None:
    for point in range(len(points)):
        key = 0
        for axis in range(2):
            coordinate = min(
                max(points[point, axis], -MAX_CELL_COORDINATE), MAX_CELL_COORDINATE - 1
            )
            cell = int(np.floor(coordinate)) + MAX_CELL_COORDINATE
            key |= encode_coordinate(cell, 1 - axis, 2)  # x is the more significant axis
        keys[point] = key


@kernel
def _select_lowest(
    points: Points, order: Indices, offsets: Indices, skip_noise: bool, lowest: Indices
) -> None:
    """Fill `lowest`. With `skip_noise`, prefer the bottom of an opaque layer to points below."""
    for cell in range(len(lowest)):
        indices = order[offsets[cell] : offsets[cell + 1]]
        lowest[cell] = bottom = _find_lowest_above(points, indices, -np.inf)
        while skip_noise and len(indices) > MIN_LAYER_POINT_COUNT and bottom >= 0:
            bottom_z, close_count, layer_count = points[bottom, 2], 0, 0
            for index in indices:
                close_count += bottom_z <= points[index, 2] < bottom_z + ISOLATION_GAP
                layer_count += bottom_z <= points[index, 2] < bottom_z + LAYER_THICKNESS
            if close_count > 1:
                lowest[cell] = (
                    bottom
                    if layer_count >= max(MIN_LAYER_POINT_COUNT, len(indices) / 2)
                    else lowest[cell]
                )
                break
            bottom = _find_lowest_above(points, indices, bottom_z)


@kernel_helper
def _find_lowest_above(points: Points, indices: Indices, min_z: float) -> int:
    """Return the lowest of `indices` with z > `min_z`, or -1.

    Ties are broken by x and then y, so the result does not depend on the order of the points.
    """
    best, best_z, best_x, best_y = -1, np.inf, np.inf, np.inf
    for index in indices:
        x, y, z = points[index, 0], points[index, 1], points[index, 2]
        if min_z < z <= best_z and (z < best_z or x < best_x or (x == best_x and y < best_y)):
            best, best_z, best_x, best_y = index, z, x, y
    return best
