"""Printing of the library's log records, for `-vv` and `-vvv`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOGGER_NAME = "dtmrecon"
LOG_FORMAT = "%(levelname)s %(name)s: %(message)s"
# The number of -v flags from which each level is printed. A single -v prints only the timings.
INFO_VERBOSITY = 2
DEBUG_VERBOSITY = 3


@contextmanager
def print_log_records(verbosity: int, print_line: Callable[[str], None]) -> Iterator[None]:
    """Print the library's log records inside the context, and restore its logger on exit.

    Parameters
    ----------
    verbosity : the number of -v flags; below `INFO_VERBOSITY` the logger is not modified
    print_line : prints one formatted record; it may be called from any thread
    """
    if verbosity < INFO_VERBOSITY:
        yield
        return
    logger, handler = logging.getLogger(LOGGER_NAME), _LineHandler(print_line)
    previous_level, previous_propagate = logger.level, logger.propagate
    try:
        logger.setLevel(logging.DEBUG if verbosity >= DEBUG_VERBOSITY else logging.INFO)
        logger.propagate = False  # a handler on the root logger would print each record again
        logger.addHandler(handler)
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate
        handler.close()


class _LineHandler(logging.Handler):
    """A logging handler that passes each formatted record to `print_line`."""

    def __init__(self, print_line: Callable[[str], None]) -> None:
        super().__init__()
        self._print_line = print_line
        self.setFormatter(logging.Formatter(LOG_FORMAT))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._print_line(self.format(record))
        except Exception:  # as in the standard handlers: a logging failure must not stop the run
            self.handleError(record)
