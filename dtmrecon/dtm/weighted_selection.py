"""Selection of the smallest values whose weights sum to a given mass, without sorting.

For values vᵢ with weights wᵢ, the mass below a bound t is

    M(t) = Σ wᵢ [vᵢ < t]

Evaluating M vectorizes to a fraction of a cycle per value. So bracketing the root of M(t) = m, for
a target mass m, with a few steps of regula falsi is much faster than quickselect. Arrays are padded
to a multiple of PADDING_MULTIPLE with very large values of weight 0.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices
from dtmrecon.runtime.jit import kernel_helper
from dtmrecon.spatial.simd import (
    BITS_PER_WORD,
    LANE_COUNT,
    compute_column_statistics,
    count_trailing_zeros,
    mask_lanes_below,
    sum_column_weights,
)

# Auto-vectorized loops process this many values per iteration, and any remainder as scalars.
PADDING_MULTIPLE = 16
# Above every real value, and below the padding values.
MAX_VALUE = 1e190
# A bracket that is still wide after this many iterations, as among tied values, is still valid.
MAX_BRACKET_ITERATIONS = 12
# A bound is tight if its mass differs from the target by at most 1 plus this fraction of it.
BRACKET_MASS_TOLERANCE = 0.12
# Each new bound stays this fraction of the bracket from both ends, or a jump in M would stall it.
MIN_INTERPOLATION_FRACTION = 0.1
# Until a bound encloses the target mass, its distance from the minimum grows by such a factor.
MIN_GROWTH_FACTOR, MAX_GROWTH_FACTOR = 1.2, 4.0
# Once a bound encloses only about this many surplus keys, they are removed one at a time.
MAX_SURPLUS_KEY_COUNT = 3.0
# Rows of the state of `accumulate_smallest_keys`. The first four are the layout of
# `compute_column_statistics`. Each end of the bracket is followed by the mass below it.
BOUND, MASS, WEIGHTED_SUM, MAX_KEY, LOW, LOW_MASS, HIGH, HIGH_MASS, SELECTION_ROW_COUNT = range(9)


@kernel_helper
def round_up_to_padding(count: int) -> int:
    return (count + PADDING_MULTIPLE - 1) // PADDING_MULTIPLE * PADDING_MULTIPLE


@kernel_helper
def find_minimum(values: Floats) -> float:
    minimum = np.inf
    for index in range(np.uint64(len(values))):
        minimum = values[index] if values[index] < minimum else minimum
    return minimum


@kernel_helper
def sum_mass_below(values: Floats, weights: Floats, bound: float) -> float:
    """Compute M(bound)."""
    mass = 0.0
    for index in range(np.uint64(len(values))):
        weight = weights[index]
        mass += weight if values[index] < bound else 0.0
    return mass


@kernel_helper
def find_mass_bracket(
    values: Floats,
    weights: Floats,
    target_mass: float,
    min_value: float,
    initial_span: float,
    tighten_high: bool,
) -> tuple[float, float]:
    """Find bounds (low, high) with M(low) < `target_mass` ≤ M(high).

    The search starts at `min_value + initial_span`. It stops once `high` is tight if
    `tighten_high`, and otherwise once `low` is. `high` is MAX_VALUE if no bound that was tried
    encloses the target.
    """
    low, high, low_mass, high_mass, bound = (
        min_value, MAX_VALUE, 0.0, np.inf, min_value + initial_span,
    )  # fmt: skip
    tolerance = 1 + BRACKET_MASS_TOLERANCE * target_mass
    biased_target = target_mass + (tolerance if tighten_high else -tolerance) / 2
    for _ in range(MAX_BRACKET_ITERATIONS):
        mass = sum_mass_below(values, weights, bound)
        if mass < target_mass:
            low, low_mass = bound, mass
        else:
            high, high_mass = bound, mass
        if (high_mass - target_mass if tighten_high else target_mass - low_mass) <= tolerance:
            break
        if high_mass == np.inf:
            growth = min(max(biased_target / (mass + 1e-300), MIN_GROWTH_FACTOR), MAX_GROWTH_FACTOR)
            bound = min_value + growth * (bound - min_value)
        else:
            bound = _interpolate_bound(low, high, low_mass, high_mass, biased_target)
    return low, high


@kernel_helper
def list_overlapping_intervals(
    upper: Floats, low: float, lower: Floats, high: float, indices: Indices
) -> int:
    """Write each i with upper[i] ≥ low and lower[i] < high to `indices`, and return their count."""
    count = np.uint64(0)
    for word_start in range(0, len(upper), BITS_PER_WORD):
        bits = 0
        for index in range(word_start, min(word_start + BITS_PER_WORD, len(upper)), LANE_COUNT):
            below_low = mask_lanes_below(upper.ctypes.data, index, low)
            bits |= (mask_lanes_below(lower.ctypes.data, index, high) & ~below_low) << (
                index - word_start
            )
        while bits:
            indices[count] = word_start + count_trailing_zeros(bits)
            count, bits = count + np.uint64(1), bits & (bits - 1)
    return int(np.int64(count))


@kernel_helper
def accumulate_smallest_keys(
    keys: Floats, weights: Floats, target_mass: float, state: Floats, totals: Floats
) -> None:
    """Add to `totals` the weighted sum of each column's smallest keys, up to `target_mass`.

    The last key contributes only the weight that is still missing.

    Parameters
    ----------
    keys : a flattened table of shape (row_count, LANE_COUNT), non-negative
    weights : shape (row_count,)
    state : shape (SELECTION_ROW_COUNT, LANE_COUNT), scratch space
    totals : its first LANE_COUNT entries are updated
    """
    simd_arguments = keys.ctypes.data, weights.ctypes.data, len(weights), state.ctypes.data
    for lane in range(LANE_COUNT):
        state[BOUND, lane] = MAX_VALUE
    compute_column_statistics(*simd_arguments)
    _bracket_columns(simd_arguments, target_mass, state)
    has_surplus = True
    for lane in range(LANE_COUNT):
        state[BOUND, lane] = state[HIGH, lane]
    while has_surplus:  # lower each bound to the largest key below it, until M(bound) < target_mass
        compute_column_statistics(*simd_arguments)
        has_surplus = False
        for lane in range(LANE_COUNT):
            is_too_high = (state[MASS, lane] >= target_mass) | (
                state[BOUND, lane] == state[HIGH, lane]
            )
            state[BOUND, lane] = state[MAX_KEY, lane] if is_too_high else state[BOUND, lane]
            has_surplus |= is_too_high
    for lane in range(LANE_COUNT):  # each bound now equals the last selected key
        totals[lane] += (
            state[WEIGHTED_SUM, lane] + (target_mass - state[MASS, lane]) * state[BOUND, lane]
        )


@kernel_helper
def _bracket_columns(
    simd_arguments: tuple[int, int, int, int], target_mass: float, state: Floats
) -> None:
    """Tighten each column's HIGH bound, starting from the whole columns' statistics in `state`."""
    mean_weight = state[MASS, 0] / simd_arguments[2]
    for lane in range(LANE_COUNT):
        mean, max_key = state[WEIGHTED_SUM, lane] / state[MASS, lane], state[MAX_KEY, lane]
        # LOW is only an estimate: the minimum if the keys were symmetric about their mean.
        state[LOW, lane], state[LOW_MASS, lane] = max(2 * mean - max_key, 0.0), 0.0
        state[HIGH, lane], state[HIGH_MASS, lane] = (
            max_key * (1 + 1e-15) + 1e-300,
            state[MASS, lane],
        )
    for _ in range(MAX_BRACKET_ITERATIONS):
        surplus_mass = 0.0
        for lane in range(LANE_COUNT):
            low, low_mass, high_mass = (
                state[LOW, lane],
                state[LOW_MASS, lane],
                state[HIGH_MASS, lane],
            )
            state[BOUND, lane] = _interpolate_bound(
                low, state[HIGH, lane], low_mass, high_mass, target_mass + mean_weight
            )
            surplus_mass = max(surplus_mass, high_mass - target_mass)
        if surplus_mass <= MAX_SURPLUS_KEY_COUNT * mean_weight:
            break
        sum_column_weights(*simd_arguments)
        for lane in range(LANE_COUNT):
            row = HIGH if state[MASS, lane] >= target_mass else LOW
            state[row, lane], state[row + 1, lane] = state[BOUND, lane], state[MASS, lane]


@kernel_helper
def _interpolate_bound(
    low: float, high: float, low_mass: float, high_mass: float, target_mass: float
) -> float:
    """Solve M(t) = `target_mass` by linear interpolation, clamped to the bracket's interior."""
    return low + (high - low) * min(
        max((target_mass - low_mass) / (high_mass - low_mass), MIN_INTERPOLATION_FRACTION),
        1 - MIN_INTERPOLATION_FRACTION,
    )
