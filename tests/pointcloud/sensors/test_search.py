"""Sensor detection from coordinates alone, tested on scans with known sensor positions."""

import numpy as np
import pytest
from numpy.random import default_rng
from scanner import SCANNERS
from scenes import DEPTH_CAMERA, SCAN_SETUPS, evaluate_room_sdf, simulate_scene_scan
from scipy.spatial.transform import Rotation
from shapes import evaluate_cup_sdf, evaluate_glider_sdf
from support.solids import (
    UTM_OFFSET,
    corrupt_points,
    make_torus,
    sample_unit_sphere,
    sample_unit_square,
)

from dtmrecon.pointcloud.sensors.coverage import ViewCoverage
from dtmrecon.pointcloud.sensors.search import find_viewpoints

SINGLE_SENSOR_SCANS = [
    name for name, (_, _, true_positions) in SCAN_SETUPS.items() if len(true_positions) == 1
]


def detect_sensors(points):
    viewpoints, sensor_indices = find_viewpoints(points, ViewCoverage(points))
    return np.reshape(viewpoints, (-1, 3)), sensor_indices


def measure_position_errors(viewpoints, true_positions):
    """Return the distance from each true position to the nearest detected viewpoint."""
    assert len(viewpoints) == len(true_positions)
    return np.linalg.norm(viewpoints[:, None] - true_positions, axis=2).min(axis=0)


def make_uv_sphere_points():
    azimuths, polar_angles = np.meshgrid(
        np.arange(160) * np.pi / 80, np.linspace(0.02, np.pi - 0.02, 80)
    )
    coordinates = (
        np.sin(polar_angles) * np.cos(azimuths),
        np.sin(polar_angles) * np.sin(azimuths),
        np.cos(polar_angles),
    )
    return np.stack(coordinates, axis=-1).reshape(-1, 3)


@pytest.mark.parametrize("name", SCAN_SETUPS)
def test_every_sensor_is_detected_and_assigned_its_points(name):
    scan = simulate_scene_scan(name)
    viewpoints, sensor_indices = detect_sensors(scan.points)
    assert measure_position_errors(viewpoints, SCAN_SETUPS[name][2]).max() < 0.03
    is_correct = np.linalg.norm(viewpoints[sensor_indices] - scan.viewpoints, axis=1) < 0.03
    assert (is_correct & (sensor_indices >= 0)).mean() > 0.75


@pytest.mark.parametrize("seed", range(4))
def test_detection_is_equivariant_under_similarity_transforms(seed):
    rng, name = default_rng(seed), list(SCAN_SETUPS)[seed]
    rotation, scale = Rotation.from_quat(rng.normal(size=4)), 10.0 ** rng.uniform(-2, 4)
    viewpoints = detect_sensors(
        scale * rotation.apply(simulate_scene_scan(name, seed).points) + UTM_OFFSET
    )[0]
    assert (
        measure_position_errors(
            rotation.inv().apply(viewpoints - UTM_OFFSET) / scale, SCAN_SETUPS[name][2]
        ).max()
        < 0.03
    )


@pytest.mark.parametrize("name", SINGLE_SENSOR_SCANS)
@pytest.mark.parametrize("corruption", ["outliers", "rounding"])
def test_single_sensor_is_detected_in_corrupted_cloud(name, corruption):
    points = simulate_scene_scan(name).points
    points = (
        corrupt_points(points, outlier_fraction=0.3)
        if corruption == "outliers"
        else points.round(3)
    )
    assert measure_position_errors(detect_sensors(points)[0], SCAN_SETUPS[name][2]).max() < 0.1


@pytest.mark.parametrize("step", [0.01, 0.015])
def test_rounding_lattice_does_not_override_density(step):
    name = "room, one depth frame"
    points = np.unique((simulate_scene_scan(name).points / step).round(), axis=0) * step
    assert measure_position_errors(detect_sensors(points)[0], SCAN_SETUPS[name][2]).max() < 0.5


