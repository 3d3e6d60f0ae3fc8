"""The configured distance to a measure (DTM): its mass parameter, its level and its grid.

The mass parameter is k as a count of points, or m0 = k / point_count as a fraction.
"""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, NamedTuple

from dtmrecon.commands.steps.run import Run
from dtmrecon.config.schema import FieldConfig
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Grid, PointCloud
from dtmrecon.io.precision import require_supported_extent

# Modules with kernels are imported on use, so that commands that need none start faster.
if TYPE_CHECKING:
    from dtmrecon.dtm.distance import DTM

logger = logging.getLogger(__name__)


class LevelAndGrid(NamedTuple):
    """A level of the DTM d, and a grid that contains the whole level set d = eta."""

    eta: float
    grid: Grid


def validate_neighbor_count(point_count: int, run: Run) -> None:
    """Raise an `InputError` if `field.k` exceeds `point_count`."""
    if (k := run.config.field.k) is not None and k > point_count:
        raise InputError(f"-k is {k:,}, but there are only {point_count:,} points; lower it")


def resolve_neighbor_count(point_count: int, run: Run) -> float:
    """Return k for `point_count` points: from `field.k` or `field.m0`, or else the default."""
    from dtmrecon.dtm.distance import resolve_k

    validate_neighbor_count(point_count, run)
    return resolve_k(run.config.field.m0, run.config.field.k, point_count)


def build_dtm(cloud: PointCloud, run: Run, *, total_point_count: int | None = None) -> DTM:
    """Build the DTM of `cloud`, and record m0, k and q.

    Parameters
    ----------
    cloud : in uniform units
    total_point_count : the size of the whole cloud, if `cloud` is a uniform subsample of it
        The DTM then has the whole cloud's m0, but its k is not reduced below 1.
    """
    from dtmrecon.dtm.distance import DTM

    config, total_point_count = run.config.field, total_point_count or len(cloud)
    k = resolve_neighbor_count(total_point_count, run)
    m0 = k / total_point_count
    origin = "the default" if config.k is None and config.m0 is None else "configured"
    logger.info(
        "DTM of %d points: k=%g and m0=%.4g (%s), q=%g", total_point_count, k, m0, origin, config.q
    )
    with run.measure_stage("field"):
        subsample_k = max(k * (len(cloud) / total_point_count), min(k, 1))
        dtm = DTM(cloud.points, k=subsample_k, weights=cloud.weights, q=config.q)
    run.record_metrics(m0=m0, k=k, q=dtm.q)
    return dtm


def choose_level_and_grid(dtm: DTM, run: Run) -> LevelAndGrid:
    """Choose eta and the grid from the data where they are not configured, and record both."""
    from dtmrecon.dtm.levels import choose_grid, choose_level

    resolution, voxel_size = run.config.field.resolution, run.config.field.voxel_size
    require_supported_extent(dtm.points)
    with run.measure_stage("field"):
        eta, origin = run.config.surface.eta, "surface.eta"
        if eta is None:
            eta = choose_level(dtm, resolution=resolution, voxel_size=voxel_size)
            origin = "the data"
        grid = choose_grid(dtm, eta, resolution=resolution, voxel_size=voxel_size)
    logger.info("Level eta=%.6g, from %s", eta, origin)
    logger.info(
        "Grid of shape %s with voxel_size=%.6g, from %s",
        grid.shape, grid.spacing, describe_voxel_size_origin(run.config.field),
    )  # fmt: skip
    run.record_metrics(eta=eta, voxel_size=grid.spacing, grid=asdict(grid))
    return LevelAndGrid(eta, grid)


def describe_voxel_size_origin(config: FieldConfig) -> str:
    """Name what determines the voxel size, for the log."""
    if config.resolution is not None:
        return "field.resolution"
    return "the data" if config.voxel_size is None else "field.voxel_size"
