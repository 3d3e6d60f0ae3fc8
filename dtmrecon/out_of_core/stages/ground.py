"""Ground classification of a stored lidar survey, in two passes over its tiles.

The first pass stores each tile's ground candidates, its lowest points. The second finds the ground
among the candidates of a tile and its halo, and classifies the tile's points. The outer halo is
thinned, since only the coarse levels of the pyramid have a long range. Lengths are in meters.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points, compute_box_distances
from dtmrecon.out_of_core.executor import TaskExecutor
from dtmrecon.out_of_core.partition import PartitionTile, choose_tiles, is_owned_by
from dtmrecon.out_of_core.planning import MemoryBudget, require_tiles_fit
from dtmrecon.out_of_core.storage.label_store import PointLabelStore
from dtmrecon.out_of_core.storage.record_store import RecordStore, pack_records
from dtmrecon.out_of_core.storage.stored_cloud import StoredCloud
from dtmrecon.terrain.classification import clutter, ground, opening_scores
from dtmrecon.terrain.classification.lowest_points import find_lowest_per_cell
from dtmrecon.terrain.classification.noise import HIGH_NOISE_INFLUENCE_RADIUS

logger = logging.getLogger(__name__)

# The halo has every candidate within this width, and beyond it only those of this pyramid level.
DENSE_HALO_WIDTH_METERS, OUTER_HALO_LEVEL = 64.0, 2
# Measured peaks.
BYTES_PER_POINT, BYTES_PER_OCCUPIED_CELL = 150, 400


def classify_ground_in_tiles(
    cloud: StoredCloud, subsample: Points, budget: MemoryBudget, execute: TaskExecutor
) -> tuple[int, Iterator[Indices]]:
    """Classify the points of `cloud`, whose coordinates are in meters.

    Returns
    -------
    tile_count : the number of tiles used
    chunk_classes : yields the class of each point, one input chunk at a time
    """
    fraction = len(subsample) / cloud.point_count
    # The subsample is listed twice: for the points, and for the grid cells, whose halo is wider.
    costs = (
        np.full(len(subsample), BYTES_PER_POINT),
        BYTES_PER_OCCUPIED_CELL * _estimate_cells_per_point(subsample, fraction),
    )
    tiles = choose_tiles(
        cloud.partition,
        np.tile(subsample, (2, 1)),
        np.concatenate(costs) / fraction,
        np.repeat(
            [
                max(clutter.CLUTTER_INFLUENCE_RADIUS, HIGH_NOISE_INFLUENCE_RADIUS),
                DENSE_HALO_WIDTH_METERS,
            ],
            len(subsample),
        ),
        budget=budget.tile_bytes,
        max_owned_count=2 * fraction * (budget.max_tile_points or cloud.point_count),
    )
    require_tiles_fit(tiles, budget.tile_bytes, "raise --max-memory")
    logger.info(
        "Tile plan for ground classification: %d tiles of at most %.0f MB",
        len(tiles),
        budget.tile_bytes / 1e6,
    )
    execute(partial(_store_candidates, cloud), tiles, "thinning")
    execute(partial(_classify_tile, cloud, len(tiles)), tiles, "ground")
    return len(tiles), map(
        partial(_read_chunk_classes, cloud, len(tiles)), range(cloud.chunk_count)
    )


def _read_chunk_classes(cloud: StoredCloud, tile_count: int, chunk_index: int) -> Indices:
    point_indices, records = PointLabelStore(cloud).read_chunk(chunk_index, tile_count)
    classes = np.empty(len(point_indices), np.uint8)
    classes[point_indices] = records["classes"]
    return classes


def _estimate_cells_per_point(subsample: Points, fraction: float) -> Floats:
    """Estimate the occupied grid cells per point of the cloud, around each subsampled point."""
    cell_indices = find_lowest_per_cell(subsample, level := 4)[1]
    return np.minimum(1, fraction * 4**level / np.bincount(cell_indices)[cell_indices])


def _get_candidate_store(cloud: StoredCloud) -> RecordStore:
    return RecordStore(cloud.directory, "lowest", cloud.partition.cell_count)


def _store_candidates(cloud: StoredCloud, tile: PartitionTile) -> None:
    tile_cloud, _ = cloud.load_with_halo(
        tile, np.full(cloud.partition.cell_count, clutter.CLUTTER_INFLUENCE_RADIUS)
    )
    points = ground.select_ground_candidates(tile_cloud)
    points = points[is_owned_by(tile, points)]
    _get_candidate_store(cloud).write(
        tile.tile_index, pack_records({"points": points}), cloud.partition.locate_points(points)
    )


def _classify_tile(cloud: StoredCloud, tile_count: int, tile: PartitionTile) -> None:
    unit_widths, candidates = np.ones(cloud.partition.cell_count), []
    cell_mask = cloud.partition.select_cells_near(
        tile.box, opening_scores.OPENING_INFLUENCE_RADIUS * unit_widths
    )
    for records, _ in _get_candidate_store(cloud).read(range(tile_count), cell_mask):
        points = records["points"]
        distances = compute_box_distances(points, tile.box)
        outer_points = points[
            (distances > DENSE_HALO_WIDTH_METERS)
            & (distances <= opening_scores.OPENING_INFLUENCE_RADIUS)
        ]
        candidates += [
            points[distances <= DENSE_HALO_WIDTH_METERS],
            outer_points[find_lowest_per_cell(outer_points, OUTER_HALO_LEVEL)[0]],
        ]
    points = np.concatenate(candidates)
    ground_planes = ground.extract_ground_planes(points[find_lowest_per_cell(points)[0]])
    tile_cloud, ids = cloud.load_with_halo(tile, HIGH_NOISE_INFLUENCE_RADIUS * unit_widths)
    is_owned = is_owned_by(tile, tile_cloud.points)
    records = pack_records(
        {
            "ids": ids[is_owned],
            "classes": ground.assign_point_classes(ground_planes, tile_cloud)[is_owned],
        }
    )
    PointLabelStore(cloud).write(tile.tile_index, records)
