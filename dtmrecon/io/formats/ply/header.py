"""The header of a PLY file.

Layout
------
The header is ASCII text:

    ply
    format ascii|binary_little_endian|binary_big_endian 1.0
    comment ...
    element <name> <count>
    property <type> <name>                         a scalar property of the preceding element
    property list <length type> <type> <name>      a list property of the preceding element
    end_header

The types are char, uchar, short, ushort, int, uint, float and double. Sized names such as int8 and
float32 are accepted too, including the nonstandard int64, uint64 and float16.

Keywords, types and element names are case-insensitive, and lines may end in LF, CRLF or CR. Lines
that start with any other keyword are ignored.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dtmrecon.core.errors import InputError
from dtmrecon.io.files import FileBuffer, make_count_mismatch_error

# The PLY name of each NumPy type code, and the inverse mapping with its aliases.
TYPE_NAMES = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}
TYPE_CODES = {name: code for code, name in TYPE_NAMES.items()} | {
    np.dtype(code).name: code for code in (*TYPE_NAMES, "i8", "u8", "f2")
}
BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class PlyProperty(NamedTuple):
    """A property declaration."""

    name: str
    dtype: np.dtype[Any]  # of the scalar, or of each item of the list
    length_dtype: np.dtype[Any] | None = None  # of a list's length prefix; None for a scalar


@dataclass
class PlyElement:
    """An element declaration: `count` records, each with a value for every property."""

    name: str
    count: int
    properties: list[PlyProperty] = field(default_factory=list)

    @property
    def scalar_names(self) -> list[str]:
        """The names of the properties that are not lists."""
        return [prop.name for prop in self.properties if prop.length_dtype is None]

    def make_count_error(self, actual_count: int) -> InputError:
        """Make the error for a body that has `actual_count` records instead of `count`."""
        noun = {"vertex": "vertices", "face": "faces"}.get(self.name, f"{self.name} rows")
        return make_count_mismatch_error(self.count, actual_count, noun)


def parse_ply_header(data: FileBuffer) -> tuple[str, list[PlyElement], int]:
    """Parse the header at the start of `data`.

    Returns
    -------
    encoding : the name on the format line, a key of `BYTE_ORDERS`
    elements : in the order of the file, with lower-case names
    body_offset : the byte offset of the first record
    """
    magic = re.match(rb"(?i)(?:\xef\xbb\xbf)?\s*ply[ \t]*(\r\n|\r|\n)", data[:64])
    if not magic:
        raise InputError("not a PLY file: the first line is not 'ply'; check its suffix")
    # If the header's lines end in CR alone, an LF after end_header is the first byte of the body.
    line_ending = rb"\r" if magic[1] == b"\r" else rb"\r?\n"
    terminator = re.search(rb"(?i)[\r\n][ \t]*end_header[ \t]*(?:%b|\Z)" % line_ending, data)
    if not terminator:
        raise InputError("truncated: the header has no end_header; copy or export it again")

    encoding, elements = "", []
    for line_number, line in enumerate(data[: terminator.start()].splitlines(), 1):
        tokens = line.decode(errors="replace").split()
        try:
            match [token.lower() for token in tokens]:
                case ["format", name, *_] if name in BYTE_ORDERS:
                    encoding = name
                case ["element", name, count] if count.isdecimal():
                    elements.append(PlyElement(name, int(count)))
                case ["property", "list", length_type, item_type, _, *_] if (
                    TYPE_CODES[length_type][0] != "f"
                ):
                    dtypes = [_make_dtype(name, encoding) for name in (item_type, length_type)]
                    elements[-1].properties.append(PlyProperty(" ".join(tokens[4:]), *dtypes))
                case ["property", item_type, _, *_]:
                    scalar = PlyProperty(" ".join(tokens[2:]), _make_dtype(item_type, encoding))
                    elements[-1].properties.append(scalar)
                case ["format" | "element" | "property", *_]:
                    raise ValueError
        except (LookupError, ValueError):
            raise InputError(
                f"line {line_number} of the header, {' '.join(tokens)[:60]!r}, is invalid or out "
                "of order; correct it or export the file again"
            ) from None
    return encoding, elements, terminator.end()


def find_element(elements: list[PlyElement], name: str) -> PlyElement | None:
    """Return the first element with this name, or None."""
    return next((element for element in elements if element.name == name), None)


def find_last_nonempty_element(elements: list[PlyElement]) -> PlyElement:
    """Return the last element that has records, or the first element if none has."""
    return next((element for element in reversed(elements) if element.count), elements[0])


def _make_dtype(type_name: str, encoding: str) -> np.dtype[Any]:
    return np.dtype(BYTE_ORDERS[encoding] + TYPE_CODES[type_name])
