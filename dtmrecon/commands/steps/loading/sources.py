"""The types of input that commands accept, and how to tell them apart."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from dtmrecon.config.options import FilePath
from dtmrecon.core.geometry import Field, Mesh, PointCloud
from dtmrecon.core.interop import is_geometry_object
from dtmrecon.io.registry import FIELD_READERS

Source: TypeAlias = FilePath | ArrayLike | PointCloud | Mesh
# A cloud in chunks. Each call starts a new pass, which yields the same chunks.
ChunkStream: TypeAlias = Callable[[], Iterator[PointCloud]]
# The name of a property, the number of a column, or an array of shape (point_count,).
WeightsOption: TypeAlias = str | int | ArrayLike | None


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def is_field_source(source: Any) -> bool:
    """Check whether `source` is a `Field` or the path of a field file."""
    return isinstance(source, Field) or (
        is_path(source) and get_path_suffix(source) in FIELD_READERS
    )


def get_source_paths(*sources: Any) -> list[str]:
    """Return the paths of the `sources` that are files."""
    return [os.fspath(source) for source in sources if is_path(source)]


def get_path_suffix(path: FilePath) -> str:
    """Return the last suffix of `path` in lowercase, with its dot."""
    return Path(path).suffix.lower()


def get_source_name(source: Any) -> str:
    """Return the name by which messages refer to `source`."""
    return os.fspath(source) if is_path(source) else "the input"


def normalize_sources(sources: Any) -> list[Source]:
    """Convert one source or a sequence of them to a list. A nested list of numbers is one."""
    if isinstance(sources, list | tuple) and sources:
        first = sources[0]
        if is_path(first) or is_geometry_object(first) or getattr(first, "ndim", None) == 2:
            return list(sources)
    return [sources]
