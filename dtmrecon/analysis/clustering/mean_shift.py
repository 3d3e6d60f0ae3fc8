"""Mean-shift clustering by gradient descent on the squared DTM d².

With the barycenter b(x) of the mass m0 nearest to x, each point iterates

    x ← b(x) = x − ∇d²(x) / 2

until it converges to a mode [1]. d² is piecewise quadratic, with a local minimum in many of its
cells, so most modes are spurious. They are merged by persistence, similarly to [2]: the shallower
of two adjacent basins stays separate only if d at the saddle between them exceeds its minimum by a
ratio, the prominence, that sampling noise cannot explain.

References
----------
[1] Chazal, Cohen-Steiner and Mérigot, "Geometric Inference for Measures based on Distance
    Functions", 2009, Section IV.3.
[2] Chazal, Guibas, Oudot and Skraba, "Persistence-Based Clustering in Riemannian Manifolds", 2013.
"""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from dtmrecon.analysis.intrinsic_dimension import (
    DIMENSION_PROBE_COUNT,
    compute_nearest_neighbor_distances,
    estimate_duplication_factor,
    estimate_intrinsic_dimension,
    estimate_sampling_noise,
)
from dtmrecon.core.arrays import Floats, Indices, Points, as_points
from dtmrecon.core.errors import InputError
from dtmrecon.dtm.distance import DTM
from dtmrecon.runtime import extras
from dtmrecon.runtime.jit import kernel
from dtmrecon.spatial.duplicates import find_unique_rows
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors
from dtmrecon.spatial.union_find import find_root

logger = logging.getLogger(__name__)

# The default k is √n, clamped to be large enough to average out noise and small enough to be fast.
MIN_DEFAULT_K, MAX_DEFAULT_K = 20, 128
# Positions within this fraction of the median d are equal. Rounding errors are smaller.
POSITION_TOLERANCE = 1e-6
# Neighbors per point in the graph of adjacent basins: enough to keep one cluster connected.
ADJACENCY_NEIGHBOR_COUNT = 16
# A mode must exceed the highest peak expected by chance by this many standard deviations.
SIGNIFICANCE_MARGIN = 1.0
# However low the sampling noise, a mode must be at least this many times denser than its saddle.
MIN_DENSITY_CONTRAST = 1.25
KMEANS_INITIALIZATION_COUNT = 10


@dataclass(frozen=True, eq=False)
class Clustering:
    """The result of `mean_shift`. Clusters are numbered from 0, in descending order of mass.

    Attributes
    ----------
    labels : ndarray of shape (point_count,)
        The cluster of each point.
    modes : ndarray of shape (cluster_count, dimension)
        The mode with the lowest DTM in each cluster.
    shifted : ndarray of shape (point_count, dimension)
        The mode to which each point converged, before merging.
    raw_modes : int
        The number of modes before merging.
    k : float
        The mass of the DTM, as a number of points.
    prominence : float or None
        The threshold that merged the modes, or None if k-means merged them.
    """

    labels: Indices
    modes: Points
    shifted: Points
    raw_modes: int
    k: float
    prominence: float | None


