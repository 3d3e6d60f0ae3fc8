"""The `dtmrecon batch` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import MetricsMapping, format_count
from dtmrecon.config.options import CommonOptions

if TYPE_CHECKING:
    from dtmrecon.commands.batch import BatchOutcome

# In the order that the result line lists them.
COUNTED_STATUSES = ("failed", "made", "remade", "up to date")


@define_command(
    "batch scans -o meshes --previews",
    "batch tiles -o dems --format tif --set surface.kind=terrain --jobs 4",
    parameters=[
        options.add_source_argument("DIRECTORY"),
        options.add_output_option("DIRECTORY", "The output directory; it mirrors the input tree."),
        click.option(
            "--format",
            metavar="SUFFIX",
            default="ply",
            help="ply, obj, stl, off or glb; or tif for terrain and top. Default: ply.",
        ),
        click.option(
            "--previews", is_flag=True, help="Render a preview of each mesh, and write index.html."
        ),
        click.option(
            "-j",
            "--jobs",
            type=int,
            default=1,
            metavar="N",
            help="The number of clouds to process concurrently. Default: 1.",
        ),
        options.add_option_groups(CommonOptions),
    ],
)
def batch(run: dtmrecon.Run, config: tuple[str, ...] | None, **arguments: Any) -> CommandOutput:
    """Reconstruct every point cloud in a directory.

    Outputs that are up to date are skipped. If a cloud fails, the others are still processed and
    the exit status is 1. A file that the batch did not write is never overwritten.
    """
    # `make batch` passes its variables without the shell's tilde expansion.
    config_paths = [Path(path).expanduser() for path in config or ()]
    dtmrecon.batch(run=run, config=config_paths, on_outcome=_print_outcome, **arguments)
    counts, index_path = run.facts["counts"], run.facts["index"]
    totals = ", ".join(
        f"{counts[status]} {status}" for status in COUNTED_STATUSES if status in counts
    )
    summary_lines = [f"To view the results, open {index_path}."] if index_path else []
    return CommandOutput([f"{totals}."], summary_lines, has_failures="failed" in counts)


def _print_outcome(outcome: BatchOutcome) -> None:
    """Print one input's status. With --json it goes to stderr, to keep stdout parsable."""
    parameters = click.get_current_context().params
    if outcome.status == "failed":
        click.echo(f"FAILED      {outcome.name}: {outcome.reason}", err=True)
    elif parameters["quiet"] or outcome.status == "up to date":
        return
    elif outcome.facts is None:
        click.echo(f"ignored     {outcome.name}: {outcome.reason}", err=parameters["as_json"])
    else:
        click.echo(
            f"{outcome.status:<11} {outcome.output}: {_format_output_size(outcome.facts)}",
            err=parameters["as_json"],
        )


def _format_output_size(metrics: MetricsMapping) -> str:
    if "mesh" in metrics:
        return format_count(metrics["mesh"]["faces"], "triangle")
    return "{} x {} cells".format(*metrics["raster"]["shape"])
