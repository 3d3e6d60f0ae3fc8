"""Local planes, connected components and estimates on the neighbor graph."""

import numpy as np
import pytest
from scipy.sparse import coo_array, csgraph
from support.solids import make_exact_samples, sample_unit_sphere

from dtmrecon.spatial.connected_components import label_components
from dtmrecon.spatial.neighbor_graph import NeighborGraph, compute_regional_quantiles
from dtmrecon.spatial.planes import fit_planes


@pytest.mark.parametrize("seed", range(5))
def test_weighted_planes_match_eigensolver(seed):
    rng = np.random.default_rng(seed)
    points, weights = rng.normal(size=(20, 3)) @ rng.normal(size=(3, 3)), rng.random(20)
    planes = fit_planes(points, np.arange(20, dtype=np.int32)[None], weights)
    variances, axes = np.linalg.eigh(np.cov(points.T, aweights=weights, ddof=0))
    np.testing.assert_allclose(planes.standard_deviations[0] ** 2, variances, atol=1e-10)
    assert abs(planes.normals[0] @ axes[:, 0]) == pytest.approx(1)


@pytest.mark.parametrize("seed", range(5))
def test_components_match_scipy(seed):
    edges = np.random.default_rng(seed).integers(100, size=(70, 2))
    expected = csgraph.connected_components(coo_array((np.ones(70), edges.T), shape=(100, 100)))[1]
    labels = label_components(edges, 100)
    np.testing.assert_array_equal(labels[:, None] == labels, expected[:, None] == expected)


def test_areas_and_curvatures_match_sphere():
    points = sample_unit_sphere(5000)
    samples, tree = make_exact_samples(2 * points, points)
    assert samples.areas.sum() == pytest.approx(16 * np.pi, rel=0.02)
    np.testing.assert_allclose(
        NeighborGraph(tree).estimate_curvatures(tree.points, samples.normals)[0], 0.5
    )


def test_regional_median_preserves_step_and_rejects_outliers():
    points = sample_unit_sphere(2000)
    values = np.where(np.arange(2000) % 10, np.sign(points[:, 0]), 99)
    is_far_from_step = np.abs(points[:, 0]) > 0.3
    medians = compute_regional_quantiles(points, values, 24)
    np.testing.assert_array_equal(medians[is_far_from_step], np.sign(points[is_far_from_step, 0]))
