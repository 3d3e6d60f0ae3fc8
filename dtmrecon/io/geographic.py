"""Detection of clouds whose x and y are longitude and latitude while z is a length.

Distances in such a cloud mix degrees with meters, so its geometry is meaningless. Without a CRS,
it is recognized by its aspect ratio, height / width, which is far larger than an object's.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Points
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.io.precision import sample_with_quantile_bounds

# An upper bound on a terrain's height range in feet, and therefore also in meters.
MAX_HEIGHT_RANGE = 30_000
# A degree is 111 km, so terrain with a slope of 1 in 50 has this aspect ratio. No scanned object
# is so slender.
MAX_OBJECT_ASPECT_RATIO = 2000
# Flatter terrain, down to a slope of 1 in 5000, has the aspect ratio of a mast, and
# `_is_height_field` distinguishes the two.
MIN_TERRAIN_ASPECT_RATIO = 20
CELLS_PER_AXIS = 8
# In the xy plane, a leaning mast occupies a band of cells, and terrain nearly all of them.
MIN_OCCUPIED_FRACTION = 0.75


def reject_geographic_coordinates(
    cloud: PointCloud, name: str, *, use_heuristic: bool = True
) -> None:
    """Raise an `InputError` if x and y are degrees and z is a length.

    Parameters
    ----------
    cloud : the cloud to check; one that is not 3D always passes
    name : how the error message refers to the cloud
    use_heuristic : whether to also test the cloud's shape, rather than only its CRS
    """
    if cloud.points.shape[1] != 3:
        return
    # Reprojected files often keep their old CRS, so the coordinates must confirm it.
    if (
        cloud.crs is not None
        and cloud.crs.is_geographic
        and is_within_degree_range(sample_with_quantile_bounds(cloud.points)[1])
    ):
        cause = f"its CRS is {cloud.crs.name}, so x and y are"
    elif use_heuristic and _has_geographic_shape(cloud.points):
        cause = "x and y look like"
    else:
        return
    raise InputError(
        f"{name}: {cause} longitude and latitude in degrees, while z is in meters or feet; "
        "project the cloud to a CRS in meters, such as UTM, with PDAL or pyproj"
    )


def is_within_degree_range(corners: Points) -> bool:
    """Return whether the first two columns can be longitude and latitude, in either order."""
    max_magnitudes = np.abs(corners[:, :2]).max(axis=0)
    return bool(max_magnitudes.min() <= 90 and max_magnitudes.max() <= 360)


def _has_geographic_shape(points: Points) -> bool:
    points, (low, high) = sample_with_quantile_bounds(points)
    size = high - low
    width, max_magnitudes = size[:2].max(), np.maximum(-low, high)[:2]
    # A survey in degrees is small compared with its distance from the origin.
    if (
        not is_within_degree_range(np.array([low, high]))
        or not size[:2].all()
        or max_magnitudes.max() < 2 * width
    ):
        return False
    if not MIN_TERRAIN_ASPECT_RATIO * width < size[2] < MAX_HEIGHT_RANGE:
        return False
    central_points = points[((low <= points) & (points <= high))[:, :2].all(axis=1)]
    return size[2] > MAX_OBJECT_ASPECT_RATIO * width or _is_height_field(
        ((central_points - low) / size).clip(0, 1)
    )


def _is_height_field(points: Points) -> bool:
    """Return whether points in the unit cube cover the xy square, with z a function of x and y.

    The variance of z within the cells must be under half of its total variance. The wall of a
    mast fails the coverage test, and a solid rod the variance test.
    """
    i, j = np.minimum(points[:, :2] * CELLS_PER_AXIS, CELLS_PER_AXIS - 1).astype(np.int64).T
    cells = i * CELLS_PER_AXIS + j
    counts = np.bincount(cells)
    occupied_count = np.count_nonzero(counts)
    if (
        occupied_count < MIN_OCCUPIED_FRACTION * CELLS_PER_AXIS**2
        or len(points) < 2 * occupied_count
    ):
        return False
    heights = points[:, 2]
    residuals = heights - (np.bincount(cells, heights) / np.maximum(counts, 1))[cells]
    return bool((residuals**2).sum() / (len(points) - occupied_count) < heights.var() / 2)
