"""Dithering of coordinates that were rounded more coarsely than the point spacing.

Rounding a coordinate z to multiples of a step q turns a sloped surface into planar terraces. The
true value is within q/2 of the stored one, so

    z ← z + q U(−½, ½)

with U a uniform variate, replaces the terraces by unstructured noise. Scan lines and slices also
lie at multiples of a step, but they are curves rather than planar regions, and are not dithered.

References
----------
Schuchman, "Dither Signals and Their Effect on Quantization Noise", 1964.
"""

from __future__ import annotations

import logging

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.pointcloud.scale import EXPECTED_ASPECT_RATIO
from dtmrecon.pointcloud.valleys import DTM_NEIGHBOR_COUNT
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbors import find_neighbors
from dtmrecon.spatial.planes import fit_planes
from dtmrecon.spatial.random_variates import generate_uniform_variates

logger = logging.getLogger(__name__)

PROBE_COUNT = 1000
# Fewer steps than this may be the faces of a box, or shelves.
MIN_STEP_COUNT = 8
# Rounding leaves at least this fraction of the points with all their neighbors on one terrace.
MIN_TERRACE_FRACTION = 0.05


def estimate_axis_steps(points: Points) -> Floats:
    """Estimate the rounding step of each coordinate axis; 0 for an axis that shows none."""
    return np.array(
        [_estimate_step(values) for values in points[:: 1 + len(points) // PROBE_COUNT].T]
    )


def dither_coordinates(tree: KDTree, ids: Indices, axis_steps: Floats) -> Points | None:
    """Dither the points of `tree` along each axis whose rounding step forms terraces.

    Parameters
    ----------
    ids : shape (point_count,), the point ids that seed the variates
    axis_steps : shape (3,), from `estimate_axis_steps`

    Returns
    -------
    points : shape (point_count, 3), or None if no axis has terraces
    """
    probes = tree.points[:: 1 + len(ids) // PROBE_COUNT]
    neighbor_indices = find_neighbors(tree, probes, DTM_NEIGHBOR_COUNT).indices
    _, widths, lengths = fit_planes(tree.points, neighbor_indices).standard_deviations.T
    is_terrace = (np.ptp(tree.points[neighbor_indices], axis=1) == 0) & (
        widths > EXPECTED_ASPECT_RATIO**2 * lengths
    )[:, None]
    points = None
    for axis in np.flatnonzero(is_terrace.mean(axis=0) > MIN_TERRACE_FRACTION):
        # On a grid or a lattice the step equals the point spacing, which needs no dither.
        if (step := axis_steps[axis]) > 1.5 * np.median(lengths[is_terrace[:, axis]]):
            logger.info("Dithering %s: rounding to steps of %.3g forms terraces", "xyz"[axis], step)
            points = tree.points.copy() if points is None else points
            points[:, axis] += step * (generate_uniform_variates(ids, f"dither {axis}") - 0.5)
    return points


def _estimate_step(values: Floats) -> float:
    """Estimate the constant interval between repeated values; 0 if most values show none."""
    unique_values, counts = np.unique(values, return_counts=True)
    intervals = np.diff(unique_values[counts > 1])
    if len(intervals) < MIN_STEP_COUNT or counts[counts > 1].sum() < len(values) / 2:
        return 0.0
    step = float(np.median(intervals))
    return step if np.mean(np.abs(intervals - step) < 0.01 * step) > 0.5 else 0.0
