"""Gaussian splat files, uncompressed and compressed."""

import numpy as np
import pytest
from scipy.special import expit
from support.splat_files import (
    POSITION_COLUMNS,
    ROTATION_COLUMNS,
    SCALE_COLUMNS,
    SH_DC_COLUMNS,
    make_disk_splats,
    stack_columns,
    write_compressed_splats,
    write_uncompressed_splats,
)

import dtmrecon
from dtmrecon import io
from dtmrecon.core.errors import InputError

SPLAT_COUNT = 600  # two full chunks of 256 splats, and a partial one
RNG = np.random.default_rng(0)
ALPHAS, COLORS = RNG.random(SPLAT_COUNT), RNG.integers(256, size=(SPLAT_COUNT, 3))
SH_COEFFICIENTS = RNG.uniform(-3, 3, (SPLAT_COUNT, 9))
QUATERNIONS = RNG.normal(size=(SPLAT_COUNT, 4))
QUATERNIONS /= np.linalg.norm(QUATERNIONS, axis=1, keepdims=True)
SPLATS = make_disk_splats(
    RNG.random((SPLAT_COUNT, 3)) + np.arange(SPLAT_COUNT)[:, None] // 256 * [5, -3, 2],
    np.tile([0.0, 0.0, 1.0], (SPLAT_COUNT, 1)),
    RNG.uniform(0.01, 0.1, SPLAT_COUNT),
    alpha=ALPHAS,
    color=COLORS / 255,
) | dict(zip(ROTATION_COLUMNS, np.float32(QUATERNIONS.T), strict=True))


