"""Execution of one task per tile, serially in this process or on a Dask cluster."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from dtmrecon.out_of_core import dask_cluster
from dtmrecon.runtime.memory import trim_heap
from dtmrecon.runtime.parallel import running, track_progress

logger = logging.getLogger(__name__)

# execute(function, items, progress_label) returns [function(item) for item in items].
TaskExecutor: TypeAlias = Callable[[Callable[[Any], Any], Iterable[Any], str], list[Any]]


@contextmanager
def open_executor(
    scheduler: str | None, scratch_directory: Path, *, process_count: int
) -> Iterator[TaskExecutor]:
    """Open an executor. Its results do not depend on `scheduler`.

    Parameters
    ----------
    scheduler : a Dask scheduler's address, "local" for a cluster on loopback, or None for serial
    scratch_directory : must be visible to all workers
    process_count : the size of a "local" cluster; with 0, the tasks run serially
    """
    if scheduler is None or (scheduler == "local" and not process_count):
        if scheduler:
            logger.info("Tiles run in this process, since no worker fits in the memory limit")
        yield _execute_serially
        return
    with dask_cluster.connect_to_cluster(scheduler, scratch_directory, process_count) as client:
        logger.info("Tiles run on the Dask scheduler %s", scheduler)
        yield partial(_execute_on_cluster, client)


def _execute_serially(
    function: Callable[[Any], Any], items: Iterable[Any], label: str
) -> list[Any]:
    """Run the tasks one at a time, each with all the threads."""
    tasks = list(items)
    return list(
        track_progress((_run_task(function, None, item) for item in tasks), len(tasks), label)
    )


def _execute_on_cluster(
    client: Any, function: Callable[[Any], Any], items: Iterable[Any], label: str
) -> list[Any]:
    """Run the tasks on the cluster, each with one thread."""
    tasks = list(items)
    indexed_results = dask_cluster.iter_task_results(
        client, partial(_run_task, function, 1), tasks, label.replace(" ", "_")
    )
    results = dict(track_progress(indexed_results, len(tasks), label))
    return [results[index] for index in range(len(tasks))]


def _run_task(function: Callable[[Any], Any], thread_count: int | None, item: Any) -> Any:
    """Run one task without nested progress reports, and then release its freed memory."""
    with running(workers=thread_count, progress=lambda *_: None):
        result = function(item)
    trim_heap()
    return result
