"""Array views without reference counting, for the hot loops of kernels."""

from __future__ import annotations

from typing import Any, TypeVar

from numba import types
from numba.extending import intrinsic, overload

Value = TypeVar("Value")


def borrow(value: Value) -> Value:
    """Return an array, or a named tuple of arrays, as views that are not reference-counted.

    Numba updates each array's reference count atomically at every call of a helper, unless it can
    prove the update redundant. Borrow only an argument of a kernel or a helper, which its caller
    keeps alive, and do not return the view.
    """
    return value


@overload(borrow, jit_options={"forceinline": True}, strict=False)
def _select_implementation(value: Any) -> Any:
    return lambda value: _detach_owners(value)


@intrinsic
def _detach_owners(_typing_context: Any, value_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _emit_view(context, builder, value_type, arguments[0])

    return value_type(value_type), generate_code


def _emit_view(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    """Emit a copy of `value` in which each array has a null owner, which Numba does not count."""
    if isinstance(value_type, types.Array):
        model = context.data_model_manager[value_type]
        for field in "meminfo", "parent":
            value = model.set(
                builder, value, context.get_constant_null(model.get_type(field)), field
            )
    elif isinstance(value_type, types.BaseTuple):
        for index, item_type in enumerate(value_type):
            item = _emit_view(context, builder, item_type, builder.extract_value(value, index))
            value = builder.insert_value(value, item, index)
    else:  # an intrinsic returns a new reference
        context.nrt.incref(builder, value_type, value)
    return value
