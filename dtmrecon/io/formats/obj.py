"""Wavefront OBJ. Textures and materials are written, but not read.

Layout
------
Each line is a statement that starts with a keyword. A trailing backslash continues the line.

    v x y z [r g b]        a geometric vertex; the color, from 0 to 1, is a common extension
    vt u v                 a texture vertex, with v = 0 at the bottom of the image
    vn i j k               a vertex normal
    f v[/[vt][/vn]] ...    a face, with one group of reference numbers per corner
    mtllib, usemtl         the material library, and the material of the faces that follow

Positive reference numbers count from 1. Negative ones are relative: −1 is the last vertex of that
kind before the statement. The reader uses only v, vn and f.

A textured mesh has two sidecar files: an MTL library with one material, and its map_Kd as a PNG.
"""

from __future__ import annotations

import re
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dtmrecon.core.arrays import Floats
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh
from dtmrecon.io.files import PathLike, open_atomic_output, read_utf8_bytes
from dtmrecon.io.formats.image import encode_png
from dtmrecon.io.tables.table import (
    AXIS_COLUMNS,
    COLOR_COLUMNS,
    NORMAL_COLUMNS,
    Column,
    RaggedArray,
    Table,
    concatenate_ranges,
    iter_row_blocks,
    label_array_columns,
)
from dtmrecon.io.text.crs_comments import format_crs_comments, parse_crs_comments
from dtmrecon.io.text.formatting import format_rows, write_text_rows
from dtmrecon.io.text.parsing import NEWLINE, SPACE, ParsedRows, extract_statements, parse_rows

SLASH = ord("/")
# Each 8-bit value in [0, 1], rounded up to six decimals so that readers that truncate recover it.
NORMALIZED_COLOR_VALUES = np.ceil(np.arange(256) / 255 * 1e6) / 1e6
# Kd is 1 because readers multiply the image by it. Ks is 0 because scanned colors already contain
# their specular highlights.
MTL_TEMPLATE = "newmtl texture\nKa 1 1 1\nKd 1 1 1\nKs 0 0 0\nillum 1\nmap_Kd {image}\n"


def read_obj(path: Path) -> Table:
    """Read the vertices and the polygons.

    Colors are read if every vertex has one, and normals if no vertex has two different ones.
    """
    text = re.sub(rb"\\\n", b" ", read_utf8_bytes(path))
    vertex_rows, normal_rows = (
        parse_rows(extract_statements(text, keyword)) for keyword in (b"v", b"vn")
    )
    if not len(vertex_rows):
        raise InputError("the file has no vertices: no line starts with 'v'; check its suffix")
    column_names = AXIS_COLUMNS + COLOR_COLUMNS * bool((vertex_rows.widths >= 6).all())
    columns = label_array_columns(column_names, vertex_rows.get_leading_numbers(len(column_names)))

    face_statements = extract_statements(text, b"f")
    faces = _resolve_references(_parse_references(face_statements, 0), vertex_rows)
    if len(normal_rows):
        normal_indices = _resolve_references(_parse_references(face_statements, 2), normal_rows)
        normals = _assign_vertex_normals(
            normal_rows.get_leading_numbers(3), normal_indices.items, faces.items, len(vertex_rows)
        )
        columns |= {} if normals is None else label_array_columns(NORMAL_COLUMNS, normals)
    return Table(columns, faces=faces, crs=parse_crs_comments(text, "#"))


def write_obj(mesh: Mesh, file: BinaryIO, path: PathLike) -> None:
    """Write a mesh to `file`, and its texture, if any, to `get_sidecar_paths(path)`.

    Parameters
    ----------
    file : a temporary file, which the caller renames to `path` on success
    """
    file.write(format_crs_comments(mesh.crs, "#"))
    if mesh.texture is None:
        _write_geometry(mesh, file)
        return
    library_path, image_path = get_sidecar_paths(path)
    file.write(f"mtllib {library_path.name}\n".encode())
    _write_geometry(mesh, file)
    sidecar_contents = {
        library_path: MTL_TEMPLATE.format(image=image_path.name).encode(),
        image_path: encode_png(mesh.texture.image),
    }
    # Flush all three files before any is renamed, so that a write error replaces none of them.
    file.flush()
    with ExitStack() as stack:
        for sidecar_path, data in sidecar_contents.items():
            sidecar_file = stack.enter_context(open_atomic_output(sidecar_path))
            sidecar_file.write(data)
            sidecar_file.flush()


