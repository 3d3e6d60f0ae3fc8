"""The energy that decides the side of every normal, and its minimization.

Sample i has an unoriented unit normal nᵢ and a sign sᵢ = ±1. The signs minimize

    E(s) = − Σᵢⱼ Jᵢⱼ sᵢ sⱼ − Σᵢ sᵢ nᵢ · vᵢ

The evidence vᵢ is a sum of vectors, one per term, that point into free space. The smoothness term
couples neighbors by Jᵢⱼ = cᵢ cⱼ aᵢⱼ³. Their agreement, with e the unit vector between them, is

    aᵢⱼ = nᵢ · (nⱼ − 2 (nⱼ · e) e)

That is, nⱼ is first reflected in the bisecting plane of the two points [1]. This is exact on a
sphere, and has the correct sign across a crease, a thin wall and a narrow gap. The confidence cᵢ is
the fourth power of the mean |aᵢⱼ|, so smooth regions decide the rough ones between them.

The unit of evidence is the coupling of two neighbors on a plane. A weak term grows with the area of
a region and the smoothness term with its perimeter, so a weak term flips only large regions.

References
----------
[1] Xie, Wang, Hua, Qin and Kaufman, "Piecewise C¹ Continuous Surface Reconstruction of Noisy Point
Clouds via Local Implicit Quadric Regression", 2003.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.jit import kernel
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.vector3 import dot, get_vector, normalize_vector, subtract_vectors

# A sample has 11 neighbors, so with this weight a sensor decides a single sample.
SENSOR_WEIGHT = 10.0


def compute_normal_agreements(points: Points, normals: Points, neighbor_indices: Indices) -> Floats:
    """Compute aᵢⱼ, in the shape of `neighbor_indices`. It is 1 between a sample and itself."""
    scores = np.empty(neighbor_indices.shape, np.float32)
    map_rows(
        lambda block: _score_edges(
            points, normals, neighbor_indices[block], block.start, scores[block]
        ),
        len(neighbor_indices),
    )
    return scores


def compute_couplings(points: Points, normals: Points, neighbor_indices: Indices) -> Floats:
    """Compute Jᵢⱼ, in the shape of `neighbor_indices`."""
    scores = compute_normal_agreements(points, normals, neighbor_indices)
    confidences = np.square(np.square(np.abs(scores).mean(axis=1)))
    return scores * scores * scores * confidences[:, None] * confidences[neighbor_indices]


def minimize_energy(neighbor_indices: Indices, couplings: Floats, fields: Floats) -> Floats:
    """Find signs of low energy, shape (sample_count,), by multilevel graph contraction.

    Each level merges every group of samples with the adjacent group to which it is most strongly
    coupled. The sums of couplings tolerate wrong edges, which a spanning tree does not. On the way
    back, any group whose flip lowers the energy is flipped.

    Parameters
    ----------
    neighbor_indices, couplings : shape (sample_count, k)
    fields : shape (sample_count,), nᵢ · vᵢ
    """
    sample_count, k = neighbor_indices.shape
    offsets = np.arange(0, sample_count * k + 1, k, dtype=np.int32)
    return _minimize_level(
        offsets, neighbor_indices.ravel(), couplings.ravel().astype(np.float32, copy=False), fields
    )


def _minimize_level(
    offsets: Indices, neighbors: Indices, couplings: Floats, fields: Floats
) -> Floats:
    """Minimize the energy of a graph in compressed sparse row form."""
    labels, signs = _merge_nodes(offsets, neighbors, couplings, fields)
    if (group_count := int(labels.max()) + 1) < len(labels):
        graph = csr_array(
            _contract_edges(
                offsets, neighbors, couplings, labels, signs, np.argsort(labels, kind="stable")
            ),
            shape=(group_count, group_count),
        )
        graph = (graph + graph.T) / 2
        signs *= _minimize_level(
            graph.indptr.astype(np.int32),
            graph.indices.astype(np.int32),
            graph.data.astype(np.float32),
            np.bincount(labels, signs * fields),
        )[labels]
    _flip_nodes(offsets, neighbors, couplings, fields, signs)
    return signs


@kernel
def _score_edges(
    points: Points, normals: Points, neighbor_indices: Indices, start: int, scores: Floats
) -> None:
    """Fill `scores` for the block of points that begins at index `start`."""
    for row in range(len(neighbor_indices)):
        p, n = get_vector(points, start + row), get_vector(normals, start + row)
        for column in range(neighbor_indices.shape[1]):
            neighbor = neighbor_indices[row, column]
            e = normalize_vector(subtract_vectors(get_vector(points, neighbor), p))
            m = get_vector(normals, neighbor)
            scores[row, column] = (
                1.0 if neighbor == start + row else dot(n, m) - 2 * dot(n, e) * dot(m, e)
            )


@kernel
def _merge_nodes(
    offsets: Indices, neighbors: Indices, couplings: Floats, fields: Floats
) -> tuple[Indices, Floats]:
    """Run one round of Borůvka's algorithm; return each node's group, and its sign within it.

    For two nodes alone, equal signs have a lower energy than opposite ones by twice the sum of
    their coupling and the weaker of their fields, which counts as negative if the fields differ in
    sign. That sum is the weight of an edge.
    """
    count = len(fields)
    parents, signs = np.arange(count), np.ones(count)  # a forest, with signs relative to parents
    for node in range(count):
        target, best_weight = node, 0.0
        for edge in range(offsets[node], offsets[node + 1]):
            neighbor = neighbors[edge]
            shared_field = min(abs(fields[node]), abs(fields[neighbor]))
            weight = couplings[edge] + (
                shared_field if fields[node] * fields[neighbor] > 0 else -shared_field
            )
            if neighbor != node and abs(weight) > abs(best_weight):
                target, best_weight = neighbor, weight
        sign = -1.0 if best_weight < 0 else 1.0
        while parents[target] != target:
            sign, target = sign * signs[target], parents[target]
        if target != node:
            parents[node], signs[node] = target, sign
    labels, group_count = np.empty(count, np.int32), 0
    for node in range(count):
        labels[node] = group_count
        group_count += parents[node] == node
    for node in range(count - 1, -1, -1):
        while parents[parents[node]] != parents[node]:
            signs[node] *= signs[parents[node]]
            parents[node] = parents[parents[node]]
        labels[node] = labels[parents[node]]
    return labels, signs


@kernel
def _contract_edges(
    offsets: Indices,
    neighbors: Indices,
    couplings: Floats,
    labels: Indices,
    signs: Floats,
    order: Indices,
) -> tuple[Floats, Indices, Indices]:
    """Sum the couplings between groups. `order` sorts the nodes by label."""
    group_count = labels[order[-1]] + 1
    sums, columns = np.empty(len(neighbors), np.float32), np.empty(len(neighbors), np.int32)
    group_offsets, slots = np.zeros(group_count + 1, np.int32), np.full(group_count, -1)
    count = 0
    for node in order:
        group = labels[node]
        for edge in range(offsets[node], offsets[node + 1]):
            other = labels[neighbors[edge]]
            if other == group:
                continue
            if slots[other] < group_offsets[group]:
                slots[other], columns[count], sums[count] = count, other, 0.0
                count += 1
            sums[slots[other]] += couplings[edge] * signs[node] * signs[neighbors[edge]]
        group_offsets[group + 1] = count
    return sums[:count], columns[:count], group_offsets


@kernel
def _flip_nodes(
    offsets: Indices, neighbors: Indices, couplings: Floats, fields: Floats, signs: Floats
) -> None:
    """Give each node the sign of its local field, in one sweep in each direction."""
    for step in range(2 * len(fields)):
        node = min(step, 2 * len(fields) - 1 - step)
        local_field = fields[node]
        for edge in range(offsets[node], offsets[node + 1]):
            if neighbors[edge] != node:
                local_field += couplings[edge] * signs[neighbors[edge]]
        if local_field * signs[node] < 0:
            signs[node] = -signs[node]
