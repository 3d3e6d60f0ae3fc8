"""Estimation of the step to which a sensor, such as a depth camera, has rounded its ranges.

On a plane, the inverse range is linear in the ray direction. For three consecutive collinear pixels
with ranges r₋, r and r₊, the second difference

    r² |1 / r₋ − 2 / r + 1 / r₊|

is therefore 0 without rounding. With rounding it is a whole number of steps, and never half a step.
The step may increase with the range, so it is estimated in separate bands of range.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats
from dtmrecon.pointcloud.sensors.range_images import RangeImage
from dtmrecon.spatial.neighbors import find_neighbors

PROBE_COUNT = 40_000
# Enough adjacent rays to contain a pair on opposite sides of a pixel.
ADJACENT_RAY_COUNT = 8
# Such a pair is symmetric about the pixel to within this fraction of its angular length.
SYMMETRY_TOLERANCE = 0.03
# The ranges in one band differ by at most this factor.
BAND_RANGE_RATIO = 1.1
# A step matters from this multiple of the distance between adjacent rays.
MIN_STEP_IN_RAY_SPACINGS = 0.5
# A second difference above this fraction of the range is the silhouette of an object.
MAX_STEP_IN_RANGES = 0.12
# At least this fraction of the differences between those limits are single steps, so this quantile
# estimates the step.
MIN_SINGLE_STEP_FRACTION = 0.25
# A difference is a single step if it is within this factor of that estimate.
STEP_TOLERANCE_FACTOR = 1.3
# In a band with rounding, single steps outnumber half steps by this factor.
MIN_WHOLE_TO_HALF_RATIO = 6
# They also occur at this fraction of the band's pixels.
MIN_STEP_PIXEL_FRACTION = 0.02
# Steps in fewer bands may be the edge of a plate on a wall.
MIN_BAND_COUNT = 2


class RangeSteps(NamedTuple):
    """The rounding step of one sensor, as a piecewise linear function of the range."""

    ranges: Floats  # ascending
    steps: Floats

    def interpolate(self, ranges: Floats) -> Floats:
        """Return the step at each of `ranges`; 0 outside the interval that shows rounding."""
        return np.interp(ranges, self.ranges, self.steps, left=0, right=0)


NO_RANGE_STEPS = RangeSteps(np.zeros(1), np.zeros(1))


def estimate_range_steps(differences: Floats) -> RangeSteps:
    """Estimate the steps from the result of `compute_second_differences`.

    `differences` should cover a whole scan, since one tile may span too few bands.
    """
    ranges, magnitudes, ray_spacings = differences.T
    bands = np.floor(np.log(ranges) / np.log(BAND_RANGE_RATIO))
    is_candidate = (magnitudes > MIN_STEP_IN_RAY_SPACINGS * ray_spacings) & (
        magnitudes < MAX_STEP_IN_RANGES * ranges
    )
    band_steps = []
    for band in np.unique(bands[is_candidate]):
        in_band = bands == band
        candidates = np.sort(magnitudes[in_band & is_candidate])
        ratios = magnitudes[in_band] / (
            step := candidates[int(MIN_SINGLE_STEP_FRACTION * len(candidates))]
        )
        whole_count, half_count = (
            np.count_nonzero(
                (ratios > multiple / STEP_TOLERANCE_FACTOR)
                & (ratios < multiple * STEP_TOLERANCE_FACTOR)
            )
            for multiple in (1, 0.5)
        )
        if whole_count > np.max(
            [
                MIN_WHOLE_TO_HALF_RATIO * (half_count + 3),
                MIN_SINGLE_STEP_FRACTION * len(candidates),
                MIN_STEP_PIXEL_FRACTION * len(ratios),
            ]
        ):
            band_steps.append((BAND_RANGE_RATIO ** (band + 0.5), step))
    if len(band_steps) < MIN_BAND_COUNT:
        return NO_RANGE_STEPS
    band_centers, steps = np.transpose(band_steps)
    knots = [
        band_centers[0] / BAND_RANGE_RATIO**2,
        *band_centers,
        band_centers[-1] * BAND_RANGE_RATIO**2,
    ]
    return RangeSteps(np.array(knots), np.array([steps[0], *steps, steps[-1]]))


def compute_second_differences(image: RangeImage, total_ray_count: int = 0) -> Floats:
    """Compute the second difference of the range at a subsample of the pixels.

    Parameters
    ----------
    total_ray_count : the size of the whole scan, if `image` covers only one tile of it

    Returns
    -------
    differences : shape (probe_count, 3)
        The range, the absolute second difference, and the distance to the adjacent ray.
    """
    rays, ranges = image.tree.points, image.ranges
    probes = np.arange(0, len(rays), 1 + max(len(rays), total_ray_count) // PROBE_COUNT)
    neighbor_indices, squared_angles = find_neighbors(
        image.tree, rays[probes], ADJACENT_RAY_COUNT + 1
    )
    squared_angles[neighbor_indices == probes[:, None]] = np.inf
    rows = np.arange(len(probes))
    nearest = neighbor_indices[rows, squared_angles.argmin(axis=1)]
    asymmetries = np.linalg.norm(
        rays[neighbor_indices] + (rays[nearest] - 2 * rays[probes])[:, None], axis=2
    )
    opposite, angles = (
        neighbor_indices[rows, asymmetries.argmin(axis=1)],
        np.sqrt(squared_angles.min(axis=1)),
    )
    inverse_differences = np.abs(1 / ranges[nearest] + 1 / ranges[opposite] - 2 / ranges[probes])
    is_symmetric, probe_ranges = (
        asymmetries.min(axis=1) < 2 * SYMMETRY_TOLERANCE * angles,
        ranges[probes],
    )
    return np.column_stack(
        [probe_ranges, inverse_differences * probe_ranges**2, angles * probe_ranges]
    )[is_symmetric]
