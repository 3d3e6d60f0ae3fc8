"""Extraction of the implicit field's zero level set, on an octree adapted to the samples.

The target voxel size at a sample with curvature κ is

    h = √(12 ε / κ)

where ε is the allowed sagitta, the deviation of a flat triangle from the curved surface. h is
clamped to a range around the sample spacing, and grows with the distance from the data in a gap.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from dtmrecon.core.arrays import Floats, Mask, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import extract_submesh
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.reconstruction.implicit.field import FieldEvaluation, ImplicitField
from dtmrecon.reconstruction.implicit.marching_cubes import run_marching_cubes
from dtmrecon.reconstruction.implicit.octree import (
    UNIT_CUBE_HALF_DIAGONAL,
    OctreeRoot,
    build_octree,
    find_active_dual_cells,
)
from dtmrecon.runtime.parallel import map_rows

# The samples resolve nothing finer.
MIN_VOXEL_SIZE_IN_SPACINGS = 0.65
# With larger voxels, thin features would fall between the nodes.
MAX_VOXEL_SIZE_IN_SPACINGS = 1.3
# The allowed sagitta ε is the larger of these two. The second applies to noise-free data.
SAGITTA_IN_STANDARD_ERRORS = 0.35
MIN_SAGITTA_IN_SPACINGS = 0.005
# An open surface is contoured this far past its samples, since trimming would remove the rest.
OVERHANG_IN_SPACINGS = 4.5
# In a gap, the voxel size grows by this fraction of the distance from the data.
GAP_VOXEL_GROWTH_RATE = 1 / 6
# The surface may cross a node where |f| is under this many edge lengths. That is more than half
# the diagonal, since f is not an exact distance.
MAX_CROSSING_VALUE_IN_NODE_SIZES = 0.95
NODES_PER_BLOCK = 8192
# The measured peak of the octree, the mesh and temporaries, per cell that the surface crosses.
BYTES_PER_CELL = 900

# Restricts the octree to a tile; see `SampleTile.clip_octree_nodes`.
NodeClipper: TypeAlias = Callable[[Points, float, FieldEvaluation, Mask], tuple[Mask, Mask]]


def compute_adaptive_voxel_sizes(samples: OrientedSamples) -> Floats:
    """Compute the target voxel size h at each sample, in the input's units."""
    sagittas = np.maximum(
        SAGITTA_IN_STANDARD_ERRORS * samples.standard_errors,
        MIN_SAGITTA_IN_SPACINGS * samples.spacings,
    )
    sizes = np.sqrt(12 * sagittas / (samples.curvatures + 1e-300))
    return np.clip(
        sizes,
        MIN_VOXEL_SIZE_IN_SPACINGS * samples.spacings,
        MAX_VOXEL_SIZE_IN_SPACINGS * samples.spacings,
    )


def contour_implicit_field(field: ImplicitField, root: OctreeRoot, clip_nodes: NodeClipper) -> Mesh:
    """Extract the zero level set of `field`, in the region that `clip_nodes` accepts."""
    samples = field.samples
    is_thin_wall = field.winding_field.thin_wall_weights[field.coarse_indices] > 0
    voxel_sizes = np.where(
        is_thin_wall,
        MIN_VOXEL_SIZE_IN_SPACINGS * samples.spacings,
        compute_adaptive_voxel_sizes(samples),
    )

    def evaluate_block(centers: Points, node_size: float) -> tuple[Floats, Mask]:
        evaluation = field(centers)
        values, spacings, is_closed = evaluation.values, evaluation.spacings, evaluation.is_closed
        node_radius = UNIT_CUBE_HALF_DIAGONAL * node_size
        gap_distances = evaluation.data_distances - OVERHANG_IN_SPACINGS * spacings
        may_contain_surface = (np.abs(values) < MAX_CROSSING_VALUE_IN_NODE_SIZES * node_size) & (
            is_closed | (gap_distances < node_radius)
        )
        target_sizes = root.voxel_size or np.where(
            evaluation.is_far_field, spacings, voxel_sizes[evaluation.nearest_indices]
        )
        # The factor √2 selects the level whose size is nearest to the target on a log scale.
        is_too_large = node_size > np.sqrt(2) * np.maximum(
            target_sizes, GAP_VOXEL_GROWTH_RATE * gap_distances
        )
        should_split = is_too_large & (may_contain_surface | (evaluation.distances < node_radius))
        is_valid, should_split = clip_nodes(centers, node_size, evaluation, should_split)
        is_defined = is_valid & (is_closed | (gap_distances < 1.5 * node_size))
        return np.where(is_defined, values, np.nan), should_split

    def evaluate_nodes(centers: Points, node_size: float) -> tuple[Floats, Mask]:
        results = map_rows(
            lambda block: evaluate_block(centers[block], node_size),
            len(centers),
            block_size=NODES_PER_BLOCK,
            label="meshing",
        )
        values, split_masks = zip(*results, strict=True)
        return np.concatenate(values), np.concatenate(split_masks)

    octree = build_octree(root.center, root.size, evaluate_nodes)
    mesh = run_marching_cubes(octree.centers, octree.values, find_active_dual_cells(octree))
    return extract_submesh(mesh, mesh.faces)  # drops unreferenced vertices
