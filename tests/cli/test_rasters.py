"""GeoTIFF inputs of `convert`, `info` and `compare`."""

import numpy as np
import pytest
from pyproj import CRS

from dtmrecon import Grid, HeightField, write_heights

# Horizontal coordinates in meters, and heights in US survey feet.
MIXED_UNIT_CRS = CRS("EPSG:26910+6360")
METERS_PER_FOOT = 1200 / 3937


def write_constant_raster(path, shape, height):
    grid = Grid((500_000, 4_000_000), 2, shape)
    write_heights(HeightField(grid, np.full(shape, height), MIXED_UNIT_CRS), path)


def test_volumes_are_relative_to_reference_in_horizontal_unit(run_cli, run_json):
    write_constant_raster("old.tif", (6, 11), 100.0)
    write_constant_raster("new.tif", (11, 6), 110.0)
    run_cli("convert new.tif -o new.obj")
    assert run_json("info new.tif")["faces"] == 100
    volume = 1000 * METERS_PER_FOOT
    expected = {"cut": 0, "fill": volume, "net": volume, "area": 100}
    assert run_json("compare new.obj old.tif --count 100")["volumes"] == pytest.approx(expected)
    assert (
        "From new.tif (before) to old.tif (after): cut 304.8, fill 0, net -304.8 cubic metres, "
        "over an overlap of 100 square metres."
    ) in run_cli("compare old.tif new.tif --count 100").stderr
