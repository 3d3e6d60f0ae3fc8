"""The outline of a survey: the closing of its occupied cells by a disk, with holes filled.

The morphological closing is the raster form of the α-hull (Edelsbrunner, Kirkpatrick and Seidel,
"On the Shape of a Set of Points in the Plane", 1983).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.errors import NoSurfaceError
from dtmrecon.runtime.parallel import map_blocks
from dtmrecon.terrain.height_fields.sites import compute_cell_indices, label_cells

# A block as wide as the disk contains only outliers if it has fewer occupied cells.
MIN_CELLS_PER_BLOCK = 8
# A smaller component is a flock of birds or a reflection, unless it is the largest one.
MIN_COMPONENT_CELL_COUNT = 64
# The closing is computed in square windows with this side, in cells.
WINDOW_SIZE = 512
# The masks, and the labels of their components.
BYTES_PER_CELL = 8


class SurveyOutline(NamedTuple):
    """A mask of the area that a survey covers, padded with one empty cell on each side."""

    mask: Mask
    origin_cell: Floats  # shape (2,): the cell indices of `mask[0, 0]`
    cell_size: int  # the side of a cell of the mask, in raster nodes

    @property
    def node_bounds(self) -> Floats:
        """The raster's first node and its exclusive end, shape (2, 2)."""
        return (self.origin_cell + [(1, 1), np.subtract(self.mask.shape, 1)]) * self.cell_size

    def contains_points(self, points: Points) -> Mask:
        """Test whether each point, in node coordinates, is inside the outline in xy."""
        cells = (compute_cell_indices(points, self.cell_size) - self.origin_cell).clip(
            0, np.array(self.mask.shape) - 1
        )
        return self.mask[tuple(cells.astype(np.int64).T)]

    def find_exterior_ring(self) -> Points:
        """Find the centers of the outside cells that touch the mask, in node coordinates."""
        is_adjacent = ndimage.maximum_filter(self.mask, 3) & ~self.mask
        return np.ascontiguousarray(
            (np.argwhere(is_adjacent) + self.origin_cell + 0.5) * self.cell_size - 0.5
        )


def find_occupied_cells(points: Points, cell_size: float) -> tuple[Floats, Indices]:
    """Return the occupied cells' indices, shape (cell_count, 2), and their point counts."""
    labels = label_cells(points, cell_size)
    counts = np.bincount(labels)
    cells = np.empty((len(counts), 2))
    cells[labels] = compute_cell_indices(points, cell_size)
    return cells, counts


def compute_survey_outline(
    iter_cell_chunks: Callable[[], Iterable[Floats]],
    cell_size: int,
    radius: int,
    validate_shape: Callable[[Floats], None],
) -> SurveyOutline:
    """Compute the outline of the occupied cells.

    Parameters
    ----------
    iter_cell_chunks : returns arrays of shape (cell_count, 2) that together contain each occupied
        cell once. It is called twice.
    cell_size : the side of those cells, in raster nodes
    radius : of the closing's disk, in those cells
    validate_shape : receives the shape of the mask before it is allocated, and may raise
    """
    low, high = _compute_bounds(iter_cell_chunks(), 2 * radius)
    validate_shape(high - low)
    mask = np.zeros((high - low).astype(np.int64), bool)
    for chunk in iter_cell_chunks():
        is_in_bounds = ((low <= chunk) & (chunk < high)).all(axis=1)
        mask[tuple((chunk[is_in_bounds] - low).astype(np.int64).T)] = True
    # The opening removes strips narrower than two cells, which would have no triangles.
    mask = _remove_small_components(
        ndimage.grey_opening(_close_mask(mask, radius), 2, mode="constant")
    )
    (box,) = ndimage.find_objects(mask.view(np.uint8))
    # Label 1 is the exterior, so the other background components are holes.
    background_labels = ndimage.label(np.pad(~mask[box], 1, constant_values=True))[0]
    return SurveyOutline(background_labels != 1, low + [span.start - 1 for span in box], cell_size)


def _compute_bounds(cell_chunks: Iterable[Floats], block_size: int) -> tuple[Floats, Floats]:
    """Bound the blocks that contain more than outliers, with a margin of one block, in cells."""
    blocks, counts = map(
        np.concatenate,
        zip(*(find_occupied_cells(chunk, block_size) for chunk in cell_chunks), strict=True),
    )
    labels = label_cells(blocks)
    totals = np.bincount(labels, counts)[labels]
    if not len(blocks := blocks[totals >= min(MIN_CELLS_PER_BLOCK, totals.max(initial=0))]):
        raise _make_empty_outline_error()
    return (blocks.min(axis=0) - 1) * block_size, (blocks.max(axis=0) + 2) * block_size


def _close_mask(mask: Mask, radius: int) -> Mask:
    """Dilate and then erode `mask` by a disk, using distance transforms.

    An extra half cell of radius gives the disk flat sides, which cannot enter a notch in an edge.
    """
    margin, closed = 2 * radius + 2, np.zeros_like(mask)
    padded = np.pad(mask, margin)

    def close_window(corner: tuple[int, ...]) -> None:
        i, j = corner
        if (
            window := padded[i : i + WINDOW_SIZE + 2 * margin, j : j + WINDOW_SIZE + 2 * margin]
        ).any():
            window = ndimage.distance_transform_edt(~window) <= radius + 0.5
            if not window.all():
                window = ndimage.distance_transform_edt(window) > radius + 0.5
            closed[i : i + WINDOW_SIZE, j : j + WINDOW_SIZE] = window[
                margin:-margin, margin:-margin
            ]

    starts = [range(0, length, WINDOW_SIZE) for length in mask.shape]
    map_blocks(close_window, product(*starts), total=math.prod(map(len, starts)))
    return closed


def _remove_small_components(mask: Mask) -> Mask:
    labels, component_count = ndimage.label(mask)
    if not component_count:
        raise _make_empty_outline_error()
    areas = np.zeros(component_count + 1, np.int64)
    np.add.at(areas, labels, 1)
    areas[0] = 0
    return (areas >= min(MIN_COMPONENT_CELL_COUNT, areas.max()))[labels]


def _make_empty_outline_error() -> NoSurfaceError:
    return NoSurfaceError(
        "the points cover no area in xy that is two cells wide; "
        "lower --voxel-size, or if z is not up use --surface open"
    )
