"""Evidence that a surface was scanned from inside, from the falloff of its density.

A tunnel has the shape of a solid. Random thinning destroys the pattern of the rays, but not their
density. Scanners at the positions sₖ give a point p with the normal n

    ρ(p) ∝ Σₖ |n · (p − sₖ)| / |p − sₖ|³

points per unit area. Sensors are added one by one, and all are refitted to log ρ after each. They
are accepted only if the residual is no more than the noise of the thinning.
"""

from __future__ import annotations

import numpy as np
from scipy.optimize import least_squares

from dtmrecon.core.arrays import Floats, Points
from dtmrecon.pointcloud.orientation.scene_terms import CANDIDATE_COUNT, draw_samples
from dtmrecon.pointcloud.quantization import WeightedPoints
from dtmrecon.pointcloud.sensors.coverage import MIN_INCIDENCE_COSINE
from dtmrecon.spatial.random_variates import generate_uniform_variates

# More sensors would also fit the density of a vase on a turntable.
MAX_SENSOR_COUNT = 3
# The residual of tunnels is 1.3 to 2.1 times the noise, and that of objects at least 4 times.
MAX_RESIDUAL_IN_SIGMAS = 2.5


def locate_interior_sensors(level: WeightedPoints, outward_normals: Points) -> Points:
    """Fit sensors behind the surface; shape (n, 3). There are none unless they explain ρ."""
    indices = draw_samples(level, "sensors", 8 * CANDIDATE_COUNT)
    log_densities, noise = _measure_log_densities(level)
    log_densities, sensors = log_densities[indices], np.empty((0, 3))
    # A fit must also explain 90% of the variance, which it cannot do if most of that is noise.
    max_residual = min(MAX_RESIDUAL_IN_SIGMAS * noise, log_densities.std() / 3)
    if max_residual < noise:
        return sensors
    center, normals = level.points[indices].mean(axis=0), outward_normals[indices]
    radius = np.sqrt(level.points[indices].var(axis=0).sum())
    points = (level.points[indices] - center) / radius

    def predict_densities(positions: Points) -> Floats:
        rays = points - positions[:, None]
        ranges = np.linalg.norm(rays, axis=2) + 1e-6
        cosines = np.einsum("spx,px->sp", rays, normals) / ranges
        return np.maximum(cosines, MIN_INCIDENCE_COSINE) / ranges**2

    def compute_residuals(coordinates: Floats, background: float) -> Floats:
        predictions = predict_densities(coordinates.reshape(-1, 3)).sum(axis=0) + background
        residuals = log_densities - np.log(predictions)
        return residuals - residuals.mean()

    depths = np.geomspace(0.1, 1, len(points) // 4)[:, None]
    candidates = points[: len(depths)] - depths * normals[: len(depths)]
    candidate_densities = predict_densities(candidates)
    # A uniform background stands for the sensors that are still missing.
    backgrounds = np.geomspace(0.3, 30, 7)
    for _ in range(MAX_SENSOR_COUNT):
        predictions = predict_densities(sensors).sum(axis=0) + candidate_densities
        errors = (log_densities - np.log(predictions + backgrounds[:, None, None])).var(axis=2)
        row, column = np.unravel_index(errors.argmin(), errors.shape)
        start = np.append(sensors, candidates[column])
        start = least_squares(compute_residuals, start, max_nfev=6, args=[backgrounds[row]]).x
        fit = least_squares(compute_residuals, start, max_nfev=6, args=[0.0])
        if fit.fun.std() < max_residual:
            return np.asarray(center + radius * fit.x.reshape(-1, 3))
        sensors = start.reshape(-1, 3)
    return sensors[:0]


def _measure_log_densities(level: WeightedPoints) -> tuple[Floats, float]:
    """Measure the smoothed log ρ, and the standard deviation that random thinning leaves in it.

    The latter is extrapolated from the finest fluctuations, which a regular grid lacks. White noise
    that is smoothed in the same way gives the factor.
    """
    smooth, variates = level.graph.smooth, generate_uniform_variates(level.ids, "density")
    white_noise = (variates - 0.5) * np.sqrt(level.masses)
    log_densities, references = [], []
    for iteration_count in (1, 3, 8):
        masses = smooth(level.masses, iteration_count)
        log_densities.append(np.log(masses / smooth(level.graph.spacings**2, iteration_count)))
        references.append(smooth(white_noise, iteration_count) / masses)
    measured, expected = (
        np.median(np.abs(fine - medium)) for fine, medium, _ in (log_densities, references)
    )
    return log_densities[2], float(references[2].std() * measured / expected)
