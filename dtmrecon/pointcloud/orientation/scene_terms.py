"""The evidence for the front of an open surface: support planes, gravity and convexity.

Each term is one vector per sample, of length at most 1, that points into free space. `normals` has
one unit vector per sample, of arbitrary sign unless stated otherwise.
"""

from __future__ import annotations

import numpy as np
from scipy.spatial import ConvexHull

from dtmrecon.core.arrays import Floats, Indices, Mask, Points, normalize_rows
from dtmrecon.pointcloud.orientation.line_of_sight import compute_view_cosines
from dtmrecon.pointcloud.quantization import WeightedPoints
from dtmrecon.pointcloud.samples import GAP_DISTANCE_IN_SPACINGS, MIN_PARALLEL_COSINE
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbor_graph import NeighborGraph
from dtmrecon.spatial.planes import compute_row_dots
from dtmrecon.spatial.random_variates import generate_uniform_variates

# A smaller plane is as often a flat part of an object as a floor or a wall.
MIN_PLANE_FRACTION = 0.07
# Fewer samples than this are no evidence: neither those on a plane, nor those that a view gains.
MIN_VOTE_FRACTION = 0.02
# Fewer samples span under 15 spacings, over which a curved surface passes for a plane.
MIN_PLANE_SAMPLE_COUNT = 200
# The flatness of walls and ground, as a fraction of the cloud's RMS radius.
PLANE_TOLERANCE = 0.01
# The RMS trend of the slope across a plane, beyond its scatter. A strip of a tube measures 0.1.
MAX_PLANE_BEND = 0.06
# The number of candidate viewpoints. Twice as many candidate planes rarely miss a plane.
CANDIDATE_COUNT = 64
# The fraction of a plane's evidence that comes from all other samples, as in an empty corner. The
# rest comes from those that stand on it, which the outside of a box lacks.
CORNER_FRACTION = 0.3
# Level ground slopes by at most 8°.
MIN_LEVEL_COSINE = 0.99


def compute_support_evidence(level: WeightedPoints, normals: Points) -> tuple[Points, Mask]:
    """Point each large plane toward the side on which the other samples lie.

    Returns
    -------
    evidence : shape (sample_count, 3)
    is_on_plane : shape (sample_count,)
    """
    points = level.points - level.points.mean(axis=0)
    radius = np.sqrt(points.var(axis=0).sum())
    tolerances = level.graph.spacings / 2 + PLANE_TOLERANCE * radius
    seeds = draw_samples(level, "planes", 2 * CANDIDATE_COUNT)
    heights = normals[seeds] @ points.T - compute_row_dots(normals[seeds], points[seeds])[:, None]
    is_member = (np.abs(heights) < tolerances) & (
        np.abs(normals[seeds] @ normals.T) > MIN_PARALLEL_COSINE
    )
    planes, is_on_plane = [], np.zeros(len(points), bool)
    min_count = max(MIN_PLANE_FRACTION * len(points), MIN_PLANE_SAMPLE_COUNT)
    while (counts := is_member.sum(axis=1)).max() > min_count:
        members = is_member[counts.argmax()].copy()
        is_member &= ~members
        if _is_flat(points[members], normals[members]):
            planes.append(members)
            is_on_plane |= members
    evidence = np.zeros_like(points)
    for members in planes:
        axes = np.linalg.eigh(np.cov(points[members].T))[1]
        coordinates = (points - points[members].mean(axis=0)) @ axes
        sides = np.sign(coordinates[:, 0]) * (np.abs(coordinates[:, 0]) > 2 * tolerances)
        edges = ConvexHull(coordinates[members, 1:], qhull_options="QJ").equations
        margins = coordinates[:, 1:] @ edges[:, :2].T + edges[:, 2]
        is_supported = ~is_on_plane & (margins.max(axis=1) < -2 * tolerances)
        evidence[members] = axes[:, 0] * (
            CORNER_FRACTION * _compute_majority(sides)
            + (1 - CORNER_FRACTION) * _compute_majority(sides * is_supported)
        )
    return evidence, is_on_plane


