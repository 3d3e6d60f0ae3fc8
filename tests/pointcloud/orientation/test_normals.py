"""Normal orientation, tested on shapes whose outward normals are known."""

import numpy as np
import pytest
from numpy.random import default_rng
from scipy.spatial.transform import Rotation
from support.solids import (
    make_box,
    make_torus,
    make_uniform_measure,
    sample_unit_sphere,
    sample_unit_square,
)

from dtmrecon import sample
from dtmrecon.core.arrays import normalize_rows
from dtmrecon.pointcloud.layers import estimate_layers
from dtmrecon.pointcloud.orientation.clustering import (
    TARGET_CLUSTER_COUNT,
    build_coarse_level,
)
from dtmrecon.pointcloud.orientation.coarse_level import orient_coarse_level
from dtmrecon.pointcloud.orientation.estimation import estimate_normals_and_noise
from dtmrecon.pointcloud.orientation.priors import PointPriors
from dtmrecon.spatial.planes import compute_row_dots


def fit_dipoles(measure):
    return orient_coarse_level(measure, PointPriors(0 * measure.points, np.empty((0, 3))))


def orient_points(points, up=None):
    """Return normals in the order of `points`, and the noise, without any sensor."""
    measure = make_uniform_measure(points)
    normals, noise, _ = estimate_normals_and_noise(
        measure, np.zeros(len(points)), PointPriors(0 * points, points[:0], up=up)
    )
    return normals[np.argsort(measure.source_indices)], noise


@pytest.mark.parametrize("shape", [make_torus(), make_box(), make_box(1, 1, 0.02)])
def test_dipoles_point_outward_even_for_solid_thinner_than_spacing(shape):
    cloud = sample(shape, count=3000)
    assert (compute_row_dots(orient_points(cloud.points)[0], cloud.normals) > 0).mean() > 0.98
    assert fit_dipoles(make_uniform_measure(cloud.points)).bounds_solid.mean() > 0.9


def test_dipoles_point_into_cavity():
    points = np.vstack([sample_unit_sphere(4000), 0.5 * sample_unit_sphere(1000, seed=1)])
    dipoles = fit_dipoles(make_uniform_measure(points))
    is_outer = np.linalg.norm(dipoles.tree.points, axis=1) > 0.7
    assert ((compute_row_dots(dipoles.moments, dipoles.tree.points) > 0) == is_outer).all()


def test_open_surface_bounds_no_solid_and_has_one_orientation():
    dipoles = fit_dipoles(make_uniform_measure(sample_unit_square(3000, noise=0.002)))
    assert dipoles.bounds_solid.mean() < 0.1 and (normalize_rows(dipoles.moments)[:, 2] > 0.8).all()


def test_coarse_level_limits_count_and_preserves_mass():
    measure = make_uniform_measure(sample_unit_sphere(60_000))
    coarse = build_coarse_level(measure, 0 * measure.points).clusters
    assert len(coarse.ids) == pytest.approx(TARGET_CLUSTER_COUNT, rel=0.3)
    assert coarse.masses.sum() == 60_000


@pytest.mark.parametrize("side_count", [3000, 20_000, 100_000])
def test_wall_two_spacings_thick_has_two_sides_at_any_size(side_count):
    directions = sample_unit_sphere(4 * side_count)
    directions = directions[directions[:, 2] < 0]
    signs = default_rng(1).choice([-1, 1], len(directions))
    spacing = (2 * np.pi / side_count) ** 0.5
    normals, _ = orient_points(directions * (1 + spacing * signs)[:, None])
    assert (compute_row_dots(normals, directions) * signs > 0).mean() > 0.98


@pytest.mark.parametrize("thickness", [np.inf, 0.02, 0.04])
def test_layers_separate_noise_from_wall(thickness):
    points = sample_unit_square(40_000, noise=0.005)
    if np.isfinite(thickness):
        points[::2, 2] += thickness
    noise, thicknesses, _ = estimate_layers(make_uniform_measure(points), 0.1)
    assert np.median(noise) == pytest.approx(0.005, rel=0.3)
    # The neighborhood ball truncates the far layer, so a thickness is a lower bound.
    assert thickness / 2 <= np.median(thicknesses) <= thickness


@pytest.mark.parametrize("seed", range(3))
def test_support_plane_faces_object_on_it(seed):
    rotation, ball = Rotation.from_quat(default_rng(seed).normal(size=4)), sample_unit_sphere(3000)
    table = sample_unit_square(9000, noise=0.001, seed=seed) * [6, 6, 1] - [3, 3, 1.2]
    normals, _ = orient_points(rotation.apply(np.vstack([table, ball])))
    expected = rotation.apply(np.vstack([np.tile([0, 0, 1], (9000, 1)), ball]))
    assert (compute_row_dots(normals, expected) > 0).mean() > 0.99


@pytest.mark.parametrize("sign", [-1, 1])
def test_ground_faces_given_up_axis(sign):
    ground = sample_unit_square(3000, noise=0.001)[:, [0, 2, 1]]
    assert (sign * orient_points(ground, up=np.array([0.0, sign, 0]))[0][:, 1] > 0.9).all()


def test_box_without_base_is_no_room():
    cloud = sample(make_box(3, 2, 1.5), count=20_000)
    cloud = cloud.select(cloud.normals[:, 2] > -0.5)
    assert (compute_row_dots(orient_points(cloud.points)[0], cloud.normals) > 0).mean() > 0.99


@pytest.mark.parametrize("noise", [0.002, 0.01, 0.04])
def test_sphere_normals_and_noise_are_recovered_up_to_twice_spacing(noise):
    exact = sample_unit_sphere(30_000)
    normals, estimated_noise = orient_points(exact * default_rng(1).normal(1, noise, (30_000, 1)))
    assert (compute_row_dots(normals, exact) > 0).mean() > 0.99
    assert np.median(estimated_noise) == pytest.approx(noise, rel=0.2)


def test_gaussian_band_is_one_surface_and_bimodal_band_is_wall():
    band = sample_unit_square(6000, noise=0.013)
    normals, noise = orient_points(band)
    assert (normals[:, 2] > 0).mean() > 0.99 and np.median(noise) == pytest.approx(0.013, rel=0.2)
    wall_signs = default_rng(2).choice([-1, 1], 6000)
    normals, _ = orient_points(band * [1, 1, 0.4] + 0.012 * np.outer(wall_signs, [0, 0, 1]))
    assert (normals[:, 2] * wall_signs > 0).mean() > 0.9
