"""A simulated range scanner, shared by the tests, the benchmarks and the sample data.

It casts rays at a solid from several viewpoints around it. As in a real scan, noise is along the
rays, density depends on the incidence angle, occluded regions are empty, and outliers are near the
surface.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

# The distance from the scanner to the center of the solid, in bounding radii.
STANDOFF_IN_RADII = 4.0
# A ray below this cosine to the surface normal has no return.
MIN_INCIDENCE_COSINE = 0.2


class ObjectScan(NamedTuple):
    points: np.ndarray  # shape (point_count, 3)
    normals: np.ndarray  # shape (point_count, 3): the exact normal where each ray hit
    inliers: np.ndarray  # shape (point_count,), boolean


@dataclass(frozen=True)
class Scanner:
    """The error model of an object scanner. Lengths are fractions of the bounding radius."""

    noise: float = 0.001  # standard deviation of independent range noise
    correlated_noise: float = 0.0  # that of range noise correlated between neighboring rays
    registration_error: float = 0.0  # that of each view's translation, and rotation in radians
    outlier_fraction: float = 0.01  # of the rays, with an independent gross range error
    flake_fraction: float = 0.0  # of the rays, in connected patches with a common range error
    mixed_pixel_fraction: float = 0.0  # of the silhouette rays, with a range behind the surface
    row_stride: int = 1  # only every row_stride-th row is scanned
    view_count: int = 12

    def scan(self, sdf, *, radius, count, center=(0, 0, 0), seed=0):
        """Scan about `count` points, in random order.

        `sdf` is a function from `shapes` whose solid fits in the ball of `center` and `radius`.
        """
        rng = np.random.default_rng(seed)
        poses = Rotation.from_quat(rng.normal(size=4)) * _generate_poses(self.view_count)
        # A low-resolution pass determines the resolution that yields `count` hits.
        hit_count = sum(
            np.isfinite(_render_view(sdf, center, radius, pose, 48, 1)[2]).sum() for pose in poses
        )
        resolution = round(48 * (count * self.row_stride / hit_count) ** 0.5)
        views = [self._scan_view(sdf, center, radius, pose, resolution, rng) for pose in poses]
        order = rng.permutation(sum(len(view.points) for view in views))
        return ObjectScan(*(np.concatenate(arrays)[order] for arrays in zip(*views, strict=True)))

    def _scan_view(self, sdf, center, radius, pose, resolution, rng):
        eye, rays, ranges, normals = _render_view(
            sdf, center, radius, pose, resolution, self.row_stride
        )
        is_hit, shape = np.isfinite(ranges), ranges.shape
        errors = self.noise * rng.normal(size=shape)
        errors += self.correlated_noise * generate_correlated_noise(shape, 2.5, rng)
        is_outlier = rng.random(shape) < self.outlier_fraction
        is_mixed = ~ndimage.binary_erosion(is_hit) & (rng.random(shape) < self.mixed_pixel_fraction)
        flake_field = generate_correlated_noise(shape, 3, rng)
        flake_labels, flake_count = ndimage.label(
            flake_field > np.quantile(flake_field, 1 - self.flake_fraction)
        )
        flake_offsets = np.append(
            0, rng.choice([-1, 1], flake_count) * rng.uniform(0.06, 0.2, flake_count)
        )
        errors += flake_offsets[flake_labels] + is_outlier * rng.normal(0, 0.2, shape)
        errors += is_mixed * rng.uniform(0, 0.3, shape)

        points = eye + (ranges + radius * errors)[is_hit, None] * rays[is_hit] - center
        rotation = Rotation.from_rotvec(rng.normal(0, self.registration_error, 3))
        points = (
            rotation.apply(points) + center + rng.normal(0, self.registration_error * radius, 3)
        )
        inliers = ~(is_outlier | is_mixed | (flake_labels > 0))[is_hit]
        return ObjectScan(points, normals[is_hit], inliers)


SCANNERS = {
    "structured light": Scanner(),
    "misregistered": Scanner(registration_error=0.002),
    "time of flight": Scanner(noise=0.01, mixed_pixel_fraction=0.5),
    "stereo": Scanner(correlated_noise=0.002, flake_fraction=0.03, mixed_pixel_fraction=0.2),
    "line laser": Scanner(noise=0.0006, row_stride=12, view_count=8),
}


def _generate_poses(count):
    """Generate rotations that map the z axis to the directions of a Fibonacci sphere."""
    indices = np.arange(count) + 0.5
    angles = np.column_stack([indices * 2.39996, np.arccos(1 - 2 * indices / count), indices])
    return Rotation.from_euler("ZYZ", angles)


def _render_view(sdf, center, radius, pose, resolution, row_stride):
    """Return the eye, and images of the rays, ranges and normals. A miss has infinite range."""
    tangents = np.linspace(-1, 1, resolution) / (STANDOFF_IN_RADII**2 - 1) ** 0.5
    x, y = np.meshgrid(tangents, tangents[row_stride // 2 :: row_stride])
    rays = pose.apply(np.stack([x, y, -np.ones_like(x)], axis=-1).reshape(-1, 3))
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    eye = center + pose.apply([0, 0, STANDOFF_IN_RADII * radius])
    range_limits = (STANDOFF_IN_RADII - 1) * radius, (STANDOFF_IN_RADII + 1) * radius
    ranges, normals = cast_rays(sdf, eye, rays, *range_limits, radius, MIN_INCIDENCE_COSINE)
    return eye, rays.reshape(*x.shape, 3), ranges.reshape(x.shape), normals.reshape(*x.shape, 3)


def cast_rays(sdf, eye, rays, min_range, max_range, scale, min_cosine):
    """Intersect rays with the zero level set of `sdf`, by sphere tracing (Hart, 1996).

    Parameters
    ----------
    eye : shape (3,), the common origin
    rays : shape (ray_count, 3), unit directions
    scale : the approximate size of the solid, which sets the tolerances
    min_cosine : a hit below this incidence cosine counts as a miss

    Returns
    -------
    ranges : shape (ray_count,), infinite for a miss
    normals : shape (ray_count, 3)
    """
    ranges, active = np.full(len(rays), float(min_range)), np.arange(len(rays))
    for _ in range(300):
        steps = 0.8 * sdf(*(eye + ranges[active, None] * rays[active]).T)
        ranges[active] += steps
        active = active[(np.abs(steps) > 1e-6 * scale) & (ranges[active] < max_range)]
    hits, offsets = eye + ranges[:, None] * rays, 1e-5 * scale * np.eye(3)
    normals = np.column_stack([sdf(*(hits + h).T) - sdf(*(hits - h).T) for h in offsets])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-300
    is_grazing = -np.einsum("nx,nx->n", normals, rays) < min_cosine
    ranges[is_grazing | (np.abs(sdf(*hits.T)) > 1e-4 * scale)] = np.inf
    return ranges, normals


def generate_correlated_noise(shape, correlation_length, rng):
    """Generate Gaussian noise of unit variance, correlated over `correlation_length` pixels."""
    field = ndimage.gaussian_filter(rng.normal(size=shape), correlation_length)
    return field / field.std()
