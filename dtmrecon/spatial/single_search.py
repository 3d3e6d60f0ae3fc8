"""Nearest-neighbor search for one query: a depth-first k-d tree traversal with quickselect.

Candidates are held in two parallel buffers: `keys`, their squared distances to the query, and
`indices`, their indices in the tree's points. A `bound` is a squared search radius. Empty `weights`
mean that every point has weight 1.

References
----------
Hoare, "Algorithm 65: Find", 1961.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.borrowing import borrow
from dtmrecon.runtime.jit import kernel_helper
from dtmrecon.spatial.kdtree import CHILD, LEAF_SIZE, START, STOP


@kernel_helper
def search_single_query(
    points: Points,
    nodes: Indices,
    boxes: Floats,
    weights: Floats,
    query: Floats,
    mass: float,
    bound: float,
    width: int,
    keys: Floats,
    indices: Indices,
    stack: Indices,
    stack_distances: Floats,
    axes: tuple[int, ...],
) -> int:
    """Write the nearest points that weigh `mass` to the front of `keys` and `indices`.

    Points within `bound` are appended without a heap or a branch. Whenever the buffer holds about
    twice `width`, quickselect keeps the nearest and tightens `bound`. `stack` and `stack_distances`
    are scratch space for the pending nodes and the squared distances to their boxes.

    Returns the neighbor count: 0 if `bound` encloses less than `mass`, and more than `width` if the
    caller must retry with wider buffers.
    """
    points, nodes, boxes = borrow(points), borrow(nodes), borrow(boxes)
    weights, query, keys, indices = borrow(weights), borrow(query), borrow(keys), borrow(indices)
    stack, stack_distances = borrow(stack), borrow(stack_distances)
    is_bound_estimated = bound < np.inf
    count, top = 0, 1
    stack[0], stack_distances[0] = 0, 0.0
    while top > 0:
        top -= 1
        node = stack[top]
        if stack_distances[top] >= bound:
            continue
        child = nodes[node, CHILD]
        if child:
            left_distance = _compute_squared_box_distance(boxes, child, query, axes)
            right_distance = _compute_squared_box_distance(boxes, child + 1, query, axes)
            swap = right_distance < left_distance  # the nearer child is pushed last
            stack[top], stack_distances[top] = child + 1 - swap, max(left_distance, right_distance)
            top += stack_distances[top] < bound
            stack[top], stack_distances[top] = child + swap, min(left_distance, right_distance)
            top += stack_distances[top] < bound
            continue
        count = _scan_leaf(
            points, nodes[node, START], nodes[node, STOP], query, bound, keys, indices, count, axes
        )
        if count >= (2 * width + LEAF_SIZE if bound < np.inf else width):
            selected_count = select_smallest_keys(keys, indices, count, weights, mass)
            if selected_count:
                count, bound, is_bound_estimated = selected_count, keys[selected_count - 1], False
            if count > width:
                return count
    return finalize_selection(keys, indices, count, weights, mass, is_bound_estimated)


@kernel_helper
def finalize_selection(
    keys: Floats, indices: Indices, count: int, weights: Floats, mass: float, is_bounded: bool
) -> int:
    """Select the neighbors after a traversal, and return their count; 0 only if `is_bounded`."""
    selected_count = select_smallest_keys(keys, indices, count, weights, mass)
    if selected_count or is_bounded:
        return selected_count
    # The total weight is below `mass` only through rounding: select all, with the farthest last.
    return select_smallest_keys(keys, indices, count, weights[:0], float(count))


@kernel_helper
def write_neighbors(
    keys: Floats, indices: Indices, count: int, neighbor_indices: Indices, squared_distances: Floats
) -> None:
    """Copy `count` selected neighbors to one row of the output, farthest first, and pad the row."""
    for column in range(len(neighbor_indices)):
        neighbor_indices[column] = indices[count - 1 - column] if column < count else -1
        squared_distances[column] = keys[count - 1 - column] if column < count else 0.0


@kernel_helper
def _compute_squared_box_distance(
    boxes: Floats, node: int, query: Floats, axes: tuple[int, ...]
) -> float:
    index, squared_distance = np.uint64(node), 0.0
    for axis in range(len(axes) or len(query)):
        offset = query[axis] - min(max(query[axis], boxes[index, 0, axis]), boxes[index, 1, axis])
        squared_distance += offset * offset
    return squared_distance


@kernel_helper
def _scan_leaf(
    points: Points,
    start: int,
    stop: int,
    query: Floats,
    bound: float,
    keys: Floats,
    indices: Indices,
    count: int,
    axes: tuple[int, ...],
) -> int:
    """Append the points of points[start:stop] that are within `bound`; return the new count."""
    # Unsigned indices avoid Numba's check for negative ones.
    slot = np.uint64(count)
    for index in range(np.uint64(start), np.uint64(stop)):
        squared_distance = 0.0
        for axis in range(len(axes) or len(query)):
            offset = query[axis] - points[index, axis]
            squared_distance += offset * offset
        keys[slot], indices[slot] = squared_distance, index
        slot += np.uint64(squared_distance < bound)
    return int(np.int64(slot))


@kernel_helper
def select_smallest_keys(
    keys: Floats, indices: Indices, count: int, weights: Floats, mass: float
) -> int:
    """Move the smallest keys whose weights sum to `mass` to the front, by weighted quickselect.

    The largest selected key comes last among them. Returns their count, or 0 if the first `count`
    keys weigh less than `mass` in total.
    """
    low, high = 0, count
    while low < high:
        a, b, c = keys[low], keys[(low + high) >> 1], keys[high - 1]
        pivot = max(min(a, b), min(max(a, b), c))  # the median of three
        split = _partition_keys(keys, indices, low, high, pivot, False)
        is_pivot_minimal = split == low
        if is_pivot_minimal:
            split = _partition_keys(keys, indices, low, high, pivot, True)
            for slot in range(low, split):
                mass -= weights[indices[slot]] if len(weights) else 1.0
                if mass <= 0:
                    return slot + 1
            low = split
            continue
        mass_below = float(split - low)
        if len(weights):
            mass_below = 0.0
            for slot in range(low, split):
                mass_below += weights[indices[slot]]
        if mass_below >= mass:
            high = split
        else:
            low, mass = split, mass - mass_below
    return high if high < count else 0


@kernel_helper
def _partition_keys(
    keys: Floats, indices: Indices, low: int, high: int, pivot: float, is_inclusive: bool
) -> int:
    """Move the keys below `pivot` to the front of [low, high), and return the index after them."""
    split = np.uint64(low)
    for slot in range(np.uint64(low), np.uint64(high)):
        key, index = keys[slot], indices[slot]
        keys[slot], indices[slot] = keys[split], indices[split]
        keys[split], indices[split] = key, index
        split += np.uint64(key <= pivot if is_inclusive else key < pivot)
    return int(np.int64(split))
