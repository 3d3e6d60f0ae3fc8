"""The offset surface d = η of a stored cloud. Each tile contours its cells of one shared grid."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from dtmrecon.core.arrays import Floats
from dtmrecon.core.errors import NoSurfaceError
from dtmrecon.core.geometry import Grid, Mesh, PointCloud
from dtmrecon.dtm.distance import DTM
from dtmrecon.dtm.grid_evaluation import BYTES_PER_BAND_NODE, compute_band_half_width
from dtmrecon.dtm.levels import GAP_LEVEL_RATIO, compute_sublevel_bounds
from dtmrecon.out_of_core.executor import TaskExecutor
from dtmrecon.out_of_core.partition import PartitionTile
from dtmrecon.out_of_core.planning import BYTES_PER_POINT, MemoryBudget, plan_tiles
from dtmrecon.out_of_core.seams import TileMesh, save_tile_mesh
from dtmrecon.out_of_core.storage.stored_cloud import StoredCloud
from dtmrecon.reconstruction.offset_surface import contour_narrow_band
from dtmrecon.spatial.duplicates import remove_duplicates

# The thickness in nodes of the narrow band around each of the two walls, with an allowance for the
# memory of the mesh.
BAND_LAYER_COUNT = 7
EMPTY_MESH = Mesh(np.empty((0, 3)), np.empty((0, 3), np.int32))


def extract_offset_surface_in_tiles(
    cloud: StoredCloud,
    subsample: PointCloud,
    budget: MemoryBudget,
    execute: TaskExecutor,
    *,
    k: float,
    q: float,
    eta: float,
    grid: Grid,
    keep_duplicates: bool,
) -> list[TileMesh]:
    """Contour the level set d = `eta` in each tile, and return the tiles' meshes.

    Parameters
    ----------
    subsample : a uniform random subsample of `cloud`, from which the tiles are planned
    k : the mass of the distance to a measure d, as a number of points of the whole cloud
    q : its exponent
    eta : the level, in the cloud's units
    grid : gives the origin and the spacing; the tiles extend it past its bounds as needed
    keep_duplicates : whether each copy of a duplicated point counts
    """
    # Wherever d is within the band, less than one point's mass of the k lies beyond `halo_width`.
    halo_width = max(k, 1) ** (1 / q) * (eta + compute_band_half_width(grid)) + 2 * grid.spacing
    area_per_point = min(
        2 * math.pi * (eta / GAP_LEVEL_RATIO) ** 2 / k, grid.size ** (2 / 3) * grid.spacing**2
    )
    bytes_per_point = (
        BYTES_PER_POINT
        + 2 * BAND_LAYER_COUNT * BYTES_PER_BAND_NODE * area_per_point / grid.spacing**2
    )
    costs = np.full(len(subsample), bytes_per_point * cloud.point_count / len(subsample))
    uniform_widths = np.full(cloud.partition.cell_count, halo_width)
    tiles, halo_widths = plan_tiles(cloud, subsample.points, costs, [uniform_widths], budget)
    return execute(
        partial(_contour_tile, cloud, halo_widths, k, q, eta, grid, keep_duplicates),
        tiles,
        "meshing",
    )


def _contour_tile(
    cloud: StoredCloud,
    halo_widths: Floats,
    k: float,
    q: float,
    eta: float,
    grid: Grid,
    keep_duplicates: bool,
    tile: PartitionTile,
) -> TileMesh:
    tile_cloud = cloud.load_with_halo(tile, halo_widths)[0]
    tile_cloud = tile_cloud if keep_duplicates else remove_duplicates(tile_cloud)
    tile_mass = len(tile_cloud) if tile_cloud.weights is None else tile_cloud.weights.sum()
    mesh = EMPTY_MESH
    if tile_mass >= k:  # k is the same in all tiles, so the fraction m0 differs between them
        dtm = DTM(tile_cloud.points, m0=k / tile_mass, weights=tile_cloud.weights, q=q)
        if tile_grid := _crop_grid_to_tile(dtm, eta, grid, tile):
            mesh = contour_narrow_band(dtm.compute_narrow_band(tile_grid, eta), tile_grid, eta)
    return save_tile_mesh(str(cloud.directory / f"mesh-{tile.tile_index}"), mesh)


def _crop_grid_to_tile(dtm: DTM, eta: float, grid: Grid, tile: PartitionTile) -> Grid | None:
    """Return the cells with their lower corner in `tile` that may meet the level set, or None."""
    try:
        lower, upper = compute_sublevel_bounds(dtm, eta)
    except NoSurfaceError:
        return None
    bounds = np.maximum(tile.box[0], lower - grid.spacing), np.minimum(tile.box[1], upper)
    first_node, last_node = np.ceil((np.array(bounds) - grid.origin) / grid.spacing).astype(int)
    if (last_node <= first_node).any():
        return None
    return Grid(grid.origin + grid.spacing * first_node, grid.spacing, last_node - first_node + 1)
