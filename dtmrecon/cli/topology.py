"""The `dtmrecon topology` command."""

from __future__ import annotations

from typing import Any

import click

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import (
    describe_input,
    format_count,
    format_grid,
    format_neighborhood,
    format_table,
)
from dtmrecon.config.options import TopologyOptions

# The singular and any irregular plural, by homology dimension.
FEATURE_NOUNS = (("component", ""), ("loop", ""), ("cavity", "cavities"))
# By the value of the result's `unsettled`.
UNRELIABILITY_MESSAGES = {
    "late": "the Betti numbers are not stable at the level where the sampling gaps close, so "
    "small features may be missing; inspect the curves with --plot.",
    "coarse": "the voxel size is too large for the point spacing, so small features may be "
    "missing; select a region with --crop, or lower --voxel-size.",
    "uneven": "the point spacing differs so much between surfaces that no single level resolves "
    "them all; select one at a time with --crop.",
}


@define_command(
    "topology scan.ply",
    "topology outline.csv --plot curves.png -o features.csv",
    "topology table.csv --columns all --confidence 0.95",
    parameters=[
        options.add_source_argument("CLOUD"),
        options.add_output_option(
            "CSV", "Write each feature's dimension, birth and death.", required=False
        ),
        click.option(
            "--plot",
            metavar="FILE",
            type=options.PATH_TYPE,
            help="Plot the Betti curves and the persistence diagram: .png, .svg or .pdf.",
        ),
        click.option(
            "--confidence",
            type=float,
            metavar="P",
            help="Bootstrap a confidence band at level P, such as 0.95, and count the significant "
            "features. Without -k or --m0, the mass is chosen to detect the most.",
        ),
        options.add_option_groups(TopologyOptions),
    ],
    uses_jit=True,
)
def topology(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Count the components, loops and cavities of a point cloud.

    These are the Betti numbers of the DTM's sublevel set at level eta. The level is chosen in the
    first long range over which they are constant; later ranges describe an over-dilated shape.
    Above three dimensions the DTM-Rips filtration replaces the grid, for up to 5,000 points.
    """
    result, metrics = dtmrecon.topology(run=run, **arguments), run.facts
    rows = {"eta": f"{result.eta:.6g}", "betti": _format_betti_numbers(result.betti)}
    if result.significant is not None:
        rows["band"] = f"± {result.band:.4g}, at a confidence of {metrics['confidence']:g}"
        rows["significant"] = _format_betti_numbers(result.significant)
    rows["dimension"] = f"{result.dimension:.2f}"
    for number, stable in enumerate(result.ranges, 1):
        rows[f"range {number}"] = f"{stable.low:.4g} to {stable.high:.4g}: {list(stable.betti)}"
    domain = f"on {format_grid(metrics)}" if result.grids else "for the DTM-Rips filtration"
    lines = [
        *describe_input(metrics),
        f"Evaluated the DTM over {format_neighborhood(metrics)}, {domain}.",
    ]
    if not result.grids and len(result.betti) < len(FEATURE_NOUNS):
        lines.append(
            "Cavities were not counted: that requires fewer points, such as a subsample of 300."
        )
    if result.resamples:
        subsample_size, point_count = metrics["resampled_points"], metrics["points"]
        population = (
            f"a random subsample of {subsample_size:,} points"
            if subsample_size < point_count
            else "the points"
        )
        lines.append(f"Computed {result.resamples:,} bootstrap resamples of {population}.")
    if len(result.grids) > 1:
        lines.append(
            f"That grid is the largest of {len(result.grids)}, one for each separate point group."
        )
    if result.unsettled:
        lines.append(f"The result is not reliable: {UNRELIABILITY_MESSAGES[result.unsettled]}")
    lines += [f"Wrote {metrics[key]}." for key in ("output", "plot") if key in metrics]
    return CommandOutput(format_table(rows), lines)


def _format_betti_numbers(counts: list[int]) -> str:
    phrases = (
        format_count(count, *nouns) for count, nouns in zip(counts, FEATURE_NOUNS, strict=False)
    )
    return f"{counts}: {', '.join(phrases)}"
