"""Text formatting of a run's metrics, for the result tables and the summary on stderr.

`metrics` is `Run.facts`, the mapping that `--json` prints. A `format_` function returns a phrase,
and a `describe_` function yields zero or more complete lines.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

MetricsMapping: TypeAlias = Mapping[str, Any]

# Above this outlier fraction, the user should verify that no surface was classified as outliers.
OUTLIER_WARNING_FRACTION = 0.3
# Above this fraction of inliers far from the mesh, the mesh is missing part of the surface.
UNMESHED_WARNING_FRACTION = 0.05
MAX_LISTED_VIEWPOINTS = 4
# By the values of "viewpoint_sources".
VIEWPOINT_MESSAGES = {
    "given": "Oriented the surface toward {}",
    "read": "Read {} from the input",
    "found": "Found {} from the points",
}
# By the value of "sides_from".
ORIENTATION_MESSAGES = {
    "normals": "Oriented the surface by the input's normals.",
    "above": "Detected an airborne survey, and oriented the surface upward.",
    "splats": "Oriented the surface toward the origins of the rendering rays.",
    "density": "Oriented the surface toward the viewpoint implied by the point density falloff.",
}
# By the value of "ground_from".
GROUND_MESSAGES = {
    "file": "Selected the ground by the input's own classes: {}.",
    "classes": "Selected the ground by --classes: {}.",
    "found": "The input has no ground class; classified {} as ground.",
    "mixed": "Used the ground class of the inputs that have one, and classified the others: {}.",
}


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Format a count and its noun, such as "1,200 points". `plural` defaults to `noun` + "s"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_number(value: float) -> str:
    """Format with three significant digits, or as a grouped integer from 1,000 upward."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e15 else f"{value:.3g}"


def format_position(coordinates: Iterable[float]) -> str:
    """Format a point with enough digits to resolve millimeters in projected coordinates."""
    formatted = (
        f"{value:.3f}" if 1e3 <= abs(value) < 1e12 else f"{value:.6g}" for value in coordinates
    )
    return f"({', '.join(formatted)})"


def format_table(rows: Mapping[str, object]) -> list[str]:
    """Format labels and values as lines with two aligned columns."""
    width = max(map(len, rows))
    return [f"{label:<{width}}  {value}" for label, value in rows.items()]


def format_neighborhood(metrics: MetricsMapping) -> str:
    """Format the DTM's mass, such as "the 20 nearest neighbors (m0 = 0.002)"."""
    k = metrics["k"]
    neighbors = "nearest neighbor" if k <= 1 else f"{format_number(k)} nearest neighbors"
    return f"the {neighbors} (m0 = {metrics['m0']:.3g})"


def format_value_range(metrics: MetricsMapping) -> str:
    return f"values from {format_number(metrics['min'])} to {format_number(metrics['max'])}"


def format_grid(metrics: MetricsMapping) -> str:
    shape = " x ".join(map(str, metrics["grid"]["shape"]))
    return f"a grid of {shape} nodes with spacing {format_number(metrics['grid']['spacing'])}"


def format_topology(statistics: MetricsMapping) -> str:
    """Format a mesh's components and genus, such as "1 closed component of genus 5"."""
    counts = {
        "closed component": statistics["closed_parts"],
        "open component": statistics["parts"] - statistics["closed_parts"],
    }
    text = " and ".join(format_count(count, noun) for noun, count in counts.items() if count)
    if genus := statistics["genus"]:
        text += f" of {'total genus' if statistics['parts'] > 1 else 'genus'} {genus:,}"
    return text


def describe_input(metrics: MetricsMapping) -> Iterator[str]:
    """Describe the loaded points, and those that were skipped or added before processing."""
    inputs = metrics["inputs"]
    source = inputs[0] if len(inputs) == 1 else format_count(len(inputs), "file")
    points = format_count(metrics["loaded"], "point")
    if metrics.get("sampled") == metrics["loaded"] and len(inputs) == 1:
        yield f"{source} is a mesh: sampled {points} uniformly by area."
    elif "sampled" in metrics:
        yield f"Read {points} from {source}, {metrics['sampled']:,} of them sampled by area."
    else:
        yield f"Read {points} from {source}."
    yield from describe_skipped_points(metrics)
    if "rendered" in metrics:
        yield f"Rendered the Gaussian splats to {format_count(metrics['rendered'], 'point')}."
    if (crs := metrics["crs"]) and crs["height_unit"] not in (None, crs["unit"]):
        yield f"Horizontal unit: {crs['unit']}; vertical unit: {crs['height_unit']}."
    additions = []
    if metrics.get("added_outliers"):
        additions.append(format_count(metrics["added_outliers"], "outlier"))
    if metrics.get("added_noise"):
        additions.append(f"noise of standard deviation {format_number(metrics['added_noise'])}")
    if additions:
        yield f"Added {' and '.join(additions)}."


