"""A point cloud on disk, sorted by partition cell, with a uniform random subsample in memory.

Each point has a random variate that depends only on its position. The subsample consists of the
points with the lowest variates, so it can be drawn in one pass over the input.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points, compute_box_distances
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import ATTRIBUTE_FILL_VALUES, PointCloud
from dtmrecon.io.tables.table import compute_column_bounds
from dtmrecon.out_of_core.executor import TaskExecutor
from dtmrecon.out_of_core.partition import PartitionTile, SpacePartition, build_partition
from dtmrecon.out_of_core.storage.record_store import (
    Records,
    RecordStore,
    concatenate_records,
    get_record_field,
    pack_records,
    save_array,
)
from dtmrecon.spatial.duplicates import merge_duplicates
from dtmrecon.spatial.hashing import hash_points

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredCloud:
    """A handle to the stored points, small enough to send to every task.

    A point's id is its index in the concatenated input chunks. Points are loaded in ascending order
    of id, with their weights divided by `mean_weight`.
    """

    directory: Path
    partition: SpacePartition
    chunk_offsets: Indices  # the first id of each chunk, and then the number of input points
    point_count: int  # the number of stored points, which excludes merged duplicates
    mean_weight: float
    bounds: Floats  # shape (2, 3), the bounding box
    subsample_cutoff: float  # the subsample holds the points with variates up to this

    @property
    def chunk_count(self) -> int:
        return len(self.chunk_offsets) - 1

    @property
    def store(self) -> RecordStore:
        """The points, with one shard per chunk, keyed by cell."""
        return RecordStore(self.directory, "points", self.partition.cell_count)

    def load_owned_points(self, tile: PartitionTile) -> tuple[PointCloud, Indices]:
        """Load the points in the tile's cells, and their ids."""
        subtree_height = self.partition.cell_count.bit_length() - tile.node.bit_length()
        cell_mask = (
            self.partition.cell_count + np.arange(self.partition.cell_count)
        ) >> subtree_height == tile.node
        return self._unpack_sorted(self._read_records(range(self.chunk_count), cell_mask))

    def load_with_halo(
        self, tile: PartitionTile, halo_widths: Floats
    ) -> tuple[PointCloud, Indices]:
        """Load the points of a tile and its halo, and their ids.

        `halo_widths`, shape (cell_count,), is how far from the tile each cell's points are needed.
        """
        cell_mask = self.partition.select_cells_near(tile.box, halo_widths)
        selections = [
            records[compute_box_distances(records["points"], tile.box) <= halo_widths[cell_indices]]
            for records, cell_indices in self.store.read(range(self.chunk_count), cell_mask)
        ]
        return self._unpack_sorted(concatenate_records(selections))

    def load_chunk(self, chunk_index: int) -> PointCloud:
        """Load the stored points of an input chunk."""
        return self._unpack_sorted(
            self._read_records([chunk_index], np.ones(self.partition.cell_count, bool))
        )[0]

    def load_cells(self, cell_mask: Mask) -> PointCloud:
        """Load the points of the cells that `cell_mask` selects."""
        return self._unpack_sorted(self._read_records(range(self.chunk_count), cell_mask))[0]

    def set_viewpoints(self, chunk_index: int, viewpoints: Points) -> tuple[bool, Points]:
        """Replace the viewpoints of a chunk's points.

        Parameters
        ----------
        viewpoints : one row per point of `load_chunk(chunk_index)`; NaN where unknown

        Returns
        -------
        has_viewpoints : whether any viewpoint is known
        subsample_viewpoints : the rows of `viewpoints` for the points in the subsample
        """
        ((records, cell_indices),) = self.store.read(
            [chunk_index], np.ones(self.partition.cell_count, bool)
        )
        columns = {name: records[name] for name in records.dtype.names or ()}
        order = np.argsort(records["ids"])
        has_viewpoints = not np.isnan(viewpoints).all()
        if has_viewpoints or "viewpoints" in columns:
            column = viewpoints[np.argsort(order)] if has_viewpoints else None
            self.store.write(
                chunk_index, pack_records({**columns, "viewpoints": column}), cell_indices
            )
        return has_viewpoints, viewpoints[
            _generate_variates(records[order]) <= self.subsample_cutoff
        ]

    def _read_records(self, chunk_indices: Iterable[int], cell_mask: Mask) -> Records:
        return concatenate_records(
            [records for records, _ in self.store.read(chunk_indices, cell_mask)]
        )

    def _unpack_sorted(self, records: Records) -> tuple[PointCloud, Indices]:
        records = records.take(np.argsort(records["ids"], kind="stable"))
        return _unpack_cloud(records, self.mean_weight), get_record_field(records, "ids")


