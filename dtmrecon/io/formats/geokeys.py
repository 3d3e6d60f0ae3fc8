"""The coordinate reference system (CRS) in GeoTIFF's GeoKeys (OGC 19-008r4).

LAS stored its CRS as GeoKeys before it adopted WKT. laspy reads only the EPSG code of the
horizontal CRS, and so misses a vertical unit such as feet; this module reads the units too.

Layout
------
The GeoKeyDirectoryTag is an array of little-endian uint16: a header of four values, then four
values per key:

    KeyID, TIFFTagLocation, Count, ValueOffset

If TIFFTagLocation is 0, ValueOffset is the value itself. Otherwise it is an index into the
GeoDoubleParamsTag, an array of float64, or into the GeoAsciiParamsTag, where the value has Count
characters and ends with "|". In LAS, each tag is a record whose record ID is the tag's number.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dtmrecon.core import crs

if TYPE_CHECKING:
    from pyproj import CRS

KEY_DIRECTORY_TAG = 34735
DOUBLE_PARAMS_TAG = 34736
ASCII_PARAMS_TAG = 34737

MODEL_TYPE_KEY = 1024  # GTModelTypeGeoKey
CITATION_KEY = 1026  # GTCitationGeoKey
GEODETIC_CRS_KEY = 2048  # GeodeticCRSGeoKey
PROJECTED_CRS_KEY = 3072  # ProjectedCRSGeoKey
PROJECTED_CITATION_KEY = 3073  # ProjectedCitationGeoKey
LINEAR_UNITS_KEY = 3076  # ProjLinearUnitsGeoKey
VERTICAL_CRS_KEY = 4096  # VerticalGeoKey
VERTICAL_UNITS_KEY = 4099  # VerticalUnitsGeoKey
# ProjectionGeoKey, ProjMethodGeoKey, and the parameters of a user-defined projection.
PROJECTION_KEYS = (3074, 3075, *range(3078, 3097))

MODEL_TYPE_PROJECTED, MODEL_TYPE_GEOGRAPHIC = 1, 2
# Assumed for a geographic model that has no valid EPSG code.
DEFAULT_GEOGRAPHIC_CRS = "EPSG:4326"


def parse_geokey_crs(records: Mapping[int, bytes]) -> CRS | None:
    """Parse the CRS that GeoKeys declare.

    A projection without an EPSG code becomes a local CRS with the declared name and unit.

    Parameters
    ----------
    records : the content of each GeoTIFF tag, by tag number
    """
    keys = _parse_key_directory(records)
    return add_vertical_crs(_build_horizontal_crs(keys), keys)


def add_vertical_crs(horizontal_crs: CRS | None, keys: Mapping[int, Any]) -> CRS | None:
    """Combine a horizontal CRS with the vertical CRS or the vertical unit that `keys` declare.

    `horizontal_crs` is returned unchanged if it already has three axes, or if `keys` add nothing
    to it: no vertical CRS, and no unit other than the horizontal one.

    Parameters
    ----------
    keys : the value of each GeoKey, by KeyID
    """
    from pyproj.crs import CompoundCRS

    vertical_crs = _build_vertical_crs(keys)
    if horizontal_crs is None or vertical_crs is None or len(horizontal_crs.axis_info) > 2:
        return horizontal_crs
    components = [horizontal_crs, vertical_crs]
    if horizontal_crs.is_geographic or vertical_crs.name != crs.UNKNOWN_CRS_NAME:
        return CompoundCRS(f"{horizontal_crs.name} + {vertical_crs.name}", components)
    has_same_unit = vertical_crs.axis_info[0].unit_name == horizontal_crs.axis_info[0].unit_name
    return horizontal_crs if has_same_unit else CompoundCRS(horizontal_crs.name, components)


def _parse_key_directory(records: Mapping[int, bytes]) -> dict[int, Any]:
    """Return the value of each GeoKey, an int, a float or a str, by KeyID."""
    directory, double_params, ascii_params = (
        records.get(tag, b"") for tag in (KEY_DIRECTORY_TAG, DOUBLE_PARAMS_TAG, ASCII_PARAMS_TAG)
    )
    keys: dict[int, Any] = {}
    entries = directory[8 : len(directory) // 8 * 8]  # without the header or an incomplete entry
    for key_id, location, count, value_offset in struct.iter_unpack("<4H", entries):
        if location == ASCII_PARAMS_TAG:
            text = ascii_params[value_offset : value_offset + count].decode("latin-1")
            keys[key_id] = text.strip("\0").partition("|")[0]
        elif location == DOUBLE_PARAMS_TAG and 8 * (value_offset + 1) <= len(double_params):
            (keys[key_id],) = struct.unpack_from("<d", double_params, 8 * value_offset)
        elif not location:
            keys[key_id] = value_offset
    return keys


def _build_horizontal_crs(keys: Mapping[int, Any]) -> CRS | None:
    """Build a projected CRS from its EPSG code, or else a geographic CRS, or else a local one."""
    unit, model_type = _find_linear_unit(keys.get(LINEAR_UNITS_KEY)), keys.get(MODEL_TYPE_KEY)
    if model_type != MODEL_TYPE_GEOGRAPHIC and (
        projected_crs := crs.parse_crs(f"EPSG:{keys.get(PROJECTED_CRS_KEY)}")
    ):
        return _replace_linear_unit(projected_crs, unit)
    parameters = [
        f"{key}={keys[key]:.10}" for key in PROJECTION_KEYS if type(keys.get(key)) is float
    ]
    parameters += [f"{key}={keys[key]}" for key in PROJECTION_KEYS if type(keys.get(key)) is int]
    if model_type == MODEL_TYPE_GEOGRAPHIC or (
        model_type != MODEL_TYPE_PROJECTED and not parameters and not unit
    ):
        fallback = DEFAULT_GEOGRAPHIC_CRS if model_type == MODEL_TYPE_GEOGRAPHIC else ""
        return crs.parse_crs(f"EPSG:{keys.get(GEODETIC_CRS_KEY)}") or crs.parse_crs(fallback)
    if unit is None:
        return None
    citation = str(
        keys.get(PROJECTED_CITATION_KEY) or keys.get(CITATION_KEY) or "a custom projection"
    )
    name = citation.replace('"', "'") if parameters else crs.UNKNOWN_CRS_NAME
    # The datum's name lists the parameters, so two projections with one citation compare unequal.
    datum = " ".join(["GeoTIFF keys", *parameters])
    return _replace_linear_unit(
        crs.parse_crs(f'LOCAL_CS["{name}",LOCAL_DATUM["{datum}",0],UNIT["metre",1]]'), unit
    )


def _build_vertical_crs(keys: Mapping[int, Any]) -> CRS | None:
    """Build a vertical CRS from its EPSG code, or else an unnamed one with the declared unit."""
    from pyproj import CRS
    from pyproj.database import get_codes

    unit = _find_linear_unit(keys.get(VERTICAL_UNITS_KEY))
    if str(keys.get(VERTICAL_CRS_KEY)) in get_codes("EPSG", "VERTICAL_CRS"):
        return _replace_linear_unit(CRS.from_epsg(keys[VERTICAL_CRS_KEY]), unit)
    name = crs.UNKNOWN_CRS_NAME
    wkt = f'VERT_CS["{name}",VERT_DATUM["{name}",2005],UNIT["metre",1]]'
    return unit and _replace_linear_unit(CRS.from_wkt(wkt), unit)


def _find_linear_unit(epsg_code: Any) -> Any:
    """Return the pyproj Unit with this EPSG code, or None."""
    from pyproj.database import get_units_map

    units = get_units_map("EPSG", "linear").values()
    return next((unit for unit in units if unit.code == str(epsg_code)), None)


def _replace_linear_unit(base_crs: CRS | None, unit: Any) -> CRS | None:
    """Give every axis `unit`. As in GDAL, a declared unit overrides that of the EPSG code."""
    if base_crs is None or unit is None or base_crs.is_geographic or base_crs.is_compound:
        return base_crs
    if unit.name == base_crs.axis_info[0].unit_name:
        return base_crs
    # The EPSG identifier is dropped, since it denotes the CRS in its original unit.
    projjson = {key: value for key, value in base_crs.to_json_dict().items() if key != "id"}
    for axis in projjson["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit.name}
        axis["unit"]["conversion_factor"] = unit.conv_factor
    return base_crs.from_json_dict(projjson)
