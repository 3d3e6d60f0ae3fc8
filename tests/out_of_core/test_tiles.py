"""Tiled reconstruction gives the same surface as reconstruction in memory."""

import logging
from dataclasses import asdict
from unittest.mock import patch

import laspy
import numpy as np
import pytest
from scenes import simulate_scene_scan
from scipy.spatial import KDTree
from support.solids import (
    UTM_OFFSET,
    corrupt_points,
    make_square,
    make_torus,
    sample_mesh_points,
    sample_unit_sphere,
)

import dtmrecon
from dtmrecon import InputError, PointCloud, Run, reconstruct
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.statistics import compute_mesh_statistics
from dtmrecon.out_of_core import planning
from dtmrecon.out_of_core.stages import offset_surface, sampling
from dtmrecon.reconstruction import surface
from dtmrecon.reconstruction.contouring import BYTES_PER_CELL
from dtmrecon.runtime.memory import use_memory_limit

SPHERE = sample_unit_sphere(15_000)
# These two are several times longer than the widest halo, so no tile contains all of their points.
THIN_TORUS = corrupt_points(
    sample_mesh_points(make_torus(400, 24, 0.03), 24_000), outlier_fraction=0.1, noise=0.001
)
STRIP = corrupt_points(
    sample_mesh_points(make_square(), 24_000) * [40, 1, 1], outlier_fraction=0.1, noise=0.004
)
SPHERE_WITH_HOLE = corrupt_points(SPHERE[SPHERE[:, 2] < 0.985], outlier_fraction=0.2, noise=0.003)


def reconstruct_in_tiles(source, *, min_tile_count=4, point_count=None, **options):
    """Reconstruct in tiles, and assert that the combined statistics are those of the mesh."""
    run = Run()
    mesh = reconstruct(
        source, tile_points=(point_count or len(source)) // (min_tile_count - 1), run=run, **options
    )
    assert run.facts["tiles"] >= min_tile_count
    for name, value in asdict(compute_mesh_statistics(mesh)).items():
        expected = pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
        assert run.facts["mesh"][name] == expected
    return mesh


def compute_topology(mesh):
    statistics = compute_mesh_statistics(mesh)
    return (
        statistics.closed,
        statistics.parts,
        statistics.genus,
        statistics.boundary_loops,
        statistics.manifold,
    )


@pytest.mark.parametrize(
    ("points", "options"),
    [
        (SPHERE_WITH_HOLE, {"surface": "offset"}),
        (THIN_TORUS, {"k": 7, "eta": 0.02, "weights": np.linspace(0.5, 2, len(THIN_TORUS))}),
        (THIN_TORUS, {"m0": 1e-3, "eta": 0.04, "set": "field.q=1"}),
    ],
)
def test_tiled_offset_surface_matches_in_memory(points, options):
    expected, actual = reconstruct(points, **options), reconstruct_in_tiles(points, **options)
    assert (
        compute_topology(actual) == compute_topology(expected)
        and actual.faces.shape == expected.faces.shape
    )
    assert KDTree(expected.vertices).query(actual.vertices)[0].max() < 1e-7


