"""A k-d tree with tight bounding boxes, stored in flat arrays for use in kernels.

A node with more than LEAF_SIZE points is split at the midpoint of the longest side of their
bounding box. The points are reordered so that each node holds a contiguous range of them. This
"tree order" is also a spatial order, in which neighbor queries run fastest.

References
----------
Friedman, Bentley and Finkel, "An Algorithm for Finding Best Matches in Logarithmic Expected Time",
1977.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.duplicates import find_first_occurrences

# Scanning a few dozen contiguous points is cheaper than deciding which of them to skip.
LEAF_SIZE = 32
# The build kernel returns after partitioning this many points, so that Ctrl-C can interrupt it.
MAX_POINTS_PER_CALL = 20_000_000
# Columns of `KDTree.nodes`. A node holds points[START:STOP]. Its children are the nodes CHILD and
# CHILD + 1; CHILD is 0 for a leaf.
START, STOP, CHILD, DEPTH = range(4)


class KDTree(NamedTuple):
    """A k-d tree. Node 0 is the root, and the nodes are in breadth-first order."""

    points: Points  # shape (point_count, dimension), in tree order
    order: Indices  # points[i] is input point order[i]
    nodes: Indices  # shape (node_count, 4), with the columns START, STOP, CHILD and DEPTH
    boxes: Floats  # shape (node_count, 2, dimension): the lower and the upper corner

    @property
    def depth(self) -> int:
        """The depth of the deepest leaf. The root has depth 0."""
        return int(self.nodes[-1, DEPTH])

    @property
    def leaf_offsets(self) -> Indices:
        """The index of each leaf's first point, ascending, followed by the point count."""
        starts = np.sort(self.nodes[self.nodes[:, CHILD] == 0, START])
        return np.append(starts, len(self.points)).astype(np.int64)


