"""Combining the inputs into one filtered cloud, either in memory or as a stream of chunks."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dtmrecon import io
from dtmrecon.commands.steps.loading.geometry import load_geometry, sample_mesh_surface
from dtmrecon.commands.steps.loading.point_filters import FilterCounts, FilteredChunkStream
from dtmrecon.commands.steps.loading.sources import (
    ChunkStream,
    Source,
    WeightsOption,
    get_source_name,
    get_source_paths,
    is_path,
    normalize_sources,
)
from dtmrecon.commands.steps.loading.splats import are_splats, render_splat_chunks
from dtmrecon.commands.steps.loading.survey_properties import (
    INPUT_INDEX_PROPERTY,
    normalize_survey_properties,
)
from dtmrecon.commands.steps.loading.viewpoints import assign_viewpoints, resolve_input_viewpoints
from dtmrecon.commands.steps.run import Run
from dtmrecon.core import crs
from dtmrecon.core.arrays import Floats
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud, concatenate_clouds, convert_to_cloud
from dtmrecon.runtime.parallel import split_range

logger = logging.getLogger(__name__)


class CountedCloud(NamedTuple):
    """A loaded cloud, and the counts of the points that the filters removed from it."""

    cloud: PointCloud
    counts: FilterCounts


class _OpenInput(NamedTuple):
    name: str
    schema: PointCloud  # has the input's CRS and attributes, but may have no points
    chunks: Iterable[PointCloud]  # can be iterated repeatedly
    viewpoint: Floats | None  # from --viewpoint


def load_cloud(
    sources: Source | Sequence[Source],
    run: Run,
    *,
    weights: WeightsOption = None,
    any_dimension: bool = False,
    sample_meshes: bool = False,
    keep_noise: bool = False,
    as_survey: bool = False,
) -> PointCloud:
    """Load, filter and concatenate `sources`, and record their paths, CRS and point counts.

    Parameters
    ----------
    sources : one source, or several that share a CRS
    weights : the `weights` option
        Only an array is read from here; a property name comes from `load.weights`.
    any_dimension : whether to accept points that are not 3D
    sample_meshes : whether to sample meshes by area and to render splats
        Otherwise a mesh gives its vertices, and splats give their centers.
    keep_noise : whether to keep the noise and withheld points of LAS files
    as_survey : whether to reduce the properties to those of `normalize_survey_properties`

    Returns
    -------
    cloud : in CRS units
    """
    return load_and_count_cloud(
        sources,
        run,
        weights=weights,
        any_dimension=any_dimension,
        sample_meshes=sample_meshes,
        keep_noise=keep_noise,
        as_survey=as_survey,
    ).cloud


def load_and_count_cloud(
    sources: Source | Sequence[Source],
    run: Run,
    *,
    weights: WeightsOption = None,
    any_dimension: bool = False,
    sample_meshes: bool = False,
    keep_noise: bool = False,
    as_survey: bool = False,
) -> CountedCloud:
    """Load a cloud as `load_cloud` does, and also return the counts of its filters."""
    with run.measure_stage("load"):
        inputs = _load_inputs(
            normalize_sources(sources), weights, any_dimension, sample_meshes, run
        )
        stream = _combine_inputs(inputs, run, keep_noise=keep_noise, add_input_index=as_survey)
        clouds = list(stream())
    assert stream.counts is not None
    if sample_meshes and (rendered := _render_if_splats(inputs, clouds, run)) is not None:
        cloud = normalize_survey_properties(rendered) if as_survey else rendered
        return CountedCloud(cloud, stream.counts)
    with run.measure_stage("load"):
        if as_survey:
            clouds = list(map(normalize_survey_properties, clouds))
        else:
            # A property name may have different meanings in two files, so none is merged.
            clouds[1:] = [replace(cloud, properties={}) for cloud in clouds[1:]]
        return CountedCloud(concatenate_clouds(clouds), stream.counts)


def stream_cloud(
    sources: Sequence[Source],
    chunk_row_count: int,
    run: Run,
    *,
    keep_noise: bool = False,
    render_splats: bool = True,
    as_survey: bool = False,
) -> ChunkStream:
    """Open files as a stream of the points that `load_cloud` would return.

    The point counts are recorded when the first pass over the stream is complete.

    Parameters
    ----------
    sources : paths of files that can be read in chunks
    chunk_row_count : the approximate number of points in a chunk
    keep_noise, as_survey : as in `load_cloud`
    render_splats : whether to replace splats with the points of their visible surface
    """
    config, paths = run.config.load, get_source_paths(*sources)
    viewpoints = resolve_input_viewpoints(len(sources), run)
    with run.measure_stage("load"):
        readers = [
            io.ChunkedCloudReader(
                path, chunk_row_count, columns=config.columns, weights=config.weights
            )
            for path in paths
        ]
    logger.info("Streaming %s in chunks of about %d points", ", ".join(paths), chunk_row_count)
    run.record_metrics(inputs=paths)
    inputs = [
        _OpenInput(path, reader.empty_cloud, reader, viewpoint)
        for path, reader, viewpoint in zip(paths, readers, viewpoints, strict=True)
    ]
    stream = _combine_inputs(inputs, run, keep_noise=keep_noise, add_input_index=as_survey)
    if render_splats and (rendered := _render_if_splats(inputs, stream(), run)) is not None:
        cloud = normalize_survey_properties(rendered) if as_survey else rendered
        return lambda: map(cloud.select, split_range(len(cloud), chunk_row_count))
    return (lambda: map(normalize_survey_properties, stream())) if as_survey else stream


def _load_inputs(
    sources: Sequence[Source],
    weights: WeightsOption,
    any_dimension: bool,
    sample_meshes: bool,
    run: Run,
) -> list[_OpenInput]:
    """Load each source whole, as an input with one chunk."""
    weight_values = weights if np.ndim(weights) else None  # type: ignore[arg-type]
    if weight_values is not None and (len(sources) > 1 or is_path(sources[0])):
        raise InputError("an array of weights needs one array or cloud; for files, name a property")
    inputs = []
    for source, viewpoint in zip(sources, resolve_input_viewpoints(len(sources), run), strict=True):
        name = get_source_name(source)
        cloud = _load_as_cloud(source, weight_values, any_dimension, sample_meshes, run)
        logger.info("Loaded %s: %d points in %dD", name, *cloud.points.shape)
        inputs.append(_OpenInput(name, cloud, [cloud], viewpoint))
    if not any(len(item.schema) for item in inputs):
        raise InputError(f"{inputs[0].name} holds no points")
    run.record_metrics(inputs=get_source_paths(*sources))
    return inputs


def _load_as_cloud(
    source: Any, weight_values: Any, any_dimension: bool, sample_meshes: bool, run: Run
) -> PointCloud:
    config = run.config.load
    if is_path(source) and not sample_meshes:
        return io.read_points(
            source, columns=config.columns, weights=config.weights, any_dimension=any_dimension
        )
    geometry = load_geometry(
        source,
        columns=config.columns,
        weights=config.weights,
        any_dimension=any_dimension,
        weight_values=weight_values,
    )
    if isinstance(geometry, PointCloud):
        return geometry
    if config.weights is not None or weight_values is not None:
        raise InputError(
            f"{get_source_name(source)} is a mesh, and --weights applies only to clouds"
        )
    if not sample_meshes:
        return convert_to_cloud(geometry)
    run.accumulate_metrics(sampled=config.count)
    return sample_mesh_surface(geometry, config)


def _combine_inputs(
    inputs: Sequence[_OpenInput], run: Run, *, keep_noise: bool, add_input_index: bool
) -> FilteredChunkStream:
    """Record the common CRS of `inputs`, and chain their chunks into one filtered stream."""
    run.record_crs(crs.resolve_common_crs((item.name, item.schema.crs) for item in inputs))

    def iter_named_chunks() -> Iterator[tuple[str, PointCloud]]:
        for input_index, (name, _, chunks, viewpoint) in enumerate(inputs):
            for chunk in chunks:
                properties = dict(chunk.properties)
                if add_input_index:
                    properties[INPUT_INDEX_PROPERTY] = np.full(len(chunk), input_index, np.int32)
                chunk = assign_viewpoints(chunk, viewpoint)
                yield name, replace(chunk, crs=run.crs, properties=properties)

    return FilteredChunkStream(iter_named_chunks, run, keep_noise)


def _render_if_splats(
    inputs: Sequence[_OpenInput], chunks: Iterable[PointCloud], run: Run
) -> PointCloud | None:
    """Return the rendered points that replace the inputs, or None to use the inputs as they are.

    The offset surface of splats is that of their weighted centers, so it needs no rendering.
    """
    if run.config.surface.is_offset or not are_splats(item.schema for item in inputs):
        return None
    rendered = render_splat_chunks(chunks, run)
    if rendered is not None:
        run.record_metrics(points=len(rendered))
    return rendered
