"""The export stage, and the checks that let an unusable output fail before the computation.

Every function that accepts None as `output_path` then writes and checks nothing.
"""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtmrecon import io
from dtmrecon.commands.steps.loading import ChunkStream, get_path_suffix, get_source_paths
from dtmrecon.commands.steps.run import Run
from dtmrecon.config.options import FilePath
from dtmrecon.core.arrays import Points
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Field, HeightField, Mesh, PointCloud
from dtmrecon.io.registry import CLOUD_WRITERS, FIELD_WRITERS
from dtmrecon.io.tables.table import list_attribute_names

logger = logging.getLogger(__name__)

UNNAMED_COLUMN_SUFFIXES = tuple(
    suffix for suffix, writer in CLOUD_WRITERS.items() if not writer.stores_properties
)
ANY_DIMENSION_SUFFIXES = tuple(
    suffix for suffix, writer in CLOUD_WRITERS.items() if writer.stores_any_dimension
)
# How the metric `not_written` refers to the CRS.
CRS_ATTRIBUTE_NAME = "coordinate system"


class OutputPaths(NamedTuple):
    """The files that `reconstruct` writes. Each is None if it is not requested."""

    surface: FilePath | None
    preview: FilePath | None
    report: FilePath | None


def check_output_path(
    output_path: FilePath | None, kind: str | tuple[str, ...], *sources: object
) -> None:
    """Raise an `InputError` if `output_path` cannot be written, or is one of `sources`.

    `kind` is the type of the content, such as "cloud" or "mesh", or the allowed suffixes.
    """
    if output_path is not None:
        io.check_output(output_path, kind, inputs=get_source_paths(*sources))


def check_output_supports_properties(output_path: FilePath | None, option: str) -> None:
    """Raise an `InputError` if the format would lose the property that `option` adds."""
    if output_path is not None and get_path_suffix(output_path) in UNNAMED_COLUMN_SUFFIXES:
        raise InputError(f"{output_path} cannot hold what {option} adds; write .ply, .csv or .las")


def check_output_dimension(output_path: FilePath | None, cloud: PointCloud) -> None:
    """Raise an `InputError` if `cloud` is not 3D and the format holds only 3D points."""
    if cloud.points.shape[1] != 3:
        check_output_path(output_path, ANY_DIMENSION_SUFFIXES)


def check_output_precision(output_path: FilePath | None, points: Points, run: Run) -> None:
    """Raise an `InputError` if the mesh format's precision is too low for `points`."""
    if output_path is not None:
        io.check_mesh_precision(output_path, points, recenter=run.config.export.recenter)


def export_mesh(mesh: Mesh, output_path: FilePath | None, run: Run) -> None:
    """Write `mesh`, and record its translation, its sidecar files and the omitted attributes."""
    if output_path is None:
        return
    config = run.config.export
    with run.measure_stage("export"):
        shift = io.write_mesh(
            mesh, output_path, ascii=config.ascii, up=config.up, recenter=config.recenter
        )
    run.record_metrics(
        output=os.fspath(output_path), shift=None if shift is None else shift.tolist()
    )
    if mesh.texture is not None:
        run.record_metrics(companions=list(map(os.fspath, io.get_sidecar_paths(output_path))))
    omitted = io.list_omitted_mesh_attributes(mesh, output_path, recenter=config.recenter)
    run.record_metrics(not_written=omitted)
    _log_export(f"{len(mesh.faces)} faces", output_path, omitted)


def export_height_field(field: HeightField, output_path: FilePath, run: Run) -> None:
    """Write `field` as a GeoTIFF."""
    with run.measure_stage("export"):
        io.write_heights(field, output_path)
    run.record_metrics(output=os.fspath(output_path))
    _log_export(f"a raster of shape {field.grid.shape}", output_path, [])


def export_cloud(cloud: PointCloud, output_path: FilePath | None, run: Run) -> None:
    """Write `cloud`, and record its point count and the attributes that the format omits."""
    if output_path is None:
        return
    with run.measure_stage("export"):
        omitted = list(io.write_points(cloud, output_path, ascii=run.config.export.ascii))
    run.record_metrics(output=os.fspath(output_path), written=len(cloud), not_written=omitted)
    _log_export(f"{len(cloud)} points", output_path, omitted)


def export_chunks(stream: ChunkStream, output_path: FilePath, run: Run) -> None:
    """Write `stream` as one cloud, in two passes. The caller records the point count."""
    with run.measure_stage("export"):
        omitted = io.write_point_chunks(stream, output_path, ascii=run.config.export.ascii)
    run.record_metrics(output=os.fspath(output_path), not_written=omitted)
    _log_export("the streamed points", output_path, omitted)


def export_point_values(
    cloud: PointCloud, name: str, values: NDArray[Any], output_path: FilePath | None, run: Run
) -> None:
    """Write `cloud` with `values`, of shape (point_count,), as the property `name`.

    A format with unnamed columns gets only the coordinates, and `values` as its last column.
    """
    suffix = get_path_suffix(output_path or "")
    if suffix not in UNNAMED_COLUMN_SUFFIXES:
        properties = {**cloud.properties, name: values}
        export_cloud(replace(cloud, properties=properties), output_path, run)
        return
    if CLOUD_WRITERS[suffix].is_array:
        export_cloud(PointCloud(np.column_stack([cloud.points, values])), output_path, run)
    else:
        export_cloud(PointCloud(cloud.points, properties={name: values}), output_path, run)
    omitted = list_attribute_names(cloud) + [CRS_ATTRIBUTE_NAME] * (cloud.crs is not None)
    run.record_metrics(not_written=omitted)


def export_field(field: Field, output_path: FilePath | None, run: Run) -> None:
    """Write `field`, and record whether the format omits its CRS."""
    if output_path is None:
        return
    with run.measure_stage("export"):
        io.write_field(field, output_path)
    writer = FIELD_WRITERS[get_path_suffix(output_path)]
    is_crs_omitted = field.crs is not None and not writer.stores_crs
    omitted = [CRS_ATTRIBUTE_NAME] * is_crs_omitted
    run.record_metrics(output=os.fspath(output_path), not_written=omitted)
    _log_export(f"a field of shape {field.grid.shape}", output_path, omitted)


def _log_export(content: str, output_path: FilePath, omitted: list[str]) -> None:
    omission = f"; the format omits {', '.join(omitted)}" if omitted else ""
    logger.info("Wrote %s to %s%s", content, output_path, omission)
