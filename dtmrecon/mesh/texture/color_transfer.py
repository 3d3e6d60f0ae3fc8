"""Transfer of colors from a point cloud or a fine mesh to query positions.

A cloud's colors are blended over the k nearest points with the weights (R² − d²)³, where d is a
point's distance and R is that of the farthest. The blend is continuous, since a point enters it
with zero weight. It is as sharp off the surface as on it, since a height above the surface adds the
same amount to R² and to each d².
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from dtmrecon.core.arrays import Colors, Floats, Indices, Points, compute_box_distances
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh, PointCloud
from dtmrecon.mesh.queries.barycentric import interpolate_corner_values
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.runtime.memory import require_memory
from dtmrecon.runtime.parallel import map_rows, split_range, stream_blocks
from dtmrecon.spatial.kdtree import KDTree, build_kdtree
from dtmrecon.spatial.neighbors import (
    Neighbors,
    choose_query_block_size,
    find_neighbors,
    map_neighbors,
)

# k. With the cubic weights, the blur is about half the spacing of the points.
COLOR_NEIGHBOR_COUNT = 6
# Added to each weight, so that equidistant neighbors get equal, nonzero weights.
MIN_BLEND_WEIGHT = 1e-9
# A point farther than this from every query belongs to another surface.
SPLAT_RADIUS_IN_QUERY_SPACINGS = 4.0
# The spacing of the queries is estimated from about this many of them.
SPACING_PROBE_COUNT = 2000
# Above this sum of splatted weights, a query has more points than its k nearest can represent.
DENSE_SPLAT_WEIGHT = 3.0
# The queries' k-d tree, their nearest points so far, and their splat sums.
BYTES_PER_COLOR_QUERY = 110


def blend_nearest_colors(tree: KDTree, colors: Colors, queries: Points) -> Colors:
    """Blend the colors of the points nearest to each query. `colors` is in the order of `tree`."""
    blends = map_neighbors(
        lambda _, neighbors: _blend_colors(neighbors.squared_distances, colors[neighbors.indices]),
        tree,
        queries,
        COLOR_NEIGHBOR_COUNT,
    )
    return np.concatenate([np.empty((0, 3)), *blends]).round().astype(np.uint8)


def transfer_cloud_colors(chunks: Iterable[PointCloud], queries: Points) -> Colors:
    """Compute a cloud's color at each query.

    Where the cloud is denser than the queries, a query takes the mean of the points around it,
    which prevents aliasing.

    Parameters
    ----------
    chunks : the cloud, iterated once; chunks without colors are skipped
    queries : shape (query_count, 3), an even sampling of a surface, such as its texels
    """
    if not len(queries):
        return np.empty((0, 3), np.uint8)
    require_memory(
        len(queries) * BYTES_PER_COLOR_QUERY, f"coloring {len(queries):,} texels", "lower --texture"
    )
    accumulator = _ColorAccumulator(queries)
    for chunk in chunks:
        if chunk.colors is not None and len(chunk):
            tree = build_kdtree(chunk.points)
            colors = chunk.colors[tree.order]
            accumulator.update_nearest(tree, colors)
            accumulator.splat_points(tree.points, colors)
    return accumulator.compute_colors()


def transfer_mesh_colors(mesh: Mesh, queries: Points) -> Colors:
    """Interpolate the vertex colors of `mesh` at its closest point to each query."""
    if mesh.colors is None or not len(mesh.faces):
        raise InputError("the mesh has no colored faces to bake into a texture; omit --texture")
    if not len(queries):
        return np.empty((0, 3), np.uint8)
    face_indices = find_closest_faces(mesh, queries)[1]
    colors = interpolate_corner_values(
        mesh.colors[mesh.faces], mesh.vertices[mesh.faces], face_indices, queries
    )
    return colors.round(out=colors).astype(np.uint8)


class _ColorAccumulator:
    """The state of each query after the chunks so far. Rows are in the order of `tree`."""

    def __init__(self, queries: Points) -> None:
        self.tree = build_kdtree(queries)
        query_count = len(queries)
        probes = np.ascontiguousarray(self.tree.points[:: 1 + query_count // SPACING_PROBE_COUNT])
        # On a square lattice, a node's fifth nearest node, counting itself, is one spacing away.
        self.spacing = float(
            np.median(
                find_neighbors(self.tree, probes, min(5, query_count)).squared_distances[:, 0]
            )
            ** 0.5
        )
        # Distances are stored in this unit, so that their squares stay within float32's range.
        self.length_unit = self.spacing or None
        self.nearest_squared_distances = np.full(
            (query_count, COLOR_NEIGHBOR_COUNT), np.inf, np.float32
        )
        self.nearest_colors = np.zeros((query_count, COLOR_NEIGHBOR_COUNT, 3), np.uint8)
        self.splat_sums = np.zeros((query_count, 4), np.float32)  # weighted RGB, and the weight
        self.point_count = 0

    def update_nearest(self, chunk_tree: KDTree, colors: Colors) -> None:
        """Merge a chunk's points into each query's sorted list of nearest points."""
        unit = self.length_unit = (
            self.length_unit or float(np.ptp(chunk_tree.boxes[0], axis=0).max()) or 1.0
        )

        def merge_block(block: slice) -> None:
            queries, squared_distances, nearest_colors = (
                self.tree.points[block],
                self.nearest_squared_distances[block],
                self.nearest_colors[block],
            )
            can_improve = (
                compute_box_distances(queries, chunk_tree.boxes[0]) / unit
            ) ** 2 < squared_distances[:, -1]
            if not can_improve.any():
                return
            neighbors = find_neighbors(
                chunk_tree, queries[can_improve], min(COLOR_NEIGHBOR_COUNT, len(colors))
            )
            merged = np.hstack(
                [squared_distances[can_improve], neighbors.squared_distances / unit**2]
            )
            selection = (
                np.arange(len(merged))[:, None],
                merged.argsort(kind="stable")[:, :COLOR_NEIGHBOR_COUNT],
            )
            squared_distances[can_improve], nearest_colors[can_improve] = (
                merged[selection],
                np.hstack([nearest_colors[can_improve], colors[neighbors.indices]])[selection],
            )

        map_rows(
            merge_block,
            len(self.splat_sums),
            block_size=choose_query_block_size(COLOR_NEIGHBOR_COUNT),
            label="Coloring texels",
        )
        self.point_count += len(colors)

    def splat_points(self, points: Points, colors: Colors) -> None:
        """Add each point's weighted color to the sums of its nearest queries."""
        if len(self.splat_sums) < COLOR_NEIGHBOR_COUNT or not self.spacing:
            return

        def compute_contributions(block: slice) -> tuple[Indices, Floats]:
            neighbors = find_neighbors(
                self.tree,
                points[block],
                COLOR_NEIGHBOR_COUNT,
                max_distance=SPLAT_RADIUS_IN_QUERY_SPACINGS * self.spacing,
            )
            is_in_range = neighbors.indices[:, 0] >= 0
            neighbors = Neighbors(
                neighbors.indices[is_in_range], neighbors.squared_distances[is_in_range]
            )
            values = np.pad(colors[block][is_in_range], ((0, 0), (0, 1)), constant_values=1)
            contributions = (
                _compute_weights(neighbors.squared_distances)[:, :, None] * values[:, None]
            )
            return neighbors.indices.ravel(), contributions.reshape(-1, 4).astype(np.float32)

        blocks = split_range(len(points), choose_query_block_size(COLOR_NEIGHBOR_COUNT))
        for query_indices, contributions in stream_blocks(
            compute_contributions, blocks, total=len(blocks)
        ):
            for channel_sums, channel_values in zip(
                self.splat_sums.T, contributions.T, strict=True
            ):
                np.add.at(channel_sums, query_indices, channel_values)

    def compute_colors(self) -> Colors:
        """Return the colors in the queries' original order.

        A color goes from the blend of the nearest points to the splatted mean as the splatted
        weight rises from `DENSE_SPLAT_WEIGHT` to twice that.
        """
        if not self.point_count:
            raise InputError("the cloud has no colors to bake into a texture; omit --texture")
        colors, valid_columns = (
            np.empty((len(self.splat_sums), 3), np.uint8),
            slice(self.point_count),
        )

        def compute_block(block: slice) -> None:
            blends = _blend_colors(
                self.nearest_squared_distances[block, valid_columns],
                self.nearest_colors[block, valid_columns],
            )
            sums, weights = self.splat_sums[block, :3], self.splat_sums[block, 3:]
            means, fractions = (
                sums / np.maximum(weights, DENSE_SPLAT_WEIGHT),
                (weights / DENSE_SPLAT_WEIGHT - 1).clip(0, 1),
            )
            colors[self.tree.order[block]] = (blends + fractions * (means - blends)).round()

        map_rows(
            compute_block, len(colors), block_size=choose_query_block_size(COLOR_NEIGHBOR_COUNT)
        )
        return colors


def _compute_weights(squared_distances: Floats) -> Floats:
    """Compute (R² − d²)³, scaled to 1 at each row's nearest neighbor."""
    differences = squared_distances.max(axis=1, keepdims=True) - squared_distances
    max_differences = differences.max(axis=1, keepdims=True)
    return (differences / np.where(max_differences > 0, max_differences, 1)) ** 3 + MIN_BLEND_WEIGHT


def _blend_colors(squared_distances: Floats, colors: Colors) -> Floats:
    weights = _compute_weights(squared_distances)
    return np.einsum("nk,nkc->nc", weights / weights.sum(axis=1, keepdims=True), colors)
