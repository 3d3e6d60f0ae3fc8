"""Point IDs that derive from positions, so that no result depends on the order of the rows."""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.spatial.hashing import hash_points
from dtmrecon.spatial.kdtree import KDTree, build_kdtree

# Every ID is below this. The hashes of a million points collide with a chance of 1 in 150.
POINT_ID_COUNT = 2**46
# Positions are rounded to this many steps per interquartile range. With more, the rounding errors
# of map coordinates would reach the hash. Points within one step share their ID.
_STEP_COUNT = 2**14


def compute_quartiles(points: Points) -> Floats:
    """Compute the lower and the upper quartile of each coordinate; shape (2, 3)."""
    return np.quantile(points.T.copy(), [0.25, 0.75], axis=1, method="lower", overwrite_input=True)


def compute_point_ids(points: Points, quartiles: Floats | None = None) -> Indices:
    """Hash each position relative to the quartiles, so that units and origin do not matter either.

    `quartiles` are those of the whole cloud, if `points` are a part of it.
    """
    low, high = compute_quartiles(points) if quartiles is None else quartiles
    # The irrational offset keeps the points of a regular grid off the boundaries of the steps.
    steps = np.floor((points - low) * (_STEP_COUNT / ((high - low).max() or 1.0)) + 0.5**0.5)
    return (hash_points(steps) % np.uint64(POINT_ID_COUNT)).astype(np.int64)


def sort_by_id(points: Points, ids: Indices) -> Indices:
    """Return the order of ascending `ids`. The coordinates break ties."""
    order = np.argsort(ids)
    if (np.diff(ids[order]) == 0).any():
        return np.lexsort((hash_points(points), ids))
    return order


def build_canonical_kdtree(points: Points, ids: Indices, mask: Mask) -> tuple[KDTree, Indices]:
    """Build a k-d tree on `points[mask]` whose order depends on `ids` and not on the rows.

    Returns the tree, and the index in `points` of each of its points.
    """
    indices = np.flatnonzero(mask)
    indices = indices[sort_by_id(points[indices], ids[indices])]
    tree = build_kdtree(points.take(indices, axis=0))
    return tree, indices[tree.order]
