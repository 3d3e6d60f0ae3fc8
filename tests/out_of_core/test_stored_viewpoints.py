"""Viewpoints of stored scans that span several chunks and exceed the size of the subsample."""

from dataclasses import replace

import numpy as np
import pytest
from scenes import DEPTH_CAMERA, SCAN_SETUPS, simulate_scene_scan
from support.solids import sample_unit_sphere

from dtmrecon import PointCloud
from dtmrecon.out_of_core import planning
from dtmrecon.out_of_core.executor import open_executor
from dtmrecon.out_of_core.partition import PartitionTile
from dtmrecon.out_of_core.stages import sampling
from dtmrecon.out_of_core.stages.viewpoints import assign_stored_viewpoints
from dtmrecon.out_of_core.storage.stored_cloud import store_cloud
from dtmrecon.pointcloud.scan_pattern import RoundingSteps, collect_range_differences
from dtmrecon.pointcloud.sensors.locator import SensorLocator
from dtmrecon.pointcloud.sensors.range_images import iter_range_images
from dtmrecon.runtime.parallel import split_range
from dtmrecon.spatial.hashing import hash_points


@pytest.fixture
def store_with_viewpoints(tmp_path, monkeypatch):
    """A function that stores a cloud, and returns it with its subsample and the located sensors."""

    def store(cloud, max_chunk_rows):
        monkeypatch.setattr(planning, "MAX_CHUNK_ROWS", max_chunk_rows)
        locator, chunks = (
            SensorLocator(np.empty((0, 3))),
            map(cloud.select, split_range(len(cloud), 6000)),
        )
        with open_executor(None, tmp_path, process_count=1) as execute:
            stored, subsample = store_cloud(
                chunks, tmp_path, execute, max_subsample_count=15_000, keep_duplicates=False
            )
            subsample = assign_stored_viewpoints(
                stored,
                subsample,
                planning.MemoryBudget.from_available_memory(None),
                execute,
                locator,
            )
        return stored, subsample, locator.sensors

    return store


def load_all_points(stored):
    return stored.load_cells(np.ones(stored.partition.cell_count, bool))


def test_sensors_of_shuffled_scans_are_found_across_chunks(store_with_viewpoints):
    scan = simulate_scene_scan("room, three tripods")
    stored, subsample, sensors = store_with_viewpoints(PointCloud(scan.points), 45_000)
    assert len(sensors) == 3
    is_correct = np.linalg.norm(load_all_points(stored).viewpoints - scan.viewpoints, axis=1) < 0.05
    assert is_correct.mean() > 0.75  # as for a cloud in memory
    is_subsampled = np.isin(hash_points(scan.points), hash_points(subsample.points))
    np.testing.assert_array_equal(
        subsample.viewpoints, load_all_points(stored).viewpoints[is_subsampled]
    )


def test_chunked_depth_frame_gives_one_sensor_and_its_range_steps(store_with_viewpoints):
    scene, _, poses = SCAN_SETUPS["room, one depth frame"]
    points = replace(DEPTH_CAMERA, disparity_step=0.006).scan(scene, poses).points - poses[0]
    points = points[np.argsort(points[:, 2] / np.linalg.norm(points, axis=1))]
    frame = PointCloud(points, viewpoints=np.zeros_like(points))
    stored, subsample, sensors = store_with_viewpoints(frame, 20_000)
    assert [sensor.source for sensor in sensors] == ["read"]

    tiles = [PartitionTile(n, 16 + n, stored.partition.boxes[16 + n], 0) for n in range(16)]
    actual = sampling._estimate_quantization(
        stored, subsample, tiles, lambda function, items, _: [*map(function, items)]
    )
    expected = RoundingSteps.estimate(
        points, [collect_range_differences(iter_range_images(points, frame.viewpoints))]
    )
    ranges = np.quantile(np.linalg.norm(points, axis=1), [0.1, 0.5, 0.9])
    steps = [rounding.range_steps[0, 0, 0].interpolate(ranges) for rounding in (actual, expected)]
    assert steps[0] == pytest.approx(steps[1], rel=0.1) and steps[0].all()


def test_valid_poses_are_kept(store_with_viewpoints):
    scan = simulate_scene_scan("room, three tripods")
    stored, _, sensors = store_with_viewpoints(
        PointCloud(scan.points, viewpoints=scan.viewpoints), 20_000
    )
    assert [sensor.source for sensor in sensors] == ["read"] * 3
    np.testing.assert_array_equal(load_all_points(stored).viewpoints, scan.viewpoints)


def test_placeholder_pose_is_dropped_from_cloud_and_subsample(store_with_viewpoints):
    points = sample_unit_sphere(12_000) + 5
    stored, subsample, sensors = store_with_viewpoints(
        PointCloud(points, viewpoints=0 * points), 8000
    )
    assert (
        not sensors and subsample.viewpoints is None and load_all_points(stored).viewpoints is None
    )
