"""Segmentation of the ground candidates into objects and ground by a minimum cut.

The set S of object points maximizes

    Σ_{i ∈ S} gᵢ − Σ_{i ∈ S, j ∉ S} wᵢⱼ,

where the gain gᵢ is the evidence that point i is on an object, and wᵢⱼ is the weight of an edge
between neighbors (Greig, Porteous and Seheult, "Exact Maximum A Posteriori Estimation for Binary
Images", 1989). An edge across a height step has no weight, and adds to the gain at its upper end.
So a roof or a bridge, with steps along most of its outline, is an object, and a terrace, with a
step on one side only, is not. Lengths are in meters. An edge on smooth ground has the weight 1.
"""

from __future__ import annotations

import logging
import math

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.minimum_cut import solve_minimum_cut
from dtmrecon.spatial.vector3 import get_vector, subtract_vectors
from dtmrecon.terrain.classification.opening_scores import OpeningScores
from dtmrecon.terrain.classification.tangent_planes import GroundPlanes

logger = logging.getLogger(__name__)

# One ring of neighbors.
GRAPH_NEIGHBOR_COUNT = 6
# The gain at a drop score of 1, and the loss at a height score of 0.
DROP_GAIN, LOW_HEIGHT_LOSS = 1.7, 0.26
# An edge has the step score ½ when its unexplained rise equals this height plus this slope times
# its length.
STEP_HEIGHT, STEP_SLOPE = 0.9, 0.17
# The explained rise is this multiple of what the tangent planes at both ends predict, since they
# underestimate it on steep ground.
PREDICTED_RISE_FACTOR = 2.8
# The gain at the top of a step, and the smaller loss at its bottom, which may be a roof too.
STEP_TOP_GAIN, STEP_BOTTOM_LOSS = 0.36, 0.08
# The weight of an edge at a point whose plane has no inliers, as in foliage.
ROUGH_EDGE_WEIGHT = 0.55


def segment_objects(planes: GroundPlanes, neighbor_indices: Indices, scores: OpeningScores) -> Mask:
    """Mark the candidates that lie on objects, given the results of `fit_ground_planes`."""
    edges = _build_edges(planes.points, neighbor_indices)
    gains = DROP_GAIN * scores.drop_scores - LOW_HEIGHT_LOSS * (1 - scores.height_scores)
    weights = np.empty(len(edges))
    _compute_edge_terms(*planes, edges, gains, weights)
    is_object = solve_minimum_cut(gains, edges, weights)
    logger.info(
        "The minimum cut labeled %d of %d candidates as objects; %d had a positive gain",
        np.count_nonzero(is_object),
        len(is_object),
        np.count_nonzero(gains > 0),
    )
    return is_object


@kernel
def _build_edges(points: Points, neighbor_indices: Indices) -> Indices:
    """List each edge of the symmetrized nearest-neighbor graph in xy once, higher end first."""
    cutoffs, squared_distances = np.empty(len(points)), np.empty(neighbor_indices.shape[1])
    edges, edge_count = np.empty((GRAPH_NEIGHBOR_COUNT * len(points), 2), np.int32), 0
    for a in range(len(points)):
        for column, b in enumerate(neighbor_indices[a]):
            x, y, _ = subtract_vectors(get_vector(points, a), get_vector(points, b))
            squared_distances[column] = x * x + y * y
        # Neighbors that tie with the first excluded one are excluded too.
        cutoffs[a] = _select_order_statistic(squared_distances, GRAPH_NEIGHBOR_COUNT + 1)
        for column, b in enumerate(neighbor_indices[a]):
            is_new = b > a or (b < a and squared_distances[column] >= cutoffs[b])
            if is_new and squared_distances[column] < cutoffs[a]:
                edges[edge_count, 0], edges[edge_count, 1] = (
                    (a, b) if points[a, 2] > points[b, 2] else (b, a)
                )
                edge_count += 1
    return edges[:edge_count]


@kernel_helper
def _select_order_statistic(values: Floats, rank: int) -> float:
    """Return the largest value that has at most `rank` smaller values."""
    result = -np.inf
    for value in values:
        smaller_count = 0
        for other in values:
            smaller_count += other < value
        result = max(result, value if smaller_count <= rank else result)
    return result


@kernel
def _compute_edge_terms(
    points: Points,
    gradients: Floats,
    inlier_fractions: Floats,
    edges: Indices,
    gains: Floats,
    weights: Floats,
) -> None:
    """Fill `weights`, and add the evidence of each edge's step score to `gains`."""
    for edge in range(len(edges)):
        top, bottom = edges[edge, 0], edges[edge, 1]
        x, y, z = subtract_vectors(get_vector(points, top), get_vector(points, bottom))
        predicted_rise = 0.0
        for endpoint in (top, bottom):
            predicted_rise += (gradients[endpoint, 0] * x + gradients[endpoint, 1] * y) / 2
        squared_excess = max(z - PREDICTED_RISE_FACTOR * max(predicted_rise, 0.0), 0.0) ** 2
        step_score = squared_excess / (
            squared_excess + (STEP_HEIGHT + STEP_SLOPE * math.sqrt(x * x + y * y)) ** 2
        )
        gains[top] += STEP_TOP_GAIN * step_score
        gains[bottom] -= STEP_BOTTOM_LOSS * step_score
        weights[edge] = (1 - step_score) * (
            ROUGH_EDGE_WEIGHT
            + (1 - ROUGH_EDGE_WEIGHT) * min(inlier_fractions[top], inlier_fractions[bottom]) ** 2
        )
