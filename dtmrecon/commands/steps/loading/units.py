"""Conversion of loaded geometry to uniform units: the unit of x on every axis.

A CRS may have, for example, meters in x and y and feet in z. The algorithms need Euclidean
distances, so they run in uniform units, and their results are converted back to CRS units.
"""

from __future__ import annotations

from typing import Any

from dtmrecon import io
from dtmrecon.commands.steps.loading.sources import get_source_name
from dtmrecon.commands.steps.run import Run
from dtmrecon.core import crs
from dtmrecon.core.geometry import Mesh, PointCloud, convert_to_cloud


def convert_to_uniform_units(
    cloud: PointCloud, source: Any, *, detect_degrees: bool = True
) -> PointCloud:
    """Convert `cloud` to uniform units, or raise an `InputError` if its CRS is geographic.

    Parameters
    ----------
    cloud : in CRS units
    source : the origin of `cloud`, which the error names
    detect_degrees : whether to also reject undeclared coordinates that resemble degrees
    """
    io.reject_geographic_coordinates(cloud, get_source_name(source), use_heuristic=detect_degrees)
    return crs.to_uniform_units(cloud)


def convert_to_shared_units(run: Run, *inputs: tuple[Any, Any]) -> list[Any]:
    """Convert several inputs to the uniform units of their common CRS, and record that CRS.

    Parameters
    ----------
    inputs : pairs of a cloud or a mesh, and its source

    Returns
    -------
    geometries : the converted clouds and meshes, in order

    Raises
    ------
    InputError : if two inputs declare different CRSs, or one declares a geographic CRS
    """
    named_systems = ((get_source_name(source), geometry.crs) for geometry, source in inputs)
    run.record_crs(crs.resolve_common_crs(named_systems))
    for geometry, source in inputs:
        cloud = convert_to_cloud(geometry) if isinstance(geometry, Mesh) else geometry
        io.reject_geographic_coordinates(cloud, get_source_name(source), use_heuristic=False)
    return [crs.scale_geometry(geometry, crs.get_axis_scales(run.crs)) for geometry, _ in inputs]
