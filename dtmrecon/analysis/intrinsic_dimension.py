"""The intrinsic dimension of a measure, and the sampling noise of its DTM d.

On a support of dimension D, d grows as m0^(1/D) with the mass m0 (equation IV.2 of the reference).
From the values d₁ and d₂ at a data point for k₁ and k₂ neighbors,

    D = log((k₂ − 1) / (k₁ − 1)) / log(d₂ / d₁)

where the denominator is the median over random data points. Subtracting 1 excludes the point
itself, which is its own first neighbor at distance 0.

References
----------
Chazal, Cohen-Steiner and Mérigot, "Geometric Inference for Measures based on Distance Functions",
2009.
"""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Points
from dtmrecon.dtm.distance import DTM
from dtmrecon.spatial.duplicates import find_first_occurrences

DIMENSION_PROBE_COUNT = 2000
# The preferred minimum of k₁, and k₂ / k₁: far enough apart for a stable slope, and both local.
MIN_SMALL_K, K_RATIO = 8, 4
# In quantized data, over this fraction of the duplicate groups has a neighbor one step away.
MIN_QUANTIZED_FRACTION = 0.25
# Duplicate groups above this quantile of size are atypical, such as a placeholder for missing data.
GROUP_SIZE_QUANTILE = 0.99
# Fewer distinct positions than this give no usable mean group size.
MIN_POSITION_COUNT = 10


def estimate_intrinsic_dimension(dtm: DTM, *, level: float = math.inf) -> float:
    """Estimate D from the points with d ≤ `level`.

    The result is at most the number of coordinates, and 0 if there are too few distinct points.
    """
    point_count, ambient_dimension = dtm.points.shape
    small_k = max(2.0, min(max(MIN_SMALL_K, dtm.k / 2), point_count / K_RATIO**2))
    if K_RATIO * small_k > point_count:
        return 0.0
    probabilities = None if dtm.weights is None else dtm.weights / dtm.weights.sum()
    probes = dtm.points[
        np.random.default_rng(0).choice(point_count, DIMENSION_PROBE_COUNT, p=probabilities)
    ]
    values = dtm(probes)
    probes = probes[values <= max(level, values.min())]
    d1, d2 = (
        DTM(dtm.points, k=k, weights=dtm.weights)(probes) for k in (small_k, K_RATIO * small_k)
    )
    if not d1.any():
        return 0.0
    log_distance_ratio = np.median(np.log(d2[d1 > 0] / d1[d1 > 0]))
    log_mass_ratio = math.log((K_RATIO * small_k - 1) / (small_k - 1))
    return float(log_mass_ratio / max(log_distance_ratio, log_mass_ratio / ambient_dimension))


def estimate_duplication_factor(points: Points) -> int:
    """Estimate the number of rows per independent sample, which is 1 unless rows were copied.

    Quantization also creates duplicates, but those are independent samples. It does so only where
    adjacent positions are one quantization step apart, so in quantized data the estimate uses the
    isolated positions alone.
    """
    group_sizes = np.bincount(find_first_occurrences(points))
    unique_indices = np.flatnonzero(group_sizes)
    common_size = int(np.gcd.reduce(group_sizes, initial=0)) or 1
    if (group_sizes[unique_indices] == common_size).sum() >= GROUP_SIZE_QUANTILE * len(
        unique_indices
    ):
        return common_size
    probe_indices = unique_indices[:: 1 + len(unique_indices) // (10 * DIMENSION_PROBE_COUNT)]
    spacings = compute_nearest_neighbor_distances(points[unique_indices], points[probe_indices])
    duplicate_spacings = spacings[group_sizes[probe_indices] > common_size]
    quantization_step = np.quantile(
        duplicate_spacings if len(duplicate_spacings) else spacings,
        MIN_QUANTIZED_FRACTION,
        method="lower",
    )
    if np.isclose(duplicate_spacings, quantization_step, atol=0).sum() > max(
        MIN_QUANTIZED_FRACTION * len(duplicate_spacings), 2
    ):
        probe_indices = probe_indices[spacings > 1.5 * quantization_step]  # beyond a face diagonal
    if len(probe_indices) < MIN_POSITION_COUNT:
        return common_size
    clipped_sizes = np.minimum(
        group_sizes[probe_indices], np.quantile(group_sizes[probe_indices], GROUP_SIZE_QUANTILE)
    )
    return round(clipped_sizes @ clipped_sizes / clipped_sizes.sum())


def compute_nearest_neighbor_distances(points: Points, queries: Points) -> Floats:
    """Compute the distance from each query, itself one of `points`, to the nearest other point."""
    return DTM(points, k=min(2, len(points))).radius(queries)


def estimate_sampling_noise(k: float, dimension: float, weights: Floats | None = None) -> float:
    """Estimate the standard deviation of log d on a uniform random sample: 1 / (D √k).

    A count of k points has the relative deviation 1 / √k, and a ball's radius varies as its mass to
    the power 1 / D, for the intrinsic `dimension` D. Unequal `weights` reduce the effective k.
    """
    design_effect = 1.0 if weights is None else np.mean(weights**2) / np.mean(weights) ** 2
    return 1 / (max(dimension, 1.0) * math.sqrt(max(k / design_effect, 1.0)))
