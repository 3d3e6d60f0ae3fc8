"""A height field from a stored cloud, by natural-neighbor interpolation in tiles.

Each tile reduces its points to interpolation sites, and shares the few that can affect nodes
outside it. It then interpolates its nodes from its own sites and all the shared ones. Every node
therefore has the natural neighbors that it would have without tiles, however wide a hole in the
data is. A small cloud is the case of one tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dtmrecon.core.arrays import Colors, Floats, Mask, Points
from dtmrecon.core.errors import InputError, NoSurfaceError
from dtmrecon.core.geometry import ATTRIBUTE_FILL_VALUES, Grid, HeightField, PointCloud
from dtmrecon.mesh.connectivity import extract_submesh
from dtmrecon.mesh.grid_triangulation import triangulate_height_field
from dtmrecon.out_of_core.executor import TaskExecutor
from dtmrecon.out_of_core.partition import PartitionTile
from dtmrecon.out_of_core.planning import MemoryBudget, plan_tiles
from dtmrecon.out_of_core.seams import TileMesh, save_tile_mesh
from dtmrecon.out_of_core.storage.record_store import pack_records, save_array
from dtmrecon.out_of_core.storage.stored_cloud import StoredCloud
from dtmrecon.runtime.memory import release_mapped_pages, require_memory
from dtmrecon.runtime.parallel import split_range
from dtmrecon.terrain.height_fields import extrapolation, outline
from dtmrecon.terrain.height_fields.natural_neighbors import (
    MAX_NODE_STRIDE,
    NaturalNeighborInterpolator,
)
from dtmrecon.terrain.height_fields.sites import (
    Sites,
    average_per_cell,
    compute_cell_indices,
    fit_sites,
)
from dtmrecon.terrain.height_fields.top_surface import extract_top_points

# Measured peaks, per point of a tile and per node of a strip of the mesh.
BYTES_PER_POINT, BYTES_PER_MESHED_NODE = 400, 500
NODES_PER_BLOCK = 1 << 17
# This radius finds neighbors on ground that only one pulse in 200 reaches.
SEARCH_RADIUS_IN_SPACINGS = 24.0
# The outline bridges inlets up to twice this wide, such as a river that gave no returns.
CLOSING_RADIUS_METERS = 15.0
# That radius is clamped: it must bridge the gaps between points, and a large one is slow.
CLOSING_RADIUS_RANGE_IN_SPACINGS = (8.0, 40.0)
# On a slope over 45°, a rise of this height is a wall, which the top surface keeps vertical.
MIN_WALL_HEIGHT_METERS = 1.5
# A node that is farther than this from every site is reported as interpolated.
MAX_MEASURED_DISTANCE_IN_SPACINGS = 2.0
# A raster over both limits is rejected, since nearly all of it would be interpolated.
LARGE_RASTER_NODE_COUNT, MAX_NODES_PER_POINT = 25_000_000, 200
# The diagonals and the normals of a strip of the mesh depend on this many rows on each side.
STRIP_HALO_ROW_COUNT = 4


class HeightFieldResult(NamedTuple):
    """An interpolated raster, whose arrays map scratch files."""

    field: HeightField  # with the same unit on all axes
    colors: Colors | None  # shape (*field.grid.shape, 3)
    node_count: int  # inside the survey's outline
    interpolated_node_count: int  # those of them that are far from every site
    height_range: tuple[float, float]  # the minimum and the maximum


@dataclass(frozen=True)
class HeightFieldJob:
    """The parameters of every task. A stored point of zero weight counts only for the outline."""

    cloud: StoredCloud
    is_top_surface: bool  # or else the terrain
    cell_size: float  # of the raster, in the cloud's units
    spacing_in_cells: float  # between the lidar's pulses
    cells_per_meter: float
    has_colors: bool

    @property
    def search_radius(self) -> float:
        """The radius of neighbor searches, in cells."""
        return SEARCH_RADIUS_IN_SPACINGS * self.spacing_in_cells + 3

    @property
    def halo_widths(self) -> Floats:
        """The halo width for each cell of the partition, in the cloud's units."""
        # The top surface chains three searches. An outline cell is at most max(spacing, 1) wide.
        width_in_cells = (1 + 2 * self.is_top_surface) * self.search_radius + 3 * max(
            self.spacing_in_cells, 1
        )
        return np.full(self.cloud.partition.cell_count, width_in_cells * self.cell_size)

    @property
    def outline_cell_size(self) -> int:
        """The cell size of the outline's mask, in raster cells."""
        return max(1, int(self.spacing_in_cells))

    def get_node_range(self, tile: PartitionTile) -> Floats:
        """Return the tile's half-open range of raster nodes, shape (2, 2). It may be infinite."""
        return np.ceil(tile.box[:, :2] / self.cell_size - 0.5)

    def get_scratch_path(self, *names: object) -> Path:
        """Return the path of the scratch array that `names` identify."""
        return self.cloud.directory / f"{'-'.join(map(str, names))}.npy"


