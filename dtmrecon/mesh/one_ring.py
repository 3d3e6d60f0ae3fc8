"""Per-face measures, and operations on the one-ring neighborhood of each vertex."""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points, normalize_rows
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.vector3 import (
    Vector,
    add_scaled,
    cross,
    dot,
    get_vector,
    normalize_vector,
    set_vector,
    subtract_vectors,
)

# Fused multiply-add can leave a sine of this size between two identical edge vectors.
MAX_DEGENERATE_SINE = 1e-15


def average_one_ring(values: Points, faces: Indices) -> Points:
    """Average `values`, shape (vertex_count, 3), over each vertex's neighbors.

    A neighbor counts once per shared face. An unreferenced vertex gets 0.
    """
    means, counts = np.zeros_like(values), np.zeros(len(values))
    _fill_one_ring_means(values, faces, means, counts)
    return means


def compute_vertex_normals(vertices: Points, faces: Indices) -> Points:
    """Compute unit vertex normals, with equal weights for the incident faces."""
    normals = np.zeros_like(vertices)
    _fill_vertex_normals(vertices, faces, normals)
    return normals


def smooth_normals(normals: Points, faces: Indices) -> Points:
    """Average vertex normals over two rings, and normalize them.

    Nearby vertices can move along the results without crossing each other.
    """
    return normalize_rows(average_one_ring(average_one_ring(normals, faces), faces))


def compute_areas_and_volumes(vertices: Points, faces: Indices) -> tuple[Floats, Floats]:
    """Compute each face's area, and the signed volume of its tetrahedron with `vertices[0]`.

    The volumes of a closed component sum to the volume that it encloses. An apex on the mesh,
    rather than at the origin, avoids cancellation with large georeferenced coordinates.
    """
    areas, volumes = np.empty((2, len(faces)))
    vertices, faces = np.ascontiguousarray(vertices, float), np.ascontiguousarray(faces, np.int32)
    _fill_areas_and_volumes(vertices, faces, areas, volumes)
    return areas, volumes


def convert_indices_to_mask(indices: Indices, length: int) -> Mask:
    """Return a mask of shape (length,) that is True at `indices`, which may have any shape."""
    mask = np.zeros(length, bool)
    mask[indices] = True
    return mask


def dilate_vertex_mask(vertex_mask: Mask, faces: Indices, ring_count: int = 1) -> Mask:
    """Mark the vertices that are within `ring_count` edges of one in `vertex_mask`."""
    for _ in range(ring_count):
        vertex_mask = _dilate_by_one_ring(vertex_mask, faces)
    return vertex_mask


def extract_incident_faces(vertex_mask: Mask, faces: Indices) -> tuple[Indices, Indices]:
    """Extract the faces that have a vertex in `vertex_mask`.

    Returns
    -------
    vertex_indices : the vertices of those faces, ascending
    local_faces : shape (incident_face_count, 3), indices of `vertex_indices`
    """
    incident_faces = faces[
        vertex_mask[faces[:, 0]] | vertex_mask[faces[:, 1]] | vertex_mask[faces[:, 2]]
    ]
    vertex_indices, local_faces = np.unique(incident_faces, return_inverse=True)
    return vertex_indices, local_faces.reshape(-1, 3).astype(np.int32)


def compute_fold_cosines(vertices: Points, faces: Indices) -> Floats:
    """Compute the minimum cosine between each face's normal and its three vertex normals.

    A face is folded if its value is at most 0. A face with zero area gets -1.
    """
    cosines = np.empty(len(faces))
    _fill_fold_cosines(vertices, faces, compute_vertex_normals(vertices, faces), cosines)
    return cosines


@kernel
def _fill_one_ring_means(values: Points, faces: Indices, means: Points, counts: Floats) -> None:
    for face in range(len(faces)):
        for corner in range(3):
            a, b, c = faces[face, corner], faces[face, corner - 1], faces[face, corner - 2]
            set_vector(
                means,
                a,
                add_scaled(
                    add_scaled(get_vector(means, a), 1.0, get_vector(values, b)),
                    1.0,
                    get_vector(values, c),
                ),
            )
            counts[a] += 2
    for vertex in range(len(means)):
        for axis in range(3):
            means[vertex, axis] /= max(counts[vertex], 1)


@kernel
def _dilate_by_one_ring(vertex_mask: Mask, faces: Indices) -> Mask:
    dilated = vertex_mask.copy()
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        if vertex_mask[a] | vertex_mask[b] | vertex_mask[c]:
            dilated[a] = dilated[b] = dilated[c] = True
    return dilated


@kernel_helper
def _compute_face_normal(vertices: Points, faces: Indices, face: int) -> Vector:
    """Compute the normal whose length is twice the area; exactly zero for a degenerate face."""
    a = get_vector(vertices, faces[face, 0])
    u, v = (
        subtract_vectors(get_vector(vertices, faces[face, 1]), a),
        subtract_vectors(get_vector(vertices, faces[face, 2]), a),
    )
    normal = cross(u, v)
    return (
        normal
        if dot(normal, normal) > MAX_DEGENERATE_SINE**2 * dot(u, u) * dot(v, v)
        else (0.0, 0.0, 0.0)
    )


@kernel
def _fill_areas_and_volumes(
    vertices: Points, faces: Indices, areas: Floats, volumes: Floats
) -> None:
    for face in range(len(faces)):
        normal = _compute_face_normal(vertices, faces, face)
        areas[face] = math.sqrt(dot(normal, normal)) / 2
        volumes[face] = (
            dot(
                normal,
                subtract_vectors(get_vector(vertices, faces[face, 0]), get_vector(vertices, 0)),
            )
            / 6
        )


@kernel
def _fill_vertex_normals(vertices: Points, faces: Indices, normals: Points) -> None:
    for face in range(len(faces)):
        normal = normalize_vector(_compute_face_normal(vertices, faces, face))
        for corner in range(3):
            set_vector(
                normals,
                faces[face, corner],
                add_scaled(get_vector(normals, faces[face, corner]), 1.0, normal),
            )
    for vertex in range(len(normals)):
        set_vector(normals, vertex, normalize_vector(get_vector(normals, vertex)))


@kernel
def _fill_fold_cosines(vertices: Points, faces: Indices, normals: Points, cosines: Floats) -> None:
    for face in range(len(faces)):
        normal = _compute_face_normal(vertices, faces, face)
        unit_normal, cosines[face] = normalize_vector(normal), 1.0 if dot(normal, normal) else -1.0
        for corner in range(3):
            cosines[face] = min(
                cosines[face], dot(unit_normal, get_vector(normals, faces[face, corner]))
            )
