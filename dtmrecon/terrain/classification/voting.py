"""Votes of the ground's tangent planes on whether a point is ground. Lengths are in meters.

Each of the nearest ground points casts the vote 1 / (1 + (r / t)²), where t is a tolerance and r
is the point's height above the voter's plane, or 0 below it. The support is a weighted mean of the
votes. No plane is fitted across a step, so the edge of a cliff is supported by its own side.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.runtime.jit import kernel
from dtmrecon.spatial.vector3 import get_vector, subtract_vectors
from dtmrecon.terrain.classification.lowest_points import compute_cell_keys, find_run_offsets
from dtmrecon.terrain.classification.tangent_planes import GroundPlanes, map_xy_neighbors

# Two rings of ground points.
VOTER_COUNT = 14
# The tolerance grows by this much per meter of distance from the voter, to allow for curvature.
TOLERANCE_SLOPE = 0.025
# A voter at the distance d has the weight 1 / (d² + this²).
SOFTENING_DISTANCE = 1.3
# The support gains weight × asinh(h / scale), where h is the highest voter's height above the
# point. That penalizes a point above all its voters, and favors one on a cliff face.
RELATIVE_HEIGHT_WEIGHT, RELATIVE_HEIGHT_SCALE = 0.1, 0.4
# Low noise lies below a voter's plane by more than this depth plus this slope times the distance.
LOW_NOISE_DEPTH, LOW_NOISE_SLOPE = 1.0, 0.15
# That must hold for all but this many voters, which may belong to the same cluster of noise.
MAX_LOW_VOTER_COUNT = 2


class GroundVotes(NamedTuple):
    """The result of the vote on each point."""

    support: Floats  # −∞ for low noise, and for a point with no voter within its radius
    heights: Floats  # above the highest of the voters' planes
    low_noise_mask: Mask


def compute_ground_votes(
    ground: GroundPlanes, points: Points, radii: Floats, tolerance: float, *, include_self: bool
) -> GroundVotes:
    """Compute the votes of `ground` on `points`.

    Parameters
    ----------
    points : shape (point_count, 3), in the Morton order of their 1 m cells
    radii : shape (point_count,), the xy distance within which voters contribute to the support
    tolerance : t at distance 0
    include_self : whether a voter at a point's own xy position counts
    """
    votes = GroundVotes(
        np.full(len(points), -np.inf), np.zeros(len(points)), np.zeros(len(points), bool)
    )

    # The points of one cell share their voters.
    cell_offsets = find_run_offsets(compute_cell_keys(points))
    cell_centers = np.floor(points.take(cell_offsets[:-1], axis=0)) + 0.5

    def vote_on_block(block: slice, voter_indices: Indices) -> None:
        _accumulate_votes(
            ground.points, ground.gradients, voter_indices,
            cell_offsets[block.start : block.stop + 1],
            points, radii, tolerance, include_self, *votes,
        )  # fmt: skip

    map_xy_neighbors(vote_on_block, ground.points, cell_centers, VOTER_COUNT + (not include_self))
    return votes


@kernel
def _accumulate_votes(
    voters: Points,
    gradients: Floats,
    voter_indices: Indices,
    cell_offsets: Indices,
    points: Points,
    radii: Floats,
    tolerance: float,
    include_self: bool,
    support: Floats,
    heights: Floats,
    low_noise_mask: Mask,
) -> None:
    cell = 0
    for point in range(cell_offsets[0], cell_offsets[-1]):
        cell += point == cell_offsets[cell + 1]
        vote_sum = weight_sum = 0.0
        max_rise, height, low_count, high_count = -np.inf, np.inf, 0, 0
        for voter in voter_indices[cell]:
            x, y, z = subtract_vectors(get_vector(points, point), get_vector(voters, voter))
            distance = math.sqrt(x * x + y * y)
            if distance == 0 and not include_self:
                continue
            residual = z - gradients[voter, 0] * x - gradients[voter, 1] * y
            is_voter_high = residual < -LOW_NOISE_DEPTH - LOW_NOISE_SLOPE * distance
            height, low_count, high_count = (
                min(height, residual),
                low_count + (not is_voter_high),
                high_count + is_voter_high,
            )
            if distance < radii[point]:
                squared_tolerance = (tolerance + TOLERANCE_SLOPE * distance) ** 2
                weight = 1 / (distance**2 + SOFTENING_DISTANCE**2)
                vote_sum += (
                    weight * squared_tolerance / (squared_tolerance + max(residual, 0.0) ** 2)
                )
                weight_sum, max_rise = weight_sum + weight, max(max_rise, -z)
        heights[point], low_noise_mask[point] = (
            height,
            low_count <= MAX_LOW_VOTER_COUNT < high_count,
        )
        if weight_sum and not low_noise_mask[point]:
            support[point] = vote_sum / weight_sum + RELATIVE_HEIGHT_WEIGHT * math.asinh(
                max_rise / RELATIVE_HEIGHT_SCALE
            )
