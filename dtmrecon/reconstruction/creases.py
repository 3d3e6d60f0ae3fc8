"""Tangential smoothing of a contoured mesh, and recovery of the creases that the field rounded.

At a convex crease between flat faces the surface is the lowest of the samples' tangent planes, and
at a concave one the highest. Each vertex moves against its normal by the soft maximum or minimum

    Σ wᵢ hᵢ exp(± hᵢ / b) / Σ wᵢ exp(± hᵢ / b)

where hᵢ is its height above the tangent plane of sample i, wᵢ is that sample's weight, b is the
bevel radius, and the sign is positive at a convex crease. The connectivity does not change.
"""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.one_ring import average_one_ring, compute_vertex_normals, smooth_normals
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.runtime.jit import kernel
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors
from dtmrecon.spatial.planes import project_to_tangent_planes
from dtmrecon.spatial.vector3 import add_scaled, dot, get_vector, subtract_vectors

# Tangential smoothing removes the slivers that marching cubes leaves.
TANGENTIAL_SMOOTHING_ITERATIONS = 2
# The fraction of the distance to the one-ring's mean that a vertex moves. At 1 it would oscillate.
SMOOTHING_STEP = 0.7
# Enough samples for a few on each face of a corner.
CREASE_NEIGHBOR_COUNT = 14
# A sample is on a flat face if large patches have reduced its standard error below this fraction
# of the noise.
MAX_FLAT_ERROR_TO_NOISE_RATIO = 0.45
# Sharpening has its full strength at this variance of the normals, a bend of about 30 degrees.
FULL_CREASE_NORMAL_VARIANCE = 0.06
BEVEL_RADIUS_IN_SPACINGS = 0.2
# Only vertices within this distance of a sample move, and by no more than this distance.
MAX_DISPLACEMENT_IN_SPACINGS = 1.7
# The cosine between a sample's normal and the vertex normal is clamped to at least this, which
# bounds the height above a steep plane.
MIN_PLANE_COSINE = 0.6


def sharpen_creases(
    mesh: Mesh, samples: OrientedSamples, tree: KDTree
) -> tuple[Mesh, Indices, Floats]:
    """Smooth `mesh` tangentially, and move the vertices between flat faces onto the crease.

    Returns
    -------
    mesh : the same faces, with no vertex attributes
    nearest_indices : shape (vertex_count,), each vertex's nearest sample before sharpening
    distances : shape (vertex_count,), to that sample, in the input's units
    """
    vertices, faces = mesh.vertices, mesh.faces
    for _ in range(TANGENTIAL_SMOOTHING_ITERATIONS):
        normals = compute_vertex_normals(vertices, faces)
        laplacians = average_one_ring(vertices, faces) - vertices
        vertices = vertices + SMOOTHING_STEP * project_to_tangent_planes(laplacians, normals)
    directions = smooth_normals(normals, faces)
    is_flat = samples.standard_errors < MAX_FLAT_ERROR_TO_NOISE_RATIO * samples.noise
    nearest_indices = np.empty(len(directions), np.int32)
    distances, heights = np.zeros((2, len(directions)))

    def process_block(block: slice, neighbors: Neighbors) -> None:
        _compute_crease_heights(
            tree.points, samples.normals, samples.spacings, samples.standard_errors, is_flat,
            *neighbors, vertices[block], directions[block],
            heights[block], nearest_indices[block], distances[block],
        )  # fmt: skip

    map_neighbors(process_block, tree, vertices, CREASE_NEIGHBOR_COUNT, label="fitting the mesh")
    return Mesh(vertices - heights[:, None] * directions, faces), nearest_indices, distances


@kernel
def _compute_crease_heights(
    points: Points,
    normals: Points,
    spacings: Floats,
    standard_errors: Floats,
    is_flat: Mask,
    neighbor_indices: Indices,
    squared_distances: Floats,
    vertices: Points,
    directions: Points,
    heights: Floats,
    nearest_indices: Indices,
    distances: Floats,
) -> None:
    """Fill `heights`, `nearest_indices` and `distances`. Off a crease, `heights` is not written."""
    weights = np.empty(neighbor_indices.shape[1])
    for vertex in range(len(vertices)):
        x, direction, neighbors = (
            get_vector(vertices, vertex),
            get_vector(directions, vertex),
            neighbor_indices[vertex],
        )
        nearest_column = squared_distances[vertex].argmin()
        nearest_indices[vertex], distances[vertex] = (
            neighbors[nearest_column],
            math.sqrt(squared_distances[vertex, nearest_column]),
        )
        spacing, inverse_support = (
            spacings[neighbors[nearest_column]],
            1 / (1.0001 * squared_distances[vertex, 0] + 1e-300),
        )
        height_sum, weight_sum, flat_weight = 0.0, 1e-100, 0.0
        offset_sum = normal_sum = (0.0, 0.0, 0.0)
        for column, sample in enumerate(neighbors):
            n, offset = get_vector(normals, sample), subtract_vectors(x, get_vector(points, sample))
            weight = (
                (1 - squared_distances[vertex, column] * inverse_support) ** 2
                * spacing
                / standard_errors[sample]
            )
            # Samples on the opposite side of a thin wall get no weight.
            weight *= min(max(1.5 * dot(direction, n) + 0.5, 0.0), 1.0)
            weights[column], weight_sum = weight, weight_sum + weight
            height_sum, flat_weight = (
                height_sum + weight * dot(offset, n),
                flat_weight + weight * is_flat[sample],
            )
            offset_sum, normal_sum = (
                add_scaled(offset_sum, weight, offset),
                add_scaled(normal_sum, weight, n),
            )
        strength = (
            min(
                (1 - dot(normal_sum, normal_sum) / weight_sum**2) / FULL_CREASE_NORMAL_VARIANCE, 1.0
            )
            * (flat_weight / weight_sum) ** 2
        )
        if strength < 0.01 or distances[vertex] > MAX_DISPLACEMENT_IN_SPACINGS * spacing:
            continue
        # The crease is convex if positions and normals have a positive covariance.
        exponent_scale = (1 if dot(offset_sum, normal_sum) / weight_sum > height_sum else -1) / (
            BEVEL_RADIUS_IN_SPACINGS * spacing
        )
        height_sum, weight_sum = 0.0, 1e-100
        for column, sample in enumerate(neighbors):
            n = get_vector(normals, sample)
            height = dot(subtract_vectors(x, get_vector(points, sample)), n) / max(
                dot(n, direction), MIN_PLANE_COSINE
            )
            weight = weights[column] * math.exp(min(exponent_scale * height, 50.0))
            height_sum, weight_sum = height_sum + weight * height, weight_sum + weight
        heights[vertex] = strength * min(
            max(height_sum / weight_sum, -MAX_DISPLACEMENT_IN_SPACINGS * spacing),
            MAX_DISPLACEMENT_IN_SPACINGS * spacing,
        )
