"""Every command on every format with every kind of attribute, in memory and streamed.

Each input attribute is either written unchanged or listed in the run's `not_written`.
"""

import gzip
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pyproj import CRS
from support.solids import UTM_OFFSET, sample_unit_sphere

import dtmrecon
from dtmrecon import PointCloud, Run, io
from dtmrecon.core.geometry import concatenate_clouds

POINT_COUNT, RADIUS = 1500, 10
INDICES, RNG = np.arange(POINT_COUNT), np.random.default_rng(0)
NORMALS = sample_unit_sphere(POINT_COUNT)
POINTS = (RADIUS * NORMALS + UTM_OFFSET).round(3)
IS_LATE_ROW = INDICES > 0.9 * POINT_COUNT  # rows that are absent from the first chunk
COLORS = {
    "none": None,
    "any": RNG.integers(256, size=(POINT_COUNT, 3), dtype=np.uint8),
    "dark": RNG.integers(4, size=(POINT_COUNT, 3), dtype=np.uint8),
    "black at first": np.uint8(IS_LATE_ROW[:, None] * [200, 100, 50]),
}
PROPERTIES = {
    "intensity": RNG.integers(2**16, size=POINT_COUNT, dtype=np.uint16),
    "classification": RNG.choice(np.uint8([1, 2, 6]), POINT_COUNT),
    "gps_time": 3e8 + RNG.random(POINT_COUNT),
    "signed": RNG.integers(-100, 100, POINT_COUNT, dtype=np.int8),
    "single": RNG.random(POINT_COUNT, np.float32),
    "flag": RNG.random(POINT_COUNT) < 0.5,
    "long_id": 2**62 + INDICES,
    "whole_at_first": INDICES + IS_LATE_ROW / 2,
    "missing_at_first": np.where(IS_LATE_ROW, 0.25, np.nan),
    "note": np.array(
        ["kerb", "wall, east", "straße"] * (POINT_COUNT // 3), np.dtypes.StringDType()
    ),
}
CRS_CHOICES = (None, CRS("EPSG:25832"), CRS("EPSG:25832+5783"))
OUTPUT_NAMES = ("a.ply", "ascii.ply", "a.xyz", "a.csv", "a.las", "a.laz", "a.npy")
INPUT_NAMES = (*OUTPUT_NAMES, "a.ply.gz", "ascii.ply.gz", "a.csv.gz")

clouds = st.builds(
    PointCloud,
    st.just(POINTS),
    st.sampled_from([None, NORMALS]),
    st.sampled_from(list(COLORS)).map(COLORS.get),
    properties=st.sets(st.sampled_from(list(PROPERTIES))).map(
        lambda names: {name: PROPERTIES[name] for name in sorted(names)}
    ),
    crs=st.sampled_from(CRS_CHOICES),
)
make_settings = partial(
    settings, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def save_cloud(cloud, path):
    """Write `cloud`, and return it without the attributes that the format omits."""
    uncompressed_path = path.with_suffix("") if path.suffix == ".gz" else path
    omitted = io.write_points(cloud, uncompressed_path, ascii="ascii" in path.name)
    if uncompressed_path != path:
        path.write_bytes(gzip.compress(uncompressed_path.read_bytes(), 1))
    return remove_attributes(cloud, omitted)


def remove_attributes(cloud, omitted):
    return replace(
        cloud,
        normals=None if "normals" in omitted else cloud.normals,
        colors=None if "colors" in omitted else cloud.colors,
        properties={
            name: values for name, values in cloud.properties.items() if name not in omitted
        },
        crs=None if "coordinate system" in omitted else cloud.crs,
    )


def assert_contains_cloud(actual, cloud):
    assert_allclose(actual.points, cloud.points, rtol=0, atol=1e-6)
    assert actual.crs == cloud.crs
    for name in ("normals", "colors"):
        assert_array_equal(getattr(actual, name), getattr(cloud, name), name)
    for name, values in cloud.properties.items():
        assert_array_equal(actual.properties[name].astype(values.dtype), values, name)


def clean_streamed(source, output, **options):
    with patch.object(sys.modules[dtmrecon.clean.__module__], "BYTES_PER_LOADED_POINT", 10**15):
        assert dtmrecon.clean(source, output, label=True, tile_points=1000, **options) is None


@make_settings(max_examples=40)
@given(clouds, st.sampled_from(INPUT_NAMES))
def test_chunked_read_matches_whole_read(cloud, name):
    with TemporaryDirectory() as directory:
        stored = save_cloud(cloud, source := Path(directory, name))
        whole, chunks = io.read_points(source), list(io.ChunkedCloudReader(source, 200))
    assert len(chunks) > 1
    assert_contains_cloud(whole, stored)
    assert_contains_cloud(concatenate_clouds(chunks), whole)
    assert {
        tuple((key, values.dtype) for key, values in chunk.properties.items()) for chunk in chunks
    } == {tuple((key, values.dtype) for key, values in whole.properties.items())}


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(dtmrecon.convert, id="convert"),
        pytest.param(partial(dtmrecon.clean, label=True), id="clean"),
        pytest.param(clean_streamed, id="clean streamed"),
        pytest.param(partial(dtmrecon.corrupt, add_outliers=0.1), id="corrupt"),
        pytest.param(dtmrecon.density, id="density"),
        pytest.param(dtmrecon.cluster, id="cluster"),
        pytest.param(
            lambda queries, output, **options: dtmrecon.field_at(
                POINTS, output, at=queries, **options
            ),
            id="field --at",
        ),
    ],
)
@make_settings(max_examples=8)
@given(cloud=clouds, name=st.sampled_from(INPUT_NAMES), output_name=st.sampled_from(OUTPUT_NAMES))
def test_attributes_are_preserved_or_reported(command, cloud, name, output_name):
    with TemporaryDirectory() as directory:
        source, output, run = Path(directory, name), Path(directory, f"out-{output_name}"), Run()
        stored = save_cloud(cloud, source)
        try:
            command(source, output, ascii="ascii" in output_name, run=run)
        except dtmrecon.InputError as error:
            assert "cannot hold what --label adds" in str(error) and not output.exists()
            return
        actual = io.read_points(output)
    assert_contains_cloud(
        actual.select(slice(POINT_COUNT)), remove_attributes(stored, run.facts["not_written"])
    )


