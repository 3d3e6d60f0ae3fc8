"""Evaluation of the DTM d (q = 2) on a grid: at every node, or in a narrow band around one level.

The grid is split recursively into tiles, which `octree_descent` solves in parallel. For a band, the
search is first restricted to small boxes of nodes, called subtiles. Since d is 1-Lipschitz, a box
with center c and half diagonal r can intersect the band |d − level| ≤ w only if

    |d(c) − level| ≤ r + w
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Grid
from dtmrecon.dtm.octree_descent import (
    PADDING_COORDINATE,
    REMAINING_MASS,
    SKIPPED,
    STATE_SIZE,
    UNSOLVED,
    descend_octree,
)
from dtmrecon.dtm.weighted_selection import round_up_to_padding
from dtmrecon.runtime.memory import get_memory_budget, require_memory
from dtmrecon.runtime.parallel import map_blocks

Result = TypeVar("Result")
DistanceFunction: TypeAlias = Callable[[Points], Floats]

# Nodes per axis of a tile, by dimension. A tile is one block of work, of a few milliseconds.
TILE_SIZES = {2: 256, 3: 32}
# Nodes per axis of the smallest octree box, by dimension. Its nodes fill whole SIMD vectors.
LEAF_BOX_SIZES = {2: 4, 3: 2}
# Nodes per axis of a subtile, which a narrow band evaluates or skips as a whole.
SUBTILE_SIZE = 8
# Memory per node of a band, including the cells and triangles that contouring makes from it.
BYTES_PER_BAND_NODE = 100


class NarrowBand(NamedTuple):
    """The grid nodes that can be corners of a cell that a level set crosses, and d at them."""

    node_indices: Indices  # flat C-order indices, ascending
    values: Floats


class GridEvaluationInput(NamedTuple):
    """The parts of a DTM that grid evaluation needs."""

    points: Points
    weights: Floats  # empty if every weight is 1
    mass: float  # k, in the unit of `weights`
    evaluate: DistanceFunction  # d at arbitrary positions, by k-d tree search


class _OctreeBox(NamedTuple):
    """A box of nodes, with the classification that it inherits from its parent."""

    corner: Indices  # the grid index of its first node
    candidates: Floats
    state: Floats
    subtile_corners: Indices | None  # the requested subtiles within it; None requests every node


def compute_band_half_width(grid: Grid) -> float:
    """Compute the largest |d − level| at a corner of a cell that the level set crosses.

    Since d is 1-Lipschitz, this is the cell's diagonal, with a margin for rounding.
    """
    return 1.001 * math.sqrt(len(grid.shape)) * grid.spacing


def require_dense_grid_memory(grid: Grid) -> None:
    """Raise an `InputError` if one float64 value per node exceeds the memory budget."""
    max_resolution = max(grid.shape) * (get_memory_budget() / (8 * grid.size)) ** (
        1 / len(grid.shape)
    )
    shape_text = " × ".join(map(str, grid.shape))
    require_memory(
        8 * grid.size, f"a grid of {shape_text}", f"use a resolution under {int(max_resolution)}"
    )


def evaluate_dense_grid(measure: GridEvaluationInput, grid: Grid) -> Floats:
    """Evaluate d at every node of `grid`, as an array of shape `grid.shape`."""
    require_dense_grid_memory(grid)
    values = np.empty(grid.shape)

    def store_tile(corner: Indices, tile_values: Floats) -> None:
        values[tuple(map(slice, corner, corner + tile_values.shape))] = tile_values

    _map_tiles(store_tile, measure, grid, None)
    return values


def extract_narrow_band(values: Floats, grid: Grid, level: float) -> NarrowBand:
    """Extract the band around `level` from dense `values`, whose nodes have `grid`'s spacing."""
    half_width = compute_band_half_width(grid)
    node_indices = np.flatnonzero((values >= level - half_width) & (values <= level + half_width))
    return NarrowBand(node_indices, values.ravel()[node_indices])


