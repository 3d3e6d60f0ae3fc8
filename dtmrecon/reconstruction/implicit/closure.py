"""Classification of each connected component of the samples as closed or open.

Let aᵢ and nᵢ be the area and the normal of sample i, and w the winding number of the samples
(Barill et al., "Fast Winding Numbers for Soups and Clouds", 2018). A component is closed, up to
gaps in the data, if all of these hold:

1. Its normals cancel: Σ aᵢ nᵢ ≈ 0.
2. It bounds a solid: w ≈ ½ at most of its samples.
3. No sensor ray passes through its gap surfaces, the parts of the level set w = ½ that span gaps.
4. Its gap surfaces stay near the samples. A scanner cannot see down a bore or into a fold, so the
   allowed distance grows with the depth of the gap inside the component's convex hull.
"""

from __future__ import annotations

import logging

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points, normalize_rows
from dtmrecon.pointcloud.samples import GAP_DISTANCE_IN_SPACINGS, OrientedSamples
from dtmrecon.pointcloud.sensors.visibility import compute_ray_clearances
from dtmrecon.reconstruction.implicit.enclosure import (
    compute_enclosed_volumes,
    is_nearly_closed,
)
from dtmrecon.reconstruction.implicit.marching_cubes import run_marching_cubes
from dtmrecon.reconstruction.implicit.octree import (
    UNIT_CUBE_HALF_DIAGONAL,
    build_octree,
    find_active_dual_cells,
    fit_octree_root,
)
from dtmrecon.spatial.connected_components import compute_component_diagonals
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbors import find_nearest_point
from dtmrecon.spatial.random_variates import generate_uniform_variates
from dtmrecon.spatial.winding_number import FastWindingNumber, classify_solid_components

logger = logging.getLogger(__name__)

# The winding number and the convex hull of a component are estimated from about this many samples.
PROBE_COUNT_PER_COMPONENT = 500
# The octree that locates gap surfaces has this many cells across the widest allowed gap.
CELL_COUNT_PER_GAP = 6
# A gap surface may exceed its allowed distance by this multiple of its depth in the convex hull.
MAX_EXCESS_TO_DEPTH_RATIO = 2.0
# Foliage has thousands of components, so only the largest are logged at INFO and the rest at DEBUG.
INFO_LOG_COMPONENT_COUNT = 3


def classify_closed_components(
    samples: OrientedSamples, tree: KDTree, surface: str, max_gap: float
) -> Mask:
    """Decide which components of the samples are meshed as closed surfaces.

    Parameters
    ----------
    samples : in the order of `tree`
    surface : "closed" or "open" applies to every component, and "auto" tests each one
    max_gap : the widest gap that "auto" closes, as a fraction of the component's box diagonal

    Returns
    -------
    is_closed : shape (component_count,)
    """
    labels = samples.component_labels
    if surface != "auto":
        logger.info("Closure: every component is %s, as requested", surface)
        return np.full(labels.max() + 1, surface == "closed")
    is_closed = np.ones(labels.max() + 1, bool)
    reasons = ["it bounds a solid, and no gap is wider than max_gap"] * len(is_closed)

    def mark_open(component_mask: Mask, reason: str) -> None:
        for component in np.flatnonzero(is_closed & component_mask):
            is_closed[component], reasons[component] = False, reason

    has_zero_normal_sum = is_nearly_closed(samples.normals, samples.areas, labels)
    mark_open(~has_zero_normal_sum, "its normals do not cancel")
    if not is_closed.any():
        _log_decisions(labels, is_closed, reasons)
        return is_closed

    # The normals of a short open tube cancel too, so the winding number must confirm a solid.
    winding = FastWindingNumber(tree, samples.spacings)
    variates = generate_uniform_variates(samples.ids, "parts")
    is_probe = variates * np.bincount(labels)[labels] < PROBE_COUNT_PER_COMPONENT
    deviations = np.zeros(len(labels))

    def evaluate_closed_components() -> Floats:
        """Fill `deviations` with w − ½ at the probes, and return the sources of w."""
        areas = samples.areas * is_closed[labels]
        sources = winding.build_sources(samples.normals * areas[:, None])
        deviations[is_probe] = (
            winding.evaluate_at_queries(sources, samples.points[is_probe])[0] - 0.5
        )
        return sources

    sources = evaluate_closed_components()
    mean_windings = 0.5 + np.bincount(labels, deviations) / np.bincount(labels, is_probe)
    if mean_windings @ (np.bincount(labels, samples.areas) * is_closed) < 0:
        # An interior scene, whose doors and tunnel mouths must stay open.
        volumes = compute_enclosed_volumes(samples.points, samples.normals, samples.areas, labels)
        mark_open(~(volumes > 0), "its enclosed volume is negative, as that of a room is")
        sources = evaluate_closed_components()
    is_solid = classify_solid_components(
        deviations, samples.is_one_sided, samples.areas * is_probe, labels
    )
    mark_open(~is_solid, "its winding number differs from 1/2, so it bounds no solid")

    if not is_closed.any():
        _log_decisions(labels, is_closed, reasons)
        return is_closed

    max_radii = np.maximum(
        compute_max_gap_widths(samples, max_gap) / 2, GAP_DISTANCE_IN_SPACINGS * samples.spacings
    )
    gap_points = _extract_gap_surfaces(samples, tree, winding, sources, max_radii)
    nearest_indices, distances = find_nearest_point(tree, gap_points)
    excesses, gap_labels = distances - max_radii[nearest_indices], labels[nearest_indices]
    if samples.viewpoints.size:
        is_in_gap = distances > GAP_DISTANCE_IN_SPACINGS * samples.spacings[nearest_indices]
        gap_normals = normalize_rows(winding.evaluate_at_queries(sources, gap_points[is_in_gap])[1])
        clearances = compute_ray_clearances(
            gap_points[is_in_gap], gap_normals, samples.points, samples.viewpoints,
            samples.ray_margins[nearest_indices[is_in_gap]],
        )  # fmt: skip
        pierced_labels = gap_labels[is_in_gap][clearances < distances[is_in_gap] / 2]
        mark_open(
            np.isin(np.arange(len(is_closed)), pierced_labels), "a sensor ray passes through a gap"
        )
    for component in np.unique(gap_labels[(excesses > 0) & is_closed[gap_labels]]):
        is_member = gap_labels == component
        farthest = np.flatnonzero(is_member)[excesses[is_member].argmax()]
        outward = -normalize_rows(winding.evaluate_at_queries(sources, gap_points[[farthest]])[1])[
            0
        ]
        probes = samples.points[is_probe & (labels == component)]
        hull_depth = ((probes - gap_points[farthest]) @ outward).max()
        is_closed[component] = excesses[farthest] < MAX_EXCESS_TO_DEPTH_RATIO * hull_depth
        reasons[component] = (
            f"a gap's radius exceeds the limit from max_gap by {excesses[farthest]:.3g}, and its "
            f"depth in the convex hull allows {max(MAX_EXCESS_TO_DEPTH_RATIO * hull_depth, 0):.3g}"
        )
    _log_decisions(labels, is_closed, reasons)
    return is_closed


