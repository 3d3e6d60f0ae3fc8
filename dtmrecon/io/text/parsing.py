"""A vectorized tokenizer and number parser, shared by all text formats.

Text is processed in blocks of whole lines. In each block, comments are stripped, cell boundaries
are found with array operations, and all plain decimals are parsed in one call. The remaining
cells (missing-value markers, Fortran exponents, text) are parsed once per distinct token.

A cell is one delimited field. A word is a cell that holds text rather than a number; an integer
that float64 would round counts as a word too, so that it keeps its digits.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices
from dtmrecon.core.errors import InputError
from dtmrecon.io.files import iter_text_blocks
from dtmrecon.io.tables.table import (
    TEXT_DTYPE,
    Column,
    RaggedArray,
    concatenate_ranges,
    convert_to_text,
    is_numeric,
)
from dtmrecon.runtime.parallel import track_progress

# Small enough that a block's temporary arrays stay in cache.
BLOCK_BYTES = 1 << 18
# Shorter text is parsed too quickly to need a progress bar.
MIN_PROGRESS_BYTES = 8 << 20

NEWLINE, SPACE, QUOTE, COMMA, PLUS, MINUS, ZERO = b'\n ",+-0'
# A `bytes.translate` table: 1 for each byte that cannot occur in a plain decimal or around it.
_NON_NUMERIC_TABLE = bytes(code not in b"0123456789+-.eE \t\n" for code in range(256))
_FULL_LINE_COMMENT = rb"^[ \t]*(?:#(?!N/A|[A-Z/0]+!)|//|%).*"
_TRAILING_COMMENT = rb"|[ \t](?:#(?!N/A)|//).*"
# The missing-value markers of spreadsheets, R, databases and the Windows C runtimes.
_MISSING_VALUE = re.compile(
    r"n/?a|#n/a|#(?:num|value|div/0)!|null|none|[-+]?(?:nan\(\w*\)|1[.,]#(?:[qs]nan|in[df])0*)",
    re.IGNORECASE,
)
_LONG_INTEGER = re.compile(r"[-+]?[0-9]{16,40}")
_GROUPED_DIGITS = re.compile(r"[-+−]?\d[\d.,'’\s]*")
_SWAP_COMMA_AND_POINT = bytes.maketrans(b",.", b".,")


class TextDialect(NamedTuple):
    """The cell separator and the decimal mark of a text file."""

    separator: bytes | None = None  # None: any run of whitespace
    decimal_comma: bool = False


@dataclass(frozen=True, eq=False)
class ParsedRows:
    """The non-empty lines of a text, as a ragged array of cells.

    A cell is identified by its index in `values`. Indexing selects rows and shares the cells.

    Attributes
    ----------
    values : shape (cell_count,); NaN for an empty cell or a word
    word_cells : shape (word_count,), the ascending indices of the cells that are words
    words : shape (word_count,), their text as `str` objects
    starts : shape (row_count,), the index of each row's first cell
    widths : shape (row_count,), the number of cells in each row
    line_numbers : shape (row_count,), each row's 1-based line in the file
    """

    values: Floats
    word_cells: Indices
    words: Column
    starts: Indices
    widths: Indices
    line_numbers: Indices

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | Column) -> ParsedRows:
        return replace(
            self,
            starts=self.starts[rows],
            widths=self.widths[rows],
            line_numbers=self.line_numbers[rows],
        )

    def split_at(self, count: int) -> tuple[ParsedRows, ParsedRows]:
        """Return the first `count` rows, and the remaining rows."""
        return self[:count], self[count:]

    def is_word(self, cells: Indices) -> Column:
        """Return the mask of the `cells` that are words."""
        if not len(self.word_cells):
            return np.zeros(cells.shape, bool)
        return self.word_cells.take(np.searchsorted(self.word_cells, cells), mode="clip") == cells

    def get_words(self, cells: Indices) -> Column:
        """Return the text of `cells`, which must be words."""
        return self.words[np.searchsorted(self.word_cells, cells)]

    def get_column(self, index: int) -> Column:
        """Return cell `index` of each row, as numbers if possible and as text otherwise.

        A row that is too short gives NaN or "".
        """
        cells, is_present = self.starts + index, self.widths > index
        values = self.values.take(cells, mode="clip")
        values[~is_present] = np.nan
        if not np.isnan(values).any() or not (is_word := is_present & self.is_word(cells)).any():
            return values
        text = np.empty(len(values), object)
        text[is_word] = self.get_words(cells[is_word])
        text[~is_word] = convert_to_text(values[~is_word])
        return _try_parse_long_integers(text.astype(TEXT_DTYPE))

    def get_numeric_column(self, index: int) -> Column:
        """Return cell `index` of each row, raising an `InputError` if the column is text."""
        if not is_numeric(column := self.get_column(index)):
            raise InputError(self.describe_column_error(index))
        return column

    def get_numbers(self, cells: Indices) -> Floats:
        """Return the values of `cells`, raising an `InputError` if one is a word."""
        if len(self.words) and (is_word := self.is_word(cells)).any():
            raise InputError(self._describe_cell_error(cells[is_word.argmax()]))
        return self.values[cells]

    def get_leading_numbers(self, count: int) -> Floats:
        """Return the first `count` numbers of each row, shape (row_count, count)."""
        self.require_widths(np.maximum(self.widths, count))
        cells = self.starts[:, None] + np.arange(count)
        return self.get_numbers(cells.reshape(-1)).reshape(-1, count)

    def get_lists(self, offsets: Indices | int, sizes: Indices) -> RaggedArray:
        """Return `sizes[i]` numbers from each row i, starting at its cell `offsets[i]`."""
        self.require_widths(np.maximum(self.widths, offsets + sizes))
        return RaggedArray(
            self.get_numbers(concatenate_ranges(self.starts + offsets, sizes)), sizes
        )

    def get_counts(self, offsets: Indices | int) -> Indices:
        """Return cell `offsets[i]` of each row i, which must be a valid list length."""
        values = self.get_lists(offsets, np.ones(len(self), np.int64)).items
        if (is_invalid := ~((values >= 0) & (values < 2**31) & (values == np.rint(values)))).any():
            row = is_invalid.argmax()
            raise InputError(
                f"line {self.line_numbers[row]}: {values[row]:g} is not a count; correct it"
            )
        return values.astype(np.int64)

    def require_widths(self, expected: Indices | int) -> None:
        """Raise an `InputError` for the first row whose cell count differs from `expected`."""
        if (is_mismatch := self.widths != expected).any():
            row = is_mismatch.argmax()
            width, expected_width = self.widths[row], np.broadcast_to(expected, len(self))[row]
            raise InputError(
                f"line {self.line_numbers[row]} has {width} value{'s' * int(width != 1)} instead "
                f"of {expected_width}; correct or remove it, or copy the file again if it is "
                "incomplete"
            )

    def describe_column_error(self, index: int) -> str:
        """Return the error message for the first word in column `index`."""
        cells = (self.starts + index)[self.widths > index]
        return self._describe_cell_error(cells[self.is_word(cells).argmax()])

    def _describe_cell_error(self, cell: int) -> str:
        line_number = self.line_numbers[np.searchsorted(self.starts, cell, side="right") - 1]
        (word,) = self.get_words(np.array([cell]))
        hint = (
            "save the numbers with one kind of decimal mark and no thousands separator"
            if is_number_like(word)
            else "correct or remove the line"
        )
        return f"line {line_number}: {word[:40]!r} is not a number; {hint}"


class RowReader:
    """A sequential reader of the rows of a whitespace-delimited file.

    Parameters
    ----------
    path : the text file
    read_all : whether to parse the whole file at once, instead of one block at a time
    skip_lines : the number of header lines before the first row
    """

    def __init__(self, path: Path, *, read_all: bool, skip_lines: int = 0) -> None:
        self._blocks = iter_text_blocks(
            path, None if read_all else BLOCK_BYTES, skip_lines=skip_lines
        )
        self._line_offset, self._buffer = skip_lines, parse_rows(b"")

    def read_rows(self, count: int) -> ParsedRows:
        """Return the next `count` rows, or fewer at the end of the file."""
        segments = []
        while len(self._buffer) < count and (block := next(self._blocks, None)) is not None:
            segments.append(self._buffer)
            count -= len(self._buffer)
            self._buffer = parse_rows(block, line_offset=self._line_offset)
            self._line_offset += block.count(b"\n")
        last, self._buffer = self._buffer.split_at(count)
        return _concatenate_rows(
            [_trim_unused_cells(segment) for segment in (*segments, last) if len(segment)] or [last]
        )

    def push_back(self, rows: ParsedRows) -> None:
        """Return consecutive `rows` to the reader, so that they are read next."""
        self._buffer = _concatenate_rows(
            [_trim_unused_cells(rows), _trim_unused_cells(self._buffer)]
        )


def is_long_integer(word: str) -> bool:
    """Return whether `word` is an integer that float64 may round, such as a timestamp."""
    return bool(_LONG_INTEGER.fullmatch(word)) and abs(int(word)) >= 2**53


def is_number_like(word: str) -> bool:
    """Return whether `word` may be a number with digit grouping or another decimal mark."""
    return bool(_GROUPED_DIGITS.fullmatch(word))


def parse_rows(
    text: bytes, dialect: TextDialect | None = None, *, byte_offset: int = 0, line_offset: int = 0
) -> ParsedRows:
    """Split `text` into rows and cells, and parse the numbers.

    Parameters
    ----------
    text : UTF-8 with LF line endings
    dialect : by default, whitespace separates cells and each block's decimal mark is detected
    byte_offset : the position in `text` at which parsing starts
    line_offset : the number of lines that precede `text` in its file
    """
    blocks, segments = list(_iter_block_slices(text, byte_offset)), []
    line_offset += text.count(b"\n", 0, byte_offset)
    label = "reading" * (len(text) >= MIN_PROGRESS_BYTES)
    for block in track_progress(blocks, len(blocks), label):
        rows, line_offset = _parse_block(text[block], dialect, line_offset)
        segments.append(rows)
    return _concatenate_rows(segments)


def extract_verbatim_column(
    text: bytes, dialect: TextDialect, rows: ParsedRows, index: int, column: Column
) -> Column:
    """Return column `index` as it is written, so that "007" and "NA" are preserved.

    Parameters
    ----------
    text, dialect : the arguments from which `rows` was parsed
    rows : the rows to extract
    index : the column's position
    column : its parsed values; if they are text, they are updated in place
    """
    cells = rows.starts + index
    needs_text = rows.widths > index
    if column.dtype == TEXT_DTYPE:
        needs_text &= ~rows.is_word(cells)
    else:
        column = np.zeros(len(rows), TEXT_DTYPE)
    cells, decode_cell = cells[needs_text], cache(_decode_cell)
    words: list[str] = []
    for block_slice in _iter_block_slices(text) if len(cells) else ():
        block = _strip_comments(text[block_slice], dialect.separator)
        starts, ends, _ = _find_cells(block, dialect.separator)
        block_cells, cells = np.split(cells, [np.searchsorted(cells, len(starts))])
        words += map(decode_cell, _extract_tokens(block, starts[block_cells], ends[block_cells]))
        cells = cells - len(starts)
    column[needs_text] = words
    return column


def extract_statements(text: bytes, keyword: bytes) -> bytes:
    """Keep the arguments of the lines that start with `keyword`.

    All other lines become empty, which preserves the line numbers.
    """
    pattern = rb"(?m)^(?:[ \t]*+%b[ \t](.*+)|.*+)" % keyword
    return b"\n".join(re.findall(pattern, text))


def split_line(line: bytes, separator: bytes | None) -> list[str]:
    """Split one line into unquoted cells. A `separator` of None means whitespace."""
    line += b"\n"
    starts, ends, _ = _find_cells(line, separator)
    return list(map(_decode_cell, _extract_tokens(line, starts, ends)))


def _iter_block_slices(text: bytes, start: int = 0) -> Iterator[slice]:
    """Yield slices of about `BLOCK_BYTES` that end at line boundaries."""
    while end := text.find(b"\n", start + BLOCK_BYTES) + 1:
        yield slice(start, end)
        start = end
    yield slice(start, len(text))


def _trim_unused_cells(rows: ParsedRows) -> ParsedRows:
    """Drop the cells before and after a range of consecutive rows."""
    start, end = (rows.starts[0], rows.starts[-1] + rows.widths[-1]) if len(rows) else (0, 0)
    word_range = slice(*np.searchsorted(rows.word_cells, [start, end]))
    word_fields = rows.word_cells[word_range] - start, rows.words[word_range]
    return ParsedRows(
        rows.values[start:end], *word_fields, rows.starts - start, rows.widths, rows.line_numbers
    )


def _concatenate_rows(segments: list[ParsedRows]) -> ParsedRows:
    if len(segments) == 1:
        return segments[0]
    cell_offsets = np.cumsum([0] + [len(segment.values) for segment in segments])
    shifted_fields = [
        (
            rows.values,
            rows.word_cells + offset,
            rows.words,
            rows.starts + offset,
            rows.widths,
            rows.line_numbers,
        )
        for rows, offset in zip(segments, cell_offsets, strict=False)
    ]
    return ParsedRows(*map(np.concatenate, zip(*shifted_fields, strict=True)))


def _parse_block(
    block: bytes, dialect: TextDialect | None, line_offset: int
) -> tuple[ParsedRows, int]:
    """Parse a block of whole lines. Return its rows and the next block's `line_offset`."""
    separator = dialect.separator if dialect else None
    block = _strip_comments(block, separator)
    starts, ends, line_ends = _find_cells(block, separator)
    decimal_comma = (
        dialect.decimal_comma if dialect else b"," in block and _has_decimal_commas(block)
    )
    values = _parse_plain_decimals(
        block.translate(_SWAP_COMMA_AND_POINT) if decimal_comma else block, starts, ends
    )

    special_cells = np.flatnonzero(~(np.abs(values) < 2**53))
    # Much of an organized scan is "nan", which already has its value. The other special cells
    # are mostly a few repeated labels, so each distinct token is parsed once.
    prefixes = np.ndarray(len(block), "S3", block + b"  ", strides=1)[starts[special_cells]]
    special_cells = special_cells[
        (prefixes != b"nan") | (ends[special_cells] != starts[special_cells] + 3)
    ]
    tokens = _extract_tokens(block, starts[special_cells], ends[special_cells])
    index_by_token = {token: index for index, token in enumerate(set(tokens))}
    token_indices = np.fromiter(map(index_by_token.get, tokens), np.int64, len(tokens))
    parsed = [_parse_special_cell(token, decimal_comma) for token in index_by_token]
    values[special_cells] = np.array(
        [value if isinstance(value, float) else np.nan for value in parsed]
    )[token_indices]
    is_empty = np.array([value == "" for value in parsed], bool)[token_indices]
    is_word = (
        np.array([isinstance(value, str) for value in parsed], bool)[token_indices] & ~is_empty
    )
    words = np.array(parsed, object)[token_indices[is_word]]

    widths = np.diff(line_ends, prepend=0)
    # Drop lines whose cells are all empty: spreadsheets save an empty row as its separators.
    line_indices = np.flatnonzero(
        np.diff(np.searchsorted(special_cells[is_empty], line_ends), prepend=0) < widths
    )
    row_starts = (line_ends - widths)[line_indices]
    rows = ParsedRows(
        values,
        special_cells[is_word],
        words,
        row_starts,
        widths[line_indices],
        line_offset + line_indices + 1,
    )
    return rows, line_offset + len(line_ends)


