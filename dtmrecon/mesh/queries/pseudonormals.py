"""The sign of the distance to a mesh, from angle-weighted pseudonormals.

A point p whose closest point on the mesh is c lies in front of the mesh if N · (p − c) > 0. N is
the face normal if c is inside a face, the sum of the incident face normals if c is on an edge, and
Σ αᵢ nᵢ if c is a vertex, at which face i has the angle αᵢ and the normal nᵢ (Bærentzen and Aanæs,
"Signed Distance Computation Using the Angle Weighted Pseudonormal", 2005). The normal of one
closest face is not enough: beyond a sharp edge it can give the wrong sign.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points, normalize_rows
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import compute_connectivity
from dtmrecon.mesh.queries.barycentric import compute_closest_barycentric
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.sampling import compute_area_vectors
from dtmrecon.runtime.parallel import map_rows

# The feature codes of a triangle: 0 to 2 are its corners, 3 to 5 the edges that start at them,
# and 6 is its interior.
FIRST_EDGE_FEATURE = 3
INTERIOR_FEATURE = 6
# The temporaries of this many rows stay in cache.
BLOCK_SIZE = 8192
# Below this ratio of height to longest edge, a triangle's normal is dominated by rounding error.
MIN_HEIGHT_RATIO = 1e-8
# A probe's offset from a face, as a fraction of the face's size. It exceeds the gap that single
# precision leaves at a seam.
PROBE_OFFSET_FRACTION = 1e-4


def are_points_behind(mesh: Mesh, points: Points, closest_faces: Indices) -> Mask:
    """Test whether each point has a negative signed distance to a mesh.

    Parameters
    ----------
    mesh : welded and consistently oriented
    points : shape (point_count, 3)
    closest_faces : shape (point_count,), from `find_closest_faces`
    """
    normals, angles = _compute_normals_and_angles(mesh)
    has_normal = np.linalg.norm(normals, axis=1) > 0
    if not has_normal.any():
        return np.zeros(len(points), bool)
    # A degenerate face has no orientation, but it lies along an edge of a face that has one.
    mesh, closest_faces = remap_closest_faces(mesh, ~has_normal, points, closest_faces)
    normals, angles = normals[has_normal], angles[has_normal]
    connectivity = compute_connectivity(mesh)
    edge_face_counts, twins = connectivity.edge_face_counts, connectivity.twins
    # An edge is identified by its first half-edge.
    face_edges = np.where(edge_face_counts > 0, np.arange(len(twins)), twins).reshape(-1, 3)
    vertex_normals = _accumulate_normals(mesh.faces, angles, normals)
    edge_normals = _accumulate_normals(face_edges, np.ones_like(angles), normals)
    projections, on_boundary = np.empty(len(points)), np.empty(len(points), bool)

    def project_block(block: slice) -> None:
        faces = closest_faces[block]
        offsets, features = find_closest_features(mesh, points[block], faces)
        vertex, edge = mesh.faces[faces, features % 3], face_edges[faces, features % 3]
        at_vertex = features < FIRST_EDGE_FEATURE
        at_edge = (features >= FIRST_EDGE_FEATURE) & (features < INTERIOR_FEATURE)
        pseudonormals = np.select(
            [at_vertex[:, None], at_edge[:, None]],
            [vertex_normals[vertex], edge_normals[edge]],
            normals[faces],
        )
        projections[block] = _compute_dot_products(offsets, pseudonormals)
        on_boundary[block] = at_edge & (edge_face_counts[edge] == 1)

    map_rows(project_block, len(points), block_size=BLOCK_SIZE, label="Computing distance signs")
    if on_boundary.any():
        projections[on_boundary] += _project_across_seams(
            mesh, normals, points[on_boundary], closest_faces[on_boundary]
        )
    return projections < 0


def remap_closest_faces(
    mesh: Mesh, removed_mask: Mask, points: Points, closest_faces: Indices
) -> tuple[Mesh, Indices]:
    """Remove the faces in `removed_mask`, and update the result of `find_closest_faces`.

    Only the points whose closest face was removed are queried again.

    Returns
    -------
    submesh : the remaining faces, with all the vertices
    closest_faces : shape (point_count,), indices of `submesh.faces`
    """
    submesh, new_indices = (
        Mesh(mesh.vertices, mesh.faces[~removed_mask]),
        np.cumsum(~removed_mask)[closest_faces] - 1,
    )
    if (is_stale := removed_mask[closest_faces]).any():
        new_indices[is_stale] = find_closest_faces(submesh, points[is_stale])[1]
    return submesh, new_indices


def find_closest_features(
    mesh: Mesh, points: Points, face_indices: Indices
) -> tuple[Points, Indices]:
    """Find the closest point c to each point p on its face in `face_indices`.

    Returns
    -------
    offsets : shape (point_count, 3), p − c
    features : shape (point_count,), the code of the corner, edge or interior that contains c
    """
    triangles = mesh.vertices[mesh.faces[face_indices]]
    weights = compute_closest_barycentric(triangles, np.arange(len(points)), points)
    offsets = np.einsum("nc,ncx->nx", weights, points[:, None] - triangles)
    edge_features = FIRST_EDGE_FEATURE + (weights.argmin(axis=1) + 1) % 3
    return offsets, np.choose(
        (weights > 0).sum(axis=1) - 1, [weights.argmax(axis=1), edge_features, INTERIOR_FEATURE]
    )


def _project_across_seams(mesh: Mesh, normals: Points, points: Points, faces: Indices) -> Floats:
    """Compute n · (p − c) for the second face at a boundary edge that is a seam or T-junction.

    That face matters only if it bends toward p, and it is then the closest face to a probe that is
    slightly offset from the first face at c. At a true boundary the probe finds the first face.
    """
    offsets = np.concatenate(
        map_rows(
            lambda block: find_closest_features(mesh, points[block], faces[block])[0],
            len(points),
            block_size=BLOCK_SIZE,
        )
    )
    face_sizes = np.linalg.norm(np.ptp(mesh.vertices[mesh.faces[faces]], axis=1), axis=1)
    probe_heights = np.copysign(
        PROBE_OFFSET_FRACTION * face_sizes, _compute_dot_products(offsets, normals[faces])
    )
    probes = points - offsets + probe_heights[:, None] * normals[faces]
    return _compute_dot_products(offsets, normals[find_closest_faces(mesh, probes)[1]])


def _compute_normals_and_angles(mesh: Mesh) -> tuple[Points, Floats]:
    """Compute each face's unit normal (zero if degenerate) and its three corner angles."""
    normals, angles = compute_area_vectors(mesh), np.empty(mesh.faces.shape)

    def process_block(block: slice) -> None:
        triangles = mesh.vertices[mesh.faces[block]]
        edges = np.roll(triangles, -1, axis=1) - triangles
        double_areas = 2 * np.linalg.norm(normals[block], axis=1, keepdims=True)
        angles[block] = np.arctan2(
            double_areas, -_compute_dot_products(edges, np.roll(edges, 1, axis=1))
        )
        max_squared_lengths = _compute_dot_products(edges, edges).max(axis=1, keepdims=True)
        has_normal = double_areas > MIN_HEIGHT_RATIO * max_squared_lengths
        normals[block] = has_normal * normalize_rows(normals[block])

    map_rows(process_block, len(normals), block_size=BLOCK_SIZE)
    return normals, angles


def _accumulate_normals(indices: Indices, weights: Floats, normals: Points) -> Points:
    """Sum `weights[f, c] * normals[f]` into row `indices[f, c]`, over faces f and corners c."""
    return np.column_stack(
        [np.bincount(indices.ravel(), (weights * axis[:, None]).ravel()) for axis in normals.T]
    )


def _compute_dot_products(first: Floats, second: Floats) -> Floats:
    return np.einsum("...x,...x->...", first, second)
