"""The `dtmrecon convert` command."""

from __future__ import annotations

from typing import Any

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import describe_input, describe_output, format_count
from dtmrecon.config.options import ConvertOptions


@define_command(
    "convert scan.e57 -o scan.laz",
    "convert survey.csv -o survey.ply --columns east,north,height",
    "convert site.mesh.ply -o site.stl --recenter",
    parameters=[
        options.add_source_argument("INPUT"),
        options.add_output_option("OUTPUT", "The output file; its suffix selects the format."),
        options.add_option_groups(ConvertOptions),
    ],
)
def convert(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Convert a cloud, a mesh or a field to another format.

    Converting a mesh to a point cloud format writes its vertices.
    """
    result, metrics = dtmrecon.convert(run=run, **arguments), run.facts
    if isinstance(result, dtmrecon.PointCloud):
        lines = [*describe_input(metrics), *describe_output(metrics)]
        if face_count := metrics.get("faces_left_out"):
            lines.append(
                f"Omitted {format_count(face_count, 'triangle')}: the format cannot store faces."
            )
        return CommandOutput(summary_lines=lines)
    contents = format_count(metrics["faces"], "triangle") if "faces" in metrics else "the DTM field"
    return CommandOutput(summary_lines=[*describe_output(metrics, contents)])
