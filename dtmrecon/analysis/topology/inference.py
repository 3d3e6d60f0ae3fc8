"""Inference of a sampled shape's Betti numbers from the sublevel sets {d ≤ η} of its DTM d.

At low levels η the gaps between samples close one after another, and at high levels the shape is
thickened until its features vanish. In between, the topology is constant apart from transient
features: short-lived ones that random clusters of outliers create. With the sampling noise σ, the
standard deviation of log d, the length of a lifetime or of a range of levels [low, high) is

    log(high / low) / σ

The result is read in the first long range that is free of other changes, near or above the sampling
level: the level at which the gaps between samples should have closed.

References
----------
Chazal, Cohen-Steiner and Mérigot, "Geometric Inference for Measures based on Distance Functions",
2009, Section IV.1.
"""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dtmrecon.analysis.intrinsic_dimension import (
    estimate_duplication_factor,
    estimate_intrinsic_dimension,
    estimate_sampling_noise,
)
from dtmrecon.analysis.topology.grid_groups import (
    GridGroup,
    GridLimits,
    compute_grouped_diagram,
    plan_grid_groups,
)
from dtmrecon.analysis.topology.persistence import PersistenceDiagram
from dtmrecon.analysis.topology.rips import TooManySimplicesError, compute_rips_sublevel_diagram
from dtmrecon.core.arrays import Floats, Mask, Points
from dtmrecon.core.geometry import Grid
from dtmrecon.dtm.distance import DTM
from dtmrecon.dtm.levels import (
    DEFAULT_CELLS_PER_ETA,
    GAP_LEVEL_RATIO,
    LEVEL_PROBE_COUNT,
    MIN_CELLS_PER_ETA,
    choose_grid,
    choose_level,
    is_in_valley,
    sample_probe_points,
)
from dtmrecon.dtm.resampling import subsample_dtm
from dtmrecon.spatial.kdtree import KDTree, build_kdtree
from dtmrecon.spatial.neighbors import UNIFORM_WEIGHTS, find_neighbors

logger = logging.getLogger(__name__)

# The default limit on the total node count of the grids. This many take a few seconds.
DEFAULT_MAX_NODE_COUNT = 6_000_000
# Finer cells give more accurate births and deaths, so small grids are refined while the cost is
# negligible: up to this node count, and this product of the node count and k.
REFINEMENT_NODE_COUNT, REFINEMENT_NEIGHBOR_COUNT = 30_000, 10_000_000
# Levels are estimated on a subsample in which m0 is this many points. More would not change them.
SUBSAMPLE_K = 64
# Above three dimensions, cavities take a few seconds for this many points, and minutes for more.
MAX_POINT_COUNT_FOR_CAVITIES = 1200
# A DTM-Rips edge across a gap enters at about this multiple of d at the gap's center.
RIPS_LEVEL_RATIO = 3.0
# The grids contain the sublevel set at this multiple of the sampling level.
GRID_LEVEL_RATIO = 2.0
# Above this fraction of outliers the default k doubles. Otherwise random clusters of outliers would
# be born before the last gaps in the surface have closed.
MAX_OUTLIER_FRACTION = 0.05
# A feature with a shorter lifetime, in units of σ, is transient.
MIN_FEATURE_LIFETIME = 1.0
# In units of σ. The last gaps close about σ / 4 apart, so a range this long is rarely an accident.
MIN_RANGE_LENGTH = 1.4
# A surface with a gap encloses no cavity, so a range that has a cavity needs less evidence.
MIN_RANGE_LENGTH_WITH_CAVITY = 0.8
# Below this fraction of the sampling level, the widest gaps of a random sample are still open.
OPEN_GAP_LEVEL_RATIO = 0.8
# Limit on eta relative to the start of its interval. A higher level only thickens the shape.
MAX_ETA_RATIO = 1.5
# A surface whose sampling level is lower by this factor may lose features at the main level.
DENSE_SURFACE_LEVEL_RATIO = 1.4
# A point is on a surface if this fraction of VOTER_COUNT voters is. The voters are taken from its
# VOTER_POOL_RATIO * k nearest points.
MIN_VOTE_FRACTION, VOTER_COUNT, VOTER_POOL_RATIO = 0.75, 12, 4
# The size of the subsample that is searched for surfaces of another density.
SURFACE_SEARCH_POINT_COUNT = 50_000


@dataclass(frozen=True)
class StableRange:
    """A range of levels in which only transient features are born or die (Proposition IV.5).

    Attributes
    ----------
    low, high : float
        The range is [low, high). `high` is infinite for the last range.
    betti : tuple of int
        The Betti numbers in the range, without transient features.
    eta : float
        A level in the range at which no transient feature is present.
    """

    low: float
    high: float
    betti: tuple[int, ...]
    eta: float


