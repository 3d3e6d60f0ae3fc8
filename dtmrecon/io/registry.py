"""The registry of file formats and their capabilities.

`reading` and `writing` dispatch on these records and contain no format-specific code. To add a
format, write its module in `formats/` and add one `FileFormat` to `FORMATS`. The suffix lists, the
error messages and the reports of omitted attributes all follow from that entry.

Importing the registry imports every format module, so those import their third-party libraries
inside functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from dtmrecon.core.arrays import Points
from dtmrecon.core.axes import UpAxis
from dtmrecon.core.geometry import Field, HeightField, Mesh, PointCloud
from dtmrecon.io.files import PathLike, estimate_line_count
from dtmrecon.io.formats import delimited, e57, kitti, npy, npz, obj, off, pcd, ptx, stl, vti
from dtmrecon.io.formats.geotiff import raster
from dtmrecon.io.formats.gltf import glb
from dtmrecon.io.formats.las.reader import count_las_points, read_las
from dtmrecon.io.formats.las.writer import write_las
from dtmrecon.io.formats.ply.reader import count_ply_points, read_ply
from dtmrecon.io.formats.ply.writer import write_ply_mesh, write_ply_points
from dtmrecon.io.tables.column_roles import DEFAULT_CONVENTIONS, GENERIC_TABLE, ColumnConventions
from dtmrecon.io.tables.table import Columns, Table, concatenate_tables

Capability = TypeVar("Capability")


@dataclass(frozen=True)
class TableReader:
    """A reader that loads the whole file as one table."""

    read_table: Callable[[Path], Table]
    conventions: ColumnConventions = DEFAULT_CONVENTIONS


@dataclass(frozen=True)
class StreamingReader:
    """A reader that yields a file as a sequence of tables.

    Attributes
    ----------
    read_chunks : takes a path and the approximate row count of a chunk, or None for any size
    count_points : returns the exact or estimated point count, or None if this particular file
        cannot be streamed
    conventions : how the columns are interpreted
    """

    read_chunks: Callable[[Path, int | None], Iterator[Table]]
    count_points: Callable[[Path], int | None]
    conventions: ColumnConventions = DEFAULT_CONVENTIONS

    def read_table(self, path: Path) -> Table:
        """Load the whole file as one table."""
        return concatenate_tables(self.read_chunks(path, None))


@dataclass(frozen=True)
class RasterReader:
    """A reader of elevation rasters, as a height field or as its triangulation."""

    read_heights: Callable[[Path], HeightField]
    read_mesh: Callable[[Path], Mesh]


@dataclass(frozen=True, eq=False)
class CloudWriteRequest:
    """The arguments of a cloud writer.

    Attributes
    ----------
    chunks : the points to write; can be iterated only once
    sample : a subset of the points; a data type that represents it exactly represents all chunks
    point_count : the total over all chunks
    bounds : shape (2, dimension), the bounding box of all chunks
    file : the open temporary file
    ascii : whether to write text, if the format has a binary and a text encoding
    """

    chunks: Iterable[PointCloud]
    sample: PointCloud
    point_count: int
    bounds: Points
    file: BinaryIO
    ascii: bool


@dataclass(frozen=True)
class CloudWriter:
    """A streaming writer of point clouds.

    Attributes
    ----------
    write : writes the cloud, and returns the names of the per-point attributes that it omitted
    stores_crs : whether the file records `PointCloud.crs`
    stores_las_header : whether a source LAS header is carried over, with its waveform and
        projection records
    stores_properties : whether other programs can read per-point properties by name
    stores_any_dimension : whether the points may have other than three coordinates
    is_array : whether the file is one numeric array, with no column names at all
    """

    write: Callable[[CloudWriteRequest], list[str]]
    stores_crs: bool = False
    stores_las_header: bool = False
    stores_properties: bool = True
    stores_any_dimension: bool = False
    is_array: bool = False


@dataclass(frozen=True, eq=False)
class MeshWriteRequest:
    """The arguments of a mesh writer.

    Attributes
    ----------
    mesh : a validated mesh
    file : the open temporary file
    path : the final path, from which sidecar files take their names
    ascii : whether to write text, if the format has a binary and a text encoding
    up : the mesh's upward axis, for a format that prescribes one
    include_crs : False if the mesh was recentered, so that its CRS no longer applies
    """

    mesh: Mesh
    file: BinaryIO
    path: PathLike
    ascii: bool
    up: UpAxis
    include_crs: bool


class CoordinatePrecision(Enum):
    """How a mesh format stores vertex coordinates."""

    FLOAT64 = auto()
    FLOAT32 = auto()
    FLOAT32_WITH_OFFSET = auto()  # relative to a float64 origin that the writer chooses


@dataclass(frozen=True)
class MeshWriter:
    """A writer of triangle meshes.

    Attributes
    ----------
    write : writes the mesh and its sidecar files
    precision : determines which checks of `dtmrecon.io.precision` precede `write`
    stores_colors, stores_crs, stores_texture : whether the file records that attribute
    converts_to_meters : whether `write` needs the CRS's units even if `include_crs` is False
    get_sidecar_paths : returns the additional files of a textured mesh; None if there are none
    """

    write: Callable[[MeshWriteRequest], None]
    precision: CoordinatePrecision = CoordinatePrecision.FLOAT64
    stores_colors: bool = True
    stores_crs: bool = True
    stores_texture: bool = False
    converts_to_meters: bool = False
    get_sidecar_paths: Callable[[PathLike], list[Path]] | None = None


@dataclass(frozen=True)
class FieldWriter:
    """A writer of DTM fields."""

    write: Callable[[Field, BinaryIO], None]
    stores_crs: bool


@dataclass(frozen=True)
class FileFormat:
    """A geometry file format. A capability that the format lacks is None.

    Attributes
    ----------
    name : the name in messages
    suffixes : in lower case, with the dot
    reader : reads clouds and meshes
    raster_reader, read_field : read height fields and DTM fields
    cloud_writer, mesh_writer, field_writer, write_heights, write_table : one per kind of output
    supports_compression : whether an input may be wrapped in gzip, bzip2 or xz
    has_generic_suffix : whether unrelated formats use the suffix too, so only reading can tell
    require_dependency : raises if an optional library that writing needs is not installed
    """

    name: str
    suffixes: tuple[str, ...]
    reader: TableReader | StreamingReader | None = None
    raster_reader: RasterReader | None = None
    read_field: Callable[[Path], Field] | None = None
    cloud_writer: CloudWriter | None = None
    mesh_writer: MeshWriter | None = None
    field_writer: FieldWriter | None = None
    write_heights: Callable[[HeightField, Path], None] | None = None
    write_table: Callable[[Columns, BinaryIO], None] | None = None
    supports_compression: bool = True
    has_generic_suffix: bool = False
    require_dependency: Callable[[], object] | None = None


@dataclass(frozen=True)
class ImageFormat:
    """An image format; `name` is Pillow's identifier for it."""

    name: str
    suffixes: tuple[str, ...]
    requires_rgb: bool = False


