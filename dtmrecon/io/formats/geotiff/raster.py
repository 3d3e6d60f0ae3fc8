"""Elevation rasters as GeoTIFF (OGC 19-008r4), through rasterio.

Layout
------
The image has one band of real samples, and optionally an alpha band. A height is
sample × scale + offset, with the band's scale and offset. The nodata value, the mask or the alpha
band marks the cells that have none. The geotransform maps raster space to model space:

    x = a column + b row + c        y = d column + e row + f

where (column, row) = (0, 0) is the outer corner of the first cell. GDAL reports PixelIsPoint
rasters in this convention too. The writer produces a north-up image (b = d = 0, a = −e > 0) in
DEFLATE-compressed tiles, as BigTIFF if it might exceed 4 GiB.

In a HeightField, `heights[i, j]` is at the center of a cell, with i increasing east and j north.
A north-up image is therefore `heights.T[::-1]`.
"""

from __future__ import annotations

import errno
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dtmrecon.core import crs
from dtmrecon.core.arrays import MAX_COORDINATE, Floats
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Grid, HeightField, Mesh
from dtmrecon.io.files import read_head, translate_parser_errors
from dtmrecon.io.formats.geotiff.raster_crs import read_raster_crs, write_raster_crs
from dtmrecon.io.geographic import is_within_degree_range
from dtmrecon.runtime import extras
from dtmrecon.runtime.memory import release_mapped_pages, require_memory
from dtmrecon.runtime.parallel import split_range

logger = logging.getLogger(__name__)

# The nodata value that most programs expect. NaN replaces it if a height is below −9998.
DEFAULT_NODATA = -9999.0
# Values that files commonly use as nodata without declaring them.
UNDECLARED_NODATA_VALUES = (DEFAULT_NODATA, -32767, -32768)
# A sample of greater magnitude is nodata: some files use the float32 maximum, with either sign.
MAX_SAMPLE_MAGNITUDE = 1e38
# float32 exceeds this rounding error only above 16 km, or 50,000 feet.
MAX_ROUNDING_ERROR_METERS = 0.0005
# The edge length of a TIFF tile, in cells.
TILE_SIZE = 256
# The writer holds one window in memory at a time: one tile wide, and this many rows high.
WINDOW_ROW_COUNT = 4096
# The relative tolerance for square cells. No raster is wide enough for this error to be visible.
SQUARE_CELL_TOLERANCE = 1e-9
GDAL_OPTIONS = {
    # Write no .aux.xml sidecar files.
    "GDAL_PAM_ENABLED": "NO",
    # Read no sidecar files, which GDAL would open with any of its drivers.
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    # The block cache, in bytes. The default is 5% of the machine's memory.
    "GDAL_CACHEMAX": 1 << 24,
    # Report the vertical CRS too.
    "GTIFF_REPORT_COMPD_CS": "YES",
}
MEMORY_HINT = "crop or resample it with gdal_translate"

# ((first row, end row), (first column, end column)), as rasterio takes it.
RasterWindow: TypeAlias = tuple[tuple[int, int], tuple[int, int]]


def require_rasterio() -> Any:
    """Import rasterio, or raise an error with the command that installs it."""
    return extras.import_optional("rasterio", "GeoTIFF")


