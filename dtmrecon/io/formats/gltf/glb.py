"""GLB, the binary container of glTF 2.0.

Layout
------
All integers are little-endian uint32, and each chunk is padded to a multiple of 4 bytes:

    header        magic "glTF", version 2, length of the file
    JSON chunk    chunkLength, chunkType "JSON", the document, padded with spaces
    BIN chunk     chunkLength, chunkType "BIN\\0", the only buffer, padded with zeros

glTF is Y-up and in meters, and POSITION is float32. The writer emits one node with one indexed
triangle primitive. The node's rotation takes the mesh's up axis to +Y. If float32 would lose
precision, positions are relative to a point near the mesh, which is the node's translation.

`asset.extras` may hold `crs` and `up`. With them, the reader restores the mesh's original axes and
units.
"""

from __future__ import annotations

import io
import json
import logging
import struct
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from dtmrecon.core import crs
from dtmrecon.core.arrays import normalize_rows
from dtmrecon.core.axes import ROTATIONS_TO_Y_UP, UpAxis
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh, Texture
from dtmrecon.io.colors import SRGB_TO_LINEAR, WHITE_LEVEL_16_BIT
from dtmrecon.io.files import (
    FileBuffer,
    make_count_mismatch_error,
    read_buffer,
    translate_parser_errors,
)
from dtmrecon.io.formats.gltf.base_color import CLAMP_TO_EDGE, GENERATOR_NAME, bake_base_colors
from dtmrecon.io.formats.gltf.document import (
    SOURCE_VERTEX_ATTRIBUTE,
    GltfDocument,
    get_component_type,
)
from dtmrecon.io.formats.image import encode_png
from dtmrecon.io.precision import (
    compute_robust_bounds,
    compute_rounded_center,
    is_float32_lossy,
    require_float32_triangles,
)
from dtmrecon.io.tables.table import (
    AXIS_COLUMNS,
    COLOR_COLUMNS,
    NORMAL_COLUMNS,
    Column,
    RaggedArray,
    Table,
    compute_column_bounds,
    concatenate_tables,
    iter_row_blocks,
    label_array_columns,
)

logger = logging.getLogger(__name__)

FILE_HEADER = struct.Struct("<4sII")  # magic, version, length
CHUNK_HEADER = struct.Struct("<I4s")  # chunkLength, chunkType
ARRAY_BUFFER, ELEMENT_ARRAY_BUFFER = 34962, 34963  # values of bufferView.target
COMPRESSION_EXTENSIONS = {
    "KHR_draco_mesh_compression",
    "EXT_meshopt_compression",
    "KHR_mesh_quantization",
}
# glTF's default material is metallic, and culls the back faces of an open surface.
OUTPUT_MATERIAL = {"pbrMetallicRoughness": {"metallicFactor": 0.0}, "doubleSided": True}
# The filters are LINEAR and LINEAR_MIPMAP_LINEAR. A texture atlas must not repeat.
OUTPUT_SAMPLER = {
    "magFilter": 9729,
    "minFilter": 9987,
    "wrapS": CLAMP_TO_EDGE,
    "wrapT": CLAMP_TO_EDGE,
}

# An array of the mesh, and the function that encodes a block of its rows as accessor elements.
# Encoding by blocks avoids a copy of the entire array.
AccessorSource: TypeAlias = tuple[Column, Callable[[Column], Column]]


