"""The `dtmrecon contour` command."""

from __future__ import annotations

from typing import Any

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import describe_output, describe_reconstruction
from dtmrecon.config.options import ContourOptions


@define_command(
    "contour scan.npz -o scan.mesh.ply --eta 0.02",
    parameters=[
        options.add_source_argument("FIELD"),
        options.MESH_OUTPUT_OPTION,
        options.add_option_groups(ContourOptions),
    ],
    uses_jit=True,
)
def contour(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Extract an isosurface from a saved DTM field.

    FIELD is a .npz file written by `dtmrecon field`. Without --eta, the isovalue is the level that
    the field's grid was sized for.
    """
    dtmrecon.contour(run=run, **arguments)
    return CommandOutput(
        summary_lines=[*describe_reconstruction(run.facts), *describe_output(run.facts)]
    )
