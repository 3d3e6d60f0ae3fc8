"""The k-nearest-neighbor graph of surface samples, and local estimates on it.

Let rᵢ be the distance from sample pᵢ to the farthest of its k neighbors, which include pᵢ itself.
The disk of area π rᵢ² holds k − 1 other samples, so the sample spacing is √(π rᵢ² / (k − 1)). With
unit normals nᵢ, the mean curvature is the least-squares ratio

    Hᵢ = Σⱼ (pⱼ − pᵢ) · (nⱼ − nᵢ) / Σⱼ |pⱼ − pᵢ|²

over the aligned neighbors j, which are those with nᵢ · nⱼ > 0. This excludes the opposite side of a
thin wall. The disk areas and both sums are smoothed over the graph before they are divided.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.jit import kernel
from dtmrecon.runtime.parallel import DEFAULT_BLOCK_ROW_COUNT, map_rows
from dtmrecon.spatial.kdtree import KDTree, build_kdtree
from dtmrecon.spatial.neighbors import Neighbors, find_nearest_point, map_neighbors
from dtmrecon.spatial.vector3 import dot, get_vector, subtract_vectors

# The sample itself and about two rings around it. Random sampling rarely disconnects such a graph.
GRAPH_NEIGHBOR_COUNT = 12


class NeighborGraph:
    """The directed graph from each point of a tree to its GRAPH_NEIGHBOR_COUNT nearest points.

    All arrays that it takes and returns have one row per sample, in tree order.

    Attributes
    ----------
    neighbor_indices : shape (sample_count, k), including the sample itself; the farthest is first
    spacings : shape (sample_count,), the local sample spacing
    """

    def __init__(self, tree: KDTree) -> None:
        sample_count = len(tree.points)
        width = min(GRAPH_NEIGHBOR_COUNT, sample_count)
        self.neighbor_indices = np.empty((sample_count, width), np.int32)
        self._disk_areas = np.empty(sample_count)

        def store_block(block: slice, neighbors: Neighbors) -> None:
            self.neighbor_indices[block] = neighbors.indices
            self._disk_areas[block] = np.pi * neighbors.squared_distances[:, 0]

        map_neighbors(store_block, tree, tree.points, GRAPH_NEIGHBOR_COUNT)
        self.spacings = np.sqrt(self.smooth(self._disk_areas) / (GRAPH_NEIGHBOR_COUNT - 1))

    def smooth(
        self, values: Floats, iteration_count: int = 1, *, weights: Floats | None = None
    ) -> Floats:
        """Replace each sample's scalar value by its neighborhood mean, `iteration_count` times.

        With `weights`, the result is smooth(weights * values) / smooth(weights).
        """
        if weights is not None:
            return self.smooth(values * weights, iteration_count) / (
                self.smooth(weights, iteration_count) + 1e-300
            )
        for _ in range(iteration_count):
            values = average_over_neighbors(values, self.neighbor_indices)
        return values

    def find_mutual_neighbors(self) -> Indices:
        """Return `neighbor_indices` with each non-mutual neighbor replaced by the sample itself."""
        mutual_indices = np.empty_like(self.neighbor_indices)
        map_rows(
            lambda block: _filter_mutual_neighbors(
                self.neighbor_indices, block.start, mutual_indices[block]
            ),
            len(mutual_indices),
        )
        return mutual_indices

    def compute_aligned_fractions(self, normals: Points) -> Floats:
        """Compute the fraction of each sample's neighbors whose normal is within 90° of its own."""
        return self._compute_neighbor_sums(normals, normals)[0] / self.neighbor_indices.shape[1]

    def estimate_areas(self, normals: Points) -> Floats:
        """Estimate the surface area that each sample represents.

        Only aligned neighbors divide a disk's area, so each side of a thin wall gets its full area.
        """
        aligned_counts = self._compute_neighbor_sums(normals, normals)[0]
        return self._disk_areas / np.maximum(aligned_counts - 1, GRAPH_NEIGHBOR_COUNT / 3)

    def estimate_curvatures(self, points: Points, normals: Points) -> tuple[Floats, Floats]:
        """Estimate two curvatures per sample, in inverse units of length.

        Returns
        -------
        mean_curvatures : from the aligned neighbors; 1 / R on a sphere with outward normals
        normal_variations : the root mean square change of the normal per unit length
            It uses all neighbors, so it is also large on a thin wall.
        """
        _, squared_offsets, products, squared_changes = self._compute_neighbor_sums(points, normals)
        mean_curvatures = self.smooth(products, 2) / (self.smooth(squared_offsets, 2) + 1e-300)
        return mean_curvatures, np.sqrt(
            2 * np.pi * squared_changes / (self._disk_areas * GRAPH_NEIGHBOR_COUNT + 1e-300)
        )

    def _compute_neighbor_sums(self, points: Points, normals: Points) -> Floats:
        """Return the sums of `_sum_neighbor_differences`, shape (4, sample_count)."""
        sums = np.empty((4, len(points)))
        inputs = np.ascontiguousarray(points), np.ascontiguousarray(normals), self.neighbor_indices
        map_rows(
            lambda block: _sum_neighbor_differences(*inputs, block.start, block.stop, sums),
            len(points),
        )
        return sums


