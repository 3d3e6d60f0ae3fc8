"""Grid persistence against GUDHI, and topology inference on shapes with known Betti numbers."""

from pathlib import Path

import gudhi
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.solids import corrupt_points, make_torus, sample_mesh_points, sample_unit_sphere

import dtmrecon

PART_MESH = dtmrecon.read_mesh(Path(__file__).parents[3] / "sample_data/part.ply")
ANGLES = np.random.default_rng(0).uniform(0, 2 * np.pi, 2000)
CIRCLE = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([2, 3]), st.sampled_from([4, 10**6]))
def test_persistence_matches_gudhi(seed, dimension, level_count):
    rng = np.random.default_rng(seed)
    values = rng.integers(level_count, size=rng.integers(2, 11, dimension)).astype(float)
    diagram = dtmrecon.persistence(values)
    pairs = zip(diagram.dimensions, zip(diagram.births, diagram.deaths, strict=True), strict=True)
    assert sorted(pairs) == sorted(gudhi.CubicalComplex(vertices=values).persistence(2))


@pytest.mark.parametrize("outlier_fraction", [0, 0.4])
@pytest.mark.parametrize(
    ("points", "betti", "dimension"),
    [
        (CIRCLE, [1, 1], 1),
        (sample_unit_sphere(5000), [1, 0, 1], 2),
        (sample_mesh_points(make_torus(), 10_000), [1, 2, 1], 2),
        (sample_mesh_points(PART_MESH, 60_000), [1, 10, 1], 2),
    ],
)
def test_default_options_recover_known_shapes(points, betti, dimension, outlier_fraction):
    result = dtmrecon.topology(corrupt_points(points, outlier_fraction=outlier_fraction))
    assert result.betti == betti and result.settled
    assert result.ranges[0].low <= result.eta < result.ranges[0].high
    assert result.dimension == pytest.approx(dimension, abs=0.25)


def test_d_converges_to_sphere_distance_as_square_root_of_mass():
    """Equation IV.2, with dimension 2."""
    points, masses = sample_unit_sphere(50_000), np.geomspace(0.002, 0.1, 6)
    queries = sample_unit_sphere(300, 1) * np.tile([1, 0.8, 1.5], 100)[:, None]
    expected = np.abs(np.linalg.norm(queries, axis=1) - 1)
    errors = [np.abs(dtmrecon.DTM(points, m0=m0)(queries) - expected).max() for m0 in masses]
    assert np.polyfit(np.log(masses), np.log(errors), 1)[0] == pytest.approx(0.5, abs=0.04)


SPHERE = sample_unit_sphere(3000)


@pytest.mark.parametrize(
    ("points", "betti"),
    [
        pytest.param(np.vstack([SPHERE, SPHERE + 1000]), [2, 0, 2], id="far apart"),
        pytest.param(
            np.vstack([sample_unit_sphere(20_000), SPHERE[:1500] + 3]), [2, 0, 2], id="sparser"
        ),
    ],
)
def test_all_objects_are_detected_if_one_level_resolves_them(points, betti):
    result = dtmrecon.topology(points)
    assert result.betti == betti and result.settled


@pytest.mark.parametrize(
    "small_object",
    [
        0.1 * sample_unit_sphere(20_000),
        0.3 * sample_mesh_points(make_torus(), 6000),
        0.1 * SPHERE[:1000],
    ],
)
def test_result_is_uneven_if_small_object_fills_before_large_one_closes(small_object):
    assert (
        dtmrecon.topology(np.vstack([small_object, 2 * SPHERE + [4, 0, 0]])).unsettled == "uneven"
    )


def test_range_before_last_gap_closes_is_skipped():
    """While one gap is open, a torus has its two loops but no cavity."""
    points = sample_mesh_points(make_torus(), 10_000)
    level = dtmrecon.topology(points).sampling_level
    result = dtmrecon.topology(points[np.linalg.norm(points - [1.4, 0, 0], axis=1) > 0.9 * level])
    assert result.betti == [1, 2, 1]
