"""Repair of folds, self-intersections, spurious handles and non-manifold edges.

A face is folded if its normal has a negative cosine with the normal of one of its vertices. Folds
are smoothed first, and the defects that remain are excised: their vertices are removed, and each
resulting hole is closed with a triangle fan.

A handle is spurious if it is small and the samples' normals do not support it, as where two
surfaces cross or a pinhole pierces a thin wall. It is excised along its shortest non-separating
loop, which caps both sides (after Guskov and Wood, "Topological Noise Removal", 2001). Likewise, a
hole that is no gap is filled.
"""

from __future__ import annotations

import logging

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.boundary_loops import find_holes
from dtmrecon.mesh.connectivity import (
    compute_boundary_vertex_mask,
    compute_connectivity,
    find_boundary_edges,
)
from dtmrecon.mesh.handles import find_handle_loops
from dtmrecon.mesh.hole_filling import fill_boundary_loops
from dtmrecon.mesh.nonmanifold_vertices import remove_faces, split_nonmanifold_vertices
from dtmrecon.mesh.one_ring import (
    average_one_ring,
    compute_fold_cosines,
    compute_vertex_normals,
    convert_indices_to_mask,
    dilate_vertex_mask,
    extract_incident_faces,
)
from dtmrecon.mesh.queries.intersections import find_self_intersections
from dtmrecon.pointcloud.samples import GAP_DISTANCE_IN_SPACINGS, OrientedSamples
from dtmrecon.reconstruction.creases import SMOOTHING_STEP
from dtmrecon.reconstruction.trimming import label_vertex_regions
from dtmrecon.spatial.connected_components import label_components, sum_by_label
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbors import Neighbors, find_nearest_point, map_neighbors
from dtmrecon.spatial.planes import compute_row_dots

logger = logging.getLogger(__name__)

# A face is smoothed if its cosine with a vertex normal is lower. A right-angled crease has 0.7.
MIN_FOLD_COSINE = 0.25
MAX_SMOOTHING_ITERATIONS = 24
# A vertex is unsupported if its normal has a lower cosine with those of all three nearest samples.
MIN_SUPPORT_COSINE = 0.8
# A spurious handle lies wholly within this many rings of suspect (unsupported or creased) vertices.
HANDLE_RING_COUNT = 6
# Its loop has at most this many edges, and over this fraction of the loop's vertices are suspect.
MAX_HANDLE_LOOP_LENGTH = 50
MIN_SUSPECT_FRACTION = 0.5
# A sparsely scanned bore is unsupported too, but its loop is longer than a pinhole's, of up to 13
# edges, and its center is this far from every sample.
MIN_BORE_LOOP_LENGTH, MIN_BORE_RADIUS_IN_SPACINGS = 16, 2.3
# Pinholes are searched for if this fraction of the samples are on a thin wall of a solid.
MIN_THIN_SAMPLE_FRACTION = 0.1
MAX_EXCISION_ITERATIONS = 6
# After this many excisions of self-intersections, the remaining intersecting faces are deleted.
MAX_INTERSECTION_ITERATIONS = 12


def repair_mesh(mesh: Mesh, samples: OrientedSamples, tree: KDTree, is_sample_closed: Mask) -> Mesh:
    """Smooth folds, and excise the remaining folds, spurious handles and self-intersections.

    Parameters
    ----------
    samples : in the order of `tree`
    is_sample_closed : shape (sample_count,), whether the sample is on a closed component
    """
    mesh, is_creased, is_folded = _smooth_folds(mesh)
    is_unsupported, should_search = _find_unsupported_vertices(mesh, samples.normals, tree), True
    has_walls = bool(np.mean(is_sample_closed & ~samples.is_one_sided) > MIN_THIN_SAMPLE_FRACTION)
    handle_vertex_count = fold_vertex_count = 0
    for _ in range(MAX_EXCISION_ITERATIONS):
        is_on_handle = (
            _find_spurious_handles(mesh, is_creased | is_unsupported, samples, tree, has_walls)
            if should_search
            else np.zeros_like(is_folded)
        )
        if not (is_removed := is_on_handle | is_folded).any():
            break
        handle_vertex_count += int(is_on_handle.sum())
        fold_vertex_count += int(is_folded.sum())
        mesh, source_indices = _excise_vertices(mesh, is_removed)
        # The fans' new center vertices count as unsupported.
        is_unsupported = np.append(
            is_unsupported[source_indices], np.ones(len(mesh.vertices) - len(source_indices), bool)
        )
        (mesh, is_creased, is_folded), should_search = _smooth_folds(mesh), bool(is_on_handle.any())
    logger.info(
        "Repair: excised %d vertices on handles that the samples do not support, and %d on folds "
        "that smoothing did not remove",
        handle_vertex_count,
        fold_vertex_count,
    )
    if not is_sample_closed.all():
        mesh = _delete_open_folds(mesh, tree, is_sample_closed)
        mesh, _, is_folded = _smooth_folds(_fill_pinholes(mesh, samples.spacings, tree))
    return _remove_self_intersections(mesh, is_folded, tree, is_sample_closed)


