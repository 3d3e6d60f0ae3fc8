"""The ray pattern of a sensor: triples of points on consecutive rays, even in overlapping scans.

Three consecutive rays are equally spaced, so their points a, p and b deviate from equal spacing
only through their ranges. With the span s = b − a, and u the unit ray through p at range r, the
corrected second difference

    a − 2p + b − (s · u) s / 2r

is parallel to u. The range noise of each triple thus defines a line through its sensor. Conversely,
the points of a sensor are those whose directions from it lie midway between two other directions.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points, normalize_rows
from dtmrecon.pointcloud.sensors.range_images import build_range_image
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import Neighbors, map_neighbors
from dtmrecon.spatial.planes import fit_planes
from dtmrecon.spatial.random_variates import generate_uniform_variates
from dtmrecon.spatial.vector3 import (
    Vector,
    add_scaled,
    dot,
    get_vector,
    scale_vector,
    set_vector,
    subtract_vectors,
)

PROBE_COUNT = 4000
# Enough neighbors to extend across a range step of a depth camera, or past other scans' points.
NEIGHBOR_COUNT = 32
# Each neighbor a is paired with up to this many partners b, those closest to its mirror image in p.
MAX_PARTNER_COUNT = 4
# Limits on a partner's distance from that mirror image: relative to the best partner's, and to |s|.
MAX_PARTNER_ERROR_RATIO = 1.5
MAX_PARTNER_ERROR_IN_SPANS = 0.7
# A triple with a smaller second difference is equally spaced from every viewpoint.
MIN_DIFFERENCE_IN_SPANS = 0.02
# Rays with a smaller cosine of incidence are too rare to matter.
MIN_INCIDENCE_COSINE = 0.25
# The row, column and diagonals through a pixel give parallel lines. Up to this many additional
# lines count, within this angle in radians.
MAX_PARALLEL_LINE_COUNT, MAX_PARALLEL_ANGLE = 2, 0.08
# Each multiplies a triple's priority by this. It is no proof, since voxel grids have them too.
PARALLEL_LINE_PRIORITY = 6.0
# A point's direction is compared with this many adjacent directions.
NEIGHBOR_RAY_COUNT = 24
# It is midway between two of them if its angular second difference is below this fraction of the
# angle between them.
MIDPOINT_TOLERANCE = 0.01
# The second difference in space must also be this many times the angular one. Two such pairs
# seldom occur by chance.
MIN_SPATIAL_TO_ANGULAR_RATIO = 6.0


class RayTriples(NamedTuple):
    """Triples (a, p, b), one per row. A pair of points on one ray is a triple with zero span."""

    middle_points: Points  # p
    second_differences: Points  # a − 2p + b
    spans: Points  # b − a
    probe_indices: Indices  # index of p among the probes, which are in spatial order


def match_ray_pattern(points: Points, viewpoint: Floats) -> Mask:
    """Mark the points that lie midway between others as seen from `viewpoint`, but not in space."""
    image, is_match = build_range_image(points, viewpoint), np.empty(len(points), bool)

    def match_block(block: slice, neighbors: Neighbors) -> None:
        pair_counts = _count_symmetric_pairs(
            image.tree.points, image.ranges, neighbors.indices, block.start
        )
        is_match[image.point_indices[block]] = pair_counts >= 2

    map_neighbors(
        match_block,
        image.tree,
        image.tree.points,
        NEIGHBOR_RAY_COUNT + 1,
        label="finding the sensors",
    )
    return is_match


def find_triples(points: Points) -> tuple[RayTriples, RayTriples]:
    """Find candidate triples around a random subsample of `points`.

    Returns
    -------
    triples : in a random order that favors those with parallel lines through the same probe
    occlusion_pairs : the pairs of a probe and a neighbor that may lie on one ray
    """
    tree = build_kdtree(points)
    is_probe = generate_uniform_variates(tree.order, "triples") < PROBE_COUNT / len(points)
    probes = tree.points[is_probe]

    def search_block(block: slice, neighbors: Neighbors) -> tuple[Floats, Floats]:
        offsets = tree.points[neighbors.indices] - probes[block, None]
        normals = fit_planes(tree.points, neighbors.indices).normals
        triples = _enumerate_triples(offsets, normals, block.start)
        heights = np.einsum("qkx,qx->qk", offsets, normals)
        rows, columns = np.nonzero(
            heights**2 > MIN_INCIDENCE_COSINE**2 * neighbors.squared_distances
        )
        return triples, np.column_stack([offsets[rows, columns], block.start + rows])

    triples, pairs = map(
        np.concatenate,
        zip(*map_neighbors(search_block, tree, probes, NEIGHBOR_COUNT + 1), strict=True),
    )
    parallel_counts = np.minimum(
        _count_parallel_lines(normalize_rows(triples[:, :3]), triples[:, -1].copy()),
        MAX_PARALLEL_LINE_COUNT,
    )
    triples = triples[
        np.argsort(
            np.random.default_rng(0).random(len(triples)) / PARALLEL_LINE_PRIORITY**parallel_counts
        )
    ]
    triple_probes, pair_probes = triples[:, -1].astype(int), pairs[:, -1].astype(int)
    return (
        RayTriples(
            probes[triple_probes], triples[:, :3].copy(), triples[:, 3:6].copy(), triple_probes
        ),
        RayTriples(
            probes[pair_probes], pairs[:, :3].copy(), np.zeros((len(pairs), 3)), pair_probes
        ),
    )


@kernel
def _enumerate_triples(offsets: Floats, normals: Points, start: int) -> Floats:
    """List the candidate triples of a block of probes that begins at index `start`.

    `offsets` has shape (probe_count, neighbor_count, 3). Each row of the result holds a second
    difference, a span and a probe index.
    """
    neighbor_count = offsets.shape[1]
    triples, triple_count = np.empty((len(offsets) * neighbor_count * MAX_PARTNER_COUNT, 7)), 0
    squared_errors = np.empty(neighbor_count)
    for probe in range(len(offsets)):
        neighbors, normal = offsets[probe], get_vector(normals, probe)
        for a in range(neighbor_count):
            if not _compute_partner_errors(neighbors, a, normal, squared_errors):
                continue
            max_squared_error = MAX_PARTNER_ERROR_RATIO**2 * squared_errors.min()
            for _ in range(MAX_PARTNER_COUNT):
                b = int(squared_errors.argmin())
                if squared_errors[b] >= max_squared_error:
                    break
                difference = add_scaled(get_vector(neighbors, a), 1.0, get_vector(neighbors, b))
                span = subtract_vectors(get_vector(neighbors, b), get_vector(neighbors, a))
                # Each pair occurs twice, and is kept in the order in which a is closer to p.
                if (
                    dot(span, difference) > 0
                    and squared_errors[b] < MAX_PARTNER_ERROR_IN_SPANS**2 * dot(span, span)
                    and dot(difference, normal) ** 2
                    > MIN_INCIDENCE_COSINE**2 * dot(difference, difference)
                ):
                    set_vector(triples, triple_count, difference)
                    set_vector(triples[:, 3:], triple_count, span)
                    triples[triple_count, 6], triple_count = start + probe, triple_count + 1
                squared_errors[b] = np.inf
    return triples[:triple_count]


@kernel_helper
def _compute_partner_errors(
    neighbors: Points, a: int, normal: Vector, squared_errors: Floats
) -> bool:
    """Fill `squared_errors` with the squared second difference of neighbor `a` with each partner.

    The component along `normal` is halved, since it may be noise. Returns False if some partner
    gives an equally spaced triple, in which case `a` carries no information.
    """
    offset, has_symmetric_partner = get_vector(neighbors, a), False
    for b in range(len(squared_errors)):
        partner = get_vector(neighbors, b)
        difference, span = add_scaled(offset, 1.0, partner), subtract_vectors(partner, offset)
        squared_errors[b] = dot(difference, difference) - 0.75 * dot(difference, normal) ** 2
        squared_errors[b] = squared_errors[b] if dot(partner, partner) > 0 and b != a else np.inf
        has_symmetric_partner |= dot(difference, difference) <= MIN_DIFFERENCE_IN_SPANS**2 * dot(
            span, span
        )
    return not has_symmetric_partner


@kernel
def _count_parallel_lines(directions: Points, probe_indices: Floats) -> Indices:
    """Count each line's parallel lines through the same probe. `probe_indices` must be sorted."""
    counts, min_cosine = np.zeros(len(directions), np.int32), math.cos(MAX_PARALLEL_ANGLE)
    for i in range(len(directions)):
        for j in range(i + 1, len(directions)):
            if probe_indices[j] != probe_indices[i]:
                break
            is_parallel = (
                abs(dot(get_vector(directions, i), get_vector(directions, j))) > min_cosine
            )
            counts[i] += is_parallel
            counts[j] += is_parallel
    return counts


