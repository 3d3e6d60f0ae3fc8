"""VTK image data, for ParaView: an XML header, then raw float64 values with x varying fastest."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np

from dtmrecon.core.crs import get_axis_scales
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Field
from dtmrecon.io.formats.npz import FIELD_PARAMETER_TYPES, FORMAT_VERSION

HEADER_TEMPLATE = """\
<?xml version="1.0"?>
<VTKFile type="ImageData" version="1.0" byte_order="LittleEndian" header_type="UInt64">
  <ImageData WholeExtent="{extent}" Origin="{origin}" Spacing="{spacing}">
    <FieldData>
{parameters}
    </FieldData>
    <Piece Extent="{extent}">
      <PointData Scalars="dtm">
        <DataArray type="Float64" Name="dtm" format="appended" offset="0"/>
      </PointData>
    </Piece>
  </ImageData>
  <AppendedData encoding="raw">
_"""
PARAMETER_TEMPLATE = (
    '      <DataArray type="Float64" Name="{}" NumberOfTuples="1" format="ascii">{}</DataArray>'
)
FOOTER = b"\n  </AppendedData>\n</VTKFile>\n"
# The z layers that are transposed at a time. In C order, a cache line spans 8 of them.
SLAB_LAYER_COUNT = 8


def write_vti(field: Field, file: BinaryIO) -> None:
    """Write a field of up to three dimensions, with each axis in the units of its CRS."""
    grid = field.grid
    if (missing_axis_count := 3 - len(grid.shape)) < 0:
        raise InputError(f"VTK images have at most 3 axes, not {len(grid.shape)}; write .npz")
    values = field.values.reshape(grid.shape + (1,) * missing_axis_count)
    parameters = {name: getattr(field, name) for name in FIELD_PARAMETER_TYPES}
    parameters["format_version"] = FORMAT_VERSION
    axis_scales = get_axis_scales(field.crs)
    header = HEADER_TEMPLATE.format(
        extent=" ".join(f"0 {node_count - 1}" for node_count in values.shape),
        origin=" ".join(map(str, (grid.origin + (0.0,) * missing_axis_count) / axis_scales)),
        spacing=" ".join(map(str, grid.spacing / axis_scales)),
        parameters="\n".join(PARAMETER_TEMPLATE.format(*item) for item in parameters.items()),
    )
    file.write(header.encode() + (8 * values.size).to_bytes(8, "little"))
    for layer in range(0, values.shape[2], SLAB_LAYER_COUNT):
        slab = np.ascontiguousarray(values[:, :, layer : layer + SLAB_LAYER_COUNT], "<f8")
        file.write(slab.tobytes(order="F"))
    file.write(FOOTER)
