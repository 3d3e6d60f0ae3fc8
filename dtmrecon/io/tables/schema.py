"""Inference of a file's column names and data types, independently of its chunk size.

Chunks of a text file are parsed separately, so a column may be integer in one and float or text
in another. The schema sample is a small table that has every column of the file, in a type that
represents all chunks. It holds the first `LEADING_ROW_COUNT` rows and the rows with the indices
floor((i / s)²) for i = 0, 1, 2, ..., where s is `SAMPLE_DENSITY`. That is about s √n of n rows,
and does not require knowing n in advance.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from dtmrecon.core.arrays import Indices
from dtmrecon.core.errors import InputError
from dtmrecon.io.tables.table import (
    TEXT_DTYPE,
    Column,
    Table,
    convert_to_text,
    gather_rows,
    is_numeric,
)

# The sample starts with this many consecutive rows, in which a row counter can be recognized.
LEADING_ROW_COUNT = 1024
SAMPLE_DENSITY = 8


def build_schema_sample(tables: Iterable[Table]) -> Table:
    """Sample rows from all chunks of a file, in data types that represent every chunk."""
    samples, start = [], 0
    for table in tables:
        indices = _select_sample_indices(start, start + len(table)) - start
        sampled = {name: gather_rows(column, indices) for name, column in table.columns.items()}
        samples.append(replace(table, columns=sampled, verbatim_loaders={}))
        start += len(table)
    if not start:
        raise InputError("the file holds no points; export it again")
    columns, label_columns = {}, set()
    for name in dict.fromkeys(name for sample in samples for name in sample.columns):
        segments = [sample.get_column(name) for sample in samples]
        dtype = _find_common_dtype(segments)
        columns[name] = np.concatenate([_cast_column(segment, dtype) for segment in segments])
        # Only chunks in which the column has its final kind, numeric or text, decide on labels.
        same_kind = (
            sample
            for sample in samples
            if name in sample.columns
            and is_numeric(sample.columns[name]) == is_numeric(columns[name])
        )
        label_columns |= (
            {name} if all(name in sample.label_columns for sample in same_kind) else set()
        )
    # In reverse order, so that each column keeps its earliest error.
    parse_errors = {
        name: error for sample in reversed(samples) for name, error in sample.parse_errors.items()
    }
    return replace(
        samples[0],
        columns=columns,
        label_columns=frozenset(label_columns),
        parse_errors=parse_errors,
        faces=None,
    )


def cast_to_schema(table: Table, sample: Table) -> Table:
    """Return the chunk `table` with the columns and data types of the schema `sample`."""

    def load_column(name: str, dtype: np.dtype) -> Column:
        if dtype == TEXT_DTYPE and name in table.verbatim_loaders:
            return table.verbatim_loaders[name]()
        return _cast_column(table.get_column(name), dtype)

    return replace(
        table,
        columns={name: load_column(name, column.dtype) for name, column in sample.columns.items()},
    )


def _select_sample_indices(start: int, end: int) -> Indices:
    """Return the file's sampled row indices that lie in [start, end)."""
    i = np.arange(SAMPLE_DENSITY * math.isqrt(start), SAMPLE_DENSITY * (math.isqrt(end) + 1))
    indices = np.union1d(np.arange(LEADING_ROW_COUNT), i**2 // SAMPLE_DENSITY**2)
    return indices[(start <= indices) & (indices < end)]


def _find_common_dtype(segments: list[Column]) -> np.dtype:
    """Promote the segments' types, falling back to text if float64 would round an integer."""
    if len(dtypes := {segment.dtype for segment in segments}) == 1:
        return dtypes.pop()
    if not all(map(is_numeric, segments)):
        return TEXT_DTYPE
    dtype = np.result_type(*dtypes)
    integers = (segment for segment in segments if segment.dtype.kind in "iu")
    is_lossy = dtype.kind == "f" and any((np.abs(segment) >= 2**53).any() for segment in integers)
    return TEXT_DTYPE if is_lossy else dtype


def _cast_column(column: Column, dtype: np.dtype) -> Column:
    if column.dtype == dtype:
        return column
    return convert_to_text(column) if dtype == TEXT_DTYPE else column.astype(dtype)
