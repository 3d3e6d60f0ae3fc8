"""Candidate sensor positions: points at which significantly many lines of triples intersect.

Each triple defines a line that passes through its sensor (see `triples`). Each line of a subsample
proposes the position on it at which the most other lines cross. The best proposals are refined by
iteratively reweighted least squares, and tested against all triples with the score

    z = (m − c) / √(m + c)

where m is the number of inliers, the lines that pass within an angular tolerance of the position,
and c is the number expected by chance.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points, normalize_rows
from dtmrecon.pointcloud.sensors.triples import RayTriples, find_triples
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.runtime.parallel import map_blocks, map_rows
from dtmrecon.spatial.planes import compute_row_dots
from dtmrecon.spatial.vector3 import (
    Vector,
    add_scaled,
    cross,
    dot,
    get_vector,
    scale_vector,
    set_vector,
    subtract_vectors,
)

# Angular tolerances for an inlier, in radians. The second is better for widely spaced rays and for
# rounded coordinates.
ANGULAR_TOLERANCES = (0.02, 0.08)
# Lines within this multiple of the tolerance are near misses, from which c is estimated.
NEAR_MISS_FACTOR = 3.0
# Crossings at a smaller sine are downweighted, since nearly parallel lines cross anywhere.
MIN_CROSSING_SINE = 0.2
# Bound on the angular error of a position that was estimated from the density of the points.
INITIAL_GUESS_TOLERANCE = 0.2
# The number of lines that propose a position, and the number of lines that vote on the proposals.
PROPOSAL_COUNT, VOTING_LINE_COUNT = 1000, 5000
# Crossings are counted in this many logarithmic bins in each direction along a line, between these
# distances in radii of the cloud.
BIN_COUNT, MIN_DISTANCE_IN_RADII, MAX_DISTANCE_IN_RADII = 48, 0.1, 20.0
# Two positions are duplicates if they are closer than this fraction of the median range.
MIN_SEPARATION_IN_RANGES = 0.1
# The number of proposals that are refined, the iterations for each, and the initial tolerance.
REFINED_PROPOSAL_COUNT, REFINEMENT_ITERATION_COUNT, INITIAL_TOLERANCE = 6, 10, 0.15
# The signs of the second differences are compared within groups of this many nearby triples.
SIGN_GROUP_SIZE = 24
# At least this fraction of a sensor's triples pair with one of the opposite sign in their group.
MIN_BALANCED_FRACTION = 0.5
# Lines within this angle of a common axis determine no position.
MAX_PARALLEL_ANGLE = 0.005
# A sensor has at least this z.
MIN_Z_SCORE = 8.0
MIN_LINE_COUNT = MIN_Z_SCORE**2
# Below this z a position is already rejected, so its mirror position is not evaluated.
MIN_MIRROR_TEST_Z_SCORE = 1.0
# A candidate has at least this fraction of the best candidate's excess m − c.
MIN_RELATIVE_EXCESS = 0.5


def find_candidate_viewpoints(
    points: Points, *, initial_guess: Floats | None = None
) -> list[Floats]:
    """Find the positions at which significantly many lines intersect, best first.

    With an `initial_guess`, only the lines that pass near it propose positions.
    """
    triples, occlusion_pairs = find_triples(points)
    proposing_triples = (
        triples
        if initial_guess is None
        else _select_inliers(triples, initial_guess, INITIAL_GUESS_TOLERANCE)
    )
    if len(proposing_triples.middle_points) < MIN_LINE_COUNT:
        return []
    positions, trials = [], []
    for tolerance in ANGULAR_TOLERANCES:
        refine = partial(_refine_position, triples=triples, tolerance=tolerance)
        positions += map_blocks(
            refine, _generate_proposals(proposing_triples, tolerance), total=REFINED_PROPOSAL_COUNT
        )
        evaluate = partial(
            _compute_excess, triples=triples, occlusion_pairs=occlusion_pairs, tolerance=tolerance
        )
        statistics = map_blocks(evaluate, positions, total=len(positions))
        trials.append((np.array(positions), *np.transpose(statistics)))
    candidates, excesses, deviations = max(trials, key=lambda trial: (trial[1] / trial[2]).max())
    is_significant = excesses > np.maximum(
        MIN_Z_SCORE * deviations, MIN_RELATIVE_EXCESS * excesses.max()
    )
    ranked = candidates[is_significant][np.argsort(-excesses[is_significant])]
    return [
        _refine_at_finest_tolerance(position, triples, occlusion_pairs)
        for rank, position in enumerate(ranked)
        if not _find_duplicates(ranked[:rank], position, triples.middle_points).any()
    ]


def _refine_at_finest_tolerance(
    viewpoint: Floats, triples: RayTriples, occlusion_pairs: RayTriples
) -> Floats:
    """Return the refined position if it is significant at that tolerance, or else `viewpoint`."""
    refined = _refine_position(viewpoint, triples, ANGULAR_TOLERANCES[0])
    excess, deviation = _compute_excess(refined, triples, occlusion_pairs, ANGULAR_TOLERANCES[0])
    return refined if excess > MIN_Z_SCORE * deviation else viewpoint


def _select_inliers(triples: RayTriples, viewpoint: Floats, tolerance: float) -> RayTriples:
    """Select up to `VOTING_LINE_COUNT` triples whose angular error is below `tolerance`."""
    indices = np.flatnonzero(_compute_squared_errors(*triples[:3], viewpoint) < tolerance**2)[
        :VOTING_LINE_COUNT
    ]
    return RayTriples._make(column[indices] for column in triples)


def _generate_proposals(triples: RayTriples, tolerance: float) -> list[Floats]:
    """Return the best-scoring crossing positions, with non-maximum suppression."""
    points, second_differences, spans = (column[:VOTING_LINE_COUNT] for column in triples[:3])
    radius = np.median(np.linalg.norm(points - np.median(points, axis=0), axis=1))
    scaled_points, directions, count = (
        points / radius,
        normalize_rows(second_differences),
        min(PROPOSAL_COUNT, len(points)),
    )
    positions, scores = np.empty((count, 3)), np.empty(count)

    def search_block(block: slice) -> None:
        _find_crossing_peaks(scaled_points, directions, tolerance, block.start, positions[block])
        positions[block] *= radius
        # Coplanar lines cross everywhere in their plane, so each peak is scored again in 3D.
        scores[block] = _score_positions(
            points, second_differences, spans, positions[block], tolerance
        )

    map_rows(search_block, count, block_size=PROPOSAL_COUNT // 8)
    proposals = []
    for _ in range(REFINED_PROPOSAL_COUNT):
        proposals.append(positions[scores.argmax()])
        scores[_find_duplicates(positions, proposals[-1], points)] = -np.inf
    return proposals


def _find_duplicates(positions: Points, reference: Floats, points: Points) -> Mask:
    """Mark the `positions` that are close to `reference`, relative to its range to `points`."""
    median_range = np.median(np.linalg.norm(points[:PROPOSAL_COUNT] - reference, axis=1))
    return np.linalg.norm(positions - reference, axis=1) < MIN_SEPARATION_IN_RANGES * median_range


def _refine_position(viewpoint: Floats, triples: RayTriples, tolerance: float) -> Floats:
    """Minimize the angular errors of the inliers, with a biweight that narrows to `tolerance`."""
    triples = _select_inliers(triples, viewpoint, 2 * INITIAL_TOLERANCE)
    for angle in np.geomspace(INITIAL_TOLERANCE, tolerance, REFINEMENT_ITERATION_COUNT):
        inliers = _select_inliers(triples, viewpoint, angle)
        rays = inliers.middle_points - viewpoint
        squared_ranges = compute_row_dots(rays, rays)
        foreshortening = compute_row_dots(inliers.spans, rays) / (2 * squared_ranges)
        directions = normalize_rows(
            inliers.second_differences - foreshortening[:, None] * inliers.spans
        )
        weights = (
            1 - _compute_squared_errors(*inliers[:3], viewpoint) / angle**2
        ) ** 2 / squared_ranges
        right_hand_side = (
            weights @ rays - (weights * compute_row_dots(directions, rays)) @ directions
        )
        matrix = weights.sum() * np.eye(3) - (weights * directions.T) @ directions
        viewpoint = viewpoint + np.linalg.lstsq(matrix, right_hand_side)[0]
    return viewpoint


def _compute_excess(
    viewpoint: Floats, triples: RayTriples, occlusion_pairs: RayTriples, tolerance: float
) -> tuple[float, float]:
    """Return m − c and its standard deviation; (0, 1) if the inliers come from a regular grid.

    The range steps of a depth camera create spurious intersections next to it. Points occlude each
    other from those, so every pair of points on one ray from `viewpoint` adds to c.
    """
    inlier_count, chance_count = _count_inliers(*triples[:3], viewpoint, tolerance)
    inlier_indices = np.flatnonzero(_compute_squared_errors(*triples[:3], viewpoint) < tolerance**2)
    if _count_balanced_signs(
        triples, inlier_indices, viewpoint
    ) <= MIN_BALANCED_FRACTION * inlier_count or (_are_lines_parallel(triples, inlier_indices)):
        return 0.0, 1.0
    baseline = chance_count + np.count_nonzero(
        _compute_squared_errors(*occlusion_pairs[:3], viewpoint) < tolerance**2
    )
    return inlier_count - baseline, math.sqrt(inlier_count + baseline)


def _are_lines_parallel(triples: RayTriples, indices: Indices) -> bool:
    """Test whether most of these lines share one direction, as in a height field on a grid."""
    directions = normalize_rows(triples.second_differences[indices])
    axis = np.linalg.eigh(directions.T @ directions)[1][:, -1]
    directions *= np.sign(directions @ axis)[:, None]
    return bool(
        np.median(np.linalg.norm(directions - np.median(directions, axis=0), axis=1))
        < MAX_PARALLEL_ANGLE
    )


def _count_balanced_signs(triples: RayTriples, indices: Indices, viewpoint: Floats) -> int:
    """Count the triples that pair with a nearby one whose second difference has the opposite sign.

    Noise gives both signs along the ray, whereas the curvature of a grid gives one sign locally.
    """
    indices = indices[np.argsort(triples.probe_indices[indices])]
    is_positive = (
        compute_row_dots(
            triples.second_differences[indices], triples.middle_points[indices] - viewpoint
        )
        > 0
    )
    groups = np.arange(len(indices)) // SIGN_GROUP_SIZE
    return int(
        2 * np.minimum(np.bincount(groups, is_positive), np.bincount(groups, ~is_positive)).sum()
    )


@kernel
def _compute_squared_errors(
    middle_points: Points, second_differences: Points, spans: Points, viewpoint: Floats
) -> Floats:
    """Compute the squared sine of the angle by which each triple's line misses `viewpoint`."""
    squared_errors, origin = (
        np.empty(len(middle_points)),
        (viewpoint[0], viewpoint[1], viewpoint[2]),
    )
    for triple in range(np.uint64(len(middle_points))):
        ray, span = (
            subtract_vectors(get_vector(middle_points, triple), origin),
            get_vector(spans, triple),
        )
        squared_range = dot(ray, ray)
        direction = add_scaled(
            scale_vector(2 * squared_range, get_vector(second_differences, triple)),
            -dot(span, ray),
            span,
        )
        squared_errors[triple] = 1 - dot(direction, ray) ** 2 / (
            squared_range * dot(direction, direction)
        )
    return squared_errors