def evaluate_narrow_band(measure: GridEvaluationInput, grid: Grid, level: float) -> NarrowBand:
    """Evaluate d in the band around `level`, without allocating the dense grid."""

    def extract_tile_band(corner: Indices, tile_values: Floats) -> NarrowBand:
        local_indices, values = extract_narrow_band(tile_values, grid, level)
        offsets = np.unravel_index(local_indices, tile_values.shape)
        return NarrowBand(
            np.ravel_multi_index(tuple(map(np.add, offsets, corner)), grid.shape), values
        )

    bands = _map_tiles(
        extract_tile_band, measure, grid, _find_band_subtiles(measure.evaluate, grid, level)
    )
    node_indices = np.concatenate([np.empty(0, int), *(indices for indices, _ in bands)])
    values = np.concatenate([np.empty(0), *(values for _, values in bands)])
    order = np.argsort(node_indices, kind="stable")
    return NarrowBand(node_indices[order], values[order])


def _find_band_subtiles(evaluate: DistanceFunction, grid: Grid, level: float) -> Indices:
    """Find the first node of each subtile that can intersect the band, by recursive subdivision."""
    dimension = len(grid.shape)
    corners, size = np.zeros((1, dimension), int), _compute_root_size(grid)
    while size > SUBTILE_SIZE:
        size //= 2
        corners = (corners[:, None] + size * _list_octants(dimension)).reshape(-1, dimension)
        corners = corners[(corners < grid.shape).all(axis=1)]
        half_extent = 0.5 * (size - 1) * grid.spacing
        values = evaluate(np.array(grid.origin) + grid.spacing * corners + half_extent)
        corners = corners[
            np.abs(values - level)
            <= half_extent * math.sqrt(dimension) + compute_band_half_width(grid)
        ]
        # The remaining boxes give a low estimate of the band's size, to fail long before it exists.
        byte_count = (
            BYTES_PER_BAND_NODE
            * len(corners)
            * size ** (dimension - 1)
            * min(1.0, level / (4 * half_extent))
        )
        max_resolution = max(grid.shape) * math.sqrt(get_memory_budget() / max(4 * byte_count, 1))
        require_memory(
            byte_count, "the surface on this grid", f"use a resolution under {int(max_resolution)}"
        )
    return corners


