"""Ray casting through translucent 3D Gaussians, with front-to-back alpha compositing.

A ray hits Gaussian i at the point where its Mahalanobis distance mᵢ from the center is smallest.
With the Gaussian's peak opacity αᵢ, the opacity of that hit and the transmittance after it are

    aᵢ = αᵢ exp(−mᵢ² / 2),    Tᵢ = Tᵢ₋₁ (1 − aᵢ),    T₀ = 1

for hits in order of depth. The ray's depth is that of the first hit with Tᵢ at most
SURFACE_TRANSMITTANCE. Its color is the mean of the Gaussians' colors, with weights Tᵢ₋₁ aᵢ.

References
----------
Kerbl, Kopanas, Leimkühler and Drettakis, "3D Gaussian Splatting for Real-Time Radiance Field
Rendering", 2023.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.runtime.jit import kernel, kernel_helper
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.kdtree import CHILD, DEPTH, START, STOP, KDTree, build_kdtree
from dtmrecon.spatial.vector3 import (
    Vector,
    add_scaled,
    dot,
    get_vector,
    scale_vector,
    set_vector,
    subtract_vectors,
)

# A Gaussian is truncated where its opacity falls below this.
MIN_OPACITY = 0.01
# Splat renderers clamp the opacity of a hit to this.
MAX_OPACITY = 0.99
# The transmittance that defines a ray's depth. Training imitates gloss with splats behind a
# translucent surface, so the median depth (0.5) lies in pits where the first quartile does not.
SURFACE_TRANSMITTANCE = 0.75
# A ray terminates at this transmittance, after which further hits barely change its color.
MIN_TRANSMITTANCE = 0.1
# Lower limit on a Gaussian's smallest over its largest axis, so that its covariance is invertible.
MIN_AXIS_RATIO = 1e-4
# A ray terminates within this many hits, even if all have MIN_OPACITY.
MAX_HIT_COUNT = math.ceil(math.log(MIN_TRANSMITTANCE) / math.log(1 - MIN_OPACITY)) + 1
# Few enough that Ctrl-C takes effect promptly.
RAYS_PER_BLOCK = 4096
# Columns of a ray's hit buffer. The third column is the index of the Gaussian.
HIT_DEPTH, HIT_OPACITY = range(2)


class GaussianRayHits(NamedTuple):
    """The depth and the color of each ray."""

    depths: Floats  # shape (ray_count,); infinite if the ray stays above SURFACE_TRANSMITTANCE
    colors: Floats  # shape (ray_count, 3)


class _GaussianArrays(NamedTuple):
    """The Gaussians in tree order, as the kernel reads them."""

    centers: Points
    whitening_matrices: Floats  # shape (n, 3, 3): map an offset to standard deviations per axis
    alphas: Floats
    bounding_radii: Floats
    colors: Floats


class GaussianScene:
    """A set of 3D Gaussians in a bounding volume hierarchy.

    Parameters
    ----------
    centers : shape (gaussian_count, 3)
    axes : shape (gaussian_count, 3, 3), with a unit principal axis in each row
    standard_deviations : shape (gaussian_count, 3), along `axes`
    alphas : shape (gaussian_count,), the opacity at each center
    colors : shape (gaussian_count, 3)

    Attributes
    ----------
    bounding_radii : shape (gaussian_count,), the radius of a ball around each truncated Gaussian
    """

    def __init__(
        self,
        centers: Points,
        axes: Floats,
        standard_deviations: Floats,
        alphas: Floats,
        colors: Floats,
    ) -> None:
        self.centers, self.axes, self.alphas = centers, axes, alphas
        self.standard_deviations = np.maximum(
            standard_deviations, MIN_AXIS_RATIO * standard_deviations.max(axis=1, keepdims=True)
        )
        radii = compute_cutoff_radii(self.standard_deviations, alphas)
        self.bounding_radii = radii.max(axis=1)
        tree = build_kdtree(centers)
        half_extents = np.linalg.norm(axes * radii[:, :, None], axis=1)[tree.order]
        self._tree = tree._replace(boxes=_compute_node_boxes(tree, half_extents))
        arrays = (
            centers,
            axes / self.standard_deviations[:, :, None],
            alphas,
            self.bounding_radii,
            1.0 * colors,
        )
        self._gaussians = _GaussianArrays._make(
            np.ascontiguousarray(array[tree.order]) for array in arrays
        )

    def sample_indices(self, weights: Floats, count: int) -> Indices:
        """Select `count` Gaussians in proportion to `weights`, by systematic sampling.

        The indices are in spatial order, and may repeat.
        """
        cumulative_weights = np.cumsum(weights[self._tree.order])
        thresholds = (np.arange(count) + 0.5) * (cumulative_weights[-1] / count)
        return self._tree.order[np.searchsorted(cumulative_weights, thresholds)]

    def cast_rays(self, origins: Points, directions: Points) -> GaussianRayHits:
        """Cast rays from `origins` along unit `directions`, both of shape (ray_count, 3).

        Spatially ordered rays are fastest.
        """
        ray_count, tree = len(origins), self._tree
        hits = GaussianRayHits(np.empty(ray_count), np.empty((ray_count, 3)))

        def cast_block(block: slice) -> None:
            rays = np.array(origins[block], order="C"), np.array(directions[block], order="C")
            outputs = hits.depths[block], hits.colors[block]
            _cast_rays(self._gaussians, tree.nodes, tree.boxes, tree.depth, *rays, *outputs)

        map_rows(cast_block, ray_count, block_size=RAYS_PER_BLOCK)
        return hits


def compute_cutoff_radii(standard_deviations: Floats, alphas: Floats) -> Floats:
    """Compute the distance along each axis, shape (n, 3), at which opacity falls to MIN_OPACITY."""
    return standard_deviations * np.sqrt(2 * np.log(np.maximum(alphas / MIN_OPACITY, 1)))[:, None]


def _compute_node_boxes(tree: KDTree, half_extents: Floats) -> Floats:
    """Compute each node's bounding box, where each point is a box with these `half_extents`."""
    boxes, children = np.empty_like(tree.boxes), tree.nodes[:, CHILD]
    leaves = np.flatnonzero(children == 0)
    leaves = leaves[np.argsort(tree.nodes[leaves, START])]
    for corner, (ufunc, sign) in enumerate([(np.minimum, -1), (np.maximum, 1)]):
        boxes[leaves, corner] = ufunc.reduceat(
            tree.points + sign * half_extents, tree.nodes[leaves, START]
        )
        for depth in reversed(range(tree.depth)):
            parents = (tree.nodes[:, DEPTH] == depth) & (children > 0)
            left = children[parents]
            boxes[parents, corner] = ufunc(boxes[left, corner], boxes[left + 1, corner])
    return boxes


