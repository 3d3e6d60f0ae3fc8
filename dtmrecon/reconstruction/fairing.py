"""Fitting of the mesh to the samples, as a surface of minimum curvature variation.

Each vertex moves along its normal. The displacements minimize

    Σₛ wₛ ρ(hₛ)  +  BENDING_STIFFNESS × Σᵢⱼ ρ(Hᵢ − Hⱼ)

The first sum is the data term: hₛ is the height of sample s above the mesh and wₛ is its weight.
The second is the bending term, over the edges ij: Hᵢ is the mean curvature at vertex i, times the
area of a mesh cell. ρ is a robust loss, Geman-McClure's for the data and Cauchy's for the bending,
which ignores outliers and preserves creases.

Spheres and cylinders have no bending energy, so the mesh does not shrink, and it continues the
surrounding curvature between sparse samples or scan rows (Moreton and Séquin, "Functional
Optimization for Fair Surface Design", 1992). The solver is iteratively reweighted least squares,
with preconditioned conjugate gradients for each linear system.
"""

from __future__ import annotations

import logging
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.laplacian import build_cotangent_laplacian
from dtmrecon.mesh.one_ring import compute_vertex_normals, smooth_normals
from dtmrecon.mesh.vertex_updates import move_without_folds, move_without_intersections
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.reconstruction.correspondences import find_correspondences
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.vector3 import dot, get_vector, subtract_vectors

logger = logging.getLogger(__name__)

# The weight of one edge's curvature difference, relative to that of one point's height.
BENDING_STIFFNESS = 0.4
# The scale of the bending loss, above which a difference in H counts as a crease, is their sum.
CREASE_SCALE_IN_CELLS = 0.036
CREASE_SCALE_IN_STANDARD_ERRORS = 0.4
# The scale of the data loss. A sample this far from the mesh is an outlier, or belongs to a
# feature that the mesh lacks.
OUTLIER_SCALE_IN_SPACINGS = 0.5
# A sample with a smaller standard error gets a higher weight.
PRECISE_ERROR_IN_SPACINGS = 0.04
# The limit of that gain. With a higher one, conjugate gradients converge slowly.
MAX_PRECISION_WEIGHT = 5.0
# Above this ratio of standard error to noise, only small patches were fitted to a sample, so it
# lies on fine detail.
DETAIL_ERROR_TO_NOISE_RATIO = 0.27
# Such a sample weighs as much as up to this many points, so that detail is not smoothed twice.
MAX_DETAIL_WEIGHT = 4.0
# The weight of a penalty on each displacement, which constrains the vertices far from any sample.
DAMPING_WEIGHT = 0.003
# Reweighting ends early once the mean displacement is under the tolerance.
MAX_REWEIGHTING_ITERATIONS = 3
REWEIGHTING_TOLERANCE_IN_STANDARD_ERRORS = 0.5
# Conjugate gradients end early once the mean Jacobi step is under the tolerance.
MAX_SOLVER_ITERATIONS = 50
SOLVER_TOLERANCE_IN_STANDARD_ERRORS = 0.003
# The sum of the cotangent weights at a regular vertex, by which H is normalized.
REGULAR_COTANGENT_SUM = 2 * 3**0.5


class _BendingTerm(NamedTuple):
    """The cotangent Laplacian in CSR form, with the coefficients of the bending term."""

    row_offsets: Indices
    column_indices: Indices
    cotangents: Floats  # per CSR entry
    curvature_scales: Floats  # per vertex, the factor from the Laplacian to H; 0 on the boundary
    edge_stiffness: Floats  # per CSR entry, including the robust weight


