"""Assignment of a viewpoint to each point: from the user, from the file, or by detection.

The user's viewpoints are accepted as given. A pose in a file is accepted only if its points are
consistent with it. Sensors are searched for among the remaining points, separately for those whose
pose is zero, since many programs write zero for an unknown pose.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.geometry import PointCloud
from dtmrecon.pointcloud.sensors.coverage import MAX_SENSOR_DISPERSION_RATIO, ViewCoverage
from dtmrecon.pointcloud.sensors.range_images import MIN_RAY_COUNT, group_by_viewpoint
from dtmrecon.pointcloud.sensors.search import (
    MERGE_DISTANCE_IN_RADII,
    assign_sensors_by_pattern,
    find_viewpoints,
)
from dtmrecon.spatial.duplicates import find_first_occurrences
from dtmrecon.spatial.point_ids import compute_point_ids, sort_by_id

logger = logging.getLogger(__name__)

# Without a detected sensor to confirm it, a zero pose must be this close to the cloud's center.
MAX_ORIGIN_DISTANCE_IN_RADII = 30.0
# A detected sensor confirms a zero pose within this fraction of the typical range from the origin.
ORIGIN_TOLERANCE_IN_RANGES = 0.1


class LocatedSensor(NamedTuple):
    """A sensor position, and whether the user gave it, a file stored it, or the search found it."""

    viewpoint: Floats  # shape (3,)
    source: Literal["given", "read", "found"]


class _SensorGroup(NamedTuple):
    """The sensors of the points without a pose, or those of the points with a zero pose."""

    positions: Points
    is_assigned_by_pattern: bool  # False if all points belong to the first sensor

    def get_viewpoints(self, sensor_indices: Indices) -> Points:
        """Look up each point's viewpoint. The index -1 gives NaN."""
        return np.vstack([self.positions, np.full(3, np.nan)])[sensor_indices]


_EMPTY_GROUP = _SensorGroup(np.empty((0, 3)), is_assigned_by_pattern=False)


