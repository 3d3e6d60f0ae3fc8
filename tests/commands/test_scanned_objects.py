"""Reconstruction of objects with simulated scanner errors, using the default options."""

from functools import cache

import numpy as np
import pytest
from numpy.random import default_rng
from scanner import SCANNERS, Scanner
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from shapes import contour_sdf, evaluate_cup_sdf, evaluate_glider_sdf
from support.solids import assert_valid_mesh, corrupt_points, sample_unit_sphere, sample_unit_square

from dtmrecon import Run, info, reconstruct, sample
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.statistics import compute_mesh_statistics
from dtmrecon.pointcloud.scale import estimate_scale
from dtmrecon.spatial.kdtree import build_kdtree


@cache
def build_reference_glider():
    return contour_sdf(evaluate_glider_sdf, (-73, -103, -12), (63, 103, 38), 0.5)


def compute_topology(mesh):
    """Return whether the mesh is a closed manifold, its component count, and its genus."""
    statistics = compute_mesh_statistics(mesh)
    return statistics.closed and statistics.manifold, statistics.parts, statistics.genus


def make_grid_points(*shape):
    return np.indices(shape, float).reshape(len(shape), -1).T


def make_terrain_points(side_length=80):
    x, y = make_grid_points(side_length, side_length).T
    return np.column_stack([x, y, 8 * np.sin(x / 13) * np.cos(y / 17)])


@pytest.mark.parametrize("scanner_name", SCANNERS)
def test_glider_keeps_thin_wings_for_every_scanner(scanner_name):
    mesh = reconstruct(
        SCANNERS[scanner_name].scan(evaluate_glider_sdf, radius=110, count=20_000).points
    )
    assert compute_topology(mesh) == (True, 1, 0)
    assert compute_mesh_statistics(mesh).volume == pytest.approx(
        compute_mesh_statistics(build_reference_glider()).volume, rel=0.07
    )
    assert np.abs(evaluate_glider_sdf(*mesh.vertices.T)).max() < 4
    assert find_closest_faces(mesh, build_reference_glider().vertices[::50])[0].mean() < 0.25


def test_wings_thinner_than_spacing_remain_solid():
    mesh = reconstruct(Scanner().scan(evaluate_glider_sdf, radius=110, count=2500).points)
    statistics = compute_mesh_statistics(mesh)
    assert statistics.closed and statistics.parts <= 2  # one wing may detach at its root
    assert (
        np.quantile(find_closest_faces(mesh, build_reference_glider().vertices[::50])[0], 0.95)
        < 1.5
    )


def test_scale_resolves_thin_wall_with_dense_scan_lines():
    """The finest level is nonuniform, and the next level's flanks hit the opposite side."""
    points = SCANNERS["line laser"].scan(evaluate_glider_sdf, count=150_000, radius=110).points
    tree = build_kdtree(points)
    is_wing = np.abs(np.abs(tree.points[:, 1]) - 55) < 35
    # The wings are 2 units thick.
    assert estimate_scale(tree, tree.order, 24).cluster_radii[is_wing].max() < 1


def test_cup_is_closed_and_reports_interpolated_fraction():
    scan, run = SCANNERS["structured light"].scan(evaluate_cup_sdf, radius=80, count=20_000), Run()
    mesh = reconstruct(scan.points, run=run)
    assert_valid_mesh(mesh, closed_count=1, genus=1)
    assert np.quantile(find_closest_faces(mesh, scan.points[scan.inliers])[0], 0.9) < 0.15
    truth = contour_sdf(evaluate_cup_sdf, [-60] * 3, [90] * 3, 1.5)
    gaps = KDTree(scan.points[scan.inliers]).query(sample(truth, count=10_000).points)[0]
    unscanned_fraction = (gaps > 2.6 * run.facts["spacing"]).mean()
    assert run.facts["spanned"] == pytest.approx(unscanned_fraction, rel=0.2)
    assert info(mesh)["volume"] == pytest.approx(info(truth)["volume"], rel=0.02)


@pytest.mark.parametrize("tile_points", [None, 8000])
def test_interpolated_fraction_of_hemisphere_equals_cap_area(tile_points):
    points, run = sample_unit_sphere(40_000), Run()
    reconstruct(points[points[:, 2] > 0], surface="closed", tile_points=tile_points, run=run)
    assert run.facts["spanned"] == pytest.approx(1 / 3, abs=0.06)


