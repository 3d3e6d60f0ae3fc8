"""Simulated airborne lidar surveys of synthetic landscapes, whose ground height is known exactly.

Lengths are in meters. `positions` are horizontal coordinates, of shape (position_count, 2).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

# LAS classification codes.
UNCLASSIFIED_CLASS = 1
GROUND_CLASS = 2
LOW_NOISE_CLASS = 7
HIGH_NOISE_CLASS = 18
# Standard deviations of a return's position.
HORIZONTAL_ERROR = 0.12
VERTICAL_ERROR = 0.04


class AirborneSurvey(NamedTuple):
    points: np.ndarray  # shape (point_count, 3)
    classes: np.ndarray  # shape (point_count,): the true LAS classes
    is_last_return: np.ndarray  # shape (point_count,)
    ground_height: Callable[[np.ndarray], np.ndarray]  # maps positions to the true heights


class Landscape(NamedTuple):
    rms_slope: float = 0.05  # the root mean square gradient of the hills
    forest_fraction: float = 0.0  # of the area
    houses_per_hectare: float = 0.0
    has_halls: bool = False  # buildings with roofs of a hectare or more
    bench_height: float = 0.0  # the height of terraces cut into the hills; 0 for none
    has_roads: bool = False  # embankments, with bridges where they cross a cutting


LANDSCAPES = {
    "village": Landscape(rms_slope=0.15, forest_fraction=0.25, houses_per_hectare=6),
    "forest": Landscape(rms_slope=0.45, forest_fraction=0.8),
    "quarry": Landscape(rms_slope=0.35, forest_fraction=0.08, bench_height=9.0),
    "terraces": Landscape(
        rms_slope=0.2, forest_fraction=0.15, houses_per_hectare=2, bench_height=2.5
    ),
    "roads": Landscape(forest_fraction=0.08, houses_per_hectare=0.5, has_roads=True),
    "industry": Landscape(
        rms_slope=0.02, forest_fraction=0.05, houses_per_hectare=3, has_halls=True
    ),
}
# Roads and halls repeat with this period, so that their density is independent of the survey size.
LAYOUT_PERIOD = 320.0


def simulate_airborne_survey(
    name: str,
    *,
    size: float = LAYOUT_PERIOD,
    density: float = 1.0,
    noise_fraction: float = 0.001,
    seed: int = 0,
) -> AirborneSurvey:
    """Simulate a survey of `LANDSCAPES[name]`.

    Parameters
    ----------
    size : the side length of the square survey
    density : pulses per square meter
    noise_fraction : the number of low and high noise points, as a fraction of the pulses
    """
    landscape, rng = LANDSCAPES[name], np.random.default_rng(seed)
    hill_field = _make_random_field(rng, 400.0, landscape.rms_slope)
    forest_field = _make_random_field(rng, 150.0, 1.0)
    layout_angle = rng.uniform(0, np.pi)

    def compute_ground_height(positions: np.ndarray) -> np.ndarray:
        heights = hill_field(positions)
        if landscape.bench_height:
            heights = _apply_terraces(heights, landscape.bench_height)
        if landscape.has_roads:
            heights = heights + _compute_road_heights(_to_layout(positions, size, layout_angle))[0]
        return heights

    positions = generate_pulse_positions(rng, size, density)
    layout_positions = _to_layout(positions, size, layout_angle)
    ground_heights = compute_ground_height(positions)
    house_count = round(landscape.houses_per_hectare * size**2 / 1e4)
    surface_heights = np.maximum(
        ground_heights, _generate_roof_heights(rng, positions, compute_ground_height, house_count)
    )
    if landscape.has_roads:
        bridge_heights = hill_field(positions) + _compute_road_heights(layout_positions)[1]
        surface_heights = np.maximum(surface_heights, bridge_heights)
    if landscape.has_halls:
        hall_heights = _compute_hall_heights(layout_positions)
        surface_heights = np.where(hall_heights > 0, ground_heights + hall_heights, surface_heights)
    is_structure = surface_heights > ground_heights + 0.1

    first_offsets, last_offsets = _generate_vegetation_returns(
        rng, positions, forest_field, landscape.forest_fraction
    )
    first_offsets[is_structure] = last_offsets[is_structure] = 0
    has_two_returns = first_offsets > last_offsets + 2  # closer returns are not resolved
    last_returns = np.c_[positions, surface_heights + last_offsets]
    first_returns = np.c_[positions, surface_heights + first_offsets][has_two_returns]
    points = np.vstack([last_returns, first_returns])
    classes = np.r_[
        np.where(is_structure | (last_offsets > 0), UNCLASSIFIED_CLASS, GROUND_CLASS),
        np.full(len(first_returns), UNCLASSIFIED_CLASS),
    ]
    points += rng.normal(size=points.shape) * [HORIZONTAL_ERROR, HORIZONTAL_ERROR, VERTICAL_ERROR]

    noise_points, noise_classes = _generate_noise_points(
        rng, size, compute_ground_height, round(noise_fraction * len(positions))
    )
    is_last_return = np.repeat(
        [True, False, True], [len(last_returns), len(first_returns), len(noise_points)]
    )
    return AirborneSurvey(
        np.vstack([points, noise_points]),
        np.r_[classes, noise_classes].astype("u1"),
        is_last_return,
        compute_ground_height,
    )


def compute_kappa(predicted: np.ndarray, expected: np.ndarray) -> float:
    """Compute Cohen's kappa of two boolean masks, in percent."""
    chance_agreement = predicted.mean() * expected.mean() + (1 - predicted.mean()) * (
        1 - expected.mean()
    )
    return float(100 * ((predicted == expected).mean() - chance_agreement) / (1 - chance_agreement))


