"""Exact quadratic optimal transport on a sparse set of point pairs, by column generation.

Each iteration solves the transport problem restricted to the current pairs, which gives the dual
potentials u on the source points x and v on the target points y. The plan is optimal over all pairs
if no pair has a negative reduced cost

    |x − y|² − u(x) − v(y)

Otherwise the pairs with the lowest reduced costs are added. Finding them is a nearest-neighbor
search, once each y gets the extra coordinate √(max v − v(y)) and each x the extra coordinate 0. The
initial potentials come from the same problem on a subsample.

References
----------
Peyré and Cuturi, "Computational Optimal Transport", 2019, Chapter 3, for the duality conditions and
the northwest corner rule.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime import extras
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import find_neighbors

# Pairs added per point and iteration. More would slow the solver, and fewer would add iterations.
CANDIDATES_PER_POINT = 16
# The stride of the subsample that gives the initial potentials.
COARSENING_STRIDE = 3
# The iteration stops once the potentials prove that no plan is cheaper by this fraction.
DUALITY_GAP_TOLERANCE = 1e-12
# The network simplex always terminates, so this only disables the library's iteration limit.
MAX_PIVOT_COUNT = 2**62


class DiscreteMeasure(NamedTuple):
    """A finite set of points with masses."""

    points: Points  # shape (point_count, dimension)
    masses: Floats  # shape (point_count,), all positive

    def select(self, indices: Indices) -> DiscreteMeasure:
        """Restrict the measure to the points at `indices`, without rescaling their masses."""
        return DiscreteMeasure(self.points[indices], self.masses[indices])


def compute_squared_wasserstein(a: DiscreteMeasure, b: DiscreteMeasure) -> tuple[float, Floats]:
    """Compute W₂² between two measures, each normalized to mass 1.

    Returns
    -------
    cost : W₂²
    v : shape (len(b.points),), the optimal potentials on the points of `b`
    """
    from scipy.sparse import coo_array

    ot = extras.import_optional("ot", "optimal transport")
    a, b = (DiscreteMeasure(points, masses / masses.sum()) for points, masses in (a, b))
    shape = len(a.points), len(b.points)
    coarse_b, v = b, np.zeros(shape[1])
    if min(shape) > COARSENING_STRIDE * CANDIDATES_PER_POINT:
        coarse_a, coarse_b = (
            measure.select(np.arange(0, len(measure.points), COARSENING_STRIDE))
            for measure in (a, b)
        )
        v = compute_squared_wasserstein(coarse_a, coarse_b)[1]
    u = _find_cheapest_pairs(a.points, coarse_b.points, v)[1]
    best_sources, v = _find_cheapest_pairs(b.points, a.points, u)
    best_targets = _find_cheapest_pairs(a.points, b.points, v)[0]
    pairs = _list_northwest_corner_pairs(a.masses, b.masses)  # flat indices into `shape`
    while True:
        pairs_of_a = np.arange(shape[0])[:, None] * shape[1] + best_targets
        pairs_of_b = best_sources * shape[1] + np.arange(shape[1])[:, None]
        pairs = np.union1d(pairs, np.append(pairs_of_a, pairs_of_b))
        sources, targets = np.divmod(pairs, shape[1])
        costs = ((a.points[sources] - b.points[targets]) ** 2).sum(axis=1)
        # The solver's tolerances are absolute, so the costs are scaled to at most 1.
        scale = costs.max() or 1.0
        cost_matrix = coo_array((costs / scale, (sources, targets)), shape=shape)
        solution = ot.emd(a.masses, b.masses, cost_matrix, numItermax=MAX_PIVOT_COUNT, log=True)[1]
        cost, u, v = (scale * solution[name] for name in ("cost", "u", "v"))
        best_targets, feasible_u = _find_cheapest_pairs(a.points, b.points, v)
        has_new_pair = ~np.isin(np.arange(shape[0]) * shape[1] + best_targets[:, 0], pairs)
        if a.masses[has_new_pair] @ (u - feasible_u)[has_new_pair] <= DUALITY_GAP_TOLERANCE * cost:
            return float(cost), v
        best_sources = _find_cheapest_pairs(b.points, a.points, u)[0]


def _find_cheapest_pairs(
    queries: Points, points: Points, potentials: Floats
) -> tuple[Indices, Floats]:
    """Find for each query x the points y with the lowest |x − y|² − potential(y).

    Returns their indices in ascending order of that value, and its minimum, the c-transform.
    """
    max_potential = potentials.max()
    tree = build_kdtree(np.column_stack([points, np.sqrt(max_potential - potentials)]))
    lifted_queries = np.column_stack([queries, np.zeros(len(queries))])
    neighbors = find_neighbors(tree, lifted_queries, min(CANDIDATES_PER_POINT, len(points)))
    indices = np.take_along_axis(
        tree.order[neighbors.indices], neighbors.squared_distances.argsort(axis=1), axis=1
    )
    return indices.astype(np.int64), neighbors.squared_distances.min(axis=1) - max_potential


def _list_northwest_corner_pairs(source_masses: Floats, target_masses: Floats) -> Indices:
    """List the flat indices of the northwest corner plan, which guarantees feasibility."""
    is_row_step = (
        np.argsort(np.append(source_masses[:-1].cumsum(), target_masses[:-1].cumsum()))
        < len(source_masses) - 1
    )
    return np.append(0, np.where(is_row_step, len(target_masses), 1).cumsum())
