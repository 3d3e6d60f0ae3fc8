"""Kernels that fit one polynomial patch to a neighborhood, and compute its vote on each sample.

A patch has a local frame (x, y, z), with z along the normal of its center and its radius as the
unit of length. It is the surface

    z − g z² = P(x, y)

where P is a quadratic or cubic polynomial. The coefficient g is half the largest principal
curvature, with the sign that makes spheres and cylinders exact. P is fitted by iteratively
reweighted least squares with Tukey's biweight. The patch then votes to project each sample onto
itself, with the weight

    w = t (σ² / (v + b²))²

where t is the sample's robust weight, σ² the variance of one point, v the variance of the fit and
b² its estimated squared bias.
"""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.vector3 import (
    Vector,
    add_scaled,
    cross,
    dot,
    get_perpendicular,
    get_vector,
    normalize_vector,
    scale_vector,
    subtract_vectors,
)

# First columns of the fields of the sample table: the measured position, the current estimate, its
# normal, the weight of the sample's points, and the variances of one point and of the estimate.
MEASURED, ESTIMATE, NORMAL = 0, 3, 6
POINT_WEIGHT, NOISE_VARIANCE, ESTIMATE_VARIANCE, SAMPLE_COLUMN_COUNT = 9, 10, 11, 12
# First columns of the fields of a vote: its weight w; w times the variance, the shift and the
# normal; and the sample's window weight and robust weight in the patch.
VOTE_WEIGHT, VOTE_VARIANCE, VOTE_SHIFT, VOTE_NORMAL = 0, 1, 2, 5
VOTE_WINDOW, VOTE_ROBUST_WEIGHT, VOTE_COLUMN_COUNT = 8, 9, 10

# Rows of a patch's scratch table, which has one column per sample. The monomials of P come first,
# evaluated at the estimates: 1, x, y, x², xy, y², x³, x²y, xy², y³.
ONE, X, Y, QUADRATIC_TERM_COUNT, CUBIC_TERM_COUNT = 0, 1, 2, 6, 10
# z of the estimate; z − g z² at the measurement (the regression target) and at the estimate; the
# estimate's normal; the weight of the sample's points; and the estimate's variance.
Z, TARGET, WARPED_Z, NX, NY, NZ, POINT_WEIGHTS, VARIANCES = range(
    CUBIC_TERM_COUNT, CUBIC_TERM_COUNT + 8
)
# Window, robust and total weights; a temporary; the estimate's signed distance from the patch; and
# the patch's unit normal.
WINDOW, ROBUST_WEIGHTS, WEIGHTS, PRODUCT, RESIDUAL, GX, GY, GZ, SCRATCH_ROW_COUNT = range(
    CUBIC_TERM_COUNT + 8, CUBIC_TERM_COUNT + 17
)

REWEIGHTING_ITERATION_COUNT = 2
# Length over width of the second window, a strip along the direction of least curvature.
STRIP_ASPECT_RATIO = 3.0
# A sample whose normal has a smaller cosine with z does not constrain the patch's height.
MIN_AXIS_COSINE = 0.3
# The samples of one scan line do not determine the slope across it. That slope is shrunk toward 0
# if their variance across the line is below this, a twentieth of that of a full patch.
MIN_SQUARED_WIDTH = 0.01
# A degree of P is dropped if its energy is below this multiple of the energy expected from noise.
SHRINKAGE_THRESHOLD = 1.5
# The robust weight is zero beyond this residual, and below this cosine between the normals of the
# sample and the patch.
TUKEY_CUTOFF_IN_SIGMAS = 5.0
MIN_NORMAL_COSINE = 1 / 3
# The fraction of a patch's residual variance that counts as noise. The rest may come from a second
# surface.
RESIDUAL_NOISE_FRACTION = 0.7
# By chance alone, the mean squared residual reaches this multiple of the estimates' variance.
VARIANCE_TOLERANCE = 1.3
# The fraction of the excess over that level that counts as the squared bias of the patch.
BIAS_FRACTION = 0.7
# Standard deviation over mean absolute deviation, for a Gaussian.
MEAN_ABSOLUTE_TO_SIGMA = math.sqrt(math.pi / 2)


