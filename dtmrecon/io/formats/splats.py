"""The attributes of 3D Gaussian splats, as columns of a point cloud file.

Layout
------
Each row is one Gaussian, centered at (x, y, z). Its other parameters are stored as the optimizer
holds them, before their activation functions:

    f_dc_0 ... f_dc_2     degree-0 spherical harmonic (SH) coefficients   color = ½ + Y₀ f_dc
    f_rest_*              higher-degree SH coefficients                   not decoded
    opacity               a logit                              α = 1 / (1 + exp(−opacity))
    scale_0 ... scale_2   logarithms                           σ = exp(scale)
    rot_0 ... rot_3       a quaternion (w, x, y, z), not necessarily of unit length

Y₀ = 1 / (2√π) is the SH basis function of degree 0, α is the opacity at the center, and σ is the
standard deviation along a principal axis. With R the quaternion's rotation matrix, the covariance
is R diag(σ)² Rᵀ.

References
----------
Kerbl, Kopanas, Leimkühler and Drettakis, "3D Gaussian Splatting for Real-Time Radiance Field
Rendering", 2023.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtmrecon.core.arrays import Colors, Floats, Mask

SH_DC_COLUMNS = ("f_dc_0", "f_dc_1", "f_dc_2")
OPACITY_COLUMN = "opacity"
SCALE_COLUMNS = ("scale_0", "scale_1", "scale_2")
ROTATION_COLUMNS = ("rot_0", "rot_1", "rot_2", "rot_3")
SH_DC_BASIS = 0.5 / np.sqrt(np.pi)  # Y₀
# The bound on |log σ| of a splat's longest axis. No valid splat is e³⁰ times larger or smaller
# than the file's unit.
MAX_LOG_SCALE = 30.0

ColumnMapping = Mapping[str, NDArray[Any]]


def has_splat_columns(columns: ColumnMapping) -> bool:
    """Test for the opacity and the SH colors. A column `opacity` alone may mean anything."""
    return _has_numeric_columns(columns, (*SH_DC_COLUMNS, OPACITY_COLUMN))


def has_covariance_columns(columns: ColumnMapping) -> bool:
    """Test whether the rows are splats that also have scales and rotations."""
    return has_splat_columns(columns) and _has_numeric_columns(
        columns, SCALE_COLUMNS + ROTATION_COLUMNS
    )


def decode_opacities(columns: ColumnMapping) -> Floats:
    """Decode α in [0, 1], shape (splat_count,). Infinite logits give exactly 0 and 1."""
    with np.errstate(over="ignore", invalid="ignore"):
        return 1 / (1 + np.exp(-columns[OPACITY_COLUMN].astype(np.float64)))


def decode_base_colors(columns: ColumnMapping) -> Colors:
    """Decode the 8-bit color averaged over all view directions, shape (splat_count, 3)."""
    with np.errstate(invalid="ignore"):
        colors = 0.5 + SH_DC_BASIS * np.nan_to_num(_stack_columns(columns, SH_DC_COLUMNS))
    return np.rint(255 * colors.clip(0, 1)).astype(np.uint8)


def decode_standard_deviations(columns: ColumnMapping) -> Floats:
    """Decode σ along each principal axis, in the file's unit, shape (splat_count, 3)."""
    return np.exp(_stack_columns(columns, SCALE_COLUMNS))


def decode_principal_axes(columns: ColumnMapping) -> Floats:
    """Decode the principal axes, shape (splat_count, 3, 3). Row k is the unit vector of σ[k]."""
    from scipy.spatial.transform import Rotation

    xyzw_quaternions = _stack_columns(columns, ROTATION_COLUMNS[1:] + ROTATION_COLUMNS[:1])
    return Rotation.from_quat(xyzw_quaternions).as_matrix().transpose(0, 2, 1)


def are_covariances_valid(columns: ColumnMapping) -> Mask:
    """Test each splat for a plausible scale and a finite, nonzero quaternion.

    Training leaves a few splats that fail this test.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        quaternion_norms = np.linalg.norm(_stack_columns(columns, ROTATION_COLUMNS), axis=1)
        has_valid_scale = np.abs(_stack_columns(columns, SCALE_COLUMNS).max(axis=1)) < MAX_LOG_SCALE
        return has_valid_scale & (quaternion_norms > 0) & (quaternion_norms < np.inf)


def _stack_columns(columns: ColumnMapping, names: Sequence[str]) -> Floats:
    return np.column_stack([columns[name] for name in names]).astype(np.float64)


def _has_numeric_columns(columns: ColumnMapping, names: Sequence[str]) -> bool:
    return all(
        name in columns and columns[name].ndim == 1 and columns[name].dtype.kind in "iuf"
        for name in names
    )
