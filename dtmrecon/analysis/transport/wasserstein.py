"""Wasserstein distances between weighted point clouds.

For points xᵢ with masses aᵢ and points yⱼ with masses bⱼ, each of total mass 1,

    W_p = (min Σ πᵢⱼ |xᵢ − yⱼ|^p)^(1/p)

where the minimum is over the transport plans π ≥ 0 with row sums aᵢ and column sums bⱼ. The cost of
any such plan is an upper bound, which a multiscale method gives for clouds of any size.

References
----------
Chazal, Cohen-Steiner and Mérigot, "Geometric Inference for Measures based on Distance Functions",
2009, Section II.1.
"""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from dtmrecon.analysis.transport.column_generation import (
    MAX_PIVOT_COUNT,
    DiscreteMeasure,
    compute_squared_wasserstein,
)
from dtmrecon.core.arrays import Floats, Indices, Points, as_points
from dtmrecon.core.errors import InputError
from dtmrecon.dtm.distance import normalize_weights
from dtmrecon.runtime import extras
from dtmrecon.runtime.parallel import map_blocks

# The dense solver needs about 40 bytes per pair of points, and its time is superlinear in them.
MAX_EXACT_PAIR_COUNT = 36_000_000
# Larger problems are split into subproblems of this many pairs, which cost the least per point.
MAX_SUBPROBLEM_PAIR_COUNT = 1_000_000
# Limits on the bisections that form the cells of a coarse plan, and the subproblems that refine it.
MAX_CELL_DEPTH, MAX_SUBPROBLEM_DEPTH = 11, 5
MIN_POINTS_PER_CELL = 4


def wasserstein(
    a: ArrayLike,
    b: ArrayLike,
    *,
    p: float = 2,
    weights_a: ArrayLike | None = None,
    weights_b: ArrayLike | None = None,
) -> float:
    """Compute the exact Wasserstein distance W_p between two weighted point clouds.

    This requires the `transport` extra.

    Parameters
    ----------
    a : array_like of shape (n, dimension)
        The first cloud, in any dimension.
    b : array_like of shape (m, dimension)
        The second cloud. Above one dimension, n * m may be at most 36 million.
    p : float, optional
        The exponent of the transport cost, at least 1.
    weights_a, weights_b : array_like of shape (n,) and (m,), optional
        The non-negative mass of each point, equal by default. Each cloud is normalized to mass 1.

    Returns
    -------
    distance : float
        W_p, in the unit of the coordinates.

    Raises
    ------
    InputError
        If a cloud is empty, the dimensions differ, `p` or the weights are invalid, or there are too
        many pairs of points.

    See Also
    --------
    wasserstein_upper_bound : An upper bound for clouds of any size.

    Notes
    -----
    W_p = (min Σ πᵢⱼ |aᵢ − bⱼ|^p)^(1/p), over the plans π ≥ 0 whose row and column sums are the two
    clouds' masses.

    Examples
    --------
    >>> from dtmrecon import wasserstein
    >>> wasserstein([[0, 0], [1, 0]], [[0, 2], [1, 2]])
    2.0
    """
    source, target, length_unit = _prepare_measures(a, b, p, weights_a, weights_b)
    if not can_solve_exactly(source.points, target.points):
        raise InputError(
            f"exact transport is limited to {MAX_EXACT_PAIR_COUNT:,} pairs of points, not "
            f"{len(source.points):,} × {len(target.points):,}; use wasserstein_upper_bound"
        )
    # Ctrl-C cannot interrupt the solver, but it can interrupt a thread that waits for the solver.
    pool = ThreadPoolExecutor(1)
    future = pool.submit(_compute_exact_cost, source, target, p)
    pool.shutdown(wait=False)
    return length_unit * future.result() ** (1 / p)