def build_kdtree(points: Points) -> KDTree:
    """Build a k-d tree on a copy of `points`, shape (point_count, dimension)."""
    point_count, dimension = points.shape
    points, order = np.array(points, order="C"), np.arange(point_count)
    nodes = np.zeros((point_count // 6 + 3, 4), np.int32)
    boxes = np.zeros((len(nodes), 2, dimension))
    nodes[0, STOP] = point_count
    next_node, node_count = 0, 1
    while next_node < node_count:
        if node_count + 2 > len(nodes):
            nodes, boxes = np.concatenate([nodes, nodes]), np.concatenate([boxes, boxes])
        next_node, node_count = _split_nodes(
            points, order, nodes, boxes, next_node, node_count, get_static_axes(dimension)
        )
    return KDTree(points, order, nodes[:node_count].copy(), boxes[:node_count].copy())


def build_subset_kdtree(points: Points, mask: Mask) -> tuple[KDTree, Indices]:
    """Build a k-d tree on `points[mask]`.

    Returns
    -------
    tree : the tree of the selected points
    indices : shape (selected_count,), such that `tree.points` equals `points[indices]`
    """
    indices = np.flatnonzero(mask)
    tree = build_kdtree(points.take(indices, axis=0))
    return tree, indices[tree.order]


def prune_kdtree(
    tree: KDTree, mask: Mask, new_positions: Points | None = None
) -> tuple[KDTree, Indices]:
    """Restrict a 3D tree to a subset of its points.

    This reuses the splits and the point order, so it is much faster than `build_subset_kdtree`.

    Parameters
    ----------
    mask : shape (point_count,), in tree order; selects the points to keep
    new_positions : shape (selected_count, 3), slightly displaced positions of the selected points
        The boxes are refitted to them, so searches stay exact.

    Returns
    -------
    pruned_tree : the tree of the selected points, whose `order` is the identity
    indices : shape (selected_count,), the index in `tree.points` of each of its points
    """
    indices = np.flatnonzero(mask)
    points = (
        tree.points.take(indices, axis=0)
        if new_positions is None
        else np.ascontiguousarray(new_positions)
    )
    nodes, boxes = _prune_nodes(tree.nodes, np.append(0, np.cumsum(mask)), points)
    return KDTree(points, np.arange(len(indices)), nodes, boxes), indices


def get_static_axes(dimension: int) -> tuple[int, ...]:
    """Return (0, 1, 2) for 3D, and () for any other dimension.

    A tuple's length is part of its Numba type, so a kernel that loops over `len(axes) or dimension`
    is specialized for 3D, where it runs twice as fast. All other dimensions share one compilation.
    """
    return (0, 1, 2) if dimension == 3 else ()


@kernel
def _split_nodes(
    points: Points,
    order: Indices,
    nodes: Indices,
    boxes: Floats,
    node: int,
    node_count: int,
    axes: tuple[int, ...],
) -> tuple[int, int]:
    """Fit and split nodes from `node` on. Return the first unprocessed node and the node count."""
    processed_count = 0
    while (
        node < node_count and node_count + 2 <= len(nodes) and processed_count < MAX_POINTS_PER_CALL
    ):
        start, stop = nodes[node, START], nodes[node, STOP]
        axis = _fit_box(points[start:stop], boxes[node], axes)
        nodes[node, CHILD] = 0
        if stop - start > LEAF_SIZE:
            midpoint = 0.5 * (boxes[node, 0, axis] + boxes[node, 1, axis])
            split = start + _partition_points(
                points[start:stop], order[start:stop], axis, midpoint, axes
            )
            if split == start:  # the points coincide, so any split is valid
                split = (start + stop) // 2
            nodes[node, CHILD] = node_count
            nodes[node_count, START], nodes[node_count, STOP] = start, split
            nodes[node_count + 1, START], nodes[node_count + 1, STOP] = split, stop
            nodes[node_count, DEPTH] = nodes[node_count + 1, DEPTH] = nodes[node, DEPTH] + 1
            node_count += 2
        processed_count += stop - start
        node += 1
    return node, node_count


@kernel
def _prune_nodes(
    old_nodes: Indices, new_offsets: Indices, points: Points
) -> tuple[Indices, Floats]:
    """Build the nodes and boxes of a pruned tree on the selected 3D `points`.

    `new_offsets[i]` is the number of selected points before index i of the original tree.
    """
    nodes, source_nodes = (
        np.zeros((len(old_nodes), 4), np.int32),
        np.zeros(len(old_nodes), np.int32),
    )
    current, node_count = 0, 1
    while current < node_count:
        node = source_nodes[current]
        start, stop = new_offsets[old_nodes[node, START]], new_offsets[old_nodes[node, STOP]]
        nodes[current, START], nodes[current, STOP] = start, stop
        while stop - start > LEAF_SIZE and not nodes[current, CHILD]:
            node = old_nodes[node, CHILD]
            split = new_offsets[old_nodes[node, STOP]]
            if start < split < stop:
                nodes[current, CHILD], source_nodes[node_count], source_nodes[node_count + 1] = (
                    node_count, node, node + 1,
                )  # fmt: skip
                nodes[node_count, DEPTH] = nodes[node_count + 1, DEPTH] = nodes[current, DEPTH] + 1
                node_count += 2
            node += split == start  # if one child is empty, continue in the other
        current += 1
    boxes = np.empty((node_count, 2, 3))
    for node in range(node_count - 1, -1, -1):
        child = nodes[node, CHILD]
        if child:
            for axis in range(3):
                boxes[node, 0, axis] = min(boxes[child, 0, axis], boxes[child + 1, 0, axis])
                boxes[node, 1, axis] = max(boxes[child, 1, axis], boxes[child + 1, 1, axis])
        else:
            _fit_box(points[nodes[node, START] : nodes[node, STOP]], boxes[node], (0, 1, 2))
    return nodes[:node_count].copy(), boxes


@kernel_helper
def _fit_box(points: Points, box: Floats, axes: tuple[int, ...]) -> int:
    """Set `box` to the bounding box of `points`, and return its longest axis."""
    longest_axis = 0
    for axis in range(len(axes) or points.shape[1]):
        low, high = np.inf, -np.inf
        for index in range(len(points)):
            value = points[index, axis]
            low = value if value < low else low
            high = value if value > high else high
        box[0, axis], box[1, axis] = low, high
        if high - low > box[1, longest_axis] - box[0, longest_axis]:
            longest_axis = axis
    return longest_axis


@kernel_helper
def _partition_points(
    points: Points, order: Indices, axis: int, midpoint: float, axes: tuple[int, ...]
) -> int:
    """Move the points below `midpoint` on `axis` to the front, and return their count.

    The swap is unconditional, which avoids branch mispredictions.
    """
    split = 0
    for i in range(len(points)):
        is_below = points[i, axis] < midpoint
        for column in range(len(axes) or points.shape[1]):
            points[i, column], points[split, column] = points[split, column], points[i, column]
        order[i], order[split] = order[split], order[i]
        split += is_below
    return split


def merge_large_duplicate_groups(tree: KDTree, weights: Floats) -> tuple[Points, Floats]:
    """Merge all duplicates into weighted points, if any group is larger than a leaf of `tree`.

    No distance bound separates coincident points, so a search could prune none of a large group.
    `weights` is in tree order, or empty if uniform. The returned points and weights define the
    same measure.
    """
    has_zero_extent = (tree.boxes[:, 0] == tree.boxes[:, 1]).all(axis=1)
    if not tree.nodes[has_zero_extent, CHILD].any():
        return tree.points, weights
    first_indices = find_first_occurrences(tree.points)
    merged_weights = np.bincount(
        first_indices, weights if weights.size else None, len(first_indices)
    ).astype(float)
    return tree.points[merged_weights > 0], merged_weights[merged_weights > 0]
