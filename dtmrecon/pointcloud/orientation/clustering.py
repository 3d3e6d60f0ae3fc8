"""The clusters of the coarse level, sized by the cloud, its noise and its walls."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Points
from dtmrecon.pointcloud.layers import Layers, estimate_layers
from dtmrecon.pointcloud.pilot import CLUSTER_RADIUS_IN_SIGMAS
from dtmrecon.pointcloud.quantization import CLUSTER_AREA_IN_SQUARED_RADII, WeightedPoints
from dtmrecon.spatial.connected_components import (
    sum_by_label,
)

# Enough clusters to resolve the parts of an object or a room, and few enough for a fast solve.
TARGET_CLUSTER_COUNT = 10_000
# A noise band must fit in one layer of clusters, or it gets two sides.
BAND_RADIUS_IN_SIGMAS = 2.0


class CoarseLevel(NamedTuple):
    """Clusters of the whole cloud. `layers` and `directions` have one row per cluster."""

    clusters: WeightedPoints
    layers: Layers
    directions: Points  # the mean prior direction of the cluster's points


def build_coarse_level(clusters: WeightedPoints, directions: Points) -> CoarseLevel:
    """Merge `clusters` into about `TARGET_CLUSTER_COUNT` larger ones.

    These are smaller where they would merge the sides of a wall, and larger where they would fit
    the noise. `directions` has one row per cluster.
    """
    spacings = clusters.graph.spacings
    radius = _choose_cluster_radius(spacings)
    noise, thicknesses, _ = layers = estimate_layers(clusters, 3 * max(radius, np.median(spacings)))
    coarse, labels = clusters.quantize(
        np.maximum(
            np.minimum(radius, np.maximum(thicknesses, spacings)),
            np.where(layers.may_be_wall, CLUSTER_RADIUS_IN_SIGMAS, BAND_RADIUS_IN_SIGMAS) * noise,
        )
    )
    members = np.empty(len(coarse.ids), np.int64)
    members[labels] = np.arange(len(labels))
    return CoarseLevel(
        coarse,
        layers.select(members),
        sum_by_label(labels, directions * clusters.masses[:, None]) / coarse.masses[:, None],
    )


def _choose_cluster_radius(spacings: Floats) -> float:
    """Solve Σ min(1, spacing² / A) = `TARGET_CLUSTER_COUNT` for the area A of a cluster."""
    if len(spacings) <= TARGET_CLUSTER_COUNT:
        return 0.0
    areas = np.sort(spacings**2)
    # The points that are sparser than the clusters remain single, and the others share the rest.
    single_counts = np.arange(TARGET_CLUSTER_COUNT)
    area = (np.cumsum(areas)[::-1][single_counts] / (TARGET_CLUSTER_COUNT - single_counts)).min()
    return float(np.sqrt(area / CLUSTER_AREA_IN_SQUARED_RADII))