def _choose_default_k(point_count: int) -> int:
    return max(
        1, min(max(MIN_DEFAULT_K, round(math.sqrt(point_count))), MAX_DEFAULT_K, point_count // 4)
    )


def mean_shift(
    points: ArrayLike,
    *,
    m0: float | None = None,
    k: float | None = None,
    weights: ArrayLike | None = None,
    clusters: int | None = None,
    prominence: float | None = None,
    grain: float = 0.0,
) -> Clustering:
    """Cluster points by mean-shift on their distance to a measure (DTM), d.

    Each point moves to the barycenter of its nearest mass until it converges to a mode. Modes are
    then merged into clusters, whose number need not be known.

    Parameters
    ----------
    points : array_like of shape (point_count, dimension)
        Points in any dimension. The axes are not rescaled.
    m0, k : float, optional
        The mass of the DTM, as a fraction or as a number of points. Give at most one. For n
        independent samples, the default k is √n, clamped to [20, 128] and to at most n / 4.
    weights : array_like of shape (point_count,), optional
        The non-negative mass of each point. By default all are equal.
    clusters : int, optional
        Merge the modes into this many clusters by k-means, instead of by persistence. This requires
        the `sklearn` extra.
    prominence : float, optional
        A basin stays separate only if d at its saddle exceeds this multiple of its minimum. It must
        be at least 1, and cannot be combined with `clusters`. By default it is derived from the
        sampling noise.
    grain : float, optional
        A length below which values of d count as equal when merging by persistence, such as the
        data's quantization step.

    Returns
    -------
    clustering : Clustering
        The `labels` of the points, the `modes` of the clusters, and the `shifted` points.

    Raises
    ------
    InputError
        If a parameter is invalid, or `clusters` exceeds the number of modes.

    References
    ----------
    .. [1] Chazal, Cohen-Steiner and Mérigot, "Geometric Inference for Measures based on Distance
           Functions", INRIA research report RR-6930, 2009, Section IV.3.

    Examples
    --------
    >>> import numpy as np
    >>> from dtmrecon import mean_shift
    >>> rng = np.random.default_rng(0)
    >>> points = np.vstack([rng.normal(0, 1, (300, 2)), rng.normal(10, 1, (200, 2))])
    >>> np.bincount(mean_shift(points).labels).tolist()
    [300, 200]
    """
    _validate_merge_options(clusters, prominence)
    cloud = as_points(points)
    duplication = estimate_duplication_factor(cloud)
    if m0 is None and k is None and len(cloud):
        k = min(duplication * _choose_default_k(round(len(cloud) / duplication)), len(cloud))
    input_dtm = DTM(cloud, m0=m0, k=k, weights=weights)
    unique_indices, point_to_unique = find_unique_rows(cloud)
    masses = np.bincount(point_to_unique, input_dtm.weights).astype(np.float64)
    # Centering leaves large coordinates enough precision for the convergence test.
    center = np.median(cloud[unique_indices], axis=0)
    dtm = DTM(cloud[unique_indices] - center, m0=input_dtm.m0, weights=masses)

    values = dtm(dtm.points)
    modes, basins = _shift_to_modes(dtm, values)
    logger.info(
        "%d distinct points converged to %d modes at k=%g", len(values), len(modes), input_dtm.k
    )
    mode_values = dtm(modes)
    if clusters is None:
        dimension = estimate_intrinsic_dimension(DTM(dtm.points))
        prominence = prominence or _choose_prominence(input_dtm, duplication, dimension)
        grain = max(
            grain, _estimate_quantization_step(dtm, masses / duplication, input_dtm.k / duplication)
        )
        logger.info(
            "Merging modes with prominence=%.3g and grain=%.3g, at intrinsic dimension %.2f",
            prominence, grain, dimension,
        )  # fmt: skip
        mode_labels = _merge_by_persistence(dtm, basins, values, prominence, grain)
    else:
        mode_labels = _merge_by_kmeans(modes, np.bincount(basins, masses), clusters)

    # Renumber the clusters consecutively, in descending order of mass.
    _, mode_labels = np.unique(mode_labels, return_inverse=True)
    cluster_masses = np.bincount(mode_labels[basins], masses)
    mode_labels = np.argsort(np.argsort(-cluster_masses, kind="stable"))[mode_labels]
    lowest_modes, point_modes = (
        _find_group_minima(mode_labels, mode_values),
        basins[point_to_unique],
    )
    modes += center
    return Clustering(
        labels=mode_labels[point_modes],
        modes=modes[lowest_modes],
        shifted=modes[point_modes],
        raw_modes=len(modes),
        k=input_dtm.k,
        prominence=prominence,
    )


def _shift_to_modes(dtm: DTM, values: Floats) -> tuple[Points, Indices]:
    """Return the modes to which `dtm.points` converge, and the index of each point's mode.

    `values` is d at those points. Each step lowers d² by at least its squared length (Proposition
    IV.8), so every trajectory converges. Trajectories that coincide are merged.
    """
    length_scale = np.median(values[values > 0]) if values.any() else _find_min_spacing(dtm.points)
    tolerance = POSITION_TOLERANCE * length_scale
    positions = dtm.points.copy()
    trajectories: Indices = np.arange(len(positions))
    is_moving = np.ones(len(positions), bool)
    while is_moving.any():
        previous = positions[is_moving]
        positions[is_moving] = current = dtm.barycentre(previous)
        is_moving[is_moving] = np.abs(current - previous).max(axis=1) > tolerance + 4 * np.spacing(
            np.abs(previous).max(axis=1)
        )
        unique_indices, inverse = find_unique_rows(np.rint(positions / tolerance))
        positions, is_moving = positions[unique_indices], is_moving[unique_indices]
        trajectories = inverse[trajectories]
    return positions, trajectories


def _validate_merge_options(clusters: int | None, prominence: float | None) -> None:
    if clusters is not None and prominence is not None:
        raise InputError("give clusters or prominence, not both: each decides which modes merge")
    if clusters is not None and (not isinstance(clusters, Integral) or clusters < 1):
        raise InputError(f"clusters must be an integer of at least 1, not {clusters}")
    if prominence is not None and not (isinstance(prominence, Real) and prominence >= 1):
        raise InputError(f"prominence must be a ratio of at least 1, such as 1.5, not {prominence}")


def _choose_prominence(dtm: DTM, duplication_factor: float, dimension: float) -> float:
    """Choose a prominence above the sampling noise of d.

    The largest of n = 1 / m0 independent fluctuations is about √(2 log n) standard deviations.
    """
    max_z_score = math.sqrt(2 * math.log(1 / dtm.m0))
    noise = estimate_sampling_noise(dtm.k / duplication_factor, dimension, dtm.weights)
    return max(
        math.exp((max_z_score + SIGNIFICANCE_MARGIN) * noise),
        MIN_DENSITY_CONTRAST ** (1 / max(dimension, 1)),
    )


def _find_min_spacing(points: Points) -> float:
    return float(compute_nearest_neighbor_distances(points, points).min()) or 1.0


def _estimate_quantization_step(dtm: DTM, masses: Floats, k: float) -> float:
    """Estimate the spacing of the heavy duplicate groups that quantization creates; 0 if none.

    d is near 0 at each such group, although it is not a cluster. If there are only a few distinct
    positions, they are not treated as quantized.
    """
    heavy_points = dtm.points[masses >= max(k / 2, 2)]
    if not len(heavy_points) or len(dtm.points) <= ADJACENCY_NEIGHBOR_COUNT:
        return 0.0
    # An isolated heavy point is a real cluster, so the overall spacing is an upper limit.
    probes = dtm.points[:: 1 + len(dtm.points) // DIMENSION_PROBE_COUNT]
    return float(
        min(
            np.median(compute_nearest_neighbor_distances(dtm.points, queries))
            for queries in (heavy_points, probes)
        )
    )


def _merge_by_persistence(
    dtm: DTM, basins: Indices, values: Floats, prominence: float, grain: float
) -> Indices:
    """Return, for each basin, the basin into which it merges.

    Minima and saddles use `values`, d at the data points: in high dimensions, d at a mode is far
    below d at any of them.
    """
    values = np.maximum(values, grain)
    minima = values[_find_group_minima(basins, values)]
    edges = _find_saddle_edges(dtm.points, basins, values)
    # An edge may cross empty space, where d is higher than at either endpoint.
    saddles = np.maximum(values[edges].max(axis=1), dtm(dtm.points[edges].mean(axis=1)))
    order = np.argsort(saddles, kind="stable")
    return _merge_basins(minima, basins[edges[order]], saddles[order], float(prominence))


def _find_saddle_edges(points: Points, basins: Indices, values: Floats) -> Indices:
    """Find, for each pair of adjacent basins, the neighbor edge whose higher endpoint is lowest."""
    tree = build_kdtree(points)

    def select_lowest_edges(edges: Indices) -> Indices:
        basin_pairs = np.sort(basins[edges], axis=1)
        return edges[_find_group_minima(basin_pairs @ (len(points), 1), values[edges].max(axis=1))]

    def find_block_edges(block: slice, neighbors: Neighbors) -> Indices:
        sources, targets = tree.order[block], tree.order[neighbors.indices]
        rows, columns = np.nonzero(basins[sources, None] != basins[targets])
        return select_lowest_edges(np.column_stack([sources[rows], targets[rows, columns]]))

    return select_lowest_edges(
        np.concatenate(
            map_neighbors(find_block_edges, tree, tree.points, ADJACENCY_NEIGHBOR_COUNT + 1)
        )
    )


def _find_group_minima(groups: Indices, values: Floats) -> Indices:
    """Return the index of the lowest value in each group, in ascending order of the groups."""
    order = np.argsort(values, kind="stable")
    return order[np.unique(groups[order], return_index=True)[1]]


@kernel
def _merge_basins(
    minima: Floats, basin_pairs: Indices, saddles: Floats, prominence: float
) -> Indices:
    """Visit the ascending `saddles`, and merge the shallower basin unless it is prominent."""
    parents = np.arange(len(minima))
    for pair in range(len(basin_pairs)):
        deeper, shallower = (
            find_root(parents, basin_pairs[pair, 0]),
            find_root(parents, basin_pairs[pair, 1]),
        )
        if minima[shallower] < minima[deeper]:
            deeper, shallower = shallower, deeper
        if saddles[pair] <= prominence * minima[shallower]:
            parents[shallower] = deeper
    for basin in range(len(minima)):
        parents[basin] = find_root(parents, basin)
    return parents


def _merge_by_kmeans(modes: Points, masses: Floats, cluster_count: int) -> Indices:
    if cluster_count > len(modes):
        raise InputError(
            f"clusters is {cluster_count:,}, but the points converge to only {len(modes):,} modes; "
            "lower clusters or k"
        )
    kmeans = extras.import_optional("sklearn.cluster", "a fixed number of clusters").KMeans
    model = kmeans(cluster_count, n_init=KMEANS_INITIALIZATION_COUNT, random_state=0)
    return model.fit_predict(modes, sample_weight=masses)
