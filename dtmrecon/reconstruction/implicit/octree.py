"""An adaptive octree around a surface, and the cells of its dual grid.

The field is sampled at the centers of the leaves. The eight leaves around each octree corner form
one dual cell, which is degenerate where a large leaf fills several of its corners. Fine and coarse
regions therefore join without cracks (Schaefer and Warren, "Dual Marching Cubes: Primal Contouring
of Dual Grids", 2004).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.runtime.jit import kernel

# Maps the centers and the edge length of one level's nodes to the field's values there (NaN where
# it is undefined), and a mask of the nodes to split.
NodeEvaluator: TypeAlias = Callable[[Points, float], tuple[Floats, Mask]]

# The centers of a node's eight children, relative to its center, in units of a child's edge length.
CHILD_OFFSETS = np.array([[corner >> 2, corner >> 1 & 1, corner & 1] for corner in range(8)]) - 0.5
UNIT_CUBE_HALF_DIAGONAL = 3**0.5 / 2
# Shifts the root off the cloud's center, so that no axis-aligned plane passes through the nodes.
ROOT_OFFSET_IN_VOXELS = np.array([0.137, 0.271, 0.413])
# Bit flags for the signs of the field within a node.
HAS_NEGATIVE, HAS_POSITIVE = 1, 2
# The size of the output buffer of one kernel call. Each dual cell takes eight indices.
MAX_INDICES_PER_CALL = 1 << 22


class OctreeRoot(NamedTuple):
    """The root cube. All tiles share it, so their nodes coincide where they overlap."""

    center: Floats  # shape (3,)
    size: float  # the edge length
    voxel_size: float | None  # the uniform leaf size, or None to adapt it to the samples


class Octree(NamedTuple):
    """The nodes of an octree in breadth-first order. Node 0 is the root."""

    centers: Points  # shape (node_count, 3)
    values: Floats  # the field at each center; NaN where it is undefined
    first_children: Indices  # the first of each node's eight consecutive children; 0 for a leaf
    depth: int  # the number of levels


def fit_octree_root(
    points: Points, spacings: Floats, voxel_size: float, origin: Floats, *, is_uniform: bool
) -> OctreeRoot:
    """Fit a cube around `points`, with a margin for caps and an edge of `voxel_size` × 2ⁿ.

    Its center lies on a coarse lattice through `origin`, so that it stays in place if `points`
    change slightly. With `is_uniform`, the result records `voxel_size` as the leaf size for the
    whole surface.
    """
    lower, upper = points.min(axis=0), points.max(axis=0)
    min_size = 1.3 * (upper - lower).max() + 8 * max(spacings.max(), voxel_size)
    size = voxel_size * 2.0 ** np.ceil(np.log2(min_size / voxel_size))
    step = size / 32
    return OctreeRoot(
        origin
        + step * np.round(((lower + upper) / 2 - origin) / step)
        + voxel_size * ROOT_OFFSET_IN_VOXELS,
        float(size),
        voxel_size if is_uniform else None,
    )


def snap_voxel_size(voxel_size: float, cloud_bounds: Floats) -> float:
    """Round to an eighth of an octave below the cloud's extent, which does not depend on tiling."""
    extent = np.ptp(cloud_bounds, axis=0).max()
    return float(extent * 2 ** (np.round(8 * np.log2(voxel_size / extent)) / 8))


def build_octree(center: Floats, size: float, evaluate_nodes: NodeEvaluator) -> Octree:
    """Subdivide the cube of edge length `size` level by level, as `evaluate_nodes` directs."""
    centers, values, first_children = [center[None]], [np.full(1, np.nan)], []
    should_split, node_count = np.ones(1, bool), 1
    while True:
        first_children.append(
            np.where(should_split, node_count + 8 * (np.cumsum(should_split) - 1), 0).astype(
                np.int32
            )
        )
        if not should_split.any():
            arrays = np.concatenate(centers), np.concatenate(values), np.concatenate(first_children)
            return Octree(*arrays, len(centers))
        size /= 2
        centers.append((centers[-1][should_split, None] + size * CHILD_OFFSETS).reshape(-1, 3))
        level_values, should_split = evaluate_nodes(centers[-1], size)
        values.append(level_values)
        node_count += len(level_values)


def find_active_dual_cells(octree: Octree) -> Indices:
    """Find the dual cells where the field is defined at every corner and changes sign.

    Returns
    -------
    cells : shape (cell_count, 8), node indices in the corner order of `run_marching_cubes`
    """
    sign_flags = (HAS_NEGATIVE * (octree.values < 0) + HAS_POSITIVE * (octree.values >= 0)).astype(
        np.uint8
    )
    _propagate_sign_flags(octree.first_children, sign_flags)
    stack = np.zeros((27 * (octree.depth + 1), 9), np.int32)
    batches, stack_size = [], 1
    while stack_size:
        cells = np.empty((MAX_INDICES_PER_CALL // 8, 8), np.int32)
        stack_size, cell_count = _traverse_dual_grid(
            octree.first_children, sign_flags, stack, stack_size, cells
        )
        batches.append(cells[:cell_count].copy())
    return np.concatenate(batches)


@kernel
def _propagate_sign_flags(first_children: Indices, sign_flags: Indices) -> None:
    """Set each internal node's flags to the union of those of its leaves."""
    for node in range(len(first_children) - 1, -1, -1):
        if first_children[node]:
            sign_flags[node] = 0
            for child in range(first_children[node], first_children[node] + 8):
                sign_flags[node] |= sign_flags[child]


@kernel
def _traverse_dual_grid(
    first_children: Indices, sign_flags: Indices, stack: Indices, stack_size: int, cells: Indices
) -> tuple[int, int]:
    """Visit each interior, face, edge and corner of the octree with a sign change, depth first.

    A row of `stack` holds the 2 × 2 × 2 nodes around one such element, and a bit mask of the axes
    along which those nodes differ; 7 denotes a corner. Along any other axis the element subdivides
    into a lower half, an upper half and the interface between them.

    Returns the stack size and the number of rows written. The traversal pauses if `cells` is full.
    """
    cell_count, nodes = 0, np.empty(8, np.int32)
    while stack_size and cell_count < len(cells):
        stack_size -= 1
        distinct_axes, are_leaves, are_defined = stack[stack_size, 8], True, True
        for corner in range(8):
            nodes[corner] = stack[stack_size, corner]
            are_leaves &= first_children[nodes[corner]] == 0
            are_defined &= sign_flags[nodes[corner]] != 0
        if are_leaves:
            for corner in range(8):
                cells[cell_count, corner] = nodes[corner]
            cell_count += distinct_axes == 7 and are_defined
            continue
        for interface_axes in range(8):
            for upper_axes in range(8):
                if interface_axes & distinct_axes or upper_axes & (interface_axes | distinct_axes):
                    continue
                combined_flags = 0
                for corner in range(8):
                    first_child = first_children[nodes[corner]]
                    octant = (~corner & distinct_axes) | (corner & interface_axes) | upper_axes
                    stack[stack_size, corner] = (
                        first_child + octant if first_child else nodes[corner]
                    )
                    combined_flags |= sign_flags[stack[stack_size, corner]]
                stack[stack_size, 8] = distinct_axes | interface_axes
                stack_size += combined_flags == HAS_NEGATIVE | HAS_POSITIVE
    return stack_size, cell_count
