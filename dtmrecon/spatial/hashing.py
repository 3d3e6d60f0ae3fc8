"""A 64-bit hash of coordinates, by xorshift-multiply rounds.

It needs only NumPy, so that a file reader can weld vertices without the time to import Numba.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dtmrecon.core.arrays import Indices, Points
from dtmrecon.runtime.parallel import DEFAULT_BLOCK_ROW_COUNT, split_range

# The odd multipliers of the SplitMix64 generator.
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def hash_points(points: Points) -> Indices:
    """Compute a uint64 hash of each point's coordinates, shape (point_count,).

    It also serves as a random key that does not depend on the order of the points.
    """
    hashes = np.empty(len(points), np.uint64)
    for block in split_range(len(points), DEFAULT_BLOCK_ROW_COUNT):
        with np.errstate(invalid="ignore"):  # a file can hold signaling NaNs
            columns = np.add(points[block].T, 0.0, dtype=float, order="C")  # -0.0 becomes 0.0
        state = np.uint64(0)
        for words in columns.view(np.uint64):
            state = mix_hash(state ^ words)
        hashes[block] = finalize_hash(state)
    return hashes


def mix_hash(state: Any) -> Any:
    """Apply two xorshift-multiply rounds to a uint64 hash state, or to an array of them."""
    return finalize_hash(finalize_hash(state) * _MULTIPLIERS[0]) * _MULTIPLIERS[1]


def finalize_hash(state: Any) -> Any:
    """Fold the high bits of a hash state into its low bits, with one xorshift."""
    return state ^ (state >> np.uint64(31))
