"""Edge collapse: shrink a flag filtration without changing its persistence in any dimension.

With N[v] for the closed neighborhood of v, an edge (a, b) is dominated by a third vertex v if

    N[a] ∩ N[b] ⊆ N[v]

A dominated edge does not change the homotopy type of the flag complex, so its entry can be delayed
until no vertex dominates it. Many edges of a Rips filtration stay dominated and are removed.

Time is an index into the edges in order of entry, and edges are processed from the last to the
first. Vertex sets are bitsets of 64-bit words. `current_adjacency` holds each vertex's neighbors at
the original time of the edge being processed, and `final_adjacency` those at the end.

References
----------
Glisse and Pritam, "Swap, Shift and Trim to Edge Collapse a Filtration", 2022.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Indices, Mask
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.runtime.parallel import split_range, track_progress

# The entry time of an edge that is absent or removed.
INFINITE_TIME = 2**31 - 1
# Edge count times vertex count per kernel call: small enough that Ctrl-C takes effect promptly.
MAX_WORK_PER_BLOCK = 1 << 26
# Multiplied by a power of two, this has a unique top six bits, which BIT_INDICES maps to the power.
DE_BRUIJN_SEQUENCE = 0x03F79D71B4CB0A89
BIT_INDICES = np.argsort([(DE_BRUIJN_SEQUENCE << bit) >> 58 & 63 for bit in range(64)])


def collapse_filtration_edges(vertex_count: int, edges: Indices) -> Indices:
    """Delay each edge for as long as it is dominated.

    Parameters
    ----------
    edges : shape (edge_count, 2), in order of entry
        This is fastest if the vertices of highest degree have the lowest indices.

    Returns
    -------
    times : shape (edge_count,), the index of the edge with which each now enters, or INFINITE_TIME
    """
    a, b = edges.T
    times = np.full((vertex_count, vertex_count), INFINITE_TIME, np.int32)
    times[a, b] = times[b, a] = np.arange(len(edges))
    np.fill_diagonal(times, -1)
    current_adjacency = _pack_bitsets(times < INFINITE_TIME)
    final_adjacency = current_adjacency.copy()
    reversed_edges = np.ascontiguousarray(edges[::-1], np.int64)
    blocks = split_range(len(edges), MAX_WORK_PER_BLOCK // vertex_count)
    for block in track_progress(blocks, len(blocks), "collapsing edges"):
        _delay_edges(times, current_adjacency, final_adjacency, reversed_edges[block])
    return times[a, b]


def _pack_bitsets(adjacency: Mask) -> Indices:
    padded = np.pad(adjacency, [(0, 0), (0, -len(adjacency) % 64)])
    return np.packbits(padded, axis=1, bitorder="little").view("<i8").astype(np.int64)


@kernel
def _delay_edges(
    times: Indices, current_adjacency: Indices, final_adjacency: Indices, edges: Indices
) -> None:
    word_count = current_adjacency.shape[1]
    common, candidates = np.empty(word_count, np.int64), np.empty(word_count, np.int64)
    pending = np.empty((2, len(times)), np.int32)
    for edge in range(len(edges)):
        a, b = edges[edge, 0], edges[edge, 1]
        for word in range(word_count):
            common[word] = current_adjacency[a, word] & current_adjacency[b, word]
        time = times[a, b]
        dominator = _find_dominator(
            times, current_adjacency, current_adjacency, common, candidates, a, b, time
        )
        pending_count = (
            _list_pending_neighbors(times, final_adjacency, common, a, b, pending)
            if dominator >= 0
            else 0
        )
        while dominator >= 0:
            time = _find_domination_end(times[dominator], pending, pending_count)
            if time == INFINITE_TIME:
                _remove_edge(final_adjacency, a, b)
                break
            pending_count = _advance_common_neighbors(pending, pending_count, common, time)
            dominator = _find_dominator(
                times, current_adjacency, final_adjacency, common, candidates, a, b, time
            )
        times[a, b] = times[b, a] = time
        _remove_edge(current_adjacency, a, b)


@kernel_helper
def _find_dominator(
    times: Indices,
    subgraph: Indices,
    supergraph: Indices,
    common: Indices,
    candidates: Indices,
    a: int,
    b: int,
    time: int,
) -> int:
    """Return a vertex that dominates the edge (a, b) at `time`, or -1.

    `common` is N[a] ∩ N[b] at `time`, and the graph at `time` lies between `subgraph` and
    `supergraph`. When a candidate is not adjacent to some vertex of `common`, every other candidate
    that is not adjacent to that vertex is eliminated too.
    """
    for word in range(len(common)):
        candidates[word] = common[word]
    for word in range(len(common)):
        while candidates[word]:
            candidate = _get_lowest_vertex(candidates[word], word)
            candidates[word] &= candidates[word] - 1
            if candidate in (a, b):
                continue
            non_neighbor = _find_non_neighbor(times, subgraph, common, candidate, time)
            if non_neighbor < 0:
                return candidate
            for later_word in range(word, len(common)):
                candidates[later_word] &= supergraph[non_neighbor, later_word]
    return -1


@kernel_helper
def _find_non_neighbor(
    times: Indices, subgraph: Indices, common: Indices, vertex: int, time: int
) -> int:
    """Return a vertex of `common` that is not adjacent to `vertex` at `time`, or -1."""
    for word in range(len(common) - 1, -1, -1):
        unverified = common[word] & ~subgraph[vertex, word]
        while unverified:
            if times[vertex, _get_lowest_vertex(unverified, word)] > time:
                return _get_lowest_vertex(unverified, word)
            unverified &= unverified - 1
    return -1


@kernel_helper
def _list_pending_neighbors(
    times: Indices, final_adjacency: Indices, common: Indices, a: int, b: int, pending: Indices
) -> int:
    """Write a column (vertex, entry time) per future common neighbor; return their count."""
    count = 0
    for word in range(len(common)):
        bits = final_adjacency[a, word] & final_adjacency[b, word] & ~common[word]
        while bits:
            vertex = _get_lowest_vertex(bits, word)
            pending[0, count], pending[1, count] = vertex, max(times[a, vertex], times[b, vertex])
            count += 1
            bits &= bits - 1
    return count


@kernel_helper
def _find_domination_end(dominator_times: Indices, pending: Indices, pending_count: int) -> int:
    """Return the first time at which a new common neighbor is not yet adjacent to the dominator."""
    end_time = INFINITE_TIME
    for column in range(pending_count):
        vertex, entry_time = np.uint32(pending[0, column]), pending[1, column]
        end_time = min(
            end_time, entry_time if dominator_times[vertex] > entry_time else INFINITE_TIME
        )
    return end_time


@kernel_helper
def _advance_common_neighbors(
    pending: Indices, pending_count: int, common: Indices, time: int
) -> int:
    """Move the vertices that enter by `time` from `pending` to `common`; count the rest."""
    remaining_count = 0
    for column in range(pending_count):
        vertex, entry_time = pending[0, column], pending[1, column]
        if entry_time <= time:
            common[vertex >> 6] |= 1 << (vertex & 63)
        else:
            pending[0, remaining_count], pending[1, remaining_count] = vertex, entry_time
            remaining_count += 1
    return remaining_count


@kernel_helper
def _remove_edge(adjacency: Indices, a: int, b: int) -> None:
    adjacency[a, b >> 6] &= ~(1 << (b & 63))
    adjacency[b, a >> 6] &= ~(1 << (a & 63))


@kernel_helper
def _get_lowest_vertex(bits: int, word: int) -> int:
    """Return the vertex of the lowest set bit in `bits`, a bitset's word at index `word`."""
    return 64 * word + BIT_INDICES[(bits & -bits) * DE_BRUIJN_SEQUENCE >> 58 & 63]
