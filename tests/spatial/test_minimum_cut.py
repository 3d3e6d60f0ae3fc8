"""The minimum cut, against enumeration of all labelings."""

from itertools import product

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dtmrecon.spatial.minimum_cut import solve_minimum_cut


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 10))
def test_minimum_cut_returns_largest_optimal_set(seed, node_count):
    rng = np.random.default_rng(seed)
    edges = rng.integers(0, node_count, (2 * node_count, 2), dtype=np.int32)
    edges = edges[edges[:, 0] != edges[:, 1]]
    gains, weights = rng.integers(-8, 9, node_count) / 4, rng.integers(0, 6, len(edges)) / 4
    masks = np.array(list(product([False, True], repeat=node_count)))
    scores = masks @ gains - (masks[:, edges[:, 0]] != masks[:, edges[:, 1]]) @ weights
    assert (
        solve_minimum_cut(gains, edges, weights) == masks[scores == scores.max()].any(axis=0)
    ).all()
