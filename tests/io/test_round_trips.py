"""Round trips of clouds, meshes, tables and fields through each writable format."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Field, Grid, Mesh, PointCloud
from dtmrecon.io import (
    read_field,
    read_mesh,
    read_points,
    write_field,
    write_mesh,
    write_points,
    write_table,
)

quick_settings = settings(
    derandomize=True,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def make_points_strategy(dimension=3, max_coordinate=1e99):
    return arrays(
        float,
        st.tuples(st.integers(1, 12), st.just(dimension)),
        elements=st.floats(-max_coordinate, max_coordinate),
    )


@pytest.mark.parametrize("name", ["a.ply", "ascii.ply", "a.xyz", "a.csv", "a.npy"])
@quick_settings
@given(data=st.data(), dimension=st.integers(1, 5))
def test_points_round_trip_exactly(tmp_path, name, data, dimension):
    points = data.draw(make_points_strategy(dimension))
    assert write_points(points, tmp_path / name, ascii="ascii" in name) == []
    cloud = read_points(
        tmp_path / name, any_dimension=True, columns="all" if dimension > 3 else None
    )
    assert (cloud.points.shape, cloud.points.tobytes()) == (points.shape, points.tobytes())


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@quick_settings
@given(points=make_points_strategy(max_coordinate=1e9))
def test_las_round_trip_is_within_quantization_step(tmp_path, name, points):
    try:
        write_points(points, tmp_path / name)
    except InputError as error:
        # Allowed only for a gap that is small relative to the extent, or below any LAS scale.
        gaps = np.concatenate([np.diff(np.unique(column)) for column in points.T])
        assert "need a precision" in str(error)
        assert gaps.min() < 0.11 * np.ptp(points, axis=0).max() + 1e-6 * abs(points).max() + 1e-290
        return
    tolerance = 3e-9 * np.ptp(points, axis=0).max() + 1e-14 * (np.abs(points).max() or 1) + 1e-299
    assert_allclose(read_points(tmp_path / name).points, points, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["a.ply", "ascii.ply", "a.xyz", "a.csv", "a.las", "a.laz"])
@quick_settings
@given(data=st.data(), dtype=st.sampled_from(["?", "i1", "u2", "i4", "u4", "f4", ">f8"]))
def test_attributes_round_trip(tmp_path, survey_cloud, name, data, dtype):
    values = data.draw(arrays(dtype, 40))
    properties = {**survey_cloud.properties, "extra": values}
    cloud = replace(survey_cloud, weights=np.linspace(1, 2, 40), properties=properties)
    assert write_points(cloud, tmp_path / name, ascii="ascii" in name) == []
    result = read_points(tmp_path / name, weights="weight")
    assert_allclose(result.points, cloud.points, rtol=0, atol=1e-8)
    for attribute in "normals", "colors", "weights":
        assert_array_equal(getattr(result, attribute), getattr(cloud, attribute))
    for property_name, column in properties.items():
        assert_array_equal(result.properties[property_name].astype(column.dtype), column)


@pytest.mark.parametrize(
    "name", ["a.ply", "ascii.ply", "a.obj", "a.off", "a.stl", "ascii.stl", "a.glb"]
)
@quick_settings
@given(data=st.data())
def test_mesh_round_trip(tmp_path, name, data):
    vertices = data.draw(make_points_strategy(max_coordinate=1e6)).round(12)
    faces = data.draw(arrays(np.int32, (4, 3), elements=st.integers(0, len(vertices) - 1)))
    is_float32 = name.endswith((".stl", ".glb"))
    mesh = Mesh(vertices, faces)
    try:
        shift = write_mesh(mesh, tmp_path / name, ascii="ascii" in name, recenter=is_float32)
    except InputError as error:
        # Allowed only if a triangle is tiny relative to the mesh.
        sizes = np.ptp(vertices[faces], axis=1).max(axis=1)
        assert is_float32 and "would distort" in str(error)
        assert sizes[sizes > 0].min() < 1e-6 * np.ptp(vertices, axis=0).max()
        return
    result = read_mesh(tmp_path / name)
    expected = vertices + shift if is_float32 else vertices
    tolerance = 2e-7 * is_float32 * np.abs(expected).max()
    assert_allclose(result.vertices[result.faces], expected[faces], rtol=0, atol=tolerance)


def test_write_points_reports_omitted_attributes(tmp_path, survey_cloud):
    properties = {"note": np.array(["kerb"] * 40), "time": np.arange(40) + 2**60}
    cloud = replace(survey_cloud, properties=properties)
    omitted = {
        suffix: write_points(cloud, tmp_path / f"a.{suffix}")
        for suffix in ("ply", "xyz", "csv", "las", "npy")
    }
    assert omitted == {
        "ply": ["note", "time"],
        "xyz": ["note"],
        "csv": [],
        "las": ["note"],
        "npy": ["normals", "colors", "note", "time"],
    }


@pytest.mark.parametrize("name", ["a.ply", "a.xyz", "a.csv", "a.las"])
def test_special_characters_in_property_names_keep_header_valid(tmp_path, survey_cloud, name):
    property_names = [
        "x",
        "a b",
        "end_header\nelement face 9",
        'say "a,b"',
        "höhe",
        "=1+1",
        "n" * 50,
    ]
    cloud = PointCloud(
        survey_cloud.points,
        properties={
            property_name: np.full(40, i + 0.5) for i, property_name in enumerate(property_names)
        },
    )
    write_points(cloud, tmp_path / name)
    result = read_points(tmp_path / name)
    assert_allclose(result.points, survey_cloud.points, rtol=0, atol=1e-8)
    assert [column[0] for column in result.properties.values()][-7:] == [i + 0.5 for i in range(7)]


def test_csv_text_cells_round_trip_and_escape_formulas(tmp_path, text_block_size):
    notes = ["=SUM(A1)", "a,b", 'say "hi"', "two\nlines", "# 3", "höhe", ""]
    columns = {"note": notes, "x": np.arange(7) / 2, "g": np.ones((7, 2))}
    write_table(columns, tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    assert rows[:2] == [["note", "x", "g_0", "g_1"], ["'=SUM(A1)", "0.0", "1.0", "1.0"]]
    assert read_points(tmp_path / "a.csv").properties["note"].tolist() == notes


@pytest.fixture(params=[(3, 4, 11), (5, 2)])
def field(request):
    shape = request.param
    grid = Grid([512000.001, -2, 3][: len(shape)], 0.1, shape)
    return Field(grid, np.random.default_rng(0).random(shape), 0.01, 1000, 0.3, 4.0)


def test_field_round_trip(tmp_path, field):
    write_field(field, tmp_path / "a.npz")
    result = read_field(tmp_path / "a.npz")
    assert_array_equal(result.values, field.values)
    assert vars(replace(result, values=None)) == vars(replace(field, values=None))


def test_read_field_rejects_invalid_archives(tmp_path, save_file, field):
    write_field(field, path := tmp_path / "a.npz")
    with np.load(path) as archive:
        valid_arrays = dict(archive)
    with pytest.raises(InputError, match="not a valid field"):
        read_field(save_file("cut.npz", path.read_bytes()[:-100]))
    for invalid_arrays, message in (
        ({"values": field.values}, "not a saved field"),
        (valid_arrays | {"format_version": 2}, "format version 2"),
        (valid_arrays | {"values": np.ones(3)}, "do not match the grid's shape"),
        (valid_arrays | {"values": np.array([{}])}, "not a valid field"),
    ):
        np.savez(path, **invalid_arrays)
        with pytest.raises(InputError, match=message):
            read_field(path)


def test_vti_opens_in_vtk(tmp_path, field):
    reader = pytest.importorskip("vtkmodules.vtkIOXML").vtkXMLImageDataReader()
    write_field(field, tmp_path / "a.vti")
    reader.SetFileName(str(tmp_path / "a.vti"))
    reader.Update()
    image = reader.GetOutput()
    assert image.GetFieldData().GetArray("eta").GetValue(0) == field.eta
    assert image.GetNumberOfPoints() == field.grid.size
    for position, value in zip(
        field.grid.get_positions(np.arange(field.grid.size)), field.values.flat, strict=True
    ):
        node = image.FindPoint([*position, 0][:3])
        assert image.GetPointData().GetScalars().GetValue(node) == value
