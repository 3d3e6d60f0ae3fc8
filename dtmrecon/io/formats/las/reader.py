"""LAS and LAZ input (ASPRS LAS 1.0 to 1.4), through laspy.

Layout
------
    public header block    starts with "LASF"; has the version, the point data record format, the
                           point count, and a scale factor and an offset per axis
    VLRs                   variable length records, identified by a user ID and a record ID
    point data records     X, Y and Z as int32, with x = X × scale + offset; then the other standard
                           dimensions of the record format, and any extra bytes
    EVLRs                  extended variable length records

Records with the user ID "LASF_Projection" hold the coordinate reference system (CRS), as WKT or as
GeoTIFF keys. The WKT bit of the header's global encoding selects WKT.

LAZ adds a "laszip encoded" VLR and compresses the point data in chunks. Its point data starts with
the file offset of the chunk table, an int64; the table follows the points.

The laspy header stays attached to the cloud, so that the writer can reproduce it.
"""

from __future__ import annotations

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dtmrecon.core import crs
from dtmrecon.core.errors import InputError
from dtmrecon.io.files import (
    FileBuffer,
    make_count_mismatch_error,
    read_buffer,
    translate_parser_errors,
)
from dtmrecon.io.formats import geokeys
from dtmrecon.io.tables.table import AXIS_COLUMNS, Table
from dtmrecon.runtime.memory import require_memory
from dtmrecon.runtime.parallel import get_worker_count, is_child_process

if TYPE_CHECKING:
    from pyproj import CRS

logger = logging.getLogger(__name__)

DEFAULT_CHUNK_SIZE = 1 << 20
BYTES_PER_POINT = 64
COPIES_PER_POINT = 2  # as decoded, and as concatenated

# Byte offsets in the public header block.
VERSION_MINOR_OFFSET, VLR_COUNT_OFFSET, EVLR_COUNT_OFFSET = 25, 100, 243
VLR_HEADER_BYTES, EVLR_HEADER_BYTES = 54, 60
PROJECTION_USER_ID, WKT_RECORD_ID = "LASF_Projection", 2112
LASZIP_USER_ID = "laszip encoded"
# The compressor of LASzip 1, which writes no chunks and therefore no chunk table.
POINTWISE_COMPRESSOR = 1
# Class 18, high noise, is reserved in the point data record formats before this one.
MIN_HIGH_NOISE_POINT_FORMAT = 6


def count_las_points(path: Path) -> int:
    """Return the point count that the header declares, after checking it against the file size."""
    with _open_las(path) as reader:
        return reader.header.point_count


def read_las(path: Path, chunk_size: int | None) -> Iterator[Table]:
    """Read every dimension of the points, with x, y and z scaled to float64.

    Parameters
    ----------
    chunk_size : the maximum row count of a table. With None, the caller keeps all tables, so the
        whole file must fit in the memory budget.
    """
    with _open_las(path) as reader:
        header, read_count, file_crs = reader.header, 0, parse_las_crs(reader.header)
        logger.debug(
            "LAS %s: %d points in record format %d, scales %s",
            header.version,
            header.point_count,
            header.point_format.id,
            header.scales,
        )
        if chunk_size is None:
            byte_count = header.point_count * COPIES_PER_POINT * BYTES_PER_POINT
            require_memory(
                byte_count, f"reading {header.point_count} points", "split the file into tiles"
            )
        dimension_names = [*AXIS_COLUMNS, *list(header.point_format.dimension_names)[3:]]
        for records in reader.chunk_iterator(chunk_size or DEFAULT_CHUNK_SIZE):
            read_count += len(records)
            columns = {name: np.array(records[name]) for name in dimension_names}
            yield Table(columns, header=header, crs=file_crs)
        if read_count < header.point_count:
            raise make_count_mismatch_error(header.point_count, read_count, "points")


def is_las_header(header: Any) -> bool:
    """Test whether a cloud's `header` came from LAS, which implies that +z is up."""
    return hasattr(header, "point_format")


