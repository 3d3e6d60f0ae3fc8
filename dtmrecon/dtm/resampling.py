"""The DTM of a subsample, and of many bootstrap resamples at once.

A resample that draws point i cᵢ times is the same cloud with the weights cᵢ wᵢ in place of wᵢ. So
each query's neighbors are found and sorted once, and every resample collects its mass from that
list, with one SIMD lane per resample.
"""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.dtm.distance import DTM, build_weighted_tree
from dtmrecon.runtime.jit import kernel
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.neighbors import choose_query_block_size, find_neighbors

# The neighbor list exceeds the mass k by this many standard deviations of its resampled mass, plus
# the mass of this many draws.
MASS_MARGIN_IN_DEVIATIONS = 4


def subsample_dtm(dtm: DTM, max_point_count: int, rng: np.random.Generator) -> DTM:
    """Build an unweighted DTM with the same m0 and q on a random sample of the measure.

    Returns `dtm` itself if it has at most `max_point_count` points.
    """
    if len(dtm.points) <= max_point_count:
        return dtm
    probabilities = None if dtm.weights is None else dtm.weights / dtm.weights.sum()
    indices = rng.choice(
        len(dtm.points), max_point_count, replace=probabilities is not None, p=probabilities
    )
    return DTM(dtm.points[indices], m0=dtm.m0, q=dtm.q)


def evaluate_resampled_dtms(
    dtm: DTM, multiplicities: Floats, queries: Points, length_unit: float
) -> Floats:
    """Evaluate the DTM of each resample at `queries`.

    Parameters
    ----------
    multiplicities : shape (resample_count, point_count), how often each resample drew each point
    queries : shape (query_count, dimension)
    length_unit : a typical value of d, which keeps the results within the range of float32

    Returns
    -------
    distances : float32, shape (resample_count, query_count), divided by `length_unit`
    """
    tree, weights, point_indices = build_weighted_tree(dtm.points, dtm.weights)
    masses = np.ascontiguousarray(multiplicities[:, point_indices].T, np.float32)
    if weights.size:
        masses *= weights[:, None]
    target_masses = (dtm.m0 * masses.sum(axis=0, dtype=np.float64)).astype(np.float32)
    # A resample that drew only points of weight 0 falls back to uniform weights.
    masses[:, target_masses == 0], target_masses[target_masses == 0] = 1, dtm.m0 * len(masses)
    mass_per_draw = weights.max(initial=1) * multiplicities[multiplicities > 0].min()
    search_mass = min(
        dtm.k + MASS_MARGIN_IN_DEVIATIONS * (math.sqrt(dtm.k * mass_per_draw) + mass_per_draw),
        len(dtm.points),
    )
    distances = np.empty((len(multiplicities), len(queries)), np.float32)

    def evaluate_block(block: slice) -> None:
        neighbors = find_neighbors(tree, queries[block], search_mass, weights)
        squared_radii = np.maximum(neighbors.squared_distances[:, :1], np.finfo(float).tiny)
        powers = np.where(
            neighbors.indices < 0, 1, neighbors.squared_distances / squared_radii
        ).astype(np.float32)
        if dtm.q != 2:
            powers **= dtm.q / 2
        means = _average_powers(
            neighbors.indices, powers, np.argsort(powers), masses, target_masses
        )
        distances[:, block] = (np.sqrt(squared_radii) / length_unit * means ** (1 / dtm.q)).T

    map_rows(evaluate_block, len(queries), block_size=choose_query_block_size(search_mass))
    return distances


@kernel
def _average_powers(
    neighbor_indices: Indices, powers: Floats, order: Indices, masses: Floats, target_masses: Floats
) -> Floats:
    """Average `powers` over each resample's nearest mass, as shape (query_count, resample_count).

    `powers` holds each neighbor's (distance / largest distance)^q, and `order` sorts its rows. Any
    mass that a neighbor list lacks is counted at its largest distance, where the power is 1.
    """
    means, remaining_masses = (
        np.zeros((len(neighbor_indices), len(target_masses)), np.float32),
        np.empty_like(target_masses),
    )
    for query in range(len(neighbor_indices)):
        sums = means[query]
        for resample in range(len(target_masses)):
            remaining_masses[resample] = target_masses[resample]
        for column in order[query]:
            if neighbor_indices[query, column] >= 0:
                point_masses, power = masses[neighbor_indices[query, column]], powers[query, column]
                for resample in range(len(target_masses)):
                    mass = min(point_masses[resample], remaining_masses[resample])
                    remaining_masses[resample] -= mass
                    sums[resample] += mass * power
        for resample in range(len(target_masses)):
            sums[resample] = (sums[resample] + remaining_masses[resample]) / target_masses[resample]
    return means
