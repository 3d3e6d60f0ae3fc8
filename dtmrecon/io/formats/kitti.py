"""KITTI lidar sweeps: float32 records of x, y, z and reflectance, with the sensor at the origin.

The format has no header and .bin is a generic suffix, so the values are checked for plausibility.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from dtmrecon.core.errors import InputError
from dtmrecon.io.files import read_buffer
from dtmrecon.io.tables.table import AXIS_COLUMNS, Table, label_array_columns

RECORD_BYTES = 16
# Beyond the range of any automotive lidar.
MAX_RANGE_METERS = 1000
# KITTI's reflectance lies in [0, 1]; other data sets with this layout use [0, 255].
MAX_REFLECTANCE = 255
# Integers and text, reinterpreted as float32, are mostly below this or above `MAX_RANGE_METERS`.
MIN_MEDIAN_MAGNITUDE = 1e-20


def read_kitti(path: Path) -> Table:
    """Read a sweep as the columns x, y, z (in meters) and reflectance."""
    data = read_buffer(path)
    if len(data) % RECORD_BYTES:
        raise _make_format_error(f"its {len(data):,} bytes are not a multiple of {RECORD_BYTES}")
    records = np.frombuffer(data, "<f4").reshape(-1, 4)
    with np.errstate(invalid="ignore"):  # signaling NaNs
        points, reflectance = np.hsplit(records[~np.isnan(records).any(axis=1)], [3])
    magnitudes = np.abs(points)
    if (
        2 * len(points) <= len(records)
        or magnitudes.max() > MAX_RANGE_METERS
        or np.median(magnitudes) < MIN_MEDIAN_MAGNITUDE
    ):
        raise _make_format_error(f"its values are not coordinates within {MAX_RANGE_METERS:,} m")
    if reflectance.min() < 0 or reflectance.max() > MAX_REFLECTANCE:
        raise _make_format_error(
            f"its fourth values are not reflectances from 0 to {MAX_REFLECTANCE}"
        )
    if points.min() >= 0:
        raise _make_format_error(
            "none of its coordinates is negative, so they do not lie around a sensor"
        )
    return Table(
        label_array_columns((*AXIS_COLUMNS, "reflectance"), records), viewpoints=np.zeros(3)
    )


def _make_format_error(cause: str) -> InputError:
    return InputError(
        f"a .bin file is read as a KITTI sweep (x, y, z and reflectance in float32), but {cause}; "
        "export it as .ply or .npy from the program that wrote it"
    )
