"""Mean-shift on Gaussian mixtures with known labels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

import dtmrecon


def sample_gaussian_mixture(sizes, centers, deviations, seed):
    """Return the points, and the index of each point's Gaussian."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(size=(len(labels), len(centers[0])))
    return np.array(centers)[labels] + noise * np.array(deviations)[labels, None], labels


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 4), st.floats(0.01, 0.5))
def test_mean_shift_step_lowers_d_and_keeps_direction(seed, dimension, m0):
    """Both statements of Proposition IV.8."""
    rng = np.random.default_rng(seed)
    dtm = dtmrecon.DTM(rng.normal(size=(200, dimension)), m0=m0)
    starts = rng.normal(size=(40, dimension))
    steps = starts - dtm.barycentre(starts)
    initial_values = dtm(starts)
    for t in np.linspace(0.1, 1, 10):
        positions = starts - t * steps
        assert (dtm(positions) <= initial_values + 1e-12).all()
        projections = np.einsum("qd,qd->q", positions - dtm.barycentre(positions), steps)
        assert (projections >= (1 - t) * (steps**2).sum(axis=1) - 1e-12).all()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("sizes", "centers", "deviations"),
    [
        ((300, 300), [(0, 0), (5, 0)], (1, 1)),
        ((1500, 600, 200), [(0, 0, 0, 0), (7, 0, 2, 0), (0, 6, 0, 4)], (1.2, 0.8, 0.5)),
        ((3000,), [(0, 0, 0)], (1,)),
    ],
)
def test_mean_shift_infers_cluster_count(sizes, centers, deviations, seed):
    points, expected_labels = sample_gaussian_mixture(sizes, centers, deviations, seed)
    clustering = dtmrecon.mean_shift(points)
    assert len(clustering.modes) == len(sizes) < clustering.raw_modes
    assert adjusted_rand_score(expected_labels, clustering.labels) > 0.93


def test_kmeans_merging_returns_requested_cluster_count():
    points, labels = sample_gaussian_mixture(
        (400, 300, 200), [(0, 0), (8, 0), (0, 8)], (1, 1, 1), 0
    )
    assert adjusted_rand_score(labels, dtmrecon.mean_shift(points, clusters=3).labels) > 0.98
    assert len(dtmrecon.mean_shift(points, clusters=2).modes) == 2


@pytest.mark.parametrize("copy_counts", [3, 10, np.arange(1800) % 7 + 1])
def test_duplicate_points_create_no_extra_clusters(copy_counts):
    points, labels = sample_gaussian_mixture(
        (600, 600, 600), [(0, 0), (8, 0), (0, 8)], (1, 1, 1), 0
    )
    clustering = dtmrecon.mean_shift(np.repeat(points, copy_counts, axis=0))
    assert len(clustering.modes) == 3
    assert adjusted_rand_score(np.repeat(labels, copy_counts), clustering.labels) > 0.98
