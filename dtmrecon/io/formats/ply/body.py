"""The body of a PLY file, in its ASCII and binary encodings.

Layout
------
The elements follow in the order of the header. Each has `count` records, and a record has one value
per property, in the order of declaration. The value of a list property is its length, followed by
that many items.

In the ASCII encoding, white space separates the numbers. A record is normally one line, but records
that span several lines, or lines that hold several records, are accepted too. In the binary
encodings, the values are packed without alignment.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from dtmrecon.core.errors import InputError
from dtmrecon.io.files import PADDING_CHARACTERS, FileBuffer
from dtmrecon.io.formats.ply.header import PlyElement, find_last_nonempty_element
from dtmrecon.io.tables.table import Column, RaggedArray, cast_if_lossless, concatenate_ranges
from dtmrecon.io.text.parsing import ParsedRows, parse_rows

# One entry per property of an element: a column for a scalar, and a ragged array for a list.
ElementValues: TypeAlias = list[Column | RaggedArray]
# For one property: the byte offset of its first item, and its item count, in each record.
PropertyLocations: TypeAlias = tuple[list[int], list[int]]


def read_ascii_body(
    data: FileBuffer, offset: int, elements: list[PlyElement], expect_end: bool
) -> list[ElementValues]:
    """Read the values of each of `elements`, starting at byte `offset`.

    With `expect_end`, any row after the last element is an error.
    """
    rows, element_values = parse_rows(data[:], byte_offset=offset), []
    for element in elements:
        values, rows = read_ascii_element(rows, element)
        element_values.append(values)
    if expect_end and len(rows):
        last_element = find_last_nonempty_element(elements)
        raise last_element.make_count_error(last_element.count + len(rows))
    return element_values


def read_ascii_element(rows: ParsedRows, element: PlyElement) -> tuple[ElementValues, ParsedRows]:
    """Read one element from the start of `rows`. Return its values and the remaining rows."""
    record_count = element.count if element.properties else 0
    records, remaining_rows = rows.split_at(record_count)
    try:
        if len(records) < record_count:
            raise element.make_count_error(len(records))
        return _convert_ascii_records(records, element), remaining_rows
    except InputError:
        # The lines may not correspond to the records. If regrouping fails, the first error stands.
        if not len(rows) or not (regrouped := _group_tokens_by_record(rows, element)):
            raise
        return _convert_ascii_records(regrouped[0], element), regrouped[1]


def read_binary_body(
    data: FileBuffer, offset: int, elements: list[PlyElement], expect_end: bool
) -> list[ElementValues]:
    """Read the values of each of `elements`, starting at byte `offset`.

    With `expect_end`, anything but padding after the last element is an error.
    """
    element_values = []
    for element in elements:
        fixed_size_result = _read_fixed_size_records(data, offset, element)
        values, offset = fixed_size_result or _read_variable_size_records(data, offset, element)
        element_values.append(values)
    if expect_end and data[offset:].strip(PADDING_CHARACTERS):
        last_element = find_last_nonempty_element(elements)
        raise InputError(
            f"{len(data) - offset} bytes follow the {last_element.count} {last_element.name} rows "
            "declared, so the header's counts or types are wrong; correct them or export it again"
        )
    return element_values


def _group_tokens_by_record(
    rows: ParsedRows, element: PlyElement
) -> tuple[ParsedRows, ParsedRows] | None:
    """Regroup the tokens of `rows` into one row per record, and return the remaining rows too.

    Return None unless the element ends at the end of a line, and either every record consists of
    complete lines or every line consists of complete records.
    """
    cell_indices = concatenate_ranges(rows.starts, rows.widths)
    # Both kinds of boundary are indices into the sequence of all tokens.
    line_boundaries = np.cumsum(np.append(0, rows.widths))
    property_count, tokens = len(element.properties), rows.values[cell_indices]
    if element.count * property_count > len(cell_indices):
        return None
    record_boundaries = property_count * np.arange(element.count + 1)
    has_lists = len(element.scalar_names) < property_count
    for record_index in range(element.count) if has_lists else ():
        position = record_boundaries[record_index]
        for prop in element.properties:
            length = tokens[position] if prop.length_dtype and position < len(cell_indices) else 0
            # An invalid length moves `position` past the last token, which fails the test below.
            position += 1 + int(length if 0 <= length < len(cell_indices) else len(cell_indices))
        record_boundaries[record_index + 1] = position
    used_boundaries = line_boundaries[line_boundaries <= record_boundaries[-1]]
    if used_boundaries[-1] != record_boundaries[-1] or not (
        np.isin(record_boundaries, used_boundaries).all()
        or np.isin(used_boundaries, record_boundaries).all()
    ):
        return None
    line_numbers = rows.line_numbers[
        np.searchsorted(line_boundaries, record_boundaries[:-1], side="right") - 1
    ]
    records = replace(
        rows,
        starts=cell_indices[record_boundaries[:-1]],
        widths=np.diff(record_boundaries),
        line_numbers=line_numbers,
    )
    return records, rows[len(used_boundaries) - 1 :]


def _convert_ascii_records(rows: ParsedRows, element: PlyElement) -> ElementValues:
    """Convert one row per record to the values of each property.

    Floating-point properties stay float64, since text often has more digits than float32 holds.
    Integer scalars get their declared type if it holds their values.
    """
    if all(prop.length_dtype is None for prop in element.properties):
        rows.require_widths(len(element.properties))
        values: ElementValues = [
            rows.get_numeric_column(index) for index in range(len(element.properties))
        ]
    else:
        values, token_offsets = [], np.zeros(len(rows), np.int64)
        for prop in element.properties:
            lengths = (
                np.ones(len(rows), np.int64)
                if prop.length_dtype is None
                else rows.get_counts(token_offsets)
            )
            token_offsets = token_offsets + (prop.length_dtype is not None)
            lists = rows.get_lists(token_offsets, lengths)
            values.append(lists.items if prop.length_dtype is None else lists)
            token_offsets = token_offsets + lengths
        rows.require_widths(token_offsets)
    return [
        value
        if isinstance(value, RaggedArray) or prop.dtype.kind == "f"
        else cast_if_lossless(value, prop.dtype)
        for prop, value in zip(element.properties, values, strict=True)
    ]


def _read_fixed_size_records(
    data: FileBuffer, offset: int, element: PlyElement
) -> tuple[ElementValues, int] | None:
    """Read an element through one structured view of `data`. Return its values and its end offset.

    This fast path assumes that every record has the list lengths of the first, as in a triangle
    mesh. Return None if that is not so.
    """
    if not element.properties:
        return [], offset
    has_lists = any(prop.length_dtype for prop in element.properties)
    locations, _ = _scan_records(data, offset, element, min(element.count, 1) if has_lists else 0)
    fields: list[Any] = []
    for index, (prop, (_, lengths)) in enumerate(zip(element.properties, locations, strict=True)):
        if prop.length_dtype:
            fields.append((f"size{index}", prop.length_dtype))
        fields.append((str(index), prop.dtype, (sum(lengths),) if prop.length_dtype else ()))
    record_dtype = np.dtype(fields)
    if (available_count := (len(data) - offset) // record_dtype.itemsize) < element.count:
        if has_lists:
            return None
        raise element.make_count_error(available_count)

    records = np.frombuffer(data, record_dtype, element.count, offset)
    values: ElementValues = []
    for index, prop in enumerate(element.properties):
        column = records[str(index)]
        if prop.length_dtype and (records[f"size{index}"] != column.shape[1]).any():
            return None
        values.append(RaggedArray.from_rows(column) if prop.length_dtype else column)
    return values, offset + records.nbytes


def _read_variable_size_records(
    data: FileBuffer, offset: int, element: PlyElement
) -> tuple[ElementValues, int]:
    """Read an element whose list lengths vary. Return its values and its end offset."""
    locations, end_offset = _scan_records(data, offset, element, element.count)
    values: ElementValues = []
    for prop, (starts, lengths) in zip(element.properties, locations, strict=True):
        item_size = prop.dtype.itemsize
        # With a stride of one byte, entry i of this view is the item that starts at byte i.
        items_by_offset = np.ndarray(
            max(len(data) - item_size + 1, 0), prop.dtype, data, strides=(1,)
        )
        lists = RaggedArray(
            items_by_offset[concatenate_ranges(np.array(starts), np.array(lengths), item_size)],
            np.array(lengths),
        )
        values.append(lists if prop.length_dtype else lists.items)
    return values, end_offset


def _scan_records(
    data: FileBuffer, offset: int, element: PlyElement, record_count: int
) -> tuple[list[PropertyLocations], int]:
    """Locate each property in the first `record_count` records, and return their end offset too."""
    locations: list[PropertyLocations] = [([], []) for _ in element.properties]
    layouts = [
        (prop.length_dtype.itemsize if prop.length_dtype else 0, prop.dtype.itemsize, *location)
        for prop, location in zip(element.properties, locations, strict=True)
    ]
    is_big_endian = any(
        prop.length_dtype and prop.length_dtype.str[0] == ">" for prop in element.properties
    )
    for record_index in range(record_count):
        for prefix_size, item_size, starts, lengths in layouts:
            length = (
                int.from_bytes(
                    data[offset : offset + prefix_size], "big" if is_big_endian else "little"
                )
                if prefix_size
                else 1
            )
            starts.append(offset + prefix_size)
            lengths.append(length)
            offset += prefix_size + length * item_size
        if offset > len(data):
            raise element.make_count_error(record_index)
    return locations, offset
