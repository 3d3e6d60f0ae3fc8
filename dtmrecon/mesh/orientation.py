"""Consistent, outward orientation of the faces of a mesh."""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Indices, Mask
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import MeshConnectivity, compute_connectivity, extract_submesh
from dtmrecon.mesh.one_ring import compute_areas_and_volumes
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.queries.pseudonormals import are_points_behind


def orient_faces_outward(mesh: Mesh) -> Mesh:
    """Flip the faces of a welded mesh so that each closed component has outward normals.

    An open component takes the orientation of most of its area. A component inside another is
    flipped only if that one is, so a cavity stays a cavity. The faces keep their order.
    """
    connectivity = compute_connectivity(mesh)
    if connectivity.inconsistent_edge_count:
        mesh = _flip_faces(mesh, _find_inconsistent_faces(mesh, connectivity))
    labels = connectivity.component_labels
    volumes = np.bincount(labels, compute_areas_and_volumes(mesh.vertices, mesh.faces)[1])
    should_flip = volumes < 0
    # An edge with an odd number of faces makes its component open.
    should_flip[labels[np.flatnonzero(connectivity.edge_face_counts % 2) // 3]] = False
    if should_flip.any() and not should_flip.all():
        should_flip = _propagate_to_nested_components(mesh, labels, should_flip)
    return _flip_faces(mesh, should_flip[labels])


def _flip_faces(mesh: Mesh, face_mask: Mask) -> Mesh:
    return Mesh(mesh.vertices, np.where(face_mask[:, None], mesh.faces[:, ::-1], mesh.faces))


def _find_inconsistent_faces(mesh: Mesh, connectivity: MeshConnectivity) -> Mask:
    """Find the faces whose winding disagrees with most of the area of their manifold patch.

    In the orientation double cover, node f is face f and node f + face_count is its flipped copy.
    Linking the nodes that agree along an edge gives each patch two connected components, one for
    each orientation.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    face_count, corner_vertices = len(mesh.faces), mesh.faces.ravel()
    node_count = 2 * face_count
    half_edges = np.flatnonzero(connectivity.edge_face_counts == 2)
    twins = connectivity.twins[half_edges]
    is_inconsistent = corner_vertices[half_edges] == corner_vertices[twins]
    starts, ends = half_edges // 3, twins // 3 + face_count * is_inconsistent
    pairs = (
        np.append(starts, starts + face_count),
        np.append(ends, (ends + face_count) % node_count),
    )
    graph = coo_array((np.ones(len(pairs[0]), bool), pairs), shape=(node_count, node_count))
    labels, flipped_labels = connected_components(graph, directed=False)[1].reshape(2, face_count)
    areas = np.bincount(labels, compute_areas_and_volumes(mesh.vertices, mesh.faces)[0], node_count)
    return (areas[flipped_labels] > areas[labels]) | (
        (areas[flipped_labels] == areas[labels]) & (flipped_labels < labels)
    )


def _propagate_to_nested_components(mesh: Mesh, labels: Indices, should_flip: Mask) -> Mask:
    """Give each component the `should_flip` value of the largest component that contains it."""
    from scipy.spatial import KDTree

    order = np.argsort(labels, kind="stable")
    offsets = np.append(0, np.cumsum(np.bincount(labels)))
    corners = mesh.vertices[mesh.faces[order].ravel()]
    low, high = (ufunc.reduceat(corners, 3 * offsets[:-1]) for ufunc in (np.minimum, np.maximum))
    probes, extents = corners[3 * offsets[:-1]], (high - low).max(axis=1)
    tree, is_assigned, result = KDTree(probes), np.zeros(len(should_flip), bool), should_flip.copy()
    for outer in np.argsort(-extents):
        if is_assigned[outer]:
            continue
        is_assigned[outer] = True
        candidates = np.array(tree.query_ball_point(probes[outer], extents[outer], p=np.inf))
        is_in_box = ((low[candidates] >= low[outer]) & (high[candidates] <= high[outer])).all(
            axis=1
        )
        if len(candidates := candidates[is_in_box & ~is_assigned[candidates]]):
            faces = mesh.faces[order[offsets[outer] : offsets[outer + 1]]]
            shell = extract_submesh(mesh, faces[:, ::-1] if should_flip[outer] else faces)
            closest_faces = find_closest_faces(shell, probes[candidates])[1]
            nested = candidates[are_points_behind(shell, probes[candidates], closest_faces)]
            is_assigned[nested], result[nested] = True, should_flip[outer]
    return result
