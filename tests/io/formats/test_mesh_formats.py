"""Mesh input and output in PLY, OBJ, STL, OFF and GLB, checked against trimesh and Open3D."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose, assert_array_equal
from support.solids import make_torus

from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh
from dtmrecon.io import (
    MESH_SUFFIXES,
    check_mesh_precision,
    precision,
    read_mesh,
    read_points,
    write_mesh,
)
from dtmrecon.io.tables import table

UTM_OFFSET = np.array([512_000.123, 5_403_000.456, 300.789])
parametrize_mesh_formats = pytest.mark.parametrize(
    ("suffix", "ascii"),
    [(suffix, False) for suffix in MESH_SUFFIXES] + [(".ply", True), (".stl", True)],
)


def assert_same_corners(mesh, vertices, faces, colors):
    """Compare positions and colors per face corner, since a reader may renumber the vertices."""
    assert_allclose(np.asarray(vertices)[faces], mesh.vertices[mesh.faces], rtol=0, atol=1e-6)
    if colors is not None:
        assert_array_equal(np.asarray(colors)[faces][..., :3], mesh.colors[mesh.faces])


@parametrize_mesh_formats
def test_trimesh_reads_written_mesh(tmp_path, octahedron, suffix, ascii):
    write_mesh(octahedron, path := tmp_path / f"a{suffix}", ascii=ascii)
    (loaded,) = trimesh.load(path, force="scene", process=False).geometry.values()
    # trimesh ignores COFF's colors, and does not convert GLB's to sRGB.
    colors = loaded.visual.vertex_colors if suffix in (".ply", ".obj") else None
    assert_same_corners(octahedron, loaded.vertices, loaded.faces, colors)


@parametrize_mesh_formats
def test_open3d_reads_written_mesh(tmp_path, octahedron, suffix, ascii):
    open3d = pytest.importorskip("open3d")
    write_mesh(octahedron, path := tmp_path / f"a{suffix}", ascii=ascii)
    loaded = open3d.io.read_triangle_mesh(path)
    # Open3D does not convert GLB's colors to sRGB.
    colors = None if suffix in (".stl", ".glb") else np.rint(np.asarray(loaded.vertex_colors) * 255)
    assert_same_corners(octahedron, loaded.vertices, np.asarray(loaded.triangles), colors)


@parametrize_mesh_formats
def test_normals_and_colors_round_trip(tmp_path, octahedron, suffix, ascii):
    write_mesh(octahedron, path := tmp_path / f"a{suffix}", ascii=ascii)
    mesh = read_mesh(path)
    assert_same_corners(octahedron, mesh.vertices, mesh.faces, mesh.colors)
    assert (mesh.colors is None) == (suffix == ".stl")
    if suffix not in (".stl", ".off"):
        assert_array_equal(mesh.normals, octahedron.normals)


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".off", ".glb"])
def test_utm_coordinates_preserve_millimeters(tmp_path, octahedron, suffix):
    utm_mesh = replace(octahedron, vertices=octahedron.vertices + UTM_OFFSET)
    assert write_mesh(utm_mesh, tmp_path / f"a{suffix}") is None
    assert_allclose(
        read_mesh(tmp_path / f"a{suffix}").vertices, utm_mesh.vertices, rtol=0, atol=1e-6
    )


@pytest.mark.parametrize(
    ("up", "to_y_up"),
    [
        ("x", lambda x, y, z: (-y, x, z)),
        ("y", lambda x, y, z: (x, y, z)),
        ("z", lambda x, y, z: (x, z, -y)),
        ("+Z", lambda x, y, z: (x, z, -y)),
        ("-x", lambda x, y, z: (y, -x, z)),
        ("-y", lambda x, y, z: (x, -y, -z)),
        ("-z", lambda x, y, z: (x, -z, y)),
    ],
)
def test_glb_rotates_up_axis_to_y_and_round_trips(tmp_path, octahedron, up, to_y_up):
    utm_mesh = replace(octahedron, vertices=octahedron.vertices + UTM_OFFSET, crs="EPSG:25832")
    write_mesh(utm_mesh, tmp_path / "a.glb", up=up)
    scene_vertices = trimesh.load(tmp_path / "a.glb", process=False).to_geometry().vertices
    assert_allclose(
        scene_vertices, np.column_stack(to_y_up(*utm_mesh.vertices.T)), rtol=0, atol=1e-6
    )
    restored = read_mesh(tmp_path / "a.glb")
    assert_allclose(restored.vertices, utm_mesh.vertices, rtol=0, atol=1e-6)
    assert_allclose(restored.normals, utm_mesh.normals, atol=1e-6)


@pytest.mark.parametrize("up", ["w", "+-z", "", None])
def test_invalid_up_axis_is_rejected(tmp_path, octahedron, up):
    with pytest.raises(InputError, match="up should be one of x, y, z, -x, -y, -z"):
        write_mesh(octahedron, tmp_path / "a.glb", up=up)


def test_glb_reader_applies_all_node_transforms(tmp_path):
    box, scene = trimesh.creation.box(), trimesh.Scene()
    scene.add_geometry(box, transform=trimesh.transformations.translation_matrix([9, 0, 0]))
    scene.add_geometry(box, transform=np.diag([-2.0, 1, 1, 1]))
    scene.export(tmp_path / "a.glb")
    mesh = read_mesh(tmp_path / "a.glb")
    assert trimesh.Trimesh(mesh.vertices, mesh.faces).volume == pytest.approx(3)
    assert mesh.vertices[:, 0].max() == 9.5


def test_glb_point_cloud_colors_are_converted_to_srgb(tmp_path, octahedron):
    linear_colors = np.tile(np.uint8([0, 55, 255]), (6, 1))
    trimesh.PointCloud(octahedron.vertices, linear_colors).export(tmp_path / "a.glb")
    assert_array_equal(read_points(tmp_path / "a.glb").colors, [[0, 128, 255]] * 6)


def test_compressed_glb_is_rejected(save_file):
    text = json.dumps({"extensionsRequired": ["KHR_draco_mesh_compression"]}).encode()
    sizes = np.array([2, 20 + len(text), len(text)], "<u4").tobytes()
    with pytest.raises(InputError, match=r"draco.*uncompressed"):
        read_mesh(save_file("a.glb", b"glTF" + sizes + b"JSON" + text))


def test_stl_far_from_origin_requires_recenter(tmp_path, octahedron):
    utm_mesh = replace(octahedron, vertices=octahedron.vertices + UTM_OFFSET)
    path = tmp_path / "a.stl"
    with pytest.raises(InputError, match=r"a\.stl: .* up to 0\.25; add --recenter"):
        write_mesh(utm_mesh, path)
    assert not path.exists()
    shift = write_mesh(utm_mesh, path, recenter=True)
    mesh = read_mesh(path)
    assert_same_corners(utm_mesh, mesh.vertices - shift, mesh.faces, None)


def test_stl_precision_check_rejects_utm_coordinates(survey_cloud):
    with_outliers = np.vstack([survey_cloud.points, np.zeros((6, 3))])
    wide_tile = (survey_cloud.points - UTM_OFFSET) * 2000 + UTM_OFFSET
    for points in survey_cloud.points, with_outliers, wide_tile:
        with pytest.raises(InputError, match="--recenter"):
            check_mesh_precision("a.STL", points, recenter=False)
    check_mesh_precision("a.stl", survey_cloud.points, recenter=True)
    check_mesh_precision("a.glb", survey_cloud.points, recenter=False)
    for scale in 1e-6, 1, 1e6:
        check_mesh_precision(
            "a.stl", (survey_cloud.points - UTM_OFFSET + 20) * scale, recenter=False
        )


def test_stl_welds_vertices_in_order_of_first_occurrence(tmp_path, save_file, octahedron):
    write_mesh(octahedron, tmp_path / "a.stl")
    # A binary file may start with "solid", as an ASCII file does.
    data = b"solid" + (tmp_path / "a.stl").read_bytes()[5:]
    assert_array_equal(read_mesh(save_file("b.STL", data)).faces, octahedron.faces)
    with pytest.raises(InputError, match="truncated: 8 triangles declared, 7 present"):
        read_mesh(save_file("b.stl", data[:-10]))
    write_mesh(octahedron, tmp_path / "a.stl", ascii=True)
    with pytest.raises(InputError, match="truncated"):
        read_mesh(save_file("b.stl", (tmp_path / "a.stl").read_bytes()[:-15]))


def test_obj_reader_accepts_all_reference_forms(save_file):
    text = (
        "mtllib absent.mtl\r\nv 0 0 0\r\nv 1 0 0 1.0\r\n  v 0 1 0 # third\r\nvt 0 0\r\nvn 0 0 1\r\n"
        "f -3 -2 -1\r\nv 1 1 0\r\nv 7 7 7\r\nusemtl stone\r\nf 2/1/1 4//1 \\\r\n -3/1\r\nl 1 2\r\n"
    )
    mesh = read_mesh(save_file("a.obj", text))
    assert mesh.vertices.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0], [7, 7, 7]]
    assert mesh.faces.tolist() == [[0, 1, 2], [1, 3, 2]]
    with pytest.raises(InputError, match="line 3: 'x' is not a number"):
        read_mesh(save_file("a.obj", "# cube\nv 0 0 0\nv 1 x 0\n"))


@pytest.mark.parametrize("header", ["OFF\n3 1 0", "OFF3 1 0", "# scan\n\nOFF # a\n\n3 1", "3 1 3"])
def test_off_reader_accepts_header_variants(save_file, header):
    text = f"{header}\n0 0 0\n1 0 0\n\n0 1 0\n3 0 1 2 255 0 0\n"
    assert read_mesh(save_file("a.off", text)).faces.tolist() == [[0, 1, 2]]
    with pytest.raises(InputError, match="truncated: 3 vertices declared, 2 present"):
        read_mesh(save_file("a.off", text.partition("\n\n0 1 0")[0]))


@pytest.mark.parametrize("seed", range(8))
def test_concave_polygon_is_triangulated_exactly(save_file, seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 15, endpoint=False)
    polygon = rng.uniform(0.2, 1, 15) * np.exp(1j * angles)
    basis = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    vertices = np.column_stack([polygon.real, polygon.imag]) @ basis[:2]
    text = "".join(f"v {x} {y} {z}\n" for x, y, z in vertices)
    mesh = read_mesh(save_file("a.obj", text + "f " + " ".join(map(str, range(1, 16)))))
    a, b, c = mesh.vertices[mesh.faces.T]
    areas = np.cross(b - a, c - a) @ np.cross(*basis[:2])
    assert (areas > 0).all()
    assert areas.sum() == pytest.approx((polygon.conj() * np.roll(polygon, -1)).imag.sum())


def test_read_mesh_rejects_point_cloud(save_file):
    with pytest.raises(InputError, match="no faces"):
        read_mesh(save_file("a.obj", "v 1 2 3\n"))


def test_stl_reader_accepts_zero_padding(tmp_path, save_file, octahedron):
    write_mesh(octahedron, tmp_path / "a.stl")
    padded_data = (tmp_path / "a.stl").read_bytes() + bytes(540)
    assert len(read_mesh(save_file("b.stl", padded_data)).faces) == 8


def test_off_reader_ignores_trailing_edges(save_file):
    text = "OFF\n3 1 3\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n0 1\n1 2\n2 0\n"
    assert read_mesh(save_file("a.off", text)).faces.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("name", ["a.stl", "a.glb"])
def test_distant_outlier_does_not_reduce_float32_precision(tmp_path, name):
    torus = make_torus()
    with_outlier = Mesh(
        np.vstack([torus.vertices + UTM_OFFSET, np.eye(3)]),
        np.vstack([torus.faces, len(torus.vertices) + np.arange(3)]),
    )
    if is_stl := name == "a.stl":
        with pytest.raises(InputError, match="add --recenter"):
            write_mesh(with_outlier, tmp_path / name)
    shift = write_mesh(with_outlier, tmp_path / name, recenter=is_stl)
    restored = read_mesh(tmp_path / name)
    corners = restored.vertices[restored.faces[:-1]] - (shift if is_stl else 0)
    assert_allclose(corners, with_outlier.vertices[torus.faces], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["a.stl", "a.glb"])
def test_component_distance_beyond_float32_precision_is_rejected(tmp_path, name):
    torus = make_torus()
    two_tori = Mesh(
        np.vstack([torus.vertices + UTM_OFFSET, torus.vertices]),
        np.vstack([torus.faces, torus.faces + len(torus.vertices)]),
    )
    with pytest.raises(InputError, match=r"would distort \d+% of its triangles; write .ply"):
        write_mesh(two_tori, tmp_path / name, recenter=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", MESH_SUFFIXES)
def test_memory_mapped_faces_are_written_without_copy(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(table.iter_row_blocks, "__defaults__", (500,))
    monkeypatch.setattr(table, "GATHER_WINDOW_ROW_COUNT", 300)
    monkeypatch.setattr(precision, "MAX_SAMPLE_SIZE", 100)
    rng = np.random.default_rng(0)
    np.save(tmp_path / "faces.npy", rng.integers(1000, size=(40_000, 3)))
    mesh = Mesh(rng.random((1000, 3)), np.load(tmp_path / "faces.npy", mmap_mode="r")[:, ::-1])
    # A first, small write triggers the lazy imports, so that they are not measured.
    write_mesh(replace(mesh, faces=mesh.faces[:1]), path := tmp_path / f"a{suffix}")
    tracemalloc.start()
    try:
        write_mesh(mesh, path)
        assert tracemalloc.get_traced_memory()[1] < mesh.faces.nbytes / 3
    finally:
        tracemalloc.stop()
    restored = read_mesh(path)
    assert_same_corners(mesh, restored.vertices, restored.faces, None)
