"""Numba intrinsics that emit explicit SIMD code, for loops that LLVM does not vectorize itself.

They can be called only from kernels. Arrays are passed by address (`array.ctypes.data`) and must be
contiguous float64. Offsets count elements, and no bounds are checked. The first parameter of each
intrinsic is Numba's typing context, which callers do not pass.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

# float64 values per SIMD vector.
LANE_COUNT = 8
# Comparison results that fit in one integer bit mask.
BITS_PER_WORD = 64
_VECTOR_TYPE = ir.VectorType(ir.DoubleType(), LANE_COUNT)


@intrinsic
def sum_column_weights(_: Any, keys: Any, weights: Any, row_count: Any, state: Any) -> Any:
    """Sum, in each column of `keys`, the weights of the keys below that column's bound.

    Parameters
    ----------
    keys : shape (row_count, LANE_COUNT), with at least one row
    weights : shape (row_count,)
    state : rows of LANE_COUNT values; row 0 holds the bounds, and row 1 receives the sums
    """
    return _build_column_reduction(keys, weights, state, 1)


@intrinsic
def compute_column_statistics(_: Any, keys: Any, weights: Any, row_count: Any, state: Any) -> Any:
    """Compute `sum_column_weights`, and two more statistics of the keys below each bound.

    Row 2 of `state` receives their weighted sum, and row 3 their maximum, or 0 if there are none.
    """
    return _build_column_reduction(keys, weights, state, 3)


def _build_column_reduction(keys: Any, weights: Any, state: Any, output_count: int) -> Any:
    """Return the signature and the code generator of a reduction over the rows of `keys`.

    The loop keeps three accumulators in registers (mass, weighted sum and maximum), and stores the
    first `output_count` of them.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        keys, weights, row_count, state = arguments
        index_type, zeros = row_count.type, ir.Constant(_VECTOR_TYPE, None)
        offsets = [index_type(LANE_COUNT * state_row) for state_row in range(output_count + 1)]
        (_, *output_pointers), (bounds, *_) = _load_vectors(builder, state, offsets, _VECTOR_TYPE)
        entry_block, loop_block, exit_block = (
            builder.block,
            *(builder.append_basic_block() for _ in range(2)),
        )
        builder.branch(loop_block)
        builder.position_at_end(loop_block)
        row, *accumulators = (builder.phi(ir_type) for ir_type in (index_type, *[_VECTOR_TYPE] * 3))
        (key,) = _load_vectors(
            builder, keys, [builder.mul(row, index_type(LANE_COUNT))], _VECTOR_TYPE
        )[1]
        (weight,) = _load_vectors(builder, weights, [row], ir.VectorType(ir.DoubleType(), 1))[1]
        weight = _broadcast_scalar(builder, builder.extract_element(weight, index_type(0)))
        is_below = builder.fcmp_ordered("<", key, bounds)
        masked_weight = builder.select(is_below, weight, zeros)
        masked_key = builder.select(is_below, key, zeros)
        maximum = builder.select(
            builder.fcmp_ordered(">", masked_key, accumulators[2]), masked_key, accumulators[2]
        )
        weighted_sum = builder.fadd(accumulators[1], builder.fmul(weight, masked_key))
        next_values = (
            builder.add(row, index_type(1)),
            builder.fadd(accumulators[0], masked_weight),
            weighted_sum,
            maximum,
        )
        for value, next_value in zip((row, *accumulators), next_values, strict=True):
            value.add_incoming(ir.Constant(value.type, None), entry_block)
            value.add_incoming(next_value, loop_block)
        builder.cbranch(builder.icmp_signed("<", next_values[0], row_count), loop_block, exit_block)
        builder.position_at_end(exit_block)
        for pointer, value in zip(output_pointers, next_values[1:], strict=False):
            builder.store(value, pointer, align=8)

    return types.void(keys, weights, types.intp, state), generate_code


@intrinsic
def compute_lane_squared_distances(
    _: Any, table: Any, width: Any, column: Any, point: Any, output: Any, output_offset: Any
) -> Any:
    """Compute the squared distances from `point` to LANE_COUNT consecutive points of `table`.

    Parameters
    ----------
    table : rows x, y and z of `width` values each, read from `column` on
    point : a tuple (x, y, z)
    output : receives the results from `output_offset` on
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        table, width, column, point, output, output_offset = arguments
        offsets = [builder.add(column, builder.mul(width, width.type(axis))) for axis in range(3)]
        differences = [
            builder.fsub(values, _broadcast_scalar(builder, builder.extract_value(point, axis)))
            for axis, values in enumerate(_load_vectors(builder, table, offsets, _VECTOR_TYPE)[1])
        ]
        x, y, z = (builder.fmul(difference, difference) for difference in differences)
        (pointer,) = _load_vectors(builder, output, [output_offset], _VECTOR_TYPE)[0]
        builder.store(builder.fadd(builder.fadd(x, y), z), pointer, align=8)

    return types.void(table, types.intp, types.intp, point, output, types.intp), generate_code


@intrinsic
def mask_lanes_below(_: Any, values: Any, offset: Any, bound: Any) -> Any:
    """Return a mask of LANE_COUNT bits, whose bit i is set if values[offset + i] < bound."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (vector,) = _load_vectors(builder, arguments[0], arguments[1:2], _VECTOR_TYPE)[1]
        is_below = builder.fcmp_ordered("<", vector, _broadcast_scalar(builder, arguments[2]))
        return builder.zext(builder.bitcast(is_below, ir.IntType(LANE_COUNT)), ir.IntType(64))

    return types.int64(values, types.intp, types.float64), generate_code


@intrinsic
def count_set_bits(_: Any, bits: Any) -> Any:
    return types.int64(bits), lambda _, builder, __, arguments: builder.ctpop(*arguments)


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit. The result is undefined if `bits` is 0."""
    is_nonzero = ir.Constant(ir.IntType(1), 1)
    return types.int64(bits), lambda _, builder, __, arguments: builder.cttz(*arguments, is_nonzero)


def _broadcast_scalar(builder: Any, value: Any) -> Any:
    shuffle_mask = ir.Constant(ir.VectorType(ir.IntType(32), LANE_COUNT), None)
    vector = builder.insert_element(ir.Constant(_VECTOR_TYPE, None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, shuffle_mask)


def _load_vectors(
    builder: Any, address: Any, offsets: Any, vector_type: Any
) -> tuple[list[Any], list[Any]]:
    """Emit a load at each of `offsets` from `address`. Return the pointers and the vectors."""
    base = builder.inttoptr(address, vector_type.element.as_pointer())
    pointers = [
        builder.bitcast(builder.gep(base, [offset]), vector_type.as_pointer()) for offset in offsets
    ]
    return pointers, [builder.load(pointer, align=8, typ=vector_type) for pointer in pointers]