def generate_pulse_positions(rng: np.random.Generator, size: float, density: float) -> np.ndarray:
    """Generate a jittered grid over a square of side `size`, with `density` pulses per m²."""
    nodes_per_side = round(size * density**0.5)
    nodes = np.indices((nodes_per_side, nodes_per_side)).reshape(2, -1).T + 0.5
    return (nodes + rng.uniform(-0.35, 0.35, nodes.shape)) * size / nodes_per_side


def _make_random_field(
    rng: np.random.Generator, max_wavelength: float, rms_slope: float
) -> Callable:
    """Make a function of positions that is a sum of plane waves in random directions."""
    wavelengths = max_wavelength * 0.8 ** np.arange(18)
    angles, phases = rng.uniform(0, 2 * np.pi, (2, len(wavelengths)))
    wave_vectors = 2 * np.pi * np.c_[np.cos(angles), np.sin(angles)] / wavelengths[:, None]
    slopes = wavelengths**0.5 * rms_slope * np.sqrt(2 / wavelengths.sum())
    waves = list(zip(slopes * wavelengths / (2 * np.pi), wave_vectors, phases, strict=True))
    return lambda positions: sum(
        amplitude * np.sin(positions @ wave_vector + phase)
        for amplitude, wave_vector, phase in waves
    )


def _apply_terraces(heights: np.ndarray, bench_height: float) -> np.ndarray:
    """Cut benches that keep 1/10 of the slope, between risers that take 1/8 of the width."""
    levels, fractions = np.divmod(heights / bench_height, 1)
    return 0.1 * heights + 0.9 * bench_height * (levels + np.clip(8 * fractions - 3.5, 0, 1))


def _to_layout(positions: np.ndarray, size: float, angle: float) -> np.ndarray:
    """Convert to coordinates along and across the roads, relative to the nearest crossing."""
    rotation = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
    rotated = (positions - size / 2) @ rotation
    return (rotated + LAYOUT_PERIOD / 2) % LAYOUT_PERIOD - LAYOUT_PERIOD / 2


