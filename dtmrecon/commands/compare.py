"""The `compare` command: distances between a mesh or a cloud and a reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Unpack

from dtmrecon import io
from dtmrecon.analysis.comparison.surface_metrics import SurfaceComparison, compare_surfaces
from dtmrecon.commands.steps.export import check_output_path, export_point_values
from dtmrecon.commands.steps.loading import (
    Source,
    convert_to_shared_units,
    get_source_name,
    get_source_paths,
    is_path,
    load_geometry,
)
from dtmrecon.commands.steps.loading.point_filters import filter_cloud
from dtmrecon.commands.steps.previews import check_preview_and_report, export_deviation_map
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.config.options import CompareOptions, FilePath, expand_options
from dtmrecon.core import crs
from dtmrecon.core.errors import InputError, OptionError
from dtmrecon.core.geometry import Mesh, PointCloud
from dtmrecon.runtime.memory import require_memory

# The measured peak. It is checked because a small raster file can expand to a very large mesh.
BYTES_PER_FACE = 240


@expand_options
def compare(
    mesh: Source,
    reference: Source,
    output: FilePath | None = None,
    *,
    threshold: float | None = None,
    **options: Unpack[CompareOptions],
) -> SurfaceComparison:
    """Measure the distances between two aligned meshes or clouds, and compare their topology.

    Deviations are measured at the cloud's points if the other input is a mesh, and otherwise at
    the points or the surface samples of the first input.

    Parameters
    ----------
    mesh, reference : path, array of shape (n, 3), PointCloud or Mesh
        The two inputs. Either may be a mesh, a GeoTIFF of heights or a cloud.
    output : path, optional
        The cloud file to write the measured points to, with the property `deviation`. That is
        positive outside a mesh, and unsigned between two clouds.
    threshold : float, optional
        The distance within which a point counts as matched, and the end of the preview's color
        scale. For matching, the default is 0.5% of the diagonal of the reference's bounding box.
    preview : path, optional
        An image file to render a color map of the deviations to.
    count : int, optional
        The number of points to sample by area on each mesh.
    seed : int, optional
        The seed of that sampling.

    Returns
    -------
    comparison : SurfaceComparison
        Has the distances `chamfer`, `hausdorff`, `to_reference`, `from_reference` and `rms`, in
        the input's unit of x; the fractions `precision`, `recall` and `f_score`; and
        `normal_consistency`, `same_topology`, `percentiles` and `deviation`. For two height
        fields, `volumes` has the cut and the fill, with `reference` as the earlier surface.

    Raises
    ------
    InputError
        If an input, an output or an option cannot be used.
    """
    sources, preview_path = (mesh, reference), options["preview"]
    with start_run(options) as run:
        if threshold is not None and not 0 < threshold < math.inf:
            raise OptionError(f"--threshold should be greater than 0, not {threshold}")
        check_output_path(output, "cloud", *sources)
        check_preview_and_report(preview_path, None, *sources)

        config = run.config.load
        with run.measure_stage("load"):
            inputs = _filter_clouds(_load_pair(*sources, config.columns), sources, run)
        first, second = convert_to_shared_units(run, *zip(inputs, sources, strict=True))
        _require_comparison_memory(inputs)
        with run.measure_stage("compare"):
            comparison, deviations = compare_surfaces(
                first, second, sample_count=config.count, seed=config.seed, threshold=threshold
            )
        run.record_metrics(inputs=get_source_paths(*sources), **asdict(comparison))

        measured = inputs[1] if comparison.deviation.of == "reference" else inputs[0]
        if isinstance(measured, Mesh):  # The deviations are those of its surface samples.
            measured = crs.to_crs_units(deviations.cloud, run.crs)
        if output is not None:
            export_point_values(measured, "deviation", deviations.values, output, run)
        export_deviation_map(deviations, comparison, preview_path, run, limit=threshold)
    return comparison


def _load_pair(first: Source, reference: Source, columns: str | None) -> list[Mesh | PointCloud]:
    """Load both inputs. `columns` applies to each cloud file or, with none, to `reference`."""
    geometry = _load_cloud_or_mesh(first, columns)
    if is_path(first) and isinstance(geometry, PointCloud):
        return [geometry, _load_cloud_or_mesh(reference, columns)]
    return [geometry, load_geometry(reference, columns=columns)]


def _load_cloud_or_mesh(source: Any, columns: str | None) -> Mesh | PointCloud:
    """Load a cloud file with `columns`, which it may need, and a mesh file without them."""
    if columns is None or not is_path(source):
        return load_geometry(source)
    suffix = io.strip_compression_suffix(source).suffix.lower()
    has_mesh_suffix = suffix in io.MESH_SUFFIXES + io.HEIGHT_SUFFIXES
    may_be_mesh = has_mesh_suffix and io.estimate_point_count(source) is None
    if may_be_mesh and isinstance(geometry := load_geometry(source), Mesh):
        return geometry
    return load_geometry(source, columns=columns)


def _filter_clouds(
    geometries: Sequence[Mesh | PointCloud], sources: Sequence[Source], run: Run
) -> list[Mesh | PointCloud]:
    """Apply the class and noise filters to each cloud. The recorded counts are their sums."""
    if all(isinstance(geometry, Mesh) for geometry in geometries):
        run.reject_unused_options(["load.classes"], "a mesh")
    filtered = []
    for geometry, name in zip(geometries, map(get_source_name, sources), strict=True):
        if isinstance(geometry, PointCloud):
            if not len(geometry):
                raise InputError(f"{name} holds no points")
            geometry = filter_cloud(geometry, name, run, apply_crop=False)
        filtered.append(geometry)
    return filtered


def _require_comparison_memory(geometries: Sequence[Mesh | PointCloud]) -> None:
    face_count = sum(len(geometry.faces) for geometry in geometries if isinstance(geometry, Mesh))
    require_memory(
        face_count * BYTES_PER_FACE,
        f"comparing {face_count:,} triangles",
        "compare a smaller region or a coarser copy",
    )
