"""The enumerated values that both the schema and the options declare."""

from typing import Literal, TypeAlias

OutlierKind: TypeAlias = Literal["uniform", "clumps"]
SurfaceKind: TypeAlias = Literal["auto", "closed", "open", "offset", "terrain", "top"]
