"""The pilot fit, artifact removal, the mixture model, the patch fit, and the log of the stage."""

import logging

import numpy as np
import pytest
from numpy.random import default_rng
from support.solids import make_uniform_measure, sample_unit_sphere, sample_unit_square

from dtmrecon import PointCloud
from dtmrecon.core.arrays import normalize_rows
from dtmrecon.pointcloud.denoising import fit_patches
from dtmrecon.pointcloud.outliers.artifacts import find_artifacts
from dtmrecon.pointcloud.outliers.mixture import fit_mixture
from dtmrecon.pointcloud.pilot import PilotSamples, fit_pilot
from dtmrecon.pointcloud.sampling import compute_samples
from dtmrecon.pointcloud.scale import LocalScale
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbor_graph import NeighborGraph

UP = np.array([0.0, 0, 1])


def make_pilot(points, normals, noise):
    tree, ones = build_kdtree(points), np.ones(len(points))
    normals = (normals * ones[:, None])[tree.order]
    return PilotSamples(tree.order, tree.points, normals, noise * ones, ones), tree


def test_patch_fit_preserves_sphere_and_reduces_noise():
    measure = make_uniform_measure(sample_unit_sphere(8000))
    exact, ones = measure.points, measure.masses
    for noise, max_error in ((1e-6, 2e-5), (0.005, 0.001)):
        noisy = exact * default_rng(1).normal(1, noise, (8000, 1))
        fit = fit_patches(measure.tree, measure.ids, noisy, noisy, exact, ones, noise * ones)
        assert np.abs(np.linalg.norm(fit.points, axis=1) - 1).mean() < max_error


def test_pilot_retracts_points_displaced_past_boundary():
    noise, count = 0.02, 20_000
    points = sample_unit_square(count) + default_rng(1).normal(0, noise, (count, 3))
    ones = np.ones(count)
    scale = LocalScale(ones, ones / count**0.5, ones)
    pilot, _ = fit_pilot(
        make_uniform_measure(points), np.tile(UP, (count, 1)), noise * ones, scale, count
    )
    overshoots = np.abs(pilot.points[:, :2] - 0.5).max(axis=1) - 0.5
    assert np.abs(points[:, :2] - 0.5).max() - 0.5 > 2.5 * noise and overshoots.max() < 1.5 * noise
    assert np.abs(pilot.points[:, 2]).mean() < 0.3 * noise


@pytest.mark.parametrize("radius", [0.8, 1.2])
def test_flake_inside_or_outside_solid_is_artifact(radius):
    sphere = sample_unit_sphere(10_000)
    flake = sphere[sphere[:, 2] > 0.98]
    pilot, tree = make_pilot(np.vstack([sphere, radius * flake]), np.vstack([sphere, flake]), 1e-3)
    is_artifact = find_artifacts(
        pilot, tree, pilot.source_indices, np.zeros(len(tree.points), bool)
    )
    np.testing.assert_array_equal(is_artifact, pilot.source_indices >= 10_000)


def test_ambiguous_region_is_kept_if_solid_needs_it():
    sphere = sample_unit_sphere(10_000)
    pilot, tree = make_pilot(sphere, sphere, 1e-3)
    assert not find_artifacts(pilot, tree, pilot.source_indices, pilot.points[:, 2] > 0.8).any()


def test_mixture_estimates_noise_and_rejects_clutter():
    noise, surface = 0.002, sample_unit_square(20_000, noise=0.002)
    clutter = default_rng(1).random((20_000, 3)) - 0.5 * UP
    pilot, tree = make_pilot(surface[:3000] * [1, 1, 0], UP, 1.25 * noise)
    mixture = fit_mixture(
        PointCloud(np.vstack([surface, clutter])), pilot, tree, NeighborGraph(tree),
        np.full(3000, 20_000.0), should_estimate_noise=True,
    )  # fmt: skip
    assert np.median(mixture.noise) == pytest.approx(noise, rel=0.15)
    assert (mixture.sample_indices[:20_000] >= 0).mean() > 0.99
    assert (mixture.sample_indices[20_000:][np.abs(clutter[:, 2]) > 5 * noise] == -1).all()


def test_adaptive_thinning_affects_only_flat_regions_of_large_clouds():
    count, noise = 20_000, 0.004
    flat = sample_unit_square(count, noise)
    waves = flat + np.outer(0.02 * np.sin(60 * flat[:, 0]), UP)
    wave_normals = normalize_rows(UP - np.outer(1.2 * np.cos(60 * flat[:, 0]), [1, 0, 0]))
    ones = np.ones(count)

    def count_samples(points, normals, total_point_count):
        measure, scale = make_uniform_measure(points), LocalScale(ones, ones / count**0.5, ones)
        pilot = fit_pilot(
            measure, normals[measure.source_indices], noise * ones, scale, total_point_count
        )[0]
        assert pilot.masses.sum() > 0.97 * count
        return len(pilot.points)

    flat_normals = np.tile(UP, (count, 1))
    assert count_samples(flat, flat_normals, 10**7) < 0.5 * count_samples(flat, flat_normals, count)
    assert count_samples(waves, wave_normals, 10**7) > 0.8 * count_samples(
        waves, wave_normals, count
    )


def test_sampling_logs_each_step_in_order(caplog):
    cloud = PointCloud(sample_unit_sphere(3000))
    with caplog.at_level(logging.INFO, logger="dtmrecon.pointcloud"):
        result = compute_samples(cloud, noise=0.002)
    steps = [message.partition(":")[0] for message in caplog.messages]
    assert steps == [
        "Scale",
        "Inliers",
        "Orientation",
        "Noise",
        "Pilot fit",
        "Artifacts",
        "Mixture",
        "Samples",
    ]
    messages = dict(zip(steps, caplog.messages, strict=True))
    assert "dipoles" in messages["Orientation"]
    assert "0.002, set by the caller" in messages["Noise"]
    assert f"{result.inlier_mask.sum()} inliers" in messages["Samples"]
