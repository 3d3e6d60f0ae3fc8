"""Classification of each connected component of a coarse level as an object or a scene.

A component is an object if its dipoles bound a solid. A room is as closed as a box, and the planes
of both oppose the dipoles. But as a solid, a room would contain its sensors, and hide the furniture
that they scanned.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.pointcloud.orientation import scene_terms
from dtmrecon.pointcloud.orientation.clustering import CoarseLevel
from dtmrecon.pointcloud.orientation.dipoles import Dipoles
from dtmrecon.pointcloud.orientation.energy import SENSOR_WEIGHT
from dtmrecon.pointcloud.quantization import WeightedPoints
from dtmrecon.spatial.connected_components import (
    label_components,
)
from dtmrecon.spatial.planes import compute_row_dots

# The openness at which the winding number is no evidence at all.
MAX_OBJECT_OPENNESS = 1.05
# The rating that separates the two kinds of component. Objects that were scanned from most sides
# rate from 0.14, and rooms with thick noise bands up to 0.11.
MIN_OBJECT_CLOSEDNESS = 0.13
# The factors by which opposed planes amplify the open and the hidden fraction. Furnished rooms hide
# 1% to 7% of their surface, and machined parts under 0.5%.
OPENNESS_GAIN, HIDDEN_GAIN = 6.0, 400.0
# The shadows of furniture leave a deficit on about this fraction of a room, or on more.
MIN_SHADOW_FRACTION = 0.02
# The fit to a thin wall is a solid on all but this fraction of it, and the fit to a scene on less.
MAX_SOLID_GAP_FRACTION = 0.12


def measure_closedness(
    level: CoarseLevel, dipoles: Dipoles, support: Points, viewpoints: Points
) -> Floats:
    """Rate each cluster's component from 1, a solid scanned from outside, down to 0, a scene.

    Parameters
    ----------
    support : shape (cluster_count, 3), the evidence of the support planes
    viewpoints : shape (n, 3), positions that the surface faces
    """
    clusters, has_dipole = level.clusters, dipoles.strengths > 0
    labels = label_components(clusters.graph.neighbor_indices, len(has_dipole))
    weights = clusters.masses * has_dipole + 1e-300

    def average_components(values: Floats) -> Floats:
        return np.asarray(np.bincount(labels, values * weights) / np.bincount(labels, weights))[
            labels
        ]

    def compute_opposition(evidence: Points) -> Floats:
        return np.maximum(-average_components(compute_row_dots(evidence, dipoles.directions)), 0)

    opposition = compute_opposition(support)
    # Where the fit bounds a solid everywhere, a deficit comes from a thin wall and not from a gap.
    openness = 1 - average_components(dipoles.solid_weights)
    openness += average_components(dipoles.deficits) * np.minimum(
        openness / MAX_SOLID_GAP_FRACTION, 1
    )
    # The sharp kernel finds two sides on parts of any surface, which halves its openness.
    openness *= (1 + OPENNESS_GAIN * opposition) * (1 + level.layers.is_thin_walled)
    openness += SENSOR_WEIGHT * compute_opposition(level.directions)
    # A viewpoint inside the solid is a false one, unless the solid has gaps or opposed planes.
    for viewpoint in viewpoints:
        is_inside = _compute_winding_numbers(clusters, dipoles, labels, viewpoint) > 0.5
        openness = np.where(is_inside, SENSOR_WEIGHT * (openness + opposition), openness)
    is_object = has_dipole & (openness < MAX_OBJECT_OPENNESS)
    # The planes of an empty box oppose it too, by up to CORNER_FRACTION.
    opposition = np.maximum(opposition - scene_terms.CORNER_FRACTION, 0)
    # A solid with deep bores hides them too, but it has no occlusion shadows.
    opposition *= np.clip(average_components(dipoles.deficits) / MIN_SHADOW_FRACTION - 0.25, 0, 1)
    if (is_object * opposition).any():
        is_hidden = scene_terms.find_hidden_samples(
            clusters, dipoles.directions, level.layers.noise
        )
        openness += HIDDEN_GAIN * opposition * average_components(is_hidden * dipoles.solid_weights)
    closedness = has_dipole * (1 - openness / MAX_OBJECT_OPENNESS)
    return np.where(closedness > MIN_OBJECT_CLOSEDNESS, closedness, 0)


def _compute_winding_numbers(
    clusters: WeightedPoints, dipoles: Dipoles, labels: Indices, position: Floats
) -> Floats:
    """Compute, for each cluster, the winding number of its component at `position`."""
    rays, areas = clusters.points - position, clusters.compute_areas()
    solid_angles = (
        areas
        * compute_row_dots(rays, dipoles.directions)
        / (compute_row_dots(rays, rays) + areas) ** 1.5
    )
    return np.asarray(np.bincount(labels, solid_angles))[labels] / (4 * np.pi)
