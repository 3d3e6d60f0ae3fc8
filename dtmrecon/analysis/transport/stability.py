"""Numerical evaluation of both sides of the DTM's stability theorem.

For measures a and b, their DTMs d_a and d_b with the same mass m0 and q = 2, and the Wasserstein
distance W₂,

    sup |d_a(x) − d_b(x)| ≤ W₂(a, b) / √m0

where the supremum is over all positions x. It is estimated from below by a random search.

References
----------
Chazal, Cohen-Steiner and Mérigot, "Geometric Inference for Measures based on Distance Functions",
2009, Theorem III.6.
"""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

import numpy as np

from dtmrecon.analysis.transport.wasserstein import (
    can_solve_exactly,
    wasserstein,
    wasserstein_upper_bound,
)
from dtmrecon.core.arrays import Points
from dtmrecon.dtm.distance import DTM

logger = logging.getLogger(__name__)

# The search starts from up to this many points of each cloud, and this many positions around them.
INITIAL_PROBE_COUNT = 10_000
# Each iteration keeps this many best positions, and tries this many random steps from each.
LOCAL_SEARCH_COUNT, STEPS_PER_POSITION = 32, 32
# Over these iterations the step size decays from the clouds' extent to about 1/4096 of it.
ITERATION_COUNT, STEP_DECAY = 24, math.sqrt(0.5)


@dataclass(frozen=True)
class StabilityResult:
    """Both sides of the stability theorem, in the unit of the points.

    Attributes
    ----------
    m0 : float
        The mass fraction of both DTMs.
    w2 : float
        The Wasserstein distance W₂ between the measures, or an upper bound on it.
    w2_is_upper_bound : bool
        True if the clouds were too large for exact transport.
    bound : float
        The theorem's right side, `w2 / sqrt(m0)`.
    sup_difference : float
        The largest |d_a − d_b| that the search found: a lower bound on the theorem's left side.
    sup_at : list of float
        The position of that difference.
    """

    m0: float
    w2: float
    w2_is_upper_bound: bool
    bound: float
    sup_difference: float
    sup_at: list[float]


def compare_measures(a: DTM, b: DTM) -> StabilityResult:
    """Evaluate both sides of the theorem for two DTMs with the same m0 and q = 2."""
    is_exact = can_solve_exactly(a.points, b.points)
    logger.info(
        "Computing %s for %d and %d points",
        "the exact W2" if is_exact else "an upper bound on W2", len(a.points), len(b.points),
    )  # fmt: skip
    compute_distance = wasserstein if is_exact else wasserstein_upper_bound
    w2 = compute_distance(a.points, b.points, weights_a=a.weights, weights_b=b.weights)
    difference, position = find_max_difference(a, b)
    return StabilityResult(
        a.m0, w2, not is_exact, w2 / math.sqrt(a.m0), difference, position.tolist()
    )


def find_max_difference(a: DTM, b: DTM) -> tuple[float, Points]:
    """Return the largest |d_a − d_b| that a seeded random search finds, and its position."""
    rng = np.random.default_rng(0)
    subsamples = [
        rng.choice(dtm.points, min(INITIAL_PROBE_COUNT, len(dtm.points)), replace=False)
        for dtm in (a, b)
    ]
    positions = np.concatenate(subsamples)
    low, high = positions.min(axis=0), positions.max(axis=0)
    extent, dimension = float((high - low).max()), len(low)
    uniform_positions = rng.uniform(
        low - extent / 4, high + extent / 4, (INITIAL_PROBE_COUNT, dimension)
    )
    positions = np.concatenate([positions, uniform_positions])
    for iteration in range(ITERATION_COUNT):
        best = positions[np.argsort(-np.abs(a(positions) - b(positions)))[:LOCAL_SEARCH_COUNT]]
        steps = rng.normal(0, extent * STEP_DECAY**iteration, (STEPS_PER_POSITION, *best.shape))
        positions = np.concatenate([best, (best + steps).reshape(-1, dimension)])
    differences = np.abs(a(positions) - b(positions))
    return float(differences.max()), positions[differences.argmax()]
