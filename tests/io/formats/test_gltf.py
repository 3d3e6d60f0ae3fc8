"""glTF features that trimesh ignores, in GLB files that are assembled byte by byte."""

import io
import json
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from dtmrecon import InputError, Mesh, read_mesh, write_mesh

SQUARE = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], "<f4")
TRIANGLE = SQUARE[:3]
REPEAT, MIRRORED_REPEAT, CLAMP_TO_EDGE = 10497, 33648, 33071


def build_glb(arrays, *, primitive=(), accessor=(), mesh=(), node=(), buffer=(), root=()):
    """Build a GLB with one node, one primitive, and one accessor per array.

    The first array is POSITION. Each keyword adds properties to the JSON object of that name.
    """
    offsets = np.cumsum([0, *(array.nbytes for array in arrays)]).tolist()
    accessors = [
        {
            "bufferView": index,
            "componentType": {"f4": 5126, "u4": 5125, "u2": 5123, "u1": 5121}[array.dtype.str[1:]],
            "count": len(array),
            "type": f"VEC{array.shape[1]}" if array.ndim == 2 else "SCALAR",
        }
        for index, array in enumerate(arrays)
    ]
    accessors[0].update(accessor)
    description = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, **dict(node)}],
        "meshes": [
            {"primitives": [{"attributes": {"POSITION": 0}, **dict(primitive)}], **dict(mesh)}
        ],
        "accessors": accessors,
        "bufferViews": [
            {"buffer": 0, "byteOffset": start, "byteLength": array.nbytes}
            for start, array in zip(offsets, arrays, strict=False)
        ],
        "buffers": [{"byteLength": offsets[-1], **dict(buffer)}],
        **dict(root),
    }
    text, data = json.dumps(description).encode(), b"".join(array.tobytes() for array in arrays)
    text += b" " * (-len(text) % 4)
    body = (
        struct.pack("<I4s", len(text), b"JSON")
        + text
        + struct.pack("<I4s", len(data), b"BIN")
        + data
    )
    return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body


