"""Estimation of σ, the local standard deviation of the points about their surface.

Oriented patches of increasing size n are fitted, and their robust residual e(n) is measured. e(n)
increases with n while the neighborhood ball truncates the tails of the noise, or while the ball
lies within one quantization step of the scanner. It then reaches a plateau, until surface detail
makes it increase again. σ is the value of e on that plateau.

References
----------
Mitra, Nguyen and Guibas, "Estimating Surface Normals in Noisy Point Cloud Data", 2004.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.pointcloud.denoising import build_unweighted_table, measure_patch_residuals
from dtmrecon.spatial.kdtree import KDTree, prune_kdtree
from dtmrecon.spatial.neighbor_graph import compute_regional_quantiles
from dtmrecon.spatial.random_variates import generate_uniform_variates

# For each patch size in points, the ratio of Gaussian σ to the residual, which overfitting lowers.
RESIDUAL_CORRECTIONS = {14: 2.0, 48: 1.2, 192: 1.1, 768: 1.05, 3072: 1.05, 12288: 1.05}
# The patches of one size contain at least this many points in total.
MIN_FITTED_POINT_COUNT = 48_000
# Their target total, and the limits on how many times that total may cover the cloud.
TARGET_FITTED_POINT_COUNT, COVERAGE_LIMITS = 200_000, (0.5, 2.0)
# A regional residual is the median over this many patches.
REGION_PATCH_COUNT = 24
# Residual-to-radius ratio above which the neighborhood ball truncates the noise.
TRUNCATION_RATIO = 0.12
# The residual is on a plateau if a fourfold patch size increases it by less than this factor.
MAX_PLATEAU_GROWTH = 1.3
# Residual-to-radius ratio above which a patch counts as rough.
MIN_ROUGHNESS_RATIO = 0.02
# The smallest patch lies within one step of a depth camera if its residual is below this fraction
# of the residual at the second size.
MAX_TERRACE_RESIDUAL_RATIO = 0.3
# Upper bound on the residual that such steps cause, in patch radii of the second size.
MAX_STEP_IN_RADII = 0.4
# Lower bound on σ, in patch radii, so that noise-free data has finite weights.
MIN_RELATIVE_NOISE = 3e-4


def estimate_noise(tree: KDTree, ids: Indices, normals: Points) -> Floats:
    """Estimate σ at each point of `tree`, in the units of the points.

    Parameters
    ----------
    ids : shape (point_count,), the point ids that seed the choice of patch centers
    normals : shape (point_count, 3), oriented, so that each side of a thin wall is fitted alone
    """
    variates = generate_uniform_variates(ids, "noise")
    coverage = max(
        np.clip(TARGET_FITTED_POINT_COUNT / len(ids), *COVERAGE_LIMITS),
        MIN_FITTED_POINT_COUNT / len(ids),
    )
    table = build_unweighted_table(tree.points, normals)
    first_size, second_size, *larger_sizes = RESIDUAL_CORRECTIONS
    probe_tree, probe_indices = prune_kdtree(
        tree, variates <= max(coverage / second_size, variates.min())
    )

    def measure_residuals(size: int) -> Floats:
        """Return the regional residual and patch radius at the probes; shape (2, probe_count)."""
        center_indices = probe_indices[
            variates[probe_indices] <= max(coverage / size, variates.min())
        ]
        statistics = measure_patch_residuals(table, tree, center_indices, size) * [
            RESIDUAL_CORRECTIONS[size],
            1,
        ]
        return compute_regional_quantiles(
            tree.points[center_indices], statistics, REGION_PATCH_COUNT, probe_tree
        ).T

    residuals, radii = measure_residuals(second_size)
    # Detail inflates the residual at the second size, and truncation deflates that at the first.
    first_residuals = measure_residuals(first_size)[0]
    noise = np.minimum(
        residuals, first_residuals * (1 + (residuals / radii / TRUNCATION_RATIO) ** 2 / 2)
    )
    min_noise, max_steps, is_truncated = (
        MIN_RELATIVE_NOISE * radii,
        MAX_STEP_IN_RADII * radii,
        noise > TRUNCATION_RATIO * radii,
    )
    is_terraced = first_residuals < np.maximum(min_noise, MAX_TERRACE_RESIDUAL_RATIO * residuals)
    for size in larger_sizes:
        if size > len(ids) / 8 or not (is_truncated | is_terraced).any():
            break
        is_rough = residuals > MIN_ROUGHNESS_RATIO * radii
        next_residuals, radii = measure_residuals(size)
        noise = np.where(
            is_terraced & is_rough & (next_residuals < MAX_PLATEAU_GROWTH * residuals),
            residuals,
            noise,
        )
        noise = np.where(is_truncated, next_residuals, noise)
        is_truncated &= next_residuals > TRUNCATION_RATIO * radii
        is_terraced &= (next_residuals < max_steps) & (is_rough | (size == larger_sizes[0]))
        residuals = next_residuals
    return compute_regional_quantiles(probe_tree.points, np.maximum(noise, min_noise), 1, tree)
