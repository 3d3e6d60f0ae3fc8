"""STL, in its binary and ASCII forms.

Layout
------
A binary file is little-endian:

    uint8[80]         a header with no defined content
    uint32            the facet count
    then 50 bytes per facet:
    float32[3]        the normal
    float32[3][3]     the vertices, counterclockwise as seen from outside
    uint16            the attribute byte count

An ASCII file has "solid name", then `ASCII_FACET_TEMPLATE` for each facet, then "endsolid name".

STL has no connectivity, so the reader welds vertices that have equal coordinates, and numbers them
in order of first occurrence. It ignores the normals and the attribute byte counts.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dtmrecon.core.arrays import Floats, normalize_rows
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh
from dtmrecon.io.files import (
    PADDING_CHARACTERS,
    UTF16_BOMS,
    FileBuffer,
    make_count_mismatch_error,
    read_buffer,
    read_utf8_bytes,
)
from dtmrecon.io.tables.table import (
    AXIS_COLUMNS,
    Column,
    RaggedArray,
    Table,
    gather_rows,
    iter_row_blocks,
    label_array_columns,
)
from dtmrecon.io.text.formatting import format_rows, write_binary_records
from dtmrecon.io.text.parsing import extract_statements, parse_rows
from dtmrecon.spatial.duplicates import find_unique_rows

HEADER_BYTES = 80
FIRST_FACET_OFFSET = 84
FACET_DTYPE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
# Each %b is a vector of three numbers.
ASCII_FACET_TEMPLATE = (
    b"facet normal %b\nouter loop\nvertex %b\nvertex %b\nvertex %b\nendloop\nendfacet\n"
)


def read_stl(path: Path) -> Table:
    """Read a binary or ASCII file as welded vertices and triangles."""
    data = read_buffer(path)
    # Many binary headers start with "solid" too. Such a file is recognized by a zero byte, which
    # any facet count below 2²⁴ contains, or by a size that matches its facet count.
    is_ascii = data[:2] in UTF16_BOMS or (
        re.match(rb"(?i)\W*solid", data[:HEADER_BYTES])
        and b"\0" not in data[:FIRST_FACET_OFFSET]
        and len(data) != FIRST_FACET_OFFSET + _read_facet_count(data) * FACET_DTYPE.itemsize
    )
    return _weld_corners(
        _read_ascii_corners(read_utf8_bytes(path).lower())
        if is_ascii
        else _read_binary_corners(data)
    )


def write_stl(mesh: Mesh, file: BinaryIO, *, ascii: bool) -> None:
    """Write the triangles, each with its unit face normal, one block of faces at a time."""
    facet_count_bytes = len(mesh.faces).to_bytes(4, "little")
    file.write(b"solid mesh\n" if ascii else b"dtmrecon".ljust(HEADER_BYTES) + facet_count_bytes)
    for (faces,) in iter_row_blocks([mesh.faces]):
        a, b, c = gather_rows(mesh.vertices, faces.T.astype(np.int64))
        vectors = [normalize_rows(np.cross(b - a, c - a)), a, b, c]
        if ascii:
            file.write(
                format_rows(ASCII_FACET_TEMPLATE.replace(b"%b", b"%b %b %b"), np.hstack(vectors))
            )
        else:
            facet_values = np.hstack(vectors, dtype=np.float32)
            write_binary_records(file, [facet_values, np.zeros(len(faces), np.uint16)])
    if ascii:
        file.write(b"endsolid mesh\n")


def _read_facet_count(data: FileBuffer) -> int:
    return int.from_bytes(data[HEADER_BYTES:FIRST_FACET_OFFSET], "little")


def _read_binary_corners(data: FileBuffer) -> Column:
    """Read the facets' vertices, shape (3 * facet_count, 3). Trailing padding is allowed."""
    if len(data) < FIRST_FACET_OFFSET:
        raise InputError(f"{len(data)} bytes are too few for binary STL; copy or export it again")
    facet_count = _read_facet_count(data)
    available_count = (len(data) - FIRST_FACET_OFFSET) // FACET_DTYPE.itemsize
    trailing_bytes = data[FIRST_FACET_OFFSET + facet_count * FACET_DTYPE.itemsize :]
    if available_count < facet_count or (
        available_count > facet_count and trailing_bytes.strip(PADDING_CHARACTERS)
    ):
        raise make_count_mismatch_error(facet_count, available_count, "triangles")
    facets = np.frombuffer(data, FACET_DTYPE, facet_count, FIRST_FACET_OFFSET)
    return facets["corners"].reshape(-1, 3)


def _read_ascii_corners(text: bytes) -> Floats:
    """Read the facets' vertices, shape (3 * facet_count, 3), from lower-case text."""
    corners = parse_rows(extract_statements(text, b"vertex")).get_leading_numbers(3)
    if len(corners) % 3 or text.rfind(b"endsolid") < text.rfind(b"vertex"):
        raise InputError(
            f"truncated: the file ends after {len(corners) // 3} triangles; copy or export it again"
        )
    return corners


def _weld_corners(corners: Column) -> Table:
    """Convert a triangle soup to an indexed mesh."""
    first_indices, vertex_indices = find_unique_rows(corners)
    return Table(
        label_array_columns(AXIS_COLUMNS, corners[first_indices]),
        faces=RaggedArray.from_rows(vertex_indices.reshape(-1, 3)),
    )
