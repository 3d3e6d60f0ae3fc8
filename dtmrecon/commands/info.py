"""The `info` command: a description of a cloud, a mesh or a field."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Unpack

import numpy as np

from dtmrecon.commands.steps.loading import (
    Source,
    get_source_name,
    get_source_paths,
    is_field_source,
    load_field,
    load_geometry,
)
from dtmrecon.commands.steps.loading.survey_properties import (
    get_point_classes,
    mask_noise_or_withheld,
)
from dtmrecon.commands.steps.previews import (
    PreviewContent,
    check_preview_and_report,
    export_preview_and_report,
)
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.config.options import FilePath, InfoOptions, expand_options
from dtmrecon.core import crs
from dtmrecon.core.arrays import Points
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Field, Mesh, PointCloud
from dtmrecon.runtime.memory import require_memory

# The limit of LAS. A property with more distinct values is not a classification.
MAX_CLASS_COUNT = 256
# The measured peak, which is in the search for self-intersections.
BYTES_PER_FACE = 170


@expand_options
def info(source: Source | Field, **options: Unpack[InfoOptions]) -> dict[str, Any]:
    """Describe a cloud, a mesh or a field.

    Parameters
    ----------
    source : path, array of shape (n, 3), PointCloud, Mesh or Field
        The input.
    preview : path, optional
        An image file to render a cloud or a mesh to.

    Returns
    -------
    description : dict
        Plain values, with lengths in the input's units. It has `inputs`, `crs` and `kind`, and
        further keys by kind:

        - "cloud": `points`, `dimension`, `bounds`, `size`, `properties`, `classes` and others
        - "mesh": `vertices`, `faces`, `closed`, `parts`, `genus`, `area`, `volume`,
          `self_intersections`, `bounds`, `size` and others
        - "field": `grid`, `points`, `m0`, `k`, `q`, `eta`, `min` and `max`

    Raises
    ------
    InputError
        If an input, an output or an option cannot be used.
    """
    preview_path = options["preview"]
    with start_run(options) as run:
        run.record_metrics(inputs=get_source_paths(source))
        check_preview_and_report(preview_path, None, source)
        if is_field_source(source):
            _inspect_field(source, preview_path, run)
        else:
            _inspect_geometry(source, preview_path, run)
    return run.copy_metrics()


def _inspect_field(source: Source | Field, preview_path: FilePath | None, run: Run) -> None:
    if preview_path is not None:
        raise InputError("--preview draws clouds and meshes; contour the field first")
    field = load_field(source, run)
    run.record_metrics(kind="field", **_describe_field(field))


def _inspect_geometry(source: Source | Field, preview_path: FilePath | None, run: Run) -> None:
    with run.measure_stage("load"):
        geometry = load_geometry(source, columns=run.config.load.columns)
    run.record_crs(geometry.crs)
    if isinstance(geometry, Mesh):
        run.record_metrics(kind="mesh", **_describe_mesh(geometry))
        content = PreviewContent(mesh=geometry)
    else:
        run.record_metrics(kind="cloud", **_describe_cloud(geometry))
        if preview_path is not None and not len(geometry):
            raise InputError(f"{get_source_name(source)} holds no points to draw; omit --preview")
        content = PreviewContent(crs.to_uniform_units(geometry), total_point_count=len(geometry))
    export_preview_and_report(content, run, preview_path=preview_path)


def _describe_cloud(cloud: PointCloud) -> dict[str, Any]:
    return {
        "points": len(cloud),
        "dimension": cloud.points.shape[1],
        "not_finite": cloud.dropped,
        **_describe_bounds(cloud.points),
        "normals": cloud.normals is not None,
        "colors": cloud.colors is not None,
        "properties": list(cloud.properties),
        "classes": _count_points_by_class(cloud),
        "noise_or_withheld": int(mask_noise_or_withheld(cloud, None).sum()),
    }


def _count_points_by_class(cloud: PointCloud) -> dict[str, int] | None:
    if (classes := get_point_classes(cloud)) is None:
        return None
    codes, counts = np.unique(classes, return_counts=True)
    if len(codes) > MAX_CLASS_COUNT:
        return None
    return {f"{code:g}": int(count) for code, count in zip(codes, counts, strict=True)}


def _describe_mesh(mesh: Mesh) -> dict[str, Any]:
    from dtmrecon.mesh.queries.intersections import find_self_intersections
    from dtmrecon.mesh.statistics import compute_mesh_statistics

    require_memory(
        len(mesh.faces) * BYTES_PER_FACE,
        f"examining {len(mesh.faces):,} triangles",
        "give a smaller region or a coarser copy",
    )
    return {
        **asdict(compute_mesh_statistics(crs.to_uniform_units(mesh))),
        "self_intersections": int(find_self_intersections(mesh.vertices, mesh.faces).sum()),
        **_describe_bounds(mesh.vertices),
        "normals": mesh.normals is not None,
        "colors": mesh.colors is not None,
    }


def _describe_field(field: Field) -> dict[str, Any]:
    return {
        "grid": asdict(field.grid),
        "points": field.count,
        "m0": field.m0,
        "k": field.m0 * field.count,
        "q": field.q,
        "eta": field.eta,
        "min": float(field.values.min()),
        "max": float(field.values.max()),
    }


def _describe_bounds(points: Points) -> dict[str, Any]:
    if not len(points):
        return {"bounds": None, "size": None}
    lower, upper = points.min(axis=0), points.max(axis=0)
    return {"bounds": [lower.tolist(), upper.tolist()], "size": (upper - lower).tolist()}