@kernel
def compute_patch_votes(
    samples: Floats,
    center_indices: Indices,
    axes: Points,
    neighbor_indices: Indices,
    term_count: int,
    window_count: int,
    votes: Floats,
    statistics: Floats,
) -> None:
    """Fit a patch around each center, and compute its votes on its samples.

    Parameters
    ----------
    samples : shape (sample_count, SAMPLE_COLUMN_COUNT)
    center_indices : shape (patch_count,), rows of `samples`
    axes : shape (patch_count, 3), the unit z axis of each patch
    neighbor_indices : shape (patch_count, patch_size), rows of `samples`, with the farthest first
    term_count : `QUADRATIC_TERM_COUNT` or `CUBIC_TERM_COUNT`
    window_count : 1 for a round window; 2 to add a strip where the round window is biased
    votes : output, shape (patch_count, VOTE_COLUMN_COUNT, patch_size)
    statistics : output, shape (patch_count, 2)
        The robust standard deviation of the estimates about each patch, and the patch's radius.
    """
    scratch, system = (
        np.empty((SCRATCH_ROW_COUNT, neighbor_indices.shape[1])),
        np.empty((CUBIC_TERM_COUNT + 1, CUBIC_TERM_COUNT)),
    )
    for patch in range(len(center_indices)):
        w = get_vector(axes, patch)
        u = get_perpendicular(w)
        radius = _gather_samples(
            samples, center_indices[patch], neighbor_indices[patch], u, cross(w, u), w, scratch
        )
        noise_variance = samples[center_indices[patch], NOISE_VARIANCE] / radius**2 + 1e-12
        cosine, sine, g = _align_with_principal_directions(scratch)
        u = add_scaled(scale_vector(cosine, u), sine, cross(w, u))
        _fill_design_matrix(scratch, g, term_count)
        for window in range(window_count):
            _initialize_weights(scratch, STRIP_ASPECT_RATIO if window else 1.0)
            for _ in range(REWEIGHTING_ITERATION_COUNT):
                variance = _solve_least_squares(scratch, term_count, noise_variance, system)
                _evaluate_patch(scratch, system[CUBIC_TERM_COUNT], g)
                statistics[patch, 0], statistics[patch, 1] = (
                    radius * _update_robust_weights(scratch, noise_variance),
                    radius,
                )
            squared_bias = _estimate_squared_bias(scratch, variance)
            patch_weight = (noise_variance / (variance + squared_bias)) ** 2
            _add_window_votes(
                scratch,
                variance,
                patch_weight,
                radius,
                u,
                cross(w, u),
                w,
                votes[patch],
                window == 0,
            )
            if (
                squared_bias < variance
            ):  # a strip has fewer samples, so its weight would be negligible
                break


@kernel
def accumulate_votes(votes: Floats, neighbor_indices: Indices, vote_sums: Floats) -> None:
    """Add each vote to its sample's row of `vote_sums`, shape (sample_count, VOTE_COLUMN_COUNT)."""
    for patch in range(len(neighbor_indices)):
        for neighbor in range(neighbor_indices.shape[1]):
            sums = vote_sums[neighbor_indices[patch, neighbor]]
            for column in range(VOTE_COLUMN_COUNT):
                sums[column] += votes[patch, column, neighbor]


