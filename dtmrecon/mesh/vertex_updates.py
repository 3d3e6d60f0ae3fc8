"""Vertex updates that are reverted wherever they would fold or intersect faces.

`old_vertices`, `new_vertices` and the results have shape (vertex_count, 3).
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dtmrecon.core.arrays import Indices, Mask, Points
from dtmrecon.mesh.one_ring import compute_fold_cosines, convert_indices_to_mask, dilate_vertex_mask
from dtmrecon.mesh.queries.intersections import find_self_intersections


def move_without_folds(old_vertices: Points, new_vertices: Points, faces: Indices) -> Points:
    """Return `new_vertices`, reverted to `old_vertices` around each face that they would fold."""
    return _reject_invalid_moves(
        old_vertices,
        new_vertices,
        faces,
        lambda vertices, _: compute_fold_cosines(vertices, faces) <= 0,
    )


def move_without_intersections(
    old_vertices: Points, new_vertices: Points, faces: Indices
) -> Points:
    """Return `new_vertices`, reverted to `old_vertices` around each self-intersection.

    Folds that appear after a reversion are reverted too.
    """

    def find_invalid_faces(vertices: Points, reverted_mask: Mask | None) -> Mask:
        is_intersecting = find_self_intersections(vertices, faces, reverted_mask)
        return (
            is_intersecting
            if reverted_mask is None
            else is_intersecting | (compute_fold_cosines(vertices, faces) <= 0)
        )

    return _reject_invalid_moves(old_vertices, new_vertices, faces, find_invalid_faces)


def _reject_invalid_moves(
    old_vertices: Points,
    new_vertices: Points,
    faces: Indices,
    find_invalid_faces: Callable[[Points, Mask | None], Mask],
) -> Points:
    """Revert the vertices within one ring of the invalid faces, until that changes nothing.

    `find_invalid_faces` takes the current positions and the mask of the vertices that the previous
    iteration reverted, which is None at first.
    """
    new_vertices, reverted_mask = new_vertices.copy(), None
    while (is_invalid := find_invalid_faces(new_vertices, reverted_mask)).any():
        reverted_mask = dilate_vertex_mask(
            convert_indices_to_mask(faces[is_invalid], len(old_vertices)), faces
        )
        if np.array_equal(new_vertices[reverted_mask], old_vertices[reverted_mask]):
            break
        new_vertices[reverted_mask] = old_vertices[reverted_mask]
    return new_vertices