def store_cloud(
    chunks: Iterable[PointCloud],
    directory: Path,
    execute: TaskExecutor,
    *,
    max_subsample_count: int,
    keep_duplicates: bool,
    split_xy_only: bool = False,
) -> tuple[StoredCloud, PointCloud]:
    """Write `chunks` to `directory`, and sort them into the cells of a partition.

    Parameters
    ----------
    max_subsample_count : the largest size of the subsample, from which the partition is built
    keep_duplicates : if false, duplicates within a chunk are merged
        That bounds the number of points at one position, which no partition could split.
    split_xy_only : split only along x and y, so that each cell is a vertical column

    Returns
    -------
    stored_cloud : the handle to the points on disk
    subsample : a uniform random subsample, in the input's order
    """
    chunk_offsets, chunk_bounds, reservoir, cutoff = [0], [], [], 1.0
    point_count, total_weight, headers = 0, 0.0, list[object]()
    for chunk_index, chunk in enumerate(chunks):
        records = _pack_chunk(chunk, chunk_offsets[-1], keep_duplicates)
        save_array(_get_unsorted_path(directory, chunk_index), records)
        chunk_offsets.append(chunk_offsets[-1] + len(chunk))
        chunk_bounds.append(compute_column_bounds(chunk.points))
        headers = headers or [chunk.header]
        point_count += len(records)
        total_weight += len(records) if chunk.weights is None else float(records["weights"].sum())
        reservoir.append(records[_generate_variates(records) <= cutoff])
        if sum(map(len, reservoir)) > max_subsample_count:
            reservoir, cutoff = _select_lowest_variates(
                concatenate_records(reservoir), max_subsample_count
            )
    if not total_weight:
        raise InputError("no point with a positive weight remains; check --crop and --weights")
    subsample = replace(
        _unpack_cloud(concatenate_records(reservoir), total_weight / point_count), header=headers[0]
    )
    partition = build_partition(subsample.points[:, : 2 if split_xy_only else 3])
    stored_cloud = StoredCloud(
        directory, partition, np.array(chunk_offsets), point_count, total_weight / point_count,
        compute_column_bounds(np.concatenate(chunk_bounds)), cutoff,
    )  # fmt: skip
    execute(partial(_sort_chunk, stored_cloud), range(len(chunk_bounds)), "sorting")
    logger.info(
        "Stored %d points on disk in %d cells, with a subsample of %d in memory",
        point_count,
        partition.cell_count,
        len(subsample),
    )
    return stored_cloud, subsample


def _pack_chunk(chunk: PointCloud, first_id: int, keep_duplicates: bool) -> Records:
    columns = {
        "ids": np.arange(first_id, first_id + len(chunk)),
        "points": chunk.points,
        "normals": None if chunk.normals is None else chunk.normals.astype(np.float32),
        "colors": None if chunk.colors is None else chunk.colors.astype(np.uint8),
        "viewpoints": chunk.viewpoints,
    }
    if keep_duplicates:
        return pack_records({**columns, "weights": chunk.weights})
    _, is_first_copy, weights = merge_duplicates(chunk)
    records = pack_records({**columns, "weights": weights})
    return records if is_first_copy.all() else records[is_first_copy]


def _unpack_cloud(records: Records, mean_weight: float) -> PointCloud:
    cloud = PointCloud(
        **{name: get_record_field(records, name) for name in ("points", *ATTRIBUTE_FILL_VALUES)}
    )
    return cloud if cloud.weights is None else replace(cloud, weights=cloud.weights / mean_weight)


def _generate_variates(records: Records) -> Floats:
    return hash_points(get_record_field(records, "points")) / 2.0**64


def _select_lowest_variates(records: Records, count: int) -> tuple[list[Records], float]:
    """Return the `count` records with the lowest variates, and the highest of those variates."""
    variates = _generate_variates(records)
    cutoff = float(np.partition(variates, count - 1)[count - 1])
    return [records[variates <= cutoff]], cutoff


def _get_unsorted_path(directory: Path, chunk_index: int) -> Path:
    return directory / f"unsorted-{chunk_index}.npy"


def _sort_chunk(cloud: StoredCloud, chunk_index: int) -> None:
    """Sort a chunk by cell. A rerun of the task finds no unsorted file, and does nothing."""
    if (path := _get_unsorted_path(cloud.directory, chunk_index)).exists():
        records = np.load(path)
        cloud.store.write(chunk_index, records, cloud.partition.locate_points(records["points"]))
        path.unlink()
