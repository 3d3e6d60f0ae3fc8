"""Detection and merging of points with identical coordinates, by hashing."""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.geometry import PointCloud
from dtmrecon.spatial.hashing import hash_points


def find_first_occurrences(points: Points) -> Indices:
    """Find the index of the first point that equals each point, shape (point_count,).

    A point whose hash collides with that of a different, earlier point maps to itself.
    """
    identity = np.arange(len(points))
    hashes = hash_points(points)
    sorted_hashes = np.sort(hashes)
    if (sorted_hashes[1:] != sorted_hashes[:-1]).all():
        return identity
    _, representatives, groups = np.unique(hashes, return_index=True, return_inverse=True)
    candidates = representatives[groups]
    is_equal = ((points[candidates] == points) | np.isnan(points)).all(axis=1)
    return np.where(is_equal, candidates, identity)


def find_unique_rows(rows: Floats) -> tuple[Indices, Indices]:
    """Find the distinct rows of a 2D array, in order of first occurrence.

    Returns
    -------
    unique_indices : shape (unique_count,), ascending; the first occurrence of each distinct row
    inverse : shape (row_count,), such that `rows[unique_indices][inverse]` equals `rows`
    """
    first_indices = find_first_occurrences(rows)
    is_first = first_indices == np.arange(len(rows))
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1)[first_indices]


def remove_duplicates(cloud: PointCloud) -> PointCloud:
    """Keep the first point at each position.

    A weighted cloud is returned unchanged, since its duplicates contribute mass.
    """
    if cloud.weights is not None:
        return cloud
    is_first = find_first_occurrences(cloud.points) == np.arange(len(cloud))
    return cloud if is_first.all() else cloud.select(is_first)


def merge_duplicates(cloud: PointCloud) -> tuple[Indices, Mask, Floats | None]:
    """Merge each group of duplicates into its first point.

    Returns
    -------
    first_indices : shape (point_count,), the result of `find_first_occurrences`
    keep_mask : shape (point_count,), the first point of each group with a positive total weight
    weights : shape (point_count,), each group's total weight at its first point and 0 elsewhere
        None if the cloud has no weights.
    """
    first_indices = find_first_occurrences(cloud.points)
    if cloud.weights is None:
        return first_indices, first_indices == np.arange(len(cloud)), None
    weights = np.bincount(first_indices, cloud.weights, len(cloud))
    return first_indices, weights > 0, weights
