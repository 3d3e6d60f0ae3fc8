"""LAS and LAZ, checked against laspy."""

import multiprocessing
import os
import struct
from dataclasses import replace

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList
from numpy.testing import assert_allclose, assert_array_equal
from support.solids import UTM_OFFSET, sample_unit_sphere

from dtmrecon.core.errors import InputError
from dtmrecon.io import read_points, write_points

WKT = 'PROJCS["WGS 84 / UTM zone 32N"]'


def write_random_las(path, point_format=3, version="1.2"):
    """Write 30 points in which every bit is random, and return the file as laspy reads it."""
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = [0.001, 0.001, 0.0025], [512_000, 5_403_000, 0]
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(WKT))
    header.add_extra_dims(
        [
            laspy.ExtraBytesParams("Echo width", "u2", scales=[0.1], offsets=[5.0]),
            laspy.ExtraBytesParams("triple", "3i2"),
        ]
    )
    dtype = header.point_format.dtype()
    records = np.frombuffer(np.random.default_rng(0).bytes(30 * dtype.itemsize), dtype).copy()
    las = laspy.LasData(header, laspy.PackedPointRecord(records, header.point_format))
    las.write(path)
    return laspy.read(path)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(
    ("point_format", "version"), [(0, "1.2"), (3, "1.2"), (6, "1.4"), (8, "1.4")]
)
def test_subset_preserves_every_bit(tmp_path, suffix, point_format, version):
    source = write_random_las(tmp_path / f"in{suffix}", point_format, version)
    keep_mask = np.arange(30) % 3 > 0
    cloud = read_points(tmp_path / f"in{suffix}")
    assert_array_equal(cloud.points, source.xyz)
    assert write_points(cloud.select(keep_mask), tmp_path / f"out{suffix}") == []

    result = laspy.read(tmp_path / f"out{suffix}")
    assert result.points.array.tobytes() == source.points.array[keep_mask].tobytes()
    assert_array_equal(result.xyz, source.xyz[keep_mask])
    assert_array_equal(result.header.mins, result.xyz.min(axis=0))
    assert result.header.vlrs.get("WktCoordinateSystemVlr")[0].string == WKT
    assert result.header.are_points_compressed == (suffix == ".laz")


def test_new_attributes_are_written_without_modifying_source_header(tmp_path, survey_cloud):
    source = write_random_las(tmp_path / "in.las", point_format=1)
    cloud = read_points(tmp_path / "in.las")
    extended_cloud = replace(
        cloud,
        normals=survey_cloud.normals[:30],
        colors=survey_cloud.colors[:30],
        properties={**cloud.properties, "density": np.linspace(0, 1, 30)},
    )
    write_points(extended_cloud, tmp_path / "out.las")
    result = read_points(tmp_path / "out.las")
    assert_array_equal(result.normals, extended_cloud.normals)
    assert_array_equal(result.colors, extended_cloud.colors)
    for name, values in extended_cloud.properties.items():
        assert_array_equal(result.properties[name], values)
    assert cloud.header.point_format == source.header.point_format
    assert write_points(cloud, tmp_path / "out.ply") == ["coordinate system"]


def test_offset_is_refitted_for_out_of_range_points(tmp_path):
    write_random_las(tmp_path / "in.las")
    cloud = read_points(tmp_path / "in.las")
    moved_cloud = replace(cloud, points=cloud.points / 100 + 3e7)
    write_points(moved_cloud, tmp_path / "out.las")
    assert_allclose(
        read_points(tmp_path / "out.las").points, moved_cloud.points, rtol=0, atol=0.00126
    )


def test_unrepresentable_values_get_extra_dimensions(tmp_path, survey_cloud):
    properties = {"intensity": np.linspace(0, 1, 40), "return_number": np.arange(40)}
    write_points(replace(survey_cloud, properties=properties), tmp_path / "a.las")
    result = read_points(tmp_path / "a.las")
    for name, values in properties.items():
        assert_array_equal(result.properties[f"{name}_2"], values)


def test_all_zero_colors_are_read_as_none(tmp_path):
    las = write_random_las(tmp_path / "a.las")
    las.red = las.green = las.blue = np.zeros(30, np.uint16)
    las.write(tmp_path / "a.las")
    assert read_points(tmp_path / "a.las").colors is None


def test_truncated_las_and_laz_are_rejected(tmp_path, save_file):
    record_size = write_random_las(tmp_path / "a.las").header.point_format.size
    with pytest.raises(InputError, match="truncated: 30 points declared, 28 present"):
        read_points(
            save_file("truncated.las", (tmp_path / "a.las").read_bytes()[: -2 * record_size])
        )
    write_random_las(tmp_path / "a.laz")
    with pytest.raises(InputError, match="truncated: 30 points declared"):
        read_points(save_file("truncated.laz", (tmp_path / "a.laz").read_bytes()[:-300]))


def make_minimal_las(extra_dimensions=(), **header):
    las = laspy.create(**{"point_format": 1, "file_version": "1.2", **header})
    las.add_extra_dims(list(extra_dimensions))
    las.x, las.y, las.z = np.arange(30.0).reshape(3, 10)
    return las


