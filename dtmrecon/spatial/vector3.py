"""Arithmetic on 3-vectors for kernels. Vectors are tuples, which compile to registers."""

from __future__ import annotations

import math
from typing import TypeAlias

from dtmrecon.core.arrays import Points
from dtmrecon.runtime.jit import kernel_helper

Vector: TypeAlias = tuple[float, float, float]


@kernel_helper
def get_vector(points: Points, index: int) -> Vector:
    return points[index, 0], points[index, 1], points[index, 2]


@kernel_helper
def set_vector(points: Points, index: int, a: Vector) -> None:
    points[index, 0], points[index, 1], points[index, 2] = a


@kernel_helper
def add_scaled(a: Vector, factor: float, b: Vector) -> Vector:
    """Return a + factor * b."""
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


@kernel_helper
def subtract_vectors(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@kernel_helper
def scale_vector(factor: float, a: Vector) -> Vector:
    return factor * a[0], factor * a[1], factor * a[2]


@kernel_helper
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@kernel_helper
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@kernel_helper
def normalize_vector(a: Vector) -> Vector:
    """Scale `a` to unit length. The zero vector gives +z."""
    squared_length = dot(a, a)
    return scale_vector(1 / math.sqrt(squared_length), a) if squared_length > 0 else (0.0, 0.0, 1.0)


@kernel_helper
def get_perpendicular(a: Vector) -> Vector:
    """Return a unit vector perpendicular to `a`."""
    return normalize_vector((-a[1], a[0], 0.0) if abs(a[0]) > abs(a[2]) else (0.0, -a[2], a[1]))
