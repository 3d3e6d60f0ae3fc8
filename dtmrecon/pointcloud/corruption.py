"""Synthetic corruption of a cloud: Gaussian noise, and uniform or clumped outliers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.runtime.memory import require_memory

# Separate random streams of one seed, so that adding noise does not change the outliers.
NOISE_STREAM, OUTLIER_STREAM = 1, 2
# A point with its attributes, and the copies made during concatenation.
BYTES_PER_POINT = 150


def add_noise(cloud: PointCloud, deviation: float, *, seed: int) -> PointCloud:
    """Add independent Gaussian noise of standard deviation `deviation` to each coordinate."""
    rng = np.random.default_rng([seed, NOISE_STREAM])
    return replace(cloud, points=cloud.points + rng.normal(0, deviation, cloud.points.shape))


def add_outliers(
    cloud: PointCloud,
    fraction: float,
    *,
    margin: float,
    seed: int,
    clump_count: int | None = None,
    clump_size: float = 0.0,
) -> PointCloud:
    """Append outliers to `cloud`.

    Each outlier copies the attributes of a random point, so that no attribute identifies it.

    Parameters
    ----------
    fraction : the outliers' fraction of the result, in [0, 1)
    margin : the padding of the bounding box, as a fraction of its longest side
    clump_count : the number of Gaussian clumps, whose centers are uniform in the padded box
        None makes the outliers themselves uniform in it.
    clump_size : the standard deviation of a clump, as a fraction of the longest side
    """
    point_count, dimension = cloud.points.shape
    outlier_count = round(point_count * fraction / (1 - fraction))
    require_memory(
        (point_count + outlier_count) * BYTES_PER_POINT,
        f"adding {outlier_count:,} outliers",
        "lower --add-outliers",
    )
    low, high = cloud.points.min(axis=0), cloud.points.max(axis=0)
    longest_side = (high - low).max()
    if longest_side == 0:
        raise InputError("the points all coincide, so they have no bounding box to put outliers in")
    low, high = low - margin * longest_side, high + margin * longest_side
    rng = np.random.default_rng([seed, OUTLIER_STREAM])
    outliers = rng.uniform(low, high, (min(clump_count or outlier_count, outlier_count), dimension))
    if clump_count:
        outliers = rng.normal(
            outliers[np.arange(outlier_count) % clump_count], clump_size * longest_side
        )
    corrupted = cloud.select(
        np.concatenate([np.arange(point_count), rng.integers(point_count, size=outlier_count)])
    )
    corrupted.points[point_count:] = outliers
    return corrupted
