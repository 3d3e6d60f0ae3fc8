"""The PLY reader, on files that are assembled byte by byte."""

import struct

import numpy as np
import pytest

from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.io import read_geometry, read_mesh, read_points

POINTS = [[10, 0, 0], [14, 0, 0], [14, 3, 0], [10, 3, 0], [12, 9, 1]]
BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
STRUCT_CODES = {"char": "b", "uchar": "B", "int16": "h", "ushort": "H", "int": "i", "uint32": "I"}
STRUCT_CODES |= {"float": "f", "float64": "d"}
XYZ_PROPERTIES = ["float x", "float y", "float z"]
parametrize_encodings = pytest.mark.parametrize("encoding", BYTE_ORDERS)


def build_ply(encoding, *elements, line_ending="\n"):
    """Build the bytes of a file. Each element is a tuple (name, properties, rows)."""
    header, body = ["ply", f"format {encoding} 1.0", "comment end_header is below"], b""
    for name, properties, rows in elements:
        header += [f"element {name} {len(rows)}", *(f"property {entry}" for entry in properties)]
        for row in rows:
            codes, values = "", []
            for declaration, value in zip(properties, row, strict=True):
                *types, _ = declaration.split()
                is_list = types[0] == "list"
                codes += (
                    STRUCT_CODES[types[1]] + STRUCT_CODES[types[2]] * len(value)
                    if is_list
                    else STRUCT_CODES[types[0]]
                )
                values += [len(value), *value] if is_list else [value]
            if encoding == "ascii":
                body += (" ".join(map(str, values)) + line_ending).encode()
            else:
                body += struct.pack(BYTE_ORDERS[encoding] + codes, *values)
    return line_ending.join([*header, "end_header", ""]).encode() + body


@parametrize_encodings
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("type_name", STRUCT_CODES)
def test_reader_accepts_all_byte_orders_line_endings_and_types(
    save_file, encoding, line_ending, type_name
):
    # In several cases the body's first byte is 10, which must not be taken for part of a CRLF.
    vertex = ("vertex", [f"{type_name} {axis}" for axis in "xyz"], POINTS)
    data = build_ply(encoding, vertex, line_ending=line_ending)
    assert read_points(save_file("a.PLY", data)).points.tolist() == POINTS


@parametrize_encodings
def test_reader_accepts_any_property_order_case_and_extra_elements(
    save_file, text_block_size, encoding
):
    properties = ["uchar Blue", "float Z", "list uchar int views", "float X", "int16 quality"]
    properties += ["float Y", "uchar Red", "uchar Green", "float nx", "float ny", "float nz"]
    rows = [[3, z, [7] * i, x, -i, y, 1, 2, 0, 0, 0] for i, (x, y, z) in enumerate(POINTS)]
    data = build_ply(
        encoding,
        ("camera", ["float focal", "list int float64 pose"], [[1, [2, 3]], [4, []]]),
        ("vertex", properties, rows),
        ("face", ["list uchar int vertex_indices"], []),
        ("range_grid", ["list uchar int vertex_indices"], [[[1]], [[]]]),
    )
    cloud = read_geometry(save_file("a.ply", data))
    assert isinstance(cloud, PointCloud)
    assert cloud.points.tolist() == POINTS
    assert cloud.colors.tolist() == [[1, 2, 3]] * 5
    assert cloud.normals is None
    assert cloud.properties["quality"].tolist() == [0, -1, -2, -3, -4]
    assert cloud.properties["quality"].dtype == np.int16


@parametrize_encodings
@pytest.mark.parametrize("face_order", [1, -1])
def test_mixed_polygons_are_triangulated(save_file, encoding, face_order):
    properties = ["uchar flags", "list uchar float texcoord", "list ushort uint32 vertex_index"]
    faces = [[1, [0.5], [0, 1, 2, 3]], [1, [], [3, 2, 4]]][::face_order]
    data = build_ply(encoding, ("vertex", XYZ_PROPERTIES, POINTS), ("face", properties, faces))
    mesh = read_mesh(save_file("a.ply", data))
    assert sorted(mesh.faces.tolist()) == [[0, 1, 2], [0, 2, 3], [3, 2, 4]]


