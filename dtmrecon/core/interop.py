"""Extraction of arrays from the objects of Open3D, trimesh, PyVista and data frame libraries.

Objects are recognized by their public attributes, so none of those libraries is imported.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtmrecon.core.column_names import (
    ATTRIBUTE_NAMES,
    AXIS_NAMES,
    COLOR_NAMES,
    NORMAL_NAMES,
    PACKED_COLOR_NAMES,
    match_names,
    normalize_name,
)
from dtmrecon.core.errors import InputError

# In order of preference: laspy has `xyz`, and its `points` are structured records.
COORDINATE_ATTRIBUTES = ("vertices", "xyz", "points")
# The shape of one color, without and with alpha.
COLOR_SHAPES = ((3,), (4,))


class GeometryArrays(NamedTuple):
    """The arrays of an external object. They are not validated, and may be views of its memory."""

    points: Any
    faces: Any = None  # triangles; None for a cloud
    normals: Any = None
    colors: Any = None  # red, green and blue, of any bit depth
    properties: tuple[tuple[str, NDArray[Any]], ...] = ()


def is_data_frame(source: Any) -> bool:
    """Test for a pandas, Polars or Arrow table.

    Call this before other attribute tests, because pandas exposes columns as attributes.
    """
    return hasattr(source, "columns") and hasattr(source, "shape")


def is_geometry_object(source: Any) -> bool:
    """Test for a cloud, a mesh or a data frame of any library, dtmrecon included."""
    attributes = "points", "point", "vertices", "vertex", "to_geometry"
    return is_data_frame(source) or any(hasattr(source, name) for name in attributes)


def extract_columns(frame: Any) -> dict[Any, NDArray[Any]]:
    """Return a data frame's columns by label: numeric where possible, and otherwise strings."""
    labels = list(getattr(frame, "column_names", frame.columns))
    if len(set(labels)) < len(labels):
        raise InputError("two columns of the frame have the same name; rename one")
    return {label: _convert_column(np.asarray(frame[label])) for label in labels}


def find_coordinate_columns(columns: dict[Any, NDArray[Any]]) -> list[Any]:
    """Return the labels of x, y and z if the table is a scan, or [] for a general table.

    A table is a scan if its other columns include normals, colors or a known attribute, or if
    none of them is numeric.
    """
    labels = {str(label): label for label in columns}
    axis_names = match_names(AXIS_NAMES, labels)
    other_names = [name for name in labels if name not in axis_names]
    is_scan = (
        any(match_names(conventions, other_names) for conventions in (NORMAL_NAMES, COLOR_NAMES))
        or any(ATTRIBUTE_NAMES.fullmatch(normalize_name(name)) for name in other_names)
        or all(columns[labels[name]].dtype.kind == "T" for name in other_names)
    )
    return [labels[name] for name in axis_names] if is_scan else []


def extract_coordinates(source: Any) -> Any:
    """Return a cloud's points, a mesh's vertices or a frame's coordinates; else `source` itself."""
    if not is_geometry_object(source):
        return source
    if not is_data_frame(source):
        points = _get_first_array(source, *COORDINATE_ATTRIBUTES, allow_empty=True)
        return extract_geometry_arrays(source).points if points is None else points
    columns = extract_columns(source)
    if not columns:
        raise InputError("the frame has no columns")
    labels = find_coordinate_columns(columns) or columns
    if text_labels := [label for label in labels if columns[label].dtype.kind == "T"]:
        raise InputError(f"the frame's column {text_labels[0]!r} is not numeric; remove it")
    return np.column_stack([columns[label] for label in labels])


def extract_geometry_arrays(source: Any) -> GeometryArrays:
    """Extract the points, faces and attributes of a cloud or a mesh."""
    if hasattr(source, "to_geometry"):  # trimesh.Scene
        return extract_geometry_arrays(source.to_geometry())
    if hasattr(source, "point_data"):
        return _from_pyvista(source)
    if hasattr(source, "device"):
        return _from_open3d_tensors(source)
    if hasattr(source, "visual"):
        return _from_trimesh(source)
    return GeometryArrays(
        _get_first_array(source, *COORDINATE_ATTRIBUTES, allow_empty=True),
        _get_first_array(source, "faces", "triangles"),
        _get_first_array(source, "vertex_normals", "normals"),
        _get_first_array(source, "vertex_colors", "colors"),
    )


def _get_first_array(source: Any, *attributes: str, allow_empty: bool = False) -> Any:
    """Return the first of `attributes` that exists. Open3D stores an absent one as empty."""
    for name in attributes:
        if (values := getattr(source, name, None)) is not None:
            return np.asarray(values) if allow_empty or len(values) else None
    return None


def _from_trimesh(source: Any) -> GeometryArrays:
    faces, visual, colors = _get_first_array(source, "faces"), source.visual, np.empty(0)
    if visual.kind == "texture":
        colors = colors if visual.uv is None else visual.to_color().vertex_colors
    elif visual.kind is not None:
        colors = visual.vertex_colors
    # A material with no image gives one color for the whole mesh, which is not a vertex color.
    rgb = np.asarray(colors)[:, :3] if np.shape(colors) == (len(source.vertices), 4) else None
    normals = None if faces is None else np.array(source.vertex_normals)
    return GeometryArrays(np.asarray(source.vertices), faces, normals, rgb)


def _from_pyvista(source: Any) -> GeometryArrays:
    faces = None
    if not hasattr(source, "strips") and source.n_cells and source.max_cell_dimensionality >= 2:
        source = source.extract_surface(pass_pointid=False, algorithm="dataset_surface")
    if hasattr(source, "strips") and (len(source.faces) or len(source.strips)):
        source = source if source.is_all_triangles else source.triangulate()
        faces = np.asarray(source.regular_faces)
    return _from_named_arrays(np.asarray(source.points), faces, source.point_data.items())


def _from_open3d_tensors(source: Any) -> GeometryArrays:
    source = source.cpu()
    is_mesh = hasattr(source, "vertex")
    tensors = source.vertex if is_mesh else source.point
    arrays = {name: values.numpy() for name, values in tensors.items()}
    faces = source.triangle.indices.numpy() if is_mesh and "indices" in source.triangle else None
    return _from_named_arrays(arrays.pop("positions", np.empty((0, 3))), faces, arrays.items())


def _from_named_arrays(
    points: Any, faces: Any, arrays: Iterable[tuple[str, Any]]
) -> GeometryArrays:
    """Identify normals and colors among per-point `arrays` by name and shape."""
    normals = colors = None
    properties = []
    for name, array in arrays:
        values, key = np.asarray(array), normalize_name(name)
        if normals is None and key in ("normal", "normals") and values.shape[1:] == (3,):
            normals = values
        elif (
            colors is None
            and PACKED_COLOR_NAMES.fullmatch(key)
            and values.shape[1:] in COLOR_SHAPES
        ):
            colors = values[:, :3]
        else:
            properties.append((name, values[:, 0] if values.shape[1:] == (1,) else values))
    return GeometryArrays(points, faces, normals, colors, tuple(properties))


def _convert_column(column: NDArray[Any]) -> NDArray[Any]:
    if column.dtype.kind in "biuf":
        return column
    if column.dtype.kind == "O" and not any(isinstance(cell, str) for cell in column):
        with suppress(TypeError, ValueError):
            return column.astype(np.float64)
    return column.astype(str).astype(np.dtypes.StringDType())
