"""Mesh simplification to a face count or an error bound, with transfer of colors and normals."""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Mask, normalize_rows
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.decimation.edge_collapse import collapse_edges
from dtmrecon.mesh.one_ring import convert_indices_to_mask
from dtmrecon.mesh.sampling import compute_area_vectors
from dtmrecon.spatial.connected_components import sum_by_label
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import find_nearest_point

# Decimation uses this fraction of `max_error`. The rest covers the rounding of STL and GLB files.
USABLE_ERROR_FRACTION = 0.995
# A closed component cannot have fewer faces than a tetrahedron.
MIN_FACES_PER_COMPONENT = 4
# Tiny components may use up to this fraction of `max_faces`.
MAX_TINY_COMPONENT_FACE_FRACTION = 0.1


def simplify_mesh(
    mesh: Mesh, *, max_faces: int | None = None, max_error: float | None = None
) -> Mesh:
    """Simplify `mesh` by edge collapses.

    Parameters
    ----------
    max_faces : the largest allowed face count; also the target, unless `max_error` is given
    max_error : the largest allowed distance from `mesh`, in its units
        The result has as few faces as this bound allows.

    Raises
    ------
    InputError : if the result has more than `max_faces` faces
    """
    result = decimate_with_attributes(mesh, max_faces or 0, max_error)
    validate_face_count(len(result.faces), max_faces, max_error)
    return result


def decimate_with_attributes(
    mesh: Mesh, target_face_count: int, max_error: float | None, fixed_mask: Mask | None = None
) -> Mesh:
    """Collapse edges as far as `max_error` allows or, if it is None, toward `target_face_count`.

    The vertices in `fixed_mask` are preserved. Colors are copied from the nearest original vertex,
    and normals are recomputed from the new faces.
    """
    if max_error is None:
        result = collapse_edges(mesh, max_faces=target_face_count, fixed_mask=fixed_mask)
    else:
        result = collapse_edges(
            mesh, max_error=USABLE_ERROR_FRACTION * max_error, fixed_mask=fixed_mask
        )
    normals = colors = None
    if mesh.normals is not None:
        normals = normalize_rows(
            sum_by_label(result.faces.ravel(), np.repeat(compute_area_vectors(result), 3, axis=0))
        )
    if mesh.colors is not None:
        tree = build_kdtree(mesh.vertices)
        colors = mesh.colors[tree.order[find_nearest_point(tree, result.vertices)[0]]]
    return Mesh(result.vertices, result.faces, normals, colors)


def validate_face_count(face_count: int, max_faces: int | None, max_error: float | None) -> None:
    """Raise an `InputError` if a simplified mesh's `face_count` still exceeds `max_faces`."""
    if face_count <= (max_faces or math.inf):
        return
    if max_error is not None:
        raise InputError(
            f"this mesh needs {face_count:,} triangles to stay within --max-error; "
            "raise --max-error or --max-faces"
        )
    raise InputError(
        f"this mesh needs about {face_count:,} triangles to keep its components and holes; "
        "raise --max-faces, or drop small components with --largest or --min-part"
    )


def select_excess_components(areas: Floats, max_faces: int) -> Mask:
    """Mark the tiny components to remove, so that they leave most of `max_faces` to the others.

    A component is tiny if its entry in `areas` is below the mean area of a face of the result. The
    smallest are removed first.
    """
    tiny_indices = np.argsort(areas, kind="stable")[
        : np.count_nonzero(areas < areas.sum() / max_faces)
    ]
    kept_count = int(MAX_TINY_COMPONENT_FACE_FRACTION * max_faces / MIN_FACES_PER_COMPONENT)
    return convert_indices_to_mask(
        tiny_indices[: max(len(tiny_indices) - kept_count, 0)], len(areas)
    )
