"""Delimited text with one point per line: XYZ, CSV, TSV, PTS and their variants.

These formats have no standard, so the reader infers the structure from the first lines:

1. The dialect: the separator and decimal mark under which the most cells are numbers.
2. The layout: the most common row width, and which columns are numeric.
3. The first data row. The lines before it are the preamble: titles, comments and point counts.
4. The header: the line of the preamble that names the columns, if any.

Count lines, repeated headers and trailing summary rows are then removed from the data.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np

from dtmrecon.core.arrays import Mask
from dtmrecon.core.column_names import AXIS_NAMES, match_names
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.io.files import (
    compute_mean_line_length,
    iter_text_blocks,
    make_count_mismatch_error,
    read_head,
)
from dtmrecon.io.tables.column_roles import is_row_counter
from dtmrecon.io.tables.table import (
    AXIS_COLUMNS,
    COLOR_COLUMNS,
    Column,
    Columns,
    Table,
    cast_if_lossless,
    deduplicate_names,
    get_cloud_columns,
    is_numeric,
    make_default_column_names,
    reject_transposed_table,
    sanitize_names,
    split_numeric_columns,
)
from dtmrecon.io.text.formatting import quote_csv_cell, write_text_rows
from dtmrecon.io.text.parsing import (
    ParsedRows,
    TextDialect,
    extract_verbatim_column,
    is_long_integer,
    is_number_like,
    parse_rows,
    split_line,
)

logger = logging.getLogger(__name__)

# In order of preference; None is whitespace.
SEPARATORS = (b",", b";", b"\t", b"|", None)
# The layout is inferred from this many lines, so that data rows outnumber any preamble.
SAMPLE_LINE_COUNT = 400
# Each candidate dialect is scored on this many lines at the end of the sample.
DIALECT_LINE_COUNT = 24
# Enough for `MAX_COLUMN_COUNT` numbers at full precision.
MAX_LINE_BYTES = 500_000
# The first block must be long enough to infer the layout from.
MIN_BLOCK_BYTES = 1 << 14
# The longest free-text note after a row's numbers.
MAX_NOTE_CELL_COUNT = 32
_COMMENT_PREFIX = re.compile(rb"\s*(?:#+|//|%)(?:[\w ]*[:=](?!\d))?")
_SUMMARY_LABEL = re.compile(r"(?:(?:grand |sub)?totals?|sum|mean|average)\W*", re.IGNORECASE)
_CONTENT_LINE = re.compile(rb"^[ \t,;]*+[^\s#%/].*", re.MULTILINE)
# In a whitespace-delimited header, "X (m)" and "Point ID" are each one name. This matches the
# break between their words, after the cells are joined with line feeds.
_NAME_CONTINUATION = re.compile(r"\n(?=[(\[])|(?<=point)\n(?=id|no\b|number|name)", re.IGNORECASE)
# A line with one of these words is a sentence rather than a header.
_PROSE_WORDS = frozenset({"in", "of", "the", "are", "is", "as", "and", "with", "format", "columns"})

# Maps a column's index and parsed values to its cells as they are written.
VerbatimExtractor: TypeAlias = Callable[[int, Column], Column]


class RowLayout(NamedTuple):
    """The cell count of a typical data row, and the indices of its numeric columns."""

    width: int
    numeric_columns: list[int]


def read_delimited(path: Path, chunk_size: int | None, *, is_pts: bool = False) -> Iterator[Table]:
    """Yield a table for each block of lines.

    Parameters
    ----------
    path : the text file
    chunk_size : the approximate number of rows per table, or None for one table
    is_pts : whether a file without a header has the columns of the PTS format
    """
    blocks = iter_text_blocks(
        path,
        chunk_size
        and MIN_BLOCK_BYTES + int(chunk_size * compute_mean_line_length(read_head(path))),
    )
    text = next(blocks)
    sample = _extract_sample(text)
    if re.match(rb"(?i)\s*ncols\s+\d+\s+nrows", sample):
        raise InputError("the file is an ASCII raster, not a cloud; convert it with gdal2xyz")
    dialect = _detect_dialect(sample, text)
    sample_rows = parse_rows(sample, dialect)
    layout = _infer_layout(sample_rows)
    reject_transposed_table(len(sample_rows), layout.width)
    lines = sample.split(b"\n")
    first_row = _find_first_data_row(sample_rows, layout, lines)
    first_line = sample_rows.line_numbers[first_row] - 1
    header_candidates = [line for line in lines[:first_line] if line.strip()][-SAMPLE_LINE_COUNT:]

    header = _find_header(header_candidates, dialect, layout.width)
    if dialect.separator == b",":
        _reject_ambiguous_commas(lines[first_line:], len(header), layout.width)
    header = _align_header(header, _select_numeric_rows(sample_rows[first_row:]), layout.width)
    if not header and is_pts:
        header = _infer_pts_header(_select_numeric_rows(sample_rows[first_row:]), layout.width)
    logger.debug("%s: %s, %s, header=%s", path, dialect, layout, header)

    # The preamble is prepended to every later block, so that all blocks are parsed alike.
    preamble = b"".join(line + b"\n" for line in lines[:first_line])
    section_counts: list[list[int]] = []
    line_offset = 0
    while True:
        rows = _select_data_rows(
            parse_rows(text, dialect, line_offset=line_offset), first_row, layout, section_counts
        )
        if (block := next(blocks, None)) is None:
            for declared_count, actual_count in section_counts:
                if declared_count != actual_count:
                    raise make_count_mismatch_error(declared_count, actual_count, "points")
        if len(rows):
            yield _build_table(
                rows, header, layout, partial(extract_verbatim_column, text, dialect, rows)
            )
        if block is None:
            return
        line_offset += text[len(preamble) :].count(b"\n")
        text = preamble + block


def write_xyz(chunks: Iterable[PointCloud], file: BinaryIO) -> list[str]:
    """Write space-separated numbers, and return the names of the omitted text columns.

    A comment line names the columns if there are more than x, y and z.
    """
    omitted: list[str] = []
    for index, chunk in enumerate(chunks):
        columns, omitted = split_numeric_columns(get_cloud_columns(chunk))
        if index == 0 and len(columns) > min(chunk.points.shape[1], 3):
            file.write(f"# {' '.join(sanitize_names(columns))}\n".encode())
        write_text_rows(file, columns.values())
    return omitted


def write_csv_points(chunks: Iterable[PointCloud], file: BinaryIO) -> list[str]:
    """Write a cloud as CSV. The list of omitted columns that it returns is always empty."""
    for index, chunk in enumerate(chunks):
        write_csv(get_cloud_columns(chunk), file, include_header=index == 0)
    return []


def write_csv(columns: Columns, file: BinaryIO, *, include_header: bool = True) -> None:
    """Write 1D columns as comma-separated rows."""
    if include_header:
        file.write(b",".join(map(quote_csv_cell, columns)) + b"\n")
    write_text_rows(file, columns.values(), separator=b",")


def _extract_sample(text: bytes) -> bytes:
    """Return the prefix of `text` with `SAMPLE_LINE_COUNT` lines that are not blank or comments."""
    matches = list(islice(_CONTENT_LINE.finditer(text), SAMPLE_LINE_COUNT))
    if any(line.end() - line.start() > MAX_LINE_BYTES for line in matches):
        raise InputError(
            f"a line is longer than {MAX_LINE_BYTES} bytes; save one point per line, or the "
            "transpose"
        )
    return text[: matches[-1].end()] if matches else b""


def _detect_dialect(sample: bytes, text: bytes) -> TextDialect:
    """Choose the dialect that parses the most numbers; on a tie, the more common dialect."""
    lines = _CONTENT_LINE.findall(sample)
    probe = b"\n".join(lines[-DIALECT_LINE_COUNT:])

    def score_dialect(dialect: TextDialect) -> tuple[int, bool, int]:
        rows = parse_rows(probe, dialect)
        numeric_word_count = sum(
            _is_grouped_number(word) or is_long_integer(word) for word in rows.words.tolist()
        )
        number_count = int(np.isfinite(rows.values).sum())
        # Tabs that only align the columns occur in runs of varying length.
        is_ragged = dialect.separator == b"\t" and len(set(_select_numeric_rows(rows).widths)) > 1
        # The other number-like words are several numbers that this dialect failed to separate.
        unsplit_count = (
            sum(is_number_like(word) for word in rows.words.tolist()) - numeric_word_count
        )
        return (
            number_count + numeric_word_count - 2 * unsplit_count,
            not is_ragged,
            -len(rows.words),
        )

    separators = [separator for separator in SEPARATORS if separator is None or separator in probe]
    # Many scans start with rows of zeros. If `probe` has no comma, a decimal comma is assumed
    # unless a point occurs in it or later in the block.
    decimal_commas = (
        [False, True] if b"," in probe else [text.find(b".", len(sample) - len(probe)) < 0]
    )
    return max(
        (TextDialect(separator, comma) for comma in decimal_commas for separator in separators),
        key=score_dialect,
    )


def _is_grouped_number(word: str) -> bool:
    """Return whether `word` is a single number with thousands separators."""
    return bool(re.fullmatch(r"[-+−]?\d{1,3}([.,'’\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?", word))


def _select_numeric_rows(rows: ParsedRows) -> ParsedRows:
    """Select the rows that contain at least one finite number."""
    cumulative_counts = np.concatenate([[0], np.cumsum(np.isfinite(rows.values))])
    return rows[cumulative_counts[rows.starts + rows.widths] > cumulative_counts[rows.starts]]


def _infer_layout(sample_rows: ParsedRows) -> RowLayout:
    rows = _select_numeric_rows(sample_rows)
    if not len(rows):
        # This raises a more specific error if a cell has thousands separators.
        sample_rows.get_numbers(
            sample_rows.word_cells[
                [_is_grouped_number(word) for word in sample_rows.words.tolist()]
            ]
        )
        if len(sample_rows.words) == len(sample_rows.values) or not len(sample_rows):
            raise InputError("no line holds numbers; a text cloud has one point per line")
        rows = sample_rows
    width_counts = Counter(rows.widths.tolist())
    # Rows of fewer than three cells, such as count lines, have a lower weight.
    width = max(width_counts, key=lambda width: (width_counts[width] * min(width, 3), width))
    cells = rows[rows.widths == width].starts[:, None] + np.arange(width)
    numeric_columns = np.flatnonzero(2 * sample_rows.is_word(cells).sum(axis=0) < len(cells))
    # A column that is always empty results from a trailing separator.
    nonempty_columns = numeric_columns[
        np.isfinite(sample_rows.values[cells[:, numeric_columns]]).any(axis=0)
    ]
    return RowLayout(
        width, (nonempty_columns if len(nonempty_columns) else numeric_columns).tolist()
    )


def _find_first_data_row(rows: ParsedRows, layout: RowLayout, lines: list[bytes]) -> int:
    """Find the first row that is a point, or resembles one too closely to be skipped as a title."""
    leading_columns = np.array(layout.numeric_columns[:3], dtype=np.int64)
    for row, (start, width) in enumerate(zip(rows.starts, rows.widths, strict=True)):
        cells = np.arange(start, start + width)
        is_word, is_number = rows.is_word(cells), np.isfinite(rows.values[cells])
        if (
            _is_pandas_header(lines[rows.line_numbers[row] - 1])
            and row == 0
            and b"." in b"".join(lines)
        ):
            continue
        if layout.width > 1 and is_number[0] and is_number.sum() == 1 and not is_word.any():
            if len(leading_columns) > 1 and rows.values[start] % 1 == 0:
                continue  # a count line
            return row
        matches_layout = (
            len(leading_columns)
            and width > leading_columns[-1]
            and not is_word[leading_columns].any()
        )
        if matches_layout and (is_number[leading_columns].any() or not is_word.any()):
            return row
        # A point with an invalid cell must raise an error later, rather than be skipped here.
        # Words in its label columns do not count against it.
        is_invalid = is_word[layout.numeric_columns] if width == layout.width else is_word
        if is_number.sum() > max(is_invalid.sum(), 1) and (is_number[0] or width == layout.width):
            return row
        if any(map(_is_grouped_number, rows.words[np.isin(rows.word_cells, cells)].tolist())):
            return row
    raise InputError("no line holds a point; a text cloud has one point per line")


def _reject_ambiguous_commas(lines: list[bytes], name_count: int, width: int) -> None:
    """Reject rows such as 1,5,-0,25, in which commas are both separators and decimal marks."""
    text = b"\n".join(lines)
    if b"." in text or b'"' in text:
        return
    # The evidence is a header with too few names, or a cell pair such as -0,5 or 1,05.
    leading_pairs = rb"(?m)^(?:-?(?:0|[1-9]\d*+),\d++,)*"
    if (name_count and width > name_count + 1) or re.search(
        leading_pairs + rb"(?:-0,\d|-?(?:0|[1-9]\d*+),0\d)", text
    ):
        raise InputError(
            "commas seem to be both separators and decimal marks; save the file with semicolons "
            "or decimal points, and with one name per column"
        )


def _is_pandas_header(line: bytes) -> bool:
    """Return whether `line` is 0,1,2,..., which pandas writes for unnamed columns."""
    cells = line.strip().removeprefix(b",").split(b",")
    return len(cells) > 1 and cells == [b"%d" % number for number in range(len(cells))]


def _find_header(preamble: list[bytes], dialect: TextDialect, width: int) -> list[str]:
    """Return the names in the last line that names the axes, or else that has `width` names."""
    fallback: list[str] | None = None
    for line in reversed(preamble):
        comment = _COMMENT_PREFIX.match(line)
        line = line[comment.end() :] if comment else line
        for separator in dict.fromkeys([dialect.separator or b",", b",", None]):
            cells = split_line(line, separator)
            if separator is None:
                cells = _NAME_CONTINUATION.sub(" ", "\n".join(cells)).split("\n")
            axes = match_names(AXIS_NAMES, cells)
            is_unambiguous = separator or (len(cells) <= width and _PROSE_WORDS.isdisjoint(cells))
            if axes and (is_unambiguous or set(axes) == set(cells[:3])):
                return cells
            if axes and not comment and _PROSE_WORDS.isdisjoint(cells):
                raise InputError(
                    f"the header has {len(cells)} words for {width} columns; "
                    "make each name one word"
                )
            matches_layout = separator == dialect.separator and len(cells) == width
            # A whitespace-delimited comment or three-word line may be a title. It counts as a
            # header only if it starts like those of `write_xyz`.
            is_title = separator is None and (comment or width == 3) and cells[0] not in ("x", "x1")
            if (
                matches_layout
                and not is_title
                and 2 * sum(map(bool, cells)) > width
                and fallback is None
            ):
                fallback = cells
    return fallback or []


def _select_data_rows(
    rows: ParsedRows, first_row: int, layout: RowLayout, section_counts: list[list[int]]
) -> ParsedRows:
    """Select the rows from `first_row` on, except count lines, repeated headers and summaries.

    `section_counts` accumulates a [declared, actual] pair of point counts for each count line.
    """
    is_count_line = (
        _find_count_lines(rows, first_row)
        if len(layout.numeric_columns) > 1
        else np.zeros(len(rows), bool)
    )
    is_data = ~is_count_line
    is_data[:first_row] = False
    if first_row and len(rows.words):
        is_data &= ~_find_repeated_headers(rows, first_row)
    for row in range(len(rows) - 1, first_row, -1):
        if not _is_summary_row(rows[row : row + 1]):
            break
        is_data[row] = False
    if is_count_line.any():
        count_rows = np.flatnonzero(is_count_line)
        actual_counts = np.add.reduceat(is_data, count_rows, dtype=np.int64)
        block_counts = (
            np.column_stack([rows.values[rows.starts[count_rows]], actual_counts])
            .astype(int)
            .tolist()
        )
        # In a later block, the first count line belongs to the prepended preamble, and the rows
        # after it continue the previous section.
        if section_counts:
            section_counts[-1][1] += block_counts.pop(0)[1]
        section_counts += block_counts
    return rows[first_row:] if is_data[first_row:].all() else rows[is_data]


def _find_count_lines(rows: ParsedRows, first_row: int) -> Mask:
    """Mark the rows that are a single integer, provided that one precedes `first_row`."""

    def is_single_integer(subset: ParsedRows) -> Mask:
        value = subset.values[subset.starts]
        second_cells = np.minimum(subset.starts + 1, len(subset.values) - 1)
        is_single = (subset.widths == 1) | (
            np.isnan(subset.values[second_cells]) & ~subset.is_word(second_cells)
        )
        is_single[is_single] = [
            np.isnan(subset.values[start + 1 : start + width]).all()
            for start, width in zip(subset.starts[is_single], subset.widths[is_single], strict=True)
        ]
        return is_single & (value >= 0) & (value < 2**53) & (value == np.rint(value))

    preamble_counts = np.flatnonzero(is_single_integer(rows[:first_row]))
    if not len(preamble_counts):
        return np.zeros(len(rows), bool)
    return is_single_integer(rows) & (np.arange(len(rows)) >= preamble_counts[-1])


def _find_repeated_headers(rows: ParsedRows, first_row: int) -> Mask:
    """Mark the rows whose cells are all words of the preamble, as in concatenated files."""
    preamble_words = set(rows.words[rows.word_cells < rows.starts[first_row]].tolist())
    repeated = rows.word_cells[np.fromiter(map(preamble_words.__contains__, rows.words), bool)]
    ends = np.searchsorted(repeated, rows.starts + rows.widths)
    return ends - np.searchsorted(repeated, rows.starts) == rows.widths


def _is_summary_row(row: ParsedRows) -> bool:
    """Return whether `row` starts with a spreadsheet label such as "Total" or "Mean"."""
    label = str(row.get_column(0)[0]) if row.is_word(row.starts).any() else ""
    return bool(_SUMMARY_LABEL.fullmatch(label))


def _count_columns(rows: ParsedRows, layout: RowLayout) -> int:
    """Return the largest row width. Rows may differ only by a note after their numbers."""
    min_width = max(layout.numeric_columns, default=layout.width - 1) + 1
    irregular = rows[rows.widths != layout.width]
    note_cells = np.minimum(irregular.starts + min_width, len(rows.values) - 1)
    has_no_extra_number = (irregular.widths == min_width) | np.isnan(rows.values[note_cells])
    is_valid = (
        (irregular.widths >= min_width)
        & has_no_extra_number
        & (irregular.widths <= layout.width + MAX_NOTE_CELL_COUNT)
    )
    irregular[~is_valid].require_widths(layout.width)
    return int(rows.widths.max())


def _cast_integral_column(column: Column) -> Column:
    """Cast integral floats to int64, so that they are written back without a decimal point."""
    if (
        column.dtype.kind != "f"
        or cast_if_lossless(column[:SAMPLE_LINE_COUNT], np.int64).dtype.kind == "f"
    ):
        return column
    # An integer cannot represent -0.0.
    return column if np.signbit(column[column == 0]).any() else cast_if_lossless(column, np.int64)


def _align_header(header: list[str], rows: ParsedRows, width: int) -> list[str]:
    """Give a name to an unnamed first column of row numbers ("index") or row names ("")."""
    if not header or not len(rows) or any("[]" in name for name in header):
        return header
    first_column = _cast_integral_column(rows.get_column(0))
    if width == len(header) + 1 and (is_row_counter(first_column) or not is_numeric(first_column)):
        header = ["", *header]  # R writes no header cell for its row names
    return ["index", *header[1:]] if not header[0] and is_row_counter(first_column) else header


def _infer_pts_header(rows: ParsedRows, width: int) -> list[str]:
    """Return the PTS names (x, y, z, intensity and optional colors) if `rows` fit them."""
    if (
        width not in (4, 7)
        or not len(rows)
        or is_row_counter(_cast_integral_column(rows.get_column(0)))
    ):
        return []
    channels = [rows.get_column(index) for index in range(4, width)]
    if not all(is_numeric(channel) and not (channel < 0).any() for channel in channels):
        return []
    return [*AXIS_COLUMNS, "intensity", *COLOR_COLUMNS][:width]


def _build_table(
    rows: ParsedRows, header: list[str], layout: RowLayout, extract_verbatim: VerbatimExtractor
) -> Table:
    # COLMAP ends each row with a variable-length list, marked "[]" in the header. It is dropped.
    if list_columns := [index for index, name in enumerate(header) if "[]" in name]:
        rows.require_widths(np.maximum(rows.widths, list_columns[0]))
    names = default_names = make_default_column_names(
        list_columns[0] if list_columns else _count_columns(rows, layout)
    )
    if header:
        names = [
            name or default
            for name, default in zip_longest(header[: len(default_names)], default_names)
        ]
        axes = [name.lower() for name in match_names(AXIS_NAMES, names)]
        if duplicates := [
            axis for axis in axes if [name.lower() for name in names].count(axis) > 1
        ]:
            raise InputError(f"two columns are named {duplicates[0]}; rename or remove one")
    columns, parse_errors, label_columns = {}, {}, set()
    for index, name in enumerate(deduplicate_names(names)):
        columns[name] = column = _cast_integral_column(rows.get_column(index))
        if not is_numeric(column):
            parse_errors[name] = rows.describe_column_error(index)
            words = column[:SAMPLE_LINE_COUNT].tolist()
            if 2 * sum(map(_has_numeric_prefix, words)) < len(words):
                label_columns.add(name)
        elif name in default_names and _is_empty_column(column):
            label_columns.add(name)
    verbatim_loaders = {
        name: partial(extract_verbatim, index, columns[name]) for index, name in enumerate(columns)
    }
    for name in reversed(list(columns)):  # drop the empty columns after trailing separators
        if name not in label_columns or not _is_empty_column(columns[name]):
            break
        del columns[name]
    return Table(
        columns,
        has_column_names=bool(header),
        parse_errors=parse_errors,
        label_columns=frozenset(label_columns),
        verbatim_loaders=verbatim_loaders,
    )


def _is_empty_column(column: Column) -> bool:
    return is_numeric(column) and bool(np.isnan(column[0]) and np.isnan(column).all())


def _has_numeric_prefix(word: str) -> bool:
    """Return whether `word` starts like a number and is not a date or a time."""
    is_date_or_time = re.match(r"\d+([-/:])\d+\1\d|\d\d?\.\d\d?\.\d{4}|\d+:\d\d", word)
    return bool(re.match(r"[(\[]*[-+−]?[.,]?\d", word)) and not is_date_or_time
