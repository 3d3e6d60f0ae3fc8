"""File input and output; no other package reads or writes geometry files.

`registry` lists the formats and their capabilities, and `formats/` implements them. A reader
returns tables of named columns, which `tables/` converts to clouds, whole or in chunks. Every
output is written atomically, through `open_atomic_output`.
"""

from dtmrecon.io.external_objects import convert_external_object
from dtmrecon.io.files import open_atomic_output, read_text, strip_compression_suffix
from dtmrecon.io.formats.image import read_image
from dtmrecon.io.formats.las.reader import has_high_noise_class, is_las_header
from dtmrecon.io.geographic import reject_geographic_coordinates
from dtmrecon.io.reading import (
    ChunkedCloudReader,
    estimate_point_count,
    read_field,
    read_geometry,
    read_heights,
    read_mesh,
    read_points,
)
from dtmrecon.io.registry import (
    CLOUD_SUFFIXES,
    HEIGHT_SUFFIXES,
    IMAGE_SUFFIXES,
    MESH_SUFFIXES,
    OUTPUT_SUFFIXES,
    TEXTURED_SUFFIXES,
)
from dtmrecon.io.writing import (
    check_mesh_precision,
    check_output,
    get_sidecar_paths,
    list_omitted_mesh_attributes,
    write_field,
    write_heights,
    write_image,
    write_mesh,
    write_point_chunks,
    write_points,
    write_table,
)

__all__ = [
    "CLOUD_SUFFIXES",
    "HEIGHT_SUFFIXES",
    "IMAGE_SUFFIXES",
    "MESH_SUFFIXES",
    "OUTPUT_SUFFIXES",
    "TEXTURED_SUFFIXES",
    "ChunkedCloudReader",
    "check_mesh_precision",
    "check_output",
    "convert_external_object",
    "estimate_point_count",
    "get_sidecar_paths",
    "has_high_noise_class",
    "is_las_header",
    "list_omitted_mesh_attributes",
    "open_atomic_output",
    "read_field",
    "read_geometry",
    "read_heights",
    "read_image",
    "read_mesh",
    "read_points",
    "read_text",
    "reject_geographic_coordinates",
    "strip_compression_suffix",
    "write_field",
    "write_heights",
    "write_image",
    "write_mesh",
    "write_point_chunks",
    "write_points",
    "write_table",
]
