"""Persistent homology of the sublevel sets of values on a 2D or 3D grid, with coefficients mod 2.

The filtration is the lower-star filtration of the cubical complex: for node values f, a cell σ has

    f(σ) = max {f(v) : v is a node of σ}

A discrete gradient pairs nearly every cell with a face or a coface that enters with the same node,
and the unpaired cells are critical. Components and cavities are paired by union-find along gradient
paths. Only loops need a boundary matrix reduction, over the few critical cells that remain.

The cell with ID 8 * node + axes has its lowest corner at the flat index `node`, and extends along
the axes whose bits are set in `axes`.

References
----------
Guillou, Vidal and Tierny, "Discrete Morse Sandwich: Fast Computation of Persistence Diagrams for
Scalar Data", 2023.
"""

from __future__ import annotations

import heapq
import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dtmrecon.core.arrays import Floats, Indices
from dtmrecon.core.errors import InputError
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.runtime.memory import require_memory
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.union_find import find_root

# Codes in `gradient`, one per cell. A code below ABSENT is the direction of the cell's partner:
# 2 * axis, plus 1 if it is negative. RESOLVED is a critical cell that union-find has paired.
ABSENT, CRITICAL, RESOLVED = 6, 7, 8
# The `axes` of a 3D cell.
CUBE_AXES = 7
# The dimension of a cell, by its `axes`.
CELL_DIMENSIONS = np.array([axes.bit_count() for axes in range(8)])
# The 27 cells of a node's star, as bits 9 i + 3 j + k of a mask. The node itself is (1, 1, 1).
STAR_OFFSETS = np.array(list(itertools.product((-1, 0, 1), repeat=3)))
STAR_STRIDES = (9, 3, 1)
# For each axis, the mask of the star's cells that do not extend along it.
STAR_PLANES = tuple(int((1 << np.flatnonzero(offsets == 0)).sum()) for offsets in STAR_OFFSETS.T)
# A heap key packs a cell's rank and its ID into 64 bits, which limits the grid's size.
CELL_ID_BITS = 31
MAX_NODE_COUNT = 1 << (CELL_ID_BITS - 3)
BYTES_PER_NODE = 48
NODES_PER_BLOCK = 1 << 19


@dataclass(frozen=True, eq=False)
class PersistenceDiagram:
    """The features of a filtration. Each is present at the levels in [birth, death).

    Attributes
    ----------
    dimensions : ndarray of shape (feature_count,)
        The homology dimension: 0 for a component, 1 for a loop, 2 for a cavity, and so on.
    births, deaths : ndarray of shape (feature_count,)
        Levels of the filtration. The death of the one essential component is infinite.
    dimension_count : int
        The number of homology dimensions that were computed; on a grid, the number of axes.
    """

    dimensions: Indices
    births: Floats
    deaths: Floats
    dimension_count: int

    @property
    def lifetimes(self) -> Floats:
        """The persistence of each feature, `deaths - births`."""
        return self.deaths - self.births

    def betti(self, levels: ArrayLike) -> Indices:
        """Count the features that are present at each level.

        Parameters
        ----------
        levels : float or array_like
            Levels of the filtration.

        Returns
        -------
        betti_numbers : ndarray of shape (*levels.shape, dimension_count)
            The number of features of each homology dimension.
        """

        def count_events(values: Floats, dimension: int) -> Indices:
            sorted_values = np.sort(values[self.dimensions == dimension])
            return np.searchsorted(
                sorted_values, np.asarray(levels, dtype=np.float64), side="right"
            )

        counts = [
            count_events(self.births, dimension) - count_events(self.deaths, dimension)
            for dimension in range(self.dimension_count)
        ]
        return np.stack(counts, axis=-1)

    def compute_critical_values(self) -> Floats:
        """Return the distinct finite births and deaths, in ascending order."""
        return np.union1d(self.births, self.deaths[np.isfinite(self.deaths)])

    def select(self, selection: ArrayLike) -> PersistenceDiagram:
        """Return the diagram of the features that a mask or an array of indices selects."""
        index = np.asarray(selection)
        return PersistenceDiagram(
            self.dimensions[index], self.births[index], self.deaths[index], self.dimension_count
        )


