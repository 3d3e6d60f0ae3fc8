"""Counter-based random variates, which depend on a point's ID and not on its block or tile."""

from __future__ import annotations

import zlib

import numpy as np

from dtmrecon.core.arrays import Floats, Indices
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.hashing import finalize_hash, mix_hash

# Make both functions callable from the kernel below.
kernel_helper(finalize_hash)
kernel_helper(mix_hash)


def generate_uniform_variates(ids: Indices, stream_name: str) -> Floats:
    """Hash each of `ids`, shape (n,), to a uniform variate in [0, 1).

    `stream_name` is the seed: different names give independent variates for the same IDs, so
    renaming a stream changes the results.
    """
    seed = np.float64(zlib.crc32(stream_name.encode()) + 0.5).view(np.uint64)
    return _hash_to_unit_interval(np.asarray(ids, float).view(np.uint64), seed)


@kernel
def _hash_to_unit_interval(ids: Indices, seed: np.uint64) -> Floats:
    variates = np.empty(len(ids))
    for index in range(len(ids)):
        variates[index] = finalize_hash(mix_hash(mix_hash(ids[index]) ^ seed)) / 2.0**64
    return variates