@kernel
def _count_inliers(
    middle_points: Points,
    second_differences: Points,
    spans: Points,
    position: Floats,
    tolerance: float,
) -> tuple[int, float]:
    """Return m and c at `position`.

    c is the larger of two estimates: from the density of near misses, and from the inliers at the
    mirror position across the cloud, which parallel lines pass equally well.
    """
    squared_errors, point_sum = (
        _compute_squared_errors(middle_points, second_differences, spans, position),
        (0.0, 0.0, 0.0),
    )
    inlier_count = near_count = mirror_count = 0
    for triple in range(len(squared_errors)):
        near_count += squared_errors[triple] < (NEAR_MISS_FACTOR * tolerance) ** 2
        if squared_errors[triple] < tolerance**2:
            inlier_count, point_sum = (
                inlier_count + 1,
                add_scaled(point_sum, 1.0, get_vector(middle_points, triple)),
            )
    chance_count = (near_count - inlier_count) / (NEAR_MISS_FACTOR**2 - 1)
    if inlier_count - chance_count < MIN_MIRROR_TEST_Z_SCORE * math.sqrt(
        inlier_count + chance_count
    ):
        return inlier_count, chance_count
    mirror_position = np.array(scale_vector(2 / max(inlier_count, 1), point_sum)) - position
    for squared_error in _compute_squared_errors(
        middle_points, second_differences, spans, mirror_position
    ):
        mirror_count += squared_error < tolerance**2
    return inlier_count, max(chance_count, mirror_count)