def build_sorted_diagram(
    dimensions: Indices, births: Floats, deaths: Floats, dimension_count: int
) -> PersistenceDiagram:
    """Build a diagram of the features with a positive lifetime, by dimension, birth and death."""
    indices = np.flatnonzero(births < deaths)
    indices = indices[np.lexsort((deaths[indices], births[indices], dimensions[indices]))]
    return PersistenceDiagram(dimensions, births, deaths, dimension_count).select(indices)


def validate_persistence_grid_size(shape: tuple[int, ...]) -> None:
    """Raise an `InputError` if a grid is too large for `persistence`, before its values exist."""
    node_count = math.prod(size + 2 for size in (*shape, 1)[:3])
    subject, hint = f"a grid of {' × '.join(map(str, shape))}", "use a lower resolution"
    if node_count > MAX_NODE_COUNT:
        raise InputError(f"{subject} exceeds topology's limit of {MAX_NODE_COUNT:,} nodes; {hint}")
    require_memory(BYTES_PER_NODE * node_count, f"the topology of {subject}", hint)


def persistence(values: ArrayLike) -> PersistenceDiagram:
    """Compute the persistence diagram of the sublevel sets {values ≤ level} of a grid.

    Parameters
    ----------
    values : array_like of shape (nx, ny) or (nx, ny, nz)
        Finite values at the nodes of a regular grid, such as the result of `DTM.on_grid`.

    Returns
    -------
    diagram : PersistenceDiagram
        The features with a positive lifetime, sorted by dimension and then by birth. Births and
        deaths are entries of `values`, apart from one infinite death.

    Raises
    ------
    InputError
        If `values` is empty, not finite or not 2D or 3D, or exceeds the size or memory limit.

    See Also
    --------
    dtm_rips : A diagram from points in any dimension, with no grid.

    Notes
    -----
    A cell of the cubical complex enters at the largest value among its nodes, so diagonal neighbors
    are not connected. The result equals that of GUDHI's `CubicalComplex(vertices=values)` with
    coefficients mod 2. The algorithm follows [1]_.

    References
    ----------
    .. [1] Guillou, Vidal and Tierny, "Discrete Morse Sandwich: Fast Computation of Persistence
           Diagrams for Scalar Data", 2023.

    Examples
    --------
    >>> from dtmrecon import persistence
    >>> diagram = persistence([[1, 1, 1], [1, 5, 1], [1, 1, 1]])
    >>> diagram.dimensions.tolist(), diagram.births.tolist(), diagram.deaths.tolist()
    ([0, 1], [1.0, 1.0], [inf, 5.0])
    >>> diagram.betti(3).tolist()
    [1, 1]
    """
    field = np.asarray(values, dtype=np.float64)
    if field.ndim not in (2, 3) or not field.size or not np.isfinite(field).all():
        raise InputError(
            f"values must be a finite, non-empty 2D or 3D array; its shape is {field.shape}"
        )
    validate_persistence_grid_size(field.shape)
    order = np.argsort(field, axis=None)
    ranks, strides = _compute_padded_ranks(order, (*field.shape, 1)[:3])
    gradient = _compute_discrete_gradient(ranks, strides)
    nodes, edges, squares, cubes = _list_critical_cells(gradient, ranks, strides)

    component_pairs = _pair_extrema(gradient, strides, edges, nodes, 0)
    cavity_pairs = _pair_extrema(
        gradient, strides, squares[::-1].copy(), cubes[::-1].copy(), CUBE_AXES
    )[:, ::-1]
    gradient[component_pairs[:, 1]] = gradient[cavity_pairs[:, 0]] = RESOLVED
    loop_pairs = _pair_loops(gradient, ranks, strides, squares[gradient[squares] == CRITICAL])

    # The first pair stands for the essential component, which is born at the lowest node.
    pairs = np.concatenate([[[nodes[0], nodes[0]]], component_pairs, loop_pairs, cavity_pairs])
    births, deaths = field.reshape(-1)[order[_compute_cell_ranks(pairs, ranks, strides)]].T
    deaths[0] = np.inf
    return build_sorted_diagram(CELL_DIMENSIONS[pairs[:, 0] & 7], births, deaths, field.ndim)


