"""Least-squares planes through many small sets of 3D points, by principal component analysis.

Points pᵢ with weights wᵢ have the centroid and the covariance

    c = Σ wᵢ pᵢ / Σ wᵢ,    C = Σ wᵢ (pᵢ − c)(pᵢ − c)ᵀ / Σ wᵢ

The plane passes through c, and its normal is the eigenvector of the smallest eigenvalue of C [1].
The eigenvalues are computed in closed form [2].

References
----------
[1] Hoppe and others, "Surface Reconstruction from Unorganized Points", 1992.
[2] Smith, "Eigenvalues of a Symmetric 3 × 3 Matrix", 1961.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.neighbors import UNIFORM_WEIGHTS
from dtmrecon.spatial.vector3 import (
    Vector,
    add_scaled,
    cross,
    dot,
    get_perpendicular,
    get_vector,
    normalize_vector,
    scale_vector,
    set_vector,
    subtract_vectors,
)


class LocalPlanes(NamedTuple):
    """One fitted plane per neighborhood. Each field has shape (plane_count, 3)."""

    centers: Points
    normals: Points  # unit length, with arbitrary sign
    standard_deviations: Floats  # along the principal axes, ascending

    @property
    def relative_thickness(self) -> Floats:
        """The smallest standard deviation divided by the middle one.

        It is 0 on a plane, and near 1 in a volume or along a rod.
        """
        smallest, middle = self.standard_deviations[:, 0], self.standard_deviations[:, 1]
        return smallest / (np.maximum(smallest, middle) + 1e-300)  # rounding may swap their order


def fit_planes(
    points: Points, neighbor_indices: Indices, weights: Floats = UNIFORM_WEIGHTS
) -> LocalPlanes:
    """Fit a plane to each neighborhood.

    Parameters
    ----------
    points : shape (point_count, 3)
    neighbor_indices : shape (plane_count, k), rows of `points`
    weights : shape (point_count,); by default 1 for every point
    """
    planes = LocalPlanes(*np.empty((3, len(neighbor_indices), 3)))
    map_rows(
        lambda block: _fit_planes(
            points, weights, neighbor_indices[block], *(output[block] for output in planes)
        ),
        len(neighbor_indices),
    )
    return planes


def compute_row_dots(a: Points, b: Points) -> Floats:
    """Compute the dot product of each row of `a` with the same row of `b`, shape (row_count,)."""
    return np.einsum("nx,nx->n", a, b)


def project_to_tangent_planes(vectors: Points, normals: Points) -> Points:
    """Remove from each vector its component along the unit normal in the same row."""
    return vectors - normals * compute_row_dots(vectors, normals)[:, None]


@kernel
def _fit_planes(
    points: Points,
    weights: Floats,
    neighbor_indices: Indices,
    centers: Points,
    normals: Points,
    standard_deviations: Floats,
) -> None:
    for plane in range(len(neighbor_indices)):
        # Moments about a point of the neighborhood avoid cancellation at large coordinates.
        origin, total_weight = get_vector(points, neighbor_indices[plane, 0]), 0.0
        mean = x = y = z = (0.0, 0.0, 0.0)  # x, y and z become the rows of the covariance
        for column in range(neighbor_indices.shape[1]):
            p = subtract_vectors(get_vector(points, neighbor_indices[plane, column]), origin)
            weight = weights[neighbor_indices[plane, column]] if len(weights) else 1.0
            q = scale_vector(weight, p)
            mean, total_weight = add_scaled(mean, 1.0, q), total_weight + weight
            x, y, z = add_scaled(x, p[0], q), add_scaled(y, p[1], q), add_scaled(z, p[2], q)
        inverse_weight = 1 / total_weight
        mean = scale_vector(inverse_weight, mean)
        x = add_scaled(scale_vector(inverse_weight, x), -mean[0], mean)
        y = add_scaled(scale_vector(inverse_weight, y), -mean[1], mean)
        z = add_scaled(scale_vector(inverse_weight, z), -mean[2], mean)
        variances, normal = _solve_symmetric_eigenproblem(x, y, z)
        set_vector(centers, plane, add_scaled(origin, 1.0, mean))
        set_vector(normals, plane, normal)
        for axis in range(3):
            standard_deviations[plane, axis] = math.sqrt(max(variances[axis], 0.0))


@kernel_helper
def _solve_symmetric_eigenproblem(x: Vector, y: Vector, z: Vector) -> tuple[Vector, Vector]:
    """Return the ascending eigenvalues, and the unit eigenvector of the smallest one.

    `x`, `y` and `z` are the rows of a symmetric matrix. Its characteristic cubic has three real
    roots, which the trigonometric formula gives after a shift by `mean` and a division by `scale`.
    """
    mean = (x[0] + y[1] + z[2]) / 3
    x, y, z = (x[0] - mean, x[1], x[2]), (y[0], y[1] - mean, y[2]), (z[0], z[1], z[2] - mean)
    scale = math.sqrt((dot(x, x) + dot(y, y) + dot(z, z)) / 6)
    if scale == 0:
        return (mean, mean, mean), (0.0, 0.0, 1.0)
    x, y, z = scale_vector(1 / scale, x), scale_vector(1 / scale, y), scale_vector(1 / scale, z)
    angle = math.acos(min(max(0.5 * dot(x, cross(y, z)), -1.0), 1.0)) / 3
    high, low = 2 * math.cos(angle), 2 * math.cos(angle + 2 * math.pi / 3)
    # The eigenvector is perpendicular to every row of the matrix minus `low` times the identity.
    x, y, z = (x[0] - low, x[1], x[2]), (y[0], y[1] - low, y[2]), (z[0], z[1], z[2] - low)
    normal = _select_longer(_select_longer(cross(x, y), cross(y, z)), cross(z, x))
    if dot(normal, normal) < 1e-20:  # a double eigenvalue, as for collinear points
        normal = get_perpendicular(_select_longer(_select_longer(x, y), z))
    return (
        (mean + scale * low, mean - scale * (low + high), mean + scale * high),
        normalize_vector(normal),
    )


@kernel_helper
def _select_longer(a: Vector, b: Vector) -> Vector:
    return a if dot(a, a) > dot(b, b) else b
