"""Assignment of a table's columns to coordinates, normals, colors and weights.

The user's selection takes precedence, then the column names, then the format's conventions, and
last the values. Ambiguous coordinates are an error; ambiguous attributes remain properties.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from dtmrecon.core.column_names import (
    ATTRIBUTE_NAMES,
    AXIS_NAMES,
    COLOR_NAMES,
    NORMAL_NAMES,
    match_names,
    normalize_name,
)
from dtmrecon.core.errors import InputError
from dtmrecon.io.formats import splats
from dtmrecon.io.tables.schema import LEADING_ROW_COUNT
from dtmrecon.io.tables.table import Column, Table, is_numeric

# Names or 1-based numbers, as a sequence or separated by commas; "all"; or None to infer them.
ColumnSelection: TypeAlias = str | Sequence[str | int] | None

# Normals printed with two decimals are within this tolerance of unit length.
UNIT_LENGTH_TOLERANCE = 0.02
MAX_LISTED_NAME_COUNT = 12
# The number of positions at which unnamed normals or colors are searched for.
MAX_TRIPLE_COUNT = 12


@dataclass(frozen=True)
class ColumnConventions:
    """What a file format implies about the meaning of its columns.

    Attributes
    ----------
    is_generic_table : whether the format holds arbitrary tables, and not only 3D points
        If so, and any dimension is allowed, x, y, z is not assumed for a wider table.
    extra_triple : the meaning of exactly three unnamed columns after the coordinates
    intensity_precedes_colors : whether the last of several possible color triples is the color
    black_means_uncolored : whether color channels that are 0 throughout the file are dropped
        Scans without color are often saved in a record format that has color channels.
    """

    is_generic_table: bool = False
    extra_triple: Literal["normals", "colors"] | None = None
    intensity_precedes_colors: bool = False
    black_means_uncolored: bool = False


DEFAULT_CONVENTIONS = ColumnConventions()
GENERIC_TABLE = ColumnConventions(is_generic_table=True)


class ColumnRoles(NamedTuple):
    """The names of the columns in each role. `normals` and `colors` have three names or none."""

    axes: list[str]
    normals: list[str]
    colors: list[str]
    weight: str | None
    is_splat: bool = False  # if so, f_dc provides default colors, and the opacity is a logit


def infer_column_roles(
    table: Table,
    conventions: ColumnConventions,
    columns: ColumnSelection,
    weights: str | int | None,
    any_dimension: bool,
) -> ColumnRoles:
    """Assign roles to the columns of a file.

    Parameters
    ----------
    table : the file's schema sample
    conventions : those of the file's format
    columns, weights, any_dimension : as in `read_points`
    """
    weight = None if weights is None else _resolve_column(table, weights, "--weights")
    candidates = [
        name
        for name, column in table.columns.items()
        if column.ndim == 1 and name not in table.label_columns
    ]
    axes = _select_axes(table, candidates, conventions, columns, weight, any_dimension)
    attributes = [
        name for name in candidates if name not in axes and is_numeric(table.columns[name])
    ]
    if len(axes) != 3:
        return ColumnRoles(axes, [], [], weight)
    if splats.has_splat_columns({name: table.columns[name] for name in attributes}):
        normals, colors = _match_normals_and_colors(attributes)
        return ColumnRoles(axes, normals, colors, weight or splats.OPACITY_COLUMN, is_splat=True)
    if table.has_column_names:
        return ColumnRoles(axes, *_match_normals_and_colors(attributes), weight)
    attributes = [name for name in attributes if name != weight]
    return ColumnRoles(axes, *_infer_normals_and_colors(table, attributes, conventions), weight)


def is_row_counter(column: Column) -> bool:
    """Return whether `column` holds three or more consecutive ascending integers, and no other."""
    return column.dtype.kind in "iu" and len(column) > 2 and bool((np.diff(column) == 1).all())


def _select_axes(
    table: Table,
    candidates: list[str],
    conventions: ColumnConventions,
    columns: ColumnSelection,
    weight: str | None,
    any_dimension: bool,
) -> list[str]:
    non_weight_names = [name for name in candidates if name != weight]
    if isinstance(columns, str):
        columns = columns.split(",")
    if columns is None:
        is_dimension_ambiguous = any_dimension and conventions.is_generic_table
        axes = match_names(AXIS_NAMES, candidates) or _infer_axes(
            table, non_weight_names, is_dimension_ambiguous
        )
    elif [str(selector).lower() for selector in columns] == ["all"]:
        axes = non_weight_names
    else:
        axes = [_resolve_column(table, selector, "--columns") for selector in columns]
        if len(set(axes)) < len(axes):
            raise InputError("--columns names a column twice; name each once")
    for name in axes:
        _require_numeric_column(table, name)
    if not axes or (len(axes) != 3 and not any_dimension):
        raise InputError(
            f"3 coordinates are needed, not {len(axes)}; the columns are "
            f"{_format_column_names(table)}; choose three with --columns, or export x, y and z"
        )
    return axes


def _infer_axes(table: Table, candidates: list[str], is_dimension_ambiguous: bool) -> list[str]:
    """Choose the coordinates of a table whose names do not include x, y and z."""
    if table.has_column_names:
        candidates = [
            name for name in candidates if not ATTRIBUTE_NAMES.fullmatch(normalize_name(name))
        ]
    # A table of only colors or normals can be clustered, but is not a point cloud.
    if len(candidates) <= 3 and (
        is_dimension_ambiguous or not any(_match_normals_and_colors(candidates))
    ):
        xy_names = match_names([names[:2] for names in AXIS_NAMES], candidates)
        return xy_names + [name for name in candidates if name not in xy_names]
    if not table.has_column_names and _is_id_column(
        *(table.columns[name] for name in candidates[:4])
    ):
        numbers = [str(list(table.columns).index(name) + 1) for name in candidates[:4]]
        raise InputError(
            f"column {numbers[0]} looks like a row number; choose the coordinates with "
            f"--columns {','.join(numbers[1:])} if it is one, or --columns {','.join(numbers[:3])}"
        )
    if table.has_column_names or is_dimension_ambiguous:
        raise InputError(
            f"no x, y, z among the columns {_format_column_names(table)}; choose the coordinates "
            "with --columns, by name or number, such as --columns 1,2,3"
            + (" or --columns all" if is_dimension_ambiguous else "")
        )
    return candidates[:3]


def _is_id_column(column: Column, *next_columns: Column) -> bool:
    """Return whether `column` counts the rows, or is unique integers before two float columns."""
    column, *others = (values[:LEADING_ROW_COUNT] for values in (column, *next_columns))
    if not all(map(is_numeric, (column, *others))) or len(column) < 3 or not _are_integers(column):
        return False
    if (np.diff(column) == 1).all():
        return True
    return len(np.unique(column)) == len(column) and not any(map(_are_integers, others[:2]))


def _resolve_column(table: Table, selector: str | int, option: str) -> str:
    """Return the name of the numeric column that a 1-based number or a name selects."""
    text, names = str(selector).strip(), list(table.columns)
    if text.isdecimal() and 1 <= int(text) <= len(names):
        matches = [names[int(text) - 1]]
    else:
        matches = [name for name in names if name.lower() == text.lower()]
        matches = matches or [
            name for name in names if normalize_name(name) == normalize_name(text)
        ]
    if len(matches) != 1:
        raise InputError(
            f"{option}: there is no column {text!r}; give a name or a number from 1 to "
            f"{len(names)}; the columns are {_format_column_names(table)}"
        )
    _require_numeric_column(table, matches[0])
    return matches[0]


def _require_numeric_column(table: Table, name: str) -> None:
    column = table.columns[name]
    if column.ndim != 1 or not is_numeric(column):
        raise InputError(
            table.parse_errors.get(name, f"column {name} is not one number per row; choose another")
        )


def _format_column_names(table: Table) -> str:
    names = list(table.columns)
    if not table.has_column_names:
        return f"1 to {len(names)}"
    return ", ".join(names[:MAX_LISTED_NAME_COUNT]) + (
        ", ..." if len(names) > MAX_LISTED_NAME_COUNT else ""
    )


def _match_normals_and_colors(names: list[str]) -> tuple[list[str], list[str]]:
    return match_names(NORMAL_NAMES, names), match_names(COLOR_NAMES, names)


def _infer_normals_and_colors(
    table: Table, attributes: list[str], conventions: ColumnConventions
) -> tuple[list[str], list[str]]:
    """Find normals and colors among unnamed columns, if the format or the values identify them."""
    if len(attributes) == 3 and conventions.extra_triple == "normals":
        return attributes, []
    if len(attributes) == 3 and conventions.extra_triple == "colors":
        return [], attributes

    def list_triples(names: list[str]) -> list[tuple[list[str], Column]]:
        triples = [names[i : i + 3] for i in range(min(len(names) - 2, MAX_TRIPLE_COUNT))]
        return [
            (triple, np.column_stack([table.columns[name] for name in triple]))
            for triple in triples
        ]

    normals = next(
        (triple for triple, values in list_triples(attributes) if _are_unit_or_zero(values)), []
    )
    color_triples = [
        triple
        for triple, values in list_triples([name for name in attributes if name not in normals])
        if _are_integers(values) and values.min() >= 0 and 1 < values.max() <= 255
    ]
    # A fourth 8-bit column may precede or follow the colors, unless the format fixes the order.
    if color_triples and (len(color_triples) == 1 or conventions.intensity_precedes_colors):
        return normals, color_triples[-1]
    return normals, []


def _are_integers(values: Column) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((values == np.rint(values)).all())


def _are_unit_or_zero(vectors: Column) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        lengths = np.linalg.norm(vectors.astype(np.float64), axis=1)
    return not ((lengths > 0) & (abs(lengths - 1) > UNIT_LENGTH_TOLERANCE)).any()
