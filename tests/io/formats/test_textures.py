"""Textured meshes in GLB and OBJ, checked against trimesh."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose, assert_array_equal

from dtmrecon import DtmreconError, InputError, io
from dtmrecon.core import crs
from dtmrecon.core.geometry import Mesh, Texture

IMAGE = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)


@pytest.fixture
def mesh(octahedron):
    """An octahedron whose 24 face corners map to the centers of 24 distinct texels."""
    rows, columns = np.divmod(np.arange(24), 6)
    uv = np.column_stack([(columns + 0.5) / 6, (rows + 0.5) / 4])
    return replace(octahedron, texture=Texture(uv, np.arange(24).reshape(8, 3), IMAGE))


@pytest.mark.parametrize("name", ["a.glb", "a.obj", "-my scan #2\nmap_Kd é.OBJ"])
@pytest.mark.parametrize("has_normals", [True, False])
def test_each_corner_samples_its_texel(tmp_path, mesh, name, has_normals):
    io.write_mesh(mesh if has_normals else replace(mesh, normals=None), path := tmp_path / name)
    assert set(tmp_path.iterdir()) == {path, *io.get_sidecar_paths(path)}
    (loaded,) = trimesh.load(path, force="scene", process=False).geometry.values()
    material = loaded.visual.material
    image = np.asarray(material.baseColorTexture if name == "a.glb" else material.image)
    u, v = loaded.visual.uv[loaded.faces.ravel()].T
    assert_array_equal(image[((1 - v) * 4).astype(int), (u * 6).astype(int)], IMAGE.reshape(-1, 3))
    assert_allclose(loaded.triangles, mesh.vertices[mesh.faces], atol=1e-6)
    assert b"COLOR_0" not in path.read_bytes()
    assert_array_equal(io.read_mesh(path).faces, mesh.faces)


def test_sidecar_names_are_sanitized():
    names = [path.name for path in io.get_sidecar_paths("out/-a b#\n.obj")]
    assert names == ["_a_b__.mtl", "_a_b__.texture.png"]


def test_touching_components_stay_separate_with_texture_colors(tmp_path):
    vertices = np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 0], [0, -1, 0], [1, 0, 0]])
    faces, uv = np.arange(6).reshape(2, 3), np.array([[0.05, 0.1], [0.95, 0.4]])
    texture = Texture(uv, faces // 3, IMAGE)
    io.write_mesh(Mesh(vertices, faces, texture=texture), tmp_path / "a.glb")
    restored = io.read_mesh(tmp_path / "a.glb")
    assert_array_equal(restored.faces, faces)
    assert_array_equal(restored.colors, IMAGE[[0, 1], [0, 5]].repeat(3, axis=0))


@pytest.mark.parametrize("blocked_name", ["a.mtl", "a.texture.png"])
def test_obj_and_sidecars_are_written_atomically(tmp_path, mesh, blocked_name):
    (tmp_path / blocked_name).mkdir()
    with pytest.raises(DtmreconError, match=f"{blocked_name}: this is a directory"):
        io.write_mesh(mesh, tmp_path / "a.obj")
    assert [path.name for path in tmp_path.iterdir()] == [blocked_name]


def test_formats_without_textures_report_omission(mesh):
    suffixes = [
        suffix
        for suffix in io.MESH_SUFFIXES
        if "texture" in io.list_omitted_mesh_attributes(mesh, "a" + suffix, recenter=False)
    ]
    assert suffixes == [".ply", ".stl", ".off"]


def test_scaling_preserves_texture(mesh):
    assert crs.scale_geometry(mesh, np.array([1.0, 1, 2])).texture is mesh.texture


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"uv": np.full((24, 2), np.nan)}, "must be finite"),
        ({"uv": np.full((24, 2), 1.5)}, "between 0 and 1"),
        ({"corners": np.zeros((7, 3), int)}, "one row per face"),
        ({"corners": np.full((8, 3), 24)}, "0 to 23"),
        ({"image": IMAGE / 255}, "must be uint8"),
    ],
)
def test_invalid_texture_is_rejected(tmp_path, mesh, changes, message):
    with pytest.raises(InputError, match=message):
        io.write_mesh(replace(mesh, texture=replace(mesh.texture, **changes)), tmp_path / "a.obj")
    assert not list(tmp_path.iterdir())