SPARSE_STORAGE = {
    "count": 1,
    "indices": {"bufferView": 1, "componentType": 5125},
    "values": {"bufferView": 2},
}
INSTANCING_EXTENSION = {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": 1, "SCALE": 2}}}
UNIT_Z = np.array([0, 0, 1], "<f4")
GEOMETRY_CASES = {
    "fan": (build_glb([SQUARE], primitive={"mode": 6}), SQUARE[[[0, 1, 2], [0, 2, 3]]]),
    "indexed fan": (
        build_glb([SQUARE, np.array([1, 2, 3, 0], "<u4")], primitive={"mode": 6, "indices": 1}),
        SQUARE[[[1, 2, 3], [1, 3, 0]]],
    ),
    "strip": (
        build_glb([SQUARE, np.array([0, 1, 3, 2], "<u4")], primitive={"mode": 5, "indices": 1}),
        SQUARE[[[0, 1, 3], [1, 2, 3]]],
    ),
    "sparse": (
        build_glb(
            [TRIANGLE, np.array([2], "<u4"), 9 * UNIT_Z[None]], accessor={"sparse": SPARSE_STORAGE}
        ),
        [[[0, 0, 0], [1, 0, 0], [0, 0, 9]]],
    ),
    "morph target": (
        build_glb(
            [TRIANGLE, np.tile(UNIT_Z, (3, 1))],
            primitive={"targets": [{"POSITION": 1}]},
            mesh={"weights": [0.5]},
        ),
        [TRIANGLE + UNIT_Z / 2],
    ),
    "instances": (
        build_glb(
            [TRIANGLE, np.array([UNIT_Z, 2 * UNIT_Z]), np.array([[1, 1, 1], [3, 3, 3]], "<f4")],
            node={"translation": [0, 0, 10], "extensions": INSTANCING_EXTENSION},
        ),
        [TRIANGLE + 11 * UNIT_Z, 3 * TRIANGLE + 12 * UNIT_Z],
    ),
}


def compute_triangle_signatures(corners):
    """Return each triangle's vertex sum and normal, sorted, so that indexing does not matter."""
    a, b, c = np.moveaxis(np.array(corners, float), 1, 0)
    return sorted(np.hstack([a + b + c, np.cross(b - a, c - a)]).tolist())


@pytest.mark.parametrize("case", GEOMETRY_CASES)
def test_triangles_match_specification(save_file, case):
    data, corners = GEOMETRY_CASES[case]
    mesh = read_mesh(save_file("a.glb", data))
    assert_allclose(
        compute_triangle_signatures(mesh.vertices[mesh.faces]), compute_triangle_signatures(corners)
    )


def test_external_buffer_is_rejected(save_file):
    with pytest.raises(InputError, match="outside its binary chunk"):
        read_mesh(save_file("a.glb", build_glb([TRIANGLE], buffer={"uri": "a.bin"})))


def test_colors_are_stored_linear_and_round_trip(tmp_path):
    colors = np.arange(256, dtype=np.uint8).repeat(3).reshape(-1, 3)
    vertices = np.random.default_rng(0).random((256, 3))
    write_mesh(Mesh(vertices, np.array([[0, 1, 2]]), colors=colors), path := tmp_path / "a.glb")
    assert_array_equal(read_mesh(path).colors, colors)
    data = path.read_bytes()
    end = 20 + int.from_bytes(data[12:16], "little")
    description = json.loads(data[20:end])
    (primitive,) = description["meshes"][0]["primitives"]
    accessor = description["accessors"][primitive["attributes"]["COLOR_0"]]
    start = end + 8 + description["bufferViews"][accessor["bufferView"]]["byteOffset"]
    reds = np.frombuffer(data, "<u2", 4 * 256, start)[::4] / 65535
    assert_allclose(reds[[1, 128, 188, 255]], [0.000304, 0.21586, 0.50289, 1], atol=2e-5)
    material = description["materials"][primitive["material"]]
    assert material["doubleSided"] and material["pbrMetallicRoughness"]["metallicFactor"] == 0


COLORED_PRIMITIVE = {"attributes": {"POSITION": 0, "COLOR_0": 1}}
HALF_BLUE_MATERIAL = {
    "materials": [{"pbrMetallicRoughness": {"baseColorFactor": [1, 1, 0.5029, 1]}}]
}
# A dtmrecon file without a material stores sRGB.
LEGACY_ASSET = {"asset": {"version": "2.0", "generator": "dtmrecon"}}


@pytest.mark.parametrize(
    ("stored_color", "primitive", "root", "expected"),
    [
        (np.array([0.000304, 0.21586, 1], "<f4"), COLORED_PRIMITIVE, {}, [1, 128, 255]),
        (np.array([20, 14146, 65535, 0], "<u2"), COLORED_PRIMITIVE, {}, [1, 128, 255]),
        (
            np.array([1, 55, 255, 255], "u1"),
            COLORED_PRIMITIVE | {"material": 0},
            HALF_BLUE_MATERIAL,
            [13, 128, 188],
        ),
        (np.zeros(3, "<f4"), {"material": 0}, HALF_BLUE_MATERIAL, [255, 255, 188]),
        (np.array([1, 55, 255, 255], "u1"), COLORED_PRIMITIVE, LEGACY_ASSET, [1, 55, 255]),
    ],
)
def test_base_colors_are_converted_to_srgb(save_file, stored_color, primitive, root, expected):
    data = build_glb([TRIANGLE, np.tile(stored_color, (3, 1))], primitive=primitive, root=root)
    assert_array_equal(read_mesh(save_file("a.glb", data)).colors, [expected] * 3)


@pytest.mark.parametrize(
    ("image", "u_offset", "wrap_mode", "expected_reds"),
    [
        ({"bufferView": 2}, 0, REPEAT, [10, 20, 20, 10]),
        ({"bufferView": 2}, 0.5, REPEAT, [20, 10, 10, 20]),
        ({"bufferView": 2}, 1, MIRRORED_REPEAT, [20, 10, 10, 20]),
        ({"bufferView": 2}, 1, CLAMP_TO_EDGE, [20, 20, 20, 20]),
        ({"bufferView": 0}, 0, REPEAT, None),
        ({"uri": "a.png"}, 0, REPEAT, None),
    ],
)
def test_only_embedded_texture_is_sampled_for_vertex_colors(
    save_file, image, u_offset, wrap_mode, expected_reds
):
    Image.fromarray(np.uint8([[[10, 0, 0], [20, 0, 0]]])).save(png := io.BytesIO(), "PNG")
    save_file("a.png", png.getvalue())
    corners = SQUARE[[0, 1, 2, 0, 2, 3]]
    texture_info = {"index": 0, "extensions": {"KHR_texture_transform": {"offset": [u_offset, 0]}}}
    data = build_glb(
        [corners, corners[:, :2] / 2 + 0.25, np.frombuffer(png.getvalue(), "u1")],
        primitive={"attributes": {"POSITION": 0, "TEXCOORD_0": 1}, "material": 0},
        root={
            "materials": [{"pbrMetallicRoughness": {"baseColorTexture": texture_info}}],
            "textures": [{"source": 0, "sampler": 0}],
            "samplers": [{"wrapS": wrap_mode}],
            "images": [image],
        },
    )
    mesh = read_mesh(save_file("a.glb", data))
    assert_array_equal(mesh.vertices, SQUARE)
    assert (None if mesh.colors is None else mesh.colors[:, 0].tolist()) == expected_reds
