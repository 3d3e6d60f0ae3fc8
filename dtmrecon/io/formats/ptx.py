"""PTX, from terrestrial laser scanners: per scan, a grid size, a pose and one row per ray."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dtmrecon.core.errors import InputError
from dtmrecon.io.files import make_count_mismatch_error
from dtmrecon.io.tables.table import (
    AXIS_COLUMNS,
    COLOR_COLUMNS,
    NORMAL_COLUMNS,
    Table,
    compute_even_chunk_size,
    label_array_columns,
)
from dtmrecon.io.text.parsing import ParsedRows, RowReader

# The number of values on each line of a scan's header: the column count, the row count, the
# scanner's position, its three axes, and a 4 × 4 transform for row vectors.
HEADER_LINE_WIDTHS = (1, 1, 3, 3, 3, 3, 4, 4, 4, 4)
# The columns after x, y and z.
ATTRIBUTES_BY_ROW_WIDTH = {
    3: (),
    4: ("intensity",),
    7: ("intensity", *COLOR_COLUMNS),
    10: ("intensity", *COLOR_COLUMNS, *NORMAL_COLUMNS),
}


def read_ptx(path: Path, chunk_size: int | None) -> Iterator[Table]:
    """Yield tables of at most `chunk_size` points, each from one scan, in the file's frame."""
    reader, scan_index = RowReader(path, read_all=chunk_size is None), 0
    while len(header := reader.read_rows(len(HEADER_LINE_WIDTHS))):
        ray_count, read_count, width = _count_rays(header), 0, 0
        while size := min(compute_even_chunk_size(ray_count, chunk_size), ray_count - read_count):
            read_count += len(rays := reader.read_rows(size))
            if len(rays) < size:
                raise make_count_mismatch_error(ray_count, read_count, "points")
            # A ray without a return is written as 0 0 0.
            if len(rays := rays[np.flatnonzero(rays.get_leading_numbers(3).any(axis=1))]):
                width = width or int(np.bincount(rays.widths).argmax())
                yield _build_scan_table(header, rays, width, scan_index)
        scan_index += bool(ray_count)


def _count_rays(header: ParsedRows) -> int:
    if tuple(header.widths) != HEADER_LINE_WIDTHS:
        raise InputError(
            f"line {header.line_numbers[0]} should start a scan's header: columns, rows, four "
            "lines of 3 numbers and four of 4; correct the counts before it, or export the file "
            "again"
        )
    column_count, row_count = header[:2].get_counts(0).tolist()
    return column_count * row_count


def _build_scan_table(header: ParsedRows, rays: ParsedRows, width: int, scan_index: int) -> Table:
    """Transform the points and normals of `rays` from the scanner's frame to the file's."""
    position, transform = header[2:3].get_leading_numbers(3)[0], header[6:].get_leading_numbers(4)
    if transform[:3, 3].any() or not np.linalg.det(np.nan_to_num(transform[:3, :3])):
        raise InputError(
            f"line {header.line_numbers[6]} should start a rotation, with the translation in the "
            "last of its four lines; correct it, or export the file again"
        )
    rays.require_widths(width)
    if width not in ATTRIBUTES_BY_ROW_WIDTH:
        raise InputError(
            f"line {rays.line_numbers[0]} has {width} values, and PTX has x, y, z and optionally "
            "an intensity, a color and a normal; export the file again"
        )
    values = rays.get_leading_numbers(width)
    values[:, :3] = values[:, :3] @ transform[:3, :3] + transform[3, :3]
    if width == max(ATTRIBUTES_BY_ROW_WIDTH):
        values[:, -3:] = values[:, -3:] @ transform[:3, :3]
    columns = label_array_columns((*AXIS_COLUMNS, *ATTRIBUTES_BY_ROW_WIDTH[width]), values)
    if scan_index:  # padding gives the first scan its 0, so a single scan has no such column
        columns["scan"] = np.full(len(rays), scan_index, np.int32)
    return Table(
        columns,
        viewpoints=position if position.any() else transform[3, :3],
        pads_missing_columns=True,
    )
