"""The interfaces through which reconstruction accesses samples, and their in-memory implementation.

The package `out_of_core` implements the same interfaces for samples on disk.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from dtmrecon.core.arrays import Floats, Mask, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.reconstruction.contouring import BYTES_PER_CELL, compute_adaptive_voxel_sizes
from dtmrecon.reconstruction.implicit.field import FieldEvaluation
from dtmrecon.runtime.memory import require_memory
from dtmrecon.spatial.kdtree import KDTree

Value = TypeVar("Value")


class SampleTile(Protocol):
    """A region of space that is meshed together with a halo around it."""

    def load_samples(self) -> tuple[OrientedSamples, KDTree]:
        """Load the samples of the tile and its halo, in the order of their k-d tree."""

    def clip_octree_nodes(
        self, centers: Points, node_size: float, evaluation: FieldEvaluation, should_split: Mask
    ) -> tuple[Mask, Mask]:
        """Restrict one level of the octree to the tile and its halo.

        Parameters
        ----------
        centers : shape (node_count, 3)
        node_size : the nodes' edge length
        evaluation : the field at `centers`, computed from this tile's samples
        should_split : shape (node_count,), the nodes that contouring would split

        Returns
        -------
        is_valid : shape (node_count,), where the tile has the samples that `evaluation` needs
        should_split : shape (node_count,), the nodes to split
        """

    def select_owned_faces(self, mesh: Mesh) -> Mask:
        """Mark the faces that belong to this tile. Each face belongs to exactly one tile."""

    def store_intermediate(self, value: Value) -> Callable[[], Value]:
        """Store `value` for the tile's next pass, and return a function that fetches it once."""

    def extract_owned_mesh(self, mesh: Mesh, matching_positions: Points) -> Any:
        """Extract the faces that this tile owns, as a mesh or as a handle to one on disk.

        `matching_positions`, shape (vertex_count, 3), has the positions on which the tiles agree.
        """


class TiledSamples(Protocol):
    """All the samples of a cloud."""

    @property
    def subsample(self) -> OrientedSamples:
        """A uniform random subsample."""

    @property
    def cloud_bounds(self) -> Floats:
        """The bounding box of the input points, shape (2, 3), which anchors the octree."""

    def build_coarse_samples(self) -> tuple[OrientedSamples, KDTree]:
        """Build a coarse level of the samples that fits in memory, for the global decisions."""

    def split_into_tiles(
        self, voxel_size: float | None, *, has_closed_components: bool
    ) -> Sequence[SampleTile]:
        """Split space into tiles whose meshes fit in memory.

        A `voxel_size` of None means adaptive. Closed components may need wider halos, for caps.
        """

    def broadcast_value(self, name: str, value: Value) -> Callable[[], Value]:
        """Make `value` available to all tiles, and return a function that fetches it."""

    def execute(
        self, function: Callable[[Any], Value], items: Sequence[Any], label: str
    ) -> list[Value]:
        """Apply `function` to `items`, one per tile, and report progress under `label`."""


class InMemorySamples:
    """Samples that fit in memory. They are their own coarse level, and one tile of all space.

    Implements both `TiledSamples` and `SampleTile`.
    """

    def __init__(self, samples: OrientedSamples, tree: KDTree, cloud_bounds: Floats) -> None:
        self.subsample, self._tree, self.cloud_bounds = samples, tree, cloud_bounds

    def load_samples(self) -> tuple[OrientedSamples, KDTree]:
        return self.subsample, self._tree

    build_coarse_samples = load_samples

    def split_into_tiles(
        self, voxel_size: float | None, *, has_closed_components: bool
    ) -> Sequence[SampleTile]:
        cell_count = (
            self.subsample.areas / (voxel_size or compute_adaptive_voxel_sizes(self.subsample)) ** 2
        ).sum()
        hint = "raise --voxel-size or lower --resolution"
        require_memory(BYTES_PER_CELL * cell_count, "a mesh at this voxel size", hint)
        return [self]

    def broadcast_value(self, name: str, value: Value) -> Callable[[], Value]:
        return lambda: value

    def execute(
        self, function: Callable[[Any], Value], items: Sequence[Any], label: str
    ) -> list[Value]:
        return list(map(function, items))

    def clip_octree_nodes(
        self, centers: Points, node_size: float, evaluation: FieldEvaluation, should_split: Mask
    ) -> tuple[Mask, Mask]:
        return np.ones_like(should_split), should_split

    def select_owned_faces(self, mesh: Mesh) -> Mask:
        return np.ones(len(mesh.faces), bool)

    def store_intermediate(self, value: Value) -> Callable[[], Value]:
        return [value].pop  # fetching drops the reference, so that the value can be freed

    def extract_owned_mesh(self, mesh: Mesh, matching_positions: Points) -> Mesh:
        return mesh