@kernel
def apply_votes(vote_sums: Floats, vote_scale: float, weights: Floats, samples: Floats) -> None:
    """Blend `vote_scale` times the votes into the estimates in `samples`, in place.

    `weights` holds the accumulated weight of each estimate, and is updated. The weight, variance
    and shift in `vote_sums` are reset for the next level; the other columns keep accumulating.
    """
    for index in range(len(samples)):
        sums, sample = vote_sums[index], samples[index]
        previous_weight = weights[index]
        weights[index] += vote_scale * sums[VOTE_WEIGHT]
        sample[ESTIMATE_VARIANCE] = (
            previous_weight * sample[ESTIMATE_VARIANCE] + vote_scale * sums[VOTE_VARIANCE]
        ) / weights[index]
        normal = normalize_vector(_get_table_vector(vote_sums, index, VOTE_NORMAL))
        for axis in range(3):
            sample[ESTIMATE + axis] += vote_scale * sums[VOTE_SHIFT + axis] / weights[index]
            sample[NORMAL + axis] = normal[axis]
        for column in range(VOTE_NORMAL):
            sums[column] = 0.0


@kernel_helper
def _get_table_vector(table: Floats, index: int, column: int) -> Vector:
    return table[index, column], table[index, column + 1], table[index, column + 2]


@kernel_helper
def _gather_samples(
    samples: Floats,
    center_index: int,
    indices: Indices,
    u: Vector,
    v: Vector,
    w: Vector,
    scratch: Floats,
) -> float:
    """Transform the samples into the patch frame (u, v, w), and return the patch's radius.

    The row `TARGET` receives the height of each measurement above its estimate.
    """
    origin = _get_table_vector(samples, center_index, ESTIMATE)
    farthest = subtract_vectors(_get_table_vector(samples, indices[0], ESTIMATE), origin)
    radius = math.sqrt(dot(farthest, farthest))
    for sample in indices:  # the estimates have moved since the tree was built
        p = subtract_vectors(_get_table_vector(samples, sample, ESTIMATE), origin)
        radius = max(radius, abs(p[0]), abs(p[1]), abs(p[2]))
    radius += 1e-100
    scale = 1 / radius
    for i in range(len(indices)):
        sample = indices[i]
        p = scale_vector(
            scale, subtract_vectors(_get_table_vector(samples, sample, MEASURED), origin)
        )
        q = scale_vector(
            scale, subtract_vectors(_get_table_vector(samples, sample, ESTIMATE), origin)
        )
        n = _get_table_vector(samples, sample, NORMAL)
        scratch[X, i], scratch[Y, i], scratch[Z, i] = dot(q, u), dot(q, v), dot(q, w)
        scratch[NX, i], scratch[NY, i], scratch[NZ, i] = dot(n, u), dot(n, v), dot(n, w)
        scratch[TARGET, i] = dot(subtract_vectors(p, q), n)
        scratch[POINT_WEIGHTS, i] = samples[sample, POINT_WEIGHT]
        scratch[VARIANCES, i] = samples[sample, ESTIMATE_VARIANCE] * scale * scale
    return radius


@kernel_helper
def _align_with_principal_directions(scratch: Floats) -> tuple[float, float, float]:
    """Rotate x onto the direction of least curvature. Return the angle's cosine and sine, and g."""
    x, y, nx, ny, nz = scratch[X], scratch[Y], scratch[NX], scratch[NY], scratch[NZ]
    xx = xy = yy = ax = ay = bx = by = 1e-12
    for i in range(len(x)):
        weight = max(nz[i] - MIN_AXIS_COSINE, 0.0)
        xx, xy, yy = xx + weight * x[i] * x[i], xy + weight * x[i] * y[i], yy + weight * y[i] * y[i]
        ax, ay = ax + weight * nx[i] * x[i], ay + weight * nx[i] * y[i]
        bx, by = bx + weight * ny[i] * x[i], by + weight * ny[i] * y[i]
    ridge = 1e-3 * (xx + yy)
    xx, yy = xx + ridge, yy + ridge
    inverse_determinant = 1 / (xx * yy - xy * xy)
    # The shape operator [[a, b], [b, c]], by regression of the normals on the positions.
    a, c = (ax * yy - ay * xy) * inverse_determinant, (by * xx - bx * xy) * inverse_determinant
    b = 0.5 * (ay * xx - ax * xy + bx * yy - by * xy) * inverse_determinant
    sign = 1.0 if a + c > 0 else -1.0
    angle = 0.5 * math.atan2(-2 * b * sign, (c - a) * sign)
    cosine, sine = math.cos(angle), math.sin(angle)
    _rotate_coordinates(x, y, cosine, sine)
    _rotate_coordinates(nx, ny, cosine, sine)
    max_curvature = 0.5 * (a + c) + sign * math.sqrt(0.25 * (a - c) ** 2 + b * b)
    return cosine, sine, -0.5 * max_curvature