def plan_height_field_tiles(
    job: HeightFieldJob, subsample: Points, budget: MemoryBudget
) -> list[PartitionTile]:
    """Choose tiles that fit `budget`, and reject a raster that is far finer than the points."""
    node_count, spacing = (
        job.cloud.point_count * job.spacing_in_cells * job.spacing_in_cells,
        job.spacing_in_cells * job.cell_size,
    )
    hint = f"raise --voxel-size toward their spacing, {spacing:.2g}"
    _validate_raster_size(node_count, job, f"a raster with cells of {job.cell_size:g}", hint)
    costs = np.full(len(subsample), BYTES_PER_POINT * job.cloud.point_count / len(subsample))
    return plan_tiles(job.cloud, subsample, costs, [job.halo_widths], budget)[0]


def build_height_field(
    job: HeightFieldJob, tiles: list[PartitionTile], execute: TaskExecutor
) -> HeightFieldResult:
    """Compute the sites and the survey's outline, and interpolate every node inside the outline."""
    execute(partial(_store_sites, job), tiles, "Reducing tiles")
    survey_outline = _compute_outline(job, tiles)
    save_array(job.get_scratch_path("outline"), survey_outline.mask)
    save_array(job.get_scratch_path("ring"), ring := survey_outline.find_exterior_ring())
    shared_sites = np.vstack(
        execute(
            partial(_select_shared_sites, job, survey_outline.origin_cell), tiles, "Joining tiles"
        )
    )
    if len(shared_sites) < extrapolation.EXTRAPOLATION_NEIGHBOR_COUNT:
        raise NoSurfaceError(
            f"the height field has data in {len(shared_sites)} cells, and needs "
            f"{extrapolation.EXTRAPOLATION_NEIGHBOR_COUNT}; "
            "lower --voxel-size, or check --classes and --crop"
        )
    save_array(
        job.get_scratch_path("shared"),
        np.vstack([shared_sites, extrapolation.extrapolate_sites(shared_sites, ring)]),
    )
    tile_paths = execute(
        partial(_interpolate_tile, job, survey_outline.origin_cell), tiles, "Interpolating tiles"
    )
    return _assemble_raster(
        job, survey_outline.node_bounds, [path for paths in tile_paths for path in paths]
    )


def iter_surface_points(job: HeightFieldJob, tiles: list[PartitionTile]) -> Iterator[PointCloud]:
    """Yield the points with a positive weight, one tile at a time."""
    for tile in tiles:
        cloud = job.cloud.load_owned_points(tile)[0]
        yield cloud if cloud.weights is None else cloud.select(cloud.weights > 0)


def triangulate_in_strips(
    raster: HeightFieldResult, directory: Path, budget: MemoryBudget
) -> list[TileMesh]:
    """Triangulate `raster` in strips along x that fit `budget`, and save them in `directory`."""
    grid, strips = raster.field.grid, list[TileMesh]()
    row_count = max(1, int(budget.tile_bytes / BYTES_PER_MESHED_NODE / grid.shape[1]))
    for strip in split_range(grid.shape[0], row_count):
        start = max(strip.start - STRIP_HALO_ROW_COUNT, 0)
        heights = raster.field.heights[start : strip.stop + STRIP_HALO_ROW_COUNT]
        mesh = triangulate_height_field(
            HeightField(Grid((start, 0), 1, heights.shape), heights / grid.spacing)
        )
        first_rows = mesh.vertices[:, 0][mesh.faces].min(axis=1)
        mesh = extract_submesh(
            mesh, mesh.faces[(strip.start <= first_rows) & (first_rows < strip.stop)]
        )
        i, j = mesh.vertices[:, :2].astype(np.int64).T
        vertices = np.column_stack(
            [grid.get_positions(i * grid.shape[1] + j), heights[i - start, j]]
        )
        colors = None if raster.colors is None else raster.colors[i, j]
        mesh = replace(mesh, vertices=vertices, colors=colors)
        release_mapped_pages(heights)
        release_mapped_pages(raster.colors)
        if len(mesh.faces):
            strips.append(save_tile_mesh(str(directory / f"strip-{strip.start}"), mesh))
    return strips


