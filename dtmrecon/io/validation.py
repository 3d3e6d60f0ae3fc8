"""Validation of caller-supplied geometry, and its conversion to the expected types and shapes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dtmrecon.core.arrays import as_points
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import HeightField, Mesh, PointCloud, Texture, convert_to_cloud
from dtmrecon.io.colors import convert_to_8_bit_colors
from dtmrecon.io.tables.table import compute_column_bounds


def validate_cloud(cloud: PointCloud) -> PointCloud:
    """Return `cloud` with float64 points, which must be finite, and validated attributes."""
    return validate_cloud_attributes(
        replace(cloud, points=as_points(cloud.points, reduce_to_extremes=compute_column_bounds))
    )


def validate_cloud_attributes(cloud: PointCloud) -> PointCloud:
    """Return `cloud` with float64 normals and weights, uint8 colors and a `pyproj.CRS`.

    Every attribute must have one row per point. The points themselves are not checked.
    """
    point_count = len(cloud.points)
    normals = _validate_array(cloud.normals, "normals", cloud.points.shape, np.float64)
    colors = _validate_array(cloud.colors, "colors", (point_count, 3), None)
    weights = _validate_array(cloud.weights, "weights", (point_count,), np.float64)
    properties = {name: np.asarray(values) for name, values in cloud.properties.items()}
    for name, values in properties.items():
        if values.shape[:1] != (point_count,):
            raise InputError(f"{name} must have one row for each of the {point_count} points")
    return replace(
        cloud,
        normals=normals,
        colors=None if colors is None else convert_to_8_bit_colors(colors),
        weights=weights,
        properties=properties,
        crs=_validate_crs(cloud.crs),
    )


def validate_mesh(mesh: Mesh) -> Mesh:
    """Return `mesh` with finite float64 vertices, face indices in range and valid attributes."""
    vertices = as_points(mesh.vertices, "vertices", reduce_to_extremes=compute_column_bounds)
    faces = np.asarray(mesh.faces)
    if vertices.shape[1] != 3 or faces.shape[1:] != (3,) or faces.dtype.kind not in "iu":
        raise InputError("a mesh needs vertices of shape (v, 3) and integer faces of shape (f, 3)")
    if len(faces):
        index_bounds = compute_column_bounds(faces)
        if not 0 <= index_bounds.min() <= index_bounds.max() < len(vertices):
            raise InputError(f"a mesh's faces must index its vertices, 0 to {len(vertices) - 1}")
    cloud = validate_cloud_attributes(replace(convert_to_cloud(mesh), points=vertices))
    texture = None if mesh.texture is None else _validate_texture(mesh.texture, len(faces))
    return Mesh(vertices, faces, cloud.normals, cloud.colors, cloud.crs, texture)


def validate_height_field(field: HeightField) -> HeightField:
    """Return `field` with numeric heights of its 2D grid's shape, and a `pyproj.CRS`."""
    if len(field.grid.shape) != 2:
        raise InputError(f"a height field needs a grid of x and y, not of shape {field.grid.shape}")
    heights = _validate_array(field.heights, "heights", field.grid.shape, None)
    return HeightField(field.grid, heights, _validate_crs(field.crs))


def _validate_texture(texture: Texture, face_count: int) -> Texture:
    if not isinstance(texture, Texture):
        raise InputError(f"a mesh's texture must be a Texture, not {type(texture).__name__}")
    uv = as_points(texture.uv, "a texture's uv")
    corners, image = np.asarray(texture.corners), np.asarray(texture.image)
    if uv.shape[1] != 2 or not ((uv >= 0) & (uv <= 1)).all():
        raise InputError("a texture's uv must have shape (t, 2) and lie between 0 and 1")
    if corners.shape != (face_count, 3) or corners.dtype.kind not in "iu":
        raise InputError(
            f"a texture needs integer corners of shape ({face_count}, 3), one row per face; "
            "rebuild the texture if the faces have changed"
        )
    if face_count and not 0 <= corners.min() <= corners.max() < len(uv):
        raise InputError(f"a texture's corners must index its uv, 0 to {len(uv) - 1}")
    if image.shape[2:] != (3,) or image.dtype != np.uint8 or not image.size:
        raise InputError("a texture's image must be uint8, with shape (height, width, 3)")
    return Texture(uv, corners, image)


def _validate_array(values: Any, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
    """Convert optional `values` to a numeric array of `shape`. A `dtype` of None keeps theirs."""
    if values is None:
        return None
    if np.shape(values) != shape:
        raise InputError(f"{name} must have shape {shape}, not {np.shape(values)}")
    if (array := np.asarray(values)).dtype.kind not in "biuf":
        raise InputError(f"{name} must be numbers, not {array.dtype}")
    return np.asarray(array, dtype)


def _validate_crs(crs: Any) -> Any:
    if crs is None:
        return None
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    try:
        return CRS.from_user_input(crs)
    except CRSError:
        raise InputError(f"crs must be a pyproj.CRS or a code, not {crs!r:.60}") from None
