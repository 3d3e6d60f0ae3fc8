"""PCD, E57 and NPY input, on files written by pypcd4, pye57 and NumPy."""

import struct
import sys

import laspy
import lzf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dtmrecon.core.errors import DtmreconError, InputError
from dtmrecon.io import ChunkedCloudReader, estimate_point_count, read_points, write_points
from dtmrecon.io.formats import pcd


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_reader_matches_pypcd4(
    tmp_path, save_file, survey_cloud, assert_chunks_match_file, encoding
):
    pypcd4 = pytest.importorskip("pypcd4")
    points = survey_cloud.points.copy()
    points[0] = np.nan
    bits = survey_cloud.colors.astype(np.uint32) @ np.array([1 << 16, 1 << 8, 1], np.uint32)
    pypcd4.PointCloud.from_points(
        [*points.T, bits, *survey_cloud.normals.T, np.zeros(40)],
        ["x", "y", "z", "rgba", "normal_x", "normal_y", "normal_z", "curvature"],
        [np.float64] * 3 + [np.uint32] + [np.float32] * 4,
    ).save(tmp_path / "a.pcd", pypcd4.Encoding(encoding))
    cloud = read_points(tmp_path / "a.pcd")
    assert_allclose(cloud.points, points[1:], rtol=0, atol=1e-9)
    assert_array_equal(cloud.colors, survey_cloud.colors[1:])
    assert_allclose(cloud.normals, survey_cloud.normals[1:], atol=1e-6)
    assert (list(cloud.properties), cloud.dropped) == (["curvature"], 1)
    chunks = assert_chunks_match_file(tmp_path / "a.pcd", 15)
    assert [len(chunk) for chunk in chunks] == [13, 14, 12]
    assert estimate_point_count(tmp_path / "a.pcd") == 40

    data = (tmp_path / "a.pcd").read_bytes()
    truncated_path = save_file("b.pcd", data.replace(b"POINTS 40", b"POINTS 4000000000"))
    for read in read_points, lambda path: ChunkedCloudReader(path, 15):
        with pytest.raises(InputError, match="truncated: 4000000000 points declared, 40 present"):
            read(truncated_path)


def test_ascii_pcd_accepts_lower_case_types_and_float_rgb(save_file):
    (color,) = struct.unpack("<f", bytes([40, 120, 200, 0]))
    text = "VERSION .5\nFIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE f f f f\nWIDTH 1\nHEIGHT 1\n"
    cloud = read_points(save_file("a.pcd", f"{text}DATA ascii\n5403000.001  2 3 {color:.9g}\n"))
    assert cloud.points.tolist() == [[5403000.001, 2, 3]]
    assert cloud.colors.tolist() == [[200, 120, 40]]


def test_compressed_pcd_keeps_multi_element_fields_interleaved(save_file):
    uncompressed = np.array([1, 2, 3, 4, 5, 6, 10, 11, 20, 21], "<f4").tobytes()
    compressed = lzf.compress(uncompressed, 100)
    text = b"FIELDS x y z h\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 2\nPOINTS 2\n"
    body = (
        b"DATA binary_compressed\n"
        + struct.pack("<II", len(compressed), len(uncompressed))
        + compressed
    )
    cloud = read_points(save_file("a.pcd", text + body))
    assert cloud.points.tolist() == [[1, 3, 5], [2, 4, 6]]
    assert cloud.properties["h_0"].tolist() == [10, 20]


def test_compressed_pcd_resolves_back_references_across_segments(
    save_file, monkeypatch, assert_chunks_match_file
):
    monkeypatch.setattr(pcd, "LZF_SEGMENT_BYTES", 100)
    rng = np.random.default_rng(0)
    fields = [rng.random(5000), np.tile(rng.random(1000), 5), np.zeros(5000)]
    compressed = lzf.compress(np.array(fields, "<f8").tobytes())
    header = b"FIELDS x y z\nSIZE 8 8 8\nTYPE F F F\nPOINTS 5000\nDATA binary_compressed\n"
    path = save_file("a.pcd", header + struct.pack("<II", len(compressed), 120_000) + compressed)
    assert_array_equal(assert_chunks_match_file(path, 2500)[1].points.T, np.array(fields)[:, 2500:])
    with pytest.raises(InputError, match="not a valid PCD"):
        ChunkedCloudReader(
            save_file("b.pcd", header + struct.pack("<II", 9000, 120_000) + compressed), 2500
        )


