"""Selection of a level η of the DTM d, and of a grid that contains the sublevel set {d ≤ η}.

η must exceed d in the gaps between surface samples, and stay below d in the clutter. A probe x lies
on a surface if it is in a valley of d, that is, if

    min(d(x + s n), d(x − s n)) > MIN_VALLEY_CONTRAST · d(x)

where n is an estimated unit normal and s = VALLEY_STEP_RATIO · d(x). η is GAP_LEVEL_RATIO times the
90th percentile of d at such probes, and is lowered if most of the cloud is clutter.

References
----------
Chazal, Cohen-Steiner and Mérigot, "Geometric Inference for Measures based on Distance Functions",
2009. Theorem IV.7 gives the levels at which {d ≤ η} has the topology of the sampled shape.
"""

from __future__ import annotations

import logging
import math

import numpy as np

from dtmrecon.core.arrays import Floats, Mask, Points
from dtmrecon.core.errors import InputError, NoSurfaceError
from dtmrecon.core.geometry import Grid
from dtmrecon.dtm.distance import DTM

logger = logging.getLogger(__name__)

# The size of the subsample from which a level or a bounding box is estimated.
LEVEL_PROBE_COUNT = 1500
# With a smaller k, d is too noisy to distinguish a surface from clutter.
MIN_CLASSIFICATION_K = 16
# A step of 1.5 d along the normal multiplies d by about 1.8 on a surface, and by 1 in clutter.
VALLEY_STEP_RATIO, MIN_VALLEY_CONTRAST = 1.5, 1.4
# If no surface is detected, the inliers are the probes up to this multiple of d's 10th percentile.
MAX_INLIER_DISTANCE_RATIO = 2.0
# In the random gaps between samples, d reaches this multiple of its value at the sparser samples.
GAP_LEVEL_RATIO = 1.6
# {d ≤ η} must be a few cells thick, or its contour gets holes.
DEFAULT_CELLS_PER_ETA, MIN_CELLS_PER_ETA = 2.5, 1.25
# A margin of 1 contains the level set. The rest lets `contour` extract higher levels.
GRID_MARGIN_IN_ETAS = 1.5
# Limits on the node count along the grid's longest axis.
MIN_RESOLUTION, MAX_RESOLUTION = 8, 2**20


def choose_level(
    dtm: DTM, *, resolution: int | None = None, voxel_size: float | None = None
) -> float:
    """Choose a level η above d on the surface and below d in the clutter.

    If `resolution` or `voxel_size` is given, η is at least MIN_CELLS_PER_ETA cells of that grid.
    Raises `NoSurfaceError` if d is 0 at most points.
    """
    k = min(max(dtm.k, MIN_CLASSIFICATION_K), len(dtm.points))
    smooth_dtm = dtm if k == dtm.k else DTM(dtm.points, k=k, weights=dtm.weights, q=dtm.q)
    probes = sample_probe_points(dtm)
    values = smooth_dtm(probes)
    # Above three dimensions a step increases d everywhere, most of all at the clutter's boundary.
    is_on_surface = (
        is_in_valley(smooth_dtm, probes) if probes.shape[1] <= 3 else np.zeros(len(probes), bool)
    )
    if is_on_surface.mean() < 0.01:
        is_on_surface = _select_densest_probes(values)
    # False positives in the clutter are few, and have a much larger d than the first quartile.
    surface_values = values[is_on_surface]
    level = GAP_LEVEL_RATIO * np.quantile(
        surface_values[surface_values <= 4 * np.quantile(surface_values, 0.25)], 0.9
    )
    clutter_values = values[~is_on_surface & (values > level / GAP_LEVEL_RATIO)]
    if len(clutter_values) > len(values) / 2:  # at most the geometric mean of the two populations
        level = min(level, math.sqrt(level / GAP_LEVEL_RATIO * np.quantile(clutter_values, 0.02)))
    level *= math.sqrt(max(dtm.k, MIN_CLASSIFICATION_K / 4) / k)  # on a surface, d grows as √k
    if level == 0:
        raise NoSurfaceError(
            "most points coincide, so eta cannot be estimated; increase k or give eta"
        )
    logger.debug(
        "Estimated eta=%.4g at k=%g: of %d probes, %d are on a surface and %d are clutter",
        level, dtm.k, len(values), len(surface_values), len(clutter_values),
    )  # fmt: skip
    if resolution is not None:
        low, high = compute_sublevel_bounds(dtm, level)
        voxel_size = (high - low).max() / resolution
    return float(max(level, MIN_CELLS_PER_ETA * (voxel_size or 0)))


def _select_densest_probes(values: Floats) -> Mask:
    """Select the probes with a low d.

    Duplicates with d = 0 give no length scale, so they count only if they are most of the probes.
    """
    if np.median(values) == 0:
        return values == 0
    return (values > 0) & (
        values <= MAX_INLIER_DISTANCE_RATIO * np.quantile(values[values > 0], 0.1)
    )