def _store_sites(job: HeightFieldJob, tile: PartitionTile) -> None:
    """Save the tile's sites, and the outline cells that its points occupy."""
    cloud, node_range = (
        job.cloud.load_with_halo(tile, job.halo_widths)[0],
        job.get_node_range(tile),
    )
    points = cloud.points / job.cell_size - (0.5, 0.5, 0)
    if job.has_colors:
        default_colors = np.broadcast_to(ATTRIBUTE_FILL_VALUES["colors"], points.shape)
        points = np.hstack([points, default_colors if cloud.colors is None else cloud.colors])
    if job.is_top_surface:
        points = cell_means = extract_top_points(
            points,
            spacing=job.spacing_in_cells,
            cells_per_meter=job.cells_per_meter,
            search_radius=job.search_radius,
        )
    else:
        cell_means = average_per_cell(
            points if cloud.weights is None else points[cloud.weights > 0]
        )
    sites = fit_sites(cell_means, job.search_radius)
    save_array(
        job.get_scratch_path("sites", tile.tile_index),
        sites[_is_in_range(compute_cell_indices(sites), node_range)],
    )
    cells = outline.find_occupied_cells(points, job.outline_cell_size)[0]
    save_array(
        job.get_scratch_path("cells", tile.tile_index),
        cells[_is_in_range(cells * job.outline_cell_size, node_range)],
    )


def _compute_outline(job: HeightFieldJob, tiles: list[PartitionTile]) -> outline.SurveyOutline:
    cell_size, radius_in_spacings = (
        job.outline_cell_size,
        np.clip(
            CLOSING_RADIUS_METERS * job.cells_per_meter / job.spacing_in_cells,
            *CLOSING_RADIUS_RANGE_IN_SPACINGS,
        ),
    )

    def validate_shape(shape: Floats) -> None:
        subject = "a raster of about {:,.0f} x {:,.0f} cells".format(*shape * cell_size)
        hint = "raise --voxel-size, or process surveys that lie far apart separately, with --crop"
        _validate_raster_size(shape.prod() * cell_size**2, job, subject, hint)
        require_memory(shape.prod() * outline.BYTES_PER_CELL, f"the outline of {subject}", hint)

    def iter_occupied_cells() -> Iterator[Floats]:
        return (np.load(job.get_scratch_path("cells", tile.tile_index)) for tile in tiles)

    return outline.compute_survey_outline(
        iter_occupied_cells,
        cell_size,
        int(np.ceil(radius_in_spacings * job.spacing_in_cells / cell_size)),
        validate_shape,
    )


def _validate_raster_size(node_count: float, job: HeightFieldJob, subject: str, hint: str) -> None:
    if node_count > max(LARGE_RASTER_NODE_COUNT, MAX_NODES_PER_POINT * job.cloud.point_count):
        raise InputError(f"{subject} is too large for {job.cloud.point_count:,} points; {hint}")


def _load_outline(job: HeightFieldJob, origin_cell: Floats) -> outline.SurveyOutline:
    return outline.SurveyOutline(
        np.load(job.get_scratch_path("outline"), "r"), origin_cell, job.outline_cell_size
    )


