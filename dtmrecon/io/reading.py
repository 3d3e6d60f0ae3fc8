"""Reading of clouds, meshes and fields, with the format chosen by the file's suffix.

A cloud that is read whole follows the same path as a streamed one, as a single chunk.
"""

from __future__ import annotations

import logging
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from dtmrecon.core.arrays import Mask
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Field, HeightField, Mesh, PointCloud
from dtmrecon.io import registry
from dtmrecon.io.files import (
    PathLike,
    add_path_to_errors,
    is_compressed,
    require_suffix,
    strip_compression_suffix,
)
from dtmrecon.io.polygons import triangulate_polygons, validate_polygons
from dtmrecon.io.tables.assembly import CloudAssembler
from dtmrecon.io.tables.column_roles import ColumnConventions, ColumnSelection
from dtmrecon.io.tables.table import RaggedArray, Table

logger = logging.getLogger(__name__)


def read_points(
    path: PathLike,
    *,
    columns: ColumnSelection = None,
    weights: str | int | None = None,
    any_dimension: bool = False,
) -> PointCloud:
    """Read a point cloud, or the vertices of a mesh or raster.

    Parameters
    ----------
    path : the file; its suffix determines the format
    columns : the coordinate columns, as names or 1-based numbers, or "all"; inferred by default
    weights : the name or 1-based number of the column of weights
    any_dimension : whether to accept a number of coordinates other than 3

    Returns
    -------
    cloud : the finite rows, in the file's order and units; `cloud.dropped` counts the others
    """
    with add_path_to_errors(path):
        if (suffix := _get_input_suffix(path)) in registry.RASTER_READERS:
            mesh = _read_raster_mesh(path, suffix, columns, weights)
            return PointCloud(mesh.vertices, mesh.normals, crs=mesh.crs)
        reader = registry.TABLE_READERS[suffix]
        table = reader.read_table(Path(path))
        return _assemble_cloud(table, reader.conventions, columns, weights, any_dimension)[0]


def read_geometry(
    path: PathLike,
    *,
    columns: ColumnSelection = None,
    weights: str | int | None = None,
    any_dimension: bool = False,
) -> PointCloud | Mesh:
    """Read a `Mesh` if the file has faces or is a raster, and a `PointCloud` otherwise.

    The parameters are those of `read_points`. `weights` is an error for a mesh.
    """
    with add_path_to_errors(path):
        if (suffix := _get_input_suffix(path)) in registry.RASTER_READERS:
            return _read_raster_mesh(path, suffix, columns, weights)
        reader = registry.TABLE_READERS[suffix]
        table = reader.read_table(Path(path))
        if table.faces is None or not (table.faces.sizes >= 3).any():
            return _assemble_cloud(table, reader.conventions, columns, weights, any_dimension)[0]
        if weights is not None:
            raise InputError(
                "--weights needs a cloud, and the file is a mesh; omit the option, or convert the "
                "vertices to a cloud first"
            )
        vertices, is_finite = _assemble_cloud(table, reader.conventions, columns, None, False)
        return _assemble_mesh(vertices, is_finite, table.faces)


def read_mesh(path: PathLike) -> Mesh:
    """Read a mesh and triangulate its polygons. A file without faces is an `InputError`."""
    if not isinstance(mesh := read_geometry(path), Mesh):
        raise InputError(f"{path}: the file has points but no faces; give a mesh")
    return mesh


def read_field(path: PathLike) -> Field:
    """Read a field that `write_field` saved as .npz."""
    with add_path_to_errors(path):
        suffix = require_suffix(path, registry.FIELD_READERS, "a field is read from")
        return registry.FIELD_READERS[suffix](Path(path))


def read_heights(path: PathLike) -> HeightField:
    """Read a GeoTIFF as heights at the centers of its cells, with NaN for no-data cells."""
    with add_path_to_errors(path):
        suffix = require_suffix(path, registry.RASTER_READERS, "heights are read from")
        return registry.RASTER_READERS[suffix].read_heights(Path(path))


