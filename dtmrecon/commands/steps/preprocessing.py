"""The steps that modify a loaded cloud: synthetic corruption and duplicate removal."""

from __future__ import annotations

import logging

from dtmrecon.commands.steps.run import Run
from dtmrecon.core.geometry import PointCloud
from dtmrecon.pointcloud import corruption

logger = logging.getLogger(__name__)


def add_noise_and_outliers(cloud: PointCloud, run: Run) -> PointCloud:
    """Add Gaussian noise to the points and then append outliers, as section `outliers` says."""
    config, original_count = run.config.outliers, len(cloud)
    if not config.noise and not config.fraction:
        return cloud
    with run.measure_stage("outliers"):
        if config.noise:
            cloud = corruption.add_noise(cloud, config.noise, seed=config.seed)
        if config.fraction:
            cloud = corruption.add_outliers(
                cloud,
                config.fraction,
                margin=config.margin,
                seed=config.seed,
                clump_count=config.clumps if config.kind == "clumps" else None,
                clump_size=config.clump_size,
            )
    added_count = len(cloud) - original_count
    logger.info(
        "Added noise of standard deviation %g and %d outliers (%s) with seed %d",
        config.noise, added_count, config.kind, config.seed,
    )  # fmt: skip
    run.record_metrics(added_noise=config.noise, added_outliers=added_count, points=len(cloud))
    return cloud


def should_keep_duplicates(run: Run) -> bool:
    """Check whether m0, k or weights are set. They refer to the measure with its duplicates."""
    field = run.config.field
    return field.m0 is not None or field.k is not None or run.config.load.weights is not None


def remove_duplicate_points(cloud: PointCloud, run: Run) -> PointCloud:
    """Remove duplicates, which would bias the choice of k, unless they belong to the measure."""
    from dtmrecon.spatial.duplicates import remove_duplicates

    if should_keep_duplicates(run) or cloud.weights is not None:
        logger.info("Keeping duplicate points, because k, m0 or weights define the measure")
        return cloud
    with run.measure_stage("load"):
        distinct = remove_duplicates(cloud)
    duplicate_count = len(cloud) - len(distinct)
    logger.info("Removed %d duplicate points; %d remain", duplicate_count, len(distinct))
    run.record_metrics(repeated=duplicate_count, points=len(distinct))
    return distinct