def write_geotiff(field: HeightField, path: Path) -> None:
    """Write a north-up raster, one window at a time, so `field.heights` may be a memory map."""
    rasterio, cell_size = require_rasterio(), field.grid.spacing
    (west, south), (width, height) = field.grid.origin, field.grid.shape
    dtype, nodata = _choose_dtype_and_nodata(field)
    logger.info("Writing a %d x %d GeoTIFF as %s with nodata=%g", width, height, dtype, nodata)
    # The grid's origin is the center of the southwest cell.
    northwest = west - cell_size / 2, south + (height - 0.5) * cell_size
    profile = {"width": width, "height": height, "count": 1, "dtype": dtype, "nodata": nodata}
    profile["transform"] = rasterio.Affine(cell_size, 0, northwest[0], 0, -cell_size, northwest[1])
    profile |= {
        "tiled": True,
        "blockxsize": TILE_SIZE,
        "blockysize": TILE_SIZE,
        "bigtiff": "if_safer",
    }
    try:
        # Predictor 3 is the floating-point predictor.
        with _open_raster(path, "w", compress="deflate", predictor=3, **profile) as raster:
            write_raster_crs(raster, field.crs)
            for window, block in _iter_north_up_blocks(field.heights):
                block = np.where(np.isfinite(block), block, nodata)
                raster.write(block.astype(dtype), 1, window=window)
        # rasterio does not report errors on close, such as a full disk, so read the file back.
        with _open_raster(path) as raster:
            for window in _iter_windows(width, height):
                raster.read(1, window=window)
    except rasterio.errors.RasterioError as error:
        raise OSError(errno.ENOSPC, "the output is incomplete; the disk may be full") from error


def read_geotiff(path: Path) -> HeightField:
    """Read a raster with square, axis-aligned cells. Nodata becomes NaN."""
    field, axis_vectors = _read_raster(path)
    cell_size = axis_vectors[0, 0]
    if not np.allclose(
        axis_vectors, cell_size * np.eye(2), rtol=0, atol=SQUARE_CELL_TOLERANCE * abs(cell_size)
    ):
        raise InputError(
            "the raster's cells are rotated or not square; resample it with gdalwarp -tr, "
            "or read it as a mesh"
        )
    return replace(field, grid=Grid(field.grid.origin, cell_size, field.grid.shape))


def read_geotiff_mesh(path: Path) -> Mesh:
    """Read a raster with any geotransform as a mesh with a vertex at each cell's center."""
    from dtmrecon.mesh.grid_triangulation import triangulate_height_field

    field, axis_vectors = _read_raster(path)
    mesh = triangulate_height_field(field, axis_vectors=axis_vectors, memory_hint=MEMORY_HINT)
    if not len(mesh.faces):
        raise InputError("no three adjacent cells have a height; check the raster's no-data value")
    return mesh


@contextmanager
def _open_raster(path: Path, mode: str = "r", **profile: Any) -> Iterator[Any]:
    """Open a local file with the GTiff driver only, under `GDAL_OPTIONS`."""
    rasterio = require_rasterio()
    # GDAL treats a name that starts with a URL scheme or /vsi as a virtual file system path. An
    # absolute path has no scheme, and the prefix "/." hides /vsi without changing the file.
    filename = os.path.realpath(path)
    filename = "/." * filename.startswith("/vsi") + filename
    with (
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.Env(**GDAL_OPTIONS),
        rasterio.open(filename, mode, driver="GTiff", **profile) as raster,
    ):
        yield raster


def _iter_windows(width: int, height: int) -> Iterator[RasterWindow]:
    """Cover the raster with windows that are long in y, the contiguous axis of the heights."""
    for columns in split_range(width, TILE_SIZE):
        for rows in split_range(height, WINDOW_ROW_COUNT):
            yield (rows.start, rows.stop), (columns.start, columns.stop)


def _iter_north_up_blocks(heights: Floats) -> Iterator[tuple[RasterWindow, Floats]]:
    """Yield each window of the north-up image, with a view of its heights."""
    for rows, columns in _iter_windows(*heights.shape):
        yield (rows, columns), heights.T[::-1][slice(*rows), slice(*columns)]
        release_mapped_pages(heights)


def _choose_dtype_and_nodata(field: HeightField) -> tuple[str, float]:
    """Choose a sample type that preserves millimeters, and a nodata value that is no height."""
    fits_float32, nodata = True, DEFAULT_NODATA
    tolerance = MAX_ROUNDING_ERROR_METERS / crs.get_meters_per_unit(field.crs)[2]
    for _, block in _iter_north_up_blocks(field.heights):
        heights = block[np.isfinite(block)]
        with np.errstate(over="ignore"):
            fits_float32 &= bool((np.abs(heights - heights.astype(np.float32)) <= tolerance).all())
        if (heights < DEFAULT_NODATA + 1).any():
            nodata = math.nan
    return "float32" if fits_float32 else "float64", nodata


