"""Natural neighbor interpolation with Laplace weights. Lengths are in cells.

Insert a query x into the Voronoi diagram of the sites. If its Voronoi cell shares an edge of
length lᵢ with the site at xᵢ, whose height is zᵢ, then

    z(x) = Σ wᵢ zᵢ + ½ Σ wᵢ tᵢ (gᵢ − ḡ) · (x − xᵢ),    wᵢ ∝ lᵢ / |x − xᵢ|,    Σ wᵢ = 1.

Since Σ wᵢ xᵢ = x, a plane is reproduced across a hole of any width (Belikov et al., "The
Non-Sibsonian Interpolation", 1997). The second sum reproduces quadratics too: gᵢ is the site's
gradient, tᵢ = Rᵢ⁴ / (Rᵢ⁴ + |x − xᵢ|⁴) fades it beyond its slope radius Rᵢ, and ḡ is the mean of the
gᵢ with the weights wᵢ tᵢ. The result is clamped to the range of the zᵢ.
"""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.runtime.borrowing import borrow
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.kdtree import CHILD, START, STOP, build_kdtree
from dtmrecon.spatial.neighbors import find_nearest_point
from dtmrecon.terrain.height_fields.sites import ROUGHNESS, SLOPE_RADIUS, SLOPE_X, SLOPE_Y, Sites

# A Voronoi cell is clipped from a square of this half-width, which is larger than any hole.
INITIAL_HALF_WIDTH = 1e6
# A query within this distance of a site takes that site's values.
COINCIDENCE_TOLERANCE = 1e-7
# A clip that is shallower than this fraction of the bisector's distance is rounding error, as when
# the same site clips twice.
MIN_CLIP_FRACTION = 1e-9
# At this many strides from every site, the surface is smooth enough for bilinear interpolation
# between nodes one stride apart.
SMOOTH_DISTANCE_IN_STRIDES = 3.0
# Inside a lake, where each node has many natural neighbors, only one node in 64 is then evaluated.
MAX_NODE_STRIDE = 8
# Small enough that Ctrl-C responds promptly even inside a lake.
QUERIES_PER_BLOCK = 4096
UNIT_SQUARE_CORNERS = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])


class NaturalNeighborInterpolator:
    """The interpolant of the heights and colors of sites, valid inside their convex hull.

    Parameters
    ----------
    sites : as `fit_sites` returns them
    wall_height : if finite, a site is ignored when a wall of this height, beyond a slope of 45°,
        separates it from the query's nearest site. A rough site, such as a tree crown on a lake
        shore, also loses weight with distance.
    """

    def __init__(self, sites: Sites, wall_height: float = np.inf) -> None:
        self._tree, self._wall_height = build_kdtree(sites[:, :2]), float(wall_height)
        self._sites, self._channel_count = sites[self._tree.order], sites[:, 2:SLOPE_X].shape[1]

    def interpolate_nodes(self, nodes: Points, stride: int = 1) -> tuple[Floats, Floats]:
        """Interpolate at raster nodes, shape (node_count, 2), which are multiples of `stride`.

        Nodes far from every site are interpolated bilinearly from nodes at twice the stride.

        Returns
        -------
        values : shape (node_count, channel_count): the height, then any colors
        distances : shape (node_count,), to the nearest site
        """
        distances, coarse_stride = find_nearest_point(self._tree, nodes)[1], 2 * stride
        is_far = (distances > SMOOTH_DISTANCE_IN_STRIDES * coarse_stride) & (
            coarse_stride <= MAX_NODE_STRIDE
        )
        values = np.empty((len(nodes), self._channel_count))
        values[~is_far] = self._evaluate_voronoi_cells(nodes[~is_far])[0]
        if is_far.any():
            quotients, remainders = np.divmod(nodes[is_far, None], coarse_stride)
            # As complex numbers, the coordinate pairs can be deduplicated by a 1D np.unique.
            corners, corner_indices = np.unique(
                (quotients + UNIT_SQUARE_CORNERS) @ [coarse_stride, coarse_stride * 1j],
                return_inverse=True,
            )
            corner_values = self.interpolate_nodes(
                np.column_stack([corners.real, corners.imag]), coarse_stride
            )[0]
            weights = np.abs(1 - UNIT_SQUARE_CORNERS - remainders / coarse_stride).prod(axis=2)
            values[is_far] = np.einsum(
                "nk,nkc->nc", weights, corner_values[corner_indices.reshape(-1, 4)]
            )
        return values, distances

    def find_unfinalized_sites(self, box: Floats) -> Mask:
        """Mark the sites that lie on an empty circle that leaves `box`, shape (2, 2).

        No other site can be a natural neighbor of a query outside the box, even if sites are added
        (Isenburg et al., "Streaming Computation of Delaunay Triangulations", 2006).
        """
        is_unfinalized, bounds = (
            np.empty(len(self._sites), bool),
            self._evaluate_voronoi_cells(self._tree.points)[1],
        )
        is_unfinalized[self._tree.order] = ((bounds[:, 0] < box[0]) | (bounds[:, 1] > box[1])).any(
            axis=1
        )
        return is_unfinalized

    def _evaluate_voronoi_cells(self, queries: Points) -> tuple[Floats, Floats]:
        """Return each query's values, and the bounding box of the empty circles through it."""
        tree, circle_boxes = self._tree, np.empty((len(queries), 2, 2))
        values = np.zeros((len(queries), self._channel_count))

        def interpolate_block(block: slice) -> None:
            _interpolate_queries(
                self._sites, tree.nodes, tree.boxes, tree.depth, self._wall_height,
                queries[block], values[block], circle_boxes[block],
            )  # fmt: skip

        map_rows(interpolate_block, len(queries), block_size=QUERIES_PER_BLOCK)
        return values, circle_boxes


