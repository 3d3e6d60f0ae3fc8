"""The `dtmrecon simplify` command."""

from __future__ import annotations

from typing import Any

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import (
    describe_output,
    describe_postprocessing,
    describe_visualizations,
    format_count,
)
from dtmrecon.config.options import SimplifyOptions


@define_command(
    "simplify scan.mesh.ply -o simplified.stl --max-error 0.05",
    "simplify scan.mesh.ply -o web.glb --max-faces 5000 --texture 2048",
    "simplify ground.ply -o filled.ply --fill-holes 20",
    parameters=[
        options.add_source_argument("MESH"),
        options.MESH_OUTPUT_OPTION,
        options.add_option_groups(SimplifyOptions),
    ],
    uses_jit=True,
)
def simplify(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Decimate a mesh, fill its holes, or bake a texture.

    This applies the postprocessing options of `reconstruct` to any mesh. Lengths are in the
    input's units.
    """
    dtmrecon.simplify(run=run, **arguments)
    metrics = run.facts
    lines = [f"Read {format_count(metrics['faces'], 'triangle')} from {metrics['inputs'][0]}."]
    lines += [*describe_postprocessing(metrics), *describe_output(metrics)]
    if intersecting_count := metrics["self_intersections"]:
        lines.append(
            f"The input has self-intersections, which remain in {intersecting_count:,} triangles."
        )
    return CommandOutput(summary_lines=[*lines, *describe_visualizations(metrics)])
