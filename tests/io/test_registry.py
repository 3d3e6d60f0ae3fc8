"""The format registry is consistent, and each declared capability matches the format's behavior."""

import gzip
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pyproj import CRS

from dtmrecon import Field, Grid, InputError, Texture, io
from dtmrecon.io import registry
from dtmrecon.io.registry import CoordinatePrecision, StreamingReader

UTM = CRS("EPSG:25832")
UTM_OFFSET = np.array([512_000.001, 5_403_000.001, 300])


@pytest.mark.parametrize("formats", [registry.FORMATS, registry.IMAGE_FORMATS])
def test_suffixes_are_unique_and_lowercase(formats):
    suffixes = [suffix for entry in formats for suffix in entry.suffixes]
    assert len(set(suffixes)) == len(suffixes)
    assert all(suffix.startswith(".") and suffix == suffix.lower() for suffix in suffixes)


def test_suffix_lists_match_documented_formats():
    assert io.OUTPUT_SUFFIXES == {
        "mesh": (".ply", ".obj", ".stl", ".off", ".glb"),
        "cloud": (".ply", ".xyz", ".csv", ".las", ".laz", ".npy"),
        "field": (".npz", ".vti"),
        "heights": (".tif", ".tiff"),
        "table": (".csv",),
    }
    assert io.TEXTURED_SUFFIXES == (".obj", ".glb")
    assert io.HEIGHT_SUFFIXES == (".tif", ".tiff")
    assert " ".join(io.CLOUD_SUFFIXES) == (
        ".ply .xyz .xyzn .xyzrgb .csv .tsv .txt .asc .pts .pwn .las .laz .pcd .e57 .ptx .bin "
        ".npy .obj .stl .off .glb"
    )


@pytest.mark.parametrize("suffix", registry.CLOUD_WRITERS)
def test_cloud_writer_stores_crs_as_declared(tmp_path, survey_cloud, suffix):
    stores_crs = registry.CLOUD_WRITERS[suffix].stores_crs
    omitted = io.write_points(replace(survey_cloud, crs=UTM), path := tmp_path / f"a{suffix}")
    assert io.read_points(path).crs == (UTM if stores_crs else None)
    assert ("coordinate system" not in omitted) == stores_crs


@pytest.mark.parametrize("suffix", registry.MESH_WRITERS)
def test_mesh_writer_stores_colors_and_crs_as_declared(tmp_path, octahedron, suffix):
    writer, mesh = registry.MESH_WRITERS[suffix], replace(octahedron, crs=UTM)
    io.write_mesh(mesh, path := tmp_path / f"a{suffix}")
    result, omitted = (
        io.read_mesh(path),
        io.list_omitted_mesh_attributes(mesh, path, recenter=False),
    )
    assert (result.colors is not None) == writer.stores_colors == ("colors" not in omitted)
    assert (result.crs == UTM) == writer.stores_crs == ("coordinate system" not in omitted)


@pytest.mark.parametrize("suffix", registry.MESH_WRITERS)
def test_mesh_writer_stores_texture_and_sidecars_as_declared(tmp_path, octahedron, suffix):
    uv = np.linspace(0, 1, 12).reshape(6, 2)
    texture = Texture(uv, octahedron.faces, np.full((2, 2, 3), 99, np.uint8))
    mesh = replace(octahedron, texture=texture)
    io.write_mesh(mesh, path := tmp_path / f"a{suffix}")
    assert set(tmp_path.iterdir()) == {path, *io.get_sidecar_paths(path)}
    has_png = any(b"\x89PNG" in entry.read_bytes() for entry in tmp_path.iterdir())
    omitted = io.list_omitted_mesh_attributes(mesh, path, recenter=False)
    assert has_png == registry.MESH_WRITERS[suffix].stores_texture == ("texture" not in omitted)


@pytest.mark.parametrize("suffix", registry.MESH_WRITERS)
def test_mesh_writer_has_declared_precision(tmp_path, octahedron, suffix):
    precision, path = registry.MESH_WRITERS[suffix].precision, tmp_path / f"a{suffix}"
    mesh = replace(octahedron, vertices=octahedron.vertices + UTM_OFFSET)
    if precision is CoordinatePrecision.FLOAT32:
        with pytest.raises(InputError, match="add --recenter"):
            io.check_mesh_precision(path, mesh.vertices, recenter=False)
        with pytest.raises(InputError, match="add --recenter"):
            io.write_mesh(mesh, path)
        return
    io.check_mesh_precision(path, mesh.vertices, recenter=False)
    io.write_mesh(mesh, path)
    result = io.read_mesh(path)
    tolerance = 0 if precision is CoordinatePrecision.FLOAT64 else 1e-6
    assert_allclose(
        result.vertices[result.faces], mesh.vertices[mesh.faces], rtol=0, atol=tolerance
    )


@pytest.mark.parametrize("suffix", registry.FIELD_WRITERS)
def test_field_writer_stores_crs_as_declared(tmp_path, suffix):
    field = Field(Grid([0, 0, 0], 1, [2, 2, 2]), np.ones((2, 2, 2)), 0.1, 9, 0.2)
    io.write_field(field, plain_path := tmp_path / f"a{suffix}")
    io.write_field(replace(field, crs=UTM), crs_path := tmp_path / f"b{suffix}")
    is_different = plain_path.read_bytes() != crs_path.read_bytes()
    assert is_different == registry.FIELD_WRITERS[suffix].stores_crs


@pytest.mark.parametrize("suffix", sorted({*registry.CLOUD_WRITERS, *registry.MESH_WRITERS}))
def test_reader_streams_and_decompresses_as_declared(
    tmp_path, save_file, survey_cloud, octahedron, suffix
):
    file_format, path = registry.FORMATS_BY_SUFFIX[suffix], tmp_path / f"a{suffix}"
    if file_format.cloud_writer:
        io.write_points(survey_cloud, path)
    else:
        io.write_mesh(octahedron, path)
    points = io.read_points(path).points

    if isinstance(file_format.reader, StreamingReader):
        assert io.estimate_point_count(path) == pytest.approx(len(points), abs=1)
        assert sum(map(len, io.ChunkedCloudReader(path, 7))) == len(points)
    else:
        assert io.estimate_point_count(path) is None
        with pytest.raises(InputError, match="cannot be read in chunks"):
            io.ChunkedCloudReader(path, 7)

    compressed_path = save_file(f"{path.name}.gz", gzip.compress(path.read_bytes()))
    if file_format.supports_compression:
        assert_array_equal(io.read_points(compressed_path).points, points)
    else:
        with pytest.raises(InputError, match="decompress it first"):
            io.read_points(compressed_path)


@pytest.mark.parametrize("suffix", io.IMAGE_SUFFIXES)
def test_image_is_written_in_format_of_its_suffix(tmp_path, suffix):
    io.write_image(Image.new("RGBA", (4, 3)), path := tmp_path / f"a{suffix}")
    with Image.open(path) as image:
        assert (image.format, image.size) == (Image.registered_extensions()[suffix], (4, 3))


@pytest.mark.parametrize("suffix", registry.MESH_SUFFIXES)
def test_reading_mesh_does_not_import_numba(tmp_path, octahedron, suffix):
    """That import would double the time to convert a small file."""
    io.write_mesh(octahedron, path := tmp_path / f"mesh{suffix}")
    code = "import sys, dtmrecon; dtmrecon.read_mesh(sys.argv[1]); print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).strip() == "False"
