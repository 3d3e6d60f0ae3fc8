"""A k-d partition of space into cells with equal point counts, and tiles that are its subtrees."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points, compute_box_distances
from dtmrecon.runtime.jit import kernel

# Each cell holds at least about this many points of the subsample, so that its size is stable.
SUBSAMPLE_POINTS_PER_CELL = 48


class SpacePartition(NamedTuple):
    """A complete binary tree. Node 1 is all of space, and node n has the children 2n and 2n + 1."""

    split_axes: Indices  # shape (cell_count,), for each internal node; entry 0 is unused
    boxes: Floats  # shape (2 * cell_count, 2, 3), each node's box [lower, upper)

    @property
    def cell_count(self) -> int:
        """The number of leaves. Cell c is node `cell_count` + c."""
        return len(self.split_axes)

    def locate_points(self, points: Points) -> Indices:
        """Return the index of the cell that contains each point."""
        cell_indices = np.empty(len(points), np.int32)
        _descend_to_cells(np.ascontiguousarray(points), self.split_axes, self.boxes, cell_indices)
        return cell_indices

    def select_cells_near(self, box: Floats, max_distances: Floats) -> Mask:
        """Mark the cells whose Chebyshev distance to `box` is within their `max_distances`."""
        lower, upper = self.boxes[self.cell_count :].transpose(1, 0, 2)
        return np.maximum(lower - box[1], box[0] - upper).max(axis=1) <= max_distances


class PartitionTile(NamedTuple):
    """A node of the partition that is processed as one task."""

    tile_index: int
    node: int
    box: Floats  # shape (2, 3); infinite at the outside of the partition
    estimated_bytes: float  # including the halo


def build_partition(subsample: Points) -> SpacePartition:
    """Split `subsample` recursively at the median of the axis with the widest interdecile range.

    With two columns in `subsample`, only x and y are split.
    """
    cell_count = 1 << max(1, (len(subsample) // SUBSAMPLE_POINTS_PER_CELL).bit_length() - 1)
    split_axes, boxes = np.zeros(cell_count, np.int64), np.empty((2 * cell_count, 2, 3))
    boxes[1], node_points = [[-np.inf], [np.inf]], {1: subsample}
    for node in range(1, cell_count):
        points = node_points.pop(node)
        quantiles = np.sort(points[:: 1 + len(points) // 256], axis=0)
        axis = split_axes[node] = np.argmax(
            quantiles[len(quantiles) * 9 // 10] - quantiles[len(quantiles) // 10]
        )
        order = np.argpartition(points[:, axis], middle := len(points) // 2)
        boxes[2 * node] = boxes[2 * node + 1] = boxes[node]
        boxes[2 * node, 1, axis] = boxes[2 * node + 1, 0, axis] = points[order[middle], axis]
        node_points[2 * node], node_points[2 * node + 1] = (
            points[order[:middle]],
            points[order[middle:]],
        )
    return SpacePartition(split_axes, boxes)


def choose_tiles(
    partition: SpacePartition,
    subsample: Points,
    costs: Floats,
    halo_widths: Floats,
    *,
    budget: float,
    hard_limit: float = 0.0,
    max_owned_count: float = np.inf,
    root_nodes: Iterable[int] = (1,),
) -> list[PartitionTile]:
    """Choose the largest nodes of `partition` that fit `budget`. A single cell may exceed it.

    Parameters
    ----------
    subsample : shape (point_count, 3)
    costs : shape (point_count,), the cost that each point represents, usually in bytes
    halo_widths : shape (point_count,); a point counts in every node within this distance
    budget : the largest total cost of a tile
    hard_limit : the same for a tile that is mostly halo, which a split would barely shrink
    max_owned_count : the most points of `subsample` inside a tile's box
    root_nodes : the nodes to cover with tiles
    """
    tiles: list[PartitionTile] = []

    def visit_node(node: int, point_indices: Indices) -> None:
        box = partition.boxes[node]
        distances = compute_box_distances(subsample[point_indices], box)
        point_indices, owned_indices = (
            point_indices[distances <= halo_widths[point_indices]],
            point_indices[distances == 0],
        )
        cost = float(costs[point_indices].sum())
        is_affordable = cost <= budget or 2 * costs[owned_indices].sum() < cost <= hard_limit
        if node >= partition.cell_count or (
            is_affordable and len(owned_indices) <= max_owned_count
        ):
            tiles.append(PartitionTile(len(tiles), node, box, cost))
        else:
            visit_node(2 * node, point_indices)
            visit_node(2 * node + 1, point_indices)

    for node in root_nodes:
        visit_node(node, np.arange(len(subsample)))
    return tiles


def is_owned_by(tile: PartitionTile, points: Points) -> Mask:
    """Test which points lie in the tile's half-open box. Each belongs to exactly one tile."""
    return ((points >= tile.box[0]) & (points < tile.box[1])).all(axis=1)


@kernel
def _descend_to_cells(
    points: Points, split_axes: Indices, boxes: Floats, cell_indices: Indices
) -> None:
    for point in range(len(points)):
        node = 1
        while node < len(split_axes):
            node = 2 * node + (
                points[point, split_axes[node]] >= boxes[2 * node, 1, split_axes[node]]
            )
        cell_indices[point] = node - len(split_axes)
