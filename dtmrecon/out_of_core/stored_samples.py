"""Samples on disk: the out-of-core implementation of `TiledSamples`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from dtmrecon.core.arrays import Floats
from dtmrecon.out_of_core.executor import TaskExecutor
from dtmrecon.out_of_core.halo import HaloScale, TileWithHalo
from dtmrecon.out_of_core.partition import PartitionTile
from dtmrecon.out_of_core.planning import MemoryBudget, MeshingWorkload, plan_meshing_tiles
from dtmrecon.out_of_core.storage.record_store import store_object
from dtmrecon.out_of_core.storage.sample_store import SampleStore
from dtmrecon.pointcloud.coarsening import coarsen_samples, rebuild_neighborhoods
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.reconstruction.contouring import compute_adaptive_voxel_sizes
from dtmrecon.spatial.kdtree import KDTree

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

# Small components and rough regions coarsen less than requested, so coarsening aims for this
# fraction of the coarse level's capacity.
COARSE_TARGET_FRACTION = 0.7


class StoredSamples:
    """The samples in a `SampleStore`. `TiledSamples` documents the methods.

    `build_coarse_samples` must be called before `split_into_tiles`.

    Parameters
    ----------
    tiles : the tiles that wrote to `store`
    subsample : a uniform random subsample of all `sample_count` samples
    """

    def __init__(
        self,
        store: SampleStore,
        tiles: list[PartitionTile],
        subsample: OrientedSamples,
        sample_count: int,
        cloud_bounds: Floats,
        budget: MemoryBudget,
        execute: TaskExecutor,
    ) -> None:
        self.subsample, self.cloud_bounds, self.execute = subsample, cloud_bounds, execute
        self._store, self._tiles, self._sample_count, self._budget = (
            store,
            tiles,
            sample_count,
            budget,
        )
        self._coarsening_ratio = _compute_coarsening_ratio(sample_count, budget)

    def build_coarse_samples(self) -> tuple[OrientedSamples, KDTree]:
        coarsen_tile = partial(_coarsen_tile, self._store, self._coarsening_ratio)
        coarse_samples, tree = rebuild_neighborhoods(
            OrientedSamples.concatenate(*self.execute(coarsen_tile, self._tiles, "coarsening"))
        )
        logger.info(
            "Coarse samples: %d of %d, for a limit of %d",
            len(coarse_samples.ids),
            self._sample_count,
            self._budget.max_coarse_points,
        )
        self._fetch_coarse_samples = self.broadcast_value("coarse-samples", (coarse_samples, tree))
        return coarse_samples, tree

    def split_into_tiles(
        self, voxel_size: float | None, *, has_closed_components: bool
    ) -> Sequence[TileWithHalo]:
        subsample = self.subsample
        halo_scale = HaloScale(
            self._coarsening_ratio if has_closed_components else 1, voxel_size or 0
        )
        multiplicity = self._sample_count / len(subsample.ids)
        cell_counts = (
            multiplicity
            * subsample.areas
            / (voxel_size or compute_adaptive_voxel_sizes(subsample)) ** 2
        )
        workload = MeshingWorkload(
            subsample.points,
            multiplicity,
            cell_counts,
            halo_scale.compute_halo_widths(subsample.spacings),
        )
        tiles = plan_meshing_tiles(self._store.partition, self._tiles, workload, self._budget)
        logger.info(
            "Tile plan for meshing: %d tiles from %d for sampling; the largest needs %.0f MB, and "
            "the target is %.0f MB",
            len(tiles),
            len(self._tiles),
            max(tile.estimated_bytes for tile in tiles) / 1e6,
            self._budget.tile_bytes / 1e6,
        )
        return [
            TileWithHalo(tile, self._store, halo_scale, self._fetch_coarse_samples)
            for tile in tiles
        ]

    def broadcast_value(self, name: str, value: Value) -> Callable[[], Value]:
        return store_object(self._store.directory, name, value)


def _compute_coarsening_ratio(sample_count: float, budget: MemoryBudget) -> float:
    """Compute the number of samples per coarse sample; 1 if all of them fit."""
    max_count = budget.max_coarse_points
    return 1.0 if sample_count <= max_count else sample_count / (COARSE_TARGET_FRACTION * max_count)


def _coarsen_tile(store: SampleStore, ratio: float, tile: PartitionTile) -> OrientedSamples:
    samples = store.read_tile(tile)
    return (
        coarsen_samples(*samples.sort_into_tree(), ratio)
        if ratio > 1 and len(samples.ids)
        else samples
    )