def _read_raster(path: Path) -> tuple[HeightField, Floats]:
    """Read a raster with any geotransform.

    Returns
    -------
    field : the heights, on a grid with the true origin and a placeholder spacing of 1
    axis_vectors : shape (2, 2), the (x, y) displacement per increment of i, and of j
    """
    require_rasterio()
    read_head(path)  # rejects an empty file and a Git LFS pointer
    with translate_parser_errors("GeoTIFF"), _open_raster(path) as raster:
        file_crs, transform = read_raster_crs(raster), raster.transform
        _validate_elevation_raster(raster, file_crs)
        subject = f"a raster of {raster.width:,} by {raster.height:,} cells"
        require_memory(8.0 * raster.width * raster.height, subject, MEMORY_HINT)
        heights = np.empty((raster.width, raster.height))
        # The displacement per column and per row. An axis whose coordinate decreases along the
        # image is reversed, so that x increases with i and y with j.
        axis_vectors = np.array([[transform.a, transform.d], [transform.b, transform.e]])
        column_sign, row_sign = np.where(axis_vectors.diagonal() < 0, -1, 1)
        for rows in _split_rows_at_blocks(raster):
            heights[::column_sign, ::row_sign].T[rows] = _read_height_rows(raster, rows)
        origin = raster.xy(
            (raster.height - 1) * (row_sign < 0), (raster.width - 1) * (column_sign < 0)
        )
    field = HeightField(Grid(origin, 1, heights.shape), heights, file_crs)
    return field, axis_vectors * [[column_sign], [row_sign]]


def _split_rows_at_blocks(raster: Any) -> list[slice]:
    """Split the rows at the boundaries of TIFF tiles or strips, so each is decompressed once."""
    block_height = raster.block_shapes[0][0]
    return split_range(
        raster.height,
        block_height * math.ceil(TILE_SIZE * WINDOW_ROW_COUNT / (block_height * raster.width)),
    )


def _read_height_rows(raster: Any, rows: slice) -> Floats:
    """Read rows of the first band, with its scale and offset applied and NaN for nodata."""
    window = (rows.start, rows.stop), (0, raster.width)
    try:
        samples = raster.read(1, window=window, masked=True, out_dtype=np.float64).filled(np.nan)
    except OSError as error:
        raise InputError("the raster is truncated or corrupt; copy or export it again") from error
    nodata_values = UNDECLARED_NODATA_VALUES if raster.nodata is None else raster.nodata
    samples[np.isin(samples, nodata_values) | (np.abs(samples) > MAX_SAMPLE_MAGNITUDE)] = np.nan
    return samples * raster.scales[0] + raster.offsets[0]


def _validate_elevation_raster(raster: Any, file_crs: Any) -> None:
    """Require one real band and an invertible geotransform whose unit is a length."""
    band_names = [band.name for band in raster.colorinterp if band.name != "alpha"]
    if len(band_names) != 1 or band_names == ["palette"] or "complex" in raster.dtypes[0]:
        raise InputError(
            f"the file is a color image or has several bands ({', '.join(band_names[:4])}); "
            "use a raster with one band of heights"
        )
    transform = raster.transform
    if transform.is_identity or not 0 < abs(transform.determinant) < MAX_COORDINATE:
        raise InputError(
            "the raster has no georeferencing, so its cell size is unknown; use a GeoTIFF "
            "(gdal_translate converts a TIFF with a world file)"
        )
    center = np.array([raster.xy(raster.height // 2, raster.width // 2)])
    if file_crs is not None and file_crs.is_geographic and is_within_degree_range(center):
        raise InputError(
            f"the raster is in {file_crs.name}, so its cell size is in degrees; "
            "reproject it with gdalwarp to a coordinate system in meters, such as UTM"
        )
