"""The steps of `reconstruct` for the height fields of a survey: `terrain` and `top`."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dtmrecon import io
from dtmrecon.commands.steps.distance_field import describe_voxel_size_origin
from dtmrecon.commands.steps.export import (
    OutputPaths,
    check_output_path,
    check_output_precision,
    export_height_field,
    export_mesh,
)
from dtmrecon.commands.steps.finishing import finish_mesh
from dtmrecon.commands.steps.ground_classes import compute_ground_classes, merge_point_classes
from dtmrecon.commands.steps.loading import (
    ChunkStream,
    Source,
    WeightsOption,
    convert_to_uniform_units,
    get_path_suffix,
    load_cloud,
    stream_cloud,
)
from dtmrecon.commands.steps.loading.survey_properties import INPUT_INDEX_PROPERTY
from dtmrecon.commands.steps.preprocessing import add_noise_and_outliers
from dtmrecon.commands.steps.previews import (
    PreviewContent,
    export_hillshade,
    export_preview_and_report,
)
from dtmrecon.commands.steps.run import Run
from dtmrecon.commands.steps.texturing import apply_cloud_texture, check_texture_colors
from dtmrecon.commands.steps.tiling import (
    TileContext,
    TilingPolicy,
    as_chunk_stream,
    open_survey_tile_context,
    reserve_cloud_memory,
)
from dtmrecon.config.options import FilePath
from dtmrecon.core import crs
from dtmrecon.core.arrays import Colors, Indices, Mask, Points
from dtmrecon.core.errors import InputError, NoSurfaceError
from dtmrecon.core.geometry import Grid, HeightField, Mesh, PointCloud
from dtmrecon.io.tables.table import iter_row_blocks
from dtmrecon.runtime.memory import release_mapped_pages
from dtmrecon.terrain.las_classes import GROUND, NOISE_CLASSES, TERRAIN_CLASSES

if TYPE_CHECKING:
    from dtmrecon.out_of_core.stages.height_field import HeightFieldResult

logger = logging.getLogger(__name__)

# The configuration keys that affect a mesh but not a raster.
MESH_ONLY_KEYS = (
    *(f"surface.{name}" for name in ("flip", "largest", "min_part", "max_faces", "max_error")),
    *(f"export.{name}" for name in ("ascii", "up", "recenter")),
)
# The size limit of the mesh that is returned when the output is a GeoTIFF.
MAX_OVERVIEW_NODE_COUNT = 1_000_000
# The report shows a point as an inlier within this vertical distance of the height field. The unit
# is the larger of the cell size and the pulse spacing.
MAX_INLIER_DISTANCE_IN_CELLS = 1.0


class _SurveySummary(NamedTuple):
    """The result of one pass over a survey. Lengths are in the unit of x."""

    point_count: int
    pulse_spacing: float
    cell_size: float
    has_ground_by_input: dict[int, bool]  # by input index: whether any point has the ground class
    has_colors: bool


class _SurveyRaster(NamedTuple):
    """A height field in uniform units, and the points that it was built from."""

    result: HeightFieldResult
    surface_chunks: Iterator[PointCloud]  # lazy, since only a texture needs them


def check_surface_output(output_path: FilePath | None, run: Run, *sources: object) -> None:
    """Check that `output_path` is a mesh file, or a GeoTIFF for a height field."""
    if not _is_raster_path(output_path):
        check_output_path(output_path, "mesh", *sources)
    elif run.config.surface.is_height_field:
        check_output_path(output_path, "heights", *sources)
        run.reject_unused_options(MESH_ONLY_KEYS, "a GeoTIFF")
    else:
        raise InputError(
            f"{output_path}: a GeoTIFF holds a height field; add --surface terrain or --surface top"
        )


def reconstruct_height_field(
    sources: Sequence[Source],
    weights: WeightsOption,
    tiling: TilingPolicy,
    outputs: OutputPaths,
    run: Run,
) -> Mesh:
    """Build the height field of `sources`, and write `outputs`, which the caller has checked.

    Returns
    -------
    mesh : in CRS units; only a downsampled overview if the output is a GeoTIFF
    """
    if np.ndim(weights):  # type: ignore[arg-type]
        raise InputError("weights have no effect on a height field; omit them")
    points = _load_survey(sources, tiling, run)
    stream = as_chunk_stream(points, tiling)
    summary = _scan_survey(stream, sources[0], outputs.surface, run)
    if run.config.surface.kind == "terrain":
        stream = _assign_ground_weights(points, summary.has_ground_by_input, tiling, run)
    with (
        reserve_cloud_memory(points),
        open_survey_tile_context(
            lambda: map(crs.to_uniform_units, stream()), tiling, run
        ) as context,
    ):
        raster = _rasterize_survey(context, summary, _is_raster_path(outputs.surface), run)
        if outputs.surface is not None and _is_raster_path(outputs.surface):
            field = _convert_to_crs_units_inplace(raster.result.field, run)
            mesh = _triangulate_overview(field, tiling)
            export_height_field(field, outputs.surface, run)
        else:
            mesh = _triangulate_and_finish(raster, context, run)
            field = _convert_to_crs_units_inplace(raster.result.field, run)
            export_mesh(mesh, outputs.surface, run)
        export_hillshade(field, outputs.preview, run)
        if outputs.report is not None:
            _export_report(context.coarse_cloud, summary, field, mesh, outputs, run)
    return mesh


def _is_raster_path(path: FilePath | None) -> bool:
    return get_path_suffix(path or "") in io.HEIGHT_SUFFIXES


def _load_survey(
    sources: Sequence[Source], tiling: TilingPolicy, run: Run
) -> ChunkStream | PointCloud:
    if tiling.should_stream(sources, None, run):
        return stream_cloud(sources, tiling.memory_budget.max_chunk_rows, run, as_survey=True)
    return add_noise_and_outliers(load_cloud(sources, run, sample_meshes=True, as_survey=True), run)


def _scan_survey(
    stream: ChunkStream, first_source: Source, output_path: FilePath | None, run: Run
) -> _SurveySummary:
    """Measure the survey and choose the cell size. Also run the checks that need its points."""
    from dtmrecon.terrain.height_fields.footprint import measure_footprint, round_cell_size

    has_ground_by_input: dict[int, bool] = {}
    example_colors: Colors | None = None
    point_count = 0

    def iter_pulse_points() -> Iterator[Points]:
        """Yield one point per pulse, and collect the rest of the summary in the same pass."""
        nonlocal example_colors, point_count
        for chunk in filter(len, stream()):
            if not point_count:
                check_output_precision(
                    output_path, convert_to_uniform_units(chunk, first_source).points, run
                )
            point_count += len(chunk)
            input_indices = chunk.properties[INPUT_INDEX_PROPERTY]
            is_ground = chunk.properties["classification"] == GROUND
            inputs_with_ground = set(np.unique(input_indices[is_ground]))
            for index in np.unique(input_indices).tolist():
                has_ground_by_input[index] = (
                    has_ground_by_input.get(index, False) or index in inputs_with_ground
                )
            if chunk.colors is not None:
                example_colors = chunk.colors[:1].copy()
            if run.config.load.classes:
                # Selected classes may hold few first returns, and seldom two returns of one pulse.
                yield chunk.points
            else:
                yield chunk.points[chunk.properties["return_number"] <= 1]

    with run.measure_stage("load"):
        pulse_spacing, extent = measure_footprint(iter_pulse_points())
    check_texture_colors(example_colors, run)
    config = run.config.field
    configured_size = extent / (config.resolution - 1) if config.resolution else config.voxel_size
    run.record_metrics(spacing=pulse_spacing, metres_assumed=run.crs is None)
    cell_size = configured_size or round_cell_size(pulse_spacing)
    logger.info(
        "Cell size %.6g, from %s; the pulse spacing is %.4g",
        cell_size, describe_voxel_size_origin(config), pulse_spacing,
    )  # fmt: skip
    return _SurveySummary(
        point_count, pulse_spacing, cell_size, has_ground_by_input, example_colors is not None
    )


def _assign_ground_weights(
    points: ChunkStream | PointCloud,
    has_ground_by_input: dict[int, bool],
    tiling: TilingPolicy,
    run: Run,
) -> ChunkStream:
    """Return a stream without the noise, in which ground has weight 1 and other points weight 0.

    With `load.classes`, every selected point is ground. Otherwise, if any input has no ground
    class, all inputs are classified together, and those that have one keep their own classes.
    """
    stream = as_chunk_stream(points, tiling)
    is_class_selection = run.config.load.classes is not None
    classified_inputs = [index for index, has_ground in has_ground_by_input.items() if has_ground]
    if is_class_selection:
        ground_source = "classes"
    elif len(classified_inputs) == len(has_ground_by_input):
        ground_source = "file"
    else:
        ground_source = "mixed" if classified_inputs else "found"
    logger.info(
        "Ground source %r: %d of %d inputs have the ground class",
        ground_source, len(classified_inputs), len(has_ground_by_input),
    )  # fmt: skip
    should_classify = ground_source in ("mixed", "found")
    computed_classes = compute_ground_classes(points, tiling, run) if should_classify else None

    def iter_classified_chunks() -> Iterator[tuple[PointCloud, Indices]]:
        if computed_classes is None:
            yield from ((chunk, chunk.properties["classification"]) for chunk in stream())
            return
        for chunk, classes in merge_point_classes(stream(), computed_classes):
            keeps_input_class = np.isin(chunk.properties[INPUT_INDEX_PROPERTY], classified_inputs)
            yield chunk, np.where(keeps_input_class, chunk.properties["classification"], classes)

    def iter_weighted_chunks() -> Iterator[PointCloud]:
        ground_count = 0
        for chunk, classes in iter_classified_chunks():
            is_ground = np.isin(classes, TERRAIN_CLASSES) | is_class_selection
            ground_count += int(is_ground.sum())
            chunk = replace(chunk, properties={}, weights=is_ground.astype(np.float32))
            yield chunk.select(is_ground | ~np.isin(classes, NOISE_CLASSES))
        if not ground_count:
            raise NoSurfaceError(
                "no ground was found; select it with --classes, or use --surface top"
            )
        run.record_metrics(ground=ground_count, ground_from=ground_source)

    return iter_weighted_chunks


def _rasterize_survey(
    context: TileContext, summary: _SurveySummary, is_raster_output: bool, run: Run
) -> _SurveyRaster:
    from dtmrecon.out_of_core.stages import height_field

    is_top_surface = run.config.surface.kind == "top"
    spacing_in_cells = summary.pulse_spacing / summary.cell_size
    cells_per_meter = 1 / crs.get_meters_per_unit(run.crs)[0] / summary.cell_size
    has_colors = summary.has_colors and not is_raster_output
    job = height_field.HeightFieldJob(
        context.stored_cloud,
        is_top_surface,
        summary.cell_size,
        spacing_in_cells,
        cells_per_meter,
        has_colors,
    )
    with run.measure_stage("surface"):
        tiles = height_field.plan_height_field_tiles(
            job, context.coarse_cloud.points, context.tiling.memory_budget
        )
        result = height_field.build_height_field(job, tiles, context.execute)
    _record_raster_metrics(result, len(tiles), is_raster_output, run)
    return _SurveyRaster(result, height_field.iter_surface_points(job, tiles))


def _record_raster_metrics(
    result: HeightFieldResult, tile_count: int, is_raster_output: bool, run: Run
) -> None:
    grid = result.field.grid
    height_scale = crs.get_axis_scales(run.crs)[2]
    min_height, max_height = np.divide(result.height_range, height_scale).tolist()
    logger.info(
        "Built a height field of shape %s in %d tiles; %d of its %d nodes are interpolated",
        grid.shape, tile_count, result.interpolated_node_count, result.node_count,
    )  # fmt: skip
    run.record_metrics(
        surface=run.config.surface.kind,
        voxel_size=grid.spacing,
        raster={
            "shape": list(grid.shape),
            "origin": list(grid.origin),
            "cells": result.node_count,
            "min": min_height,
            "max": max_height,
            "interpolated": result.interpolated_node_count / result.node_count,
            "written": is_raster_output,
        },
    )
    if tile_count > 1:
        run.record_metrics(tiles=tile_count)


def _triangulate_and_finish(raster: _SurveyRaster, context: TileContext, run: Run) -> Mesh:
    from dtmrecon.out_of_core.stages.height_field import triangulate_in_strips

    with run.measure_stage("surface"):
        strips = triangulate_in_strips(
            raster.result, context.stored_cloud.directory, context.tiling.memory_budget
        )
    mesh = finish_mesh(context.assemble_mesh(strips, run), run).mesh
    return apply_cloud_texture(mesh, raster.surface_chunks, run)


def _convert_to_crs_units_inplace(field: HeightField, run: Run) -> HeightField:
    """Rescale the heights in blocks, and return the field with the run's CRS."""
    if (height_scale := crs.get_axis_scales(run.crs)[2]) != 1:
        for (heights,) in iter_row_blocks([field.heights.reshape(-1)]):
            heights /= height_scale
    return replace(field, crs=run.crs)


