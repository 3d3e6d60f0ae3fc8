"""The `reconstruct` command: from a raw point cloud to a finished mesh."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from dtmrecon.commands.steps.clouds import OpenedCloud, open_cloud
from dtmrecon.commands.steps.export import OutputPaths, check_output_precision, export_mesh
from dtmrecon.commands.steps.height_fields import check_surface_output, reconstruct_height_field
from dtmrecon.commands.steps.inliers import get_sensor_viewpoints
from dtmrecon.commands.steps.loading import (
    ChunkStream,
    Source,
    WeightsOption,
    convert_to_uniform_units,
    load_cloud,
    normalize_sources,
    stream_cloud,
)
from dtmrecon.commands.steps.preprocessing import add_noise_and_outliers, remove_duplicate_points
from dtmrecon.commands.steps.previews import (
    PreviewContent,
    check_preview_and_report,
    export_preview_and_report,
)
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.commands.steps.surfaces import (
    ReconstructedSurface,
    reconstruct_fitted_surface,
    reconstruct_offset_surface,
)
from dtmrecon.commands.steps.texturing import check_texture_colors, check_texture_output
from dtmrecon.commands.steps.tiling import TilingPolicy, reserve_method_memory
from dtmrecon.config.options import FilePath, ReconstructOptions, expand_options
from dtmrecon.core import crs
from dtmrecon.core.geometry import Mesh, PointCloud

logger = logging.getLogger(__name__)

# The configuration keys that only the offset surface uses,
OFFSET_SURFACE_KEYS = ("field.q",)
# those that only the surface fitted through the data uses,
FITTED_SURFACE_KEYS = (
    "load.viewpoints",
    "load.no_sensor_search",
    "surface.noise",
    "surface.smoothing",
    "surface.max_gap",
    "surface.fill_holes",
)
# and those of the DTM, which every surface uses except a height field.
DTM_KEYS = ("field.m0", "field.k", "load.weights", "surface.eta")


@expand_options
def reconstruct(
    source: Source | Sequence[Source],
    output: FilePath | None = None,
    **options: Unpack[ReconstructOptions],
) -> Mesh:
    """Reconstruct the surface that a point cloud samples, ignoring its outliers.

    An option left as None comes from the configuration or is chosen from the data. Lengths are in
    the input's units.

    Parameters
    ----------
    source : path, array of shape (n, 3), PointCloud, Mesh, or a list of these
        The input. Data frames and other libraries' clouds and meshes are accepted too. A list is
        one cloud. A mesh is sampled by area, and Gaussian splats are rendered to points.
    output : path, optional
        The mesh file to write, or a GeoTIFF for the surfaces "terrain" and "top".
    surface : {"auto", "closed", "open", "offset", "terrain", "top"}, optional
        "closed" is watertight, "open" ends where the data ends, and the default "auto" chooses
        between them for each component. "offset" is the level set d = `eta` of the distance to a
        measure d. "terrain" and "top" are the height fields of a survey's ground and of its roofs
        and canopy.
    report : path, optional
        An HTML file to write, with a 3D view and the metrics. Needs the `report` extra.
    eta : float, optional
        The level of the offset surface, as a length. Giving it selects that surface.
    viewpoint : array of shape (3,) or (source_count, 3), optional
        The sensor position, for all sources or for each. By default it is read or estimated.
    count : int, optional
        The number of points to sample on each source that is a mesh.
    seed : int, optional
        The seed for sampling meshes and splats, and for the added noise and outliers.

    Returns
    -------
    mesh : Mesh
        Has `vertices` of shape (vertex_count, 3), in the input's units and CRS, and `faces` of
        shape (face_count, 3). If `output` is a GeoTIFF, the raster is subsampled for this mesh as
        far as needed to fit in memory and to have about a million nodes at most.

    Raises
    ------
    NoSurfaceError
        If the cloud contains no surface.
    InputError
        If an input, an output or an option cannot be used.

    Examples
    --------
    >>> mesh = dtmrecon.reconstruct("scan.ply", "scan.mesh.ply", max_faces=100_000)
    """
    outputs = OutputPaths(output, options["preview"], options["report"])
    with (
        start_run(options, extra_keys=OFFSET_SURFACE_KEYS + FITTED_SURFACE_KEYS) as run,
        reserve_method_memory(is_offset_surface=run.config.surface.is_offset),
    ):
        sources = normalize_sources(source)
        _check_outputs(outputs, sources, run)
        tiling = TilingPolicy.from_options(options, output)
        _reject_options_of_other_surfaces(run)
        if run.config.surface.is_height_field:
            return reconstruct_height_field(sources, options["weights"], tiling, outputs, run)

        points = _load_points(sources, options["weights"], tiling, run)
        is_offset = run.config.surface.is_offset
        with open_cloud(points, tiling, run, is_offset_surface=is_offset) as cloud:
            if not isinstance(points, PointCloud):  # A stream has no points to check until now.
                _check_and_convert_cloud(
                    replace(cloud.coarse_cloud, crs=run.crs), sources[0], output, run
                )
            surface = _reconstruct_surface(cloud, outputs, run)
        _export_results(surface, cloud, outputs, run)
    return surface.mesh


def _check_outputs(outputs: OutputPaths, sources: Sequence[Source], run: Run) -> None:
    check_surface_output(outputs.surface, run, *sources)
    check_preview_and_report(outputs.preview, outputs.report, *sources)
    check_texture_output(outputs.surface, outputs.preview, run, *sources)


def _reject_options_of_other_surfaces(run: Run) -> None:
    config = run.config.surface
    unused_keys: tuple[str, ...]
    if config.is_height_field:
        name, unused_keys = "a height field", OFFSET_SURFACE_KEYS + FITTED_SURFACE_KEYS + DTM_KEYS
    elif config.is_offset:
        name, unused_keys = "the offset surface", FITTED_SURFACE_KEYS
    else:
        name, unused_keys = "a surface through the data", OFFSET_SURFACE_KEYS
    run.reject_unused_options(unused_keys, name)
    logger.info("Reconstructing %s: surface.kind=%s, surface.eta=%s", name, config.kind, config.eta)


def _load_points(
    sources: Sequence[Source], weights: WeightsOption, tiling: TilingPolicy, run: Run
) -> ChunkStream | PointCloud:
    """Return the points in uniform units: streamed if they need tiles, or else preprocessed."""
    if tiling.should_stream(sources, weights, run):
        stream = stream_cloud(sources, tiling.memory_budget.max_chunk_rows, run)
        return lambda: map(crs.to_uniform_units, stream())
    cloud = load_cloud(sources, run, weights=weights, sample_meshes=True)
    cloud = _check_and_convert_cloud(cloud, sources[0], tiling.output_path, run)
    return remove_duplicate_points(add_noise_and_outliers(cloud, run), run)


def _check_and_convert_cloud(
    cloud: PointCloud, first_source: Source, output_path: FilePath | None, run: Run
) -> PointCloud:
    """Run the checks that depend on the points, and return them in uniform units."""
    converted = convert_to_uniform_units(cloud, first_source)
    check_output_precision(output_path, cloud.points, run)
    check_texture_colors(cloud.colors, run)
    return converted


def _reconstruct_surface(
    cloud: OpenedCloud, outputs: OutputPaths, run: Run
) -> ReconstructedSurface:
    if run.config.surface.is_offset:
        shows_inliers = bool(outputs.preview or outputs.report)
        return reconstruct_offset_surface(cloud, run, classify_points=shows_inliers)
    return reconstruct_fitted_surface(cloud, run)


def _export_results(
    surface: ReconstructedSurface, cloud: OpenedCloud, outputs: OutputPaths, run: Run
) -> None:
    run.record_metrics(surface=surface.kind)
    export_mesh(surface.mesh, outputs.surface, run)
    content = PreviewContent(
        cloud=cloud.coarse_cloud,
        inlier_mask=surface.coarse_inlier_mask,
        mesh=surface.mesh,
        total_point_count=surface.point_count,
        viewpoint=next(iter(get_sensor_viewpoints(cloud.sensors, run)), None),
        report_parameters=surface.report_parameters,
    )
    export_preview_and_report(
        content, run, preview_path=outputs.preview, report_path=outputs.report
    )
