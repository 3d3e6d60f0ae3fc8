"""Reconstruction of rooms, streets and depth frames: orientation, free space and outliers."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from numpy.random import default_rng
from scenes import (
    DEPTH_CAMERA,
    SCAN_SETUPS,
    compute_front_facing_fraction,
    evaluate_box_sdf,
    evaluate_room_sdf,
    evaluate_street_sdf,
    simulate_scene_scan,
)
from support.solids import (
    assert_valid_mesh,
    corrupt_points,
    make_box,
    sample_unit_sphere,
    sample_unit_square,
)

import dtmrecon
from dtmrecon import InputError, PointCloud, Run, clean, reconstruct, sample
from dtmrecon.cli import summary_text
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.statistics import compute_mesh_statistics
from dtmrecon.out_of_core import planning

TRIPOD_SCAN = "room, one tripod"
simulate_scene_scan = cache(simulate_scene_scan)


def measure_errors(scene, mesh):
    return np.abs(scene(*sample(mesh, count=20_000).points.T))


def compute_volume(mesh):
    return compute_mesh_statistics(mesh).volume


@pytest.mark.parametrize("name", SCAN_SETUPS)
def test_mesh_without_poses_faces_sensors_and_respects_free_space(name):
    (scene, sensor, sensor_positions), scan, run = (
        SCAN_SETUPS[name],
        simulate_scene_scan(name),
        Run(),
    )
    mesh = reconstruct(scan.points, run=run)
    assert run.facts["viewpoint_sources"] == ["found"] * len(sensor_positions)
    assert (
        compute_front_facing_fraction(scene, mesh) > 0.985
        and compute_mesh_statistics(mesh).manifold
    )
    tolerance = 0.01 * sensor.max_range if scene is evaluate_street_sdf else 0.06
    # One lidar revolution gives 0.5% to 1.1%, depending on the seed, even with the true viewpoint.
    max_error_fraction = 0.015 if name == "street, one turn" else 0.01
    assert (measure_errors(scene, mesh) > tolerance).mean() < max_error_fraction
    assert (find_closest_faces(mesh, scan.points[scan.inliers])[0] < 0.06).mean() > 0.985


@pytest.mark.parametrize("method", ["random", "voxel grid"])
def test_subsampled_room_faces_its_sensors(method):
    points, run = simulate_scene_scan("room, three tripods").points, Run()
    voxel_representatives = np.unique(points // 0.08, axis=0, return_index=True)[1]
    points = points[:30_000] if method == "random" else points[voxel_representatives]
    assert compute_front_facing_fraction(evaluate_room_sdf, reconstruct(points, run=run)) > 0.97
    assert "found" in run.facts["viewpoint_sources"]


def test_thin_plate_remains_solid_with_sensor_on_one_side():
    size, run = (2, 2, 0.06), Run()
    camera = replace(
        DEPTH_CAMERA,
        row_count=110,
        column_count=110,
        disparity_step=0,
        mixed_pixel_fraction=0,
        outlier_fraction=0,
    )
    plate = partial(evaluate_box_sdf, center=(0, 0, 0), size=size)
    front = camera.scan(plate, [(0.3, -0.5, 3)], target=np.zeros(3)).points
    other_faces = sample(make_box(*size), count=20_000).points
    other_faces = corrupt_points(other_faces[other_faces[:, 2] < 0.029], noise=0.002)
    mesh = reconstruct(np.vstack([front, other_faces]), run=run)
    assert run.facts["viewpoint_sources"] == ["found"]
    assert compute_volume(mesh) == pytest.approx(np.prod(size), rel=0.05)


def test_depth_frame_error_is_below_quantization_noise():
    scan = simulate_scene_scan("room, one depth frame")
    noise = np.abs(evaluate_room_sdf(*scan.points[scan.inliers].T)).mean()
    assert measure_errors(evaluate_room_sdf, reconstruct(scan.points)).mean() < noise / 3


def test_ground_between_lidar_rings_is_meshed():
    radii, azimuths = np.meshgrid(np.linspace(5, 14, 50), np.linspace(-0.1, 0.1, 9))
    road = np.stack([0.5 - radii * np.cos(azimuths), radii * np.sin(azimuths), 0 * radii], axis=-1)
    mesh = reconstruct(simulate_scene_scan("street, one turn").points)
    assert find_closest_faces(mesh, road.reshape(-1, 3))[0].max() < 0.03


def test_tunnel_ends_remain_open():
    mesh = reconstruct(simulate_scene_scan("tunnel").points)
    assert find_closest_faces(mesh, np.array([[x, 0, 1.5] for x in (-12, 12.0)]))[0].min() > 1.4


def test_closed_room_faces_inward():
    mesh = reconstruct(simulate_scene_scan(TRIPOD_SCAN).points, surface="closed")
    assert compute_volume(mesh) == pytest.approx(-(5 * 4 * 2.6 - 2), rel=0.05)


@pytest.mark.parametrize("has_backdrop", [False, True])
def test_hole_remains_open_where_rays_pass_through(has_backdrop):
    sphere = sample_unit_sphere(20_000)
    sphere = sphere[np.abs(sphere[:, 2]) < 0.985]
    axes = np.abs(sphere).argmax(axis=1)
    viewpoints = 6 * np.eye(3)[axes] * np.sign(sphere)
    wall = (sample_unit_square(1500) - [0.5, 0.5, 0]) * 0.3 - [0, 0, 2]
    points, viewpoints = (
        np.vstack([sphere, wall]),
        np.vstack([viewpoints, np.tile([0, 0, 6], (1500, 1))]),
    )
    mesh = reconstruct(
        PointCloud(points, viewpoints=viewpoints).select(slice(None if has_backdrop else -1500))
    )
    assert (find_closest_faces(mesh, np.array([[0, 0, 1.0]]))[0] > 0.1) == has_backdrop


def test_room_follows_only_consistent_normals():
    walls, run = sample(make_box(3, 2, 1), count=15_000), Run()
    inward = PointCloud(walls.points, -walls.normals)
    assert compute_volume(reconstruct(inward, run=run)) == pytest.approx(-6, rel=0.01)
    assert run.facts["sides_from"] == "normals"
    unoriented = PointCloud(walls.points, np.abs(walls.normals))
    assert compute_volume(reconstruct(unoriented, run=run)) == pytest.approx(6, rel=0.01)
    assert run.facts["sides_from"] == "shape"


def test_stored_normals_orient_disconnected_surfaces_independently():
    signs = np.repeat([1.0, -1, -1, 1], 3000)
    points = sample_unit_square(12_000) + np.outer(np.repeat(range(4), 3000), [1.5, 0, 0])
    mesh = reconstruct(PointCloud(points, np.outer(signs, [0, 0, 1])))
    surface_indices = np.floor((mesh.vertices[:, 0] + 0.25) / 1.5).astype(int)
    assert (np.sign(mesh.normals[:, 2]) == signs[::3000][surface_indices]).all()


@pytest.mark.parametrize("tile_points", [None, 4000])
@pytest.mark.parametrize(("viewpoint", "expected_sign"), [((0, 0, 4), 1), ("0.2, 0, 0", -1)])
def test_given_viewpoint_orients_whole_sphere(viewpoint, expected_sign, tile_points):
    mesh = reconstruct(sample_unit_sphere(12_000), viewpoint=viewpoint, tile_points=tile_points)
    assert assert_valid_mesh(mesh, closed_count=1).volume == pytest.approx(
        expected_sign * 4 / 3 * np.pi, rel=0.01
    )


@pytest.mark.parametrize("tile_points", [None, 3000])
def test_each_input_accepts_separate_viewpoint(tmp_path, tile_points):
    paths = [tmp_path / "a.npy", tmp_path / "b.npy"]
    for index, path in enumerate(paths):
        np.save(path, sample_unit_square(3000, seed=index) + [2 * index, 0, 0])
    mesh = reconstruct(paths, viewpoint=[(0, 0, -2), (2, 0, 2)], tile_points=tile_points)
    assert (np.sign(mesh.normals[:, 2]) == np.sign(mesh.vertices[:, 0] - 1.5)).all()
    with pytest.raises(InputError, match="3 times for 2 inputs"):
        reconstruct(paths, viewpoint=np.eye(3), tile_points=tile_points)


@pytest.mark.parametrize(
    "options",
    [{}, {"surface": "offset"}, {"tile_points": 2000}, {"tile_points": 2000, "largest": True}],
)
def test_flip_only_reverses_orientation(options):
    run, points = Run(), sample_unit_sphere(4000)
    original, flipped = (
        reconstruct(points, flip=flip, run=run, **options) for flip in (False, True)
    )
    np.testing.assert_array_equal(flipped.faces, original.faces[:, ::-1])
    assert original.normals is None or np.array_equal(flipped.normals, -original.normals)
    assert run.facts["mesh"]["volume"] == pytest.approx(-compute_volume(original))


@pytest.mark.parametrize("flip", [False, True])
def test_clean_orients_normals_to_sensor_and_drops_mixed_pixels(flip):
    scan = simulate_scene_scan("room, one depth frame")
    cloud = clean(scan.points, label=True, with_normals=True, flip=flip)
    is_inlier = cloud.properties["outlier"] == 0
    cosines = ((scan.viewpoints - scan.points) * cloud.normals).sum(axis=1)[is_inlier]
    assert ((cosines < 0) == flip).mean() > 0.995
    assert is_inlier[np.abs(evaluate_room_sdf(*scan.points.T)) > 0.15].mean() < 0.05
    assert is_inlier[scan.inliers].mean() > 0.99


def test_streamed_scans_are_located_per_chunk(tmp_path, monkeypatch):
    scan, run = simulate_scene_scan("room, three tripods"), Run()
    np.save(tmp_path / "a.npy", scan.points[np.argsort(scan.viewpoints[:, 0])])
    monkeypatch.setattr(planning, "MAX_CHUNK_ROWS", 40_000)
    mesh = reconstruct(tmp_path / "a.npy", tile_points=50_000, run=run)
    assert run.facts["tiles"] > 1 and len(run.facts["viewpoints"]) == 3
    assert compute_front_facing_fraction(evaluate_room_sdf, mesh) > 0.99


def test_streamed_files_may_have_different_attributes(tmp_path):
    downward_cloud = PointCloud(
        sample_unit_square(3000) + [2, 0, 0], np.tile([0.0, 0, -1], (3000, 1))
    )
    dtmrecon.write_points(sample_unit_sphere(3000), tmp_path / "a.ply")
    dtmrecon.write_points(downward_cloud, tmp_path / "b.ply")
    mesh = reconstruct([tmp_path / "a.ply", tmp_path / "b.ply"], tile_points=4000)
    expected_normals = np.where(mesh.vertices[:, :1] < 1.5, mesh.vertices, [0, 0, -1])
    assert ((mesh.normals * expected_normals).sum(axis=1) > 0.9).all()


def test_airborne_lidar_faces_up_in_depression(tmp_path):
    x, y, _ = (sample_unit_square(10_000) * 100 - 50).T
    dtmrecon.write_points(np.column_stack([x, y, (x * x + y * y) / 150]), tmp_path / "a.las")
    run = Run()
    assert reconstruct(tmp_path / "a.las", run=run).normals[:, 2].min() > 0
    assert run.facts["sides_from"] == "above"
    assert "--surface terrain" in next(summary_text.describe_airborne_options(run.facts))


def test_street_without_ray_pattern_faces_up():
    points = corrupt_points(simulate_scene_scan("street, a drive").points[:25_000], noise=0.02)
    assert compute_front_facing_fraction(evaluate_street_sdf, reconstruct(points)) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_facade_panels_share_one_orientation(seed):
    rng, walls = default_rng(seed), []
    for panel in range(4):
        x, z, _ = sample_unit_square(2500, seed=seed + panel).T
        bulge = rng.choice([-0.3, 0.3]) * ((x - 0.5) ** 2 + (z - 0.5) ** 2)
        walls.append(np.column_stack([x + 1.15 * panel, bulge + rng.uniform(0, 0.3), z]))
    assert abs(np.sign(reconstruct(np.vstack(walls)).normals[:, 1]).mean()) == 1


@pytest.mark.parametrize("outlier_count", [150, 400])
def test_sparse_planar_outliers_are_not_meshed(outlier_count):
    outliers = sample_unit_square(outlier_count, seed=1) * 4 + [-1.5, -1.5, 1.5]
    mesh = reconstruct(np.vstack([sample_unit_square(15_000, noise=0.001), outliers]))
    assert compute_mesh_statistics(mesh).area == pytest.approx(1, rel=0.05)
