"""A tile of stored samples with its halo: the out-of-core implementation of `SampleTile`.

Adjacent tiles read the same samples and the same winding field, so their meshes agree where their
halos overlap.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from dtmrecon.core.arrays import Floats, Mask, Points, compute_box_distances
from dtmrecon.core.geometry import Mesh
from dtmrecon.out_of_core.partition import PartitionTile, is_owned_by
from dtmrecon.out_of_core.seams import TileMesh, save_owned_faces
from dtmrecon.out_of_core.storage.record_store import store_object
from dtmrecon.out_of_core.storage.sample_store import SampleStore
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.reconstruction.implicit.field import FieldEvaluation
from dtmrecon.reconstruction.implicit.octree import UNIT_CUBE_HALF_DIAGONAL
from dtmrecon.spatial.kdtree import KDTree

Value = TypeVar("Value")

# Distances from the tile's box, in the units of `HaloScale`. The tile loads the samples within the
# first, so its field is valid within the second, and its mesh within the third.
HALO_WIDTH_IN_UNITS = 48
VALID_FIELD_WIDTH_IN_UNITS = 40
VALID_MESH_WIDTH_IN_UNITS = 28
# In the far field of a gap, the octree is refined only this far from the tile's box.
FAR_FIELD_WIDTH_IN_NODE_SIZES = 10
# If any component is closed, the halo is at least this wide.
MIN_HALO_WIDTH_IN_COARSE_SPACINGS = 12


class HaloScale(NamedTuple):
    """The unit of halo widths: a sample's spacing, unless caps or large voxels need more."""

    coarsening_ratio: float  # samples per coarse sample; 1 if no component is closed
    voxel_size: float  # the requested size, or 0 if it is adaptive

    def compute_units(self, spacings: Floats) -> Floats:
        """Compute the unit for samples with these `spacings`."""
        factor = max(
            self.coarsening_ratio**0.5 * MIN_HALO_WIDTH_IN_COARSE_SPACINGS / HALO_WIDTH_IN_UNITS, 1
        )
        return np.maximum(factor * spacings, self.voxel_size)

    def compute_halo_widths(self, spacings: Floats) -> Floats:
        """Compute how far from a tile the samples with these `spacings` are needed."""
        return HALO_WIDTH_IN_UNITS * self.compute_units(spacings)


@dataclass(frozen=True)
class TileWithHalo:
    """A tile whose samples are on disk. `SampleTile` documents the methods."""

    tile: PartitionTile
    store: SampleStore
    halo_scale: HaloScale
    fetch_coarse_samples: Callable[[], tuple[OrientedSamples, KDTree]]

    def load_samples(self) -> tuple[OrientedSamples, KDTree]:
        samples = self.store.read_with_halo(self.tile, self.halo_scale.compute_halo_widths)
        # A tile without samples may still contain part of a cap.
        return samples.sort_into_tree() if len(samples.ids) else self.fetch_coarse_samples()

    def clip_octree_nodes(
        self, centers: Points, node_size: float, evaluation: FieldEvaluation, should_split: Mask
    ) -> tuple[Mask, Mask]:
        box_distances, is_far_field = (
            compute_box_distances(centers, self.tile.box),
            evaluation.is_far_field,
        )
        units = self.halo_scale.compute_units(evaluation.spacings)
        is_valid = is_far_field | (box_distances < VALID_FIELD_WIDTH_IN_UNITS * units)
        # A node whose value is invalid is split if its children may be needed for the mesh.
        overlaps_mesh_region = (
            box_distances < UNIT_CUBE_HALF_DIAGONAL * node_size + VALID_MESH_WIDTH_IN_UNITS * units
        )
        should_split = should_split & (
            ~is_far_field | (box_distances < FAR_FIELD_WIDTH_IN_NODE_SIZES * node_size)
        )
        return is_valid, np.where(is_valid, should_split, overlaps_mesh_region)

    def select_owned_faces(self, mesh: Mesh) -> Mask:
        centroids = np.asarray(sum(mesh.vertices[corners] for corners in mesh.faces.T) / 3)
        return is_owned_by(self.tile, centroids)

    def store_intermediate(self, value: Value) -> Callable[[], Value]:
        return store_object(self.store.directory, f"intermediate-{self.tile.tile_index}", value)

    def extract_owned_mesh(self, mesh: Mesh, matching_positions: Points) -> TileMesh:
        path_stem = str(self.store.directory / f"mesh-{self.tile.tile_index}")
        return save_owned_faces(
            path_stem,
            mesh,
            matching_positions,
            self.select_owned_faces(Mesh(matching_positions, mesh.faces)),
        )
