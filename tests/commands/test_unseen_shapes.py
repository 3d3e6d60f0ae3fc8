"""Failure rates on random parts and scenes, and the inputs that defeat a local view."""

import numpy as np
import pytest
from families import evaluate_part, evaluate_scene, generate_part_case, generate_scene_case
from numpy.random import default_rng
from scenes import evaluate_box_sdf, simulate_scene_scan
from scipy.spatial.transform import Rotation
from shapes import contour_sdf
from support.solids import assert_valid_mesh, make_box, sample_unit_sphere, sample_unit_square

from dtmrecon import PointCloud, Run, clean, info, reconstruct, sample
from dtmrecon.mesh.queries.distance import find_closest_faces


def test_random_parts_rarely_fail():
    results = np.array([evaluate_part(generate_part_case(seed)) for seed in range(15)])
    accurate_count, topology_count = results.sum(axis=0)
    assert accurate_count >= 14 and topology_count >= 13


def test_random_scenes_without_scan_pattern_face_free_space():
    fractions = [evaluate_scene(generate_scene_case(seed)) for seed in range(8)]
    # A closed room with little furniture can pass for a box; see Limits in docs/method.md.
    assert np.count_nonzero(np.array(fractions) > 0.9) >= 7


@pytest.mark.parametrize("tile_points", [None, 8000])
def test_mesh_is_independent_of_row_order(tile_points):
    points = simulate_scene_scan("room, one tripod").points
    first, second = (
        reconstruct(default_rng(seed).permutation(points), tile_points=tile_points)
        for seed in range(2)
    )
    np.testing.assert_array_equal(first.faces, second.faces)
    np.testing.assert_allclose(first.vertices, second.vertices, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("seed", "tile_points"), [(0, None), (1, None), (2, 12_000)])
def test_topology_survives_rotation_and_tiling(seed, tile_points):
    case = generate_part_case(5)
    points = Rotation.from_quat(default_rng(seed).normal(size=4)).apply(case.points)
    statistics = info(reconstruct(points, tile_points=tile_points))
    assert (statistics["closed"], statistics["parts"], statistics["genus"]) == (True, 1, case.genus)


def test_hollow_sphere_keeps_its_cavity():
    mesh = reconstruct(np.vstack([sample_unit_sphere(9000), 0.9 * sample_unit_sphere(7300, 1)]))
    volume = assert_valid_mesh(mesh, closed_count=2).volume
    assert volume == pytest.approx(4 / 3 * np.pi * (1 - 0.9**3), rel=0.02)


def test_touching_solids_are_one_solid():
    boxes = [sample(make_box(), count=6000, seed=x).points + [x, 0, 0] for x in range(2)]
    statistics = info(reconstruct(np.vstack(boxes)))
    assert statistics["parts"] == statistics["closed_parts"] == 1
    assert statistics["volume"] == pytest.approx(2, rel=0.05)  # the seam is a groove


def test_block_with_deep_bores_is_no_room():
    def evaluate_sdf(x, y, z):
        bores = np.maximum(np.hypot(np.abs(x) - 0.2, np.abs(y) - 0.2) - 0.08, -0.35 - z)
        return np.maximum(evaluate_box_sdf(x, y, z, (0, 0, 0), (1, 1, 1)), -bores)

    solid = contour_sdf(evaluate_sdf, [-0.7] * 3, [0.6] * 3, 0.02)
    mesh = reconstruct(sample(solid, count=30_000).points)
    assert info(mesh)["volume"] == pytest.approx(info(solid)["volume"], rel=0.02)


def sample_tube(angles, heights):
    return np.column_stack([np.cos(angles).ravel(), np.sin(angles).ravel(), heights.ravel()])


@pytest.mark.parametrize(("angle_count", "interval"), [(2000, 0.9), (150, 0.5)])
def test_distant_profiles_are_one_surface(angle_count, interval):
    angles = np.linspace(0, 2 * np.pi, angle_count, endpoint=False)
    mesh = reconstruct(sample_tube(*np.meshgrid(angles, interval * np.arange(9))))
    truth = sample_tube(*default_rng(0).uniform(0, [2 * np.pi, 8 * interval], (2000, 2)).T)
    assert info(mesh)["parts"] == 1
    assert (find_closest_faces(mesh, truth)[0] < 0.03).mean() > 0.97


def test_tube_faces_outward_despite_normals_aligned_with_axis():
    points = sample_tube(*default_rng(0).uniform(0, [2 * np.pi, 4], (8000, 2)).T)
    normals = points * [1, 1, 0] * np.sign(points[:, 1:2])
    mesh = reconstruct(PointCloud(points, normals))
    assert ((mesh.normals * mesh.vertices)[:, :2].sum(axis=1) > 0).mean() > 0.99


def test_grid_of_revolution_has_no_sensor():
    azimuths, polar_angles = np.meshgrid(np.arange(70) * np.pi / 35, np.linspace(0, np.pi, 60))
    points = sample_tube(azimuths, 1.4 * np.cos(polar_angles))
    points[:, :2] *= np.sin(polar_angles).reshape(-1, 1)
    assert info(reconstruct(points))["volume"] == pytest.approx(4 / 3 * np.pi * 1.4, rel=0.02)


@pytest.mark.parametrize("function", [reconstruct, clean])
def test_sensor_search_can_be_disabled(function):
    points, run = simulate_scene_scan("room, one depth frame").points, Run()
    function(points, no_sensor_search=True, run=run)
    assert (run.facts["viewpoints"], run.facts["sides_from"]) == ([], "shape")


@pytest.mark.parametrize(("up", "sign"), [("y", 1), ("-y", -1)])
def test_ground_faces_up_option(up, sign):
    mesh = reconstruct(sample_unit_square(3000, noise=0.001)[:, [0, 2, 1]], up=up)
    assert (sign * mesh.normals[:, 1] > 0.9).all()
