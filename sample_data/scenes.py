"""A room, a street and a tunnel, and simulated range sensors that scan them from inside.

A scene is a signed distance function as in `shapes`, but in meters, with z up.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
from scanner import cast_rays, generate_correlated_noise
from scipy import ndimage

# In meters: the base range difference between neighboring rays that marks an occlusion edge.
# It is also the standard deviation of an outlier's range error.
EDGE_RANGE_JUMP = 0.3


def evaluate_box_sdf(x, y, z, center, size):
    """Evaluate the SDF of an axis-aligned box. `size` holds its three side lengths."""
    offsets = [np.abs(a - c) - s / 2 for a, c, s in zip((x, y, z), center, size, strict=True)]
    exterior_distance = np.sqrt(sum(np.maximum(offset, 0) ** 2 for offset in offsets))
    return exterior_distance + np.minimum(reduce(np.maximum, offsets), 0)


def evaluate_room_sdf(x, y, z):
    """Evaluate a room of 5 x 4 x 2.6 m, with a desk, a cabinet, a column and a ball."""
    distances = [
        -evaluate_box_sdf(x, y, z, (0, 0, 1.3), (5, 4, 2.6)),
        evaluate_box_sdf(x, y, z, (0.4, 0.2, 0.38), (1.4, 0.7, 0.76)),
        evaluate_box_sdf(x, y, z, (2.25, -1.1, 0.9), (0.5, 1.2, 1.8)),
        np.hypot(x + 0.9, y - 1.1) - 0.18,
        np.sqrt((x - 0.3) ** 2 + (y - 0.2) ** 2 + (z - 0.98) ** 2) - 0.22,
    ]
    return reduce(np.minimum, distances)


def evaluate_street_sdf(x, y, z):
    """Evaluate a street between two rows of staggered facades, with vans and posts."""
    periodic_x = np.mod(x, 16) - 8
    distances = [
        z,
        evaluate_box_sdf(x, np.abs(y), z, (0, 12, 3), (200, 6, 6)),
        evaluate_box_sdf(periodic_x, np.abs(y), z, (0, 9, 3), (8, 3, 6)),
        evaluate_box_sdf(periodic_x, y, z, (3, 4, 0.8), (4.5, 2, 1.6)),
        np.maximum(np.hypot(periodic_x + 4, y + 5) - 0.25, z - 4),
    ]
    return reduce(np.minimum, distances)


def evaluate_tunnel_sdf(x, y, z):
    """Evaluate a tunnel 24 m long and 3 m in diameter, open at both ends."""
    return np.maximum(1.5 - np.hypot(y, z - 1.5), np.abs(x) - 12)


class SceneScan(NamedTuple):
    points: np.ndarray  # shape (point_count, 3)
    viewpoints: np.ndarray  # shape (point_count, 3): the sensor position of each point
    inliers: np.ndarray  # shape (point_count,), boolean


@dataclass(frozen=True)
class RangeSensor:
    """The ray pattern and error model of a panoramic scanner or a depth camera."""

    row_count: int
    column_count: int
    elevation_range: tuple[float, float] | None  # in degrees if panoramic; None for a camera
    noise: float  # standard deviation of the range; for a camera, at 1 m, growing quadratically
    disparity_step: float = 0.0  # the quantization step of 1 / depth; 0 for none
    mixed_pixel_fraction: float = 0.3  # of the rays at an edge, with a range behind the surface
    outlier_fraction: float = 0.002
    max_range: float = 25.0

    def scan(self, scene, positions, *, target=(0, 0, 0.8), seed=0):
        """Scan `scene` from each of `positions`, and shuffle. A camera is aimed at `target`."""
        rng = np.random.default_rng(seed)
        views = [self._scan_view(scene, np.array(eye, float), target, rng) for eye in positions]
        order = rng.permutation(sum(len(view.points) for view in views))
        return SceneScan(*(np.concatenate(arrays)[order] for arrays in zip(*views, strict=True)))

    def _scan_view(self, scene, eye, target, rng):
        rays, axis_cosines = self._generate_rays(eye, target)
        shape = axis_cosines.shape
        exact_ranges, _ = cast_rays(scene, eye, rays.reshape(-1, 3), 0, self.max_range, 1.0, 0.1)
        exact_ranges = exact_ranges.reshape(shape)
        is_hit = np.isfinite(exact_ranges)
        ranges = np.where(is_hit, exact_ranges, self.max_range)
        range_jumps = ndimage.maximum_filter(ranges, 3) - ranges
        errors = self.noise * rng.normal(size=shape)
        if self.elevation_range is None:
            errors = (errors + self.noise * generate_correlated_noise(shape, 2.5, rng)) * ranges**2
        ranges = ranges + errors
        if step := self.disparity_step:
            ranges = 1 / (step * np.round(1 / (ranges * axis_cosines * step))) / axis_cosines
        is_edge = range_jumps > EDGE_RANGE_JUMP + 0.2 * exact_ranges
        is_mixed = is_edge & (rng.random(shape) < self.mixed_pixel_fraction)
        is_outlier = rng.random(shape) < self.outlier_fraction
        ranges += is_mixed * np.minimum(range_jumps, 1) * rng.random(shape)
        ranges += is_outlier * rng.normal(0, EDGE_RANGE_JUMP, shape)
        points = eye + ranges[is_hit, None] * rays[is_hit]
        return SceneScan(
            points, np.broadcast_to(eye, points.shape), ~(is_mixed | is_outlier)[is_hit]
        )

    def _generate_rays(self, eye, target):
        """Return each pixel's unit ray, and its cosine to the optical axis (1 if panoramic)."""
        if self.elevation_range is not None:
            azimuths, elevations = np.meshgrid(
                np.linspace(0, 2 * np.pi, self.column_count, endpoint=False),
                np.radians(np.linspace(*self.elevation_range, self.row_count)),
            )
            rays = [
                np.cos(elevations) * np.cos(azimuths),
                np.cos(elevations) * np.sin(azimuths),
                np.sin(elevations),
            ]
            return np.dstack(rays), np.ones(azimuths.shape)
        forward = (target - eye) / np.linalg.norm(target - eye)
        right = np.cross(forward, [0, 0, 1]) / np.hypot(*forward[:2])
        x, y = np.meshgrid(*(np.arange(n) - n / 2 for n in (self.column_count, self.row_count)))
        camera_rays = np.dstack([x, y, np.full_like(x, 0.85 * self.column_count)])
        camera_rays /= np.linalg.norm(camera_rays, axis=2, keepdims=True)
        return camera_rays @ [right, np.cross(forward, right), forward], camera_rays[..., 2]


