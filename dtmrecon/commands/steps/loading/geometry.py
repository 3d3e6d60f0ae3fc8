"""Loading one source, from a file or from memory, without filtering or unit conversion."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from dtmrecon import io
from dtmrecon.commands.steps.loading.sources import (
    Source,
    get_source_name,
    get_source_paths,
    is_path,
)
from dtmrecon.commands.steps.loading.viewpoints import assign_viewpoints
from dtmrecon.commands.steps.run import Run
from dtmrecon.config.schema import LoadConfig
from dtmrecon.core import crs
from dtmrecon.core.arrays import Floats, as_points
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Field, Mesh, PointCloud, get_finite_mask
from dtmrecon.core.interop import is_data_frame
from dtmrecon.io.validation import validate_cloud_attributes, validate_mesh
from dtmrecon.mesh.sampling import sample_by_area

logger = logging.getLogger(__name__)


def load_geometry(
    source: Any,
    *,
    columns: str | None = None,
    weights: str | None = None,
    any_dimension: bool = False,
    weight_values: ArrayLike | None = None,
) -> PointCloud | Mesh:
    """Load the cloud or the mesh in `source`, in its own units.

    Non-finite points are dropped, and counted in the cloud's `dropped`.

    Parameters
    ----------
    source : a path, an array, a data frame, or a cloud or mesh of any supported library
    columns : the coordinate columns of a file or a data frame, as in `load.columns`
    weights : the property or column that holds the weights
    any_dimension : whether to accept points that are not 3D
    weight_values : shape (point_count,), the weights of a source that is in memory
    """
    if is_path(source):
        return io.read_geometry(
            source, columns=columns, weights=weights, any_dimension=any_dimension
        )
    geometry = io.convert_external_object(
        source, columns=columns, weights=weights, any_dimension=any_dimension
    )
    if isinstance(geometry, Mesh):
        mesh = validate_mesh(geometry)
        if not len(mesh.faces):
            raise InputError("a mesh needs faces, and this one has none")
        return mesh
    if weight_values is not None:
        geometry = replace(geometry, weights=cast(Floats, weight_values))
    cloud = _validate_cloud(geometry)
    if cloud.points.shape[1] != 3 and not any_dimension:
        raise InputError(f"points must have shape (n, 3), not {cloud.points.shape}")
    if weights is not None and not is_data_frame(source):
        cloud = _use_property_as_weights(cloud, weights)
    return _drop_non_finite_points(cloud)


def load_mesh(source: Source, run: Run) -> Mesh:
    """Load the mesh in `source`, or raise an `InputError` if it is a cloud."""
    name = get_source_name(source)
    with run.measure_stage("load"):
        mesh = load_geometry(source)
    if not isinstance(mesh, Mesh):
        raise InputError(f"{name} has points but no triangles; this command needs a mesh")
    logger.info("Loaded %s: %d vertices, %d faces", name, len(mesh.vertices), len(mesh.faces))
    return mesh


def load_field(source: Any, run: Run) -> Field:
    """Load a `Field` or a field file, and record its path and CRS."""
    with run.measure_stage("load"):
        field = source if isinstance(source, Field) else io.read_field(source)
    logger.info("Loaded %s: a field of shape %s", get_source_name(source), field.grid.shape)
    run.record_metrics(inputs=get_source_paths(source))
    run.record_crs(field.crs)
    return field


def sample_mesh_surface(mesh: Mesh, config: LoadConfig) -> PointCloud:
    """Sample `config.count` points uniformly by area. They are in the units of `mesh`."""
    logger.info(
        "Sampling %d points on %d faces with seed %d", config.count, len(mesh.faces), config.seed
    )
    cloud = sample_by_area(crs.to_uniform_units(mesh), config.count, seed=config.seed)
    return crs.to_crs_units(cloud, mesh.crs)


def _validate_cloud(cloud: PointCloud) -> PointCloud:
    """Convert a cloud that the caller built to float64, and check the shapes of its arrays."""
    try:
        cloud = replace(cloud, points=np.ascontiguousarray(cloud.points, dtype=np.float64))
    except (TypeError, ValueError):
        raise InputError(
            "the input must be a path, a cloud, a mesh, a data frame or an array of points"
        ) from None
    # zeros_like disables the range check, since non-finite points are dropped later.
    as_points(cloud.points, reduce_to_extremes=np.zeros_like)
    cloud = validate_cloud_attributes(cloud)
    if cloud.viewpoints is None:
        return cloud
    if (shape := np.shape(cloud.viewpoints)) not in ((3,), (len(cloud), 3)):
        raise InputError(f"viewpoints must have shape (3,) or {(len(cloud), 3)}, not {shape}")
    viewpoints = np.asarray(cloud.viewpoints, dtype=np.float64)
    is_known = np.isfinite(viewpoints).all(axis=-1, keepdims=True)
    return assign_viewpoints(cloud, np.where(is_known, viewpoints, np.nan))


def _use_property_as_weights(cloud: PointCloud, name: str) -> PointCloud:
    if name not in cloud.properties:
        raise InputError(
            f"--weights: the cloud has no property {name!r}; "
            f"it has {', '.join(cloud.properties) or 'none'}"
        )
    return validate_cloud_attributes(replace(cloud, weights=cloud.properties[name]))


def _drop_non_finite_points(cloud: PointCloud) -> PointCloud:
    """Drop and count the non-finite points, and check the range of the remaining weights."""
    is_finite = get_finite_mask(cloud)
    if not is_finite.all():
        cloud = replace(cloud.select(is_finite), dropped=cloud.dropped + int((~is_finite).sum()))
    weights = cloud.weights
    if weights is not None and len(is_finite) and not (weights.any() and weights.min() >= 0):
        raise InputError("weights must be 0 or more, and not all 0")
    return cloud