@kernel
def _cast_rays(
    gaussians: _GaussianArrays,
    nodes: Indices,
    boxes: Floats,
    tree_depth: int,
    origins: Points,
    directions: Points,
    depths: Floats,
    colors: Floats,
) -> None:
    """Visit nearer boxes first, and skip those beyond `max_depth`, where the ray terminates."""
    stack, hits = np.empty(tree_depth + 2, np.int32), np.empty((MAX_HIT_COUNT, 3))
    for ray in range(len(origins)):
        origin, direction = get_vector(origins, ray), get_vector(directions, ray)
        hit_count, transmittance, max_depth, top = 0, 1.0, np.inf, 1
        stack[0] = 0
        while top:
            top -= 1
            node = stack[top]
            if _intersect_box(boxes, node, origin, direction) >= max_depth:
                continue
            child = nodes[node, CHILD]
            if child:
                is_left_nearer = (
                    dot(
                        subtract_vectors(
                            get_vector(boxes[child + 1], 0), get_vector(boxes[child], 0)
                        ),
                        direction,
                    )
                    > 0
                )
                stack[top], stack[top + 1] = child + is_left_nearer, child + 1 - is_left_nearer
                top += 2
                continue
            for index in range(nodes[node, START], nodes[node, STOP]):
                depth, opacity = _intersect_gaussian(gaussians, index, origin, direction)
                if opacity >= MIN_OPACITY and 0 < depth < max_depth:
                    hit_count, transmittance = _insert_hit(
                        hits, hit_count, transmittance, (depth, opacity, float(index))
                    )
                    max_depth = (
                        hits[hit_count - 1, HIT_DEPTH]
                        if transmittance <= MIN_TRANSMITTANCE
                        else np.inf
                    )
        depths[ray], color = _composite_hits(hits, hit_count, gaussians.colors)
        set_vector(colors, ray, color)


