"""Test solids as signed distance functions (SDFs), which are negative inside.

Each SDF takes arrays x, y and z that broadcast together, in millimeters. It approximates the true
distance near the surface and never greatly exceeds it, so it is suitable for sphere tracing.
"""

from functools import reduce

import numpy as np
from skimage.measure import marching_cubes

from dtmrecon import Mesh


def union_sdfs(*distances, fillet=0.0):
    """Compute the CSG union of SDF values, with concave edges filleted at radius `fillet`."""

    def blend_pair(a, b):
        blend_distance = np.hypot(np.maximum(fillet - a, 0), np.maximum(fillet - b, 0))
        return np.maximum(fillet, np.minimum(a, b)) - blend_distance

    return reduce(blend_pair, distances)


def intersect_sdfs(*distances, radius=1.0):
    """Compute the CSG intersection of SDF values, with convex edges rounded at `radius`."""
    return -union_sdfs(*(-distance for distance in distances), fillet=radius)


def evaluate_slab_sdf(coordinate, low, high):
    """Evaluate the SDF of the region low <= coordinate <= high."""
    return np.maximum(low - coordinate, coordinate - high)


def evaluate_bearing_housing_sdf(x, y, z):
    """Evaluate a pillow block of genus 5, with four bolt holes and a bore.

    Every wall and hole is at least 12 mm across.
    """
    x, y = np.abs(x), np.abs(y)
    shaft_distance, bolt_distance = np.hypot(x, z - 70), np.hypot(x - 68, y - 22)

    base = intersect_sdfs(
        intersect_sdfs(x - 90, y - 44, radius=20), evaluate_slab_sdf(z, 0, 16), radius=1.5
    )
    pads = intersect_sdfs(bolt_distance - 15, evaluate_slab_sdf(z, 8, 20))
    ring = intersect_sdfs(shaft_distance - 42, y - 27, radius=2)
    pedestal = intersect_sdfs(
        x - 34 - 0.15 * (70 - z), evaluate_slab_sdf(z, 8, 70), y - 19, radius=3
    )
    ribs = intersect_sdfs(
        (x - 36 + 0.7 * (z - 76)) / np.hypot(1, 0.7), evaluate_slab_sdf(z, 8, 76), y - 6, radius=2
    )
    grease_fitting = intersect_sdfs(
        intersect_sdfs(x * 0.866 + y * 0.5 - 10, y - 10), evaluate_slab_sdf(z, 98, 121)
    )
    body = union_sdfs(
        union_sdfs(base, pads, fillet=1),
        union_sdfs(ring, pedestal, ribs, grease_fitting, fillet=2),
        fillet=3,
    )

    seal_seats = intersect_sdfs(shaft_distance - 29, 21 - y, radius=0.5)
    return intersect_sdfs(body, -union_sdfs(shaft_distance - 24, seal_seats, bolt_distance - 7))


def evaluate_glider_sdf(x, y, z):
    """Evaluate a glider with a span of 200 mm, wings 2 mm thick and a tail 1.5 mm thick."""
    body = np.sqrt((x - np.clip(x, -60, 50)) ** 2 + y**2 + z**2) - 9
    wings = intersect_sdfs(np.abs(x - 15 + 0.1 * np.abs(y)) - 15, np.abs(y) - 100, radius=5)
    tail = intersect_sdfs(np.abs(x + 55) - 10, evaluate_slab_sdf(z, 0, 35), radius=4)
    wings, tail = np.maximum(wings, np.abs(z) - 1), np.maximum(tail, np.abs(y) - 0.75)
    return union_sdfs(body, wings, tail, fillet=2)


def evaluate_cup_sdf(x, y, z):
    """Evaluate a cup of genus 1, with a wall 5 mm thick and a mostly occluded interior."""
    radius = np.hypot(x, y)
    cavity = intersect_sdfs(radius - 35, -45 - z, radius=4)
    handle = np.hypot(np.hypot(x - 40, z) - 28, y) - 6
    body = union_sdfs(intersect_sdfs(radius - 40, np.abs(z) - 50, radius=4), handle, fillet=3)
    return intersect_sdfs(body, -cavity, radius=2)


def contour_sdf(sdf, low, high, spacing):
    """Extract the zero level set by marching cubes, in the box with corners `low` and `high`."""
    low = np.array(low) + 0.137  # the offset keeps grid nodes off axis-aligned faces
    ranges = zip(low, high, strict=True)
    axes = np.ix_(*(np.arange(*bounds, spacing, dtype=np.float32) for bounds in ranges))
    vertices, faces, *_ = marching_cubes(sdf(*axes), 0)
    return Mesh(low + spacing * vertices.astype(np.float64), faces)
