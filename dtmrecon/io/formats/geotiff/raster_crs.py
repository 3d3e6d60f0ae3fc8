"""The coordinate reference system (CRS) of an open GeoTIFF dataset.

Layout
------
The GeoKeys that GDAL writes cannot represent every CRS: a vertical CRS in feet that has no EPSG
code is read back in meters. The CRS is therefore stored in three ways:

    GeoKeys                      the CRS, or its horizontal part if the units would change
    the band's unit type         the name of the vertical unit
    metadata item DTMRECON_CRS   the complete CRS, as an EPSG code or WKT
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from dtmrecon.core import crs
from dtmrecon.io.formats import geokeys

if TYPE_CHECKING:
    from pyproj import CRS

CRS_METADATA_KEY = "DTMRECON_CRS"
# A band's unit type is free text. These are the common spellings, in lower case.
EPSG_CODES_BY_UNIT_NAME = {
    **dict.fromkeys(("m", "metre", "metres", "meter", "meters"), 9001),
    **dict.fromkeys(("ft", "foot", "feet", "international foot"), 9002),
    **dict.fromkeys(("us survey foot", "us-ft", "ftus", "foot_us"), 9003),
}


def write_raster_crs(raster: Any, full_crs: CRS | None) -> None:
    """Store `full_crs`, unless it is None, in a rasterio dataset that is open for writing."""
    if full_crs is not None:
        raster.crs = _choose_geokey_crs(full_crs).to_wkt()
        raster.units = [full_crs.axis_info[-1].unit_name]
        raster.update_tags(**{CRS_METADATA_KEY: crs.format_crs(full_crs)})


def read_raster_crs(raster: Any) -> CRS | None:
    """Read the CRS of a rasterio dataset.

    Programs that reproject a raster copy its metadata, so DTMRECON_CRS is used only if it agrees
    with the GeoKeys. Otherwise the CRS is that of the GeoKeys, with the band's vertical unit.
    """
    geokey_crs = _read_geokey_crs(raster)
    full_crs = crs.parse_crs(raster.tags().get(CRS_METADATA_KEY, ""))
    if full_crs is not None and _simulate_round_trip(_choose_geokey_crs(full_crs)) == geokey_crs:
        return full_crs
    unit_code = EPSG_CODES_BY_UNIT_NAME.get((raster.units[0] or "").lower())
    return geokeys.add_vertical_crs(geokey_crs, {geokeys.VERTICAL_UNITS_KEY: unit_code})


def _read_geokey_crs(raster: Any) -> CRS | None:
    return crs.parse_crs(raster.crs.to_wkt(version="WKT2_2019")) if raster.crs else None


def _choose_geokey_crs(full_crs: CRS) -> CRS:
    """Return `full_crs` if GeoKeys preserve its units, and otherwise its horizontal part."""
    # Parsing the CRS again from its EPSG code gives each component its own code.
    canonical_crs = crs.parse_crs(crs.format_crs(full_crs)) or full_crs
    restored_crs = _simulate_round_trip(canonical_crs)
    if restored_crs is not None and np.allclose(
        crs.get_meters_per_unit(restored_crs), crs.get_meters_per_unit(full_crs), rtol=1e-9, atol=0
    ):
        return canonical_crs
    return canonical_crs.sub_crs_list[0] if canonical_crs.is_compound else canonical_crs.to_2d()


def _simulate_round_trip(written_crs: CRS) -> CRS | None:
    """Write a CRS to the GeoKeys of an in-memory raster, and return what GDAL reads back."""
    from rasterio.io import MemoryFile

    with MemoryFile() as file:
        file.open("GTiff", 1, 1, 1, dtype="uint8", crs=written_crs.to_wkt()).close()
        with file.open(driver="GTiff") as raster:
            return _read_geokey_crs(raster)
