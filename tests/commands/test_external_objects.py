"""Open3D, trimesh, PyVista and pandas objects as inputs of the public functions."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import pyvista
import trimesh
from support.solids import make_torus

import dtmrecon
from dtmrecon.core.arrays import normalize_rows

open3d = pytest.importorskip("open3d", exc_type=ImportError)  # Open3D needs libGL

TORUS = make_torus(16, 8)
POINTS, FACES, NORMALS = TORUS.vertices, TORUS.faces, normalize_rows(TORUS.vertices)
COLORS = np.rint(127 + 90 * POINTS).astype(np.uint8)


def make_open3d_cloud():
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(POINTS))
    cloud.colors, cloud.normals = map(open3d.utility.Vector3dVector, (COLORS / 255, NORMALS))
    return cloud


def make_open3d_mesh():
    cloud, faces = make_open3d_cloud(), open3d.utility.Vector3iVector(FACES)
    mesh = open3d.geometry.TriangleMesh(cloud.points, faces)
    mesh.vertex_colors, mesh.vertex_normals = cloud.colors, cloud.normals
    return mesh


def add_pyvista_attributes(data):
    data["RGB"], data["Normals"] = COLORS, NORMALS
    return data


def make_data_frame():
    names = ["Z", "Y", "X", "red", "green", "blue", "nx", "ny", "nz"]
    columns = dict(zip(names, [*POINTS.T[::-1], *COLORS.T, *NORMALS.T], strict=True))
    # A column "points" becomes an attribute of the frame, like that of a point cloud object.
    return pd.DataFrame({"points": "not coordinates", **columns})


CLOUD_FACTORIES = {
    "Open3D": make_open3d_cloud,
    "Open3D tensors": lambda: open3d.t.geometry.PointCloud.from_legacy(make_open3d_cloud()),
    "trimesh": lambda: trimesh.PointCloud(POINTS, COLORS),
    "PyVista": lambda: add_pyvista_attributes(pyvista.PolyData(POINTS)),
    "pandas": make_data_frame,
    "pandas, nullable": lambda: make_data_frame().convert_dtypes(),
}
MESH_FACTORIES = {
    "Open3D": make_open3d_mesh,
    "Open3D tensors": lambda: open3d.t.geometry.TriangleMesh.from_legacy(make_open3d_mesh()),
    "trimesh": dtmrecon.Mesh(POINTS, FACES, NORMALS, COLORS).to_trimesh,
    "PyVista": lambda: add_pyvista_attributes(pyvista.PolyData.from_regular_faces(POINTS, FACES)),
}


@pytest.mark.parametrize("library", CLOUD_FACTORIES)
def test_cloud_conversion_preserves_colors_and_normals(library, tmp_path):
    source = CLOUD_FACTORIES[library]()
    dtmrecon.write_points(source, tmp_path / "a.ply")
    weighted = dtmrecon.corrupt(source, add_noise=1e-9, weights=np.ones(len(POINTS)))
    for cloud in dtmrecon.read_points(tmp_path / "a.ply"), weighted:
        np.testing.assert_allclose(cloud.points, POINTS, atol=1e-6)
        np.testing.assert_array_equal(cloud.colors, COLORS)
        if library != "trimesh":  # trimesh.PointCloud has no normals
            np.testing.assert_allclose(cloud.normals, NORMALS, atol=1e-6)
    assert dtmrecon.DTM(source, k=1)(POINTS).max() < 1e-6
    assert len(dtmrecon.density([source, source])) == 2 * len(POINTS)


@pytest.mark.parametrize("library", MESH_FACTORIES)
def test_mesh_conversion_preserves_colors_and_normals(library, tmp_path):
    source = MESH_FACTORIES[library]()
    dtmrecon.write_mesh(source, tmp_path / "a.ply")
    for mesh in (
        dtmrecon.read_mesh(tmp_path / "a.ply"),
        dtmrecon.convert(source, tmp_path / "b.ply"),
    ):
        np.testing.assert_allclose(mesh.vertices, POINTS, atol=1e-6)
        np.testing.assert_allclose(mesh.normals, NORMALS, atol=1e-6)
        np.testing.assert_array_equal(mesh.colors, COLORS)
        np.testing.assert_array_equal(mesh.faces, FACES)


@pytest.mark.parametrize(
    "make_cube",
    [
        pyvista.Cube,
        lambda: pyvista.Cube().triangulate().strip(),
        lambda: pyvista.Cube().cast_to_unstructured_grid(),
        lambda: trimesh.Scene(trimesh.creation.box()),
    ],
)
def test_other_cell_types_are_triangulated_without_default_colors(make_cube):
    statistics = dtmrecon.info(make_cube())
    assert statistics["volume"] == pytest.approx(1) and not statistics["colors"]


def test_trimesh_texture_is_sampled_as_colors():
    textured = dtmrecon.simplify(dtmrecon.Mesh(POINTS, FACES, colors=COLORS), texture=128)
    samples = dtmrecon.sample(textured.to_trimesh(), count=500)
    assert np.abs(samples.colors - (127 + 90 * samples.points)).mean() < 3


def test_float_color_rounded_above_one_is_white():
    cloud = make_open3d_cloud().paint_uniform_color([1, 1, 1])
    np.asarray(cloud.colors)[0] += 1e-15
    assert dtmrecon.corrupt(cloud, add_noise=0.1).colors.min() == 255


def test_data_frame_supports_column_selection_and_weights():
    table = make_data_frame().assign(mass=np.arange(len(POINTS)))
    table.loc[3, "X"] = None
    run = dtmrecon.Run()
    actual = dtmrecon.density(table, columns="x,y", weights="mass", run=run)
    finite_rows = table.dropna()
    expected = dtmrecon.density(finite_rows[["X", "Y"]].to_numpy(), weights=finite_rows["mass"])
    assert run.facts["not_finite"] == 1 and np.array_equal(actual, expected)


def test_generic_data_frame_uses_all_columns():
    values = np.random.default_rng(0).random((50, 4))
    for labels in None, list("xyzw"), ["length", "width", "height", "weight"]:
        table = pd.DataFrame(values, columns=labels)
        assert np.array_equal(dtmrecon.DTM(table).points, values)
        assert np.array_equal(dtmrecon.density(table), dtmrecon.density(values))


@pytest.mark.parametrize(
    ("make_source", "message"),
    [
        (open3d.geometry.PointCloud, "no points"),
        (pd.DataFrame, "no points"),
        (lambda: pd.DataFrame(POINTS, columns=list("xxy")), "same name"),
        (lambda: make_data_frame().assign(X="east"), "3 coordinates|no x, y, z"),
        (lambda: pyvista.MultiBlock([pyvista.Cube()]), "a data frame or an array"),
    ],
)
def test_object_without_points_is_rejected(make_source, message):
    with pytest.raises(dtmrecon.InputError, match=message):
        dtmrecon.reconstruct(make_source())


def test_type_detection_imports_no_optional_library():
    code = (
        "import sys, types; from dtmrecon import *\n"
        "info(types.SimpleNamespace(points=[[0, 0, 0]]))\n"
        "assert not {'open3d', 'pandas', 'pyvista', 'sklearn', 'trimesh'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
