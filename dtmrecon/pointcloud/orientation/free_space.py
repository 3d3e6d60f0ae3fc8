"""The free-space term: the few viewpoints from which a scene was most likely scanned.

Every sample was seen from the front, and no sensor sees the back of a surface. The smoothness term
fixes the signs within a smooth region, but not between regions. A viewpoint is therefore rated with
the better sign for each region r:

    gain = Σᵣ max(aᵣ⁺ + bᵣ, aᵣ⁻ − bᵣ) − |bᵣ|

aᵣ⁺ counts the fronts that it is the first to see, less the backs that it sees, and aᵣ⁻ is the same
for the flipped region. bᵣ is the evidence of the other terms and of earlier viewpoints. From a true
sensor each occlusion shadow lies behind the object that casts it, so it sees the most samples.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from dtmrecon.core.arrays import Floats, Points, normalize_rows
from dtmrecon.pointcloud.orientation.energy import minimize_energy
from dtmrecon.pointcloud.orientation.line_of_sight import MIN_VIEW_COSINE, compute_view_cosines
from dtmrecon.pointcloud.orientation.scene_terms import (
    CANDIDATE_COUNT,
    MIN_VOTE_FRACTION,
    draw_directions,
    draw_samples,
)
from dtmrecon.pointcloud.quantization import WeightedPoints
from dtmrecon.spatial.connected_components import label_components

# A stronger coupling joins two samples into one region. At 0.15, regions merge across wrong edges;
# from 0.45, they are too small for their own evidence.
MIN_REGION_COUPLING = 0.3


def compute_free_space_evidence(
    level: WeightedPoints,
    normals: Points,
    couplings: Floats,
    fields: Floats,
    known_viewpoints: Points,
) -> Points:
    """Point each sample toward the viewpoints that see it, which are chosen greedily.

    Parameters
    ----------
    normals : shape (sample_count, 3), of arbitrary sign
    couplings, fields : the energy of the other terms for those normals
    known_viewpoints : shape (n, 3), which come first
    """
    neighbor_indices, count = level.graph.neighbor_indices, len(normals)
    signs = minimize_energy(neighbor_indices, couplings, fields)
    normals = normals * signs[:, None]
    is_joined = couplings * signs[:, None] * signs[neighbor_indices] > MIN_REGION_COUPLING
    edges = np.column_stack([np.nonzero(is_joined)[0], neighbor_indices[is_joined]])
    labels = label_components(edges.astype(np.int32), count)
    regions = csr_array((np.ones(count, np.float32), (labels, np.arange(count))))

    def collect_votes(viewpoints: Points) -> Floats:
        """Return 1 for a visible front, −1 for a visible back, and else 0; a row per viewpoint."""
        cosines = compute_view_cosines(level, normals, viewpoints, level.graph.spacings)
        return np.asarray(np.sign(cosines) * (np.abs(cosines) > MIN_VIEW_COSINE))

    def compute_gains(votes: Floats, sides: Floats) -> Floats:
        biases = (prior_biases + regions @ sides)[:, None]
        fronts, backs, is_unseen = votes > 0, votes < 0, (sides == 0).astype(np.float32)
        kept = regions @ (fronts * is_unseen - backs).T + biases
        flipped = regions @ (backs * is_unseen - fronts).T - biases
        return np.asarray((np.maximum(kept, flipped) - np.abs(biases)).sum(axis=0))

    # The largest region keeps its sign: several viewpoints around an object see as much of it as
    # one inside.
    is_anchored = labels == np.bincount(labels).argmax()
    prior_biases = regions @ (signs * fields + is_anchored)
    sides = collect_votes(known_viewpoints).sum(axis=0)
    candidates = _draw_candidates(level, normals)
    votes = collect_votes(candidates)
    best_candidates = candidates[np.argsort(-compute_gains(votes, sides), kind="stable")[:4]]
    votes = np.vstack([votes, collect_votes(_perturb_viewpoints(best_candidates, level.points))])
    while (gains := compute_gains(votes, sides)).max() > 2 * MIN_VOTE_FRACTION * count:
        sides += votes[gains.argmax()]
        votes[gains.argmax()] = 0
    return normals * np.sign(sides)[:, None]


def _draw_candidates(level: WeightedPoints, normals: Points) -> Points:
    """Draw viewpoints at all ranges from random samples, a quarter of them behind the surface."""
    points, seeds = level.points, draw_samples(level, "viewpoints", CANDIDATE_COUNT)
    radius = np.median(np.linalg.norm(points - np.median(points, axis=0), axis=1))
    signs = np.where(np.arange(len(seeds)) % 4 == 3, -1, 1)[:, None]
    directions = normalize_rows(signs * normals[seeds] + draw_directions(len(seeds)) / 1.2)
    return points[seeds] + directions * radius * np.geomspace(0.2, 4, len(seeds))[:, None]


def _perturb_viewpoints(viewpoints: Points, points: Points) -> Points:
    """Move four copies of each viewpoint by about half its distance from the nearer `points`."""
    ranges = np.quantile(np.linalg.norm(points - viewpoints[:, None], axis=2), 0.2, axis=1)
    directions = draw_directions(4 * len(viewpoints))
    return np.repeat(viewpoints, 4, axis=0) + directions * np.repeat(ranges, 4)[:, None] / 2
