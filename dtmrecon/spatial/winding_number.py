"""The generalized winding number of oriented samples: 1 inside a closed surface and 0 outside.

    w(x) = Σ μᵢ · (pᵢ − x) / (4π (|pᵢ − x|² + εᵢ²)^(3/2))

pᵢ is a sample's position, μᵢ its dipole (its area times its outward unit normal), and εᵢ a
softening length that removes the singularity at pᵢ. w varies smoothly across a gap in the samples,
so its level set w = ½ closes the gap. The sum uses the Barnes-Hut approximation: a distant tree
node acts as a single dipole.

References
----------
Barill, Dickson, Schmidt, Levin and Jacobson, "Fast Winding Numbers for Soups and Clouds", 2018.
"""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.kdtree import CHILD, START, STOP, KDTree
from dtmrecon.spatial.vector3 import Vector, add_scaled, dot, get_vector, scale_vector

Float32: TypeAlias = np.float32

# A node acts as a single source beyond this many of its radii.
FAR_FIELD_DISTANCE_IN_RADII = 2.0
QUERY_GROUPS_PER_BLOCK = 128
# ε in sample spacings: large enough that individual samples do not show in w.
SOFTENING_IN_SPACINGS = 0.7
# A sample is not on the boundary of a solid if |w − ½| exceeds this.
BOUNDARY_WINDING_TOLERANCE = 0.2
# A component bounds a solid unless more than this fraction of its area is off the boundary.
MAX_OFF_BOUNDARY_FRACTION = 0.55
# float32 values in the widest SIMD register.
FLOAT32_LANE_COUNT = 16
# Columns of a source: its position (0 to 2), ε², and its strength (4 to 6). The strength is a
# dipole, or for the adjoint a scalar charge in its first column.
SOFTENING, STRENGTH, SOURCE_SIZE = 3, 4, 7


class FastWindingNumber:
    """An evaluator of w for fixed sample positions and any dipoles.

    `dipoles` always has shape (sample_count, 3), in tree order. The `evaluate_*` methods return w,
    shape (query_count,), and its gradient, shape (query_count, 3).

    Parameters
    ----------
    tree : the k-d tree of the samples
    spacings : shape (sample_count,), the local sample spacing, in tree order
    """

    def __init__(self, tree: KDTree, spacings: Floats) -> None:
        softening_lengths = SOFTENING_IN_SPACINGS * spacings
        self._tree, self._origin = tree, tree.boxes[0].mean(axis=0)
        # In units of the cloud's extent, fifth powers of distances stay in the range of float32.
        self._length_unit = float(np.ptp(tree.boxes[0], axis=0).max() + softening_lengths.max())
        self._points = (tree.points - self._origin) / self._length_unit
        self._softening = (softening_lengths / self._length_unit) ** 2
        self._radii = np.linalg.norm(np.ptp(tree.boxes, axis=1), axis=1) / (2 * self._length_unit)
        self._leaf_ranges = _convert_offsets_to_ranges(tree.leaf_offsets)

    def evaluate_at_samples(self, dipoles: Points) -> tuple[Floats, Points]:
        """Evaluate w and its gradient at every sample."""
        return self._evaluate(self.build_sources(dipoles), self._points, self._leaf_ranges)

    def evaluate_at_indices(self, dipoles: Points, indices: Indices) -> tuple[Floats, Points]:
        """Evaluate w and its gradient at the samples with these ascending `indices`."""
        offsets = np.unique(np.searchsorted(indices, self._leaf_ranges))
        return self._evaluate(
            self.build_sources(dipoles), self._points[indices], _convert_offsets_to_ranges(offsets)
        )

    def evaluate_at_queries(
        self, sources: Floats, queries: Points, group_size: int = 1
    ) -> tuple[Floats, Points]:
        """Evaluate w and its gradient at arbitrary positions.

        Parameters
        ----------
        sources : the result of `build_sources`
        queries : shape (query_count, 3)
        group_size : this many consecutive queries share one tree traversal, and should be close
        """
        offsets = np.append(np.arange(0, len(queries), group_size), len(queries))
        return self._evaluate(
            sources,
            (queries - self._origin) / self._length_unit,
            _convert_offsets_to_ranges(offsets),
        )

    def apply_adjoint(self, residuals: Floats) -> Points:
        """Compute the gradient of Σ rᵢ w(pᵢ) with respect to each dipole, shape (sample_count, 3).

        `residuals` holds the rᵢ. This is the transpose of the linear map from dipoles to w(pᵢ).
        """
        sources = self.build_sources(np.outer(residuals, [1.0, 0.0, 0.0]))
        return self._sum_sources(sources, self._points, self._leaf_ranges, self._softening)[:, 1:]

    def build_sources(self, dipoles: Points) -> Floats:
        """Build the table of sources: one row per sample, then one per tree node."""
        sources = np.empty((len(dipoles) + len(self._radii), SOURCE_SIZE))
        dipoles, scale = np.ascontiguousarray(dipoles), 1 / (4 * np.pi * self._length_unit**2)
        _aggregate_sources(self._points, self._softening, dipoles, scale, self._tree.nodes, sources)
        return sources

    def _evaluate(self, sources: Floats, queries: Points, groups: Indices) -> tuple[Floats, Points]:
        sums = self._sum_sources(sources, queries, groups, np.empty(0))
        return sums[:, 0], sums[:, 1:] / self._length_unit

    def _sum_sources(
        self, sources: Floats, queries: Points, groups: Indices, query_softening: Floats
    ) -> Floats:
        sums, tree = np.zeros((len(queries), 4)), self._tree

        def sum_block(block: slice) -> None:
            _sum_query_groups(
                sources,
                tree.nodes,
                self._radii,
                tree.depth,
                queries,
                groups[block],
                query_softening,
                sums,
            )

        map_rows(sum_block, len(groups), block_size=QUERY_GROUPS_PER_BLOCK)
        return sums