@kernel_helper
def _intersect_box(boxes: Floats, node: int, origin: Vector, direction: Vector) -> float:
    """Return the depth at which the ray enters a node's box, or infinity, by the slab test."""
    near, far = 0.0, np.inf
    for axis in range(3):
        low = (boxes[node, 0, axis] - origin[axis]) / direction[axis]
        high = (boxes[node, 1, axis] - origin[axis]) / direction[axis]
        near, far = max(near, min(low, high)), min(far, max(low, high))
    return near if near <= far else np.inf


@kernel_helper
def _intersect_gaussian(
    gaussians: _GaussianArrays, index: int, origin: Vector, direction: Vector
) -> tuple[float, float]:
    """Return the depth and the opacity of a hit; both are 0 if the ray misses the bounding ball."""
    offset = subtract_vectors(get_vector(gaussians.centers, index), origin)
    perpendicular = add_scaled(offset, -dot(offset, direction), direction)
    if dot(perpendicular, perpendicular) > gaussians.bounding_radii[index] ** 2:
        return 0.0, 0.0
    whitening = gaussians.whitening_matrices[index]
    x, y, z = get_vector(whitening, 0), get_vector(whitening, 1), get_vector(whitening, 2)
    local_center = dot(x, offset), dot(y, offset), dot(z, offset)
    local_direction = dot(x, direction), dot(y, direction), dot(z, direction)
    depth = dot(local_center, local_direction) / dot(local_direction, local_direction)
    residual = add_scaled(local_center, -depth, local_direction)
    return depth, min(gaussians.alphas[index] * math.exp(-dot(residual, residual) / 2), MAX_OPACITY)


@kernel_helper
def _insert_hit(
    hits: Floats, hit_count: int, transmittance: float, hit: Vector
) -> tuple[int, float]:
    """Insert `hit` in order of depth, and drop the hits behind the ray's termination.

    Returns the new hit count and the transmittance after the last hit.
    """
    slot = hit_count
    while slot > 0 and hits[slot - 1, HIT_DEPTH] > hit[HIT_DEPTH]:
        set_vector(hits, slot, get_vector(hits, slot - 1))
        slot -= 1
    set_vector(hits, slot, hit)
    last, new_transmittance = hit_count, transmittance * (1 - hit[HIT_OPACITY])
    while new_transmittance <= MIN_TRANSMITTANCE * (1 - hits[last, HIT_OPACITY]):
        new_transmittance /= 1 - hits[last, HIT_OPACITY]
        last -= 1
    return last + 1, new_transmittance


@kernel_helper
def _composite_hits(hits: Floats, hit_count: int, colors: Floats) -> tuple[float, Vector]:
    """Return the ray's depth and its weighted mean color."""
    transmittance, color, surface_depth = 1.0, (0.0, 0.0, 0.0), np.inf
    for slot in range(hit_count):
        depth, opacity, index = get_vector(hits, slot)
        color = add_scaled(color, transmittance * opacity, get_vector(colors, int(index)))
        transmittance *= 1 - opacity
        if transmittance <= SURFACE_TRANSMITTANCE:
            surface_depth = min(surface_depth, depth)
    return surface_depth, scale_vector(1 / max(1 - transmittance, MIN_OPACITY), color)
