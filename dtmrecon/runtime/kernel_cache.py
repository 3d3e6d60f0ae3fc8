"""The directories in which compiled kernels are cached.

Numba compiles globals in as constants, but its cache detects edits to the kernel's own file only.
So each kernel has its own directory, named by a digest of all the code and constants that it uses.
"""

from __future__ import annotations

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
import platformdirs

from dtmrecon.runtime.fingerprint import compute_fingerprint

logger = logging.getLogger(__name__)

# Enough for several versions of every kernel, at about 0.1 MB per directory.
MAX_DIRECTORY_COUNT = 500
# These hold the compiler options and code generators, which no kernel's fingerprint reaches.
_COMPILER_SOURCE = b"".join(
    Path(__file__).with_name(name).read_bytes() for name in ("jit.py", "borrowing.py")
)

_listeners: list[Callable[[], None]] = []


@contextmanager
def register_compilation_listener(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` before the first call of each kernel that is not in the cache."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def open_cache_directory(function: Callable[..., Any]) -> Path | None:
    """Return the kernel's cache directory, or None if no location is writable.

    The compilation listeners are called if it holds no compiled code.
    """
    directory = _create_directory(f"{function.__name__}-{_compute_digest(function)}")
    if directory is None or not any(files for _, _, files in os.walk(directory)):
        logger.debug("compiling %s; cache directory: %s", function.__name__, directory)
        for listener in _listeners:
            listener()
    return directory


def _create_directory(name: str) -> Path | None:
    """Create or touch a directory in the user's cache or, failing that, in the package."""
    user_cache = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("dtmrecon")
    for root in Path(user_cache), Path(__file__).with_name("__pycache__"):
        directory = root / "dtmrecon-kernels" / name
        with suppress(OSError):
            is_new = not directory.exists()
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            os.utime(directory)
            if is_new:
                _evict_least_recently_used(directory.parent)
            return directory
    return None


def _evict_least_recently_used(root: Path) -> None:
    with suppress(OSError):  # another process may evict concurrently
        for directory in sorted(root.iterdir(), key=os.path.getmtime)[:-MAX_DIRECTORY_COUNT]:
            shutil.rmtree(directory, ignore_errors=True)


def _compute_digest(function: Callable[..., Any]) -> str:
    """Hash the kernel. Its file and line are included, so that a directory holds one version."""
    code = function.__code__
    key = numba.__version__, code.co_filename, code.co_firstlineno, compute_fingerprint(function)
    return hashlib.sha256(_COMPILER_SOURCE + repr(key).encode()).hexdigest()[:16]
