"""Marching cubes on an arbitrary list of cells, including the degenerate cells of an octree's dual.

Corner c of a cell has the offset (c >> 2 & 1, c >> 1 & 1, c & 1). The contour on a cell face
depends only on the signs at its corners, so adjacent cells agree and the mesh has no cracks.

Reference: Lorensen and Cline, "Marching Cubes: A High Resolution 3D Surface Construction
Algorithm", 1987.
"""

from __future__ import annotations

import itertools
from functools import cache

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.runtime.jit import kernel, kernel_helper

# A vertex stays this fraction of its edge from either end, so that no triangle has zero area.
EDGE_END_MARGIN = 1e-3
# Terminators in the case table. A complex loop crosses one cell face twice.
END_OF_SIMPLE_LOOP, END_OF_COMPLEX_LOOP, END_OF_CASE = -1, -2, -3
MAX_CASE_LENGTH = 17  # twelve edges, four loop terminators and END_OF_CASE
MAX_VERTICES_PER_CELL, MAX_FACES_PER_CELL = 14, 12
MAX_CELLS_PER_CALL = 1 << 20


def run_marching_cubes(positions: Points, values: Floats, cells: Indices) -> Mesh:
    """Extract the surface between negative and non-negative `values`.

    Parameters
    ----------
    positions : shape (node_count, 3)
    values : shape (node_count,)
    cells : shape (cell_count, 8), the node at each corner

    Returns
    -------
    mesh : oriented away from the negative side
        It has no boundary if `cells` includes every cell that the surface crosses. It is manifold,
        except for non-manifold vertices on its boundary and, where three large octree cells meet a
        row of small ones, an occasional edge with four faces.
    """
    cells = np.ascontiguousarray(cells, np.int32)
    list_heads = np.full(len(values), -1, np.int32)
    capacity = int(1.1 * len(cells)) + MAX_VERTICES_PER_CELL
    vertices, list_links = np.empty((capacity, 3)), np.empty((capacity, 2), np.int32)
    faces = np.empty((2 * capacity, 3), np.int32)
    counts = np.zeros(3, np.int64)  # processed cells, vertices, faces
    while counts[0] < len(cells):
        if counts[1] + MAX_VERTICES_PER_CELL > len(vertices) or counts[
            2
        ] + MAX_FACES_PER_CELL > len(faces):
            vertices, list_links = np.concatenate([vertices] * 2), np.concatenate([list_links] * 2)
            faces = np.concatenate([faces] * 2)
        cell_prefix = cells[: counts[0] + MAX_CELLS_PER_CALL]
        _triangulate_cells(
            positions, values, cell_prefix, _build_case_table(),
            list_heads, list_links, vertices, faces, counts,
        )  # fmt: skip
    return Mesh(vertices[: counts[1]], faces[: counts[2]])


@cache
def _build_case_table() -> Indices:
    """List the loops of cut edges for each of the 256 sets of inside corners.

    An edge is encoded as 8 × its inside corner + its outside corner.
    """
    cube_faces = []
    for axis, is_upper in itertools.product(range(3), (0, 1)):
        w, u, v = (4 >> (axis + shift) % 3 for shift in range(3))
        corners = [is_upper * w + offset for offset in (0, u, u + v, v)]
        cube_faces.append(corners if is_upper else corners[::-1])  # counterclockwise from outside

    table = np.full((256, MAX_CASE_LENGTH), END_OF_CASE, np.int8)
    for case in range(256):
        successors = {}  # maps a cut edge to the next one in its loop, and the face between them
        for face, corners in enumerate(cube_faces):
            is_inside = [case >> corner & 1 for corner in corners] * 2
            for run_start in (n for n in range(4) if is_inside[n] and not is_inside[n - 1]):
                run_stop = is_inside.index(0, run_start)
                exit_edge = 8 * corners[(run_stop - 1) % 4] + corners[run_stop % 4]
                successors[8 * corners[run_start] + corners[run_start - 1]] = exit_edge, face
        codes = []
        while successors:
            edge, crossed_faces = min(successors), []
            while edge in successors:
                codes.append(edge)
                edge, face = successors.pop(edge)
                crossed_faces.append(face)
            codes.append(
                END_OF_SIMPLE_LOOP
                if len(set(crossed_faces)) == len(crossed_faces)
                else END_OF_COMPLEX_LOOP
            )
        table[case, : len(codes)] = codes
    return table


