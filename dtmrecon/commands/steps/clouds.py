"""One interface to a cloud of any size, so that `surfaces.py` lists its steps only once.

Global parameters are chosen on the coarse level, a uniform subsample that fits in memory. Local
work is done in tiles. An `InMemoryCloud` is its own coarse level and its only tile.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from dtmrecon.commands.steps.distance_field import resolve_neighbor_count
from dtmrecon.commands.steps.inliers import (
    compute_median_k,
    locate_cloud_sensors,
    record_sample_metrics,
)
from dtmrecon.commands.steps.loading import ChunkStream
from dtmrecon.commands.steps.preprocessing import should_keep_duplicates
from dtmrecon.commands.steps.run import Run
from dtmrecon.commands.steps.texturing import iter_selected_points
from dtmrecon.commands.steps.tiling import (
    TileContext,
    TilingPolicy,
    open_tile_context,
    split_into_chunks,
)
from dtmrecon.core.arrays import Mask, Points
from dtmrecon.core.geometry import Grid, Mesh, PointCloud
from dtmrecon.io.tables.table import compute_column_bounds

if TYPE_CHECKING:
    from dtmrecon.dtm.distance import DTM
    from dtmrecon.out_of_core.stages.sampling import TiledSamplingResult
    from dtmrecon.out_of_core.tiled_mesh import TiledMesh
    from dtmrecon.pointcloud.sampling import SamplingResult
    from dtmrecon.pointcloud.sensors.locator import LocatedSensor, SensorLocator
    from dtmrecon.reconstruction.tiling import TiledSamples

logger = logging.getLogger(__name__)

# Maps a chunk's index and the chunk to its inlier mask, shape (n,), and normals, shape (n, 3).
ChunkClassifier: TypeAlias = Callable[[int, PointCloud], tuple[Mask, Points]]


class InlierClassifier(NamedTuple):
    """The classification of every point of a cloud, accessed by chunk."""

    classify_chunk: ChunkClassifier
    median_k: float  # over the surface samples


class FullResolutionSamples(NamedTuple):
    """The oriented surface samples and the inliers of the whole cloud."""

    samples: TiledSamples
    inlier_chunks: Iterable[PointCloud]  # lazy, since only a texture needs them
    point_count: int  # of the cloud, without the duplicates that the tiles removed
    outlier_count: int


@dataclass(frozen=True)
class InMemoryCloud:
    """A cloud that fits in memory. `TiledCloud` documents the interface."""

    coarse_cloud: PointCloud
    sensors: list[LocatedSensor]

    @property
    def input_point_count(self) -> int:
        return len(self.coarse_cloud)

    @property
    def total_point_count(self) -> int:
        return len(self.coarse_cloud)

    def iter_chunks(self, cloud: PointCloud) -> Iterable[PointCloud]:
        return [cloud]

    def compute_full_resolution_samples(
        self, coarse: SamplingResult, voxel_size: float | None
    ) -> FullResolutionSamples:
        from dtmrecon.reconstruction.tiling import InMemorySamples

        inlier_chunks = iter_selected_points(self.coarse_cloud, coarse.inlier_mask)
        bounds = compute_column_bounds(self.coarse_cloud.points)
        samples = InMemorySamples(coarse.samples, coarse.tree, bounds)
        outlier_count = int((~coarse.inlier_mask).sum())
        return FullResolutionSamples(samples, inlier_chunks, self.total_point_count, outlier_count)

    def build_inlier_classifier(self, coarse: SamplingResult) -> InlierClassifier:
        return InlierClassifier(
            lambda *_: (coarse.inlier_mask, coarse.get_point_normals()),
            compute_median_k(coarse.samples),
        )

    def extract_level_set(self, dtm: DTM, grid: Grid, eta: float) -> list[Any]:
        from dtmrecon.reconstruction.offset_surface import extract_offset_surface

        return [extract_offset_surface(dtm, grid, eta)]

    def assemble_mesh(self, tile_meshes: list[Any]) -> Mesh:
        # Emptying the list lets `finish_mesh` free this mesh once it has a replacement.
        return tile_meshes.pop()


@dataclass(frozen=True)
class TiledCloud:
    """A cloud in scratch storage, which is processed tile by tile. It is in uniform units."""

    coarse_cloud: PointCloud
    sensors: list[LocatedSensor]
    context: TileContext
    keep_duplicates: bool
    run: Run

    @property
    def input_point_count(self) -> int:
        """The number of points that `open_cloud` received."""
        return self.context.input_point_count

    @property
    def total_point_count(self) -> int:
        """The number of stored points, of which `coarse_cloud` is a subsample."""
        return self.context.stored_cloud.point_count

    def iter_chunks(self, cloud: PointCloud) -> Iterable[PointCloud]:
        """Split the loaded `cloud` that was opened into the chunks that the classifier expects."""
        return split_into_chunks(cloud, self.context.tiling)

    def compute_full_resolution_samples(
        self, coarse: SamplingResult, voxel_size: float | None
    ) -> FullResolutionSamples:
        """Extend the `coarse` result to all points, for a mesh with that `voxel_size` if given."""
        from dtmrecon.out_of_core.stored_samples import StoredSamples

        has_texture = self.run.config.export.texture is not None
        result = self._sample_tiles(
            coarse, for_mesh=True, voxel_size=voxel_size, label_points=has_texture
        )
        summary = result.summary
        self.run.accumulate_metrics(repeated=self.input_point_count - summary.point_count)
        self.run.record_metrics(points=summary.point_count)
        samples = StoredSamples(
            result.store,
            result.tiles,
            summary.subsample,
            summary.sample_count,
            result.cloud.bounds,
            self.context.tiling.memory_budget,
            self.context.execute,
        )
        outlier_count = summary.point_count - summary.inlier_count
        return FullResolutionSamples(
            samples, result.iter_tile_inliers(), summary.point_count, outlier_count
        )

    def build_inlier_classifier(self, coarse: SamplingResult) -> InlierClassifier:
        """Extend the `coarse` classification to all points, without storing samples for a mesh."""
        from dtmrecon.spatial.duplicates import find_first_occurrences

        result = self._sample_tiles(coarse, for_mesh=False, voxel_size=None, label_points=True)

        def classify_chunk(chunk_index: int, chunk: PointCloud) -> tuple[Mask, Points]:
            is_inlier, normals = np.zeros(len(chunk), bool), np.zeros_like(chunk.points)
            inlier_indices, inlier_normals = result.read_chunk_inliers(chunk_index)
            is_inlier[inlier_indices], normals[inlier_indices] = True, inlier_normals
            # Duplicates were not stored, so each takes the result of its first occurrence.
            first_indices = find_first_occurrences(chunk.points)
            return is_inlier[first_indices], normals[first_indices]

        return InlierClassifier(classify_chunk, compute_median_k(result.summary.subsample))

    def extract_level_set(self, dtm: DTM, grid: Grid, eta: float) -> list[Any]:
        """Contour the whole cloud's DTM at `eta`, one mesh per tile. `dtm` is the coarse one."""
        from dtmrecon.out_of_core.stages.offset_surface import extract_offset_surface_in_tiles

        k = resolve_neighbor_count(self.total_point_count, self.run)
        tile_meshes = extract_offset_surface_in_tiles(
            self.context.stored_cloud,
            self.coarse_cloud,
            self.context.tiling.memory_budget,
            self.context.execute,
            k=k,
            q=dtm.q,
            eta=eta,
            grid=grid,
            keep_duplicates=self.keep_duplicates,
        )
        self.run.record_metrics(tiles=len(tile_meshes))
        return tile_meshes

    def assemble_mesh(self, tile_meshes: list[Any]) -> TiledMesh:
        """Combine the meshes of the tiles into the input of `finish_mesh`."""
        return self.context.assemble_mesh(tile_meshes, self.run)

    def _sample_tiles(
        self,
        coarse: SamplingResult,
        *,
        for_mesh: bool,
        voxel_size: float | None,
        label_points: bool,
    ) -> TiledSamplingResult:
        """Find the samples of every tile. Their metrics replace those of the coarse level."""
        from dtmrecon.out_of_core.stages.sampling import find_samples_in_tiles

        with self.run.measure_stage("inliers"):
            result = find_samples_in_tiles(
                self.context.stored_cloud,
                self.coarse_cloud,
                coarse,
                self.context.tiling.memory_budget,
                self.context.execute,
                for_mesh=for_mesh,
                voxel_size=voxel_size,
                label_points=label_points,
            )
        summary = result.summary
        logger.info("Classified the full-resolution cloud in %d tiles", len(result.tiles))
        record_sample_metrics(
            summary.subsample, summary.point_count, summary.inlier_count, self.run
        )
        self.run.record_metrics(tiles=len(result.tiles))
        return result


