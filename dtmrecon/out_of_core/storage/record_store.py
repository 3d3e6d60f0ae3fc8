"""Structured arrays in a scratch directory, which can be read back by an integer key."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from dtmrecon.core.arrays import Indices, Mask
from dtmrecon.core.geometry import ATTRIBUTE_FILL_VALUES
from dtmrecon.io import open_atomic_output

Records: TypeAlias = NDArray[Any]  # a one-dimensional structured array
Value = TypeVar("Value")


def pack_records(columns: Mapping[str, Any]) -> Records:
    """Pack arrays of equal length into records, with a field for each column that is not None."""
    arrays = {name: column for name, column in columns.items() if column is not None}
    layout = [(name, column.dtype, column.shape[1:]) for name, column in arrays.items()]
    records = np.empty(len(next(iter(arrays.values()))), layout)
    for name, column in arrays.items():
        records[name] = column
    return records


def concatenate_records(groups: Sequence[Records]) -> Records:
    """Concatenate `groups`. A field that a group lacks is filled from `ATTRIBUTE_FILL_VALUES`."""
    layout = {name: group.dtype[name] for group in groups for name in group.dtype.names or ()}
    if all(group.dtype == groups[0].dtype for group in groups):
        return np.concatenate(groups)
    records, start = np.empty(sum(map(len, groups)), list(layout.items())), 0
    for group in groups:
        for name in layout:
            has_field = name in (group.dtype.names or ())
            records[name][start : start + len(group)] = (
                group[name] if has_field else ATTRIBUTE_FILL_VALUES[name]
            )
        start += len(group)
    return records


def get_record_field(records: Records, name: str) -> Any:
    """Return a field as a contiguous array, or None if `records` has no such field."""
    return np.ascontiguousarray(records[name]) if name in (records.dtype.names or ()) else None


def save_array(path: Path, array: NDArray[Any]) -> None:
    """Write an .npy file atomically, so that a task can be rerun after its worker has died."""
    with open_atomic_output(path) as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def store_object(directory: Path, name: str, value: Value) -> Callable[[], Value]:
    """Pickle `value`, and return a small picklable function that loads it.

    `directory` must be private to the run, since its files are unpickled.
    """
    with open_atomic_output(path := directory / f"{name}.pickle") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
    return partial(_load_object, path)


def _load_object(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


class RecordStore:
    """Records in numbered shards, each written by one task and sorted by a key below `key_count`.

    A shard is two files: its records, and the offset at which each key starts.
    """

    def __init__(self, directory: Path, name: str, key_count: int) -> None:
        self._path_stem, self._key_count = directory / name, key_count

    def write(self, shard_index: int, records: Records, keys: Indices) -> None:
        """Write or replace a shard. `keys` has one entry per record."""
        counts = np.bincount(keys, minlength=self._key_count)
        order = np.argsort(keys.astype(np.min_scalar_type(self._key_count)), kind="stable")
        save_array(self._get_path(shard_index), records.take(order))
        save_array(self._get_path(shard_index, "starts"), np.concatenate([[0], np.cumsum(counts)]))

    def read(
        self, shard_indices: Iterable[int], key_mask: Mask
    ) -> Iterable[tuple[Records, Indices]]:
        """Yield, for each shard, the records whose keys `key_mask` selects, and the key of each."""
        key_ranges = np.flatnonzero(np.diff(key_mask, prepend=False, append=False)).reshape(-1, 2)
        for shard_index in shard_indices:
            offsets, shard = (
                np.load(self._get_path(shard_index, "starts")),
                np.load(self._get_path(shard_index), "r"),
            )
            records = np.concatenate(
                [shard[:0], *(shard[start:stop] for start, stop in offsets[key_ranges])]
            )
            yield records, np.repeat(np.flatnonzero(key_mask), np.diff(offsets)[key_mask])

    def _get_path(self, shard_index: int, kind: str = "records") -> Path:
        return Path(f"{self._path_stem}-{shard_index}.{kind}.npy")
