"""The fast winding number of a sampled sphere, against the direct sum."""

import numpy as np
import pytest
from support.solids import make_exact_samples, sample_unit_sphere

from dtmrecon.spatial.winding_number import SOFTENING_IN_SPACINGS, FastWindingNumber

POINTS = sample_unit_sphere(3000)
SAMPLES, TREE = make_exact_samples(POINTS, POINTS)
WINDING = FastWindingNumber(TREE, SAMPLES.spacings)
DIPOLES = SAMPLES.normals * 4 * np.pi / len(POINTS)


def sum_directly(queries):
    offsets = TREE.points - queries[:, None]
    squared_distances = (offsets**2).sum(axis=2) + (SOFTENING_IN_SPACINGS * SAMPLES.spacings) ** 2
    return ((offsets * DIPOLES).sum(axis=2) / (4 * np.pi * squared_distances**1.5)).sum(axis=1)


def test_winding_number_is_one_inside_half_on_surface_and_zero_outside():
    sources = WINDING.build_sources(DIPOLES)
    for radius, expected in ((0.3, 1), (3, 0)):
        values = WINDING.evaluate_at_queries(sources, radius * sample_unit_sphere(50))[0]
        np.testing.assert_allclose(values, expected, atol=0.06)
    assert WINDING.evaluate_at_samples(DIPOLES)[0].mean() == pytest.approx(0.5, abs=0.04)


def test_values_and_gradients_match_direct_sum():
    queries = np.random.default_rng(0).uniform(-1.2, 1.2, (200, 3))
    values, gradients = WINDING.evaluate_at_queries(WINDING.build_sources(DIPOLES), queries)
    steps = 1e-5 * np.eye(3)
    differences = np.column_stack(
        [sum_directly(queries + step) - sum_directly(queries - step) for step in steps]
    )
    np.testing.assert_allclose(values, sum_directly(queries), atol=0.06)
    assert np.linalg.norm(gradients - differences / 2e-5) < 0.05 * np.linalg.norm(gradients)


def test_adjoint_is_transpose_of_evaluation():
    residuals = 1 + TREE.points[:, 0]
    expected = residuals @ WINDING.evaluate_at_samples(DIPOLES)[0]
    assert (WINDING.apply_adjoint(residuals) * DIPOLES).sum() == pytest.approx(expected, rel=0.08)
