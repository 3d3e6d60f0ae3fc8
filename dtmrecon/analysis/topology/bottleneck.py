"""The exact bottleneck distance between two persistence diagrams.

It is the smallest t for which a matching of the features (birth, death) exists such that

    max(|birth − birth'|, |death − death'|) ≤ t

for every matched pair, and every unmatched feature has a lifetime of at most 2 t [1]. If one
matching covers all longer-lived features of the first diagram, and another those of the second,
then a single matching covers both (the Mendelsohn-Dulmage theorem). So each diagram is solved
separately, and only for its few long-lived features.

References
----------
[1] Cohen-Steiner, Edelsbrunner and Harer, "Stability of Persistence Diagrams", 2007.
"""

from __future__ import annotations

from bisect import bisect_left

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

from dtmrecon.analysis.topology.persistence import PersistenceDiagram
from dtmrecon.core.arrays import Floats

# Infinite deaths are replaced by this multiple of the largest critical value, which is far enough
# that essential features can match only each other.
ESSENTIAL_DEATH_FACTOR = 4


def compute_bottleneck_distance(first: PersistenceDiagram, second: PersistenceDiagram) -> float:
    """Compute the largest bottleneck distance over the homology dimensions.

    Both diagrams must have non-negative levels and exactly one feature that never dies.
    """
    max_death = ESSENTIAL_DEATH_FACTOR * max(
        diagram.compute_critical_values()[-1] for diagram in (first, second)
    )
    distance = 0.0
    for dimension in range(first.dimension_count):
        a, b = (
            np.column_stack([diagram.births, np.minimum(diagram.deaths, max_death)])[
                diagram.dimensions == dimension
            ]
            for diagram in (first, second)
        )
        distance = _compute_directed_distance(b, a, _compute_directed_distance(a, b, distance))
    return distance


def _compute_directed_distance(sources: Floats, targets: Floats, lower_bound: float) -> float:
    """Find the smallest t ≥ `lower_bound` at which every source of lifetime over 2 t is matched.

    `sources` and `targets` have one row (birth, death) per feature.
    """
    diagonal_costs = (sources[:, 1] - sources[:, 0]) / 2
    is_long_lived = diagonal_costs > lower_bound
    sources, diagonal_costs = sources[is_long_lived], diagonal_costs[is_long_lived]
    if not len(sources) or not len(targets):
        return float(diagonal_costs.max(initial=lower_bound))
    # The distances to the nearest targets give a lower bound, which is usually attained.
    lower_bound = max(
        lower_bound, np.minimum(diagonal_costs, KDTree(targets).query(sources, p=np.inf)[0]).max()
    )
    is_long_lived = diagonal_costs > lower_bound
    sources, diagonal_costs = sources[is_long_lived], diagonal_costs[is_long_lived]
    costs = np.maximum(*(np.abs(sources[:, axis, None] - targets[:, axis]) for axis in (0, 1)))

    def is_feasible(t: float) -> bool:
        adjacency = csr_array(costs[diagonal_costs > t] <= t)
        return bool((maximum_bipartite_matching(adjacency, perm_type="column") >= 0).all())

    if is_feasible(lower_bound):
        return float(lower_bound)
    candidates = np.union1d(
        diagonal_costs, costs[(costs > lower_bound) & (costs < diagonal_costs[:, None])]
    )
    return float(candidates[bisect_left(candidates, True, key=is_feasible)])