@kernel_helper
def _rotate_coordinates(x: Floats, y: Floats, cosine: float, sine: float) -> None:
    for i in range(len(x)):
        x[i], y[i] = cosine * x[i] + sine * y[i], cosine * y[i] - sine * x[i]


@kernel_helper
def _fill_design_matrix(scratch: Floats, g: float, term_count: int) -> None:
    """Fill the monomial rows, and convert `TARGET` to z − g z², linearized at each estimate."""
    z, nz, warped_z, targets, ones = (
        scratch[Z],
        scratch[NZ],
        scratch[WARPED_Z],
        scratch[TARGET],
        scratch[ONE],
    )
    for i in range(len(z)):
        ones[i] = 1.0
        warped_z[i] = z[i] - g * z[i] * z[i]
    for i in range(len(z)):
        targets[i] = warped_z[i] + targets[i] * (1 - 2 * g * z[i]) / max(nz[i], MIN_AXIS_COSINE)
    for term in range(3, term_count):
        # Each monomial is x times one of the next lower degree, except the pure power of y.
        degree = 2 if term < QUADRATIC_TERM_COUNT else 3
        is_y_power = term == QUADRATIC_TERM_COUNT - 1 or term == CUBIC_TERM_COUNT - 1
        _multiply_rows(
            scratch[Y if is_y_power else X], scratch[term - degree - is_y_power], scratch[term]
        )


@kernel_helper
def _multiply_rows(a: Floats, b: Floats, product: Floats) -> None:
    for i in range(len(a)):
        product[i] = a[i] * b[i]


@kernel_helper
def _sum_products(a: Floats, b: Floats) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@kernel_helper
def _initialize_weights(scratch: Floats, aspect_ratio: float) -> None:
    """Set a window that is narrower by `aspect_ratio` across x, and the initial robust weights."""
    x, y, z, nz, window, robust_weights = (
        scratch[X],
        scratch[Y],
        scratch[Z],
        scratch[NZ],
        scratch[WINDOW],
        scratch[ROBUST_WEIGHTS],
    )
    for i in range(len(x)):
        squared_radius = x[i] * x[i] + aspect_ratio**2 * (y[i] * y[i] + z[i] * z[i])
        # The factor 0.9 leaves the farthest sample of a round window a small positive weight.
        window[i] = max(1 - 0.9 * squared_radius * squared_radius, 0.0)
    for i in range(len(x)):
        robust_weights[i] = window[i] * max(nz[i], 0.0) ** 2


