"""Detection of airborne surveys of terrain.

The result only selects a suggestion for the user. No reconstructed surface depends on it.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Points
from dtmrecon.pointcloud.orientation.priors import is_seen_from_above
from dtmrecon.pointcloud.sensors.coverage import ViewCoverage

# About PROBE_COUNT points are binned into xy cells of PROBES_PER_CELL points on average.
PROBE_COUNT, PROBES_PER_CELL = 20_000, 12
# Narrower clouds are rooms and objects.
MIN_WIDTH_METERS = 40.0
# Limit on the occupancy of the average point's cell over that of the average occupied cell.
# Overlapping flight strips give up to 2, and a terrestrial scanner gives far more.
MAX_OCCUPANCY_RATIO = 2.5
# Only projected map coordinates have both |x| and |y| above this.
MIN_MAP_COORDINATE = 10_000.0
# Trees and buildings make the per-cell maximum of z this many times rougher than the minimum.
MIN_ROUGHNESS_RATIO = 1.5


def is_airborne_survey(points: Points, *, meters_per_unit: float, is_survey: bool) -> bool:
    """Test whether a cloud is wide, uniform in xy, terrain, and visible from above.

    Parameters
    ----------
    points : shape (point_count, 3), with z up
    meters_per_unit : the length of one coordinate unit
    is_survey : whether the format or the CRS rules out a small object in millimeters
    """
    probes = points[:: 1 + len(points) // PROBE_COUNT]
    low, high = np.quantile(probes[:, :2], [0.01, 0.99], axis=0)
    probes = probes[((low <= probes[:, :2]) & (probes[:, :2] <= high)).all(axis=1)]
    width = (high - low).max()
    if (
        width * meters_per_unit < MIN_WIDTH_METERS
        or (high - low).min() * len(probes) <= width * PROBES_PER_CELL
    ):
        return False
    cell_size = np.sqrt((high - low).prod() * PROBES_PER_CELL / len(probes))
    cells = tuple(((probes[:, :2] - low) / cell_size).astype(np.int64).T)
    occupancy = np.zeros(np.max(cells, axis=1) + 1)
    np.add.at(occupancy, cells, 1)
    if occupancy[cells].mean() > MAX_OCCUPANCY_RATIO * occupancy[occupancy > 0].mean():
        return False
    max_heights, min_heights = np.full((2, *occupancy.shape), np.nan)
    np.fmax.at(max_heights, cells, probes[:, 2])
    np.fmin.at(min_heights, cells, probes[:, 2])
    is_terrain = is_survey or np.abs(low).min() > MIN_MAP_COORDINATE
    is_terrain = is_terrain or (
        _compute_roughness(max_heights) > MIN_ROUGHNESS_RATIO * _compute_roughness(min_heights)
    )
    return bool(is_terrain) and is_seen_from_above(points, ViewCoverage(points))


def _compute_roughness(heights: Floats) -> float:
    """Compute the upper quartile of a raster's absolute second differences, a robust roughness."""
    differences = np.abs(np.concatenate([np.diff(heights, 2, axis).ravel() for axis in (0, 1)]))
    differences = differences[np.isfinite(differences)]
    return float(np.quantile(differences, 0.75)) if len(differences) else 0.0