OpenedCloud: TypeAlias = InMemoryCloud | TiledCloud


@contextmanager
def open_cloud(
    points: ChunkStream | PointCloud,
    tiling: TilingPolicy,
    run: Run,
    *,
    is_offset_surface: bool = False,
) -> Iterator[OpenedCloud]:
    """Store `points` in tiles if they need them, and locate their sensors.

    Parameters
    ----------
    points : in uniform units; a stream is always tiled
    is_offset_surface : whether the cloud is for the offset surface, which uses no sensors
    """

    def locate_sensors(
        cloud: PointCloud, apply_locator: Callable[[SensorLocator], PointCloud]
    ) -> tuple[PointCloud, list[LocatedSensor]]:
        return (cloud, []) if is_offset_surface else locate_cloud_sensors(cloud, run, apply_locator)

    if isinstance(points, PointCloud) and not tiling.should_tile(len(points)):
        yield InMemoryCloud(*locate_sensors(points, lambda locator: locator(points)))
        return
    from dtmrecon.out_of_core.stages.viewpoints import assign_stored_viewpoints

    keep_duplicates = is_offset_surface and should_keep_duplicates(run)
    with open_tile_context(points, tiling, run, keep_duplicates=keep_duplicates) as context:
        apply_locator = partial(
            assign_stored_viewpoints,
            context.stored_cloud,
            context.coarse_cloud,
            tiling.memory_budget,
            context.execute,
        )
        coarse_cloud, sensors = locate_sensors(context.coarse_cloud, apply_locator)
        context = replace(context, coarse_cloud=coarse_cloud)
        yield TiledCloud(coarse_cloud, sensors, context, keep_duplicates, run)
