"""The `dtmrecon reconstruct` command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import (
    describe_airborne_options,
    describe_input,
    describe_output,
    describe_reconstruction,
    describe_visualizations,
)
from dtmrecon.config.options import ReconstructOptions


@define_command(
    "reconstruct scan.ply --preview scan.png",
    "reconstruct north.laz south.laz -o site.glb --up z --max-faces 500000",
    "reconstruct survey.laz --surface terrain -o dem.tif --preview dem.png",
    "reconstruct hall.ply --viewpoint 0,0,1.5",
    "reconstruct part.stl --add-outliers 0.1 --surface offset -k 20",
    parameters=[
        click.argument(
            "sources", metavar="INPUT...", type=options.PATH_TYPE, nargs=-1, required=True
        ),
        options.add_output_option(
            "MESH",
            "A .ply, .obj, .stl, .off or .glb file, or .tif for terrain and top. "
            "Default: <stem>.mesh.ply in the input's directory.",
            required=False,
        ),
        options.add_option_groups(ReconstructOptions),
    ],
    uses_jit=True,
)
def reconstruct(
    sources: tuple[str, ...], output: str | None, run: dtmrecon.Run, **arguments: Any
) -> CommandOutput:
    """Reconstruct a mesh from a point cloud with outliers.

    No option is required: every parameter is estimated from the data. Multiple inputs are merged
    into one cloud. A mesh input is first sampled uniformly by area. Lengths are in the input's
    units.
    """
    from dtmrecon.io import strip_compression_suffix

    if output is None:
        if len(sources) > 1:
            raise click.UsageError("multiple inputs produce one mesh; specify its path with -o")
        stem = strip_compression_suffix(sources[0]).stem
        output = str(Path(sources[0]).parent / f"{stem}.mesh.ply")
    dtmrecon.reconstruct(sources, output, run=run, **arguments)
    metrics = run.facts
    lines = [
        *describe_input(metrics),
        *describe_reconstruction(metrics),
        *describe_output(metrics),
        *describe_visualizations(metrics),
    ]
    if run.config.surface.kind == "auto":
        lines += describe_airborne_options(metrics)
    return CommandOutput(summary_lines=lines)