@kernel
def _interpolate_queries(
    sites: Sites,
    nodes: Indices,
    boxes: Floats,
    tree_depth: int,
    wall_height: float,
    queries: Points,
    values: Floats,
    circle_boxes: Floats,
) -> None:
    """Clip each query's Voronoi cell from a square, traversing the k-d tree from near to far.

    A row of `polygon` is a vertex: its x and y relative to the query, the site across the edge that
    starts at it (or -1), and scratch space for its side of the current bisector.
    """
    capacity = 2 * len(sites) + 8
    polygon, scratch, conflicts = (
        np.empty((capacity, 4)),
        np.empty((capacity, 3)),
        np.empty((capacity, 2)),
    )
    stack = np.empty(tree_depth + 2, np.int32)
    previous_sites, size = np.empty(len(polygon), np.int64), 0
    for query in range(len(queries)):
        x, y, previous_size = queries[query, 0], queries[query, 1], size
        for vertex in range(previous_size):
            previous_sites[vertex] = polygon[vertex, 2]
        for vertex in range(4):
            polygon[vertex, 0] = INITIAL_HALF_WIDTH if vertex < 2 else -INITIAL_HALF_WIDTH
            polygon[vertex, 1] = INITIAL_HALF_WIDTH if 0 < vertex < 3 else -INITIAL_HALF_WIDTH
            polygon[vertex, 2] = -1
        stack[0] = 0
        size, depth, nearest, min_squared, nearest_z = 4, 1, 0, np.inf, 0.0
        # The previous query's neighbors shrink the cell enough to prune most of the traversal.
        for site in previous_sites[:previous_size]:
            if site >= 0:
                size = _clip_by_bisector(
                    polygon, size, sites[site, 0] - x, sites[site, 1] - y, site, scratch
                )
        while depth:
            depth -= 1
            node = stack[depth]
            child = nodes[node, CHILD]
            conflict_count = _find_conflicts(
                boxes, node, x, y, polygon[:size], 1 if child else size, conflicts
            )
            if not conflict_count:
                continue
            if child:
                is_second_nearer = _compute_squared_box_distance(
                    boxes, child + 1, x, y
                ) < _compute_squared_box_distance(boxes, child, x, y)
                stack[depth] = child + 1 - is_second_nearer
                stack[depth + 1] = child + is_second_nearer
                depth += 2
                continue
            for site in range(nodes[node, START], nodes[node, STOP]):
                dx, dy = sites[site, 0] - x, sites[site, 1] - y
                squared_distance = dx * dx + dy * dy
                if squared_distance < min_squared or (
                    squared_distance == min_squared and sites[site, 2] > nearest_z
                ):
                    nearest, min_squared, nearest_z = site, squared_distance, sites[site, 2]
                for vertex in range(conflict_count):
                    if (
                        2 * (conflicts[vertex, 0] * dx + conflicts[vertex, 1] * dy)
                        > squared_distance
                    ):
                        size = _clip_by_bisector(polygon, size, dx, dy, site, scratch)
                        break
        if min_squared <= COINCIDENCE_TOLERANCE**2 or not _blend_neighbors(
            sites,
            polygon,
            size,
            x,
            y,
            nearest_z,
            math.sqrt(min_squared),
            wall_height,
            values[query],
        ):
            for column in range(values.shape[1]):
                values[query, column] = sites[nearest, 2 + column]
        _bound_empty_circles(polygon, size, x, y, circle_boxes[query])


@kernel_helper
def _compute_squared_box_distance(boxes: Floats, node: int, x: float, y: float) -> float:
    dx = max(boxes[node, 0, 0] - x, x - boxes[node, 1, 0], 0.0)
    dy = max(boxes[node, 0, 1] - y, y - boxes[node, 1, 1], 0.0)
    return dx * dx + dy * dy


@kernel_helper
def _find_conflicts(
    boxes: Floats, node: int, x: float, y: float, polygon: Floats, max_count: int, conflicts: Floats
) -> int:
    """Find the vertices that are at least as close to a node's box as to the query (x, y).

    Only those can be clipped by the node's sites. Writes at most `max_count` of them to
    `conflicts`, and returns their count.
    """
    boxes, polygon, conflicts = borrow(boxes), borrow(polygon), borrow(conflicts)
    count = 0
    for vertex in range(len(polygon)):
        u, v = polygon[vertex, 0], polygon[vertex, 1]
        if _compute_squared_box_distance(boxes, node, x + u, y + v) <= u * u + v * v:
            conflicts[count, 0], conflicts[count, 1] = u, v
            count += 1
            if count == max_count:
                break
    return count


