"""Trimming of an open surface to the extent of the data.

Each vertex near a gap or a boundary gets a score that is positive outside the data:

    max(m / MAX_CENTROID_OFFSET_RATIO − 1,  d / GAP_DISTANCE_IN_SPACINGS − 1,
        −BACKFACE_PENALTY × cos θ,  (r − c) / (r + c))

m is the tangential offset of the centroid of the nearest samples, over their RMS distance. d and r
are the distance to the nearest sample, in spacings and in the input's units. The last two terms
need viewpoints: θ is the smallest angle between the vertex normal and the directions to those
samples' sensors, and c is the distance to the nearest ray that passes through the surface. The
scores are smoothed, and the mesh is cut along their zero level set.
"""

from __future__ import annotations

import logging

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import extract_submesh
from dtmrecon.mesh.one_ring import average_one_ring, compute_vertex_normals, dilate_vertex_mask
from dtmrecon.pointcloud.samples import GAP_DISTANCE_IN_SPACINGS, OrientedSamples
from dtmrecon.pointcloud.sensors.visibility import compute_ray_clearances
from dtmrecon.runtime.jit import kernel
from dtmrecon.spatial.connected_components import label_components
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors
from dtmrecon.spatial.planes import project_to_tangent_planes
from dtmrecon.spatial.vector3 import dot, get_vector, normalize_vector, subtract_vectors

logger = logging.getLogger(__name__)

# On a straight boundary, the centroid of the nearest samples lies at 0.6 of their mean distance.
MAX_CENTROID_OFFSET_RATIO = 0.66
# An enclosed gap up to this radius is spanned. Real scans have many, from dark or shiny spots.
MAX_PINHOLE_RADIUS_IN_SPACINGS = 4.5
# With this many samples, random sampling seldom moves the centroid that far.
TRIM_NEIGHBOR_COUNT = 24
# The edge of the data lies within this many rings of a gap or boundary vertex.
CANDIDATE_RING_COUNT = 8
# A cut stays this fraction of an edge from either end, so that no triangle has zero area.
CUT_END_MARGIN = 0.05
# The score per unit of cosine for a vertex that faces away from its sensors.
BACKFACE_PENALTY = 2.0


def trim_open_surface(
    mesh: Mesh,
    samples: OrientedSamples,
    tree: KDTree,
    sample_distances: Floats,
    is_open: Mask,
    is_boundary: Mask,
    coarse_samples: OrientedSamples,
) -> Mesh:
    """Cut the open components of `mesh` back from their gaps and boundaries to the data's edge.

    Parameters
    ----------
    samples : in the order of `tree`
    sample_distances : shape (vertex_count,), to the nearest sample, in spacings
    is_open : shape (vertex_count,), the vertices of the components to trim
    is_boundary : shape (vertex_count,)
    coarse_samples : those of the whole cloud, which add the rays that end outside this tile
    """
    faces, normals = mesh.faces, compute_vertex_normals(mesh.vertices, mesh.faces)
    is_in_gap = sample_distances > GAP_DISTANCE_IN_SPACINGS
    # `average_one_ring` takes three columns, so each score is repeated.
    scores = np.full((len(sample_distances), 3), -1.0)
    is_near_edge = dilate_vertex_mask(is_in_gap | is_boundary, faces, CANDIDATE_RING_COUNT)
    candidates = np.flatnonzero(is_open & is_near_edge)

    nearest_indices, nearest_distances = (
        np.empty(len(candidates), np.int32),
        np.empty(len(candidates)),
    )

    def score_block(block: slice, neighbors: Neighbors) -> None:
        vertex_indices = candidates[block]
        neighbor_indices, squared_distances = neighbors
        positions, block_normals = mesh.vertices[vertex_indices], normals[vertex_indices]
        offsets = project_to_tangent_planes(
            tree.points[neighbor_indices].mean(axis=1) - positions, block_normals
        )
        offset_ratios = np.linalg.norm(offsets, axis=1) / np.sqrt(squared_distances.mean(axis=1))
        gap_ratios = sample_distances[vertex_indices] / GAP_DISTANCE_IN_SPACINGS
        block_scores = np.maximum(offset_ratios / MAX_CENTROID_OFFSET_RATIO, gap_ratios) - 1
        if samples.viewpoints.size:
            cosines = _compute_max_view_cosines(
                positions, block_normals, samples.viewpoints, neighbor_indices
            )
            block_scores = np.maximum(block_scores, -BACKFACE_PENALTY * cosines)
        scores[vertex_indices] = block_scores[:, None]
        nearest_columns = squared_distances.argmin(axis=1)[:, None]
        nearest_indices[block] = np.take_along_axis(neighbor_indices, nearest_columns, axis=1)[:, 0]
        nearest_distances[block] = np.sqrt(
            np.take_along_axis(squared_distances, nearest_columns, axis=1)[:, 0]
        )

    map_neighbors(score_block, tree, mesh.vertices[candidates], TRIM_NEIGHBOR_COUNT)
    is_seed = is_boundary | (sample_distances > MAX_PINHOLE_RADIUS_IN_SPACINGS)
    if samples.viewpoints.size:
        # The cut runs midway between the samples and the rays that pass through the surface.
        is_outside_tile = ~np.isin(coarse_samples.ids, samples.ids)
        ray_ends = np.concatenate([samples.points, coarse_samples.points[is_outside_tile]])
        ray_origins = np.concatenate(
            [samples.viewpoints, coarse_samples.viewpoints[is_outside_tile]]
        )
        clearances = compute_ray_clearances(
            mesh.vertices[candidates], normals[candidates], ray_ends, ray_origins,
            samples.ray_margins[nearest_indices],
        )  # fmt: skip
        ray_scores = 2 * nearest_distances / (nearest_distances + clearances) - 1
        scores[candidates] = np.maximum(scores[candidates], ray_scores[:, None])
        is_seed[candidates] |= is_in_gap[candidates] & (ray_scores > 0)
    smoothed_scores = average_one_ring(average_one_ring(scores, faces), faces)[:, 0]
    # A positive region without a seed is a pinhole: an enclosed, narrow gap that no ray crosses.
    is_positive = smoothed_scores > 0
    region_labels = label_vertex_regions(is_positive, faces)
    is_removed = (np.bincount(region_labels, is_positive & is_seed) > 0)[region_labels]
    logger.info(
        "Trimming: removed %d of %d open vertices, which lie beyond the samples%s",
        is_removed.sum(),
        is_open.sum(),
        " or in space that sensor rays cross" if samples.viewpoints.size else "",
    )
    return _clip_at_zero_level(
        mesh, np.where(is_removed, smoothed_scores, -np.abs(smoothed_scores))
    )