def fair_mesh(mesh: Mesh, samples: OrientedSamples, nearest_indices: Indices) -> Mesh:
    """Fit the vertices of `mesh` to `samples`.

    Parameters
    ----------
    nearest_indices : shape (vertex_count,), each vertex's nearest sample

    Returns
    -------
    mesh : the same faces and colors, with vertex normals
        Boundary vertices do not move. A displacement that would fold a face, or make it intersect
        another, is held back.
    """
    vertices, faces = mesh.vertices, mesh.faces
    vertex_errors = samples.standard_errors[nearest_indices]
    sample_weights = _compute_sample_weights(samples)
    for iteration in range(MAX_REWEIGHTING_ITERATIONS if len(faces) else 0):
        laplacian = build_cotangent_laplacian(vertices, faces)
        normals = smooth_normals(compute_vertex_normals(vertices, faces), faces)
        cell_areas = laplacian.average_neighbors(
            laplacian.average_neighbors(laplacian.vertex_areas)
        )
        curvature_scales = (
            laplacian.interior_mask
            * cell_areas
            / (REGULAR_COTANGENT_SUM * np.maximum(laplacian.vertex_areas, cell_areas / 2) + 1e-300)
        )
        cell_sizes = np.sqrt(cell_areas)
        bending = _BendingTerm(
            laplacian.row_offsets,
            laplacian.column_indices,
            laplacian.weights,
            curvature_scales,
            np.zeros_like(laplacian.weights),
        )
        curvatures = _reweight_edges(
            bending,
            vertices,
            normals,
            CREASE_SCALE_IN_CELLS * cell_sizes + CREASE_SCALE_IN_STANDARD_ERRORS * vertex_errors,
        )
        corners, barycentrics, heights = find_correspondences(
            vertices, normals, laplacian, samples.points, samples.normals
        )
        data_weights = (
            sample_weights
            / (1 + (heights / (OUTLIER_SCALE_IN_SPACINGS * samples.spacings)) ** 2) ** 2
        )
        displacements = _solve_displacements(
            bending, curvatures, corners, barycentrics, data_weights, heights, vertex_errors
        )
        # The linearization holds for about one cell.
        displacements = np.clip(displacements, -cell_sizes, cell_sizes)
        vertices = move_without_folds(vertices, vertices + displacements[:, None] * normals, faces)
        mean_step = np.mean(np.abs(displacements) / vertex_errors)
        logger.debug(
            "Fairing iteration %d: mean step %.3g standard errors", iteration + 1, mean_step
        )
        if mean_step < REWEIGHTING_TOLERANCE_IN_STANDARD_ERRORS:
            break
    vertices = move_without_intersections(mesh.vertices, vertices, faces)
    return Mesh(vertices, faces, compute_vertex_normals(vertices, faces), mesh.colors)


def _compute_sample_weights(samples: OrientedSamples) -> Floats:
    """Compute wₛ: the weight of a sample's points, raised where it is precise or on fine detail."""
    precision_weights = np.clip(
        (PRECISE_ERROR_IN_SPACINGS * samples.spacings / samples.standard_errors) ** 2,
        1,
        MAX_PRECISION_WEIGHT,
    )
    detail_weights = np.clip(
        (samples.standard_errors / (DETAIL_ERROR_TO_NOISE_RATIO * samples.noise)) ** 2,
        1,
        MAX_DETAIL_WEIGHT,
    )
    return np.maximum(precision_weights * samples.weights, detail_weights * (samples.weights > 0.5))


@kernel
def _reweight_edges(
    bending: _BendingTerm, vertices: Points, normals: Points, crease_scales: Floats
) -> Floats:
    """Set `bending.edge_stiffness` from Cauchy's weight function, and return H at each vertex."""
    row_offsets, column_indices, cotangents, scales, stiffness = bending
    curvatures = np.zeros(len(scales))
    for i in range(len(scales)):
        for entry in range(row_offsets[i], row_offsets[i + 1]):
            edge = subtract_vectors(
                get_vector(vertices, i), get_vector(vertices, column_indices[entry])
            )
            curvatures[i] += scales[i] * cotangents[entry] * dot(edge, get_vector(normals, i))
    for i in range(len(scales)):
        for entry in range(row_offsets[i], row_offsets[i + 1]):
            j = column_indices[entry]
            if scales[i] > 0 and scales[j] > 0:
                difference = (
                    2 * (curvatures[i] - curvatures[j]) / (crease_scales[i] + crease_scales[j])
                )
                stiffness[entry] = BENDING_STIFFNESS / (1 + difference**2)
    return curvatures


@kernel_helper
def _apply_laplacian(
    row_offsets: Indices,
    column_indices: Indices,
    weights: Floats,
    scales: Floats,
    values: Floats,
    result: Floats,
) -> None:
    """Set resultᵢ = scalesᵢ Σⱼ weightsᵢⱼ (valuesᵢ − valuesⱼ)."""
    for i in range(len(values)):
        total, center_value = 0.0, values[i]
        for entry in range(row_offsets[i], row_offsets[i + 1]):
            total += weights[entry] * (center_value - values[column_indices[entry]])
        result[i] = scales[i] * total


