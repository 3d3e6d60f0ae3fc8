"""The header of a LAS output: a repaired copy of the input's header, or a new LAS 1.4 header.

Layout
------
The public header block has a scale factor and an offset per axis, and a point record stores

    X = round((x − offset) / scale)

as an int32. The coordinates that a header can represent therefore form a finite lattice.

Three kinds of variable length record matter here:

    LASF_Projection       the coordinate reference system
    LASF_Spec, 4          Extra Bytes: one 192-byte descriptor per extra dimension
    LASF_Spec, 65535      the waveform data packets, an extended record whose file offset is stored
                          in the header
"""

from __future__ import annotations

import copy
import datetime
import logging
import math
from typing import Any

import numpy as np

from dtmrecon.core.arrays import Points
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.io import precision
from dtmrecon.io.formats.las.reader import PROJECTION_USER_ID, is_las_header, parse_las_crs

logger = logging.getLogger(__name__)

MAX_INTEGER_COORDINATE = 2**31 - 2
# Below this fraction of the largest coordinate, float64 cannot distinguish adjacent lattice points.
MIN_RELATIVE_SCALE = 1e-15
# The input's lattice is kept if more than this fraction of the points lie on it, which exceeds
# chance. The other points, such as added outliers, are rounded to it.
MIN_LATTICE_FRACTION = 0.01
# LAS requires a creation date, and the current date would make the output irreproducible.
DEFAULT_CREATION_DATE = datetime.date(1980, 1, 1)

# For each point data record format without RGB, the format that adds it.
RGB_POINT_FORMATS = {0: 2, 1: 3, 4: 5, 6: 7, 9: 10}
# By point data record format. laspy cannot write LAS 1.0.
MIN_MINOR_VERSIONS = (1, 1, 2, 2, 3, 3, 4, 4, 4, 4, 4)
MIN_WKT_MINOR_VERSION = 4

WAVEFORM_RECORD_KEY = ("LASF_Spec", 65535)  # user ID, record ID
# An Extra Bytes descriptor. `remainder` has min, max, scale, offset and description.
DESCRIPTOR_DTYPE = np.dtype(
    [
        ("reserved", "V2"),
        ("data_type", "u1"),
        ("options", "u1"),
        ("name", "S32"),
        ("unused", "V4"),
        ("no_data", "V24"),
        ("remainder", "V128"),
    ]
)
# Bits of a descriptor's `options`. Bits 1 and 2 declare its min and max valid.
NO_DATA_BIT, SCALE_AND_OFFSET_BITS = 0b00001, 0b11000


def build_las_header(cloud: PointCloud, bounds: Points) -> Any:
    """Build the laspy header for writing a cloud.

    The point format and the version are raised as the colors and the CRS require. The input's
    scale and offset are kept if the points still lie on their lattice.

    Parameters
    ----------
    cloud : the points to write, or a representative subsample of them
    bounds : shape (2, 3), the lower and the upper corner of all points; no rows if there are none
    """
    import laspy

    if cloud.points.shape[1] != 3:
        raise InputError(
            f"LAS holds 3 coordinates, not {cloud.points.shape[1]}; write .csv or .npy"
        )
    if is_las_header(cloud.header):
        header = _copy_header(cloud.header)
    else:
        header = laspy.LasHeader(version="1.4", point_format=6)
        header.global_encoding.wkt = True  # required by point formats 6 to 10
        header.generating_software, header.creation_date = "dtmrecon", None
    header.creation_date = header.creation_date or DEFAULT_CREATION_DATE
    point_format, minor_version = header.point_format, header.version.minor
    if cloud.colors is not None and point_format.id in RGB_POINT_FORMATS:
        point_format = laspy.PointFormat(RGB_POINT_FORMATS[point_format.id])
        point_format.dimensions += header.point_format.extra_dimensions
    if cloud.crs is not None and cloud.crs != parse_las_crs(header):
        _set_wkt_record(header, cloud.crs)
        minor_version = max(minor_version, MIN_WKT_MINOR_VERSION)
    version = laspy.header.Version(1, max(minor_version, MIN_MINOR_VERSIONS[point_format.id]))
    header.set_version_and_point_format(version, point_format)
    if len(bounds) and not (
        is_las_header(cloud.header) and _can_keep_lattice(header, cloud.points, bounds)
    ):
        _fit_scale_and_offset(header, cloud.points, bounds)
    logger.info(
        "Writing LAS %s in record format %d with scales %s", version, point_format.id, header.scales
    )
    return header


def repair_extra_bytes_descriptors(header: Any, source_header: Any) -> None:
    """Correct the Extra Bytes descriptors that laspy generated for `header`.

    laspy drops the no_data values of `source_header`, so they are restored. It also computes wrong
    min and max values, so those are marked as unused.
    """
    source_descriptors = {
        descriptor["name"]: descriptor
        for record in _get_extra_bytes_records(source_header)
        for descriptor in _parse_descriptors(record)
    }
    for record in _get_extra_bytes_records(header):
        descriptors = _parse_descriptors(record)
        for descriptor in descriptors:
            # In data type 0, undocumented extra bytes, `options` is a byte count.
            if descriptor["data_type"]:
                source = source_descriptors.get(descriptor["name"], descriptor)
                descriptor["no_data"] = source["no_data"]
                no_data_bit = source["options"] & NO_DATA_BIT if source["data_type"] else 0
                descriptor["options"] = descriptor["options"] & SCALE_AND_OFFSET_BITS | no_data_bit
        record.parse_record_data(descriptors.tobytes())


