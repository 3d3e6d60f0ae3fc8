"""Validation of the poses in a file against its points."""

from dataclasses import replace

import numpy as np
import pytest
from scenes import SCAN_SETUPS, simulate_scene_scan
from support.solids import sample_unit_sphere

from dtmrecon import PointCloud
from dtmrecon.pointcloud.sensors.locator import SensorLocator

DEPTH_FRAME_SCAN, THREE_TRIPOD_SCAN = "room, one depth frame", "room, three tripods"
CAMERA_POSITION = np.array(SCAN_SETUPS[DEPTH_FRAME_SCAN][2][0])


def locate_sensors(points, pose):
    """Return the cloud with its viewpoints, and each sensor's source and approximate position."""
    locator = SensorLocator(np.empty((0, 3)))
    cloud = locator(PointCloud(points, viewpoints=np.broadcast_to(pose, points.shape)))
    return cloud, [
        (source, pytest.approx(viewpoint, abs=0.03)) for viewpoint, source in locator.sensors
    ]


def test_correct_poses_are_accepted():
    scan = simulate_scene_scan(THREE_TRIPOD_SCAN)
    cloud, sensors = locate_sensors(scan.points, scan.viewpoints)
    np.testing.assert_array_equal(cloud.viewpoints, scan.viewpoints)
    assert [source for source, _ in sensors] == ["read"] * 3


def test_zero_pose_is_accepted_for_sensor_at_origin():
    cloud, sensors = locate_sensors(
        simulate_scene_scan(DEPTH_FRAME_SCAN).points - CAMERA_POSITION, np.zeros(3)
    )
    assert not cloud.viewpoints.any() and sensors == [("read", (0, 0, 0))]


def test_zero_pose_is_accepted_after_voxel_resampling():
    points = simulate_scene_scan(DEPTH_FRAME_SCAN).points - CAMERA_POSITION
    voxel_corners = np.unique(np.floor(points / 0.08), axis=0) * 0.08
    resampled = voxel_corners + np.random.default_rng(0).uniform(0, 0.02, voxel_corners.shape)
    assert locate_sensors(resampled, np.zeros(3))[1] == [("read", (0, 0, 0))]


def test_wrong_zero_pose_is_replaced_by_detected_sensor():
    assert locate_sensors(simulate_scene_scan(DEPTH_FRAME_SCAN).points + [9, 0, 0], np.zeros(3))[
        1
    ] == [("found", CAMERA_POSITION + [9, 0, 0])]


def test_pose_is_rejected_for_points_in_sensor_frame():
    assert locate_sensors(
        simulate_scene_scan(DEPTH_FRAME_SCAN).points - CAMERA_POSITION, [-3, -3, 1]
    )[1] == [("found", (0, 0, 0))]


@pytest.mark.parametrize(("center", "pose"), [(0, 0), (0.3, 0), (3, 0), (0, 3)])
def test_pose_is_rejected_for_object_scanned_from_all_sides(center, pose):
    cloud, sensors = locate_sensors(sample_unit_sphere(10_000) + center, np.full(3, float(pose)))
    assert cloud.viewpoints is None and not sensors


def test_chunks_and_duplicates_share_one_sensor():
    locator, points = (
        SensorLocator(np.empty((0, 3))),
        simulate_scene_scan("street, one turn").points,
    )
    for in_chunk in (points[:, 0] < 0.5, points[:, 0] >= 0.5):
        chunk = locator(PointCloud(np.repeat(points[in_chunk], 2, axis=0)))
        assert (chunk.viewpoints == locator.sensors[0].viewpoint).all()
    assert len(locator.sensors) == 1


def test_given_viewpoints_skip_search():
    cloud = replace(PointCloud(sample_unit_sphere(1000)), viewpoints=np.ones((1000, 3)))
    locator = SensorLocator(np.ones((2, 3)))
    assert locator(cloud) is cloud and [sensor.source for sensor in locator.sensors] == ["given"]