def remove_nonmanifold_edges(mesh: Mesh) -> tuple[Mesh, Mask]:
    """Excise the edges with more than two faces. Also return the result's boundary vertex mask."""
    connectivity = compute_connectivity(mesh)
    if (corner_indices := np.flatnonzero(connectivity.edge_face_counts > 2)).size:
        mesh = _excise_vertices(
            mesh, convert_indices_to_mask(mesh.faces.ravel()[corner_indices], len(mesh.vertices))
        )[0]
        return mesh, compute_boundary_vertex_mask(mesh)
    return mesh, convert_indices_to_mask(
        find_boundary_edges(mesh, connectivity), len(mesh.vertices)
    )


def _fill_pinholes(mesh: Mesh, spacings: Floats, tree: KDTree) -> Mesh:
    """Fill the holes that are too narrow to be gaps in the samples."""
    holes = find_holes(mesh, np.inf)
    centers = np.reshape(
        [mesh.vertices[hole.vertex_indices].mean(axis=0) for hole in holes], (-1, 3)
    )
    nearest_indices, distances = find_nearest_point(tree, centers)
    gap_distances = GAP_DISTANCE_IN_SPACINGS * spacings[nearest_indices]
    pinholes = [
        hole
        for hole, distance, gap_distance in zip(holes, distances, gap_distances, strict=True)
        if distance < gap_distance and hole.diameter < 3 * gap_distance
    ]
    return fill_boundary_loops(mesh, pinholes).mesh


def _find_incident_boundary_edges(mesh: Mesh, vertex_mask: Mask) -> Indices:
    """Find the boundary edges with an endpoint in `vertex_mask`."""
    vertex_indices, local_faces = extract_incident_faces(vertex_mask, mesh.faces)
    submesh = Mesh(mesh.vertices[vertex_indices], local_faces)
    edges = vertex_indices[find_boundary_edges(submesh, compute_connectivity(submesh))]
    return edges[vertex_mask[edges].any(axis=1)]


def _smooth_folds(mesh: Mesh) -> tuple[Mesh, Mask, Mask]:
    """Apply Laplacian smoothing around the faces with a cosine below `MIN_FOLD_COSINE`.

    Returns the mesh, the vertices still below that cosine (creased), and those below 0 (folded).
    """
    vertex_count = len(mesh.vertices)
    is_creased = convert_indices_to_mask(
        mesh.faces[compute_fold_cosines(mesh.vertices, mesh.faces) < MIN_FOLD_COSINE], vertex_count
    )
    is_movable = dilate_vertex_mask(is_creased, mesh.faces)
    is_affected = dilate_vertex_mask(is_movable, mesh.faces)
    vertex_indices, faces = extract_incident_faces(
        dilate_vertex_mask(is_affected, mesh.faces), mesh.faces
    )
    vertices, positions = mesh.vertices.copy(), mesh.vertices[vertex_indices]
    for _ in range(MAX_SMOOTHING_ITERATIONS):
        creased_faces = faces[compute_fold_cosines(positions, faces) < MIN_FOLD_COSINE]
        is_moving = (
            convert_indices_to_mask(creased_faces, len(vertex_indices)) & is_movable[vertex_indices]
        )
        if not is_moving.any():
            break
        positions[is_moving] += (
            SMOOTHING_STEP * (average_one_ring(positions, faces) - positions)[is_moving]
        )
    vertices[vertex_indices], cosines = positions, compute_fold_cosines(positions, faces)
    is_creased, is_folded = (
        is_affected
        & convert_indices_to_mask(vertex_indices[faces[cosines < threshold]], vertex_count)
        for threshold in (MIN_FOLD_COSINE, 0)
    )
    return Mesh(vertices, mesh.faces), is_creased, is_folded