def has_high_noise_class(header: Any) -> bool:
    """Test whether class 18 is available. It is for any cloud that did not come from LAS."""
    return not is_las_header(header) or header.point_format.id >= MIN_HIGH_NOISE_POINT_FORMAT


def get_projection_records(header: Any) -> dict[int, bytes]:
    """Return the data of the LASF_Projection VLRs and EVLRs by record ID; {} for other headers."""
    records = [*getattr(header, "vlrs", ()), *(getattr(header, "evlrs", None) or ())]
    return {
        record.record_id: record.record_data_bytes()
        for record in records
        if record.user_id == PROJECTION_USER_ID
    }


def parse_las_crs(header: Any) -> CRS | None:
    """Parse the CRS from the WKT record or the GeoTIFF keys.

    Valid WKT is used if the WKT bit is set. Otherwise the CRS with more axes is, and WKT on a tie.
    """
    if not (records := get_projection_records(header)):
        return None
    wkt = records.get(WKT_RECORD_ID, b"").partition(b"\0")[0].decode(errors="replace")
    candidates = [
        candidate
        for candidate in (crs.parse_crs(wkt), geokeys.parse_geokey_crs(records))
        if candidate is not None
    ]
    if not candidates or (header.global_encoding.wkt and crs.parse_crs(wkt)):
        return next(iter(candidates), None)
    return max(candidates, key=lambda candidate: len(candidate.axis_info))


def select_laz_backends() -> list[Any]:
    """List the laspy backends to try, in order.

    The parallel backend would deadlock in a forked child, waiting for its parent's threads.
    """
    from laspy import LazBackend

    use_parallel = get_worker_count() > 1 and not is_child_process()
    return [LazBackend.LazrsParallel] * use_parallel + [LazBackend.Lazrs]


@contextmanager
def _open_las(path: Path) -> Iterator[Any]:
    """Validate the header against the file size, and yield a LasReader."""
    import laspy

    data = read_buffer(path)
    with translate_parser_errors("LAS"):
        _validate_header_block(data)
        with laspy.open(path, laz_backend=select_laz_backends()) as reader:
            _validate_point_data(reader.header, data)
            yield reader


def _validate_header_block(data: FileBuffer) -> None:
    """Check the signature and the record counts, which laspy would trust however large they are."""
    if data[:4] != b"LASF":
        raise InputError("not a LAS file: the signature 'LASF' is missing; check its suffix")
    (vlr_count,) = struct.unpack_from("<I", data, VLR_COUNT_OFFSET)
    has_evlr_count = data[VERSION_MINOR_OFFSET] >= 4
    (evlr_count,) = struct.unpack_from("<I", data, EVLR_COUNT_OFFSET) if has_evlr_count else (0,)
    if vlr_count * VLR_HEADER_BYTES + evlr_count * EVLR_HEADER_BYTES > len(data):
        raise ValueError("the header declares more variable length records than fit in the file")


def _validate_point_data(header: Any, data: FileBuffer) -> None:
    """Reject point data that is truncated, or compressed with LASzip 1."""
    point_count, record_size = header.point_count, header.point_format.size
    start = header.offset_to_point_data
    if not header.are_points_compressed:
        available_count = max(len(data) - start, 0) // record_size
        # An interrupted writer leaves point records after a header whose count is still 0.
        if available_count < point_count or (
            available_count and not point_count and not header.number_of_evlrs
        ):
            raise make_count_mismatch_error(point_count, available_count, "points")
    elif any(
        record.record_data_bytes()[0] == POINTWISE_COMPRESSOR
        for record in header.vlrs.get_by_id(LASZIP_USER_ID)
    ):
        raise InputError(
            "pointwise LAZ compression, from LASzip 1, is not supported; "
            "save the file again with laszip or PDAL"
        )
    else:
        chunk_table_offset = int.from_bytes(data[start : start + 8], "little", signed=True)
        if chunk_table_offset > len(data):
            raise InputError(
                f"truncated: {point_count} points declared in {chunk_table_offset} bytes, "
                f"{len(data)} bytes present; copy or export it again"
            )
