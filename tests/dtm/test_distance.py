"""The DTM against brute force and GUDHI, and the paper's propositions about it."""

import numpy as np
import pytest
from gudhi.point_cloud.dtm import DistanceToMeasure, DTMDensity
from hypothesis import given, settings
from hypothesis import strategies as st
from support.solids import UTM_OFFSET, sample_unit_sphere

from dtmrecon import DTM, Grid, InputError, running

PROPERTY_SETTINGS = settings(max_examples=40, deadline=None, derandomize=True)
SEEDS = st.integers(0, 2**32)


def evaluate_brute_force(points, queries, m0, weights=None, q=2):
    """Compute d, δ and the barycenters directly from their definitions."""
    weights = np.ones(len(points)) if weights is None else weights
    offsets = points - queries[:, None]
    distances = np.linalg.norm(offsets, axis=2)
    order = np.argsort(distances, axis=1)
    distances, masses = np.take_along_axis(distances, order, 1), weights[order] / weights.sum()
    fractions = np.clip(m0 - (np.cumsum(masses, axis=1) - masses), 0, masses) / m0
    shifts = np.einsum("qn,qnd->qd", fractions, np.take_along_axis(offsets, order[..., None], 1))
    radii = np.where(fractions > 1e-9, distances, 0).max(axis=1)
    return (fractions * distances**q).sum(axis=1) ** (1 / q), radii, queries + shifts


def make_random_measure(seed, dimension, *, has_ties=False):
    """Return random points, m0 and weights. The weights are None or include zeros."""
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 400)
    points = rng.normal(size=(count, dimension)) * rng.uniform(0.05, 1, dimension)
    if has_ties:
        points = np.round(2 * points) / 2
    weights = rng.exponential(size=count) * (rng.random(count) > 0.1) + 1e-9 * (
        np.arange(count) == 0
    )
    m0 = rng.choice([rng.uniform(0.001, 1), rng.integers(1, count + 1) / count])
    return points, m0, weights if rng.random() < 0.5 else None


def test_fractional_k_uses_partial_weight_of_last_neighbor():
    assert DTM([[0], [1], [2]], m0=0.5)([[0]]) == pytest.approx(3**-0.5)


def test_k_within_rounding_error_of_integer_is_rounded():
    assert 0.07 * 100 > 7
    assert DTM(np.arange(100.0)[:, None], m0=0.07).radius([[0]]) == 6


@PROPERTY_SETTINGS
@given(SEEDS, st.sampled_from([1, 2, 3, 3, 7, 8, 23]), st.sampled_from([2, 2, 1, 3.5]))
def test_values_radii_and_barycenters_match_brute_force(seed, dimension, q):
    points, m0, weights = make_random_measure(seed, dimension)
    queries = np.vstack([points[:50], np.random.default_rng(seed).normal(size=(50, dimension)) * 2])
    dtm = DTM(points, m0=m0, weights=weights, q=q)
    results = dtm(queries), dtm.radius(queries), dtm.barycentre(queries)
    for actual, expected in zip(
        results, evaluate_brute_force(points, queries, m0, weights, q), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-9)


@PROPERTY_SETTINGS
@given(SEEDS, st.sampled_from([2, 3]), st.booleans(), st.sampled_from([2, 2, 2, 1]))
def test_grid_matches_brute_force_with_ties_and_duplicates(seed, dimension, has_ties, q):
    points, m0, weights = make_random_measure(seed, dimension, has_ties=has_ties)
    shape = np.random.default_rng(seed).integers(1, 40 if dimension == 2 else 14, dimension)
    grid = Grid([-1.5] * dimension, 0.25, shape)
    positions = grid.get_positions(np.arange(grid.size))
    expected = evaluate_brute_force(points, positions, m0, weights, q)[0]
    values = DTM(points, m0=m0, weights=weights, q=q).on_grid(grid)
    np.testing.assert_allclose(values, expected.reshape(shape), atol=1e-9)


@pytest.mark.parametrize("k", [1, 20, 300])
def test_multi_tile_grid_at_utm_coordinates_matches_gudhi(k):
    points = UTM_OFFSET + np.vstack(
        [sample_unit_sphere(6000), np.random.default_rng(1).uniform(-2, 2, (600, 3))]
    )
    grid = Grid(UTM_OFFSET - 1.25, 1 / 32, (70, 81, 45))
    nodes = np.random.default_rng(2).integers(grid.size, size=2000)
    positions = grid.get_positions(nodes)
    expected = DistanceToMeasure(k).fit(points - UTM_OFFSET).transform(positions - UTM_OFFSET)
    dtm = DTM(points, k=k)
    np.testing.assert_allclose(dtm.on_grid(grid).ravel()[nodes], expected, rtol=0, atol=4e-9)
    np.testing.assert_allclose(dtm(positions), expected, rtol=0, atol=4e-9)


