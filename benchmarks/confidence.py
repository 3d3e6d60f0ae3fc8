"""Accuracy and coverage of `topology --confidence`, over repeated samples of one measure.

    python benchmarks/confidence.py

In the first table the command chooses the mass. Coverage is measured against the DTM of a much
larger sample.
"""

import time
from functools import partial

import numpy as np
from timing import PROJECT_ROOT, print_header, print_row

import dtmrecon
from dtmrecon.analysis.topology.bottleneck import compute_bottleneck_distance

TORUS_MESH = dtmrecon.read_mesh(PROJECT_ROOT / "sample_data/torus.ply")
ACCURACY_TRIAL_COUNT = 20
COVERAGE_TRIAL_COUNT = 60


def sample_corrupted_torus(count, seed):
    inliers = dtmrecon.sample(TORUS_MESH, count=count * 2 // 3, seed=seed).points
    noise = 0.003 * np.ptp(TORUS_MESH.vertices)
    return dtmrecon.corrupt(inliers, add_outliers=1 / 3, add_noise=noise, seed=seed).points


def sample_unit_cube(count, dimension, seed):
    return np.random.default_rng(seed).random((count, dimension))


def sample_noisy_circle(count, seed):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi, count)
    return np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(0, 0.1, (count, 2))


def measure_accuracy(name, sample_points, expected_betti):
    """Count the seeds for which the significant features of `sample_points(seed)` are correct."""
    dtmrecon.topology(sample_points(ACCURACY_TRIAL_COUNT), confidence=0.95)  # compiles the kernels
    start = time.perf_counter()
    correct_count = sum(
        dtmrecon.topology(sample_points(seed), confidence=0.95).significant == expected_betti
        for seed in range(ACCURACY_TRIAL_COUNT)
    )
    mean_seconds = (time.perf_counter() - start) / ACCURACY_TRIAL_COUNT
    print_row(name, str(expected_betti), f"{correct_count} of {ACCURACY_TRIAL_COUNT}", mean_seconds)


def measure_coverage(count, m0):
    """Measure how often each confidence band contains the reference diagram or DTM."""
    reference_dtm = dtmrecon.DTM(sample_noisy_circle(50_000, COVERAGE_TRIAL_COUNT), m0=m0)
    is_covered = []
    for seed in range(COVERAGE_TRIAL_COUNT):
        points = sample_noisy_circle(count, seed)
        result = dtmrecon.topology(points, m0=m0, confidence=0.95, resolution=48)
        values = dtmrecon.DTM(points, m0=m0).on_grid(result.grid)
        reference_values = reference_dtm.on_grid(result.grid)
        diagram_error = compute_bottleneck_distance(
            result.diagram, dtmrecon.persistence(reference_values)
        )
        field_error = np.abs(values - reference_values).max()
        is_covered.append((diagram_error <= result.band, field_error <= result.uniform_band))
    coverages = (f"{fraction:.0%}" for fraction in np.mean(is_covered, axis=0))
    print_row(f"{count:,} points, m0 = {m0}", *coverages)


def main():
    print_header("cloud", "truth", "`significant` is right in", "seconds")
    for count in 3000, 6000, 30_000:
        name = f"torus, a third outliers, {count:,} points"
        measure_accuracy(name, partial(sample_corrupted_torus, count), [1, 2, 1])
    measure_accuracy("uniform, 6,000 points in 3D", partial(sample_unit_cube, 6000, 3), [1, 0, 0])
    measure_accuracy("uniform, 300 points in 6D", partial(sample_unit_cube, 300, 6), [1, 0, 0])
    print_header(
        "noisy ring", "`band` contains the true diagram", "`uniform_band` contains the true d"
    )
    measure_coverage(600, 0.05)
    measure_coverage(3000, 0.02)


if __name__ == "__main__":
    main()