def test_e57_scans_are_transformed_by_their_poses(tmp_path, save_file, assert_chunks_match_file):
    pye57 = pytest.importorskip("pye57")
    scan = {"cartesianX": [1.0, 2, 9], "cartesianY": [0.0, 1, 9], "cartesianZ": [0.0, 5, 9]}
    scan = {name: np.array(values) for name, values in scan.items()}
    scan["cartesianInvalidState"] = np.array([0, 0, 2], np.int8)
    colors = {f"color{name}": np.full(3, 200, np.uint8) for name in ("Red", "Green", "Blue")}
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        file.write_scan_raw(scan | colors)
        quarter_turn = np.array([1, 0, 0, 1]) / np.sqrt(2)
        file.write_scan_raw(scan, rotation=quarter_turn, translation=np.array([0, 5403000.001, 0]))

    cloud = read_points(tmp_path / "a.e57")
    expected = [[1, 0, 0], [2, 1, 5], [0, 5403001.001, 0], [-1, 5403002.001, 5]]
    assert_allclose(cloud.points, expected, rtol=0, atol=1e-8)
    assert (cloud.dropped, cloud.properties["scan"].tolist()) == (2, [0, 0, 1, 1])
    assert cloud.colors[:, 0].tolist() == [200, 200, 180, 180]
    assert cloud.viewpoints[:, 1].tolist() == [0, 0, 5403000.001, 5403000.001]
    assert estimate_point_count(tmp_path / "a.e57") == 6
    for chunk_size, scans in (100, [[0, 0], [1, 1]]), (1, [[0], [0], [], [1], [1], []]):
        chunks = assert_chunks_match_file(tmp_path / "a.e57", chunk_size)
        assert [chunk.properties["scan"].tolist() for chunk in chunks] == scans
    with pytest.raises(InputError, match="truncated"):
        read_points(save_file("truncated.e57", (tmp_path / "a.e57").read_bytes()[:-1024]))


def write_and_read_e57(path, *, rotation=(1, 0, 0, 0), limits=None, crs_text="", spherical=False):
    """Round-trip two points, 1 unit from a sensor at (5, 0, 0), with 12-bit color and intensity."""
    libe57 = pytest.importorskip("pye57").libe57
    file = libe57.ImageFile(str(path), "w")

    def make_structure(**children):
        node = libe57.StructureNode(file)
        for name, child in children.items():
            node.set(
                name, libe57.FloatNode(file, child) if isinstance(child, int | float) else child
            )
        return node

    channels = ("colorRed", "colorGreen", "colorBlue")
    fields = {"cartesianX": [1, 0], "cartesianY": [0, 1], "cartesianZ": [0, 0]}
    if spherical:
        angles = {"sphericalAzimuth": [0, np.pi / 2], "sphericalElevation": [0, 0]}
        fields = {"sphericalRange": [1, 1], **angles}
    fields |= {"intensity": [0.2, 1], **dict.fromkeys(channels, (4095, 819))}
    prototype, codecs = make_structure(**dict.fromkeys(fields, 0)), libe57.VectorNode(file, True)
    points = libe57.CompressedVectorNode(file, prototype, codecs)
    rotation_node = make_structure(**dict(zip("wxyz", rotation, strict=True)))
    scan = make_structure(
        points=points,
        pose=make_structure(rotation=rotation_node, translation=make_structure(x=5, y=0, z=0)),
    )
    if limits:
        bounds = zip(("Minimum", "Maximum"), limits, strict=True)
        children = {channel + bound: value for bound, value in bounds for channel in channels}
        scan.set("colorLimits", make_structure(**children))
    file.root().set("coordinateMetadata", libe57.StringNode(file, crs_text))
    file.root().set("data3D", scans := libe57.VectorNode(file, True))
    scans.append(scan)
    buffers, arrays = libe57.VectorSourceDestBuffer(), np.array(list(fields.values()), float)
    for name, values in zip(fields, arrays, strict=True):
        buffers.append(libe57.SourceDestBuffer(file, name, values, 2, True, True))
    writer = points.writer(buffers)
    writer.write(2)
    writer.close()
    file.close()
    return read_points(path)