@pytest.mark.parametrize("tile_points", [None, 1000])
@make_settings(max_examples=8)
@given(cloud=clouds, name=st.sampled_from(INPUT_NAMES), suffix=st.sampled_from(io.MESH_SUFFIXES))
def test_reconstruct_preserves_position_colors_and_crs(tile_points, cloud, name, suffix):
    with TemporaryDirectory() as directory:
        source, output, run = Path(directory, name), Path(directory, f"out{suffix}"), Run()
        stored = save_cloud(cloud, source)
        options = {"tile_points": tile_points, "recenter": suffix == ".stl"}
        dtmrecon.reconstruct(source, output, run=run, **options)
        mesh, stored = io.read_mesh(output), remove_attributes(stored, run.facts["not_written"])
    radii = np.linalg.norm(mesh.vertices - (run.facts["shift"] or 0) - UTM_OFFSET, axis=1)
    assert_allclose(radii, RADIUS, rtol=0.01)
    assert mesh.crs == stored.crs and (mesh.colors is None) == (stored.colors is None)
    if stored.colors is not None:
        assert_allclose(mesh.colors.mean(axis=0), stored.colors.mean(axis=0), rtol=0.2, atol=0.5)


@make_settings(max_examples=4)
@given(clouds, st.sampled_from(INPUT_NAMES))
def test_analyses_do_not_depend_on_input_format(cloud, name):
    with TemporaryDirectory() as directory:
        save_cloud(cloud, source := Path(directory, name))
        assert dtmrecon.info(source)["points"] == POINT_COUNT
        assert dtmrecon.topology(source).betti == [1, 0, 1]
        file_field, array_field = (dtmrecon.field(data, resolution=12) for data in (source, POINTS))
        assert_allclose(file_field.values, array_field.values, atol=1e-5)
        assert dtmrecon.stability(source, POINTS).w2 < 1e-5
