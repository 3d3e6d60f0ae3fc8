"""Detection of self-intersections in a triangle mesh."""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Indices, Mask, Points
from dtmrecon.mesh.queries.bvh import build_bvh
from dtmrecon.mesh.queries.bvh_traversal import (
    BVH,
    CHILD,
    MAX_DEPTH,
    START,
    STOP,
    are_boxes_overlapping,
    find_overlapping_leaves,
)
from dtmrecon.mesh.queries.triangle_batch import (
    TriangleBatch,
    allocate_triangle_batch,
    find_batch_intersections,
    load_triangle_batch,
)
from dtmrecon.mesh.queries.triangles import compute_triangle_box, get_face_triangle, get_triangle
from dtmrecon.runtime.jit import kernel
from dtmrecon.runtime.parallel import map_rows

# Triangles that penetrate by at most this many units in the last place of a coordinate only touch.
CONTACT_TOLERANCE_IN_ULPS = 32
LEAVES_PER_BLOCK = 4096


def find_self_intersections(
    vertices: Points, faces: Indices, changed_mask: Mask | None = None
) -> Mask:
    """Find the faces that penetrate another face, or overlap it in one plane.

    Parameters
    ----------
    changed_mask : shape (vertex_count,). If given, only the neighborhood of these vertices' faces
        is searched, so intersections elsewhere may be missed.

    Returns
    -------
    is_intersecting : shape (face_count,)
    """
    is_intersecting = np.zeros(len(faces), bool)
    candidates = (
        np.arange(len(faces))
        if changed_mask is None
        else _find_candidate_faces(vertices, faces, changed_mask)
    )
    if len(candidates):
        bvh = build_bvh(vertices, faces if changed_mask is None else faces[candidates])
        bvh = bvh._replace(face_indices=candidates[bvh.face_indices])
        leaves, tolerance = np.flatnonzero(bvh.nodes[:, CHILD] == 0), compute_contact_tolerance(bvh)
        map_rows(
            lambda block: _mark_intersections(
                bvh, leaves[block], tolerance, allocate_triangle_batch(bvh), is_intersecting
            ),
            len(leaves),
            block_size=LEAVES_PER_BLOCK,
        )
    return is_intersecting


def compute_contact_tolerance(bvh: BVH) -> float:
    """Compute the penetration depth that rounding can explain at the mesh's largest coordinate."""
    return CONTACT_TOLERANCE_IN_ULPS * float(np.spacing(np.abs(bvh.boxes[0]).max()))


def _find_candidate_faces(vertices: Points, faces: Indices, vertex_mask: Mask) -> Indices:
    """Find the faces that may intersect a face with a vertex in `vertex_mask`."""
    incident_faces = faces[
        vertex_mask[faces[:, 0]] | vertex_mask[faces[:, 1]] | vertex_mask[faces[:, 2]]
    ]
    if not len(incident_faces):
        return np.empty(0, np.int64)
    vertices, faces = np.ascontiguousarray(vertices, float), np.ascontiguousarray(faces, np.int32)
    return np.flatnonzero(_find_box_overlaps(build_bvh(vertices, incident_faces), vertices, faces))


@kernel
def _find_box_overlaps(bvh: BVH, vertices: Points, faces: Indices) -> Mask:
    """Test whether each face's bounding box overlaps a leaf of `bvh`."""
    stack, leaves = np.empty(MAX_DEPTH, np.int32), np.empty(len(bvh.nodes), np.int32)
    has_overlap = np.empty(len(faces), np.bool_)
    for face in range(len(faces)):
        box = compute_triangle_box(get_face_triangle(vertices, faces, face))
        has_overlap[face] = find_overlapping_leaves(bvh, box, 0, stack, leaves) > 0
    return has_overlap


@kernel
def _mark_intersections(
    bvh: BVH, leaves: Indices, tolerance: float, batch: TriangleBatch, face_mask: Mask
) -> None:
    """Test each triangle of `leaves` against those of higher index, and set `face_mask` at hits."""
    triangles, face_indices, nodes, _ = bvh
    for leaf in leaves:
        start, size = nodes[leaf, START], nodes[leaf, STOP] - nodes[leaf, START]
        box = load_triangle_batch(batch, triangles, start, size, tolerance)
        for slot in range(
            find_overlapping_leaves(bvh, box, start, batch.node_stack, batch.leaf_buffer)
        ):
            other_leaf = batch.leaf_buffer[slot]
            for index in range(nodes[other_leaf, START], nodes[other_leaf, STOP]):
                query = get_triangle(triangles, index)
                if are_boxes_overlapping(box, compute_triangle_box(query)):
                    for hit in range(
                        find_batch_intersections(
                            query, batch, triangles, start, min(size, index - start), tolerance
                        )
                    ):
                        face_mask[face_indices[index]] = face_mask[
                            face_indices[start + batch.hit_indices[hit]]
                        ] = True
