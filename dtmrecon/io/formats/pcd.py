"""Input of Point Cloud Data (PCD), the format of the Point Cloud Library.

Layout
------
An ASCII header has one entry per line:

    FIELDS x y z rgb       the field names (COLUMNS in older files); "_" is padding
    SIZE 4 4 4 4           the bytes per element of each field
    TYPE F F F U           I (signed), U (unsigned) or F (floating point)
    COUNT 1 1 1 1          the elements per field; 1 by default
    WIDTH, HEIGHT          the dimensions of an organized cloud
    VIEWPOINT tx ty tz qw qx qy qz
    POINTS n               WIDTH × HEIGHT by default
    DATA encoding          the last entry

The points follow in one of three encodings:

    ascii                  one point per line
    binary                 one packed little-endian record per point
    binary_compressed      the compressed and the uncompressed size as uint32, then an LZF stream of
                           the fields in sequence (x x x ... y y y ...); the COUNT elements of one
                           point stay adjacent

A 4-byte field rgb or rgba holds the bits 0xAARRGGBB, even if its TYPE is F.

An LZF stream is a sequence of tokens, each of which starts with a control byte c. If c < 32, c + 1
literal bytes follow. Otherwise the token is a back-reference into the output, with one more byte,
or two more if c ≥ 224.
"""

from __future__ import annotations

import logging
import re
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dtmrecon.core.arrays import MAX_COORDINATE
from dtmrecon.core.errors import InputError
from dtmrecon.io.files import (
    FileBuffer,
    make_count_mismatch_error,
    read_buffer,
    translate_parser_errors,
)
from dtmrecon.io.tables.table import (
    BLOCK_ROW_COUNT,
    COLOR_COLUMNS,
    Column,
    Columns,
    Table,
    cast_if_lossless,
    compute_even_chunk_size,
    deduplicate_names,
    flatten_columns,
    iter_row_blocks,
)
from dtmrecon.io.text.parsing import RowReader
from dtmrecon.runtime.memory import release_mapped_pages, write_to_memory_map

logger = logging.getLogger(__name__)

PADDING_FIELD = "_"
PACKED_COLOR_FIELDS = ("rgb", "rgba")
MAX_ELEMENTS_PER_POINT = 100_000

LZF_MAX_RATIO = 88  # a back-reference of 3 bytes expands to at most 264
LZF_WINDOW_BYTES = 8192  # the maximum distance of a back-reference
LZF_MAX_LITERAL_BYTES = 32
# A token's length, by its control byte: literal runs, short and long back-references.
LZF_TOKEN_BYTES = [*range(2, 2 + LZF_MAX_LITERAL_BYTES), *[2] * 192, *[3] * 32]
# The compressed bytes per call of the decompressor. They expand to at most 12 MB.
LZF_SEGMENT_BYTES = 1 << 17


def count_pcd_points(path: Path) -> int:
    """Return the point count that the header declares."""
    return _parse_record_layout(_parse_header(read_buffer(path))[0])[2]


def read_pcd(path: Path, chunk_size: int | None) -> Iterator[Table]:
    """Read the points, with the translation of VIEWPOINT as their viewpoint.

    A field with COUNT > 1 becomes the columns name_0, name_1 and so on.

    Parameters
    ----------
    chunk_size : the maximum row count of a table. With None, one table holds all rows.
    """
    data = read_buffer(path)
    header, encoding, data_offset = _parse_header(data)
    field_names, record_dtype, point_count = _parse_record_layout(header)
    logger.debug("PCD: %d points, DATA %s, FIELDS %s", point_count, encoding.decode(), field_names)
    row_count = compute_even_chunk_size(point_count, chunk_size)
    if encoding == b"ascii":
        reader = RowReader(
            path, read_all=chunk_size is None, skip_lines=len(data[:data_offset].splitlines())
        )
        chunks = _iter_ascii_chunks(
            reader,
            record_dtype,
            point_count,
            row_count if chunk_size else max(row_count, BLOCK_ROW_COUNT),
        )
    elif encoding == b"binary":
        chunks = iter_row_blocks(
            _read_binary_fields(data, data_offset, record_dtype, point_count), row_count
        )
    else:
        chunks = iter_row_blocks(
            _read_compressed_fields(
                data, data_offset, record_dtype, point_count, in_memory=chunk_size is None
            ),
            row_count,
        )
    for field_arrays in chunks:
        columns: list[tuple[str, Column]] = []
        for index, (name, values) in enumerate(zip(field_names, field_arrays, strict=True)):
            if (
                name.lower() in PACKED_COLOR_FIELDS
                and record_dtype[index].itemsize == 4
                and values.ndim == 1
            ):
                columns += _unpack_colors(values).items()
            elif name != PADDING_FIELD:
                columns.append((name, values))
        yield Table(flatten_columns(columns), viewpoints=_parse_viewpoint(header))


