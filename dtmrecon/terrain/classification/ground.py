"""The steps of ground classification for airborne lidar. Lengths are in meters, and z is up.

The ground is first found among the candidates, one low point per 1 m cell. Its tangent planes then
classify all the points. If the cloud has weights, only points of positive weight can be ground.
"""

from __future__ import annotations

import logging

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.geometry import PointCloud
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.neighbor_graph import average_over_neighbors
from dtmrecon.terrain.classification.clutter import remove_clutter
from dtmrecon.terrain.classification.lowest_points import compute_cell_keys, find_lowest_per_cell
from dtmrecon.terrain.classification.noise import find_high_noise, find_pits
from dtmrecon.terrain.classification.object_segmentation import segment_objects
from dtmrecon.terrain.classification.opening_scores import OpeningScores, compute_opening_scores
from dtmrecon.terrain.classification.tangent_planes import GroundPlanes, fit_ground_planes
from dtmrecon.terrain.classification.voting import compute_ground_votes
from dtmrecon.terrain.las_classes import GROUND, HIGH_NOISE, LOW_NOISE, UNCLASSIFIED

logger = logging.getLogger(__name__)

# Each voting iteration moves the boundary of the ground by about one candidate.
VOTING_ITERATIONS = 4
# The height tolerance of the votes on a candidate, and the support that makes it ground.
CANDIDATE_TOLERANCE, MIN_CANDIDATE_SUPPORT = 0.2, 0.48
# The extra support, per unit of height score, that a candidate needs to remain or to become ground.
# Without it, the ground would grow along bridges.
HEIGHT_PENALTY_TO_REMAIN, HEIGHT_PENALTY_TO_JOIN = 0.33, 0.58
# The other points lie slightly above the candidates, so their thresholds are more lenient.
POINT_TOLERANCE, MIN_POINT_SUPPORT = 0.27, 0.38
# A ground candidate whose plane has at least this inlier fraction triggers no vote.
MIN_SMOOTH_INLIER_FRACTION = 0.85
# A point within this height of the ground plane in its cell needs no vote.
ON_PLANE_TOLERANCE = 0.15
# Voters count within this radius or, for a candidate, within this many spacings if that is more.
VOTING_RADIUS, VOTING_RADIUS_IN_SPACINGS = 10.0, 4.0
# The radius for a candidate that is already ground. Returns from a forest floor can be far apart.
RETENTION_RADIUS = 50.0
POINTS_PER_BLOCK = 30_000


def classify_ground(cloud: PointCloud) -> Indices:
    """Compute the LAS class of each point: ground, low noise, high noise or unclassified."""
    candidates = select_ground_candidates(cloud)
    ground_planes = extract_ground_planes(candidates)
    del candidates
    return assign_point_classes(ground_planes, cloud)


def select_ground_candidates(cloud: PointCloud) -> Points:
    """Select the lowest eligible point of each 1 m cell, ignoring clutter, in Morton order."""
    points = cloud.points.compress(_compute_eligible_mask(cloud), axis=0)
    eligible_count = len(points)
    points = remove_clutter(points) if len(points) else points
    candidates = points.take(find_lowest_per_cell(points)[0], axis=0)
    logger.info(
        "Selected %d ground candidates, one per 1 m cell, from %d points; %d were clutter",
        len(candidates),
        eligible_count,
        eligible_count - len(points),
    )
    return candidates


def extract_ground_planes(candidates: Points) -> GroundPlanes:
    """Find which of the `select_ground_candidates` are ground, and return their tangent planes."""
    planes, neighbor_indices = fit_ground_planes(candidates)
    if not len(candidates):
        return planes
    spacings = _estimate_spacings(candidates, neighbor_indices)
    is_pit = find_pits(planes, neighbor_indices)
    scores = _score_candidates(candidates, spacings, is_pit)
    is_object = segment_objects(planes, neighbor_indices, scores)
    is_seed = ~is_pit & ~is_object
    is_ground = _refine_by_voting(planes, neighbor_indices, is_seed, spacings, scores.height_scores)
    return planes.select(np.flatnonzero(is_ground))