def compute_regional_quantiles(
    probes: Points,
    values: Floats,
    neighbor_count: int,
    target_tree: KDTree | None = None,
    quantile: float = 0.5,
) -> Floats:
    """Estimate a slowly varying quantity by a quantile filter over the nearest probes.

    Parameters
    ----------
    probes : shape (probe_count, dimension), the positions at which `values` were measured
    values : one value or one row per probe
    neighbor_count : the number of probes in each filter window
    target_tree : where to evaluate the result; by default at the probes
        Each point gets the result of its nearest probe.

    Returns
    -------
    quantiles : one entry per probe, or per point of `target_tree` in tree order
    """
    tree = build_kdtree(probes)
    values = values[tree.order]

    def select_quantiles(_: slice, neighbors: Neighbors) -> Floats:
        rank = int(neighbors.indices.shape[1] * quantile)
        return np.sort(values[neighbors.indices], axis=1)[:, rank]

    quantiles = np.concatenate(map_neighbors(select_quantiles, tree, tree.points, neighbor_count))
    if target_tree is None:
        return quantiles[np.argsort(tree.order)]
    return quantiles.take(find_nearest_point(tree, target_tree.points)[0], axis=0)


def average_over_neighbors(values: Floats, neighbor_indices: Indices) -> Floats:
    """Compute `values[neighbor_indices].mean(axis=1)` without the intermediate array."""
    means, values = np.empty(len(neighbor_indices)), np.ascontiguousarray(values, np.float64)
    map_rows(
        lambda block: _average_over_neighbors(values, neighbor_indices[block], means[block]),
        len(neighbor_indices),
        block_size=8 * DEFAULT_BLOCK_ROW_COUNT,
    )
    return means


@kernel
def _average_over_neighbors(values: Floats, neighbor_indices: Indices, means: Floats) -> None:
    for sample in range(len(neighbor_indices)):
        total = 0.0
        for column in range(neighbor_indices.shape[1]):
            total += values[np.uint32(neighbor_indices[sample, column])]
        means[sample] = total / neighbor_indices.shape[1]


@kernel
def _filter_mutual_neighbors(
    neighbor_indices: Indices, start: int, mutual_indices: Indices
) -> None:
    for sample in range(start, start + len(mutual_indices)):
        for column in range(neighbor_indices.shape[1]):
            neighbor, is_mutual = np.uint32(neighbor_indices[sample, column]), False
            for reverse_column in range(neighbor_indices.shape[1]):
                is_mutual |= neighbor_indices[neighbor, reverse_column] == sample
            mutual_indices[sample - start, column] = neighbor if is_mutual else sample


@kernel
def _sum_neighbor_differences(
    points: Points, normals: Points, neighbor_indices: Indices, start: int, stop: int, sums: Floats
) -> None:
    """Fill sums[:, start:stop] from each sample's differences dp and dn to its neighbors.

    The first three rows are over the aligned neighbors: their count, Σ |dp|² and Σ dp · dn. The
    fourth is Σ |dn|² over all neighbors.
    """
    for sample in range(start, stop):
        p, n = get_vector(points, sample), get_vector(normals, sample)
        count = dp_dp = dp_dn = dn_dn = 0.0
        for column in range(neighbor_indices.shape[1]):
            dp = subtract_vectors(get_vector(points, neighbor_indices[sample, column]), p)
            dn = subtract_vectors(get_vector(normals, neighbor_indices[sample, column]), n)
            is_aligned = dot(dn, dn) < 2
            count, dp_dp = count + is_aligned, dp_dp + is_aligned * dot(dp, dp)
            dp_dn, dn_dn = dp_dn + is_aligned * dot(dp, dn), dn_dn + dot(dn, dn)
        sums[0, sample], sums[1, sample] = count, dp_dp
        sums[2, sample], sums[3, sample] = dp_dn, dn_dn