@kernel_helper
def _solve_least_squares(
    scratch: Floats, term_count: int, noise_variance: float, system: Floats
) -> float:
    """Fit P by weighted least squares, and return the variance of the fit at a point.

    The Cholesky factorization orthonormalizes the monomials, so that the coefficients of each
    degree can be shrunk according to their energy relative to the noise. `system` receives the
    factor, with reciprocals on its diagonal, and the coefficients in its last row.
    """
    weights, solution = scratch[WEIGHTS], system[CUBIC_TERM_COUNT]
    _multiply_rows(scratch[ROBUST_WEIGHTS], scratch[POINT_WEIGHTS], weights)
    total_weight = _sum_products(weights, scratch[ONE]) + 1e-12
    # Factor the normal equations row by row, with forward substitution.
    for i in range(term_count):
        _multiply_rows(weights, scratch[i], scratch[PRODUCT])
        right_hand_side = _sum_products(scratch[PRODUCT], scratch[TARGET])
        for j in range(i + 1):
            entry = _sum_products(scratch[PRODUCT], scratch[j])
            for k in range(j):
                entry -= system[i, k] * system[j, k]
            if j < i:
                system[i, j] = entry * system[j, j]
                right_hand_side -= system[i, j] * solution[j]
            else:
                min_pivot = MIN_SQUARED_WIDTH * total_weight if i <= Y else 0.0
                system[i, i] = 1 / math.sqrt(max(entry, min_pivot) + 1e-7 * total_weight)
        solution[i] = right_hand_side * system[i, i]
    # Shrink the quadratic and the cubic coefficients.
    coefficient_variance = (
        noise_variance * _sum_products(weights, scratch[ROBUST_WEIGHTS]) / total_weight
    )
    degrees_of_freedom = 3.0
    for degree in range(2, 3 if term_count == QUADRATIC_TERM_COUNT else 4):
        first_term, energy = degree * (degree + 1) // 2, 1e-300
        for i in range(first_term, first_term + degree + 1):
            energy += solution[i] ** 2
        shrinkage = max(1 - SHRINKAGE_THRESHOLD * (degree + 1) * coefficient_variance / energy, 0.0)
        degrees_of_freedom += shrinkage * (degree + 1)
        for i in range(first_term, first_term + degree + 1):
            solution[i] *= shrinkage
    # Back substitution.
    for i in range(term_count - 1, -1, -1):
        for j in range(i + 1, term_count):
            solution[i] -= system[j, i] * solution[j]
        solution[i] *= system[i, i]
    for i in range(term_count, CUBIC_TERM_COUNT):
        solution[i] = 0.0
    max_variance = 10 * noise_variance  # gives a patch without inliers a negligible weight
    return (
        min(coefficient_variance * degrees_of_freedom / total_weight, max_variance)
        if total_weight > 1
        else max_variance
    )


@kernel_helper
def _evaluate_patch(scratch: Floats, c: Floats, g: float) -> None:
    """Compute each estimate's first-order distance from the patch, and the patch's normal there.

    `c` holds the coefficients of P.
    """
    x, y, z, warped_z, residuals = (
        scratch[X],
        scratch[Y],
        scratch[Z],
        scratch[WARPED_Z],
        scratch[RESIDUAL],
    )
    gx, gy, gz = scratch[GX], scratch[GY], scratch[GZ]
    c0, c1, c2, c3, c4 = c[0], c[1], c[2], c[3], c[4]
    c5, c6, c7, c8, c9 = c[5], c[6], c[7], c[8], c[9]
    for i in range(len(x)):
        a, b = x[i], y[i]
        x_factor = c1 + a * (c3 + a * c6 + b * c7) + b * (c4 + b * c8)
        residuals[i] = warped_z[i] - (c0 + a * x_factor + b * (c2 + b * (c5 + b * c9)))
        gx[i] = -(c1 + a * (2 * c3 + 3 * c6 * a + 2 * c7 * b) + b * (c4 + c8 * b))
        gy[i] = -(c2 + b * (2 * c5 + 3 * c9 * b + 2 * c8 * a) + a * (c4 + c7 * a))
    for i in range(len(x)):
        z_derivative = 1 - 2 * g * z[i]
        scale = 1 / math.sqrt(gx[i] * gx[i] + gy[i] * gy[i] + z_derivative * z_derivative + 1e-30)
        gx[i], gy[i], gz[i], residuals[i] = (
            gx[i] * scale,
            gy[i] * scale,
            z_derivative * scale,
            residuals[i] * scale,
        )


