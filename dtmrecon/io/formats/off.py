"""Geomview's Object File Format (OFF), in three dimensions and as text.

Layout
------
    [ST][C][N]OFF                         the header keyword, optional
    NVertices NFaces [NEdges]
    x y z [nx ny nz] [r g b [a]] [s t]    NVertices lines
    Nv v[0] ... v[Nv-1] [colorspec]       NFaces lines, with zero-based vertex indices

The prefixes N, C and ST announce the normal, the color and the texture coordinates of each vertex.
A comment runs from "#" to the end of the line. NEdges, alpha, texture coordinates and face colors
are ignored, as are edges that some programs list after the faces.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh
from dtmrecon.io.files import make_count_mismatch_error, read_utf8_bytes
from dtmrecon.io.tables.table import (
    AXIS_COLUMNS,
    COLOR_COLUMNS,
    NORMAL_COLUMNS,
    Table,
    label_array_columns,
)
from dtmrecon.io.text.crs_comments import format_crs_comments, parse_crs_comments
from dtmrecon.io.text.formatting import write_text_rows
from dtmrecon.io.text.parsing import parse_rows

# Leading white space and comments, then the optional keyword; group 1 has its C and N prefixes.
# No separator is required after it, because ModelNet's files start like "OFF3 1 0".
KEYWORD_PATTERN = re.compile(rb"(?i)(?:\s|#.*+)*+(?:(?:ST)?(C?N?C?)OFF)?")


def read_off(path: Path) -> Table:
    """Read the vertices, with their normals and colors if present, and the polygons."""
    text = read_utf8_bytes(path)
    keyword_match = KEYWORD_PATTERN.match(text)
    assert keyword_match  # the pattern matches the empty string
    rows = parse_rows(text, byte_offset=keyword_match.end())
    if not len(rows) or rows.widths[0] not in (2, 3) or rows.is_word(rows.starts[:1]).any():
        raise InputError(
            "the file does not start with OFF and the vertex and face counts; "
            "export it as 3-D ASCII OFF, or as PLY"
        )
    vertex_count, face_count = (int(rows[:1].get_counts(index)[0]) for index in (0, 1))
    vertex_rows, face_rows = rows[1 : 1 + vertex_count], rows[1 + vertex_count :]
    if len(vertex_rows) < vertex_count:
        raise make_count_mismatch_error(vertex_count, len(vertex_rows), "vertices")
    # Rows after the faces must be edges: two vertex indices, optionally preceded by the count 2.
    edge_rows = face_rows[face_count:]
    has_count_prefix = (edge_rows.widths > 2) & (edge_rows.values[edge_rows.starts] == 2)
    if len(face_rows) < face_count or not (has_count_prefix | (edge_rows.widths == 2)).all():
        raise make_count_mismatch_error(face_count, len(face_rows), "faces")
    face_rows = face_rows[:face_count]

    prefix = (keyword_match[1] or b"").upper()
    column_names = AXIS_COLUMNS + NORMAL_COLUMNS * (b"N" in prefix)
    if b"C" in prefix and (vertex_rows.widths >= len(column_names) + 3).all():
        column_names += COLOR_COLUMNS
    columns = label_array_columns(column_names, vertex_rows.get_leading_numbers(len(column_names)))
    return Table(
        columns,
        faces=face_rows.get_lists(1, face_rows.get_counts(0)),
        crs=parse_crs_comments(text, "#"),
    )


def write_off(mesh: Mesh, file: BinaryIO) -> None:
    """Write OFF, or COFF with opaque colors. Normals are omitted: few readers support NOFF."""
    columns, keyword = list(mesh.vertices.T), "OFF"
    if mesh.colors is not None:
        columns += [*mesh.colors.T, np.broadcast_to(np.uint8(255), len(mesh.colors))]
        keyword = "COFF"
    file.write(f"{keyword}\n".encode() + format_crs_comments(mesh.crs, "#"))
    file.write(f"{len(mesh.vertices)} {len(mesh.faces)} 0\n".encode())
    write_text_rows(file, columns)
    write_text_rows(file, mesh.faces.T, prefix=b"3 ")
