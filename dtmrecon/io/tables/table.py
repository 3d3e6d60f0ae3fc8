"""Tables of named columns, which readers return and cloud writers consume.

A column may be a view of a memory-mapped file that exceeds the memory. The functions that
traverse whole columns therefore work in blocks, and release the mapped pages after each.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dtmrecon.core.arrays import Indices
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import ATTRIBUTE_FILL_VALUES, PointCloud
from dtmrecon.io.formats import splats
from dtmrecon.runtime.memory import release_mapped_pages

if TYPE_CHECKING:
    from pyproj import CRS

Column: TypeAlias = NDArray[Any]
Columns: TypeAlias = dict[str, Column]
TEXT_DTYPE = np.dtypes.StringDType()

AXIS_COLUMNS = ("x", "y", "z")
NORMAL_COLUMNS = ("nx", "ny", "nz")
COLOR_COLUMNS = ("red", "green", "blue")
# Properties that preserve 16-bit colors, since `PointCloud.colors` has 8 bits.
COLOR_16_BIT_COLUMNS = ("red16", "green16", "blue16")
WEIGHT_COLUMN = "weight"

BLOCK_ROW_COUNT = 1 << 15
GATHER_WINDOW_ROW_COUNT = 1 << 19  # 13 MB of vertices
MAX_COLUMN_COUNT = 20_000
# Three rows with more columns than any scanner records are transposed x, y and z.
MAX_COLUMN_COUNT_FOR_THREE_ROWS = 16


class RaggedArray(NamedTuple):
    """Concatenated lists of varying length, such as the vertex indices of polygons.

    Attributes
    ----------
    items : shape (sizes.sum(),)
    sizes : shape (list_count,), the length of each list
    """

    items: Column
    sizes: Indices

    @classmethod
    def from_rows(cls, rows: Column) -> RaggedArray:
        """Make one list from each row of a 2D array."""
        return cls(rows.reshape(-1), np.full(len(rows), rows.shape[1]))


@dataclass(frozen=True, eq=False)
class Table:
    """The contents of a file or of one chunk, before roles are assigned to its columns.

    Attributes
    ----------
    columns : arrays of equal length, in the file's order; may be views of the mapped file
    faces : the polygons of a mesh, or None
    header : format-specific metadata, which becomes `PointCloud.header`
    has_column_names : False if the names come from `make_default_column_names`
    parse_errors : for each non-numeric column, the error to raise if it is used as numbers
    label_columns : the columns that were never intended as numbers, such as names and dates
    verbatim_loaders : for each column, a function that returns its cells as they are written
        It is called if a non-numeric cell in any chunk makes the whole column text.
    viewpoints : the sensor position, shape (3,) or (row_count, 3), or None
    crs : the coordinate reference system, or None
    pads_missing_columns : whether a column that only other chunks have is filled with 0, or with
        gray for a color channel, instead of NaN
    """

    columns: Columns
    faces: RaggedArray | None = None
    header: object = None
    has_column_names: bool = True
    parse_errors: Mapping[str, str] = field(default_factory=dict)
    label_columns: frozenset[str] = frozenset()
    verbatim_loaders: Mapping[str, Callable[[], Column]] = field(default_factory=dict)
    viewpoints: Column | None = None
    crs: CRS | None = None
    pads_missing_columns: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def get_column(self, name: str) -> Column:
        """Return a column, or fill values if this chunk lacks it."""
        if name in self.columns:
            return self.columns[name]
        padding = np.uint8(ATTRIBUTE_FILL_VALUES["colors"][0] if name in COLOR_COLUMNS else 0)
        return np.full(len(self), padding if self.pads_missing_columns else np.nan)


def iter_row_blocks(
    columns: Sequence[Column], block_size: int = BLOCK_ROW_COUNT
) -> Iterator[list[Column]]:
    """Yield slices of `block_size` rows of all `columns`, keeping one block of a map resident."""
    for start in range(0, len(columns[0]), block_size):
        yield [column[start : start + block_size] for column in columns]
        for column in columns:
            release_mapped_pages(column)


def gather_rows(array: Column, indices: Indices) -> Column:
    """Return `array[indices]`, keeping one window of a mapped array resident at a time.

    `indices` may have any shape, and must be non-negative.
    """
    values = np.empty(indices.shape + array.shape[1:], array.dtype)
    windows = indices // GATHER_WINDOW_ROW_COUNT
    for window in np.flatnonzero(np.bincount(windows.reshape(-1))):
        is_in_window = windows == window
        values[is_in_window] = array[indices[is_in_window]]
        release_mapped_pages(array)
    return values


def compute_column_bounds(values: Column) -> Column:
    """Compute the minimum and maximum of each column.

    Parameters
    ----------
    values : shape (row_count, column_count)

    Returns
    -------
    bounds : shape (2, column_count); `values` itself if it has no rows
    """
    # Reducing along the contiguous axis is ten times faster.
    blocks = (np.ascontiguousarray(block.T) for (block,) in iter_row_blocks([values]))
    bounds = [[block.min(axis=1), block.max(axis=1)] for block in blocks]
    return (
        np.array([np.min(bounds, axis=(0, 1)), np.max(bounds, axis=(0, 1))]) if bounds else values
    )


def concatenate_tables(chunks: Iterable[Table]) -> Table:
    """Concatenate the chunks of a file, emptying them so that no column is in memory twice."""
    if len(tables := list(chunks)) < 2:
        return tables[0] if tables else Table({})
    sizes, columns = list(map(len, tables)), {}
    names = list(dict.fromkeys(name for table in tables for name in table.columns))
    chunk_columns = [{name: table.get_column(name) for name in names} for table in tables]
    for table in tables:
        table.columns.clear()
    for name in names:
        columns[name] = np.concatenate([chunk.pop(name) for chunk in chunk_columns])
    viewpoints: list[Any] = [table.viewpoints for table in tables]
    if all(np.array_equal(viewpoint, viewpoints[0]) for viewpoint in viewpoints):
        return replace(tables[0], columns=columns)
    return replace(tables[0], columns=columns, viewpoints=np.repeat(viewpoints, sizes, axis=0))


def compute_even_chunk_size(row_count: int, max_size: int | None) -> int:
    """Compute the size of the fewest equal chunks of at most `max_size` rows; None is no limit.

    Equal sizes avoid a last chunk with too few points to detect a sensor in.
    """
    chunk_count = -(-row_count // max_size) if max_size else 1
    return -(-row_count // chunk_count) if row_count else 1


def iter_table_chunks(table: Table, chunk_size: int | None) -> Iterator[Table]:
    """Yield `table` in chunks of `chunk_size` rows, or whole if that is None."""
    if chunk_size is None:
        yield table
        return
    for block in iter_row_blocks(list(table.columns.values()), chunk_size):
        yield replace(table, columns=dict(zip(table.columns, block, strict=True)))


def reject_transposed_table(row_count: int, column_count: int) -> None:
    """Reject a table whose shape implies one point per column."""
    if column_count > (MAX_COLUMN_COUNT_FOR_THREE_ROWS if row_count == 3 else MAX_COLUMN_COUNT):
        raise InputError(
            f"the file has {row_count} rows of {column_count} values, but a point is one row of "
            f"at most {MAX_COLUMN_COUNT}; save the transpose"
        )


def make_default_column_names(column_count: int) -> list[str]:
    """Return column_1, column_2, ... for a table without a header."""
    return [f"column_{index + 1}" for index in range(column_count)]


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Append _2, _3, ... to each name that repeats an earlier one, ignoring letter case."""
    use_counts: dict[str, int] = {}
    unique_names = []
    for name in names:
        candidate = name
        while candidate.lower() in use_counts:
            use_counts[name.lower()] += 1
            candidate = f"{name}_{use_counts[name.lower()]}"
        use_counts[candidate.lower()] = 1
        unique_names.append(candidate)
    return unique_names


