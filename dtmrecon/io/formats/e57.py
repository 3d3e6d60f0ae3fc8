"""E57 input (ASTM E2807), through pye57.

Layout
------
The file header starts with the signature "ASTM-E57" and has filePhysicalLength, a little-endian
uint64, at byte 16. The root of the element tree has an optional `coordinateMetadata` string (WKT or
an EPSG code) and the vector `data3D`, with one Data3D structure per scan:

    points        a CompressedVector of point records, whose prototype lists the fields
    pose          optional: `rotation`, a quaternion (w, x, y, z), and `translation` (x, y, z)
    colorLimits   optional: colorRedMinimum, colorRedMaximum, and likewise for green and blue

A record has cartesianX, cartesianY and cartesianZ, or else sphericalRange r, sphericalAzimuth θ and
sphericalElevation φ, in radians:

    p = (r cos φ cos θ, r cos φ sin θ, r sin φ)

The pose maps p from the scan's local frame to the file's frame, as R p + t, and t is the scan's
viewpoint. A nonzero cartesianInvalidState or sphericalInvalidState marks an invalid return. Normals
are the `nor:` fields of the surface normals extension. Other numeric fields become columns.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dtmrecon.core import crs
from dtmrecon.core.arrays import Colors, Floats
from dtmrecon.core.errors import DtmreconError, InputError
from dtmrecon.io.colors import convert_to_8_bit_colors, find_max_channel_value, infer_white_level
from dtmrecon.io.files import make_count_mismatch_error, read_head, translate_parser_errors
from dtmrecon.io.tables.table import (
    AXIS_COLUMNS,
    COLOR_COLUMNS,
    NORMAL_COLUMNS,
    Columns,
    Table,
    cast_if_lossless,
    compute_even_chunk_size,
    label_array_columns,
)
from dtmrecon.runtime.memory import require_memory

logger = logging.getLogger(__name__)

CARTESIAN_FIELDS = ("cartesianX", "cartesianY", "cartesianZ")
SPHERICAL_FIELDS = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
INVALID_STATE_FIELDS = ("cartesianInvalidState", "sphericalInvalidState")
NORMAL_FIELDS = ("nor:normalX", "nor:normalY", "nor:normalZ")
COLOR_FIELDS = ("colorRed", "colorGreen", "colorBlue")
CRS_ELEMENT = "coordinateMetadata"
DEFAULT_CHUNK_SIZE = 1 << 20
# Three float64 copies of each value: as decoded, as concatenated, and in the cloud.
BYTES_PER_VALUE = 24

ColorDecoder: TypeAlias = Callable[[Floats], Colors]


def count_e57_points(path: Path) -> int:
    """Count the point records of all scans, invalid returns included."""
    with _open_e57(path) as (_, scans):
        return sum(scan.point_count for scan in scans)


def read_e57(path: Path, chunk_size: int | None) -> Iterator[Table]:
    """Read every scan, transformed to the file's frame.

    Parameters
    ----------
    chunk_size : the maximum row count of a table. With None, the caller keeps all tables, so the
        whole file must fit in the memory budget.

    Yields
    ------
    table : rows of a single scan, with NaN coordinates for invalid returns. If the file has several
        scans, the column `scan` holds the scan's index.
    """
    with _open_e57(path) as (file, scans):
        if chunk_size is None:
            value_count = sum(scan.point_count * len(scan.point_fields) for scan in scans)
            require_memory(
                BYTES_PER_VALUE * value_count, "reading the file", "export fewer scans per file"
            )
        file_crs = crs.parse_crs(
            file.root()[CRS_ELEMENT].value() if file.root().isDefined(CRS_ELEMENT) else ""
        )
        # E57 coordinates are lengths, so a geographic CRS can only describe the site's location.
        file_crs = None if file_crs is None or file_crs.is_geographic else file_crs
        for scan_index, scan in enumerate(scans):
            iter_chunks = partial(_iter_field_chunks, file, scan, chunk_size or DEFAULT_CHUNK_SIZE)
            rotation, translation = _read_pose(scan.node)
            decode_colors = _make_color_decoder(scan, iter_chunks)
            logger.debug("E57 scan %d: %d points at %s", scan_index, scan.point_count, translation)
            with closing(iter_chunks(scan.point_fields)) as chunks:
                for fields in chunks:
                    columns = _convert_fields(fields, rotation, translation, decode_colors)
                    if len(scans) > 1:
                        columns["scan"] = np.full(len(columns["x"]), scan_index, np.int32)
                    yield Table(
                        columns, viewpoints=translation, crs=file_crs, pads_missing_columns=True
                    )


@contextmanager
def _open_e57(path: Path) -> Iterator[tuple[Any, list[Any]]]:
    """Validate the file header, and yield the ImageFile and the headers of its nonempty scans."""
    head, file_size = read_head(path), path.stat().st_size
    if head[:8] != b"ASTM-E57":
        raise InputError("not an E57 file: the signature 'ASTM-E57' is missing; check its suffix")
    if (declared_size := int.from_bytes(head[16:24], "little")) > file_size:
        raise make_count_mismatch_error(declared_size, file_size, "bytes")
    try:
        from pye57 import ScanHeader, libe57
    except ImportError:
        raise DtmreconError(
            f'{path}: E57 needs pye57; run pip install ".[e57]" in your clone of dtmrecon'
        ) from None
    with translate_parser_errors("E57"), closing(libe57.ImageFile(os.fsencode(path), "r")) as file:
        yield file, [scan for scan in map(ScanHeader, file.root()["data3D"]) if scan.point_count]


def _iter_field_chunks(
    file: Any, scan: Any, max_chunk_size: int, field_names: Iterable[str]
) -> Generator[Columns]:
    """Yield the numeric fields among `field_names`, in chunks of about equal size.

    The buffers are allocated as float64, because pye57's defaults are too narrow for 16-bit colors.
    """
    from pye57 import libe57

    prototype = libe57.StructureNode(scan.points.prototype())
    numeric_types = (libe57.FloatNode, libe57.IntegerNode, libe57.ScaledIntegerNode)
    chunk_size = compute_even_chunk_size(scan.point_count, max_chunk_size)
    buffers = libe57.VectorSourceDestBuffer()
    fields = {
        name: np.empty(chunk_size)
        for name in field_names
        if isinstance(prototype[name], numeric_types)
    }
    integer_fields = {name for name in fields if isinstance(prototype[name], libe57.IntegerNode)}
    for name, values in fields.items():
        # The two flags are doConversion and doScaling.
        buffers.append(libe57.SourceDestBuffer(file, name, values, chunk_size, True, True))
    read_count = 0
    with closing(scan.points.reader(buffers)) as reader:
        while row_count := reader.read():
            read_count += row_count
            yield {
                name: cast_if_lossless(
                    values[:row_count].copy(), np.int32 if name in integer_fields else np.float64
                )
                for name, values in fields.items()
            }
    if read_count != scan.point_count:
        raise make_count_mismatch_error(scan.point_count, read_count, "points")


def _pop_fields(fields: Columns, names: tuple[str, ...]) -> Floats | None:
    """Remove `names` from `fields` and stack them as columns. Return None if any is missing."""
    if not all(name in fields for name in names):
        return None
    return np.stack([fields.pop(name) for name in names], axis=1, dtype=np.float64)


def _convert_fields(
    fields: Columns, rotation: Floats, translation: Floats, decode_colors: ColorDecoder
) -> Columns:
    """Convert E57 fields to table columns in the file's frame, with NaN for invalid returns."""
    points, spherical = _pop_fields(fields, CARTESIAN_FIELDS), _pop_fields(fields, SPHERICAL_FIELDS)
    if points is None:
        if spherical is None:
            raise InputError(
                "a scan has neither Cartesian nor spherical coordinates; export it again"
            )
        ranges, azimuths, elevations = spherical.T
        horizontal_ranges = ranges * np.cos(elevations)
        points = np.column_stack(
            [
                horizontal_ranges * np.cos(azimuths),
                horizontal_ranges * np.sin(azimuths),
                ranges * np.sin(elevations),
            ]
        )
    for name in INVALID_STATE_FIELDS:
        if name in fields:
            points[fields.pop(name) != 0] = np.nan

    columns = label_array_columns(AXIS_COLUMNS, points @ rotation.T + translation)
    if (normals := _pop_fields(fields, NORMAL_FIELDS)) is not None:
        columns |= label_array_columns(NORMAL_COLUMNS, normals @ rotation.T)
    if (channels := _pop_fields(fields, COLOR_FIELDS)) is not None:
        columns |= label_array_columns(COLOR_COLUMNS, decode_colors(channels))
    return columns | fields


