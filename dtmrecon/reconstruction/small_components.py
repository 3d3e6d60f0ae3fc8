"""Detection of mesh components that cover too few samples to be real surfaces."""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import compute_connectivity, find_boundary_edges
from dtmrecon.mesh.one_ring import compute_areas_and_volumes
from dtmrecon.pointcloud.samples import GAP_DISTANCE_IN_SPACINGS
from dtmrecon.reconstruction.implicit.field import ImplicitField
from dtmrecon.spatial.connected_components import label_components

# A component that covers no more samples than this is spurious.
MIN_COVERED_SAMPLE_COUNT = 25
# A fragment of a solid must also exceed this many samples or this fraction of the solid's samples,
# whichever is less.
MIN_FRAGMENT_SAMPLE_COUNT = 200
MIN_FRAGMENT_FRACTION = 0.05


def find_spurious_components(
    mesh: Mesh, field: ImplicitField, nearest_indices: Indices, sample_distances: Floats
) -> Mask:
    """Mark the vertices of the components that cover too few samples.

    The number of covered samples is the area outside gaps, in squared spacings.

    Parameters
    ----------
    nearest_indices : shape (vertex_count,), each vertex's nearest sample of `field`
    sample_distances : shape (vertex_count,), the distance to that sample, in spacings
    """
    labels, first_corners = label_components(mesh.faces, len(nearest_indices)), mesh.faces[:, 0]
    vertex_counts, is_in_gap = np.bincount(labels), sample_distances >= GAP_DISTANCE_IN_SPACINGS
    areas = compute_areas_and_volumes(mesh.vertices, mesh.faces)[0]
    areas /= field.samples.spacings[nearest_indices[first_corners]] ** 2
    covered_counts = np.bincount(
        labels[first_corners], areas * ~is_in_gap[first_corners], len(vertex_counts)
    )
    winding_field = field.winding_field
    solid_sizes = winding_field.component_sizes * winding_field.is_solid
    if winding_field.is_closed.mean() > 1 - MIN_FRAGMENT_FRACTION:
        # An open sheet beside a closed solid is a fragment of it too.
        solid_sizes[~winding_field.is_closed] = solid_sizes.max()
    thresholds = np.clip(
        MIN_FRAGMENT_FRACTION * solid_sizes[field.coarse_indices],
        MIN_COVERED_SAMPLE_COUNT,
        MIN_FRAGMENT_SAMPLE_COUNT,
    )
    is_spurious = covered_counts <= np.bincount(labels, thresholds[nearest_indices]) / vertex_counts
    # A closed component with a boundary inside a gap is part of a cap that continues in another
    # tile, so its size is unknown and it is kept.
    candidates = Mesh(mesh.vertices, mesh.faces[is_spurious[labels[first_corners]]])
    boundary_vertices = find_boundary_edges(candidates, compute_connectivity(candidates))[:, 0]
    is_on_cap = is_in_gap[boundary_vertices] & field.is_closed[nearest_indices[boundary_vertices]]
    is_spurious[labels[boundary_vertices[is_on_cap]]] = False
    return is_spurious[labels]
