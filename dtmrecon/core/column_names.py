"""Recognition of coordinate, normal and color columns by the names that programs give them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

# Alternative naming conventions, each with one regular expression per column.
NamingConventions: TypeAlias = Sequence[Sequence[str]]

_POSITION_AFFIX = "(?:pos|position|point|points|coord|coords|coordinate|cartesian|field|vertex)?"
_HEIGHT = "z|h|height|elev|elevation|alt|altitude|level|rl"

AXIS_NAMES: NamingConventions = (
    ("x", "y", "z"),
    [f"{_POSITION_AFFIX}{axis}{_POSITION_AFFIX}" for axis in "xyz"],
    ("points0", "points1", "points2"),
    ("x|e|east|easting|lon|long|lng|longitude", "y|n|north|northing|lat|latitude", _HEIGHT),
)
NORMAL_NAMES: NamingConventions = (
    [f"n{axis}|normals?{axis}|{axis}normal|normals{index}" for index, axis in enumerate("xyz")],
)
COLOR_NAMES: NamingConventions = (
    [f"(?:diffuse|colou?r)?{channel}" for channel in ("red", "green", "blue")],
    [f"(?:colou?r)?{channel}f?" for channel in "rgb"],
)
# A single array that holds all three channels.
PACKED_COLOR_NAMES = re.compile(r"rgba?|(?:vertex|point)?colou?rs?0?")
# Row indices and scalar attributes, which are never coordinates.
ATTRIBUTE_NAMES = re.compile(
    r"(?:point|row)?(?:id|index|no|number)|unnamed0|label|cluster|class|classification"
    r"|density|distance|dtm|weights?|intensity"
)
_UNIT_SUFFIX = re.compile(r"\s*[(\[].*|[ _/](?:[mckuµ]?m|ft|deg|metres|meters)$")


def normalize_name(name: str) -> str:
    """Lowercase `name` and strip its unit and punctuation: 'Pos. X [mm]' becomes 'posx'."""
    return re.sub(r"[\W_]", "", _UNIT_SUFFIX.sub("", name.strip().lower()))


def match_names(conventions: NamingConventions, names: Iterable[str]) -> list[str]:
    """Return one of `names` per pattern of the first convention that matches fully, or []."""
    # Sorted by length, so that 'x' is preferred to 'x (raw)'.
    keys = {name: normalize_name(name) for name in sorted(names, key=len)}
    for patterns in conventions:
        candidates = [[name for name in keys if re.fullmatch(p, keys[name])] for p in patterns]
        if all(candidates):
            return [matches[0] for matches in candidates]
    return []
