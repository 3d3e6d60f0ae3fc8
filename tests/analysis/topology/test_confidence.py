"""The bottleneck distance, resampled DTMs and bootstrap confidence bands."""

import gudhi.hera
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.solids import corrupt_points, make_torus, sample_mesh_points

import dtmrecon
from dtmrecon.analysis.topology import confidence
from dtmrecon.analysis.topology.bottleneck import compute_bottleneck_distance
from dtmrecon.dtm.resampling import evaluate_resampled_dtms


def sample_noisy_circle(count, seed):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi, count)
    return np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(0, 0.1, (count, 2))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([0.05, 0.3, 3]))
def test_bottleneck_distance_matches_gudhi(seed, perturbation):
    rng = np.random.default_rng(seed)
    values = rng.random(rng.integers(2, 8, 3))
    a, b = map(dtmrecon.persistence, (values, values + perturbation * rng.random(values.shape)))
    expected = max(
        gudhi.hera.bottleneck_distance(
            *(
                np.column_stack([diagram.births, diagram.deaths])[diagram.dimensions == dimension]
                for diagram in (a, b)
            ),
            delta=0,
        )
        for dimension in range(3)
    )
    assert compute_bottleneck_distance(a, b) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("q", "is_weighted"), [(2, False), (1, True), (3.5, False)])
def test_resampled_distances_match_reweighted_dtms(q, is_weighted):
    rng = np.random.default_rng(0)
    points, queries = 1e50 * rng.random((2, 500, 3))
    weights = rng.integers(3, size=500) if is_weighted else np.ones(500)
    multiplicities = rng.multinomial(500, [1 / 500] * 500, 5)
    dtm = dtmrecon.DTM(points, k=12.5, q=q, weights=weights)
    expected = [
        dtmrecon.DTM(points, k=12.5, q=q, weights=multiplicity * weights)(queries)
        for multiplicity in multiplicities
    ]
    result = evaluate_resampled_dtms(dtm, multiplicities, queries, 1e50)
    np.testing.assert_allclose(result, np.divide(expected, 1e50), rtol=1e-5)


def test_torus_features_are_significant_with_one_third_outliers():
    points = corrupt_points(
        sample_mesh_points(make_torus(), 4000), outlier_fraction=1 / 3, noise=0.01
    )
    assert dtmrecon.topology(points, confidence=0.95).significant == [1, 2, 1]


@pytest.mark.parametrize("copy_count", [1, 6])
def test_uniform_noise_has_no_significant_features_even_with_duplicates(copy_count):
    noise = np.repeat(np.random.default_rng(0).random((600, 2)), copy_count, axis=0)
    result = dtmrecon.topology(noise, confidence=0.95, m0=0.02, resolution=80)
    assert result.significant == [1, 0] and len(result.diagram.births) > 20


def test_bands_cover_reference_and_are_tight():
    """The reference is the DTM of a very large sample, evaluated on each run's grid."""
    reference_dtm, error_ratios = dtmrecon.DTM(sample_noisy_circle(20_000, 99), m0=0.05), []
    for seed in range(10):
        points = sample_noisy_circle(600, seed)
        result = dtmrecon.topology(points, m0=0.05, confidence=0.9, resolution=48, seed=seed)
        sample_values, reference_values = (
            dtmrecon.DTM(points, m0=0.05).on_grid(result.grid),
            reference_dtm.on_grid(result.grid),
        )
        diagram_error = compute_bottleneck_distance(
            result.diagram, dtmrecon.persistence(reference_values)
        )
        error_ratios.append(
            (
                diagram_error / result.band,
                np.abs(sample_values - reference_values).max() / result.uniform_band,
            )
        )
    # The minimum of d is constant along a circle, so `band` slightly underestimates the error.
    assert (np.less(error_ratios, 1).sum(axis=0) >= [6, 8]).all() and np.max(error_ratios) < 1.7
    assert (np.median(error_ratios, axis=0) > 0.5).all()


def test_band_depends_on_seed_and_confidence_but_not_worker_count():
    def compute_band(**options):
        return dtmrecon.topology(sample_noisy_circle(500, 0), k=20, resolution=40, **options).band

    baseline = compute_band(confidence=0.95, workers=1)
    assert compute_band(confidence=0.6) < baseline == compute_band(confidence=0.95, workers=2)
    assert baseline != compute_band(confidence=0.95, seed=1)


def test_large_cloud_is_subsampled_with_same_m0(monkeypatch):
    monkeypatch.setattr(confidence, "MAX_BOOTSTRAP_POINT_COUNT", 500)
    run = dtmrecon.Run()
    result = dtmrecon.topology(
        sample_noisy_circle(5000, 0), k=200, confidence=0.95, resolution=40, run=run
    )
    assert result.significant == [1, 1]
    assert (run.facts["resampled_points"], run.facts["k"], run.facts["m0"]) == (500, 20, 0.04)


@pytest.mark.parametrize("invalid_confidence", [0, 1, 95, float("nan"), "high"])
def test_invalid_confidence_is_rejected(invalid_confidence):
    with pytest.raises(dtmrecon.InputError, match=r"such as 0\.95"):
        dtmrecon.topology(sample_noisy_circle(50, 0), confidence=invalid_confidence)
