"""Detection of the sensors of a cloud without poses, and assignment of its points to them.

There are two kinds of evidence. The ray pattern (`triples`, `line_voting`) locates several sensors
precisely and identifies their points, but resampling destroys it. The point density (`coverage`)
survives random subsampling, but locates only a single sensor, approximately.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points, normalize_rows
from dtmrecon.pointcloud.sensors.coverage import ViewCoverage
from dtmrecon.pointcloud.sensors.line_voting import find_candidate_viewpoints
from dtmrecon.pointcloud.sensors.triples import NEIGHBOR_RAY_COUNT, match_ray_pattern
from dtmrecon.spatial.kdtree import build_subset_kdtree
from dtmrecon.spatial.neighbors import find_nearest_point

logger = logging.getLogger(__name__)

# A candidate is accepted as a sensor if its ray pattern matches this fraction of the points.
MIN_SENSOR_POINT_FRACTION = 0.03
# Unless the patterns of all sensors match this fraction, the density is the better evidence.
MIN_PATTERN_FRACTION = 0.5
# A position from the pattern is more precise than one from the density, and is preferred unless it
# has this many times the dispersion.
MAX_PATTERN_DISPERSION_RATIO = 1.3
# Sensors are on one side of a cloud if the mean of their unit directions from it is this long.
MIN_ONE_SIDED_LENGTH = 0.7
# Two detections closer than this, in radii of the cloud, are the same sensor.
MERGE_DISTANCE_IN_RADII = 0.05
# An unmatched point takes the sensor of a matched point within this fraction of its range.
MAX_PROPAGATION_DISTANCE_IN_RANGES = 0.05


def find_viewpoints(points: Points, coverage: ViewCoverage) -> tuple[list[Floats], Indices]:
    """Detect sensors, and assign the points to them.

    Subsampling can leave enough of the pattern to locate a sensor, but too little to assign its
    points. An object that was scanned from all sides gets no sensors, since it bounds a solid and
    that determines its orientation.

    Returns
    -------
    viewpoints : the sensor positions, each of shape (3,)
    sensor_indices : shape (point_count,), indices into `viewpoints`; -1 where unknown
    """
    sensor_indices, first_sensor_indices = np.full(len(points), -1), np.zeros(len(points), int)
    candidates = list(filter(coverage.is_plausible_sensor, find_candidate_viewpoints(points)))
    logger.debug("Sensor search: the ray pattern gives %d plausible candidates", len(candidates))
    if candidates and coverage.is_in_front_of(candidates[0]):
        # The range steps of a depth camera create spurious candidates next to it.
        candidates.sort(key=coverage.compute_dispersion)
    viewpoints, is_single_layer = (
        [],
        bool(candidates) and coverage.is_single_layer_from(candidates[0]),
    )
    explains_density = is_single_layer and coverage.is_density_explained_by(candidates[0])
    is_single_frame = explains_density and coverage.is_in_front_of(candidates[0])
    if (
        candidates
        and not is_single_frame
        and (is_single_layer or coverage.contains_position(candidates[0]))
    ):
        viewpoints = (
            _extract_sensors(points, candidates, sensor_indices, coverage.radius) or candidates
        )

    if has_pattern := np.mean(sensor_indices >= 0) > MIN_PATTERN_FRACTION:
        if len(viewpoints) == 1 and is_single_layer:
            logger.info("Sensor search: the ray pattern of one sensor matches most points")
            return viewpoints, first_sensor_indices
    elif (density_estimate := coverage.estimate_sensor_position()) is not None or explains_density:
        if density_estimate is not None:
            max_dispersion = MAX_PATTERN_DISPERSION_RATIO * coverage.compute_dispersion(
                density_estimate
            )
            candidates += find_candidate_viewpoints(points, initial_guess=density_estimate)
            candidates = [
                candidate
                for candidate in candidates
                if coverage.compute_dispersion(candidate) < max_dispersion
            ] or [density_estimate]
        logger.info("Sensor search: one sensor explains the density of the points")
        return [min(candidates, key=coverage.compute_dispersion)], first_sensor_indices

    are_exterior = not any(map(coverage.contains_position, viewpoints))
    if not viewpoints or (are_exterior and _are_on_all_sides(viewpoints, coverage.center)):
        logger.info(
            "Sensor search: %s",
            "the sensors surround an object, and are discarded"
            if viewpoints
            else "neither the ray pattern nor the density gives a usable sensor",
        )
        return [], first_sensor_indices - 1
    # Layers are detected only among planar points, so in a mostly nonplanar cloud the unmatched
    # points may be the back of a thin object.
    if (sensor_indices < 0).all() or (
        are_exterior and not has_pattern and not coverage.is_mostly_planar
    ):
        logger.info(
            "Sensor search: %d sensors located, but their pattern is too weak to assign points",
            len(viewpoints),
        )
        return viewpoints, first_sensor_indices - 1
    logger.info("Sensor search: %d sensors, with points assigned by ray pattern", len(viewpoints))
    # A second pass matches more points, since those of the other sensors no longer interfere.
    _assign_matching_points(points, viewpoints, sensor_indices)
    _propagate_assignments(points, np.array(viewpoints), sensor_indices)
    return viewpoints, sensor_indices


def assign_sensors_by_pattern(points: Points, viewpoints: Sequence[Floats]) -> Indices:
    """Return each point's index into `viewpoints`, or -1, for sensors that are already located."""
    sensor_indices = np.full(len(points), -1)
    _assign_matching_points(points, viewpoints, sensor_indices)
    _assign_matching_points(points, viewpoints, sensor_indices)  # as in `find_viewpoints`
    if (sensor_indices >= 0).any():
        _propagate_assignments(points, np.array(viewpoints), sensor_indices)
    return sensor_indices