def classify_solid_components(
    winding_offsets: Floats, is_one_sided: Mask, areas: Floats, component_labels: Indices
) -> Mask:
    """Decide for each component whether it bounds a solid, from a subset of its samples.

    Parameters
    ----------
    winding_offsets : shape (n,), w − ½ at the samples
    is_one_sided : shape (n,), False on a wall whose two sides are both sampled
        Such a wall counts as a boundary even if it is too thin for w to rise inside it.
    areas, component_labels : shape (n,)

    Returns
    -------
    is_solid : shape (component_count,)
    """
    is_off_boundary = is_one_sided & (np.abs(winding_offsets) > BOUNDARY_WINDING_TOLERANCE)
    return np.bincount(component_labels, areas * (is_off_boundary - MAX_OFF_BOUNDARY_FRACTION)) <= 0


def _convert_offsets_to_ranges(offsets: Indices) -> Indices:
    """Return the (start, stop) pairs of consecutive offsets."""
    return np.column_stack([offsets[:-1], offsets[1:]])


@kernel
def _aggregate_sources(
    points: Points,
    softening: Floats,
    dipoles: Points,
    scale: float,
    nodes: Indices,
    sources: Floats,
) -> None:
    """Fill `sources` bottom-up.

    A node has the summed strength of its children. Its position and ε² are their means, weighted
    by the magnitudes of the samples' strengths.
    """
    point_count = len(points)
    weights = np.empty(len(sources))
    for point in range(point_count):
        strength = scale_vector(scale, get_vector(dipoles, point))
        weights[point] = math.sqrt(dot(strength, strength) + 1e-100)
        _set_source(sources[point], get_vector(points, point), softening[point], strength)
    for node in range(len(nodes) - 1, -1, -1):
        start, stop = np.int64(nodes[node, START]), np.int64(nodes[node, STOP])
        if nodes[node, CHILD]:
            start, stop = point_count + nodes[node, CHILD], point_count + nodes[node, CHILD] + 2
        weight_sum = softening_sum = 0.0
        position_sum = strength = (0.0, 0.0, 0.0)
        for child in range(start, stop):
            source, weight = sources[child], weights[child]
            weight_sum, softening_sum = (
                weight_sum + weight,
                softening_sum + weight * source[SOFTENING],
            )
            position_sum = add_scaled(position_sum, weight, get_vector(sources, child))
            child_strength = source[STRENGTH], source[STRENGTH + 1], source[STRENGTH + 2]
            strength = add_scaled(strength, 1.0, child_strength)
        _set_source(
            sources[point_count + node],
            scale_vector(1 / weight_sum, position_sum),
            softening_sum / weight_sum,
            strength,
        )
        weights[point_count + node] = weight_sum


@kernel_helper
def _set_source(source: Floats, p: Vector, softening: float, strength: Vector) -> None:
    source[0], source[1], source[2], source[SOFTENING] = p[0], p[1], p[2], softening
    source[STRENGTH], source[STRENGTH + 1], source[STRENGTH + 2] = strength


