"""The possible up axes, and the rotation that maps each of them to +y."""

from __future__ import annotations

from typing import Literal, TypeAlias

from dtmrecon.core.errors import InputError

UpAxis: TypeAlias = Literal["x", "y", "z", "-x", "-y", "-z"]
MatrixRow: TypeAlias = tuple[int, int, int]

# Matrices for column vectors. Each is the rotation of smallest angle. That of -y is about x, which
# maps a camera frame (y down, z forward) to a viewer frame.
ROTATIONS_TO_Y_UP: dict[UpAxis, tuple[MatrixRow, MatrixRow, MatrixRow]] = {
    "x": ((0, -1, 0), (1, 0, 0), (0, 0, 1)),
    "y": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "z": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "-x": ((0, 1, 0), (-1, 0, 0), (0, 0, 1)),
    "-y": ((1, 0, 0), (0, -1, 0), (0, 0, -1)),
    "-z": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
}
UP_AXES = tuple(ROTATIONS_TO_Y_UP)


def parse_up_axis(name: object) -> UpAxis:
    """Match `name` to one of `UP_AXES`, ignoring letter case and a leading plus sign."""
    for axis in UP_AXES:
        if str(name).lower() in (axis, axis.rjust(2, "+")):
            return axis
    raise InputError(f"should be one of {', '.join(UP_AXES)}")
