"""PLY input: point clouds, meshes and compressed Gaussian splats.

Layout
------
A file is a header that declares elements and their properties (see `header`), and a body with their
records (see `body`). Two elements are interpreted:

    vertex    each scalar property becomes a column; list properties are skipped
    face      the list property vertex_indices or vertex_index, or else the first list property, has
              the zero-based vertex indices of each polygon

A compressed splat file has the elements chunk, vertex and sh instead (see `compressed_splats`).
Comments that start with "crs" hold the coordinate reference system.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dtmrecon.core.errors import InputError
from dtmrecon.io.files import UTF16_BOMS, read_buffer, read_head, read_utf8_bytes
from dtmrecon.io.formats.ply import compressed_splats
from dtmrecon.io.formats.ply.body import read_ascii_body, read_ascii_element, read_binary_body
from dtmrecon.io.formats.ply.header import (
    PlyElement,
    find_element,
    find_last_nonempty_element,
    parse_ply_header,
)
from dtmrecon.io.tables.table import (
    Columns,
    RaggedArray,
    Table,
    deduplicate_names,
    iter_table_chunks,
)
from dtmrecon.io.text.crs_comments import parse_crs_comments
from dtmrecon.io.text.parsing import RowReader
from dtmrecon.runtime.parallel import split_range

logger = logging.getLogger(__name__)

FACE_INDEX_PROPERTIES = ("vertex_indices", "vertex_index")
COMPRESSED_SPLAT_ELEMENTS = ("vertex", "chunk", "sh")


def read_ply(path: Path, chunk_size: int | None) -> Iterator[Table]:
    """Read the vertices and the polygons.

    Parameters
    ----------
    chunk_size : the approximate row count of a table, or None for a single table. It may be set
        only for a file for which `count_ply_points` returns a count.
    """
    head = read_head(path)
    is_text = head.startswith(UTF16_BOMS) or re.search(rb"(?i)[\r\n][ \t]*format\s+ascii", head)
    if chunk_size and is_text and not _has_compressed_splats(parse_ply_header(head)[1]):
        yield from _stream_ascii_vertices(path, head, chunk_size)
        return
    data = read_utf8_bytes(path) if is_text else read_buffer(path)
    encoding, elements, body_offset = parse_ply_header(data)
    if (vertex_element := find_element(elements, "vertex")) is None:
        raise InputError("the file has no vertex element; export the points as vertices")
    if not (is_compressed := _has_compressed_splats(elements)):
        _require_coordinates(vertex_element)
    logger.debug(
        "PLY %s: %d vertices, compressed splats: %s", encoding, vertex_element.count, is_compressed
    )
    # Elements after the last one that is needed are not parsed, so they may be malformed.
    needed_names = COMPRESSED_SPLAT_ELEMENTS if is_compressed else ("vertex", "face")
    parsed_count = 1 + max(
        index for index, element in enumerate(elements) if element.name in needed_names
    )
    expect_end = not any(element.count for element in elements[parsed_count:])
    read_body = read_ascii_body if encoding == "ascii" else read_binary_body
    element_values = read_body(data, body_offset, elements[:parsed_count], expect_end)

    properties_by_element: dict[str, dict[str, Any]] = {}
    for element, values in zip(elements, element_values, strict=False):
        property_names = deduplicate_names(prop.name for prop in element.properties)
        properties_by_element.setdefault(
            element.name, dict(zip(property_names, values, strict=True))
        )

    def get_scalars(element_name: str) -> Columns:
        return {
            name: values
            for name, values in properties_by_element.get(element_name, {}).items()
            if not isinstance(values, RaggedArray)
        }

    file_crs = parse_crs_comments(data[:body_offset], "comment")
    if is_compressed:
        for rows in split_range(vertex_element.count, chunk_size) if chunk_size else [slice(None)]:
            columns = compressed_splats.decompress_splats(
                get_scalars("vertex"), get_scalars("chunk"), get_scalars("sh"), rows
            )
            yield Table(columns, crs=file_crs)
        return
    face_lists = {
        name.lower(): values
        for name, values in properties_by_element.get("face", {}).items()
        if isinstance(values, RaggedArray)
    }
    faces = next(
        (face_lists[name] for name in (*FACE_INDEX_PROPERTIES, *face_lists) if name in face_lists),
        None,
    )
    yield from iter_table_chunks(
        Table(get_scalars("vertex"), faces=faces, crs=file_crs), chunk_size
    )


def count_ply_points(path: Path) -> int | None:
    """Return the declared vertex count if the file can be read in chunks, and otherwise None.

    It can be if it is not UTF-16, and its only records are vertices without list properties or
    compressed splats.
    """
    head = read_head(path)
    if head.startswith(UTF16_BOMS) or not re.search(rb"(?i)\n[ \t]*end_header", head):
        return None
    elements = parse_ply_header(head)[1]
    auxiliary_names = ("chunk", "sh") if _has_compressed_splats(elements) else ()
    nonempty = [
        element for element in elements if element.count and element.name not in auxiliary_names
    ]
    is_flat = len(nonempty) == 1 and not any(prop.length_dtype for prop in nonempty[0].properties)
    return nonempty[0].count if is_flat and nonempty[0].name == "vertex" else None


def _stream_ascii_vertices(path: Path, head: bytes, chunk_size: int) -> Iterator[Table]:
    """Read an ASCII file that has only vertices, `chunk_size` lines at a time."""
    _, elements, body_offset = parse_ply_header(head)
    vertex_element, read_count = find_last_nonempty_element(elements), 0
    file_crs = parse_crs_comments(head[:body_offset], "comment")
    _require_coordinates(vertex_element)
    property_names = deduplicate_names(vertex_element.scalar_names)
    property_count = len(vertex_element.properties)
    reader = RowReader(path, read_all=False, skip_lines=len(head[:body_offset].splitlines()))
    while len(lines := reader.read_rows(chunk_size)):
        # A record may span several lines, so defer those after the last complete record.
        record_end_lines = np.flatnonzero(np.cumsum(lines.widths) % property_count == 0)
        if not len(record_end_lines):
            lines.require_widths(property_count)  # raises, with the line number
        lines, deferred_lines = lines.split_at(record_end_lines[-1] + 1)
        reader.push_back(deferred_lines)
        chunk_element = replace(vertex_element, count=int(lines.widths.sum()) // property_count)
        columns: list[Any] = read_ascii_element(lines, chunk_element)[0]
        read_count += chunk_element.count
        yield Table(dict(zip(property_names, columns, strict=True)), crs=file_crs)
    if read_count != vertex_element.count:
        raise vertex_element.make_count_error(read_count)


def _has_compressed_splats(elements: list[PlyElement]) -> bool:
    """Test whether the header declares compressed splats, and if so validate their counts."""
    vertex, chunk, sh = (find_element(elements, name) for name in COMPRESSED_SPLAT_ELEMENTS)
    if not (
        vertex
        and chunk
        and compressed_splats.has_compressed_splat_properties(
            vertex.scalar_names, chunk.scalar_names
        )
    ):
        return False
    compressed_splats.validate_element_counts(vertex.count, chunk.count, sh.count if sh else None)
    return True


def _require_coordinates(vertex_element: PlyElement) -> None:
    """Reject vertices that have no scalar property, or are packed in an unsupported layout."""
    names = vertex_element.scalar_names
    if not names or "packed_position" in names:
        raise InputError(
            f"the vertices have no x, y, z (scalar properties: {', '.join(names) or 'none'}); "
            "export the file uncompressed"
        )