def _has_decimal_commas(block: bytes) -> bool:
    return len(re.findall(rb",(?<=\d,)\d", block)) > block.count(b".")


def _make_quoted_cell_pattern(separator: bytes | None) -> bytes:
    """Return a regular expression that matches a whole cell in double quotes."""
    delimiters = re.escape(separator or b"\t") + rb" \n"
    return rb'(?<![^%b])"[^"]*+(?:""[^"]*+)*"(?![^%b])' % (delimiters, delimiters)


def _strip_comments(block: bytes, separator: bytes | None) -> bytes:
    """Remove the comments outside quoted cells, and ensure a final line feed."""
    if b"\0" in block:
        raise InputError("expected text but found binary data; check the file's suffix and format")
    if b"#" in block or b"/" in block or b"%" in block:
        comment = _FULL_LINE_COMMENT + _TRAILING_COMMENT * (separator is None)
        block = re.sub(
            rb"(?m)(%b)|%b" % (_make_quoted_cell_pattern(separator), comment), rb"\1", block
        )
    return block if block.endswith(b"\n") else block + b"\n"


def _find_cells(block: bytes, separator: bytes | None) -> tuple[Indices, Indices, Indices]:
    """Locate the cells of a block that ends in a line feed.

    Returns
    -------
    starts, ends : shape (cell_count,), the byte offsets of each cell and of its delimiter
    line_ends : shape (line_count,), the cumulative cell count at the end of each line
    """
    if b'"' in block:  # mask the separators inside quoted cells
        block = re.sub(
            _make_quoted_cell_pattern(separator), lambda cell: b'"' * len(cell[0]), block
        )
    codes = np.frombuffer(block, np.uint8)
    is_delimiter = (codes == separator[0]) | (codes == NEWLINE) if separator else codes <= SPACE
    ends = np.flatnonzero(is_delimiter)
    starts = np.concatenate([[0], ends[:-1] + 1])
    line_ends = np.flatnonzero(codes.take(ends) == NEWLINE) + 1
    if separator or (is_nonempty := starts < ends).all():
        return starts, ends, line_ends
    cells = np.flatnonzero(is_nonempty)
    return starts.take(cells), ends.take(cells), np.searchsorted(cells, line_ends)


