"""Multiscale denoising: projection of each sample onto overlapping polynomial patches.

Patches are fitted level by level, from the smallest to the largest. Each patch p votes for a shift
sₚ of every sample that it covers, with a weight wₚ (see `patch_kernels`). After each level, a
sample's estimate x and its accumulated weight W are updated by

    W ← W + c Σ wₚ,    x ← x + c Σ wₚ sₚ / W

where c = LEVEL_WEIGHT / overlap. A larger patch has less variance and more bias. Its weight falls
as it departs from the estimates of the smaller patches, so each region receives the strongest
smoothing that its shape permits.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.pointcloud import patch_kernels
from dtmrecon.pointcloud.patch_kernels import (
    CUBIC_TERM_COUNT,
    ESTIMATE,
    ESTIMATE_VARIANCE,
    MEASURED,
    NOISE_VARIANCE,
    NORMAL,
    POINT_WEIGHT,
    QUADRATIC_TERM_COUNT,
)
from dtmrecon.runtime.parallel import map_rows, split_range, stream_blocks
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbors import find_neighbors
from dtmrecon.spatial.random_variates import generate_uniform_variates


class PatchLevel(NamedTuple):
    """The patch parameters of one level of the multiscale fit."""

    sample_count: int  # samples per patch
    overlap: int  # mean number of patches that cover a sample
    term_count: int  # monomials in the polynomial
    window_count: int = 1  # 2 adds a strip-shaped window to the round one


# Next to a crease only some patches fit, so every level covers each sample several times.
DEFAULT_PATCH_LEVELS = (
    PatchLevel(16, 6, QUADRATIC_TERM_COUNT),
    PatchLevel(32, 6, CUBIC_TERM_COUNT),
    PatchLevel(48, 6, QUADRATIC_TERM_COUNT),
    PatchLevel(96, 8, CUBIC_TERM_COUNT, 2),
    PatchLevel(256, 7, CUBIC_TERM_COUNT, 2),
    PatchLevel(768, 6, CUBIC_TERM_COUNT, 2),
    PatchLevel(2048, 5, CUBIC_TERM_COUNT, 2),
)
# Residuals are measured about a cubic from this patch size, and about a quadratic below it.
MIN_CUBIC_SAMPLE_COUNT = 90
# Levels up to this patch size never deactivate a sample.
MAX_UNCONDITIONAL_SAMPLE_COUNT = 32
# A sample centers no larger patch once a level adds less than this fraction to its weight.
MIN_WEIGHT_GAIN = 0.03
# Each level weighs as much as this many patches per sample, whatever its overlap.
LEVEL_WEIGHT = 8
# Lower bound on the weight of a sample, even if its points are almost certainly outliers.
MIN_POINT_WEIGHT = 0.05
# Weight of the input normal among the votes on a sample's normal.
INITIAL_NORMAL_WEIGHT = 1e-3
VOTES_PER_BLOCK = 30_000


class DenoisedSamples(NamedTuple):
    """The result of `fit_patches`, with one row per sample."""

    points: Points
    normals: Points
    standard_errors: Floats  # standard deviation of each position
    robust_weights: Floats  # in [0, 1]: agreement of the sample with the patches that cover it


def build_unweighted_table(points: Points, normals: Points) -> Floats:
    """Build the sample table of points that have unit weight and unknown noise."""
    return _build_sample_table(points, points, normals, np.ones(len(points)), np.zeros(len(points)))


def measure_patch_residuals(
    table: Floats, tree: KDTree, center_indices: Indices, sample_count: int
) -> Floats:
    """Fit a patch of `sample_count` samples around each of `center_indices`.

    Returns
    -------
    statistics : shape (center_count, 2)
        The robust standard deviation of the samples about each patch, and the patch's radius.
    """
    level = PatchLevel(
        sample_count,
        1,
        CUBIC_TERM_COUNT
        if min(sample_count, len(table)) >= MIN_CUBIC_SAMPLE_COUNT
        else QUADRATIC_TERM_COUNT,
    )
    return np.concatenate(
        [statistics for _, _, statistics in _stream_patch_votes(table, tree, center_indices, level)]
    )


def fit_patches(
    tree: KDTree,
    ids: Indices,
    measurements: Points,
    estimates: Points,
    normals: Points,
    point_weights: Floats,
    noise: Floats,
    levels: tuple[PatchLevel, ...] = DEFAULT_PATCH_LEVELS,
) -> DenoisedSamples:
    """Denoise the positions and normals of samples, which are in the order of `tree`.

    Parameters
    ----------
    tree : the tree in which the samples of each patch are looked up
    ids : shape (sample_count,), the point ids that seed the choice of patch centers
    measurements : shape (sample_count, 3), the mean of the input points of each sample
    estimates : shape (sample_count, 3), initial positions on the surface
    normals : shape (sample_count, 3), oriented unit normals at `estimates`
    point_weights : shape (sample_count,), the total weight of the points in each measurement
    noise : shape (sample_count,), the standard deviation of a single point about the surface
    levels : in order of increasing patch size
    """
    table = _build_sample_table(measurements, estimates, normals, point_weights, noise)
    estimate_weights, vote_sums = (
        table[:, POINT_WEIGHT] ** 2,
        np.zeros((len(table), patch_kernels.VOTE_COLUMN_COUNT)),
    )
    vote_sums[:, patch_kernels.VOTE_NORMAL : patch_kernels.VOTE_WINDOW] = (
        INITIAL_NORMAL_WEIGHT * normals
    )
    active_indices = np.arange(len(table))
    for level in levels:
        variates = generate_uniform_variates(ids[active_indices], f"patches {level.sample_count}")
        center_indices = active_indices[variates * level.sample_count < level.overlap]
        for votes, neighbor_indices, _ in _stream_patch_votes(table, tree, center_indices, level):
            patch_kernels.accumulate_votes(votes, neighbor_indices, vote_sums)
        vote_scale = LEVEL_WEIGHT / level.overlap
        if level.sample_count > MAX_UNCONDITIONAL_SAMPLE_COUNT:
            active_indices = np.flatnonzero(
                vote_scale * vote_sums[:, patch_kernels.VOTE_WEIGHT]
                >= MIN_WEIGHT_GAIN * estimate_weights
            )
        _update_estimates(vote_sums, vote_scale, estimate_weights, table)
    points, normals = table[:, ESTIMATE:NORMAL].copy(), table[:, NORMAL:POINT_WEIGHT].copy()
    robust_weights = (vote_sums[:, patch_kernels.VOTE_ROBUST_WEIGHT] + 1e-9) / (
        vote_sums[:, patch_kernels.VOTE_WINDOW] + 1e-9
    )
    return DenoisedSamples(points, normals, np.sqrt(table[:, ESTIMATE_VARIANCE]), robust_weights)


def _update_estimates(
    vote_sums: Floats, vote_scale: float, estimate_weights: Floats, table: Floats
) -> None:
    map_rows(
        lambda block: patch_kernels.apply_votes(
            vote_sums[block], vote_scale, estimate_weights[block], table[block]
        ),
        len(table),
    )


def _build_sample_table(
    measurements: Points, estimates: Points, normals: Points, point_weights: Floats, noise: Floats
) -> Floats:
    """Pack the per-sample arrays into the column layout of `patch_kernels`."""
    table = np.empty((len(measurements), patch_kernels.SAMPLE_COLUMN_COUNT))

    def fill_block(block: slice) -> None:
        rows = table[block]
        rows[:, MEASURED:ESTIMATE], rows[:, ESTIMATE:NORMAL] = measurements[block], estimates[block]
        rows[:, NORMAL:POINT_WEIGHT], rows[:, POINT_WEIGHT] = (
            normals[block],
            np.maximum(point_weights[block], MIN_POINT_WEIGHT),
        )
        rows[:, NOISE_VARIANCE] = rows[:, ESTIMATE_VARIANCE] = noise[block] ** 2

    map_rows(fill_block, len(table))
    return table


def _stream_patch_votes(
    table: Floats, tree: KDTree, center_indices: Indices, level: PatchLevel
) -> Iterator[tuple[Floats, Indices, Floats]]:
    """Yield the votes, neighbor indices and statistics of each block of patches.

    `patch_kernels.compute_patch_votes` gives their shapes.
    """
    sample_count = min(level.sample_count, len(table))

    def fit_block(block: slice) -> tuple[Floats, Indices, Floats]:
        block_centers = center_indices[block]
        neighbor_indices = find_neighbors(
            tree, table[block_centers, ESTIMATE:NORMAL], sample_count
        ).indices
        axes = table[block_centers, NORMAL:POINT_WEIGHT]
        votes, statistics = (
            np.empty((len(neighbor_indices), patch_kernels.VOTE_COLUMN_COUNT, sample_count)),
            np.empty((len(neighbor_indices), 2)),
        )
        patch_kernels.compute_patch_votes(
            table,
            block_centers,
            axes,
            neighbor_indices,
            level.term_count,
            level.window_count,
            votes,
            statistics,
        )
        return votes, neighbor_indices, statistics

    blocks = split_range(len(center_indices), 1 + VOTES_PER_BLOCK // sample_count)
    return stream_blocks(fit_block, blocks, total=len(blocks), label="fitting the surface")
