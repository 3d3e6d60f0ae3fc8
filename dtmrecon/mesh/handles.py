"""Detection of short non-separating loops around the handles of a closed mesh.

A tree-cotree decomposition leaves two edges per handle in neither tree (Eppstein, "Dynamic
Generators of Topologically Embedded Graphs", 2003). Each of those gets a random 63-bit signature,
and the edges of the vertex tree get 0. The edges that the dual tree crosses get the signatures that
make the XOR around every triangle 0, so the signatures form a cocycle over GF(2). The XOR along a
loop is then 0 if the loop separates the surface, and otherwise identifies its homology class.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import compute_connectivity
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.union_find import find_root


def find_handle_loops(
    mesh: Mesh, scores: Floats, max_length: int, *, only_small_handles: bool = True
) -> Mask:
    """Find short loops along all of which the mesh can be cut without disconnecting it.

    Parameters
    ----------
    mesh : closed and manifold
    scores : shape (vertex_count,). A loop's scores must have a positive sum. Loops avoid the
        vertices whose score is NaN.
    max_length : the maximum number of edges in a loop
    only_small_handles : whether a handle must be small in both directions, so that a loop of
        another homology class lies within `max_length` edges

    Returns
    -------
    is_on_loop : shape (vertex_count,)
    """
    corner_vertices, connectivity = mesh.faces.ravel(), compute_connectivity(mesh)
    twins = connectivity.twins
    random_bits = np.random.default_rng(0).integers(1, 2**63, len(corner_vertices))
    signatures = _compute_cocycle(corner_vertices, twins, _build_dual_tree(twins), random_bits)
    outgoing = np.empty(len(scores), np.int32)  # one half-edge that starts at each vertex
    outgoing[corner_vertices] = np.arange(len(corner_vertices))
    seeds, is_allowed = np.unique(corner_vertices[signatures != 0]), ~np.isnan(scores)
    loops, homology_classes = _find_shortest_loops(
        corner_vertices,
        twins,
        outgoing,
        signatures,
        is_allowed,
        seeds[is_allowed[seeds]],
        max_length,
        only_small_handles,
    )
    candidates = np.flatnonzero(np.where(loops >= 0, scores[loops], 0).sum(axis=1) > 0)
    is_on_loop, is_near_loop = np.zeros((2, len(scores)), bool)
    component_bases: dict[int, list[int]] = defaultdict(list)
    for index in candidates[np.argsort((loops[candidates] >= 0).sum(axis=1), kind="stable")]:
        if is_near_loop[loop := loops[index, loops[index] >= 0]].any():
            continue
        # Linearly dependent loops would together disconnect a component. Gaussian elimination over
        # GF(2) rejects a loop that depends on those already accepted.
        basis = component_bases[connectivity.component_labels[outgoing[loop[0]] // 3]]
        remainder = int(homology_classes[index])
        for vector in basis:
            remainder = min(remainder, remainder ^ vector)
        if remainder:
            basis.append(remainder)
            is_on_loop[loop] = True
            _mark_one_rings(corner_vertices, twins, outgoing, loop, is_near_loop)
    return is_on_loop


@kernel
def _build_dual_tree(twins: Indices) -> Indices:
    """Return the half-edges through which a breadth-first search enters the faces, in order.

    The root face of each component has none.
    """
    tree_edges, tail, head = np.empty(len(twins) // 3, np.int64), 0, 0
    is_visited = np.zeros(len(tree_edges), np.bool_)
    for root in range(len(tree_edges)):
        face = -1 if is_visited[root] else root
        while face >= 0:
            is_visited[face] = True
            for edge in range(3 * face, 3 * face + 3):
                if not is_visited[twins[edge] // 3]:
                    is_visited[twins[edge] // 3] = True
                    tree_edges[tail] = twins[edge]
                    tail += 1
            face = tree_edges[head] // 3 if head < tail else -1
            head += face >= 0
    return tree_edges[:tail]


@kernel
def _compute_cocycle(
    corner_vertices: Indices, twins: Indices, dual_tree: Indices, random_bits: Indices
) -> Indices:
    """Compute the signature of each half-edge. Twins have the same signature."""
    signatures, parents = (
        np.zeros(len(corner_vertices), np.int64),
        np.arange(corner_vertices.max() + 1).astype(np.int32),
    )
    in_dual_tree = np.zeros(len(corner_vertices), np.bool_)
    for tree_edge in dual_tree:
        in_dual_tree[tree_edge] = in_dual_tree[twins[tree_edge]] = True
    for edge in range(len(corner_vertices)):
        twin = twins[edge]
        if edge < twin and not in_dual_tree[edge]:
            a, b = (
                find_root(parents, corner_vertices[edge]),
                find_root(parents, corner_vertices[twin]),
            )
            signatures[edge] = signatures[twin] = random_bits[edge] * (a == b)
            parents[a] = b
    for tree_edge in dual_tree[::-1]:
        first = tree_edge - tree_edge % 3
        signatures[tree_edge] = signatures[first] ^ signatures[first + 1] ^ signatures[first + 2]
        signatures[twins[tree_edge]] = signatures[tree_edge]
    return signatures


@kernel
def _find_shortest_loops(
    corner_vertices: Indices,
    twins: Indices,
    outgoing: Indices,
    signatures: Indices,
    is_allowed: Mask,
    seeds: Indices,
    max_length: int,
    only_small_handles: bool,
) -> tuple[Indices, Indices]:
    """Search breadth first from each seed until two paths with different signatures meet.

    The paths end at the vertices a and b. With `only_small_handles` the search then continues, and
    the loop is kept only if it finds a second homology class.

    Returns
    -------
    loops : shape (seed_count, max_length + 1), vertex indices padded with -1
    classes : shape (seed_count,), the XOR of the signatures along each loop
    """
    classes = np.zeros(len(seeds), np.int64)
    vertex_count, loops = len(is_allowed), np.full((len(seeds), max_length + 1), -1, np.int32)
    queue, parents, depths = np.empty((3, vertex_count), np.int32)
    stamps, path_xors = np.full(vertex_count, -1, np.int32), np.zeros(vertex_count, np.int64)
    for search, seed in enumerate(seeds):
        queue[0], stamps[seed], path_xors[seed], depths[seed] = seed, search, 0, 0
        head, tail, a, b = 0, 1, -1, -1
        is_small = False
        while head < tail and not is_small and (2 - (a >= 0)) * depths[queue[head]] < max_length:
            vertex, edge = queue[head], outgoing[queue[head]]
            while True:
                neighbor, xor = corner_vertices[twins[edge]], path_xors[vertex] ^ signatures[edge]
                if is_allowed[neighbor] and stamps[neighbor] != search:
                    queue[tail], parents[neighbor], depths[neighbor] = (
                        neighbor,
                        vertex,
                        depths[vertex] + 1,
                    )
                    stamps[neighbor], path_xors[neighbor], tail = search, xor, tail + 1
                elif is_allowed[neighbor] and path_xors[neighbor] != xor:
                    if a < 0:
                        a, b, classes[search] = vertex, neighbor, path_xors[neighbor] ^ xor
                    is_small |= (
                        path_xors[neighbor] ^ xor != classes[search] or not only_small_handles
                    )
                edge = _rotate_half_edge(twins, edge)
                if edge == outgoing[vertex]:
                    break
            head += 1
        if not is_small:
            continue
        length = 0
        while a != b:
            a, b = (a, b) if depths[a] > depths[b] else (b, a)
            loops[search, length], a, length = a, parents[a], length + 1
        loops[search, length] = a
    return loops, classes


@kernel_helper
def _rotate_half_edge(twins: Indices, edge: int) -> int:
    """Return the next half-edge that starts at the same vertex."""
    return twins[edge + 2 if edge % 3 == 0 else edge - 1]


@kernel
def _mark_one_rings(
    corner_vertices: Indices, twins: Indices, outgoing: Indices, loop: Indices, vertex_mask: Mask
) -> None:
    """Set `vertex_mask` at the neighbors of the vertices of `loop`."""
    for vertex in loop:
        edge = outgoing[vertex]
        while True:
            vertex_mask[corner_vertices[twins[edge]]] = True
            edge = _rotate_half_edge(twins, edge)
            if edge == outgoing[vertex]:
                break
