"""Conversion of a file's tables to point clouds.

Column roles, data types and the color depth cannot be inferred from one chunk. They are decided
once for the whole file, so the result does not depend on the chunk size.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from dtmrecon.core.arrays import Mask
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud, get_finite_mask
from dtmrecon.io.colors import (
    WHITE_LEVEL_16_BIT,
    convert_to_8_bit_colors,
    find_max_channel_value,
    infer_white_level,
)
from dtmrecon.io.formats import splats
from dtmrecon.io.tables.column_roles import ColumnConventions, ColumnSelection, infer_column_roles
from dtmrecon.io.tables.schema import build_schema_sample, cast_to_schema
from dtmrecon.io.tables.table import AXIS_COLUMNS, COLOR_16_BIT_COLUMNS, Column, Table
from dtmrecon.runtime.parallel import map_rows

logger = logging.getLogger(__name__)

# Small enough that a block of wide records stays in cache while all its columns are copied.
COPY_BLOCK_ROW_COUNT = 1 << 15


class CloudAssembler:
    """A converter from the tables of one file to clouds with identical attributes.

    Parameters
    ----------
    iter_tables : returns all the file's tables; called once for each pass over the file
    conventions : those of the file's format
    columns, weights, any_dimension : as in `read_points`
    """

    def __init__(
        self,
        iter_tables: Callable[[], Iterable[Table]],
        conventions: ColumnConventions,
        columns: ColumnSelection,
        weights: str | int | None,
        any_dimension: bool,
    ) -> None:
        self._iter_tables, self._sample = iter_tables, build_schema_sample(iter_tables())
        self._roles = roles = infer_column_roles(
            self._sample, conventions, columns, weights, any_dimension
        )
        has_normals = any(map(_has_nonzero_value, self._iter_column_chunks(roles.normals)))
        self._normal_names = roles.normals if has_normals else []
        self._color_names, self._white_level = roles.colors, 255
        self._uses_opacity_weights = roles.is_splat and roles.weight == splats.OPACITY_COLUMN
        self._color_dtype = np.result_type(
            np.uint8, *(self._sample.columns[name] for name in roles.colors)
        )
        if self._color_dtype != np.uint8:
            max_value = 0.0
            for channel in self._iter_column_chunks(roles.colors):
                if (max_value := max(max_value, find_max_channel_value(channel))) > 256:
                    break
            self._white_level = infer_white_level(max_value, self._color_dtype)
            if not max_value and conventions.black_means_uncolored:
                self._color_names = []
        logger.info(
            "Column roles: coordinates=%s, normals=%s, colors=%s (white level %d), weights=%s",
            roles.axes,
            self._normal_names,
            self._color_names,
            self._white_level,
            roles.weight,
        )

    def build_empty_cloud(self) -> PointCloud:
        """Return a cloud with the file's attributes and no points."""
        return self.assemble_cloud(self._sample).select(slice(0))

    def iter_clouds(self) -> Iterator[tuple[PointCloud, Mask]]:
        """Yield, for each table, the cloud of its finite rows and the mask of those rows.

        After the last table, raise an `InputError` if no row was finite or all weights were 0.
        """
        row_count, finite_count, max_weight = 0, 0, 0.0
        for table in self._iter_tables():
            cloud = self.assemble_cloud(cast_to_schema(table, self._sample))
            if not (is_finite := get_finite_mask(cloud)).all():
                cloud = replace(cloud.select(is_finite), dropped=int(len(cloud) - is_finite.sum()))
            if cloud.weights is not None:
                if (min_weight := cloud.weights.min(initial=0)) < 0:
                    raise self._make_weight_error(f"contains {min_weight:g}")
                max_weight = cloud.weights.max(initial=max_weight)
            row_count, finite_count = row_count + len(is_finite), finite_count + len(cloud)
            yield cloud, is_finite
        if not finite_count:
            raise InputError(f"none of its {row_count} rows is finite; export it again")
        if self._uses_opacity_weights and not max_weight:
            raise InputError("every splat is fully transparent; export it again")
        if self._roles.weight is not None and not max_weight:
            raise self._make_weight_error("is 0 in every row")

    def _make_weight_error(self, cause: str) -> InputError:
        return InputError(
            f"--weights: {self._roles.weight} {cause}; weights must be 0 or more, and not all 0"
        )

    def _iter_column_chunks(self, names: list[str]) -> Iterator[Column]:
        """Yield all values of the named columns.

        The schema sample comes first, which usually lets the caller stop without a file pass.
        """
        yield from (self._sample.columns[name] for name in names)
        for table in self._iter_tables() if names else ():
            yield from map(table.get_column, names)

    def assemble_cloud(self, table: Table) -> PointCloud:
        """Convert all rows of `table` to a cloud whose arrays do not refer to the mapped file."""
        roles = self._roles
        # (destination, source) pairs, which are copied together in one pass over the file.
        pending_copies: list[tuple[Column, Column]] = []

        def schedule_stack(names: list[str], dtype: DTypeLike) -> Column:
            stacked = np.empty((len(table), len(names)), dtype)
            pending_copies.extend(
                zip(stacked.T, (table.columns[name] for name in names), strict=True)
            )
            return stacked

        def detach_column(name: str) -> Column:
            column = table.columns[name]
            if column.flags.owndata and column.dtype.isnative:
                return column
            dtype = column.dtype if column.dtype.isnative else column.dtype.newbyteorder("=")
            pending_copies.append((np.empty(column.shape, dtype), column))
            return pending_copies[-1][0]

        def copy_block(rows: slice) -> None:
            with np.errstate(invalid="ignore"):  # signaling NaNs
                for destination, source in pending_copies:
                    destination[rows] = source[rows]

        points = schedule_stack(roles.axes, np.float64)
        normals = schedule_stack(self._normal_names, np.float64) if self._normal_names else None
        channels = (
            schedule_stack(self._color_names, self._color_dtype) if self._color_names else None
        )
        weights = (
            None if roles.weight is None else schedule_stack([roles.weight], np.float64).reshape(-1)
        )
        used_names = {*roles.axes, *roles.normals, *roles.colors}
        properties = {name: detach_column(name) for name in table.columns if name not in used_names}
        if self._color_names and (
            self._color_dtype == np.uint16 or self._white_level == WHITE_LEVEL_16_BIT
        ):
            properties |= dict(
                zip(COLOR_16_BIT_COLUMNS, map(detach_column, self._color_names), strict=True)
            )
        map_rows(copy_block, len(table), block_size=COPY_BLOCK_ROW_COUNT)
        colors = None if channels is None else convert_to_8_bit_colors(channels, self._white_level)
        if roles.is_splat and colors is None:
            colors = splats.decode_base_colors(properties)
        if self._uses_opacity_weights:
            weights = splats.decode_opacities(properties)
        cloud = PointCloud(points, normals, colors, weights, properties, table.header)
        # The viewpoints and the CRS refer to the file's own x, y and z.
        if tuple(name.lower() for name in roles.axes) != AXIS_COLUMNS:
            return cloud
        positions = table.viewpoints
        viewpoints = None if positions is None else np.broadcast_to(positions, points.shape)
        return replace(cloud, viewpoints=viewpoints, crs=table.crs)


def _has_nonzero_value(column: Column) -> bool:
    return bool(np.any(column, where=np.isfinite(column)))
