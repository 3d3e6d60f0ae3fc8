"""Triangulation and refinement of a hole, after Liepa, "Filling Holes in Meshes", 2003.

Dynamic programming finds the triangulation of the boundary loop with the least cost,

    W(i, k) = minⱼ [W(i, j) + W(j, k) + area(pᵢ, pⱼ, pₖ)] + λ |pₖ − pᵢ|²,

where p are the loop's vertices, i < j < k, and λ is `CHORD_LENGTH_WEIGHT`. Centroid splits and
Delaunay flips then refine it until its triangles are about as large as those around the hole.
"""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points, normalize_rows
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import compute_connectivity
from dtmrecon.mesh.one_ring import compute_areas_and_volumes
from dtmrecon.runtime.jit import kernel
from dtmrecon.runtime.memory import require_memory
from dtmrecon.spatial.vector3 import cross, dot, get_vector, subtract_vectors

# All triangulations of a planar loop have the same area. This term prefers short chords.
CHORD_LENGTH_WEIGHT = 0.02
# The apexes j that are tried per chord. The limit keeps the time quadratic in the loop's length.
MAX_APEX_COUNT = 48
# The target edge length grows by this fraction of the distance from the loop, since the patch has
# no detail to resolve.
EDGE_LENGTH_GRADING = 0.15
BYTES_PER_CHORD = 12  # a float64 cost and an int32 apex
# These limits only bound the time: each split divides a triangle's area by three.
MAX_SPLIT_ITERATIONS, MAX_FLIP_ITERATIONS = 40, 30
# An edge is flipped if −(cos α + cos β) exceeds this, where α and β are its opposite angles. At 0,
# the diagonal of a square could be flipped forever.
MIN_FLIP_GAIN = 1e-6


def triangulate_loop(points: Points) -> Indices:
    """Triangulate a closed polygon in 3D with approximately minimal area.

    Returns
    -------
    faces : shape (point_count − 2, 3), indices of `points`, wound in the polygon's direction
    """
    subject = f"triangulating a hole of {len(points):,} edges"
    require_memory(BYTES_PER_CHORD * len(points) ** 2, subject, "lower --fill-holes")
    apexes, chords, faces = _find_optimal_apexes(points - points[0]), [(0, len(points) - 1)], []
    while chords:
        first, last = chords.pop()
        if last - first > 1:
            apex = int(apexes[first, last])
            faces.append((first, apex, last))
            chords += [(first, apex), (apex, last)]
    return np.array(faces)


@kernel
def _find_optimal_apexes(points: Points) -> Indices:
    """Find the minimizing j for each chord (i, k), in order of increasing k − i."""
    count = len(points)
    costs, apexes = np.zeros((count, count)), np.zeros((count, count), np.int32)
    for span in range(2, count):
        stride = 1 + span // MAX_APEX_COUNT
        for i in range(count - span):
            k, min_cost = i + span, np.inf
            chord = subtract_vectors(get_vector(points, k), get_vector(points, i))
            for candidate in range(1 + (span + stride - 3) // stride):
                j = min(i + 1 + candidate * stride, k - 1)
                normal = cross(
                    chord, subtract_vectors(get_vector(points, j), get_vector(points, i))
                )
                cost = costs[i, j] + costs[k, j] + math.sqrt(dot(normal, normal)) / 2
                if cost < min_cost:
                    min_cost, apexes[i, k] = cost, j
            costs[i, k] = costs[k, i] = min_cost + CHORD_LENGTH_WEIGHT * dot(chord, chord)
    return apexes


def refine_patches(patches: Mesh, edge_lengths: Floats) -> Mesh:
    """Split and flip until no triangle's area exceeds the square of the local target length.

    Parameters
    ----------
    patches : triangulated holes, whose vertices all lie on the boundary loops
    edge_lengths : shape (vertex_count,), the target edge length at each of those vertices

    Returns
    -------
    The refined patches. The new vertices follow the original ones.
    """
    from scipy.spatial import KDTree

    vertices, faces, boundary_tree = patches.vertices, patches.faces, KDTree(patches.vertices)
    for _ in range(MAX_SPLIT_ITERATIONS):
        centroids = vertices[faces].mean(axis=1)
        distances, nearest = boundary_tree.query(centroids)
        target_lengths = edge_lengths[nearest] + EDGE_LENGTH_GRADING * distances
        if not (
            is_large := compute_areas_and_volumes(vertices, faces)[0] > target_lengths**2
        ).any():
            break
        centroid_indices = np.repeat(len(vertices) + np.arange(is_large.sum()), 3)
        new_faces = np.column_stack(
            [faces[is_large].ravel(), np.roll(faces[is_large], -1, 1).ravel(), centroid_indices]
        )
        vertices = np.concatenate([vertices, centroids[is_large]])
        faces = flip_to_delaunay(vertices, np.concatenate([faces[~is_large], new_faces]))
    return Mesh(vertices, faces)


def flip_to_delaunay(vertices: Points, faces: Indices, boundary_vertex_count: int = 0) -> Indices:
    """Flip the edges whose opposite angles sum to more than π. Modifies and returns `faces`.

    No flip connects two of the first `boundary_vertex_count` vertices, since the surrounding mesh
    may already have that edge.
    """
    vertex_count = len(vertices)
    for _ in range(MAX_FLIP_ITERATIONS):
        connectivity = compute_connectivity(Mesh(vertices, faces))
        corners = faces.ravel().astype(np.int64)
        half_edges = np.flatnonzero(connectivity.edge_face_counts == 2)
        twins = connectivity.twins[half_edges]
        apexes = np.roll(corners.reshape(-1, 3), 1, axis=1).ravel()
        # A flip replaces the edge ab with cd.
        a, b, c, d = corners[half_edges], corners[twins], apexes[half_edges], apexes[twins]
        gains = -(_compute_cosines(vertices, c, a, b) + _compute_cosines(vertices, d, a, b))
        new_keys = np.minimum(c, d) * vertex_count + np.maximum(c, d)
        existing_keys = np.minimum(corners, apexes) * vertex_count + np.maximum(corners, apexes)
        flips = np.flatnonzero(
            (gains > MIN_FLIP_GAIN) & (np.maximum(c, d) >= boundary_vertex_count)
        )
        flips = flips[~np.isin(new_keys[flips], existing_keys)]
        if not len(flips):
            break
        flips = flips[np.unique(new_keys[flips], return_index=True)[1]]
        flips = flips[np.argsort(gains[flips], kind="stable")]
        # A flip is applied only if it has the highest gain at both of its faces.
        face_pairs = np.column_stack([half_edges, twins])[flips] // 3
        ranks, max_ranks = np.arange(len(flips))[:, None], np.zeros(len(faces), np.int64)
        np.maximum.at(max_ranks, face_pairs, ranks)
        is_selected = (max_ranks[face_pairs] == ranks).all(axis=1)
        new_faces = np.stack([c, a, d, d, b, c], axis=1)[flips[is_selected]]
        faces[face_pairs[is_selected]] = new_faces.reshape(-1, 2, 3)
    return faces


def _compute_cosines(vertices: Points, apex: Indices, a: Indices, b: Indices) -> Floats:
    """Compute the cosine of the angle at `apex` in each triangle (apex, a, b)."""
    to_a, to_b = (normalize_rows(vertices[end] - vertices[apex]) for end in (a, b))
    return np.einsum("ex,ex->e", to_a, to_b)
