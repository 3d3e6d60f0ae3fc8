"""Exact nearest-neighbor search in a k-d tree, by count or by mass.

A search by mass returns the fewest nearest points whose weights sum to at least k. With unit
weights this is the usual k-nearest-neighbor search. Three strategies give the same neighbors:

- `batch_search`, for unweighted 3D points: consecutive nearby queries share one tree traversal.
- `single_search`, for all other queries below MIN_PACKET_DIMENSION: one traversal per query.
- `packet_search`, in higher dimensions: a packet of queries traverses the tree in SIMD lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.jit import kernel
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.batch_search import collect_batch_candidates, select_batch_neighbors
from dtmrecon.spatial.kdtree import LEAF_SIZE, KDTree, get_static_axes
from dtmrecon.spatial.packet_search import search_in_packets
from dtmrecon.spatial.single_search import search_single_query, write_neighbors

Result = TypeVar("Result")

# The results of one block of queries stay in the CPU cache until they are used.
NEIGHBORS_PER_BLOCK = 1 << 17
# Small inputs are still split into this many blocks for the threads, down to this block size.
MIN_BLOCK_COUNT, MIN_BLOCK_SIZE = 8, 512
# Relative tolerance on the mass, for rounding errors in sums of weights.
MASS_TOLERANCE = 1e-12
# An empty array of weights means that every point has weight 1.
UNIFORM_WEIGHTS = np.empty(0)
# Capacity of a batch's candidate buffer. With more candidates, single searches are faster.
CANDIDATES_PER_NEIGHBOR, EXTRA_CANDIDATE_COUNT = 12, 16 * LEAF_SIZE
# Margin on a batch's squared search radius, which must cover the largest of its queries' radii.
BATCH_RADIUS_MARGIN = 1.2
# From this dimension on, packet search is faster than single searches.
MIN_PACKET_DIMENSION = 8


class Neighbors(NamedTuple):
    """The neighbors of each query. Column 0 is the farthest one; the others are unordered.

    In a search by mass the neighbor count varies, and rows are padded with index -1 at distance 0.
    """

    indices: Indices  # shape (query_count, width), into `tree.points`
    squared_distances: Floats  # shape (query_count, width)


def find_neighbors(
    tree: KDTree,
    queries: Points,
    k: float,
    weights: Floats = UNIFORM_WEIGHTS,
    *,
    max_distance: float = np.inf,
) -> Neighbors:
    """Find the fewest nearest points of each query whose weights sum to at least `k`.

    Parameters
    ----------
    queries : shape (query_count, dimension)
        Spatially ordered queries are fastest, since each starts from the previous one's radius.
    k : the mass to collect; with uniform weights, the neighbor count
    weights : shape (point_count,), in tree order; by default 1 for every point
    max_distance : a query with less than the mass `k` within this distance gets only padding
    """
    width = math.ceil(k) if weights.size == 0 else min(2 * math.ceil(k) + 8, len(weights))
    while True:
        neighbors = Neighbors(
            np.empty((len(queries), width), np.int32), np.empty((len(queries), width))
        )
        mass = k * (1 - MASS_TOLERANCE) if weights.size else float(width)
        tree_arguments = tree.points, tree.nodes, tree.boxes, tree.depth, weights
        query_arguments = (
            queries,
            mass,
            float(max_distance) ** 2,
            neighbors.indices,
            neighbors.squared_distances,
        )
        if queries.shape[1] < MIN_PACKET_DIMENSION:
            required_width = _search_queries(
                *tree_arguments, *query_arguments, get_static_axes(queries.shape[1])
            )
        else:
            required_width = search_in_packets(*tree_arguments, *query_arguments)
        if required_width <= width:
            return neighbors
        width = min(2 * required_width, len(weights))


def map_neighbors(
    function: Callable[[slice, Neighbors], Result],
    tree: KDTree,
    queries: Points,
    k: int,
    *,
    max_distance: float = np.inf,
    label: str = "",
) -> list[Result]:
    """Call `function(block, neighbors)` in parallel on blocks of `queries`; return its results.

    `block` is a slice of `queries`, and `neighbors` holds their `k` nearest points, or all points
    if the tree has fewer. `max_distance` is that of `find_neighbors`, and `label` names the step
    in progress reports.
    """
    k = min(k, len(tree.points))
    return map_rows(
        lambda block: function(
            block, find_neighbors(tree, queries[block], k, max_distance=max_distance)
        ),
        len(queries),
        block_size=min(
            choose_query_block_size(k), max(len(queries) // MIN_BLOCK_COUNT, MIN_BLOCK_SIZE)
        ),
        label=label,
    )


def find_nearest_point(
    tree: KDTree, queries: Points, *, max_distance: float = np.inf
) -> tuple[Indices, Floats]:
    """Find the nearest point of each query, in parallel.

    Returns
    -------
    indices : shape (query_count,), into `tree.points`; -1 if no point is within `max_distance`
    distances : shape (query_count,), not squared; 0 where the index is -1
    """
    indices, distances = np.empty(len(queries), np.int32), np.empty(len(queries))

    def store_block(block: slice, neighbors: Neighbors) -> None:
        indices[block] = neighbors.indices[:, 0]
        distances[block] = np.sqrt(neighbors.squared_distances[:, 0])

    map_neighbors(store_block, tree, queries, 1, max_distance=max_distance)
    return indices, distances


def choose_query_block_size(k: float) -> int:
    """Return the number of queries whose `k` neighbors each fit in the CPU cache."""
    return max(1, int(NEIGHBORS_PER_BLOCK / max(k, 16)))


@kernel
def _search_queries(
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
    axes: tuple[int, ...],
) -> int:
    """Fill `neighbor_indices` and `squared_distances`, and return their width.

    If a query needs more columns, stop and return that greater width. A query whose neighbors are
    not all among its batch's candidates falls back to a single search. Every bound is a squared
    radius.
    """
    width = neighbor_indices.shape[1]
    capacity = CANDIDATES_PER_NEIGHBOR * width + EXTRA_CANDIDATE_COUNT
    keys, indices = np.empty(capacity), np.empty(capacity, np.int32)
    candidates, candidate_indices, batch_box = (
        np.zeros((4, capacity)),
        np.empty(capacity, np.int32),
        np.empty((2, 3)),
    )
    stack, stack_distances = np.empty(depth + 2, np.int32), np.empty(depth + 2)
    # The count in a ball varies by about its square root, so bounds with this margin rarely fail.
    margin = 1.0 + 2.0 / math.sqrt(max(mass, 1.0))
    use_batches = len(axes) == 3 and len(weights) == 0
    bound, mean_bound, batch_bound = max_bound, 0.0, 0.0
    query = batch_stop = candidate_count = 0
    while query < len(queries):
        if use_batches and query >= batch_stop:
            batch_bound = min(mean_bound * margin * BATCH_RADIUS_MARGIN, max_bound)
            batch_stop, candidate_count = collect_batch_candidates(
                points, nodes, boxes, queries, query, batch_bound, width,
                batch_box, stack, candidates, candidate_indices,
            )  # fmt: skip
        count = 0
        if candidate_count >= width:
            count = select_batch_neighbors(
                candidates, candidate_indices, candidate_count, queries[query],
                mean_bound, batch_bound, width, keys, indices,
            )  # fmt: skip
        # Try the estimated bound and then max_bound, unless the batch has already covered that.
        while count == 0 and not (candidate_count and batch_bound == max_bound):
            count = search_single_query(
                points, nodes, boxes, weights, queries[query], mass, bound, width,
                keys, indices, stack, stack_distances, axes,
            )  # fmt: skip
            if bound == max_bound:
                break
            bound = max_bound
        if count > width:
            return count
        write_neighbors(keys, indices, count, neighbor_indices[query], squared_distances[query])
        max_key = squared_distances[query, 0]
        bound = min(margin * max_key, max_bound) if max_key > 0 else max_bound
        # An exponential moving average, clamped so that one outlying query has little effect.
        mean_bound += (min(max_key, 2 * mean_bound) - mean_bound) / 4
        if not max_key / 64 < mean_bound < 4 * max_key:
            mean_bound = max_key
        query += 1
    return width
