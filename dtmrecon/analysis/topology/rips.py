"""Persistence of the DTM-Rips filtration of a cloud in any dimension.

With the DTM d, the points x and y and their edge enter at the levels

    f(x) = 2 d(x),    f(x, y) = d(x) + d(y) + |x − y|

and a higher simplex enters with its last edge. This is twice the scale of the reference for p = 1,
as in GUDHI, so that k = 1 gives the ordinary Rips filtration. `edge_collapse` shrinks the
filtration, and Ripser reduces the rest.

References
----------
Anai, Chazal, Glisse, Ike, Inakoshi, Tinarrage and Umeda, "DTM-based Filtrations", 2019.
"""

from __future__ import annotations

import logging
import math
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from dtmrecon.analysis.topology.edge_collapse import INFINITE_TIME, collapse_filtration_edges
from dtmrecon.analysis.topology.persistence import PersistenceDiagram, build_sorted_diagram
from dtmrecon.core.arrays import Floats, Indices, Points, as_points
from dtmrecon.core.errors import InputError
from dtmrecon.dtm.distance import DTM
from dtmrecon.runtime import extras
from dtmrecon.runtime.memory import require_memory

logger = logging.getLogger(__name__)

# The run time is cubic in the point count. Up to this count, edge ranks are exact in float32.
MAX_POINT_COUNT = 5000
BYTES_PER_EDGE = 200
# Per dimension. Ripser enumerates all simplices, which for this many takes seconds and about 2 GB.
MAX_SIMPLEX_COUNT = 10_000_000
# For dimensions above 1, edge collapse repeats while a pass removes at least this fraction.
MIN_COLLAPSED_FRACTION = 0.15
# Bounds the relative difference between two summation orders of the same distance.
RADIUS_TOLERANCE = 1e-9


class TooManySimplicesError(InputError):
    """The requested dimension may exceed MAX_SIMPLEX_COUNT. A lower one may still be feasible."""


def dtm_rips(
    points: ArrayLike,
    *,
    m0: float | None = None,
    k: float | None = None,
    weights: ArrayLike | None = None,
    q: float = 2.0,
    max_dimension: int = 1,
) -> PersistenceDiagram:
    """Compute the persistence diagram of the DTM-Rips filtration, with coefficients mod 2.

    This requires the `rips` extra.

    Parameters
    ----------
    points : array_like of shape (point_count, dimension)
        At most 5,000 points, in any dimension. The run time is cubic in their number.
    m0, k : float, optional
        The mass of the DTM, as a fraction or as a number of points. See `DTM`.
    weights : array_like of shape (point_count,), optional
        The non-negative mass of each point. Points of weight 0 are not in the filtration.
    q : float, optional
        The exponent of the DTM, at least 1.
    max_dimension : int, optional
        The highest homology dimension to compute: 1 for loops, 2 for cavities.

    Returns
    -------
    diagram : PersistenceDiagram
        The features with a positive lifetime, sorted by dimension and then by birth. Levels are in
        the unit of `points`.

    Raises
    ------
    InputError
        If a parameter is invalid, there are too many points, or one dimension of the collapsed
        complex may have over ten million simplices.

    See Also
    --------
    persistence : The diagram of values on a 2D or 3D grid.

    Notes
    -----
    With the DTM d, a point x enters at 2 d(x), and an edge at d(x) + d(y) + |x − y|. This is the
    scale of GUDHI's `DTMRipsComplex`, and twice that of [1]_.

    References
    ----------
    .. [1] Anai, Chazal, Glisse, Ike, Inakoshi, Tinarrage and Umeda, "DTM-based Filtrations", 2019.

    Examples
    --------
    >>> from dtmrecon import dtm_rips
    >>> diagram = dtm_rips([[0, 0], [1, 0], [1, 1], [0, 1]], k=1)
    >>> diagram.betti([0.5, 1.2, 1.5]).tolist()
    [[4, 0], [1, 1], [1, 0]]
    """
    if not isinstance(max_dimension, Integral) or not 0 <= max_dimension < MAX_POINT_COUNT:
        raise InputError(
            f"max_dimension must be a small non-negative integer, such as 2, not {max_dimension}"
        )
    validate_rips_point_count(len(cloud := as_points(points)))
    return compute_rips_diagram(DTM(cloud, m0=m0, k=k, weights=weights, q=q), int(max_dimension))


def validate_rips_point_count(point_count: int) -> None:
    """Raise an `InputError` if a cloud is too large for DTM-Rips, before any work on it."""
    hint = "use a random subsample"
    if point_count > MAX_POINT_COUNT:
        raise InputError(
            f"DTM-Rips takes at most {MAX_POINT_COUNT:,} points, not {point_count:,}; {hint}"
        )
    require_memory(
        BYTES_PER_EDGE * math.comb(point_count, 2), f"DTM-Rips on {point_count:,} points", hint
    )


