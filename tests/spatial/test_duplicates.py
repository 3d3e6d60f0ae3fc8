import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dtmrecon.spatial.duplicates import find_unique_rows

VALUES = st.sampled_from([0.0, -0.0, 1.0, 1 + 2**-52, np.inf, np.nan])


@settings(derandomize=True, deadline=None)
@given(arrays(float, st.tuples(st.integers(0, 40), st.integers(1, 3)), elements=VALUES))
def test_unique_rows_match_brute_force(rows):
    keys = [repr(row) for row in (rows + 0.0).tolist()]
    unique_keys = list(dict.fromkeys(keys))
    unique_indices, inverse = find_unique_rows(rows)
    assert unique_indices.tolist() == [keys.index(key) for key in unique_keys]
    assert inverse.tolist() == [unique_keys.index(key) for key in keys]