@kernel
def _compute_max_view_cosines(
    positions: Points, normals: Points, viewpoints: Points, neighbor_indices: Indices
) -> Floats:
    """Compute the largest cosine between each normal and the directions to its neighbors' sensors.

    An unknown viewpoint counts as a cosine of 1.
    """
    cosines = np.full(len(positions), -1.0)
    for vertex in range(len(positions)):
        for sample in neighbor_indices[vertex]:
            view_direction = normalize_vector(
                subtract_vectors(get_vector(viewpoints, sample), get_vector(positions, vertex))
            )
            cosine = (
                1.0
                if np.isnan(viewpoints[sample, 0])
                else dot(view_direction, get_vector(normals, vertex))
            )
            cosines[vertex] = max(cosines[vertex], cosine)
    return cosines


def label_vertex_regions(vertex_mask: Mask, faces: Indices) -> Indices:
    """Label the edge-connected regions of `vertex_mask`. Each other vertex gets its own label."""
    faces = faces[vertex_mask[faces].sum(axis=1) > 1]
    edges = np.column_stack([faces.ravel(), np.roll(faces, 1, axis=1).ravel()])
    return label_components(edges[vertex_mask[edges].all(axis=1)], len(vertex_mask))


def _clip_at_zero_level(mesh: Mesh, values: Floats) -> Mesh:
    """Keep the part of `mesh` where the linear interpolant of the vertex `values` is at most 0."""
    vertices, vertex_count = mesh.vertices, len(values)
    is_corner_removed = (values > 0)[mesh.faces]
    removed_counts = is_corner_removed.sum(axis=1)
    cut_faces = np.flatnonzero((removed_counts == 1) | (removed_counts == 2))
    is_apex_removed = removed_counts[cut_faces] == 1
    # Rotate each cut face to (a, b, c), where the apex a is alone on its side of the cut.
    apex_corners = (is_corner_removed[cut_faces] == is_apex_removed[:, None]).argmax(axis=1)
    a, b, c = (mesh.faces[cut_faces, (apex_corners + shift) % 3] for shift in range(3))
    cut_edges = np.sort(np.concatenate([np.column_stack([a, b]), np.column_stack([a, c])]), axis=1)
    edge_keys, edge_indices = np.unique(
        cut_edges[:, 0].astype(np.int64) * vertex_count + cut_edges[:, 1], return_inverse=True
    )
    starts, ends = np.divmod(edge_keys, vertex_count)
    fractions = np.clip(
        values[starts] / (values[starts] - values[ends]), CUT_END_MARGIN, 1 - CUT_END_MARGIN
    )
    new_vertices = vertices[starts] + fractions[:, None] * (vertices[ends] - vertices[starts])
    ab, ac = np.split(vertex_count + edge_indices, 2)
    face_groups = [
        mesh.faces[removed_counts == 0],
        np.column_stack([a, ab, ac])[~is_apex_removed],
        np.column_stack([ab, b, c])[is_apex_removed],
        np.column_stack([ab, c, ac])[is_apex_removed],
    ]
    faces = np.concatenate(face_groups, dtype=np.int32)
    return extract_submesh(Mesh(np.concatenate([vertices, new_vertices]), faces), faces)
