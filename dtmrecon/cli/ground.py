"""The `dtmrecon ground` command."""

from __future__ import annotations

from typing import Any

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import (
    describe_assumed_unit,
    describe_input,
    describe_output,
    describe_tiling,
    format_count,
)
from dtmrecon.config.options import GroundOptions


@define_command(
    "ground survey.laz -o classified.laz",
    "ground survey.laz -o classified.laz --max-memory 2GB",
    parameters=[
        options.add_source_argument("CLOUD"),
        options.add_output_option("CLOUD", "A .las, .laz, .ply or .csv file."),
        options.add_option_groups(GroundOptions),
    ],
    uses_jit=True,
)
def ground(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Classify the ground points of an airborne lidar survey.

    All points and attributes are preserved. The LAS class is set to 2 for ground, 7 for low noise,
    18 for high noise if the format supports it, and 1 otherwise. Other classes in the input are
    preserved.
    """
    dtmrecon.ground(run=run, **arguments)
    metrics = run.facts
    return CommandOutput(
        summary_lines=[
            *describe_input(metrics),
            *describe_assumed_unit(metrics),
            f"Classified {format_count(metrics['ground'], 'point')} as ground "
            f"({metrics['ground'] / metrics['points']:.1%}), {metrics['low_noise']:,} as low noise "
            f"and {metrics['high_noise']:,} as high noise.",
            *describe_tiling(metrics),
            *describe_output(metrics),
        ]
    )
