"""Connection to a Dask cluster, with checks of its workers' presence, file system and version."""

from __future__ import annotations

import hashlib
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dtmrecon.core.errors import DtmreconError
from dtmrecon.runtime import extras

CONNECT_TIMEOUT_SECONDS, FIRST_WORKER_TIMEOUT_SECONDS = 3, 60
# Long enough for a dead worker to be restarted.
RESTART_TIMEOUT_SECONDS = 20
POLL_INTERVAL_SECONDS = 0.5


@contextmanager
def connect_to_cluster(
    scheduler: str, scratch_directory: Path, process_count: int
) -> Iterator[Any]:
    """Open a `distributed.Client` whose workers see `scratch_directory` and run the same code.

    `scheduler` is an address, or "local" to start `process_count` workers on this machine.
    """
    distributed = extras.import_optional("distributed", "--scheduler")
    with ExitStack() as stack:
        address = scheduler
        if scheduler == "local":
            address = stack.enter_context(
                _start_local_cluster(distributed, process_count, scratch_directory)
            )
        try:
            client = distributed.Client(
                address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
            stack.enter_context(client).wait_for_workers(1, FIRST_WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise DtmreconError(
                f"--scheduler {scheduler} has no worker; start `dask worker`"
            ) from None
        except (OSError, ValueError):
            raise DtmreconError(
                f"--scheduler {scheduler} cannot be reached; give the address that "
                "`dask scheduler` printed, such as tcp://host:8786, or local"
            ) from None
        if not all(client.run(Path.exists, scratch_directory).values()):
            raise DtmreconError(
                f"the workers cannot access {scratch_directory.parent}; set --scratch to a "
                "directory on a file system that they share with this machine"
            )
        try:
            client.run(_require_build, _compute_build_id())
        except (ImportError, AttributeError):  # the workers cannot unpickle `_require_build`
            raise _make_version_error(_compute_build_id()) from None
        yield client


def iter_task_results(
    client: Any, function: Callable[[Any], Any], items: Sequence[Any], key: str
) -> Iterator[Any]:
    """Yield (index, function(item)) in order of completion. `key` prefixes the tasks' names.

    Dask reruns the tasks of a worker that dies. Raises `DtmreconError` if the scheduler or all the
    workers are lost, or if one task kills its workers repeatedly.
    """
    distributed = extras.import_optional("distributed", "--scheduler")
    futures = client.map(
        partial(_run_with_build_check, _compute_build_id(), function), items, key=key, pure=False
    )
    pending, last_alive_time = (
        {future: index for index, future in enumerate(futures)},
        time.monotonic(),
    )
    try:
        while pending:
            completed = []
            # `result` times out if a worker dies between finishing a task and sending its result.
            with client.as_current(), suppress(TimeoutError):
                for future in distributed.wait(
                    list(pending), POLL_INTERVAL_SECONDS, "FIRST_COMPLETED"
                ).done:
                    result = future.result(RESTART_TIMEOUT_SECONDS)
                    completed.append((pending.pop(future), result))
            yield from completed
            if completed or client.nthreads():
                last_alive_time = time.monotonic()
            elif time.monotonic() - last_alive_time > RESTART_TIMEOUT_SECONDS:
                raise DtmreconError(
                    "every worker has died, possibly out of memory; restart them, or "
                    "lower --max-memory"
                )
    except distributed.KilledWorker:
        raise DtmreconError(
            "several workers died on the same tile, possibly out of memory; lower --max-memory"
        ) from None
    except (distributed.CancelledError, distributed.comm.CommClosedError):
        raise DtmreconError(
            "the connection to the scheduler was lost; restart it and repeat the run"
        ) from None


@cache
def _compute_build_id() -> str:
    """Combine the version with a digest of the source code, which may change between releases."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix):
        digest.update(path.read_text(encoding="utf-8").encode())
    return f"{version('dtmrecon')} (code {digest.hexdigest()[:8]})"


def _require_build(build_id: str) -> None:
    if _compute_build_id() != build_id:
        raise _make_version_error(build_id)


def _make_version_error(build_id: str) -> DtmreconError:
    return DtmreconError(
        f"a worker does not have this machine's version of dtmrecon, {build_id}; "
        "install the same version everywhere, and restart the workers"
    )


def _run_with_build_check(build_id: str, function: Callable[[Any], Any], item: Any) -> Any:
    """Check the build in each task, since a worker may join after the initial check."""
    _require_build(build_id)
    return function(item)


@contextmanager
def _start_local_cluster(
    distributed: Any, process_count: int, scratch_directory: Path
) -> Iterator[str]:
    """Start a scheduler and workers on loopback, and yield the scheduler's address.

    The workers are subprocesses, since `multiprocessing` would run the caller's script again.
    """
    with ExitStack() as stack:
        cluster = distributed.LocalCluster(
            host="127.0.0.1",
            n_workers=0,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        )
        address = stack.enter_context(cluster).scheduler_address
        command = [sys.executable, "-P", "-m", "dask", "worker", address, "--host=127.0.0.1"]
        # Dask's memory limit is disabled, since the tiles are already sized to fit.
        command += ["--nthreads=1", "--memory-limit=0", "--no-nanny", "--no-dashboard"]
        command += [
            f"--local-directory={scratch_directory}",
            f"--death-timeout={FIRST_WORKER_TIMEOUT_SECONDS}",
        ]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        for _ in range(process_count):
            worker = subprocess.Popen(
                command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            stack.callback(worker.wait)
            stack.callback(worker.kill)
        yield address
