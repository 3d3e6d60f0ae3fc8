"""A mesh that is stored in tiles, with out-of-core component removal and simplification.

Simplification runs in passes. Each pass regroups the tiles and decimates them with their seams
fixed, so that they still match. A seam is decimated once a later pass merges its two tiles.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dtmrecon.core.arrays import Floats, Mask
from dtmrecon.core.errors import NoSurfaceError
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import compute_connectivity, extract_submesh
from dtmrecon.mesh.decimation.simplify import decimate_with_attributes, validate_face_count
from dtmrecon.mesh.one_ring import convert_indices_to_mask, dilate_vertex_mask
from dtmrecon.mesh.statistics import MeshStatistics
from dtmrecon.mesh.welding import weld_seams
from dtmrecon.out_of_core.executor import TaskExecutor
from dtmrecon.out_of_core.seam_repair import repair_seams
from dtmrecon.out_of_core.seams import (
    SeamGraph,
    TileMesh,
    align_seams,
    count_tile_faces,
    join_tile_meshes,
    load_tile_mesh,
    save_tile_mesh,
)
from dtmrecon.reconstruction.postprocessing import POSTPROCESSING_BYTES_PER_FACE
from dtmrecon.runtime.memory import get_memory_budget, require_memory

logger = logging.getLogger(__name__)

# About this many faces remain per fixed seam vertex, however far the rest is decimated.
FIXED_FACES_PER_SEAM_VERTEX = 3
# A pass removes at most this fraction of the other faces, so that the seams are released before
# the interiors become coarse.
MAX_REMOVED_FRACTION_PER_PASS = 0.75
# Simplification has stalled, and stops, once a pass leaves more than this fraction of the excess.
MAX_REMAINING_EXCESS_FRACTION = 0.97
# Errors accumulate, so `max_error` is divided between two passes. The second handles the seams of
# the first.
ERROR_FRACTIONS_PER_PASS = (0.8, 0.2)


class TiledMesh:
    """A mesh on disk. No method holds more of it in memory than the budget allows.

    Parameters
    ----------
    tiles : their seams are aligned and repaired on construction
    directory : where the files that back the joined mesh are created
    """

    def __init__(self, tiles: Sequence[TileMesh], execute: TaskExecutor, directory: Path) -> None:
        if not count_tile_faces(tiles):
            raise NoSurfaceError(
                "the mesh is empty in every tile; raise --eta or lower --voxel-size"
            )
        self._tiles = repair_seams(align_seams(tiles))
        self._execute, self._directory = execute, directory
        self._max_faces_in_memory = get_memory_budget() // POSTPROCESSING_BYTES_PER_FACE

    @property
    def face_count(self) -> int:
        return count_tile_faces(self._tiles)

    def iter_meshes(self) -> Iterable[Mesh]:
        """Load the tiles' meshes one at a time."""
        return map(load_tile_mesh, self._tiles)

    def load_mesh(self) -> Mesh:
        """Return the whole mesh for hole filling, or raise an `InputError` if that cannot fit."""
        subject = f"filling the holes among {self.face_count:,} triangles"
        require_memory(
            POSTPROCESSING_BYTES_PER_FACE * self.face_count,
            subject,
            "raise --voxel-size or --max-memory",
        )
        return self.join_tiles()[0]

    def drop_components(self, select_components: Callable[[Floats], Mask]) -> int:
        """Remove the components that `select_components` marks, and return their number.

        It receives the area of each component of the joined mesh.
        """
        tiles = self._tiles
        labels = SeamGraph.from_tiles(tiles).label_global_components(tiles)[0]
        is_removed = select_components(
            np.bincount(labels, np.concatenate([tile.component_areas for tile in tiles]))
        )
        tile_masks = np.split(
            is_removed[labels], np.cumsum([tile.statistics.parts for tile in tiles])[:-1]
        )
        tasks = [
            (tile, mask) for tile, mask in zip(tiles, tile_masks, strict=True) if not mask.all()
        ]
        self._tiles = self._execute(_remove_tile_components, tasks, "dropping components")
        return int(is_removed.sum())

    def simplify(self, max_faces: int | None, max_error: float | None) -> None:
        """Simplify the mesh in place, with the limits and errors of `simplify_mesh`."""
        if max_error is not None:
            for fraction in (
                ERROR_FRACTIONS_PER_PASS if self.face_count > self._max_faces_in_memory else (1.0,)
            ):
                self._run_simplification_pass(0, fraction * max_error)
        else:
            target_count, previous_excess = max_faces or 0, math.inf
            while (
                0
                < (excess := self.face_count - target_count)
                <= MAX_REMAINING_EXCESS_FRACTION * previous_excess
            ):
                previous_excess = excess
                self._run_simplification_pass(target_count, None)
        validate_face_count(self.face_count, max_faces, max_error)

    def join_tiles(self) -> tuple[Mesh, MeshStatistics]:
        """Weld the tiles into one memory-mapped mesh, and return it with its statistics."""
        return join_tile_meshes(self._tiles, self._directory)

    def _run_simplification_pass(self, target_count: int, max_error: float | None) -> None:
        tiles = _regroup_tiles(self._tiles, self._max_faces_in_memory, self._execute)
        self._tiles = _simplify_tiles(tiles, target_count, max_error, self._execute)
        logger.debug("Simplification pass: %d faces in %d tiles", self.face_count, len(tiles))


