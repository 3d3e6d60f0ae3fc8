"""The `dtmrecon density` command."""

from __future__ import annotations

from typing import Any

import click

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import (
    describe_input,
    describe_output,
    format_neighborhood,
    format_value_range,
)
from dtmrecon.config.options import PointwiseOptions


@define_command(
    "density scan.ply -o density.ply",
    "density table.csv --columns all -o density.csv --estimator knn -k 50 --log",
    parameters=[
        options.add_source_argument("CLOUD"),
        options.CLOUD_OUTPUT_OPTION,
        click.option(
            "--estimator",
            type=click.Choice(["dtm", "knn"], case_sensitive=False),
            default="dtm",
            help="knn uses the distance to the k-th nearest neighbor; dtm is smoother. "
            "Default: dtm.",
        ),
        click.option("--log", is_flag=True, help="Write the natural logarithm of the density."),
        options.add_option_groups(PointwiseOptions),
    ],
    uses_jit=True,
)
def density(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Estimate the probability density at each point, in any dimension."""
    dtmrecon.density(run=run, **arguments)
    metrics = run.facts
    return CommandOutput(
        summary_lines=[
            *describe_input(metrics),
            f"Estimated the density at each point in {metrics['dimension']}D, "
            f"using {format_neighborhood(metrics)}.",
            *describe_output(metrics, format_value_range(metrics)),
        ]
    )