def test_e57_zero_quaternion_is_identity(tmp_path):
    cloud = write_and_read_e57(tmp_path / "a.e57", rotation=(0, 0, 0, 0))
    assert cloud.points.tolist() == [[6, 0, 0], [5, 1, 0]]


def test_e57_colors_are_scaled_by_color_limits(tmp_path):
    cloud = write_and_read_e57(tmp_path / "a.e57", limits=(0, 4095))
    assert cloud.colors[:, 0].tolist() == [255, 51]


@pytest.mark.parametrize(
    ("limits", "expected_levels"), [((0, 4095), [255, 51]), ((0, 1023), [15, 3])]
)
def test_e57_chunks_share_color_depth_of_their_scan(
    tmp_path, assert_chunks_match_file, limits, expected_levels
):
    cloud = write_and_read_e57(
        tmp_path / "a.e57", limits=limits, spherical=True, crs_text="EPSG:25832"
    )
    assert_allclose(cloud.points, [[6, 0, 0], [5, 1, 0]], atol=1e-15)
    chunks = assert_chunks_match_file(tmp_path / "a.e57", 1)
    assert [chunk.colors[0, 0] for chunk in chunks] == expected_levels


def test_e57_crs_and_intensity_are_written_to_las(tmp_path):
    write_points(write_and_read_e57(tmp_path / "a.e57", crs_text="EPSG:25832"), tmp_path / "a.las")
    las = laspy.read(tmp_path / "a.las")
    assert (las.header.parse_crs().to_epsg(), las.intensity.tolist()) == (25832, [13107, 65535])


def test_pcd_with_only_colors_is_rejected(save_file):
    text = "FIELDS rgb\nSIZE 4\nTYPE U\nPOINTS 2\nDATA ascii\n66051\n263430\n"
    with pytest.raises(InputError, match="no x, y, z"):
        read_points(save_file("a.pcd", text))


def test_missing_pye57_error_gives_install_command(save_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "pye57", None)
    with pytest.raises(DtmreconError, match=r'pip install "\.\[e57\]"'):
        read_points(save_file("a.e57", b"ASTM-E57" + bytes(40)))


@pytest.mark.parametrize(
    "convert_layout",
    [
        lambda points: points.astype(">f8"),
        np.asfortranarray,
        lambda points: points.reshape(5, 8, 3),
        lambda points: np.hstack([points, points]),
        lambda points: np.rec.fromarrays(points.T[::-1], names="Z,Y,X"),
    ],
)
def test_npy_reader_accepts_all_layouts(tmp_path, survey_cloud, convert_layout):
    np.save(tmp_path / "a.npy", convert_layout(survey_cloud.points))
    assert_array_equal(read_points(tmp_path / "a.npy").points, survey_cloud.points)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{"x": 1}]), "pickled"),
        (np.ones((3, 100)), "transpose"),
        (np.ones((5, 3), complex), "save numbers"),
        (np.full((5, 3), np.nan), "none of its 5 rows is finite"),
    ],
)
def test_npy_without_valid_points_is_rejected(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=message):
        read_points(tmp_path / "a.npy")


def test_truncated_npy_error_gives_both_counts(tmp_path, save_file, survey_cloud):
    np.save(tmp_path / "a.npy", survey_cloud.points)
    with pytest.raises(InputError, match="truncated: 40 points declared, 38 present"):
        read_points(save_file("truncated.npy", (tmp_path / "a.npy").read_bytes()[:-30]))
