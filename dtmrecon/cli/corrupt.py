"""The `dtmrecon corrupt` command."""

from __future__ import annotations

from typing import Any

import click

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import describe_input, describe_output
from dtmrecon.config.options import CorruptOptions


@define_command(
    "corrupt part.ply -o noisy.ply --add-outliers 0.1",
    "corrupt part.ply -o noisy.ply --add-outliers 0.5 --outlier-kind clumps --add-noise 0.2",
    parameters=[
        options.add_source_argument("CLOUD"),
        options.CLOUD_OUTPUT_OPTION,
        click.option("--label", is_flag=True, help="Set the property `outlier` to 1 on outliers."),
        options.add_option_groups(CorruptOptions),
    ],
)
def corrupt(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Add synthetic outliers and noise to a point cloud.

    The outliers are appended after the original points. The output is deterministic for a given
    --seed.
    """
    dtmrecon.corrupt(run=run, **arguments)
    return CommandOutput(summary_lines=[*describe_input(run.facts), *describe_output(run.facts)])