class SensorLocator:
    """A callable that determines the viewpoints of a cloud, or of its chunks in sequence.

    Parameters
    ----------
    given_viewpoints : shape (viewpoint_count, 3)
        The user's viewpoints. If there are any, clouds are returned unchanged.
    search : False to use only the poses in the cloud, and to detect no sensor

    Attributes
    ----------
    sensors : the distinct sensors of all calls so far
    """

    def __init__(self, given_viewpoints: Points, *, search: bool = True) -> None:
        self._should_search = search
        self._has_given_viewpoints = bool(len(given_viewpoints))
        self.sensors = [
            LocatedSensor(viewpoint, "given") for viewpoint in np.unique(given_viewpoints, axis=0)
        ]
        self._rejected_poses: list[Floats] = []
        self._groups: dict[bool, _SensorGroup] = {}  # keyed by has_zero_pose

    def __call__(self, cloud: PointCloud, subsample: PointCloud | None = None) -> PointCloud:
        """Return `cloud` with validated and detected viewpoints; NaN marks an unknown one.

        If `cloud` consists of full-density regions of a larger cloud, `subsample` must be a uniform
        random subsample of that larger cloud.
        """
        if self._has_given_viewpoints:
            logger.info("Sensors: using %d given viewpoints, without a search", len(self.sensors))
            return cloud
        self._rejected_poses, self._groups, uniform_cloud = (
            [],
            {},
            cloud if subsample is None else subsample,
        )
        for pose, indices in group_by_viewpoint(self._get_valid_poses(uniform_cloud)):
            if _is_pose_consistent(ViewCoverage(uniform_cloud.points[indices]), pose):
                self._register_sensor(pose, "read", 0.0)
            else:
                logger.info(
                    "Sensors: rejected the pose %s, which its %d points contradict",
                    pose,
                    len(indices),
                )
                self._rejected_poses.append(pose)

        def detect_viewpoints(points: Points, has_zero_pose: bool) -> Points:
            uniform_points = (
                points
                if subsample is None
                else subsample.points[self._mask_unposed_points(subsample, has_zero_pose)]
            )
            self._groups[has_zero_pose], sensor_indices = self._search_sensors(
                points, uniform_points, has_zero_pose
            )
            return self._groups[has_zero_pose].get_viewpoints(sensor_indices)

        cloud = self._fill_viewpoints(cloud, detect_viewpoints)
        logger.info(
            "Sensors: %d read from the file and consistent with their points, %d found by search",
            sum(sensor.source == "read" for sensor in self.sensors),
            sum(sensor.source == "found" for sensor in self.sensors),
        )
        return cloud

    def assign_known_sensors(self, cloud: PointCloud) -> PointCloud:
        """Assign the sensors of the last call to other points of its cloud, without a search."""

        def assign_viewpoints(points: Points, has_zero_pose: bool) -> Points:
            group = self._groups.get(has_zero_pose, _EMPTY_GROUP)
            first_sensor_indices = np.zeros(len(points), int)
            return group.get_viewpoints(
                assign_sensors_by_pattern(points, [*group.positions])
                if group.is_assigned_by_pattern
                else first_sensor_indices
            )

        return self._fill_viewpoints(cloud, assign_viewpoints)

    def _fill_viewpoints(
        self, cloud: PointCloud, compute_viewpoints: Callable[[Points, bool], Points]
    ) -> PointCloud:
        """Keep valid poses, and call `compute_viewpoints(points, has_zero_pose)` for the others."""
        first_occurrences, viewpoints = (
            find_first_occurrences(cloud.points),
            self._get_valid_poses(cloud),
        )
        for has_zero_pose in (True, False):
            mask = self._mask_unposed_points(cloud, has_zero_pose) & (
                first_occurrences == np.arange(len(cloud))
            )
            if mask.any():
                points = cloud.points[mask]
                indices = np.flatnonzero(mask)[sort_by_id(points, compute_point_ids(points))]
                viewpoints[indices] = compute_viewpoints(cloud.points[indices], has_zero_pose)
        return replace(
            cloud, viewpoints=None if np.isnan(viewpoints).all() else viewpoints[first_occurrences]
        )

    def _get_valid_poses(self, cloud: PointCloud) -> Points:
        """Return each point's pose, with NaN for one that is missing, zero or rejected."""
        poses = np.full(cloud.points.shape, np.nan)
        if cloud.viewpoints is not None:
            is_valid = cloud.viewpoints.any(axis=1)
            for pose in self._rejected_poses:
                is_valid &= (cloud.viewpoints != pose).any(axis=1)
            poses[is_valid] = cloud.viewpoints[is_valid]
        return poses

    def _mask_unposed_points(self, cloud: PointCloud, has_zero_pose: bool) -> Mask:
        """Mark the points with a zero pose, or else those with a missing or rejected pose."""
        if cloud.viewpoints is None:
            return np.full(len(cloud), not has_zero_pose)
        is_zero = ~cloud.viewpoints.any(axis=1)
        return np.asarray(
            is_zero if has_zero_pose else ~is_zero & np.isnan(self._get_valid_poses(cloud)[:, 0])
        )

    def _search_sensors(
        self, points: Points, uniform_points: Points, has_zero_pose: bool
    ) -> tuple[_SensorGroup, Indices]:
        """Detect the sensors of `points`, and return them with each point's sensor index.

        `uniform_points` is a uniform random subsample of the cloud that contains `points`.
        """
        first_sensor_indices = np.zeros(len(points), int)
        if (
            min(len(points), len(uniform_points)) < MIN_RAY_COUNT
            or not (coverage := ViewCoverage(uniform_points)).has_enough_probes
        ):
            logger.debug("Sensor search skipped: fewer than %d planar points", MIN_RAY_COUNT)
            return _EMPTY_GROUP, first_sensor_indices
        viewpoints, sensor_indices = (
            find_viewpoints(points, coverage)
            if self._should_search
            else ([], first_sensor_indices - 1)
        )
        if has_zero_pose and _is_sensor_at_origin(viewpoints, coverage):
            return (
                _SensorGroup(
                    self._register_sensor(np.zeros(3), "read", 0.0)[None],
                    is_assigned_by_pattern=False,
                ),
                first_sensor_indices,
            )
        positions = [
            self._register_sensor(viewpoint, "found", MERGE_DISTANCE_IN_RADII * coverage.radius)
            for viewpoint in viewpoints
        ]
        if (sensor_indices < 0).all():
            return _EMPTY_GROUP, first_sensor_indices
        return _SensorGroup(
            np.array(positions), is_assigned_by_pattern=bool(sensor_indices.any())
        ), sensor_indices

    def _register_sensor(
        self, viewpoint: Floats, source: Literal["read", "found"], merge_distance: float
    ) -> Floats:
        """Add a sensor unless one is known within `merge_distance`; return the position to use."""
        for sensor in self.sensors:
            if np.linalg.norm(sensor.viewpoint - viewpoint) <= merge_distance:
                return sensor.viewpoint
        logger.debug("Sensor %s at %s", source, viewpoint)
        self.sensors.append(LocatedSensor(viewpoint.copy(), source))
        return viewpoint


def _is_pose_consistent(coverage: ViewCoverage, pose: Floats) -> bool:
    """Test whether the points can have been scanned from `pose`."""
    # Some files store the points in the sensor's frame, whatever the pose, so zero fits better.
    if coverage.has_enough_probes and (
        coverage.compute_dispersion(np.zeros(3))
        < MAX_SENSOR_DISPERSION_RATIO * coverage.compute_dispersion(pose)
    ):
        return False
    return coverage.is_visible_from(pose)


def _is_sensor_at_origin(detected_viewpoints: list[Floats], coverage: ViewCoverage) -> bool:
    """Test whether a zero pose is a true sensor position."""
    origin, center_distance = np.zeros(3), float(np.linalg.norm(coverage.center))
    if detected_viewpoints:
        return len(detected_viewpoints) == 1 and (
            float(np.linalg.norm(detected_viewpoints[0]))
            < ORIGIN_TOLERANCE_IN_RANGES * max(center_distance, coverage.radius)
        )
    # No sensor can be detected after uniform resampling, but the cloud may still fit the origin.
    is_near_origin = center_distance < MAX_ORIGIN_DISTANCE_IN_RADII * coverage.radius
    return is_near_origin and coverage.is_in_front_of(origin) and coverage.is_visible_from(origin)
