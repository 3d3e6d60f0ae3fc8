"""Segmentation of a mesh into charts, each parameterized by orthogonal projection.

A chart grows from a seed face over the faces whose unit normal n has n · a ≥ cos 60°, where a is
the chart's projection axis. So no face is flipped, or shrunk to less than half its area. The time
is linear in the face count.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points, normalize_rows
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import compute_connectivity
from dtmrecon.mesh.sampling import compute_area_vectors
from dtmrecon.runtime.jit import kernel, kernel_helper

# Between a face's normal and its chart's axis. A narrower cone would create more seams.
MIN_AXIS_COSINE = 0.5
# In square texels. The normal of a smaller face is dominated by rounding, and must cause no seam.
NEGLIGIBLE_AREA = 0.01
# In texels: the largest depth difference between adjacent cells of one layer at a slope of 60°.
MAX_DEPTH_DIFFERENCE = 5.0
# A chart's axis is the mean normal of about this many rings of faces around its seed.
NORMAL_SMOOTHING_ITERATIONS = 4
# The mesh is first bisected into regions up to this depth, since a few large charts pack badly.
MAX_BISECTION_DEPTH = 5
# In texels. Bisecting a smaller region would lose more area to gutters than the packing gains.
MIN_REGION_SIZE = 128


class UVCharts(NamedTuple):
    """Flattened charts before packing. A mesh vertex has one UV vertex in each of its charts."""

    positions: Floats  # shape (uv_count, 2): in the chart's plane, in texels
    chart_labels: Indices  # shape (uv_count,): ascending from 0
    faces: Indices  # shape (face_count, 3): indices of `positions`
    boundary_edges: Indices  # shape (edge_count, 2): indices of `positions`


def build_charts(mesh: Mesh, size: int) -> UVCharts:
    """Build charts without self-overlap, at the scale at which the mesh has `size`² texels."""
    triangles = _scale_to_texels(mesh, size)[mesh.faces]
    soup = Mesh(triangles.reshape(-1, 3), np.arange(mesh.faces.size).reshape(-1, 3))
    area_vectors, adjacency = compute_area_vectors(soup), _compute_face_adjacency(mesh)
    frames, seeds = _compute_projection_frames(area_vectors, adjacency)
    depth = min(max(int(2 * math.log2(size / MIN_REGION_SIZE)), 0), MAX_BISECTION_DEPTH)
    regions = _partition_faces(triangles.mean(axis=1), np.linalg.norm(area_vectors, axis=1), depth)
    region_adjacency = np.where(regions[adjacency] == regions[:, None], adjacency, -1)

    face_seeds, projected = np.full(len(triangles), -1), np.empty_like(triangles)
    seed_buffer, depth_buffer = (
        np.full((size, size), -1, np.int32),
        np.empty((size, size), np.float32),
    )
    _grow_charts(
        triangles,
        area_vectors,
        region_adjacency,
        frames,
        seeds,
        seed_buffer,
        depth_buffer,
        face_seeds,
        projected,
    )

    labels = np.unique(face_seeds, return_inverse=True)[1]
    keys = labels[:, None] * len(mesh.vertices) + mesh.faces.astype(np.int64)
    _, first_corners, uv_faces = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    uv_faces = uv_faces.reshape(-1, 3)
    face, edge = np.nonzero((adjacency < 0) | (labels[adjacency] != labels[:, None]))
    boundary_edges = np.column_stack([uv_faces[face, edge], uv_faces[face, edge - 2]])
    return UVCharts(
        projected.reshape(-1, 3)[first_corners, :2],
        labels[first_corners // 3],
        uv_faces,
        boundary_edges,
    )


def _scale_to_texels(mesh: Mesh, size: int) -> Points:
    """Scale the vertices so that the total area is `size`², unless an edge would exceed `size`."""
    vertices = mesh.vertices - mesh.vertices[mesh.faces[0, 0]]
    edges = vertices[mesh.faces] - vertices[np.roll(mesh.faces, 1, axis=1)]
    vertices /= np.linalg.norm(edges, axis=2).max() or 1.0
    area = np.linalg.norm(compute_area_vectors(Mesh(vertices, mesh.faces)), axis=1).sum()
    return vertices * (size / math.sqrt(max(area, 1.0)))


def _compute_face_adjacency(mesh: Mesh) -> Indices:
    """Return the face across each edge, or -1 if it is not unique; shape (face_count, 3)."""
    connectivity = compute_connectivity(mesh)
    half_edges = np.flatnonzero(connectivity.edge_face_counts == 2)
    twins = connectivity.twins[half_edges]
    adjacency = np.full(mesh.faces.size, -1)
    adjacency[half_edges], adjacency[twins] = twins // 3, half_edges // 3
    return adjacency.reshape(-1, 3)


def _compute_projection_frames(area_vectors: Points, adjacency: Indices) -> tuple[Floats, Indices]:
    """Compute the frame of the chart that each face would seed.

    Returns
    -------
    frames : shape (face_count, 3, 3), with the rows u, v and projection axis
    seeds : the face indices, from the flattest neighborhood to the most curved
    """
    sums = np.column_stack([area_vectors, np.linalg.norm(area_vectors, axis=1)])
    for _ in range(NORMAL_SMOOTHING_ITERATIONS):
        padded = np.vstack([sums, np.zeros(4)])
        sums = sum((padded[faces] for faces in adjacency.T), start=sums)
    axes, normals = normalize_rows(sums[:, :3]), normalize_rows(area_vectors)
    flatness = np.einsum("fx,fx->f", sums[:, :3], normals) / np.maximum(sums[:, 3], 1e-300)
    axes = np.where(flatness[:, None] > MIN_AXIS_COSINE, axes, normals)
    axes[~axes.any(axis=1), 2] = 1
    tangents = normalize_rows(np.cross(axes, np.eye(3)[abs(axes).argmin(axis=1)]))
    frames = np.stack([tangents, np.cross(axes, tangents), axes], axis=1)
    return frames, np.argsort(-flatness, kind="stable")


def _partition_faces(centroids: Points, areas: Floats, depth: int) -> Indices:
    """Label each face's region, after `depth` bisections of every region on its longest axis."""
    regions = np.zeros(len(centroids), np.int64)
    for level in range(depth):
        for region in np.unique(regions):
            faces = np.flatnonzero(regions == region)
            coordinates = centroids[faces, np.ptp(centroids[faces], axis=0).argmax()]
            split = np.average(coordinates, weights=areas[faces] + NEGLIGIBLE_AREA)
            regions[faces[coordinates > split]] += 1 << level
    return regions