def _assign_matching_points(
    points: Points, viewpoints: Sequence[Floats], sensor_indices: Indices
) -> None:
    """Assign each unassigned point, in place, to the first sensor whose ray pattern it matches."""
    for sensor_index, viewpoint in enumerate(viewpoints):
        if len(unassigned := np.flatnonzero(sensor_indices < 0)) > NEIGHBOR_RAY_COUNT:
            sensor_indices[unassigned[match_ray_pattern(points[unassigned], viewpoint)]] = (
                sensor_index
            )


def _are_on_all_sides(viewpoints: list[Floats], center: Floats) -> bool:
    return bool(
        np.linalg.norm(normalize_rows(np.array(viewpoints) - center).mean(axis=0))
        < MIN_ONE_SIDED_LENGTH
    )


def _extract_sensors(
    points: Points, candidates: list[Floats], sensor_indices: Indices, radius: float
) -> list[Floats]:
    """Accept candidates greedily, and record their points in `sensor_indices`.

    When the candidates are exhausted, the unassigned points are searched for new ones.
    """
    viewpoints: list[Floats] = []
    tested_positions, unassigned, min_point_count = (
        np.empty((0, 3)),
        np.arange(len(points)),
        MIN_SENSOR_POINT_FRACTION * len(points),
    )
    while True:
        previous_count = len(viewpoints)
        for candidate in candidates:
            if not (
                np.linalg.norm(tested_positions - candidate, axis=1)
                < MERGE_DISTANCE_IN_RADII * radius
            ).any():
                tested_positions, is_match = (
                    np.vstack([tested_positions, candidate]),
                    match_ray_pattern(points[unassigned], candidate),
                )
                logger.debug(
                    "Sensor candidate %s matches %d points, and needs %.0f",
                    candidate,
                    np.count_nonzero(is_match),
                    min_point_count,
                )
                if is_match.sum() >= min_point_count:
                    sensor_indices[unassigned[is_match]], unassigned = (
                        len(viewpoints),
                        unassigned[~is_match],
                    )
                    viewpoints.append(candidate)
        if len(viewpoints) == previous_count or len(unassigned) < 2 * min_point_count:
            return viewpoints
        candidates = find_candidate_viewpoints(points[unassigned])


def _propagate_assignments(points: Points, viewpoints: Points, sensor_indices: Indices) -> None:
    """Give each unassigned point, in place, the sensor of a sufficiently close assigned point."""
    assigned_tree, assigned = build_subset_kdtree(points, sensor_indices >= 0)
    unassigned_tree, unassigned = build_subset_kdtree(points, sensor_indices < 0)
    nearest, distances = find_nearest_point(assigned_tree, unassigned_tree.points)
    nearest_sensors = sensor_indices[assigned[nearest]]
    ranges = np.linalg.norm(unassigned_tree.points - viewpoints[nearest_sensors], axis=1)
    sensor_indices[unassigned] = np.where(
        distances < MAX_PROPAGATION_DISTANCE_IN_RANGES * ranges, nearest_sensors, -1
    )
