"""Union-find for kernels. `parents[i]` is another item of i's set, or i itself for a root."""

from __future__ import annotations

from dtmrecon.core.arrays import Indices
from dtmrecon.runtime.jit import kernel_helper


@kernel_helper
def find_root(parents: Indices, item: int) -> int:
    """Return the root of `item`'s set, with path halving."""
    while parents[item] != item:
        parents[item] = parents[parents[item]]
        item = parents[item]
    return item


@kernel_helper
def union_sets(parents: Indices, first: int, second: int) -> None:
    """Merge the sets of two items under the lower root, which keeps `parents[i] <= i`."""
    first, second = find_root(parents, first), find_root(parents, second)
    parents[max(first, second)] = min(first, second)


@kernel_helper
def label_sets(parents: Indices, labels: Indices) -> None:
    """Label the sets that `union_sets` built 0, 1, 2 and so on. `labels` may be `parents`."""
    count = 0
    for item in range(len(parents)):
        if parents[item] == item:
            labels[item] = count
            count += 1
        else:
            labels[item] = labels[parents[item]]
