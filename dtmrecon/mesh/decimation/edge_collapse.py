"""Decimation by quadric edge collapses, each validated before it is applied.

The cost of a collapse is the minimum of the sum of its endpoints' quadrics (Garland and Heckbert,
"Surface Simplification Using Quadric Error Metrics", 1997). A collapse must preserve the topology,
fold no triangle, create no self-intersection, and respect `max_error`. Instead of a priority queue,
sweeps in Morton order apply every collapse whose cost is below a rising threshold.
"""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import compute_connectivity, extract_submesh, get_fan_vertices
from dtmrecon.mesh.corner_table import CornerTable
from dtmrecon.mesh.decimation.edge_star import allocate_edge_star
from dtmrecon.mesh.decimation.error_bound import ErrorBound, create_error_bound
from dtmrecon.mesh.decimation.quadrics import (
    CENTER_COLUMNS,
    QUADRIC_REGULARIZATION,
    QUADRIC_SIZE,
    add_plane,
)
from dtmrecon.mesh.decimation.vertex_collapse import (
    CollapseContext,
    DecimationVertices,
    collapse_cheapest_edge,
)
from dtmrecon.mesh.one_ring import convert_indices_to_mask
from dtmrecon.mesh.queries.bvh import build_bvh
from dtmrecon.mesh.queries.bvh_traversal import CHILD, START, STOP
from dtmrecon.mesh.queries.intersections import compute_contact_tolerance
from dtmrecon.mesh.queries.triangle_batch import MAX_BATCH_SIZE, allocate_triangle_batch
from dtmrecon.mesh.queries.triangles import compute_triangle_normal, get_face_triangle
from dtmrecon.runtime.borrowing import borrow
from dtmrecon.runtime.jit import kernel
from dtmrecon.runtime.parallel import report_progress, split_range
from dtmrecon.spatial.morton import compute_morton_order
from dtmrecon.spatial.vector3 import cross, dot, normalize_vector, subtract_vectors

# A sweep's threshold is a quantile of the vertex costs: the fraction of the faces that must still
# be removed, clamped to this range.
MIN_SWEEP_QUANTILE, MAX_SWEEP_QUANTILE = 0.02, 0.5
# The quantile is estimated from about this many costs.
COST_SAMPLE_COUNT = 2000
# The BVH is rebuilt when this fraction of its triangles remains.
REBUILD_FRACTION = 0.5
# The weight of the perpendicular plane that constrains a boundary edge, per squared edge length.
BOUNDARY_PLANE_WEIGHT = 5.0
# A collapse is skipped if the RMS distance to its planes exceeds this multiple of `max_error`, or
# of the distance that the regularization alone can contribute, whichever is larger.
MAX_RMS_DISTANCE_FACTOR = 1.5
# Vertices in one kernel call. Ctrl-C takes effect only between calls.
VERTICES_PER_CALL = 4096


def collapse_edges(
    mesh: Mesh, *, max_faces: int = 0, max_error: float = math.inf, fixed_mask: Mask | None = None
) -> Mesh:
    """Collapse edges until `max_faces` faces remain, or no valid collapse does.

    The connected components and the genus are preserved.

    Parameters
    ----------
    mesh : no face may have a repeated vertex
    max_error : the bound on the two-sided Hausdorff distance to `mesh`, in its units
    fixed_mask : shape (vertex_count,), the vertices that must not move. Non-manifold vertices
        never do.

    Returns
    -------
    The decimated mesh, without vertex attributes.
    """
    mesh, source_indices = _sort_vertices_spatially(mesh)
    positions, faces, initial_face_count = mesh.vertices, mesh.faces, len(mesh.faces)
    vertices, boundary_face_mask = _initialize_vertices(mesh)
    if fixed_mask is not None:
        vertices.costs[fixed_mask[source_indices]] = np.nan
    face_indices: Indices = np.arange(initial_face_count)
    # Without an error bound the original is never queried, so one face serves as a placeholder.
    reference_faces = slice(None if max_error < math.inf else 1)
    original = _build_corner_table(positions, faces[reference_faces], face_indices[reference_faces])
    bound = create_error_bound(float(max_error), original, boundary_face_mask)
    for use_envelope_test in (False, True) if max_error < math.inf else (False,):
        vertices.costs[vertices.costs > 0] = 0
        is_stalled = False
        while len(faces) > max_faces and not is_stalled:
            table = _build_corner_table(positions, faces, face_indices)
            is_stalled = _sweep_until_rebuild(
                table, vertices, bound, use_envelope_test, max_faces, initial_face_count
            )
            is_kept = table.corner_vertices[::3] >= 0
            faces, face_indices = (
                table.corner_vertices.reshape(-1, 3)[is_kept],
                table.bvh.face_indices[is_kept],
            )
    return extract_submesh(mesh, faces)