def _regroup_tiles(tiles: list[TileMesh], max_faces: int, execute: TaskExecutor) -> list[TileMesh]:
    """Merge consecutive tiles, which releases their seams, and split those over `max_faces`."""
    groups: list[list[TileMesh]] = []
    for tile in tiles:
        if not groups or count_tile_faces([*groups[-1], tile]) > max_faces:
            groups.append([])
        groups[-1].append(tile)
    return [
        tile
        for group in execute(partial(_repartition_group, max_faces), groups, "regrouping")
        for tile in group
    ]


def _simplify_tiles(
    tiles: list[TileMesh], target_count: int, max_error: float | None, execute: TaskExecutor
) -> list[TileMesh]:
    """Decimate each tile with its seams fixed, by the same fraction of its removable faces."""
    seams = SeamGraph.from_tiles(tiles)
    seam_masks = seams.split_by_tile(
        convert_indices_to_mask(seams.edges[seams.twin_edges >= 0], len(seams.representatives))
    )
    face_counts = np.array([tile.statistics.faces for tile in tiles])
    removable_counts = np.maximum(
        face_counts - [FIXED_FACES_PER_SEAM_VERTEX * mask.sum() for mask in seam_masks], 0
    )
    removed_fraction = min(
        (face_counts.sum() - target_count) / max(removable_counts.sum(), 1),
        MAX_REMOVED_FRACTION_PER_PASS if len(tiles) > 1 else 1,
    )
    tasks = zip(
        tiles,
        seam_masks,
        (face_counts - np.ceil(removed_fraction * removable_counts)).astype(int).tolist(),
        strict=True,
    )
    return execute(partial(_simplify_tile, max_error), tasks, "simplifying")


def _remove_tile_components(task: tuple[TileMesh, Mask]) -> TileMesh:
    tile, is_removed = task
    if not is_removed.any():
        return tile
    mesh = load_tile_mesh(tile)
    remainder = extract_submesh(
        mesh, mesh.faces[~is_removed[compute_connectivity(mesh).component_labels]]
    )
    return save_tile_mesh(f"{tile.path_stem}-k", remainder)


def _repartition_group(max_faces: int, group: list[TileMesh]) -> list[TileMesh]:
    """Weld `group` into one tile or, above `max_faces`, into slabs along its longest axis."""
    if len(group) == 1 and count_tile_faces(group) <= max_faces:
        return group
    mesh = weld_seams([load_tile_mesh(tile) for tile in group])[0]
    coordinates = mesh.vertices[mesh.faces[:, 0], np.ptp(mesh.vertices, axis=0).argmax()]
    slabs = np.array_split(
        np.argsort(coordinates, kind="stable"), math.ceil(len(coordinates) / max_faces)
    )
    return [
        save_tile_mesh(f"{group[0].path_stem}-{index}", extract_submesh(mesh, mesh.faces[slab]))
        for index, slab in enumerate(slabs)
    ]


def _simplify_tile(max_error: float | None, task: tuple[TileMesh, Mask, int]) -> TileMesh:
    tile, is_on_seam, target_count = task
    mesh = load_tile_mesh(tile)
    # The faces along a seam stay fixed too, so that they cannot intersect the adjacent tile's.
    fixed_mask = dilate_vertex_mask(
        convert_indices_to_mask(tile.boundary_vertices[is_on_seam], len(mesh.vertices)), mesh.faces
    )
    return save_tile_mesh(
        f"{tile.path_stem}-s", decimate_with_attributes(mesh, target_count, max_error, fixed_mask)
    )