@kernel_helper
def _project_face(
    triangles: Floats, face: int, frames: Floats, seed: int, projected: Floats
) -> None:
    """Write the corners of `face`, in the frame of `seed`, to `projected[face]`."""
    for corner in range(3):
        for row in range(3):
            coordinate = 0.0
            for axis in range(3):
                coordinate += frames[seed, row, axis] * (
                    triangles[face, corner, axis] - triangles[seed, 0, axis]
                )
            projected[face, corner, row] = coordinate


@kernel_helper
def _trace_edges(
    projected: Floats,
    face: int,
    seed: int,
    seed_buffer: Indices,
    depth_buffer: Floats,
    should_write: bool,
) -> bool:
    """Rasterize the edges of `face` on buffers that wrap around.

    With `should_write`, store `seed` and the depth along them. Otherwise return False if the chart
    of `seed` already occupies an adjacent cell at a different depth.
    """
    size = len(seed_buffer)
    for start in range(3):
        end = (start + 1) % 3
        x, y, z = projected[face, start, 0], projected[face, start, 1], projected[face, start, 2]
        dx, dy, dz = (
            projected[face, end, 0] - x,
            projected[face, end, 1] - y,
            projected[face, end, 2] - z,
        )
        step_count = int(max(abs(dx), abs(dy))) + 1
        for step in range(step_count):
            fraction = step / step_count
            row, column = math.floor(y + fraction * dy), math.floor(x + fraction * dx)
            depth = z + fraction * dz
            if should_write:
                seed_buffer[row % size, column % size], depth_buffer[row % size, column % size] = (
                    seed,
                    depth,
                )
                continue
            row, column = row % size - size, column % size - size  # negative indices wrap
            for i in range(max(row - 1, -size), row + 2):
                for j in range(max(column - 1, -size), column + 2):
                    if (
                        seed_buffer[i, j] == seed
                        and abs(depth_buffer[i, j] - depth) > MAX_DEPTH_DIFFERENCE
                    ):
                        return False
    return True


@kernel
def _grow_charts(
    triangles: Floats,
    area_vectors: Points,
    adjacency: Indices,
    frames: Floats,
    seeds: Indices,
    seed_buffer: Indices,
    depth_buffer: Floats,
    face_seeds: Indices,
    projected: Floats,
) -> None:
    """Grow a chart breadth first from each unassigned seed, filling `face_seeds` and `projected`.

    A chart can overlap itself, as on a spiral ramp, only if its edges cross in the projection,
    which `_trace_edges` detects.
    """
    queue = np.empty(3 * len(triangles) + 1, np.int64)
    for seed in seeds:
        queue[0], head, tail = seed, 0, 1
        while head < tail:
            face = queue[head]
            head += 1
            if face < 0 or face_seeds[face] >= 0:
                continue
            projected_area = squared_area = 0.0
            for axis in range(3):
                projected_area += area_vectors[face, axis] * frames[seed, 2, axis]
                squared_area += area_vectors[face, axis] ** 2
            if (
                face != seed
                and projected_area < MIN_AXIS_COSINE * math.sqrt(squared_area) - NEGLIGIBLE_AREA
            ):
                continue
            _project_face(triangles, face, frames, seed, projected)
            if _trace_edges(projected, face, seed, seed_buffer, depth_buffer, False):
                _trace_edges(projected, face, seed, seed_buffer, depth_buffer, True)
                face_seeds[face] = seed
                for edge in range(3):
                    queue[tail + edge] = adjacency[face, edge]
                tail += 3