def _make_text_reader(conventions: ColumnConventions = DEFAULT_CONVENTIONS) -> StreamingReader:
    return StreamingReader(delimited.read_delimited, estimate_line_count, conventions)


def _make_las_format(name: str, suffix: str, *, compress: bool) -> FileFormat:
    return FileFormat(
        name,
        (suffix,),
        reader=StreamingReader(
            read_las, count_las_points, ColumnConventions(black_means_uncolored=True)
        ),
        cloud_writer=CloudWriter(
            lambda request: write_las(
                request.chunks, request.sample, request.bounds, request.file, compress=compress
            ),
            stores_crs=True,
            stores_las_header=True,
        ),
        supports_compression=False,
    )


# Messages and help list suffixes in this order.
FORMATS = (
    FileFormat(
        "PLY",
        (".ply",),
        reader=StreamingReader(read_ply, count_ply_points),
        cloud_writer=CloudWriter(
            lambda request: write_ply_points(
                request.chunks,
                request.sample,
                request.point_count,
                request.file,
                ascii=request.ascii,
            ),
            stores_crs=True,
        ),
        mesh_writer=MeshWriter(
            lambda request: write_ply_mesh(request.mesh, request.file, ascii=request.ascii)
        ),
    ),
    FileFormat(
        "XYZ",
        (".xyz",),
        reader=_make_text_reader(),
        cloud_writer=CloudWriter(
            lambda request: delimited.write_xyz(request.chunks, request.file),
            stores_properties=False,
            stores_any_dimension=True,
        ),
    ),
    FileFormat(
        "XYZN", (".xyzn",), reader=_make_text_reader(ColumnConventions(extra_triple="normals"))
    ),
    FileFormat(
        "XYZRGB", (".xyzrgb",), reader=_make_text_reader(ColumnConventions(extra_triple="colors"))
    ),
    FileFormat(
        "CSV",
        (".csv",),
        reader=_make_text_reader(GENERIC_TABLE),
        cloud_writer=CloudWriter(
            lambda request: delimited.write_csv_points(request.chunks, request.file),
            stores_any_dimension=True,
        ),
        write_table=delimited.write_csv,
    ),
    FileFormat("TSV", (".tsv",), reader=_make_text_reader(GENERIC_TABLE)),
    FileFormat("text", (".txt", ".asc"), reader=_make_text_reader()),
    FileFormat(
        "PTS",
        (".pts",),
        reader=StreamingReader(
            partial(delimited.read_delimited, is_pts=True),
            estimate_line_count,
            ColumnConventions(intensity_precedes_colors=True),
        ),
    ),
    FileFormat(
        "PWN", (".pwn",), reader=_make_text_reader(ColumnConventions(extra_triple="normals"))
    ),
    _make_las_format("LAS", ".las", compress=False),
    _make_las_format("LAZ", ".laz", compress=True),
    FileFormat("PCD", (".pcd",), reader=StreamingReader(pcd.read_pcd, pcd.count_pcd_points)),
    FileFormat(
        "E57",
        (".e57",),
        reader=StreamingReader(e57.read_e57, e57.count_e57_points),
        supports_compression=False,
    ),
    FileFormat("PTX", (".ptx",), reader=StreamingReader(ptx.read_ptx, estimate_line_count)),
    FileFormat("KITTI", (".bin",), reader=TableReader(kitti.read_kitti), has_generic_suffix=True),
    FileFormat(
        "NPY",
        (".npy",),
        reader=StreamingReader(npy.read_npy, npy.count_npy_points, GENERIC_TABLE),
        cloud_writer=CloudWriter(
            lambda request: npy.write_npy(request.chunks, request.point_count, request.file),
            stores_properties=False,
            stores_any_dimension=True,
            is_array=True,
        ),
    ),
    FileFormat(
        "OBJ",
        (".obj",),
        reader=TableReader(obj.read_obj),
        mesh_writer=MeshWriter(
            lambda request: obj.write_obj(request.mesh, request.file, request.path),
            stores_texture=True,
            get_sidecar_paths=obj.get_sidecar_paths,
        ),
    ),
    FileFormat(
        "STL",
        (".stl",),
        reader=TableReader(stl.read_stl),
        mesh_writer=MeshWriter(
            lambda request: stl.write_stl(request.mesh, request.file, ascii=request.ascii),
            precision=CoordinatePrecision.FLOAT32,
            stores_colors=False,
            stores_crs=False,
        ),
    ),
    FileFormat(
        "OFF",
        (".off",),
        reader=TableReader(off.read_off),
        mesh_writer=MeshWriter(lambda request: off.write_off(request.mesh, request.file)),
    ),
    FileFormat(
        "GLB",
        (".glb",),
        reader=TableReader(glb.read_glb),
        mesh_writer=MeshWriter(
            lambda request: glb.write_glb(
                request.mesh, request.file, up=request.up, include_crs=request.include_crs
            ),
            precision=CoordinatePrecision.FLOAT32_WITH_OFFSET,
            stores_texture=True,
            converts_to_meters=True,
        ),
    ),
    FileFormat(
        "GeoTIFF",
        (".tif", ".tiff"),
        raster_reader=RasterReader(raster.read_geotiff, raster.read_geotiff_mesh),
        write_heights=raster.write_geotiff,
        supports_compression=False,
        require_dependency=raster.require_rasterio,
    ),
    FileFormat(
        "NPZ",
        (".npz",),
        read_field=npz.read_npz,
        field_writer=FieldWriter(npz.write_npz, stores_crs=True),
        supports_compression=False,
    ),
    FileFormat("VTI", (".vti",), field_writer=FieldWriter(vti.write_vti, stores_crs=False)),
)

