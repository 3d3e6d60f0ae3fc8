"""The `clean` command: outlier removal that keeps the points' order and attributes."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import starmap
from typing import NamedTuple, Unpack

import numpy as np

from dtmrecon import io
from dtmrecon.commands.steps.clouds import ChunkClassifier, InlierClassifier, open_cloud
from dtmrecon.commands.steps.export import (
    check_output_path,
    check_output_supports_properties,
    export_chunks,
    export_cloud,
)
from dtmrecon.commands.steps.loading import (
    ChunkStream,
    Source,
    WeightsOption,
    get_source_name,
    get_source_paths,
    load_cloud,
    stream_cloud,
)
from dtmrecon.commands.steps.loading.splats import (
    are_splats,
    build_splat_classifier,
    render_splat_chunks,
)
from dtmrecon.commands.steps.loading.survey_properties import mask_noise_or_withheld
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.commands.steps.surfaces import sample_coarse_level
from dtmrecon.commands.steps.tiling import TilingPolicy, reserve_method_memory
from dtmrecon.config.options import CleanOptions, FilePath, expand_options
from dtmrecon.core import crs
from dtmrecon.core.arrays import Mask, Points
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.dtm.distance import DTM
from dtmrecon.runtime.memory import get_memory_budget

logger = logging.getLogger(__name__)

# A loaded cloud, its labels and its copy without outliers, doubled to leave memory for a tile.
BYTES_PER_LOADED_POINT = 800


class _PointClassification(NamedTuple):
    is_inlier: Mask  # shape (point_count,)
    normals: Points  # shape (point_count, 3), in uniform units
    median_k: float


@expand_options
def clean(
    source: Source,
    output: FilePath | None = None,
    *,
    label: bool = False,
    with_dtm: bool = False,
    with_normals: bool = False,
    **options: Unpack[CleanOptions],
) -> PointCloud | None:
    """Remove the outliers of a cloud, keeping the points that lie on a surface.

    An option left as None comes from the configuration or is chosen from the data. Lengths are in
    the input's units.

    Parameters
    ----------
    source : path, array of shape (n, 3), PointCloud or Mesh
        The input. A mesh gives its vertices.
    output : path, optional
        The cloud file to write.
    label : bool, optional
        Keep every point, and add the uint8 property `outlier`: 1 or 0.
    with_dtm : bool, optional
        Add the property `dtm`: the distance to the measure at each point, as a length.
    with_normals : bool, optional
        Set oriented normals, which are zero at outliers.
    viewpoint : array of shape (3,), optional
        The sensor position. By default it is read or estimated.
    flip : bool, optional
        Reverse the normals that `with_normals` sets.

    Returns
    -------
    cloud : PointCloud or None
        The inliers, with `points` of shape (inlier_count, 3), in input order and with all their
        attributes. None if the file was too large for memory and was streamed to `output`.

    Raises
    ------
    NoSurfaceError
        If the cloud contains no surface.
    InputError
        If an input, an output or an option cannot be used.
    """
    with (
        start_run(options, extra_keys=["surface.noise", "surface.smoothing"]) as run,
        reserve_method_memory(),
    ):
        check_output_path(output, "cloud", source)
        if label or with_dtm:
            check_output_supports_properties(output, "--label" if label else "--with-dtm")
        tiling = TilingPolicy.from_options(options, output)
        cleaner = _ChunkCleaner(run, label, with_normals)
        if output is not None and _should_stream(source, options["weights"], tiling, run):
            if with_dtm:
                raise InputError("--with-dtm needs the whole cloud in memory; raise --max-memory")
            _clean_streamed_file(source, output, tiling, cleaner, run)
            return None

        cloud = load_cloud(source, run, weights=options["weights"], keep_noise=label)
        io.reject_geographic_coordinates(cloud, get_source_name(source))
        candidates = cleaner.select_candidates(cloud)
        classification = _classify_candidates(candidates, tiling, run)
        if with_dtm:
            cloud = _add_dtm_property(cloud, candidates, classification.median_k, run)
        cloud = cleaner.apply(cloud, classification.is_inlier, classification.normals)
        cleaner.record_counts()
        export_cloud(cloud, output, run)
    return cloud


@dataclass
class _ChunkCleaner:
    """Prepares a cloud or its chunks for classification, applies the result, and keeps counts.

    With `label`, the noise and withheld points of a LAS file are still present. They are not
    candidates for classification, and are labeled as outliers.
    """

    run: Run
    label: bool
    with_normals: bool
    inlier_count: int = 0
    outlier_count: int = 0
    excluded_count: int = 0  # the outliers that were not candidates

    def select_candidates(self, cloud: PointCloud) -> PointCloud:
        """Return the points of `cloud` that are to be classified, in uniform units."""
        is_excluded = mask_noise_or_withheld(cloud, self.run.config.load.classes)
        return crs.to_uniform_units(cloud.select(~is_excluded) if is_excluded.any() else cloud)

    def apply(
        self, cloud: PointCloud, candidate_inlier_mask: Mask, candidate_normals: Points
    ) -> PointCloud:
        """Remove or label the outliers of `cloud`, given the classification of its candidates."""
        is_candidate = ~mask_noise_or_withheld(cloud, self.run.config.load.classes)
        is_inlier = np.zeros(len(cloud), bool)
        is_inlier[is_candidate] = candidate_inlier_mask
        self.inlier_count += int(candidate_inlier_mask.sum())
        self.outlier_count += int((~is_inlier).sum())
        self.excluded_count += int((~is_candidate).sum())
        if self.with_normals:
            if self.run.config.surface.flip:
                candidate_normals = 0.0 - candidate_normals  # Negation would turn 0.0 into -0.0.
            normals = np.zeros_like(cloud.points)
            normals[is_candidate] = candidate_normals
            normals = crs.scale_normals(normals, 1 / crs.get_axis_scales(cloud.crs))
            cloud = replace(cloud, normals=normals)
        if not self.label:
            return cloud.select(is_inlier)
        labels = (~is_inlier).astype(np.uint8)
        return replace(cloud, properties={**cloud.properties, "outlier": labels})

    def reset_counts(self) -> None:
        self.inlier_count = self.outlier_count = self.excluded_count = 0

    def record_counts(self) -> None:
        action = "Labeled" if self.label else "Removed"
        logger.info("%s %d outliers; %d inliers", action, self.outlier_count, self.inlier_count)
        self.run.record_metrics(inliers=self.inlier_count, outliers=self.outlier_count)
        self.run.accumulate_metrics(noise_or_withheld=self.excluded_count)


def _should_stream(source: Source, weights: WeightsOption, tiling: TilingPolicy, run: Run) -> bool:
    """Stream only a file that cannot be loaded, since a streamed run returns no cloud."""
    if not tiling.should_stream([source], weights, run):
        return False
    point_count = io.estimate_point_count(*get_source_paths(source)) or 0
    return point_count * BYTES_PER_LOADED_POINT > get_memory_budget()


def _classify_candidates(cloud: PointCloud, tiling: TilingPolicy, run: Run) -> _PointClassification:
    classifier = _build_classifier_if_splats(cloud, [cloud], tiling, run)
    if classifier is None:
        return _classify_points(cloud, tiling, run)
    return _PointClassification(*classifier.classify_chunk(0, cloud), classifier.median_k)


def _classify_points(cloud: PointCloud, tiling: TilingPolicy, run: Run) -> _PointClassification:
    """Classify a loaded cloud, in tiles if it needs them."""
    with open_cloud(cloud, tiling, run) as opened:
        classifier = opened.build_inlier_classifier(sample_coarse_level(opened, run))
        chunk_results = starmap(classifier.classify_chunk, enumerate(opened.iter_chunks(cloud)))
        is_inlier, normals = map(np.concatenate, zip(*chunk_results, strict=True))
    return _PointClassification(is_inlier, normals, classifier.median_k)


def _build_classifier_if_splats(
    first_chunk: PointCloud, chunks: Iterable[PointCloud], tiling: TilingPolicy, run: Run
) -> InlierClassifier | None:
    """Classify splats by their rendered surface. Return None if there is no such surface."""
    if not are_splats([first_chunk]) or (rendered := render_splat_chunks(chunks, run)) is None:
        return None
    is_inlier, normals, median_k = _classify_points(rendered, tiling, run)
    classify_splats = build_splat_classifier(rendered.points[is_inlier], normals[is_inlier])
    return InlierClassifier(lambda _, chunk: classify_splats(chunk), median_k)


def _add_dtm_property(cloud: PointCloud, candidates: PointCloud, k: float, run: Run) -> PointCloud:
    """Evaluate the DTM of `candidates` at every point of `cloud`."""
    with run.measure_stage("field"):
        dtm = DTM(candidates.points, k=min(k, len(candidates)), weights=candidates.weights)
        values = dtm(crs.to_uniform_units(cloud).points)
    return replace(cloud, properties={**cloud.properties, "dtm": values})


def _clean_streamed_file(
    source: Source, output_path: FilePath, tiling: TilingPolicy, cleaner: _ChunkCleaner, run: Run
) -> None:
    chunk_row_count = tiling.memory_budget.max_chunk_rows
    stream = stream_cloud(
        [source], chunk_row_count, run, keep_noise=cleaner.label, render_splats=False
    )

    def iter_candidates() -> Iterator[PointCloud]:
        return map(cleaner.select_candidates, stream())

    with _open_stream_classifier(source, iter_candidates, tiling, run) as classify_chunk:

        def iter_cleaned_chunks() -> Iterator[PointCloud]:
            cleaner.reset_counts()  # The export makes two passes.
            for index, chunk in enumerate(stream()):
                yield cleaner.apply(chunk, *classify_chunk(index, cleaner.select_candidates(chunk)))

        export_chunks(iter_cleaned_chunks, output_path, run)
    cleaner.record_counts()
    labeled_outlier_count = cleaner.outlier_count if cleaner.label else 0
    run.record_metrics(written=cleaner.inlier_count + labeled_outlier_count)


@contextmanager
def _open_stream_classifier(
    source: Source, stream: ChunkStream, tiling: TilingPolicy, run: Run
) -> Iterator[ChunkClassifier]:
    """Yield a classifier for the chunks of `stream`, which is valid inside the context."""
    if classifier := _build_classifier_if_splats(next(stream()), stream(), tiling, run):
        yield classifier.classify_chunk
        return
    with open_cloud(stream, tiling, run) as opened:
        io.reject_geographic_coordinates(
            replace(opened.coarse_cloud, crs=run.crs), get_source_name(source)
        )
        yield opened.build_inlier_classifier(sample_coarse_level(opened, run)).classify_chunk
