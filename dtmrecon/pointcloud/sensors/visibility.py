"""Free-space evidence: no surface lies between a sensor and the points that it measured."""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Points
from dtmrecon.pointcloud.sensors.range_images import (
    RangeImage,
    build_range_image,
    iter_range_images,
)
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors
from dtmrecon.spatial.planes import compute_row_dots

# Enough rays to surround the direction of a query.
ADJACENT_RAY_COUNT = 4


def compute_ray_clearances(
    queries: Points, normals: Points, ray_ends: Points, viewpoints: Points, margins: Floats
) -> Floats:
    """Compute the distance from each query to the nearest ray that crosses its tangent plane.

    The distance is measured within that plane, and is infinite if no adjacent ray crosses it.

    Parameters
    ----------
    queries, normals : shape (query_count, 3)
    ray_ends, viewpoints : shape (ray_count, 3); a viewpoint of NaN means no ray
    margins : shape (query_count,), the distance behind the plane beyond which a ray must end
    """
    clearances = np.full(len(queries), np.inf)
    for image in iter_range_images(ray_ends, viewpoints):
        query_image = build_range_image(queries, image.viewpoint)
        distances = _compute_crossing_distances(
            image,
            query_image,
            normals[query_image.point_indices],
            margins[query_image.point_indices],
        )
        clearances[query_image.point_indices] = np.minimum(
            clearances[query_image.point_indices], distances
        )
    return clearances


def _compute_crossing_distances(
    image: RangeImage, query_image: RangeImage, normals: Points, margins: Floats
) -> Floats:
    """Compute the clearances for the rays of one sensor, in the order of `query_image`."""

    def intersect_block(block: slice, neighbors: Neighbors) -> Floats:
        rays, query_rays, query_ranges = (
            image.tree.points[neighbors.indices],
            query_image.tree.points[block],
            query_image.ranges[block],
        )
        cosines = np.einsum("qkx,qx->qk", rays, normals[block]) + 1e-100
        plane_ranges = (query_ranges * compute_row_dots(query_rays, normals[block]))[
            :, None
        ] / cosines
        passes_through = (image.ranges[neighbors.indices] - plane_ranges) * np.abs(
            cosines
        ) > margins[block, None]
        # The law of cosines, in terms of the squared chord between the two unit directions.
        squared_distances = (plane_ranges - query_ranges[:, None]) ** 2 + (
            plane_ranges * query_ranges[:, None] * neighbors.squared_distances
        )
        return np.sqrt(
            np.where(passes_through & (plane_ranges > 0), squared_distances, np.inf).min(axis=1)
        )

    return np.concatenate(
        [
            [],
            *map_neighbors(
                intersect_block, image.tree, query_image.tree.points, ADJACENT_RAY_COUNT
            ),
        ]
    )