def read_glb(path: Path) -> Table:
    """Read all meshes and point clouds of the scene as one table, with node transforms applied."""
    import trimesh

    data = read_buffer(path)
    with translate_parser_errors("GLB"):
        document = _parse_container(data)
        document.expand_implicit_geometry()
        bake_base_colors(document)
        document.weld_texture_seams()
        description, buffer = document.description, document.buffer
        description["buffers"] = [{"byteLength": len(buffer)}]
        stream = io.BytesIO(_pack_preamble(description, len(buffer)) + buffer)
        # Given a stream instead of a path, trimesh opens no file that the document refers to.
        scene: Any = trimesh.load(stream, "glb", force="scene", process=False, skip_materials=True)
        file_crs, scene_to_crs = _parse_crs_extras(description)
        # trimesh would compute normals for a primitive that has none.
        has_normals = all("NORMAL" in primitive["attributes"] for primitive in document.primitives)
        tables, face_arrays, vertex_count = [], [np.empty((0, 3), np.int64)], 0
        for transform, name in (scene.graph[node] for node in scene.graph.nodes_geometry):
            geometry = scene.geometry[name]
            if isinstance(geometry, trimesh.Trimesh):
                # A transform with a negative determinant reverses the winding order.
                is_mirrored = np.linalg.det(transform) < 0
                face_arrays.append(
                    vertex_count + np.asarray(geometry.faces)[:, :: -1 if is_mirrored else 1]
                )
            tables.append(_transform_vertices(geometry, scene_to_crs @ transform[:3], has_normals))
            vertex_count += len(geometry.vertices)
        return replace(
            concatenate_tables(tables),
            faces=RaggedArray.from_rows(np.concatenate(face_arrays)),
            crs=file_crs,
        )


def write_glb(mesh: Mesh, file: BinaryIO, *, up: UpAxis, include_crs: bool) -> None:
    """Write a mesh with its normals, and with its texture or else its vertex colors.

    Parameters
    ----------
    up : the axis of `mesh` that viewers should show as +Y
    include_crs : whether to record `mesh.crs`, if it has one, and `up` in `asset.extras`
    """
    if not len(mesh.faces):
        raise InputError("GLB cannot hold a mesh with no faces; write .ply")
    meters_per_unit = crs.get_meters_per_unit(mesh.crs)
    bounds = compute_column_bounds(mesh.vertices) * meters_per_unit
    robust_bounds = compute_robust_bounds(mesh.vertices) * meters_per_unit
    origin = (
        compute_rounded_center(robust_bounds) if is_float32_lossy(robust_bounds) else np.zeros(3)
    )
    logger.info("Writing GLB with up=%s and float32 positions relative to %s", up, origin)
    require_float32_triangles(mesh.vertices, mesh.faces, origin / meters_per_unit)
    node: dict[str, Any] = {"mesh": 0, "translation": (ROTATIONS_TO_Y_UP[up] @ origin).tolist()}
    if up != "y":
        from scipy.spatial.transform import Rotation

        node["rotation"] = Rotation.from_matrix(ROTATIONS_TO_Y_UP[up]).as_quat().tolist()

    attributes: dict[str, AccessorSource] = {
        "POSITION": (mesh.vertices, lambda rows: (rows * meters_per_unit - origin).astype("<f4"))
    }
    if mesh.normals is not None:
        attributes["NORMAL"] = mesh.normals, lambda rows: _encode_normals(rows / meters_per_unit)
    faces, png = mesh.faces, b""
    if mesh.texture is not None:
        attributes, faces = _split_texture_seams(attributes, faces, mesh.texture)
        # Splitting drops unreferenced vertices, which may shrink the bounds.
        bounds = compute_column_bounds(attributes["POSITION"][0]) * meters_per_unit
        png = encode_png(mesh.texture.image)
    elif mesh.colors is not None:  # never both, since viewers multiply the texture by COLOR_0
        attributes["COLOR_0"] = mesh.colors, _encode_colors
    sources = [*attributes.values(), (faces, lambda rows: rows.astype("<u4").reshape(-1, 1))]

    description = _build_description(node, list(attributes), sources)
    if png:
        _add_texture(description, len(png))
    # glTF requires min and max on the POSITION accessor.
    stored_bounds = (bounds - origin).astype("<f4").tolist()
    description["accessors"][0] |= {"min": stored_bounds[0], "max": stored_bounds[1]}
    if include_crs and mesh.crs is not None:
        description["asset"]["extras"] = {"crs": crs.format_crs(mesh.crs), "up": up}
    file.write(_pack_preamble(description, description["buffers"][0]["byteLength"]))
    for array, encode in sources:
        file.writelines(encode(rows).tobytes() for (rows,) in iter_row_blocks([array]))
    file.write(png + bytes(-len(png) % 4))