@pytest.mark.parametrize(
    ("points", "noise", "options"),
    [
        (STRIP + UTM_OFFSET, 0.004, {}),
        (SPHERE_WITH_HOLE, 0.003, {}),
        (SPHERE_WITH_HOLE, 0.003, {"surface": "open", "voxel_size": 0.02}),
        (THIN_TORUS, 0.001, {}),
    ],
)
def test_tiled_surface_matches_in_memory_within_fraction_of_noise(
    monkeypatch, points, noise, options
):
    monkeypatch.setattr(planning, "MAX_COARSE_POINTS", len(points) // 3)
    expected, actual = reconstruct(points, **options), reconstruct_in_tiles(points, **options)
    assert compute_topology(actual) == compute_topology(expected)
    assert len(actual.faces) == pytest.approx(len(expected.faces), rel=0.05)
    distances = find_closest_faces(expected, actual.vertices)[0] / noise
    # The maximum is not tested, since the boundaries may differ by a spacing.
    assert np.median(distances) < 0.1 and distances.mean() < 0.15


@pytest.mark.parametrize("surface", ["auto", "closed"])
def test_small_coarse_level_preserves_full_resolution_detail(monkeypatch, surface):
    monkeypatch.setattr(planning, "MAX_COARSE_POINTS", 4000)
    points = sample_unit_sphere(80_000)
    points = points if surface == "auto" else points[points[:, 2] > -0.5]
    small_sphere = 0.03 * sample_unit_sphere(150) + [1.2, 0, 0]  # too small for the coarse level
    mesh = reconstruct_in_tiles(
        corrupt_points(np.vstack([points, small_sphere]), outlier_fraction=0.1, noise=0.001),
        min_tile_count=8,
        surface=surface,
    )
    statistics = compute_mesh_statistics(mesh)
    assert (statistics.closed_parts, statistics.parts, statistics.genus, statistics.manifold) == (
        2,
        2,
        0,
        True,
    )
    assert statistics.vertices > 50_000
    assert statistics.volume == pytest.approx(
        np.pi * (4 / 3 if surface == "auto" else 9 / 8), rel=0.02
    )


@pytest.mark.parametrize("name", ["a.ply", "a.laz"])
def test_streamed_file_matches_loaded_cloud(tmp_path, name):
    colors = np.random.default_rng(0).integers(256, size=SPHERE_WITH_HOLE.shape, dtype=np.uint8)
    dtmrecon.write_points(PointCloud(SPHERE_WITH_HOLE, colors=colors), path := tmp_path / name)
    crop, output_path = (-2, -2, -2, 2, 2, 0.5), tmp_path / "out.ply"
    streamed = reconstruct_in_tiles(
        path, point_count=12_000, output=output_path, crop=crop, preview=tmp_path / "p.png"
    )
    loaded = reconstruct_in_tiles(dtmrecon.read_points(path), point_count=12_000, crop=crop)
    written = dtmrecon.read_mesh(output_path)
    for attribute in ("vertices", "faces", "colors"):
        np.testing.assert_array_equal(getattr(streamed, attribute), getattr(loaded, attribute))
        np.testing.assert_array_equal(getattr(written, attribute), getattr(loaded, attribute))
    assert sorted(file.name for file in tmp_path.iterdir()) == [name, "out.ply", "p.png"]


def test_largest_keeps_only_largest_component_of_tiled_mesh():
    points = np.vstack([SPHERE, 0.3 * SPHERE[:1500] + 2])
    assert compute_topology(reconstruct_in_tiles(points)) == (True, 2, 0, 0, True)
    mesh = reconstruct_in_tiles(points, largest=True, max_faces=2000)
    assert 1800 < len(mesh.faces) <= 2000
    assert compute_topology(mesh) == (True, 1, 0, 0, True)
    np.testing.assert_allclose(np.linalg.norm(mesh.vertices, axis=1), 1, atol=0.01)
    assert compute_mesh_statistics(mesh).volume == pytest.approx(4 / 3 * np.pi, rel=0.01)


def test_tile_plan_is_logged(caplog):
    with caplog.at_level(logging.INFO, logger="dtmrecon"):
        reconstruct(SPHERE, surface="offset", tile_points=9000)
    (message,) = (text for text in caplog.messages if text.startswith("Tile plan"))
    assert ": 2 tiles;" in message and message.endswith("accepted")


def test_tiled_clean_matches_in_memory_labels_and_normals():
    points = np.vstack([STRIP, STRIP[:100]])
    expected, actual = (
        dtmrecon.clean(points, label=True, with_normals=True, tile_points=tile_points)
        for tile_points in (None, 7000)
    )
    assert (actual.properties["outlier"] == expected.properties["outlier"]).mean() > 0.999
    assert (np.linalg.norm(actual.normals - expected.normals, axis=1) < 0.05).mean() > 0.999


def test_clean_streams_large_las_file_and_preserves_attributes(tmp_path):
    points = (
        corrupt_points(sample_unit_sphere(80_000), outlier_fraction=0.1, noise=0.001) * 50
        + UTM_OFFSET
    )
    serial = np.arange(len(points), dtype=np.uint32)
    dtmrecon.write_points(PointCloud(points, properties={"serial": serial}), tmp_path / "a.las")
    assert dtmrecon.clean(tmp_path / "a.las", tmp_path / "b.laz", max_memory="350MB") is None
    original, cleaned = laspy.read(tmp_path / "a.las"), laspy.read(tmp_path / "b.laz")
    np.testing.assert_array_equal(cleaned.points.array, original.points.array[cleaned.serial])
    assert (cleaned.serial < 80_000).sum() > 79_900 and (cleaned.serial >= 80_000).sum() < 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_memory": "lots"}, "such as 2GB"),
        ({"max_memory": "1MB"}, "256MB or more"),
        ({"max_memory": "300MB"}, "finding the surface needs about 340MB of memory and 300MB can"),
        ({"max_memory": "400MB", "preview": "p.png"}, "a preview or a report needs about 438MB"),
        ({"scratch": "no/such/directory"}, "not a directory"),
        ({"tile_points": 5}, "at least 1000"),
        ({"tile_points": 4000, "voxel_size": 1e-6}, "smallest tile"),
    ],
)
def test_invalid_option_error_names_cause(options, message):
    with pytest.raises(InputError, match=message):
        reconstruct(SPHERE, **options)


