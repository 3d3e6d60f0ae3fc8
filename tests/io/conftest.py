import numpy as np
import pytest
from numpy.testing import assert_equal

from dtmrecon.core.geometry import Mesh, PointCloud, concatenate_clouds
from dtmrecon.io import ChunkedCloudReader, read_points
from dtmrecon.io.text import parsing


@pytest.fixture
def save_file(tmp_path):
    """A function that saves text or bytes under a file name, and returns the path."""

    def save(name, data):
        path = tmp_path / name
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return save


@pytest.fixture
def assert_chunks_match_file():
    """A function that asserts that a file's chunks equal its `read_points`, and returns them."""

    def assert_match(path, chunk_size):
        chunks, expected = list(ChunkedCloudReader(path, chunk_size)), read_points(path)
        assert_equal(vars(concatenate_clouds(chunks)), vars(expected))
        schemas = [
            [(name, values.dtype) for name, values in cloud.properties.items()]
            for cloud in (expected, *chunks)
        ]
        assert schemas.count(schemas[0]) == len(schemas)
        return chunks

    return assert_match


@pytest.fixture(params=["one block", "many blocks"])
def text_block_size(request, monkeypatch):
    """Runs a test twice: with text parsed as one block, and as many blocks."""
    if request.param == "many blocks":
        monkeypatch.setattr(parsing, "BLOCK_BYTES", 48)


@pytest.fixture
def survey_cloud():
    """40 points at UTM coordinates, rounded to millimeters, with every kind of attribute."""
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(40, 3)) * 5 + [512_000, 5_403_000, 300]).round(3)
    normals = rng.normal(size=(40, 3))
    return PointCloud(
        points,
        normals / np.linalg.norm(normals, axis=1, keepdims=True),
        rng.integers(256, size=(40, 3), dtype=np.uint8),
        properties={"intensity": rng.integers(5000, size=40), "roughness": rng.random(40)},
    )


@pytest.fixture
def octahedron():
    directions = np.vstack([np.eye(3), -np.eye(3)])
    faces = [[0, 1, 2], [1, 3, 2], [3, 4, 2], [4, 0, 2], [1, 0, 5], [3, 1, 5], [4, 3, 5], [0, 4, 5]]
    colors = (np.arange(18).reshape(6, 3) * 15).astype(np.uint8)
    return Mesh(directions * [1.1, 2.2, 3.3], np.array(faces), directions, colors)
