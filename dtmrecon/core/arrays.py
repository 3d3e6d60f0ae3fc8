"""Array type aliases, validation of coordinate arrays, and row-wise vector operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dtmrecon.core.errors import InputError
from dtmrecon.core.interop import extract_coordinates

# NumPy's stubs lose the element type in many operations, so Floats leaves it unspecified.
Floats: TypeAlias = NDArray[Any]
Points: TypeAlias = NDArray[np.float64]  # shape (point_count, dimension)
Indices: TypeAlias = NDArray[np.integer[Any]]
Mask: TypeAlias = NDArray[np.bool_]
Colors: TypeAlias = NDArray[np.uint8]  # shape (point_count, 3): red, green, blue

# Keeps sums of squared distances over many points far from float64 overflow.
MAX_COORDINATE = 1e100


def as_points(
    values: ArrayLike,
    name: str = "points",
    *,
    reduce_to_extremes: Callable[[Points], Points] = np.asarray,
) -> Points:
    """Convert `values` to a contiguous float64 array of finite coordinates.

    Parameters
    ----------
    values : an array, or a cloud, mesh or data frame of any supported library
    name : how error messages refer to `values`
    reduce_to_extremes : maps the points to fewer points with the same minimum and maximum,
        on which the range check then runs

    Returns
    -------
    points : shape (point_count, dimension)
    """
    values = extract_coordinates(values)
    try:
        points = np.ascontiguousarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers with shape (n, dim)") from error
    if points.ndim != 2 or points.shape[1] == 0:
        raise InputError(f"{name} must have shape (n, dim), not {points.shape}")
    extremes = reduce_to_extremes(points)
    if points.size and not -MAX_COORDINATE < extremes.min() <= extremes.max() < MAX_COORDINATE:
        raise InputError(
            f"{name} must be finite and below {MAX_COORDINATE:g}; drop the rows that are not"
        )
    return points


def compute_box_distances(points: Points, box: Floats) -> Floats:
    """Compute each point's Chebyshev distance to an axis-aligned box; 0 inside it.

    Parameters
    ----------
    points : shape (point_count, dimension)
    box : shape (2, dimension), the lower and the upper corner
    """
    distances = np.zeros(len(points))
    for column, low, high in zip(points.T, *box, strict=True):
        np.maximum(distances, np.maximum(low - column, column - high), out=distances)
    return distances


def normalize_rows(vectors: Floats) -> Floats:
    """Scale each row to unit length. A row of zero or non-finite length becomes zero."""
    lengths = np.sqrt(np.einsum("nx,nx->n", vectors, vectors))
    is_degenerate = ~((lengths > 0) & (lengths < np.inf))
    lengths[is_degenerate] = 1
    unit_vectors = vectors / lengths[:, None]
    unit_vectors[is_degenerate] = 0
    return unit_vectors
