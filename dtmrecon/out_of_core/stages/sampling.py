"""Full-resolution inliers and oriented samples of a stored cloud, computed tile by tile.

The global decisions come from the coarse level, which is a uniform random subsample of the cloud.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.errors import NoSurfaceError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.out_of_core.executor import TaskExecutor
from dtmrecon.out_of_core.halo import HaloScale
from dtmrecon.out_of_core.partition import PartitionTile, is_owned_by
from dtmrecon.out_of_core.planning import (
    BYTES_PER_POINT,
    BYTES_PER_SAMPLE,
    MemoryBudget,
    MeshingWorkload,
    plan_meshing_tiles,
    plan_tiles,
)
from dtmrecon.out_of_core.storage.label_store import PointLabelStore
from dtmrecon.out_of_core.storage.record_store import pack_records, store_object
from dtmrecon.out_of_core.storage.sample_store import SampleStore
from dtmrecon.out_of_core.storage.stored_cloud import StoredCloud
from dtmrecon.pointcloud.orientation.coarse_field import COARSE_FIELD_RADIUS_IN_SPACINGS
from dtmrecon.pointcloud.pilot import MIN_SEPARATION_IN_SIGMAS
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.pointcloud.sampling import SamplingParameters, SamplingResult, compute_tile_samples
from dtmrecon.pointcloud.scale import MIN_INLIER_COUNT, NO_SURFACE_MESSAGE
from dtmrecon.pointcloud.scan_pattern import (
    RangeDifferences,
    RoundingSteps,
    collect_range_differences,
)
from dtmrecon.pointcloud.sensors.range_images import group_by_viewpoint, iter_range_images
from dtmrecon.reconstruction.contouring import MAX_VOXEL_SIZE_IN_SPACINGS
from dtmrecon.spatial.duplicates import merge_duplicates, remove_duplicates
from dtmrecon.spatial.neighbors import find_nearest_point
from dtmrecon.spatial.point_ids import POINT_ID_COUNT, compute_point_ids, compute_quartiles
from dtmrecon.spatial.random_variates import generate_uniform_variates

# The widest affordable halo is used. The first contains the largest denoising patches, and the
# others smooth slightly less near a tile's boundary.
HALO_WIDTHS_IN_SPACINGS = (56, 28, 14)
# The tiles return a subsample of their samples, for the medians. This sets its approximate size.
REPORTED_SAMPLES_PER_COARSE_POINT = 0.4
# The valley test needs this much space across a surface.
MIN_TILE_THICKNESS_IN_SPACINGS = 12


class TileSamplingSummary(NamedTuple):
    """The totals of one tile, or of all tiles."""

    point_count: int  # without duplicates
    inlier_count: int
    sample_count: int
    subsample: OrientedSamples  # a uniform random subsample of the samples
    max_spacings: Floats  # the largest sample spacing in each cell of the partition


@dataclass(frozen=True)
class _SamplingJob:
    """The arguments of every task. Large values are in the scratch directory."""

    cloud: StoredCloud
    fetch_parameters: Callable[[], SamplingParameters]
    quartiles: Floats  # of the coarse level, for `compute_point_ids`
    halo_widths: Floats  # per cell of the partition
    empty_samples: OrientedSamples  # the result of a tile with no surface
    reported_fraction: float  # of a tile's samples, for its summary
    store: SampleStore | None
    labels: PointLabelStore | None


class TiledSamplingResult(NamedTuple):
    """The summary of the tiles' results, and handles to those on disk."""

    cloud: StoredCloud
    tiles: list[PartitionTile]
    summary: TileSamplingSummary
    store: SampleStore

    def read_chunk_inliers(self, chunk_index: int) -> tuple[Indices, Points]:
        """Return the indices within an input chunk of its inliers, and their normals."""
        point_indices, records = PointLabelStore(self.cloud).read_chunk(
            chunk_index, len(self.tiles)
        )
        return point_indices, records["normals"]

    def iter_tile_inliers(self) -> Iterator[PointCloud]:
        """Yield the inliers, one tile at a time."""
        for tile in self.tiles:
            cloud, ids = self.cloud.load_owned_points(tile)
            yield cloud.select(
                np.isin(ids, PointLabelStore(self.cloud).read_tile(tile.tile_index)["ids"])
            )


