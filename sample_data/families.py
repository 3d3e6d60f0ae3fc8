"""Random thin-walled parts and random scenes, shared by the tests and the benchmarks.

Every seed is another case, so a change is judged by its failure rate and not by a few shapes. The
solids are signed distance functions as in `shapes`. A part fits in the unit ball, and a scene is in
meters.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from scanner import SCANNERS
from scenes import DEPTH_CAMERA, TRIPOD_SCANNER, compute_front_facing_fraction, evaluate_box_sdf
from scipy.spatial.transform import Rotation

import dtmrecon
from dtmrecon.mesh.queries.distance import find_closest_faces

# A part fails if over MAX_ERROR_FRACTION of its mesh or of its scan is this far from the other.
TOLERANCE, MAX_ERROR_FRACTION = 0.025, 0.02
WALL_THICKNESS_RANGE = (0.04, 0.12)


class PartCase(NamedTuple):
    name: str
    sdf: Callable
    genus: int
    points: np.ndarray
    inliers: np.ndarray


class SceneCase(NamedTuple):
    name: str
    sdf: Callable
    rotation: Rotation  # from the scene's coordinates to those of `points`
    points: np.ndarray


def make_bowl(rng, wall):
    radius, rim_height = rng.uniform(0.7, 0.9), rng.uniform(-0.2, 0.3)
    return 0, lambda x, y, z: np.maximum(
        np.abs(np.sqrt(x * x + y * y + z * z) - radius) - wall / 2, z - rim_height
    )


def make_tray(rng, wall):
    size = rng.uniform([1.0, 0.7, 0.3], [1.4, 1.1, 0.6])
    return 0, lambda *p: np.maximum(
        evaluate_box_sdf(*p, (0, 0, 0), size),
        -evaluate_box_sdf(*p, (0, 0, wall), size - [2 * wall, 2 * wall, 0]),
    )


def make_funnel(rng, wall):
    radius, slope, half_height = rng.uniform([0.45, 0.0, 0.3], [0.55, 0.4, 0.55])
    return 1, lambda x, y, z: np.maximum(
        np.abs(np.hypot(x, y) - radius - slope * z) / np.hypot(1, slope) - wall / 2,
        np.abs(z) - half_height,
    )


def make_channel(rng, wall):
    """Make a U-shaped profile with one bore through both flanges."""
    size, bore_radius = rng.uniform([1.2, 0.6, 0.6], [1.5, 0.9, 0.8]), rng.uniform(0.1, 0.17)

    def evaluate_sdf(x, y, z):
        outer = evaluate_box_sdf(x, y, z, (0, 0, 0), size)
        inner = evaluate_box_sdf(x, y, z, (0, 0, wall), size + [1, -2 * wall, 0])
        return np.maximum(np.maximum(outer, -inner), bore_radius - np.hypot(x, z))

    return 2, evaluate_sdf


def make_wheel(rng, wall):
    """Make a rim with four spokes, all of them rods."""
    radius = rng.uniform(0.7, 0.85)

    def evaluate_sdf(x, y, z):
        radial_offset = np.hypot(x, y) - radius
        spokes = np.maximum(np.hypot(np.minimum(np.abs(x), np.abs(y)), z), radial_offset)
        return np.minimum(np.hypot(radial_offset, z), spokes + 0.005) - 0.015 - wall / 2

    return 4, evaluate_sdf


def make_plate(rng, wall):
    """Make a plate with a boss, and four bolt holes."""
    size, hole_radius = (*rng.uniform(1.0, 1.35, 2), wall), rng.uniform(0.08, 0.12)

    def evaluate_sdf(x, y, z):
        boss = np.maximum(np.hypot(x, y) - 0.18, np.abs(z - 0.2) - 0.2)
        body = np.minimum(evaluate_box_sdf(x, y, z, (0, 0, 0), size), boss)
        return np.maximum(body, hole_radius - np.hypot(np.abs(x) - 0.3, np.abs(y) - 0.3))

    return 4, evaluate_sdf


PART_FAMILIES = (make_bowl, make_tray, make_funnel, make_channel, make_wheel, make_plate)


def generate_part_case(seed, point_count=40_000):
    """Scan a random part. Thirty consecutive seeds pair each family with each scanner."""
    rng = np.random.default_rng(seed)
    make_part, scanner = PART_FAMILIES[seed % len(PART_FAMILIES)], [*SCANNERS][seed % len(SCANNERS)]
    genus, sdf = make_part(rng, np.exp(rng.uniform(*np.log(WALL_THICKNESS_RANGE))))
    scan = SCANNERS[scanner].scan(sdf, radius=1.0, count=point_count, seed=seed)
    name = f"{seed}: {make_part.__name__.removeprefix('make_')}, {scanner}"
    return PartCase(name, sdf, genus, scan.points, scan.inliers)


def evaluate_part(case):
    """Reconstruct a part. Return whether it is an accurate solid, and has the right genus."""
    try:
        mesh = dtmrecon.reconstruct(case.points)
    except dtmrecon.NoSurfaceError:
        return False, False
    statistics = dtmrecon.info(mesh)
    errors = (
        np.abs(case.sdf(*dtmrecon.sample(mesh, count=10_000).points.T)),
        find_closest_faces(mesh, case.points[case.inliers][:10_000])[0],
    )
    is_solid = statistics["closed"] and statistics["volume"] > 0
    is_accurate = all((values > TOLERANCE).mean() < MAX_ERROR_FRACTION for values in errors)
    has_topology = (statistics["parts"], statistics["genus"]) == (1, case.genus)
    return is_solid and is_accurate, is_solid and has_topology


def make_furnished_scene(rng, has_walls):
    """Make a floor with boxes and columns in a ring around the origin, in a room if `has_walls`."""
    room_size = rng.uniform([5, 5, 2.4], [8, 7, 3.2])
    angles = rng.uniform(0, 2 * np.pi, 7)
    positions = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(1.5, 2.2, (7, 1))
    sizes = rng.uniform([0.4, 0.4, 0.4], [1.1, 1.1, 1.8], (7, 3))

    def evaluate_sdf(x, y, z):
        walls = -evaluate_box_sdf(x, y, z, (0, 0, room_size[2] / 2), room_size)
        distances = [walls if has_walls else np.maximum(z, np.hypot(x, y) - 6)]
        for index, ((a, b), size) in enumerate(zip(positions, sizes, strict=True)):
            distances.append(
                evaluate_box_sdf(x, y, z, (a, b, size[2] / 2), size)
                if index % 2
                else np.maximum(np.hypot(x - a, y - b) - size[0] / 4, np.abs(z - 0.7) - 0.7)
            )
        return reduce(np.minimum, distances)

    return evaluate_sdf


def average_voxels(points, voxel_size):
    labels = np.unique(points // voxel_size, axis=0, return_inverse=True)[1].ravel()
    sums = np.column_stack([np.bincount(labels, column) for column in points.T])
    return sums / np.bincount(labels)[:, None]


def generate_scene_case(seed):
    """Scan a random scene, destroy the scan pattern, and rotate it. Eight seeds cover all kinds."""
    rng = np.random.default_rng(seed)
    has_walls, is_panoramic, is_voxelized = (bool(seed >> bit & 1) for bit in range(3))
    sdf = make_furnished_scene(rng, has_walls)
    sensor = TRIPOD_SCANNER if is_panoramic else replace(DEPTH_CAMERA, max_range=5.0)
    positions = rng.uniform([-0.6, -0.6, 1.3], [0.6, 0.6, 1.8], (2, 3))
    points = sensor.scan(sdf, positions, target=np.array([2.0, 0.5, 0.5]), seed=seed).points
    points = (
        average_voxels(points, 0.08 if is_panoramic else 0.04)
        if is_voxelized
        else points[:15_000] + rng.normal(0, 0.005, points[:15_000].shape)
    )
    rotation = Rotation.from_quat(rng.normal(size=4))
    name = ", ".join(
        [
            f"{seed}: {'room' if has_walls else 'yard'}",
            "tripod" if is_panoramic else "depth camera",
            "voxelized" if is_voxelized else "thinned",
        ]
    )
    return SceneCase(name, sdf, rotation, rotation.apply(points))


def evaluate_scene(case):
    """Reconstruct a scene and return the fraction that faces free space."""
    mesh = dtmrecon.reconstruct(case.points)
    unrotated = dtmrecon.Mesh(case.rotation.inv().apply(np.array(mesh.vertices)), mesh.faces)
    return compute_front_facing_fraction(case.sdf, unrotated)