def describe_skipped_points(metrics: MetricsMapping) -> Iterator[str]:
    """Describe how many points each input filter removed."""
    finite_values = "coordinates or weight" if metrics.get("weighted") else "coordinates"
    phrases = [
        f"{format_count(metrics[key], noun)} {reason}"
        for key, noun, reason in (
            ("not_finite", "row", f"without finite {finite_values}"),
            ("cropped", "point", "outside the crop box"),
            ("other_classes", "point", "of other classes"),
            ("noise_or_withheld", "point", "withheld or classified as noise"),
            ("repeated", "duplicate", "of other points"),
        )
        if metrics.get(key)
    ]
    if phrases:
        yield f"Skipped {' and '.join(phrases)}."


def describe_orientation(metrics: MetricsMapping) -> Iterator[str]:
    """Describe the viewpoints, and the evidence that determined the normal orientation."""
    for source, message in VIEWPOINT_MESSAGES.items():
        pairs = zip(metrics["viewpoints"], metrics["viewpoint_sources"], strict=True)
        if positions := [format_position(point) for point, origin in pairs if origin == source]:
            listing = ", ".join(positions[:MAX_LISTED_VIEWPOINTS])
            if len(positions) > MAX_LISTED_VIEWPOINTS:
                listing += f" and {len(positions) - MAX_LISTED_VIEWPOINTS:,} more"
            yield f"{message.format(format_count(len(positions), 'viewpoint'))}: {listing}."
    if metrics["sides_from"] in ORIENTATION_MESSAGES:
        yield ORIENTATION_MESSAGES[metrics["sides_from"]]


def describe_outliers(metrics: MetricsMapping, verb: str = "removed") -> Iterator[str]:
    """Describe the inlier classification. `verb` states what was done to the outliers."""
    outlier_fraction = metrics["outliers"] / metrics["points"]
    yield (
        f"Found {format_count(metrics['inliers'], 'inlier')} and {verb} "
        f"{format_count(metrics['outliers'], 'outlier')} ({outlier_fraction:.1%}), "
        f"using {format_neighborhood(metrics)}."
    )
    if outlier_fraction > OUTLIER_WARNING_FRACTION:
        yield (
            "The outlier fraction is high. If that is unexpected, inspect the outliers with "
            "`reconstruct --preview FILE.png`, and try a larger -k."
        )


def describe_reconstruction(metrics: MetricsMapping) -> Iterator[str]:
    """Describe how the mesh was extracted and postprocessed, for any kind of surface."""
    if metrics["surface"] == "offset":
        yield (
            f"Extracted the offset surface at DTM level eta = {format_number(metrics['eta'])}, "
            f"using {format_neighborhood(metrics)}, on {format_grid(metrics)}."
        )
    elif "raster" in metrics:
        yield from _describe_height_field(metrics)
    else:
        yield from describe_orientation(metrics)
        yield from describe_outliers(metrics)
        yield (
            f"Meshed with voxel size {format_number(metrics['voxel_size'])}, for point spacing "
            f"{format_number(metrics['spacing'])} and noise {format_number(metrics['noise'])}."
        )
        yield from _describe_interpolated_area(metrics["spanned"])
        if metrics["sides_from"] == "shape" and not metrics["mesh"]["closed_parts"]:
            yield "No viewpoint is known. If the normals are reversed, add --flip or --viewpoint."
    yield from describe_tiling(metrics)
    yield from describe_postprocessing(metrics)


def describe_tiling(metrics: MetricsMapping) -> Iterator[str]:
    if "tiles" in metrics:
        yield f"Processed the cloud in {format_count(metrics['tiles'], 'tile')}."


def describe_assumed_unit(metrics: MetricsMapping) -> Iterator[str]:
    if metrics.get("metres_assumed"):
        yield "The input has no coordinate system, so its lengths were assumed to be in meters."