@kernel_helper
def _clip_by_bisector(
    polygon: Floats, size: int, dx: float, dy: float, site: int, scratch: Floats
) -> int:
    """Keep the region closer to the query than to the site at (dx, dy); return the vertex count."""
    offset, is_clipped = (dx * dx + dy * dy) / 2, False
    # Each vertex's side is computed once and stored, since two evaluations could round differently.
    for vertex in range(size):
        polygon[vertex, 3] = polygon[vertex, 0] * dx + polygon[vertex, 1] * dy - offset
        is_clipped |= polygon[vertex, 3] > MIN_CLIP_FRACTION * offset
    if not is_clipped or 2 * offset <= COINCIDENCE_TOLERANCE**2:
        return size
    new_size = 0
    for vertex in range(size):
        previous = (vertex or size) - 1
        d0, d1 = polygon[previous, 3], polygon[vertex, 3]  # positive on the site's side
        if (d0 > 0) != (d1 > 0):
            for axis in range(2):
                numerator = d1 * polygon[previous, axis] - d0 * polygon[vertex, axis]
                scratch[new_size, axis] = numerator / (d1 - d0)
            scratch[new_size, 2] = site if d1 > 0 else polygon[previous, 2]
            new_size += 1
        if d1 <= 0:
            for column in range(3):
                scratch[new_size, column] = polygon[vertex, column]
            new_size += 1
    for vertex in range(new_size):
        for column in range(3):
            polygon[vertex, column] = scratch[vertex, column]
    return new_size


@kernel_helper
def _blend_neighbors(
    sites: Sites, polygon: Floats, size: int, x: float, y: float, nearest_z: float,
    nearest_distance: float, wall_height: float, values: Floats,
) -> bool:  # fmt: skip
    """Evaluate the module's formula into `values`, which must be 0 on entry.

    Returns whether any site has a positive weight.
    """
    weight_sum = fade_sum = rise_sum = gx_sum = gy_sum = dx_sum = dy_sum = 0.0
    min_z = max_z = nearest_z
    for vertex in range(size):
        site, next_vertex = int(polygon[vertex, 2]), (vertex + 1) % size
        u, v = (
            polygon[next_vertex, 0] - polygon[vertex, 0],
            polygon[next_vertex, 1] - polygon[vertex, 1],
        )
        dx, dy, z = x - sites[site, 0], y - sites[site, 1], sites[site, 2]
        edge_length, distance = math.sqrt(u * u + v * v), math.sqrt(dx * dx + dy * dy)
        # Where four sites are cocircular, rounding may leave an edge of almost zero length.
        if (
            site < 0
            or edge_length < COINCIDENCE_TOLERANCE
            or abs(z - nearest_z) > wall_height + nearest_distance + distance
        ):
            continue
        weight = (
            edge_length / distance / (1 + (sites[site, ROUGHNESS] * distance / wall_height**2) ** 2)
        )
        for column in range(len(values)):
            values[column] += weight * sites[site, 2 + column]
        weight_sum, min_z, max_z = weight_sum + weight, min(min_z, z), max(max_z, z)
        r4, gx, gy = sites[site, SLOPE_RADIUS] ** 4, sites[site, SLOPE_X], sites[site, SLOPE_Y]
        faded_weight = weight * r4 / (r4 + distance**4)  # wᵢ tᵢ
        fade_sum, rise_sum = fade_sum + faded_weight, rise_sum + faded_weight * (gx * dx + gy * dy)
        gx_sum, gy_sum = gx_sum + faded_weight * gx, gy_sum + faded_weight * gy
        dx_sum, dy_sum = dx_sum + faded_weight * dx, dy_sum + faded_weight * dy
    if fade_sum:
        values[0] += (rise_sum - (gx_sum * dx_sum + gy_sum * dy_sum) / fade_sum) / 2
    for column in range(len(values)):
        values[column] /= weight_sum
    values[0] = min(max(values[0], min_z), max_z)
    return weight_sum > 0


@kernel_helper
def _bound_empty_circles(polygon: Floats, size: int, x: float, y: float, box: Floats) -> None:
    """Fill `box` with the bounds of the circles through (x, y) centered on the cell's vertices."""
    min_x = min_y = max_x = max_y = 0.0
    for vertex in range(size):
        u, v = polygon[vertex, 0], polygon[vertex, 1]
        radius = math.sqrt(u * u + v * v)
        min_x, max_x = min(min_x, u - radius), max(max_x, u + radius)
        min_y, max_y = min(min_y, v - radius), max(max_y, v + radius)
    box[0, 0], box[0, 1], box[1, 0], box[1, 1] = x + min_x, y + min_y, x + max_x, y + max_y
