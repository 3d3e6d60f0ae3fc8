"""The memory budget of a run, and ways to keep the resident set within it."""

from __future__ import annotations

import ctypes
import mmap
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from dtmrecon.core.errors import InputError
from dtmrecon.runtime import cgroup

# The default limit, as a fraction of the available memory. The rest is left to the page cache and
# to other programs.
DEFAULT_MEMORY_FRACTION = 0.8
# The measured peak of the interpreter, its libraries and the DTM's kernels.
BASE_BYTES = 200_000_000
# With a smaller budget, a tile would consist mostly of its halo.
MIN_BUDGET_BYTES = 50_000_000
MIN_MEMORY_LIMIT_BYTES = 256_000_000

_limit_bytes: ContextVar[int | None] = ContextVar("memory limit", default=None)
_reserved_bytes: ContextVar[int] = ContextVar("reserved memory", default=0)


@contextmanager
def use_memory_limit(byte_count: int | None) -> Iterator[None]:
    """Set the memory limit inside the context. None keeps the current limit."""
    token = _limit_bytes.set(byte_count or _limit_bytes.get())
    try:
        yield
    finally:
        _limit_bytes.reset(token)


@contextmanager
def reserve_memory(byte_count: int, subject: str, hint: str) -> Iterator[None]:
    """Subtract `byte_count` from the budget inside the context.

    Raises as `require_memory` does if less than `MIN_BUDGET_BYTES` would remain.
    """
    require_memory(byte_count + MIN_BUDGET_BYTES, subject, hint)
    token = _reserved_bytes.set(_reserved_bytes.get() + byte_count)
    try:
        yield
    finally:
        _reserved_bytes.reset(token)


def release_mapped_pages(array: Any) -> None:
    """If `array` is a view of a memory-mapped file, remove its pages from the resident set.

    A private writable mapping is left alone, since its modifications exist only in those pages.
    """
    is_shared = False
    while not isinstance(array, mmap.mmap | None):
        is_shared |= getattr(array, "mode", "") in ("r+", "w+")
        array = getattr(array, "base", getattr(array, "obj", None))
    if array is not None and hasattr(mmap, "MADV_DONTNEED"):
        with memoryview(array) as view:
            if is_shared or view.readonly:
                array.madvise(mmap.MADV_DONTNEED)


def write_to_memory_map(blocks: Iterable[Any], dtype: Any, directory: Path) -> Any:
    """Concatenate arrays in an unnamed file in `directory`, and map it as a flat array."""
    with tempfile.TemporaryFile(dir=directory) as file:
        file.writelines(block.tobytes() for block in blocks)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r"))


def trim_heap() -> None:
    """Return freed memory to the operating system. glibc retains it in per-thread arenas."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def get_memory_budget() -> int:
    """Return the bytes available to a step: the limit, less `BASE_BYTES` and the reservations.

    The default limit is `DEFAULT_MEMORY_FRACTION` of the memory of the machine or its cgroup.
    """
    total = psutil.virtual_memory().total
    limit = _limit_bytes.get() or DEFAULT_MEMORY_FRACTION * min(
        total, cgroup.get_process_limits().memory_bytes or total
    )
    return int(max(limit, MIN_MEMORY_LIMIT_BYTES)) - BASE_BYTES - _reserved_bytes.get()


def require_memory(byte_count: float, subject: str, hint: str) -> None:
    """Raise an `InputError` if `byte_count` exceeds the budget.

    The message names the `subject` that needs the memory, and ends with `hint` as the remedy.
    """
    if byte_count > (budget := get_memory_budget()):
        raise InputError(
            f"{subject} needs about {format_memory_limit(byte_count)} of memory and "
            f"{format_memory_limit(budget)} can be used; {hint}"
        )


def format_memory_limit(budget: float) -> str:
    """Format the `--max-memory` value that would leave `budget` bytes."""
    size = BASE_BYTES + _reserved_bytes.get() + budget
    return f"{size / 1e6:.0f}MB" if size < 2e9 else f"{size / 1e9:,.1f}GB"
