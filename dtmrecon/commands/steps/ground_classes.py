"""The ground stage: LAS classes for an airborne survey, computed in memory or in tiles."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from dtmrecon import io
from dtmrecon.commands.steps.loading import ChunkStream
from dtmrecon.commands.steps.loading.survey_properties import (
    get_point_classes,
    get_return_numbers,
    mask_noise_or_withheld,
)
from dtmrecon.commands.steps.run import Run
from dtmrecon.commands.steps.tiling import (
    TilingPolicy,
    as_chunk_stream,
    open_survey_tile_context,
    reserve_cloud_memory,
)
from dtmrecon.core import crs
from dtmrecon.core.arrays import Indices, Mask
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.runtime.memory import release_mapped_pages, write_to_memory_map
from dtmrecon.terrain.las_classes import GROUND, HIGH_NOISE, NEVER_CLASSIFIED, UNCLASSIFIED

logger = logging.getLogger(__name__)

# The input classes that a computed class replaces. Any other, such as a building, is kept.
REPLACEABLE_CLASSES = (NEVER_CLASSIFIED, UNCLASSIFIED, GROUND)


def compute_ground_classes(
    points: ChunkStream | PointCloud, tiling: TilingPolicy, run: Run
) -> Indices:
    """Classify each point as ground, low noise, high noise or unclassified.

    Parameters
    ----------
    points : in CRS units, or in meters if the run has no CRS

    Returns
    -------
    classes : shape (point_count,), LAS class codes in input order
        After a tiled run, this is a memory map of an unnamed file.
    """
    from dtmrecon.out_of_core.stages.ground import classify_ground_in_tiles
    from dtmrecon.terrain.classification.ground import classify_ground

    if run.crs is None:
        logger.info("Assuming meters for ground classification, because no CRS is declared")
    run.record_metrics(metres_assumed=run.crs is None)
    if isinstance(points, PointCloud) and not tiling.should_tile(len(points)):
        with run.measure_stage("ground"):
            return classify_ground(*_iter_ground_candidates([points], run))
    stream = as_chunk_stream(points, tiling)
    with (
        reserve_cloud_memory(points),
        open_survey_tile_context(
            lambda: _iter_ground_candidates(stream(), run), tiling, run
        ) as context,
        run.measure_stage("ground"),
    ):
        tile_count, class_blocks = classify_ground_in_tiles(
            context.stored_cloud, context.coarse_cloud.points, tiling.memory_budget, context.execute
        )
        run.record_metrics(tiles=tile_count)
        return write_to_memory_map(class_blocks, np.uint8, tiling.scratch_directory)


def merge_point_classes(
    chunks: Iterable[PointCloud], computed_classes: Indices
) -> Iterator[tuple[PointCloud, Indices]]:
    """Merge the result of `compute_ground_classes` with the classes that `chunks` already have.

    Yields
    ------
    chunk : unchanged
    classes : shape (len(chunk),)
        The computed class where the input's is missing or in `REPLACEABLE_CLASSES`, and otherwise
        the input's. High noise becomes unclassified if the chunk's format has no such class.
    """
    start = 0
    for chunk in chunks:
        classes = np.array(computed_classes[start : start + len(chunk)])
        start += len(chunk)
        release_mapped_pages(computed_classes)
        if not io.has_high_noise_class(chunk.header):
            classes[classes == HIGH_NOISE] = UNCLASSIFIED
        if (input_classes := get_point_classes(chunk)) is not None:
            is_replaced = np.isin(input_classes, REPLACEABLE_CLASSES) | np.isnan(input_classes)
            classes = np.where(is_replaced, classes, input_classes).astype(input_classes.dtype)
        yield chunk, classes


def _iter_ground_candidates(chunks: Iterable[PointCloud], run: Run) -> Iterator[PointCloud]:
    """Yield the coordinates in meters, with weight 0 where the file rules out ground, else 1."""
    has_candidates = False
    for chunk in chunks:
        if get_point_classes(chunk) is None and "classification" in chunk.properties:
            raise InputError("the property `classification` is not numeric; rename it")
        is_candidate = ~(mask_noise_or_withheld(chunk, None) | _mask_early_returns(chunk))
        has_candidates |= bool(is_candidate.any())
        yield PointCloud(
            chunk.points * crs.get_meters_per_unit(run.crs), weights=is_candidate.astype(np.uint8)
        )
    if not has_candidates:
        raise InputError(
            "every point is withheld, noise, or followed by a later return; give the last returns"
        )


def _mask_early_returns(cloud: PointCloud) -> Mask:
    """Mark the returns before their pulse's last, which cannot be ground. 0 means unrecorded."""
    return_numbers, return_counts = get_return_numbers(cloud)
    return (return_numbers > 0) & (return_numbers < return_counts)