@dataclass(frozen=True, eq=False)
class TopologyResult:
    """The Betti numbers of {d ≤ eta}, and the persistence diagram over all levels.

    Attributes
    ----------
    eta : float
        The requested level, or else the recommended one.
    betti : list of int
        The numbers of components, loops and cavities at `eta`.
    ranges : list of StableRange
        The long stable ranges, ascending. The first contains the recommended level.
    diagram : PersistenceDiagram
        All features, including transient ones.
    dimension : float
        The estimated intrinsic dimension of the data.
    sampling_level : float
        The level at which all gaps between samples should have closed.
    grids : list of Grid
        One grid per widely separated group of objects. It is empty for DTM-Rips.
    k : float
        The mass of the DTM, as a number of points.
    unsettled : {"late", "coarse", "uneven"} or None
        Why features may be missing. "late": no long range contains the sampling level. "coarse":
        the grid is too coarse for the points. "uneven": the surfaces differ so much in sampling
        density that no single level suits them all.
    band : float or None
        The bootstrap bound on the sampling error of a birth or a death, if a confidence was given.
    uniform_band : float or None
        The same bound on the error of d at any position.
    resamples : int
        The number of bootstrap resamples, or 0.
    """

    eta: float
    betti: list[int]
    ranges: list[StableRange]
    diagram: PersistenceDiagram
    dimension: float
    sampling_level: float
    grids: list[Grid]
    k: float
    unsettled: Literal["late", "coarse", "uneven"] | None
    band: float | None = None
    uniform_band: float | None = None
    resamples: int = 0

    @property
    def grid(self) -> Grid | None:
        """The largest of `grids`, or None for DTM-Rips."""
        return max(self.grids, key=lambda grid: grid.size, default=None)

    @property
    def significant(self) -> list[int] | None:
        """The number of features per dimension with a lifetime over 2 * `band`, if there is one."""
        if self.band is None:
            return None
        dimensions = self.diagram.dimensions[self.diagram.lifetimes > 2 * self.band]
        return np.bincount(dimensions, minlength=self.diagram.dimension_count).tolist()

    @property
    def settled(self) -> bool:
        """Whether the result is reliable. If not, `unsettled` gives the reason."""
        return self.unsettled is None

    def are_features_persistent(self, level: float, min_dimension: int) -> bool:
        """Test whether all features at `eta`, of at least `min_dimension`, survive past `level`."""
        diagram = self.diagram
        is_born = (diagram.dimensions >= min_dimension) & (diagram.births <= self.eta)
        return not (is_born & (self.eta < diagram.deaths) & (diagram.deaths <= level)).any()


def adjust_mass_for_outliers(dtm: DTM) -> DTM:
    """Return a DTM with twice the k if outliers exceed MAX_OUTLIER_FRACTION, and else `dtm`."""
    outlier_fraction = (dtm(sample_probe_points(dtm)) > choose_level(dtm)).mean()
    if outlier_fraction <= MAX_OUTLIER_FRACTION:
        return dtm
    logger.info(
        "Doubling k=%g, since %.0f%% of the points are outliers", dtm.k, 100 * outlier_fraction
    )
    return DTM(dtm.points, k=min(2 * dtm.k, len(dtm.points)), weights=dtm.weights, q=dtm.q)


