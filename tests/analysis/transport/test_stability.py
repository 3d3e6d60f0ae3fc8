"""Transport against brute force, and the theorems that bound the DTM."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from dtmrecon import DTM, InputError, stability, wasserstein, wasserstein_upper_bound
from dtmrecon.analysis.transport.column_generation import (
    DiscreteMeasure,
    compute_squared_wasserstein,
)

PROPERTY_SETTINGS = settings(max_examples=25, deadline=None, derandomize=True)
RANDOM_GENERATORS = st.integers(0, 2**32).map(np.random.default_rng)


@PROPERTY_SETTINGS
@given(RANDOM_GENERATORS, st.integers(1, 3), st.sampled_from([1, 2, 3]))
def test_wasserstein_equals_minimum_over_permutations(rng, dimension, p):
    a, b = rng.normal(size=(2, 5, dimension))
    costs = (
        np.linalg.norm(a - list(permutation), axis=1) ** p
        for permutation in itertools.permutations(b)
    )
    assert wasserstein(a, b, p=p) == pytest.approx(min(map(np.mean, costs)) ** (1 / p))


@PROPERTY_SETTINGS
@given(RANDOM_GENERATORS, st.integers(2, 9), st.sampled_from([0, 3]), st.sampled_from([0, 6]))
def test_column_generation_matches_optimal_assignment(rng, dimension, separation, decimals):
    """With 0 decimals the points lie on a lattice, with duplicates and many tied costs."""
    a, b = (
        rng.normal(size=(200, dimension)).round(decimals),
        rng.normal(separation, 2, (400, dimension)),
    )
    b, multiplicities = b.round(decimals), 1 + rng.multinomial(200, np.full(200, 1 / 200))
    costs = cdist(np.repeat(a, multiplicities, axis=0), b, "sqeuclidean")
    result, _ = compute_squared_wasserstein(
        DiscreteMeasure(a, multiplicities), DiscreteMeasure(b, np.ones(400))
    )
    assert result == pytest.approx(costs[linear_sum_assignment(costs)].mean(), rel=1e-10)


def test_integer_weights_equal_duplicates():
    a, b = np.random.default_rng(0).normal(size=(2, 4, 2))
    expected = wasserstein(np.repeat(a, [1, 2, 3, 0], axis=0), b)
    assert wasserstein(a, b, weights_a=[1, 2, 3, 0]) == pytest.approx(expected)


def test_upper_bound_is_valid_and_tight():
    a, b = np.random.default_rng(0).normal(size=(2, 2000, 2)) * [[[1, 1]], [[2, 0.5]]]
    assert 1 <= wasserstein_upper_bound(a, b) / wasserstein(a, b) < 1.1


def test_large_clouds_report_upper_bound():
    a = np.random.default_rng(0).normal(size=(6500, 2))
    with pytest.raises(InputError, match="wasserstein_upper_bound"):
        wasserstein(a, a)
    result = stability(a, a[::-1] + [0.3, 0.4], m0=0.01)
    assert result.w2_is_upper_bound and 0.5 - 1e-9 <= result.w2 < 0.55


@PROPERTY_SETTINGS
@given(RANDOM_GENERATORS, st.integers(1, 3), st.floats(0.01, 1))
def test_theorem_iii_6(rng, dimension, m0):
    """The difference between two DTMs is at most W₂ / √m0."""
    a, queries = rng.normal(size=(60, dimension)), 2 * rng.normal(size=(300, dimension))
    b = np.vstack([a + rng.normal(0, 0.05, a.shape), rng.uniform(-5, 5, (3, dimension))])
    weights = rng.exponential(size=len(b))
    difference = np.abs(DTM(a, m0=m0)(queries) - DTM(b, m0=m0, weights=weights)(queries)).max()
    assert difference <= wasserstein(a, b, weights_b=weights) / m0**0.5 + 1e-9


@PROPERTY_SETTINGS
@given(RANDOM_GENERATORS, st.integers(1, 40))
def test_corollary_iii_7(rng, k):
    """ν is a perturbed subset of μ. Each point of both has the mass 1 / 100."""
    mu, queries = rng.normal(size=(100, 2)), 2 * rng.normal(size=(300, 2))
    nu = mu[:40] + rng.normal(0, 0.1, (40, 2))
    cost = np.sqrt(((nu - mu[:40]) ** 2).sum() / 100)
    assert (DTM(mu, k=k)(queries) <= DTM(nu, k=k)(queries) + cost / (k / 100) ** 0.5 + 1e-12).all()


@PROPERTY_SETTINGS
@given(RANDOM_GENERATORS, st.integers(1, 50))
def test_lemma_iv_1(rng, k):
    """d exceeds the distance to the support by at most the largest radius δ on the support."""
    points, queries = rng.normal(size=(200, 3)), 2 * rng.normal(size=(300, 3))
    tree = KDTree(points)
    epsilon = tree.query(points, [k])[0].max()
    excess = DTM(points, k=k)(queries) - tree.query(queries)[0]
    assert (excess >= -1e-12).all() and excess.max() <= epsilon + 1e-12
