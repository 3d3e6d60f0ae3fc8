"""Assignment of viewpoints to the points of a stored cloud.

The sensors are located once, as for a cloud in memory. Their coverage can be measured on the random
subsample, but their ray pattern only at full density. So the search also gets blocks of whole
partition cells, spread over the cloud.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dtmrecon.core.arrays import Points
from dtmrecon.core.geometry import ATTRIBUTE_FILL_VALUES, PointCloud
from dtmrecon.out_of_core.executor import TaskExecutor
from dtmrecon.out_of_core.partition import PartitionTile, choose_tiles
from dtmrecon.out_of_core.planning import MemoryBudget
from dtmrecon.out_of_core.storage.label_store import PointLabelStore
from dtmrecon.out_of_core.storage.record_store import pack_records
from dtmrecon.out_of_core.storage.stored_cloud import StoredCloud
from dtmrecon.pointcloud.sensors.locator import SensorLocator
from dtmrecon.pointcloud.sensors.search import MIN_PATTERN_FRACTION

logger = logging.getLogger(__name__)

# Enough blocks for each sensor to have some, and few enough that few points lie at a block's edge.
DENSE_BLOCK_COUNT = 64


def assign_stored_viewpoints(
    cloud: StoredCloud,
    subsample: PointCloud,
    budget: MemoryBudget,
    execute: TaskExecutor,
    locator: SensorLocator,
) -> PointCloud:
    """Store each point's viewpoint in `cloud`, and return `subsample` with its viewpoints.

    `locator` records the sensors that it finds.
    """
    if locator.sensors:  # given by the user, so the points were stored with their viewpoints
        return subsample
    blocks = _load_dense_blocks(cloud, budget.max_chunk_rows)
    block_viewpoints = _get_viewpoints(
        locator(blocks, None if len(blocks) == cloud.point_count else subsample)
    )
    get_chunk_viewpoints: Callable[[int], Points]
    if (
        len(blocks) == cloud.point_count
        or np.mean(~np.isnan(block_viewpoints[:, 0])) > MIN_PATTERN_FRACTION
    ):
        file_viewpoints = subsample.viewpoints
        if file_viewpoints is not None and np.array_equal(
            file_viewpoints, _get_viewpoints(locator.assign_known_sensors(subsample))
        ):
            return subsample  # the file's poses are confirmed
        point_counts = np.full(len(subsample), cloud.point_count / len(subsample))
        tiles = choose_tiles(
            cloud.partition,
            subsample.points,
            point_counts,
            0 * point_counts,
            budget=budget.max_chunk_rows,
        )
        execute(partial(_label_tile, cloud, locator), tiles, "finding the sensors")
        get_chunk_viewpoints = partial(_read_chunk_viewpoints, cloud, len(tiles))
    else:
        # Among dozens of overlapping scans no pattern is detectable, but a file stores the scans
        # consecutively, so a chunk holds few of them.
        logger.info(
            "Sensors account for at most %.0f%% of the dense blocks, so each chunk is searched",
            100 * MIN_PATTERN_FRACTION,
        )
        get_chunk_viewpoints = partial(_search_chunk, cloud, locator)
    results = (
        cloud.set_viewpoints(index, get_chunk_viewpoints(index))
        for index in range(cloud.chunk_count)
    )
    has_viewpoints, viewpoints = zip(*results, strict=True)
    return replace(
        subsample, viewpoints=np.concatenate(viewpoints) if any(has_viewpoints) else None
    )


def _load_dense_blocks(cloud: StoredCloud, target_point_count: int) -> PointCloud:
    """Load about `target_point_count` points, as runs of consecutive and hence adjacent cells."""
    cell_count, fraction = cloud.partition.cell_count, target_point_count / cloud.point_count
    run_length = 1 << max(int(cell_count * fraction / DENSE_BLOCK_COUNT).bit_length() - 1, 0)
    return cloud.load_cells(np.arange(cell_count) // run_length * fraction % 1 < fraction)


def _get_viewpoints(cloud: PointCloud) -> Points:
    """Return the cloud's viewpoints, or NaN if it has none."""
    unknown = np.broadcast_to(ATTRIBUTE_FILL_VALUES["viewpoints"], cloud.points.shape)
    return unknown if cloud.viewpoints is None else cloud.viewpoints


def _label_tile(cloud: StoredCloud, locator: SensorLocator, tile: PartitionTile) -> None:
    tile_cloud, ids = cloud.load_owned_points(tile)
    viewpoints = _get_viewpoints(locator.assign_known_sensors(tile_cloud))
    PointLabelStore(cloud, "viewpoints").write(
        tile.tile_index, pack_records({"ids": ids, "viewpoints": viewpoints})
    )


def _read_chunk_viewpoints(cloud: StoredCloud, tile_count: int, chunk_index: int) -> Points:
    point_indices, records = PointLabelStore(cloud, "viewpoints").read_chunk(
        chunk_index, tile_count
    )
    return records["viewpoints"][np.argsort(point_indices)]


def _search_chunk(cloud: StoredCloud, locator: SensorLocator, chunk_index: int) -> Points:
    return _get_viewpoints(locator(cloud.load_chunk(chunk_index)))
