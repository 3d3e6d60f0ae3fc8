"""Detection of artifacts: regions that are surface-like locally, and false only as a whole.

The winding number w is ½ on the boundary of a solid. A flake, a patch of wrong but mutually
consistent depths, lies outside or inside the solid, where w is near 0 or 1. So does a cluster of
outliers, and a face between two solids that touch. Each sample gets a label sᵢ, 1 for surface and
−1 for artifact, that minimizes the energy

    − Σᵢⱼ max(Jᵢⱼ, MIN_COUPLING) sᵢ sⱼ
    − WINDING_WEIGHT Σᵢ sᵢ (BOUNDARY_WINDING_TOLERANCE − |wᵢ − ½|)

where J is the smoothness term of the orientation. A region that continues the surface is therefore
kept, and one that floats beside it is not. A component that is a point or a curve is no surface,
nor is a small one that is far sparser than the rest.
"""

from __future__ import annotations

import logging

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask
from dtmrecon.pointcloud.orientation.energy import compute_couplings, minimize_energy
from dtmrecon.pointcloud.pilot import PilotSamples
from dtmrecon.pointcloud.samples import MIN_ONE_SIDED_FRACTION
from dtmrecon.spatial.connected_components import label_components, label_masked_components
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbor_graph import NeighborGraph, average_over_neighbors
from dtmrecon.spatial.neighbors import find_neighbors
from dtmrecon.spatial.planes import fit_planes
from dtmrecon.spatial.random_variates import generate_uniform_variates
from dtmrecon.spatial.winding_number import (
    BOUNDARY_WINDING_TOLERANCE,
    FastWindingNumber,
    classify_solid_components,
)

logger = logging.getLogger(__name__)

# With these two, a region with |w − ½| = 0.4 is cut off if it has about 8 samples per sample on its
# attachment. A weight of 2 also removes sparse scan lines on thin wings.
WINDING_WEIGHT, MIN_COUPLING = 1.2, 0.3
# A flake contains less than this fraction of the points.
MAX_FLAKE_FRACTION = 0.02
# It also contains fewer points than this, the size of a mismatched patch of an image.
MAX_FLAKE_POINT_COUNT = 1500
# The width of a component is measured on neighborhoods of this many samples.
WIDTH_NEIGHBOR_COUNT = 96
# On a surface, both tangential standard deviations of such a neighborhood exceed this.
MIN_WIDTH_IN_SIGMAS = 2.0
# Its width over its length also exceeds this.
MIN_ASPECT_RATIO = 0.1
# A sample is sparse if its spacing is this many times the median spacing.
MIN_SPARSE_SPACING_RATIO = 12.0
# A mostly sparse component is removed if it is below both this point count and this fraction.
MAX_SPARSE_POINT_COUNT, MAX_SPARSE_FRACTION = 500, 0.05


def find_artifacts(
    pilot: PilotSamples,
    tree: KDTree,
    ids: Indices,
    is_ambiguous: Mask,
    *,
    external_winding: Floats | float = 0.0,
    has_viewpoint: Mask | np.bool_ = np.False_,
) -> Mask:
    """Mark the regions off the boundary of a solid, and the sparse or degenerate components.

    All arrays, and the result, have one entry per sample of `pilot`, in the order of `tree`.

    Parameters
    ----------
    ids : the point ids that seed the choice of probes
    is_ambiguous : see `InlierMasks.ambiguous`
    external_winding : the contribution to w of the surface outside these samples
    has_viewpoint : whether the sensor position is known, so that the sample may be sparse
    """
    graph = NeighborGraph(tree)
    # Half the usual softening lets w rise inside a rod or a wall that is two spacings thick.
    winding, neighbors = FastWindingNumber(tree, graph.spacings / 2), graph.find_mutual_neighbors()
    areas, is_false = graph.estimate_areas(pilot.normals), np.zeros(len(ids), bool)
    is_one_sided = graph.compute_aligned_fractions(pilot.normals) > MIN_ONE_SIDED_FRACTION
    # The first pass omits the ambiguous samples, and rejects them only outside the solid: inside
    # it they may line a cavity. The second pass omits what the first rejected.
    is_omitted = is_ambiguous
    for is_first_pass in (True, False):
        dipoles = pilot.normals * (areas * ~is_omitted)[:, None]
        values = winding.evaluate_at_samples(dipoles)[0] + external_winding
        offsets = average_over_neighbors(values, neighbors) - 0.5
        is_solid = classify_solid_components(
            offsets, is_one_sided, 1.0 * ~is_ambiguous, np.zeros(len(ids), int)
        )[0]
        if not is_solid:
            break
        # A low w is no evidence against a wall that is too thin to have an interior.
        is_wall = ~is_one_sided & ~is_ambiguous
        offsets[is_wall] = np.maximum(offsets[is_wall], -BOUNDARY_WINDING_TOLERANCE)
        if is_first_pass:
            offsets[is_ambiguous] = np.minimum(offsets[is_ambiguous], 0)
        is_omitted = is_false = _find_false_regions(pilot, offsets, neighbors, is_ambiguous)
        if not (is_false | is_ambiguous).any():
            break
    # A true surface far from its sensor is sparse too.
    is_sparse = ~has_viewpoint & _find_sparse_components(
        graph.spacings / graph.smooth(pilot.masses) ** 0.5, pilot.masses, neighbors
    )
    is_degenerate = _find_degenerate_components(tree, ids, pilot.noise, graph)
    logger.info(
        "Artifacts: of %d samples that bound %s, %d are off its boundary, %d in sparse components, "
        "and %d in points or curves",
        len(ids),
        "a solid" if is_solid else "no solid",
        np.count_nonzero(is_false),
        np.count_nonzero(is_sparse),
        np.count_nonzero(is_degenerate),
    )
    return is_false | is_sparse | is_degenerate