def _compute_padded_ranks(order: Indices, shape: tuple[int, ...]) -> tuple[Indices, Indices]:
    """Return each node's index in `order` as a flattened padded grid, and that grid's strides.

    The padding nodes have the rank MAX_NODE_COUNT, and never enter the filtration.
    """
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order), dtype=np.int32)
    padded = np.pad(ranks.reshape(shape), 1, constant_values=MAX_NODE_COUNT)
    return padded.reshape(-1), np.array(padded.strides) // padded.itemsize


def _compute_discrete_gradient(ranks: Indices, strides: Indices) -> Indices:
    gradient = np.full(8 * len(ranks), ABSENT, np.uint8)
    node_offsets = STAR_OFFSETS @ strides
    cell_offsets = 8 * (np.minimum(STAR_OFFSETS, 0) @ strides) + np.abs(STAR_OFFSETS) @ (1, 2, 4)
    map_rows(
        lambda block: _match_lower_stars(
            ranks, block.start, block.stop, node_offsets, cell_offsets, gradient
        ),
        len(ranks),
        block_size=NODES_PER_BLOCK,
        label="topology",
    )
    return gradient


def _list_critical_cells(gradient: Indices, ranks: Indices, strides: Indices) -> list[Indices]:
    """List the critical cells of each dimension from 0 to 3, in filtration order."""
    cells = np.flatnonzero(gradient == CRITICAL)
    cells = cells[np.argsort(_compute_cell_ranks(cells, ranks, strides), kind="stable")]
    return [cells[CELL_DIMENSIONS[cells & 7] == dimension] for dimension in range(4)]


def _compute_cell_ranks(cells: Indices, ranks: Indices, strides: Indices) -> Indices:
    """Compute the highest rank among each cell's nodes."""
    corner_offsets = (np.arange(8)[:, None] >> np.arange(3) & 1) @ strides
    return np.max([ranks[(cells >> 3) + corner_offsets[cells & axes]] for axes in range(8)], axis=0)


@kernel
def _match_lower_stars(
    ranks: Indices,
    start: int,
    stop: int,
    node_offsets: Indices,
    cell_offsets: Indices,
    gradient: Indices,
) -> None:
    """Pair the cells of each node's lower star, along one direction after another.

    A sequence of such matchings is acyclic, so it is a discrete gradient.
    """
    for node in range(start, stop):
        if ranks[node] == MAX_NODE_COUNT:
            continue
        unpaired = 0
        for bit in range(27):
            unpaired |= int(ranks[node + node_offsets[bit]] <= ranks[node]) << bit
        for axis in range(3):  # a cell is in the lower star only if all its other nodes are lower
            plane = unpaired & STAR_PLANES[axis]
            unpaired &= plane | plane << STAR_STRIDES[axis] | plane >> STAR_STRIDES[axis]
        for axis in range(3):
            stride = STAR_STRIDES[axis]
            faces = unpaired & STAR_PLANES[axis] & unpaired >> stride
            _set_codes(gradient, node, cell_offsets, faces, 2 * axis)
            _set_codes(gradient, node, cell_offsets, faces << stride, 2 * axis + 1)
            unpaired ^= faces | faces << stride
            faces = unpaired & STAR_PLANES[axis] & unpaired << stride
            _set_codes(gradient, node, cell_offsets, faces, 2 * axis + 1)
            _set_codes(gradient, node, cell_offsets, faces >> stride, 2 * axis)
            unpaired ^= faces | faces >> stride
        _set_codes(gradient, node, cell_offsets, unpaired, CRITICAL)


@kernel_helper
def _set_codes(gradient: Indices, node: int, cell_offsets: Indices, mask: int, code: int) -> None:
    """Assign `code` to the cells of `node`'s star whose bits are set in `mask`."""
    bit = 0
    while mask:
        if mask & 1:
            gradient[8 * node + cell_offsets[bit]] = code
        mask >>= 1
        bit += 1