@kernel
def _score_positions(
    middle_points: Points,
    second_differences: Points,
    spans: Points,
    positions: Points,
    tolerance: float,
) -> Floats:
    """Compute z at each position, with 1 added to the variance so that it is always defined."""
    scores = np.empty(len(positions))
    for i in range(len(positions)):
        inlier_count, chance_count = _count_inliers(
            middle_points, second_differences, spans, positions[i], tolerance
        )
        scores[i] = (inlier_count - chance_count) / math.sqrt(inlier_count + chance_count + 1)
    return scores


@kernel
def _find_crossing_peaks(
    points: Points, directions: Points, tolerance: float, start: int, positions: Points
) -> None:
    """Fill `positions` with the most prominent peak of crossings on each line from index `start`.

    A peak is two adjacent bins. It is compared with one bin on either side, two bins away.
    """
    counts, distance_sums = np.empty((2, BIN_COUNT)), np.empty((2, BIN_COUNT))
    for line in range(len(positions)):
        origin, direction = get_vector(points, start + line), get_vector(directions, start + line)
        counts[:], distance_sums[:] = 0.0, 0.0
        _bin_crossings(points, directions, tolerance, origin, direction, counts, distance_sums)
        best_score = -np.inf
        for half_line in range(2):
            for i in range(2, BIN_COUNT - 3):
                peak_count = counts[half_line, i] + counts[half_line, i + 1]
                excess = peak_count - counts[half_line, i - 2] - counts[half_line, i + 3]
                if excess / math.sqrt(2 * peak_count + 1) > best_score:
                    best_score = excess / math.sqrt(2 * peak_count + 1)
                    distance = (distance_sums[half_line, i] + distance_sums[half_line, i + 1]) / (
                        peak_count + 1e-100
                    )
                    set_vector(positions, line, add_scaled(origin, distance, direction))