def is_small_component(masses: Floats, total_mass: float) -> Mask:
    """Test whether each component, of `masses` points, is small enough to be a flake."""
    return masses < min(MAX_FLAKE_FRACTION * total_mass, MAX_FLAKE_POINT_COUNT)


def _find_false_regions(
    pilot: PilotSamples, offsets: Floats, neighbor_indices: Indices, is_ambiguous: Mask
) -> Mask:
    """Minimize the energy for `offsets`, w − ½, and mark the regions that are labeled artifacts.

    A large region is marked only if it is mostly ambiguous, or lies deep inside the solid. Any
    other is an open surface that is attached to the solid, such as the table under an object.
    """
    # An ambiguous sample does not count toward its own w, which widens the tolerance.
    tolerances = BOUNDARY_WINDING_TOLERANCE * np.where(is_ambiguous, 1.5, 1)
    fields = WINDING_WEIGHT * (tolerances - np.abs(offsets))
    if not (is_false := fields < 0).any():
        return is_false
    couplings = compute_couplings(pilot.points, pilot.normals, neighbor_indices)
    # An ambiguous region touches the surface without being a part of it.
    is_linked = is_ambiguous[:, None] == is_ambiguous[neighbor_indices]
    couplings = np.maximum(couplings, MIN_COUPLING) * is_linked
    is_false = minimize_energy(neighbor_indices, couplings, fields) < 0
    regions = label_masked_components(is_false, neighbor_indices)
    is_redundant = is_ambiguous | (offsets > 1.5 * BOUNDARY_WINDING_TOLERANCE)
    is_removable = (np.bincount(regions, is_redundant - 0.5) > 0) | is_small_component(
        np.bincount(regions, pilot.masses), pilot.masses.sum()
    )
    return is_false & is_removable[regions]


def _find_sparse_components(spacings: Floats, masses: Floats, mutual_neighbors: Indices) -> Mask:
    """Mark the small components in which most spacings far exceed the median spacing."""
    labels = label_components(mutual_neighbors, len(masses))
    component_masses, is_sparse = (
        np.bincount(labels, masses),
        spacings > MIN_SPARSE_SPACING_RATIO * np.median(spacings),
    )
    is_small = component_masses < min(MAX_SPARSE_POINT_COUNT, MAX_SPARSE_FRACTION * masses.sum())
    return (is_small & (np.bincount(labels, is_sparse - 0.5) > 0))[labels]


def _find_degenerate_components(
    tree: KDTree, ids: Indices, noise: Floats, graph: NeighborGraph
) -> Mask:
    """Mark the components that are a point or a curve, up to their noise."""
    labels = label_components(graph.neighbor_indices, len(ids))
    sizes = np.bincount(labels)
    probes = np.flatnonzero(
        generate_uniform_variates(ids, "widths") * sizes[labels] < WIDTH_NEIGHBOR_COUNT
    )
    neighbor_indices, squared_distances = find_neighbors(
        tree, tree.points[probes], min(WIDTH_NEIGHBOR_COUNT, len(labels))
    )
    # Samples of other components count if they are as close as on one surface with gaps.
    is_close = squared_distances < WIDTH_NEIGHBOR_COUNT * graph.spacings[probes, None] ** 2
    is_same_component = labels[neighbor_indices] == labels[probes, None]
    neighbor_indices = np.where(
        is_same_component | is_close, neighbor_indices, probes[:, None]
    ).astype(np.int32)
    _, widths, lengths = fit_planes(tree.points, neighbor_indices).standard_deviations.T
    is_narrow = widths < np.maximum(MIN_WIDTH_IN_SIGMAS * noise[probes], MIN_ASPECT_RATIO * lengths)
    return (np.bincount(labels[probes], is_narrow - 0.5, len(sizes)) > 0)[labels]