def compute_max_gap_widths(samples: OrientedSamples, max_gap: float) -> Floats:
    """Compute, for each sample, `max_gap` times the diagonal of its component's bounding box."""
    return max_gap * compute_component_diagonals(samples.points, samples.component_labels)


def _extract_gap_surfaces(
    samples: OrientedSamples,
    tree: KDTree,
    winding: FastWindingNumber,
    sources: Floats,
    max_radii: Floats,
) -> Points:
    """Return points of the level set w = ½, wherever it may be `max_radii` from the samples."""

    def evaluate_nodes(centers: Points, node_size: float) -> tuple[Floats, Mask]:
        nearest_indices, distances = find_nearest_point(tree, centers)
        values, gradients = winding.evaluate_at_queries(sources, centers, group_size=8)
        node_radius = UNIT_CUBE_HALF_DIAGONAL * node_size
        may_contain_surface = (distances < node_radius) | (
            np.abs(values - 0.5) < node_size * np.linalg.norm(gradients, axis=1)
        )
        should_split = (
            may_contain_surface
            & (distances + node_radius > max_radii[nearest_indices])
            & (node_size > 2 * max_radii[nearest_indices] / CELL_COUNT_PER_GAP)
        )
        return np.where(distances > node_radius, 0.5 - values, np.nan), should_split

    root = fit_octree_root(
        samples.points,
        samples.spacings,
        float(np.median(max_radii)),
        tree.boxes[0, 0],
        is_uniform=True,
    )
    octree = build_octree(root.center, root.size, evaluate_nodes)
    cells = find_active_dual_cells(octree)
    return run_marching_cubes(octree.centers, octree.values, cells).vertices


def _log_decisions(labels: Indices, is_closed: Mask, reasons: list[str]) -> None:
    """Log the decision for each component, in descending order of size."""
    if not logger.isEnabledFor(logging.INFO):
        return
    logger.info("Closure: %d of %d components are closed", is_closed.sum(), len(is_closed))
    sizes = np.bincount(labels)
    for rank, component in enumerate(np.argsort(-sizes, kind="stable")):
        logger.log(
            logging.INFO if rank < INFO_LOG_COMPONENT_COUNT else logging.DEBUG,
            "Component %d (%d samples) is %s: %s",
            component,
            sizes[component],
            "closed" if is_closed[component] else "open",
            reasons[component],
        )
