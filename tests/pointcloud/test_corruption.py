import numpy as np
import pytest
from scipy import stats
from scipy.spatial import KDTree
from support.solids import make_square, sample_unit_sphere

import dtmrecon
from dtmrecon import InputError, PointCloud

SPHERE = sample_unit_sphere(2000)


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.9])
def test_outlier_fraction_matches_request(fraction):
    cloud = dtmrecon.corrupt(SPHERE, add_outliers=fraction, label=True)
    assert cloud.properties["outlier"].mean() == pytest.approx(fraction, abs=1e-3)
    np.testing.assert_array_equal(cloud.points[cloud.properties["outlier"] == 0], SPHERE)


def test_uniform_outliers_fill_a_box_even_around_a_flat_cloud():
    square = make_square(nodes_per_side=40).vertices
    outliers = dtmrecon.corrupt(square, add_outliers=0.5).points[1600:]
    for column, span in zip(outliers.T, [(-0.1, 1.2), (-0.1, 1.2), (-0.1, 0.2)], strict=True):
        assert stats.kstest(column, "uniform", span).pvalue > 0.001


def test_clump_count_and_size_match_request():
    settings = {"outliers.clumps": 1, "outliers.clump_size": 0.05}
    cloud = dtmrecon.corrupt(SPHERE, add_outliers=0.5, outlier_kind="clumps", set=settings)
    assert cloud.points[2000:].std(axis=0) == pytest.approx([0.1] * 3, rel=0.1)
    settings = {"outliers.clumps": 7, "outliers.clump_size": 1e-9}
    cloud = dtmrecon.corrupt(SPHERE, add_outliers=0.26, outlier_kind="clumps", set=settings)
    sizes = KDTree(outliers := cloud.points[2000:]).query_ball_point(
        outliers, 1e-6, return_length=True
    )
    assert set(sizes) == {100, 101}


def test_noise_is_gaussian():
    offsets = dtmrecon.corrupt(SPHERE, add_noise=0.03).points - SPHERE
    assert stats.kstest(offsets.ravel(), "norm", (0, 0.03)).pvalue > 0.001


def test_seed_determines_output_and_input_is_unchanged():
    points = SPHERE.copy()
    first, repeated, other = (
        dtmrecon.corrupt(points, add_outliers=0.2, add_noise=0.1, seed=seed).points
        for seed in (1, 1, 2)
    )
    assert (first == repeated).all() and (first != other).all() and (points == SPHERE).all()


def test_outliers_have_every_attribute():
    cloud = PointCloud(SPHERE, SPHERE, weights=np.ones(2000), properties={"id": np.arange(2000)})
    corrupted = dtmrecon.corrupt(cloud, add_outliers=0.5)
    assert (
        len(corrupted.normals) == len(corrupted.weights) == len(corrupted.properties["id"]) == 4000
    )


def test_invalid_requests_are_rejected():
    with pytest.raises(InputError, match="nothing to add"):
        dtmrecon.corrupt(SPHERE)
    with pytest.raises(InputError, match="all coincide"):
        dtmrecon.corrupt(np.ones((9, 3)), add_outliers=0.5)
    with pytest.raises(InputError, match="lower --add-outliers"):
        dtmrecon.corrupt(SPHERE, add_outliers=1 - 1e-12)
