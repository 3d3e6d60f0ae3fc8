"""The distance to a measure (DTM), and the quantities derived from its nearest mass.

Points pᵢ with weights wᵢ that sum to 1 define a probability measure. For a query x, take the mass
aᵢ ≤ wᵢ from each point in order of distance to x, until Σ aᵢ = m0. Only the last point contributes
less than its full weight. With the exponent q ≥ 1,

    d(x) = (Σ aᵢ |x − pᵢ|^q / m0)^(1/q)     the DTM
    δ(x) = max {|x − pᵢ| : aᵢ > 0}          the radius that encloses the mass m0
    b(x) = Σ aᵢ pᵢ / m0                     the barycenter of that mass

For n equal weights, m0 = k / n and q = 2, d is the root mean square distance to the k nearest
points.

References
----------
Chazal, Cohen-Steiner and Mérigot, "Geometric Inference for Measures based on Distance Functions",
INRIA research report RR-6930, 2009. Section and proposition numbers refer to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dtmrecon.core.arrays import Floats, Indices, Points, as_points
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Grid
from dtmrecon.dtm import grid_evaluation
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.kdtree import KDTree, build_kdtree, merge_large_duplicate_groups
from dtmrecon.spatial.neighbors import (
    UNIFORM_WEIGHTS,
    Neighbors,
    choose_query_block_size,
    find_neighbors,
)

# Large enough to suppress random clusters of outliers, and small enough to preserve detail.
DEFAULT_K = 20
# In larger clouds DEFAULT_K would resolve the noise rather than the shape, so the default grows.
MAX_POINT_COUNT_FOR_DEFAULT_K = 100_000
# A k within this relative tolerance of an integer is rounded, as for m0 * n = 20.000000000000004.
INTEGER_K_TOLERANCE = 1e-12
# The k-d tree uses int32 indices.
MAX_POINT_COUNT = 2**31 - 1


def choose_default_k(point_count: int) -> int:
    """Choose a k that grows with `point_count`, while m0 = k / point_count tends to 0."""
    if point_count <= MAX_POINT_COUNT_FOR_DEFAULT_K:
        return max(1, min(DEFAULT_K, round(math.sqrt(point_count) / 2)))
    return round(DEFAULT_K * math.sqrt(point_count / MAX_POINT_COUNT_FOR_DEFAULT_K))


class PowerDistance(NamedTuple):
    """Weighted sites (bⱼ, vⱼ) such that min over j of |x − bⱼ|² + vⱼ is at least d²(x).

    Attributes
    ----------
    barycentres : ndarray of shape (site_count, dimension)
        The positions bⱼ.
    variances : ndarray of shape (site_count,)
        The offsets vⱼ, in squared units of length.
    """

    barycentres: Points
    variances: Floats


class DTM:
    """The distance to the measure of a weighted point cloud, in any dimension.

    d(x) is the power mean, with exponent `q`, of the distances from x to the nearest fraction `m0`
    of the cloud's mass. Unlike the distance to the nearest point, it is robust to outliers. Call
    the object to evaluate d. All distances are exact, and in the unit of `points`.

    Parameters
    ----------
    points : array_like of shape (point_count, dimension)
        Finite coordinates. A cloud, mesh or data frame of a supported library is also accepted.
    m0 : float, optional
        The fraction of the total mass to average over, in (0, 1].
    k : float, optional
        The same mass as a number of points, `m0 * point_count`. It need not be an integer. Give at
        most one of `m0` and `k`. By default k is 20 for 1,600 to 100,000 points, and proportional
        to the square root of `point_count` outside that range.
    weights : array_like of shape (point_count,), optional
        The non-negative mass of each point, at any scale. By default all are equal.
    q : float, optional
        The exponent of the mean, at least 1. The default 2 gives the root mean square.

    Attributes
    ----------
    points : ndarray of shape (point_count, dimension)
        The coordinates as float64. This may be the input array itself.
    weights : ndarray of shape (point_count,) or None
        The weights, scaled to a mean of 1.
    k, m0, q : float
        The resolved parameters.

    Raises
    ------
    InputError
        If `points` is empty or not finite, a parameter is out of range, or both `m0` and `k` are
        given. The methods raise it for queries that are not finite or have another dimension.

    Notes
    -----
    With the mass aᵢ taken from each point pᵢ in order of distance to x, until Σ aᵢ = m0,

        d(x) = (Σ aᵢ |x − pᵢ|^q / m0)^(1/q)

    A point at x itself counts as a neighbor. d is 1-Lipschitz, and for q = 2 it changes by at most
    W₂ / √m0 when the measure moves by the Wasserstein distance W₂ (Theorem III.6 of [1]_).

    References
    ----------
    .. [1] Chazal, Cohen-Steiner and Mérigot, "Geometric Inference for Measures based on Distance
           Functions", INRIA research report RR-6930, 2009.

    Examples
    --------
    >>> from dtmrecon import DTM
    >>> dtm = DTM([[0, 0], [2, 0], [50, 50]], k=2)
    >>> dtm([[1, 0], [50, 50]]).round(1).tolist()
    [1.0, 49.0]
    >>> dtm.barycentre([[0, 5]]).tolist()
    [[1.0, 0.0]]
    """

    points: Points
    weights: Floats | None
    k: float
    m0: float
    q: float
    _tree: KDTree
    _tree_weights: Floats  # in tree order; empty if uniform

    def __init__(
        self,
        points: ArrayLike,
        *,
        m0: float | None = None,
        k: float | None = None,
        weights: ArrayLike | None = None,
        q: float = 2.0,
    ) -> None:
        self.points = as_points(points)
        if not 0 < len(self.points) <= MAX_POINT_COUNT:
            raise InputError(
                f"the DTM needs 1 to {MAX_POINT_COUNT:,} points, not {len(self.points):,}"
            )
        if not isinstance(q, Real) or not 1 <= q < math.inf:
            raise InputError(f"q must be a finite number of at least 1, not {q}")
        self.q = float(q)
        self.k = resolve_k(m0, k, len(self.points))
        self.m0 = self.k / len(self.points)
        # With a mean weight of 1, k is the mass to collect in weighted and unweighted clouds alike.
        self.weights = normalize_weights(weights, len(self.points))
        self._tree, self._tree_weights, _ = build_weighted_tree(self.points, self.weights)

    def __call__(self, queries: ArrayLike) -> Floats:
        """Evaluate d.

        Parameters
        ----------
        queries : array_like of shape (query_count, dimension)
            The positions at which to evaluate, in any order.

        Returns
        -------
        distances : ndarray of shape (query_count,)
            d at each query.
        """
        return self._evaluate(self._compute_distances, queries)

    def radius(self, queries: ArrayLike) -> Floats:
        """Compute δ, the radius of the smallest ball around each query that holds the mass m0.

        Parameters
        ----------
        queries : array_like of shape (query_count, dimension)
            The centers of the balls.

        Returns
        -------
        radii : ndarray of shape (query_count,)
            For equal weights and an integer k, the distance to the k-th nearest point.
        """
        return self._evaluate(
            lambda _, neighbors: np.sqrt(neighbors.squared_distances[:, 0]), queries
        )

    def barycentre(self, queries: ArrayLike) -> Points:
        """Compute the barycenter of the mass m0 nearest to each query.

        For q = 2 it equals x − ∇d²(x) / 2, so moving x there never increases d (Proposition IV.8).

        Parameters
        ----------
        queries : array_like of shape (query_count, dimension)
            The positions x.

        Returns
        -------
        barycenters : ndarray of shape (query_count, dimension)
            The weighted mean of each query's neighbors.
        """
        return self._evaluate(
            lambda x, neighbors: (
                x - self._sum_offsets(x, neighbors, self._compute_mass_fractions(neighbors))
            ),
            queries,
        )

    def gradient(self, queries: ArrayLike) -> Points:
        """Compute the gradient of d.

        Parameters
        ----------
        queries : array_like of shape (query_count, dimension)
            The positions at which to evaluate.

        Returns
        -------
        gradients : ndarray of shape (query_count, dimension)
            Vectors of length at most 1, and zero where d is 0. Where d is not differentiable
            because neighbors are tied, this is the gradient for one choice among them.
        """
        return self._evaluate(self._compute_gradients, queries)

    def power_distance(self, queries: ArrayLike | None = None) -> PowerDistance:
        """Compute weighted sites whose power distance approximates d from above, for q = 2.

        Parameters
        ----------
        queries : array_like of shape (query_count, dimension), optional
            Each query gives one site. By default they are the cloud's points.

        Returns
        -------
        barycentres : ndarray of shape (query_count, dimension)
            The mean bⱼ of the mass m0 nearest to each query.
        variances : ndarray of shape (query_count,)
            The mean squared distance vⱼ from that mass to bⱼ.

        Notes
        -----
        The power distance is the minimum over j of √(|x − bⱼ|² + vⱼ). It equals d at the queries
        (Proposition III.3). With the default queries it is between d and √6 d everywhere.
        """
        sites = self._evaluate(self._compute_sites, self.points if queries is None else queries)
        return PowerDistance(np.ascontiguousarray(sites[:, :-1]), sites[:, -1].copy())

    def density(self, queries: ArrayLike, *, estimator: str = "dtm", log: bool = False) -> Floats:
        """Estimate the probability density of the measure (Section IV.2).

        Parameters
        ----------
        queries : array_like of shape (query_count, dimension)
            The positions at which to evaluate.
        estimator : {"dtm", "knn"}, optional
            "knn" divides m0 by the volume of the ball of radius δ. "dtm" replaces δ by the smoother
            d, divided by the ratio d / δ of a uniform sample.
        log : bool, optional
            Return the natural logarithm, which avoids overflow and underflow in high dimensions.

        Returns
        -------
        densities : ndarray of shape (query_count,)
            Probability per unit volume, or its logarithm. It is infinite where d is 0.

        Raises
        ------
        InputError
            If `estimator` is unknown.
        """
        if estimator not in ("dtm", "knn"):
            raise InputError(f"estimator must be 'dtm' or 'knn', not {estimator!r}")
        dimension = self.points.shape[1]
        radii = (
            self.radius(queries)
            if estimator == "knn"
            else self(queries) / self._compute_uniform_ratio()
        )
        log_unit_ball_volume = dimension / 2 * math.log(math.pi) - math.lgamma(dimension / 2 + 1)
        with np.errstate(divide="ignore", over="ignore"):
            log_densities = math.log(self.m0) - log_unit_ball_volume - dimension * np.log(radii)
            return log_densities if log else np.exp(log_densities)

    def on_grid(self, grid: Grid) -> Floats:
        """Evaluate d at every node of a 2D or 3D grid.

        For q = 2 this is much faster than a call with the nodes' positions, and equally exact.

        Parameters
        ----------
        grid : Grid
            A grid with the dimension of the points.

        Returns
        -------
        values : ndarray of shape `grid.shape`
            values[i, j, k] is d at `grid.origin + grid.spacing * (i, j, k)`.

        Raises
        ------
        InputError
            If the dimensions differ, or the values would exceed the memory limit.
        """
        if self.q == 2:
            return grid_evaluation.evaluate_dense_grid(self._grid_input, grid)
        # The octree descent absorbs points into moments, which exist only for squared distances.
        grid_evaluation.require_dense_grid_memory(grid)
        values = np.empty(grid.size)

        def fill_block(block: slice) -> None:
            values[block] = self(grid.get_positions(np.arange(block.start, block.stop)))

        map_rows(
            fill_block,
            grid.size,
            block_size=4 * choose_query_block_size(self.k),
            label="distance field",
        )
        return values.reshape(grid.shape)

    def compute_narrow_band(self, grid: Grid, level: float) -> grid_evaluation.NarrowBand:
        """Evaluate d at only the grid nodes that are needed to contour `level`.

        Parameters
        ----------
        grid : Grid
            A 2D or 3D grid with the dimension of the points.
        level : float
            The value of d to contour.

        Returns
        -------
        node_indices : ndarray of shape (node_count,)
            The ascending flat indices of the nodes where d is within a cell diagonal of `level`.
        values : ndarray of shape (node_count,)
            d at those nodes.
        """
        if self.q == 2:
            return grid_evaluation.evaluate_narrow_band(self._grid_input, grid, level)
        return grid_evaluation.extract_narrow_band(self.on_grid(grid), grid, level)

    @property
    def _grid_input(self) -> grid_evaluation.GridEvaluationInput:
        # Not cached: the reference cycle would keep the tree alive until a garbage collection.
        return grid_evaluation.GridEvaluationInput(*self._merged_measure, self.k, self)

    @cached_property
    def _merged_measure(self) -> tuple[Points, Floats]:
        return merge_large_duplicate_groups(self._tree, self._tree_weights)

    def _evaluate(
        self, formula: Callable[[Points, Neighbors], Floats], queries: ArrayLike
    ) -> Floats:
        """Apply `formula(x, neighbors)` to blocks of queries x, which run in spatial order."""
        x = as_points(queries, "queries")
        if x.shape[1] != self.points.shape[1]:
            raise InputError(
                f"queries must have {self.points.shape[1]} coordinates like the points, "
                f"not {x.shape[1]}"
            )
        can_reuse_tree = len(self._tree.points) == len(self.points) and np.array_equal(
            x, self.points
        )
        query_tree = self._tree if can_reuse_tree else build_kdtree(x)

        def evaluate_block(block: slice) -> Floats:
            block_queries = query_tree.points[block]
            return formula(
                block_queries, find_neighbors(self._tree, block_queries, self.k, self._tree_weights)
            )

        block_results = map_rows(
            evaluate_block, len(x), block_size=choose_query_block_size(self.k), label="distances"
        )
        values = np.concatenate(block_results or [evaluate_block(slice(0))])
        result = np.empty_like(values)
        result[query_tree.order] = values
        return result

    def _compute_mass_fractions(self, neighbors: Neighbors) -> Floats:
        """Compute aᵢ / m0 per neighbor. The farthest, in column 0, supplies the remainder."""
        if self._tree_weights.size:
            masses = np.where(neighbors.indices >= 0, self._tree_weights[neighbors.indices], 0.0)
        else:
            masses = np.ones((1, neighbors.indices.shape[1]))
        masses[:, 0] = self.k - masses[:, 1:].sum(axis=1)
        return np.broadcast_to(masses / self.k, neighbors.indices.shape)

    def _compute_distances(self, _: Points, neighbors: Neighbors) -> Floats:
        fractions = self._compute_mass_fractions(neighbors)
        if self.q == 2:
            return np.sqrt(np.einsum("qk,qk->q", fractions, neighbors.squared_distances))
        # Distances are divided by the largest one, so that their powers cannot overflow.
        squared_radii = np.maximum(neighbors.squared_distances[:, :1], np.finfo(float).tiny)
        mean_powers = np.einsum(
            "qk,qk->q", fractions, (neighbors.squared_distances / squared_radii) ** (self.q / 2)
        )
        return np.sqrt(squared_radii[:, 0]) * mean_powers ** (1 / self.q)

    def _compute_gradients(self, x: Points, neighbors: Neighbors) -> Points:
        """Compute ∇d = Σ (aᵢ / m0) (|x − pᵢ| / d)^(q − 2) (x − pᵢ) / d."""
        distances = self._compute_distances(x, neighbors)[:, None]
        distances[distances == 0] = np.inf
        coefficients = self._compute_mass_fractions(neighbors)
        if self.q != 2:
            ratios = np.sqrt(neighbors.squared_distances) / distances
            coefficients = coefficients * np.power(
                ratios, self.q - 2, out=np.zeros_like(ratios), where=ratios > 0
            )
        return self._sum_offsets(x, neighbors, coefficients) / distances

    def _compute_sites(self, x: Points, neighbors: Neighbors) -> Floats:
        """Return each query's barycenter, with the variance as an extra last column."""
        fractions = self._compute_mass_fractions(neighbors)
        mean_offsets = self._sum_offsets(x, neighbors, fractions)
        deviations = (
            x[:, None] - self._tree.points.take(neighbors.indices, axis=0)
        ) - mean_offsets[:, None]
        return np.column_stack(
            [x - mean_offsets, np.einsum("qk,qkd,qkd->q", fractions, deviations, deviations)]
        )

    def _compute_uniform_ratio(self) -> float:
        """Compute d / δ for a uniform sample, where the j-th neighbor's ball has volume ∝ j."""
        cumulative_masses = np.minimum(np.arange(1, math.ceil(self.k) + 1), self.k)
        powers = (cumulative_masses / self.k) ** (self.q / self.points.shape[1])
        return float(
            np.average(powers, weights=np.diff(cumulative_masses, prepend=0)) ** (1 / self.q)
        )

    def _sum_offsets(self, x: Points, neighbors: Neighbors, coefficients: Floats) -> Points:
        """Compute Σ coefficientᵢ (x − pᵢ). Subtracting first keeps large coordinates accurate."""
        offsets = x[:, None] - self._tree.points.take(neighbors.indices, axis=0)
        return (coefficients[:, None] @ offsets)[:, 0]