def _parse_header(data: FileBuffer) -> tuple[dict[str, list[str]], bytes, int]:
    """Return the values of each header entry, the encoding, and the byte offset of the points."""
    data_entry = re.search(
        rb"(?i)[\r\n]DATA[ \t]+(ascii|binary(?:_compressed)?)[ \t]*(\r\n?|\n|\Z)", data
    )
    if not data_entry:
        raise InputError("not a complete PCD file: the header has no DATA line; export it again")
    text = data[: data_entry.start()].decode("utf-8-sig", "replace")
    header = {
        tokens[0].upper(): tokens[1:] for tokens in map(str.split, text.splitlines()) if tokens
    }
    return header, data_entry[1].lower(), data_entry.end()


def _parse_viewpoint(header: dict[str, list[str]]) -> Column | None:
    """Return the translation of VIEWPOINT: the origin if it is absent, None if it is invalid."""
    try:
        position = np.array(header.get("VIEWPOINT", ["0"] * 3)[:3], float)
    except ValueError:
        return None
    return position if len(position) == 3 and (np.abs(position) < MAX_COORDINATE).all() else None


def _parse_record_layout(header: dict[str, list[str]]) -> tuple[list[str], np.dtype[Any], int]:
    """Return the field names, the structured dtype of one point, and the point count."""
    try:
        field_names = header.get("FIELDS") or header["COLUMNS"]
        element_counts = [int(token) for token in header.get("COUNT", ["1"] * len(field_names))]
        fields = zip(
            deduplicate_names(field_names),
            header["TYPE"],
            header["SIZE"],
            element_counts,
            strict=True,
        )
        dtype_kinds = {"F": "f", "I": "i", "U": "u"}
        record_dtype = np.dtype(
            [
                (name, f"<{dtype_kinds[kind.upper()]}{int(size)}", (count,) if count > 1 else ())
                for name, kind, size, count in fields
            ]
        )
        width, height = (int(header.get(key, "1")[0]) for key in ("WIDTH", "HEIGHT"))
        point_count = int(header["POINTS"][0]) if "POINTS" in header else width * height
        if (
            point_count < 0
            or min(element_counts) < 1
            or sum(element_counts) > MAX_ELEMENTS_PER_POINT
        ):
            raise ValueError
    except (LookupError, TypeError, ValueError):
        raise InputError(
            "the header needs FIELDS with a valid SIZE, TYPE and COUNT each, and POINTS; "
            "correct it or export the file again"
        ) from None
    return field_names, record_dtype, point_count


def _get_field_dtypes(record_dtype: np.dtype[Any]) -> list[np.dtype[Any]]:
    return [record_dtype[name] for name in record_dtype.names or ()]


def _iter_ascii_chunks(
    reader: RowReader, record_dtype: np.dtype[Any], point_count: int, chunk_size: int
) -> Iterator[list[Column]]:
    """Yield one array per field for each chunk. Floats stay float64, which keeps all digits."""
    column_offsets = np.cumsum(
        [0] + [dtype.shape[0] if dtype.shape else 1 for dtype in _get_field_dtypes(record_dtype)]
    )
    read_count = 0
    while len(rows := reader.read_rows(chunk_size)):
        read_count += len(rows)
        if read_count > point_count or (len(rows) < chunk_size and read_count < point_count):
            continue  # the file has too many or too few rows; only count them for the error
        rows.require_widths(column_offsets[-1])
        field_arrays = []
        for dtype, start, end in zip(
            _get_field_dtypes(record_dtype), column_offsets[:-1], column_offsets[1:], strict=True
        ):
            columns = [rows.get_numeric_column(index) for index in range(start, end)]
            values = np.column_stack(columns) if dtype.shape else columns[0]
            field_arrays.append(
                values if dtype.base.kind == "f" else cast_if_lossless(values, dtype.base)
            )
        yield field_arrays
    if read_count != point_count:
        raise make_count_mismatch_error(point_count, read_count, "points")


