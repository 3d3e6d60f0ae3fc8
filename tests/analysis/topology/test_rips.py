"""DTM-Rips diagrams against GUDHI, and topology above three dimensions."""

import numpy as np
import pytest
from gudhi.dtm_rips_complex import DTMRipsComplex
from hypothesis import given, settings
from hypothesis import strategies as st
from support.solids import corrupt_points, sample_unit_sphere

import dtmrecon


def embed_points(points, ambient_dimension):
    """Embed the points isometrically in more dimensions, with a random orientation."""
    rotation = np.linalg.qr(
        np.random.default_rng(0).normal(size=(ambient_dimension, ambient_dimension))
    )[0]
    return points @ rotation[: points.shape[1]]


def sample_unit_circle(count):
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, count)
    return np.column_stack([np.cos(angles), np.sin(angles)])


def get_pairs(diagram, dimension):
    subdiagram = diagram.select(diagram.dimensions == dimension)
    return np.column_stack([subdiagram.births, subdiagram.deaths])


def normalize_pairs(pairs):
    """Drop pairs whose lifetime is a rounding error, and sort the rest by rounded values."""
    pairs = pairs[pairs[:, 1] - pairs[:, 0] > 1e-9]
    return pairs[np.lexsort(np.round(pairs, 9).T)]


def assert_matches_gudhi(points, k, q, max_dimension):
    diagram = dtmrecon.dtm_rips(points, k=k, q=q, max_dimension=max_dimension)
    simplex_tree = DTMRipsComplex(points=points, k=k, q=q).create_simplex_tree(max_dimension + 1)
    simplex_tree.compute_persistence(
        2, persistence_dim_max=simplex_tree.dimension() <= max_dimension
    )
    assert diagram.dimension_count == max_dimension + 1
    for dimension in range(max_dimension + 1):
        expected = simplex_tree.persistence_intervals_in_dimension(dimension).reshape(-1, 2)
        np.testing.assert_allclose(
            normalize_pairs(get_pairs(diagram, dimension)), normalize_pairs(expected), rtol=1e-12
        )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 24), st.integers(1, 9), st.booleans())
def test_dtm_rips_matches_gudhi(seed, count, ambient_dimension, has_ties):
    rng = np.random.default_rng(seed)
    points = (
        rng.integers(3, size=(count, ambient_dimension))
        if has_ties
        else rng.normal(size=(count, ambient_dimension))
    )
    k, q, max_dimension = rng.integers(1, count + 1), rng.choice([1, 2, 3]), rng.integers(4)
    assert_matches_gudhi(points.astype(float), int(min(k, 6)), int(q), int(max_dimension))


@pytest.mark.parametrize(
    ("points", "max_dimension"), [(sample_unit_circle(120), 1), (sample_unit_sphere(60), 2)]
)
def test_shapes_with_outliers_match_gudhi(points, max_dimension):
    assert_matches_gudhi(
        corrupt_points(embed_points(points, 4), outlier_fraction=0.15, noise=0.02),
        5,
        2,
        max_dimension,
    )


def test_integer_weights_equal_duplicates_at_tiny_scale():
    points, weights = sample_unit_circle(40), np.arange(40) % 3
    weighted = dtmrecon.dtm_rips(1e-50 * points, m0=0.2, weights=weights)
    duplicated = dtmrecon.dtm_rips(np.repeat(points, weights, axis=0), m0=0.2)
    for dimension in 0, 1:
        expected = normalize_pairs(get_pairs(duplicated, dimension))
        np.testing.assert_allclose(normalize_pairs(1e50 * get_pairs(weighted, dimension)), expected)


@pytest.mark.parametrize(
    ("points", "betti"),
    [(sample_unit_circle(400), [1, 1, 0]), (sample_unit_sphere(400), [1, 0, 1])],
)
def test_topology_recovers_betti_numbers_above_three_dimensions(points, betti):
    result = dtmrecon.topology(
        corrupt_points(embed_points(points, 5), outlier_fraction=0.2, noise=0.02)
    )
    assert result.betti == betti and result.settled and result.grid is None


def test_clusters_are_significant_components_and_outliers_are_not():
    circles = np.vstack([sample_unit_circle(130), sample_unit_circle(130) + [4, 0]])
    result = dtmrecon.topology(
        corrupt_points(embed_points(circles, 4), outlier_fraction=0.15), k=12, confidence=0.9
    )
    assert result.significant == [2, 2, 0]


def test_rips_limits_raise_errors_or_omit_cavities():
    noise = np.random.default_rng(0).normal(size=(5001, 40))
    with pytest.raises(dtmrecon.InputError, match="at most 5,000 points"):
        dtmrecon.topology(noise)
    sphere_points = noise[:500] / np.linalg.norm(noise[:500], axis=1, keepdims=True)
    with pytest.raises(dtmrecon.InputError, match="stop at dimension 1"):
        dtmrecon.dtm_rips(sphere_points, max_dimension=2)
    assert len(dtmrecon.topology(sphere_points).betti) == 2
    with pytest.raises(dtmrecon.InputError, match="no effect"):
        dtmrecon.topology(sphere_points, resolution=32)