def test_memory_limit_bounds_tile_size_and_process_count():
    with use_memory_limit(300_000_000):
        budget = planning.MemoryBudget.from_available_memory(None)
        assert (
            budget.tile_bytes + planning.BASE_BYTES < 300_000_000 and budget.max_process_count == 0
        )
    with use_memory_limit(8_000_000_000):
        assert planning.MemoryBudget.from_available_memory(None).max_process_count == 3


def test_tiles_are_subdivided_until_meshes_fit(monkeypatch):
    expected = reconstruct(STRIP, voxel_size=0.02)
    monkeypatch.setattr(planning, "MAX_TILE_BYTES", 40e6)
    with patch.object(
        surface, "contour_implicit_field", wraps=surface.contour_implicit_field
    ) as contour_spy:
        actual = reconstruct(STRIP, voxel_size=0.02, tile_points=len(STRIP) - 1)
    areas = [call.args[0].samples.areas.sum() for call in contour_spy.call_args_list]
    assert max(areas) / 0.02**2 * BYTES_PER_CELL < 40e6 and compute_topology(
        actual
    ) == compute_topology(expected)


def test_wide_halos_may_exceed_tile_size_but_not_memory_budget(monkeypatch):
    monkeypatch.setattr(planning, "MAX_TILE_BYTES", 6e6)
    monkeypatch.setattr(sampling, "HALO_WIDTHS_IN_SPACINGS", (14,))
    assert compute_topology(reconstruct(SPHERE, voxel_size=0.1)) == (True, 1, 0, 0, True)
    monkeypatch.setattr(planning, "get_memory_budget", lambda: 8e6)
    monkeypatch.setattr(sampling, "_sample_tile", pytest.fail)  # the error must precede sampling
    with pytest.raises(InputError, match=r"smallest tiles.* or change --voxel-size"):
        reconstruct(SPHERE, voxel_size=0.1)


def test_loaded_cloud_counts_against_memory_budget():
    with pytest.raises(InputError, match="keeping this cloud in memory needs"):
        reconstruct(sample_unit_sphere(300_000), max_memory="350MB")


def test_offset_halo_width_is_continuous_at_integer_mass():
    with patch.object(offset_surface, "plan_tiles", wraps=planning.plan_tiles) as plan_spy:
        for mass in (7, 7.0001):
            reconstruct(SPHERE, m0=mass / len(SPHERE), eta=0.1, tile_points=9000)
    integer_widths, fractional_widths = (call.args[3][0] for call in plan_spy.call_args_list)
    np.testing.assert_allclose(fractional_widths, integer_widths, rtol=1e-3)


def test_clutter_in_thin_tiles_is_not_meshed(monkeypatch):
    """The tiles along a dense pipe are thin slabs of the sparse clutter around it."""
    monkeypatch.setattr(sampling, "HALO_WIDTHS_IN_SPACINGS", (14,))
    random = np.random.default_rng(0)
    angles, x = random.uniform(0, [2 * np.pi, 1], (40_000, 2)).T
    pipe = np.column_stack([x, 0.02 * np.cos(angles), 0.02 * np.sin(angles)])
    clutter = random.uniform([0, -1, -1], 1, (5000, 3))
    mesh = reconstruct_in_tiles(np.vstack([pipe, clutter]), min_tile_count=16)
    assert np.abs(mesh.vertices[:, 1:]).max() < 0.03 and compute_topology(mesh) == (
        True,
        1,
        0,
        0,
        True,
    )


def test_tiles_reproduce_sparse_regions_of_scan():
    points = simulate_scene_scan("room, one tripod").points
    expected, actual = reconstruct(points), reconstruct_in_tiles(points)
    distances = find_closest_faces(expected, sample_mesh_points(actual, 10_000))[0]
    assert (distances > 0.005).mean() < 0.02
