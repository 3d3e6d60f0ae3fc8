import itertools

import numpy as np
import pytest

from dtmrecon.spatial.morton import CODE_BIT_COUNT, compute_morton_order, encode_coordinate


@pytest.mark.parametrize("dimension", [2, 3])
def test_encoding_matches_bitwise_definition(dimension):
    bit_count = CODE_BIT_COUNT // dimension
    coordinates = np.random.default_rng(0).integers(2**bit_count, size=200).tolist()
    for coordinate, axis in itertools.product(
        [0, 2**bit_count - 1, *coordinates], range(dimension)
    ):
        expected = sum((coordinate >> i & 1) << dimension * i + axis for i in range(bit_count))
        assert encode_coordinate(coordinate, axis, dimension) == expected


def test_order_visits_octants_consecutively():
    points = np.vstack([np.random.default_rng(0).random((2000, 3)), [[0, 0, 0], [1, 1, 1]]])
    order, _ = compute_morton_order(points)
    octants = (points[order] > 0.5) @ [1, 2, 4]
    assert (np.diff(octants) >= 0).all() and set(octants) == set(range(8))