def find_samples_in_tiles(
    cloud: StoredCloud,
    subsample: PointCloud,
    coarse: SamplingResult,
    budget: MemoryBudget,
    execute: TaskExecutor,
    *,
    for_mesh: bool,
    voxel_size: float | None,
    label_points: bool,
) -> TiledSamplingResult:
    """Find the inliers and the oriented samples of the whole cloud.

    Parameters
    ----------
    subsample : a uniform random subsample of `cloud`
    coarse : the sampling result of `subsample`
    for_mesh : store the samples, and fail early if their mesh cannot fit in memory
    voxel_size : the voxel size requested for that mesh, or None if it is adaptive
    label_points : store the inliers' ids and normals, which the result's methods read
    """
    # Predict the full-resolution samples from the coarse ones, and plan the tiles for them.
    fraction, coarse_samples = len(subsample) / cloud.point_count, coarse.samples
    spacings = _predict_fine_spacings(coarse_samples, coarse.parameters, fraction)
    sample_indices = coarse.sample_indices[coarse.inlier_mask]
    cell_indices = cloud.partition.locate_points(subsample.points)
    max_spacings = np.zeros(cloud.partition.cell_count)
    np.maximum.at(max_spacings, cell_indices[coarse.inlier_mask], spacings[sample_indices])
    max_spacings[max_spacings == 0] = np.median(spacings)
    fine_counts = coarse_samples.areas / spacings**2  # fine samples per coarse sample
    costs = np.full(len(subsample), BYTES_PER_POINT / fraction)
    costs[coarse.inlier_mask] += (
        BYTES_PER_SAMPLE * fine_counts[sample_indices] / np.bincount(sample_indices)[sample_indices]
    )
    halo_candidates = [width * max_spacings for width in HALO_WIDTHS_IN_SPACINGS]
    tiles, halo_widths = plan_tiles(cloud, subsample.points, costs, halo_candidates, budget)
    if for_mesh:  # raises before the sampling work if even the coarsest mesh would not fit
        min_cell_counts = (
            coarse_samples.areas / (voxel_size or MAX_VOXEL_SIZE_IN_SPACINGS * spacings) ** 2
        )
        workload = MeshingWorkload(
            coarse_samples.points,
            fine_counts,
            min_cell_counts,
            HaloScale(1, voxel_size or 0).compute_halo_widths(spacings),
        )
        plan_meshing_tiles(cloud.partition, tiles, workload, budget)

    rounding = _estimate_quantization(cloud, subsample, tiles, execute)
    store = SampleStore(cloud.directory, cloud.partition, len(tiles), max_spacings)
    job = _SamplingJob(
        cloud=cloud,
        fetch_parameters=store_object(
            cloud.directory, "parameters", coarse.build_tile_parameters(rounding)
        ),
        quartiles=compute_quartiles(subsample.points),
        halo_widths=halo_widths,
        empty_samples=coarse_samples.select(np.empty(0, int)),
        reported_fraction=REPORTED_SAMPLES_PER_COARSE_POINT
        * budget.max_coarse_points
        / fine_counts.sum(),
        store=store if for_mesh else None,
        labels=PointLabelStore(cloud) if label_points else None,
    )
    summary = _combine_summaries(
        execute(partial(_sample_tile, job), tiles, "finding the surface"), coarse_samples
    )
    return TiledSamplingResult(
        cloud, tiles, summary, replace(store, max_spacings=summary.max_spacings)
    )


def _combine_summaries(
    summaries: list[TileSamplingSummary], coarse_samples: OrientedSamples
) -> TileSamplingSummary:
    """Sum the tiles' summaries. If their subsamples are all empty, use `coarse_samples` instead."""
    point_counts, inlier_counts, sample_counts, subsamples, max_spacings = zip(
        *summaries, strict=True
    )
    if not sum(sample_counts):
        raise NoSurfaceError(NO_SURFACE_MESSAGE)
    subsample = OrientedSamples.concatenate(*subsamples)
    return TileSamplingSummary(
        point_count=sum(point_counts),
        inlier_count=sum(inlier_counts),
        sample_count=sum(sample_counts),
        subsample=subsample if len(subsample.ids) else coarse_samples,
        max_spacings=np.max(max_spacings, axis=0),
    )


def _predict_fine_spacings(
    coarse_samples: OrientedSamples, parameters: SamplingParameters, fraction: float
) -> Floats:
    """Scale the spacings by √`fraction`, but not below the limit set by noise or by scan rows."""
    min_spacings = np.where(
        coarse_samples.neighbor_counts > parameters.k,
        np.inf,
        MIN_SEPARATION_IN_SIGMAS * coarse_samples.noise,
    )
    return np.clip(min_spacings, coarse_samples.spacings * fraction**0.5, coarse_samples.spacings)


