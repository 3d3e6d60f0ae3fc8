"""The Numba decorators through which every hot loop is compiled."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Callable
from functools import update_wrapper
from pathlib import Path
from traceback import walk_tb
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable, typeof_impl

from dtmrecon.runtime.kernel_cache import open_cache_directory

Function = TypeVar("Function", bound=Callable[..., Any])

# Reassociation lets sums vectorize. Infinity and NaN keep their IEEE semantics, which kernels use.
_FAST_MATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}

_lock = threading.Lock()


def kernel(function: Function) -> Function:
    """Compile `function` on its first call, release the GIL in it, and cache it on disk.

    Each new array layout or dtype triggers a compilation, so callers pass contiguous arrays.
    """
    return cast(Function, _Kernel(function))


def kernel_helper(function: Function) -> Function:
    """Compile `function` for calls from kernels, with fast-math flags.

    It is always inlined. Otherwise the process that compiles it and the processes that load it
    from the cache would call differently optimized copies, which round differently.
    """
    options = {"error_model": "numpy", "fastmath": _FAST_MATH_FLAGS, "forceinline": True}
    return register_jitable(**options)(function)


def inline_jit(function: Function) -> Function:
    """Inline `function` in Numba's IR, so that it compiles only within its caller, with its flags.

    LLVM optimizes a `kernel_helper` again at each level of callers, which is slow for a large one.
    """
    return cast(Function, numba.njit(function, inline="always"))


class _Kernel:
    """A compiled function that recompiles instead of failing on a corrupt cache or a full disk."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self.function = function
        self.uncached_dispatcher = self._create_dispatcher(cache=False)
        self.dispatcher: Any = None
        self.cache_directory: Path | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.dispatcher is None:
            self._open_cache()
        for recover in self._clear_cache, self._drop_cache:
            try:
                return self.dispatcher(*args, **kwargs)
            except Exception as error:  # unpickling a corrupt file can raise any exception
                # A kernel that has started may have mutated its arguments, so it is not retried.
                if self.cache_directory is None or not _is_raised_by_numba(error):
                    raise
            recover()
        return self.dispatcher(*args, **kwargs)

    def __reduce__(self) -> str:
        """Pickle by name, as a function does."""
        return self.function.__qualname__

    def _create_dispatcher(self, *, cache: bool) -> Any:
        return numba.njit(self.function, nogil=True, error_model="numpy", cache=cache)

    def _open_cache(self) -> None:
        """Create the caching dispatcher. The first call does so, once all globals are defined."""
        with _lock:
            if self.dispatcher is not None:
                return
            self.cache_directory = open_cache_directory(self.function)
            if self.cache_directory is None:
                self.dispatcher = self.uncached_dispatcher
                return
            # Numba reads CACHE_DIR at decoration. Restoring it leaves other libraries unaffected.
            previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(self.cache_directory)
            try:
                self.dispatcher = self._create_dispatcher(cache=True)
            except RuntimeError:  # the function has no source file
                self.dispatcher = self.uncached_dispatcher
            finally:
                numba.config.CACHE_DIR = previous

    def _clear_cache(self) -> None:
        """Delete the cache directory. Code that compiled but was not saved stays in memory."""
        if self.cache_directory is not None:
            shutil.rmtree(self.cache_directory, ignore_errors=True)

    def _drop_cache(self) -> None:
        self.dispatcher = self.uncached_dispatcher


def _is_raised_by_numba(error: Exception) -> bool:
    """Test whether `error` comes from loading, compiling or saving, and not from the kernel."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(module.partition(".")[0] == "numba" for module in modules)


@typeof_impl.register(_Kernel)
def _get_kernel_type(callee: _Kernel, _context: Any) -> Any:
    """Type a kernel that another kernel calls. It is cached as part of its caller."""
    return numba.typeof(callee.uncached_dispatcher)
