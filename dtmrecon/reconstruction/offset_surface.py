"""The offset surface: the level set d = η of the distance to a measure d.

This is the surface of the paper (see docs/paper.md). It is a shell with one wall on each side of
the data, at a distance of about η. The code spells η as `eta`; it is in the input's units.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.core.errors import InputError, NoSurfaceError
from dtmrecon.core.geometry import Field, Grid, Mesh
from dtmrecon.dtm.distance import DTM
from dtmrecon.dtm.grid_evaluation import NarrowBand, extract_narrow_band
from dtmrecon.dtm.levels import make_empty_level_set_error
from dtmrecon.reconstruction.implicit.marching_cubes import run_marching_cubes
from dtmrecon.runtime.jit import kernel


def extract_offset_surface(dtm: DTM, grid: Grid, eta: float) -> Mesh:
    """Contour d = `eta` on `grid`, evaluating d only in a narrow band around the level set.

    The mesh is oriented away from {d < eta}. Raises `NoSurfaceError` if it is empty.
    """
    mesh = contour_narrow_band(dtm.compute_narrow_band(grid, eta), grid, eta)
    if len(mesh.faces) == 0:
        raise make_empty_level_set_error(dtm, eta, grid.spacing)
    return mesh


def contour_grid_field(field: Field, eta: float) -> Mesh:
    """Contour a dense field at the level `eta`.

    Raises `NoSurfaceError` if the level set is empty, or does not close inside the grid.
    """
    values = field.values
    min_level = values.min()
    max_level = min(values.take([0, -1], axis).min() for axis in range(values.ndim))
    if not min_level < eta <= max_level:
        cause = "has no surface" if eta <= min_level else "extends beyond the field's grid"
        raise NoSurfaceError(
            f"eta {eta:g} {cause}: this field holds levels from {min_level:.4g} to "
            f"{max_level:.4g}; choose one in that range, or recompute the field with this eta"
        )
    return contour_narrow_band(extract_narrow_band(values, field.grid, eta), field.grid, eta)


def contour_narrow_band(band: NarrowBand, grid: Grid, eta: float) -> Mesh:
    """Run marching cubes at the level `eta` on the cells of `grid` that lie wholly in `band`."""
    if len(grid.shape) != 3:
        raise InputError(f"a mesh needs a field in 3 dimensions, not {len(grid.shape)}")
    values = band.values - eta
    shape = np.array(grid.shape)
    cells = _find_active_cells(band.node_indices, values, shape)
    mesh = run_marching_cubes(_compute_grid_coordinates(band.node_indices, shape), values, cells)
    return Mesh(grid.origin + grid.spacing * mesh.vertices, mesh.faces)


@kernel
def _compute_grid_coordinates(node_indices: Indices, shape: Indices) -> Points:
    """Compute `np.unravel_index` of ascending flat indices, dividing only once per grid row."""
    coordinates, row, row_start = np.empty((len(node_indices), 3)), (0, 0), 0
    for i in range(len(node_indices)):
        if node_indices[i] >= row_start + shape[2]:
            row_start = node_indices[i] - node_indices[i] % shape[2]
            row = divmod(row_start // shape[2], shape[1])
        coordinates[i, 0], coordinates[i, 1], coordinates[i, 2] = (
            row[0],
            row[1],
            node_indices[i] - row_start,
        )
    return coordinates


@kernel
def _find_active_cells(node_indices: Indices, values: Floats, shape: Indices) -> Indices:
    """Find the cells whose corners are all among the ascending `node_indices` and differ in sign.

    Returns shape (cell_count, 8), as indices into `node_indices`.
    """
    cells, cell_count = np.empty((len(node_indices), 8), np.int32), 0
    # A cell's corners lie in four grid rows. The cursor of each row only advances.
    cursors = np.zeros(4, np.int64)
    for node in node_indices:
        if node % shape[2] == shape[2] - 1 or node // shape[2] % shape[1] == shape[1] - 1:
            continue
        corner_count = negative_count = 0
        for row in range(4):
            first_node = node + ((row >> 1) * shape[1] + (row & 1)) * shape[2]
            while cursors[row] < len(node_indices) and node_indices[cursors[row]] < first_node:
                cursors[row] += 1
            index = cursors[row]
            if index + 1 < len(node_indices) and node_indices[index + 1] == first_node + 1:
                cells[cell_count, 2 * row], cells[cell_count, 2 * row + 1] = index, index + 1
                corner_count += 2
                negative_count += int(values[index] < 0) + int(values[index + 1] < 0)
        cell_count += corner_count == 8 and 0 < negative_count < 8
    return cells[:cell_count]