@kernel_helper
def _bin_crossings(
    points: Points,
    directions: Points,
    tolerance: float,
    origin: Vector,
    direction: Vector,
    counts: Floats,
    distance_sums: Floats,
) -> None:
    """Add the crossings of all lines with one line to its histograms over signed distance."""
    for line in range(len(points)):
        offset, common_normal = (
            subtract_vectors(get_vector(points, line), origin),
            cross(direction, get_vector(directions, line)),
        )
        squared_sine = dot(common_normal, common_normal)
        # The distance from `origin` to the closest approach, times `squared_sine`.
        scaled_distance = dot(cross(offset, get_vector(directions, line)), common_normal)
        if dot(offset, common_normal) ** 2 * squared_sine < (tolerance / 2 * scaled_distance) ** 2:
            distance = scaled_distance / squared_sine
            bin_position = (
                BIN_COUNT
                * math.log(abs(distance) / MIN_DISTANCE_IN_RADII)
                / math.log(MAX_DISTANCE_IN_RADII / MIN_DISTANCE_IN_RADII)
            )
            if 0 <= bin_position < BIN_COUNT:
                weight = min(squared_sine / MIN_CROSSING_SINE**2, 1.0)
                counts[int(distance > 0), int(bin_position)] += weight
                distance_sums[int(distance > 0), int(bin_position)] += weight * distance
