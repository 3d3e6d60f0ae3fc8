"""Grayscale morphology on a sparse raster of heights, in which empty cells are +∞."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise, starmap
from typing import TypeAlias

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.parallel import map_blocks
from dtmrecon.terrain.classification.lowest_points import (
    MAX_CELL_COORDINATE,
    compute_cell_keys,
    find_run_offsets,
)

# Maps a raster and the flat indices of some of its cells to one row for each of those cells.
RasterFunction: TypeAlias = Callable[[Floats, Indices], Floats]

# A block has 2**9 cells per side, so that it stays in cache.
LOG2_BLOCK_SIZE = 9
# Rasters are float32, which is twice as fast and resolves any height on Earth to a millimeter.
MAX_HEIGHT = 1e9
# How far outside the survey a disk's center may lie. At 0, the land above a cliff would be taken
# for a roof at the survey's boundary; without a limit, such a roof would be taken for land.
MAX_OVERHANG_IN_CELLS = 5
NEIGHBORHOOD_OFFSETS = np.indices((3, 3)).reshape(2, -1).T - 1


def map_raster_blocks(function: RasterFunction, points: Points, level: int, margin: int) -> Floats:
    """Apply `function` to the raster of `points`, one occupied block at a time, in parallel.

    Parameters
    ----------
    points : shape (point_count, 3), at most one per cell, in Morton order
    level : cells are 2**level meters wide
    margin : the number of cells around a block that `function` needs

    Returns
    -------
    The rows that `function` returns, one per point.
    """
    cells = (
        np.floor(points[:, :2].clip(-MAX_CELL_COORDINATE, MAX_CELL_COORDINATE - 1)).astype(np.int64)
    ) >> level
    block_keys = compute_cell_keys(points, level + LOG2_BLOCK_SIZE)
    block_offsets = NEIGHBORHOOD_OFFSETS << (level + LOG2_BLOCK_SIZE)
    blocks = list(starmap(slice, pairwise(find_run_offsets(block_keys))))

    def process_block(block: slice) -> Floats:
        low, high = cells[block].min(axis=0) - margin, cells[block].max(axis=0) + margin + 1
        raster = np.full(high - low, np.inf, np.float32)
        for key in np.unique(
            compute_cell_keys(points[block.start, :2] + block_offsets, level + LOG2_BLOCK_SIZE)
        ):
            neighbor_block = slice(*np.searchsorted(block_keys, [key, key + 1]))
            i, j = (cells[neighbor_block] - low).T
            is_inside = (i >= 0) & (i < len(raster)) & (j >= 0) & (j < raster.shape[1])
            raster[i[is_inside], j[is_inside]] = points[neighbor_block, 2][is_inside].clip(
                -MAX_HEIGHT, MAX_HEIGHT
            )
        return function(raster, (cells[block] - low) @ (raster.shape[1], 1))

    return np.concatenate(map_blocks(process_block, blocks, total=len(blocks)) or [np.empty(0)])


def iter_openings(raster: Floats, radii: range) -> Iterator[Floats]:
    """Yield the opening of `raster` by a flat octagon, for consecutive `radii` in cells."""
    is_outside = _apply_octagon_filter(np.minimum, raster == np.inf, range(MAX_OVERHANG_IN_CELLS))
    eroded = _apply_octagon_filter(np.minimum, raster, range(radii.start))
    for radius in radii:
        center_heights = np.where(is_outside | (eroded == np.inf), -np.inf, eroded)
        yield _apply_octagon_filter(np.maximum, center_heights, range(radius))
        eroded = _apply_octagon_filter(np.minimum, eroded, range(radius, radius + 1))


def _apply_octagon_filter(ufunc: np.ufunc, raster: Floats, iterations: range) -> Floats:
    """Erode (`np.minimum`) or dilate (`np.maximum`) by an octagon.

    Even iterations use a 3 × 3 cross, and odd ones a 3 × 3 square. Shifting whole rows is several
    times faster than `ndimage` with those footprints.
    """
    for iteration in iterations:
        source, raster = raster, raster.copy()
        ufunc(raster[1:], source[:-1], out=raster[1:])
        ufunc(raster[:-1], source[1:], out=raster[:-1])
        source = raster.copy() if iteration % 2 else source
        ufunc(raster[:, 1:], source[:, :-1], out=raster[:, 1:])
        ufunc(raster[:, :-1], source[:, 1:], out=raster[:, :-1])
    return raster
