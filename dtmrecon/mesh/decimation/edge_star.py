"""The star of an edge, and the validity checks and updates of its collapse, for kernels.

The star holds the `old_count` triangles at either endpoint. The first `new_count` of them survive
the collapse, and the others, which contain the edge, are removed.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices
from dtmrecon.mesh.corner_table import CornerTable, get_next_corner, get_previous_corner
from dtmrecon.mesh.queries.bvh_traversal import (
    BVH,
    PARENT,
    START,
    STOP,
    are_boxes_overlapping,
    find_overlapping_leaves,
    get_box,
    merge_boxes,
    set_box,
)
from dtmrecon.mesh.queries.triangle_batch import (
    MAX_BATCH_SIZE,
    TriangleBatch,
    find_batch_intersections,
    load_triangle_batch,
)
from dtmrecon.mesh.queries.triangles import (
    Triangle,
    are_vectors_aligned,
    compute_triangle_box,
    compute_triangle_normal,
    get_triangle,
)
from dtmrecon.runtime.jit import kernel_helper
from dtmrecon.spatial.vector3 import Vector, dot, get_vector, set_vector, subtract_vectors

# A triangle whose old and new normals have a smaller cosine counts as folded or flattened.
MIN_NORMAL_COSINE = 0.3
# The minimum ratio of a new triangle's height to its length, unless the star already had a lower
# one. Programs that use single precision compute wrong distances to thinner slivers.
MIN_HEIGHT_RATIO = 0.003
# Removed triangles are moved to this coordinate, where no BVH query finds them.
REMOVED_COORDINATE = 1e150
# No collapse creates a vertex with more triangles. The two removed ones also need a slot.
MAX_VALENCE = MAX_BATCH_SIZE - 2


class EdgeStar(NamedTuple):
    """Buffers for the star of one edge at a time."""

    corners: Indices  # each triangle's corner at an endpoint of the edge
    old_triangles: Floats  # shape (MAX_BATCH_SIZE, 3, 3), before the collapse
    new_triangles: Floats  # the same shape, after the collapse
    neighbor_counts: Indices  # shape (vertex_count,), all 0 between calls


def allocate_edge_star(vertex_count: int) -> EdgeStar:
    old_triangles, new_triangles = np.empty((2, MAX_BATCH_SIZE, 3, 3))
    return EdgeStar(
        np.zeros(MAX_BATCH_SIZE, np.int32),
        old_triangles,
        new_triangles,
        np.zeros(vertex_count, np.int32),
    )


@kernel_helper
def gather_edge_star(mesh: CornerTable, a: int, b: int, star: EdgeStar) -> tuple[int, int, bool]:
    """Fill `star.corners` for the edge between the vertices `a` and `b`.

    Returns
    -------
    new_count : 0 if the collapse would exceed `MAX_VALENCE` or violate the link condition (Dey
        et al., "Topology Preserving Edge Contraction", 1999). A hole of three edges may close.
    old_count : the number of triangles in the star
    is_interior : whether neither endpoint is on a boundary
    """
    vertices, corners, neighbor_counts = mesh.corner_vertices, star.corners, star.neighbor_counts
    new_count, removed_count, boundary_count, first_removed, second_removed = 0, 0, 0, 0, 0
    for endpoint in range(2):
        corner, neighbor_xor = mesh.list_heads[b if endpoint else a], 0
        while corner >= 0:
            if vertices[corner] >= 0:
                left, right = (
                    vertices[get_next_corner(corner)],
                    vertices[get_previous_corner(corner)],
                )
                neighbor_xor ^= left ^ right  # each neighbor occurs twice, except on a boundary
                if left == b or right == b:
                    first_removed, second_removed, removed_count = (
                        corner,
                        first_removed,
                        removed_count + 1,
                    )
                elif left != a and right != a:
                    if new_count == MAX_VALENCE:
                        return 0, 0, False
                    corners[new_count], new_count = corner, new_count + 1
            corner = mesh.list_links[corner]
        boundary_count += neighbor_xor != 0
    corners[new_count], corners[new_count + 1] = first_removed, second_removed
    max_edge_faces, valence = 0, 0
    for index in range(new_count):
        for neighbor in (
            vertices[get_next_corner(corners[index])],
            vertices[get_previous_corner(corners[index])],
        ):
            valence += neighbor_counts[neighbor] == 0
            neighbor_counts[neighbor] += 1
            max_edge_faces = max(max_edge_faces, neighbor_counts[neighbor])
    for index in range(new_count):
        neighbor_counts[vertices[get_next_corner(corners[index])]] = neighbor_counts[
            vertices[get_previous_corner(corners[index])]
        ] = 0
    # Reject a non-manifold edge, an interior edge between two boundary vertices, and a tetrahedron.
    if (
        max_edge_faces > 2
        or (boundary_count == 2 and removed_count == 2)
        or new_count == valence == 2
    ):
        return 0, 0, False
    return new_count, new_count + removed_count, boundary_count == 0


@kernel_helper
def _compute_squared_height_ratio(triangle: Triangle, normal: Vector) -> float:
    """Compute (height / longest edge)², given the unnormalized `normal`."""
    u, v, w = (
        subtract_vectors(triangle[1], triangle[0]),
        subtract_vectors(triangle[2], triangle[1]),
        subtract_vectors(triangle[0], triangle[2]),
    )
    return dot(normal, normal) / (max(dot(u, u), dot(v, v), dot(w, w)) ** 2 + 1e-300)


@kernel_helper
def _set_triangle(triangles: Floats, index: int, triangle: Triangle) -> None:
    for corner in range(3):
        set_vector(triangles[index], corner, triangle[corner])


@kernel_helper
def get_star_triangle(star: EdgeStar, triangles: Floats, index: int) -> Triangle:
    """Return `triangles[index]`, rotated to start at its corner on the collapsing edge."""
    corner, positions = star.corners[index] % 3, triangles[index]
    return (
        get_vector(positions, corner),
        get_vector(positions, get_next_corner(corner)),
        get_vector(positions, get_previous_corner(corner)),
    )


@kernel_helper
def check_triangle_quality(
    mesh: CornerTable, star: EdgeStar, new_count: int, old_count: int, position: Vector
) -> bool:
    """Test that a collapse to `position` neither folds a triangle nor creates a sliver.

    Also fills `star.old_triangles` and `star.new_triangles`, which are complete if it passes.
    """
    threshold, min_ratio = MIN_HEIGHT_RATIO**2, 1.0
    for index in range(old_count):
        face, corner = divmod(star.corners[index], 3)
        old_triangle = get_triangle(mesh.bvh.triangles, face)
        new_triangle = (
            position if corner == 0 else old_triangle[0],
            position if corner == 1 else old_triangle[1],
            position if corner == 2 else old_triangle[2],
        )
        _set_triangle(star.old_triangles, index, old_triangle)
        _set_triangle(star.new_triangles, index, new_triangle)
        old_normal, new_normal = (
            compute_triangle_normal(old_triangle),
            compute_triangle_normal(new_triangle),
        )
        threshold = min(threshold, _compute_squared_height_ratio(old_triangle, old_normal))
        if index < new_count:
            min_ratio = min(min_ratio, _compute_squared_height_ratio(new_triangle, new_normal))
            if not are_vectors_aligned(old_normal, new_normal, MIN_NORMAL_COSINE):
                return False
    return min_ratio >= threshold


@kernel_helper
def remove_star_from_bvh(mesh: CornerTable, star: EdgeStar, old_count: int) -> None:
    """Hide the star's triangles from BVH queries."""
    sentinel = (REMOVED_COORDINATE, REMOVED_COORDINATE, REMOVED_COORDINATE)
    for index in range(old_count):
        _set_triangle(mesh.bvh.triangles, star.corners[index] // 3, (sentinel, sentinel, sentinel))


@kernel_helper
def insert_star_into_bvh(mesh: CornerTable, star: EdgeStar, triangles: Floats, count: int) -> None:
    """Store `triangles[:count]` at the star's triangle indices, and enlarge the ancestor boxes."""
    bvh_triangles, _, nodes, boxes = mesh.bvh
    for index in range(count):
        face, triangle = star.corners[index] // 3, get_triangle(triangles, index)
        _set_triangle(bvh_triangles, face, triangle)
        node = mesh.face_leaves[face]
        while merge_boxes(get_box(boxes, node), compute_triangle_box(triangle)) != get_box(
            boxes, node
        ):
            set_box(boxes, node, merge_boxes(get_box(boxes, node), compute_triangle_box(triangle)))
            node = nodes[node, PARENT]


@kernel_helper
def has_intersections(
    bvh: BVH, triangles: Floats, count: int, tolerance: float, batch: TriangleBatch
) -> bool:
    """Test whether `triangles[:count]`, which are not in `bvh`, intersect it or each other."""
    box = load_triangle_batch(batch, triangles, 0, count, tolerance)
    for index in range(1, count):
        if find_batch_intersections(
            get_triangle(triangles, index), batch, triangles, 0, index, tolerance
        ):
            return True
    for slot in range(find_overlapping_leaves(bvh, box, 0, batch.node_stack, batch.leaf_buffer)):
        leaf = batch.leaf_buffer[slot]
        for face in range(bvh.nodes[leaf, START], bvh.nodes[leaf, STOP]):
            query = get_triangle(bvh.triangles, face)
            if are_boxes_overlapping(box, compute_triangle_box(query)) and find_batch_intersections(
                query, batch, triangles, 0, count, tolerance
            ):
                return True
    return False


@kernel_helper
def apply_collapse(
    mesh: CornerTable, star: EdgeStar, new_count: int, old_count: int, a: int, b: int
) -> None:
    """Merge vertex `a` into `b` in the corner table, and mark the edge's triangles as removed."""
    mesh.list_heads[a] = mesh.list_heads[b] = -1
    for index in range(new_count):
        corner = star.corners[index]
        mesh.corner_vertices[corner] = b
        mesh.list_links[corner], mesh.list_heads[b] = mesh.list_heads[b], corner
    for index in range(new_count, old_count):
        corner = star.corners[index]
        mesh.corner_vertices[corner] = mesh.corner_vertices[
            get_next_corner(corner)
        ] = mesh.corner_vertices[get_previous_corner(corner)] = -1