@pytest.mark.parametrize("separator", [b" ", b"\n"])
def test_ascii_records_need_not_match_lines(save_file, separator):
    faces = ("face", ["list uchar int vertex_indices"], [[[0, 1, 2, 3]], [[3, 2, 4]]])
    data = build_ply("ascii", ("vertex", XYZ_PROPERTIES, POINTS), faces)
    header, terminator, body = data.partition(b"\nend_header\n")
    vertex_tokens, face_tokens = body.split()[:15], body.split()[15:]
    body = separator.join(vertex_tokens) + b"\n" + separator.join(face_tokens)
    mesh = read_mesh(save_file("a.ply", header + terminator + body))
    assert mesh.vertices.tolist() == POINTS
    assert mesh.faces.tolist() == [[0, 1, 2], [0, 2, 3], [3, 2, 4]]


def test_faces_with_non_finite_vertices_are_dropped(save_file):
    faces = ("face", ["list uchar int vertex_indices"], [[[0, 1, 2]], [[1, 2, 5]]])
    data = build_ply("ascii", ("vertex", XYZ_PROPERTIES, [["nan"] * 3, *POINTS]), faces)
    mesh = read_mesh(save_file("a.ply", data))
    assert mesh.vertices[mesh.faces].tolist() == [[POINTS[0], POINTS[1], POINTS[4]]]


def test_ascii_values_keep_digits_beyond_declared_type(save_file):
    properties = [*XYZ_PROPERTIES, "uchar red", "uchar green", "uchar blue"]
    row = ["512000,001", "5403000,002", "3", "200,000", "1,0", "0"]
    cloud = read_points(save_file("a.ply", build_ply("ascii", ("vertex", properties, [row]))))
    assert cloud.points.tolist() == [[512000.001, 5403000.002, 3]]
    assert cloud.colors.tolist() == [[200, 1, 0]]


def test_non_utf8_comment_is_ignored(save_file):
    data = build_ply("binary_little_endian", ("vertex", XYZ_PROPERTIES, POINTS))
    data = data.replace(b"below", b"\xb3\xe2\x85")
    assert read_points(save_file("a.ply", data)).points.tolist() == POINTS


@parametrize_encodings
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"vertex 5", b"vertex 9", "truncated: 9 vertices declared, 5 present"),
        (b"vertex 5", b"vertex 9999999999999", "9999999999999 vertices declared, 5 present"),
        (b"vertex 5", b"vertex 3", "3 vertices declared, 5 present|24 bytes follow"),
        (b"vertex 5", b"vertex -5", "line 4 of the header"),
        (b"float y", b"real y", "line 6 of the header, 'property real y'"),
        (b"float x", b"uint packed_position", "no x, y, z.*packed_position.*uncompressed"),
        (b"float z", b"float intensity", "3 coordinates are needed, not 2"),
        (b"\nend_header", b"\n", "no end_header"),
        (b"ply", b"<html>", "not a PLY file"),
    ],
)
def test_malformed_file_is_rejected(save_file, encoding, old, new, message):
    data = build_ply(encoding, ("vertex", XYZ_PROPERTIES, POINTS)).replace(old, new)
    with pytest.raises(InputError, match=message):
        read_points(save_file("a.ply", data))


@parametrize_encodings
def test_malformed_faces_are_rejected(save_file, encoding):
    def build_mesh_ply(*faces):
        face = ("face", ["list uchar int vertex_indices"], [[face] for face in faces])
        return build_ply(encoding, ("vertex", XYZ_PROPERTIES, POINTS), face)

    with pytest.raises(InputError, match="truncated: 3 faces declared, 1 present"):
        read_mesh(save_file("a.ply", build_mesh_ply([0, 1, 2]).replace(b"face 1", b"face 3")))
    for vertex_index in 5, -1:
        with pytest.raises(InputError, match="not among the file's 5"):
            read_mesh(save_file("a.ply", build_mesh_ply([0, 1, vertex_index])))
