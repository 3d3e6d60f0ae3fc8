"""Intersection tests of a small batch of triangles against many others, for kernels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices
from dtmrecon.mesh.queries.bvh_traversal import (
    BVH,
    MAX_DEPTH,
    are_boxes_overlapping,
    get_box,
    merge_boxes,
    set_box,
)
from dtmrecon.mesh.queries.triangles import (
    AABB,
    Triangle,
    are_triangles_intersecting,
    compute_triangle_box,
    compute_triangle_normal,
    get_triangle,
)
from dtmrecon.runtime.jit import kernel_helper
from dtmrecon.spatial.vector3 import cross, dot, subtract_vectors

MAX_BATCH_SIZE = 72


class TriangleBatch(NamedTuple):
    """Precomputed boxes and edge planes, which reject most pairs before the exact test."""

    boxes: Floats  # shape (MAX_BATCH_SIZE, 2, 3)
    # Shape (MAX_BATCH_SIZE, 3, 4): each edge's outward in-plane normal n, and its offset n · x.
    edge_planes: Floats
    hit_indices: Indices  # the output of `find_batch_intersections`
    node_stack: Indices  # the workspace of `find_overlapping_leaves`
    leaf_buffer: Indices  # the output of `find_overlapping_leaves`


def allocate_triangle_batch(bvh: BVH) -> TriangleBatch:
    """Allocate an empty batch, with buffers for queries of `bvh`. Each thread needs its own."""
    buffer_sizes = MAX_BATCH_SIZE + 1, MAX_DEPTH, len(bvh.nodes)
    boxes, edge_planes = np.empty((MAX_BATCH_SIZE, 2, 3)), np.empty((MAX_BATCH_SIZE, 3, 4))
    return TriangleBatch(boxes, edge_planes, *(np.empty(size, np.int32) for size in buffer_sizes))


@kernel_helper
def load_triangle_batch(
    batch: TriangleBatch, triangles: Floats, start: int, count: int, tolerance: float
) -> AABB:
    """Fill `batch` from `triangles[start : start + count]`, and return their bounding box.

    The edge planes are shifted inward by up to `tolerance`, so that they reject adjacent faces.
    """
    batch_box = compute_triangle_box(get_triangle(triangles, start))
    for index in range(count):
        triangle = get_triangle(triangles, start + index)
        batch_box, normal = (
            merge_boxes(batch_box, compute_triangle_box(triangle)),
            compute_triangle_normal(triangle),
        )
        set_box(batch.boxes, index, compute_triangle_box(triangle))
        for edge, (a, b) in enumerate(
            ((triangle[0], triangle[1]), (triangle[1], triangle[2]), (triangle[2], triangle[0]))
        ):
            x, y, z = cross(subtract_vectors(b, a), normal)
            plane = batch.edge_planes[index, edge]
            plane[0], plane[1], plane[2] = x, y, z
            plane[3] = dot((x, y, z), a) - tolerance * max(abs(x), abs(y), abs(z))
    return batch_box


@kernel_helper
def _is_outside_edge_plane(edge_planes: Floats, index: int, edge: int, query: Triangle) -> bool:
    outward = edge_planes[index, edge, 0], edge_planes[index, edge, 1], edge_planes[index, edge, 2]
    offset = edge_planes[index, edge, 3]
    return (
        (dot(outward, query[0]) >= offset)
        & (dot(outward, query[1]) >= offset)
        & (dot(outward, query[2]) >= offset)
    )


@kernel_helper
def find_batch_intersections(
    query: Triangle,
    batch: TriangleBatch,
    triangles: Floats,
    start: int,
    count: int,
    tolerance: float,
) -> int:
    """Find which of the first `count` triangles of `batch` intersect `query`.

    `triangles` and `start` are those given to `load_triangle_batch`. Writes the indices within the
    batch to `batch.hit_indices`, and returns their count.

    Three filters compact the list in turn: boxes, edge planes and the exact test. They are
    branchless, since a branch would be mispredicted half the time.
    """
    box, hits, edge_planes, box_hit_count, plane_hit_count, hit_count = (
        compute_triangle_box(query),
        batch.hit_indices,
        batch.edge_planes,
        0,
        0,
        0,
    )
    for index in range(count):
        hits[box_hit_count] = index
        box_hit_count += are_boxes_overlapping(box, get_box(batch.boxes, index))
    for slot in range(box_hit_count):
        hits[plane_hit_count] = index = hits[slot]
        plane_hit_count += not (
            _is_outside_edge_plane(edge_planes, index, 0, query)
            | _is_outside_edge_plane(edge_planes, index, 1, query)
            | _is_outside_edge_plane(edge_planes, index, 2, query)
        )
    for slot in range(plane_hit_count):
        hits[hit_count] = index = hits[slot]
        hit_count += are_triangles_intersecting(
            query, get_triangle(triangles, start + index), tolerance
        )
    return hit_count
