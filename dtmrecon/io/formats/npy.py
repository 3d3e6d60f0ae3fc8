"""NumPy arrays: a table (n, columns), an organized cloud (height, width, columns), or records."""

from __future__ import annotations

import io
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.io.files import make_count_mismatch_error, read_buffer, translate_parser_errors
from dtmrecon.io.tables.table import (
    Table,
    is_numeric,
    iter_table_chunks,
    label_array_columns,
    list_attribute_names,
    make_default_column_names,
    reject_transposed_table,
)

MAX_HEADER_BYTES = 1 << 16


def read_npy(path: Path, chunk_size: int | None) -> Iterator[Table]:
    """Return an iterator over tables of `chunk_size` rows, or over one table if that is None."""
    return iter_table_chunks(_map_table(path), chunk_size)


def count_npy_points(path: Path) -> int:
    """Return the number of rows in the file."""
    return len(_map_table(path))


def _map_table(path: Path) -> Table:
    """Return the array as a table whose columns are views of the file's buffer."""
    data = read_buffer(path)
    with translate_parser_errors("NPY"):
        header = io.BytesIO(data[:MAX_HEADER_BYTES])
        is_version_1 = np.lib.format.read_magic(header) == (1, 0)
        shape, is_fortran_order, dtype = (
            np.lib.format.read_array_header_1_0(header)
            if is_version_1
            else np.lib.format.read_array_header_2_0(header)
        )
        if dtype.hasobject:
            raise InputError(
                "the array holds pickled objects, which are never loaded; save plain numbers"
            )
        width = shape[-1] if len(shape) > 1 and not dtype.names else 1
        item_count = (len(data) - header.tell()) // dtype.itemsize
        if item_count < math.prod(shape):
            raise make_count_mismatch_error(
                math.prod(shape) // width, item_count // width, "points"
            )
        array = np.ndarray(
            shape, dtype, data, header.tell(), order="F" if is_fortran_order else "C"
        )

    if dtype.names:
        return Table({name: array.reshape(-1)[name] for name in dtype.names})
    if not is_numeric(array) or not 1 <= array.ndim <= 3 or not array.size:
        raise InputError(
            f"the array has dtype {dtype} and shape {shape}; save numbers with shape (n, 3)"
        )
    reject_transposed_table(array.size // width, width)
    return Table(
        label_array_columns(make_default_column_names(width), array.reshape(-1, width)),
        has_column_names=False,
    )


def write_npy(chunks: Iterable[PointCloud], point_count: int, file: BinaryIO) -> list[str]:
    """Write only the coordinates, and return the names of all attributes as omitted."""
    for index, chunk in enumerate(chunks):
        if not index:
            header = np.lib.format.header_data_from_array_1_0(chunk.points)
            np.lib.format.write_array_header_1_0(
                file, header | {"shape": (point_count, chunk.points.shape[1])}
            )
        # NumPy's own writer bypasses the Python file object, and loses the errno of a failure.
        file.write(chunk.points.reshape(-1).data)
    return list_attribute_names(chunk)
