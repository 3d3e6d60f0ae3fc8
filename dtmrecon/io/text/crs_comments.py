"""Storage of a CRS in the header comments of PLY, OBJ and OFF, as lines that start with "crs"."""

from __future__ import annotations

import re
import textwrap
from typing import TYPE_CHECKING

from dtmrecon.core.crs import format_crs, parse_crs
from dtmrecon.io.files import HEAD_BYTES

if TYPE_CHECKING:
    from pyproj import CRS

# Some readers store a comment in a 256-byte buffer.
MAX_COMMENT_LENGTH = 200


def format_crs_comments(crs: CRS | None, marker: str) -> bytes:
    """Format `crs` as comment lines that start with `marker`, such as "#". None gives no lines."""
    text = "" if crs is None else format_crs(crs)
    lines = textwrap.wrap(text, MAX_COMMENT_LENGTH, break_long_words=False, break_on_hyphens=False)
    return "".join(f"{marker} crs {line}\n" for line in lines).encode()


def parse_crs_comments(text: bytes, marker: str) -> CRS | None:
    """Parse the CRS that `format_crs_comments` wrote within the first `HEAD_BYTES` of `text`."""
    lines = re.findall(rb"(?m)^%b crs:? ([^\r\n]*)" % marker.encode(), text[:HEAD_BYTES])
    return parse_crs(b" ".join(lines).decode(errors="replace"))