def assign_point_classes(ground: GroundPlanes, cloud: PointCloud) -> Indices:
    """Compute the LAS class of each point, given the result of `extract_ground_planes`."""
    cell_keys, is_eligible = compute_cell_keys(cloud.points), _compute_eligible_mask(cloud)
    undecided = np.flatnonzero(~(is_eligible & _are_on_cell_plane(ground, cloud.points, cell_keys)))
    undecided = undecided[np.argsort(cell_keys[undecided])]
    points = cloud.points.take(undecided, axis=0)
    support, heights, is_low_noise = compute_ground_votes(
        ground, points, np.full(len(points), VOTING_RADIUS), POINT_TOLERANCE, include_self=True
    )
    is_ground = is_eligible[undecided] & (support > MIN_POINT_SUPPORT)
    is_high_noise = find_high_noise(points, heights)
    classes = np.full(len(cloud), GROUND, np.uint8)
    classes[undecided] = np.select(
        [is_ground, is_low_noise, is_high_noise], [GROUND, LOW_NOISE, HIGH_NOISE], UNCLASSIFIED
    )
    logger.info(
        "Classified %d points as ground within %g m of their cell's plane, and %d by a support "
        "above %g; %d are low noise and %d isolated high points",
        len(cloud) - len(undecided),
        ON_PLANE_TOLERANCE,
        np.count_nonzero(is_ground),
        MIN_POINT_SUPPORT,
        np.count_nonzero(is_low_noise),
        np.count_nonzero(is_high_noise),
    )
    return classes


def _compute_eligible_mask(cloud: PointCloud) -> Mask:
    return np.ones(len(cloud), bool) if cloud.weights is None else cloud.weights > 0


def _estimate_spacings(points: Points, neighbor_indices: Indices) -> Floats:
    """Halve the xy distance to the farthest neighbor, which comes first and is two rings away."""
    return np.hypot(*(points.take(neighbor_indices[:, 0], axis=0) - points).T[:2]) / 2


def _score_candidates(candidates: Points, spacings: Floats, is_pit: Mask) -> OpeningScores:
    """Compute the opening scores without the pits.

    A pit gets the maximum drop score, so that the minimum cut removes the rest of its cluster too.
    """
    scores = OpeningScores(
        drop_scores=np.ones(len(candidates)), height_scores=np.zeros(len(candidates))
    )
    is_scored = ~is_pit
    scores.drop_scores[is_scored], scores.height_scores[is_scored] = compute_opening_scores(
        candidates[is_scored], spacings[is_scored]
    )
    return scores


def _refine_by_voting(
    planes: GroundPlanes,
    neighbor_indices: Indices,
    is_seed: Mask,
    spacings: Floats,
    height_scores: Floats,
) -> Mask:
    """Relabel the candidates by the votes of the current ground, starting from `is_seed`.

    Only the neighborhoods of active candidates are voted on. At first those are the non-ground,
    rough or sparse ones, and afterward the ones whose label has just changed.
    """
    is_ground = is_seed.copy()
    is_active = (
        ~is_seed
        | (planes.inlier_fractions < MIN_SMOOTH_INLIER_FRACTION)
        | (spacings > VOTING_RADIUS)
    )
    for _ in range(VOTING_ITERATIONS):
        indices = np.flatnonzero(average_over_neighbors(is_active, neighbor_indices))
        ground, was_ground = planes.select(np.flatnonzero(is_ground)), is_ground[indices]
        # Use a neighbor's spacing: that of a distant outlier would put the whole survey in range.
        min_radii = VOTING_RADIUS_IN_SPACINGS * spacings[neighbor_indices[indices, 0]]
        radii = np.maximum(np.where(was_ground, RETENTION_RADIUS, VOTING_RADIUS), min_radii)
        thresholds = (
            MIN_CANDIDATE_SUPPORT
            + np.where(was_ground, HEIGHT_PENALTY_TO_REMAIN, HEIGHT_PENALTY_TO_JOIN)
            * height_scores[indices]
        )
        points = planes.points.take(indices, axis=0)
        votes = compute_ground_votes(ground, points, radii, CANDIDATE_TOLERANCE, include_self=False)
        is_ground[indices] = votes.support > thresholds
        is_active[:] = False
        is_active[indices] = is_ground[indices] != was_ground
    logger.info(
        "Voting added %d candidates to the ground and removed %d, which leaves %d",
        np.count_nonzero(is_ground & ~is_seed),
        np.count_nonzero(is_seed & ~is_ground),
        np.count_nonzero(is_ground),
    )
    return is_ground


def _are_on_cell_plane(ground: GroundPlanes, points: Points, cell_keys: Indices) -> Mask:
    """Test whether each point is within `ON_PLANE_TOLERANCE` of a ground plane in its 1 m cell."""
    ground_keys, is_on_plane = compute_cell_keys(ground.points), np.zeros(len(points), bool)

    def process_block(block: slice) -> None:
        indices = np.searchsorted(ground_keys[:-1], cell_keys[block])
        planes = ground.select(indices)
        x, y, z = (points[block] - planes.points).T
        residuals = z - x * planes.gradients[:, 0] - y * planes.gradients[:, 1]
        is_on_plane[block] = (ground_keys[indices] == cell_keys[block]) & (
            abs(residuals) < ON_PLANE_TOLERANCE
        )

    map_rows(process_block, len(points) if len(ground_keys) else 0, block_size=POINTS_PER_BLOCK)
    return is_on_plane