@kernel
def _count_symmetric_pairs(
    rays: Points, ranges: Floats, neighbor_indices: Indices, start: int
) -> Indices:
    """Count the neighbor pairs that are symmetric about each pixel in angle but not in space."""
    counts, tangent_offsets = (
        np.zeros(len(neighbor_indices), np.int32),
        np.empty((neighbor_indices.shape[1], 3)),
    )
    for row in range(len(neighbor_indices)):
        u = get_vector(rays, start + row)
        for column in range(neighbor_indices.shape[1]):
            offset = subtract_vectors(get_vector(rays, neighbor_indices[row, column]), u)
            set_vector(tangent_offsets, column, add_scaled(offset, -dot(offset, u), u))
        for i in range(neighbor_indices.shape[1]):
            for j in range(i):
                asymmetry, span = (
                    add_scaled(get_vector(tangent_offsets, i), 1.0, get_vector(tangent_offsets, j)),
                    subtract_vectors(
                        get_vector(tangent_offsets, i), get_vector(tangent_offsets, j)
                    ),
                )
                if dot(asymmetry, asymmetry) < MIDPOINT_TOLERANCE**2 * dot(span, span):
                    a = scale_vector(
                        ranges[neighbor_indices[row, i]], get_vector(rays, neighbor_indices[row, i])
                    )
                    b = scale_vector(
                        ranges[neighbor_indices[row, j]], get_vector(rays, neighbor_indices[row, j])
                    )
                    difference = add_scaled(add_scaled(a, 1.0, b), -2 * ranges[start + row], u)
                    squared_spatial_asymmetry = (
                        dot(difference, difference) / ranges[start + row] ** 2
                    )
                    counts[row] += squared_spatial_asymmetry > max(
                        MIN_SPATIAL_TO_ANGULAR_RATIO**2 * dot(asymmetry, asymmetry),
                        MIN_DIFFERENCE_IN_SPANS**2 * dot(span, span),
                    )
    return counts
