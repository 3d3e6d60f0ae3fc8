"""The `dtmrecon clean` command."""

from __future__ import annotations

from typing import Any

import click

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import (
    describe_input,
    describe_orientation,
    describe_outliers,
    describe_output,
)
from dtmrecon.config.options import CleanOptions


@define_command(
    "clean scan.laz -o clean.laz",
    "clean scan.ply -o labeled.ply --label --with-dtm --with-normals",
    parameters=[
        options.add_source_argument("CLOUD"),
        options.CLOUD_OUTPUT_OPTION,
        click.option(
            "--label", is_flag=True, help="Keep every point, and set `outlier` to 1 on outliers."
        ),
        click.option(
            "--with-dtm", is_flag=True, help="Add each point's DTM as the property `dtm`."
        ),
        click.option("--with-normals", is_flag=True, help="Estimate oriented normals."),
        options.add_option_groups(CleanOptions),
    ],
    uses_jit=True,
)
def clean(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Remove the outliers from a point cloud.

    The inliers, which are the points on a surface, keep their order and all their attributes.
    """
    dtmrecon.clean(run=run, **arguments)
    metrics, verb = run.facts, "labeled" if arguments["label"] else "removed"
    return CommandOutput(
        summary_lines=[
            *describe_input(metrics),
            *describe_orientation(metrics),
            *describe_outliers(metrics, verb),
            *describe_output(metrics),
        ]
    )
