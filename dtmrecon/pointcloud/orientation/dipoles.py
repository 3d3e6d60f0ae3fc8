"""The winding-number term: dipoles that bound a solid, fitted to a coarse level.

Each sample i, at pᵢ with area aᵢ, has a dipole moment μᵢ, and w is the winding number of all the
dipoles. Two steps alternate:

1. one step of steepest descent on Σ aᵢ (w(pᵢ) − ½)²;
2. rotation of each μᵢ onto −∇w(pᵢ).

The objective has a false minimum in which both sides of a thin wall face the same way. Unlike in
the reference, the iteration therefore starts from the Coulomb field of each sample's neighbors,
which points out of a wall and vanishes on a single layer. Where `layers.py` finds a wall, the
kernel of w is sharp enough to resolve it. Elsewhere w is averaged over neighbors: noise scatters it
to both sides of ½ and cancels in that mean, so a noise band does not get two sides.

References
----------
Lin, Shi and Liu, "Fast and Globally Consistent Normal Orientation based on the Winding Number
Normal Consistency", 2024.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Points, normalize_rows
from dtmrecon.pointcloud.layers import Layers
from dtmrecon.pointcloud.outliers.artifacts import is_small_component
from dtmrecon.pointcloud.quantization import WeightedPoints
from dtmrecon.spatial.connected_components import label_components
from dtmrecon.spatial.neighbor_graph import GRAPH_NEIGHBOR_COUNT
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors
from dtmrecon.spatial.winding_number import (
    BOUNDARY_WINDING_TOLERANCE,
    SOFTENING_IN_SPACINGS,
    FastWindingNumber,
)

# Twice as many change the side of under 1% of the samples.
ITERATION_COUNT = 16
# |μ| / a is 1 on a closed surface and 2 on a hemisphere. A larger value bounds no solid.
MAX_SOLID_STRENGTH = 1.7
# At 1.5, a wall 3σ thick loses a side. At 0.7, some noise bands get two.
SOFTENING_IN_SIGMAS = 0.85


class Dipoles(NamedTuple):
    """The fitted dipoles, with one row per sample. All fields are 0 for a sample without one."""

    directions: Points  # unit vectors out of the solid
    strengths: Floats  # |μ| / a
    solid_weights: Floats  # from 0 to 1, the fraction of the neighborhood that bounds the solid
    deficits: Floats  # 1 where dipoles of unit strength would not bound the solid, and else 0


def fit_dipoles(level: WeightedPoints, layers: Layers) -> Dipoles:
    """Fit a dipole to each point of `level`. `layers` has one entry per point.

    Components that are small enough to be flakes get none: the fit would make them solids.
    """
    labels = label_components(level.graph.find_mutual_neighbors(), len(level.ids))
    masses = np.bincount(labels, level.masses)
    is_large = ~is_small_component(masses, masses.max())[labels]
    dipoles = Dipoles(np.zeros_like(level.points), *np.zeros((3, len(labels))))
    fitted = _optimize_dipoles(level.select(is_large), layers.select(is_large))
    for column, values in zip(dipoles, fitted, strict=True):
        column[is_large] = values
    return dipoles


def _optimize_dipoles(level: WeightedPoints, layers: Layers) -> Dipoles:
    graph, areas, is_wall = level.graph, level.compute_areas(), layers.may_be_wall
    winding = FastWindingNumber(
        level.tree,
        np.hypot(
            graph.spacings / (1 + is_wall),
            SOFTENING_IN_SIGMAS * layers.noise / SOFTENING_IN_SPACINGS,
        ),
    )

    def smooth_single_layers(values: Floats) -> Floats:
        return np.where(is_wall, values, graph.smooth(values, 3, weights=areas))

    fields = _compute_neighbor_fields(level, areas)
    directions, strengths = normalize_rows(fields), graph.smooth(np.linalg.norm(fields, axis=1))
    for _ in range(ITERATION_COUNT):
        moments = directions * (strengths * areas)[:, None]
        values, gradients = winding.evaluate_at_samples(moments)
        residuals = smooth_single_layers(0.5 - values)
        descent = winding.apply_adjoint(areas * residuals) * areas[:, None]
        # w is linear in μ, so the line search along `descent` is exact.
        value_changes, gradient_changes = winding.evaluate_at_samples(descent)
        value_changes = smooth_single_layers(value_changes)
        step = (areas * residuals) @ value_changes / (areas @ value_changes**2 + 1e-300)
        strengths = np.linalg.norm(moments + step * descent, axis=1) / areas
        # Without a bound, an open surface would be inflated into a solid.
        strengths = graph.smooth(np.minimum(strengths, 2 * MAX_SOLID_STRENGTH), 2, weights=areas)
        directions = -normalize_rows(gradients + step * gradient_changes)
    # The areas assume a single layer, so on a wall they are shared with the other side.
    own_fractions = np.where(
        np.isfinite(layers.wall_thicknesses),
        graph.smooth(graph.compute_aligned_fractions(directions)),
        1,
    )
    is_solid = (strengths * own_fractions < MAX_SOLID_STRENGTH) & (
        np.abs(graph.smooth(residuals, weights=areas)) < BOUNDARY_WINDING_TOLERANCE
    )
    solid_weights = graph.smooth(is_solid, 2)
    unit_values = graph.smooth(
        winding.evaluate_at_samples(directions * (areas / own_fractions)[:, None])[0], 2
    )
    is_open = np.abs(unit_values - 0.5) > BOUNDARY_WINDING_TOLERANCE
    return Dipoles(directions, strengths, solid_weights, 1.0 * is_open)


def _compute_neighbor_fields(level: WeightedPoints, areas: Floats) -> Points:
    """Compute the softened Coulomb field of each point's neighbors; 1 beside an infinite plane."""

    def sum_block(block: slice, neighbors: Neighbors) -> Points:
        offsets = level.points[block, None] - level.points[neighbors.indices]
        softening = (SOFTENING_IN_SPACINGS * level.graph.spacings[block, None]) ** 2
        weights = areas[neighbors.indices] / (neighbors.squared_distances + softening) ** 1.5
        return np.einsum("qk,qkx->qx", weights, offsets) / (2 * np.pi)

    return np.concatenate(
        map_neighbors(sum_block, level.tree, level.points, 3 * GRAPH_NEIGHBOR_COUNT)
    )
