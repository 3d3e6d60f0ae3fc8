"""Joining of the tiles' meshes into one, with only their boundaries in memory at the same time.

A seam is a run of boundary edges that two tiles share.
"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import compute_connectivity, extract_submesh, find_boundary_edges
from dtmrecon.mesh.one_ring import compute_areas_and_volumes, convert_indices_to_mask
from dtmrecon.mesh.sampling import compute_area_vectors
from dtmrecon.mesh.statistics import MeshStatistics, compute_mesh_statistics
from dtmrecon.mesh.welding import SEAM_EDGE_TOLERANCE, find_seam_representatives
from dtmrecon.out_of_core.storage.record_store import get_record_field, pack_records, save_array
from dtmrecon.spatial.connected_components import label_components

MAX_VERTEX_COUNT = 2**31 - 1  # faces are int32
VERTEX_ATTRIBUTES = ("vertices", "normals", "colors")


class TileMesh(NamedTuple):
    """A handle to a tile's mesh on disk, with its statistics and its boundary in memory."""

    path_stem: str  # its files are <path_stem>.vertices.npy and <path_stem>.faces.npy
    statistics: MeshStatistics
    apex: Floats  # shape (1, 3), the first vertex; shape (0, 3) if the mesh is empty
    cone: tuple[float, Floats]  # the signed volume from `apex` to the faces, and their vector area
    component_areas: Floats
    boundary_vertices: Indices  # ascending
    matching_positions: Points  # per boundary vertex, the position by which tiles are matched
    positions: Points  # per boundary vertex; overrides the position on disk
    boundary_edges: Indices  # shape (edge_count, 2), indices into `boundary_vertices`
    edge_components: Indices  # per boundary edge
    is_cut_edge: Mask  # per boundary edge, whether the surface continued into the tile's halo