# A separate table, because .tif denotes both an image and an elevation raster.
IMAGE_FORMATS = (
    ImageFormat("PNG", (".png",)),
    ImageFormat("JPEG", (".jpg", ".jpeg"), requires_rgb=True),
    ImageFormat("TIFF", (".tif", ".tiff")),
    ImageFormat("BMP", (".bmp",)),
    ImageFormat("WEBP", (".webp",)),
)


def _index_by_suffix(
    get_capability: Callable[[FileFormat], Capability | None],
) -> dict[str, Capability]:
    """Map the suffixes of the formats that have a capability to that capability."""
    return {
        suffix: capability
        for entry in FORMATS
        if (capability := get_capability(entry)) is not None
        for suffix in entry.suffixes
    }


FORMATS_BY_SUFFIX = _index_by_suffix(lambda entry: entry)
TABLE_READERS = _index_by_suffix(lambda entry: entry.reader)
RASTER_READERS = _index_by_suffix(lambda entry: entry.raster_reader)
FIELD_READERS = _index_by_suffix(lambda entry: entry.read_field)
CLOUD_WRITERS = _index_by_suffix(lambda entry: entry.cloud_writer)
MESH_WRITERS = _index_by_suffix(lambda entry: entry.mesh_writer)
FIELD_WRITERS = _index_by_suffix(lambda entry: entry.field_writer)
HEIGHT_WRITERS = _index_by_suffix(lambda entry: entry.write_heights)
TABLE_WRITERS = _index_by_suffix(lambda entry: entry.write_table)
IMAGE_FORMATS_BY_SUFFIX = {suffix: entry for entry in IMAGE_FORMATS for suffix in entry.suffixes}

# Inputs, apart from rasters, from which a cloud can be read.
CLOUD_SUFFIXES = tuple(TABLE_READERS)
HEIGHT_SUFFIXES = tuple(RASTER_READERS)
IMAGE_SUFFIXES = tuple(IMAGE_FORMATS_BY_SUFFIX)
MESH_SUFFIXES = tuple(MESH_WRITERS)
TEXTURED_SUFFIXES = tuple(
    suffix for suffix, writer in MESH_WRITERS.items() if writer.stores_texture
)
OUTPUT_SUFFIXES = {
    "mesh": MESH_SUFFIXES,
    "cloud": tuple(CLOUD_WRITERS),
    "field": tuple(FIELD_WRITERS),
    "heights": tuple(HEIGHT_WRITERS),
    "table": tuple(TABLE_WRITERS),
}
