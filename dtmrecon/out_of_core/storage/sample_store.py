"""Oriented samples in a scratch directory, which can be read back by tile or by region."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dtmrecon.core.arrays import Floats, compute_box_distances
from dtmrecon.out_of_core.partition import PartitionTile, SpacePartition
from dtmrecon.out_of_core.storage.record_store import (
    Records,
    RecordStore,
    get_record_field,
    pack_records,
)
from dtmrecon.pointcloud.samples import OrientedSamples


@dataclass(frozen=True)
class SampleStore:
    """A handle to the samples that the tiles have written, small enough to send to every task."""

    directory: Path
    partition: SpacePartition
    tile_count: int
    max_spacings: Floats  # the largest sample spacing in each cell of the partition

    def write(self, tile: PartitionTile, samples: OrientedSamples) -> Floats:
        """Write a tile's samples, and return their largest spacing in each cell."""
        cell_indices, max_spacings = (
            self.partition.locate_points(samples.points),
            np.zeros(self.partition.cell_count),
        )
        self._store.write(tile.tile_index, pack_records(samples._asdict()), cell_indices)
        np.maximum.at(max_spacings, cell_indices, samples.spacings)
        return max_spacings

    def read_tile(self, tile: PartitionTile) -> OrientedSamples:
        """Read the samples that `tile` wrote."""
        ((records, _),) = self._store.read(
            [tile.tile_index], np.ones(self.partition.cell_count, bool)
        )
        return _unpack_samples(records)

    def read_with_halo(
        self, tile: PartitionTile, compute_halo_widths: Callable[[Floats], Floats]
    ) -> OrientedSamples:
        """Read the samples that lie within `compute_halo_widths(spacing)` of the tile's box."""
        cell_mask = self.partition.select_cells_near(
            tile.box, compute_halo_widths(self.max_spacings)
        )
        shards = (records for records, _ in self._store.read(range(self.tile_count), cell_mask))
        selections = [
            shard[
                compute_box_distances(shard["points"], tile.box)
                < compute_halo_widths(shard["spacings"])
            ]
            for shard in shards
        ]
        return _unpack_samples(np.concatenate(selections))

    @property
    def _store(self) -> RecordStore:
        return RecordStore(self.directory, "samples", self.partition.cell_count)


def _unpack_samples(records: Records) -> OrientedSamples:
    return OrientedSamples._make(
        get_record_field(records, name) for name in OrientedSamples._fields
    )
