"""The error of storing coordinates as float32 or as fixed-point integers.

The error grows with the distance from the origin, so it matters for georeferenced data. The
estimates use a subsample, and ignore distant outliers.
"""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.core.errors import InputError
from dtmrecon.io.tables.table import Column, compute_column_bounds, gather_rows

MAX_SAMPLE_SIZE = 20_000
# These quantiles bound a cloud without its distant outliers.
BOUND_QUANTILES = (0.1, 0.9)
FLOAT32 = np.finfo(np.float32)
# Relative to the cloud's size: a hundredth of a voxel at a resolution of 1000.
MAX_RELATIVE_ERROR = 1e-5
# Surveys are in meters or feet and accurate to a millimeter, whatever their extent.
MAX_ABSOLUTE_ERROR = 5e-4
# Recentering is requested only if it reduces the error by about one decimal digit.
MIN_RECENTERING_GAIN = 8
# A power-of-ten step may be 10 times coarser than necessary, and a cloud 10 times wider than its
# dense regions.
RANGE_SAFETY_FACTOR = 100
# Squared areas, and level sets that extend beyond the points, must stay within float64's range.
MIN_EXTENT, MAX_EXTENT = 1e-60, 1e60
# The fraction of the points or triangles that must pass a test; the rest may be outliers.
MIN_INLIER_FRACTION = 0.9
# A triangle is distorted if a corner moves by more than this fraction of its size.
MAX_RELATIVE_CORNER_ERROR = 0.1


def sample_with_quantile_bounds(points: Points) -> tuple[Points, Points]:
    """Subsample `points`, and bound the sample by its `BOUND_QUANTILES`.

    Returns
    -------
    sample : shape (sample_count, dimension)
        Points at the origin are excluded, since scanners store invalid returns there.
    bounds : shape (2, dimension), the lower and the upper quantile; zero for an empty sample
    """
    sample = _subsample_rows(points)
    sample = sample[sample.any(axis=1)]
    if not len(sample):
        return sample, np.zeros((2, points.shape[1]))
    return sample, np.quantile(sample, BOUND_QUANTILES, axis=0)


def compute_robust_bounds(points: Points) -> Points:
    """Compute the bounding box, shape (2, dimension), excluding very distant outliers."""
    bounds = compute_column_bounds(points)
    sample, quantile_bounds = sample_with_quantile_bounds(points)
    radius = RANGE_SAFETY_FACTOR * np.ptp(quantile_bounds, axis=0).max()
    if not radius or np.abs(bounds - quantile_bounds).max() <= radius:
        return bounds
    return compute_column_bounds(sample[np.abs(sample - quantile_bounds[0]).max(axis=1) <= radius])


def compute_float32_error(points: Points) -> float:
    """Compute the largest rounding error of float32: half an ulp of the largest coordinate."""
    max_magnitude = float(np.abs(points).max(initial=0))
    return math.ldexp(float(FLOAT32.eps), math.frexp(max_magnitude)[1] - 2)


def is_float32_lossy(points: Points) -> bool:
    """Return whether float32 would cause a significant error that recentering would reduce."""
    if not len(points) or not (size := np.ptp(points, axis=0).max()):
        return False
    tolerance = min(MAX_RELATIVE_ERROR * size, MAX_ABSOLUTE_ERROR)
    return bool(
        compute_float32_error(points) > tolerance
        and np.abs(points).max() > MIN_RECENTERING_GAIN * size
    )


def compute_lattice_fraction(
    points: Points, steps: Floats | float, origin: Floats | float = 0.0
) -> float:
    """Estimate the fraction of `points` that equal origin + integer * steps, to within 4 ulps.

    `steps` and `origin` are scalars or have shape (dimension,).
    """
    sample = _subsample_rows(points)
    with np.errstate(over="ignore"):  # a point whose step count overflows is off the lattice
        errors = np.rint((sample - origin) / steps) * steps + origin - sample
    is_exact = np.abs(errors) <= 4 * np.spacing(np.abs(sample) + np.abs(origin))
    return float(is_exact.all(axis=1).mean())


