"""Interpolation of a sparse surface next to a far denser one.

Every local estimate uses the k nearest points. Where a sparse floor meets a dense wall, all of
those lie on the wall, and the floor would be lost. If the sparse points form a plane on their own,
points are added in that plane. Each round surrounds the points near the dense surface with six new
ones and then halves the step, so the spacing shrinks in proportion to the distance from it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points, normalize_rows
from dtmrecon.pointcloud.outliers.artifacts import MAX_SPARSE_POINT_COUNT
from dtmrecon.pointcloud.quantization import assign_poisson_disk_seeds
from dtmrecon.pointcloud.valleys import DTM_NEIGHBOR_COUNT, GENERIC_DIRECTION, are_flat
from dtmrecon.spatial.kdtree import KDTree, build_kdtree, prune_kdtree
from dtmrecon.spatial.neighbors import find_nearest_point, find_neighbors, map_neighbors
from dtmrecon.spatial.planes import LocalPlanes, fit_planes
from dtmrecon.spatial.point_ids import POINT_ID_COUNT

# A point is sparse if its neighborhood is this many times as wide as that of one of its neighbors.
# At 4, a floor keeps gaps beside a wall whose spacing is a fifth of its own.
MIN_SPACING_RATIO = 3.0
# A new point keeps this distance from all others, so that they are about one step apart.
MIN_SEPARATION_IN_STEPS = 0.6
# Of the points on a sparse plane, this fraction have only neighbors on it. At 0.1, strays pass.
MIN_UNDISTURBED_FRACTION = 0.25


class _PlanePoints(NamedTuple):
    """Measured or new points on sparse planes, with one row each."""

    parent_indices: Indices  # the measured point from which the point descends
    offsets: Indices  # tell the descendants of one parent apart: one digit in base 7 per round
    points: Points
    normals: Points
    steps: Floats  # distance to the points that the next round adds

    def select(self, selection: Mask | Indices) -> _PlanePoints:
        return _PlanePoints._make(column[selection] for column in self)


def grade_density(tree: KDTree, ids: Indices) -> tuple[Indices, Indices, Points]:
    """Interpolate the sparse planes in `tree` next to dense surfaces. `ids` seed the thinning.

    The result has the form of that of `interpolate_profiles`.
    """
    blocks = map_neighbors(
        lambda _, neighbors: (neighbors.indices, np.sqrt(neighbors.squared_distances[:, 0])),
        tree, tree.points, DTM_NEIGHBOR_COUNT,
    )  # fmt: skip
    radii = np.concatenate([block_radii for _, block_radii in blocks])
    min_radii = np.concatenate([radii[indices].min(axis=1) for indices, _ in blocks])
    active = _fit_sparse_planes(tree, radii, np.flatnonzero(radii > MIN_SPACING_RATIO * min_radii))
    groups = [active.select(np.empty(0, int))]
    while len(active.points):
        groups.append(_generate_children(active, tree, ids))
        active = _PlanePoints._make(map(np.concatenate, zip(active, groups[-1], strict=True)))
        # The next round covers the points whose neighbors would still be on the dense surface.
        neighbor_indices, squared_distances = find_neighbors(
            tree, active.points, DTM_NEIGHBOR_COUNT
        )
        should_refine = (squared_distances[:, 0] < (3 * active.steps) ** 2) & (
            np.median(radii[neighbor_indices], axis=1) < active.steps
        )
        offsets = 7 * (1 + active.offsets % 7**5)  # bounded, so that the ids do not overflow
        active = active._replace(offsets=offsets, steps=active.steps / 2)
        active = active.select(should_refine)
    parent_indices, offsets, points, *_ = map(np.concatenate, zip(*groups, strict=True))
    return parent_indices, offsets, points


def _fit_sparse_planes(tree: KDTree, radii: Floats, indices: Indices) -> _PlanePoints:
    """Select the points in `indices` that form a plane with others of about their own spacing."""
    normals, steps = np.zeros((len(indices), 3)), np.zeros(len(indices))
    octaves = np.floor(np.log2(radii[indices] / np.ptp(tree.boxes[0], axis=0).max()))
    for octave in np.unique(octaves):
        rows = np.flatnonzero(octaves == octave)
        is_sparse = radii >= radii[indices[rows]].max() / 2.5
        if is_sparse.sum() < 2 * DTM_NEIGHBOR_COUNT:
            break
        level, level_indices = prune_kdtree(tree, is_sparse)
        neighbors = find_neighbors(level, tree.points[indices[rows]], 2 * DTM_NEIGHBOR_COUNT)
        planes = fit_planes(level.points, neighbors.indices)
        # The standard deviations of 16 points on a plane are 1.1 spacings.
        spacings = np.sqrt(planes.standard_deviations[:, 1:].prod(axis=1)) / 1.1
        # A few scattered points are no surface, as in the test for sparse components.
        sparser_counts = len(level_indices) - np.searchsorted(
            np.sort(radii[level_indices]), spacings
        )
        is_candidate = are_flat(planes) & (sparser_counts > MAX_SPARSE_POINT_COUNT)
        is_candidate &= _is_disturbed(tree, radii, indices[rows], planes)
        is_candidate[is_candidate] = _is_surface(
            tree, level_indices[neighbors.indices[is_candidate]], spacings[is_candidate]
        )
        normals[rows], steps[rows] = planes.normals, spacings * is_candidate
    offsets = np.full(len(indices), 7 * 7)  # beyond those of interpolated scan lines
    return _PlanePoints(indices, offsets, tree.points[indices], normals, steps).select(steps > 0)


def _is_disturbed(tree: KDTree, radii: Floats, indices: Indices, planes: LocalPlanes) -> Mask:
    """Test whether the dense neighbors leave the plane of each point. If not, they do no harm."""
    neighbor_indices = find_neighbors(tree, tree.points[indices], 2 * DTM_NEIGHBOR_COUNT).indices
    offsets = tree.points[neighbor_indices] - planes.centers[:, None]
    heights = np.abs(np.einsum("qkx,qx->qk", offsets, planes.normals)).max(axis=1)
    tolerances = 3 * planes.standard_deviations[:, 0] + radii[neighbor_indices].min(axis=1) / 4
    return np.asarray(heights > tolerances)


def _is_surface(tree: KDTree, member_indices: Indices, spacings: Floats) -> Mask:
    """Test whether each row of coplanar points belongs to a surface of that spacing.

    Strays and the fringes of denser surfaces can be coplanar too, but not with their own neighbors.
    """
    neighbors = find_neighbors(tree, tree.points[member_indices.ravel()], DTM_NEIGHBOR_COUNT)
    is_flat = are_flat(fit_planes(tree.points, neighbors.indices)).reshape(member_indices.shape)
    radii = np.sqrt(neighbors.squared_distances[:, 0]).reshape(member_indices.shape)
    is_undisturbed = is_flat & (radii > spacings[:, None])
    return np.asarray(is_undisturbed.mean(axis=1) > MIN_UNDISTURBED_FRACTION)


def _generate_children(parents: _PlanePoints, tree: KDTree, ids: Indices) -> _PlanePoints:
    """Surround each of `parents` with a hexagon in its plane, and thin the new points."""
    rows, corners = np.divmod(np.arange(6 * len(parents.points)), 6)
    children, angles = parents.select(rows), corners[:, None] * np.pi / 3
    u = normalize_rows(np.cross(children.normals, GENERIC_DIRECTION))
    edges = children.steps[:, None] * (
        np.cos(angles) * u + np.sin(angles) * np.cross(children.normals, u)
    )
    children = children._replace(
        offsets=children.offsets + corners + 1, points=children.points + edges
    )
    separations = MIN_SEPARATION_IN_STEPS * children.steps
    # The test at the midpoint keeps a child from crossing the dense surface.
    is_kept = find_nearest_point(tree, children.points - edges / 2)[1] > separations / 2
    for other_tree in (tree, build_kdtree(parents.points)):
        is_kept &= find_nearest_point(other_tree, children.points)[1] > separations
    if not len((children := children.select(is_kept)).points):
        return children
    child_tree = build_kdtree(children.points)
    children = children.select(child_tree.order)
    child_ids = ids[children.parent_indices] + POINT_ID_COUNT * children.offsets
    seeds = assign_poisson_disk_seeds(
        child_tree, child_ids, MIN_SEPARATION_IN_STEPS * children.steps
    )
    return children.select(seeds == np.arange(len(seeds)))
