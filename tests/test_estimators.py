import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score, f1_score
from sklearn.utils.estimator_checks import check_estimator
from support.solids import corrupt_points, sample_unit_sphere

import dtmrecon
from dtmrecon.estimators import DTMMeanShift, DTMOutlierDetector, DTMTransformer


@pytest.mark.parametrize("estimator", [DTMTransformer, DTMOutlierDetector, DTMMeanShift])
def test_scikit_learn_accepts_the_defaults(estimator):
    check_estimator(estimator(), on_skip=None)


def test_transformer_returns_dtm_of_training_points():
    points = np.array([[0.0], [1.0], [2.0]])
    model = DTMTransformer(m0=0.5).set_output(transform="pandas").fit(points)
    points += 7
    assert model.transform([[0]])["dtm"][0] == pytest.approx(3**-0.5)


@pytest.mark.parametrize("fraction", [0.1, 0.7])
def test_detector_estimates_or_accepts_contamination(fraction):
    points = corrupt_points(sample_unit_sphere(3000), outlier_fraction=fraction, noise=0.005)
    truth = np.arange(len(points)) >= 3000
    assert f1_score(truth, DTMOutlierDetector().fit_predict(points) < 0) > 0.7
    detector = DTMOutlierDetector(contamination=fraction)
    assert (detector.fit_predict(points) < 0).mean() == pytest.approx(fraction, abs=0.001)
    assert (
        detector.predict([[0, 0, 0]]) == -1
        and np.median(detector.predict(sample_unit_sphere(99, 1))) == 1
    )


@pytest.mark.parametrize("dim", [4, 6, 30])
@pytest.mark.parametrize("fraction", [0.1, 0.3, 0.6])
def test_detector_handles_blobs_with_duplicates(dim, fraction):
    blobs, _ = make_blobs(800, dim, centers=3, cluster_std=0.5, random_state=1)
    points = corrupt_points(
        np.vstack([blobs, np.tile(blobs[0], (200, 1))]), outlier_fraction=fraction
    )
    truth = np.arange(len(points)) >= 1000
    assert f1_score(truth, DTMOutlierDetector().fit_predict(points) < 0) > 0.85


def test_detector_labels_coincident_majority_as_inliers():
    points = np.vstack([np.zeros((200, 2)), [[1, 1]]])
    assert np.flatnonzero(DTMOutlierDetector().fit_predict(points) < 0).tolist() == [200]
    with pytest.raises(dtmrecon.InputError, match="contamination"):
        DTMOutlierDetector(contamination=5).fit(points)


def test_mean_shift_predicts_new_points():
    points, truth = make_blobs(900, centers=[(0, 0), (9, 0), (0, 9)], random_state=0)
    model = DTMMeanShift().fit(points[:600])
    assert adjusted_rand_score(truth[600:], model.predict(points[600:])) == 1
    assert (model.predict(points[:600]) == model.labels_).all()
    assert model.predict(model.cluster_centers_).tolist() == [0, 1, 2]
