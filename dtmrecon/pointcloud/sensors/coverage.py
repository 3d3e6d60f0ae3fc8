"""How a cloud covers the view from a position: how uniformly, and in how many layers.

A sensor distributes its rays uniformly. For a point that represents the area a, at range r and with
angle of incidence θ, the solid angle

    ω = a cos θ / r²

is therefore the same for all points of one scan, and no point occludes another. Both properties
also hold for a random subsample, in which the pattern of the rays is lost.

The dispersion at a position is the mean absolute deviation of log ω. A dispersion ratio divides it
by the same statistic of log a, so a small ratio means that the position explains the density.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Points, normalize_rows
from dtmrecon.pointcloud.sensors.range_images import MIN_RAY_COUNT, build_range_image
from dtmrecon.spatial.neighbors import find_nearest_point, find_neighbors
from dtmrecon.spatial.planes import compute_row_dots, fit_planes
from dtmrecon.spatial.point_ids import build_canonical_kdtree, compute_point_ids
from dtmrecon.spatial.random_variates import generate_uniform_variates

# In a subsample this small, a neighborhood spans the noise and several scan lines.
SUBSAMPLE_POINT_COUNT, NEIGHBOR_COUNT = 15_000, 32
# A neighborhood is planar below this thickness over width, and above this width over length.
MAX_PLANAR_THICKNESS, MIN_PLANAR_ASPECT_RATIO = 0.45, 0.35
# The solid angles are compared at about this many of the planar points.
PROBE_COUNT = 1000
# cos θ is clamped to at least this.
MIN_INCIDENCE_COSINE = 0.05
# The median cos θ of a real scan exceeds this.
MIN_MEDIAN_INCIDENCE_COSINE = 0.1
# Slopes alone give the log areas of a regular grid up to this dispersion, without any sensor.
MIN_AREA_DISPERSION = 0.2
# Largest dispersion ratio at a sensor.
MAX_SENSOR_DISPERSION_RATIO = 0.65
# Largest dispersion ratio at the center of a group of cameras.
MAX_CAMERA_GROUP_DISPERSION_RATIO = 0.9
# If either exists, the best start position of the search has at most this ratio.
MAX_START_DISPERSION_RATIO = 1.3
# Every position on the other side of the surface must have this many times the best dispersion.
MIN_OPPOSITE_SIDE_RATIO = 1.1
# Around a tripod the density decays fast enough to give the log areas this dispersion.
MIN_TRIPOD_AREA_DISPERSION = 0.42
# Among several tripods, one dominates this fraction of the points, around the densest region.
TRIPOD_REGION_FRACTION = 0.25
# The limits on the dispersion ratio and on the opposite side's ratio within that region.
MAX_TRIPOD_DISPERSION_RATIO, MIN_TRIPOD_OPPOSITE_SIDE_RATIO = 0.78, 1.3
# The search evaluates this many start positions, up to this distance from the cloud's center.
START_COUNT, MAX_START_DISTANCE_IN_RADII = 300, 12.0
# A random local search refines the best starts, with this many iterations and trials per iteration.
LOCAL_SEARCH_COUNT, SEARCH_ITERATION_COUNT, TRIALS_PER_ITERATION = 3, 24, 12
# Each ray is compared with this many adjacent rays.
ADJACENT_RAY_COUNT = 4
# Two rays end on different layers if their range difference exceeds this slope times their lateral
# distance, plus this tolerance for noise, in radii of the cloud.
MIN_DISCONTINUITY_SLOPE, RANGE_TOLERANCE_IN_RADII = 6.0, 0.03
# In one scan, at most this fraction of adjacent rays end on different layers, at silhouettes. If
# the back of an object is present too, half of them do.
MAX_DISCONTINUITY_FRACTION = 0.15
# At least this fraction do in a scene with occlusion shadows.
MIN_SHADOW_DISCONTINUITY_FRACTION = 0.005
# Minimum distance from a sensor to the surface, in radii of the nearest neighborhood.
MIN_CLEARANCE_IN_RADII = 0.5
# A scanner's blind spot, such as that under its tripod, has at least this angular radius.
MIN_BLIND_SPOT_RADIANS = 0.25
# The median cos θ exceeds this only at the center of a sphere.
MAX_MEDIAN_INCIDENCE_COSINE = 0.95
# A camera has the surface in front of it, so the mean of its unit rays is at least this long.
MIN_MEAN_RAY_LENGTH = 0.75


class ViewCoverage:
    """The planar points in a random subsample of a cloud, for testing candidate viewpoints.

    Public methods take and return positions of shape (3,) in the coordinates of the cloud. Private
    arrays are relative to `center`.

    Attributes
    ----------
    center : shape (3,), the coordinate-wise median of the subsample
    radius : the median distance of the subsample from `center`
    is_mostly_planar : whether more than half of the subsample is planar
    """

    def __init__(self, points: Points) -> None:
        ids = compute_point_ids(points)
        variates = generate_uniform_variates(ids, "coverage")
        tree = build_canonical_kdtree(points, ids, variates < SUBSAMPLE_POINT_COUNT / len(ids))[0]
        neighbor_indices, squared_distances = find_neighbors(
            tree, tree.points, min(NEIGHBOR_COUNT, len(tree.points))
        )
        planes = fit_planes(tree.points, neighbor_indices)
        is_planar = (planes.relative_thickness < MAX_PLANAR_THICKNESS) & (
            planes.standard_deviations[:, 1]
            > MIN_PLANAR_ASPECT_RATIO * planes.standard_deviations[:, 2]
        )
        self.center = np.median(tree.points, axis=0)
        self.is_mostly_planar = bool(is_planar.mean() > 0.5)
        self._planar_points = tree.points[is_planar] - self.center
        self._neighborhood_radii = np.sqrt(squared_distances[is_planar, 0])
        probe_indices = np.flatnonzero(is_planar)[:: 1 + np.count_nonzero(is_planar) // PROBE_COUNT]
        self._probes, self._normals = (
            tree.points[probe_indices] - self.center,
            planes.normals[probe_indices],
        )
        self._log_areas = np.log(squared_distances[probe_indices, 0])
        self._distances = np.linalg.norm(tree.points - self.center, axis=1)
        self.radius = float(np.median(self._distances))

    @property
    def has_enough_probes(self) -> bool:
        """Whether there are enough planar points for the tests to be meaningful."""
        return len(self._probes) >= MIN_RAY_COUNT

    def contains_position(self, position: Floats) -> bool:
        """Test whether `position` is in the ball around `center` that holds 98% of the points."""
        return bool(np.linalg.norm(position - self.center) < np.quantile(self._distances, 0.98))

    def is_single_layer_from(self, viewpoint: Floats) -> bool:
        """Test whether the surface has almost no self-occlusion from `viewpoint`."""
        return self._compute_discontinuity_fraction(viewpoint) < MAX_DISCONTINUITY_FRACTION

    def is_visible_from(self, viewpoint: Floats) -> bool:
        """Test whether one scan from `viewpoint` can yield the surface; True if undecidable."""
        return not self.has_enough_probes or (
            self.is_single_layer_from(viewpoint)
            and self.compute_incidence_cosine(viewpoint) > MIN_MEDIAN_INCIDENCE_COSINE
        )

    def compute_incidence_cosine(self, viewpoint: Floats) -> float:
        """Compute the median |cos θ| of the rays from `viewpoint`."""
        rays = normalize_rows(self._probes - (viewpoint - self.center))
        return float(np.median(np.abs(compute_row_dots(rays, self._normals))))

    def is_in_front_of(self, viewpoint: Floats) -> bool:
        """Test whether the surface lies to one side of `viewpoint`, as it does for a camera."""
        rays = normalize_rows(self._probes - (viewpoint - self.center))
        return bool(np.linalg.norm(rays.mean(axis=0)) > MIN_MEAN_RAY_LENGTH)

    def is_plausible_sensor(self, viewpoint: Floats) -> bool:
        """Test whether `viewpoint` can be a sensor, and not just the center of a parametric grid.

        A sensor is clear of the surface. A scanner inside a scene also meets the walls obliquely,
        and has a blind spot or occlusion shadows.
        """
        distances = np.linalg.norm(self._planar_points - (viewpoint - self.center), axis=1)
        if distances.min() < MIN_CLEARANCE_IN_RADII * self._neighborhood_radii[distances.argmin()]:
            return False
        if self.is_in_front_of(viewpoint):
            return True
        ray_tree = build_range_image(self._planar_points, viewpoint - self.center).tree
        directions = normalize_rows(np.random.default_rng(0).normal(size=(START_COUNT, 3)))
        has_blind_spot = find_nearest_point(ray_tree, directions)[1].max() > MIN_BLIND_SPOT_RADIANS
        return self.compute_incidence_cosine(viewpoint) < MAX_MEDIAN_INCIDENCE_COSINE and bool(
            has_blind_spot
            or self._compute_discontinuity_fraction(viewpoint) > MIN_SHADOW_DISCONTINUITY_FRACTION
        )

    def compute_dispersion(self, viewpoint: Floats) -> float:
        """Compute the dispersion of log ω at `viewpoint`."""
        return float(self._compute_dispersions(viewpoint[None] - self.center)[0])

    def is_density_explained_by(self, viewpoint: Floats) -> bool:
        """Test whether the solid angles from `viewpoint` are much more uniform than the areas."""
        return bool(
            self.compute_dispersion(viewpoint)
            < MAX_SENSOR_DISPERSION_RATIO * _compute_deviation(self._log_areas)
        )

    def estimate_sensor_position(self) -> Floats | None:
        """Estimate the position of a single sensor from the density; None if there is none.

        A sphere that is denser on one side has a low dispersion at an interior position, which is
        rejected because it shows no occlusion shadows.
        """
        position = self._find_best_viewpoint(MAX_SENSOR_DISPERSION_RATIO)
        if (
            position is None
            or self.is_in_front_of(position)
            or self._compute_discontinuity_fraction(position) > MIN_SHADOW_DISCONTINUITY_FRACTION
        ):
            return position
        return None

    def estimate_orientation_viewpoint(self) -> Floats | None:
        """Estimate a position in front of a surface that several sensors scanned, or None.

        It is the center of a group of cameras on one side, or the tripod with the densest points.
        """
        position = self._find_best_viewpoint(MAX_CAMERA_GROUP_DISPERSION_RATIO)
        if position is not None and self.is_in_front_of(position):
            return position
        if _compute_deviation(self._log_areas) < MIN_TRIPOD_AREA_DISPERSION:
            return None
        dense_probe = self._probes[np.argsort(self._log_areas)[len(self._probes) // 30]]
        distances = np.linalg.norm(self._planar_points - dense_probe, axis=1)
        region = ViewCoverage(
            self.center
            + self._planar_points[distances < np.quantile(distances, TRIPOD_REGION_FRACTION)]
        )
        if (
            not region.has_enough_probes
            or _compute_deviation(region._log_areas) < MIN_TRIPOD_AREA_DISPERSION
        ):
            return None
        return region._find_best_viewpoint(
            MAX_TRIPOD_DISPERSION_RATIO, MIN_TRIPOD_OPPOSITE_SIDE_RATIO
        )

    def _compute_discontinuity_fraction(self, viewpoint: Floats) -> float:
        """Compute the fraction of adjacent rays from `viewpoint` that end on different layers."""
        image = build_range_image(self._planar_points, viewpoint - self.center)
        neighbor_indices, squared_angles = find_neighbors(
            image.tree, image.tree.points, ADJACENT_RAY_COUNT + 1
        )
        jumps = (
            np.abs(image.ranges[neighbor_indices] - image.ranges[:, None])
            - RANGE_TOLERANCE_IN_RADII * self.radius
        )
        is_discontinuous = (
            jumps > MIN_DISCONTINUITY_SLOPE * np.sqrt(squared_angles[:, :1]) * image.ranges[:, None]
        )
        return float(is_discontinuous.sum() / (ADJACENT_RAY_COUNT * len(neighbor_indices)))

    def _find_best_viewpoint(
        self, max_ratio: float, min_opposite_ratio: float = MIN_OPPOSITE_SIDE_RATIO
    ) -> Floats | None:
        """Find the position of least dispersion, in the coordinates of the cloud.

        Returns None unless its dispersion ratio is at most `max_ratio`, it sees a single layer, and
        the other side of the surface has over `min_opposite_ratio` times its dispersion.
        """
        rng, area_dispersion = np.random.default_rng(0), _compute_deviation(self._log_areas)
        distances = (
            self.radius * np.geomspace(0.1, MAX_START_DISTANCE_IN_RADII, START_COUNT)[:, None]
        )
        starts = distances * normalize_rows(rng.normal(size=(START_COUNT, 3)))
        if (
            area_dispersion < MIN_AREA_DISPERSION
            or self._compute_dispersions(starts).min()
            > MAX_START_DISPERSION_RATIO * area_dispersion
        ):
            return None
        dispersion, position = self._minimize_dispersion(starts, rng, np.zeros(len(self._probes)))
        if dispersion > max_ratio * area_dispersion or not self.is_single_layer_from(
            self.center + position
        ):
            return None
        opposite_dispersion, _ = self._minimize_dispersion(
            starts, rng, np.sign(compute_row_dots(position - self._probes, self._normals))
        )
        return (
            self.center + position
            if opposite_dispersion > min_opposite_ratio * dispersion
            else None
        )

    def _minimize_dispersion(
        self, starts: Points, rng: np.random.Generator, excluded_signs: Floats
    ) -> tuple[float, Floats]:
        """Run a random local search from the best `starts`; return the dispersion and position."""
        minima = []
        for position in starts[
            np.argsort(self._compute_dispersions(starts, excluded_signs))[:LOCAL_SEARCH_COUNT]
        ]:
            step_size = (
                0.3 * np.linalg.norm(self._probes - position, axis=1).min() + 0.05 * self.radius
            )
            for _ in range(SEARCH_ITERATION_COUNT):
                trials = np.vstack(
                    [position, position + step_size * rng.normal(size=(TRIALS_PER_ITERATION, 3))]
                )
                dispersions = self._compute_dispersions(trials, excluded_signs)
                position, step_size = (
                    trials[dispersions.argmin()],
                    step_size * (1.1 if dispersions.argmin() else 0.5),
                )
            minima.append((float(dispersions.min()), position))
        return min(minima, key=lambda minimum: minimum[0])

    def _compute_dispersions(
        self, positions: Points, excluded_signs: Floats | float = 0.0
    ) -> Floats:
        """Compute the dispersion at each position, given relative to `center`.

        `excluded_signs` selects one side of each probe's tangent plane. A position on that side of
        most probes gets an infinite dispersion.
        """
        probes = self._probes
        heights = positions @ self._normals.T - compute_row_dots(probes, self._normals)
        squared_ranges = (
            compute_row_dots(positions, positions)[:, None]
            - 2 * positions @ probes.T
            + compute_row_dots(probes, probes)
        )
        cosines = np.maximum(np.abs(heights) / np.sqrt(squared_ranges), MIN_INCIDENCE_COSINE)
        dispersions = _compute_deviation(self._log_areas + np.log(cosines / squared_ranges))
        return np.where((np.sign(heights) * excluded_signs).sum(axis=1) > 0, np.inf, dispersions)


def _compute_deviation(logarithms: Floats) -> Floats:
    """Compute the mean absolute deviation from the median along the last axis, each capped at 1."""
    medians = np.sort(logarithms)[..., logarithms.shape[-1] // 2, None]
    return np.minimum(np.abs(logarithms - medians), 1).mean(axis=-1)