@pytest.mark.parametrize("case", ["planar", "nonuniform weights", "lattice"])
def test_grid_matches_tree_search_in_dense_cloud(case):
    """Long candidate lists exercise the descent's subsampled bounds, and a lattice its ties."""
    rng = np.random.default_rng(0)
    points = rng.random((30_000, 3)) * [1, 1, 0.02]
    points[::10, 2] = rng.random(3000)
    points = np.round(points * 40) / 40 if case == "lattice" else points
    weights = rng.random(len(points)) ** 6 if case == "nonuniform weights" else None
    dtm, grid = DTM(points, k=7.5, weights=weights), Grid((0, 0, 0), 1 / 40, (41, 41, 20))
    expected = dtm(grid.get_positions(np.arange(grid.size)))
    np.testing.assert_allclose(dtm.on_grid(grid).ravel(), expected, rtol=1e-9, atol=1e-12)


def test_narrow_band_contains_all_nodes_near_level_for_any_worker_count():
    dtm, grid = DTM(sample_unit_sphere(3000), k=10), Grid([-1.5] * 3, 0.04, [76] * 3)
    values = dtm.on_grid(grid).ravel()
    expected_nodes = np.flatnonzero(np.abs(values - 0.2) <= 0.04 * 3**0.5)
    bands = []
    for workers in (1, 3):
        with running(workers=workers):
            bands.append(dtm.compute_narrow_band(grid, 0.2))
    assert np.isin(expected_nodes, bands[0].node_indices).all()
    assert len(bands[0].node_indices) < 1.01 * len(expected_nodes)
    np.testing.assert_allclose(bands[0].values, values[bands[0].node_indices], atol=1e-12)
    np.testing.assert_array_equal(bands[0], bands[1])


@PROPERTY_SETTINGS
@given(SEEDS, st.integers(1, 4))
def test_d_is_1_lipschitz_and_its_square_is_1_semiconcave(seed, dimension):
    """Proposition III.2."""
    points, m0, weights = make_random_measure(seed, dimension)
    dtm = DTM(points, m0=m0, weights=weights)
    a, steps = np.random.default_rng(seed).normal(size=(2, 200, dimension))
    b = a + steps * np.geomspace(1e-3, 1, 200)[:, None]
    assert (np.abs(dtm(a) - dtm(b)) <= np.linalg.norm(a - b, axis=1) + 1e-12).all()

    def evaluate_convex_term(x):
        return (x**2).sum(axis=1) - dtm(x) ** 2

    assert (
        2 * evaluate_convex_term((a + b) / 2)
        <= evaluate_convex_term(a) + evaluate_convex_term(b) + 1e-10
    ).all()


@PROPERTY_SETTINGS
@given(SEEDS, st.integers(1, 4), st.sampled_from([2, 3]))
def test_gradient_matches_finite_differences(seed, dimension, q):
    points, m0, weights = make_random_measure(seed, dimension)
    dtm = DTM(points, m0=m0, weights=weights, q=q)
    queries = np.random.default_rng(seed + 1).normal(size=(50, dimension))
    differences = [dtm(queries + step) - dtm(queries - step) for step in 1e-8 * np.eye(dimension)]
    expected = np.column_stack(differences) / 2e-8
    np.testing.assert_allclose(dtm.gradient(queries), expected, atol=1e-5)


def test_gradient_is_zero_where_d_is_zero():
    assert not DTM([[1, 2], [1, 2], [5, 5]], k=2).gradient([[1, 2]]).any()


@PROPERTY_SETTINGS
@given(SEEDS)
def test_power_distance_equals_d_at_queries_and_bounds_it_elsewhere(seed):
    """Proposition III.3."""
    points, m0, weights = make_random_measure(seed, 2)
    dtm = DTM(points, m0=m0, weights=weights)
    queries = np.random.default_rng(seed + 1).normal(size=(50, 2))
    barycenters, variances = dtm.power_distance()

    def evaluate_power_distance(x):
        return np.sqrt((((x[:, None] - barycenters) ** 2).sum(axis=2) + variances).min(axis=1))

    np.testing.assert_allclose(evaluate_power_distance(points), dtm(points), atol=1e-9)
    assert (dtm(queries) - 1e-9 <= evaluate_power_distance(queries)).all()
    assert (evaluate_power_distance(queries) <= 6**0.5 * dtm(queries) + 1e-9).all()


@pytest.mark.parametrize("dimension", [1, 2, 3, 6])
def test_densities_match_gudhi(dimension):
    points = np.random.default_rng(dimension).normal(size=(500, dimension))
    expected = DTMDensity(k=15, q=2, normalize=True).fit_transform(points)
    np.testing.assert_allclose(DTM(points, k=15).density(points), expected, rtol=1e-9)


@pytest.mark.parametrize("estimator", ["dtm", "knn"])
def test_density_of_uniform_square_is_inverse_area(estimator):
    points = np.random.default_rng(0).uniform(-1, 1, (20_000, 2))
    values = DTM(points, k=100).density(points / 2, estimator=estimator)
    assert np.median(values) == pytest.approx(0.25, rel=0.03)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"m0": 0}, "m0"),
        ({"k": 4}, "at most the number of points"),
        ({"m0": 0.5, "k": 1}, "not both"),
        ({"weights": [1, -1, 1]}, "negative"),
        ({"q": 0.5}, "at least 1"),
    ],
)
def test_invalid_parameters_raise_input_error(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        DTM(np.eye(3), **options)


def test_oversized_grid_error_suggests_resolution():
    with pytest.raises(InputError, match="resolution under"):
        DTM(np.eye(3)).on_grid(Grid([0] * 3, 1, [10**5] * 3))
