"""Scans that miss one side of a wall, mix two densities, or have lost their scan pattern."""

import numpy as np
import pytest
from numpy.random import default_rng
from scipy.spatial.transform import Rotation
from support.solids import assert_valid_mesh, sample_unit_sphere, sample_unit_square

from dtmrecon import info, reconstruct
from dtmrecon.mesh.queries.distance import find_closest_faces


def sample_cylinder(radius, bottom, top, density, rng):
    count = round(density * 2 * np.pi * radius * (top - bottom))
    angles, heights = rng.uniform([0, bottom], [2 * np.pi, top], (count, 2)).T
    return np.column_stack([radius * np.cos(angles), radius * np.sin(angles), heights])


def sample_annulus(inner_radius, outer_radius, height, density, rng):
    count = round(density * np.pi * (outer_radius**2 - inner_radius**2))
    angles = rng.uniform(0, 2 * np.pi, count)
    radii = np.sqrt(rng.uniform(inner_radius**2, outer_radius**2, count))
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), np.full(count, height)])


@pytest.mark.parametrize("tile_points", [None, 12_000])
def test_unscanned_inside_of_cup_keeps_wall_thickness(tile_points):
    rng, density = default_rng(0), 1200
    parts = [
        sample_cylinder(1, 0, 2, density, rng),
        sample_annulus(0, 1, 0, density, rng),
        sample_annulus(0.9, 1, 2, density, rng),
        sample_cylinder(0.9, 0.7, 2, density, rng),  # the inside is not visible below this
    ]
    mesh = reconstruct(np.vstack(parts), tile_points=tile_points)
    assert assert_valid_mesh(mesh, closed_count=1).volume == pytest.approx(
        np.pi * (2 - 0.9**2 * 1.9), rel=0.05
    )


def test_unscanned_base_of_solid_is_not_hollowed():
    points = sample_unit_sphere(12_000)
    volume = info(reconstruct(points[points[:, 2] > -0.8], surface="closed"))["volume"]
    assert volume == pytest.approx(4 / 3 * np.pi, rel=0.04)


@pytest.mark.parametrize(("seed", "wall_count"), [(0, 8000), (1, 30_000)])
def test_sparse_floor_reaches_dense_wall(seed, wall_count):
    floor = 4 * sample_unit_square(6000, seed=seed) - [2, 2, 0]
    wall = (sample_unit_square(wall_count, seed=seed + 2) * [1, 0.4, 0] - [0.5, 0, 0])[:, [0, 2, 1]]
    rotation = Rotation.from_quat(default_rng(seed).normal(size=4))
    mesh = reconstruct(rotation.apply(np.vstack([floor, wall])))
    strip = sample_unit_square(3000, seed=9) * [1, 0.3, 0] - [0.5, 0.15, 0]
    for truth in (strip, wall[:3000]):
        assert (find_closest_faces(mesh, rotation.apply(truth))[0] < 0.01).mean() > 0.9


def compute_inward_fraction(mesh):
    """Compute the fraction of the vertices that face the z axis."""
    return ((mesh.normals * mesh.vertices)[:, :2].sum(axis=1) < 0).mean()


def scan_shaft(origin, rng):
    """Cast random rays from `origin` at the unit cylinder about the z axis."""
    rays = sample_unit_sphere(6000, rng.integers(1000))
    squared_lengths, products = (rays[:, :2] ** 2).sum(axis=1), rays[:, :2] @ origin[:2]
    roots = np.sqrt(products**2 + squared_lengths * (1 - origin[:2] @ origin[:2]))
    ranges = (roots - products) / squared_lengths + rng.normal(0, 0.002, len(rays))
    points = origin + ranges[:, None] * rays
    return points[np.abs(points[:, 2]) < 3.2]


@pytest.mark.parametrize("heights", [(-1.2, 1.3), (-1.8, 0, 1.7)])
def test_shaft_scanned_from_inside_faces_inward(heights):
    rng = default_rng(0)
    origins = np.column_stack([rng.uniform(-0.3, 0.3, (len(heights), 2)), heights])
    points = np.vstack([scan_shaft(origin, rng) for origin in origins])
    assert compute_inward_fraction(reconstruct(points)) > 0.95
    assert compute_inward_fraction(reconstruct(points, no_sensor_search=True)) < 0.05


@pytest.mark.parametrize("count", [3000, 20_000])
def test_vase_on_turntable_faces_outward(count):
    points = sample_cylinder(1, -1, 1, count / (4 * np.pi), default_rng(0))
    points[:, :2] *= 0.45 + 0.3 * np.cos(3 * points[:, 2:])
    assert compute_inward_fraction(reconstruct(points)) < 0.05


@pytest.mark.parametrize("seed", range(3))
def test_separate_panels_face_the_side_that_their_shadows_reveal(seed):
    """Two panels stand in front of a wall, with no floor to connect them."""
    rng = default_rng(seed)
    slopes = rng.uniform([-0.8, -0.5], [0.8, 0.5], (20_000, 2))
    depths = np.full(len(slopes), 4.0)
    depths[(np.abs(slopes - [-0.35, 0]) < [0.2, 0.3]).all(axis=1)] = 2.0
    depths[(np.abs(slopes - [0.35, 0.1]) < [0.2, 0.25]).all(axis=1)] = 3.0
    points = np.column_stack([slopes, np.ones(len(slopes))]) * depths[:, None]
    rotation = Rotation.from_quat(rng.normal(size=4))
    mesh = reconstruct(rotation.apply(points), no_sensor_search=True)
    assert (rotation.inv().apply(mesh.normals)[:, 2] < 0).mean() > 0.98
