"""The `dtmrecon cluster` command."""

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
    format_neighborhood,
)
from dtmrecon.config.options import ClusterOptions

MAX_LISTED_CLUSTER_SIZES = 8


@define_command(
    "cluster table.csv --columns all -o labeled.csv",
    "cluster photo.jpg -o poster.png --clusters 6",
    parameters=[
        options.add_source_argument("INPUT"),
        options.add_output_option("FILE", "A cloud or a table; an image if INPUT is an image."),
        click.option(
            "--clusters",
            type=click.IntRange(min=1),
            metavar="N",
            help="Merge the modes into N clusters by k-means. Default: one per prominent mode.",
        ),
        click.option(
            "--prominence",
            type=click.FloatRange(min=1),
            metavar="R",
            help="Keep a mode if the DTM at its lowest saddle is at least R times the DTM at the "
            "mode. Default: estimated from the data.",
        ),
        options.add_option_groups(ClusterOptions),
    ],
    uses_jit=True,
)
def cluster(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Cluster a cloud, a table or an image's colors by mean-shift.

    Each point moves to the mean of its nearest neighbors until it converges to a mode. Modes are
    merged unless a region of low density separates them.
    """
    dtmrecon.cluster(run=run, **arguments)
    metrics = run.facts
    if "pixels" in metrics:
        lines = [f"Read {format_count(metrics['pixels'], 'pixel')} from {metrics['inputs'][0]}."]
    else:
        lines = list(describe_input(metrics))
    sizes = ", ".join(f"{size:,}" for size in metrics["sizes"][:MAX_LISTED_CLUSTER_SIZES])
    lines.append(
        f"Mean-shift over {format_neighborhood(metrics)} converged to "
        f"{format_count(metrics['raw_modes'], 'mode')}."
    )
    ellipsis = ", ..." * (metrics["clusters"] > MAX_LISTED_CLUSTER_SIZES)
    contents = f"{format_count(metrics['clusters'], 'cluster')} of size {sizes}{ellipsis}"
    return CommandOutput(summary_lines=[*lines, *describe_output(metrics, contents)])
