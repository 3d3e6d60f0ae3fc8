"""Persistence and DTM-Rips against GUDHI, and mean-shift against scikit-learn.

    python benchmarks/analysis.py

GUDHI runs edge collapse before the DTM-Rips expansion, as its manual recommends; otherwise it would
enumerate 166 million triangles. GUDHI and scikit-learn's MeanShift take a few minutes.
"""

import gudhi
import numpy as np
from gudhi.dtm_rips_complex import DTMRipsComplex
from sklearn.cluster import MeanShift
from sklearn.metrics import adjusted_rand_score
from timing import (
    PART_MESH_PATH,
    format_ratio,
    generate_corrupted_points,
    measure_once,
    measure_seconds,
    print_header,
    print_row,
)

import dtmrecon

GRID_RESOLUTION = 128


def print_result(name, seconds, peer_seconds, result):
    print_row(name, seconds, peer_seconds, format_ratio(peer_seconds, seconds), result)


def format_agreement(are_equal):
    return "the same diagram" if are_equal else "DIFFERENT diagrams"


def run_cubical_persistence():
    points = generate_corrupted_points(dtmrecon.read_mesh(PART_MESH_PATH), 100_000)
    spacing = np.ptp(points, axis=0).max() / (GRID_RESOLUTION - 1)
    grid = dtmrecon.Grid(points.min(axis=0), spacing, [GRID_RESOLUTION] * 3)
    values = dtmrecon.DTM(points).on_grid(grid)
    seconds = measure_seconds(lambda: dtmrecon.persistence(values))
    peer_seconds, peer_pairs = measure_once(
        lambda: gudhi.CubicalComplex(vertices=values).persistence(2)
    )
    diagram = dtmrecon.persistence(values)
    pairs = sorted(
        zip(diagram.dimensions, zip(diagram.births, diagram.deaths, strict=True), strict=True)
    )
    agreement = format_agreement(pairs == sorted(peer_pairs))
    print_result(f"persistence at {GRID_RESOLUTION}³, GUDHI", seconds, peer_seconds, agreement)


def run_dtm_rips(name, inliers):
    """Time persistence in dimensions 0 and 1, on a cloud with 20% outliers."""
    points = np.vstack([inliers, np.random.default_rng(1).uniform(-1.3, 1.3, (200, 4))])

    def compute_gudhi_pairs():
        tree = DTMRipsComplex(points=points, k=10).create_simplex_tree(1)
        tree.collapse_edges()
        tree.expansion(2)
        return sorted((dimension, *interval) for dimension, interval in tree.persistence(2))

    seconds = measure_seconds(lambda: dtmrecon.dtm_rips(points, k=10))
    peer_seconds, peer_pairs = measure_once(compute_gudhi_pairs)
    diagram = dtmrecon.dtm_rips(points, k=10)
    pairs = np.column_stack([diagram.dimensions, diagram.births, diagram.deaths])
    agreement = format_agreement(
        pairs.shape == np.shape(peer_pairs) and np.allclose(pairs, peer_pairs, rtol=1e-12, atol=0)
    )
    print_result(f"DTM-Rips, {name} of 1,000 points in 4D, GUDHI", seconds, peer_seconds, agreement)


def generate_4d_shapes():
    rng = np.random.default_rng(0)
    u, v = rng.uniform(0, 2 * np.pi, (2, 800))
    torus = np.column_stack([np.cos(u), np.sin(u), np.cos(v), np.sin(v)])
    noise = rng.normal(0, 0.02, torus.shape)
    yield "a blob", 15 * noise
    yield "a circle", torus * [1, 1, 0, 0] + noise
    yield "a torus", torus + noise


def run_mean_shift():
    rng = np.random.default_rng(0)
    true_labels = rng.choice(4, 20_000, p=(0.4, 0.3, 0.2, 0.1))
    centers = np.array([(0, 0, 0), (8, 0, 1), (2, 7, 0), (7, 6, 5)])
    deviations = np.array([1.2, 1, 0.8, 0.6])[true_labels, None]
    points = centers[true_labels] + rng.normal(size=(len(true_labels), 3)) * deviations
    seconds = measure_seconds(lambda: dtmrecon.mean_shift(points))
    peer_seconds, peer_labels = measure_once(lambda: MeanShift().fit_predict(points))
    scores = (
        adjusted_rand_score(true_labels, labels)
        for labels in (dtmrecon.mean_shift(points).labels, peer_labels)
    )
    quality = "adjusted Rand index {:.3f} and {:.3f}".format(*scores)
    print_result("mean-shift on 20k points, scikit-learn", seconds, peer_seconds, quality)


def main():
    print_header("job and peer", "dtmrecon (s)", "peer (s)", "speed-up", "result")
    run_cubical_persistence()
    for name, inliers in generate_4d_shapes():
        run_dtm_rips(name, inliers)
    run_mean_shift()


if __name__ == "__main__":
    main()
