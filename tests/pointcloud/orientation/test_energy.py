"""The orientation energy and its minimizer, against brute force and known orientations."""

from itertools import product

import numpy as np
import pytest
from numpy.random import default_rng
from support.solids import make_box, make_uniform_measure, sample_unit_sphere, sample_unit_square

from dtmrecon import sample
from dtmrecon.pointcloud.orientation.energy import compute_couplings, minimize_energy
from dtmrecon.pointcloud.orientation.line_of_sight import compute_view_cosines


def test_minimizer_is_near_brute_force_on_frustrated_graphs():
    all_signs, ratios = np.array(list(product([-1, 1], repeat=12))), []
    neighbors = ((np.arange(12)[:, None] + [-3, -1, 1, 3]) % 12).astype(np.int32)
    for rng in map(default_rng, range(40)):
        matrix, fields = rng.normal(size=(12, 12)), rng.normal(0, 0.5, 12)
        couplings = np.take_along_axis(matrix + matrix.T, neighbors, axis=1)
        signs = np.vstack([minimize_energy(neighbors, couplings, fields), all_signs])
        gains = (signs * (fields + (couplings * signs[:, neighbors]).sum(axis=2) / 2)).sum(axis=1)
        ratios.append(gains[0] / gains.max())
    assert np.median(ratios) > 0.99 and np.mean(ratios) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_smoothness_undoes_random_flips_across_creases(seed):
    cloud = sample(make_box(), count=4000, seed=seed)
    measure, flips = make_uniform_measure(cloud.points), default_rng(seed).choice([-1, 1], 4000)
    normals = cloud.normals[measure.source_indices] * flips[:, None]
    neighbors = measure.graph.neighbor_indices
    couplings = compute_couplings(measure.points, normals, neighbors)
    assert abs((minimize_energy(neighbors, couplings, np.zeros(4000)) * flips).mean()) == 1


@pytest.mark.parametrize(("radius", "is_flipped"), [(0.03, False), (0.3, True)])
def test_weak_evidence_flips_only_large_regions(radius, is_flipped):
    measure = make_uniform_measure(sample_unit_square(10_000))
    distances, neighbors = (
        np.hypot(*(measure.points[:, :2] - 0.5).T),
        measure.graph.neighbor_indices,
    )
    couplings = compute_couplings(measure.points, np.tile([0.0, 0, 1], (10_000, 1)), neighbors)
    signs = minimize_energy(neighbors, couplings, np.where(distances < radius, -0.5, 0.5))
    assert ((signs < 0) == is_flipped)[distances < radius / 2].all()
    assert (signs[distances > 0.4] > 0).all()


def test_sphere_is_visible_up_to_its_horizon():
    measure = make_uniform_measure(sample_unit_sphere(8000))
    points, viewpoints = measure.points, np.array([[0.0, 0, 3], [0.1, 0.2, 0]])
    outside, inside = compute_view_cosines(measure, points, viewpoints)
    assert (outside[points[:, 2] > 0.5] > 0).mean() > 0.99
    assert (outside[points[:, 2] < 0.1] == 0).mean() > 0.95
    assert (inside < -0.9).mean() > 0.99
