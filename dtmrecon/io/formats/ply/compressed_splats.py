"""The compressed Gaussian splat PLY of PlayCanvas and SuperSplat.

Layout
------
    element chunk     one row per 256 consecutive vertices, with the float bounds min_* and max_* of
                      x, y, z, scale_x, scale_y, scale_z and, optionally, r, g, b
    element vertex    four uint properties, whose bit fields are, from the highest bits:
        packed_position    11, 10, 11       x, y, z
        packed_rotation    2, 10, 10, 10    the index of the largest quaternion component, and the
                                            other three components
        packed_scale       11, 10, 11       log σ along each axis
        packed_color       8, 8, 8, 8       r, g, b, α
    element sh        optional; one row per vertex, with one uchar per coefficient f_rest_*

A field of n bits with the integer value v is the normalized value t = v / (2ⁿ − 1). Where the chunk
has bounds, the decoded value is (1 − t) min + t max.

Decompression yields the columns of an uncompressed file, which `dtmrecon.io.formats.splats`
defines.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from dtmrecon.core.arrays import Floats
from dtmrecon.core.errors import InputError
from dtmrecon.io.formats import splats
from dtmrecon.io.tables.table import AXIS_COLUMNS, Column, Columns, label_array_columns

SPLATS_PER_CHUNK = 256
PACKED_PROPERTIES = ("packed_position", "packed_rotation", "packed_scale", "packed_color")
SCALE_BOUND_NAMES = ("scale_x", "scale_y", "scale_z")
# Older files have no color bounds, and their colors range from 0 to 1.
COLOR_BOUND_NAMES = ("r", "g", "b")
VECTOR_BIT_WIDTHS = (11, 10, 11)
COLOR_BIT_WIDTHS = (8, 8, 8, 8)
ROTATION_BIT_WIDTHS = (10, 10, 10)
# The 256 values of an f_rest byte cover an interval of this length, centered at 0.
SH_COEFFICIENT_RANGE = 8.0


def has_compressed_splat_properties(
    vertex_properties: Collection[str], chunk_properties: Collection[str]
) -> bool:
    """Test whether the vertex and chunk elements have every property that the format requires."""
    return all(name in vertex_properties for name in PACKED_PROPERTIES) and _has_bounds(
        chunk_properties, AXIS_COLUMNS + SCALE_BOUND_NAMES
    )


def validate_element_counts(vertex_count: int, chunk_count: int, sh_count: int | None) -> None:
    """Check the header's element counts. `sh_count` is None if there is no sh element."""
    if chunk_count != (expected_count := -(-vertex_count // SPLATS_PER_CHUNK)):
        raise InputError(
            f"{vertex_count} compressed splats need {expected_count} chunks, but {chunk_count} are "
            "declared; export it again"
        )
    if sh_count not in (None, vertex_count):
        raise InputError(
            f"{vertex_count} compressed splats need as many sh rows, but {sh_count} are declared; "
            "export it again"
        )


def decompress_splats(
    vertex_columns: Columns, chunk_columns: Columns, sh_columns: Columns, rows: slice
) -> Columns:
    """Decompress a range of vertices.

    Parameters
    ----------
    vertex_columns, chunk_columns, sh_columns : all rows of each element, by property name
    rows : the vertices to decompress

    Returns
    -------
    columns : float32, in the order of an uncompressed file, then any other vertex properties
    """
    packed_positions, packed_rotations, packed_scales, packed_colors = (
        _get_packed_column(vertex_columns, name, rows) for name in PACKED_PROPERTIES
    )
    chunk_indices = (
        np.arange(*rows.indices(len(vertex_columns[PACKED_PROPERTIES[0]]))) // SPLATS_PER_CHUNK
    )

    def interpolate_bounds(names: Sequence[str], t: Floats) -> Floats:
        minima, maxima = (
            np.column_stack([chunk_columns[f"{bound}_{name}"][chunk_indices] for name in names])
            for bound in ("min", "max")
        )
        return minima * (1 - t) + maxima * t

    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        colors, alphas = np.hsplit(_unpack_normalized(packed_colors, COLOR_BIT_WIDTHS), [3])
        if _has_bounds(chunk_columns, COLOR_BOUND_NAMES):
            colors = interpolate_bounds(COLOR_BOUND_NAMES, colors)
        positions = interpolate_bounds(
            AXIS_COLUMNS, _unpack_normalized(packed_positions, VECTOR_BIT_WIDTHS)
        )
        log_scales = interpolate_bounds(
            SCALE_BOUND_NAMES, _unpack_normalized(packed_scales, VECTOR_BIT_WIDTHS)
        )
        columns = {
            **label_array_columns(AXIS_COLUMNS, positions),
            **label_array_columns(splats.SH_DC_COLUMNS, (colors - 0.5) / splats.SH_DC_BASIS),
            **{name: _decode_sh_coefficients(column[rows]) for name, column in sh_columns.items()},
            **label_array_columns([splats.OPACITY_COLUMN], np.log(alphas / (1 - alphas))),
            **label_array_columns(splats.SCALE_COLUMNS, log_scales),
            **label_array_columns(splats.ROTATION_COLUMNS, _decode_quaternions(packed_rotations)),
        }
        columns = {name: column.astype(np.float32) for name, column in columns.items()}
    return columns | {
        name: column[rows]
        for name, column in vertex_columns.items()
        if name not in PACKED_PROPERTIES
    }


def _has_bounds(chunk_properties: Collection[str], names: Sequence[str]) -> bool:
    return all(f"{bound}_{name}" in chunk_properties for bound in ("min", "max") for name in names)


def _get_packed_column(vertex_columns: Columns, name: str, rows: slice) -> Column:
    if vertex_columns[name].dtype.str[1:] != "u4":
        raise InputError(f"{name} must hold 32-bit unsigned integers; export it again")
    return vertex_columns[name][rows]


def _unpack_normalized(packed: Column, bit_widths: Sequence[int]) -> Floats:
    """Split the lowest bits of each integer into fields in [0, 1], shape (n, len(bit_widths))."""
    shifts, masks = sum(bit_widths) - np.cumsum(bit_widths), 2 ** np.array(bit_widths) - 1
    return (packed[:, None] >> shifts & masks) / masks


def _decode_quaternions(packed: Column) -> Floats:
    """Decode the smallest-three encoding, shape (n, 4).

    Only the largest component of a unit quaternion can exceed √½ in magnitude, so the other three
    are stored in [−√½, √½]. The largest is nonnegative, and follows from the unit norm.
    """
    smallest_three = (_unpack_normalized(packed, ROTATION_BIT_WIDTHS) - 0.5) * np.sqrt(2)
    is_largest = np.arange(4) == (packed >> sum(ROTATION_BIT_WIDTHS))[:, None]
    quaternions = np.empty(is_largest.shape)
    quaternions[is_largest] = np.sqrt(np.maximum(1 - (smallest_three**2).sum(axis=1), 0))
    quaternions[~is_largest] = smallest_three.ravel()
    return quaternions


def _decode_sh_coefficients(quantized: Column) -> Column:
    """Map each byte to the center of its quantization interval, since writers round down."""
    return ((quantized.astype(np.float32) + 0.5) / 256 - 0.5) * SH_COEFFICIENT_RANGE
