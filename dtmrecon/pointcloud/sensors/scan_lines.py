"""Interpolation of scan lines where a scanner's rays meet a plane at a grazing angle.

At long range the rings of a lidar are so far apart that no neighborhood in space contains two of
them, but they remain adjacent in the range image. On a plane, the slope

    Δ(1 / r) / Δα

is locally constant, where r is the range and α the angle across the scan lines. Where four
consecutive scan lines have the same slope, new lines are interpolated linearly between them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points, normalize_rows
from dtmrecon.pointcloud.sensors.range_images import RangeImage
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbors import Neighbors, find_nearest_point, map_neighbors
from dtmrecon.spatial.planes import compute_row_dots

# A pixel's scan line runs toward the nearest in space among this many adjacent rays.
ADJACENT_RAY_COUNT = 6
# The adjacent scan line is searched for at these multiples of the angular step within a line.
SEARCH_STEP_MULTIPLES = (1.4, 2.8, 5.6, 11.2, 22.4)
# After interpolation, the range difference between scan lines is at most this many times their
# distance on a surface that faces the sensor.
MAX_GAP_STRETCH = 3.0
# Two consecutive gaps are coplanar if their slopes differ by less than this fraction.
SLOPE_TOLERANCE = 0.3
# A gap that needs this many new lines is left open. Its grazing angle is below two degrees.
MAX_INTERPOLATED_LINE_COUNT = 12
# A new point is omitted if a measured one is within this fraction of the new line spacing.
MIN_CLEARANCE_IN_GAPS = 0.7
# A scan has distinct lines where the gap between them is this many times the spacing within one.
MIN_GAP_IN_SPACINGS = 2.5


class InterpolatedScanLines(NamedTuple):
    """The gaps of one range image, and its new points, with a row each in the other fields."""

    gaps: Floats  # per pixel: distance to the adjacent line after interpolation; 0 without lines
    parent_indices: Indices  # the measured point from which the new point was interpolated
    line_offsets: Indices  # number of lines from that parent, starting at 1
    points: Points


def interpolate_scan_lines(image: RangeImage, tree: KDTree) -> InterpolatedScanLines:
    """Interpolate points in the wide, planar gaps between the scan lines of `image`.

    `image.point_indices` must refer to the points of `tree`, which may contain other scans too.
    """
    far_pixels, line_counts, gaps = _measure_gaps(image)
    line_offsets = (
        np.arange(line_counts.sum())
        - np.repeat(np.cumsum(line_counts) - line_counts, line_counts)
        + 1
    )
    parent_indices, end_indices = (
        np.repeat(indices, line_counts)
        for indices in (image.point_indices, image.point_indices[far_pixels])
    )
    steps = (tree.points[end_indices] - tree.points[parent_indices]) / np.repeat(
        line_counts + 1, line_counts
    )[:, None]
    points = tree.points[parent_indices] + line_offsets[:, None] * steps
    is_needed = find_nearest_point(tree, points)[1] > MIN_CLEARANCE_IN_GAPS * np.linalg.norm(
        steps, axis=1
    )
    return InterpolatedScanLines(
        gaps, parent_indices[is_needed], line_offsets[is_needed], points[is_needed]
    )


def _measure_gaps(image: RangeImage) -> tuple[Indices, Indices, Floats]:
    """Return per pixel: its neighbor in the farther line, the lines to add, and the new gap."""
    rays, ranges, pixels = image.tree.points, image.ranges, np.arange(len(image.ranges))
    line_neighbors = _find_line_neighbors(image)
    transverse_steps = np.cross(rays, rays[line_neighbors])
    first, second = (_find_adjacent_line(image, sign * transverse_steps) for sign in (1, -1))
    is_second_farther = ranges[first] < ranges[second]
    far, near = (
        np.where(is_second_farther, second, first),
        np.where(is_second_farther, first, second),
    )

    def compute_slopes(neighbors: Indices) -> tuple[Floats, Floats]:
        """Return the decrease of 1 / r per unit angle toward `neighbors`, and the angles."""
        angles = (
            np.abs(compute_row_dots(rays[neighbors] - rays, normalize_rows(transverse_steps)))
            + 1e-100
        )
        return (1 / ranges - 1 / ranges[neighbors]) / angles, angles

    (far_slopes, angles), near_slopes = compute_slopes(far), -compute_slopes(near)[0]
    # is_linear spans three consecutive lines, and is_planar four that include the gap to `far`.
    is_linear = np.abs(far_slopes - near_slopes) < SLOPE_TOLERANCE * far_slopes
    is_planar = (
        is_linear & (is_linear[near] | is_linear[far]) | is_linear[far] & is_linear[far[far]]
    )
    line_counts = np.minimum(
        (ranges[far] - ranges) / (MAX_GAP_STRETCH * angles * ranges),
        MAX_INTERPOLATED_LINE_COUNT + 1,
    )
    should_fill = (
        is_planar
        & is_planar[line_neighbors]
        & (far != pixels)
        & (line_counts >= 1)
        & (line_counts < MAX_INTERPOLATED_LINE_COUNT)
    )
    line_counts = (line_counts * should_fill).astype(int)
    gaps = np.hypot(angles * ranges, is_planar * (ranges[far] - ranges)) / (line_counts + 1)
    gaps = np.minimum(gaps, np.hypot(1, MAX_GAP_STRETCH) * angles * ranges)
    in_line_spacings = np.linalg.norm(transverse_steps, axis=1) * ranges
    return far, line_counts, gaps * (gaps > MIN_GAP_IN_SPACINGS * in_line_spacings)


def _find_line_neighbors(image: RangeImage) -> Indices:
    """Find each pixel's neighbor within its scan line: the adjacent pixel nearest in space."""

    def choose_nearest(block: slice, neighbors: Neighbors) -> Indices:
        range_differences = image.ranges[neighbors.indices] / image.ranges[block, None] - 1
        squared_distances = np.where(
            neighbors.squared_distances > 0,
            neighbors.squared_distances + range_differences**2,
            np.inf,
        )
        return np.take_along_axis(
            neighbors.indices, squared_distances.argmin(axis=1)[:, None], axis=1
        )[:, 0]

    return np.concatenate(
        map_neighbors(choose_nearest, image.tree, image.tree.points, ADJACENT_RAY_COUNT + 1)
    )


def _find_adjacent_line(image: RangeImage, transverse_steps: Points) -> Indices:
    """Find each pixel's nearest pixel along its `transverse_steps`; itself if there is none."""
    rays = image.tree.points
    adjacent_pixels, pending = np.arange(len(rays)), np.arange(len(rays))
    for multiple in SEARCH_STEP_MULTIPLES:
        steps = multiple * transverse_steps[pending]
        nearest = find_nearest_point(image.tree, rays[pending] + steps)[0]
        is_other_line = compute_row_dots(
            rays[nearest] - rays[pending], steps
        ) > 0.45 * compute_row_dots(steps, steps)
        adjacent_pixels[pending[is_other_line]], pending = (
            nearest[is_other_line],
            pending[~is_other_line],
        )
    return adjacent_pixels