def get_sidecar_paths(path: PathLike) -> list[Path]:
    """Return the paths of a textured OBJ's material library and image."""
    path = Path(path)
    # Readers end a file name at a space or "#", and parse a leading hyphen as an option.
    stem = re.sub(r"^-|[^\w.-]", "_", path.stem)
    return [path.with_name(f"{stem}.mtl"), path.with_name(f"{stem}.texture.png")]


def _write_geometry(mesh: Mesh, file: BinaryIO) -> None:
    """Write the v, vt, vn and f statements."""
    texture = mesh.texture
    attributes: list[Column] = [mesh.vertices]
    # A textured mesh omits its vertex colors, since some viewers multiply the two.
    attributes += [mesh.colors] if mesh.colors is not None and texture is None else []
    for vertices, *colors in iter_row_blocks(attributes):
        write_text_rows(
            file,
            [*vertices.T, *(NORMALIZED_COLOR_VALUES[colors[0]].T if colors else ())],
            prefix=b"v ",
        )
    index_arrays, corner_format = [mesh.faces], b"%b"
    if texture is not None:
        u, v = texture.uv.T
        # Texture.uv has v = 0 at the top of the image, and OBJ at the bottom.
        write_text_rows(file, np.array([u, 1 - v], np.float32), prefix=b"vt ")
        file.write(b"usemtl texture\n")
        index_arrays, corner_format = [mesh.faces, texture.corners], b"%b/%b"
    if mesh.normals is not None:
        write_text_rows(file, mesh.normals.T, prefix=b"vn ")
        index_arrays.append(mesh.faces)
        corner_format += b"//%b" if texture is None else b"/%b"
    face_format = b"f %b %b %b\n" % (corner_format, corner_format, corner_format)
    for block in iter_row_blocks(index_arrays):
        references = np.stack(block, axis=2, dtype=np.int64).reshape(len(block[0]), -1) + 1
        file.write(format_rows(face_format, references))


def _parse_references(face_statements: bytes, field_index: int) -> ParsedRows:
    """Parse one field of each corner's v/vt/vn, giving one row per face.

    `field_index` is 0 for v, 1 for vt and 2 for vn. All other bytes are replaced with spaces.
    """
    characters = np.frombuffer(face_statements, np.uint8)
    slash_counts = np.cumsum(characters == SLASH, dtype=np.uint32)
    # A byte's field index is the number of slashes since the last white space.
    field_indices = slash_counts - np.maximum.accumulate(slash_counts * (characters <= SPACE))
    keep_mask = ((field_indices == field_index) & (characters != SLASH)) | (characters == NEWLINE)
    return parse_rows(np.where(keep_mask, characters, np.uint8(SPACE)).tobytes())


def _resolve_references(face_rows: ParsedRows, target_rows: ParsedRows) -> RaggedArray:
    """Convert one-based and relative reference numbers to zero-based indices of `target_rows`."""
    cell_indices = concatenate_ranges(face_rows.starts, face_rows.widths)
    references = face_rows.values[cell_indices]
    preceding_counts = np.repeat(
        np.searchsorted(target_rows.line_numbers, face_rows.line_numbers), face_rows.widths
    )
    return RaggedArray(
        np.where(references < 0, preceding_counts + references, references - 1), face_rows.widths
    )


def _assign_vertex_normals(
    normals: Floats, normal_indices: Floats, vertex_indices: Floats, vertex_count: int
) -> Floats | None:
    """Convert per-corner normals to per-vertex normals.

    Parameters
    ----------
    normals : shape (normal_count, 3), the vn statements
    normal_indices, vertex_indices : the indices at the corners of all faces, not yet validated

    Returns
    -------
    vertex_normals : shape (vertex_count, 3). None if a corner lacks a normal, an index is out of
        range, or two corners of one vertex have different normals.
    """
    if len(normals) == vertex_count and (
        not len(vertex_indices) or np.array_equal(normal_indices, vertex_indices)
    ):
        return normals
    if (
        len(normal_indices) != len(vertex_indices)
        or not _are_indices_in_range(normal_indices, len(normals))
        or not _are_indices_in_range(vertex_indices, vertex_count)
    ):
        return None
    corner_normals = normals[normal_indices.astype(np.int64)]
    corner_vertices = vertex_indices.astype(np.int64)
    vertex_normals = np.zeros((vertex_count, 3))
    vertex_normals[corner_vertices] = corner_normals
    is_consistent = np.array_equal(vertex_normals[corner_vertices], corner_normals)
    return vertex_normals if is_consistent else None


def _are_indices_in_range(indices: Floats, count: int) -> bool:
    return bool(((indices >= 0) & (indices < count)).all())