def _extract_tokens(block: bytes, starts: Indices, ends: Indices) -> list[bytes]:
    """Return `block[start:end]` for each cell, without a Python loop."""
    sizes = ends + 1 - starts
    codes = np.frombuffer(block, np.uint8).take(concatenate_ranges(starts, sizes))
    codes[np.cumsum(sizes) - 1] = 0
    return codes.tobytes().split(b"\0")[:-1]


def _parse_plain_decimals(block: bytes, starts: Indices, ends: Indices) -> Floats:
    """Parse the cells that are plain decimals by rewriting them as a JSON list; others are NaN."""
    codes = np.frombuffer(block, np.uint8)[: ends.max(initial=-1) + 1].copy()
    first_codes, is_plain = codes.take(starts), starts < ends
    plus_offsets = starts[first_codes == PLUS]
    codes[plus_offsets[codes[plus_offsets + 1] >= ZERO]] = SPACE  # JSON forbids a leading plus
    if b'"' in block:
        is_quoted = (codes[starts] == QUOTE) & (codes[ends - 1] == QUOTE) & (ends - starts > 2)
        codes[starts[is_quoted]] = codes[ends[is_quoted] - 1] = SPACE
    codes[ends] = SPACE
    non_numeric = np.flatnonzero(np.frombuffer(codes.tobytes().translate(_NON_NUMERIC_TABLE), bool))
    is_plain[np.searchsorted(ends, non_numeric)] = False
    codes[ends] = COMMA
    if not is_plain.all():
        codes = codes[np.repeat(is_plain, np.diff(ends, prepend=-1))]
    values = np.full(len(starts), np.nan)
    # The appended 0 completes the list after its trailing comma.
    values[is_plain] = _parse_number_list(codes.tobytes() + b"0")[:-1]
    values[(first_codes == MINUS) & (values == 0)] = -0.0  # JSON parses -0 as the integer 0
    return values