def _make_color_decoder(
    scan: Any, iter_chunks: Callable[[Iterable[str]], Iterable[Columns]]
) -> ColorDecoder:
    """Make the function that converts a scan's color fields to 8 bits.

    colorLimits define black and white if they are present and bound every value. Otherwise the
    white level is inferred from the scan's maximum. Deciding takes one pass over the color fields,
    so that all chunks of the scan get the same mapping.
    """
    limit_paths = [
        f"colorLimits/{name}{bound}" for bound in ("Minimum", "Maximum") for name in COLOR_FIELDS
    ]
    limits = [
        _read_number(scan.node[path]) if scan.node.isDefined(path) else np.nan
        for path in limit_paths
    ]
    minima, maxima = np.reshape(limits, (2, 3))
    are_limits_valid, max_value = bool((minima < maxima).all()), 0.0
    for fields in iter_chunks(COLOR_FIELDS) if set(COLOR_FIELDS) <= set(scan.point_fields) else ():
        for values, minimum, maximum in zip(fields.values(), minima, maxima, strict=False):
            are_limits_valid &= not ((values < minimum) | (values > maximum)).any()
            max_value = max(max_value, find_max_channel_value(values))
    if are_limits_valid:
        return lambda channels: convert_to_8_bit_colors(
            (channels - minima) / (maxima - minima), white_level=1
        )
    return partial(
        convert_to_8_bit_colors, white_level=infer_white_level(max_value, np.dtype(np.float64))
    )


def _read_number(node: Any) -> float:
    """Read the value of a Float, Integer or ScaledInteger element."""
    return node.scaledValue() if hasattr(node, "scaledValue") else node.value()


def _read_pose(scan_node: Any) -> tuple[Floats, Floats]:
    """Read a scan's rotation matrix, shape (3, 3), and translation, shape (3,).

    Elements are looked up by name, because a file may store them in any order or omit them.
    """
    from scipy.spatial.transform import Rotation

    def read_components(name: str, components: str, default: list[float]) -> list[float]:
        if not scan_node.isDefined(f"pose/{name}"):
            return default
        return [_read_number(scan_node["pose"][name][component]) for component in components]

    quaternion = read_components("rotation", "xyzw", [0, 0, 0, 0])
    # Some writers store an unknown rotation as the zero quaternion.
    rotation = Rotation.from_quat(quaternion).as_matrix() if any(quaternion) else np.eye(3)
    return rotation, np.array(read_components("translation", "xyz", [0, 0, 0]), np.float64)
