"""Enforcement of a two-sided Hausdorff bound between a mesh and its original, for kernels.

The first pass of a decimation accumulates, per face, how far the collapses have moved the surface.
Once those sums reach `max_error`, a second pass compares the two meshes by envelope tests:

- Forward, from the original to the mesh: each original triangle stores the faces that cover it,
  and is tested again when one of them changes.
- Backward, from the mesh to the original: the new edges are tested. That suffices where the
  original continues under the new triangles. Where it has a boundary or turns away from them, the
  whole triangles are tested.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask
from dtmrecon.mesh.corner_table import CornerTable
from dtmrecon.mesh.decimation.displacement import (
    MAX_PROJECTED_CORNERS,
    compute_collapse_displacement,
)
from dtmrecon.mesh.decimation.edge_star import EdgeStar, get_star_triangle
from dtmrecon.mesh.decimation.envelope import (
    COVERING_OVERFLOW,
    MAX_COVERING_FACES,
    EnvelopeWorkspace,
    allocate_envelope_workspace,
    is_inside_envelope,
)
from dtmrecon.mesh.queries.bvh_traversal import (
    START,
    STOP,
    are_boxes_overlapping,
    find_overlapping_leaves,
    merge_boxes,
)
from dtmrecon.mesh.queries.triangles import (
    are_vectors_aligned,
    compute_triangle_box,
    compute_triangle_normal,
    get_triangle,
)
from dtmrecon.runtime.jit import inline_jit, kernel_helper
from dtmrecon.spatial.vector3 import add_scaled

# An original triangle whose normal has a smaller cosine with its covering face's has turned away.
MIN_COVERING_COSINE = 0.3


class ErrorBound(NamedTuple):
    """The state of the bound.

    A face index refers to the original mesh, and is what `face_indices` holds in both BVHs. A
    triangle index refers to the triangles of the original's BVH.
    """

    max_error: float
    original: CornerTable
    boundary_face_mask: Mask  # per face: whether it has a boundary edge
    accumulated_errors: Floats  # per face
    covering_faces: Indices  # shape (triangle_count, MAX_COVERING_FACES)
    changed_face_mask: Mask  # per face; all False between calls
    pending_updates: Indices  # new rows of `covering_faces`, each followed by its triangle index
    leaf_buffer: Indices
    projected_corners: Floats  # the workspace of `compute_collapse_displacement`
    forward_workspace: EnvelopeWorkspace
    backward_workspace: EnvelopeWorkspace


def create_error_bound(
    max_error: float, original: CornerTable, boundary_face_mask: Mask
) -> ErrorBound:
    """Create the state for a mesh that still equals `original`."""
    face_count = len(original.bvh.face_indices)
    return ErrorBound(
        max_error=max_error,
        original=original,
        boundary_face_mask=boundary_face_mask,
        accumulated_errors=np.zeros(face_count),
        covering_faces=np.full((face_count, MAX_COVERING_FACES), COVERING_OVERFLOW, np.int32),
        changed_face_mask=np.zeros(face_count, bool),
        pending_updates=np.empty((face_count, MAX_COVERING_FACES + 1), np.int32),
        leaf_buffer=np.empty(len(original.bvh.nodes), np.int32),
        projected_corners=np.empty((MAX_PROJECTED_CORNERS, 3)),
        forward_workspace=allocate_envelope_workspace(),
        backward_workspace=allocate_envelope_workspace(),
    )


@kernel_helper
def compute_accumulated_error(
    bound: ErrorBound, mesh: CornerTable, star: EdgeStar, new_count: int, old_count: int
) -> float:
    """Bound the local two-sided distance to the original after the collapse of an interior star."""
    error = 0.0
    for index in range(old_count):
        error = max(
            error, bound.accumulated_errors[mesh.bvh.face_indices[star.corners[index] // 3]]
        )
    return error + compute_collapse_displacement(
        star, new_count, old_count, bound.projected_corners
    )


@kernel_helper
def record_accumulated_error(
    bound: ErrorBound, mesh: CornerTable, star: EdgeStar, new_count: int, error: float
) -> None:
    """Store `error` for the first `new_count` faces of `star`."""
    for index in range(new_count):
        bound.accumulated_errors[mesh.bvh.face_indices[star.corners[index] // 3]] = error


@kernel_helper
def _has_stale_covering(bound: ErrorBound, triangle_index: int) -> bool:
    """Test whether a changed face may be among those that cover an original triangle."""
    for slot in range(MAX_COVERING_FACES):
        face = bound.covering_faces[triangle_index, slot]
        if face == COVERING_OVERFLOW or (face >= 0 and bound.changed_face_mask[face]):
            return True
    return False


@kernel_helper
def _check_backward_distance(
    bound: ErrorBound, star: EdgeStar, new_count: int, corner_count: int
) -> bool:
    """Test the edges at the new vertex (`corner_count` = 2) or the new triangles (3)."""
    for index in range(new_count):
        triangle = get_star_triangle(star, star.new_triangles, index)
        if not is_inside_envelope(
            triangle, corner_count, bound.original, bound.max_error, bound.backward_workspace
        ):
            return False
    return True


@kernel_helper
def _check_forward_distance(
    bound: ErrorBound, mesh: CornerTable, star: EdgeStar, old_count: int
) -> tuple[int, bool]:
    """Test the original triangles that a changed face may cover, and fill `pending_updates`.

    Returns
    -------
    update_count : -1 if a triangle is no longer covered
    is_regular : whether none of them has a boundary edge or turns away from its covering face
    """
    original, radius, workspace = bound.original.bvh, bound.max_error, bound.forward_workspace
    low, high = compute_triangle_box(get_triangle(star.old_triangles, 0))
    for index in range(1, old_count):
        low, high = merge_boxes(
            (low, high), compute_triangle_box(get_triangle(star.old_triangles, index))
        )
    box = add_scaled(low, -radius, (1.0, 1.0, 1.0)), add_scaled(high, radius, (1.0, 1.0, 1.0))
    update_count, is_regular, workspace.last_triangle[0] = 0, True, star.corners[0] // 3
    for slot in range(
        find_overlapping_leaves(original, box, 0, workspace.node_stack, bound.leaf_buffer)
    ):
        leaf = bound.leaf_buffer[slot]
        for triangle_index in range(original.nodes[leaf, START], original.nodes[leaf, STOP]):
            triangle = get_triangle(original.triangles, triangle_index)
            if not (
                _has_stale_covering(bound, triangle_index)
                and are_boxes_overlapping(box, compute_triangle_box(triangle))
            ):
                continue
            if not is_inside_envelope(triangle, 3, mesh, radius, workspace):
                return -1, False
            covering = get_triangle(mesh.bvh.triangles, workspace.last_triangle[0])
            is_regular &= are_vectors_aligned(
                compute_triangle_normal(triangle),
                compute_triangle_normal(covering),
                MIN_COVERING_COSINE,
            )
            is_regular &= not bound.boundary_face_mask[original.face_indices[triangle_index]]
            bound.pending_updates[update_count, MAX_COVERING_FACES] = triangle_index
            for column in range(MAX_COVERING_FACES):
                bound.pending_updates[update_count, column] = workspace.covering_faces[column]
            update_count += 1
    return update_count, is_regular


@inline_jit
def check_hausdorff_bound(
    bound: ErrorBound,
    mesh: CornerTable,
    star: EdgeStar,
    new_count: int,
    old_count: int,
    is_interior: bool,
) -> bool:
    """Test a collapse whose new triangles are already in `mesh.bvh` against the original.

    If it passes, `bound.covering_faces` is updated.
    """
    if not _check_backward_distance(bound, star, new_count, 2):
        return False
    for index in range(old_count):
        bound.changed_face_mask[mesh.bvh.face_indices[star.corners[index] // 3]] = True
    update_count, is_regular = _check_forward_distance(bound, mesh, star, old_count)
    for index in range(old_count):
        bound.changed_face_mask[mesh.bvh.face_indices[star.corners[index] // 3]] = False
    if update_count < 0 or not (
        (is_regular and is_interior) or _check_backward_distance(bound, star, new_count, 3)
    ):
        return False
    for index in range(update_count):
        triangle_index = bound.pending_updates[index, MAX_COVERING_FACES]
        for column in range(MAX_COVERING_FACES):
            bound.covering_faces[triangle_index, column] = bound.pending_updates[index, column]
    return True