@kernel
def _sum_query_groups(
    sources: Floats,
    nodes: Indices,
    radii: Floats,
    depth: int,
    queries: Points,
    groups: Indices,
    query_softening: Floats,
    sums: Floats,
) -> None:
    """Fill `sums` for each (start, stop) range of queries in `groups`, with one traversal each.

    If `query_softening` is empty, the sources are dipoles. Otherwise they are charges, and ε²
    belongs to the query, as the adjoint requires.
    """
    stack, box = np.empty(depth + 2, np.int32), np.empty((2, 3))
    interactions = np.empty((SOURCE_SIZE, 2048 + 16), np.float32)
    for group in range(len(groups)):
        start, stop = groups[group, 0], groups[group, 1]
        _fit_box(queries[start:stop], box)
        count = _build_interaction_list(sources, nodes, radii, box, stack, interactions)
        while count < 0:
            interactions = np.empty((SOURCE_SIZE, 2 * interactions.shape[1]), np.float32)
            count = _build_interaction_list(sources, nodes, radii, box, stack, interactions)
        for query in range(start, stop):
            x = np.float32(queries[query, 0] - box[0, 0])
            y = np.float32(queries[query, 1] - box[0, 1])
            z = np.float32(queries[query, 2] - box[0, 2])
            if len(query_softening):
                _sum_charges(
                    interactions, count, x, y, z, np.float32(query_softening[query]), sums[query]
                )
            else:
                _sum_dipoles(interactions, count, x, y, z, sums[query])


@kernel_helper
def _fit_box(points: Points, box: Floats) -> None:
    for axis in range(3):
        box[0, axis] = box[1, axis] = points[0, axis]
        for point in range(1, len(points)):
            box[0, axis] = min(box[0, axis], points[point, axis])
            box[1, axis] = max(box[1, axis], points[point, axis])


@kernel_helper
def _build_interaction_list(
    sources: Floats,
    nodes: Indices,
    radii: Floats,
    box: Floats,
    stack: Indices,
    interactions: Floats,
) -> int:
    """Copy the nodes far from `box` and the samples near it to the columns of `interactions`.

    Positions are relative to the lower corner of `box`, which preserves them in float32. Returns
    the padded column count, or -1 if `interactions` is too small.
    """
    point_count, count, top = len(sources) - len(nodes), 0, 1
    stack[0] = 0
    while top:
        top -= 1
        node, squared_distance = stack[top], 0.0
        for axis in range(3):
            center = sources[point_count + node, axis]
            squared_distance += max(box[0, axis] - center, center - box[1, axis], 0.0) ** 2
        start, stop = nodes[node, START], nodes[node, STOP]
        if squared_distance > (FAR_FIELD_DISTANCE_IN_RADII * radii[node]) ** 2:
            start, stop = point_count + node, point_count + node + 1
        elif nodes[node, CHILD]:
            stack[top], stack[top + 1] = nodes[node, CHILD], nodes[node, CHILD] + 1
            top += 2
            continue
        if count + stop - start + FLOAT32_LANE_COUNT > interactions.shape[1]:
            return -1
        for source in range(np.uint64(start), np.uint64(stop)):
            slot = np.uint64(count)
            for axis in range(3):
                interactions[axis, slot] = sources[source, axis] - box[0, axis]
            for field in range(SOFTENING, SOURCE_SIZE):
                interactions[field, slot] = sources[source, field]
            count += 1
    # Pad with sources of zero strength, so that the vectorized sums have no scalar remainder.
    while count % FLOAT32_LANE_COUNT:
        for field in range(SOURCE_SIZE):
            interactions[field, count] = field == SOFTENING
        count += 1
    return count


@kernel_helper
def _sum_dipoles(
    sources: Floats, count: int, x: Float32, y: Float32, z: Float32, output: Floats
) -> None:
    """Write w at (x, y, z) to output[0] and its gradient to output[1:]."""
    one, three = np.float32(1), np.float32(3)
    value = gx = gy = gz = np.float32(0)
    for i in range(np.uint64(count)):
        dx, dy, dz = sources[0, i] - x, sources[1, i] - y, sources[2, i] - z
        mx, my, mz = sources[STRENGTH, i], sources[STRENGTH + 1, i], sources[STRENGTH + 2, i]
        inverse_square = one / (dx * dx + dy * dy + dz * dz + sources[SOFTENING, i])
        inverse_cube = inverse_square * np.sqrt(inverse_square)
        contribution = (dx * mx + dy * my + dz * mz) * inverse_cube
        radial_factor = three * contribution * inverse_square
        value += contribution
        gx += radial_factor * dx - inverse_cube * mx
        gy += radial_factor * dy - inverse_cube * my
        gz += radial_factor * dz - inverse_cube * mz
    output[0], output[1], output[2], output[3] = value, gx, gy, gz


@kernel_helper
def _sum_charges(
    sources: Floats,
    count: int,
    x: Float32,
    y: Float32,
    z: Float32,
    softening: Float32,
    output: Floats,
) -> None:
    """Write the softened Coulomb field at (x, y, z) to output[1:]."""
    gx = gy = gz = np.float32(0)
    for i in range(np.uint64(count)):
        dx, dy, dz = x - sources[0, i], y - sources[1, i], z - sources[2, i]
        squared_distance = dx * dx + dy * dy + dz * dz + softening
        factor = sources[STRENGTH, i] / (squared_distance * np.sqrt(squared_distance))
        gx, gy, gz = gx + factor * dx, gy + factor * dy, gz + factor * dz
    output[1], output[2], output[3] = gx, gy, gz
