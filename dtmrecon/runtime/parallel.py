"""Deterministic parallel maps over blocks of work, on a thread pool.

Block boundaries do not depend on the worker count, and results are returned in order, so the output
is identical for any worker count. Blocks are short, so that Ctrl-C takes effect promptly.
"""

from __future__ import annotations

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias, TypeVar

from dtmrecon.core.errors import InputError
from dtmrecon.runtime import cgroup

Item = TypeVar("Item")
Result = TypeVar("Result")
ProgressCallback: TypeAlias = Callable[[str, int, int], None]  # label, completed, total

# Enough queued blocks to balance uneven ones, and few enough to bound their memory.
QUEUED_BLOCKS_PER_WORKER = 4
# This many rows of a few columns fit in the CPU cache, and amortize the dispatch to a thread.
DEFAULT_BLOCK_ROW_COUNT = 16_384

_IMPORTING_PROCESS_ID = os.getpid()
_workers: ContextVar[int | None] = ContextVar("workers", default=None)
_progress: ContextVar[ProgressCallback | None] = ContextVar("progress", default=None)


@contextmanager
def running(
    *, workers: int | None = None, progress: ProgressCallback | None = None
) -> Iterator[None]:
    """Set the thread count and the progress callback for the calls made inside the context.

    Parameters
    ----------
    workers : the number of threads
        None keeps that of an enclosing context, or else uses every available core.
    progress : called as progress(label, completed, total) after each block of a long step
        None keeps that of an enclosing context.
    """
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, not {workers}")
    workers_token = _workers.set(workers or _workers.get())
    progress_token = _progress.set(progress or _progress.get())
    try:
        yield
    finally:
        _workers.reset(workers_token)
        _progress.reset(progress_token)


def get_worker_count() -> int:
    """Return the requested thread count, or else the number of cores that this process may use."""
    if requested := _workers.get():
        return requested
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (cores, cgroup.get_process_limits().core_count)), default=1)


def is_child_process() -> bool:
    """Test whether this process may be a fork, which lacks its parent's threads."""
    return os.getpid() != _IMPORTING_PROCESS_ID or multiprocessing.parent_process() is not None


def stream_blocks(
    function: Callable[[Item], Result], blocks: Iterable[Item], *, total: int, label: str = ""
) -> Iterator[Result]:
    """Yield `function(block)` for each of the `total` blocks, in order.

    Progress is reported under `label`, unless it is empty. Parallel maps inside `function` run
    serially.
    """
    workers = min(get_worker_count(), total)
    results = map(function, blocks) if workers <= 1 else _map_on_threads(function, blocks, workers)
    return track_progress(results, total, label)


def track_progress(results: Iterable[Result], total: int, label: str) -> Iterator[Result]:
    """Yield `results`, and report progress for each."""
    for completed, result in enumerate(results, 1):
        report_progress(label, completed, total)
        yield result


def report_progress(label: str, completed: int, total: int) -> None:
    """Call the current progress callback, unless `label` is empty."""
    if label and (callback := _progress.get()):
        callback(label, completed, total)


def map_blocks(
    function: Callable[[Item], Result], blocks: Iterable[Item], *, total: int, label: str = ""
) -> list[Result]:
    """Collect the results of `stream_blocks` in a list."""
    return list(stream_blocks(function, blocks, total=total, label=label))


def split_range(count: int, block_size: int) -> list[slice]:
    """Split range(count) into consecutive slices of at most `block_size` items."""
    return [slice(start, min(start + block_size, count)) for start in range(0, count, block_size)]


def map_rows(
    function: Callable[[slice], Result],
    count: int,
    *,
    block_size: int = DEFAULT_BLOCK_ROW_COUNT,
    label: str = "",
) -> list[Result]:
    """Apply `function` in parallel to each slice of `split_range(count, block_size)`."""
    blocks = split_range(count, block_size)
    return map_blocks(function, blocks, total=len(blocks), label=label)


def _map_on_threads(
    function: Callable[[Item], Result], blocks: Iterable[Item], workers: int
) -> Iterator[Result]:
    pool = ThreadPoolExecutor(workers, initializer=_workers.set, initargs=(1,))
    pending: deque[Future[Result]] = deque()
    try:
        for block in blocks:
            pending.append(pool.submit(function, block))
            if len(pending) > QUEUED_BLOCKS_PER_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
