"""Terminal interaction during a command: the progress bar, notices and termination signals."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import cache
from typing import Any

import click

from dtmrecon.runtime.parallel import running

# Time allowed for stack unwinding after a signal. A thread that is compiling can take longer.
SHUTDOWN_TIMEOUT_SECONDS = 0.8
# Steps shorter than this show no progress bar.
BAR_DELAY_SECONDS = 0.3
# Shells report termination by a signal as this offset plus the signal number.
SIGNAL_EXIT_STATUS_OFFSET = 128


@contextmanager
def report_progress(*, quiet: bool, uses_jit: bool) -> Iterator[Callable[[str], None]]:
    """Show a progress bar if stderr is a terminal, and a notice if kernels are compiled.

    Parameters
    ----------
    quiet : show neither
    uses_jit : whether the command may compile kernels; the notice requires importing Numba

    Yields
    ------
    print_line : prints a line on stderr above the progress bar, from any thread
    """
    with ExitStack() as stack:
        progress_bar = stack.enter_context(closing(_ProgressBar()))
        if not quiet and sys.stderr.isatty():
            stack.enter_context(running(progress=progress_bar.update))
        if not quiet and uses_jit:
            stack.enter_context(_report_compilation(progress_bar.print_line))
        yield progress_bar.print_line


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    """Convert SIGINT, SIGTERM and SIGHUP to SystemExit, so that temporary files are removed.

    The process is forced to exit if unwinding takes longer than `SHUTDOWN_TIMEOUT_SECONDS`.
    """
    exit_statuses: list[int] = []  # empty until the first signal, which determines the status

    def handle_signal(signal_number: int, _frame: object) -> None:
        if not exit_statuses:
            exit_statuses.append(SIGNAL_EXIT_STATUS_OFFSET + signal_number)
            with suppress(OSError):  # after SIGHUP the terminal may be closed
                os.write(2, b"\nInterrupted.\n")
            timer = threading.Timer(SHUTDOWN_TIMEOUT_SECONDS, _terminate_process, exit_statuses)
            timer.daemon = True
            timer.start()
        raise SystemExit(exit_statuses[0])

    with ExitStack() as stack:
        for signal_number in _get_termination_signals():
            if threading.current_thread() is threading.main_thread():
                previous_handler = signal.signal(signal_number, handle_signal)
                stack.callback(signal.signal, signal_number, previous_handler)
        try:
            yield
        finally:
            if exit_statuses:  # the interrupted library may have raised another exception
                raise SystemExit(exit_statuses[0])


def _get_termination_signals() -> list[signal.Signals]:
    sighup = getattr(signal, "SIGHUP", None)
    # Under nohup, SIGHUP is ignored and must remain so.
    optional_signals = [sighup] if sighup and signal.getsignal(sighup) != signal.SIG_IGN else []
    return [signal.SIGINT, signal.SIGTERM, *optional_signals]


def _terminate_process(exit_status: int) -> None:
    """Kill the child processes, remove the temporary files, and exit without unwinding."""
    import psutil

    from dtmrecon.io.temporary_files import remove_active_temporary_paths

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    remove_active_temporary_paths()
    os._exit(exit_status)


class _ProgressBar:
    """A single progress bar on stderr, which shows the current step."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._is_visible = False
        self._lock = threading.RLock()  # worker threads call print_line

    def update(self, label: str, completed: int, total: int) -> None:
        """Advance the bar, or replace it if `label` or `total` identifies a new step."""
        from tqdm import tqdm

        with self._lock:
            if self._bar is None or (self._bar.desc, self._bar.total) != (label, total):
                self.close()
                self._bar = tqdm(
                    desc=label,
                    total=total,
                    leave=False,
                    delay=BAR_DELAY_SECONDS,
                    bar_format="{l_bar}{bar}| {remaining} left",
                )
                self._is_visible = BAR_DELAY_SECONDS <= 0
            if self._bar.update(completed - self._bar.n):
                self._is_visible = True
            if completed == total:
                self.close()

    def print_line(self, line: str) -> None:
        """Print `line` on stderr, and redraw a visible bar below it."""
        # tqdm.write would also draw a bar that is still delayed, which close() does not erase.
        with self._lock:
            if self._is_visible:
                self._bar.clear()
            click.echo(line, err=True)
            if self._is_visible:
                self._bar.refresh()

    def close(self) -> None:
        with self._lock:
            self._is_visible = False
            if self._bar is not None:
                self._bar.close()
                self._bar = None


def _report_compilation(print_line: Callable[[str], None]) -> AbstractContextManager[Any]:
    from dtmrecon.runtime.kernel_cache import register_compilation_listener

    @cache  # prints once, however many kernels are compiled
    def print_notice() -> None:
        print_line("Compiling kernels for this machine; later runs load them from the cache.")

    return register_compilation_listener(print_notice)
