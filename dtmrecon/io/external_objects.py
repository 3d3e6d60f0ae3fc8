"""Conversion of arrays, data frames and other libraries' geometry to clouds and meshes."""

from __future__ import annotations

from typing import Any

from dtmrecon.core import interop
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh, PointCloud
from dtmrecon.io.tables.assembly import CloudAssembler
from dtmrecon.io.tables.column_roles import GENERIC_TABLE
from dtmrecon.io.tables.table import Table, deduplicate_names, is_numeric, make_default_column_names


def convert_external_object(
    source: Any,
    *,
    columns: str | None = None,
    weights: str | None = None,
    any_dimension: bool = False,
) -> PointCloud | Mesh:
    """Convert `source` to a cloud or a mesh, without validating it or dropping any row.

    Parameters
    ----------
    source : a `PointCloud`, a `Mesh`, or a data frame or geometry of a supported library
        Any other object is treated as an array of points.
    columns, weights, any_dimension : as in `read_points`
        They apply to a data frame, whose columns are interpreted like those of a CSV file.
    """
    if interop.is_data_frame(source):
        return _convert_data_frame(source, columns, weights, any_dimension)
    if columns not in (None, "all"):
        raise InputError("--columns selects columns of a table; index the array instead")
    if isinstance(source, PointCloud | Mesh):
        return source
    if not interop.is_geometry_object(source):
        return PointCloud(source)
    points, faces, normals, colors, properties = interop.extract_geometry_arrays(source)
    if faces is None:
        return PointCloud(points, normals, colors, properties=dict(properties))
    return Mesh(points, faces, normals, colors)


def _convert_data_frame(
    frame: Any, columns: str | None, weights: str | None, any_dimension: bool
) -> PointCloud:
    arrays = interop.extract_columns(frame)
    # pandas labels unnamed columns 0, 1, 2, ...
    has_names = list(arrays) != list(range(len(arrays)))
    names = (
        deduplicate_names(map(str, arrays)) if has_names else make_default_column_names(len(arrays))
    )
    arrays_by_name = dict(zip(names, arrays.values(), strict=True))
    text_names = frozenset(name for name, array in arrays_by_name.items() if not is_numeric(array))
    if not (table := Table(arrays_by_name, has_column_names=has_names, label_columns=text_names)):
        raise InputError("the data frame holds no points")
    # Without x, y and z columns, a frame of over three numeric columns is a feature matrix.
    if (
        any_dimension
        and len(arrays) - len(text_names) > 3
        and not interop.find_coordinate_columns(arrays)
    ):
        columns = columns or "all"
    assembler = CloudAssembler(lambda: [table], GENERIC_TABLE, columns, weights, any_dimension)
    return assembler.assemble_cloud(table)
