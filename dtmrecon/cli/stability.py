"""The `dtmrecon stability` command."""

from __future__ import annotations

from typing import Any

import click

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import describe_skipped_points, format_position, format_table
from dtmrecon.config.options import StabilityOptions

# These metrics hold one count for each input, and the summary reports their sums.
SKIPPED_COUNT_KEYS = ("not_finite", "noise_or_withheld")


@define_command(
    "stability clean.ply noisy.ply --m0 0.05",
    parameters=[
        click.argument("a", type=options.PATH_TYPE),
        click.argument("b", type=options.PATH_TYPE),
        options.add_option_groups(StabilityOptions),
    ],
    uses_jit=True,
)
def stability(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Check that two clouds' DTMs differ by at most W2 / sqrt(m0).

    W2 is the 2-Wasserstein distance, the optimal transport cost between the clouds. The maximum
    difference is found by a search, so the reported value is a lower bound. -k refers to the
    points of A.
    """
    result = dtmrecon.stability(run=run, **arguments)
    rows = {
        "m0": f"{result.m0:.6g}",
        "W2": f"{'at most ' * result.w2_is_upper_bound}{result.w2:.6g}",
        "bound": f"{result.bound:.6g}",
        "difference": f"at least {result.sup_difference:.6g}, at {format_position(result.sup_at)}",
    }
    lines = ["Compared {:,} and {:,} points.".format(*run.facts["points"])]
    lines += describe_skipped_points({key: sum(run.facts[key]) for key in SKIPPED_COUNT_KEYS})
    if result.w2_is_upper_bound:
        lines.append("The clouds are too large for exact transport, so W2 is an upper bound.")
    return CommandOutput(format_table(rows), lines)