def compute_rips_diagram(dtm: DTM, max_dimension: int) -> PersistenceDiagram:
    """Compute the DTM-Rips diagram of `dtm`'s points, for dimensions 0 to `max_dimension`."""
    points, values = _sort_points_by_dtm(dtm)
    edges, levels = _build_sorted_edges(points, values)
    while len(edges):
        previous_count = len(edges)
        times = collapse_filtration_edges(len(points), edges)
        kept_indices = np.argsort(times, kind="stable")[: np.count_nonzero(times < INFINITE_TIME)]
        edges, levels = edges[kept_indices], levels[times[kept_indices]]
        logger.debug("Edge collapse kept %d of %d edges", len(edges), previous_count)
        if max_dimension < 2 or len(edges) > (1 - MIN_COLLAPSED_FRACTION) * previous_count:
            break
    return _run_ripser(2 * values, edges, levels, max_dimension)


def compute_rips_sublevel_diagram(dtm: DTM, max_dimension: int) -> PersistenceDiagram:
    """Compute the DTM-Rips diagram, with only the components that {d ≤ η} has too.

    Every point enters as its own component, which for an outlier is long-lived. But d decreases all
    the way from an outlier to its nearest mass, so no sublevel set has that component. A point's
    component is dropped if a point with a lower d lies within its radius δ.
    """
    from scipy.spatial.distance import cdist

    diagram, (points, values) = compute_rips_diagram(dtm, max_dimension), _sort_points_by_dtm(dtm)
    is_neighbor = cdist(points, points) <= (1 + RADIUS_TOLERANCE) * dtm.radius(points)[:, None]
    local_minimum_births = 2 * values[~np.tril(is_neighbor, -1).any(axis=1)]
    return diagram.select((diagram.dimensions > 0) | np.isin(diagram.births, local_minimum_births))


def _sort_points_by_dtm(dtm: DTM) -> tuple[Points, Floats]:
    """Return the points of positive weight and d at them, in ascending order of d."""
    points = dtm.points if dtm.weights is None else dtm.points[dtm.weights > 0]
    order = np.argsort(values := dtm(points), kind="stable")
    return points[order], values[order]


def _build_sorted_edges(points: Points, values: Floats) -> tuple[Indices, Floats]:
    """Return the edges and their ascending levels, up to where one point is adjacent to all.

    From that level on the complex is a cone, so later edges change nothing.
    """
    from scipy.spatial.distance import cdist

    levels = cdist(points, points) + np.add.outer(values, values)
    # d is 1-Lipschitz, so only rounding could make an edge enter before its endpoints.
    np.maximum(levels, 2 * np.maximum.outer(values, values), out=levels)
    a, b = np.nonzero(np.triu(levels <= levels.max(axis=1).min(), 1))
    order = np.argsort(levels[a, b])
    a, b = a[order], b[order]
    return np.column_stack([a, b]), levels[a, b]


def _run_ripser(
    vertex_levels: Floats, edges: Indices, edge_levels: Floats, max_dimension: int
) -> PersistenceDiagram:
    """Compute a flag filtration's diagram. Ripser uses float32, so it gets 1-based level ranks."""
    from scipy.sparse import coo_matrix

    ripser = extras.import_optional("ripser", "DTM-Rips").ripser
    vertex_count = len(vertex_levels)
    top_dimension = _resolve_top_dimension(vertex_count, edges, max_dimension)
    levels, ranks = np.unique(np.concatenate([vertex_levels, edge_levels]), return_inverse=True)
    matrix_indices = np.concatenate([np.column_stack([np.arange(vertex_count)] * 2), edges])
    matrix = coo_matrix((ranks + 1.0, matrix_indices.T), shape=(vertex_count, vertex_count))
    rank_diagrams = ripser(matrix, maxdim=top_dimension, distance_matrix=True)["dgms"]
    level_indices = np.minimum(np.concatenate(rank_diagrams) - 1, len(levels)).astype(int)
    dimensions = np.repeat(np.arange(len(rank_diagrams)), list(map(len, rank_diagrams)))
    births, deaths = np.append(levels, np.inf)[level_indices].T
    return build_sorted_diagram(dimensions, births, deaths, max_dimension + 1)


def _resolve_top_dimension(vertex_count: int, edges: Indices, max_dimension: int) -> int:
    """Limit `max_dimension` to what the flag complex can have, and check its simplex counts.

    The simplices at an edge are among the subsets of its endpoints' common neighbors, which bounds
    their number from above.
    """
    from scipy.special import comb

    if max_dimension < 2:
        return max_dimension
    adjacency = np.zeros((vertex_count, vertex_count), np.float32)
    adjacency[*edges.T] = adjacency[*edges.T[::-1]] = 1
    common_neighbor_counts = (adjacency @ adjacency)[*edges.T].astype(np.int64)
    top_dimension = min(max_dimension, 1 + int(common_neighbor_counts.max(initial=0)))
    for dimension in range(2, top_dimension + 1):
        edges_per_simplex = math.comb(dimension + 1, 2)
        if (
            comb(common_neighbor_counts, dimension - 1).sum()
            > MAX_SIMPLEX_COUNT * edges_per_simplex
        ):
            raise TooManySimplicesError(
                f"dimension {dimension} of DTM-Rips may have over {MAX_SIMPLEX_COUNT:,} simplices "
                f"on these points; use a subsample, or stop at dimension {dimension - 1}"
            )
    return top_dimension