def sanitize_names(names: Iterable[str]) -> list[str]:
    """Convert `names` to unique ASCII tokens that are safe in a whitespace-delimited header."""
    return deduplicate_names(
        re.sub(r"[^\w.()\[\]/+-]", "_", name, flags=re.ASCII) or "_" for name in names
    )


def label_array_columns(names: Iterable[str], array: Column) -> Columns:
    """Map `names` to views of the columns of a 2D array."""
    return dict(zip(names, array.T, strict=True))


def is_numeric(column: Column) -> bool:
    """Return whether `column` holds booleans, integers or floats."""
    return column.dtype.kind in "biuf"


def convert_to_text(numbers: Column) -> Column:
    """Format numbers for a text column: NaN as "", and integral floats without ".0"."""
    text, has_value = np.zeros(len(numbers), TEXT_DTYPE), ~np.isnan(numbers)
    text[has_value] = [repr(value).removesuffix(".0") for value in numbers[has_value].tolist()]
    return text


def cast_if_lossless(column: Column, dtype: DTypeLike) -> Column:
    """Cast `column` to `dtype` if no value changes; otherwise return it unchanged."""
    if not is_numeric(column):
        return column
    with np.errstate(invalid="ignore", over="ignore"):
        cast = column.astype(dtype, copy=False)
    return cast if cast is column or _is_lossless_cast(cast, column) else column


