"""Corrupt files give finite geometry or an `InputError`, in bounded memory."""

import random
import re
import struct
import tracemalloc

import lzf
import pytest

from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh
from dtmrecon.io import read_geometry, write_mesh, write_points

TRIAL_COUNT = 250
MAX_PEAK_BYTES = 20e6
TOKENS = [
    b"",
    b"0",
    b"-1",
    b"1.5",
    b"255",
    b"4294967295",
    b"9" * 30,
    b"1e999",
    b"nan",
    b"\n",
    b"\r",
    b" ",
    b",",
    b";",
    b"\t",
    b'"',
    b"#",
    b"/",
    b"\xff\xff\xff\xff",
    b"\0",
    b"list",
    b"x",
    b"[]",
]
PCD_HEADER = b"FIELDS x y z rgb h\nSIZE 4 4 4 4 1\nTYPE F F F F U\nCOUNT 1 1 1 1 2\nPOINTS 2\nDATA "
LZF_DATA = lzf.compress(bytes(range(36)), 100)
PTX_TRANSFORM = b"0 1 0 0\n-1 0 0 0\n0 0 1 0\n1 2 3 1\n"
LITERAL_FILES = {
    "a.pts": b"Site 4\n2\n1.5 2 3 -9 10 20 30\n4 5.5 6 -9 10 20 30\n1\n7 8 9.5 -9 10 20 30\n",
    "a.txt": b'# scan\nid;X;Y;Z;note\n1;1,5;2;3;"a;b"\n2;4;5,5;6;c\n3;7;8;9,5;\nTotal;1;2;3;\n',
    "ascii.pcd": PCD_HEADER + b"ascii\n1 2 3 4.2e-39 5 6\n7 8 9 255 1 2\n",
    "binary.pcd": PCD_HEADER + b"binary\n" + bytes(range(36)),
    "lzf.pcd": PCD_HEADER
    + b"binary_compressed\n"
    + struct.pack("<II", len(LZF_DATA), 36)
    + LZF_DATA,
    "posed.pcd": b"VIEWPOINT 1 2 3 1 0 0 0\n" + PCD_HEADER + b"binary\n" + bytes(range(36)),
    "a.ptx": 2
    * (b"1\n2\n1 2 3\n" + b"1 0 0\n" * 3 + PTX_TRANSFORM + b"1 2 3 .5 9 9 9\n0 0 0 .5 0 0 0\n"),
    "a.bin": struct.pack("<8f", -1, 2, 3, 0.5, 4, 5, 6, 0),
    "polygon.obj": b"v 0 0 0\nv 2 1 0\nv 4 0 0\nv 2 3 0\nvn 0 0 1\nf 1//1 2//1 3//1 -1//1\n",
}
MESH_FILES = ["a.ply", "ascii.ply", "a.obj", "a.off", "a.stl", "ascii.stl"]
CLOUD_FILES = ["cloud.ply", "a.xyz", "a.csv", "a.npy"]


def corrupt_bytes(data, rng):
    """Apply one to three random insertions, replacements or truncations."""
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(data) + 1)
        token_spans = [match.span() for match in re.finditer(rb"[\w.]+", data)] or [(0, 0)]
        start, end = rng.choice(
            [
                (offset, offset),
                (offset, offset + 1),
                (offset, offset + 9),
                (offset, len(data)),
                *rng.choices(token_spans, k=4),
            ]
        )
        replacement = rng.choice(
            [rng.choice(TOKENS), rng.choice(TOKENS), rng.randbytes(1), data[offset : offset + 30]]
        )
        data = data[:start] + replacement + data[end:]
    return data


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*LITERAL_FILES, *MESH_FILES, *CLOUD_FILES])
def test_corrupt_file_gives_finite_geometry_or_input_error(
    tmp_path, survey_cloud, octahedron, name
):
    path = tmp_path / name
    if name in LITERAL_FILES:
        path.write_bytes(LITERAL_FILES[name])
    elif name in MESH_FILES:
        write_mesh(octahedron, path, ascii="ascii" in name)
    else:
        write_points(survey_cloud.select(slice(5)), path)
    valid_data, rng, rejected_count = path.read_bytes(), random.Random(name), 0
    read_geometry(path)

    tracemalloc.start()
    try:
        for _ in range(TRIAL_COUNT):
            path.write_bytes(corrupt_bytes(valid_data, rng))
            try:
                result = read_geometry(path)
            except InputError:
                rejected_count += 1
            else:
                if isinstance(result, Mesh):
                    assert abs(result.vertices[result.faces]).max(initial=0) < float("inf")
                else:
                    assert abs(result.points).max() < float("inf")
        assert tracemalloc.get_traced_memory()[1] < MAX_PEAK_BYTES
    finally:
        tracemalloc.stop()
    assert 0 < rejected_count < TRIAL_COUNT
