"""Uniform random sampling of the surface of a mesh."""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Points, normalize_rows
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh, PointCloud
from dtmrecon.runtime.memory import require_memory
from dtmrecon.runtime.parallel import map_rows

# Positions, normals, colors and the temporaries of their interpolation.
BYTES_PER_SAMPLE = 200
# The temporaries of this many faces stay in cache.
FACES_PER_BLOCK = 16_384


def compute_area_vectors(mesh: Mesh) -> Points:
    """Compute each face's unit normal times its area, shape (face_count, 3)."""
    area_vectors = np.empty(mesh.faces.shape)

    def process_block(block: slice) -> None:
        a, b, c = (mesh.vertices.take(corners, axis=0) for corners in mesh.faces[block].T)
        area_vectors[block] = 0.5 * np.cross(b - a, c - a)

    map_rows(process_block, len(area_vectors), block_size=FACES_PER_BLOCK)
    return area_vectors


def sample_by_area(mesh: Mesh, count: int, *, seed: int) -> PointCloud:
    """Sample `count` independent points, uniformly by area.

    Each point has its face's normal and, if the mesh has vertex colors, the interpolated color.
    """
    require_memory(count * BYTES_PER_SAMPLE, f"sampling {count:,} points", "lower --count")
    area_vectors = compute_area_vectors(mesh)
    areas = np.sqrt(np.einsum("fx,fx->f", area_vectors, area_vectors))
    if not areas.sum() > 0:
        raise InputError("the mesh has no triangle with a positive area, so it cannot be sampled")
    rng = np.random.default_rng(seed)
    face_indices = rng.choice(len(areas), count, p=areas / areas.sum())
    # Reflecting the upper half of the unit square gives uniform barycentric coordinates.
    weights = rng.random((count, 2))
    weights = np.where(weights.sum(axis=1, keepdims=True) > 1, 1 - weights, weights)
    faces = mesh.faces[face_indices]

    def interpolate_values(values: Points) -> Points:
        a, b, c = (values.take(faces[:, corner], axis=0) for corner in range(3))
        return a + weights[:, :1] * (b - a) + weights[:, 1:] * (c - a)

    colors = None
    if mesh.colors is not None:
        colors = interpolate_values(mesh.colors.astype(np.float64)).round().astype(np.uint8)
    return PointCloud(
        interpolate_values(mesh.vertices),
        normals=normalize_rows(area_vectors[face_indices]),
        colors=colors,
    )
