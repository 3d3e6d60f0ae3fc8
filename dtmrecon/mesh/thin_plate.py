"""Fairing of caps as thin plates under tension, or as membranes.

    thin plate:  Δ²x − Δx / w² = 0        membrane:  Δx = 0

where x are the positions of the free vertices and Δ is the Laplacian. The bending width w is the
distance over which a cap continues the slope of the surface around it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.mesh.laplacian import CotangentLaplacian
from dtmrecon.mesh.one_ring import extract_incident_faces

# Below this mean cosine between the normals of a cap and of the surface around it, the gap is the
# unscanned base of an object.
MAX_BASE_COSINE = 0.3
# Above this mean cosine, the gap is a hole in a smooth surface.
MIN_SMOOTH_HOLE_COSINE = 0.7
# The bending width at stiffness 0, at which the cap is nearly a membrane.
MIN_WIDTH_IN_RADII = 0.02
# The width that stiffness 1 adds, which continues the slope across the whole cap.
STIFF_WIDTH_IN_RADII = 3.0


def compute_cap_stiffness(cosines: Floats) -> Floats:
    """Map each cap's mean cosine to a stiffness: 0 for a base, 1 for a hole in a smooth surface."""
    return np.clip((cosines - MAX_BASE_COSINE) / (MIN_SMOOTH_HOLE_COSINE - MAX_BASE_COSINE), 0, 1)


def compute_bending_widths(radii: Floats, stiffness: Floats) -> Floats:
    """Compute the bending width w of each cap, in the units of its radius."""
    return radii * (MIN_WIDTH_IN_RADII + STIFF_WIDTH_IN_RADII * stiffness)


def solve_thin_plate(
    vertices: Points, laplacian: CotangentLaplacian, free_mask: Mask, tension: Floats
) -> Points:
    """Solve the thin-plate equation. Two rings of fixed vertices set the position and the slope.

    Parameters
    ----------
    vertices : shape (vertex_count, 3)
    free_mask : shape (vertex_count,), the vertices that may move
    tension : shape (vertex_count,), 1 / w²

    Returns
    -------
    displacements : shape (free_count, 3)
    """
    from scipy.sparse import diags_array

    weights = laplacian.build_weight_matrix()
    matrix = diags_array(weights.sum(axis=1)) - weights
    free_rows = matrix[free_mask]
    system = (
        free_rows @ diags_array(1 / laplacian.vertex_areas) @ matrix
        + diags_array(tension[free_mask]) @ free_rows
    )
    return _solve_displacements(system, vertices, free_mask)


def solve_membrane(values: Floats, faces: Indices, free_mask: Mask) -> Floats:
    """Solve for the changes that make each free vertex's values the mean of its neighbors'.

    `values` has shape (vertex_count, channel_count), and the result (free_count, channel_count).
    """
    from scipy.sparse import csr_array, diags_array

    indices, local_faces = extract_incident_faces(free_mask, faces)
    edges = local_faces.ravel(), np.roll(local_faces, 1, axis=1).ravel()
    adjacency = csr_array((np.ones(local_faces.size), edges), shape=(len(indices),) * 2)
    adjacency += adjacency.T
    system = (diags_array(adjacency.sum(axis=1)) - adjacency)[free_mask[indices]]
    return _solve_displacements(system, values[indices] - values[indices[0]], free_mask[indices])


def _solve_displacements(system: Any, values: Floats, free_mask: Mask) -> Floats:
    """Solve system @ (values + d) = 0 for d, which is 0 outside `free_mask`."""
    from scipy.sparse.linalg import splu

    return np.asarray(splu(system[:, free_mask].tocsc()).solve(-(system @ values)))
