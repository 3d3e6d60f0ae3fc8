"""Range images: rounding steps, mixed pixels, scan lines and free space."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.random import default_rng
from scenes import DEPTH_CAMERA, SCAN_SETUPS, SPINNING_LIDAR, evaluate_room_sdf, simulate_scene_scan

from dtmrecon.pointcloud.sensors.mixed_pixels import find_mixed_pixels
from dtmrecon.pointcloud.sensors.range_images import build_range_image, group_by_viewpoint
from dtmrecon.pointcloud.sensors.range_steps import compute_second_differences, estimate_range_steps
from dtmrecon.pointcloud.sensors.scan_lines import MAX_GAP_STRETCH, interpolate_scan_lines
from dtmrecon.pointcloud.sensors.visibility import compute_ray_clearances
from dtmrecon.spatial.kdtree import build_kdtree

VIEWPOINT = np.array([0.0, 0.0, 1.8])


def estimate_pixel_steps(image):
    return estimate_range_steps(compute_second_differences(image)).interpolate(image.ranges)


def build_scan_image(scan):
    return build_range_image(scan.points, scan.viewpoints[0])


def evaluate_ground_sdf(x, y, z):
    return z + 0 * x


def test_grouping_omits_unknown_viewpoints_and_small_scans():
    positions = np.array([[1.0, 2, 3], [4, 5, 6], [np.nan] * 3, [7, 8, 9]])
    labels = default_rng(0).permutation(np.repeat(range(4), [300, 500, 400, 10]))
    groups = {
        tuple(viewpoint): indices.tolist()
        for viewpoint, indices in group_by_viewpoint(positions[labels])
    }
    assert groups == {tuple(positions[n]): np.flatnonzero(labels == n).tolist() for n in (0, 1)}


@pytest.mark.parametrize("step", [0.003, 0.006])
def test_depth_camera_step_grows_with_squared_range(step):
    camera = replace(DEPTH_CAMERA, disparity_step=step)
    image = build_scan_image(
        camera.scan(evaluate_room_sdf, SCAN_SETUPS["room, one depth frame"][2])
    )
    assert np.quantile(estimate_pixel_steps(image) / image.ranges**2, [0.1, 0.9]) == pytest.approx(
        step, rel=0.25
    )


@pytest.mark.parametrize("noise", [0, 0.003, 0.05])
def test_noise_and_edges_are_not_range_steps(noise):
    scene, tripod, sensor_positions = SCAN_SETUPS["room, one tripod"]
    assert not estimate_pixel_steps(
        build_scan_image(replace(tripod, noise=noise).scan(scene, sensor_positions))
    ).any()


@pytest.mark.parametrize("name", ["room, one depth frame", "room, three tripods"])
def test_mixed_pixels_are_detected_and_valid_pixels_kept(name):
    scan = simulate_scene_scan(name)
    is_mixed = find_mixed_pixels(scan.points, scan.viewpoints, np.arange(len(scan.points)))
    assert is_mixed[np.abs(evaluate_room_sdf(*scan.points.T)) > 0.15].mean() > 0.85
    assert is_mixed[scan.inliers].mean() < 0.005


def test_ground_at_grazing_angle_is_not_mixed():
    points = np.column_stack([default_rng(0).uniform(-60, 60, (30_000, 2)), np.zeros(30_000)])
    viewpoints = np.broadcast_to(VIEWPOINT, points.shape)
    assert find_mixed_pixels(points, viewpoints, np.arange(len(points))).mean() < 0.002


def test_scan_line_interpolation_bounds_ground_gaps():
    tree = build_kdtree(
        replace(SPINNING_LIDAR, outlier_fraction=0, max_range=17)
        .scan(evaluate_ground_sdf, [VIEWPOINT])
        .points
    )
    scan_lines = interpolate_scan_lines(build_range_image(tree.points, VIEWPOINT), tree)
    assert np.abs(scan_lines.points[:, 2]).max() < 0.03
    radii = np.sort(np.hypot(*np.vstack([tree.points, scan_lines.points])[:, :2].T))
    beam_spacings = np.radians(34 / 31) * np.hypot(radii[:-1], VIEWPOINT[2])
    assert (np.diff(radii) / beam_spacings).max() < MAX_GAP_STRETCH + 0.2
    assert np.median(scan_lines.gaps) == pytest.approx(0.3, abs=0.1)


def test_scan_lines_are_not_interpolated_across_edges():
    scene, _, _ = SCAN_SETUPS["street, one turn"]
    tree = build_kdtree((scan := simulate_scene_scan("street, one turn")).points)
    new_points = interpolate_scan_lines(
        build_range_image(tree.points, scan.viewpoints[0]), tree
    ).points
    assert len(new_points) > 3000 and (np.abs(scene(*new_points.T)) > 0.05).mean() < 0.005


@pytest.mark.parametrize(("height", "is_crossed"), [(1.0, True), (0.05, False), (-1.0, False)])
def test_ray_clearance_is_finite_only_in_free_space(height, is_crossed):
    ray_ends = np.column_stack([*np.indices((41, 41)).reshape(2, -1) / 10 - 2, np.zeros(41 * 41)])
    positions = np.column_stack([default_rng(0).uniform(-0.5, 0.5, (50, 2)), np.full(50, height)])
    normals, viewpoints = np.tile([0.0, 0, 1], (50, 1)), np.broadcast_to(VIEWPOINT, ray_ends.shape)
    crossings = VIEWPOINT + (ray_ends - VIEWPOINT) * (1 - height / VIEWPOINT[2])
    expected = np.linalg.norm(positions[:, None] - crossings, axis=2).min(axis=1)
    clearances = compute_ray_clearances(positions, normals, ray_ends, viewpoints, np.full(50, 0.1))
    np.testing.assert_allclose(clearances, expected if is_crossed else np.inf, atol=1e-9)