def estimate_point_count(path: PathLike) -> int | None:
    """Estimate the number of points in a file. Return None unless the file can be streamed."""
    if not Path(path).is_file():
        return None
    with add_path_to_errors(path):
        reader = registry.TABLE_READERS.get(_get_input_suffix(path))
        if not isinstance(reader, registry.StreamingReader):
            return None
        return reader.count_points(Path(path))


class ChunkedCloudReader:
    """An iterable over the chunks of a cloud, whose concatenation equals `read_points`' result.

    Each iteration reads the file again.

    Parameters
    ----------
    path : a file for which `estimate_point_count` returns a number
    chunk_size : the approximate number of points per chunk
    columns, weights : as in `read_points`

    Attributes
    ----------
    empty_cloud : a cloud with no points and the attributes, header and CRS of the chunks
    """

    def __init__(
        self,
        path: PathLike,
        chunk_size: int,
        *,
        columns: ColumnSelection = None,
        weights: str | int | None = None,
    ) -> None:
        self._path = path
        with add_path_to_errors(path):
            reader = registry.TABLE_READERS.get(suffix := _get_input_suffix(path))
            if not isinstance(reader, registry.StreamingReader):
                raise InputError(f"{suffix} cannot be read in chunks; use read_points")
            iter_tables = partial(reader.read_chunks, Path(path), chunk_size)
            self._assembler = CloudAssembler(
                iter_tables, reader.conventions, columns, weights, False
            )
        self.empty_cloud = self._assembler.build_empty_cloud()

    def __iter__(self) -> Iterator[PointCloud]:
        with add_path_to_errors(self._path):
            yield from (cloud for cloud, _ in self._assembler.iter_clouds())


def _get_input_suffix(path: PathLike) -> str:
    """Return the suffix of a readable geometry file, ignoring a compression suffix."""
    if stat.S_ISDIR(Path(path).stat().st_mode):
        raise InputError("this is a directory; give the files in it")
    suffixes = registry.CLOUD_SUFFIXES + registry.HEIGHT_SUFFIXES
    suffix = require_suffix(strip_compression_suffix(path), suffixes, "points are read from")
    file_format = registry.FORMATS_BY_SUFFIX[suffix]
    if is_compressed(path) and not file_format.supports_compression:
        raise InputError(f"{suffix} cannot be read from a compressed file; decompress it first")
    logger.debug("%s has the format %s", path, file_format.name)
    return suffix


def _read_raster_mesh(
    path: PathLike, suffix: str, columns: ColumnSelection, weights: str | int | None
) -> Mesh:
    if columns not in (None, "all") or weights is not None:
        raise InputError("a raster has only heights; omit --columns and --weights")
    return registry.RASTER_READERS[suffix].read_mesh(Path(path))


def _assemble_cloud(
    table: Table,
    conventions: ColumnConventions,
    columns: ColumnSelection,
    weights: str | int | None,
    any_dimension: bool,
) -> tuple[PointCloud, Mask]:
    """Convert a file's only table to the cloud of its finite rows, and the mask of those rows."""
    assembler = CloudAssembler(lambda: [table], conventions, columns, weights, any_dimension)
    # Unpacking exhausts the iterator, which runs the checks that follow its last chunk.
    (cloud_and_mask,) = assembler.iter_clouds()
    return cloud_and_mask


def _assemble_mesh(vertices: PointCloud, is_finite: Mask, faces: RaggedArray) -> Mesh:
    """Triangulate `faces`, dropping those that refer to a non-finite vertex."""
    corners, sizes = validate_polygons(faces, len(is_finite))
    if vertices.dropped:
        corner_faces = np.repeat(np.arange(len(sizes)), sizes)
        is_kept = np.bincount(corner_faces[~is_finite[corners]], minlength=len(sizes)) == 0
        corners, sizes = (np.cumsum(is_finite) - 1)[corners[is_kept[corner_faces]]], sizes[is_kept]
    triangles = triangulate_polygons(RaggedArray(corners, sizes), vertices.points)
    return Mesh(vertices.points, triangles, vertices.normals, vertices.colors, vertices.crs)
