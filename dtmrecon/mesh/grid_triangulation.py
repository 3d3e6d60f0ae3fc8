"""Triangulation of a height field with missing values.

Nodes have flat indices in the grid padded by one node on each side. A quad, the square between
four nodes, has the index of its southwest node.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask
from dtmrecon.core.geometry import HeightField, Mesh
from dtmrecon.mesh.one_ring import compute_vertex_normals
from dtmrecon.runtime.memory import require_memory
from dtmrecon.runtime.parallel import split_range

# A position, a normal with its temporaries, and two faces.
BYTES_PER_VERTEX = 130
# The validity mask, the quad's corner count, the vertex index, and temporaries.
BYTES_PER_NODE = 8
NODES_PER_BLOCK = 1 << 16
# The (i, j) offsets of a quad's corners, counterclockwise.
QUAD_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
# Row k is the triangle that omits corner k of a quad.
QUAD_TRIANGLES = np.array([(1, 2, 3), (2, 3, 0), (3, 0, 1), (0, 1, 2)])


def triangulate_height_field(
    field: HeightField,
    *,
    axis_vectors: Floats | None = None,
    memory_hint: str = "raise --voxel-size",
) -> Mesh:
    """Build a manifold mesh with upward normals from the finite heights of `field`.

    A quad gives two triangles, or one if a corner is missing.

    Parameters
    ----------
    axis_vectors : shape (2, 2). The rows are the xy displacements of one step in i and in j.
        The default is the grid's square cells.
    memory_hint : the remedy in the error message if the mesh would not fit in memory
    """
    axis_vectors = field.grid.spacing * np.eye(2) if axis_vectors is None else axis_vectors
    is_valid = np.pad(np.isfinite(field.heights), 1)
    valid_count, stride = int(np.count_nonzero(is_valid)), is_valid.shape[1]
    byte_count = valid_count * BYTES_PER_VERTEX + is_valid.size * BYTES_PER_NODE
    require_memory(byte_count, f"a mesh of {valid_count:,} heights", memory_hint)
    is_valid, corner_offsets = is_valid.ravel(), QUAD_CORNERS @ (stride, 1)
    corner_counts = _count_quad_corners(is_valid, corner_offsets)
    is_vertex = np.zeros_like(is_valid)
    for offset in corner_offsets:
        is_vertex[offset:] |= corner_counts[: len(corner_counts) - offset] > 0
    is_vertex &= is_valid
    vertex_numbers = is_vertex.astype(np.int32)
    np.cumsum(vertex_numbers, out=vertex_numbers)  # one-based
    vertices = np.empty((vertex_numbers[-1], 3))
    faces = np.empty(
        (np.count_nonzero(corner_counts) + np.count_nonzero(corner_counts == 4), 3), np.int32
    )
    face_count = 0
    for block in split_range(len(is_valid), NODES_PER_BLOCK):
        nodes = block.start + np.flatnonzero(is_vertex[block])
        i, j = np.divmod(nodes - corner_offsets[2], stride)
        xy = field.grid.origin + i[:, None] * axis_vectors[0] + j[:, None] * axis_vectors[1]
        vertices[vertex_numbers[nodes] - 1] = np.column_stack([xy, field.heights[i, j]])
        quads = block.start + np.flatnonzero(corner_counts[block])
        triangles = _triangulate_quads(field.heights, is_valid, quads, corner_offsets)
        faces[face_count : face_count + len(triangles)] = vertex_numbers[triangles] - 1
        face_count += len(triangles)
    if np.linalg.det(axis_vectors) < 0:
        faces = faces[:, ::-1].copy()
    return Mesh(vertices, faces, compute_vertex_normals(vertices, faces), crs=field.crs)


def _count_quad_corners(is_valid: Mask, corner_offsets: Indices) -> Indices:
    """Count the valid corners of each quad: 3 or 4 if it is meshed, and 0 otherwise.

    At a node that would be non-manifold, the fans that contain no complete quad are removed.
    """
    corner_counts = np.zeros(len(is_valid), np.uint8)
    for offset in corner_offsets:
        corner_counts[: len(corner_counts) - offset] += is_valid[offset:]
    corner_counts[corner_counts < 3] = 0
    # North, west, south and east: the edge to each lies between consecutive quads around a node.
    neighbor_offsets = np.array([1, -corner_offsets[1], -1, corner_offsets[1]])
    pending_quads = np.flatnonzero(corner_counts == 3)
    while len(pending_quads):
        nodes = np.unique(pending_quads[:, None] + corner_offsets)
        nodes = nodes[is_valid[nodes], None]
        incident_counts = corner_counts[nodes - corner_offsets]
        is_meshed, is_complete = incident_counts > 0, incident_counts == 4
        is_linked = is_meshed & np.roll(is_meshed, -1, axis=1) & is_valid[nodes + neighbor_offsets]
        is_nonmanifold = (
            is_meshed.sum(axis=1, keepdims=True) - is_linked.sum(axis=1, keepdims=True) > 1
        )
        is_kept = is_complete | np.roll(is_complete, 1, axis=1) | np.roll(is_complete, -1, axis=1)
        pending_quads = (nodes - corner_offsets)[is_nonmanifold & is_meshed & ~is_kept]
        corner_counts[pending_quads] = 0
    return corner_counts


def _triangulate_quads(
    heights: Floats, is_valid: Mask, quads: Indices, corner_offsets: Indices
) -> Indices:
    """Return the node indices of the triangles of `quads`, shape (triangle_count, 3)."""
    has_corner = is_valid[quads[:, None] + corner_offsets]
    uses_main_diagonal = _choose_diagonals(
        heights, *np.divmod(quads - corner_offsets[2], corner_offsets[1])
    )
    is_complete = has_corner.all(axis=1, keepdims=True)
    quad_indices, omitted_corners = np.nonzero(
        np.where(is_complete, uses_main_diagonal[:, None] == [0, 1, 0, 1], ~has_corner)
    )
    return quads[quad_indices, None] + corner_offsets[QUAD_TRIANGLES][omitted_corners]


def _choose_diagonals(heights: Floats, i: Indices, j: Indices) -> Mask:
    """Return whether to split each quad (i, j) along its southwest-northeast diagonal.

    The surface bends less along a ridge or a breakline than across it, so the diagonal with the
    smaller second differences is chosen. Where those are undefined, near the boundary, the one
    with the smaller height difference is.
    """
    stencil = np.arange(-1, 3)[:, None]
    rows = (i + stencil).clip(0, heights.shape[0] - 1)
    curvatures, slopes = [], []
    with np.errstate(invalid="ignore"):
        for columns in (j + stencil, j + 1 - stencil):
            profile = heights[rows, columns.clip(0, heights.shape[1] - 1)].astype(np.float64)
            curvatures.append(np.abs(np.diff(profile, 2, axis=0)).sum(axis=0))
            slopes.append(np.abs(profile[2] - profile[1]))
    is_interior = (i > 0) & (j > 0) & (i + 2 < heights.shape[0]) & (j + 2 < heights.shape[1])
    is_interior &= np.isfinite(curvatures[0] + curvatures[1])
    return np.where(is_interior, curvatures[0] <= curvatures[1], slopes[0] <= slopes[1])
