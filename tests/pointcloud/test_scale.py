"""The valley test, scale selection, inlier selection, quantization and dithering."""

import numpy as np
import pytest
from numpy.random import default_rng
from scipy.spatial import KDTree
from support.solids import make_uniform_measure, sample_unit_sphere, sample_unit_square

from dtmrecon.pointcloud.dithering import dither_coordinates, estimate_axis_steps
from dtmrecon.pointcloud.outliers.inliers import find_inliers
from dtmrecon.pointcloud.scale import estimate_scale
from dtmrecon.pointcloud.valleys import MIN_VALLEY_CONTRAST, measure_valleys
from dtmrecon.spatial.kdtree import build_kdtree


def estimate_point_scale(points):
    tree = build_kdtree(points)
    return estimate_scale(tree, tree.order, 24)


def classify_points(points):
    tree = build_kdtree(points)
    masks = find_inliers(tree, tree.order, estimate_scale(tree, tree.order, 24), 24)
    return (masks.certain | masks.ambiguous)[np.argsort(tree.order)]


@pytest.mark.parametrize(
    ("points", "is_valley"),
    [
        (sample_unit_square(5000), True),
        (default_rng(0).random((5000, 3)), False),
        (
            (default_rng(0).random((200, 1, 3)) + default_rng(1).normal(0, 0.002, (200, 24, 3))),
            False,
        ),
    ],
)
def test_valley_test_accepts_only_surfaces(points, is_valley):
    tree = build_kdtree(points.reshape(-1, 3))
    contrasts = measure_valleys(tree, tree.points, 24).contrasts
    assert (np.median(contrasts) > MIN_VALLEY_CONTRAST) == is_valley


def test_uniform_plane_uses_all_points_and_true_spacing():
    scale = estimate_point_scale(sample_unit_square(10_000))
    assert np.median(scale.subsample_fractions) == 1
    assert np.median(scale.spacings) == pytest.approx(0.01, rel=0.1)


def test_scale_exceeds_scan_line_gaps_and_repeated_measurements():
    scan_lines = sample_unit_square(40_000)
    scan_lines[:, 0] = np.round(scan_lines[:, 0] * 30) / 30
    repeated_points = np.repeat(sample_unit_square(900), 40, axis=0) + default_rng(1).normal(
        0, 1e-3, (36_000, 3)
    )
    for points in (scan_lines, repeated_points):
        assert 0.5 < 30 * np.median(estimate_point_scale(points).spacings) < 2.5


@pytest.mark.parametrize("clutter_count", [4000, 32_000])
def test_clutter_spacing_matches_true_density(clutter_count):
    points = np.vstack(
        [sample_unit_square(20_000), default_rng(1).random((clutter_count, 3)) - [0, 0, 0.5]]
    )
    assert np.median(estimate_point_scale(points).clutter_spacings) == pytest.approx(
        clutter_count ** (-1 / 3), rel=0.15
    )


def test_inliers_are_found_in_nonuniform_clutter():
    clutter = default_rng(1).uniform(-1.5, 1.5, (60_000, 3))
    clutter = clutter[(clutter[:, 0] > 0) | (default_rng(2).random(len(clutter)) < 0.1)]
    is_inlier = classify_points(np.vstack([sample_unit_sphere(20_000), clutter]))
    is_off_surface = np.abs(np.linalg.norm(clutter, axis=1) - 1) > 0.1
    assert is_inlier[:20_000].mean() > 0.99 and is_inlier[20_000:][is_off_surface].mean() < 0.005


def test_wall_twenty_times_sparser_than_roof_is_kept():
    wall = sample_unit_square(1000, seed=1)[:, [2, 0, 1]] * [0, 1, -1]
    assert classify_points(np.vstack([sample_unit_square(20_000), wall]))[20_000:].mean() > 0.95


def test_quantization_preserves_centroid_and_respects_radius():
    measure = make_uniform_measure(sample_unit_sphere(5000))
    clusters, labels = measure.quantize(np.full(5000, 0.1))
    np.testing.assert_allclose(clusters.masses @ clusters.points, measure.points.sum(axis=0))
    seeds = sample_unit_sphere(5000)[clusters.source_indices]
    assert np.linalg.norm(measure.points - seeds[labels], axis=1).max() < 0.1
    assert KDTree(seeds).query(seeds, 2)[0][:, 1].min() >= 0.1


def test_clusters_do_not_mix_opposite_normals():
    measure = make_uniform_measure(sample_unit_square(4000, noise=1e-3))
    normals = np.sign(measure.points[:, 2:]) * [0, 0, 1]
    clusters, labels = measure.quantize(np.full(4000, 0.05), normals)
    np.testing.assert_array_equal(np.sign(clusters.points[labels, 2]), normals[:, 2])


def test_rounded_axis_is_dithered_within_step():
    points = sample_unit_sphere(30_000)
    points[:, 1] = points[:, 1].round(1)
    tree = build_kdtree(points)
    displacements = (
        dither_coordinates(tree, tree.order, estimate_axis_steps(tree.points)) - tree.points
    )
    np.testing.assert_allclose(np.abs(displacements).max(axis=0), [0, 0.05, 0], atol=1e-3)


def test_slices_lattices_and_planes_are_not_dithered():
    angles, z = default_rng(0).uniform(0, 7, 9000), default_rng(1).integers(30, size=9000) / 10
    nodes = np.mgrid[:31, :31, :31].reshape(3, -1).T * 1.0
    slices, cube = (
        np.column_stack([np.cos(angles), np.sin(angles), z]),
        nodes[(nodes % 30 == 0).any(axis=1)],
    )
    for points in (slices, cube, sample_unit_square(3000)):
        tree = build_kdtree(points)
        assert dither_coordinates(tree, tree.order, estimate_axis_steps(tree.points)) is None