@kernel
def _triangulate_cells(
    positions: Points,
    values: Floats,
    cells: Indices,
    case_table: Indices,
    list_heads: Indices,
    list_links: Indices,
    vertices: Points,
    faces: Indices,
    counts: Indices,
) -> None:
    """Resume from `counts`, until all `cells` are processed or an output buffer is full."""
    loop = np.empty(12, np.int32)
    while (
        counts[0] < len(cells)
        and counts[1] + MAX_VERTICES_PER_CELL <= len(vertices)
        and counts[2] + MAX_FACES_PER_CELL <= len(faces)
    ):
        corners, case, length = cells[counts[0]], 0, 0
        for corner in range(8):
            case |= (values[corners[corner]] < 0) << corner
        for code in case_table[case]:
            if code == END_OF_CASE:
                break
            if code >= 0:
                inside_node, outside_node = corners[code >> 3], corners[code & 7]
                vertex = _get_edge_vertex(
                    inside_node, outside_node, positions, values,
                    list_heads, list_links, vertices, counts,
                )  # fmt: skip
                # In a degenerate cell, consecutive edges may coincide.
                if length == 0 or loop[length - 1] != vertex:
                    loop[length] = vertex
                    length += 1
                continue
            length -= loop[length - 1] == loop[0]
            if code == END_OF_COMPLEX_LOOP:
                _triangulate_as_fan(loop, length, vertices, faces, counts)
            else:
                _clip_ears(loop, length, vertices, faces, counts)
            length = 0
        counts[0] += 1


@kernel_helper
def _get_edge_vertex(
    inside_node: int,
    outside_node: int,
    positions: Points,
    values: Floats,
    list_heads: Indices,
    list_links: Indices,
    vertices: Points,
    counts: Indices,
) -> int:
    """Return the index of the vertex on an edge, creating it on first use.

    The vertices of each inside node form a linked list that starts at `list_heads[inside_node]`.
    A vertex's row of `list_links` holds its outside node and the next vertex, or -1.
    """
    vertex = list_heads[inside_node]
    while vertex >= 0:
        if list_links[vertex, 0] == outside_node:
            return vertex
        vertex = list_links[vertex, 1]
    vertex = counts[1]
    counts[1] += 1
    list_links[vertex, 0], list_links[vertex, 1] = outside_node, list_heads[inside_node]
    list_heads[inside_node] = vertex
    fraction = min(
        max(values[inside_node] / (values[inside_node] - values[outside_node]), EDGE_END_MARGIN),
        1 - EDGE_END_MARGIN,
    )
    for axis in range(3):
        start = positions[inside_node, axis]
        vertices[vertex, axis] = start + fraction * (positions[outside_node, axis] - start)
    return vertex


@kernel_helper
def _clip_ears(
    loop: Indices, length: int, vertices: Points, faces: Indices, counts: Indices
) -> None:
    """Triangulate `loop[:length]` by repeatedly clipping the ear with the shortest diagonal."""
    while length >= 3:
        ear, min_squared_length = 0, np.inf
        for tip in range(length):
            previous, following, squared_length = (
                loop[(tip + length - 1) % length],
                loop[(tip + 1) % length],
                0.0,
            )
            for axis in range(3):
                squared_length += (vertices[previous, axis] - vertices[following, axis]) ** 2
            if squared_length < min_squared_length:
                ear, min_squared_length = tip, squared_length
        for corner in range(3):
            faces[counts[2], corner] = loop[(ear + length - 1 + corner) % length]
        counts[2] += 1
        length -= 1
        for index in range(ear, length):
            loop[index] = loop[index + 1]


@kernel_helper
def _triangulate_as_fan(
    loop: Indices, length: int, vertices: Points, faces: Indices, counts: Indices
) -> None:
    """Triangulate a complex loop as a fan around a new vertex at its centroid.

    A diagonal of such a loop could lie in a cell face, where the adjacent cell might use it too.
    """
    center = counts[1]
    counts[1] += 1
    for axis in range(3):
        total = 0.0
        for index in range(length):
            total += vertices[loop[index], axis]
        vertices[center, axis] = total / length
    for index in range(length):
        face = faces[counts[2]]
        face[0], face[1], face[2] = center, loop[index], loop[(index + 1) % length]
        counts[2] += 1
