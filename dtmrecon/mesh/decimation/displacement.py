"""A bound on how far an edge collapse moves the surface, for kernels.

Projected along a direction that they all face, the old and the new triangles are two piecewise
linear height fields over one polygon. Their difference is largest at a vertex of either, or where
an old edge crosses a new one (Cohen, Manocha and Olano, "Simplifying Polygonal Models Using
Successive Mappings", 1997).
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats
from dtmrecon.mesh.decimation.edge_star import EdgeStar, get_star_triangle
from dtmrecon.mesh.queries.triangle_batch import MAX_BATCH_SIZE
from dtmrecon.mesh.queries.triangles import compute_triangle_normal, get_triangle
from dtmrecon.runtime.jit import kernel_helper
from dtmrecon.spatial.vector3 import (
    Vector,
    add_scaled,
    cross,
    dot,
    get_perpendicular,
    get_vector,
    normalize_vector,
    set_vector,
    subtract_vectors,
)

# Barycentric coordinates down to minus this count as inside, so that rounding loses no edge point.
BARYCENTRIC_TOLERANCE = 1e-9
MAX_PROJECTED_CORNERS = 6 * MAX_BATCH_SIZE  # three for each old and each new triangle


@kernel_helper
def _compute_cross_2d(a: Vector, b: Vector) -> float:
    return a[0] * b[1] - a[1] * b[0]


@kernel_helper
def _compute_vertical_distance(point: Vector, projected: Floats, start: int, stop: int) -> float:
    """Compute the largest |Δz| to the triangles in range(start, stop) that contain `point` in xy.

    Returns infinity if none does.
    """
    distance = -1.0
    for face in range(start, stop):
        apex = get_vector(projected, 3 * face)
        u, v = (
            subtract_vectors(get_vector(projected, 3 * face + 1), apex),
            subtract_vectors(get_vector(projected, 3 * face + 2), apex),
        )
        p, determinant = subtract_vectors(point, apex), _compute_cross_2d(u, v)
        s, t = _compute_cross_2d(p, v), _compute_cross_2d(u, p)
        if min(s, t, determinant - s - t) >= -BARYCENTRIC_TOLERANCE * determinant:
            distance = max(distance, abs(p[2] - (s * u[2] + t * v[2]) / determinant))
    return distance if distance >= 0 else np.inf


@kernel_helper
def compute_collapse_displacement(
    star: EdgeStar, new_count: int, old_count: int, projected: Floats
) -> float:
    """Compute the largest height difference between the old and the new triangles of `star`.

    The star must not touch a boundary. Returns infinity if a triangle faces away from the mean
    normal. `projected` is a workspace of shape (MAX_PROJECTED_CORNERS, 3).
    """
    # Express the old and then the new triangles in a frame with the new vertex as its origin.
    normal = (0.0, 0.0, 0.0)
    for index in range(new_count):
        normal = add_scaled(
            normal, 1.0, compute_triangle_normal(get_triangle(star.new_triangles, index))
        )
    normal = normalize_vector(normal)
    x_axis = get_perpendicular(normal)
    y_axis, origin = cross(normal, x_axis), get_star_triangle(star, star.new_triangles, 0)[0]
    for face in range(old_count + new_count):
        triangle = (
            get_star_triangle(star, star.old_triangles, face)
            if face < old_count
            else get_star_triangle(star, star.new_triangles, face - old_count)
        )
        if not dot(compute_triangle_normal(triangle), normal) > 0:
            return np.inf
        for corner in range(3):
            offset = subtract_vectors(triangle[corner], origin)
            set_vector(
                projected,
                3 * face + corner,
                (dot(offset, x_axis), dot(offset, y_axis), dot(offset, normal)),
            )

    displacement = _compute_vertical_distance((0.0, 0.0, 0.0), projected, 0, old_count)
    # The first surviving triangle starts at one endpoint of the edge, and the last at the other.
    for endpoint in range(2):
        displacement = max(
            displacement,
            _compute_vertical_distance(
                get_vector(projected, 3 * endpoint * (new_count - 1)),
                projected,
                old_count,
                old_count + new_count,
            ),
        )
    for old_face in range(old_count):
        # Each surviving triangle contributes its first edge; the removed ones supply the others.
        for edge in range(1 if old_face < new_count else 3):
            start = get_vector(projected, 3 * old_face + edge)
            old_edge = subtract_vectors(get_vector(projected, 3 * old_face + (edge + 1) % 3), start)
            for new_face in range(old_count, old_count + new_count):
                new_edge = get_vector(projected, 3 * new_face + 1)
                determinant = _compute_cross_2d(new_edge, old_edge)
                # The parameters of the crossing along both edges, times determinant².
                t_new, t_old = (
                    _compute_cross_2d(start, old_edge) * determinant,
                    _compute_cross_2d(start, new_edge) * determinant,
                )
                if (min(t_new, t_old) > 0) & (max(t_new, t_old) < determinant * determinant):
                    dz = (t_old * old_edge[2] - t_new * new_edge[2]) / (determinant * determinant)
                    displacement = max(displacement, abs(start[2] + dz))
    return displacement