@kernel_helper
def _update_robust_weights(scratch: Floats, noise_variance: float) -> float:
    """Reweight by Tukey's biweight and by normal agreement; return the robust residual σ."""
    residuals, robust_weights, window = scratch[RESIDUAL], scratch[ROBUST_WEIGHTS], scratch[WINDOW]
    residual_sum, total_weight = 0.0, 1e-12
    for i in range(len(residuals)):
        residual_sum += robust_weights[i] * abs(residuals[i])
        total_weight += robust_weights[i]
    sigma = MEAN_ABSOLUTE_TO_SIGMA * residual_sum / total_weight
    inverse_squared_cutoff = 1 / (
        TUKEY_CUTOFF_IN_SIGMAS**2 * max(RESIDUAL_NOISE_FRACTION * sigma * sigma, noise_variance)
    )
    for i in range(len(residuals)):
        robust_weights[i] = (
            window[i] * max(1 - inverse_squared_cutoff * residuals[i] * residuals[i], 0.0) ** 2
        )
    gx, gy, gz, nx, ny, nz = (
        scratch[GX],
        scratch[GY],
        scratch[GZ],
        scratch[NX],
        scratch[NY],
        scratch[NZ],
    )
    for i in range(len(residuals)):
        cosine = gx[i] * nx[i] + gy[i] * ny[i] + gz[i] * nz[i]
        robust_weights[i] *= max((cosine - MIN_NORMAL_COSINE) / (1 - MIN_NORMAL_COSINE), 0.0) ** 2
    return sigma


@kernel_helper
def _estimate_squared_bias(scratch: Floats, variance: float) -> float:
    """Estimate b² from the excess of the mean squared residual over its level without bias."""
    robust_weights, residuals = scratch[ROBUST_WEIGHTS], scratch[RESIDUAL]
    total_weight = _sum_products(robust_weights, scratch[ONE]) + 1e-12
    _multiply_rows(robust_weights, residuals, scratch[PRODUCT])
    observed = _sum_products(scratch[PRODUCT], residuals) / total_weight
    expected = max(
        VARIANCE_TOLERANCE * _sum_products(robust_weights, scratch[VARIANCES]) / total_weight
        - variance,
        0.0,
    )
    return BIAS_FRACTION * max(observed - expected, 0.0)


@kernel_helper
def _add_window_votes(
    scratch: Floats,
    variance: float,
    patch_weight: float,
    radius: float,
    u: Vector,
    v: Vector,
    w: Vector,
    votes: Floats,
    is_first_window: bool,
) -> None:
    """Add one window's votes to `votes`, in world coordinates. The first window clears them."""
    robust_weights, residuals, gx, gy, gz = (
        scratch[ROBUST_WEIGHTS],
        scratch[RESIDUAL],
        scratch[GX],
        scratch[GY],
        scratch[GZ],
    )
    for column in range(VOTE_COLUMN_COUNT if is_first_window else 0):
        values = votes[column]
        for i in range(len(robust_weights)):
            values[i] = 0.0
    weight_sums, variance_sums, weights = votes[VOTE_WEIGHT], votes[VOTE_VARIANCE], scratch[WEIGHTS]
    for i in range(len(robust_weights)):
        weights[i] = patch_weight * robust_weights[i]
        weight_sums[i] += weights[i]
        variance_sums[i] += weights[i] * variance * radius * radius
    window_sums, robust_weight_sums, window = (
        votes[VOTE_WINDOW],
        votes[VOTE_ROBUST_WEIGHT],
        scratch[WINDOW],
    )
    nz = scratch[NZ]
    for i in range(len(robust_weights)):
        # A patch on the other side of a wall is no evidence against a sample.
        window_sums[i] += window[i] * min(1 + nz[i], 1.0)
        robust_weight_sums[i] += robust_weights[i]
    for axis in range(3):
        shift_sums, normal_sums, a, b, c = (
            votes[VOTE_SHIFT + axis],
            votes[VOTE_NORMAL + axis],
            u[axis],
            v[axis],
            w[axis],
        )
        for i in range(len(robust_weights)):
            weighted_normal = weights[i] * (a * gx[i] + b * gy[i] + c * gz[i])
            normal_sums[i] += weighted_normal
            shift_sums[i] -= weighted_normal * residuals[i] * radius