def compute_gravity_evidence(
    level: WeightedPoints, normals: Points, is_on_plane: Mask, up: Floats | None
) -> Points:
    """Point up at each sample that has no other beneath it: the ground or a roof, not a ceiling.

    If `up` is None it is +z, provided that a large plane or the mean of the surface is level.
    Otherwise the evidence is so weak that it only breaks ties.
    """
    is_level_plane = is_on_plane & (np.abs(normals[:, 2]) > MIN_LEVEL_COSINE)
    weight = 1.0
    if up is None:  # a plane may be level by chance, so a support plane takes precedence
        main_axis = np.linalg.eigh(normals.T @ normals)[1][:, 2]
        is_level = (
            is_level_plane.mean() > MIN_PLANE_FRACTION or abs(main_axis[2]) > MIN_LEVEL_COSINE
        )
        weight = 0.6 if is_level else 0.01
    up = np.array([0.0, 0, 1]) if up is None else up
    heights = level.points @ up
    tree = build_kdtree(level.points - np.outer(heights, up))
    clearances = heights.copy()
    clearances[tree.order] -= heights[tree.order][NeighborGraph(tree).neighbor_indices].min(axis=1)
    return weight * up * (clearances < GAP_DISTANCE_IN_SPACINGS * level.graph.spacings)[:, None]


def compute_convexity_evidence(level: WeightedPoints, normals: Points) -> Points:
    """Point away from the center of curvature: the curved things in a scene are mostly convex.

    The length saturates at a radius of curvature of about 15 spacings.
    """
    graph, points = level.graph, level.points - level.points[0]
    smoothed = [graph.smooth(column) for column in points.T]
    laplacians = np.column_stack([column - graph.smooth(column, 3) for column in smoothed])
    lengths = 10 * compute_row_dots(laplacians, normals) / graph.spacings
    return normals * np.clip(lengths, -1, 1)[:, None]


def find_hidden_samples(level: WeightedPoints, normals: Points, noise: Floats) -> Mask:
    """Mark the samples whose front, by the oriented `normals`, is visible from nowhere outside."""
    center = np.median(level.points, axis=0)
    radius = np.quantile(np.linalg.norm(level.points - center, axis=1), 0.9)
    offsets = 2 * radius * draw_directions(CANDIDATE_COUNT // 4)
    viewpoints = center + np.vstack([offsets, -offsets])
    return np.asarray(compute_view_cosines(level, normals, viewpoints, 3 * noise).max(axis=0) <= 0)


def _is_flat(points: Points, normals: Points) -> bool:
    """Test that a patch is no strip of a curved surface, across which the normal turns steadily."""
    axes = np.linalg.eigh(np.cov(points.T))[1]
    coordinates = (points - points.mean(axis=0)) @ axes[:, 1:]
    slopes = normals @ axes[:, 1:] * np.sign(normals @ axes[:, :1])
    trends = coordinates @ np.linalg.lstsq(coordinates, slopes)[0]
    excess = (trends**2).sum() - ((slopes - slopes.mean(axis=0) - trends) ** 2).sum() / 2
    return bool(excess < MAX_PLANE_BEND**2 * len(points))


def _compute_majority(votes: Floats) -> float:
    """Compute the mean of the nonzero votes of ±1, shrunk toward 0 if they are few."""
    return float(votes.mean() / (np.abs(votes).mean() + MIN_VOTE_FRACTION))


def draw_samples(level: WeightedPoints, stream_name: str, count: int) -> Indices:
    """Draw up to `count` distinct indices at random."""
    return np.argsort(generate_uniform_variates(level.ids, stream_name))[:count]


def draw_directions(count: int) -> Points:
    """Draw unit vectors at random, with a fixed seed."""
    return normalize_rows(np.random.default_rng(0).normal(size=(count, 3)))
