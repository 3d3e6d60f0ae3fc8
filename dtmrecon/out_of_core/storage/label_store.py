"""Per-point results that are written by tile, and read back by input chunk or by tile."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dtmrecon.core.arrays import Indices
from dtmrecon.out_of_core.storage.record_store import Records, RecordStore
from dtmrecon.out_of_core.storage.stored_cloud import StoredCloud


@dataclass(frozen=True)
class PointLabelStore:
    """Records with a field `ids` of point ids. Each tile writes those of its points once."""

    cloud: StoredCloud
    name: str = "labels"

    @property
    def _store(self) -> RecordStore:
        return RecordStore(self.cloud.directory, self.name, self.cloud.chunk_count)

    def write(self, tile_index: int, records: Records) -> None:
        """Write a tile's records, keyed by the chunk that each point came from."""
        chunk_indices = np.searchsorted(self.cloud.chunk_offsets, records["ids"], side="right") - 1
        self._store.write(tile_index, records, chunk_indices)

    def read_chunk(self, chunk_index: int, tile_count: int) -> tuple[Indices, Records]:
        """Return the indices within a chunk of its labeled points, and their records."""
        shards = self._store.read(
            range(tile_count), np.arange(self.cloud.chunk_count) == chunk_index
        )
        chunk_records = np.concatenate([records for records, _ in shards])
        return chunk_records["ids"] - self.cloud.chunk_offsets[chunk_index], chunk_records

    def read_tile(self, tile_index: int) -> Records:
        """Return the records that a tile wrote."""
        ((records, _),) = self._store.read([tile_index], np.ones(self.cloud.chunk_count, bool))
        return records
