"""Sensor location and inlier classification on the coarse level of a cloud."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from dtmrecon import io
from dtmrecon.commands.steps.distance_field import validate_neighbor_count
from dtmrecon.commands.steps.loading.splats import is_rendered
from dtmrecon.commands.steps.loading.viewpoints import get_configured_viewpoints
from dtmrecon.commands.steps.run import Run
from dtmrecon.core import crs
from dtmrecon.core.arrays import Floats
from dtmrecon.core.axes import ROTATIONS_TO_Y_UP
from dtmrecon.core.geometry import PointCloud
from dtmrecon.io.precision import require_supported_extent

# Modules with kernels are imported on use, so that commands that need none start faster.
if TYPE_CHECKING:
    from dtmrecon.pointcloud.orientation.priors import OrientationPriors
    from dtmrecon.pointcloud.samples import OrientedSamples
    from dtmrecon.pointcloud.sampling import SamplingResult
    from dtmrecon.pointcloud.sensors.locator import LocatedSensor, SensorLocator

logger = logging.getLogger(__name__)


def locate_cloud_sensors(
    cloud: PointCloud, run: Run, apply_locator: Callable[[SensorLocator], PointCloud]
) -> tuple[PointCloud, list[LocatedSensor]]:
    """Locate the sensors that scanned `cloud`. Points rendered from splats are not searched.

    Parameters
    ----------
    cloud : the coarse level, in uniform units
    apply_locator : runs a locator on the whole cloud, and returns the updated coarse level

    Returns
    -------
    cloud : the coarse level, with the viewpoint of each point where it is known
    sensors : in uniform units
    """
    from dtmrecon.pointcloud.sensors.locator import SensorLocator

    locator = SensorLocator(
        get_configured_viewpoints(run) * crs.get_axis_scales(run.crs),
        search=not run.config.load.no_sensor_search,
    )
    with run.measure_stage("sensors"):
        if not is_rendered(cloud):
            cloud = apply_locator(locator)
        return cloud, locator.sensors


def get_sensor_viewpoints(sensors: list[LocatedSensor], run: Run) -> list[Floats]:
    """Return each sensor's position, with shape (3,), in CRS units."""
    return [sensor.viewpoint / crs.get_axis_scales(run.crs) for sensor in sensors]


def classify_coarse_inliers(
    cloud: PointCloud, sensors: list[LocatedSensor], run: Run, *, total_point_count: int
) -> SamplingResult:
    """Find the inliers and the oriented surface samples of the coarse level.

    Parameters
    ----------
    cloud, sensors : the results of `locate_cloud_sensors`
    total_point_count : the size of the whole cloud, of which `cloud` may be a uniform subsample
    """
    from dtmrecon.pointcloud.airborne import is_airborne_survey
    from dtmrecon.pointcloud.orientation.priors import NO_PRIORS, find_orientation_priors
    from dtmrecon.pointcloud.sampling import CORRELATED_NOISE_FACTOR, compute_samples

    field, surface = run.config.field, run.config.surface
    total_point_count = total_point_count or len(cloud)
    is_las = io.is_las_header(cloud.header)
    validate_neighbor_count(total_point_count, run)
    require_supported_extent(cloud.points)
    with run.measure_stage("inliers"):
        k = field.k if field.m0 is None else round(field.m0 * total_point_count)
        if is_rendered(cloud):
            priors = NO_PRIORS._replace(has_consistent_normals=True)
            smoothing = CORRELATED_NOISE_FACTOR * surface.smoothing
        else:
            priors = find_orientation_priors(
                cloud,
                sensors,
                is_survey=is_las,
                search_sensors=not run.config.load.no_sensor_search,
            )._replace(up=_get_up_vector(run))
            smoothing = surface.smoothing
        result = compute_samples(
            cloud,
            priors,
            k=k,
            noise=surface.noise,
            smoothing=smoothing,
            total_point_count=total_point_count,
        )
        is_airborne = is_airborne_survey(
            cloud.points,
            meters_per_unit=crs.get_meters_per_unit(run.crs)[0],
            is_survey=is_las or run.crs is not None,
        )
    orientation_source = _get_orientation_source(cloud, sensors, priors)
    logger.info("Orientation from %r, with %d sensors", orientation_source, len(sensors))
    run.record_metrics(
        airborne=is_airborne,
        viewpoints=[viewpoint.tolist() for viewpoint in get_sensor_viewpoints(sensors, run)],
        viewpoint_sources=[sensor.source for sensor in sensors],
        sides_from=orientation_source,
    )
    record_sample_metrics(result.samples, len(cloud), int(result.inlier_mask.sum()), run)
    return result


def compute_median_k(samples: OrientedSamples) -> float:
    """Compute the median of the neighbor counts, which vary with the local scale."""
    return float(np.median(samples.neighbor_counts))


def record_sample_metrics(
    samples: OrientedSamples, point_count: int, inlier_count: int, run: Run
) -> None:
    """Record the median k, noise and spacing of `samples`, and the inlier and outlier counts."""
    k = compute_median_k(samples)
    noise, spacing = float(np.median(samples.noise)), float(np.median(samples.spacings))
    logger.info(
        "%d of %d points are inliers; medians: k=%g, noise=%.4g, spacing=%.4g",
        inlier_count, point_count, k, noise, spacing,
    )  # fmt: skip
    run.record_metrics(k=k, m0=k / point_count, noise=noise, spacing=spacing)
    run.record_metrics(inliers=inlier_count, outliers=point_count - inlier_count)


def _get_up_vector(run: Run) -> Floats | None:
    """Return the unit vector along the given up axis, or None if none was given."""
    return None if run.up_axis is None else np.array(ROTATIONS_TO_Y_UP[run.up_axis], float)[1]


def _get_orientation_source(
    cloud: PointCloud, sensors: list[LocatedSensor], priors: OrientationPriors
) -> str:
    """Return the value of `sides_from`: the available evidence with the highest precedence."""
    if is_rendered(cloud):
        return "splats"
    if sensors or cloud.viewpoints is not None:
        return "viewpoints"
    if priors.has_consistent_normals:
        return "normals"
    if priors.is_seen_from_above:
        return "above"
    return "density" if len(priors.orientation_viewpoints) else "shape"
