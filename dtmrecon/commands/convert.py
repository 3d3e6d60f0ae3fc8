"""The `convert` command: a cloud, a mesh or a field in another file format."""

from __future__ import annotations

import logging
from typing import Unpack

from dtmrecon import io
from dtmrecon.commands.steps.export import (
    check_output_path,
    export_cloud,
    export_field,
    export_mesh,
)
from dtmrecon.commands.steps.loading import (
    Source,
    get_path_suffix,
    get_source_name,
    get_source_paths,
    is_field_source,
    load_field,
    load_geometry,
)
from dtmrecon.commands.steps.loading.point_filters import filter_cloud
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.config.options import ConvertOptions, FilePath, expand_options
from dtmrecon.config.schema import CONFIG_KEYS
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Field, Mesh, PointCloud, convert_to_cloud

logger = logging.getLogger(__name__)


@expand_options
def convert(
    source: Source | Field, output: FilePath, **options: Unpack[ConvertOptions]
) -> PointCloud | Mesh | Field:
    """Write a cloud, a mesh or a field in the format that the suffix of `output` selects.

    Parameters
    ----------
    source : path, array of shape (n, 3), PointCloud, Mesh or Field
        The input. For a format that holds only clouds, a mesh gives its vertices.
    output : path
        The file to write.
    weights : str or int, optional
        The property or column with the point weights.
    classes : int, sequence of int or "all", optional
        The classes to keep. By default every point is kept, including noise and withheld points.

    Returns
    -------
    geometry : PointCloud, Mesh or Field
        What was written, after the filters and in the input's units.

    Raises
    ------
    InputError
        If the format cannot hold the input, or an option does not apply to it.
    """
    with start_run(options) as run:
        if is_field_source(source):
            return _convert_field(source, output, run)
        suffixes = tuple(dict.fromkeys(io.OUTPUT_SUFFIXES["cloud"] + io.MESH_SUFFIXES))
        check_output_path(output, suffixes, source)
        config = run.config.load
        with run.measure_stage("load"):
            geometry = load_geometry(source, columns=config.columns, weights=config.weights)
        run.record_metrics(inputs=get_source_paths(source))
        run.record_crs(geometry.crs)
        if isinstance(geometry, Mesh) and get_path_suffix(output) in io.MESH_SUFFIXES:
            return _write_as_mesh(geometry, get_source_name(source), output, run)
        return _write_as_cloud(geometry, get_source_name(source), output, run)


def _convert_field(source: Source | Field, output_path: FilePath, run: Run) -> Field:
    run.reject_unused_options(CONFIG_KEYS, "a field")
    check_output_path(output_path, "field", source)
    field = load_field(source, run)
    export_field(field, output_path, run)
    return field


def _write_as_mesh(mesh: Mesh, name: str, output_path: FilePath, run: Run) -> Mesh:
    if run.config.load.crop is not None:
        raise InputError(f"{name} is a mesh, and --crop applies only to clouds")
    run.reject_unused_options(["load.classes"], "a mesh")
    run.record_metrics(vertices=len(mesh.vertices), faces=len(mesh.faces))
    export_mesh(mesh, output_path, run)
    return mesh


def _write_as_cloud(
    geometry: PointCloud | Mesh, name: str, output_path: FilePath, run: Run
) -> PointCloud:
    suffix, cloud_suffixes = get_path_suffix(output_path), io.OUTPUT_SUFFIXES["cloud"]
    if suffix not in cloud_suffixes:
        raise InputError(
            f"{name} is a cloud, and {suffix} files hold meshes; write one of "
            f"{', '.join(cloud_suffixes)}, or make a mesh with `dtmrecon reconstruct`"
        )
    if isinstance(geometry, Mesh):
        logger.info("Omitting %d faces, because %s holds only points", len(geometry.faces), suffix)
        run.record_metrics(faces_left_out=len(geometry.faces))
        geometry = convert_to_cloud(geometry)
    run.reject_unused_options(["export.recenter", "export.up"], "a cloud")
    cloud = filter_cloud(geometry, name, run, keep_noise=True)
    export_cloud(cloud, output_path, run)
    return cloud