def _is_lossless_cast(cast: Column, column: Column) -> bool:
    # NumPy compares int64 with floats as floats, so the round trip must be checked too.
    with np.errstate(invalid="ignore"):
        round_trip = cast.astype(column.dtype)
    equal_nan = cast.dtype.kind == "f"
    return all(np.array_equal(values, column, equal_nan=equal_nan) for values in (cast, round_trip))


def concatenate_ranges(starts: Indices, sizes: Indices, step: int = 1) -> Indices:
    """Concatenate `starts[i] + step * arange(sizes[i])` over all i."""
    offsets = np.cumsum(sizes) - sizes
    return np.repeat(starts - step * offsets, sizes) + step * np.arange(sizes.sum())


def flatten_columns(arrays: Iterable[tuple[str, Column]]) -> Columns:
    """Convert named arrays to 1D columns; a multidimensional one gives name_0, name_1, ..."""
    names, columns = [], []
    for name, values in arrays:
        if values.ndim == 1:
            names.append(name)
            columns.append(values)
        else:
            components = [values[:, *index] for index in np.ndindex(values.shape[1:])]
            names += [f"{name}_{number}" for number in range(len(components))]
            columns += components
    if len({len(column) for column in columns}) > 1:
        raise InputError(f"the columns {', '.join(names)} must all have the same length")
    return dict(zip(deduplicate_names(names), columns, strict=True))


def get_coordinate_columns(cloud: PointCloud) -> Columns:
    """Return the coordinates as x, y, z, or as x1, x2, ... in more than three dimensions."""
    dimension = cloud.points.shape[1]
    return label_array_columns(
        AXIS_COLUMNS[:dimension]
        if dimension <= 3
        else [f"x{axis + 1}" for axis in range(dimension)],
        cloud.points,
    )


def get_attribute_arrays(cloud: PointCloud) -> list[tuple[str, Column]]:
    """Return the normals, colors, weights and properties as (name, array) pairs.

    The weights are omitted if they equal a property or the opacities of Gaussian splats.
    """
    arrays: list[tuple[str, Column]] = []
    if cloud.normals is not None:
        arrays += zip(NORMAL_COLUMNS, cloud.normals.T, strict=False)
    if cloud.colors is not None:
        arrays += zip(COLOR_COLUMNS, cloud.colors.T, strict=False)
    properties = {name: np.asarray(values) for name, values in cloud.properties.items()}
    opacities = (
        [splats.decode_opacities(properties)] if splats.has_splat_columns(properties) else []
    )
    if cloud.weights is not None and not any(
        is_numeric(values) and np.array_equal(values, cloud.weights)
        for values in (*opacities, *properties.values())
    ):
        arrays.append((WEIGHT_COLUMN, cloud.weights))
    return arrays + list(properties.items())


def list_attribute_names(cloud: PointCloud) -> list[str]:
    """List which of "normals", "colors" and "weights" `cloud` has, and then its properties."""
    names = [name for name in ("normals", "colors", "weights") if getattr(cloud, name) is not None]
    return names + list(cloud.properties)


def get_cloud_columns(cloud: PointCloud) -> Columns:
    """Return the coordinates and attributes of `cloud` as uniquely named 1D columns."""
    return flatten_columns([*get_coordinate_columns(cloud).items(), *get_attribute_arrays(cloud)])


def split_numeric_columns(columns: Columns) -> tuple[Columns, list[str]]:
    """Return the numeric columns, and the names of the others."""
    numeric_columns = {name: column for name, column in columns.items() if is_numeric(column)}
    return numeric_columns, [name for name in columns if name not in numeric_columns]