def infer_topology(
    dtm: DTM,
    *,
    eta: float | None = None,
    resolution: int | None = None,
    voxel_size: float | None = None,
    max_node_count: int = DEFAULT_MAX_NODE_COUNT,
) -> TopologyResult:
    """Compute the topology at `eta`, or in the first long range where every surface has closed.

    A grid that contains every point gives the topology of the unbounded sublevel sets, since
    projection onto a convex set around the points never increases d. Above three dimensions,
    DTM-Rips replaces the grid.

    Parameters
    ----------
    resolution, voxel_size : those of `choose_grid`; by default the spacing follows from the level
    max_node_count : the limit on the total size of the grids that are chosen automatically
    """
    coarse_dtm = subsample_dtm(dtm, math.ceil(SUBSAMPLE_K / dtm.m0), np.random.default_rng(0))
    if dtm.points.shape[1] > 3:
        return _infer_with_rips(dtm, coarse_dtm, eta)
    bounding_box = np.array([dtm.points.min(axis=0), dtm.points.max(axis=0)])
    limits = GridLimits(
        bounding_box, min(REFINEMENT_NODE_COUNT, REFINEMENT_NEIGHBOR_COUNT / dtm.k), max_node_count
    )

    def analyze_at_level(level: float, subset: Points | None = None) -> TopologyResult:
        """Compute the topology for the sampling level `level`, around `subset` or everywhere."""
        if subset is not None or not (resolution or voxel_size):
            max_level = max(GRID_LEVEL_RATIO * level, eta or 0)
            spacing = max(level / DEFAULT_CELLS_PER_ETA, voxel_size or 0)
            groups = plan_grid_groups(coarse_dtm, max_level, spacing, limits, subset)
        else:
            grid_level = choose_level(coarse_dtm, resolution=resolution, voxel_size=voxel_size)
            max_level = max(GRID_LEVEL_RATIO * max(level, grid_level), eta or 0)
            grid = choose_grid(coarse_dtm, max_level, resolution=resolution, voxel_size=voxel_size)
            groups = [GridGroup(grid, dtm.points)]
        grids = [group.grid for group in groups]
        resolved_level = max(level, MIN_CELLS_PER_ETA * grids[0].spacing)
        logger.info(
            "Computing persistence for k=%g and sampling level %.4g on %d grid(s) of spacing %.4g",
            dtm.k, level, len(grids), grids[0].spacing,
        )  # fmt: skip
        dimension = estimate_intrinsic_dimension(coarse_dtm, level=resolved_level)
        result = _interpret_diagram(
            dtm, compute_grouped_diagram(dtm, groups), grids, dimension, resolved_level, eta
        )
        return replace(result, unsettled="coarse") if resolved_level > level else result

    result = analyze_at_level(choose_level(coarse_dtm))
    if eta is not None or result.unsettled == "coarse":
        return result
    probes = coarse_dtm.points[:: 1 + len(coarse_dtm.points) // SURFACE_SEARCH_POINT_COUNT]
    values, top_dimension, is_consistent = (
        coarse_dtm(probes),
        result.diagram.dimension_count - 1,
        True,
    )
    tree = build_kdtree(probes)

    def find_surface_level(mask: Mask) -> float | None:
        return _estimate_surface_level(coarse_dtm, tree, values[tree.order], mask[tree.order])

    # Raise the level for each sparser surface, provided that the features found so far survive.
    while level := find_surface_level(values > OPEN_GAP_LEVEL_RATIO * result.sampling_level):
        sparser = analyze_at_level(level)
        if not sparser.settled or not result.are_features_persistent(sparser.eta, top_dimension):
            return replace(result, unsettled="uneven")
        result, is_consistent = (
            sparser,
            is_consistent and result.are_features_persistent(sparser.eta, 1),
        )
    if not result.settled:
        return result
    # Check that no denser surface has a cavity that is already filled at the chosen level.
    level = result.sampling_level
    while is_consistent and (
        level := find_surface_level(values < level / (DENSE_SURFACE_LEVEL_RATIO * GAP_LEVEL_RATIO))
    ):
        is_consistent = analyze_at_level(level, probes[values < level]).are_features_persistent(
            result.eta, top_dimension
        )
    return result if is_consistent else replace(result, unsettled="uneven")


def _infer_with_rips(dtm: DTM, coarse_dtm: DTM, eta: float | None) -> TopologyResult:
    """Infer the topology from DTM-Rips, including cavities if the complex is small enough."""
    level, diagram = choose_level(coarse_dtm), None
    if len(dtm.points) <= MAX_POINT_COUNT_FOR_CAVITIES:
        with suppress(TooManySimplicesError):
            diagram = compute_rips_sublevel_diagram(dtm, 2)
    diagram = diagram or compute_rips_sublevel_diagram(dtm, 1)
    logger.info(
        "Computed DTM-Rips up to homology dimension %d for %d points in %dD",
        diagram.dimension_count - 1, *dtm.points.shape,
    )  # fmt: skip
    dimension = estimate_intrinsic_dimension(coarse_dtm, level=level)
    return _interpret_diagram(dtm, diagram, [], dimension, RIPS_LEVEL_RATIO * level, eta)


def _interpret_diagram(
    dtm: DTM,
    diagram: PersistenceDiagram,
    grids: list[Grid],
    dimension: float,
    sampling_level: float,
    eta: float | None,
) -> TopologyResult:
    """Choose a level from `diagram` and assess it. `sampling_level` is on the diagram's scale."""
    noise = estimate_sampling_noise(
        dtm.k / estimate_duplication_factor(dtm.points), dimension, dtm.weights
    )
    ranges = find_stable_ranges(diagram, noise, min_level=OPEN_GAP_LEVEL_RATIO * sampling_level)
    while _is_ended_by_last_gap(ranges[0], diagram, sampling_level):
        del ranges[0]
    recommended_eta = ranges[0].eta
    logger.info(
        "The first stable range is [%.4g, %.4g), with Betti numbers %s at sampling noise %.3g",
        ranges[0].low, ranges[0].high, ranges[0].betti, noise,
    )  # fmt: skip
    # A range that has a cavity may end below the sampling level: its surface has no gap left.
    is_late = ranges[0].low > sampling_level or (
        ranges[0].high <= sampling_level and not ranges[0].betti[-1]
    )
    filled_cavities = diagram.select(
        (diagram.dimensions == diagram.dimension_count - 1) & (diagram.deaths <= recommended_eta)
    )
    has_lost_cavity = (
        filled_cavities.deaths >= filled_cavities.births * math.exp(MIN_RANGE_LENGTH * noise)
    ).any()
    return TopologyResult(
        eta=eta or recommended_eta,
        betti=diagram.betti(eta or recommended_eta).tolist(),
        ranges=ranges,
        diagram=diagram,
        dimension=dimension,
        sampling_level=sampling_level,
        grids=grids,
        k=dtm.k,
        unsettled="late" if is_late else "uneven" if has_lost_cavity else None,
    )


def _is_ended_by_last_gap(
    stable_range: StableRange, diagram: PersistenceDiagram, sampling_level: float
) -> bool:
    """Test whether a range ends when a surface's last gap closes, which creates a cavity."""
    cavity_births = diagram.births[diagram.dimensions == diagram.dimension_count - 1]
    return (
        stable_range.high < sampling_level / OPEN_GAP_LEVEL_RATIO
        and stable_range.high in cavity_births
    )


def _estimate_surface_level(dtm: DTM, tree: KDTree, values: Floats, mask: Mask) -> float | None:
    """Estimate the sampling level of the surface that `tree.points[mask]` form; None if none.

    `values` is d at `tree.points`. Any sample and any clutter has a few masked points in valleys by
    chance, so a point counts only if most of its neighborhood is masked and in a valley too.
    """
    indices = np.flatnonzero(mask)
    indices = indices[:: 1 + len(indices) // LEVEL_PROBE_COUNT]
    indices = indices[is_in_valley(dtm, tree.points[indices])]
    pool_size = max(VOTER_POOL_RATIO * dtm.k * len(tree.points) / len(dtm.points), VOTER_COUNT)
    if not len(indices) or pool_size > len(tree.points):
        return None
    pools = find_neighbors(tree, tree.points[indices], round(pool_size), UNIFORM_WEIGHTS).indices
    voters = pools[:, :: pools.shape[1] // VOTER_COUNT]
    votes = mask[voters] & is_in_valley(dtm, tree.points[voters.ravel()]).reshape(voters.shape)
    indices = indices[votes.mean(axis=1) >= MIN_VOTE_FRACTION]
    if len(indices) < VOTER_COUNT:
        return None
    return GAP_LEVEL_RATIO * float(np.quantile(values[indices], 0.9))


def find_stable_ranges(
    diagram: PersistenceDiagram, noise: float, *, min_level: float
) -> list[StableRange]:
    """Find the long stable ranges that extend above `min_level`, for the sampling `noise` σ.

    The last range is unbounded, so the result is never empty.
    """
    persistent = diagram.select(
        diagram.deaths >= diagram.births * math.exp(MIN_FEATURE_LIFETIME * noise)
    )
    # The clean intervals are those in which no transient feature is present.
    clean_lows, clean_highs = _list_intervals(diagram, min_level)
    has_transient = (diagram.betti(clean_lows) != persistent.betti(clean_lows)).any(axis=1)
    clean_lows, clean_highs = clean_lows[~has_transient], clean_highs[~has_transient]

    ranges = []
    lows, highs = _list_intervals(persistent, min_level)
    for index in np.flatnonzero(highs >= lows * math.exp(MIN_RANGE_LENGTH_WITH_CAVITY * noise)):
        low, high = float(lows[index]), float(highs[index])
        contained = slice(*np.searchsorted(clean_lows, (low, high)))
        if contained.start == contained.stop:
            continue
        betti = tuple(persistent.betti(low).tolist())
        starts = np.maximum(clean_lows[contained], np.finfo(float).tiny)
        lengths = (np.log(clean_highs[contained]) - np.log(starts)) / noise
        has_cavity = any(betti[2:]) and lengths.max() >= MIN_RANGE_LENGTH_WITH_CAVITY / 2
        if has_cavity or high >= low * math.exp(MIN_RANGE_LENGTH * noise):
            # Take the first long clean interval: in later ones the shape has merged with outliers.
            best = np.argmax(lengths >= min(lengths.max() / 2, MIN_RANGE_LENGTH))
            start, end = max(starts[best], min_level), clean_highs[contained][best]
            eta = min(math.sqrt(start) * math.sqrt(end), MAX_ETA_RATIO * start)
            ranges.append(StableRange(low, high, betti, float(eta)))
    return ranges


def _list_intervals(diagram: PersistenceDiagram, min_level: float) -> tuple[Floats, Floats]:
    """Return both ends of each interval between critical values that extends above `min_level`."""
    lows = diagram.compute_critical_values()
    highs = np.append(lows[1:], np.inf)
    return lows[highs > min_level], highs[highs > min_level]
