"""Temporary files and directories that are removed even after their process is killed.

A path's name encodes the host and the process that created it, so a later run can tell whether
it is stale.
"""

from __future__ import annotations

import os
import re
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# A process on another host cannot be queried, so its paths are stale once unmodified this long.
STALE_AGE_SECONDS = 7 * 24 * 3600
_NAME_PATTERN = re.compile(r"\.dtmrecon-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,8})-[0-9a-f]{8}")

_active_paths: set[Path] = set()


@contextmanager
def reserve_temporary_path(directory: Path) -> Iterator[Path]:
    """Yield an unused path in `directory`, and remove any file or directory there on exit."""
    path = directory / f".dtmrecon-{_get_host_id()}-{os.getpid()}-{os.urandom(4).hex()}"
    _active_paths.add(path)
    try:
        yield path
    finally:
        _remove_path(path)
        _active_paths.discard(path)


def remove_active_temporary_paths() -> None:
    """Remove this process's temporary paths, before an exit that does not unwind the stack."""
    for path in list(_active_paths):
        _remove_path(path)


def remove_stale_temporary_paths(directory: Path) -> None:
    """Remove the temporary paths that terminated processes left in `directory`."""
    for path in directory.glob(".dtmrecon-*"):
        with suppress(OSError):
            if (match := _NAME_PATTERN.fullmatch(path.name)) and (
                not psutil.pid_exists(int(match["pid"]))
                if match["host"] == _get_host_id()
                else time.time() - path.lstat().st_mtime > STALE_AGE_SECONDS
            ):
                _remove_path(path)


def _get_host_id() -> str:
    """Hash the scope in which process IDs are valid: the host and, on Linux, the PID namespace."""
    scope = socket.gethostname()
    with suppress(OSError):
        scope += str(Path("/proc/self/ns/pid").readlink())
    return f"{zlib.crc32(os.fsencode(scope)):08x}"


def _remove_path(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