def resolve_k(m0: float | None, k: float | None, point_count: int) -> float:
    """Validate the mass parameters, and return k from `m0`, from `k` or by default."""
    if m0 is not None and k is not None:
        raise InputError("give m0 or k, not both: m0 is k divided by the number of points")
    if m0 is not None:
        if not isinstance(m0, Real) or not 0 < m0 <= 1:
            raise InputError(f"m0 must be a fraction of the mass, above 0 and at most 1, not {m0}")
        k = m0 * point_count
    elif k is None:
        k = choose_default_k(point_count)
    elif not isinstance(k, Real) or not 0 < k <= point_count:
        raise InputError(
            f"k must be above 0 and at most the number of points ({point_count:,}), not {k}"
        )
    return float(round(k) if math.isclose(k, round(k), rel_tol=INTEGER_K_TOLERANCE) else k)


def normalize_weights(values: ArrayLike | None, point_count: int) -> Floats | None:
    """Validate weights of shape (point_count,), and scale them to a mean of 1. None stays None."""
    if values is None:
        return None
    weights = np.asarray(values, dtype=np.float64)
    if weights.shape != (point_count,):
        raise InputError(
            f"weights must have shape ({point_count},), one per point, not {weights.shape}"
        )
    if not np.isfinite(weights).all() or weights.min() < 0 or weights.max() == 0:
        raise InputError("weights must be finite, non-negative and not all zero")
    weights = weights / weights.max()  # so that the mean cannot overflow
    return weights / weights.mean()


def build_weighted_tree(points: Points, weights: Floats | None) -> tuple[KDTree, Floats, Indices]:
    """Build the k-d tree of the points that have a positive weight.

    Returns
    -------
    tree : the tree of those points
    tree_weights : their weights in tree order; empty if every weight is 1
    indices : their indices in `points`, in tree order
    """
    if weights is None or (weights == 1).all():
        tree = build_kdtree(points)
        return tree, UNIFORM_WEIGHTS, tree.order
    indices = np.flatnonzero(weights)
    tree = build_kdtree(points[indices])
    return tree, weights[indices[tree.order]], indices[tree.order]
