"""Selection, validation and collapse of the cheapest edge at a vertex, for kernels."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.mesh.corner_table import CornerTable, get_next_corner, get_previous_corner
from dtmrecon.mesh.decimation.edge_star import (
    EdgeStar,
    apply_collapse,
    check_triangle_quality,
    gather_edge_star,
    has_intersections,
    insert_star_into_bvh,
    remove_star_from_bvh,
)
from dtmrecon.mesh.decimation.error_bound import (
    ErrorBound,
    check_hausdorff_bound,
    compute_accumulated_error,
    record_accumulated_error,
)
from dtmrecon.mesh.decimation.quadrics import (
    add_quadrics,
    get_quadric,
    get_quadric_weight,
    set_quadric,
)
from dtmrecon.mesh.queries.triangle_batch import TriangleBatch
from dtmrecon.runtime.jit import inline_jit, kernel_helper
from dtmrecon.spatial.vector3 import Vector, set_vector


class DecimationVertices(NamedTuple):
    """The per-vertex state of a decimation."""

    positions: Points
    quadrics: Floats  # shape (vertex_count, QUADRIC_SIZE)
    # A lower bound on the cost of the vertex's cheapest valid collapse. It is infinite if there is
    # none, and NaN if the vertex is fixed.
    costs: Floats
    edge_neighbors: Indices  # a buffer for the candidate edges of one vertex
    edge_costs: Floats  # a buffer for their costs


class CollapseContext(NamedTuple):
    """The workspaces and thresholds with which collapses are validated."""

    star: EdgeStar
    batch: TriangleBatch
    contact_tolerance: float  # the penetration depth up to which triangles only touch
    error_bound: ErrorBound
    max_rms_distance: float  # an edge at this RMS distance from its quadric's planes is skipped
    use_envelope_test: bool  # compare with the original mesh instead of accumulating errors


@inline_jit
def _try_collapse(
    mesh: CornerTable, context: CollapseContext, a: int, b: int, position: Vector
) -> tuple[int, int]:
    """Merge vertex `a` into `b` at `position` if every check passes.

    Returns the numbers of surviving and of removed triangles, or (0, 0) if a check fails.
    """
    star, batch, tolerance, bound, _, use_envelope_test = context
    new_count, old_count, is_interior = gather_edge_star(mesh, a, b, star)
    if not new_count or not check_triangle_quality(mesh, star, new_count, old_count, position):
        return 0, 0
    error, is_accumulating = np.inf, bound.max_error < np.inf and not use_envelope_test
    if is_accumulating and is_interior:
        error = compute_accumulated_error(bound, mesh, star, new_count, old_count)
    if is_accumulating and not error <= bound.max_error:
        return 0, 0
    remove_star_from_bvh(mesh, star, old_count)
    # Where the old triangles already intersect, rejecting collapses would only preserve the defect.
    if not has_intersections(
        mesh.bvh, star.new_triangles, new_count, tolerance, batch
    ) or has_intersections(mesh.bvh, star.old_triangles, old_count, tolerance, batch):
        insert_star_into_bvh(mesh, star, star.new_triangles, new_count)
        if not use_envelope_test or check_hausdorff_bound(
            bound, mesh, star, new_count, old_count, is_interior
        ):
            record_accumulated_error(bound, mesh, star, new_count * is_accumulating, error)
            apply_collapse(mesh, star, new_count, old_count, a, b)
            return new_count, old_count - new_count
    insert_star_into_bvh(mesh, star, star.old_triangles, old_count)
    return 0, 0


@kernel_helper
def _compute_edge_costs(
    mesh: CornerTable, vertices: DecimationVertices, vertex: int, max_rms_distance: float
) -> int:
    """Fill the edge buffers of `vertices` with the candidates at `vertex`; return their count."""
    _, quadrics, costs, edge_neighbors, edge_costs = vertices
    quadric, edge_count, corner = get_quadric(quadrics, vertex), 0, mesh.list_heads[vertex]
    while corner >= 0 and edge_count < len(edge_neighbors):
        neighbor = mesh.corner_vertices[get_next_corner(corner)]
        if neighbor >= 0 and not math.isnan(costs[neighbor]):
            edge_quadric = add_quadrics(quadric, get_quadric(quadrics, neighbor))
            edge_neighbors[edge_count], edge_costs[edge_count] = neighbor, edge_quadric[2]
            edge_count += edge_quadric[2] < get_quadric_weight(edge_quadric) * max_rms_distance**2
        corner = mesh.list_links[corner]
    return edge_count


@inline_jit
def collapse_cheapest_edge(
    mesh: CornerTable,
    vertices: DecimationVertices,
    context: CollapseContext,
    vertex: int,
    max_cost: float,
) -> int:
    """Collapse the cheapest valid edge at `vertex`, if it costs at most `max_cost`.

    Updates `vertices.costs` in either case, and returns the number of removed triangles.
    """
    positions, quadrics, costs, edge_neighbors, edge_costs = vertices
    edge_count, costs[vertex] = (
        _compute_edge_costs(mesh, vertices, vertex, context.max_rms_distance),
        np.inf,
    )
    for _ in range(edge_count):
        cheapest = 0
        for edge in range(edge_count):
            cheapest = edge if edge_costs[edge] < edge_costs[cheapest] else cheapest
        neighbor, cost, edge_costs[cheapest] = (
            edge_neighbors[cheapest],
            edge_costs[cheapest],
            np.inf,
        )
        if cost > max_cost:
            costs[vertex] = cost
            break
        edge_quadric = add_quadrics(get_quadric(quadrics, vertex), get_quadric(quadrics, neighbor))
        new_count, removed_count = _try_collapse(mesh, context, neighbor, vertex, edge_quadric[1])
        if new_count:
            set_quadric(quadrics, vertex, edge_quadric)
            set_vector(positions, vertex, edge_quadric[1])
            costs[vertex], costs[neighbor] = cost, np.inf
            # Costs only increase, so finite bounds stay valid. But collapses that were rejected in
            # the one-ring may now be valid.
            for corner in context.star.corners[:new_count]:
                for adjacent in (
                    mesh.corner_vertices[get_next_corner(corner)],
                    mesh.corner_vertices[get_previous_corner(corner)],
                ):
                    costs[adjacent] = cost if costs[adjacent] == np.inf else costs[adjacent]
            return removed_count
    return 0
