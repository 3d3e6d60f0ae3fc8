from typing import NamedTuple

import numba
import numpy as np

from dtmrecon.runtime.borrowing import borrow


class MixedRecord(NamedTuple):
    contiguous: np.ndarray
    strided: np.ndarray
    value: float


class ArrayPair(NamedTuple):
    first: np.ndarray
    second: np.ndarray


def test_borrowed_arrays_share_memory():
    @numba.njit
    def fill_entries(record):
        contiguous, strided, value = borrow(record)
        contiguous[0, 1] = strided[1] = value

    matrix, vector = np.zeros((2, 2)), np.zeros(3)
    fill_entries(MixedRecord(matrix, vector[::2], 7.0))
    assert matrix.tolist() == [[0, 7], [0, 0]] and vector.tolist() == [0, 0, 7]


def test_nested_arrays_have_no_owner():
    @numba.njit
    def get_arrays(record):
        return record[0].second, borrow(record)[0].second

    array = np.arange(3.0)
    owned, borrowed = get_arrays((ArrayPair(np.zeros(3), array), 1))
    assert owned is array
    assert borrowed is not array and np.shares_memory(borrowed, array)
