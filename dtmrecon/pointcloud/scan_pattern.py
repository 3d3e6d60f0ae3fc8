"""Removal of a scanner's sampling pattern before the surface is fitted.

A range r that was rounded to a step q is dithered along its ray, r ← r + q U(−½, ½) with U a
uniform variate, as `dithering` does along a coordinate axis. Wide gaps between scan lines, or
between profiles, are filled with interpolated points, as is a sparse surface next to a dense one.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.core.geometry import PointCloud
from dtmrecon.pointcloud.density_grading import grade_density
from dtmrecon.pointcloud.dithering import dither_coordinates, estimate_axis_steps
from dtmrecon.pointcloud.profiles import interpolate_profiles
from dtmrecon.pointcloud.sensors.range_images import RangeImage, iter_range_images
from dtmrecon.pointcloud.sensors.range_steps import (
    NO_RANGE_STEPS,
    RangeSteps,
    compute_second_differences,
    estimate_range_steps,
)
from dtmrecon.pointcloud.sensors.scan_lines import interpolate_scan_lines
from dtmrecon.spatial.kdtree import KDTree, build_kdtree
from dtmrecon.spatial.point_ids import POINT_ID_COUNT
from dtmrecon.spatial.random_variates import generate_uniform_variates

logger = logging.getLogger(__name__)

# The result of `compute_second_differences` for each sensor, keyed by its viewpoint.
RangeDifferences: TypeAlias = dict[tuple[float, ...], Floats]


class RoundingSteps(NamedTuple):
    """The rounding steps of a whole cloud. A single tile may be too flat to reveal them."""

    range_steps: dict[tuple[float, ...], RangeSteps]  # keyed by viewpoint
    axis_steps: Floats  # shape (3,); 0 for an axis that is not rounded

    @classmethod
    def estimate(
        cls, points: Points, tile_differences: Sequence[RangeDifferences]
    ) -> RoundingSteps:
        """Estimate the steps from a subsample of the points and each tile's range differences."""
        viewpoints = {viewpoint for tile in tile_differences for viewpoint in tile}
        pooled = {
            viewpoint: np.concatenate(
                [tile[viewpoint] for tile in tile_differences if viewpoint in tile]
            )
            for viewpoint in viewpoints
        }
        return cls(
            {
                viewpoint: estimate_range_steps(differences)
                for viewpoint, differences in pooled.items()
            },
            estimate_axis_steps(points),
        )


def collect_range_differences(
    images: Iterable[RangeImage], total_ray_count: int = 0
) -> RangeDifferences:
    """Apply `compute_second_differences` to each image, and key the results by viewpoint."""
    return {
        tuple(image.viewpoint): compute_second_differences(image, total_ray_count)
        for image in images
    }


class PreprocessedCloud(NamedTuple):
    """A dithered cloud with interpolated scan lines, in tree order. Arrays have a row per point."""

    cloud: PointCloud
    tree: KDTree
    ids: Indices
    source_indices: Indices  # index in the input; for an interpolated point, that of its parent
    scan_line_gaps: Floats  # distance between the scan lines at the point; 0 if there are none
    range_steps: Floats  # step to which the point's range was rounded; 0 if it was not

    @property
    def is_measured(self) -> Mask:
        """False for interpolated points."""
        return self.ids < POINT_ID_COUNT

    @property
    def has_viewpoint(self) -> Mask:
        """Whether each point's sensor position is known."""
        viewpoints = self.cloud.viewpoints
        return np.zeros(len(self.ids), bool) if viewpoints is None else ~np.isnan(viewpoints[:, 0])


def remove_scan_pattern(
    cloud: PointCloud, tree: KDTree, ids: Indices, rounding: RoundingSteps | None
) -> PreprocessedCloud:
    """Dither rounded ranges, or else rounded coordinates, and interpolate missing scan lines.

    Parameters
    ----------
    cloud : in the order of `tree`
    ids : shape (point_count,), the point ids that seed the dither
    rounding : None to estimate the steps from `cloud`
    """
    images = list(iter_range_images(tree.points, cloud.viewpoints))
    rounding = rounding or RoundingSteps.estimate(tree.points, [collect_range_differences(images)])
    points, (gaps, steps) = tree.points.copy() if images else tree.points, np.zeros((2, len(ids)))
    # Groups of (parent indices, line offsets, points). A measured point is its own parent.
    groups: list[tuple[Indices, Indices, Points]] = [
        (np.arange(len(ids)), np.zeros(len(ids), int), points)
    ]
    for image in images:
        steps[image.point_indices] = rounding.range_steps.get(
            tuple(image.viewpoint), NO_RANGE_STEPS
        ).interpolate(image.ranges)
        shifts = steps[image.point_indices] * (
            generate_uniform_variates(ids[image.point_indices], "dither") - 0.5
        )
        points[image.point_indices] += shifts[:, None] * image.tree.points
        scan_lines = interpolate_scan_lines(image, tree)
        gaps[image.point_indices] = scan_lines.gaps
        groups.append(scan_lines[1:])
    if not images:
        groups.append(interpolate_profiles(tree, ids))
    groups.append(grade_density(tree, ids))
    source_indices, line_offsets, points = map(np.concatenate, zip(*groups, strict=True))
    if images or len(points) > len(ids):
        logger.info(
            "Scan pattern of %d range images: %d rounded ranges dithered, %d points interpolated",
            len(images),
            np.count_nonzero(steps),
            len(points) - len(ids),
        )
    if not steps.any():
        if (dithered_points := dither_coordinates(tree, ids, rounding.axis_steps)) is not None:
            points[: len(ids)] = dithered_points
        elif not line_offsets.any():
            return PreprocessedCloud(
                replace(cloud, points=tree.points), tree, ids, source_indices, gaps, steps
            )
    tree = build_kdtree(points)
    source_indices, line_offsets = source_indices[tree.order], line_offsets[tree.order]
    sorted_cloud = replace(cloud.select(source_indices), points=tree.points)
    return PreprocessedCloud(
        sorted_cloud,
        tree,
        ids[source_indices] + POINT_ID_COUNT * line_offsets,
        source_indices,
        gaps[source_indices],
        steps[source_indices],
    )
