"""The check that a solid has its samples on its boundary, and its refinement where it does not.

The winding number w of a solid is ½ at every sample. The area of a sample is estimated from its
neighbors, so it is too small for sparse scan lines next to a denser surface. In a cavity, w then
exceeds ½, and the mesh would cap the cavity and cover its samples. On a thin wall w stays below ½,
and the mesh would have holes among the samples. In both cases the areas of those samples are
raised, which moves the level set w = ½ toward them.
"""

from __future__ import annotations

import logging

import numpy as np

from dtmrecon.core.arrays import Floats, Mask
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.spatial.neighbor_graph import NeighborGraph
from dtmrecon.spatial.winding_number import BOUNDARY_WINDING_TOLERANCE, FastWindingNumber

logger = logging.getLogger(__name__)

# Bounds on the growth of an area. Where w exceeds ½, scan lines up to this many steps apart can be
# calibrated.
MAX_EXCESS_RATIO = 4
# Where w is below ½ on a wall, the cause may also be a gap, whose cap a larger area inflates.
MAX_DEFICIT_RATIO = 1.5


def calibrate_areas(
    samples: OrientedSamples,
    graph: NeighborGraph,
    winding: FastWindingNumber,
    is_solid: Mask,
    offsets: Floats,
) -> Floats:
    """Return the areas of the samples in `is_solid`, raised where the solid misses them; else 0.

    `offsets` holds w − ½ at every sample, for the areas of `samples`.
    """
    areas, indices = samples.areas * is_solid, np.flatnonzero(is_solid)
    offsets = offsets[indices]
    is_near_wall = graph.smooth(~samples.is_one_sided, 4) > 0
    deficit_ratios = np.where(is_near_wall, MAX_DEFICIT_RATIO, 1)
    # A typical error of 0.1 takes this many iterations to reach the bound.
    for iteration in range(MAX_EXCESS_RATIO + 1):
        if iteration:
            offsets = (
                winding.evaluate_at_indices(samples.normals * areas[:, None], indices)[0] - 0.5
            )
        errors = np.abs(offsets) - BOUNDARY_WINDING_TOLERANCE / 4
        ratios = np.where(offsets > 0, MAX_EXCESS_RATIO, deficit_ratios[indices])
        max_areas = ratios * samples.areas[indices]
        if not (should_grow := (errors > 0) & (areas[indices] < max_areas)).any():
            break
        indices = indices[should_grow]
        areas[indices] = np.minimum(
            areas[indices] * (1 + 3 * errors[should_grow]), max_areas[should_grow]
        )
    logger.info(
        "Check: the solid missed %d of its %d samples, whose areas were raised",
        np.count_nonzero(areas > samples.areas),
        np.count_nonzero(is_solid),
    )
    return areas
