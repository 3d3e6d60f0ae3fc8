"""The `dtmrecon field` command."""

from __future__ import annotations

from typing import Any

import click

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import (
    describe_input,
    describe_output,
    format_count,
    format_grid,
    format_neighborhood,
    format_number,
    format_value_range,
)
from dtmrecon.config.options import AsciiOption, FieldOptions, format_flag


@define_command(
    "field scan.ply -o scan.npz -k 50 --resolution 256",
    "field table.csv --columns all --at queries.csv -o distances.csv --m0 0.01",
    parameters=[
        options.add_source_argument("CLOUD"),
        options.add_output_option(
            "FILE", "A .npz file, or .vti for ParaView; with --at, a table or a cloud."
        ),
        click.option(
            "--at",
            metavar="FILE",
            type=options.PATH_TYPE,
            help="Evaluate at the query points in FILE, in any dimension, instead of on a grid.",
        ),
        options.add_option_groups(FieldOptions, AsciiOption),
    ],
    uses_jit=True,
)
def field(run: dtmrecon.Run, at: str | None, ascii: bool | None, **arguments: Any) -> CommandOutput:
    """Compute the distance to a measure (DTM) of a point cloud.

    The DTM at a position is the root mean square distance to its k nearest points, which is robust
    to outliers. The grid is sized to contain the entire level set at --eta.
    """
    metrics = run.facts
    if at is None:
        dtmrecon.field(run=run, **arguments)
        domain = f"on {format_grid(metrics)}, sized for eta = {format_number(metrics['eta'])}"
    else:
        for name in ("eta", "resolution", "voxel_size"):
            if arguments.pop(name) is not None:
                raise click.UsageError(f"--at uses no grid; omit {format_flag(name)}")
        dtmrecon.field_at(run=run, at=at, ascii=ascii, **arguments)
        domain = f"at {format_count(metrics['queries'], 'point')} of {at}"
        if skipped_count := metrics["queries_not_finite"]:
            domain += f", skipping {format_count(skipped_count, 'row')} without finite coordinates"
    return CommandOutput(
        summary_lines=[
            *describe_input(metrics),
            f"Evaluated the DTM over {format_neighborhood(metrics)}, {domain}.",
            *describe_output(metrics, format_value_range(metrics)),
        ]
    )
