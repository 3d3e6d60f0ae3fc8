"""The preview and report stages: the images and the HTML page that show a result."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dtmrecon import io
from dtmrecon.commands.configuration import config_yaml
from dtmrecon.commands.steps.export import check_output_path
from dtmrecon.commands.steps.run import Run
from dtmrecon.config.options import FilePath
from dtmrecon.core import crs
from dtmrecon.core.arrays import Floats, Mask
from dtmrecon.core.axes import ROTATIONS_TO_Y_UP
from dtmrecon.core.geometry import HeightField, Mesh, PointCloud
from dtmrecon.runtime import extras
from dtmrecon.runtime.memory import trim_heap

if TYPE_CHECKING:
    from dtmrecon.analysis.comparison.surface_metrics import PointDeviations, SurfaceComparison
    from dtmrecon.visualization.html_pages import ReportParameters
    from dtmrecon.visualization.scene import RenderScene

logger = logging.getLogger(__name__)


class PreviewContent(NamedTuple):
    """What a preview or a report shows.

    A report needs `cloud`, `inlier_mask`, `mesh` and `report_parameters`.

    Attributes
    ----------
    cloud : in uniform units; may be a subsample
    inlier_mask : shape (len(cloud),), or None if no point was classified
    mesh : in CRS units
    total_point_count : the size of the whole cloud
    viewpoint : shape (3,), in CRS units: the sensor position for the first view
    """

    cloud: PointCloud | None = None
    inlier_mask: Mask | None = None
    mesh: Mesh | None = None
    total_point_count: int = 0
    viewpoint: Floats | None = None
    report_parameters: ReportParameters | None = None


def check_preview_and_report(
    preview_path: FilePath | None, report_path: FilePath | None, *sources: object
) -> None:
    """Check the paths, the optional dependency and the memory that the requested files need."""
    check_output_path(preview_path, io.IMAGE_SUFFIXES, *sources)
    check_output_path(report_path, (".html", ".htm"), *sources)
    if report_path is not None:
        extras.import_optional("plotly", "--report")
    if preview_path is not None or report_path is not None:
        from dtmrecon.visualization.scene import require_rendering_memory

        require_rendering_memory()


def export_preview_and_report(
    content: PreviewContent,
    run: Run,
    *,
    preview_path: FilePath | None,
    report_path: FilePath | None = None,
) -> None:
    """Write the preview image and the report page of `content`, each if it has a path."""
    if preview_path is None and report_path is None:
        return
    from dtmrecon.visualization.preview import render_preview

    with run.measure_stage("preview" if preview_path else "report"):
        trim_heap()
        scene = _build_scene(content, run)
        if preview_path is not None:
            io.write_image(render_preview(_rotate_to_z_up(scene, run)), preview_path)
            _record_preview(preview_path, run)
    if report_path is not None:
        assert content.report_parameters is not None
        _export_report(scene, content.report_parameters, report_path, run)


def export_hillshade(field: HeightField, preview_path: FilePath | None, run: Run) -> None:
    """Write a hillshade of `field`, which is in CRS units, if `preview_path` is given."""
    if preview_path is None:
        return
    from dtmrecon.visualization.hillshade import render_hillshade

    with run.measure_stage("preview"):
        io.write_image(render_hillshade(field), preview_path)
    _record_preview(preview_path, run)


def export_deviation_map(
    deviations: PointDeviations,
    comparison: SurfaceComparison,
    preview_path: FilePath | None,
    run: Run,
    *,
    limit: float | None,
) -> None:
    """Write a color map of `deviations`, if `preview_path` is given.

    The color scale ends at ±`limit`. If that is None, it covers the bulk of the deviations.
    """
    if preview_path is None:
        return
    from dtmrecon.visualization.deviation_map import render_deviation_map

    with run.measure_stage("preview"):
        unit = None if run.crs is None else crs.describe_crs(run.crs)["unit"]
        image = render_deviation_map(deviations, comparison, limit=limit, unit=unit)
        io.write_image(image, preview_path)
    _record_preview(preview_path, run)


def _build_scene(content: PreviewContent, run: Run) -> RenderScene:
    """Convert `content` to uniform units, with its mesh decimated for rendering."""
    from dtmrecon.visualization.scene import RenderScene, decimate_for_rendering

    cloud, inlier_mask, mesh, total_point_count, viewpoint, _ = content
    axis_scales = crs.get_axis_scales(run.crs)
    total_face_count = 0 if mesh is None else len(mesh.faces)
    if mesh is not None:
        mesh = crs.scale_geometry(decimate_for_rendering(mesh), axis_scales)
    if viewpoint is not None:
        viewpoint = viewpoint * axis_scales
    return RenderScene(cloud, inlier_mask, mesh, total_point_count, total_face_count, viewpoint)


def _rotate_to_z_up(scene: RenderScene, run: Run) -> RenderScene:
    """Rotate the given up axis to +z, which is up in a preview."""
    if (up_axis := run.up_axis) is None or up_axis == "z":
        return scene
    return scene.rotate(np.transpose(ROTATIONS_TO_Y_UP["z"]) @ ROTATIONS_TO_Y_UP[up_axis])


def _export_report(
    scene: RenderScene, parameters: ReportParameters, report_path: FilePath, run: Run
) -> None:
    from dtmrecon.visualization import html_pages

    # The stage is measured in two parts, so that the page can show the duration of the first.
    with run.measure_stage("report"):
        trim_heap()
        context = html_pages.build_report_context(scene, parameters)
    with run.measure_stage("report"):
        html_pages.write_report(
            report_path, context, run.copy_metrics(), run.timings, config_yaml(run.config)
        )
    logger.info("Wrote the report to %s", report_path)
    run.record_metrics(report=os.fspath(report_path))


def _record_preview(preview_path: FilePath, run: Run) -> None:
    logger.info("Wrote the preview to %s", preview_path)
    run.record_metrics(preview=os.fspath(preview_path))