def _map_tiles(
    function: Callable[[Indices, Floats], Result],
    measure: GridEvaluationInput,
    grid: Grid,
    subtile_corners: Indices | None,
) -> list[Result]:
    """Call `function(corner, values)` on each tile that contains a requested subtile.

    Values outside the requested subtiles may be NaN. None requests every node.
    """
    dimension = len(grid.shape)
    if dimension not in TILE_SIZES or dimension != measure.points.shape[1]:
        raise InputError(
            "the grid and the points must be both 2D or both 3D, "
            f"not {dimension}D and {measure.points.shape[1]}D"
        )
    tile_size = TILE_SIZES[dimension]
    box_shapes = _make_box_shapes(
        [tile_size >> n for n in range((tile_size // LEAF_BOX_SIZES[dimension]).bit_length())],
        dimension,
    )
    subtile_level = (tile_size // SUBTILE_SIZE).bit_length() - 1

    def solve_tile(tile: _OctreeBox) -> Result:
        request_mask = np.full(
            box_shapes[0] // box_shapes[subtile_level], tile.subtile_corners is None
        )
        if tile.subtile_corners is not None:
            subtile_indices = _pad_to_3d((tile.subtile_corners - tile.corner) // SUBTILE_SIZE, 0)
            request_mask[tuple(subtile_indices.T)] = True
        shape = np.minimum(tile_size, np.array(grid.shape) - tile.corner)
        squared_values = np.full(_pad_to_3d(shape, 1), SKIPPED)
        _descend_box(tile, box_shapes, request_mask, subtile_level, squared_values)
        return function(
            tile.corner, _finalize_tile(squared_values.reshape(shape), tile.corner, grid, measure)
        )

    if subtile_corners is None:
        tile_count = math.prod(-(-node_count // tile_size) for node_count in grid.shape)
    else:
        tile_count = len(np.unique(subtile_corners // tile_size, axis=0))
    tiles = (
        _iterate_tiles(
            _make_root_box(measure, grid, subtile_corners), _compute_root_size(grid), grid
        )
        if tile_count
        else ()
    )
    return map_blocks(solve_tile, tiles, total=tile_count, label="distance field")


def _make_root_box(
    measure: GridEvaluationInput, grid: Grid, subtile_corners: Indices | None
) -> _OctreeBox:
    """Make the box of the whole grid, with every point as a candidate, in cell coordinates."""
    dimension = len(grid.shape)
    point_count = len(measure.points)
    candidates = np.zeros((4, round_up_to_padding(point_count)))
    candidates[0, point_count:] = PADDING_COORDINATE
    candidates[3 - dimension : 3, :point_count] = ((measure.points - grid.origin) / grid.spacing).T
    candidates[3, :point_count] = measure.weights if measure.weights.size else 1.0
    state = np.zeros(STATE_SIZE)
    state[REMAINING_MASS] = measure.mass
    return _OctreeBox(np.zeros(dimension, int), candidates, state, subtile_corners)


def _iterate_tiles(box: _OctreeBox, size: int, grid: Grid) -> Iterator[_OctreeBox]:
    """Yield the requested tiles of a box with `size` nodes per axis, classifying at each level."""
    dimension = len(grid.shape)
    if size == TILE_SIZES[dimension]:
        yield box
        return
    unused = np.empty((0, 0, 0))
    candidates, state = _descend_box(
        box, _make_box_shapes([size], dimension), unused > 0, 0, unused
    )
    candidates, child_size = np.ascontiguousarray(candidates), size // 2
    for corner in box.corner + child_size * _list_octants(dimension):
        subtiles = box.subtile_corners
        if subtiles is not None:
            subtiles = subtiles[
                ((subtiles >= corner) & (subtiles < corner + child_size)).all(axis=1)
            ]
        if (corner < grid.shape).all() and (subtiles is None or len(subtiles)):
            child = _OctreeBox(corner, candidates, state, subtiles)
            yield from _iterate_tiles(child, child_size, grid)


def _descend_box(
    box: _OctreeBox, box_shapes: Indices, request_mask: Mask, request_level: int, output: Floats
) -> tuple[Floats, Floats]:
    corner = _pad_to_3d(box.corner, 0)
    return descend_octree(
        box.candidates, box.state, corner, box_shapes, request_mask, request_level, output
    )


def _finalize_tile(
    squared_values: Floats, corner: Indices, grid: Grid, measure: GridEvaluationInput
) -> Floats:
    """Convert d² in cells to d in the points' unit, and search for the UNSOLVED nodes."""
    is_unsolved = squared_values == UNSOLVED
    values = grid.spacing * np.sqrt(np.abs(squared_values))
    if is_unsolved.any():
        values[is_unsolved] = measure.evaluate(
            grid.origin + grid.spacing * (corner + np.argwhere(is_unsolved))
        )
    return values


def _compute_root_size(grid: Grid) -> int:
    """Return the smallest power of two that covers every axis of `grid`, and at least one tile."""
    return max(1 << (max(grid.shape) - 1).bit_length(), TILE_SIZES.get(len(grid.shape), 1))


def _list_octants(dimension: int) -> Indices:
    return np.array(list(itertools.product((0, 1), repeat=dimension)))


def _make_box_shapes(sizes: list[int], dimension: int) -> Indices:
    return _pad_to_3d(np.outer(sizes, np.ones(dimension, int)), 1)


def _pad_to_3d(indices: Indices, fill_value: int) -> Indices:
    """Prepend an axis to 2D indices or shapes: a 2D grid is solved as a 3D grid one node thick."""
    if indices.shape[-1] == 3:
        return indices
    return np.insert(indices, 0, fill_value, axis=-1)