@pytest.mark.parametrize("name", ["room, three tripods", "room, three depth frames"])
def test_multiple_sensors_are_detected_at_millimeter_precision(name):
    assert (
        measure_position_errors(
            detect_sensors(simulate_scene_scan(name).points.round(3))[0], SCAN_SETUPS[name][2]
        ).max()
        < 0.15
    )


def test_density_locates_camera_without_ray_pattern():
    _, _, true_positions = SCAN_SETUPS["room, one depth frame"]
    points = corrupt_points(
        DEPTH_CAMERA.scan(evaluate_room_sdf, true_positions).points[:20_000], noise=0.01
    )
    assert measure_position_errors(detect_sensors(points)[0], true_positions).max() < 0.5


@pytest.mark.parametrize(("slope", "noise"), [(0.4, 0), (0.4, 0.1), (0.8, 0.2)])
def test_depth_camera_is_preferred_to_spurious_candidates(slope, noise):
    rays = (np.indices((240, 120)).reshape(2, -1).T - [120, 60]) / 220
    depths = 270 / np.round(default_rng(0).normal(90 * (1 + slope * rays[:, 0]), noise))
    assert (
        measure_position_errors(
            detect_sensors(np.column_stack([rays * depths[:, None], depths]))[0], [[0, 0, 0]]
        )
        < 0.03
    )


@pytest.mark.parametrize("sdf", [evaluate_glider_sdf, evaluate_cup_sdf])
@pytest.mark.parametrize("scanner_name", ["structured light", "line laser"])
def test_object_scanned_from_all_sides_has_no_sensors(sdf, scanner_name):
    assert not len(
        detect_sensors(SCANNERS[scanner_name].scan(sdf, radius=110, count=20_000).points)[0]
    )


def make_nonuniform_sphere_points():
    points = sample_unit_sphere(60_000)
    return points[default_rng(1).random(len(points)) < 30 ** -(points[:, 0] / 2 + 0.5)]


@pytest.mark.parametrize(
    "make_points",
    [
        make_uv_sphere_points,
        lambda: make_uv_sphere_points() * default_rng(0).normal(1, 0.003, (12_800, 1)),
        lambda: (
            make_uv_sphere_points()
            * (
                1
                + 0.2
                * np.sin(5 * make_uv_sphere_points()[:, :1])
                * np.cos(4 * make_uv_sphere_points()[:, 1:2])
            )
        ),
        lambda: make_torus(160, 60).vertices,
        lambda: np.column_stack(
            [*np.indices((99, 99)).reshape(2, -1), default_rng(0).random(9801)]
        ),
        lambda: sample_unit_square(10_000, noise=0.002),
        make_nonuniform_sphere_points,
    ],
)
def test_parametric_grid_or_density_gradient_yields_no_sensor(make_points):
    assert not len(detect_sensors(points := make_points())[0])
    assert ViewCoverage(points).estimate_orientation_viewpoint() is None


HEIGHT_FUNCTIONS = {
    "waves": lambda x, y: 0.1 * np.sin(7 * x) * np.cos(5 * y),
    "bowl": lambda x, y: x * x + y * y,
    "saddle": lambda x, y: x * y,
    "hill": lambda x, y: 0.3 * np.exp(-20 * (x * x + y * y)),
}


@pytest.mark.parametrize("name", HEIGHT_FUNCTIONS)
@pytest.mark.parametrize(("side_length", "noise"), [(50, 0), (100, 1e-4), (300, 0.002)])
def test_gridded_height_field_yields_no_sensor(name, side_length, noise):
    x, y = np.indices((side_length, side_length)).reshape(2, -1) / side_length - 0.5
    z = default_rng(0).normal(HEIGHT_FUNCTIONS[name](x, y), noise)
    assert not len(detect_sensors(np.column_stack([x, y, z]))[0])


def test_density_gives_orientation_viewpoint_inside_tunnel():
    x, y, z = ViewCoverage(
        corrupt_points(simulate_scene_scan("tunnel").points[:30_000], noise=0.005)
    ).estimate_orientation_viewpoint()
    assert abs(x) < 12 and np.hypot(y, z - 1.5) < 1.2
