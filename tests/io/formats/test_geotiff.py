"""GeoTIFF elevation rasters, checked against rasterio and tifffile."""

import sys

import numpy as np
import pytest
import rasterio
import tifffile
from pyproj import CRS
from rasterio import Affine

from dtmrecon import DtmreconError, Grid, HeightField, InputError, io
from dtmrecon.core import crs
from dtmrecon.io.formats import geokeys

NORTH_UP_TRANSFORM = Affine(2, 0, 500_000, 0, -2, 5_400_000)
FEET_HEIGHT_CRS = geokeys.add_vertical_crs(CRS(26910), {geokeys.VERTICAL_UNITS_KEY: 9002})
UNIT_ONLY_CRS = crs.parse_crs('LOCAL_CS["unknown",UNIT["foot",0.3048]]')


def evaluate_plane(x, y):
    return 0.25 * (x - 500_000) - 0.5 * (y - 5_400_000)


def compute_cell_centers(transform, shape):
    """Return the x and y of each cell's center, shape (2, *shape)."""
    rows, columns = np.indices(shape) + 0.5
    return np.tensordot(np.reshape(transform, (3, 3))[:2], [columns, rows, np.ones(shape)], 1)


def make_height_field(shape=(5, 7), base_height=0.0, raster_crs=None):
    """Sample the plane on a grid, with one cell of nodata."""
    grid = Grid((500_000, 5_400_000), 0.5, shape)
    x, y = grid.get_positions(np.arange(grid.size)).T
    heights = base_height + evaluate_plane(x, y).reshape(shape)
    heights[1, 2] = np.nan
    return HeightField(grid, heights, raster_crs)


def write_with_rasterio(
    path, values, transform=NORTH_UP_TRANSFORM, raster_crs=25832, *, customize=None, **profile
):
    """Write a raster without dtmrecon. `customize` receives the open dataset."""
    bands = np.array(values, ndmin=3)
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with rasterio.open(
        path, "w", dtype=bands.dtype, transform=transform, crs=raster_crs, **shape, **profile
    ) as raster:
        raster.write(bands)
        if customize:
            customize(raster)
    return path


def test_written_cells_match_their_map_coordinates(tmp_path, monkeypatch):
    monkeypatch.setattr("dtmrecon.io.formats.geotiff.raster.WINDOW_ROW_COUNT", 256)
    io.write_heights(field := make_height_field((300, 270)), path := tmp_path / "dem.tif")
    assert list(tmp_path.iterdir()) == [path]
    with rasterio.open(path) as raster:
        values = raster.read(1, masked=True)
        x, y = compute_cell_centers(raster.transform, values.shape)
        assert raster.transform.e < 0 and raster.nodata == -9999
    assert (values == evaluate_plane(x, y)).all()
    assert (x[values.mask].tolist(), y[values.mask].tolist()) == ([500_000.5], [5_400_001])
    with tifffile.TiffFile(path) as file:
        page = file.pages[0]
        assert page.is_tiled and "DEFLATE" in page.compression.name and page.dtype == np.float32
    restored = io.read_heights(path)
    assert restored.grid == field.grid
    assert np.array_equal(restored.heights, field.heights, equal_nan=True)


@pytest.mark.parametrize("base_height", [8848.123, 1e6 + 0.003, -9999.0])
def test_round_trip_preserves_millimeters_and_heights_near_nodata(tmp_path, base_height):
    field = make_height_field(base_height=base_height)
    io.write_heights(field, path := tmp_path / "dem.tif")
    np.testing.assert_allclose(io.read_heights(path).heights, field.heights, rtol=0, atol=0.0005)


@pytest.mark.parametrize(
    ("raster_crs", "geokey_crs"),
    [(CRS("EPSG:26910+6360"),) * 2, (FEET_HEIGHT_CRS, CRS(26910)), (UNIT_ONLY_CRS,) * 2],
    ids=["compound", "feet without EPSG code", "unit only"],
)
def test_crs_round_trips_and_geokeys_have_correct_units(tmp_path, raster_crs, geokey_crs):
    io.write_heights(make_height_field(raster_crs=raster_crs), path := tmp_path / "dem.tif")
    assert io.read_heights(path).crs == raster_crs
    with rasterio.open(path, "r+") as raster:
        gdal_crs = CRS(raster.crs.to_wkt())
        assert gdal_crs.name == geokey_crs.name
        assert np.allclose(crs.get_meters_per_unit(gdal_crs), crs.get_meters_per_unit(geokey_crs))
        assert "foot" in raster.units[0]
        raster.crs = "EPSG:25832"  # changing the GeoKeys invalidates DTMRECON_CRS
    assert "32N" in io.read_heights(path).crs.name


