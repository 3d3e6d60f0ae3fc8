"""Coarsening of oriented samples that preserves the far field of their winding number.

Each coarse sample replaces a Poisson disk of samples with compatible normals, and has the dipole

    a n = Σ aᵢ nᵢ

where aᵢ and nᵢ are the area and the normal of sample i in the disk. The coarse samples therefore
bound the same solids and leave the same gaps. Each keeps the position of the disk's seed, so that
it is still the end point of a measured ray.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import normalize_rows
from dtmrecon.pointcloud.quantization import (
    CLUSTER_AREA_IN_SQUARED_RADII,
    assign_poisson_disk_seeds,
)
from dtmrecon.pointcloud.samples import MIN_ONE_SIDED_FRACTION, OrientedSamples
from dtmrecon.spatial.connected_components import label_components, sum_by_label
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbor_graph import NeighborGraph

# With fewer samples than this, a small closed component would fail the closure test.
MIN_COMPONENT_SAMPLE_COUNT = 300


def coarsen_samples(samples: OrientedSamples, tree: KDTree, ratio: float) -> OrientedSamples:
    """Keep about one sample in `ratio`, and up to as many again to preserve small components.

    `samples` must be in the order of `tree`. The result keeps the fine spacings and component
    labels until `rebuild_neighborhoods` is applied.
    """
    component_sizes = np.bincount(samples.component_labels)
    min_size = min(
        MIN_COMPONENT_SAMPLE_COUNT, len(samples.ids) / ratio / np.count_nonzero(component_sizes)
    )
    ratios = np.minimum(ratio, component_sizes / min_size)[samples.component_labels]
    radii = samples.spacings * np.sqrt(ratios / CLUSTER_AREA_IN_SQUARED_RADII) * (ratios > 1)
    seeds = assign_poisson_disk_seeds(tree, samples.ids, radii, samples.normals)
    is_seed = seeds == np.arange(len(seeds))
    dipoles = sum_by_label(
        (np.cumsum(is_seed) - 1)[seeds], samples.normals * samples.areas[:, None]
    )
    areas = np.linalg.norm(dipoles, axis=1)
    return samples.select(is_seed)._replace(normals=normalize_rows(dipoles), areas=areas)


def rebuild_neighborhoods(samples: OrientedSamples) -> tuple[OrientedSamples, KDTree]:
    """Sort samples from several tiles into one tree, and return them with that tree.

    `spacings`, `is_one_sided` and `component_labels` are recomputed from the new neighbor graph.
    """
    samples, tree = samples.sort_into_tree()
    graph = NeighborGraph(tree)
    return samples._replace(
        spacings=graph.spacings,
        is_one_sided=graph.compute_aligned_fractions(samples.normals) > MIN_ONE_SIDED_FRACTION,
        component_labels=label_components(graph.neighbor_indices, len(samples.ids)),
    ), tree