def has_waveforms(header: Any) -> bool:
    """Test whether `header` is a LAS header that declares internal or external waveform packets."""
    encoding = header.global_encoding if is_las_header(header) else None
    return encoding is not None and bool(
        encoding.waveform_data_packets_internal or encoding.waveform_data_packets_external
    )


def _get_extra_bytes_records(header: Any) -> list[Any]:
    return header.vlrs.get_by_id("LASF_Spec", [4]) if is_las_header(header) else []


def _parse_descriptors(record: Any) -> Any:
    """Return a writable copy of an Extra Bytes record's descriptors."""
    return np.frombuffer(bytearray(record.record_data_bytes()), DESCRIPTOR_DTYPE)


def _copy_header(source_header: Any) -> Any:
    """Copy a header, without its references to data that the output will not contain."""
    header = copy.copy(source_header)
    # The octree index of a cloud-optimized (COPC) file would not match the output's points.
    _remove_records(header, "copc")
    header = copy.deepcopy(header)
    has_waveform_record = False
    if header.evlrs:
        # laspy reports the file offset of only the first EVLR, so the waveforms must come first.
        header.evlrs.sort(
            key=lambda record: (record.user_id, record.record_id) != WAVEFORM_RECORD_KEY
        )
        first_record = header.evlrs[0]
        has_waveform_record = (first_record.user_id, first_record.record_id) == WAVEFORM_RECORD_KEY
    for index, record in enumerate(header.evlrs or ()):
        if isinstance(record.description, bytes):  # not ASCII, which laspy cannot write
            description = record.description.decode("latin-1").encode("ascii", "replace").decode()
            header.evlrs[index] = _replace_description(record, description)
    header.global_encoding.waveform_data_packets_internal = has_waveform_record
    header.global_encoding.waveform_data_packets_external = False
    header.start_of_waveform_data_packet_record = 0
    return header


def _replace_description(record: Any, description: str) -> Any:
    import laspy

    return laspy.VLR(record.user_id, record.record_id, description, record.record_data_bytes())


def _remove_records(header: Any, user_id: str) -> None:
    """Remove the VLRs and EVLRs that have `user_id`."""
    header.vlrs = [record for record in header.vlrs if record.user_id != user_id]
    if header.evlrs:
        header.evlrs = type(header.evlrs)(
            record for record in header.evlrs if record.user_id != user_id
        )


def _set_wkt_record(header: Any, output_crs: Any) -> None:
    """Replace the projection records with WKT 1, as LAS specifies, or WKT 2 if the CRS needs it."""
    from laspy.vlrs.known import WktCoordinateSystemVlr
    from pyproj.exceptions import CRSError

    try:
        wkt = output_crs.to_wkt("WKT1_GDAL")
    except CRSError:
        wkt = output_crs.to_wkt()
    _remove_records(header, PROJECTION_USER_ID)
    header.vlrs.append(WktCoordinateSystemVlr(wkt))
    header.global_encoding.wkt = True


def _can_keep_lattice(header: Any, points: Points, bounds: Points) -> bool:
    """Test whether the header's lattice covers `bounds`, and the points still lie on it."""
    is_in_range = (np.abs(bounds - header.offsets) <= MAX_INTEGER_COORDINATE * header.scales).all()
    return (
        is_in_range
        and precision.compute_lattice_fraction(points, header.scales, header.offsets)
        > MIN_LATTICE_FRACTION
    )


def _fit_scale_and_offset(header: Any, points: Points, bounds: Points) -> None:
    """Set the smallest power-of-ten scale that covers `bounds`, with an offset near their center.

    Raise an `InputError` if that scale is coarser than the precision of `points`.
    """
    # The offset is rounded to a multiple of 10⁶ × scale, which reduces the usable integer range.
    covering_scale = (bounds[1] - bounds[0]).max() / 2 / (MAX_INTEGER_COORDINATE - 10**6)
    min_scale = max(covering_scale, MIN_RELATIVE_SCALE * (np.abs(bounds).max() or 1), 1e-300)
    scale = 10.0 ** math.ceil(math.log10(min_scale))
    max_scale = precision.compute_quantization_step(points, 2 * MAX_INTEGER_COORDINATE)
    if scale > max_scale:
        raise InputError(
            f"an extent of {np.ptp(bounds, axis=0).max():.3g} requires a LAS scale of {scale:g}, "
            f"but the points need a precision of {max_scale:.1g}; remove the distant outliers with "
            "--crop or `dtmrecon clean`, or write .ply"
        )
    header.scales = np.full(3, scale)
    header.offsets = np.rint(bounds.mean(axis=0) / (10**6 * scale)) * 10**6 * scale
