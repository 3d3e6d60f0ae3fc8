"""Sampling of the visible surface of Gaussian splats, at the points where cast rays terminate.

The splat centers are a poor sample of that surface: they concentrate at texture edges, are sparse
in untextured regions, and many are nearly transparent or occluded. Rays weight each splat by its
opacity and extent, never reach occluded splats, and distinguish the front from the back.
"""

from __future__ import annotations

import logging

import numpy as np
from numpy.random import Generator

from dtmrecon.core.arrays import Floats, Points, normalize_rows
from dtmrecon.core.geometry import PointCloud
from dtmrecon.pointcloud.splats.cameras import choose_cameras
from dtmrecon.spatial.gaussian_ray_casting import GaussianScene
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbor_graph import NeighborGraph
from dtmrecon.spatial.planes import compute_row_dots

logger = logging.getLogger(__name__)

# More rays would only resolve the outlines of individual splats.
RAYS_PER_SPLAT = 2
# A scene of a few large splats still gets enough points for a mesh.
MIN_SPLAT_RAY_COUNT = 10_000
# The points of the largest scenes still fit in a laptop's memory.
MAX_SPLAT_RAY_COUNT = 2_000_000
# Splats that stop a smaller fraction of the rays aimed at them have no visible surface.
MIN_HIT_FRACTION = 0.1
# Smoothing iterations on the neighbor graph, which average the directions of about 60 rays.
DIRECTION_SMOOTHING_ITERATION_COUNT = 3
# The mean of unit directions has a length of at least ½ from one side, and about 0 from both.
MIN_ONE_SIDED_LENGTH = 1 / 3
# A ray at a smaller cosine with that mean has over twice the path through the semi-transparent
# layer, and terminates too early.
MIN_INCIDENCE_COSINE = 0.5


def choose_ray_count(splat_count: int) -> int:
    """Return the number of rays that `render_splat_points` casts at `splat_count` splats."""
    return min(max(RAYS_PER_SPLAT * splat_count, MIN_SPLAT_RAY_COUNT), MAX_SPLAT_RAY_COUNT)


def render_splat_points(
    gaussians: GaussianScene, viewpoints: Points, *, seed: int
) -> PointCloud | None:
    """Cast rays at the splats, and return the colored hit points; None if too few rays hit.

    Each normal is the mean direction toward the cameras, or zero where rays arrive from both sides.

    Parameters
    ----------
    viewpoints : shape (viewpoint_count, 3), possibly empty; see `choose_cameras`
    seed : seeds the cameras and the rays
    """
    rng = np.random.default_rng(seed)
    sample_cameras = choose_cameras(gaussians, viewpoints, rng)
    targets = _sample_targets(gaussians, choose_ray_count(len(gaussians.centers)), rng)
    origins = sample_cameras(targets)
    directions = normalize_rows(targets - origins)
    depths, colors = gaussians.cast_rays(origins, directions)
    if (is_hit := np.isfinite(depths)).mean() < MIN_HIT_FRACTION:
        return None
    points = origins[is_hit] + depths[is_hit, None] * directions[is_hit]
    normals = _average_view_directions(points, -directions[is_hit])
    is_kept = ~normals.any(axis=1) | (
        compute_row_dots(normals, -directions[is_hit]) > MIN_INCIDENCE_COSINE
    )
    logger.info(
        "Splat rendering: %d of %d rays hit, and %d hits remain without the grazing ones",
        len(points),
        len(targets),
        np.count_nonzero(is_kept),
    )
    return PointCloud(points, normals, colors[is_hit].round().astype(np.uint8)).select(is_kept)


def _sample_targets(gaussians: GaussianScene, count: int, rng: Generator) -> Points:
    """Sample `count` ray targets from the Gaussians, chosen in proportion to √(opacity × area).

    That is the geometric mean of two extremes: a uniform choice undersamples untextured regions,
    and a choice by area spends all rays on the background.
    """
    areas = np.sort(gaussians.standard_deviations, axis=1)[:, 1:].prod(axis=1)
    indices = gaussians.sample_indices(np.sqrt(gaussians.alphas * areas), count)
    local_offsets = rng.normal(size=(count, 3)) * gaussians.standard_deviations[indices]
    return gaussians.centers[indices] + np.einsum(
        "na,nax->nx", local_offsets, gaussians.axes[indices]
    )


def _average_view_directions(points: Points, view_directions: Points) -> Floats:
    """Compute the normalized mean view direction around each point; zero where they cancel."""
    tree = build_kdtree(points)
    graph, means = NeighborGraph(tree), np.empty_like(view_directions)
    means[tree.order] = np.column_stack(
        [
            graph.smooth(column, DIRECTION_SMOOTHING_ITERATION_COUNT)
            for column in view_directions[tree.order].T
        ]
    )
    return normalize_rows(
        means * (compute_row_dots(means, means) > MIN_ONE_SIDED_LENGTH**2)[:, None]
    )
