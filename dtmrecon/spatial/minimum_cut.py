"""Optimal binary labeling of a graph's nodes, by a minimum cut.

The labels xᵢ ∈ {0, 1} minimize

    E(x) = −Σ uᵢ xᵢ + Σ wᵢⱼ |xᵢ − xⱼ|

where uᵢ is the gain of labeling node i with 1, and wᵢⱼ ≥ 0 is the weight of edge (i, j) [1]. In the
equivalent flow problem, uᵢ > 0 is a supply, uᵢ < 0 a demand and wᵢⱼ a capacity. Excess is pushed
along shortest residual paths toward the demands, as in push-relabel with global relabeling [2].
When no excess can move, xᵢ = 1 at the nodes that have no residual path to a demand.

References
----------
[1] Greig, Porteous and Seheult, "Exact Maximum A Posteriori Estimation for Binary Images", 1989.
[2] Goldberg and Tarjan, "A New Approach to the Maximum-Flow Problem", 1988.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask
from dtmrecon.runtime.jit import kernel

# Gains and weights are rounded to integer multiples of this, so that the flow is exact and the cut
# does not depend on the order of the pushes.
QUANTIZATION_STEP = 2.0**-12
# The distance label of a node that has no residual path to a demand.
UNREACHABLE = np.iinfo(np.int32).max


def solve_minimum_cut(gains: Floats, edges: Indices, weights: Floats) -> Mask:
    """Find the set of nodes that maximizes its total gain minus the weight of the edges it cuts.

    Parameters
    ----------
    gains : shape (node_count,), the uᵢ
    edges : shape (edge_count, 2), undirected
    weights : shape (edge_count,), the wᵢⱼ

    Returns
    -------
    mask : shape (node_count,), the largest of the optimal sets
    """
    excess = np.rint(gains / QUANTIZATION_STEP).astype(np.int64)
    graph = _build_residual_graph(
        len(gains), edges, np.rint(weights / QUANTIZATION_STEP).astype(np.int32)
    )
    distances = np.where(excess < 0, 0, UNREACHABLE).astype(np.int32)
    active_nodes: Indices = np.flatnonzero(excess >= 0).astype(np.int32)
    queue = np.empty(len(gains), np.int32)
    while len(active_nodes):
        active_nodes = _relabel_and_push(*graph, excess, distances, active_nodes, queue)
    return distances == UNREACHABLE


@kernel
def _build_residual_graph(
    node_count: int, edges: Indices, weights: Indices
) -> tuple[Indices, Indices, Indices, Indices]:
    """Return each node's CSR offset, and each arc's head, reverse arc and residual capacity."""
    offsets = np.zeros(node_count + 2, np.int32)
    for edge in range(len(edges)):
        offsets[edges[edge, 0] + 2] += 1
        offsets[edges[edge, 1] + 2] += 1
    for node in range(node_count):
        offsets[node + 2] += offsets[node + 1]
    arcs = np.empty((3, 2 * len(edges)), np.int32)
    for edge in range(len(edges)):
        a, b = edges[edge, 0], edges[edge, 1]
        forward, reverse = offsets[a + 1], offsets[b + 1]
        arcs[0, forward], arcs[1, forward], arcs[2, forward] = b, reverse, weights[edge]
        arcs[0, reverse], arcs[1, reverse], arcs[2, reverse] = a, forward, weights[edge]
        offsets[a + 1], offsets[b + 1] = forward + 1, reverse + 1
    return offsets, arcs[0], arcs[1], arcs[2]


@kernel
def _relabel_and_push(
    offsets: Indices,
    heads: Indices,
    reverse_arcs: Indices,
    capacities: Indices,
    excess: Indices,
    distances: Indices,
    active_nodes: Indices,
    queue: Indices,
) -> Indices:
    """Recompute `distances` to the demands by breadth-first search, then push excess toward them.

    Nodes are discharged from the farthest to the nearest. Returns the next active nodes, which
    reach a demand and have none themselves, or an empty array if no excess moved.
    """
    for node in active_nodes:
        distances[node] = UNREACHABLE
    queue_size = 0
    for node in active_nodes:
        for arc in range(offsets[node], offsets[node + 1]):
            if capacities[arc] > 0 and distances[heads[arc]] == 0:
                distances[node], queue[queue_size] = 1, node
                queue_size += 1
                break
    visited_count = 0
    while visited_count < queue_size:
        node = queue[visited_count]
        visited_count += 1
        for arc in range(offsets[node], offsets[node + 1]):
            if distances[heads[arc]] == UNREACHABLE and capacities[reverse_arcs[arc]] > 0:
                distances[heads[arc]], queue[queue_size] = distances[node] + 1, heads[arc]
                queue_size += 1
    has_pushed = False
    for index in range(visited_count - 1, -1, -1):
        node = queue[index]
        for arc in range(offsets[node], offsets[node + 1]):
            head, flow = heads[arc], min(excess[node], capacities[arc])
            if flow > 0 and distances[head] < distances[node]:
                if excess[head] < 0 <= excess[head] + flow:  # a satisfied demand becomes active
                    queue[queue_size] = head
                    queue_size += 1
                excess[node] -= flow
                excess[head] += flow
                capacities[arc] -= flow
                capacities[reverse_arcs[arc]] += flow
                has_pushed = True
    return queue[: queue_size * has_pushed].copy()
