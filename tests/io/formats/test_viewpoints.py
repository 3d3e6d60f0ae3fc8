"""PTX and KITTI input, and the sensor positions in PTX, KITTI and PCD files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dtmrecon.core.errors import InputError
from dtmrecon.io import ChunkedCloudReader, read_points, write_points

IDENTITY_POSE = "0 0 0\n1 0 0\n0 1 0\n0 0 1\n1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n"
# A rotation of 90° about z, and a translation to UTM coordinates.
ROTATED_POSE = (
    "7 5403000.001 2\n0 1 0\n-1 0 0\n0 0 1\n0 1 0 0\n-1 0 0 0\n0 0 1 0\n7 5403000.001 2 1\n"
)
PTX_TEXT = (
    f"2\n1\n{IDENTITY_POSE}1 2 3 0.25 10 20 30\n0 0 0 0.5 0 0 0\n"
    f"1\n3\n{ROTATED_POSE}0 0 0 0.5\n1 0 0 0.75\n2 1 0.5 1\n"
)
PCD_TEMPLATE = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\n{}POINTS 2\nDATA ascii\n1 2 3\nnan 0 0\n"
KITTI_SWEEP = np.column_stack(
    [np.random.default_rng(0).normal(0, 9, (60, 3)), np.linspace(0, 1, 60)]
)


@pytest.mark.parametrize(
    "reformat",
    [
        str,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t").replace("1\n3\n", "\n1\n3\n\n"),
        lambda text: text.replace(".", ","),
        lambda text: text.encode("utf-16"),
    ],
)
def test_ptx_scans_are_transformed_and_missing_returns_dropped(
    save_file, reformat, text_block_size
):
    cloud = read_points(save_file("a.PTX", reformat(PTX_TEXT)))
    expected = [[1, 2, 3], [7, 5403001.001, 2], [6, 5403002.001, 2.5]]
    assert_allclose(cloud.points, expected, rtol=0, atol=1e-8)
    assert_array_equal(cloud.viewpoints, [[0, 0, 0], *[[7, 5403000.001, 2]] * 2])
    assert cloud.properties["intensity"].tolist() == [0.25, 0.75, 1]
    assert cloud.properties["scan"].tolist() == [0, 1, 1]
    assert cloud.colors[0].tolist() == [10, 20, 30] and cloud.dropped == 0


@pytest.mark.parametrize(("chunk_size", "scans"), [(100, [[0], [1, 1]]), (2, [[0], [1], [1]])])
def test_ptx_chunk_contains_single_scan(
    save_file, text_block_size, assert_chunks_match_file, chunk_size, scans
):
    chunks = assert_chunks_match_file(save_file("a.ptx", PTX_TEXT), chunk_size)
    assert [chunk.properties["scan"].tolist() for chunk in chunks] == scans


def test_registered_ptx_keeps_scanner_position(save_file):
    cloud = read_points(save_file("a.ptx", f"1\n1\n4 5 6{IDENTITY_POSE[5:]}1 2 3 0.5\n"))
    assert (cloud.points.tolist(), cloud.viewpoints.tolist()) == ([[1, 2, 3]], [[4, 5, 6]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PTX_TEXT[:-11], "truncated: 3 points declared, 2 present"),
        (PTX_TEXT.replace("2\n1\n", "1\n1\n", 1), "line 12 should start a scan's header"),
        (PTX_TEXT.replace("2 1 0.5 1", "2 1 x 1"), "line 25: 'x' is not a number"),
        (PTX_TEXT.replace("0 1 0 0\n-1", "0 1 0 7\n-1"), "line 19 should start a rotation"),
        ("1 2 3\n4 5 6\n", "line 1 should start a scan's header"),
        (f"1\n1\n{IDENTITY_POSE}0 0 0 0.5\n", "holds no points"),
    ],
)
def test_malformed_ptx_is_rejected(save_file, text, message):
    for read in read_points, lambda path: ChunkedCloudReader(path, 2):
        with pytest.raises(InputError, match=message):
            read(save_file("a.ptx", text))


@pytest.mark.parametrize("max_reflectance", [1, 255])
def test_kitti_viewpoint_is_origin(save_file, max_reflectance):
    records = (KITTI_SWEEP * [1, 1, 1, max_reflectance]).astype("<f4")
    cloud = read_points(save_file("000000.bin", records.tobytes()))
    assert_array_equal(np.column_stack([cloud.points, cloud.properties["reflectance"]]), records)
    assert not cloud.viewpoints.any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "data",
    [
        KITTI_SWEEP.astype("<f4").tobytes()[:-4],
        KITTI_SWEEP.tobytes(),
        KITTI_SWEEP.astype(">f4").tobytes(),
        KITTI_SWEEP[:, :3].astype("<f4").tobytes(),
        np.abs(KITTI_SWEEP[:, :3]).astype("<f4").tobytes(),
        np.column_stack([KITTI_SWEEP, np.arange(60)]).astype("<f4").tobytes(),
        np.arange(400, dtype="<i4").tobytes(),
        np.random.default_rng(0).bytes(1600),
        b"just some notes\n" * 10,
        bytes(160),
        b"\xff" * 160,
    ],
    ids=lambda _: "",
)
def test_non_kitti_bin_file_is_rejected(save_file, data):
    with pytest.raises(InputError, match=r"other\.bin: a \.bin file is read as a KITTI sweep"):
        read_points(save_file("other.bin", data))


@pytest.mark.parametrize(
    ("viewpoint_line", "expected_viewpoints"),
    [("viewpoint 4 5 -6.5 1 0 0 0\n", [[4, 5, -6.5]]), ("", [[0, 0, 0]]), ("VIEWPOINT x\n", None)],
)
@pytest.mark.parametrize("line_ending", ["\n", "\r"])
def test_pcd_viewpoint_is_read(save_file, viewpoint_line, expected_viewpoints, line_ending):
    path = save_file("a.pcd", PCD_TEMPLATE.format(viewpoint_line).replace("\n", line_ending))
    assert_array_equal(read_points(path).viewpoints, expected_viewpoints)
    assert read_points(path, columns="z,y,x").viewpoints is None


@pytest.mark.parametrize("name", ["a.ply", "a.las"])
def test_writer_reports_omitted_viewpoints(save_file, tmp_path, name):
    assert (
        write_points(read_points(save_file("a.pcd", PCD_TEMPLATE.format(""))), tmp_path / name)
        == []
    )
    scans = read_points(save_file("a.ptx", PTX_TEXT.replace("5403000.001", "54")))
    assert write_points(scans, tmp_path / name) == ["viewpoints"]
