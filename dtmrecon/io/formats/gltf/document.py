"""A glTF 2.0 document, and the rewriting that prepares it for trimesh.

Layout
------
The JSON refers to its objects by their indices in top-level arrays:

    node → mesh → primitive → accessor → bufferView → buffer

A primitive has a topology `mode`, `attributes` such as POSITION, and optional `indices`. Each of
these arrays is an accessor: `count` elements of a `type` (SCALAR, VEC3, ...) and a little-endian
`componentType`. Element i starts at this byte of the buffer:

    bufferView.byteOffset + accessor.byteOffset + i × bufferView.byteStride

Without a byteStride, the elements are tightly packed. Without a bufferView, they are zero. A sparse
accessor then replaces the elements at `sparse.indices` with `sparse.values`.

trimesh silently ignores sparse accessors, morph targets, triangle fans and EXT_mesh_gpu_instancing,
so `GltfDocument` rewrites them as ordinary accessors, triangles and nodes.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dtmrecon.io.tables.table import Column
from dtmrecon.runtime.memory import require_memory
from dtmrecon.spatial.duplicates import find_unique_rows

# By accessor.componentType.
COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
# By accessor.type.
COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT2": 4, "MAT3": 9, "MAT4": 16}
TRIANGLES, TRIANGLE_FAN = 4, 6  # values of primitive.mode
INSTANCING_EXTENSION = "EXT_mesh_gpu_instancing"
BYTES_PER_INSTANCED_VERTEX = 200
# An application-specific attribute: each vertex's index before the mesh was split at texture seams.
# With it, welding does not merge components that only touch.
SOURCE_VERTEX_ATTRIBUTE = "_VERTEX"


def get_component_type(dtype: np.dtype) -> int:
    """Return the accessor.componentType of a NumPy dtype."""
    return next(code for code, name in COMPONENT_DTYPES.items() if dtype == name)


class GltfDocument:
    """The JSON of a glTF asset and its single buffer.

    Attributes
    ----------
    description : the parsed JSON, which the methods modify in place
    buffer : the binary data, to which new accessors are appended
    """

    def __init__(self, description: dict[str, Any], buffer: bytes) -> None:
        self.description, self.buffer = description, bytearray(buffer)

    @property
    def primitives(self) -> list[dict[str, Any]]:
        """The primitives of all meshes."""
        return [
            primitive
            for mesh in self.description.get("meshes", ())
            for primitive in mesh["primitives"]
        ]

    def get_pbr_material(self, primitive: dict[str, Any]) -> dict[str, Any]:
        """Return the pbrMetallicRoughness object of a primitive's material, or {}."""
        if "material" not in primitive:
            return {}
        return self.description["materials"][primitive["material"]].get("pbrMetallicRoughness", {})

    def expand_implicit_geometry(self) -> None:
        """Expand sparse accessors, default morph weights, triangle fans and GPU instances."""
        description = self.description
        for index, accessor in enumerate(list(description.get("accessors", ()))):
            if "sparse" in accessor:
                description["accessors"][index] = self._append_values(
                    self._read_accessor(index), accessor
                )
        for mesh in description.get("meshes", ()):
            for primitive in mesh["primitives"]:
                self._apply_morph_targets(primitive, mesh.get("weights", ()))
                if primitive.get("mode") == TRIANGLE_FAN:
                    self._triangulate_fan(primitive)
        for node in list(description.get("nodes", ())):
            if "mesh" in node and INSTANCING_EXTENSION in node.get("extensions", ()):
                self._expand_instances(node)

    def weld_texture_seams(self) -> None:
        """Merge the vertices of textured triangles that differ only in uv or color.

        The texture coordinates are dropped, so the base colors must be baked first. A merged vertex
        keeps the color of its first occurrence.
        """
        for primitive in self.primitives:
            is_textured = "baseColorTexture" in self.get_pbr_material(primitive)
            if not is_textured or primitive.get("mode", TRIANGLES) != TRIANGLES:
                continue
            attributes = primitive["attributes"]
            names = {"POSITION", "NORMAL", "COLOR_0", SOURCE_VERTEX_ATTRIBUTE} & attributes.keys()
            arrays = {name: self._read_accessor(attributes[name]) for name in sorted(names)}
            first_indices, welded_indices = find_unique_rows(
                np.hstack([arrays[name] for name in sorted(names - {"COLOR_0"})])
            )
            if "indices" in primitive:
                welded_indices = welded_indices[self._read_accessor(primitive["indices"])]
            primitive["indices"] = self.add_accessor(welded_indices.astype("<u4").reshape(-1, 1))
            primitive["attributes"] = {
                name: self.add_accessor(values[first_indices]) for name, values in arrays.items()
            }

    def read_normalized_accessor(self, index: int) -> Column:
        """Read an accessor as floats. Integers map to [0, 1], or to [−1, 1] if they are signed."""
        values = self._read_accessor(index)
        if values.dtype.kind == "f":
            return values
        return np.maximum(values / np.iinfo(values.dtype).max, -1)

    def read_buffer_view(self, index: int) -> bytes:
        """Copy the bytes of a bufferView."""
        view = self.description["bufferViews"][index]
        start = view.get("byteOffset", 0)
        return bytes(self.buffer[start : start + view["byteLength"]])

    def add_accessor(self, values: Column) -> int:
        """Store `values`, shape (count, component_count), and return the new accessor's index."""
        accessor_type = next(
            name for name, count in COMPONENT_COUNTS.items() if count == values.shape[1]
        )
        self.description["accessors"].append(self._append_values(values, {"type": accessor_type}))
        return len(self.description["accessors"]) - 1

    def _apply_morph_targets(self, primitive: dict[str, Any], weights: list[float]) -> None:
        """Add each target's weighted displacements to POSITION and NORMAL."""
        attributes = primitive["attributes"]
        for weight, target in zip(weights, primitive.get("targets", ()), strict=False):
            for name in (
                {"POSITION", "NORMAL"} & target.keys() & attributes.keys() if weight else ()
            ):
                base_values = self._read_accessor(attributes[name])
                morphed_values = base_values + weight * self._read_accessor(target[name])
                attributes[name] = self.add_accessor(morphed_values.astype("<f4"))

    def _triangulate_fan(self, primitive: dict[str, Any]) -> None:
        """Convert a TRIANGLE_FAN primitive to indexed TRIANGLES."""
        if "indices" in primitive:
            indices = self._read_accessor(primitive["indices"])[:, 0]
        else:
            indices = np.arange(len(self._read_accessor(primitive["attributes"]["POSITION"])))
        triangles = np.column_stack(
            [np.full(len(indices) - 2, indices[0]), indices[1:-1], indices[2:]]
        )
        primitive.update(
            mode=TRIANGLES, indices=self.add_accessor(triangles.astype("<u4").reshape(-1, 1))
        )

    def _expand_instances(self, node: dict[str, Any]) -> None:
        """Replace a node's instanced mesh with one child node per instance."""
        nodes, mesh_index = self.description["nodes"], node.pop("mesh")
        attributes = node["extensions"].pop(INSTANCING_EXTENSION)["attributes"]
        instance_count = len(self._read_accessor(next(iter(attributes.values()))))
        primitives = self.description["meshes"][mesh_index]["primitives"]
        vertex_count = instance_count * sum(
            len(self._read_accessor(primitive["attributes"]["POSITION"]))
            for primitive in primitives
        )
        require_memory(
            vertex_count * BYTES_PER_INSTANCED_VERTEX,
            f"expanding {instance_count} mesh instances",
            "export fewer instances",
        )
        instances = [{"mesh": mesh_index} for _ in range(instance_count)]
        for name in {"TRANSLATION", "ROTATION", "SCALE"} & attributes.keys():
            values = self.read_normalized_accessor(attributes[name])
            for instance, value in zip(instances, values.tolist(), strict=True):
                instance[name.lower()] = value
        node.setdefault("children", []).extend(range(len(nodes), len(nodes) + instance_count))
        nodes += instances

    def _read_accessor(self, index: int) -> Column:
        """Read an accessor, shape (count, component_count), with its sparse values applied."""
        accessor = self.description["accessors"][index]
        shape = accessor["count"], COMPONENT_COUNTS[accessor["type"]]
        component_type = accessor["componentType"]
        if "bufferView" in accessor:
            values = self._read_elements(accessor, shape, component_type)
        else:
            values = np.zeros(shape, COMPONENT_DTYPES[component_type])
        if sparse := accessor.get("sparse"):
            index_source, count = sparse["indices"], sparse["count"]
            indices = self._read_elements(index_source, (count, 1), index_source["componentType"])
            values[indices[:, 0]] = self._read_elements(
                sparse["values"], (count, shape[1]), component_type
            )
        return values

    def _read_elements(
        self, source: dict[str, Any], shape: tuple[int, int], component_type: int
    ) -> Column:
        """Copy the array that `source`, an object with a bufferView and a byteOffset, refers to."""
        view = self.description["bufferViews"][source["bufferView"]]
        dtype = np.dtype(COMPONENT_DTYPES[component_type])
        start = view.get("byteOffset", 0) + source.get("byteOffset", 0)
        strides = view.get("byteStride", shape[1] * dtype.itemsize), dtype.itemsize
        return np.ndarray(shape, dtype, self.buffer, start, strides).copy()

    def _append_values(self, values: Column, template: dict[str, Any]) -> dict[str, Any]:
        """Append `values` to the buffer, padded to 4 bytes, and return an accessor object for them.

        The accessor takes `type` and `normalized` from `template`.
        """
        views = self.description.setdefault("bufferViews", [])
        views.append({"buffer": 0, "byteOffset": len(self.buffer), "byteLength": values.nbytes})
        self.buffer += values.tobytes() + bytes(-values.nbytes % 4)
        return {
            **{key: template[key] for key in ("type", "normalized") if key in template},
            "bufferView": len(views) - 1,
            "componentType": get_component_type(values.dtype),
            "count": len(values),
        }