@kernel
def _pair_extrema(
    gradient: Indices, strides: Indices, saddles: Indices, extrema: Indices, axes: int
) -> Indices:
    """Return the rows (extremum, saddle) of the elder rule. Both inputs are sorted eldest first.

    With `axes` 0, critical edges merge the basins of nodes. With CUBE_AXES, by duality, critical
    squares merge the basins of cubes, and the exterior of the grid is the eldest basin.
    """
    basins = np.zeros(len(gradient) // 8, np.int32)  # 0 is the exterior
    parents = np.arange(len(extrema) + 1)
    for index in range(len(extrema)):
        basins[extrema[index] >> 3] = index + 1
    pairs, count = np.empty((len(extrema), 2), np.int64), 0
    for saddle in saddles:
        stride = strides[((saddle & 7) ^ axes) >> 1]
        node = saddle >> 3
        first = find_root(parents, basins[_trace_gradient_path(gradient, strides, node, axes)])
        node += -stride if axes else stride
        second = find_root(parents, basins[_trace_gradient_path(gradient, strides, node, axes)])
        if first != second:
            parents[max(first, second)] = min(first, second)
            pairs[count, 0], pairs[count, 1] = extrema[max(first, second) - 1], saddle
            count += 1
    return pairs[:count]


@kernel_helper
def _trace_gradient_path(gradient: Indices, strides: Indices, node: int, axes: int) -> int:
    """Follow the gradient from a node or a cube to an unpaired one, and return its node index."""
    while gradient[8 * node + axes] < ABSENT:
        code = gradient[8 * node + axes]
        node += -strides[code >> 1] if code & 1 else strides[code >> 1]
    return node


@kernel
def _pair_loops(gradient: Indices, ranks: Indices, strides: Indices, squares: Indices) -> Indices:
    """Return the rows (edge, square): reduce each square's boundary until its pivot is unpaired.

    The boundary is a heap of edges, in which duplicates cancel mod 2. The reduced boundary is
    stored in `reduced_keys`, to be added to any later boundary that reaches the same pivot.
    """
    pairs = np.empty((len(squares), 2), np.int64)
    square_by_pivot = np.full(len(gradient) // 8 * 3, -1, np.int32)
    offsets = np.zeros(len(squares) + 1, np.int64)
    reduced_keys, heap = [np.int64(0)][:0], [np.int64(0)][:0]  # empty lists that Numba can type
    for index in range(len(squares)):
        _push_boundary_edges(heap, gradient, ranks, strides, squares[index], -1)
        pivot = -1
        while heap:
            key = heapq.heappop(heap)
            if heap and heap[0] == key:
                heapq.heappop(heap)
                continue
            edge = int(-key & (1 << CELL_ID_BITS) - 1)
            code, slot = gradient[edge], 3 * (edge >> 3) + ((edge & 7) >> 1)
            if pivot >= 0:
                reduced_keys.append(key)
            elif code < ABSENT:
                square = edge + (1 << (code >> 1)) - 8 * strides[code >> 1] * (code & 1)
                _push_boundary_edges(heap, gradient, ranks, strides, square, edge)
            elif square_by_pivot[slot] >= 0:
                for i in range(offsets[square_by_pivot[slot]], offsets[square_by_pivot[slot] + 1]):
                    heapq.heappush(heap, reduced_keys[i])
            else:
                pivot, square_by_pivot[slot] = edge, index
        pairs[index, 0], pairs[index, 1], offsets[index + 1] = (
            pivot,
            squares[index],
            len(reduced_keys),
        )
    return pairs


@kernel
def _push_boundary_edges(
    heap: list[np.int64],
    gradient: Indices,
    ranks: Indices,
    strides: Indices,
    square: int,
    excluded_edge: int,
) -> None:
    """Push a square's edges, keyed to pop by descending rank, with critical edges last among ties.

    An edge that is paired with a node can never create a loop, and is omitted.
    """
    for direction in range(6):
        axis = direction >> 1
        if not square >> axis & 1:
            continue
        edge = square - (1 << axis) + 8 * strides[axis] * (direction & 1)
        code, edge_axis, node = gradient[edge], (edge & 7) >> 1, edge >> 3
        if edge != excluded_edge and code != RESOLVED and code >> 1 != edge_axis:
            rank = np.int64(max(ranks[node], ranks[node + strides[edge_axis]]))
            heapq.heappush(heap, -((2 * rank + (code < ABSENT)) << CELL_ID_BITS | edge))