def _triangulate_overview(field: HeightField, tiling: TilingPolicy) -> Mesh:
    """Triangulate `field` at the smallest stride that meets the node and memory limits."""
    from dtmrecon.mesh.grid_triangulation import triangulate_height_field
    from dtmrecon.out_of_core.stages.height_field import BYTES_PER_MESHED_NODE

    budget_node_count = tiling.memory_budget.tile_bytes / BYTES_PER_MESHED_NODE
    max_node_count = min(MAX_OVERVIEW_NODE_COUNT, budget_node_count)
    grid, rows = field.grid, []
    stride = math.ceil(math.sqrt(grid.size / max_node_count))
    for row in field.heights[::stride]:
        rows.append(np.array(row[::stride]))
        release_mapped_pages(row)
    heights = np.array(rows)
    overview_grid = Grid(grid.origin, stride * grid.spacing, heights.shape)
    return triangulate_height_field(HeightField(overview_grid, heights, field.crs))


def _export_report(
    coarse_cloud: PointCloud,
    summary: _SurveySummary,
    field: HeightField,
    mesh: Mesh,
    outputs: OutputPaths,
    run: Run,
) -> None:
    """Write the report, after recording the metrics that it shows and that a raster lacks."""
    from dtmrecon.dtm.distance import choose_default_k
    from dtmrecon.mesh.statistics import compute_mesh_statistics
    from dtmrecon.visualization.html_pages import ReportParameters

    if coarse_cloud.weights is None:
        is_inlier = _mask_points_near_field(coarse_cloud.points, field, summary.pulse_spacing, run)
    else:
        is_inlier = coarse_cloud.weights > 0
    k = choose_default_k(len(coarse_cloud))
    run.record_metrics(k=k)
    if _is_raster_path(outputs.surface):  # The overview did not pass through `finish_mesh`.
        run.record_metrics(mesh=asdict(compute_mesh_statistics(crs.to_uniform_units(mesh))))
    content = PreviewContent(
        replace(coarse_cloud, weights=None),
        is_inlier,
        mesh,
        summary.point_count,
        report_parameters=ReportParameters(k),
    )
    export_preview_and_report(content, run, preview_path=None, report_path=outputs.report)


def _mask_points_near_field(
    points: Points, field: HeightField, pulse_spacing: float, run: Run
) -> Mask:
    """Mark the `points`, in uniform units, that are near the height of their nearest node."""
    grid = field.grid
    nodes = ((points[:, :2] - grid.origin) / grid.spacing).round().clip(0, np.array(grid.shape) - 1)
    heights = field.heights[tuple(nodes.astype(np.int64).T)] * crs.get_axis_scales(run.crs)[2]
    release_mapped_pages(field.heights)
    max_distance = MAX_INLIER_DISTANCE_IN_CELLS * max(grid.spacing, pulse_spacing)
    return np.abs(points[:, 2] - heights) <= max_distance
