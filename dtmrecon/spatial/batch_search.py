"""Nearest-neighbor search for a batch of consecutive, nearby 3D queries.

One tree traversal collects every point within a radius r of the batch's bounding box. A query that
has k of these candidates within r has all of its k nearest neighbors among them. The candidates
are stored as a structure of arrays, so each query computes and counts its distances with SIMD
instructions. As in `single_search`, keys are squared distances and bounds are squared radii.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.borrowing import borrow
from dtmrecon.runtime.jit import kernel_helper
from dtmrecon.spatial.kdtree import CHILD, START, STOP
from dtmrecon.spatial.simd import (
    BITS_PER_WORD,
    LANE_COUNT,
    compute_lane_squared_distances,
    count_set_bits,
    count_trailing_zeros,
    mask_lanes_below,
)
from dtmrecon.spatial.single_search import select_smallest_keys

MIN_BATCH_SIZE, MAX_BATCH_SIZE = 2, 32
# Limit on the squared diagonal of a batch's box, relative to the squared search radius.
MAX_SQUARED_DIAGONAL_RATIO = 3.0
# For small k the limit is this value divided by k. Such a box holds about as many points as a leaf,
# which cost less to scan than another traversal.
SMALL_K_DIAGONAL_FACTOR = 100.0
# Iterations of the search for a bound that encloses k candidates.
MAX_BOUND_ITERATIONS = 8
# Removing this many surplus candidates individually is faster than another iteration.
MAX_SURPLUS_COUNT = 1
# The row of `candidates` after x, y and z, for the squared distances to the current query.
SQUARED_DISTANCE_ROW = 3


@kernel_helper
def collect_batch_candidates(
    points: Points,
    nodes: Indices,
    boxes: Floats,
    queries: Points,
    batch_start: int,
    batch_bound: float,
    k: int,
    box: Floats,
    stack: Indices,
    candidates: Floats,
    candidate_indices: Indices,
) -> tuple[int, int]:
    """Form a batch from query `batch_start` on, and collect the points near its bounding box.

    Parameters
    ----------
    batch_bound : the squared distance from the box within which points are collected
    box, stack : scratch space
    candidates : shape (4, capacity), receives the coordinates in its first three rows
    candidate_indices : shape (capacity,), receives the indices in `points`

    Returns
    -------
    batch_stop : the index after the batch's last query
    candidate_count : 0 if the batch is below MIN_BATCH_SIZE or its candidates exceed the capacity
    """
    points, nodes, boxes, box = borrow(points), borrow(nodes), borrow(boxes), borrow(box)
    stack, candidates, candidate_indices = (
        borrow(stack),
        borrow(candidates),
        borrow(candidate_indices),
    )
    batch_stop = _grow_batch(
        queries,
        batch_start,
        max(MAX_SQUARED_DIAGONAL_RATIO, SMALL_K_DIAGONAL_FACTOR / k) * batch_bound,
        box,
    )
    if batch_stop - batch_start < MIN_BATCH_SIZE:
        return batch_stop, 0
    count, top = np.uint64(0), 1
    stack[0] = 0
    while top:
        top -= 1
        node, squared_distance = np.uint64(stack[top]), 0.0
        for axis in range(3):
            squared_distance += _compute_squared_gap(
                boxes[node, 0, axis] - box[1, axis], box[0, axis] - boxes[node, 1, axis]
            )
        if squared_distance >= batch_bound:
            continue
        if nodes[node, CHILD]:
            stack[top], stack[top + 1] = nodes[node, CHILD], nodes[node, CHILD] + 1
            top += 2
            continue
        if np.int64(count) + nodes[node, STOP] - nodes[node, START] + LANE_COUNT >= len(
            candidate_indices
        ):
            return batch_stop, 0
        for index in range(np.uint64(nodes[node, START]), np.uint64(nodes[node, STOP])):
            squared_distance, candidate_indices[count] = 0.0, index
            for axis in range(3):
                value = points[index, axis]
                candidates[axis, count] = value
                squared_distance += _compute_squared_gap(value - box[1, axis], box[0, axis] - value)
            count += np.uint64(squared_distance < batch_bound)
    for lane in range(np.uint64(LANE_COUNT)):  # pad the last SIMD vector
        candidates[0, count + lane] = np.inf
    return batch_stop, int(np.int64(count))


@kernel_helper
def select_batch_neighbors(
    candidates: Floats,
    candidate_indices: Indices,
    candidate_count: int,
    query: Floats,
    initial_bound: float,
    batch_bound: float,
    k: int,
    keys: Floats,
    indices: Indices,
) -> int:
    """Write the k nearest candidates of `query` to `keys` and `indices`, with the farthest last.

    Returns k, or 0 if fewer than k candidates are within `batch_bound`.
    """
    candidates, candidate_indices = borrow(candidates), borrow(candidate_indices)
    keys, indices = borrow(keys), borrow(indices)
    all_keys, x = candidates[SQUARED_DISTANCE_ROW], (query[0], query[1], query[2])
    for slot in range(0, candidate_count, LANE_COUNT):
        compute_lane_squared_distances(
            candidates.ctypes.data, candidates.shape[1], slot, x, all_keys.ctypes.data, slot
        )
    bound = _find_enclosing_bound(
        all_keys, candidate_count, min(initial_bound, batch_bound), batch_bound, k
    )
    count = np.uint64(0)
    for word_start in range(0, candidate_count, BITS_PER_WORD):
        bits = 0
        for slot in range(word_start, min(word_start + BITS_PER_WORD, candidate_count), LANE_COUNT):
            bits |= mask_lanes_below(all_keys.ctypes.data, slot, bound) << (slot - word_start)
        while bits:
            column = np.uint64(word_start + count_trailing_zeros(bits))
            keys[count], indices[count] = all_keys[column], candidate_indices[column]
            count, bits = count + np.uint64(1), bits & (bits - 1)
    if np.int64(count) < k:
        return 0
    if np.int64(count) > k + MAX_SURPLUS_COUNT:  # tied distances, as on a lattice
        return select_smallest_keys(keys, indices, int(np.int64(count)), keys[:0], float(k))
    # Selection sort from the end drops the surplus and puts the k-th neighbor at k - 1.
    for last in range(np.int64(count) - 1, k - 2, -1):
        farthest, max_key = np.uint64(0), 0.0
        for slot in range(np.uint64(last + 1)):
            farthest = np.uint64(slot) if keys[slot] >= max_key else farthest
            max_key = keys[slot] if keys[slot] >= max_key else max_key
        keys[farthest], keys[last] = keys[last], keys[farthest]
        indices[farthest], indices[last] = indices[last], indices[farthest]
    return k


@kernel_helper
def _find_enclosing_bound(
    keys: Floats, key_count: int, bound: float, max_bound: float, k: int
) -> float:
    """Find a bound with at least k keys below it, and rarely more, starting from `bound`.

    Returns `max_bound` if no iteration encloses k keys.
    """
    low, high, low_count, high_count = 0.0, max_bound, 0, 0
    for _ in range(MAX_BOUND_ITERATIONS):
        count = 0
        for slot in range(0, key_count, LANE_COUNT):
            count += count_set_bits(mask_lanes_below(keys.ctypes.data, slot, bound))
        if count < k:
            low, low_count = bound, count
        else:
            high, high_count = bound, count
        if k <= count <= k + MAX_SURPLUS_COUNT or low == max_bound:
            break
        # On a surface the count is proportional to the squared radius, so interpolate linearly.
        if high_count:
            bound = low + (high - low) * (k + 0.5 * MAX_SURPLUS_COUNT - low_count) / (
                high_count - low_count
            )
        else:
            bound = min(bound * (k + MAX_SURPLUS_COUNT) / (count + 0.5), max_bound)
    return high


@kernel_helper
def _grow_batch(queries: Points, start: int, max_squared_diagonal: float, box: Floats) -> int:
    """Grow `box` around consecutive queries, and return the index of the first one left out."""
    for axis in range(3):
        box[0, axis] = box[1, axis] = queries[start, axis]
    stop = min(start + MAX_BATCH_SIZE, len(queries))
    for query in range(start + 1, stop):
        squared_diagonal = 0.0
        for axis in range(3):
            value = queries[query, axis]
            squared_diagonal += (max(box[1, axis], value) - min(box[0, axis], value)) ** 2
        if squared_diagonal > max_squared_diagonal:
            return query
        for axis in range(3):
            value = queries[query, axis]
            box[0, axis], box[1, axis] = min(box[0, axis], value), max(box[1, axis], value)
    return stop


@kernel_helper
def _compute_squared_gap(gap_above: float, gap_below: float) -> float:
    """Square the gap between two intervals, given both signed gaps; 0 if they overlap."""
    gap = gap_above if gap_above > gap_below else gap_below
    return gap * gap if gap > 0 else 0.0
