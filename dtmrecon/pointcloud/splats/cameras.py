"""Placement of virtual cameras for Gaussian splats, whose files do not store the training cameras.

Training puts splats where the cameras see them, so the cameras were in the region from which most
splats are visible: around an object, above the ground under it, or inside a room. Visibility is
estimated by casting rays at a random subsample of the splats, the probes.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from dtmrecon.core.arrays import Floats, Mask, Points, normalize_rows
from dtmrecon.spatial.gaussian_ray_casting import GaussianScene
from dtmrecon.spatial.planes import fit_planes

logger = logging.getLogger(__name__)

# Maps targets of shape (target_count, 3) to one random camera position per target.
CameraSampler: TypeAlias = Callable[[Points], Points]

# This many probes estimate a fraction to within a few percent.
PROBE_COUNT = 256
# A smaller fraction of the probes may be sampling error.
MIN_SIGNIFICANT_FRACTION = 0.05
# Views of each probe, from the exterior and from the interior.
VIEW_COUNT = 32
# Distance of exterior cameras, in median radii of the scene: beyond any background, but not so far
# that depths lose precision, as they might at the distance of an outlying splat.
CAMERA_DISTANCE_IN_RADII = 1e4
# A hollow object is equally visible from within, so interior cameras must see this many times more.
MIN_INTERIOR_VISIBILITY_RATIO = 2.0
# A ground plane contains at least this fraction of the splats.
MIN_GROUND_FRACTION = 0.2
# Limit on the ground's thickness over its width, which excludes a bowl.
MAX_GROUND_THICKNESS = 0.25
# Objects on the ground are higher than this many standard deviations of the ground's heights.
MIN_OBJECT_HEIGHT_IN_SIGMAS = 3.0
# Cameras stay at about this slope above the ground, so that they do not see its hills from below.
MIN_ELEVATION_SLOPE = 0.25
# Interior cameras take this many random steps, enough to get behind furniture.
WALK_STEP_COUNT = 8
# A step covers at most this fraction of the distance to a surface, since the semi-transparent
# splats next to a surface would occlude a camera.
MAX_STEP_FRACTION = 0.8


def choose_cameras(gaussians: GaussianScene, viewpoints: Points, rng: Generator) -> CameraSampler:
    """Choose exterior cameras, unless far more splats are visible from the interior.

    Parameters
    ----------
    viewpoints : shape (viewpoint_count, 3)
        If there are any, the cameras lie in the free space around them.
    """
    probe_indices = gaussians.sample_indices(gaussians.alphas, PROBE_COUNT)
    probes, radii = gaussians.centers[probe_indices], gaussians.bounding_radii[probe_indices]
    if len(viewpoints):
        logger.info("Splat cameras: around %d given viewpoints", len(viewpoints))
        return _make_interior_sampler(gaussians, viewpoints, probes, rng)

    def compute_visibility(origins: Points) -> Mask:
        """Test whether each view's ray reaches each probe; shape (view_count, PROBE_COUNT)."""
        starts, offsets = np.broadcast_arrays(origins, probes - origins)
        depths = gaussians.cast_rays(
            starts.reshape(-1, 3), normalize_rows(offsets.reshape(-1, 3))
        ).depths
        return depths.reshape(-1, PROBE_COUNT) >= np.linalg.norm(offsets, axis=2) - radii

    distance = CAMERA_DISTANCE_IN_RADII * np.median(
        np.linalg.norm(probes - np.median(probes, axis=0), axis=1) + radii
    )
    camera_offsets = distance * _sample_directions(VIEW_COUNT // 2 * PROBE_COUNT, rng).reshape(
        -1, PROBE_COUNT, 3
    )
    is_front_visible, is_back_visible = (
        compute_visibility(probes + camera_offsets),
        compute_visibility(probes - camera_offsets),
    )
    if (
        required_fraction := MIN_INTERIOR_VISIBILITY_RATIO
        * (is_front_visible | is_back_visible).any(axis=0).mean()
    ) < 1:
        # The midpoint of two splats is usually in free space.
        candidates = rng.choice(probes, (2, VIEW_COUNT)).mean(axis=0)
        best_candidate = candidates[[compute_visibility(candidates[:, None]).sum(axis=1).argmax()]]
        interior_sampler = _make_interior_sampler(gaussians, best_candidate, probes, rng)
        if (
            compute_visibility(np.array([interior_sampler(probes) for _ in range(VIEW_COUNT)]))
            .any(axis=0)
            .mean()
            > required_fraction
        ):
            logger.info(
                "Splat cameras: interior, which shows over %g times as many splats as the exterior",
                MIN_INTERIOR_VISIBILITY_RATIO,
            )
            return interior_sampler
    is_two_sided = (is_front_visible & is_back_visible).mean(axis=0) > 0.5
    return _make_exterior_sampler(distance, _estimate_up_direction(probes, is_two_sided), rng)


def _estimate_up_direction(probes: Points, is_two_sided: Mask) -> Floats:
    """Return the normal of a ground plane, toward the objects on it; zero if there is none.

    The ground consists of the probes that are visible from both sides.
    """
    if is_two_sided.mean() > MIN_GROUND_FRACTION:
        ground = fit_planes(probes, np.flatnonzero(is_two_sided).astype(np.int32)[None])
        heights = (probes - ground.centers) @ ground.normals[0]
        imbalance = np.mean(
            np.sign(heights)
            * (np.abs(heights) > MIN_OBJECT_HEIGHT_IN_SIGMAS * ground.standard_deviations[0, 0])
        )
        if (
            ground.relative_thickness[0] < MAX_GROUND_THICKNESS
            and abs(imbalance) > MIN_SIGNIFICANT_FRACTION
        ):
            return np.sign(imbalance) * ground.normals[0]
    return np.zeros(3)


def _make_exterior_sampler(distance: float, up: Floats, rng: Generator) -> CameraSampler:
    """Sample cameras at `distance`, in the hemisphere of `up`, or all around if `up` is zero."""
    logger.info("Splat cameras: exterior, %s", "above a ground plane" if up.any() else "all around")

    def sample_cameras(targets: Points) -> Points:
        directions = _sample_directions(len(targets), rng)
        directions[directions @ up < 0] *= -1
        return targets + distance * normalize_rows(directions + MIN_ELEVATION_SLOPE * up)

    return sample_cameras


def _make_interior_sampler(
    gaussians: GaussianScene, starts: Points, probes: Points, rng: Generator
) -> CameraSampler:
    """Sample cameras from the ends of random walks through the free space around `starts`.

    There is one walk per probe, and the distance to that probe also bounds each step.
    """
    positions = rng.choice(starts, len(probes))
    for _ in range(WALK_STEP_COUNT):
        directions = _sample_directions(len(positions), rng)
        clearances = np.minimum(
            gaussians.cast_rays(positions, directions).depths,
            np.linalg.norm(probes - positions, axis=1),
        )
        positions = (
            positions
            + directions
            * (clearances * rng.uniform(0, MAX_STEP_FRACTION, len(clearances)))[:, None]
        )
    return lambda targets: rng.choice(positions, len(targets))


def _sample_directions(count: int, rng: Generator) -> Points:
    return normalize_rows(rng.normal(size=(count, 3)))
