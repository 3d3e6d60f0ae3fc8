"""Serialization of columns as text lines or packed binary records.

In text, each number has the shortest representation that parses back to the same value.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import groupby
from typing import BinaryIO

import numpy as np

from dtmrecon.io.tables.table import Column, is_numeric, iter_row_blocks


def write_text_rows(
    file: BinaryIO, columns: Iterable[Column], *, separator: bytes = b" ", prefix: bytes = b""
) -> None:
    """Write one line per row of the 1D `columns`, starting each line with `prefix`."""
    for block in iter_row_blocks(list(columns)):
        # Adjacent columns of one dtype are formatted together.
        groups = [
            np.column_stack(list(group)) for _, group in groupby(block, lambda column: column.dtype)
        ]
        if len(groups) == 1 and is_numeric(groups[0]):
            file.write(
                format_rows(prefix + separator.join([b"%b"] * len(block)) + b"\n", groups[0])
            )
        else:
            lines = map(
                separator.join,
                zip(*(_format_lines(group, separator) for group in groups), strict=True),
            )
            file.write(prefix + (b"\n" + prefix).join(lines) + b"\n")


def format_rows(template: bytes, rows: Column) -> bytes:
    """Repeat `template` for each row, substituting a number for each %b.

    For speed, all numbers are formatted as one comma-separated list, whose commas are then
    replaced by the literal text of the template.

    Parameters
    ----------
    template : ASCII text with column_count placeholders
    rows : numeric, shape (row_count, column_count), with at least one row
    """
    prefix, *literals = template.split(b"%b")
    literals[-1] += prefix
    # A comma is overwritten in place, so a longer literal first gets a non-ASCII marker byte.
    markers = {
        literal: literal if len(literal) == 1 else bytes([128 + literals.index(literal)])
        for literal in literals
    }
    codes = np.frombuffer(_format_number_list(rows.reshape(-1)) + b",", np.uint8).copy()
    comma_offsets = np.flatnonzero(codes == ord(",")).reshape(rows.shape)
    codes[comma_offsets] = np.frombuffer(
        b"".join(markers[literal] for literal in literals), np.uint8
    )
    text = codes.tobytes()
    for literal, marker in markers.items():
        text = text if literal == marker else text.replace(marker, literal)
    return prefix + text.removesuffix(prefix)


def write_binary_records(file: BinaryIO, columns: Iterable[Column]) -> None:
    """Write one packed little-endian record per row of `columns`."""
    columns = list(columns)
    record_dtype = np.dtype(
        [("", column.dtype.newbyteorder("<"), column.shape[1:]) for column in columns]
    )
    for block in iter_row_blocks(columns):
        records = np.empty(len(block[0]), record_dtype)
        for name, column in zip(record_dtype.names or (), block, strict=True):
            records[name] = column
        file.write(records.data)


def quote_csv_cell(text: str) -> bytes:
    """Encode `text` as one CSV cell, escaped so that a spreadsheet does not evaluate it."""
    if re.match(r"\s*[-+=@]", text):
        text = "'" + text
    if re.search(r'[,;|"\s]|^[#%/]', text):
        text = '"' + text.replace('"', '""') + '"'
    return text.encode(errors="replace")


def _convert_to_strings(rows: Column) -> list[list[str]]:
    if rows.dtype.kind == "S":
        rows = np.strings.decode(rows, "utf-8", "replace")
    # The readers' variable-length StringDType cannot be cast to fixed-length `str`.
    return rows.tolist() if rows.dtype.kind == "T" else rows.astype(str).tolist()


def _format_lines(rows: Column, separator: bytes) -> list[bytes]:
    """Format each row of a 2D array, without a line ending."""
    if not is_numeric(rows):
        return [separator.join(map(quote_csv_cell, row)) for row in _convert_to_strings(rows)]
    return format_rows(separator.join([b"%b"] * rows.shape[1]) + b"\n", rows).split(b"\n")[:-1]


def _format_number_list(numbers: Column) -> bytes:
    """Join a 1D array of numbers with commas."""
    import orjson

    if not np.isfinite(numbers).all():  # JSON cannot represent NaN or infinity
        return b",".join(numbers.astype(bytes).tolist())
    native_dtype = numbers.dtype.newbyteorder("=")
    dtype = {"b": np.uint8, "f": np.float64}.get(numbers.dtype.kind, native_dtype)
    numbers = np.ascontiguousarray(numbers, np.float32 if numbers.dtype == np.float32 else dtype)
    return orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
