"""Chunked reading and writing give the same result as processing a whole file."""

import bz2
import gzip
import lzma

import laspy
import numpy as np
import pytest

from dtmrecon import InputError, PointCloud, io
from dtmrecon.core.geometry import concatenate_clouds
from dtmrecon.io import files
from dtmrecon.io.text import parsing

RNG = np.random.default_rng(0)
CLOUD = PointCloud(
    RNG.normal(size=(9000, 3)).round(4),
    colors=RNG.integers(256, size=(9000, 3), dtype=np.uint8),
    properties={"time": RNG.random(9000)},
)
LINES = [";".join(f"{value:.4f}".replace(".", ",") for value in point) for point in CLOUD.points]


def read_in_chunks(path, **options):
    chunks = list(io.ChunkedCloudReader(path, 1000, **options))
    assert len(chunks) > 3
    return concatenate_clouds(chunks)


@pytest.mark.parametrize(
    "name", ["a.ply", "ascii.ply", "a.xyz", "a.csv", "a.las", "a.laz", "a.npy"]
)
def test_chunked_io_matches_whole_file_io(tmp_path, name):
    whole_path, chunked_path, ascii = tmp_path / name, tmp_path / f"2{name}", "ascii" in name
    io.write_points(CLOUD, whole_path, ascii=ascii)
    chunks = [CLOUD.select(slice(start, start + 2000)) for start in range(0, len(CLOUD), 2000)]
    io.write_point_chunks(lambda: chunks, chunked_path, ascii=ascii)
    # laspy's header depends on the sequence of writes, so LAS is compared after it.
    start_offset = -100_000 if ".la" in name else 0
    assert chunked_path.read_bytes()[start_offset:] == whole_path.read_bytes()[start_offset:]
    np.testing.assert_array_equal(
        read_in_chunks(chunked_path).points, io.read_points(whole_path).points
    )
    assert io.estimate_point_count(whole_path) == pytest.approx(len(CLOUD), rel=0.05)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_chunked_text_handles_title_count_lines_and_nan_chunks(tmp_path, encoding):
    nan_lines = ["nan;nan;nan"] * 9000
    lines = [
        "Survey of the quarry",
        "X;Y;Z",
        "4000",
        *LINES[:4000],
        "14000",
        *nan_lines,
        *LINES[4000:],
    ]
    (tmp_path / "a.txt").write_text("\r\n".join(lines), encoding)
    cloud = read_in_chunks(tmp_path / "a.txt")
    np.testing.assert_array_equal(cloud.points, CLOUD.points)
    assert cloud.dropped == 9000


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["9001", *LINES], "9001 points declared, 9000 present"),
        (["x;y;z", *LINES[:8000], "1,5;oops;2,5", *LINES[8000:]], "line 8002"),
    ],
)
def test_error_in_late_chunk_reports_line_or_count(tmp_path, lines, message):
    (tmp_path / "a.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match=message):
        read_in_chunks(tmp_path / "a.txt")


def test_truncated_ascii_ply_reports_both_counts(tmp_path):
    io.write_points(CLOUD, path := tmp_path / "a.ply", ascii=True)
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-10]))
    with pytest.raises(InputError, match="9000 vertices declared, 8990 present"):
        read_in_chunks(path)


@pytest.mark.parametrize("name", ["a.ply", "a.las"])
def test_column_with_integral_first_chunk_is_not_rounded(tmp_path, name):
    chunks = [
        PointCloud(np.eye(3), properties={"intensity": np.array(values, float)})
        for values in ([1, 2, 3], [0.5, 1, 2])
    ]
    io.write_point_chunks(lambda: chunks, tmp_path / name)
    properties = io.read_points(tmp_path / name).properties
    assert properties.get("intensity_2", properties["intensity"]).tolist() == [1, 2, 3, 0.5, 1, 2]


@pytest.mark.parametrize(
    ("early_value", "last_value", "expected"),
    [(0, 0, None), (200, 200, [200, 200]), (200, 60_000, [0, 234]), (0, 60_000, [0, 234])],
)
def test_las_color_depth_is_inferred_from_all_chunks(tmp_path, early_value, last_value, expected):
    las = laspy.create(point_format=2)
    las.x, las.y, las.z = CLOUD.points.T
    las.red = las.green = las.blue = np.r_[np.full(8999, early_value), last_value]
    las.write(path := tmp_path / "a.las")
    for cloud in (read_in_chunks(path), io.read_points(path)):
        assert (None if cloud.colors is None else cloud.colors[[0, -1], 0].tolist()) == expected


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".BZ2", bz2), (".xz", lzma)])
@pytest.mark.parametrize("name", ["a.ply", "ascii.ply", "a.csv"])
def test_compressed_files_are_read_whole_and_in_chunks(tmp_path, save_file, name, suffix, module):
    io.write_points(CLOUD, tmp_path / name, ascii="ascii" in name)
    path = save_file(name + suffix, data := module.compress((tmp_path / name).read_bytes()))
    for cloud in (read_in_chunks(path), io.read_points(path)):
        np.testing.assert_array_equal(cloud.points, CLOUD.points)
    with pytest.raises(InputError, match="not a valid"):
        io.read_points(save_file(name + suffix, data[:-100]))


def test_excessive_compression_ratio_is_rejected(save_file, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNCHECKED_BYTES", 100_000)
    with pytest.raises(InputError, match="decompresses to over 200 times"):
        io.read_points(save_file("a.xyz.gz", gzip.compress(b"1 2 3\n" * 500_000)))


def test_ascii_ply_records_can_span_lines(save_file):
    header = "ply\nformat ascii 1.0\nelement vertex 9000\n"
    header += "".join(f"property double {axis}\n" for axis in "xyz") + "end_header\n"
    path = save_file("a.ply", header + "".join(f"{x} {y}\n{z}\n" for x, y, z in CLOUD.points))
    for cloud in (read_in_chunks(path), io.read_points(path)):
        np.testing.assert_array_equal(cloud.points, CLOUD.points)


@pytest.mark.parametrize("separator", [",", ";", " "])
def test_column_with_one_text_cell_keeps_all_cells_verbatim(tmp_path, monkeypatch, separator):
    monkeypatch.setattr(parsing, "BLOCK_BYTES", 5000)
    codes = RNG.choice(["007", "1.10", "12E3", "+5", "NA", "None"], len(CLOUD)).tolist()
    codes[8000] = "kerb"
    rows = [["x", "y", "z", "code"], *zip(*CLOUD.points.T.astype(str), codes, strict=True)]
    (path := tmp_path / "a.txt").write_text("\n# a note\n".join(map(separator.join, rows)))
    io.write_points(io.read_points(path), copy_path := tmp_path / "b.csv")
    for cloud in io.read_points(path), read_in_chunks(path), io.read_points(copy_path):
        assert cloud.properties["code"].tolist() == codes
