"""The steps from an opened cloud of any size to its finished 3D surface."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dtmrecon.commands.steps.clouds import OpenedCloud
from dtmrecon.commands.steps.distance_field import (
    build_dtm,
    choose_level_and_grid,
    describe_voxel_size_origin,
    resolve_neighbor_count,
)
from dtmrecon.commands.steps.finishing import SurfaceSupport, finish_mesh
from dtmrecon.commands.steps.inliers import classify_coarse_inliers, compute_median_k
from dtmrecon.commands.steps.run import Run
from dtmrecon.commands.steps.texturing import apply_cloud_texture, iter_selected_points
from dtmrecon.core.arrays import Mask
from dtmrecon.core.geometry import Mesh
from dtmrecon.visualization.html_pages import ReportParameters

if TYPE_CHECKING:
    from dtmrecon.mesh.statistics import MeshStatistics
    from dtmrecon.pointcloud.sampling import SamplingResult

logger = logging.getLogger(__name__)


class ReconstructedSurface(NamedTuple):
    """A finished surface.

    Attributes
    ----------
    mesh : in CRS units
    kind : "closed", "open", "mixed" or "offset"
    coarse_inlier_mask : shape (coarse_point_count,), or (0,) if no point was classified
    point_count : the size of the whole cloud
    report_parameters : what a report of this surface needs
    """

    mesh: Mesh
    kind: str
    coarse_inlier_mask: Mask
    point_count: int
    report_parameters: ReportParameters


def sample_coarse_level(cloud: OpenedCloud, run: Run) -> SamplingResult:
    """Find the scale, the inliers and the oriented samples of the coarse level of `cloud`."""
    return classify_coarse_inliers(
        cloud.coarse_cloud, cloud.sensors, run, total_point_count=cloud.total_point_count
    )


def reconstruct_fitted_surface(cloud: OpenedCloud, run: Run) -> ReconstructedSurface:
    """Reconstruct the surface through the inliers: `surface.kind` auto, closed or open."""
    from dtmrecon.reconstruction.surface import reconstruct_surface, resolve_voxel_size

    field_config, config = run.config.field, run.config.surface
    coarse = sample_coarse_level(cloud, run)
    voxel_size = resolve_voxel_size(
        coarse.samples, field_config.resolution, field_config.voxel_size
    )
    samples, inlier_chunks, point_count, outlier_count = cloud.compute_full_resolution_samples(
        coarse, voxel_size
    )
    coarse_inlier_mask = coarse.inlier_mask
    del coarse  # Frees its arrays before the memory peak of the next stage.

    with run.measure_stage("surface"):
        surface = reconstruct_surface(
            samples, surface=config.kind, voxel_size=voxel_size, max_gap=config.max_gap
        )
    support = SurfaceSupport(
        samples.subsample, surface.voxel_size, surface.interpolated_area_fraction
    )
    _record_fit_metrics(support, run)

    mesh, statistics = finish_mesh(cloud.assemble_mesh(surface.tile_meshes), run, support)
    mesh = apply_cloud_texture(mesh, inlier_chunks, run)
    report_parameters = ReportParameters(
        compute_median_k(samples.subsample),
        is_closed=statistics.closed,
        outlier_count=outlier_count,
    )
    return ReconstructedSurface(
        mesh, _classify_closure(statistics), coarse_inlier_mask, point_count, report_parameters
    )


def reconstruct_offset_surface(
    cloud: OpenedCloud, run: Run, *, classify_points: bool
) -> ReconstructedSurface:
    """Reconstruct the level set d = eta of the DTM d.

    The inliers are the points with d ≤ eta. They are computed only for a texture or if
    `classify_points` is set.
    """
    dtm = build_dtm(cloud.coarse_cloud, run, total_point_count=cloud.total_point_count)
    eta, grid = choose_level_and_grid(dtm, run)
    with run.measure_stage("surface"):
        tile_meshes = cloud.extract_level_set(dtm, grid, eta)
        classify_points |= run.config.export.texture is not None
        is_inlier = dtm(cloud.coarse_cloud.points) <= eta if classify_points else np.empty(0, bool)
    mesh, statistics = finish_mesh(cloud.assemble_mesh(tile_meshes), run)
    mesh = apply_cloud_texture(mesh, iter_selected_points(cloud.coarse_cloud, is_inlier), run)
    k = resolve_neighbor_count(cloud.total_point_count, run)
    report_parameters = ReportParameters(k, dtm.q, statistics.closed)
    return ReconstructedSurface(
        mesh, "offset", is_inlier, cloud.input_point_count, report_parameters
    )


def _record_fit_metrics(support: SurfaceSupport, run: Run) -> None:
    logger.info(
        "Meshed with voxel_size=%.6g, from %s; %.1f%% of the area is interpolated across gaps",
        support.voxel_size,
        describe_voxel_size_origin(run.config.field),
        100 * support.interpolated_area_fraction,
    )
    run.record_metrics(
        voxel_size=support.voxel_size,
        smoothing=run.config.surface.smoothing,
        spanned=support.interpolated_area_fraction,
    )


def _classify_closure(statistics: MeshStatistics) -> str:
    if statistics.closed_parts == statistics.parts:
        return "closed"
    return "mixed" if statistics.closed_parts else "open"