TRIPOD_SCANNER = RangeSensor(110, 280, (-60, 87), noise=0.003)
SPINNING_LIDAR = RangeSensor(32, 1000, (-24, 10), noise=0.012, mixed_pixel_fraction=0.1)
DEPTH_CAMERA = RangeSensor(
    180, 240, None, noise=0.0006, disparity_step=0.003, mixed_pixel_fraction=0.2
)

ROOM_CORNER_POSITIONS = [(-2.2, -1.6, 1.5), (1.9, 1.6, 1.6), (1.4, -1.7, 1.4)]
# Each value is a scene, a sensor and the sensor's positions.
SCAN_SETUPS = {
    "room, one tripod": (evaluate_room_sdf, TRIPOD_SCANNER, [(-1.2, -0.7, 1.5)]),
    "room, three tripods": (
        evaluate_room_sdf,
        TRIPOD_SCANNER,
        [(-1.5, -0.8, 1.5), (0.9, -1.1, 1.4), (1.4, 1.2, 1.6)],
    ),
    "room, one depth frame": (evaluate_room_sdf, DEPTH_CAMERA, ROOM_CORNER_POSITIONS[:1]),
    "room, three depth frames": (evaluate_room_sdf, DEPTH_CAMERA, ROOM_CORNER_POSITIONS),
    "street, one turn": (evaluate_street_sdf, SPINNING_LIDAR, [(0.5, 0, 1.8)]),
    "street, a drive": (
        evaluate_street_sdf,
        SPINNING_LIDAR,
        [(x, 0.1 * x, 1.8) for x in (-6, -2, 2, 6)],
    ),
    "tunnel": (evaluate_tunnel_sdf, TRIPOD_SCANNER, [(x, 0.2, 1.3) for x in (-8, 0, 8)]),
}


def simulate_scene_scan(name, seed=0):
    """Simulate the scan `SCAN_SETUPS[name]`."""
    scene, sensor, positions = SCAN_SETUPS[name]
    return sensor.scan(scene, positions, seed=seed)


def compute_front_facing_fraction(scene, mesh):
    """Compute the fraction of the mesh area whose normal points into the scene's free space."""
    corners = mesh.vertices[mesh.faces]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    centroids, double_areas = corners.mean(axis=1), np.linalg.norm(normals, axis=1)
    offset_points = centroids + 1e-4 * normals / (double_areas[:, None] + 1e-100)
    return double_areas @ (scene(*offset_points.T) > scene(*centroids.T)) / double_areas.sum()