def _estimate_quantization(
    cloud: StoredCloud, subsample: PointCloud, tiles: list[PartitionTile], execute: TaskExecutor
) -> RoundingSteps:
    """Estimate the quantization steps of the coordinates and of the sensors' ranges.

    Range steps show only between adjacent rays, which are rare in `subsample`, so they are measured
    in the tiles.
    """
    if not (sensor_count := len(list(group_by_viewpoint(subsample.viewpoints)))):
        return RoundingSteps.estimate(subsample.points, [])
    collect_differences = partial(
        _collect_tile_differences, cloud, cloud.point_count // sensor_count
    )
    return RoundingSteps.estimate(
        subsample.points, execute(collect_differences, tiles, "reading the sensors")
    )


def _collect_tile_differences(
    cloud: StoredCloud, points_per_sensor: int, tile: PartitionTile
) -> RangeDifferences:
    tile_cloud = remove_duplicates(cloud.load_owned_points(tile)[0])
    return collect_range_differences(
        iter_range_images(tile_cloud.points, tile_cloud.viewpoints), points_per_sensor
    )


def _sample_tile(job: _SamplingJob, tile: PartitionTile) -> TileSamplingSummary:
    """Sample a tile with its halo, and store the samples and the labels that the tile owns."""
    cloud, ids = job.cloud.load_with_halo(tile, job.halo_widths)
    parameters, is_owned = job.fetch_parameters(), is_owned_by(tile, cloud.points)
    first_copies, is_first_copy, weights = merge_duplicates(cloud)
    point_ids = compute_point_ids(cloud.points, job.quartiles)
    samples, sample_indices = _compute_samples_or_empty(
        replace(cloud, weights=weights), point_ids, is_first_copy, parameters, job.empty_samples
    )
    # In a thin tile, clutter resembles a surface. Such samples need support from the coarse level.
    halo_widths = job.halo_widths[job.cloud.partition.locate_points(samples.points)]
    is_spurious = _is_tile_too_thin(samples, tile, job.cloud.bounds, halo_widths)
    if is_spurious.any() and (coarse_field := parameters.priors.coarse_field) is not None:
        nearest_indices, distances = find_nearest_point(coarse_field.tree, samples.points)
        is_spurious &= (
            distances >= COARSE_FIELD_RADIUS_IN_SPACINGS * coarse_field.spacings[nearest_indices]
        )
    sample_indices = np.where(
        is_owned & ~np.append(is_spurious, False)[sample_indices[first_copies]],
        sample_indices[first_copies],
        -1,
    )
    if job.labels is not None:
        is_inlier = sample_indices >= 0
        labels = pack_records(
            {"ids": ids[is_inlier], "normals": samples.normals[sample_indices[is_inlier]]}
        )
        job.labels.write(tile.tile_index, labels)

    # A sample belongs to the tile of its source point, whose position is the same in every tile.
    samples = samples.select(
        np.isin(samples.ids % POINT_ID_COUNT, point_ids[is_owned]) & ~is_spurious
    )
    return TileSamplingSummary(
        point_count=int((is_owned & is_first_copy).sum()),
        inlier_count=int((is_first_copy & (sample_indices >= 0)).sum()),
        sample_count=len(samples.ids),
        subsample=samples.select(
            generate_uniform_variates(samples.ids, "reporting") < job.reported_fraction
        ),
        max_spacings=np.zeros(1) if job.store is None else job.store.write(tile, samples),
    )


def _is_tile_too_thin(
    samples: OrientedSamples, tile: PartitionTile, bounds: Floats, halo_widths: Floats
) -> Mask:
    """Test, for each sample, whether the tile and its halo are too few of its spacings thick."""
    extents = np.diff(np.clip(tile.box, *bounds), axis=0)
    extents[:, np.isinf(tile.box).all(axis=0)] = np.inf  # an axis that the partition never split
    return extents.min() + halo_widths < MIN_TILE_THICKNESS_IN_SPACINGS * samples.spacings


def _compute_samples_or_empty(
    cloud: PointCloud,
    ids: Indices,
    is_first_copy: Mask,
    parameters: SamplingParameters,
    empty_samples: OrientedSamples,
) -> tuple[OrientedSamples, Indices]:
    """Return a tile's samples, and the sample index of each first copy; -1 for an outlier."""
    if is_first_copy.sum() >= MIN_INLIER_COUNT:
        with suppress(NoSurfaceError):
            result = compute_tile_samples(cloud, ids, is_first_copy, parameters)
            return result.samples, result.sample_indices
    return empty_samples, np.full(len(cloud), -1, np.int32)
