"""The `ground` command: ground and noise classification of an airborne survey."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Unpack

from dtmrecon import io
from dtmrecon.commands.steps.export import (
    check_output_path,
    check_output_supports_properties,
    export_chunks,
    export_cloud,
)
from dtmrecon.commands.steps.ground_classes import compute_ground_classes, merge_point_classes
from dtmrecon.commands.steps.loading import Source, get_source_name, load_cloud, stream_cloud
from dtmrecon.commands.steps.loading.survey_properties import (
    CLASS_PROPERTY_NAMES,
    find_property_name,
)
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.commands.steps.tiling import TilingPolicy, reserve_method_memory
from dtmrecon.config.options import FilePath, GroundOptions, expand_options
from dtmrecon.core.arrays import Indices
from dtmrecon.core.geometry import PointCloud
from dtmrecon.terrain.las_classes import GROUND, HIGH_NOISE, LOW_NOISE

# The measured peak for a loaded point with LAS attributes, if each point is alone in its cell.
IN_MEMORY_BYTES_PER_POINT = 600
# The classes whose point counts are recorded, by metric name.
COUNTED_CLASSES = {"ground": GROUND, "low_noise": LOW_NOISE, "high_noise": HIGH_NOISE}


@expand_options
def ground(
    source: Source, output: FilePath | None = None, **options: Unpack[GroundOptions]
) -> PointCloud | None:
    """Classify the ground and the noise of an airborne survey.

    The property `classification` becomes 2 for ground, 7 for low noise, 18 for high noise and 1
    elsewhere. An input class other than 0, 1 or 2 is kept.

    Parameters
    ----------
    source : path, array of shape (n, 3), PointCloud or Mesh
        The survey, with z up. Its unit is that of its CRS, or meters if it has none.
    output : path, optional
        The cloud file to write.
    classes : int, sequence of int or "all", optional
        The classes to keep. By default every point is kept, including noise and withheld points.

    Returns
    -------
    cloud : PointCloud or None
        The points in input order, with all their attributes and `classification` of shape (n,).
        None if the file was processed in tiles and streamed to `output`.

    Raises
    ------
    InputError
        If an input, an output or an option cannot be used.
    """
    with start_run(options) as run, reserve_method_memory():
        check_output_path(output, "cloud", source)
        check_output_supports_properties(output, "`ground`")
        tiling = TilingPolicy.from_options(options, output, IN_MEMORY_BYTES_PER_POINT)
        if output is not None and tiling.should_stream([source], None, run):
            _classify_streamed_file(source, output, tiling, run)
            return None

        cloud = load_cloud(source, run, keep_noise=True)
        io.reject_geographic_coordinates(cloud, get_source_name(source))
        classes = compute_ground_classes(cloud, tiling, run)
        (cloud,) = _assign_classes([cloud], classes, run)
        export_cloud(cloud, output, run)
    return cloud


def _classify_streamed_file(
    source: Source, output_path: FilePath, tiling: TilingPolicy, run: Run
) -> None:
    chunk_row_count = tiling.memory_budget.max_chunk_rows
    stream = stream_cloud([source], chunk_row_count, run, keep_noise=True, render_splats=False)
    io.reject_geographic_coordinates(next(filter(len, stream())), get_source_name(source))
    classes = compute_ground_classes(stream, tiling, run)
    export_chunks(lambda: _assign_classes(stream(), classes, run), output_path, run)
    run.record_metrics(written=len(classes))


def _assign_classes(
    chunks: Iterable[PointCloud], computed_classes: Indices, run: Run
) -> Iterator[PointCloud]:
    """Yield `chunks` with their class property set, and then record the class counts."""
    counts = Counter[str]()
    for chunk, classes in merge_point_classes(chunks, computed_classes):
        counts.update({key: int((classes == code).sum()) for key, code in COUNTED_CLASSES.items()})
        name = find_property_name(chunk, *CLASS_PROPERTY_NAMES) or "classification"
        yield replace(chunk, properties={**chunk.properties, name: classes})
    run.record_metrics(**counts)
