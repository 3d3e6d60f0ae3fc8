"""Range images: the points of one scan as unit directions and ranges from their sensor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.spatial.duplicates import find_first_occurrences
from dtmrecon.spatial.kdtree import KDTree, build_kdtree
from dtmrecon.spatial.planes import compute_row_dots

# A scan with fewer points is too small to analyze as an image.
MIN_RAY_COUNT = 200


class RangeImage(NamedTuple):
    """One scan, with one row per pixel in the order of `tree`.

    Neighbors in `tree` are adjacent pixels, whatever their ranges.
    """

    viewpoint: Floats  # shape (3,)
    tree: KDTree  # of the unit ray directions
    ranges: Floats
    point_indices: Indices  # index of each pixel's point in the cloud


def build_range_image(
    points: Points, viewpoint: Floats, indices: Indices | None = None
) -> RangeImage:
    """Build the range image of `points[indices]`, or of all points, as seen from `viewpoint`."""
    rays = (points if indices is None else points[indices]) - viewpoint
    ranges = np.sqrt(compute_row_dots(rays, rays)) + 1e-100
    tree = build_kdtree(rays / ranges[:, None])
    return RangeImage(
        viewpoint, tree, ranges[tree.order], tree.order if indices is None else indices[tree.order]
    )


def group_by_viewpoint(viewpoints: Points | None) -> Iterator[tuple[Floats, Indices]]:
    """Yield each viewpoint that has at least `MIN_RAY_COUNT` points, and those points' indices.

    `viewpoints` has shape (point_count, 3), with NaN where the viewpoint is unknown.
    """
    if viewpoints is None:
        return
    known_indices = np.flatnonzero(~np.isnan(viewpoints[:, 0]))
    first_occurrences = find_first_occurrences(viewpoints[known_indices])
    order, sizes = np.argsort(first_occurrences, kind="stable"), np.bincount(first_occurrences)
    stops = np.cumsum(sizes)
    for group in np.flatnonzero(sizes >= MIN_RAY_COUNT):
        yield (
            viewpoints[known_indices[group]],
            known_indices[order[stops[group] - sizes[group] : stops[group]]],
        )


def iter_range_images(points: Points, viewpoints: Points | None) -> Iterator[RangeImage]:
    """Yield the range image of each group from `group_by_viewpoint`."""
    return (
        build_range_image(points, viewpoint, indices)
        for viewpoint, indices in group_by_viewpoint(viewpoints)
    )
