"""The `dtmrecon` command line: one module per subcommand, and the only package that prints.

No numerical library is imported until a subcommand runs, so that `--help` is immediate.
"""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
from contextlib import suppress
from importlib import import_module

import click

# Net object allocations between two garbage collections of the youngest generation.
GC_THRESHOLD = 500_000
# In the order that help lists them. Each is a module that defines a command of the same name.
COMMAND_NAMES = (
    "reconstruct",
    "batch",
    "clean",
    "ground",
    "simplify",
    "info",
    "convert",
    "compare",
    "sample",
    "corrupt",
    "field",
    "contour",
    "topology",
    "stability",
    "density",
    "cluster",
    "config",
)


class LazyGroup(click.Group):
    """A command group that imports a subcommand's module on first use."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_NAMES:
            return None
        return getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)


@click.group(
    cls=LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Start with: dtmrecon reconstruct scan.ply",
)
@click.version_option(package_name="dtmrecon", prog_name="dtmrecon")
def main() -> None:
    """Reconstruct meshes from point clouds with outliers, without normals or parameter tuning."""


def run() -> None:
    """Run `main` as the process entry point, which may change process-wide settings."""
    # Imports allocate many objects and no garbage, and traversing them takes about 0.1 s.
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    # dtmrecon has its own thread pool, with which OpenBLAS's busy-waiting threads would compete.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name may not be encodable on stdout
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main(prog_name="dtmrecon")
    except OSError as error:  # commands handle file errors, so this is from stdout or stderr
        with suppress(OSError):
            reason = (error.strerror or str(error)).lower()
            click.echo(f"Error: cannot print the results: {reason}; redirect stdout", err=True)
        os._exit(1)  # a normal exit would flush the failed stream again