def _parse_container(data: FileBuffer) -> GltfDocument:
    """Split a GLB file into its JSON and its buffer, and reject unsupported documents."""
    magic, _, length = FILE_HEADER.unpack_from(data)
    if magic != b"glTF":
        raise InputError("not a GLB file: the signature 'glTF' is missing; check its suffix")
    if length > len(data):
        raise make_count_mismatch_error(length, len(data), "bytes")
    json_start = FILE_HEADER.size + CHUNK_HEADER.size
    json_end = json_start + CHUNK_HEADER.unpack_from(data, FILE_HEADER.size)[0]
    description = json.loads(data[json_start:json_end])
    if extensions := COMPRESSION_EXTENSIONS.intersection(description.get("extensionsRequired", ())):
        raise InputError(f"the file is compressed with {min(extensions)}; export it uncompressed")
    if any("uri" in buffer for buffer in description.get("buffers", ())):
        raise InputError(
            "the file has a buffer outside its binary chunk; export it as a self-contained .glb"
        )
    if any(accessor["count"] > len(data) for accessor in description.get("accessors", ())):
        raise ValueError("an accessor's count exceeds the file size")
    buffer_size = CHUNK_HEADER.unpack_from(data, json_end)[0] if json_end < length else 0
    buffer_start = json_end + CHUNK_HEADER.size
    return GltfDocument(description, data[buffer_start : buffer_start + buffer_size])


def _pack_preamble(description: dict[str, Any], buffer_size: int) -> bytes:
    """Pack all that precedes the buffer: the header, the JSON chunk and the BIN chunk's header."""
    text = json.dumps(description).encode()
    text += b" " * (-len(text) % 4)
    if (length := FILE_HEADER.size + 2 * CHUNK_HEADER.size + len(text) + buffer_size) >= 2**32:
        raise InputError("GLB holds at most 4 GiB; write .ply")
    header = FILE_HEADER.pack(b"glTF", 2, length)
    return (
        header
        + CHUNK_HEADER.pack(len(text), b"JSON")
        + text
        + CHUNK_HEADER.pack(buffer_size, b"BIN\0")
    )


def _parse_crs_extras(description: dict[str, Any]) -> tuple[Any, Column]:
    """Return the CRS in `asset.extras`, and the 3 × 3 matrix from scene to CRS coordinates.

    Without a CRS, these are None and the identity.
    """
    extras = description.get("asset", {}).get("extras")
    if not isinstance(extras, dict) or (file_crs := crs.parse_crs(str(extras.get("crs")))) is None:
        return None, np.eye(3)
    inverse_rotation = next(
        (
            np.transpose(rotation)
            for up, rotation in ROTATIONS_TO_Y_UP.items()
            if up == extras.get("up")
        ),
        np.eye(3),
    )
    return file_crs, inverse_rotation / crs.get_meters_per_unit(file_crs)[:, None]


def _transform_vertices(geometry: Any, transform: Column, has_normals: bool) -> Table:
    """Tabulate the vertices of a trimesh geometry under an affine `transform`, shape (3, 4)."""
    linear_part = transform[:, :3]
    columns = label_array_columns(
        AXIS_COLUMNS, np.asarray(geometry.vertices) @ linear_part.T + transform[:, 3]
    )
    if has_normals and hasattr(geometry, "vertex_normals"):
        # Normals transform by the inverse transpose.
        columns |= label_array_columns(
            NORMAL_COLUMNS, normalize_rows(geometry.vertex_normals @ np.linalg.pinv(linear_part))
        )
    if hasattr(geometry, "visual") and geometry.visual.kind == "vertex":
        colors = geometry.visual.vertex_colors
        if len(colors) == len(geometry.vertices):
            columns |= label_array_columns(COLOR_COLUMNS, colors[:, :3])
    return Table(columns, pads_missing_columns=True)