def _compute_road_heights(layout_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the height offsets of an embankment with a cutting, and of the bridge deck."""
    along, across = np.abs(layout_positions).T
    embankment = np.clip(6 - (across - 5) / 1.5, 0, 6)
    levee = np.clip(2.5 - (np.abs(across - 90) - 1.5) / 1.5, 0, 2.5)
    ground_offsets = np.minimum(embankment + levee, -3 + np.maximum(along - 12, 0) / 1.2)
    return ground_offsets, np.where(across < 5, 6, -np.inf)


def _compute_hall_heights(layout_positions: np.ndarray) -> np.ndarray:
    """Compute the heights above ground of a hall with a tower, and of a courtyard building."""
    x, y = layout_positions.T
    hall = 9.0 * ((abs(x + 50) < 55) & (abs(y) < 80)) + 8.0 * (np.hypot(x + 40, y) < 12)
    courtyard_distances = np.maximum(abs(x - 70), abs(y))
    return hall + 14.0 * ((courtyard_distances > 18) & (courtyard_distances < 34))


def _generate_roof_heights(
    rng: np.random.Generator, positions: np.ndarray, ground_height: Callable, house_count: int
) -> np.ndarray:
    """Generate gabled and flat roofs, and return their height at each position, or -inf."""
    if not house_count:
        return np.full(len(positions), -np.inf)
    centers = positions[rng.choice(len(positions), house_count)]
    house_indices = cKDTree(centers).query(positions)[1]
    angle, half_length, half_width, eave_height, pitch = rng.uniform(
        [0, 5, 3, 3, -0.4], [np.pi, 12, 7, 9, 0.9], (house_count, 5)
    )[house_indices].T
    x, y = (positions - centers[house_indices]).T
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    roof_heights = (
        ground_height(centers)[house_indices]
        + eave_height
        + np.maximum(pitch, 0) * (half_width - abs(across))
    )
    return np.where((abs(along) < half_length) & (abs(across) < half_width), roof_heights, -np.inf)


def _generate_vegetation_returns(
    rng: np.random.Generator, positions: np.ndarray, forest_field: Callable, forest_fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Generate trees and shrubs, and return each pulse's first and last height above ground."""
    centers = positions[rng.choice(len(positions), 1 + int(np.ptp(positions, axis=0).prod() / 30))]
    forest_scores = forest_field(centers)
    centers = centers[
        (forest_scores >= np.quantile(forest_scores, 1 - forest_fraction))
        | (rng.random(len(centers)) < 0.02)
    ]
    distances, tree_indices = cKDTree(centers).query(positions)
    tree_heights = rng.choice([2.0, 6.0, 15.0, 22.0], len(centers)) * rng.uniform(
        0.7, 1.3, len(centers)
    )
    crown_profile = np.clip(1 - (distances / (1.5 + tree_heights[tree_indices] / 5)) ** 2, 0, 1)
    first_offsets = np.where(
        crown_profile > 0, tree_heights[tree_indices] * (0.5 + 0.5 * crown_profile), 0
    )
    # A third of the pulses reach the ground, and the others end inside the crown.
    last_offsets = (
        first_offsets * rng.uniform(0.4, 1, len(positions)) * (rng.random(len(positions)) > 1 / 3)
    )
    return first_offsets, last_offsets


def _generate_noise_points(
    rng: np.random.Generator, size: float, ground_height: Callable, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Generate noise points and their classes.

    One third each are clusters of 12 below ground, isolated returns below ground, and haze.
    """
    positions, depths = rng.uniform(0, size, (count, 2)), rng.uniform(3, 30, count)
    clustered = np.arange(count // 3)
    positions[clustered] = positions[clustered // 12] + rng.normal(0, 1.5, (len(clustered), 2))
    depths[clustered] = depths[clustered // 12] + rng.normal(0, 0.5, len(clustered))
    is_high = np.arange(count) >= 2 * count // 3
    heights = ground_height(positions) + np.where(is_high, 40 + 10 * depths, -depths)
    return np.c_[positions, heights], np.where(is_high, HIGH_NOISE_CLASS, LOW_NOISE_CLASS)