@kernel_helper
def _compute_bending_gradient(
    bending: _BendingTerm, curvatures: Floats, scratch: Floats, gradient: Floats
) -> None:
    """Set `gradient` to half the gradient of the bending term.

    `scratch` has shape (2, vertex_count). Row 0 is overwritten, and row 1 must hold ones.
    """
    row_offsets, column_indices, cotangents, scales, stiffness = bending
    _apply_laplacian(row_offsets, column_indices, stiffness, scales, curvatures, scratch[0])
    _apply_laplacian(row_offsets, column_indices, cotangents, scratch[1], scratch[0], gradient)


@kernel_helper
def _scatter_to_vertices(
    corners: Indices, barycentrics: Points, sample_values: Floats, vertex_sums: Floats
) -> None:
    """Add each sample's value to the corners of its face, with barycentric weights."""
    for sample in range(len(sample_values)):
        for corner in range(3):
            vertex_sums[corners[sample, corner]] += (
                barycentrics[sample, corner] * sample_values[sample]
            )


@kernel
def _compute_preconditioner(
    bending: _BendingTerm, corners: Indices, barycentrics: Points, data_weights: Floats
) -> Floats:
    """Approximate the inverse of the system's diagonal; 0 on the boundary, which fixes it."""
    row_offsets, column_indices, cotangents, scales, stiffness = bending
    diagonal, curvature_weights = np.full(len(scales), DAMPING_WEIGHT), np.zeros(len(scales))
    _scatter_to_vertices(corners, np.abs(barycentrics), data_weights, diagonal)
    for i in range(len(scales)):
        cotangent_sum = 0.0
        for entry in range(row_offsets[i], row_offsets[i + 1]):
            curvature_weights[i] += 2 * scales[i] ** 2 * stiffness[entry]
            cotangent_sum += cotangents[entry]
        diagonal[i] += cotangent_sum**2 * curvature_weights[i]
        # Hᵢ also depends on the displacements of the neighbors of i.
        for entry in range(row_offsets[i], row_offsets[i + 1]):
            diagonal[column_indices[entry]] += cotangents[entry] ** 2 * curvature_weights[i]
    return (scales > 0) / diagonal


@kernel
def _solve_displacements(
    bending: _BendingTerm,
    curvatures: Floats,
    corners: Indices,
    barycentrics: Points,
    data_weights: Floats,
    heights: Floats,
    vertex_errors: Floats,
) -> Floats:
    """Solve one weighted least-squares problem by Jacobi-preconditioned conjugate gradients."""
    row_offsets, column_indices, cotangents, scales, _ = bending
    vertex_count, sample_values, previous_norm = len(scales), data_weights * heights, np.inf
    displacements, direction, residual = (
        np.zeros(vertex_count),
        np.zeros(vertex_count),
        np.empty(vertex_count),
    )
    curvature_changes, product, scratch = (
        np.empty(vertex_count),
        np.empty(vertex_count),
        np.ones((2, vertex_count)),
    )
    preconditioner = _compute_preconditioner(bending, corners, barycentrics, data_weights)
    _compute_bending_gradient(bending, -curvatures, scratch, residual)
    _scatter_to_vertices(corners, barycentrics, sample_values, residual)
    for _ in range(MAX_SOLVER_ITERATIONS):
        residual_norm = jacobi_step_sum = 0.0  # the norm is squared and preconditioned
        for i in range(vertex_count):
            residual_norm += residual[i] ** 2 * preconditioner[i]
            jacobi_step_sum += abs(residual[i]) * preconditioner[i] / vertex_errors[i]
        if jacobi_step_sum <= SOLVER_TOLERANCE_IN_STANDARD_ERRORS * vertex_count:
            break
        for i in range(vertex_count):
            direction[i] = (
                residual[i] * preconditioner[i] + residual_norm / previous_norm * direction[i]
            )
        # `product` is the system matrix times `direction`: bending, data and damping, in turn.
        _apply_laplacian(
            row_offsets, column_indices, cotangents, scales, direction, curvature_changes
        )
        _compute_bending_gradient(bending, curvature_changes, scratch, product)
        for sample in range(len(data_weights)):
            sample_values[sample] = 0.0
            for corner in range(3):
                sample_values[sample] += (
                    data_weights[sample]
                    * barycentrics[sample, corner]
                    * direction[corners[sample, corner]]
                )
        _scatter_to_vertices(corners, barycentrics, sample_values, product)
        quadratic_form = 0.0
        for i in range(vertex_count):
            product[i] += DAMPING_WEIGHT * direction[i]
            quadratic_form += product[i] * direction[i]
        for i in range(vertex_count):
            displacements[i] += residual_norm / quadratic_form * direction[i]
            residual[i] -= residual_norm / quadratic_form * product[i]
        previous_norm = residual_norm
    return displacements