def _parse_number_list(text: bytes) -> Floats:
    """Parse comma-separated numbers with the fastest parser that accepts them all."""
    import orjson

    with suppress(ValueError):
        numbers = orjson.loads(b"[%b]" % text)  # twice as fast as NumPy on 17-digit numbers
        return np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers))  # faster than np.array
    with suppress(ValueError):  # JSON forbids .5, 5. and 007
        return np.loadtxt([text.replace(b"\n", b" ")], delimiter=",", ndmin=1)
    return np.array(list(map(_parse_float_or_nan, text.split(b","))))


def _parse_float_or_nan(cell: bytes) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _parse_special_cell(cell: bytes, decimal_comma: bool) -> float | str:
    """Return a cell's number, NaN for a missing-value marker, or otherwise its text."""
    word = _decode_cell(cell)
    if _MISSING_VALUE.fullmatch(word):
        return math.nan
    if "_" in word or is_long_integer(word):  # float() would accept 1_0, and round the integer
        return word
    # Accept Fortran's exponent letter D and the Unicode minus sign.
    number = re.sub(r"(?<=[.,\d])[Dd](?=[-+])", "e", word.replace("−", "-")).encode()
    try:
        return float(number.translate(_SWAP_COMMA_AND_POINT) if decimal_comma else number)
    except ValueError:
        return word


def _decode_cell(cell: bytes) -> str:
    """Decode a cell, removing padding, quotes and the formula escape of `quote_csv_cell`."""
    word = cell.decode(errors="replace").strip().strip("\x1a\ufeff")
    if len(word) > 1 and word[0] == word[-1] == '"':
        word = word[1:-1].replace('""', '"').strip()
    return word[1:] if re.match(r"'[-+=@]", word) else word


def _try_parse_long_integers(text: Column) -> Column:
    """Convert a text column to 64-bit integers if all cells fit; otherwise return it unchanged."""
    if all(word.lstrip("+-").isdecimal() for word in text):
        for dtype in np.int64, np.uint64:
            with suppress(ValueError, OverflowError):
                return text.astype(dtype)
    return text
