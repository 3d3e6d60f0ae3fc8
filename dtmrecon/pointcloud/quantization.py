"""Quantization of a discrete measure: each Poisson-disk cluster becomes one weighted point.

Mass moves only within its disk, so by the stability theorem the DTM changes by little. Scan lines,
repeated measurements and overlapping scans become uniform, and regions whose spacing exceeds the
disk radius are unchanged. The seeds are chosen by dart throwing.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.runtime.jit import kernel
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.connected_components import sum_by_label
from dtmrecon.spatial.kdtree import CHILD, START, STOP, KDTree, prune_kdtree
from dtmrecon.spatial.neighbor_graph import NeighborGraph
from dtmrecon.spatial.random_variates import generate_uniform_variates
from dtmrecon.spatial.vector3 import dot, get_vector, subtract_vectors

NO_NORMALS = np.empty((0, 3))
# Mean surface area per cluster, over the squared disk radius.
CLUSTER_AREA_IN_SQUARED_RADII = 1.6
# Seed candidates are shuffled within blocks of this many points, which fit in the CPU cache.
SHUFFLE_BLOCK_SIZE = 32_768


@dataclass(frozen=True, eq=False)
class WeightedPoints:
    """A discrete measure in tree order. Each point represents one or more input points."""

    tree: KDTree
    masses: Floats
    source_indices: Indices  # index of one of the represented input points
    ids: Indices  # id of that input point, which is the same in every tile

    @property
    def points(self) -> Points:
        return self.tree.points

    @cached_property
    def graph(self) -> NeighborGraph:
        return NeighborGraph(self.tree)

    def select(self, mask: Mask) -> WeightedPoints:
        """Select the points in `mask`. Returns `self` if that is all of them."""
        return self if mask.all() else self._build_subset(mask, self.masses[mask])

    def _build_subset(
        self, mask: Mask, masses: Floats, positions: Points | None = None
    ) -> WeightedPoints:
        tree, indices = prune_kdtree(self.tree, mask, positions)
        return WeightedPoints(tree, masses, self.source_indices[indices], self.ids[indices])

    def quantize(
        self, radii: Floats, normals: Points = NO_NORMALS
    ) -> tuple[WeightedPoints, Indices]:
        """Merge the points into clusters; see `assign_poisson_disk_seeds` for the parameters.

        Returns
        -------
        clusters : the centers of mass, or `self` if all `radii` are 0
        labels : shape (point_count,), the cluster index of each point
        """
        if not radii.any():
            return self, np.arange(len(radii))
        seeds = assign_poisson_disk_seeds(self.tree, self.ids, radii, normals)
        is_seed = seeds == np.arange(len(seeds))
        labels = (np.cumsum(is_seed) - 1)[seeds]
        masses = np.bincount(labels, self.masses)
        weighted_offsets = (self.points - self.points.take(seeds, axis=0)) * self.masses[:, None]
        centers = self.points[is_seed] + sum_by_label(labels, weighted_offsets) / masses[:, None]
        return self._build_subset(is_seed, masses, centers), labels

    def compute_areas(self) -> Floats:
        """Compute the surface area that each point represents, assuming a single layer."""
        return self.graph.spacings**2 * self.masses / self.graph.smooth(self.masses)


def assign_poisson_disk_seeds(
    tree: KDTree, ids: Indices, radii: Floats, normals: Points = NO_NORMALS
) -> Indices:
    """Choose Poisson-disk seeds among the points of `tree`, and assign each point to the nearest.

    The points are visited in random order. Each that lies in no earlier seed's disk becomes a seed.

    Parameters
    ----------
    ids : shape (point_count,), the point ids that determine the random order
    radii : shape (point_count,), the disk radii; a point of radius 0 is its own seed
    normals : shape (point_count, 3), optional
        If given, a disk excludes the points whose normals oppose that of its seed.

    Returns
    -------
    seeds : shape (point_count,), indices of points; a seed has its own index
    """
    seeds = np.where(radii > 0, -1, np.arange(len(ids)))

    def shuffle_candidates(block: slice) -> Indices:
        indices = block.start + np.flatnonzero(radii[block])
        return indices[np.argsort(generate_uniform_variates(ids[indices], "seeds"))]

    order = np.concatenate(map_rows(shuffle_candidates, len(ids), block_size=SHUFFLE_BLOCK_SIZE))
    _run_dart_throwing(
        tree.points, tree.nodes, tree.boxes, tree.depth, radii, normals, order, seeds
    )
    return seeds


@kernel
def _run_dart_throwing(
    points: Points,
    nodes: Indices,
    boxes: Floats,
    depth: int,
    radii: Floats,
    normals: Points,
    order: Indices,
    seeds: Indices,
) -> None:
    """Fill the entries of `seeds` that are -1, with one ball query per new seed."""
    stack, best_squared_distances = np.empty(depth + 2, np.int32), np.where(seeds < 0, np.inf, 0.0)
    for seed in order:
        if seeds[seed] >= 0:
            continue
        center, squared_radius = get_vector(points, seed), radii[seed] ** 2
        seeds[seed], best_squared_distances[seed], stack[0], stack_size = seed, 0.0, 0, 1
        while stack_size:
            stack_size -= 1
            node, squared_box_distance = stack[stack_size], 0.0
            for axis in range(3):
                squared_box_distance += (
                    max(boxes[node, 0, axis] - center[axis], center[axis] - boxes[node, 1, axis], 0)
                    ** 2
                )
            if squared_box_distance > squared_radius:
                continue
            if nodes[node, CHILD]:
                stack[stack_size], stack[stack_size + 1] = (
                    nodes[node, CHILD],
                    nodes[node, CHILD] + 1,
                )
                stack_size += 2
                continue
            for point in range(nodes[node, START], nodes[node, STOP]):
                offset = subtract_vectors(get_vector(points, point), center)
                squared_distance = dot(offset, offset)
                if squared_distance < min(squared_radius, best_squared_distances[point]) and (
                    len(normals) == 0
                    or dot(get_vector(normals, point), get_vector(normals, seed)) >= 0
                ):
                    seeds[point], best_squared_distances[point] = seed, squared_distance