class SeamGraph(NamedTuple):
    """The concatenated boundaries of all tiles, and the matches between them."""

    tile_offsets: Indices  # the first boundary vertex of each tile, and then their total count
    representatives: Indices  # per boundary vertex, the first of its copies
    edges: Indices  # shape (edge_count, 2), in terms of the representatives
    twin_edges: Indices  # per edge, its oppositely directed copy, or -1

    @classmethod
    def from_tiles(cls, tiles: Sequence[TileMesh], tolerance: float = 0.0) -> SeamGraph:
        """Match boundary edges that differ by at most the fraction `tolerance` of their length."""
        offsets = np.cumsum([0, *(len(tile.boundary_vertices) for tile in tiles)])
        edges = np.concatenate(
            [tile.boundary_edges + offset for tile, offset in zip(tiles, offsets, strict=False)]
        )
        positions = np.concatenate([tile.matching_positions for tile in tiles])
        representatives = find_seam_representatives(positions, edges, np.diff(offsets), tolerance)
        edges, twin_edges = representatives[edges], np.full(len(edges), -1)
        keys, reversed_keys = edges @ [offsets[-1], 1], edges @ [1, offsets[-1]]
        _, edge_indices, twin_indices = np.intersect1d(keys, reversed_keys, return_indices=True)
        twin_edges[edge_indices] = twin_indices
        return cls(offsets, representatives, edges, twin_edges)

    def split_by_tile(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Give each boundary vertex its representative's entry of `values`; one array per tile."""
        return np.split(values[self.representatives], self.tile_offsets[1:-1])

    def label_global_components(self, tiles: Sequence[TileMesh]) -> tuple[Indices, Indices]:
        """Label the connected components of the joined mesh.

        Returns
        -------
        component_labels : one per component of each tile, concatenated
        edge_labels : one per row of `edges`
        """
        offsets = np.cumsum([0, *(tile.statistics.parts for tile in tiles)])
        components = np.concatenate(
            [tile.edge_components + offset for tile, offset in zip(tiles, offsets, strict=False)]
        )
        labels = label_components(
            np.column_stack([components, components[self.twin_edges]])[self.twin_edges >= 0],
            offsets[-1],
        )
        return labels, labels[components]


def save_tile_mesh(path_stem: str, mesh: Mesh) -> TileMesh:
    """Write `mesh` to disk and return its handle. No boundary edge is marked as cut."""
    connectivity = compute_connectivity(mesh)
    save_array(
        Path(f"{path_stem}.vertices.npy"),
        pack_records({name: getattr(mesh, name) for name in VERTEX_ATTRIBUTES}),
    )
    save_array(Path(f"{path_stem}.faces.npy"), mesh.faces)
    boundary_vertices, edges = np.unique(
        find_boundary_edges(mesh, connectivity), return_inverse=True
    )
    areas, volumes = compute_areas_and_volumes(mesh.vertices, mesh.faces)
    return TileMesh(
        path_stem=path_stem,
        statistics=compute_mesh_statistics(mesh),
        apex=mesh.vertices[:1].copy(),
        cone=(float(volumes.sum()), compute_area_vectors(mesh).sum(axis=0)),
        component_areas=np.bincount(connectivity.component_labels, areas),
        boundary_vertices=boundary_vertices,
        matching_positions=mesh.vertices[boundary_vertices],
        positions=mesh.vertices[boundary_vertices],
        boundary_edges=edges.reshape(-1, 2),
        edge_components=connectivity.component_labels[
            np.flatnonzero(connectivity.edge_face_counts == 1) // 3
        ],
        is_cut_edge=np.zeros(edges.size // 2, bool),
    )


def save_owned_faces(
    path_stem: str, mesh: Mesh, matching_positions: Points, is_owned: Mask
) -> TileMesh:
    """Write the faces that a tile owns, and mark the edges that they share with its halo's faces.

    Parameters
    ----------
    mesh : the mesh of the tile and its halo
    matching_positions : shape (vertex_count, 3), the positions on which the tiles agree
    is_owned : shape (face_count,)
    """
    tile, vertex_count = (
        save_tile_mesh(path_stem, extract_submesh(mesh, mesh.faces[is_owned])),
        len(matching_positions),
    )
    boundary_vertices = np.flatnonzero(convert_indices_to_mask(mesh.faces[is_owned], vertex_count))[
        tile.boundary_vertices
    ]
    halo_faces = mesh.faces[~is_owned]
    halo_faces = halo_faces[
        convert_indices_to_mask(boundary_vertices, vertex_count)[halo_faces].any(axis=1)
    ].astype(np.int64)
    is_cut_edge = np.isin(
        boundary_vertices[tile.boundary_edges] @ [1, vertex_count],
        halo_faces * vertex_count + np.roll(halo_faces, -1, axis=1),
    )
    return tile._replace(
        matching_positions=matching_positions[boundary_vertices], is_cut_edge=is_cut_edge
    )


def load_tile_mesh(tile: TileMesh) -> Mesh:
    """Read a tile's mesh, with its boundary vertices at `tile.positions`."""
    records = np.load(f"{tile.path_stem}.vertices.npy")
    attributes = {name: get_record_field(records, name) for name in VERTEX_ATTRIBUTES}
    attributes["vertices"][tile.boundary_vertices] = tile.positions
    return Mesh(faces=np.load(f"{tile.path_stem}.faces.npy"), **attributes)


def count_tile_faces(tiles: Sequence[TileMesh]) -> int:
    """Count the faces of all `tiles`."""
    return sum(tile.statistics.faces for tile in tiles)


def align_seams(tiles: Sequence[TileMesh]) -> list[TileMesh]:
    """Drop the empty tiles, and move all copies of each seam vertex to the same position."""
    tiles = [tile for tile in tiles if tile.statistics.faces]
    tile_positions = SeamGraph.from_tiles(tiles, SEAM_EDGE_TOLERANCE).split_by_tile(
        np.concatenate([tile.positions for tile in tiles])
    )
    return [
        tile._replace(matching_positions=positions, positions=positions)
        for tile, positions in zip(tiles, tile_positions, strict=True)
    ]


def join_tile_meshes(tiles: Sequence[TileMesh], directory: Path) -> tuple[Mesh, MeshStatistics]:
    """Weld tiles from `align_seams` into one mesh, and compute its statistics.

    The mesh's arrays map unnamed files in `directory`, which exist as long as the arrays do.
    """
    if sum(tile.statistics.vertices for tile in tiles) > MAX_VERTEX_COUNT:
        raise InputError(
            f"the mesh exceeds {MAX_VERTEX_COUNT:,} vertices; raise --voxel-size or use --crop"
        )
    offsets, representatives, _, _ = seams = SeamGraph.from_tiles(tiles)
    boundary_output_indices, vertex_count = np.empty(len(representatives), np.int64), 0
    writers: dict[str, _DiskArrayWriter] = {}
    for tile, offset in zip(tiles, offsets, strict=False):
        seam_indices, mesh = (
            np.arange(offset, offset + len(tile.boundary_vertices)),
            load_tile_mesh(tile),
        )
        is_first_copy = np.ones(len(mesh.vertices), bool)
        is_first_copy[tile.boundary_vertices] = representatives[seam_indices] == seam_indices
        output_indices = vertex_count + np.cumsum(is_first_copy) - 1
        boundary_output_indices[seam_indices] = output_indices[tile.boundary_vertices]
        output_indices[tile.boundary_vertices] = boundary_output_indices[
            representatives[seam_indices]
        ]
        vertex_count += int(is_first_copy.sum())
        attribute_names = (name for name in VERTEX_ATTRIBUTES if getattr(mesh, name) is not None)
        columns = {name: getattr(mesh, name)[is_first_copy] for name in attribute_names}
        columns["faces"] = output_indices[mesh.faces].astype(np.int32)
        for name, column in columns.items():
            writers[name] = writers.get(name) or _DiskArrayWriter(directory, column.dtype)
            writers[name].append(column)
    arrays: dict[str, Any] = {name: writer.close_and_map() for name, writer in writers.items()}
    return Mesh(**arrays), _combine_statistics(tiles, vertex_count, seams)


class _DiskArrayWriter:
    """An array of shape (n, 3) that grows in an unnamed file."""

    def __init__(self, directory: Path, dtype: Any) -> None:
        self._file, self._dtype = tempfile.TemporaryFile(dir=directory), dtype  # noqa: SIM115

    def append(self, rows: NDArray[Any]) -> None:
        self._file.write(rows.data)

    def close_and_map(self) -> NDArray[Any]:
        with self._file as file:
            file.flush()
            return np.asarray(np.memmap(file, self._dtype, "r+")).reshape(-1, 3)


def _combine_statistics(
    tiles: Sequence[TileMesh], vertex_count: int, seams: SeamGraph
) -> MeshStatistics:
    """Derive `compute_mesh_statistics` of the joined mesh from the tiles' statistics and seams."""
    index_count, statistics = len(seams.representatives), [tile.statistics for tile in tiles]
    edge_keys, boundary_edges = seams.edges @ [index_count, 1], seams.edges[seams.twin_edges < 0]
    is_oriented = all(entry.oriented for entry in statistics) and len(np.unique(edge_keys)) == len(
        edge_keys
    )
    loop_count = len(np.unique(label_components(boundary_edges, index_count)[boundary_edges[:, 0]]))

    component_labels, edge_labels = seams.label_global_components(tiles)
    component_count, face_count = (
        int(component_labels.max()) + 1,
        sum(entry.faces for entry in statistics),
    )
    euler_characteristic = vertex_count - (3 * face_count + len(boundary_edges)) // 2 + face_count
    # Moving a cone's apex to the common origin adds (apex − origin) · vector area / 3.
    origin = tiles[0].apex[0]
    volume = sum(tile.cone[0] + float((tile.apex[0] - origin) @ tile.cone[1]) / 3 for tile in tiles)
    return MeshStatistics(
        vertices=vertex_count,
        faces=face_count,
        closed=not len(boundary_edges),
        parts=component_count,
        closed_parts=component_count - len(np.unique(edge_labels[seams.twin_edges < 0])),
        genus=(2 * component_count - euler_characteristic - loop_count) // 2
        if is_oriented
        else None,
        boundary_loops=loop_count,
        euler=euler_characteristic,
        area=sum(entry.area for entry in statistics),
        volume=volume if is_oriented and not len(boundary_edges) else None,
        manifold=is_oriented and len(np.unique(boundary_edges[:, 0])) == len(boundary_edges),
        oriented=is_oriented,
        empty_faces=sum(entry.empty_faces for entry in statistics),
    )
