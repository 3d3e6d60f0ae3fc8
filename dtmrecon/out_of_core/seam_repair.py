"""Repair of the seams at which two tiles' meshes disagree.

Each tile's mesh is valid, and nearly all of its cut edges match those of an adjacent tile. In
complex geometry such as foliage, the meshes may leave a crack or intersect. The faces around those
defects are taken out of their tiles, remeshed, and added as one more tile.
"""

from __future__ import annotations

import logging

import numpy as np

from dtmrecon.core.arrays import Floats, Mask, Points, compute_box_distances
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import extract_submesh
from dtmrecon.mesh.local_repair import MAX_REFILL_ATTEMPTS, remesh_defects
from dtmrecon.mesh.one_ring import convert_indices_to_mask, dilate_vertex_mask
from dtmrecon.mesh.queries.intersections import find_self_intersections
from dtmrecon.mesh.welding import weld_seams
from dtmrecon.out_of_core.seams import SeamGraph, TileMesh, load_tile_mesh, save_tile_mesh
from dtmrecon.runtime.memory import get_memory_budget
from dtmrecon.runtime.parallel import split_range
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import find_nearest_point

logger = logging.getLogger(__name__)

# The faces within this radius of a defect are extracted, so that remeshing, which widens by one
# ring per attempt, does not reach the boundary of the extract.
PATCH_RADIUS_IN_EDGE_LENGTHS = MAX_REFILL_ATTEMPTS + 3
# The approximate memory needed to remesh a patch of that radius.
BYTES_PER_DEFECT = 200_000


def repair_seams(tiles: list[TileMesh]) -> list[TileMesh]:
    """Remove the cracks and intersections along the cut edges of tiles from `align_seams`."""
    if len(tiles) < 2 or not any(tile.is_cut_edge.any() for tile in tiles):
        return tiles
    seams = SeamGraph.from_tiles(tiles)
    unmatched_masks = seams.split_by_tile(
        _find_unmatched_vertices(seams, np.concatenate([tile.is_cut_edge for tile in tiles]))
    )
    triangles = [_extract_boundary_triangles(load_tile_mesh(tile), tile) for tile in tiles]
    defects = np.concatenate(
        [
            _find_defects(tile, unmatched_masks[index], triangles[:index] + triangles[index + 1 :])
            for index, tile in enumerate(tiles)
        ]
    )
    logger.info("Seam repair: %d vertices lie on a crack or an intersection", len(defects))
    for block in split_range(len(defects), max(get_memory_budget() // BYTES_PER_DEFECT, 1)):
        tiles = _remesh_around_defects(
            tiles, defects[block], f"{tiles[0].path_stem}-seam-{block.start}"
        )
    return tiles


def _find_unmatched_vertices(seams: SeamGraph, is_cut_edge: Mask) -> Mask:
    """Mark the representatives that end a cut edge with no twin, or are non-manifold."""
    vertex_count, is_boundary_edge = len(seams.representatives), seams.twin_edges < 0
    is_nonmanifold = np.bincount(seams.edges[is_boundary_edge, 0], minlength=vertex_count) > 1
    return (
        convert_indices_to_mask(seams.edges[is_boundary_edge & is_cut_edge], vertex_count)
        | is_nonmanifold
    )


def _extract_boundary_triangles(mesh: Mesh, tile: TileMesh) -> Floats:
    """Return the corner positions, shape (n, 3, 3), of the faces that have a boundary vertex."""
    is_boundary = convert_indices_to_mask(tile.boundary_vertices, len(mesh.vertices))
    return mesh.vertices[mesh.faces[is_boundary[mesh.faces].any(axis=1)]]


def _find_defects(tile: TileMesh, is_unmatched: Mask, other_triangles: list[Floats]) -> Floats:
    """Find the vertices that are unmatched, or on a face that intersects another tile's triangles.

    Returns shape (defect_count, 4): the position, and the longest edge of the incident faces.
    """
    mesh = load_tile_mesh(tile)
    vertex_count, box = len(mesh.vertices), np.array([mesh.vertices.min(0), mesh.vertices.max(0)])
    corners = np.concatenate(
        [_select_triangles_near(triangles, box) for triangles in other_triangles]
    )
    is_intersecting = _find_intersecting_faces(
        mesh, convert_indices_to_mask(tile.boundary_vertices, vertex_count), corners
    )
    is_defective = convert_indices_to_mask(
        np.append(tile.boundary_vertices[is_unmatched], mesh.faces[is_intersecting]), vertex_count
    )
    faces, max_edge_lengths = (
        mesh.faces[is_defective[mesh.faces].any(axis=1)],
        np.zeros(vertex_count),
    )
    edges = mesh.vertices[faces] - mesh.vertices[np.roll(faces, 1, axis=1)]
    np.maximum.at(max_edge_lengths, faces, np.linalg.norm(edges, axis=2).max(axis=1, keepdims=True))
    return np.column_stack([mesh.vertices[is_defective], max_edge_lengths[is_defective]])


def _remesh_around_defects(
    tiles: list[TileMesh], defects: Floats, path_stem: str
) -> list[TileMesh]:
    """Move the faces around `defects` to a new tile at `path_stem`, and remesh them there."""
    tree = build_kdtree(defects[:, :3])
    radii, new_tiles, patches = PATCH_RADIUS_IN_EDGE_LENGTHS * defects[tree.order, 3], [], []
    for tile in tiles:
        if (
            find_nearest_point(tree, tile.matching_positions, max_distance=radii.max())[0] < 0
        ).all():
            new_tiles.append(tile)
            continue
        mesh = load_tile_mesh(tile)
        nearest_indices, distances = find_nearest_point(
            tree, mesh.vertices, max_distance=radii.max()
        )
        is_near_defect = (nearest_indices >= 0) & (distances < radii[nearest_indices])
        is_extracted = dilate_vertex_mask(is_near_defect, mesh.faces)[mesh.faces].any(1)
        patches.append(extract_submesh(mesh, mesh.faces[is_extracted]))
        new_tiles.append(
            save_tile_mesh(tile.path_stem, extract_submesh(mesh, mesh.faces[~is_extracted]))
        )
    if patches:  # empty if the patch of an earlier block has covered these defects
        patch = weld_seams(patches)[0]
        is_defective = find_nearest_point(tree, patch.vertices)[1] == 0
        new_tiles.append(save_tile_mesh(path_stem, remesh_defects(patch, is_defective)))
    return [tile for tile in new_tiles if tile.statistics.faces]


def _select_triangles_near(triangles: Floats, box: Floats) -> Points:
    """Return the corners, shape (3 * n, 3), of the triangles that may overlap `box`."""
    extents = np.ptp(triangles, axis=1).max(axis=1)
    return triangles[compute_box_distances(triangles[:, 0], box) <= extents].reshape(-1, 3)


def _find_intersecting_faces(mesh: Mesh, is_boundary: Mask, corners: Points) -> Mask:
    """Mark the faces of `mesh` that intersect its boundary faces or the triangle soup `corners`."""
    soup_faces = len(mesh.vertices) + np.arange(len(corners)).reshape(-1, 3)
    vertices = np.concatenate([mesh.vertices, corners])
    faces = np.concatenate([mesh.faces, soup_faces], dtype=np.int32)
    is_candidate = np.append(is_boundary, np.ones(len(corners), bool))
    return find_self_intersections(vertices, faces, is_candidate)[: len(mesh.faces)]