def wasserstein_upper_bound(
    a: ArrayLike,
    b: ArrayLike,
    *,
    p: float = 2,
    weights_a: ArrayLike | None = None,
    weights_b: ArrayLike | None = None,
) -> float:
    """Compute an upper bound on the Wasserstein distance W_p, for clouds of any size.

    This requires the `transport` extra.

    Parameters
    ----------
    a : array_like of shape (n, dimension)
        The first cloud, in any dimension.
    b : array_like of shape (m, dimension)
        The second cloud.
    p : float, optional
        The exponent of the transport cost, at least 1.
    weights_a, weights_b : array_like of shape (n,) and (m,), optional
        The non-negative mass of each point, equal by default. Each cloud is normalized to mass 1.

    Returns
    -------
    bound : float
        The distance under a feasible transport plan, in the unit of the coordinates. It equals W_p
        in one dimension, and if n * m is at most one million.

    Raises
    ------
    InputError
        If a cloud is empty, the dimensions differ, or `p` or the weights are invalid.

    See Also
    --------
    wasserstein : The exact distance.

    Notes
    -----
    The plan is solved between coarse cells and then refined recursively. If both clouds have the
    same masses, the plan that maps row i to row i is also tried.

    Examples
    --------
    >>> import numpy as np
    >>> from dtmrecon import wasserstein_upper_bound
    >>> points = np.random.default_rng(0).random((2000, 2))
    >>> round(wasserstein_upper_bound(points, points + [3, 4]), 6)
    5.0
    """
    source, target, length_unit = _prepare_measures(a, b, p, weights_a, weights_b)
    cost = _compute_multiscale_cost(source, target, p)
    if np.array_equal(source.masses, target.masses):  # b may be a displaced copy of a, row by row
        displacements = np.linalg.norm(source.points - target.points, axis=1)
        cost = min(cost, float(source.masses @ displacements**p))
    return length_unit * cost ** (1 / p)


def can_solve_exactly(a: Points, b: Points) -> bool:
    """Test whether `wasserstein` accepts clouds of these sizes. In 1D, sorting solves any size."""
    return a.shape[1] == 1 or len(a) * len(b) <= MAX_EXACT_PAIR_COUNT


def _prepare_measures(
    a: ArrayLike, b: ArrayLike, p: float, weights_a: ArrayLike | None, weights_b: ArrayLike | None
) -> tuple[DiscreteMeasure, DiscreteMeasure, float]:
    """Validate the inputs, and return both measures and the length unit of their coordinates.

    In that unit no distance exceeds 1, so that no power of a distance overflows.
    """
    if not isinstance(p, Real) or not 1 <= p < math.inf:
        raise InputError(f"p must be a finite number of at least 1, not {p}")
    source, target = (
        _make_probability_measure(a, weights_a),
        _make_probability_measure(b, weights_b),
    )
    if source.points.shape[1] != target.points.shape[1]:
        raise InputError(
            f"the clouds are {source.points.shape[1]}D and {target.points.shape[1]}D; "
            "give both the same number of coordinates"
        )
    diagonal = math.hypot(*np.ptp(np.concatenate([source.points, target.points]), axis=0))
    length_unit = math.ldexp(1.0, math.frexp(diagonal)[1])  # division by a power of two is exact
    return (
        DiscreteMeasure(source.points / length_unit, source.masses),
        DiscreteMeasure(target.points / length_unit, target.masses),
        length_unit,
    )


def _make_probability_measure(values: ArrayLike, weights: ArrayLike | None) -> DiscreteMeasure:
    """Normalize a cloud to mass 1, and drop its points of weight 0."""
    points = as_points(values)
    if not len(points):
        raise InputError("transport needs at least one point in each cloud")
    masses = normalize_weights(weights, len(points))
    masses = np.ones(len(points)) if masses is None else masses
    return DiscreteMeasure(points, masses / masses.sum()).select(np.flatnonzero(masses))


def _compute_exact_cost(a: DiscreteMeasure, b: DiscreteMeasure, p: float) -> float:
    """Compute the optimal Σ πᵢⱼ |xᵢ − yⱼ|^p between two measures of equal total mass."""
    if a.points.shape[1] == 1:
        ot, total_mass = extras.import_optional("ot", "optimal transport"), a.masses.sum()
        coordinates = a.points[:, 0], b.points[:, 0]
        return float(
            total_mass
            * ot.wasserstein_1d(*coordinates, a.masses / total_mass, b.masses / total_mass, p=p)
        )
    if p == 2 and len(a.points) * len(b.points) > MAX_SUBPROBLEM_PAIR_COUNT:
        return float(a.masses.sum()) * compute_squared_wasserstein(a, b)[0]
    return float(np.vdot(*_solve_dense_plan(a, b, p)))


