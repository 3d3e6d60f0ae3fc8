"""The `dtmrecon compare` command."""

from __future__ import annotations

from typing import Any

import click

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import (
    MetricsMapping,
    describe_output,
    describe_skipped_points,
    describe_visualizations,
    format_count,
    format_number,
    format_table,
    format_topology,
)
from dtmrecon.config.options import CompareOptions


@define_command(
    "compare scan.mesh.ply part.stl",
    "compare scan.ply part.stl -o deviation.ply --preview deviation.png",
    "compare after.tif before.tif",
    "compare scan.mesh.ply clean.ply --threshold 0.5 --json",
    parameters=[
        click.argument("mesh", metavar="INPUT", type=options.PATH_TYPE),
        click.argument("reference", type=options.PATH_TYPE),
        options.add_output_option(
            "CLOUD",
            "Write the measured points with the property `deviation`, which is positive outside.",
            required=False,
        ),
        click.option(
            "--threshold",
            type=float,
            metavar="D",
            help="The distance tolerance of the F-score and of the preview's color scale. "
            "Default: estimated from the data.",
        ),
        options.add_option_groups(CompareOptions),
    ],
    uses_jit=True,
)
def compare(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Measure the distance from a mesh or a cloud to a reference.

    Distances are exact, from points sampled on each input to the triangles or points of the other,
    and are in the input's units. The deviation is measured from the cloud to the mesh, in either
    argument order; for two meshes or two clouds, it is measured from INPUT to REFERENCE.

    For two terrains, as GeoTIFFs or meshes, the cut and fill volumes are also reported. REFERENCE
    is the earlier surface, and INPUT the later one.
    """
    result = dtmrecon.compare(run=run, **arguments)
    rows = {
        "chamfer": f"{result.chamfer:.4g}",
        "  to reference": f"{result.to_reference:.4g}",
        "  from reference": f"{result.from_reference:.4g}",
        "hausdorff": f"{result.hausdorff:.4g}",
        "f-score": f"{result.f_score:.4f} within {result.threshold:.4g}",
        "  precision": f"{result.precision:.4f}",
        "  recall": f"{result.recall:.4f}",
    }
    if result.normal_consistency is not None:
        rows["normal consistency"] = f"{result.normal_consistency:.4f}"
    metrics = run.facts
    rows |= _format_deviation_rows(metrics)
    rows |= {key: format_topology(metrics[key]) for key in ("mesh", "reference") if metrics[key]}
    if result.same_topology is not None:
        rows["topology"] = "equal" if result.same_topology else "different"
    # The output is always a cloud; "mesh" holds the statistics of INPUT.
    output_lines = describe_output({**metrics, "mesh": None}) if "output" in metrics else ()
    summary_lines = [
        *describe_skipped_points(metrics),
        *_describe_volumes(metrics),
        *output_lines,
        *describe_visualizations(metrics),
    ]
    return CommandOutput(format_table(rows | _format_volume_rows(metrics)), summary_lines)


def _format_volume_rows(metrics: MetricsMapping) -> dict[str, str]:
    if not (volumes := metrics["volumes"]):
        return {}
    unit = metrics["crs"]["unit"] if metrics["crs"] else "unit"
    units = unit.replace("foot", "feet") if "foot" in unit else f"{unit}s"
    return {
        "cut": f"{_format_quantity(volumes['cut'])} cubic {units}",
        "fill": f"{_format_quantity(volumes['fill'])} cubic {units}",
        "  net": f"{'+' * (volumes['net'] > 0)}{_format_quantity(volumes['net'])} cubic {units}",
        "  overlap": f"{_format_quantity(volumes['area'])} square {units}",
    }


def _format_quantity(value: float) -> str:
    return format_number(value) if abs(value) >= 1000 else f"{value:.4g}"


def _describe_volumes(metrics: MetricsMapping) -> list[str]:
    if not metrics["volumes"]:
        return []
    if not metrics["volumes"]["area"]:
        return ["The two surfaces do not overlap horizontally, so there is no cut or fill."]
    after_path, before_path = metrics["inputs"]
    cut, fill, net, area = _format_volume_rows(metrics).values()
    cut, fill = cut.split()[0], fill.split()[0]  # the unit is stated once, after `net`
    return [
        f"From {before_path} (before) to {after_path} (after): cut {cut}, fill {fill}, net {net}, "
        f"over an overlap of {area}."
    ]


def _format_deviation_rows(metrics: MetricsMapping) -> dict[str, str]:
    deviation = metrics["deviation"]
    source, target = metrics["inputs"][:: -1 if deviation["of"] == "reference" else 1]
    sign = "+" * deviation["signed"]
    points = format_count(deviation["count"], "point")
    rows = {
        "deviation": f"{points} of {source} from {target}{'' if sign else ', unsigned'}",
        "  mean": f"{deviation['mean']:{sign}.4g}",
        "  std": f"{deviation['std']:.4g}",
        "  rms": f"{metrics['rms']:.4g}",
        "  range": f"{deviation['min']:{sign}.4g} to {deviation['max']:{sign}.4g}",
    }
    if deviation["signed"]:
        rows["  positive deviation"] = f"{deviation['outside']:.1%}"
    return rows | {
        f"  {percentile}% within": f"{distance:.4g}"
        for percentile, distance in metrics["percentiles"].items()
    }
