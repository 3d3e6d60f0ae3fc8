"""DTM fields as .npz archives of plain arrays, which `numpy.load` can also open."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dtmrecon.core.crs import format_crs, parse_crs
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Field, Grid
from dtmrecon.io.files import read_head, translate_parser_errors
from dtmrecon.runtime.memory import require_memory

# Increment this only together with a reader for the previous version.
FORMAT_VERSION = 1
# The scalar attributes of `Field` that a file stores.
FIELD_PARAMETER_TYPES = {"m0": float, "count": int, "eta": float, "q": float}


def read_npz(path: Path) -> Field:
    """Read a field that `write_npz` saved."""
    read_head(path)  # rejects an empty file and a Git LFS pointer
    with translate_parser_errors("field"):
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
        require_memory(byte_count, "this field", "compute it again at a lower --resolution")
        with np.load(path, allow_pickle=False) as arrays:
            if "format_version" not in arrays:
                raise InputError("the archive is not a saved field; create one with dtmrecon field")
            if (version := int(arrays["format_version"])) != FORMAT_VERSION:
                raise InputError(
                    f"the file has format version {version} and this dtmrecon reads version "
                    f"{FORMAT_VERSION}; upgrade dtmrecon or compute the field again"
                )
            values = np.ascontiguousarray(
                arrays["values"].astype(np.float64, casting="safe", copy=False)
            )
            grid = Grid(arrays["origin"], float(arrays["spacing"]), arrays["shape"])
            parameters = {name: cast(arrays[name]) for name, cast in FIELD_PARAMETER_TYPES.items()}
            crs = parse_crs(str(arrays.get("crs", "")))
        if values.shape != grid.shape or np.isnan(values.min()):
            raise ValueError("its values contain NaN or do not match the grid's shape")
        return Field(grid, values, **parameters, crs=crs)


def write_npz(field: Field, file: BinaryIO) -> None:
    """Write the values, grid, parameters and CRS of `field` as an uncompressed archive."""
    crs_entry: dict[str, Any] = {} if field.crs is None else {"crs": format_crs(field.crs)}
    np.savez(
        file,
        format_version=FORMAT_VERSION,
        values=field.values,
        origin=field.grid.origin,
        spacing=field.grid.spacing,
        shape=field.grid.shape,
        **crs_entry,
        **{name: cast(getattr(field, name)) for name, cast in FIELD_PARAMETER_TYPES.items()},
    )