@pytest.mark.parametrize(
    ("transform", "raster_type"),
    [
        (NORTH_UP_TRANSFORM, "Point"),
        (Affine(2, 0, 500_000, 0, 2, 5_400_000), "Area"),
        (Affine(-2, 0, 500_000, 0, -6, 5_400_000), "Area"),
        (Affine(1, 3, 500_000, 3, 1, 5_400_000), "Area"),
    ],
)
def test_affine_raster_becomes_upward_facing_mesh(tmp_path, transform, raster_type):
    values = evaluate_plane(*compute_cell_centers(transform, (4, 6)))
    write_with_rasterio(
        path := tmp_path / "a.TIFF",
        values,
        transform,
        customize=lambda raster: raster.update_tags(AREA_OR_POINT=raster_type),
    )
    mesh = io.read_mesh(path)
    assert len(mesh.faces) == 30 and mesh.normals[:, 2].min() > 0 and mesh.crs == CRS(25832)
    assert np.allclose(mesh.vertices[:, 2], evaluate_plane(*mesh.vertices.T[:2]), rtol=0, atol=1e-6)
    if abs(transform.a) != abs(transform.e) or transform.b:
        with pytest.raises(InputError, match="not square"):
            io.read_heights(path)


def test_band_scale_offset_and_unit_are_applied(tmp_path):
    def set_band_metadata(raster):
        raster.scales, raster.offsets, raster.units = [0.5], [100], ["ft"]

    write_with_rasterio(
        path := tmp_path / "a.tif",
        np.int16([[2, 4], [-1, 8]]),
        nodata=-1,
        customize=set_band_metadata,
    )
    field = io.read_heights(path)
    assert np.array_equal(field.heights, [[np.nan, 101], [104, 102]], equal_nan=True)
    assert crs.get_meters_per_unit(field.crs).tolist() == [1, 1, 0.3048]


@pytest.mark.parametrize("nodata", [np.nan, -9999, -3.4028235e38, "mask"])
def test_undeclared_nodata_is_recognized(tmp_path, nodata):
    values = np.float32([[1, 0 if nodata == "mask" else nodata], [2, 3]])
    write_mask = (lambda raster: raster.write_mask(values > 0)) if nodata == "mask" else None
    mesh = io.read_mesh(write_with_rasterio(tmp_path / "a.tif", values, customize=write_mask))
    assert sorted(mesh.vertices[:, 2]) == [1, 2, 3]


def test_invalid_raster_is_rejected_with_cause(tmp_path):
    path, values = tmp_path / "a.tif", np.ones((50, 50), np.float32)

    def assert_rejected(message):
        with pytest.raises(InputError, match=f"a.tif: .*{message}"):
            io.read_mesh(path)
        path.unlink()

    write_with_rasterio(path, np.zeros((3, 4, 4), np.uint8))
    assert_rejected("color image")
    tifffile.imwrite(path, values)
    assert_rejected("no georeferencing")
    write_with_rasterio(path, values, Affine(1e-4, 0, 8, 0, -1e-4, 50), 4326)
    assert_rejected("degrees")
    write_with_rasterio(path, values, nodata=1)
    assert_rejected("no-data value")
    path.write_bytes(write_with_rasterio(path, values).read_bytes()[:5000])
    assert_rejected("truncated")
    path.write_text('<VRTDataset rasterXSize="4" rasterYSize="4"><VRTRasterBand/></VRTDataset>')
    assert_rejected("not a valid GeoTIFF")
    sparse_profile = {"tiled": True, "blockxsize": 8192, "blockysize": 8192, "sparse_ok": True}
    rasterio.open(
        path, "w", "GTiff", 10**6, 10**6, 1, None, NORTH_UP_TRANSFORM, "uint8", **sparse_profile
    ).close()
    assert_rejected("of memory")


def test_gdal_virtual_file_system_path_is_rejected():
    with rasterio.MemoryFile(ext=".tif") as file:
        write_with_rasterio(file.name, np.ones((2, 2)))
        with pytest.raises(InputError, match="no such file"):
            io.read_heights(file.name)


def test_incomplete_write_leaves_no_file(tmp_path):
    resource = pytest.importorskip("resource")
    io.write_heights(field := make_height_field((90, 90)), path := tmp_path / "a.tif")
    size, limits = path.stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    path.unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 50, limits[1]))
    try:
        with pytest.raises(DtmreconError, match="cannot be written"):
            io.write_heights(field, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_missing_rasterio_is_reported_by_output_check(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rasterio", None)
    io.check_output(tmp_path / "preview.tif", io.IMAGE_SUFFIXES)
    with pytest.raises(DtmreconError, match=r"pip install .*geotiff"):
        io.check_output(tmp_path / "dem.tif", "heights")
