"""A smooth signed distance to the surface that oriented samples describe.

The field at x is a blend, f = (1 − t) f_local + t f_global, whose weight t rises from 0 near the
samples to 1 where a solid has none.

f_global is the distance to the level set w = ½ of the winding number (see `winding_field.py`).
f_local lies between the mean tangent plane and the algebraic sphere of the nearest samples
(Guennebaud and Gross, "Algebraic Point Set Surfaces", 2007):

    f_local = c + (h − c) max(1 − SPHERE_WEIGHT |x − p̄|² / V, −1)

Here p̄ and n̄ are the weighted means of the samples' positions pᵢ and normals nᵢ, V is the weighted
variance of the pᵢ, c = (x − p̄) · n̄, and h is the weighted mean of (x − pᵢ) · nᵢ. Sample i has the
weight (1 − |x − pᵢ|² / R²)² / eᵢ, where R is the distance to the farthest of them and eᵢ is its
standard error.

The field decides only the topology. It is deliberately blurred, so that no single sample can create
a handle, and the mesh is fitted to the samples afterward.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.reconstruction.implicit.winding_field import WindingField
from dtmrecon.runtime.jit import kernel
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbors import find_nearest_point, find_neighbors
from dtmrecon.spatial.vector3 import (
    add_scaled,
    dot,
    get_vector,
    normalize_vector,
    scale_vector,
    subtract_vectors,
)

# Enough samples to surround a query on both sides of a thin wall.
FIELD_NEIGHBOR_COUNT = 20
# Tangent planes alone would extend a thin wall indefinitely, and the sphere alone would puncture it
# at every random gap between samples.
SPHERE_WEIGHT = 0.7
# f_local holds this far tangentially past a smooth surface's samples. The distance is scaled by the
# coherence of the normals, so it is zero for a thin wall.
LOCAL_TANGENTIAL_RANGE_IN_SPACINGS = 1.3
# f_local holds this far along the normal. An exposed surface, which the winding number leaves
# outside, is therefore backed by a slab of this thickness.
LOCAL_NORMAL_RANGE_IN_SPACINGS = 4.0
# Past either range, the blend weight t rises from 0 to 1 over this distance.
BLEND_WIDTH_IN_SPACINGS = 0.7
# On an open component, t reaches 1 only where the normals have this variance, as at a thin edge.
FULL_BLEND_NORMAL_VARIANCE = 0.15
# Beyond this distance from the samples only f_global counts, so that all tiles agree on the field.
FAR_FIELD_DISTANCE_IN_SPACINGS = 6.0
# A wall that is too thin to have an interior gets this thickness on each side.
WALL_HALF_THICKNESS_IN_SPACINGS = 0.7


class FieldEvaluation(NamedTuple):
    """The field at some queries. Each array has shape (query_count,)."""

    values: Floats  # the signed distance, negative inside
    nearest_indices: Indices  # of the nearest sample
    distances: Floats  # to the nearest sample
    data_distances: Floats  # `distances`, or in the far field that to the nearest coarse sample
    spacings: Floats  # of the sample that `data_distances` refers to
    is_closed: Mask  # whether the surface there belongs to a closed component
    is_far_field: Mask  # whether the value comes from the winding number alone


class ImplicitField:
    """The signed field of one tile's samples.

    Parameters
    ----------
    samples : in the order of `tree`
    winding_field : that of `samples`, or of the coarse samples of the whole cloud

    Attributes
    ----------
    coarse_indices : shape (sample_count,), each sample's nearest sample of `winding_field`
    is_closed, is_solid : shape (sample_count,), as in `WindingField`
    """

    def __init__(self, samples: OrientedSamples, tree: KDTree, winding_field: WindingField) -> None:
        self.samples, self.tree, self.winding_field = samples, tree, winding_field
        self.coarse_indices, is_represented = winding_field.find_coarse_samples(tree)
        self.is_closed, self.is_solid = (
            is_represented & flags[self.coarse_indices]
            for flags in (winding_field.is_closed, winding_field.is_solid)
        )
        # The blend is measured in the larger of the fine and the coarse spacing.
        self._blend_units = np.maximum(
            samples.spacings, winding_field.spacings[self.coarse_indices]
        )
        thin_wall_weights = winding_field.thin_wall_weights[self.coarse_indices]
        self._wall_half_thicknesses = (
            WALL_HALF_THICKNESS_IN_SPACINGS * thin_wall_weights * samples.spacings
        )
        self._normal_ranges = (
            LOCAL_NORMAL_RANGE_IN_SPACINGS * (1 - thin_wall_weights)
            + WALL_HALF_THICKNESS_IN_SPACINGS * thin_wall_weights
        )

    def is_on_backing_slab(self, nearest_indices: Indices, distances: Floats) -> Mask:
        """Test whether points lie on the slab that backs an exposed surface.

        Each point is given by its nearest sample and its distance to it, in the input's units.
        """
        is_exposed = self.winding_field.is_exposed[self.coarse_indices[nearest_indices]]
        max_thickness = LOCAL_NORMAL_RANGE_IN_SPACINGS + 2 * BLEND_WIDTH_IN_SPACINGS
        return is_exposed & (distances < max_thickness * self._blend_units[nearest_indices])

    def __call__(self, queries: Points) -> FieldEvaluation:
        """Evaluate the field at the centers of octree nodes, in groups of eight siblings."""
        samples, winding_field = self.samples, self.winding_field

        # The local field, and the blend weight t.
        neighbors = find_neighbors(self.tree, queries, min(FIELD_NEIGHBOR_COUNT, len(samples.ids)))
        values, distances, tangential_distances, coherences = np.empty((4, len(queries)))
        nearest = np.empty(len(queries), np.int32)
        _evaluate_local_field(
            self.tree.points, samples.normals, samples.standard_errors, queries, *neighbors,
            values, nearest, distances, tangential_distances, coherences,
        )  # fmt: skip
        coarse_indices = self.coarse_indices[nearest]
        blend_units, spacings = self._blend_units[nearest], samples.spacings[nearest]
        excesses = np.maximum(
            tangential_distances / blend_units - LOCAL_TANGENTIAL_RANGE_IN_SPACINGS * coherences,
            np.abs(values) / blend_units - self._normal_ranges[nearest],
        )
        # Amid opposed normals, as in a bore, the centroid is near although no sample is.
        excesses = np.maximum(
            excesses,
            distances / blend_units
            - LOCAL_TANGENTIAL_RANGE_IN_SPACINGS
            - LOCAL_NORMAL_RANGE_IN_SPACINGS * coherences,
        )
        t = np.clip(excesses / BLEND_WIDTH_IN_SPACINGS, 0, 1)
        edge_weights = np.minimum((1 - coherences) / FULL_BLEND_NORMAL_VARIANCE, 1)
        t *= np.where(self.is_closed[nearest], 1, self.is_solid[nearest] * edge_weights)

        # In the far field of a closed component, only the coarse samples count.
        is_closed, is_far_field = self.is_closed[nearest], np.zeros(len(queries), bool)
        data_distances = distances.copy()
        far_indices = np.flatnonzero(distances > FAR_FIELD_DISTANCE_IN_SPACINGS * spacings)
        coarse_nearest, coarse_distances = find_nearest_point(
            winding_field.tree, queries[far_indices]
        )
        is_far = (
            np.minimum(coarse_distances, distances[far_indices])
            > FAR_FIELD_DISTANCE_IN_SPACINGS * winding_field.spacings[coarse_nearest]
        )
        is_far &= winding_field.is_closed[coarse_nearest]
        far_indices, coarse_nearest = far_indices[is_far], coarse_nearest[is_far]
        coarse_indices[far_indices] = coarse_nearest
        data_distances[far_indices] = coarse_distances[is_far]
        t[far_indices], is_closed[far_indices], is_far_field[far_indices] = 1, True, True
        spacings[far_indices] = blend_units[far_indices] = winding_field.spacings[coarse_nearest]

        # The blend with the global field.
        global_values = winding_field.estimate_signed_distances(queries, coarse_indices, t > 0)
        values = (1 - t) * values + t * np.clip(
            global_values, -data_distances - blend_units, data_distances + blend_units
        )

        # The union with the thickened thin walls.
        wall_indices = np.flatnonzero((self._wall_half_thicknesses[nearest] > 0) & ~is_far_field)
        wall_distances = _compute_wall_distances(
            self.tree.points,
            samples.normals,
            queries[wall_indices],
            neighbors.indices[wall_indices],
            neighbors.squared_distances[wall_indices],
            nearest[wall_indices],
        )
        values[wall_indices] = np.minimum(
            values[wall_indices],
            wall_distances - self._wall_half_thicknesses[nearest[wall_indices]],
        )
        return FieldEvaluation(
            values, nearest, distances, data_distances, spacings, is_closed, is_far_field
        )


@kernel
def _evaluate_local_field(
    points: Points,
    normals: Points,
    standard_errors: Floats,
    queries: Points,
    neighbor_indices: Indices,
    squared_distances: Floats,
    values: Floats,
    nearest_indices: Indices,
    distances: Floats,
    tangential_distances: Floats,
    coherences: Floats,
) -> None:
    """Evaluate f_local into `values`, and fill the other four output arrays after it.

    The tangential distance is the part of x − p̄ perpendicular to n̄, and the coherence is |n̄|².
    The farthest neighbor of each query is in column 0.
    """
    for query in range(len(queries)):
        x, inverse_support, nearest_column = (
            get_vector(queries, query),
            1 / (1.0001 * squared_distances[query, 0] + 1e-300),
            0,
        )
        height_sum = weight_sum = second_moment = 0.0
        mean_offset = mean_normal = (0.0, 0.0, 0.0)
        for column in range(neighbor_indices.shape[1]):
            sample, squared_distance = (
                neighbor_indices[query, column],
                squared_distances[query, column],
            )
            nearest_column = (
                column
                if squared_distance < squared_distances[query, nearest_column]
                else nearest_column
            )
            normal, offset = (
                get_vector(normals, sample),
                subtract_vectors(x, get_vector(points, sample)),
            )
            weight = (1 - squared_distance * inverse_support) ** 2 / standard_errors[sample]
            height_sum += weight * dot(offset, normal)
            second_moment += weight * squared_distance
            mean_offset, mean_normal = (
                add_scaled(mean_offset, weight, offset),
                add_scaled(mean_normal, weight, normal),
            )
            weight_sum += weight
        mean_offset, mean_normal = (
            scale_vector(1 / weight_sum, mean_offset),
            scale_vector(1 / weight_sum, mean_normal),
        )
        c, squared_offset = dot(mean_offset, mean_normal), dot(mean_offset, mean_offset)
        offset_ratio = squared_offset / (second_moment / weight_sum - squared_offset + 1e-300)
        values[query] = c + (height_sum / weight_sum - c) * max(
            1 - SPHERE_WEIGHT * offset_ratio, -1.0
        )
        nearest_indices[query], distances[query] = (
            neighbor_indices[query, nearest_column],
            math.sqrt(squared_distances[query, nearest_column]),
        )
        tangential_distances[query] = math.sqrt(
            max(squared_offset - dot(mean_offset, normalize_vector(mean_normal)) ** 2, 0.0)
        )
        coherences[query] = dot(mean_normal, mean_normal)


@kernel
def _compute_wall_distances(
    points: Points,
    normals: Points,
    queries: Points,
    neighbor_indices: Indices,
    squared_distances: Floats,
    nearest_indices: Indices,
) -> Floats:
    """Compute the distance to the disk through the neighbors, ignoring their orientation."""
    distances = np.empty(len(queries))
    for query in range(len(queries)):
        x, reference_normal, weight_sum = (
            get_vector(queries, query),
            get_vector(normals, nearest_indices[query]),
            0.0,
        )
        mean_offset = normal_sum = (0.0, 0.0, 0.0)
        for column, sample in enumerate(neighbor_indices[query]):
            weight = (
                1 - squared_distances[query, column] / (1.0001 * squared_distances[query, 0])
            ) ** 2
            mean_offset = add_scaled(
                mean_offset, weight, subtract_vectors(x, get_vector(points, sample))
            )
            normal_sum = add_scaled(
                normal_sum,
                weight * dot(reference_normal, get_vector(normals, sample)),
                get_vector(normals, sample),
            )
            weight_sum += weight
        mean_offset = scale_vector(1 / weight_sum, mean_offset)
        height = dot(mean_offset, normalize_vector(normal_sum))
        # Random sampling shifts the centroid tangentially, so that component is halved.
        distances[query] = math.sqrt(height**2 + (dot(mean_offset, mean_offset) - height**2) / 4)
    return distances
