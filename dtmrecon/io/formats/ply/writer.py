"""PLY output, as ascii or binary_little_endian.

Layout
------
    ply
    format binary_little_endian 1.0
    comment crs ...                           if there is a coordinate reference system
    element vertex <count>
    property <type> <name>                    per coordinate and per numeric attribute
    element face <count>                      for a mesh
    property list uchar int vertex_indices
    end_header

Each property has a type that holds its values exactly. Gaussian splats follow the conventions of
their viewers instead; see `_get_splat_columns`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from dtmrecon.core.arrays import Indices
from dtmrecon.core.geometry import Mesh, PointCloud
from dtmrecon.io.formats import splats
from dtmrecon.io.formats.ply.header import TYPE_NAMES
from dtmrecon.io.tables.table import (
    AXIS_COLUMNS,
    COLOR_COLUMNS,
    NORMAL_COLUMNS,
    Column,
    Columns,
    cast_if_lossless,
    get_cloud_columns,
    is_numeric,
    iter_row_blocks,
    sanitize_names,
)
from dtmrecon.io.text.crs_comments import format_crs_comments
from dtmrecon.io.text.formatting import write_binary_records, write_text_rows


def write_ply_points(
    chunks: Iterable[PointCloud],
    sample: PointCloud,
    point_count: int,
    file: BinaryIO,
    *,
    ascii: bool,
    faces: Indices | None = None,
) -> list[str]:
    """Write chunks of a cloud as one vertex element.

    Parameters
    ----------
    sample : a subset of the points; a dtype that holds its values exactly holds all chunks
    point_count : the total over all chunks
    faces : shape (face_count, 3), vertex indices to write as a face element

    Returns
    -------
    omitted_names : the columns that no PLY type holds: text, and integers beyond 2⁵³
    """
    sample_columns = get_cloud_columns(sample)
    if splats.has_splat_columns(sample.properties) and sample.points.shape[1] == 3:
        chunks = map(_ensure_normals, chunks)
        sample_columns = _get_splat_columns(sample, ascii)
    candidates = {name: _choose_property_dtype(column) for name, column in sample_columns.items()}
    dtypes = {name: dtype for name, dtype in candidates.items() if dtype is not None}
    declarations = [f"element vertex {point_count}"]
    for name, dtype in zip(sanitize_names(dtypes), dtypes.values(), strict=True):
        declarations.append(f"property {TYPE_NAMES[dtype.str[1:]]} {name}")
    if faces is not None:
        declarations += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
    file.write(f"ply\nformat {'ascii' if ascii else 'binary_little_endian'} 1.0\n".encode())
    file.write(
        format_crs_comments(sample.crs, "comment")
        + "\n".join([*declarations, "end_header\n"]).encode()
    )

    write_records = write_text_rows if ascii else write_binary_records
    for columns in map(get_cloud_columns, chunks):
        write_records(
            file, (columns[name].astype(dtype, copy=False) for name, dtype in dtypes.items())
        )
    if faces is not None and ascii:
        write_text_rows(file, faces.T, prefix=b"3 ")
    elif faces is not None:
        for (block,) in iter_row_blocks([faces]):
            write_binary_records(
                file, [np.full(len(block), 3, np.uint8), *block.astype(np.int32).T]
            )
    return [name for name in candidates if name not in dtypes]


def write_ply_mesh(mesh: Mesh, file: BinaryIO, *, ascii: bool) -> None:
    """Write a mesh with its vertex normals and colors. A texture is omitted."""
    vertices = PointCloud(mesh.vertices, mesh.normals, mesh.colors, crs=mesh.crs)
    write_ply_points([vertices], vertices, len(vertices), file, ascii=ascii, faces=mesh.faces)


def _get_splat_columns(sample: PointCloud, ascii: bool) -> Columns:
    """Return the columns and dtypes that splat viewers expect.

    Normals are float32, and present even if zero. Coordinates are float32 if that is lossless. The
    columns red, green and blue are dropped if they only repeat the f_dc coefficients.
    """
    columns = get_cloud_columns(_ensure_normals(sample))
    if sample.colors is not None and np.array_equal(
        sample.colors, splats.decode_base_colors(sample.properties)
    ):
        columns = {name: column for name, column in columns.items() if name not in COLOR_COLUMNS}
    # ASCII is read back as float64, so it needs all the digits of a float64.
    coordinates = {
        name: cast_if_lossless(columns[name], np.float32) for name in AXIS_COLUMNS if not ascii
    }
    normals = {name: columns[name].astype(np.float32) for name in NORMAL_COLUMNS}
    return columns | coordinates | normals


def _ensure_normals(cloud: PointCloud) -> PointCloud:
    """Give zero normals to a cloud that has none."""
    if cloud.normals is not None:
        return cloud
    return replace(cloud, normals=np.zeros_like(cloud.points))


def _choose_property_dtype(column: Column) -> np.dtype | None:
    """Choose a PLY type that holds `column` exactly, or None. PLY has no 64-bit integers."""
    if not is_numeric(column):
        return None
    if column.dtype.str[1:] in TYPE_NAMES:
        return column.dtype
    if column.dtype.kind in "bf":
        return np.dtype(np.uint8 if column.dtype.kind == "b" else np.float64)
    for dtype in np.int32, np.uint32:
        if cast_if_lossless(column, dtype).dtype == dtype:
            return np.dtype(dtype)
    return np.dtype(np.float64) if -(2**53) <= column.min() <= column.max() <= 2**53 else None
