"""Removal of clutter, the outliers that fill the volume of a survey. Lengths are in meters.

In dense clutter the lowest point of most cells is an outlier, so pit detection has no surface to
compare with. Such a point's nearest neighbors in 3D are much farther away than those in xy, and
are not coplanar. That can also hold on the floor of a dense forest, so points are removed only in
regions whose highest points pass the same test.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.spatial.kdtree import KDTree, build_kdtree
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors
from dtmrecon.spatial.planes import fit_planes
from dtmrecon.terrain.classification.lowest_points import find_lowest_per_cell

# Enough that random points are seldom coplanar.
NEIGHBOR_COUNT = 12
# An outlier's neighborhood radius in 3D exceeds this multiple of the expected radius in xy.
MIN_RADIUS_RATIO = 2.5
# It also exceeds this length, which the radius among branches does not.
MIN_OUTLIER_RADIUS = 2.0
# Its neighbors' smallest principal deviation exceeds this fraction of the middle one.
MIN_RELATIVE_THICKNESS = 0.3
MAX_SEARCH_RADIUS = 20.0
# Regions are 16 m wide, and the highest point of each of their 4 m cells is tested.
REGION_LEVEL, TOP_CELL_LEVEL = 4, 2
# A region is cluttered if at least this fraction of those points are outliers.
MIN_TOP_OUTLIER_FRACTION = 0.15
# The result at a point depends only on the points within this distance.
CLUTTER_INFLUENCE_RADIUS = MAX_SEARCH_RADIUS + 2**REGION_LEVEL + 1


def remove_clutter(points: Points) -> Points:
    """Return the points that are not clutter, in k-d tree order. `points` must not be empty."""
    tree = build_kdtree(points)
    points = tree.points
    top_indices, cell_labels = find_lowest_per_cell(points * (1, 1, -1), TOP_CELL_LEVEL)
    cell_regions = find_lowest_per_cell(points[top_indices], REGION_LEVEL)[1]
    xy_radii = np.sqrt(
        NEIGHBOR_COUNT / np.pi / _estimate_densities(points, cell_regions[cell_labels])
    )
    min_radii = np.maximum(MIN_RADIUS_RATIO * xy_radii, MIN_OUTLIER_RADIUS)[cell_regions]
    outlier_counts = np.bincount(cell_regions, _are_outliers(tree, points[top_indices], min_radii))
    is_clutter = (outlier_counts >= MIN_TOP_OUTLIER_FRACTION * np.bincount(cell_regions))[
        cell_regions
    ][cell_labels]
    is_clutter[is_clutter] = _are_outliers(
        tree, points[is_clutter], min_radii[cell_labels[is_clutter]]
    )
    return points.compress(~is_clutter, axis=0)


def _estimate_densities(points: Points, region_labels: Indices) -> Floats:
    """Estimate the points per square meter in each region.

    The survey may cover only a strip of a region, so each side of the covered area is taken as
    √12 σ, the width of a uniform distribution with the points' standard deviation σ.
    """
    counts, region_size = np.bincount(region_labels), 2**REGION_LEVEL
    areas = np.ones(len(counts))
    for coordinates in points.T[:2] % region_size:
        means, mean_squares = (
            np.bincount(region_labels, values) / counts for values in (coordinates, coordinates**2)
        )
        areas *= np.sqrt(12 * abs(mean_squares - means**2)).clip(1, region_size)
    return counts / np.where(counts > NEIGHBOR_COUNT, areas, region_size**2)


def _are_outliers(tree: KDTree, queries: Points, min_radii: Floats) -> Mask:
    """Test whether each query's neighborhood is wider than its `min_radii`, and not planar."""
    is_outlier = np.zeros(len(queries), bool)

    def classify_block(block: slice, neighbors: Neighbors) -> None:
        is_diffuse = neighbors.squared_distances[:, 0] > min_radii[block] ** 2
        is_diffuse[is_diffuse] = (
            fit_planes(tree.points, neighbors.indices[is_diffuse]).relative_thickness
            > MIN_RELATIVE_THICKNESS
        )
        # An index of -1 means that there are too few neighbors within MAX_SEARCH_RADIUS.
        is_outlier[block] = is_diffuse | (
            (neighbors.indices[:, 0] < 0) & (min_radii[block] < MAX_SEARCH_RADIUS)
        )

    if len(tree.points) > NEIGHBOR_COUNT:
        map_neighbors(classify_block, tree, queries, NEIGHBOR_COUNT, max_distance=MAX_SEARCH_RADIUS)
    return is_outlier
