"""The load stage: from paths, arrays, clouds and meshes to the geometry that later steps take."""

from dtmrecon.commands.steps.loading.clouds import (
    load_and_count_cloud,
    load_cloud,
    stream_cloud,
)
from dtmrecon.commands.steps.loading.geometry import (
    load_field,
    load_geometry,
    load_mesh,
    sample_mesh_surface,
)
from dtmrecon.commands.steps.loading.sources import (
    ChunkStream,
    Source,
    WeightsOption,
    get_path_suffix,
    get_source_name,
    get_source_paths,
    is_field_source,
    is_path,
    normalize_sources,
)
from dtmrecon.commands.steps.loading.units import convert_to_shared_units, convert_to_uniform_units

__all__ = [
    "ChunkStream",
    "Source",
    "WeightsOption",
    "convert_to_shared_units",
    "convert_to_uniform_units",
    "get_path_suffix",
    "get_source_name",
    "get_source_paths",
    "is_field_source",
    "is_path",
    "load_and_count_cloud",
    "load_cloud",
    "load_field",
    "load_geometry",
    "load_mesh",
    "normalize_sources",
    "sample_mesh_surface",
    "stream_cloud",
]
