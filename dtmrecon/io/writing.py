"""Atomic writing of clouds, meshes, fields, tables and images, in the format of the suffix."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from dtmrecon.core.arrays import Floats, Points
from dtmrecon.core.axes import parse_up_axis
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import (
    Field,
    HeightField,
    Mesh,
    PointCloud,
    concatenate_clouds,
    convert_to_cloud,
)
from dtmrecon.io import precision, registry
from dtmrecon.io.external_objects import convert_external_object
from dtmrecon.io.files import (
    PathLike,
    add_path_to_errors,
    check_writable,
    open_atomic_output,
    require_suffix,
)
from dtmrecon.io.formats.image import save_image
from dtmrecon.io.formats.las.header import has_waveforms
from dtmrecon.io.formats.las.reader import get_projection_records
from dtmrecon.io.registry import (
    CloudWriter,
    CloudWriteRequest,
    CoordinatePrecision,
    MeshWriteRequest,
)
from dtmrecon.io.tables.table import (
    compute_column_bounds,
    flatten_columns,
    get_cloud_columns,
    is_numeric,
    iter_row_blocks,
)
from dtmrecon.io.validation import validate_cloud, validate_height_field, validate_mesh
from dtmrecon.runtime.memory import write_to_memory_map

if TYPE_CHECKING:
    from PIL.Image import Image

logger = logging.getLogger(__name__)

# Evenly spaced rows per chunk, from which a writer estimates the precision of the coordinates.
SAMPLE_ROWS_PER_CHUNK = 1000


def write_points(
    cloud: PointCloud | ArrayLike, path: PathLike, *, ascii: bool = False
) -> list[str]:
    """Write a point cloud.

    Parameters
    ----------
    cloud : a `PointCloud`, an array of shape (point_count, dimension), or an object of a
        supported library
    path : the output file; its suffix determines the format
    ascii : whether to write PLY as text

    Returns
    -------
    omitted : the names of the attributes that the format cannot store
    """
    _get_output_suffix(path, "cloud")
    with add_path_to_errors(path):
        geometry = convert_external_object(cloud, any_dimension=True)
        validated = validate_cloud(
            convert_to_cloud(geometry) if isinstance(geometry, Mesh) else geometry
        )
    return _write_cloud([validated], validated, len(validated), path, ascii)


def write_point_chunks(
    iter_chunks: Callable[[], Iterable[PointCloud]], path: PathLike, *, ascii: bool = False
) -> list[str]:
    """Write a sequence of chunks as one cloud, and return the names of the omitted attributes.

    `iter_chunks` is called twice: the first pass determines the header and the data types.
    """
    point_count, samples = 0, []
    for chunk in iter_chunks():
        point_count += len(chunk)
        samples.append(_select_representative_rows(chunk))
    sample = concatenate_clouds(samples)
    return _write_cloud(iter_chunks(), sample, point_count, path, ascii)


def _select_representative_rows(chunk: PointCloud) -> PointCloud:
    """Select rows such that a data type that represents them exactly represents all of `chunk`.

    They are an evenly spaced sample and, for each column, its extremes, its first non-integer
    and its first value that float32 would round.
    """
    indices: list[Any] = list(range(0, len(chunk), 1 + len(chunk) // SAMPLE_ROWS_PER_CHUNK))
    for column in get_cloud_columns(chunk).values() if indices else ():
        if is_numeric(column):
            indices += [np.argmin(column), np.argmax(column)]
        if column.dtype.kind == "f":
            finite = np.where(np.isfinite(column), column, np.nan)
            with np.errstate(over="ignore"):
                inexact_masks = column != np.rint(column), column != column.astype(np.float32)
            extreme_masks = finite == np.fmin.reduce(finite), finite == np.fmax.reduce(finite)
            indices += map(np.argmax, (*inexact_masks, *extreme_masks))
    return chunk.select(np.unique(np.array(indices, np.int64)))


def _write_cloud(
    chunks: Iterable[PointCloud], sample: PointCloud, point_count: int, path: PathLike, ascii: bool
) -> list[str]:
    bounds = compute_column_bounds(sample.points)
    with _open_output(path, "cloud") as (file, suffix):
        writer = registry.CLOUD_WRITERS[suffix]
        omitted = writer.write(CloudWriteRequest(chunks, sample, point_count, bounds, file, ascii))
        return omitted + _list_omitted_metadata(sample, writer)


def _list_omitted_metadata(cloud: PointCloud, writer: CloudWriter) -> list[str]:
    """List what `writer` drops from `cloud`, apart from the per-point columns."""
    omitted = []
    if not writer.stores_las_header and has_waveforms(cloud.header):
        omitted.append("waveforms")
    # No format stores viewpoints. Many inputs give the origin for an unknown sensor position.
    if cloud.viewpoints is not None and np.any(cloud.viewpoints):
        omitted.append("viewpoints")
    if cloud.crs is not None:
        loses_crs = not writer.stores_crs
    else:  # a CRS that could not be parsed exists only in the LAS header
        loses_crs = not writer.stores_las_header and bool(get_projection_records(cloud.header))
    if loses_crs:
        omitted.append("coordinate system")
    return omitted


def write_mesh(
    mesh: Mesh, path: PathLike, *, ascii: bool = False, up: str = "y", recenter: bool = False
) -> Floats | None:
    """Write a triangle mesh.

    GLB and OBJ store a texture instead of the vertex colors; OBJ stores it in sidecar files.

    Parameters
    ----------
    mesh : a `Mesh`, or a mesh of a supported library
    path : the output file; its suffix determines the format
    ascii : whether to write PLY or STL as text
    up : the mesh's upward axis, such as "z" or "-y"; only GLB defines such an axis
    recenter : whether to translate the mesh to the origin, which drops its CRS

    Returns
    -------
    shift : shape (3,), the translation that was added; None without `recenter`
    """
    try:
        up_axis = parse_up_axis(up)
    except InputError as error:
        raise InputError(f"up {error}, not {up!r:.60}") from None
    with _open_output(path, "mesh") as (file, suffix):
        writer = registry.MESH_WRITERS[suffix]
        if not isinstance(geometry := convert_external_object(mesh), Mesh):
            raise InputError("a mesh needs faces, and the argument has none; use write_points")
        mesh, shift = validate_mesh(geometry), None
        if recenter:
            bounds = precision.compute_robust_bounds(mesh.vertices)
            shift = 0.0 - precision.compute_rounded_center(bounds)  # unary minus would give -0.0
            logger.info("Recentering the mesh by %s", shift)
            vertices = _translate_vertices(mesh.vertices, shift, Path(file.name).parent)
            crs = mesh.crs if writer.converts_to_meters else None
            mesh = replace(mesh, vertices=vertices, crs=crs)
        _require_mesh_precision(mesh, suffix, is_recentered=recenter)
        writer.write(MeshWriteRequest(mesh, file, path, ascii, up_axis, include_crs=not recenter))
        return shift


def _require_mesh_precision(mesh: Mesh, suffix: str, *, is_recentered: bool) -> None:
    """Reject a mesh whose coordinates the format would distort."""
    coordinate_precision = registry.MESH_WRITERS[suffix].precision
    if coordinate_precision is not CoordinatePrecision.FLOAT64:
        precision.require_float32_range(compute_column_bounds(mesh.vertices))
    # A writer that chooses an offset checks the triangles itself, relative to that offset.
    if coordinate_precision is CoordinatePrecision.FLOAT32:
        if not is_recentered:
            bounds = precision.compute_robust_bounds(mesh.vertices)
            precision.require_float32_precision(bounds, registry.FORMATS_BY_SUFFIX[suffix].name)
        precision.require_float32_triangles(mesh.vertices, mesh.faces)


def _translate_vertices(vertices: Points, shift: Floats, directory: Path) -> Points:
    """Return `vertices + shift` as a memory map in `directory`, since it may exceed the memory."""
    if not len(vertices):
        return vertices
    blocks = (block + shift for (block,) in iter_row_blocks([vertices]))
    return write_to_memory_map(blocks, np.float64, directory).reshape(-1, 3)


def list_omitted_mesh_attributes(mesh: Mesh, path: PathLike, *, recenter: bool) -> list[str]:
    """List the attributes of `mesh` that `write_mesh` omits from `path`."""
    writer = registry.MESH_WRITERS[_get_output_suffix(path, "mesh")]
    omitted = []
    if mesh.colors is not None and not writer.stores_colors:
        omitted.append("colors")
    if mesh.texture is not None and not writer.stores_texture:
        omitted.append("texture")
    if mesh.crs is not None and (recenter or not writer.stores_crs):
        omitted.append("coordinate system")
    return omitted


def get_sidecar_paths(path: PathLike) -> list[Path]:
    """Return the additional files that `write_mesh` creates for a textured mesh at `path`."""
    writer = registry.MESH_WRITERS.get(Path(path).suffix.lower())
    return writer.get_sidecar_paths(path) if writer and writer.get_sidecar_paths else []


def write_field(field: Field, path: PathLike) -> None:
    """Write a field with its grid and parameters: .npz for `read_field`, or .vti for ParaView."""
    with _open_output(path, "field") as (file, suffix):
        registry.FIELD_WRITERS[suffix].write(field, file)


def write_heights(field: HeightField, path: PathLike) -> None:
    """Write a height field as a north-up GeoTIFF, with its CRS and a no-data value."""
    with _open_output(path, "heights") as (file, suffix):
        registry.HEIGHT_WRITERS[suffix](validate_height_field(field), Path(file.name))


def write_table(columns: Mapping[str, ArrayLike], path: PathLike) -> None:
    """Write named columns as CSV. An array of shape (n, m) becomes name_0 to name_{m-1}."""
    with _open_output(path, "table") as (file, suffix):
        arrays = ((name, np.asarray(values)) for name, values in columns.items())
        registry.TABLE_WRITERS[suffix](flatten_columns(arrays), file)


def write_image(image: Image, path: PathLike) -> None:
    """Write a Pillow image in the format that the suffix of `path` denotes."""
    with add_path_to_errors(path):
        suffix = require_suffix(path, registry.IMAGE_SUFFIXES, "an image is written as")
    image_format = registry.IMAGE_FORMATS_BY_SUFFIX[suffix]
    with open_atomic_output(path) as file:
        save_image(
            image.convert("RGB") if image_format.requires_rgb else image, file, image_format.name
        )


def check_output(
    path: PathLike, kind: str | tuple[str, ...], *, inputs: Iterable[PathLike] = ()
) -> None:
    """Reject an output that could not be written, before any time is spent computing it.

    Parameters
    ----------
    path : the output file
    kind : a key of `OUTPUT_SUFFIXES`, such as "mesh", or a tuple of the allowed suffixes
    inputs : the files that the output must not replace
    """
    check_writable(path, inputs)
    file_format = registry.FORMATS_BY_SUFFIX.get(_get_output_suffix(path, kind))
    # A TIFF image shares its suffix with GeoTIFF, but does not need GeoTIFF's library.
    if kind != registry.IMAGE_SUFFIXES and file_format and file_format.require_dependency:
        file_format.require_dependency()


def check_mesh_precision(path: PathLike, points: Points, *, recenter: bool) -> None:
    """Reject a float32 output that would distort a mesh through `points`, before computing it."""
    suffix = Path(path).suffix.lower()
    writer = registry.MESH_WRITERS.get(suffix)
    if writer and writer.precision is CoordinatePrecision.FLOAT32 and not recenter:
        with add_path_to_errors(path):
            _, bounds = precision.sample_with_quantile_bounds(points)
            precision.require_float32_precision(bounds, registry.FORMATS_BY_SUFFIX[suffix].name)


def _get_output_suffix(path: PathLike, kind: str | tuple[str, ...]) -> str:
    """Return the suffix of `path`, which must suit `kind`, as in `check_output`."""
    with add_path_to_errors(path):
        if isinstance(kind, str):
            subject = "heights are" if kind == "heights" else f"a {kind} is"
            return require_suffix(path, registry.OUTPUT_SUFFIXES[kind], f"{subject} written as")
        return require_suffix(path, kind, "this output is written as")


@contextmanager
def _open_output(path: PathLike, kind: str) -> Iterator[tuple[BinaryIO, str]]:
    """Open an atomic output and yield it with its suffix. An `InputError` gains the path."""
    suffix = _get_output_suffix(path, kind)
    with open_atomic_output(path) as file:
        try:
            yield file, suffix
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
