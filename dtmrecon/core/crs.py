"""Coordinate reference systems (CRS): parsing, units, equivalence, and rescaling to one unit.

pyproj is imported on use, since most files declare no CRS.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dtmrecon.core.arrays import Floats, normalize_rows
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh, PointCloud

if TYPE_CHECKING:
    from pyproj import CRS

Geometry = TypeVar("Geometry", PointCloud, Mesh)

# The name of a CRS for which a file declares only the unit.
UNKNOWN_CRS_NAME = "unknown"
# Units within this relative difference count as equal. The international foot and the US survey
# foot differ by 2e-6, which does not measurably distort a shape.
UNIT_TOLERANCE = 1e-5
_AUTHORITY_CODE = re.compile(r"(?i)(?:EPSG|ESRI):\d+(?:\+\d+)?")


def parse_crs(text: str) -> CRS | None:
    """Parse WKT or an authority code such as EPSG:25832.

    Any other text gives None, because PROJ would match it to a CRS by approximate name.
    """
    if "[" not in text and not _AUTHORITY_CODE.fullmatch(text.strip()):
        return None
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    try:
        crs = CRS.from_wkt(text) if "[" in text else CRS(text.strip())
    except CRSError:
        return None
    return crs if len(crs.axis_info) > 1 else None


def format_crs(crs: CRS) -> str:
    """Format `crs` for `parse_crs`: as an EPSG code if it has one, or else as single-line WKT."""
    codes = [component.to_epsg(min_confidence=100) for component in crs.sub_crs_list or [crs]]
    if all(codes):
        return "EPSG:" + "+".join(map(str, codes))
    return " ".join(crs.to_wkt(pretty=True).split())


def describe_crs(crs: CRS) -> dict[str, str | None]:
    """Return the name, definition and units of `crs`, as `--json` reports them."""
    first_axis, last_axis = crs.axis_info[0], crs.axis_info[-1]
    is_geographic_2d = crs.is_geographic and len(crs.axis_info) == 2
    return {
        "name": crs.name,
        "definition": format_crs(crs),
        "unit": first_axis.unit_name,
        "height_unit": None if is_geographic_2d else last_axis.unit_name,
    }


def get_meters_per_unit(crs: CRS | None) -> Floats:
    """Return the units of x, y and z in meters. In a 2D CRS, z has the horizontal unit."""
    if crs is None or crs.is_geographic:
        return np.ones(3)
    return np.array([crs.axis_info[axis].unit_conversion_factor for axis in (0, 1, -1)])


def get_axis_scales(crs: CRS | None) -> Floats:
    """Return the factors that convert x, y and z to the unit of x."""
    factors = get_meters_per_unit(crs) / get_meters_per_unit(crs)[0]
    return np.where(abs(factors - 1) < UNIT_TOLERANCE, 1.0, factors)


def scale_geometry(geometry: Geometry, factors: Floats) -> Geometry:
    """Scale each axis of a cloud or a mesh by its factor. The result has no CRS."""
    if (factors == 1).all():
        return replace(geometry, crs=None)
    changes: dict[str, Any] = {"crs": None}
    for name in ("vertices", "points", "viewpoints"):
        if (positions := getattr(geometry, name, None)) is not None:
            changes[name] = positions * factors
    if geometry.normals is not None:
        changes["normals"] = scale_normals(geometry.normals, factors)
    return replace(geometry, **changes)


def scale_normals(normals: Floats, factors: Floats) -> Floats:
    """Transform the unit normals of a surface whose axes are scaled by `factors`."""
    return normals if (factors == 1).all() else normalize_rows(normals / factors)


def to_uniform_units(geometry: Geometry) -> Geometry:
    """Convert all axes to the unit of x, so that distances are Euclidean."""
    return scale_geometry(geometry, get_axis_scales(geometry.crs))


def to_crs_units(geometry: Geometry, crs: CRS | None) -> Geometry:
    """Invert `to_uniform_units`, and attach `crs`."""
    return replace(scale_geometry(geometry, 1 / get_axis_scales(crs)), crs=crs)


def resolve_common_crs(inputs: Iterable[tuple[str, CRS | None]]) -> CRS | None:
    """Return the most complete CRS of the (name, CRS) pairs, or raise if two of them differ.

    An input with no CRS is assumed to be in that of the others.
    """
    declared = [(name, crs) for name, crs in inputs if crs is not None]
    if not declared:
        return None
    reference_name, reference = max(declared, key=lambda pair: len(_get_components(pair[1])))
    for name, crs in declared:
        if not _are_equivalent(reference, crs):
            raise InputError(
                f"{reference_name} is in {_format_with_units(reference)}, "
                f"and {name} in {_format_with_units(crs)}; "
                "reproject them to one coordinate system, with PDAL or pyproj"
            )
    return reference


def _get_components(crs: CRS) -> dict[bool, CRS]:
    """Return the known horizontal and vertical components, keyed by `is_vertical`."""
    components = (item.source_crs if item.is_bound else item for item in crs.sub_crs_list or [crs])
    return {item.is_vertical: item for item in components if item and not _is_unknown(item)}


def _is_unknown(component: CRS) -> bool:
    return component.name == UNKNOWN_CRS_NAME and (
        component.is_vertical or component.is_engineering
    )


def _are_equivalent(a: CRS, b: CRS) -> bool:
    """Compare units and components. Different WKT that PROJ maps to one EPSG code is equal."""
    first, second = _get_components(a), _get_components(b)
    return np.allclose(get_meters_per_unit(a), get_meters_per_unit(b), rtol=1e-9, atol=0) and all(
        first[key].equals(second[key], ignore_axis_order=True)
        or (first[key].to_epsg() or 0) == second[key].to_epsg()
        for key in first.keys() & second.keys()
    )


def _format_with_units(crs: CRS) -> str:
    units = dict.fromkeys(axis.unit_name for axis in crs.axis_info)
    return f"{crs.name} ({' and '.join(units)})"