def round_trip_las(source, **extra_properties):
    """Convert `source` to LAS. Return the omitted attributes, and the output as laspy reads it."""
    cloud, output = read_points(source), source.with_name("out.las")
    omitted_names = write_points(
        replace(cloud, properties={**cloud.properties, **extra_properties}), output
    )
    return omitted_names, laspy.read(output)


def test_extra_dimension_named_intensity_round_trips(tmp_path):
    las = make_minimal_las([laspy.ExtraBytesParams("Intensity", "u2")])
    las.intensity, las["Intensity"] = np.arange(10), np.arange(10) + 100
    las.write(tmp_path / "a.las")
    _, result = round_trip_las(tmp_path / "a.las")
    assert result.points.array.tobytes() == las.points.array.tobytes()


def test_no_data_values_are_preserved_when_dimension_is_added(tmp_path):
    las = make_minimal_las([laspy.ExtraBytesParams("depth", "i2", no_data=[-999])])
    las.write(tmp_path / "a.las")
    header = round_trip_las(tmp_path / "a.las", dtm=np.ones(10))[1].header
    depth, dtm = header.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    assert (list(depth.no_data), dtm.no_data) == ([-999], None)


def test_internal_waveform_record_is_preserved_with_its_offset(tmp_path):
    las = make_minimal_las(point_format=9, file_version="1.4")
    las.header.global_encoding.waveform_data_packets_internal = True
    las.evlrs = VLRList([laspy.VLR("a", 1, "", b"first"), laspy.VLR("LASF_Spec", 65535, "", b"~~")])
    las.write(tmp_path / "a.las")
    omitted_names, result = round_trip_las(tmp_path / "a.las", dtm=np.ones(10))
    record_offset = result.header.start_of_waveform_data_packet_record
    record = (tmp_path / "out.las").read_bytes()[record_offset:]
    assert (omitted_names, record[2:11], record[60:62]) == ([], b"LASF_Spec", b"~~")


@pytest.mark.parametrize("location", ["internal", "external"])
def test_dropped_waveforms_are_reported_and_unreferenced(tmp_path, location):
    las = make_minimal_las(point_format=4, file_version="1.3")
    setattr(las.header.global_encoding, f"waveform_data_packets_{location}", True)
    las.header.start_of_waveform_data_packet_record = 9999
    las.write(tmp_path / "a.las")
    omitted_names, result = round_trip_las(tmp_path / "a.las")
    assert omitted_names == ["waveforms"] and result.header.global_encoding.value == 0
    assert result.header.start_of_waveform_data_packet_record == 0


@pytest.mark.parametrize(
    ("offset", "patch"), [(25, b"\0"), (26, "Géomètre".encode()), (58, "Müller".encode("latin-1"))]
)
def test_version_1_0_and_non_ascii_headers_are_writable(tmp_path, save_file, offset, patch):
    # The header has the minor version at byte 25, the system identifier at 26 and the generating
    # software at 58.
    (las := make_minimal_las()).write(tmp_path / "a.las")
    data = (tmp_path / "a.las").read_bytes()
    omitted_names, result = round_trip_las(
        save_file("a.las", data[:offset] + patch + data[offset + len(patch) :])
    )
    assert omitted_names == [] and result.points.array.tobytes() == las.points.array.tobytes()


@pytest.mark.parametrize("outlier_x", [1e8, 1e12, 3e38])
def test_outlier_that_forces_coarse_scale_is_rejected(tmp_path, outlier_x):
    with pytest.raises(InputError, match="remove the distant outliers"):
        write_points(np.vstack([sample_unit_sphere(5000), [[outlier_x, 0, 0]]]), tmp_path / "a.las")
    assert not list(tmp_path.iterdir())


def test_utm_cloud_with_point_at_origin_preserves_centimeters(tmp_path):
    points = np.vstack([50 * sample_unit_sphere(5000) + UTM_OFFSET, [[0, 0, 0]]]).round(2)
    write_points(points, tmp_path / "a.las")
    assert_allclose(laspy.read(tmp_path / "a.las").xyz, points, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("values", "expected"), [(("-2048", "2047"), [0, 65535]), (("0.2", "1.0"), [13107, 65535])]
)
def test_pts_intensity_is_rescaled_to_16_bits(save_file, values, expected):
    path = save_file("a.pts", "2\n1 2 3 {} 9 9 9\n4 5 7 {} 9 9 9\n".format(*values))
    assert round_trip_las(path)[1].intensity.tolist() == expected


def test_pointwise_laz_is_reported_as_unsupported(tmp_path, save_file):
    make_minimal_las().write(tmp_path / "a.laz")
    data = bytearray((tmp_path / "a.laz").read_bytes())
    # The record's data, which starts with the compressor, is 52 bytes after its user ID.
    struct.pack_into("<H", data, data.index(b"laszip encoded") + 52, 1)
    with pytest.raises(InputError, match="from LASzip 1"):
        read_points(save_file("old.laz", bytes(data)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_reads_laz_after_parent(tmp_path):
    write_points(sample_unit_sphere(120_000), path := tmp_path / "a.laz")
    points = read_points(path).points
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(read_points, [path]).get(30).points, points)
