"""Estimation of a survey's point spacing in xy, and of the cell size of its raster.

At the spacing s, a disk of radius r contains k = π r² / s² points. So s follows from the median
distance to the k-th neighbor, corrected for the fraction of the points that were subsampled.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Points
from dtmrecon.core.errors import NoSurfaceError
from dtmrecon.spatial.hashing import hash_points
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import find_neighbors

logger = logging.getLogger(__name__)

# Enough to estimate the spacing within 1%.
MAX_SAMPLE_COUNT = 30_000
# Enough to span the gaps between scan lines.
NEIGHBOR_COUNT = 16
# A point whose neighborhood radius exceeds this multiple of the median is an outlier.
MAX_RADIUS_RATIO = 8.0
# Points whose extent in xy has a smaller ratio of width to length are collinear.
MIN_ASPECT_RATIO = 1e-5
# The mantissas of the cell sizes in which rasters are commonly published.
CELL_SIZE_MANTISSAS = (1.0, 2.0, 2.5, 5.0, 10.0)


class SurveyFootprint(NamedTuple):
    """The scales of a survey in xy, in the units of its points."""

    spacing: float
    length: float  # the longer side of the bounding box, without outliers


def measure_footprint(chunks: Iterable[Points]) -> SurveyFootprint:
    """Measure a survey on the xy positions with the lowest hashes.

    That subsample depends neither on the chunks nor on the order of the points. Raises
    `NoSurfaceError` if the positions are too few or collinear.
    """
    sample, max_hash = np.empty((0, 2)), np.uint64(2**64 - 1)
    for chunk in chunks:
        sample = np.vstack([sample, chunk[hash_points(chunk[:, :2]) <= max_hash, :2]])
        hashes, indices = np.unique(hash_points(sample), return_index=True)
        sample, max_hash = (
            sample[indices[:MAX_SAMPLE_COUNT]],
            hashes[:MAX_SAMPLE_COUNT][-1] if len(indices) > MAX_SAMPLE_COUNT else max_hash,
        )
    if len(sample) <= NEIGHBOR_COUNT:
        raise NoSurfaceError(
            f"a height field needs at least {NEIGHBOR_COUNT + 1} distinct xy positions, "
            f"not {len(sample)}; give more points"
        )
    tree = build_kdtree(sample)
    radii = np.sqrt(find_neighbors(tree, tree.points, NEIGHBOR_COUNT + 1).squared_distances[:, 0])
    median_radius = float(np.median(radii))
    inliers = tree.points[radii <= MAX_RADIUS_RATIO * median_radius]
    width, length = np.linalg.svd(inliers - inliers.mean(axis=0), compute_uv=False)[::-1]
    if width <= MIN_ASPECT_RATIO * length:
        raise NoSurfaceError("the points lie on a line in xy; if z is not up, use --surface open")
    spacing = median_radius * math.sqrt(math.pi / NEIGHBOR_COUNT * int(max_hash) / 2**64)
    logger.info("Estimated a spacing of %.3g in xy from %d positions", spacing, len(sample))
    return SurveyFootprint(spacing, float(np.ptp(inliers, axis=0).max()))


def round_cell_size(spacing: float) -> float:
    """Round `spacing` to 1, 2, 2.5 or 5 times a power of ten, whichever is nearest by ratio."""
    exponent = math.floor(math.log10(spacing))
    cell_sizes = (float(f"{mantissa}e{exponent}") for mantissa in CELL_SIZE_MANTISSAS)
    return min(cell_sizes, key=lambda cell_size: abs(math.log(cell_size / spacing)))
