"""Interpolation between the curves of a cloud that consists of a few separate profiles.

The scale selection joins scan lines by thinning them until a neighborhood spans several. That fails
for a dozen cross-sections of a tube, of which too few points would remain. Each point is therefore
joined to the nearest point of the adjacent profile on either side, by a straight segment.
"""

from __future__ import annotations

import numpy as np
from scipy.spatial.distance import cdist

from dtmrecon.core.arrays import Indices, Points, normalize_rows
from dtmrecon.pointcloud.sensors.scan_lines import MAX_GAP_STRETCH
from dtmrecon.spatial.connected_components import label_components
from dtmrecon.spatial.kdtree import KDTree, prune_kdtree
from dtmrecon.spatial.neighbor_graph import NeighborGraph
from dtmrecon.spatial.neighbors import find_nearest_point
from dtmrecon.spatial.planes import compute_row_dots, fit_planes
from dtmrecon.spatial.random_variates import generate_uniform_variates

# If so few points still form separate curves, the profiles are too far apart for the scale
# selection.
PROBE_COUNT = 2000
# A gap is divided into this many strips, so that a neighborhood lies within it.
STRIP_COUNT = 6


def interpolate_profiles(tree: KDTree, ids: Indices) -> tuple[Indices, Indices, Points]:
    """Interpolate points between separate profiles. There are none for any other cloud.

    Returns
    -------
    parent_indices : shape (n,), the point of `tree` from which each one was interpolated
    line_offsets : shape (n,), from 1, which distinguish the points of one parent
    points : shape (n, 3)
    """
    empty = np.empty(0, int), np.empty(0, int), np.empty((0, 3))
    is_probe = generate_uniform_variates(ids, "profiles") * len(ids) < PROBE_COUNT
    probe_tree, probe_indices = prune_kdtree(tree, is_probe)
    planes = fit_planes(probe_tree.points, NeighborGraph(probe_tree).neighbor_indices)
    _, widths, lengths = planes.standard_deviations.T
    if np.quantile(widths / (lengths + 1e-300), 0.75) > 0.25:
        return empty
    labels = label_components(NeighborGraph(tree).neighbor_indices, len(ids))
    if 2 * np.bincount(labels).max() >= len(ids):  # lines that cross, or under three profiles
        return empty
    probes, probe_labels = probe_tree.points - tree.points[0], labels[probe_indices]
    distances = np.where(probe_labels[:, None] == probe_labels, np.inf, cdist(probes, probes))
    gaps, first_indices = distances.min(axis=1), distances.argmin(axis=1)

    # The profile on the other side is the nearest one within 60° of the opposite direction.
    directions = normalize_rows(probes[first_indices] - probes)
    heights = directions @ probes.T - compute_row_dots(directions, probes)[:, None]
    distances[(heights > -distances / 2) | (distances > MAX_GAP_STRETCH * gaps[:, None])] = np.inf
    nearest_probes, groups = find_nearest_point(probe_tree, tree.points)[0], []
    for side, (targets, has_target) in enumerate(
        [
            (first_indices, gaps < MAX_GAP_STRETCH * np.median(gaps)),
            (distances.argmin(axis=1), np.isfinite(distances.min(axis=1))),
        ]
    ):
        parents = np.flatnonzero(has_target[nearest_probes])
        starts = tree.points[parents]
        ends = find_nearest_point(
            tree, starts + (probes[targets] - probes)[nearest_probes[parents]]
        )[0]
        for line in range(1, STRIP_COUNT // 2 + 1):
            # Each profile fills its half of a gap, and one of the two the line in the middle.
            mask = (2 * line < STRIP_COUNT) | (labels[parents] < labels[ends])
            points = starts + line / STRIP_COUNT * (tree.points[ends] - starts)
            groups.append((parents[mask], np.full(mask.sum(), 2 * line - side), points[mask]))
    parent_indices, line_offsets, points = map(np.concatenate, zip(*groups, strict=True))
    return parent_indices, line_offsets, points
