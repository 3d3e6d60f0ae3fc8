"""The bounding volume hierarchy (BVH) and its queries, for kernels.

A triangle index refers to `BVH.triangles`. `BVH.face_indices` maps it to a face of the mesh.
"""

from __future__ import annotations

from typing import NamedTuple

from dtmrecon.core.arrays import Floats, Indices
from dtmrecon.mesh.queries.triangles import (
    AABB,
    compute_squared_triangle_distance,
    compute_triangle_box,
    get_triangle,
)
from dtmrecon.runtime.jit import kernel_helper
from dtmrecon.spatial.vector3 import Vector

# The columns of `BVH.nodes`. A node holds the triangles in range(START, STOP). Its children are
# the nodes CHILD and CHILD + 1, and a leaf has CHILD = 0.
START, STOP, CHILD, PARENT = range(4)
# The capacity of a traversal stack. Each level of the tree consumes one bit of the Morton codes,
# or halves a run of equal codes.
MAX_DEPTH = 128


class BVH(NamedTuple):
    """A binary tree of axis-aligned boxes over triangles in Morton order."""

    triangles: Floats  # shape (face_count, 3, 3)
    face_indices: Indices  # shape (face_count,): the mesh face of each triangle
    nodes: Indices  # shape (node_count, 4), parents before children
    boxes: Floats  # shape (node_count, 2, 3): the lower and the upper corner


@kernel_helper
def get_box(boxes: Floats, index: int) -> AABB:
    return (
        (boxes[index, 0, 0], boxes[index, 0, 1], boxes[index, 0, 2]),
        (boxes[index, 1, 0], boxes[index, 1, 1], boxes[index, 1, 2]),
    )


@kernel_helper
def set_box(boxes: Floats, index: int, box: AABB) -> None:
    boxes[index, 0, 0], boxes[index, 0, 1], boxes[index, 0, 2] = box[0]
    boxes[index, 1, 0], boxes[index, 1, 1], boxes[index, 1, 2] = box[1]


@kernel_helper
def merge_boxes(first: AABB, second: AABB) -> AABB:
    """Return the smallest box that contains both."""
    (low1, high1), (low2, high2) = first, second
    return (
        (min(low1[0], low2[0]), min(low1[1], low2[1]), min(low1[2], low2[2])),
        (max(high1[0], high2[0]), max(high1[1], high2[1]), max(high1[2], high2[2])),
    )


@kernel_helper
def are_boxes_overlapping(first: AABB, second: AABB) -> bool:
    """Test whether two closed boxes share a point."""
    (low1, high1), (low2, high2) = first, second
    is_low1_below = (low1[0] <= high2[0]) & (low1[1] <= high2[1]) & (low1[2] <= high2[2])
    return is_low1_below & (low2[0] <= high1[0]) & (low2[1] <= high1[1]) & (low2[2] <= high1[2])


@kernel_helper
def find_overlapping_leaves(
    bvh: BVH, box: AABB, min_triangle: int, stack: Indices, leaves: Indices
) -> int:
    """Write the leaves that overlap `box` to `leaves`, and return their count.

    Leaves whose triangle indices are all below `min_triangle` are skipped. `stack` is a workspace
    of `MAX_DEPTH` entries.
    """
    nodes, boxes = bvh.nodes, bvh.boxes
    stack[0], depth, leaf_count = 0, int(are_boxes_overlapping(box, get_box(boxes, 0))), 0
    while depth:
        depth -= 1
        node = stack[depth]
        child = nodes[node, CHILD]
        if child:
            stack[depth] = child + 1
            depth += are_boxes_overlapping(box, get_box(boxes, child + 1))
            stack[depth] = child
            depth += are_boxes_overlapping(box, get_box(boxes, child)) & (
                nodes[child, STOP] > min_triangle
            )
        else:
            leaves[leaf_count] = node
            leaf_count += 1
    return leaf_count


@kernel_helper
def _compute_squared_box_distance(box: AABB, point: Vector) -> float:
    low, high = box
    x = max(low[0] - point[0], point[0] - high[0], 0.0)
    y = max(low[1] - point[1], point[1] - high[1], 0.0)
    z = max(low[2] - point[2], point[2] - high[2], 0.0)
    return x * x + y * y + z * z


@kernel_helper
def find_nearest_triangle(
    bvh: BVH,
    point: Vector,
    best_squared: float,
    best_index: int,
    early_exit_squared: float,
    stack: Indices,
    bounds: Floats,
) -> tuple[float, int]:
    """Find the triangle nearest to `point` by branch and bound, nearer child first.

    Parameters
    ----------
    best_squared, best_index : the initial result, which is returned if no triangle is nearer
    early_exit_squared : the search stops once the squared distance is at most this
    stack, bounds : workspaces of `MAX_DEPTH` entries, for the pending nodes and the squared
        distances to their boxes

    Returns
    -------
    The squared distance and the triangle index.
    """
    triangles, _, nodes, boxes = bvh
    stack[0], bounds[0], depth = 0, 0.0, 1
    while depth and best_squared > early_exit_squared:
        depth -= 1
        if bounds[depth] >= best_squared:
            continue
        node = stack[depth]
        child = nodes[node, CHILD]
        if child:
            left = _compute_squared_box_distance(get_box(boxes, child), point)
            right = _compute_squared_box_distance(get_box(boxes, child + 1), point)
            stack[depth], bounds[depth] = child + (left < right), max(left, right)
            stack[depth + 1], bounds[depth + 1] = child + (left >= right), min(left, right)
            depth += 2
            continue
        for index in range(nodes[node, START], nodes[node, STOP]):
            triangle = get_triangle(triangles, index)
            if _compute_squared_box_distance(compute_triangle_box(triangle), point) < best_squared:
                squared_distance = compute_squared_triangle_distance(triangle, point)
                if squared_distance < best_squared:
                    best_squared, best_index = squared_distance, index
    return best_squared, best_index
