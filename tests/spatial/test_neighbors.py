"""Neighbor search in full and pruned k-d trees, against brute force."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from support.solids import sample_unit_sphere

from dtmrecon.spatial.kdtree import build_kdtree, prune_kdtree
from dtmrecon.spatial.neighbors import find_nearest_point, find_neighbors

TREE = build_kdtree(sample_unit_sphere(3000))


@pytest.mark.parametrize("fraction", [0.002, 0.3, 1])
@pytest.mark.parametrize("jitter", [0, 0.1])
def test_pruned_tree_finds_neighbors_among_selected_points(fraction, jitter):
    rng = np.random.default_rng(0)
    mask = (rng.random(3000) < fraction) & (TREE.points[:, 0] < 0.5)
    points = TREE.points[mask] + rng.normal(0, jitter, (mask.sum(), 3))
    tree, indices = prune_kdtree(TREE, mask, points if jitter else None)
    np.testing.assert_array_equal(indices, np.flatnonzero(mask))
    np.testing.assert_array_equal(tree.points, points)
    k = min(5, len(points))
    actual = np.sort(find_neighbors(tree, TREE.points, k).squared_distances, axis=1)
    np.testing.assert_allclose(actual, np.sort(cdist(TREE.points, points, "sqeuclidean"))[:, :k])


def test_nearest_point_respects_max_distance():
    queries = TREE.points + np.random.default_rng(0).normal(0, 0.03, TREE.points.shape)
    distances = cdist(queries, TREE.points)
    indices = find_nearest_point(TREE, queries, max_distance=0.04)[0]
    expected = np.where(distances.min(axis=1) < 0.04, distances.argmin(axis=1), -1)
    np.testing.assert_array_equal(indices, expected)
    assert 0.2 < np.mean(indices < 0) < 0.8


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 70), st.booleans(), st.sampled_from([np.inf, 0.2]))
def test_batch_search_matches_brute_force(seed, k, is_lattice, max_distance):
    points = np.random.default_rng(seed).normal(size=(900, 3)) * [1, 1, 0.02]
    tree = build_kdtree(np.round(8 * points) / 8 if is_lattice else points)
    indices, actual = find_neighbors(tree, tree.points, k, max_distance=max_distance)
    expected = np.sort(((tree.points - tree.points[:, None]) ** 2).sum(axis=2))[:, :k]
    is_in_range = expected[:, -1] < max_distance**2
    np.testing.assert_allclose(np.sort(actual)[is_in_range], expected[is_in_range], atol=1e-12)
    np.testing.assert_allclose(actual[is_in_range, 0], expected[is_in_range, -1], atol=1e-12)
    assert (indices[~is_in_range] == -1).all()
    assert (np.diff(np.sort(indices[is_in_range])) > 0).all()


@pytest.mark.parametrize("dimension", [4, 10])
def test_bounded_search_with_ties_returns_k_neighbors_or_none(dimension):
    points = np.random.default_rng(0).integers(3, size=(700, dimension)).astype(float)
    queries, radius = points[:100] + 0.25 * (np.arange(100) % 2)[:, None], np.sqrt(dimension / 3)
    squared_radii = np.sort(((queries[:, None] - points) ** 2).sum(axis=2), axis=1)[:, 4]
    neighbors = find_neighbors(build_kdtree(points), queries, 5, max_distance=radius)
    np.testing.assert_allclose(
        neighbors.squared_distances[:, 0], np.where(squared_radii < radius**2, squared_radii, 0)
    )
