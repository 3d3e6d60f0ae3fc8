"""Signed distances from points to a mesh, and their summary statistics.

For a point x, its closest point c on the mesh, and the angle-weighted pseudonormal n at c, the
deviation is |x − c|, negated if (x − c) · n < 0. Closed components are first oriented outward.

References
----------
Bærentzen and Aanæs, "Signed Distance Computation Using the Angle Weighted Pseudonormal", 2005.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.orientation import orient_faces_outward
from dtmrecon.mesh.queries.pseudonormals import are_points_behind, remap_closest_faces
from dtmrecon.spatial.duplicates import find_first_occurrences

# The median, and the percentiles at which tolerances are usually specified.
PERCENTILES = (50, 90, 95, 99)
# Vertices that agree to this fraction of the mesh's extent differ only by rounding.
RELATIVE_WELD_TOLERANCE = 1e-9


@dataclass(frozen=True)
class DeviationStatistics:
    """Statistics of the distances from the points of one input to the other input.

    Attributes
    ----------
    of : {"mesh", "reference"}
        The input whose points were measured.
    count : int
        The number of those points.
    signed : bool
        Whether the distances are positive outside a solid or in front of an open surface, and
        negative otherwise. Distances to a cloud are unsigned.
    mean, std, min, max : float
        Statistics of the distances, in the unit of the inputs.
    outside : float or None
        The fraction of the distances that are positive, or None if they are unsigned.
    """

    of: str
    count: int
    signed: bool
    mean: float
    std: float
    min: float
    max: float
    outside: float | None


def compute_signed_distances(
    mesh: Mesh, points: Points, distances: Floats, closest_faces: Indices
) -> Floats:
    """Negate the distances of the points that are inside a solid or behind an open surface.

    Parameters
    ----------
    points : shape (point_count, 3)
    distances, closest_faces : shape (point_count,), from `find_closest_faces(mesh, points)`
    """
    vertices = mesh.vertices - mesh.vertices[mesh.faces[0, 0]]
    tolerance = RELATIVE_WELD_TOLERANCE * np.abs(vertices).max(axis=1)[mesh.faces].max()
    faces = find_first_occurrences(np.rint(vertices / tolerance))[mesh.faces]
    # A face with a repeated vertex would count as two extra faces on its only edge.
    is_degenerate = (faces == np.roll(faces, 1, axis=1)).any(axis=1)
    if np.all(is_degenerate):
        return distances
    welded_mesh, closest_faces = remap_closest_faces(
        Mesh(mesh.vertices, faces), is_degenerate, points, closest_faces
    )
    is_behind = are_points_behind(orient_faces_outward(welded_mesh), points, closest_faces)
    return np.where(is_behind & (distances > 0), -distances, distances)


def summarize_deviations(values: Floats, *, input_name: str, signed: bool) -> DeviationStatistics:
    """Summarize the deviations of the points of `input_name`, which is "mesh" or "reference"."""
    return DeviationStatistics(
        of=input_name,
        count=len(values),
        signed=signed,
        mean=float(values.mean()),
        std=float(values.std()),
        min=float(values.min()),
        max=float(values.max()),
        outside=float((values > 0).mean()) if signed else None,
    )


def compute_percentiles(distances: Floats) -> dict[str, float]:
    """Compute the PERCENTILES of `distances`, with string keys as in JSON."""
    values = np.percentile(distances, PERCENTILES).tolist()
    return dict(zip(map(str, PERCENTILES), values, strict=True))