def _encode_normals(normals: Column) -> Column:
    """Normalize to float32. A zero normal becomes +Z, because glTF requires unit length."""
    normals = normalize_rows(normals)
    normals[~normals.any(axis=1), 2] = 1
    return normals.astype("<f4")


def _encode_colors(colors: Column) -> Column:
    """Convert 8-bit sRGB to opaque linear RGBA, in 16 bits since 8 would merge dark colors."""
    linear_colors = np.rint(SRGB_TO_LINEAR * WHITE_LEVEL_16_BIT).astype("<u2")[colors]
    return np.pad(linear_colors, ((0, 0), (0, 1)), constant_values=WHITE_LEVEL_16_BIT)


def _split_texture_seams(
    attributes: dict[str, AccessorSource], faces: Column, texture: Texture
) -> tuple[dict[str, AccessorSource], Column]:
    """Duplicate each vertex once per uv, since all glTF attributes share one index per corner.

    Return the new attributes, including TEXCOORD_0, and the new faces.
    """
    source_indices, uv, split_faces = texture.split_seams(faces)
    split_attributes = {
        name: (array[source_indices], encode) for name, (array, encode) in attributes.items()
    }
    split_attributes["TEXCOORD_0"] = uv, lambda rows: rows.astype("<f4")
    # glTF does not allow UNSIGNED_INT in a vertex attribute.
    split_attributes[SOURCE_VERTEX_ATTRIBUTE] = (
        source_indices[:, None],
        lambda rows: rows.astype("<f4"),
    )
    return split_attributes, split_faces


def _add_texture(description: dict[str, Any], png_size: int) -> None:
    """Declare a PNG of `png_size` bytes at the end of the buffer as the baseColorTexture."""
    buffer, views = description["buffers"][0], description["bufferViews"]
    views.append({"buffer": 0, "byteOffset": buffer["byteLength"], "byteLength": png_size})
    buffer["byteLength"] += png_size + -png_size % 4
    description["materials"][0]["pbrMetallicRoughness"]["baseColorTexture"] = {"index": 0}
    description["textures"] = [{"source": 0, "sampler": 0}]
    description["images"] = [{"bufferView": len(views) - 1, "mimeType": "image/png"}]
    description["samplers"] = [OUTPUT_SAMPLER]


def _build_description(
    node: dict[str, Any], attribute_names: list[str], sources: list[AccessorSource]
) -> dict[str, Any]:
    """Build the JSON of a single primitive. `sources` has each attribute, and then the indices."""
    views, accessors, offset = [], [], 0
    for index, (array, encode) in enumerate(sources):
        target = ARRAY_BUFFER if index < len(attribute_names) else ELEMENT_ARRAY_BUFFER
        # One row encodes to one element of an attribute, or to three indices.
        encoded_row = encode(array[:1])
        size = encoded_row.nbytes * len(array)
        views.append({"buffer": 0, "byteOffset": offset, "byteLength": size, "target": target})
        accessors.append(
            {
                "bufferView": index,
                "componentType": get_component_type(encoded_row.dtype),
                "count": len(array) * len(encoded_row),
                "type": f"VEC{encoded_row.shape[1]}" if encoded_row.shape[1] > 1 else "SCALAR",
                **({"normalized": True} if encoded_row.dtype == np.uint16 else {}),
            }
        )
        offset += size
    accessor_indices = {name: index for index, name in enumerate(attribute_names)}
    primitive = {"attributes": accessor_indices, "indices": len(accessor_indices), "material": 0}
    return {
        "asset": {"version": "2.0", "generator": GENERATOR_NAME},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [node],
        "meshes": [{"primitives": [primitive]}],
        "materials": [deepcopy(OUTPUT_MATERIAL)],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": offset}],
    }