def compute_quantization_step(points: Points, level_count: int) -> float:
    """Compute the coarsest fixed-point step that preserves the precision of `points`.

    This is the last decimal place that the coordinates use or, if they are not rounded, a small
    fraction of the cloud's size. Distant outliers are ignored, and the step is never finer than
    the format could provide without them.

    Parameters
    ----------
    points : shape (point_count, dimension)
    level_count : the number of integer values that the format has per axis

    Returns
    -------
    step : in the units of `points`; infinite if all sampled points coincide
    """
    sample = _subsample_rows(points)
    gaps_by_axis = [np.diff(np.unique(column)) for column in sample.T]
    # A robust extent: the length that the points would span if every gap were the median gap.
    size = max(
        (len(gaps) * np.sort(gaps)[(len(gaps) - 1) // 2] for gaps in gaps_by_axis if len(gaps)),
        default=0,
    )
    if not size:
        return math.inf
    min_step = max(size / level_count, np.finfo(float).tiny)
    for digits in range(-math.ceil(math.log10(size)), -math.ceil(math.log10(min_step)) + 1):
        if compute_lattice_fraction(sample, step := 10.0**-digits) > MIN_INLIER_FRACTION:
            return max(step, min(RANGE_SAFETY_FACTOR * min_step, 2 * MAX_RELATIVE_ERROR * size))
    return max(
        RANGE_SAFETY_FACTOR * min_step, 2 * min(MAX_RELATIVE_ERROR * size, MAX_ABSOLUTE_ERROR)
    )


def compute_rounded_center(points: Points) -> Floats:
    """Compute the center of the bounding box, rounded at the second digit of the box's size."""
    if not len(points):
        return np.zeros(3)
    low, high = points.min(axis=0), points.max(axis=0)
    digits = 1 - math.floor(math.log10((high - low).max() or 1))
    return np.array([round(center, digits) for center in ((low + high) / 2).tolist()])


def require_supported_extent(points: Points) -> None:
    """Reject a cloud whose size is outside the range from `MIN_EXTENT` to `MAX_EXTENT`."""
    size = np.ptp(sample_with_quantile_bounds(points)[1], axis=0).max()
    if size and not MIN_EXTENT < size < MAX_EXTENT:
        raise InputError(
            f"the cloud's extent is {size:.2g}, and must be between {MIN_EXTENT:g} and "
            f"{MAX_EXTENT:g}; scale it"
        )


def require_float32_range(points: Points) -> None:
    """Reject points whose largest coordinate would overflow or underflow float32."""
    if (magnitude := np.abs(points).max(initial=0)) and not FLOAT32.tiny < magnitude < FLOAT32.max:
        raise InputError(f"single precision cannot hold coordinates of {magnitude:.3g}; write .ply")


def require_float32_precision(points: Points, format_name: str) -> None:
    """Reject points that are too far from the origin for the float32 format `format_name`."""
    if is_float32_lossy(points):
        raise InputError(
            f"{format_name} stores single precision, which would round these coordinates by up "
            f"to {compute_float32_error(points):.2g}; add --recenter, or write .ply or .glb"
        )


def require_float32_triangles(
    vertices: Points, faces: Indices, origin: Floats | float = 0.0
) -> None:
    """Reject a mesh if storing `vertices - origin` as float32 distorts too many triangles.

    This happens for any `origin` if the components are far apart relative to their triangles.
    """
    corners = gather_rows(vertices, _subsample_rows(faces).astype(np.int64)) - origin
    errors = np.abs(corners.astype(np.float32) - corners).max(axis=(1, 2))
    sizes = np.ptp(corners, axis=1).max(axis=1)
    if not sizes.any():
        return
    distorted_fraction = (errors > MAX_RELATIVE_CORNER_ERROR * sizes)[sizes > 0].mean()
    if distorted_fraction > 1 - MIN_INLIER_FRACTION:
        raise InputError(
            "the mesh's extent is so large that single precision would distort "
            f"{distorted_fraction:.0%} of its triangles; write .ply or .obj"
        )


def _subsample_rows(array: Column) -> Column:
    """Select at most `MAX_SAMPLE_SIZE` evenly spaced rows."""
    return gather_rows(array, np.arange(0, len(array), 1 + len(array) // MAX_SAMPLE_SIZE))
