"""Exact evaluation of the squared DTM (q = 2) on a box of grid nodes, with no search per node.

Adjacent nodes share nearly all of their neighbors. The algorithm descends an octree of boxes, and
each box classifies the candidate points that it inherits from its parent.

For any reference point b, the key |x − p|² − |x − b|² ranks the candidates p by their distance to
a node x, and is linear in x. Over a box with center c and half extents h, it lies within

    |c − p|² ± 2 Σₐ hₐ |pₐ − bₐ|

up to a constant that is common to all p, where a runs over the axes. From these intervals:

- A candidate that is a neighbor of no node in the box is discarded.
- A candidate that is a neighbor of every node is absorbed into moments. With the absorbed weights
  wᵢ, their total M, their centroid g and their scatter S = Σ wᵢ |pᵢ − g|², the absorbed points
  contribute Σ wᵢ |x − pᵢ|² = S + M |x − g|² at every node.
- The others stay undecided. At a leaf, `weighted_selection` selects among them, for LANE_COUNT
  nodes at a time.

Coordinates are in cells, so node (i, j, k) is at position (i, j, k). A `box` has the rows c and h.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask
from dtmrecon.dtm.weighted_selection import (
    BRACKET_MASS_TOLERANCE,
    PADDING_MULTIPLE,
    SELECTION_ROW_COUNT,
    accumulate_smallest_keys,
    find_mass_bracket,
    find_minimum,
    list_overlapping_intervals,
    round_up_to_padding,
    sum_mass_below,
)
from dtmrecon.runtime.borrowing import borrow
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.simd import LANE_COUNT, compute_lane_squared_distances
from dtmrecon.spatial.vector3 import Vector, dot, get_vector, scale_vector, subtract_vectors

# Rows of a candidate table, which has one column per point.
X, Y, Z, WEIGHT = range(4)
# The x coordinate of the padding points of a candidate table. Its square is still finite.
PADDING_COORDINATE = 1e100
# Offsets in a box's state: the mass still to select, then M, the three coordinates of g, and S.
REMAINING_MASS, ABSORBED_MASS, CENTROID, SCATTER, STATE_SIZE = 0, 1, 2, 5, 6

# A long candidate list is first subsampled to about this many candidates per unit of remaining
# mass, with at most this stride.
SUBSAMPLE_SIZE_PER_MASS, MAX_SUBSAMPLE_STRIDE = 60, 32
# A box becomes a leaf once it has at most this many nodes and undecided candidates.
MAX_LEAF_NODE_COUNT, MAX_LEAF_CANDIDATE_COUNT = 64, 40
# The row of a leaf's node table, after X, Y and Z, for the weighted sums of squared distances.
TOTAL = 3
# The cost of one k-d tree search, in units of classifying one candidate: fixed and per neighbor.
SEARCH_COST, SEARCH_COST_PER_NEIGHBOR = 300.0, 12.0
# Output values for the nodes that are left to a k-d tree search, and for those not requested.
UNSOLVED, SKIPPED = -1.0, np.nan


@kernel
def descend_octree(
    candidates: Floats,
    state: Floats,
    corner: Indices,
    box_shapes: Indices,
    request_mask: Mask,
    request_level: int,
    output: Floats,
) -> tuple[Floats, Floats]:
    """Fill `output` with d² at the nodes of a box, by a depth-first descent.

    Parameters
    ----------
    candidates : shape (4, padded_count), the undecided candidates of the parent box
    state : shape (STATE_SIZE,), the state of the parent box
    corner : shape (3,), the grid index of the box's first node
    box_shapes : shape (level_count, 3), the node counts of a box at each level
        With a single level, the box is only classified, and `output` is not used.
    request_mask : one entry per box at `request_level`; where it is False, `output` is unchanged
    output : receives d² in squared cells, or UNSOLVED where a k-d tree search is cheaper

    Returns
    -------
    candidates, state : those of the box itself, to pass to its children
    """
    level_count, count = len(box_shapes), candidates.shape[1]
    mass = state[REMAINING_MASS] + state[ABSORBED_MASS]
    # Per level: the state, the box's offset from `corner`, its columns in `stack`, and its octant.
    states, offsets = np.empty((level_count, STATE_SIZE)), np.zeros((level_count, 3), np.int64)
    starts, octants = np.zeros(level_count + 1, np.int64), np.zeros(level_count, np.int64)
    stack = np.empty((4, (level_count + 1) * (count + PADDING_MULTIPLE)))
    key_bounds, indices = np.empty((2, count)), np.empty(count, np.uint32)
    box, span_factors = np.empty((2, 3)), np.zeros((level_count, 1))
    search_cost = SEARCH_COST + SEARCH_COST_PER_NEIGHBOR * mass
    keys, leaf_nodes = np.empty(LANE_COUNT * count), np.empty((TOTAL + 1, MAX_LEAF_NODE_COUNT))
    selection_state = np.empty((SELECTION_ROW_COUNT, LANE_COUNT))

    level = 0
    while level >= 0:
        offset, shape = offsets[level], box_shapes[level]
        should_descend = _is_requested(
            offset, level, box_shapes, request_mask, request_level, output
        )
        if should_descend:
            for axis in range(3):
                box[1, axis] = 0.5 * (shape[axis] - 1)
                box[0, axis] = corner[axis] + offset[axis] + box[1, axis]
            for entry in range(STATE_SIZE):
                states[level, entry] = states[level - 1, entry] if level else state[entry]
            source = stack if level else candidates
            start, stop = (starts[level - 1], starts[level]) if level else (0, count)
            undecided_count = _classify_candidates(
                source, start, stop, stack, starts[level],
                states[level], box, key_bounds, indices, span_factors[level],
            )  # fmt: skip
            starts[level + 1] = starts[level] + round_up_to_padding(undecided_count)
            node_count = shape[0] * shape[1] * shape[2]
            if level_count == 1:
                break
            if undecided_count > search_cost * (
                node_count if node_count > MAX_LEAF_NODE_COUNT else LANE_COUNT
            ):
                _mark_unsolved(offset, shape, output)
                should_descend = False
            elif level == level_count - 1 or (
                node_count <= MAX_LEAF_NODE_COUNT and undecided_count <= MAX_LEAF_CANDIDATE_COUNT
            ):
                _solve_leaf(
                    stack, starts[level], undecided_count, states[level], box, shape,
                    keys, leaf_nodes, selection_state,
                )  # fmt: skip
                _store_leaf(leaf_nodes[TOTAL], mass, offset, shape, output)
                should_descend = False
        if should_descend:
            level += 1
            octants[level] = 0
        else:  # continue with the next sibling; a 2D box has only four children
            while level > 0 and octants[level] == (7 if box_shapes[0, 0] > 1 else 3):
                level -= 1
            if level == 0:
                break
            octants[level] += 1
        for axis in range(3):
            bit = (octants[level] >> (2 - axis)) & 1
            offsets[level, axis] = offsets[level - 1, axis] + bit * box_shapes[level, axis]
    return stack[:, : starts[1]], states[0]


@kernel_helper
def _is_requested(
    offset: Indices,
    level: int,
    box_shapes: Indices,
    request_mask: Mask,
    request_level: int,
    output: Floats,
) -> bool:
    """Test whether a box overlaps both `output` and a True entry of `request_mask`."""
    if level == 0:
        return True
    if offset[0] >= output.shape[0] or offset[1] >= output.shape[1] or offset[2] >= output.shape[2]:
        return False
    if level > request_level:
        return True
    unit, shape = box_shapes[request_level], box_shapes[level]
    for i in range(offset[0] // unit[0], (offset[0] + shape[0]) // unit[0]):
        for j in range(offset[1] // unit[1], (offset[1] + shape[1]) // unit[1]):
            for k in range(offset[2] // unit[2], (offset[2] + shape[2]) // unit[2]):
                if request_mask[i, j, k]:
                    return True
    return False


@kernel_helper
def _classify_candidates(
    source: Floats,
    start: int,
    stop: int,
    target: Floats,
    target_start: int,
    state: Floats,
    box: Floats,
    key_bounds: Floats,
    indices: Indices,
    span_factor: Floats,
) -> int:
    """Classify the candidates source[:, start:stop] over `box`, and return the undecided count.

    Absorbed candidates update `state`, and undecided ones are copied to `target` from column
    `target_start` on. `key_bounds` and `indices` are scratch space.
    """
    source, target, state, box = borrow(source), borrow(target), borrow(state), borrow(box)
    key_bounds, indices, span_factor = borrow(key_bounds), borrow(indices), borrow(span_factor)
    if start == stop or state[REMAINING_MASS] <= 0:
        return 0
    mass, count, absorb_bound = state[REMAINING_MASS], stop - start, -np.inf
    weights, lower, upper = source[WEIGHT, start:stop], key_bounds[0, :count], key_bounds[1, :count]
    stride = min(int(count / (SUBSAMPLE_SIZE_PER_MASS * (mass + 1))), MAX_SUBSAMPLE_STRIDE)
    if stride > 1:
        # A subsample gives a loose discard bound, and the few candidates below it a tight one.
        for slot in range(count // stride):
            indices[slot] = stride * slot
        target_stop = target_start + round_up_to_padding(
            _copy_candidates(source, start, indices[: count // stride], target, target_start)
        )
        b, discard_bound = _find_discard_bound(
            target, target_start, target_stop, box, mass, key_bounds, span_factor
        )
        _compute_key_bounds(source, start, b, box, lower, upper)
        subset = indices[
            : list_overlapping_intervals(upper, -np.inf, upper, discard_bound, indices)
        ]
        target_stop = target_start + round_up_to_padding(
            _copy_candidates(source, start, subset, target, target_start)
        )
        subset_upper = target[Y, target_start:target_stop]  # only the copy's weights are needed
        for slot in range(len(subset_upper)):
            subset_upper[slot] = (
                upper[subset[slot]] if slot < len(subset) else PADDING_COORDINATE**2
            )
        min_upper = find_minimum(subset_upper)
        span = (discard_bound - min_upper) / stride
        discard_bound = min(
            find_mass_bracket(
                subset_upper, target[WEIGHT, target_start:target_stop], mass, min_upper, span, True
            )[1],
            discard_bound,
        )
    else:
        discard_bound, min_upper = (
            _find_discard_bound(source, start, stop, box, mass, key_bounds, span_factor)[1],
            find_minimum(upper),
        )
        if sum_mass_below(lower, weights, min_upper) < (1 - BRACKET_MASS_TOLERANCE) * mass - 1:
            # The candidates with lower < absorb_bound weigh less than `mass`. So at every node, a
            # candidate with upper < absorb_bound is selected with its full weight.
            absorb_bound = find_mass_bracket(
                lower, weights, mass, min_upper, (discard_bound - min_upper) / 2, False
            )[0]
            absorbed_count = list_overlapping_intervals(
                upper, -np.inf, upper, absorb_bound, indices
            )
            _absorb_candidates(source, start, indices[:absorbed_count], state)
    undecided_count = list_overlapping_intervals(upper, absorb_bound, lower, discard_bound, indices)
    return _copy_candidates(source, start, indices[:undecided_count], target, target_start)


@kernel_helper
def _find_discard_bound(
    table: Floats,
    start: int,
    stop: int,
    box: Floats,
    mass: float,
    key_bounds: Floats,
    span_factor: Floats,
) -> tuple[Vector, float]:
    """Choose the reference point b and fill `key_bounds`. Return b and the discard bound.

    The candidates whose upper bound is below the discard bound weigh at least `mass`, so one whose
    lower bound reaches it is never selected. `span_factor[0]` carries the ratio of the actual to
    the predicted span from one box of a level to the next, to improve the initial bracket.
    """
    weights, lower, upper = (
        table[WEIGHT, start:stop],
        key_bounds[0, : stop - start],
        key_bounds[1, : stop - start],
    )
    b, span_per_mass = _choose_reference_point(table, start, stop, box, lower)
    _compute_key_bounds(table, start, b, box, lower, upper)
    min_upper, predicted_span = find_minimum(upper), span_per_mass * mass
    bound = find_mass_bracket(
        upper, weights, mass, min_upper, predicted_span * (span_factor[0] or 1.0), True
    )[1]
    span_factor[0] = (bound - min_upper) / predicted_span if bound < PADDING_COORDINATE else 0.0
    return b, bound


@kernel_helper
def _copy_candidates(
    source: Floats, start: int, indices: Indices, target: Floats, target_start: int
) -> int:
    """Copy the columns `start + indices` of `source`, pad the copy, and return `len(indices)`."""
    for row in range(4):
        source_row, target_row = source[row, start:], target[row, target_start:]
        for slot in range(np.uint64(len(indices))):
            target_row[slot] = source_row[indices[slot]]
        for slot in range(len(indices), round_up_to_padding(len(indices))):
            target_row[slot] = PADDING_COORDINATE if row == X else 0.0
    return len(indices)


@kernel_helper
def _choose_reference_point(
    table: Floats, start: int, stop: int, box: Floats, squared_distances: Floats
) -> tuple[Vector, float]:
    """Return b, and an estimate of the increase in squared distance per unit of mass.

    b is the centroid of the candidates within the root mean square distance from the box's center.
    `squared_distances` is scratch space.
    """
    x, y, z = table[X, start:stop], table[Y, start:stop], table[Z, start:stop]
    weights, (cx, cy, cz), total, mass = (
        table[WEIGHT, start:stop], get_vector(box, 0), 0.0, 1e-300,
    )  # fmt: skip
    for i in range(np.uint64(len(x))):
        squared_distances[i] = square = (x[i] - cx) ** 2 + (y[i] - cy) ** 2 + (z[i] - cz) ** 2
        total, mass = total + weights[i] * square, mass + weights[i]
    mean_square = total / mass
    bx = by = bz = count = 0.0
    for i in range(np.uint64(len(x))):
        is_near = 1.0 if squared_distances[i] <= mean_square else 0.0
        bx, by, bz = bx + is_near * x[i], by + is_near * y[i], bz + is_near * z[i]
        count += is_near
    return (
        scale_vector(1 / max(count, 1.0), (bx, by, bz)),
        (mean_square + 4 * dot(get_vector(box, 1), get_vector(box, 1))) / mass,
    )


@kernel_helper
def _compute_key_bounds(
    table: Floats, start: int, b: Vector, box: Floats, lower: Floats, upper: Floats
) -> None:
    """Fill `lower` and `upper` with the interval of each candidate's key over `box`.

    Any b is valid. One among the nearest candidates gives much tighter intervals than the triangle
    inequality does.
    """
    x, y, z = table[X, start:], table[Y, start:], table[Z, start:]
    (cx, cy, cz), (sx, sy, sz) = (
        get_vector(box, 0),
        scale_vector(2.0, get_vector(box, 1)),
    )
    for i in range(np.uint64(len(lower))):
        px, py, pz = x[i], y[i], z[i]
        center_key = (px - cx) ** 2 + (py - cy) ** 2 + (pz - cz) ** 2
        half_width = sx * abs(px - b[0]) + sy * abs(py - b[1]) + sz * abs(pz - b[2])
        lower[i], upper[i] = center_key - half_width, center_key + half_width


@kernel_helper
def _absorb_candidates(table: Floats, start: int, indices: Indices, state: Floats) -> None:
    """Add the candidates `start + indices` to the moments in `state`.

    The sums are about the previous centroid, or else the first candidate, to avoid cancellation.
    """
    if len(indices) == 0:
        return
    x, y, z = table[X, start:], table[Y, start:], table[Z, start:]
    weights, previous_mass = table[WEIGHT, start:], state[ABSORBED_MASS]
    ox, oy, oz = state[CENTROID], state[CENTROID + 1], state[CENTROID + 2]
    if previous_mass == 0:
        ox, oy, oz = x[indices[0]], y[indices[0]], z[indices[0]]
    mass = sx = sy = sz = scatter = 0.0
    for slot in range(len(indices)):
        i = indices[slot]
        weight, dx, dy, dz = weights[i], x[i] - ox, y[i] - oy, z[i] - oz
        mass += weight
        sx, sy, sz = sx + weight * dx, sy + weight * dy, sz + weight * dz
        scatter += weight * (dx * dx + dy * dy + dz * dz)
    inverse_mass = 1 / (previous_mass + mass)
    state[REMAINING_MASS] -= mass
    state[ABSORBED_MASS] += mass
    state[CENTROID], state[CENTROID + 1] = ox + sx * inverse_mass, oy + sy * inverse_mass
    state[CENTROID + 2] = oz + sz * inverse_mass
    state[SCATTER] += max(scatter - (sx * sx + sy * sy + sz * sz) * inverse_mass, 0.0)


@kernel_helper
def _solve_leaf(
    stack: Floats,
    start: int,
    count: int,
    state: Floats,
    box: Floats,
    shape: Indices,
    keys: Floats,
    nodes: Floats,
    selection_state: Floats,
) -> None:
    """Set `nodes[TOTAL]` to each node's weighted sum of squared distances to its neighbors.

    The undecided candidates are the `count` columns of `stack` from `start` on.
    """
    stack, state, box, shape = borrow(stack), borrow(state), borrow(box), borrow(shape)
    keys, nodes, selection_state = borrow(keys), borrow(nodes), borrow(selection_state)
    centroid, node_count = (state[CENTROID], state[CENTROID + 1], state[CENTROID + 2]), 0
    corner = subtract_vectors(get_vector(box, 0), get_vector(box, 1))
    for i in range(shape[0]):
        for j in range(shape[1]):
            for k in range(shape[2]):
                position = corner[0] + i, corner[1] + j, corner[2] + k
                nodes[X, node_count], nodes[Y, node_count], nodes[Z, node_count] = position
                delta = subtract_vectors(position, centroid)
                nodes[TOTAL, node_count] = state[SCATTER] + state[ABSORBED_MASS] * dot(delta, delta)
                node_count += 1
    weights = stack[WEIGHT, start : start + count]
    for first_node in range(
        0, node_count if count and state[REMAINING_MASS] > 0 else 0, LANE_COUNT
    ):
        for slot in range(count):
            point = stack[X, start + slot], stack[Y, start + slot], stack[Z, start + slot]
            compute_lane_squared_distances(
                nodes.ctypes.data, MAX_LEAF_NODE_COUNT, first_node, point,
                keys.ctypes.data, LANE_COUNT * slot,
            )  # fmt: skip
        accumulate_smallest_keys(
            keys, weights, state[REMAINING_MASS], selection_state, nodes[TOTAL, first_node:]
        )


@kernel_helper
def _store_leaf(
    totals: Floats, mass: float, offset: Indices, shape: Indices, output: Floats
) -> None:
    """Write `totals / mass` to the leaf's nodes that lie within `output`."""
    for i in range(min(shape[0], output.shape[0] - offset[0])):
        for j in range(min(shape[1], output.shape[1] - offset[1])):
            output_row, row_totals = (
                output[offset[0] + i, offset[1] + j, offset[2] :],
                totals[(i * shape[1] + j) * shape[2] :],
            )
            for k in range(min(shape[2], len(output_row))):
                output_row[k] = row_totals[k] / mass


@kernel_helper
def _mark_unsolved(offset: Indices, shape: Indices, output: Floats) -> None:
    for i in range(offset[0], min(offset[0] + shape[0], output.shape[0])):
        for j in range(offset[1], min(offset[1] + shape[1], output.shape[1])):
            for k in range(offset[2], min(offset[2] + shape[2], output.shape[2])):
                output[i, j, k] = UNSOLVED
