"""Nearest-neighbor search in high dimensions, where a k-d tree prunes few nodes.

A packet of queries traverses the tree together, and enters a node if any of them must. Each point
is then loaded once for the whole packet, and its distances are computed in SIMD lanes, one lane per
query. As in `single_search`, keys are squared distances and bounds are squared radii.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.kdtree import CHILD, LEAF_SIZE, START, STOP
from dtmrecon.spatial.single_search import finalize_selection, select_smallest_keys, write_neighbors

# Queries per packet. Coordinate `axis` of query `lane` is packet[axis * PACKET_SIZE + lane].
PACKET_SIZE = 32


@kernel
def search_in_packets(
    points: Points,
    nodes: Indices,
    boxes: Floats,
    depth: int,
    weights: Floats,
    queries: Points,
    mass: float,
    max_bound: float,
    neighbor_indices: Indices,
    squared_distances: Floats,
) -> int:
    """Find each query's nearest points that weigh `mass`, within the squared radius `max_bound`.

    Fills `neighbor_indices` and `squared_distances`, shape (query_count, width), and returns
    `width`. If a query needs more columns, stops and returns that greater width.
    """
    width, dimension = neighbor_indices.shape[1], points.shape[1]
    capacity = 2 * (width + LEAF_SIZE)
    keys, indices = np.empty((PACKET_SIZE, capacity)), np.empty((PACKET_SIZE, capacity), np.int32)
    packet, lane_keys, bounds = (
        np.empty(dimension * PACKET_SIZE),
        np.empty(PACKET_SIZE),
        np.empty(PACKET_SIZE),
    )
    counts, stack = np.empty(PACKET_SIZE, np.int64), np.empty(depth + 2, np.int32)
    for start in range(0, len(queries), PACKET_SIZE):
        query_count = min(PACKET_SIZE, len(queries) - start)
        for lane in range(PACKET_SIZE):  # unused lanes repeat the last query
            bounds[lane], counts[lane] = max_bound, 0
            for axis in range(dimension):
                packet[axis * PACKET_SIZE + lane] = queries[
                    start + min(lane, query_count - 1), axis
                ]
        stack[0], top = 0, 1
        while top > 0:
            top -= 1
            node, child = stack[top], nodes[stack[top], CHILD]
            _compute_box_keys(packet, boxes[node, 0], boxes[node, 1], lane_keys)
            if not _is_any_within_bound(lane_keys, bounds):
                continue
            if child:
                swap = _is_nearer(queries[start + query_count // 2], boxes[child + 1], boxes[child])
                stack[top], stack[top + 1] = child + 1 - swap, child + swap
                top += 2
                continue
            for index in range(nodes[node, START], nodes[node, STOP]):
                _compute_point_keys(packet, points[index], lane_keys)
                if _is_any_within_bound(lane_keys, bounds):
                    for lane in range(PACKET_SIZE):
                        keys[lane, counts[lane]], indices[lane, counts[lane]] = (
                            lane_keys[lane],
                            index,
                        )
                        counts[lane] += lane_keys[lane] < bounds[lane]
            for lane in range(PACKET_SIZE):
                if counts[lane] >= (2 * width if bounds[lane] < max_bound else width):
                    selected_count = select_smallest_keys(
                        keys[lane], indices[lane], counts[lane], weights, mass
                    )
                    if selected_count:
                        counts[lane], bounds[lane] = selected_count, keys[lane, selected_count - 1]
                    if counts[lane] > width:
                        return counts[lane]
        for lane in range(query_count):
            count = finalize_selection(
                keys[lane], indices[lane], counts[lane], weights, mass, max_bound < np.inf
            )
            if count > width:
                return count
            write_neighbors(
                keys[lane], indices[lane], count,
                neighbor_indices[start + lane], squared_distances[start + lane],
            )  # fmt: skip
    return width


@kernel_helper
def _compute_point_keys(packet: Floats, point: Floats, keys: Floats) -> None:
    """Set `keys` to each query's squared distance to `point`.

    The loop is unrolled over four axes, so that partial sums are stored less often.
    """
    for lane in range(PACKET_SIZE):
        keys[lane] = 0.0
    unrolled_count = len(point) // 4 * 4
    for axis in range(0, unrolled_count, 4):
        coordinates = packet[axis * PACKET_SIZE :]
        a, b, c, d = point[axis], point[axis + 1], point[axis + 2], point[axis + 3]
        for lane in range(PACKET_SIZE):
            keys[lane] += (
                (coordinates[lane] - a) ** 2
                + (coordinates[lane + PACKET_SIZE] - b) ** 2
                + (coordinates[lane + 2 * PACKET_SIZE] - c) ** 2
                + (coordinates[lane + 3 * PACKET_SIZE] - d) ** 2
            )
    for axis in range(unrolled_count, len(point)):
        coordinates, a = packet[axis * PACKET_SIZE :], point[axis]
        for lane in range(PACKET_SIZE):
            keys[lane] += (coordinates[lane] - a) ** 2


@kernel_helper
def _compute_box_keys(
    packet: Floats, lower_corner: Floats, upper_corner: Floats, keys: Floats
) -> None:
    """Set `keys` to each query's squared distance to a box."""
    for lane in range(PACKET_SIZE):
        keys[lane] = 0.0
    for axis in range(len(lower_corner)):
        coordinates, low, high = (
            packet[axis * PACKET_SIZE :],
            lower_corner[axis],
            upper_corner[axis],
        )
        for lane in range(PACKET_SIZE):
            keys[lane] += (coordinates[lane] - min(max(coordinates[lane], low), high)) ** 2


@kernel_helper
def _is_any_within_bound(keys: Floats, bounds: Floats) -> bool:
    count = 0
    for lane in range(PACKET_SIZE):
        count += keys[lane] < bounds[lane]
    return count > 0


@kernel_helper
def _is_nearer(query: Floats, box: Floats, other_box: Floats) -> bool:
    """Compare two boxes by the distance to their centers, since `query` is often in neither."""
    difference = 0.0
    for axis in range(len(query)):
        difference += (2 * query[axis] - other_box[0, axis] - other_box[1, axis]) ** 2
        difference -= (2 * query[axis] - box[0, axis] - box[1, axis]) ** 2
    return difference > 0