def _select_shared_sites(job: HeightFieldJob, origin_cell: Floats, tile: PartitionTile) -> Sites:
    """Return the sites that extrapolation or other tiles may need, and save the rest as private."""
    sites, node_range = (
        np.load(job.get_scratch_path("sites", tile.tile_index)),
        job.get_node_range(tile),
    )
    sites = sites[_load_outline(job, origin_cell).contains_points(sites)]
    is_shared = extrapolation.find_supporting_sites(sites, np.load(job.get_scratch_path("ring")))
    if len(sites) and np.isfinite(node_range).any():
        # In a hole, another tile's nodes may be interpolated from nodes up to one stride away.
        inner_range = node_range + [[MAX_NODE_STRIDE], [-MAX_NODE_STRIDE - 1]]
        is_shared |= NaturalNeighborInterpolator(sites).find_unfinalized_sites(inner_range)
    save_array(job.get_scratch_path("private", tile.tile_index), sites[~is_shared])
    return sites[is_shared]


def _interpolate_tile(job: HeightFieldJob, origin_cell: Floats, tile: PartitionTile) -> list[Path]:
    """Interpolate the tile's nodes in blocks, and return the path of each block's file."""
    survey_outline = _load_outline(job, origin_cell)
    interpolator = NaturalNeighborInterpolator(
        np.vstack(
            [
                np.load(job.get_scratch_path("private", tile.tile_index)),
                np.load(job.get_scratch_path("shared")),
            ]
        ),
        MIN_WALL_HEIGHT_METERS * job.cells_per_meter if job.is_top_surface else np.inf,
    )
    lower, upper = job.get_node_range(tile).clip(*survey_outline.node_bounds)
    shape, paths = (upper - lower).astype(np.int64), list[Path]()
    for block in split_range(shape.prod(), NODES_PER_BLOCK):
        nodes = lower + np.column_stack(np.unravel_index(np.arange(block.start, block.stop), shape))
        if len(nodes := nodes[survey_outline.contains_points(nodes)]):
            values, distances = interpolator.interpolate_nodes(nodes)
            columns = {
                "nodes": (nodes - survey_outline.node_bounds[0]).astype(np.int32),
                "heights": values[:, 0] * job.cell_size,
                "colors": values[:, 1:].round().astype(np.uint8) if job.has_colors else None,
                "interpolated": distances
                > max(MAX_MEASURED_DISTANCE_IN_SPACINGS * job.spacing_in_cells, 1),
            }
            paths.append(job.get_scratch_path("nodes", tile.tile_index, block.start))
            save_array(paths[-1], pack_records(columns))
    return paths


def _assemble_raster(
    job: HeightFieldJob, node_bounds: Floats, paths: list[Path]
) -> HeightFieldResult:
    """Copy the blocks at `paths` into memory-mapped rasters, and delete their files."""
    shape = (node_bounds[1] - node_bounds[0]).astype(np.int64)
    grid = Grid((node_bounds[0] + 0.5) * job.cell_size, job.cell_size, shape)
    heights = _create_memory_map(job.get_scratch_path("heights"), grid.shape, np.float64, np.nan)
    colors = (
        _create_memory_map(job.get_scratch_path("colors"), (*grid.shape, 3), np.uint8, 0)
        if job.has_colors
        else None
    )
    node_count, interpolated_count, extremes = 0, 0, list[float]()
    for path in paths:
        block = np.load(path)
        for name, raster in (("heights", heights), ("colors", colors)):
            if raster is not None:
                raster[tuple(block["nodes"].T)] = block[name]
                release_mapped_pages(raster)
        node_count, interpolated_count = (
            node_count + len(block),
            interpolated_count + int(block["interpolated"].sum()),
        )
        extremes += [float(block["heights"].min()), float(block["heights"].max())]
        path.unlink()
    return HeightFieldResult(
        HeightField(grid, heights),
        colors,
        node_count,
        interpolated_count,
        (min(extremes), max(extremes)),
    )


def _create_memory_map(path: Path, shape: tuple[int, ...], dtype: Any, fill_value: float) -> Any:
    """Write the file in full and map it. With a sparse file, a full disk would cause a crash."""
    with path.open("wb") as file:
        file.writelines(repeat(np.full(shape[1:], fill_value, dtype).tobytes(), shape[0]))
    return np.memmap(path, dtype, "r+", shape=shape)


def _is_in_range(nodes: Points, node_range: Floats) -> Mask:
    return ((node_range[0] <= nodes) & (nodes < node_range[1])).all(axis=1)
