"""The `dtmrecon info` command."""

from __future__ import annotations

from typing import Any

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import CommandOutput, define_command
from dtmrecon.cli.summary_text import (
    MetricsMapping,
    describe_visualizations,
    format_count,
    format_position,
    format_table,
    format_topology,
)
from dtmrecon.config.options import InfoOptions


@define_command(
    "info scan.laz",
    "info scan.mesh.ply --preview mesh.png",
    parameters=[options.add_source_argument("FILE"), options.add_option_groups(InfoOptions)],
)
def info(run: dtmrecon.Run, **arguments: Any) -> CommandOutput:
    """Print the statistics of a cloud, a mesh or a field."""
    statistics = dtmrecon.info(run=run, **arguments)
    formatters = {
        "cloud": _format_cloud_rows,
        "mesh": _format_mesh_rows,
        "field": _format_field_rows,
    }
    rows = formatters[statistics["kind"]](statistics)
    if crs := statistics["crs"]:
        rows |= _format_crs_rows(crs)
    return CommandOutput(
        result_lines=format_table({"kind": statistics["kind"], **rows}),
        summary_lines=list(describe_visualizations(statistics)),
    )


def _format_cloud_rows(statistics: MetricsMapping) -> dict[str, str]:
    rows = {"points": f"{statistics['points']:,}"}
    if skipped_count := statistics["not_finite"]:
        rows["skipped"] = f"{format_count(skipped_count, 'row')} without finite coordinates"
    if class_counts := statistics["classes"]:
        rows["classes"] = "; ".join(f"{name}: {count:,}" for name, count in class_counts.items())
    if statistics["noise_or_withheld"]:
        rows["noise or withheld"] = f"{statistics['noise_or_withheld']:,}"
    return rows | _format_bounds_rows(statistics) | _format_attribute_rows(statistics)


def _format_mesh_rows(statistics: MetricsMapping) -> dict[str, str]:
    rows = {
        "vertices": f"{statistics['vertices']:,}",
        "triangles": f"{statistics['faces']:,}",
        "topology": format_topology(statistics),
        "area": f"{statistics['area']:.6g}",
    }
    if statistics["volume"] is not None:
        rows["volume"] = f"{statistics['volume']:.6g}"
    if statistics["boundary_loops"]:
        rows["boundary"] = format_count(statistics["boundary_loops"], "loop")
    degenerate_count = statistics["empty_faces"]
    intersecting_count = statistics["self_intersections"]
    defects = {
        "non-manifold": not statistics["manifold"],
        "inconsistent winding": not statistics["oriented"],
        "inward orientation": (statistics["volume"] or 0) < 0,
        format_count(degenerate_count, "degenerate triangle"): degenerate_count,
        f"{intersecting_count:,} self-intersecting triangles": intersecting_count,
    }
    rows["defects"] = (
        ", ".join(name for name, is_present in defects.items() if is_present) or "none"
    )
    return rows | _format_bounds_rows(statistics) | _format_attribute_rows(statistics)


def _format_field_rows(statistics: MetricsMapping) -> dict[str, str]:
    return {
        "nodes": " x ".join(map(str, statistics["grid"]["shape"])),
        "origin": format_position(statistics["grid"]["origin"]),
        "spacing": f"{statistics['grid']['spacing']:.6g}",
        "points": f"{statistics['points']:,}",
        **{key: f"{statistics[key]:.6g}" for key in ("k", "m0", "q", "eta", "min", "max")},
    }


def _format_bounds_rows(statistics: MetricsMapping) -> dict[str, str]:
    if statistics["bounds"] is None:
        return {}
    min_corner, max_corner = map(format_position, statistics["bounds"])
    return {
        "min corner": min_corner,
        "max corner": max_corner,
        "size": " x ".join(f"{length:.6g}" for length in statistics["size"]),
    }


def _format_attribute_rows(statistics: MetricsMapping) -> dict[str, str]:
    names = [name for name in ("normals", "colors") if statistics[name]]
    return {"attributes": ", ".join(names + statistics.get("properties", [])) or "none"}


def _format_crs_rows(crs: MetricsMapping) -> dict[str, str]:
    rows = {"crs": crs["name"], "unit": crs["unit"]}
    if crs["definition"].startswith("EPSG"):
        rows["crs"] += f" ({crs['definition']})"
    if crs["height_unit"] not in (None, crs["unit"]):
        rows["unit"] += f"; vertical: {crs['height_unit']}"
    return rows