def _solve_dense_plan(a: DiscreteMeasure, b: DiscreteMeasure, p: float) -> tuple[Floats, Floats]:
    """Return the optimal plan π and the costs |xᵢ − yⱼ|^p, as matrices."""
    from scipy.spatial.distance import cdist

    ot = extras.import_optional("ot", "optimal transport")
    costs = cdist(a.points, b.points, "sqeuclidean")
    costs **= p / 2
    # The solver's tolerances are absolute, so the masses and the costs are normalized.
    scale, total_mass = costs.max() or 1.0, a.masses.sum()
    costs /= scale
    plan = ot.emd(
        a.masses / total_mass, b.masses / b.masses.sum(), costs, numItermax=MAX_PIVOT_COUNT
    )
    plan *= total_mass
    costs *= scale
    return plan, costs


def _compute_multiscale_cost(a: DiscreteMeasure, b: DiscreteMeasure, p: float) -> float:
    """Solve between coarse cells, then recurse on each group of `a`'s cells and its target mass.

    A cell of `b` that is matched to several groups gives each of them a fixed fraction of every one
    of its points' masses, so the groups' plans sum to a feasible plan.
    """
    if a.points.shape[1] == 1 or len(a.points) * len(b.points) <= MAX_SUBPROBLEM_PAIR_COUNT:
        return _compute_exact_cost(a, b, p)
    if len(a.points) < len(b.points):
        a, b = b, a
    cells_a, cells_b = _partition_into_cells(a.points), _partition_into_cells(b.points)
    coarse_b = _aggregate_cells(b, cells_b)
    fractions = _solve_dense_plan(_aggregate_cells(a, cells_a), coarse_b, p)[0] / coarse_b.masses

    def solve_subproblem(cell_group: Indices) -> float:
        source = a.select(np.concatenate([cells_a[cell] for cell in cell_group]))
        target_fractions = fractions[cell_group].sum(axis=0)
        if not target_fractions.any():  # its mass was lost to rounding; no distance exceeds 1
            return float(source.masses.sum())
        target_cells = [cells_b[cell] for cell in np.flatnonzero(target_fractions)]
        target = b.select(np.concatenate(target_cells))
        masses = target.masses * np.repeat(
            target_fractions[target_fractions > 0], [len(cell) for cell in target_cells]
        )
        return _compute_multiscale_cost(source, DiscreteMeasure(target.points, masses), p)

    depth = math.ceil(math.log(len(a.points) * len(b.points) / MAX_SUBPROBLEM_PAIR_COUNT, 4))
    cell_groups = np.array_split(np.arange(len(cells_a)), 2 ** min(depth, MAX_SUBPROBLEM_DEPTH))
    return sum(map_blocks(solve_subproblem, cell_groups, total=len(cell_groups), label="transport"))


def _partition_into_cells(points: Points) -> list[Indices]:
    """Bisect recursively at the median of the highest-variance axis; return each cell's indices.

    The cells have nearly equal sizes, and consecutive cells are spatially close.
    """
    cells: list[Indices] = [np.arange(len(points))]
    while len(cells) < 2**MAX_CELL_DEPTH and len(cells[-1]) >= 2 * MIN_POINTS_PER_CELL:
        children = []
        for cell in cells:
            coordinates = points[cell, points[cell].var(axis=0).argmax()]
            children += np.array_split(cell[np.argpartition(coordinates, (len(cell) - 1) // 2)], 2)
        cells = children
    return cells


def _aggregate_cells(measure: DiscreteMeasure, cells: list[Indices]) -> DiscreteMeasure:
    """Replace each cell by its total mass at its barycenter."""
    masses = np.array([measure.masses[cell].sum() for cell in cells])
    moments = np.array([measure.masses[cell] @ measure.points[cell] for cell in cells])
    return DiscreteMeasure(moments / masses[:, None], masses)