def choose_grid(
    dtm: DTM, eta: float, *, resolution: int | None = None, voxel_size: float | None = None
) -> Grid:
    """Choose a grid that tightly contains {d ≤ eta}, regardless of distant outliers.

    Parameters
    ----------
    resolution : the node count along the longest axis
    voxel_size : the node spacing; by default `eta / DEFAULT_CELLS_PER_ETA`
    """
    if resolution is not None and voxel_size is not None:
        raise InputError("give resolution or voxel_size, not both")
    if resolution is not None and resolution < MIN_RESOLUTION:
        raise InputError(f"resolution must be at least {MIN_RESOLUTION}, not {resolution}")
    low, high = compute_sublevel_bounds(dtm, eta)
    extent = (high - low).max()
    spacing = extent / (resolution - 1) if resolution else voxel_size or eta / DEFAULT_CELLS_PER_ETA
    if extent / spacing > MAX_RESOLUTION:
        raise InputError(
            f"a voxel size of {spacing:.3g} needs over {MAX_RESOLUTION:,} nodes along one axis; "
            f"use a voxel size above {extent / MAX_RESOLUTION:.3g}, or crop the cloud"
        )
    return build_enclosing_grid(low, high, spacing)


def build_enclosing_grid(low: Floats, high: Floats, spacing: float) -> Grid:
    """Build the smallest grid that covers the box from `low` to `high`, centered on it."""
    shape = np.ceil((high - low) / spacing - 1e-6).astype(int) + 1
    return Grid((low + high - spacing * (shape - 1)) / 2, spacing, shape)


def sample_probe_points(dtm: DTM) -> Points:
    """Sample up to LEVEL_PROBE_COUNT points of the measure, with a fixed seed."""
    if dtm.weights is None and len(dtm.points) <= LEVEL_PROBE_COUNT:
        return dtm.points
    probabilities = None if dtm.weights is None else dtm.weights / dtm.weights.sum()
    return dtm.points[
        np.random.default_rng(0).choice(len(dtm.points), LEVEL_PROBE_COUNT, p=probabilities)
    ]


def is_in_valley(dtm: DTM, probes: Points) -> Mask:
    """Test for each probe whether d increases in both directions along its estimated normal."""
    dimension = probes.shape[1]
    values = dtm(probes)
    random_matrix = np.random.default_rng(0).normal(size=(dimension, dimension))
    normals = np.zeros_like(probes)
    # The barycenter follows the tangential component of a step, so the remainder is along the
    # normal. Over an orthonormal basis of steps, the longest remainder is the most reliable.
    for direction in np.linalg.qr(random_matrix)[0]:
        steps = VALLEY_STEP_RATIO * values[:, None] * direction
        remainders = 2 * steps - dtm.barycentre(probes + steps) + dtm.barycentre(probes - steps)
        is_longer = (remainders**2).sum(axis=1) > (normals**2).sum(axis=1)
        normals[is_longer] = remainders[is_longer]
    lengths = np.maximum(np.linalg.norm(normals, axis=1), np.finfo(float).tiny)
    steps = normals / lengths[:, None] * (VALLEY_STEP_RATIO * values)[:, None]
    return np.minimum(dtm(probes + steps), dtm(probes - steps)) > MIN_VALLEY_CONTRAST * values


def compute_sublevel_bounds(dtm: DTM, eta: float) -> tuple[Floats, Floats]:
    """Compute the lower and the upper corner of a box that contains {d ≤ eta}, with a margin.

    A position with d ≤ eta is within eta of its nearest point, where d ≤ 2 eta since d is
    1-Lipschitz. So it suffices to bound those points. The probes among them give a first box, and
    d is then evaluated only at the points outside it.
    """
    if not 0 < eta < math.inf:
        raise InputError(f"eta must be a positive length, not {eta}")
    inliers, candidates = sample_probe_points(dtm), dtm.points
    inliers = inliers[dtm(inliers) <= 2 * eta]
    if len(inliers):
        candidates = candidates[
            ((candidates < inliers.min(axis=0)) | (candidates > inliers.max(axis=0))).any(axis=1)
        ]
    inliers = np.concatenate([inliers, candidates[dtm(candidates) <= 2 * eta]])
    if len(inliers) == 0:
        raise make_empty_level_set_error(dtm, eta, 0.0)
    return (
        inliers.min(axis=0) - GRID_MARGIN_IN_ETAS * eta,
        inliers.max(axis=0) + GRID_MARGIN_IN_ETAS * eta,
    )


def make_empty_level_set_error(dtm: DTM, eta: float, spacing: float) -> NoSurfaceError:
    """Make the error for an empty contour, caused by too low an `eta` or too large a `spacing`."""
    min_value = dtm(dtm.barycentre(sample_probe_points(dtm))).min()
    if eta > min_value:
        return NoSurfaceError(
            f"the surface at eta {eta:g} falls between grid nodes {spacing:.3g} apart; "
            f"use an eta above {min_value + spacing:.3g}, or a finer grid"
        )
    return NoSurfaceError(
        f"eta {eta:g} has no surface: levels from about {min_value:.3g} upward have one, "
        f"and {choose_level(dtm):.3g} suits this cloud"
    )
