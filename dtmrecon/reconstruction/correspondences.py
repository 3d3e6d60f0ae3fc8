"""Sample-to-mesh correspondences: the face under each sample, and the sample's height above it.

A sample is matched to the nearest vertex whose normal agrees with its own, which selects the
correct side of a thin wall. It is then projected along that normal onto the incident faces.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.mesh.laplacian import CotangentLaplacian
from dtmrecon.runtime.jit import kernel
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors
from dtmrecon.spatial.vector3 import (
    add_scaled,
    cross,
    dot,
    get_vector,
    scale_vector,
    set_vector,
    subtract_vectors,
)

# Among this many nearest vertices, one lies on the sample's side of a thin wall.
CANDIDATE_VERTEX_COUNT = 4
# A sample may project outside its face, down to this barycentric coordinate.
MIN_BARYCENTRIC_COORDINATE = -0.5


class SampleCorrespondences(NamedTuple):
    """One row per sample. The row of a sample that lies over no face is all zeros."""

    vertex_indices: Indices  # shape (sample_count, 3), the corners of the face
    barycentric_coordinates: Points  # shape (sample_count, 3)
    heights: Floats  # signed, along the vertex normal, in the input's units


def find_correspondences(
    vertices: Points,
    vertex_normals: Points,
    laplacian: CotangentLaplacian,
    points: Points,
    point_normals: Points,
) -> SampleCorrespondences:
    """Project oriented `points` onto a mesh. `laplacian` supplies the faces around each vertex."""
    tree, point_count = build_kdtree(vertices), len(points)
    result = SampleCorrespondences(
        np.zeros((point_count, 3), np.uint32), np.zeros((point_count, 3)), np.zeros(point_count)
    )

    def project_block(block: slice, neighbors: Neighbors) -> None:
        _project_onto_faces(
            vertices, vertex_normals,
            laplacian.row_offsets, laplacian.column_indices, laplacian.opposite_vertices,
            points[block], point_normals[block],
            tree.order[neighbors.indices], neighbors.squared_distances,
            result.vertex_indices[block], result.barycentric_coordinates[block],
            result.heights[block],
        )  # fmt: skip

    map_neighbors(project_block, tree, points, CANDIDATE_VERTEX_COUNT)
    return result


@kernel
def _project_onto_faces(
    vertices: Points,
    vertex_normals: Points,
    row_offsets: Indices,
    column_indices: Indices,
    opposite_vertices: Indices,
    points: Points,
    point_normals: Points,
    candidates: Indices,
    squared_distances: Floats,
    corners: Indices,
    barycentrics: Points,
    heights: Floats,
) -> None:
    """Fill `corners`, `barycentrics` and `heights` from the face that best contains each point.

    a is the matched vertex and n its normal. The point p and the face's edges u and v are relative
    to a, and p projects to s u + t v.
    """
    for sample in range(len(points)):
        a, min_squared_distance, best_coordinate = -1, np.inf, MIN_BARYCENTRIC_COORDINATE
        for column in range(candidates.shape[1]):
            vertex = candidates[sample, column]
            if (
                squared_distances[sample, column] < min_squared_distance
                and dot(get_vector(vertex_normals, vertex), get_vector(point_normals, sample)) > 0
            ):
                a, min_squared_distance = vertex, squared_distances[sample, column]
        if a < 0:
            continue
        n, p = (
            get_vector(vertex_normals, a),
            subtract_vectors(get_vector(points, sample), get_vector(vertices, a)),
        )
        for entry in range(row_offsets[a], row_offsets[a + 1]):
            u = subtract_vectors(
                get_vector(vertices, column_indices[entry]), get_vector(vertices, a)
            )
            v = subtract_vectors(
                get_vector(vertices, opposite_vertices[entry]), get_vector(vertices, a)
            )
            double_area = dot(cross(u, v), n)
            if double_area <= 0:
                continue
            s, t = dot(cross(p, v), n) / double_area, dot(cross(u, p), n) / double_area
            if min(s, t, 1 - s - t) > best_coordinate:
                best_coordinate = min(s, t, 1 - s - t)
                corners[sample, 0], corners[sample, 1], corners[sample, 2] = (
                    a,
                    column_indices[entry],
                    opposite_vertices[entry],
                )
                set_vector(barycentrics, sample, (1 - s - t, s, t))
                heights[sample] = dot(subtract_vectors(p, add_scaled(scale_vector(s, u), t, v)), n)
