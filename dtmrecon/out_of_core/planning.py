"""Memory planning: the largest cloud that is processed in memory, and the tiles of a larger one."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from dtmrecon.core.arrays import Floats, Points
from dtmrecon.core.errors import InputError
from dtmrecon.runtime.memory import BASE_BYTES, format_memory_limit, get_memory_budget

if TYPE_CHECKING:
    from dtmrecon.out_of_core.partition import PartitionTile, SpacePartition
    from dtmrecon.out_of_core.storage.stored_cloud import StoredCloud

logger = logging.getLogger(__name__)

# Measured peaks.
BYTES_PER_POINT, BYTES_PER_SAMPLE = 580, 500
# The fixed cost of a process: the kernels and buffers of a reconstruction from samples, and Dask.
RECONSTRUCTION_OVERHEAD_BYTES = 90_000_000
DASK_OVERHEAD_BYTES = 50e6
# Larger tiles are no faster, however much memory is available.
MAX_TILE_BYTES = 2.0e9
# A tile may use this fraction of the budget. The rest holds the coarse level and the results.
TILE_BUDGET_FRACTION = 0.75
MAX_COARSE_POINTS, MAX_CHUNK_ROWS = 500_000, 1_000_000
# A halo width is affordable if the tiles, halos included, cost at most this times the cloud.
MAX_HALO_COST_RATIO = 1.4


class MemoryBudget(NamedTuple):
    """The limits on one tile, and the sizes that follow from them."""

    tile_bytes: float
    max_tile_points: int | None  # the user's limit on the points that a tile owns

    @classmethod
    def from_available_memory(cls, max_tile_points: int | None) -> MemoryBudget:
        """Derive the limits from the memory budget at the time of the call."""
        return cls(min(TILE_BUDGET_FRACTION * get_memory_budget(), MAX_TILE_BYTES), max_tile_points)

    @property
    def max_in_memory_points(self) -> int:
        """The largest cloud that needs no tiles, even if each point becomes a sample."""
        return int(self.tile_bytes / (BYTES_PER_POINT + BYTES_PER_SAMPLE))

    @property
    def max_coarse_points(self) -> int:
        """The largest size of the coarse level."""
        return min(MAX_COARSE_POINTS, self.max_in_memory_points)

    @property
    def max_chunk_rows(self) -> int:
        """The most rows to read from a file at a time."""
        return min(MAX_CHUNK_ROWS, self.max_in_memory_points)

    @property
    def max_process_count(self) -> int:
        """The number of worker processes that fit in addition to the coarse level; may be 0."""
        free_bytes = (
            get_memory_budget() - DASK_OVERHEAD_BYTES - self.max_coarse_points * BYTES_PER_SAMPLE
        )
        process_bytes = (
            self.tile_bytes + BASE_BYTES + RECONSTRUCTION_OVERHEAD_BYTES + DASK_OVERHEAD_BYTES
        )
        return max(0, int(free_bytes / process_bytes))


class MeshingWorkload(NamedTuple):
    """An estimate of the meshing work, with one row for each of some points on the surface."""

    positions: Points
    sample_counts: Floats | float  # the samples that the point represents
    cell_counts: Floats  # the octree cells that it represents
    halo_widths: Floats  # how far from a tile those samples are needed


def plan_tiles(
    cloud: StoredCloud,
    subsample: Points,
    costs: Floats,
    halo_candidates: Sequence[Floats],
    budget: MemoryBudget,
) -> tuple[list[PartitionTile], Floats]:
    """Choose tiles that fit `budget`, with the first affordable halo, or else the last.

    Parameters
    ----------
    subsample : shape (point_count, 3), a uniform random subsample of `cloud`
    costs : shape (point_count,), the bytes that each of its points represents
    halo_candidates : halo widths in order of preference, each of shape (cell_count,)

    Returns
    -------
    tiles : they cover all of space
    halo_widths : the chosen candidate
    """
    from dtmrecon.out_of_core.partition import choose_tiles

    cell_indices, tile_bytes = cloud.partition.locate_points(subsample), budget.tile_bytes
    max_owned_count = (
        (budget.max_tile_points or cloud.point_count) * len(subsample) / cloud.point_count
    )
    for halo_widths in halo_candidates:
        tiles = choose_tiles(
            cloud.partition,
            subsample,
            costs,
            halo_widths[cell_indices],
            budget=tile_bytes,
            max_owned_count=max_owned_count,
        )
        max_bytes = max(tile.estimated_bytes for tile in tiles)
        total_bytes = sum(tile.estimated_bytes for tile in tiles)
        is_affordable = max_bytes <= tile_bytes and bool(
            budget.max_tile_points or total_bytes <= MAX_HALO_COST_RATIO * costs.sum()
        )
        logger.info(
            "Tile plan with halos up to %.4g wide: %d tiles; the largest needs %.0f MB of %.0f MB, "
            "and all need %.2f times the memory of the cloud; %s",
            halo_widths.max(),
            len(tiles),
            max_bytes / 1e6,
            tile_bytes / 1e6,
            total_bytes / float(costs.sum()),
            "accepted" if is_affordable else "a narrower halo is preferred, if there is one",
        )
        if is_affordable:
            break
    require_tiles_fit(tiles, tile_bytes, "raise --max-memory or --voxel-size, or lower -k")
    return tiles, halo_widths


def plan_meshing_tiles(
    partition: SpacePartition,
    tiles: list[PartitionTile],
    workload: MeshingWorkload,
    budget: MemoryBudget,
) -> list[PartitionTile]:
    """Subdivide `tiles` until their meshes fit. Meshing may need wider halos than sampling does."""
    from dtmrecon.out_of_core.partition import choose_tiles
    from dtmrecon.reconstruction.contouring import BYTES_PER_CELL

    hard_limit = TILE_BUDGET_FRACTION * get_memory_budget()
    tiles = choose_tiles(
        partition,
        workload.positions,
        BYTES_PER_SAMPLE * workload.sample_counts + BYTES_PER_CELL * workload.cell_counts,
        workload.halo_widths,
        budget=budget.tile_bytes,
        hard_limit=hard_limit,
        root_nodes=[tile.node for tile in tiles],
    )
    require_tiles_fit(tiles, hard_limit, "raise --max-memory, or change --voxel-size")
    return tiles


def require_tiles_fit(tiles: list[PartitionTile], byte_limit: float, hint: str) -> None:
    """Raise an `InputError` that ends with `hint` if a tile needs more than `byte_limit`."""
    if (max_bytes := max(tile.estimated_bytes for tile in tiles)) > byte_limit:
        raise InputError(
            "even the smallest tiles, with their halos, need about "
            f"{format_memory_limit(max_bytes / TILE_BUDGET_FRACTION)} of memory; {hint}"
        )
