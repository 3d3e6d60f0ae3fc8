"""The `dtmrecon sample` command."""

from __future__ import annotations

from typing import Any

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import describe_output, format_count
from dtmrecon.config.options import SampleOptions


@define_command(
    "sample part.stl -o part.ply --count 200000",
    parameters=[
        options.add_source_argument("MESH"),
        options.CLOUD_OUTPUT_OPTION,
        options.add_option_groups(SampleOptions),
    ],
)
def sample(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Sample points on a mesh, uniformly by area.

    Each point has the normal of its triangle, and the color of the mesh at its position.
    """
    dtmrecon.sample(run=run, **arguments)
    input_line = f"Read {format_count(run.facts['faces'], 'triangle')} from {arguments['source']}."
    return CommandOutput(summary_lines=[input_line, *describe_output(run.facts)])