def describe_postprocessing(metrics: MetricsMapping) -> Iterator[str]:
    """Describe flipping, component removal, hole filling, simplification and texture baking."""
    if metrics.get("flipped"):
        yield "Flipped the orientation of the mesh."
    if metrics.get("dropped_parts"):
        yield f"Removed {format_count(metrics['dropped_parts'], 'smaller component')}."
    if "filled_holes" in metrics:
        yield f"Filled {format_count(metrics['filled_holes'], 'hole')}."
    if unfilled_count := metrics.get("unfilled_holes"):
        yield f"Found no valid patch for {format_count(unfilled_count, 'hole')} of that size."
    if metrics.get("unmeshed", 0) > UNMESHED_WARNING_FRACTION:
        yield f"{metrics['unmeshed']:.0%} of the inliers are far from the mesh."
    if "simplified_from" in metrics:
        line = f"Simplified the mesh from {format_count(metrics['simplified_from'], 'triangle')}"
        if "max_error" in metrics:
            line += f", with a maximum error of {format_number(metrics['max_error'])}"
        yield f"{line}."
    if texture_size := metrics.get("texture"):
        yield f"Baked the colors into a texture of {texture_size} x {texture_size} pixels."


def describe_output(metrics: MetricsMapping, contents: str = "") -> Iterator[str]:
    """Describe the output file, its sidecar files, and what it omits or shifts.

    `contents` describes an output that is neither a mesh nor a raster. It defaults to the number
    of points written.
    """
    if metrics.get("raster", {}).get("written"):
        contents = f"a raster of {_format_raster_shape(metrics)} heights"
    elif statistics := metrics.get("mesh"):
        contents = f"{format_count(statistics['faces'], 'triangle')}, {format_topology(statistics)}"
    yield f"Wrote {metrics['output']}: {contents or format_count(metrics['written'], 'point')}."
    if metrics.get("companions"):
        yield f"Keep {' and '.join(metrics['companions'])} in the same directory."
    if metrics.get("shift"):
        yield f"Recentered the mesh: subtract {tuple(metrics['shift'])} to restore its coordinates."
    if metrics.get("not_written"):
        yield f"Omitted what the output format cannot store: {', '.join(metrics['not_written'])}."


def describe_visualizations(metrics: MetricsMapping) -> Iterator[str]:
    if paths := [metrics[key] for key in ("preview", "report") if key in metrics]:
        yield f"To view the result, open {' or '.join(paths)}."


def describe_airborne_options(metrics: MetricsMapping) -> Iterator[str]:
    """Suggest the height-field surfaces if the input is an airborne survey."""
    if metrics.get("airborne"):
        yield (
            "The input appears to be an airborne survey: try --surface terrain (bare earth) "
            "or --surface top (roofs and canopy)."
        )


def _describe_height_field(metrics: MetricsMapping) -> Iterator[str]:
    raster = metrics["raster"]
    yield from describe_assumed_unit(metrics)
    if "ground_from" in metrics:
        ground_points = format_count(metrics["ground"], "point")
        yield GROUND_MESSAGES[metrics["ground_from"]].format(ground_points)
    surface_name = "the terrain" if metrics["surface"] == "terrain" else "the top surface"
    decimal_count = 2 if raster["max"] - raster["min"] > 1 else 4
    min_height, max_height = (f"{raster[key]:,.{decimal_count}f}" for key in ("min", "max"))
    yield (
        f"Rasterized {surface_name} on {_format_raster_shape(metrics)} cells of size "
        f"{format_number(metrics['voxel_size'])}, for pulse spacing "
        f"{format_number(metrics['spacing'])}; heights range from {min_height} to {max_height}."
    )
    yield f"{raster['interpolated']:.1%} of the height field is interpolated across gaps."


def _describe_interpolated_area(area_fraction: float) -> Iterator[str]:
    if not area_fraction:
        yield "None of the mesh area is interpolated across gaps."
    else:
        percentage = f"{area_fraction:.1%}" if area_fraction >= 0.001 else "Less than 0.1%"
        yield f"{percentage} of the mesh area is interpolated across gaps in the data."


def _format_raster_shape(metrics: MetricsMapping) -> str:
    return "{:,} x {:,}".format(*metrics["raster"]["shape"])
