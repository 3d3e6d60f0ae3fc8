"""Construction of a linear bounding volume hierarchy (BVH) over triangles.

The triangles are sorted by the Morton codes of their centroids, and each node is split at the
highest bit in which its codes differ (Lauterbach et al., "Fast BVH Construction on GPUs", 2009).
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Indices, Points
from dtmrecon.mesh.queries.bvh_traversal import (
    BVH,
    CHILD,
    PARENT,
    START,
    STOP,
    get_box,
    merge_boxes,
    set_box,
)
from dtmrecon.mesh.queries.triangles import compute_triangle_box, get_triangle
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.morton import compute_morton_order

# Testing this many triangles costs less than descending another level.
MAX_LEAF_SIZE = 8


def build_bvh(vertices: Points, faces: Indices) -> BVH:
    """Build the BVH of a mesh that has at least one face."""
    a, b, c = (vertices.take(column, axis=0) for column in faces.T)
    order, codes = compute_morton_order(a + b + c)
    del a, b, c
    triangles = np.asarray(vertices, np.float64).take(faces.take(order, axis=0), axis=0)
    nodes = np.empty((2 * len(triangles), 4), np.int32)
    nodes = nodes[: _build_nodes(codes, nodes)].copy()
    bvh = BVH(triangles, order, nodes, np.empty((len(nodes), 2, 3)))
    _fit_boxes(bvh)
    return bvh


@kernel_helper
def _find_split_index(codes: Indices, start: int, stop: int) -> int:
    """Find the first of the sorted `codes[start:stop]` in which their highest differing bit is set.

    Returns the midpoint if all are equal.
    """
    first, last = start, stop - 1
    if codes[first] == codes[last]:
        return (start + stop) // 2
    while last - first > 1:
        middle = (first + last) // 2
        if codes[middle] ^ codes[start] < codes[middle] ^ codes[stop - 1]:
            first = middle
        else:
            last = middle
    return last


@kernel
def _build_nodes(codes: Indices, nodes: Indices) -> int:
    """Fill `nodes` depth first, for memory locality, and return the node count."""
    nodes[0, START], nodes[0, STOP], nodes[0, PARENT] = 0, len(codes), 0
    stack, node_count = [0], 1
    while stack:
        node = stack.pop()
        start, stop, nodes[node, CHILD] = nodes[node, START], nodes[node, STOP], 0
        if stop - start > MAX_LEAF_SIZE:
            split, nodes[node, CHILD] = _find_split_index(codes, start, stop), node_count
            nodes[node_count, START], nodes[node_count, STOP] = start, split
            nodes[node_count + 1, START], nodes[node_count + 1, STOP] = split, stop
            nodes[node_count, PARENT] = nodes[node_count + 1, PARENT] = node
            stack.append(node_count + 1)
            stack.append(node_count)
            node_count += 2
    return node_count


@kernel
def _fit_boxes(bvh: BVH) -> None:
    """Fill `bvh.boxes` from the leaves to the root."""
    triangles, _, nodes, boxes = bvh
    for node in range(len(nodes) - 1, -1, -1):
        child = nodes[node, CHILD]
        if child:
            box = merge_boxes(get_box(boxes, child), get_box(boxes, child + 1))
        else:
            box = compute_triangle_box(get_triangle(triangles, nodes[node, START]))
            for index in range(nodes[node, START] + 1, nodes[node, STOP]):
                box = merge_boxes(box, compute_triangle_box(get_triangle(triangles, index)))
        set_box(boxes, node, box)