@pytest.mark.parametrize("seed", range(3))
def test_topology_is_invariant_to_rotation_and_permutation(seed):
    points = SCANNERS["stereo"].scan(evaluate_glider_sdf, radius=110, count=15_000).points
    rotation = Rotation.from_quat(default_rng(seed).normal(size=4))
    mesh = reconstruct(rotation.apply(default_rng(seed).permutation(points)))
    assert compute_topology(mesh) == (True, 1, 0)
    assert np.abs(evaluate_glider_sdf(*rotation.inv().apply(mesh.vertices).T)).mean() < 0.25


@pytest.mark.parametrize("noise", [0, 0.003])
@pytest.mark.parametrize("junction", ["tee", "cross", "spheres"])
def test_intersecting_surfaces_have_low_genus(junction, noise):
    floor, wall = sample_unit_square(9000) - [0.5, 0, 0], sample_unit_square(9000, seed=1)[:, ::-1]
    points = {
        "tee": [floor, wall],
        "cross": [floor, wall - [0, 0, 0.5]],
        "spheres": [sample_unit_sphere(9000), sample_unit_sphere(9000, seed=1) + [0, 1.2, 0]],
    }[junction]
    run = Run()
    mesh = reconstruct(corrupt_points(np.vstack(points), noise=noise), run=run)
    assert compute_mesh_statistics(mesh).genus <= 2 and run.facts["unmeshed"] < 0.01


def test_repeated_measurements_form_one_surface():
    points, run = (
        corrupt_points(np.repeat(sample_unit_sphere(2000), 30, axis=0), noise=0.004),
        Run(),
    )
    assert assert_valid_mesh(reconstruct(points, run=run), closed_count=1).area == pytest.approx(
        4 * np.pi, rel=0.01
    )
    assert run.facts["outliers"] < 0.02 * len(points)


def test_rounded_axis_leaves_no_terraces_on_sphere():
    points = sample_unit_sphere(20_000)
    points[:, 0] = np.round(points[:, 0] / 0.08) * 0.08
    assert assert_valid_mesh(reconstruct(points), closed_count=1).area == pytest.approx(
        4 * np.pi, rel=0.015
    )


def test_quantized_depth_forms_one_consistently_oriented_wall():
    rays = (make_grid_points(240, 120) - [120, 60]) / 220
    depths = 270 / np.round(270 / (3 / (1 + 0.4 * rays[:, 0])))
    mesh = reconstruct(np.column_stack([rays * depths[:, None], depths]))
    assert assert_valid_mesh(mesh, closed_count=0, open_count=1).boundary_loops == 1
    assert abs(np.sign(mesh.normals[:, 2]).mean()) > 0.995


def test_slices_with_three_pixel_spacing_form_one_solid():
    pixels = make_grid_points(71, 71, 23) * [1, 1, 3] - [35, 35, 33]
    shell = pixels[np.abs(np.linalg.norm(pixels, axis=1) - 32) < 0.5]
    # No slice touches a pole, and the gap there is as wide as the default `max_gap`.
    mesh = reconstruct(shell, set={"surface.max_gap": 0.25})
    assert assert_valid_mesh(mesh, closed_count=1).area == pytest.approx(
        4 * np.pi * 32**2, rel=0.03
    )


@pytest.mark.parametrize("noise", [0.7, 1.2, 2.5])
def test_plane_remains_one_surface_with_noise_above_spacing(noise):
    mesh = reconstruct(sample_unit_square(10_000, noise=noise / 100))
    assert assert_valid_mesh(mesh, closed_count=0, open_count=1).area == pytest.approx(1, rel=0.08)


def test_closing_preserves_terrain_and_separate_patch():
    patch = make_terrain_points(20) + [0, 0, 40]
    points = np.vstack([make_terrain_points(), patch])
    mesh = reconstruct(points, surface="closed")
    assert compute_mesh_statistics(mesh).closed and compute_mesh_statistics(mesh).parts == 2
    assert np.quantile(find_closest_faces(mesh, points)[0], 0.98) < 0.3
    x, y, z = mesh.vertices[mesh.vertices[:, 2] < 20].T
    assert (z - 8 * np.sin(x / 13) * np.cos(y / 17)).max() < 1  # the cap stays below the terrain