def _remove_self_intersections(
    mesh: Mesh, is_folded: Mask, tree: KDTree, is_sample_closed: Mask
) -> Mesh:
    """Excise self-intersections with a growing margin, and delete the folds of open surfaces."""
    for iteration in range(MAX_INTERSECTION_ITERATIONS):
        mesh = _delete_open_folds(mesh, tree, is_sample_closed) if is_folded.any() else mesh
        if not (is_intersecting := find_self_intersections(mesh.vertices, mesh.faces)).any():
            return mesh
        logger.log(
            logging.DEBUG if iteration else logging.INFO,
            "Repair: excising %d self-intersecting faces",
            is_intersecting.sum(),
        )
        vertex_mask = convert_indices_to_mask(mesh.faces[is_intersecting], len(mesh.vertices))
        mesh, _, is_folded = _smooth_folds(
            _excise_vertices(mesh, dilate_vertex_mask(vertex_mask, mesh.faces, iteration // 2))[0]
        )
    logger.info(
        "Repair: deleting any faces that still intersect after %d excisions",
        MAX_INTERSECTION_ITERATIONS,
    )
    return remove_faces(mesh, find_self_intersections(mesh.vertices, mesh.faces))[0]


def _delete_open_folds(mesh: Mesh, tree: KDTree, is_sample_closed: Mask) -> Mesh:
    """Delete the folded faces of open components, such as foliage.

    On a surface that is already open, a small hole does less harm than a fold.
    """
    labels = label_components(mesh.faces, len(mesh.vertices))
    boundary_vertices = np.flatnonzero(compute_boundary_vertex_mask(mesh))
    nearest_indices = find_nearest_point(tree, mesh.vertices[boundary_vertices])[0]
    is_open = np.isin(labels, labels[boundary_vertices[~is_sample_closed[nearest_indices]]])
    while (
        is_removed := is_open[mesh.faces[:, 0]]
        & (compute_fold_cosines(mesh.vertices, mesh.faces) < 0)
    ).any():
        mesh, source_indices = remove_faces(mesh, is_removed)
        is_open = is_open[source_indices]
    return mesh


def _find_unsupported_vertices(mesh: Mesh, sample_normals: Points, tree: KDTree) -> Mask:
    """Mark the vertices whose normal disagrees with those of all three nearest samples."""
    vertex_normals = compute_vertex_normals(mesh.vertices, mesh.faces)

    def compare_normals(block: slice, neighbors: Neighbors) -> Mask:
        cosines = np.einsum("vkx,vx->vk", sample_normals[neighbors.indices], vertex_normals[block])
        return cosines.max(axis=1) < MIN_SUPPORT_COSINE

    return np.concatenate(
        [np.empty(0, bool), *map_neighbors(compare_normals, tree, mesh.vertices, 3)]
    )


def _find_spurious_handles(
    mesh: Mesh, is_suspect: Mask, samples: OrientedSamples, tree: KDTree, has_walls: bool
) -> Mask:
    """Mark the vertices of a short loop around each handle that lies among suspect vertices.

    A handle must be small in both directions, since a thin rod also has short loops. With
    `has_walls`, a narrow tunnel counts too: the other loop of a pinhole runs to the wall's rim.
    """
    if not is_suspect.any():
        return is_suspect
    is_near = dilate_vertex_mask(is_suspect, mesh.faces, HANDLE_RING_COUNT)
    is_on_loop = _find_suspect_loops(mesh, is_suspect, is_near, samples, tree, only_tunnels=False)
    if has_walls and not is_on_loop.any():
        is_near[:] = True
        return _find_suspect_loops(mesh, is_suspect, is_near, samples, tree, only_tunnels=True)
    return is_on_loop


def _find_suspect_loops(
    mesh: Mesh,
    is_suspect: Mask,
    is_searched: Mask,
    samples: OrientedSamples,
    tree: KDTree,
    *,
    only_tunnels: bool,
) -> Mask:
    """Mark the loops in the region `is_searched` that are mostly suspect, and surround no bore."""
    vertex_indices, local_faces = extract_incident_faces(is_searched, mesh.faces)
    submesh, source_indices = split_nonmanifold_vertices(
        Mesh(mesh.vertices[vertex_indices], local_faces)
    )
    vertex_indices = vertex_indices[source_indices]
    submesh = _fill_with_fans(submesh, find_boundary_edges(submesh, compute_connectivity(submesh)))
    scores = np.full(len(submesh.vertices), np.nan)  # NaN keeps loops off the fans' centers
    # The samples beside a pinhole tilt toward it, and so support a part of its loop.
    min_fraction = MIN_SUSPECT_FRACTION / 2 if only_tunnels else MIN_SUSPECT_FRACTION
    scores[: len(vertex_indices)] = is_suspect[vertex_indices] - min_fraction
    is_on_loop = find_handle_loops(
        submesh, scores, MAX_HANDLE_LOOP_LENGTH, only_small_handles=not only_tunnels
    )
    indices = np.flatnonzero(is_on_loop)
    labels = np.unique(
        label_vertex_regions(is_on_loop, submesh.faces)[indices], return_inverse=True
    )[1]
    positions, lengths = submesh.vertices[indices], np.bincount(labels)
    centers = sum_by_label(labels, positions) / lengths[:, None]
    nearest_indices, distances = find_nearest_point(tree, centers)
    is_spurious = (lengths < MIN_BORE_LOOP_LENGTH) | (
        distances < MIN_BORE_RADIUS_IN_SPACINGS * samples.spacings[nearest_indices]
    )
    if only_tunnels:
        normals = compute_vertex_normals(submesh.vertices, submesh.faces)[indices]
        is_spurious &= (
            np.bincount(labels, compute_row_dots(centers[labels] - positions, normals)) > 0
        )
    return convert_indices_to_mask(vertex_indices[indices[is_spurious[labels]]], len(is_suspect))


def _excise_vertices(mesh: Mesh, is_removed: Mask) -> tuple[Mesh, Indices]:
    """Remove the marked vertices, and close each new hole with a fan.

    A hole that touches an existing boundary stays open, so that boundary recedes.

    Returns
    -------
    mesh : the remaining vertices, followed by the fans' centers
    source_indices : the original index of each remaining vertex
    """
    remainder, source_indices = remove_faces(mesh, np.asarray(is_removed[mesh.faces].any(axis=1)))
    is_adjacent = dilate_vertex_mask(is_removed, mesh.faces)
    edges = _find_incident_boundary_edges(remainder, is_adjacent[source_indices])
    old_boundary_edges = _find_incident_boundary_edges(mesh, is_adjacent)
    edges = edges[is_adjacent[source_indices[edges]].all(axis=1)]
    loop_labels = label_components(edges, len(source_indices))[edges[:, 0]]
    is_old_boundary = convert_indices_to_mask(old_boundary_edges, len(is_removed))
    is_new_hole = np.bincount(loop_labels, is_old_boundary[source_indices[edges[:, 0]]]) == 0
    return _fill_with_fans(remainder, edges[is_new_hole[loop_labels]]), source_indices


def _fill_with_fans(mesh: Mesh, boundary_edges: Indices) -> Mesh:
    """Close each loop of `boundary_edges` with a fan around a new vertex at its centroid."""
    vertex_count = len(mesh.vertices)
    loop_labels = np.unique(
        label_components(boundary_edges, vertex_count)[boundary_edges[:, 0]], return_inverse=True
    )[1]
    centers = (
        sum_by_label(loop_labels, mesh.vertices[boundary_edges[:, 0]])
        / np.bincount(loop_labels)[:, None]
    )
    fan_faces = np.column_stack([boundary_edges[:, ::-1], vertex_count + loop_labels])
    faces = np.concatenate([mesh.faces, fan_faces], dtype=np.int32)
    return Mesh(np.concatenate([mesh.vertices, centers]), faces)
