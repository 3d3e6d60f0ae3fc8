"""The crop, class and noise filters, which apply alike to loaded and to streamed clouds."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dtmrecon.commands.steps.loading.survey_properties import (
    get_point_classes,
    mask_noise_or_withheld,
)
from dtmrecon.commands.steps.run import Run
from dtmrecon.core.arrays import Mask, Points, compute_box_distances
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.io.tables.table import compute_column_bounds

logger = logging.getLogger(__name__)


class FilterCounts(NamedTuple):
    """The point counts of one pass over the inputs. The field names are `--json` keys.

    A point that several filters reject counts only under the first.
    """

    loaded: int  # finite points that were read
    not_finite: int
    cropped: int
    other_classes: int
    noise_or_withheld: int
    points: int  # points that passed every filter


@dataclass
class FilteredChunkStream:
    """A `ChunkStream` of the points that pass `load.crop`, `load.classes` and the noise filter.

    Attributes
    ----------
    read_named_chunks : starts a pass over the unfiltered chunks, each with its input's name
    run : provides the filter settings; the first complete pass adds its counts to the metrics
    keep_noise : whether to keep the noise and withheld points of LAS files
    apply_crop : whether to apply `load.crop`
    counts : None until a pass is complete
    """

    read_named_chunks: Callable[[], Iterable[tuple[str, PointCloud]]]
    run: Run
    keep_noise: bool = False
    apply_crop: bool = True
    counts: FilterCounts | None = field(default=None, init=False)

    def __call__(self) -> Iterator[PointCloud]:
        """Yield the filtered chunks. Raise an `InputError` at the end if no point passed."""
        classes = self.run.config.load.classes
        crop_box = self.run.config.load.crop if self.apply_crop else None
        counts = Counter(dict.fromkeys(FilterCounts._fields, 0))
        chunk_bounds, has_weights = [], False
        for name, chunk in self.read_named_chunks():
            counts.update(loaded=len(chunk), not_finite=chunk.dropped)
            has_weights |= chunk.weights is not None
            if crop_box is not None and not counts["points"]:  # only the error needs the bounds
                chunk_bounds.append(compute_column_bounds(chunk.points[:, : len(crop_box) // 2]))
            is_kept = np.ones(len(chunk), bool)
            for key, is_rejected in (
                ("cropped", crop_box is not None and ~_mask_inside_box(chunk, crop_box)),
                ("other_classes", _mask_unselected_classes(chunk, classes, name)),
                (
                    "noise_or_withheld",
                    not self.keep_noise and mask_noise_or_withheld(chunk, classes),
                ),
            ):
                if np.any(is_rejected):
                    counts[key] += int((is_kept & is_rejected).sum())
                    is_kept &= np.logical_not(is_rejected)
            counts["points"] += int(is_kept.sum())
            yield chunk if is_kept.all() else chunk.select(is_kept)
        totals = FilterCounts(**counts)
        if totals.loaded and not totals.points:
            raise _build_empty_result_error(totals, chunk_bounds)
        if self.counts is None:
            self.counts = totals
            _record_counts(totals, has_weights, self.run)


def filter_cloud(
    cloud: PointCloud, name: str, run: Run, *, keep_noise: bool = False, apply_crop: bool = True
) -> PointCloud:
    """Filter one loaded cloud, which errors call `name`. See `FilteredChunkStream`."""
    (filtered,) = FilteredChunkStream(lambda: [(name, cloud)], run, keep_noise, apply_crop)()
    return filtered


def _record_counts(counts: FilterCounts, has_weights: bool, run: Run) -> None:
    logger.info(
        "Kept %d of %d finite points: %d are outside --crop, %d not in --classes, "
        "%d noise or withheld; %d more were not finite",
        counts.points, counts.loaded, counts.cropped, counts.other_classes,
        counts.noise_or_withheld, counts.not_finite,
    )  # fmt: skip
    run.accumulate_metrics(**counts._asdict())
    run.record_metrics(weighted=has_weights)


def _mask_unselected_classes(cloud: PointCloud, selected_classes: object, name: str) -> Mask | bool:
    if not isinstance(selected_classes, tuple):
        return False
    if (classes := get_point_classes(cloud)) is None:
        raise InputError(f"{name} has no numeric property `classification`; omit --classes")
    return ~np.isin(classes, selected_classes)


def _mask_inside_box(cloud: PointCloud, box: tuple[float, ...]) -> Mask:
    corners = np.reshape(box, (2, -1))
    axis_count, dimension = corners.shape[1], cloud.points.shape[1]
    if axis_count > dimension:
        raise InputError(f"--crop has {axis_count} axes, but the cloud has only {dimension}")
    return compute_box_distances(cloud.points[:, :axis_count], corners) == 0


def _build_empty_result_error(counts: FilterCounts, chunk_bounds: list[Points]) -> InputError:
    """Name the last filter that rejected a point, and how to relax it."""
    if counts.noise_or_withheld:
        return InputError("every point is withheld or classified as noise; add --classes all")
    if counts.other_classes:
        return InputError("no point is in --classes; `dtmrecon info` lists the file's classes")
    bounds = compute_column_bounds(np.concatenate(chunk_bounds))
    bounds_text = ",".join(f"{coordinate:.10g}" for coordinate in bounds.flat)
    return InputError(f"no point lies in the --crop box; the cloud spans {bounds_text}")
