"""Bootstrap confidence bands for the persistence diagram of a DTM d.

The cloud is resampled with replacement many times. With the diagram D of the cloud, and the diagram
D* and the DTM d* of a resample, the bands are these quantiles at the requested confidence:

    band = quantile of bottleneck(D, D*),    uniform_band = quantile of max |d* − d|

The discretization error is added to `band` in quadrature. Birth and death can each move by `band`,
so a feature is significant if its lifetime exceeds 2 · band.

References
----------
Chazal, Fasy, Lecci, Michel, Rinaldo and Wasserman, "Robust Topological Inference: Distance to a
Measure and Kernel Distance", 2018.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from dtmrecon.analysis.intrinsic_dimension import (
    compute_nearest_neighbor_distances,
    estimate_duplication_factor,
)
from dtmrecon.analysis.topology.bottleneck import compute_bottleneck_distance
from dtmrecon.analysis.topology.inference import TopologyResult
from dtmrecon.analysis.topology.persistence import persistence
from dtmrecon.analysis.topology.rips import compute_rips_sublevel_diagram
from dtmrecon.core.arrays import Floats
from dtmrecon.core.geometry import Grid
from dtmrecon.dtm.distance import DTM, choose_default_k
from dtmrecon.dtm.resampling import evaluate_resampled_dtms
from dtmrecon.runtime.parallel import map_blocks, split_range

logger = logging.getLogger(__name__)

# A quantile is stable once this many resamples exceed it. The total has a minimum too.
TAIL_RESAMPLE_COUNT, MIN_RESAMPLE_COUNT = 5, 100
# Mass selection only ranks the candidate masses, which needs fewer resamples.
PILOT_RESAMPLE_COUNT = 24
# The candidate masses double from the default up to this fraction, which blurs any shape.
MAX_M0 = 0.2
# Once several features are significant, the search stops beyond this multiple of the best mass.
MAX_MASS_RATIO = 4
# Every resample needs its own diagram, so the grids are smaller than without a bootstrap.
MAX_BOOTSTRAP_NODE_COUNT = 1_000_000
# Larger clouds are subsampled, since such grids would resolve no more detail from them.
MAX_BOOTSTRAP_POINT_COUNT = 200_000
# Resamples are processed in batches that hold at most this many values in memory.
MAX_VALUES_PER_BATCH = 100_000_000


def select_most_significant_mass(
    dtm: DTM, infer: Callable[[DTM], TopologyResult], confidence: float, rng: np.random.Generator
) -> DTM:
    """Return the DTM of `dtm`'s points whose mass gives the most significant diagram.

    Masses are ranked by the number of significant features, and then by their total lifetime in
    excess of twice the band: N(m) and S(m) in the reference. Ties go to the smaller mass. `infer`
    computes the topology of each candidate.
    """
    min_k, best_dtm, best_score = choose_default_k(len(dtm.points)), dtm, (0, 0.0)
    doubling_count = max(0, math.floor(math.log2(MAX_M0 * len(dtm.points) / min_k)))
    candidate_ks = [min_k << doubling for doubling in range(doubling_count + 1)]
    for k in candidate_ks:
        if best_score[0] > 1 and k > MAX_MASS_RATIO * best_dtm.k:
            break
        candidate = DTM(dtm.points, k=k, weights=dtm.weights, q=dtm.q)
        result = infer(candidate)
        if result.unsettled != "coarse" or k == candidate_ks[-1]:
            band = _bootstrap_bands(candidate, result, confidence, PILOT_RESAMPLE_COUNT, rng)[0]
            margins = result.diagram.lifetimes - 2 * band
            score = int((margins > 0).sum()), margins[np.isfinite(margins)].clip(0).sum()
            logger.debug("k=%d gives band=%.4g and %d significant features", k, band, score[0])
            if score > best_score:
                best_dtm, best_score = candidate, score
    logger.info("Chose k=%g, which gives %d significant features", best_dtm.k, best_score[0])
    return best_dtm


def add_confidence_bands(
    dtm: DTM, result: TopologyResult, confidence: float, rng: np.random.Generator
) -> TopologyResult:
    """Return `result`, the topology of `dtm`, with its bands at a `confidence` such as 0.95."""
    resample_count = max(MIN_RESAMPLE_COUNT, round(TAIL_RESAMPLE_COUNT / (1 - confidence)))
    band, uniform_band = _bootstrap_bands(dtm, result, confidence, resample_count, rng)
    logger.info(
        "%d resamples give band=%.4g and uniform_band=%.4g at confidence %g",
        resample_count, band, uniform_band, confidence,
    )  # fmt: skip
    return replace(result, band=band, uniform_band=uniform_band, resamples=resample_count)


def _bootstrap_bands(
    dtm: DTM,
    result: TopologyResult,
    confidence: float,
    resample_count: int,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Return `band` and `uniform_band`."""
    node_count = max((grid.size for grid in result.grids), default=0)
    batches = split_range(
        resample_count, max(1, MAX_VALUES_PER_BATCH // (node_count + 3 * len(dtm.points)))
    )
    duplication_factor, distances = estimate_duplication_factor(dtm.points), []
    for batch in batches:
        multiplicities = np.array(
            [*_draw_resamples(len(dtm.points), duplication_factor, batch.stop - batch.start, rng)]
        )
        if result.grids:
            distances.append(
                np.max(
                    [_compare_on_grid(dtm, multiplicities, grid) for grid in result.grids], axis=0
                )
            )
        else:
            distances.append(_compare_rips_diagrams(dtm, multiplicities, result))
    band, uniform_band = np.quantile(np.concatenate(distances), confidence, axis=0, method="higher")
    return math.hypot(band, _estimate_discretization_error(dtm, result)), float(uniform_band)


def _draw_resamples(
    point_count: int, duplication_factor: int, resample_count: int, rng: np.random.Generator
) -> Iterator[Floats]:
    """Yield each resample's multiplicity per point.

    Copies of a sample add no information, so there is one draw per `duplication_factor` points.
    """
    for _ in range(resample_count):
        indices = rng.integers(point_count, size=max(1, point_count // duplication_factor))
        yield np.bincount(indices, minlength=point_count).astype(np.float32) * duplication_factor


def _compare_on_grid(dtm: DTM, multiplicities: Floats, grid: Grid) -> Floats:
    """Compute bottleneck(D, D*) and max |d* − d| on `grid`, as shape (resample_count, 2)."""
    original_values = dtm.on_grid(grid)
    diagram, length_unit = persistence(original_values), original_values.max()

    def compare_resample(values: Floats) -> tuple[float, float]:
        values = np.multiply(values, length_unit, dtype=np.float64).reshape(grid.shape)
        return (
            compute_bottleneck_distance(diagram, persistence(values)),
            np.abs(values - original_values).max(),
        )

    resampled_values = evaluate_resampled_dtms(
        dtm, multiplicities, grid.get_positions(np.arange(grid.size)), length_unit
    )
    return np.array(
        map_blocks(
            compare_resample, resampled_values, total=len(multiplicities), label="resampling"
        )
    )


def _compare_rips_diagrams(dtm: DTM, multiplicities: Floats, result: TopologyResult) -> Floats:
    """Compute bottleneck(D, D*) for DTM-Rips, and max |d* − d| at the points, per resample."""
    original_values = dtm(dtm.points)

    def compare_resample(counts: Floats) -> tuple[float, float]:
        weights = counts if dtm.weights is None else counts * dtm.weights
        resample = DTM(dtm.points, m0=dtm.m0, weights=weights if weights.any() else None, q=dtm.q)
        diagram = compute_rips_sublevel_diagram(resample, result.diagram.dimension_count - 1)
        return (
            compute_bottleneck_distance(result.diagram, diagram),
            np.abs(resample(dtm.points) - original_values).max(),
        )

    return np.array(
        map_blocks(compare_resample, multiplicities, total=len(multiplicities), label="resampling")
    )


def _estimate_discretization_error(dtm: DTM, result: TopologyResult) -> float:
    """Estimate half the lifetime of a discretization artifact, which every resample would repeat.

    A DTM-Rips edge enters late by the point spacing. A grid node misses the minimum of a valley of
    d by at most half a cell diagonal.
    """
    if result.grid is None:
        return float(np.median(compute_nearest_neighbor_distances(dtm.points, dtm.points))) / 2
    min_value = result.diagram.births.min()
    half_diagonal = result.grid.spacing * math.sqrt(result.diagram.dimension_count) / 2
    return (math.hypot(min_value, half_diagonal) - min_value) / 2