def _read_binary_fields(
    data: FileBuffer, offset: int, record_dtype: np.dtype[Any], point_count: int
) -> list[Column]:
    """Return one view of `data` per field."""
    if (available_count := (len(data) - offset) // record_dtype.itemsize) < point_count:
        raise make_count_mismatch_error(point_count, available_count, "points")
    records = np.frombuffer(data, record_dtype, point_count, offset)
    return [records[name] for name in record_dtype.names or ()]


def _read_compressed_fields(
    data: FileBuffer, offset: int, record_dtype: np.dtype[Any], point_count: int, *, in_memory: bool
) -> list[Column]:
    """Decompress binary_compressed data, and return one array per field.

    The fields are stored in sequence, so even the first chunk of points needs almost the entire
    stream. Unless `in_memory` is set, the output goes to a memory-mapped temporary file.
    """
    with translate_parser_errors("PCD"):
        compressed_size, uncompressed_size = struct.unpack_from("<II", data, offset)
        compressed = np.frombuffer(data, np.uint8, offset=offset + 8)[:compressed_size]
        if len(compressed) < compressed_size:
            raise make_count_mismatch_error(
                compressed_size, len(compressed), f"compressed bytes for {point_count} points"
            )
        if uncompressed_size != point_count * record_dtype.itemsize:
            raise make_count_mismatch_error(
                point_count, uncompressed_size // record_dtype.itemsize, "points"
            )
        if uncompressed_size > LZF_MAX_RATIO * compressed_size:
            raise ValueError(f"{compressed_size} compressed bytes cannot hold {point_count} points")
        segments = _decompress_lzf(
            compressed, uncompressed_size, compressed_size if in_memory else LZF_SEGMENT_BYTES
        )
        if in_memory or not uncompressed_size:
            uncompressed = next(segments, compressed[:0])
        else:
            uncompressed = write_to_memory_map(segments, np.uint8, Path(tempfile.gettempdir()))
        if len(uncompressed) != uncompressed_size:
            raise ValueError("the LZF stream is corrupt")
    field_offsets = np.cumsum(
        [0] + [point_count * dtype.itemsize for dtype in _get_field_dtypes(record_dtype)]
    )
    return [
        np.frombuffer(uncompressed, dtype, point_count, field_offset)
        for dtype, field_offset in zip(_get_field_dtypes(record_dtype), field_offsets, strict=False)
    ]


def _decompress_lzf(compressed: Column, max_size: int, segment_size: int) -> Iterator[Column]:
    """Decompress up to `max_size` bytes, from about `segment_size` input bytes at a time.

    The lzf library accepts only self-contained streams. Each segment therefore ends at a token
    boundary, and is prefixed with the last `LZF_WINDOW_BYTES` of output, encoded as literal runs,
    so that its back-references resolve.
    """
    import lzf

    offset, window = 0, b""
    while offset < len(compressed) and max_size:
        # The extra bytes complete a token that starts within `segment_size`.
        segment = compressed[offset : offset + segment_size + LZF_MAX_LITERAL_BYTES].tobytes()
        release_mapped_pages(compressed)
        end = len(segment) if offset + len(segment) == len(compressed) else 0
        while end < min(segment_size, len(segment)):
            end += LZF_TOKEN_BYTES[segment[end]]
        literal_runs = (
            window[start : start + LZF_MAX_LITERAL_BYTES]
            for start in range(0, len(window), LZF_MAX_LITERAL_BYTES)
        )
        prefix = b"".join(bytes([len(run) - 1]) + run for run in literal_runs)
        output = lzf.decompress(
            prefix + segment[:end], len(window) + min(max_size, LZF_MAX_RATIO * end)
        )
        if output is None:
            raise ValueError("the LZF stream is corrupt")
        yield np.frombuffer(output, np.uint8)[len(window) :]
        offset += end
        max_size -= len(output) - len(window)
        window = output[-LZF_WINDOW_BYTES:]


def _unpack_colors(packed: Column) -> Columns:
    """Split 0xAARRGGBB into red, green and blue columns.

    A float32 is reinterpreted as these bits. ASCII data is parsed as float64, and holds either the
    integer itself or the value of that float32.
    """
    packed = cast_if_lossless(packed, np.uint32) if packed.dtype == np.float64 else packed
    with np.errstate(over="ignore"):
        bits = packed.astype(np.float32).view(np.uint32) if packed.dtype.kind == "f" else packed
    shifts = zip(COLOR_COLUMNS, (16, 8, 0), strict=True)
    return {name: (bits >> shift).astype(np.uint8) for name, shift in shifts}