def assert_clouds_equal(actual, expected):
    assert list(actual.properties) == list(expected.properties)
    for name in ("points", "normals", "colors", "weights"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    for name, values in actual.properties.items():
        np.testing.assert_array_equal(values, expected.properties[name])


def test_colors_and_weights_are_decoded(tmp_path):
    cloud = io.read_points(write_uncompressed_splats(tmp_path / "a.ply", SPLATS))
    np.testing.assert_array_equal(cloud.colors, COLORS)
    np.testing.assert_allclose(cloud.weights, ALPHAS, atol=1e-6)
    assert cloud.normals is None


def test_explicit_colors_and_weights_take_precedence(tmp_path):
    extra_columns = {
        name: np.full(SPLAT_COUNT, 7, np.uint8) for name in ("red", "green", "blue", "confidence")
    }
    path = write_uncompressed_splats(tmp_path / "a.ply", SPLATS | extra_columns)
    cloud = io.read_points(path, weights="confidence")
    assert (cloud.colors == 7).all() and (cloud.weights == 7).all()
    np.testing.assert_allclose(io.read_points(path, weights="opacity").weights, ALPHAS, atol=1e-6)
    dtmrecon.convert(path, tmp_path / "b.ply")
    assert_clouds_equal(io.read_points(tmp_path / "b.ply"), io.read_points(path))


def test_opacity_without_sh_colors_is_ordinary_property(tmp_path):
    path = write_uncompressed_splats(
        tmp_path / "a.ply", {name: SPLATS[name] for name in [*POSITION_COLUMNS, "opacity"]}
    )
    cloud = io.read_points(path)
    assert cloud.weights is None and cloud.colors is None and list(cloud.properties) == ["opacity"]


def test_extreme_logits_saturate_and_nan_is_dropped(tmp_path):
    logits = np.resize(np.float32([np.inf, -np.inf, 1e30, -1e30, np.nan]), SPLAT_COUNT)
    cloud = io.read_points(
        write_uncompressed_splats(tmp_path / "a.ply", SPLATS | {"opacity": logits})
    )
    assert cloud.weights[:5].tolist() == [1, 0, 1, 0, 1] and cloud.dropped == SPLAT_COUNT // 5
    write_uncompressed_splats(
        tmp_path / "b.ply", SPLATS | {"opacity": np.full(SPLAT_COUNT, -np.inf, np.float32)}
    )
    with pytest.raises(InputError, match="every splat is fully transparent"):
        io.read_points(tmp_path / "b.ply")


@pytest.mark.parametrize(("color_bounds", "harmonics"), [(False, None), (True, SH_COEFFICIENTS)])
def test_compressed_splats_decode_within_quantization_error(tmp_path, color_bounds, harmonics):
    # Colors within [0.25, 0.75] decode correctly only if the chunks' color bounds are applied.
    low_contrast = SPLATS | {name: SPLATS[name] / 2 for name in SH_DC_COLUMNS}
    path = write_compressed_splats(
        tmp_path / "a.ply", low_contrast, color_bounds=color_bounds, harmonics=harmonics
    )
    cloud = io.read_points(path)
    properties = cloud.properties
    np.testing.assert_allclose(
        cloud.points, stack_columns(SPLATS, POSITION_COLUMNS), atol=0.5 / 1023
    )
    np.testing.assert_allclose(cloud.colors, 63.75 + COLORS / 2, atol=1)
    np.testing.assert_allclose(cloud.weights, ALPHAS, atol=0.51 / 255)
    np.testing.assert_allclose(expit(properties["opacity"]), cloud.weights, atol=1e-6)
    np.testing.assert_allclose(
        stack_columns(properties, SCALE_COLUMNS), stack_columns(SPLATS, SCALE_COLUMNS), atol=0.002
    )
    # q and −q are the same rotation.
    products = stack_columns(properties, ROTATION_COLUMNS) * stack_columns(SPLATS, ROTATION_COLUMNS)
    assert np.abs(products.sum(axis=1)).min() > 0.99999
    if harmonics is not None:
        decoded_harmonics = stack_columns(properties, [f"f_rest_{i}" for i in range(9)])
        np.testing.assert_allclose(decoded_harmonics, harmonics, atol=4.01 / 256)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_chunked_and_converted_splats_equal_original(tmp_path, is_compressed):
    path = tmp_path / "a.ply"
    if is_compressed:
        write_compressed_splats(path, SPLATS, harmonics=SH_COEFFICIENTS)
    else:
        write_uncompressed_splats(path, SPLATS)
    cloud = io.read_points(path)
    assert io.estimate_point_count(path) == dtmrecon.info(path)["points"] == SPLAT_COUNT
    chunks = list(io.ChunkedCloudReader(path, 250))
    assert list(map(len, chunks)) == [250, 250, 100]
    io.write_point_chunks(lambda: chunks, tmp_path / "streamed.ply")
    dtmrecon.convert(path, tmp_path / "converted.ply")
    for name in ("streamed.ply", "converted.ply"):
        assert_clouds_equal(io.read_points(tmp_path / name), cloud)
        assert is_compressed or (tmp_path / name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "removed_byte_count", "message"),
    [
        (b"chunk 3", b"chunk 2", 0, "600 compressed splats need 3 chunks, but 2"),
        (b"sh 600", b"sh 599", 0, "as many sh rows, but 599"),
        (b"min_scale_x", b"other", 0, "no x, y, z.*packed_position.*uncompressed"),
        (b"uint packed_scale", b"float packed_scale", 0, "packed_scale must hold 32-bit"),
        (b"", b"", 9, "truncated: 600 sh rows declared, 599"),
        (b"", b"", 9 * SPLAT_COUNT + 20, "truncated: 600 vertices declared, 598"),
    ],
)
def test_malformed_compressed_file_is_rejected(tmp_path, old, new, removed_byte_count, message):
    path = write_compressed_splats(tmp_path / "a.ply", SPLATS, harmonics=SH_COEFFICIENTS)
    path.write_bytes(path.read_bytes().replace(old, new, 1)[: -removed_byte_count or None])
    for read in (io.read_points, lambda path: list(io.ChunkedCloudReader(path, 250))):
        with pytest.raises(InputError, match=message):
            read(path)
