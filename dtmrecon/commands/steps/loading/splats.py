"""Gaussian splats as input: rendering them to surface points, and classifying them by those."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from dtmrecon.commands.steps.loading.viewpoints import get_configured_viewpoints
from dtmrecon.commands.steps.run import Run
from dtmrecon.core.arrays import Floats, Mask, Points
from dtmrecon.core.geometry import PointCloud, concatenate_clouds
from dtmrecon.io.formats import splats
from dtmrecon.runtime.memory import require_memory

logger = logging.getLogger(__name__)

# Maps splats to their inlier mask, shape (n,), and their normals, shape (n, 3).
SplatClassifier: TypeAlias = Callable[[PointCloud], tuple[Mask, Points]]

# The header of rendered points. Their normals are lines of sight, so no sensor is searched for.
RENDERED_HEADER = "rendered from splats"
# The Gaussians in input order and in tree order, and the temporary arrays that build them.
BYTES_PER_SPLAT = 700
# A ray, its hit point, and that point's row of the neighbor graph.
BYTES_PER_RAY = 350


def are_splats(clouds: Iterable[PointCloud]) -> bool:
    """Check whether every cloud is 3D and has the scales and rotations of Gaussian splats."""
    return all(
        cloud.points.shape[1] == 3 and splats.has_covariance_columns(cloud.properties)
        for cloud in clouds
    )


def is_rendered(cloud: PointCloud) -> bool:
    """Check whether `cloud` is a result of `render_splat_chunks`."""
    return isinstance(cloud.header, str) and cloud.header == RENDERED_HEADER


def render_splat_chunks(chunks: Iterable[PointCloud], run: Run) -> PointCloud | None:
    """Cast rays at the splats of all `chunks` together, from `load.viewpoints` if given.

    Returns
    -------
    cloud : the points of the visible surface, or None if the splats show none
    """
    from dtmrecon.pointcloud.splats.rendering import choose_ray_count, render_splat_points
    from dtmrecon.spatial.gaussian_ray_casting import GaussianScene

    renderable_chunks, splat_count = [], 0
    with run.measure_stage("load"):
        for chunk in chunks:
            splat_count += len(chunk)
            require_memory(
                BYTES_PER_SPLAT * splat_count + BYTES_PER_RAY * choose_ray_count(splat_count),
                f"rendering {splat_count:,} splats",
                "raise --max-memory, or select a region with --crop",
            )
            renderable_chunks.append(_select_renderable_splats(chunk))
        cloud = concatenate_clouds(renderable_chunks)
        if not len(cloud):
            logger.info("None of the %d splats is renderable; using their centers", splat_count)
            return None
    with run.measure_stage("render"):
        assert cloud.colors is not None
        axes = splats.decode_principal_axes(cloud.properties)
        deviations = splats.decode_standard_deviations(cloud.properties)
        scene = GaussianScene(cloud.points, axes, deviations, _get_opacities(cloud), cloud.colors)
        rendered = render_splat_points(
            scene, get_configured_viewpoints(run), seed=run.config.load.seed
        )
    if rendered is None:
        logger.info("The %d splats show no surface; using their centers", splat_count)
        return None
    logger.info("Rendered %d surface points from %d splats", len(rendered), splat_count)
    run.record_metrics(rendered=len(rendered))
    return replace(rendered, header=RENDERED_HEADER, crs=run.crs)


def build_splat_classifier(surface_points: Points, surface_normals: Points) -> SplatClassifier:
    """Build a classifier whose inliers are the splats that overlap the rendered surface.

    A splat overlaps it if the distance from its center to the nearest surface point is less than
    its largest cutoff radius plus that point's gap distance. It then gets that point's normal.

    Parameters
    ----------
    surface_points, surface_normals : shape (point_count, 3), the inliers of the rendered cloud
    """
    from dtmrecon.pointcloud.samples import GAP_DISTANCE_IN_SPACINGS
    from dtmrecon.spatial.gaussian_ray_casting import compute_cutoff_radii
    from dtmrecon.spatial.kdtree import build_kdtree
    from dtmrecon.spatial.neighbor_graph import NeighborGraph
    from dtmrecon.spatial.neighbors import find_nearest_point

    tree = build_kdtree(surface_points)
    gap_distances = GAP_DISTANCE_IN_SPACINGS * NeighborGraph(tree).spacings

    def classify_splats(chunk: PointCloud) -> tuple[Mask, Points]:
        is_renderable, is_inlier = _mask_renderable_splats(chunk), np.zeros(len(chunk), bool)
        tree_indices, distances = find_nearest_point(tree, chunk.points)
        scales = {name: chunk.properties[name][is_renderable] for name in splats.SCALE_COLUMNS}
        deviations = splats.decode_standard_deviations(scales)
        radii = compute_cutoff_radii(deviations, _get_opacities(chunk)[is_renderable]).max(axis=1)
        is_inlier[is_renderable] = (distances - gap_distances[tree_indices])[is_renderable] < radii
        nearest_normals = surface_normals[tree.order[tree_indices]]
        return is_inlier, np.where(is_inlier[:, None], nearest_normals, 0.0)

    return classify_splats


def _get_opacities(cloud: PointCloud) -> Floats:
    """Return the opacities in [0, 1]. Weights override them, and are opaque from 1."""
    if cloud.weights is None:
        return splats.decode_opacities(cloud.properties)
    return cloud.weights.clip(0, 1)


def _mask_renderable_splats(cloud: PointCloud) -> Mask:
    return (_get_opacities(cloud) > 0) & splats.are_covariances_valid(cloud.properties)


def _select_renderable_splats(cloud: PointCloud) -> PointCloud:
    """Select the splats that can stop a ray, with only the attributes that rendering needs."""
    properties = cloud.properties
    covariance_columns = splats.SCALE_COLUMNS + splats.ROTATION_COLUMNS
    return PointCloud(
        cloud.points,
        colors=splats.decode_base_colors(properties) if cloud.colors is None else cloud.colors,
        weights=_get_opacities(cloud),
        properties={name: properties[name] for name in covariance_columns},
    ).select(_mask_renderable_splats(cloud))
