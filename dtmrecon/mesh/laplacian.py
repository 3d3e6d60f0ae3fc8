"""The cotangent Laplacian of a manifold mesh.

    (L f)ᵢ = Σⱼ ½ (cot αᵢⱼ + cot βᵢⱼ) (fᵢ − fⱼ)

where f is a function on the vertices, j runs over the neighbors of vertex i, and αᵢⱼ and βᵢⱼ are
the angles opposite the edge ij (Pinkall and Polthier, "Computing Discrete Minimal Surfaces and
Their Conjugates", 1993). Applied to the positions, L gives the mean curvature normal times twice
the vertex area.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.runtime.jit import kernel
from dtmrecon.spatial.vector3 import cross, dot, get_vector, subtract_vectors

# Keeps the weights positive at obtuse triangles, so that the linear systems stay definite.
MIN_COTANGENT = 0.05
# Keeps a sliver from dominating a linear system.
MAX_COTANGENT = 10.0


class CotangentLaplacian(NamedTuple):
    """The edge weights in CSR form. Each vertex has a row, with one entry per incident face."""

    row_offsets: Indices  # shape (vertex_count + 1,)
    column_indices: Indices  # the next vertex of the entry's face
    opposite_vertices: Indices  # the third vertex of the entry's face
    weights: Floats  # ½ (cot α + cot β) of the edge to the column's vertex
    vertex_areas: Floats  # a third of the area of the incident faces
    interior_mask: Mask  # False at a boundary vertex, whose row lacks one edge

    def build_weight_matrix(self) -> Any:
        """Build the symmetric `csr_array` of edge weights, shape (vertex_count, vertex_count)."""
        from scipy.sparse import csr_array

        matrix = csr_array(
            (self.weights, self.column_indices, self.row_offsets),
            shape=(len(self.vertex_areas),) * 2,
        )
        return matrix.maximum(matrix.T)  # a boundary edge is stored at one endpoint only

    def average_neighbors(self, values: Floats) -> Floats:
        """Average `values`, shape (vertex_count,), over each one-ring with uniform weights.

        Every vertex must have a face.
        """
        return np.add.reduceat(values[self.column_indices], self.row_offsets[:-1]) / np.diff(
            self.row_offsets
        )


def build_cotangent_laplacian(vertices: Points, faces: Indices) -> CotangentLaplacian:
    """Build the Laplacian, with the cotangents clamped to [`MIN_COTANGENT`, `MAX_COTANGENT`]."""
    vertex_count, entry_count = len(vertices), faces.size
    row_offsets = np.append(
        0, np.cumsum(np.bincount(faces.ravel(), minlength=vertex_count))
    ).astype(np.uint32)
    column_indices, opposite_vertices = np.empty((2, entry_count), np.uint32)
    laplacian = CotangentLaplacian(
        row_offsets,
        column_indices,
        opposite_vertices,
        np.empty(entry_count),
        np.zeros(vertex_count),
        np.ones(vertex_count, bool),
    )
    _assemble_laplacian(vertices, faces, *laplacian)
    return laplacian


@kernel
def _assemble_laplacian(
    vertices: Points,
    faces: Indices,
    row_offsets: Indices,
    columns: Indices,
    opposites: Indices,
    weights: Floats,
    vertex_areas: Floats,
    interior_mask: Mask,
) -> None:
    """Store both half-cotangents of each corner's edges, then add up the two of each edge."""
    cursors, opposite_weights = row_offsets.copy(), np.empty(len(weights))
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        u, v = (
            subtract_vectors(get_vector(vertices, b), get_vector(vertices, a)),
            subtract_vectors(get_vector(vertices, c), get_vector(vertices, a)),
        )
        double_area = math.sqrt(dot(cross(u, v), cross(u, v))) + 1e-300
        # The cotangent at each corner is its entry here divided by double_area.
        dots = (dot(u, v), dot(u, u) - dot(u, v), dot(v, v) - dot(u, v))
        for corner in range(3):
            vertex = faces[face, corner]
            entry, second, third = cursors[vertex], (corner + 1) % 3, (corner + 2) % 3
            columns[entry], opposites[entry] = faces[face, second], faces[face, third]
            weights[entry] = min(max(dots[third] / double_area, MIN_COTANGENT), MAX_COTANGENT) / 2
            opposite_weights[entry] = (
                min(max(dots[second] / double_area, MIN_COTANGENT), MAX_COTANGENT) / 2
            )
            vertex_areas[vertex] += double_area / 6
            cursors[vertex] += 1
    for vertex in range(len(vertex_areas)):
        for entry in range(row_offsets[vertex], row_offsets[vertex + 1]):
            has_twin = False
            for other in range(row_offsets[vertex], row_offsets[vertex + 1]):
                weights[entry] += opposite_weights[other] * (opposites[other] == columns[entry])
                has_twin |= opposites[other] == columns[entry]
            interior_mask[vertex] &= has_twin
