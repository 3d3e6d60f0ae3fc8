"""Error quadrics, the weighted sums of squared distances to planes, for kernels.

    Q(x) = (x − c)ᵀ A (x − c) + m

where A is a symmetric 3 × 3 matrix, the center c minimizes Q, and m is the minimum (Garland and
Heckbert, "Surface Simplification Using Quadric Error Metrics", 1997). Unlike the usual expansion
about the origin, this form loses no precision with large coordinates or on a fine mesh.
"""

from __future__ import annotations

from typing import TypeAlias

from dtmrecon.core.arrays import Floats
from dtmrecon.runtime.jit import kernel_helper
from dtmrecon.spatial.vector3 import Vector, add_scaled, dot, subtract_vectors

SymmetricMatrix: TypeAlias = tuple[Vector, Vector]  # (xx, yy, zz) and (yz, zx, xy)
Quadric: TypeAlias = tuple[SymmetricMatrix, Vector, float]  # A, c and m

# A quadric is stored as a row: six entries of A, then c, then m.
QUADRIC_SIZE, CENTER_COLUMNS = 10, slice(6, 9)
# Each plane also adds the squared distance to its vertex, with this relative weight. That makes A
# invertible, and in a planar region the shortest edges collapse first, to their midpoints.
QUADRIC_REGULARIZATION = 1e-8


@kernel_helper
def get_quadric(quadrics: Floats, i: int) -> Quadric:
    matrix = (
        (quadrics[i, 0], quadrics[i, 1], quadrics[i, 2]),
        (quadrics[i, 3], quadrics[i, 4], quadrics[i, 5]),
    )
    return matrix, (quadrics[i, 6], quadrics[i, 7], quadrics[i, 8]), quadrics[i, 9]


@kernel_helper
def set_quadric(rows: Floats, i: int, quadric: Quadric) -> None:
    (rows[i, 0], rows[i, 1], rows[i, 2]), (rows[i, 3], rows[i, 4], rows[i, 5]) = quadric[0]
    (rows[i, 6], rows[i, 7], rows[i, 8]), rows[i, 9] = quadric[1], quadric[2]


@kernel_helper
def add_plane(quadrics: Floats, i: int, normal: Vector, weight: float) -> None:
    """Add to quadric `i` the plane through its center with the unit `normal`."""
    for axis in range(3):
        quadrics[i, axis] += weight * (normal[axis] * normal[axis] + QUADRIC_REGULARIZATION)
    quadrics[i, 3] += weight * normal[1] * normal[2]
    quadrics[i, 4] += weight * normal[2] * normal[0]
    quadrics[i, 5] += weight * normal[0] * normal[1]


@kernel_helper
def get_quadric_weight(quadric: Quadric) -> float:
    """Return the trace of A, which is the total weight of the planes."""
    diagonal = quadric[0][0]
    return diagonal[0] + diagonal[1] + diagonal[2]


@kernel_helper
def _apply_matrix(matrix: SymmetricMatrix, vector: Vector) -> Vector:
    (xx, yy, zz), (yz, zx, xy) = matrix
    x, y, z = vector
    return xx * x + xy * y + zx * z, xy * x + yy * y + yz * z, zx * x + yz * y + zz * z


@kernel_helper
def _solve_system(matrix: SymmetricMatrix, b: Vector) -> Vector:
    """Solve by Gaussian elimination, which unlike Cramer's rule is stable near singularity.

    r0 and r1 are the reciprocal pivots, and l10 and l20 the multipliers of the first row. u12 and
    b1 are what remains of the second row's last entry and right-hand side.
    """
    (xx, yy, zz), (yz, zx, xy) = matrix
    r0 = 1 / xx
    l10, l20 = xy * r0, zx * r0
    r1, u12, b1 = 1 / (yy - l10 * xy), yz - l10 * zx, b[1] - l10 * b[0]
    z = (b[2] - l20 * b[0] - u12 * r1 * b1) / (zz - l20 * zx - u12 * u12 * r1)
    y = (b1 - u12 * z) * r1
    return b[0] * r0 - l10 * y - l20 * z, y, z


@kernel_helper
def add_quadrics(a: Quadric, b: Quadric) -> Quadric:
    """Return a + b. Its center is the optimal position of a collapse, and its minimum the cost."""
    matrix = add_scaled(a[0][0], 1.0, b[0][0]), add_scaled(a[0][1], 1.0, b[0][1])
    a_to_b = subtract_vectors(b[1], a[1])
    from_a = _solve_system(matrix, _apply_matrix(b[0], a_to_b))
    from_b = subtract_vectors(from_a, a_to_b)
    added_error = dot(from_a, _apply_matrix(a[0], from_a)) + dot(
        from_b, _apply_matrix(b[0], from_b)
    )
    return matrix, add_scaled(a[1], 1.0, from_a), a[2] + b[2] + added_error
