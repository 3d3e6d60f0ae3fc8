"""The geometry shown in a preview or a report, and its reduction to screen resolution."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask
from dtmrecon.core.geometry import Mesh, PointCloud
from dtmrecon.io.tables.table import compute_column_bounds, iter_row_blocks
from dtmrecon.mesh.one_ring import compute_areas_and_volumes
from dtmrecon.runtime.memory import get_memory_budget, release_mapped_pages, require_memory

INLIER_COLOR = (96, 132, 176)
OUTLIER_COLOR = (226, 84, 48)
# Framing ignores this quantile at each end of each axis, since distant outliers would otherwise
# shrink the rest of the cloud to a few pixels.
FRAMING_TAIL_FRACTION = 0.002
# Beyond this count, triangles are smaller than pixels.
MAX_RENDERED_FACES = 3_000_000
# The smallest face count that gives a useful image.
MIN_RENDERED_FACES = 40_000
BYTES_PER_RENDERED_FACE = 700
# Memory that is independent of the scene: the pixel buffers, or Plotly and the HTML page.
BASE_RENDERING_BYTES = 120_000_000
# The mesh area is estimated from a regular subsample of about this many faces.
AREA_SAMPLE_FACE_COUNT = 100_000


class RenderScene(NamedTuple):
    """A cloud, a mesh or both, with the values that captions and view selection need."""

    cloud: PointCloud | None
    inliers: Mask | None  # shape (len(cloud),); None if the points were not classified
    mesh: Mesh | None
    total_point_count: int = 0  # of the full cloud if `cloud` is a subsample; 0 means len(cloud)
    total_face_count: int = 0  # of the full mesh if `mesh` is decimated; 0 means len(mesh.faces)
    viewpoint: Floats | None = None  # shape (3,): a sensor position

    def rotate(self, rotation: Floats) -> RenderScene:
        """Return a copy whose positions are multiplied by the 3 x 3 matrix `rotation`."""
        cloud, mesh, viewpoint = self.cloud, self.mesh, self.viewpoint
        return self._replace(
            cloud=None if cloud is None else replace(cloud, points=cloud.points @ rotation.T),
            mesh=None if mesh is None else replace(mesh, vertices=mesh.vertices @ rotation.T),
            viewpoint=None if viewpoint is None else rotation @ viewpoint,
        )


def subsample_mask(mask: Mask, max_count: int) -> Indices:
    """Return the indices where `mask` is true, or a seeded random subsample of `max_count`."""
    indices = np.flatnonzero(mask)
    return (
        indices
        if len(indices) <= max_count
        else np.random.default_rng(0).choice(indices, max_count, replace=False)
    )


def compute_framing_mask(points: Floats) -> Mask:
    """Mark the points inside a quantile bounding box, padded by a quarter of its longest side."""
    low, high = np.quantile(
        points[:: 1 + len(points) // 50_000],
        [FRAMING_TAIL_FRACTION, 1 - FRAMING_TAIL_FRACTION],
        axis=0,
    )
    margin = (high - low).max() / 4
    return ((points >= low - margin) & (points <= high + margin)).all(axis=1)


def require_rendering_memory() -> None:
    """Raise an error if the memory budget is too small to render `MIN_RENDERED_FACES`."""
    byte_count = BASE_RENDERING_BYTES + MIN_RENDERED_FACES * BYTES_PER_RENDERED_FACE
    require_memory(byte_count, "a preview or a report", "raise --max-memory or omit it")


def decimate_for_rendering(mesh: Mesh) -> Mesh:
    """Decimate a mesh to the face count that the memory budget and the image size allow."""
    budget_face_count = (get_memory_budget() - BASE_RENDERING_BYTES) // BYTES_PER_RENDERED_FACE
    return decimate_by_clustering(mesh, min(MAX_RENDERED_FACES, budget_face_count))


def decimate_by_clustering(mesh: Mesh, max_face_count: int) -> Mesh:
    """Decimate a mesh by vertex clustering on a uniform grid (Rossignac and Borrel, 1993).

    This is fast but does not preserve topology, so the result is only for display. The mesh is
    read in blocks, since it may be a memory map of a file that exceeds the memory budget.
    """
    if len(mesh.faces) <= max_face_count:
        return mesh
    low, high = compute_column_bounds(mesh.vertices)
    stride = 1 + len(mesh.faces) // AREA_SAMPLE_FACE_COUNT
    area = 0.0
    for (faces,) in iter_row_blocks([mesh.faces]):
        area += stride * compute_areas_and_volumes(mesh.vertices, faces[::stride])[0].sum()
        release_mapped_pages(mesh.vertices)
    # Each occupied cell contributes about two triangles.
    result, cell_size = mesh, np.sqrt(2 * area / max_face_count)
    while len(result.faces) > max_face_count:
        result = _cluster_vertices(mesh, low, cell_size, ((high - low) / cell_size).astype(int) + 1)
        cell_size *= 1.02 * np.sqrt(len(result.faces) / max_face_count)
    return result


def _cluster_vertices(mesh: Mesh, origin: Floats, cell_size: float, grid_shape: Indices) -> Mesh:
    """Merge the vertices of each grid cell into one of them, and drop the degenerate faces."""
    face_blocks, cell_key_blocks = [], []
    for (faces,) in iter_row_blocks([mesh.faces]):
        cell_coordinates = ((mesh.vertices[faces] - origin) / cell_size).astype(np.int64)
        cell_keys = np.ravel_multi_index(tuple(cell_coordinates.T), grid_shape).T
        spans_three_cells = (cell_keys != np.roll(cell_keys, 1, axis=1)).all(axis=1)
        face_blocks.append(faces[spans_three_cells])
        cell_key_blocks.append(cell_keys[spans_three_cells])
        release_mapped_pages(mesh.vertices)
    _, first_corners, corner_clusters = np.unique(
        np.concatenate(cell_key_blocks), return_index=True, return_inverse=True
    )
    representatives = np.concatenate(face_blocks).ravel()[first_corners]
    order = np.argsort(representatives)  # so that a memory map is read sequentially

    def gather_representatives(vertex_values: Any) -> Any:
        blocks = []
        for (indices,) in iter_row_blocks([representatives[order]]):
            blocks.append(vertex_values[indices])
            release_mapped_pages(vertex_values)
        return np.concatenate(blocks)

    colors = None if mesh.colors is None else gather_representatives(mesh.colors)
    return Mesh(
        gather_representatives(mesh.vertices),
        np.argsort(order)[corner_clusters].reshape(-1, 3),
        None,
        colors,
    )
