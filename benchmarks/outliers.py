"""`DTMOutlierDetector` against scikit-learn's `LocalOutlierFactor` and `IsolationForest`.

    python benchmarks/outliers.py

All three run with default parameters on all cores. The area under the ROC curve evaluates their
scores, and F1 their predicted labels. The tabular data sets are those bundled with scikit-learn.
"""

import numpy as np
from sklearn import datasets
from sklearn.ensemble import IsolationForest
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import scale
from timing import PART_MESH_PATH, format_ratio, measure_seconds, print_header, print_row

import dtmrecon
from dtmrecon.estimators import DTMOutlierDetector


def shuffle_with_labels(inliers, outliers):
    """Return the shuffled points, and the mask of the outliers among them."""
    points = np.vstack([inliers, outliers])
    order = np.random.default_rng(0).permutation(len(points))
    return points[order], order >= len(inliers)


def make_scan_case(count, outlier_fraction):
    inlier_count = round(count * (1 - outlier_fraction))
    samples = dtmrecon.sample(PART_MESH_PATH, count=inlier_count).points
    points = dtmrecon.corrupt(samples, add_outliers=outlier_fraction, add_noise=0.1).points
    return shuffle_with_labels(points[:inlier_count], points[inlier_count:])


def make_blob_case(count, dimension, deviations):
    """Make Gaussian clusters, with 5% outliers distributed uniformly in their bounding box."""
    points, _ = datasets.make_blobs(
        count * 19 // 20, dimension, centers=len(deviations), cluster_std=deviations, random_state=0
    )
    low, high = points.min(axis=0), points.max(axis=0)
    outliers = np.random.default_rng(0).uniform(low, high, (count // 20, dimension))
    return shuffle_with_labels(points, outliers)


def make_rare_class_case(points, is_rare):
    """Use the other classes as inliers, and 5% as many rows of the rare class as outliers."""
    return shuffle_with_labels(points[~is_rare], points[is_rare][: (~is_rare).sum() // 20])


def generate_cases():
    yield "the part, 100k points, 10% outliers", make_scan_case(100_000, 0.1)
    yield "the part, 100k points, 80% outliers", make_scan_case(100_000, 0.8)
    yield "the part, 1M points, 10% outliers", make_scan_case(1_000_000, 0.1)
    yield "tight and wide blobs, 20k in 2D", make_blob_case(20_000, 2, [0.1, 0.3, 1.0])
    yield "blobs, 20k in 10D", make_blob_case(20_000, 10, [1.0] * 5)
    yield "blobs, 20k in 50D", make_blob_case(20_000, 50, [1.0] * 5)
    points, classes = datasets.load_breast_cancer(return_X_y=True)
    yield "malignant among benign, 374 in 30D", make_rare_class_case(scale(points), classes == 0)
    points, classes = datasets.load_digits(return_X_y=True)
    yield "a few 9s among other digits, 1,697 in 64D", make_rare_class_case(points, classes == 9)


def evaluate_detector(model, points, is_outlier):
    """Return the wall time of `fit_predict`, and the formatted AUC and F1."""
    seconds = measure_seconds(lambda: model.fit_predict(points), 1 if len(points) > 200_000 else 3)
    predicted = model.fit_predict(points) < 0
    is_lof = isinstance(model, LocalOutlierFactor)
    scores = model.negative_outlier_factor_ if is_lof else model.score_samples(points)
    auc, f1 = roc_auc_score(is_outlier, -scores), f1_score(is_outlier, predicted)
    return seconds, f"{auc:.3f}, {f1:.2f}"


def main():
    print_header("data", "DTM: AUC, F1", "LOF", "forest", "DTM (s)", "over LOF", "over the forest")
    for name, (points, is_outlier) in generate_cases():
        models = (
            DTMOutlierDetector(),
            LocalOutlierFactor(n_jobs=-1),
            IsolationForest(n_jobs=-1, random_state=0),
        )
        results = (evaluate_detector(model, points, is_outlier) for model in models)
        (seconds, *peer_durations), qualities = zip(*results, strict=True)
        speedups = (format_ratio(peer_seconds, seconds) for peer_seconds in peer_durations)
        print_row(name, *qualities, seconds, *speedups)


if __name__ == "__main__":
    main()
