"""Connected components of a graph by union-find, and statistics per component label."""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.runtime.jit import kernel
from dtmrecon.spatial.union_find import label_sets, union_sets


def label_components(groups: Indices, node_count: int) -> Indices:
    """Label the connected components of a graph 0, 1, 2 and so on.

    Parameters
    ----------
    groups : shape (group_count, group_size), such as edges or faces; each row's nodes are connected

    Returns
    -------
    labels : shape (node_count,); a node in no group is a component by itself
    """
    labels = np.arange(node_count, dtype=np.int32)
    _union_groups(np.ascontiguousarray(groups, np.int32), labels)
    return labels


def label_masked_components(mask: Mask, neighbor_indices: Indices) -> Indices:
    """Label the connected components of the subgraph that `mask` selects.

    Parameters
    ----------
    mask : shape (node_count,); each node outside it is a component by itself
    neighbor_indices : shape (node_count, k), the nodes adjacent to each node
    """
    labels = np.arange(len(mask), dtype=np.int32)
    _union_masked_neighbors(mask, neighbor_indices, labels)
    return labels


def sum_by_label(labels: Indices, values: Floats, min_label_count: int = 0) -> Floats:
    """Sum the rows of `values` that share a label, like `np.bincount` for several columns.

    Parameters
    ----------
    labels : shape (row_count,), non-negative
    values : shape (row_count, column_count)

    Returns
    -------
    sums : shape (max(min_label_count, labels.max() + 1), column_count)
    """
    sums = np.zeros((max(min_label_count, labels.max(initial=-1) + 1), values.shape[1]))
    _accumulate_rows(
        np.ascontiguousarray(labels, np.int64), np.ascontiguousarray(values, float), sums
    )
    return sums


def compute_component_diagonals(points: Points, labels: Indices) -> Floats:
    """Compute, for each point, the bounding box diagonal of all points with its label."""
    order = np.argsort(labels, kind="stable")
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    low, high = (ufunc.reduceat(points[order], starts) for ufunc in (np.minimum, np.maximum))
    diagonals = np.empty(len(order))
    diagonals[order] = np.repeat(np.linalg.norm(high - low, axis=1), sizes)
    return diagonals


def compute_principal_deviations(points: Points, labels: Indices) -> Floats:
    """Compute the standard deviations of each label's 3D points along their principal axes.

    Returns
    -------
    deviations : shape (label_count, 3), ascending in each row; 0 for fewer than two points
    """
    sizes = np.bincount(labels)
    deviations, has_extent = np.zeros((len(sizes), 3)), sizes > 1
    points, labels = points[has_extent[labels]], labels[has_extent[labels]]
    offsets = points - sum_by_label(labels, points, len(sizes))[labels] / sizes[labels, None]
    products = (offsets[:, :, None] * offsets[:, None]).reshape(-1, 9)
    covariances = sum_by_label(labels, products, len(sizes))[has_extent] / sizes[has_extent, None]
    deviations[has_extent] = np.sqrt(np.abs(np.linalg.eigvalsh(covariances.reshape(-1, 3, 3))))
    return deviations


@kernel
def _accumulate_rows(labels: Indices, values: Floats, sums: Floats) -> None:
    for row in range(len(labels)):
        for column in range(values.shape[1]):
            sums[labels[row], column] += values[row, column]


@kernel
def _union_groups(groups: Indices, parents: Indices) -> None:
    """Merge the nodes of each group, then overwrite `parents` with the component labels."""
    for group in range(len(groups)):
        for column in range(1, groups.shape[1]):
            union_sets(parents, groups[group, 0], groups[group, column])
    label_sets(parents, parents)


@kernel
def _union_masked_neighbors(mask: Mask, neighbors: Indices, parents: Indices) -> None:
    """Merge adjacent nodes within `mask`, then overwrite `parents` with the component labels."""
    for node in range(len(neighbors)):
        for column in range(neighbors.shape[1] if mask[node] else 0):
            if mask[neighbors[node, column]] and parents[neighbors[node, column]] != parents[node]:
                union_sets(parents, node, neighbors[node, column])
    label_sets(parents, parents)
