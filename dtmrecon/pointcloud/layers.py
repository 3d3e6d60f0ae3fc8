"""Separation of noise from thin walls, before any normal is oriented.

The heights h of a neighborhood about its quadric are modeled as two Gaussian layers of standard
deviation σ, a distance t apart. Let ρ be the fraction of the variance of h that remains within the
two sides h < 0 and h > 0. It falls from 1 − 2/π for a single layer, t = 0, toward 0 for a clean
wall, so it determines t / σ. The neighborhood grows until it no longer truncates the noise.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import erf

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.pointcloud.noise import TRUNCATION_RATIO
from dtmrecon.pointcloud.quantization import WeightedPoints
from dtmrecon.spatial.kdtree import KDTree, prune_kdtree
from dtmrecon.spatial.neighbor_graph import compute_regional_quantiles
from dtmrecon.spatial.neighbors import find_neighbors
from dtmrecon.spatial.random_variates import generate_uniform_variates

# A region is an eighth of the surface. Smaller ones take thin rods for noise.
PROBE_COUNT, REGION_PROBE_COUNT = 800, 96
# The regional median of ρ has a standard error under 0.01, a tenth of its change from t = 0 to 3σ.
NEIGHBOR_COUNT = 64
# Two Gaussians are bimodal from 2σ apart, but a truncated noise band measures that much.
MIN_THICKNESS_IN_SIGMAS = 2.5
# Noisy thin-walled parts measure from 0.4, and solids and scenes mostly under 0.15.
MIN_WALL_FRACTION = 0.25


class Layers(NamedTuple):
    """The regional model, with one entry per point. Lengths are in the units of the points."""

    noise: Floats  # σ
    wall_thicknesses: Floats  # a lower bound on t; infinite where there is one layer
    # Whether walls are so common that the rest may be their rims, at which no quadric fits.
    is_thin_walled: bool

    def select(self, selection: Mask | Indices) -> Layers:
        """Select points by a mask or by indices."""
        return Layers(self.noise[selection], self.wall_thicknesses[selection], self.is_thin_walled)

    @property
    def may_be_wall(self) -> Mask:
        """Where two layers must be resolved."""
        return np.asarray(np.isfinite(self.wall_thicknesses) | self.is_thin_walled)


def estimate_layers(measure: WeightedPoints, max_thickness: float) -> Layers:
    """Estimate σ at each point of `measure`, and t for walls up to about `max_thickness`."""
    variates = generate_uniform_variates(measure.ids, "layers")
    probes = measure.points[
        variates * len(variates) <= max(PROBE_COUNT, variates.min() * len(variates))
    ]

    def measure_level(tree: KDTree, k: int) -> Floats:
        """Return the regional RMS height, ρ, and radius; shape (3, probe_count)."""
        neighbors = find_neighbors(tree, probes, min(k, len(tree.points)))
        radii = np.sqrt(neighbors.squared_distances[:, 0]) + 1e-300
        heights = _compute_heights(
            (tree.points[neighbors.indices] - probes[:, None]) / radii[:, None, None]
        )
        deviations, within_fractions = _split_variance(heights)
        medians = compute_regional_quantiles(
            probes, np.column_stack([within_fractions, radii]), REGION_PROBE_COUNT
        ).T
        # Creases and rims inflate the heights, so the flattest quarter of a region decides.
        return np.vstack(
            [
                compute_regional_quantiles(
                    probes, deviations * radii, REGION_PROBE_COUNT, quantile=0.25
                ),
                medians,
            ]
        )

    noise, _, radii = measure_level(measure.tree, NEIGHBOR_COUNT // 4)
    is_truncated, thicknesses = noise > TRUNCATION_RATIO * radii, np.full(len(probes), np.inf)
    level, fraction = measure.tree, 1.0
    while is_truncated.any() or np.median(radii) < max_thickness:
        deviations, within_fractions, radii = measure_level(level, NEIGHBOR_COUNT)
        separations = _invert_within_fractions(within_fractions)
        level_noise = deviations / np.hypot(1, separations / 2)
        noise = np.where(is_truncated, level_noise, noise)
        is_truncated &= level_noise > 1.5 * TRUNCATION_RATIO * radii
        is_wall = ~is_truncated & (separations > MIN_THICKNESS_IN_SIGMAS) & np.isinf(thicknesses)
        thicknesses[is_wall] = (separations * level_noise)[is_wall]
        if (fraction := fraction / 4) * len(variates) < 8 * NEIGHBOR_COUNT:
            break
        level = prune_kdtree(measure.tree, variates < fraction)[0]
    noise, thicknesses = compute_regional_quantiles(
        probes, np.column_stack([noise, thicknesses]), 1, measure.tree
    ).T
    # Layers that are much closer together than their points are misregistered scans of one surface.
    thicknesses[2 * thicknesses < measure.graph.spacings] = np.inf
    return Layers(noise, thicknesses, bool(np.isfinite(thicknesses).mean() > MIN_WALL_FRACTION))


def _compute_heights(neighborhoods: Points) -> Floats:
    """Compute residuals about each neighborhood's quadric, scaled to be unbiased in variance.

    `neighborhoods` has shape (probe_count, k, 3), and a radius of about 1.
    """
    offsets = neighborhoods - neighborhoods.mean(axis=1, keepdims=True)
    z, x, y = np.moveaxis(offsets @ np.linalg.eigh(offsets.swapaxes(1, 2) @ offsets)[1], 2, 0)
    design = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=1)
    _, term_count, k = design.shape
    gram = design @ design.swapaxes(1, 2) + 1e-9 * np.eye(term_count)
    fitted = (np.linalg.solve(gram, design @ z[..., None]) * design).sum(axis=1)
    return (z - fitted) * np.sqrt(k / (k - term_count))


def _split_variance(heights: Floats) -> tuple[Floats, Floats]:
    """Return the RMS of each row of zero-mean `heights`, and its ρ."""
    variances, upper_fractions = (heights**2).mean(axis=1) + 1e-300, (heights > 0).mean(axis=1)
    between = np.abs(heights).mean(axis=1) ** 2 / (
        4 * upper_fractions * (1 - upper_fractions) + 1e-300
    )
    return np.sqrt(variances), 1 - between / variances


def _invert_within_fractions(within_fractions: Floats) -> Floats:
    """Solve for t / σ, from the mean of the folded normal distribution."""
    offsets = np.append(np.geomspace(50, 0.5, 50), 0)  # t / 2σ
    means = np.sqrt(2 / np.pi) * np.exp(-(offsets**2) / 2) + offsets * erf(offsets / np.sqrt(2))
    return np.interp(within_fractions, 1 - means**2 / (1 + offsets**2), 2 * offsets)