def _sweep_until_rebuild(
    mesh: CornerTable,
    vertices: DecimationVertices,
    bound: ErrorBound,
    use_envelope_test: bool,
    max_faces: int,
    initial_face_count: int,
) -> bool:
    """Sweep until `max_faces` is reached or the BVH is due for a rebuild.

    Returns True if it stopped earlier because no valid collapse remains.
    """
    star, batch = allocate_edge_star(len(mesh.list_heads)), allocate_triangle_batch(mesh.bvh)
    regularization_distance = math.sqrt(QUADRIC_REGULARIZATION) * math.dist(*mesh.bvh.boxes[0])
    max_rms_distance = MAX_RMS_DISTANCE_FACTOR * max(bound.max_error, regularization_distance)
    context = CollapseContext(
        star, batch, compute_contact_tolerance(mesh.bvh), bound, max_rms_distance, use_envelope_test
    )
    active_vertices, face_count = np.flatnonzero(mesh.list_heads >= 0), len(mesh.face_leaves)
    while face_count > max(max_faces, REBUILD_FRACTION * len(mesh.face_leaves)):
        costs = vertices.costs[active_vertices]
        if not len(finite_costs := costs[costs < np.inf]):
            return True
        cost_sample = np.sort(finite_costs[:: 1 + len(finite_costs) // COST_SAMPLE_COUNT])
        quantile = np.clip(1 - max_faces / face_count, MIN_SWEEP_QUANTILE, MAX_SWEEP_QUANTILE)
        max_cost = cost_sample[int(len(cost_sample) * quantile)]
        candidates = active_vertices[costs <= max_cost]
        # The time of an envelope test grows with the number of original faces per remaining face.
        block_size = 1 + int(
            VERTICES_PER_CALL * (face_count / initial_face_count if use_envelope_test else 1)
        )
        for block in split_range(len(candidates), block_size):
            face_count -= _sweep_vertices(
                mesh, vertices, context, candidates[block], max_cost, face_count - max_faces
            )
            report_progress(
                "simplifying", initial_face_count - face_count, initial_face_count - max_faces
            )
    return False


def _sort_vertices_spatially(mesh: Mesh) -> tuple[Mesh, Indices]:
    """Return a copy with the referenced vertices in Morton order, and their indices in `mesh`."""
    referenced = np.flatnonzero(convert_indices_to_mask(mesh.faces, len(mesh.vertices)))
    order = referenced[compute_morton_order(mesh.vertices.take(referenced, axis=0))[0]]
    new_indices = np.empty(len(mesh.vertices), np.int32)
    new_indices[order] = np.arange(len(order))
    return Mesh(mesh.vertices.take(order, axis=0), new_indices[mesh.faces]), order


def _initialize_vertices(mesh: Mesh) -> tuple[DecimationVertices, Mask]:
    """Return the initial per-vertex state, and the mask of the faces with a boundary edge."""
    connectivity, quadrics = (
        compute_connectivity(mesh),
        np.zeros((len(mesh.vertices), QUADRIC_SIZE)),
    )
    quadrics[:, CENTER_COLUMNS] = mesh.vertices
    is_boundary_edge = (connectivity.edge_face_counts == 1).reshape(-1, 3)
    _accumulate_quadrics(mesh.vertices, mesh.faces, is_boundary_edge, quadrics)
    costs = np.where(np.bincount(get_fan_vertices(mesh, connectivity)) > 1, np.nan, 0.0)
    edge_buffers = np.empty(MAX_BATCH_SIZE, np.int32), np.empty(MAX_BATCH_SIZE)
    vertices = DecimationVertices(mesh.vertices, quadrics, costs, *edge_buffers)
    return vertices, is_boundary_edge @ np.ones(3, bool)


def _build_corner_table(positions: Points, faces: Indices, face_indices: Indices) -> CornerTable:
    """Build a corner table whose BVH identifies `faces[i]` as `face_indices[i]`."""
    bvh = build_bvh(positions, faces)
    leaves = np.flatnonzero(bvh.nodes[:, CHILD] == 0).astype(np.int32)
    leaves = leaves[np.argsort(bvh.nodes[leaves, START])]
    leaves = np.repeat(leaves, bvh.nodes[leaves, STOP] - bvh.nodes[leaves, START])
    corner_vertices = faces.take(bvh.face_indices, axis=0).reshape(-1)
    bvh = bvh._replace(face_indices=face_indices[bvh.face_indices])
    return CornerTable(
        bvh, leaves, corner_vertices, *_link_corners(corner_vertices, len(positions))
    )


@kernel
def _link_corners(corner_vertices: Indices, vertex_count: int) -> tuple[Indices, Indices]:
    """Build the `list_heads` and `list_links` of a corner table."""
    heads, links = np.full(vertex_count, -1, np.int32), np.empty_like(corner_vertices)
    for corner in range(len(corner_vertices)):
        links[corner], heads[corner_vertices[corner]] = heads[corner_vertices[corner]], corner
    return heads, links


@kernel
def _accumulate_quadrics(
    positions: Points, faces: Indices, is_boundary_edge: Mask, quadrics: Floats
) -> None:
    """Add each face's plane, weighted by area, and a perpendicular plane per boundary edge."""
    for face in range(len(faces)):
        triangle = get_face_triangle(positions, faces, face)
        normal = compute_triangle_normal(triangle)
        area, normal = math.sqrt(dot(normal, normal)) / 2 + 1e-200, normalize_vector(normal)
        for corner in range(3):
            add_plane(quadrics, faces[face, corner], normal, area / 3)
            if is_boundary_edge[face, corner]:
                edge = subtract_vectors(triangle[(corner + 1) % 3], triangle[corner])
                edge_normal, weight = (
                    normalize_vector(cross(edge, normal)),
                    BOUNDARY_PLANE_WEIGHT * dot(edge, edge),
                )
                for endpoint in (corner, (corner + 1) % 3):
                    add_plane(quadrics, faces[face, endpoint], edge_normal, weight)


@kernel
def _sweep_vertices(
    mesh: CornerTable,
    vertices: DecimationVertices,
    context: CollapseContext,
    candidates: Indices,
    max_cost: float,
    target_count: int,
) -> int:
    """Collapse edges at `candidates` until `target_count` faces are removed; return the count."""
    mesh, vertices, context = borrow(mesh), borrow(vertices), borrow(context)
    removed_count = 0
    for vertex in candidates:
        if removed_count < target_count and vertices.costs[vertex] <= max_cost:
            removed_count += collapse_cheapest_edge(mesh, vertices, context, vertex, max_cost)
    return removed_count
