"""Baking of colors into a texture atlas, so that a coarse mesh can show fine color detail."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import ndimage

from dtmrecon.core.arrays import Colors, Floats, Mask, Points
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh, Texture
from dtmrecon.mesh.queries.barycentric import interpolate_corner_values, rasterize_face_indices
from dtmrecon.mesh.texture.atlas import unwrap_mesh
from dtmrecon.mesh.texture.color_transfer import BYTES_PER_COLOR_QUERY
from dtmrecon.runtime.memory import require_memory, reserve_memory

# Unwrapping holds several copies of the whole mesh in memory.
MAX_TEXTURED_FACE_COUNT = 2_000_000
# The peak memory of unwrapping.
UNWRAPPING_BYTES_PER_FACE = 550
# The memory of a covered texel during the color query, mostly for its position. The query's own
# memory is counted separately.
BYTES_PER_TEXEL = 30
# Charts seldom cover a larger fraction of the image.
MAX_ATLAS_COVERAGE = 0.75
MEMORY_HINT = "lower --texture or --max-faces, or raise --max-memory"


def validate_texture_size(size: int, face_count: int = 0) -> None:
    """Raise an `InputError` unless a size × size texture can be baked for `face_count` faces."""
    if face_count > MAX_TEXTURED_FACE_COUNT:
        raise InputError(
            f"a textured mesh can have at most {MAX_TEXTURED_FACE_COUNT:,} faces, and this one "
            f"has {face_count:,}; simplify it with --max-faces"
        )
    if face_count > size**2:
        raise InputError(
            f"{face_count:,} faces do not fit a texture of {size} × {size}; "
            "raise --texture, or simplify the mesh with --max-faces"
        )
    image_bytes = size**2 * MAX_ATLAS_COVERAGE * (BYTES_PER_TEXEL + BYTES_PER_COLOR_QUERY)
    require_memory(
        image_bytes + face_count * UNWRAPPING_BYTES_PER_FACE,
        f"a texture of {size} × {size}",
        MEMORY_HINT,
    )


def bake_texture(mesh: Mesh, size: int, query_colors: Callable[[Points], Colors]) -> Mesh:
    """Unwrap `mesh` and attach a texture. Its vertices and faces are unchanged.

    Parameters
    ----------
    size : the width and the height of the image, in texels
    query_colors : maps surface positions, shape (n, 3), to their colors
        It is called once, with the position of every texel that a face covers.
    """
    validate_texture_size(size, len(mesh.faces))
    uv, corners = unwrap_mesh(mesh, size)
    is_covered, positions = _locate_texels(mesh, uv[corners], size)
    with reserve_memory(positions.nbytes, f"a texture of {size} × {size}", MEMORY_HINT):
        colors = query_colors(positions)
    del positions
    return replace(mesh, texture=Texture(uv, corners, _build_padded_image(is_covered, colors)))


def _locate_texels(mesh: Mesh, corner_uv: Floats, size: int) -> tuple[Mask, Points]:
    """Return the mask of covered texels, shape (size, size), and their positions on the mesh.

    A texel just outside a chart maps to the chart's boundary.
    """
    texel_corners = np.pad(corner_uv * size - 0.5, ((0, 0), (0, 0), (0, 1)))
    face_indices = rasterize_face_indices(texel_corners, size)
    is_covered = face_indices >= 0
    centers = np.zeros((np.count_nonzero(is_covered), 3), np.int16)
    centers[:, 1], centers[:, 0] = np.nonzero(is_covered)
    return is_covered, interpolate_corner_values(
        mesh.vertices[mesh.faces], texel_corners, face_indices[is_covered], centers
    )


def _build_padded_image(is_covered: Mask, colors: Colors) -> Colors:
    """Fill each uncovered texel from the nearest covered one, so mipmaps show no background."""
    image = np.zeros((*is_covered.shape, 3), np.uint8)
    image[is_covered] = colors
    rows, columns = ndimage.distance_transform_edt(
        ~is_covered, return_distances=False, return_indices=True
    )
    return image[rows, columns]
