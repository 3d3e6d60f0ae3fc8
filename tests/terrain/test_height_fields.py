"""Terrain and top surfaces, against analytic surfaces and SciPy's TIN, tiled and untiled."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from pyproj import CRS
from scipy.interpolate import LinearNDInterpolator

from dtmrecon import InputError, PointCloud, Run, io, reconstruct
from dtmrecon.cli import main
from dtmrecon.out_of_core.stages import height_field


def sample_xy(count, side, seed=0):
    return np.random.default_rng(seed).random((2, count)) * side


def make_classified_cloud(x, y, z, is_ground=True, **attributes):
    classes = np.broadcast_to(np.where(is_ground, 2, 1).astype(np.uint8), len(x))
    return PointCloud(
        np.column_stack([x, y, z]), properties={"classification": classes}, **attributes
    )


def reconstruct_height_field(cloud, surface="terrain", **options):
    run = Run()
    return reconstruct(cloud, surface=surface, run=run, **options), run.facts


def compute_plane_height(x, y):
    return 100 + 0.4 * x - 0.25 * y


def compute_hill_height(x, y):
    return 4 * np.sin(x / 7) * np.cos(y / 9)


@pytest.mark.parametrize("seed", range(4))
def test_plane_is_exact_across_holes_and_up_to_outline(seed):
    rng, (x, y) = np.random.default_rng(seed), sample_xy(4000, 60, seed)
    slope, corner = rng.normal(size=2), rng.integers(-(10**6), 10**6, 2)
    is_house = (x > 40) & (y < 15)
    is_kept = np.hypot(x - 25, y - 35) > rng.uniform(5, 20)
    cloud = make_classified_cloud(
        x + corner[0], y + corner[1], slope @ [x, y] + 8 * is_house, ~is_house
    ).select(is_kept)
    mesh, metrics = reconstruct_height_field(
        cloud, voxel_size=(cell_size := (0.25, 0.5, 1, 2.5)[seed])
    )
    assert np.allclose(mesh.vertices[:, 2], (mesh.vertices[:, :2] - corner) @ slope, atol=1e-6)
    assert np.allclose(mesh.vertices[:, :2] / cell_size % 1, 0.5) and (mesh.normals[:, 2] > 0).all()
    assert metrics["mesh"]["parts"] == metrics["mesh"]["boundary_loops"] == 1
    assert metrics["raster"]["cells"] * cell_size**2 == pytest.approx(3600, rel=0.1)


def test_interpolation_is_more_accurate_than_tin_and_averages_noise():
    x, y = sample_xy(6000, 80)
    is_ground = np.arange(len(x)) % 6 == 0
    u, v, z = reconstruct_height_field(
        make_classified_cloud(x, y, compute_hill_height(x, y), is_ground)
    )[0].vertices.T
    tin = LinearNDInterpolator(np.c_[x, y][is_ground], compute_hill_height(x, y)[is_ground])(u, v)
    errors = (np.array([z, tin]) - compute_hill_height(u, v))[
        :, (abs(u - 40) < 35) & (abs(v - 40) < 35)
    ]
    assert errors[0].std() < 0.75 * errors[1].std()
    noise = np.random.default_rng(1).normal(0, 0.1, len(x))
    assert (
        reconstruct_height_field(make_classified_cloud(x, y, noise), voxel_size=5)[0]
        .vertices[:, 2]
        .std()
        < 0.03
    )


def test_cliff_has_no_overshoot_and_lake_is_level():
    x, y = sample_xy(6000, 80)
    z = reconstruct_height_field(make_classified_cloud(x, y, 10.0 * (x + 0.6 * y > 60)))[
        0
    ].vertices[:, 2]
    assert z.min() > -1e-6 and z.max() < 10 + 1e-6
    shore_distances = np.hypot(x - 40, y - 40) - 25
    u, v, z = reconstruct_height_field(
        make_classified_cloud(x, y, 0.3 * shore_distances).select(shore_distances > 0)
    )[0].vertices.T
    assert np.ptp(z[np.hypot(u - 40, v - 40) < 22]) < 0.15


def test_outline_is_concave_excludes_outliers_and_separates_surveys():
    x, y = sample_xy(12000, 160)
    cloud = make_classified_cloud(x, y, compute_plane_height(x, y)).select((x < 50) | (y < 50))
    outliers = make_classified_cloud([140, 1e7, -1e30], [140, 3e6, 0], [0, 0, 0])
    mesh, metrics = reconstruct_height_field([cloud, outliers])
    assert mesh.vertices[:, :2].min(axis=1).max() < 58 and metrics["mesh"]["parts"] == 1
    assert np.allclose(mesh.vertices[:, 2], compute_plane_height(*mesh.vertices[:, :2].T))
    assert (
        reconstruct_height_field([cloud, replace(cloud, points=cloud.points + 300)])[1]["mesh"][
            "parts"
        ]
        == 2
    )
    with pytest.raises(InputError, match="far apart"):
        reconstruct_height_field([cloud, replace(cloud, points=cloud.points + 1e5)])


def test_top_surface_keeps_walls_and_crowns_without_spikes_or_bias():
    rng, (x, y) = np.random.default_rng(2), sample_xy(14000, 60)

    def compute_top_height(x, y):
        crown = 14 - 0.08 * (radius := np.hypot(x - 42, y - 42)) ** 2
        return np.where(radius < 9, crown, 8.0 * ((abs(x - 15) < 8) & (abs(y - 15) < 8)))

    z = compute_top_height(x, y) + rng.normal(0, 0.05, len(x))
    z[(np.hypot(x - 42, y - 42) < 9) & (rng.random(len(x)) < 0.2)] = 0
    z[:60] += rng.uniform(3, 40, 60) * rng.choice([-1, 1], 60)
    haze = rng.uniform((-40, -40, 20), (100, 100, 120), (800, 3))
    for cell_size in (0.5, 2):
        u, v, top = reconstruct_height_field([np.c_[x, y, z], haze], "top", voxel_size=cell_size)[
            0
        ].vertices.T
        is_far_from_step = (
            np.ptp(
                [compute_top_height(u + i, v + j) for i in (-2, 0, 2) for j in (-2, 0, 2)], axis=0
            )
            < 6
        )
        errors = (top - compute_top_height(u, v))[is_far_from_step]
        assert (
            abs(errors).max() < 1.5
            and abs(errors[compute_top_height(u, v)[is_far_from_step] == 0].mean()) < 0.005
        )
        assert not ((top > 1) & (top < 7))[(u < 28) & (v < 28)].any()


@pytest.mark.parametrize("surface", ["terrain", "top"])
@pytest.mark.parametrize("is_regular_grid", [False, True])
def test_tiled_run_matches_untiled_across_hole_wider_than_tile(
    surface, is_regular_grid, tmp_path, monkeypatch
):
    x, y = np.indices((120, 120)).reshape(2, -1) * 1.0 if is_regular_grid else sample_xy(14000, 120)
    rng = np.random.default_rng(3)
    is_tree = rng.random(len(x)) < 0.2
    colors = rng.integers(0, 256, (len(x), 3), np.uint8)
    cloud = make_classified_cloud(
        x, y, compute_hill_height(x, y) + 9 * is_tree, ~is_tree, colors=colors
    )
    io.write_points(cloud.select(np.hypot(x - 55, y - 60) > 42), path := tmp_path / "a.ply")
    untiled, metrics = reconstruct_height_field(path, surface)
    monkeypatch.setattr(height_field, "BYTES_PER_MESHED_NODE", 400_000)
    tiled, tiled_metrics = reconstruct_height_field(
        path, surface, tile_points=1000, scratch=tmp_path
    )
    assert tiled_metrics["tiles"] > 7 and list(tmp_path.iterdir()) == [path]
    assert np.allclose(tiled.vertices, untiled.vertices, rtol=0, atol=1e-6)
    assert np.allclose(tiled.colors, untiled.colors, atol=1)
    assert tiled_metrics["mesh"] == {
        **metrics["mesh"],
        "area": pytest.approx(metrics["mesh"]["area"], 1e-3),
    }


def test_existing_ground_classes_are_kept_and_missing_ones_computed():
    x, y = sample_xy(2000, 40)
    is_tree = np.arange(len(x)) % 3 == 0
    classified, unclassified = (
        make_classified_cloud(x, y, 5.0 + 9 * is_tree, ~is_tree),
        np.c_[x + 40, y, 9.0 * is_tree],
    )
    mesh, metrics = reconstruct_height_field([classified, unclassified])
    u, _, z = mesh.vertices.T
    assert np.allclose(z[u < 35], 5) and np.allclose(z[u > 45], 0)
    assert metrics["ground_from"] == "mixed" and metrics["ground"] == 2 * (~is_tree).sum()
    assert reconstruct_height_field(unclassified)[1]["ground_from"] == "found"
    assert np.allclose(reconstruct_height_field(classified, classes=1)[0].vertices[:, 2], 14)


def test_geotiff_output_keeps_vertical_unit(tmp_path):
    x, y = sample_xy(3000, 50)
    crs = CRS("EPSG:26910+6360")  # meters in xy, and feet in z
    io.write_points(
        make_classified_cloud(x + 5e5, y + 5e6, compute_plane_height(x, y), crs=crs),
        tmp_path / "a.ply",
    )
    paths = [str(tmp_path / name) for name in ("a.ply", "a.tif", "a.png")]
    command = ["reconstruct", paths[0], "-o", paths[1], "--preview", paths[2]]
    assert "--surface terrain" in CliRunner().invoke(main, command).stderr
    result = CliRunner().invoke(main, [*command, "--surface", "terrain"])
    assert "own classes" in result.stderr and "assumed" not in result.stderr
    field = io.read_heights(paths[1])
    u, v = (field.grid.get_positions(np.arange(field.grid.size)) - (5e5, 5e6)).T
    assert (
        np.nanmax(abs(field.heights.ravel() - compute_plane_height(u, v))) < 1e-4
        and field.crs == crs
    )
    report_option = ["--report", str(tmp_path / "a.html")]
    result = CliRunner().invoke(main, [*command, *report_option, "--surface", "top", "--json"])
    assert json.loads(result.stdout)["raster"]["max"] == pytest.approx(120, abs=1)


@pytest.mark.parametrize(
    ("selection", "options", "message"),
    [
        (slice(5), {}, "more points"),
        ((slice(None), [0, 0, 2]), {}, "on a line"),
        (..., {"voxel_size": 1e-4}, "raise --voxel-size"),
        (..., {"voxel_size": 1e3}, "lower --voxel-size"),
        (..., {"k": 5}, "no effect"),
        (..., {"flip": True}, "no effect on a GeoTIFF"),
    ],
)
def test_invalid_input_is_rejected_without_output(selection, options, message, tmp_path):
    x, y = sample_xy(500, 20)
    with pytest.raises(InputError, match=message):
        reconstruct(np.c_[x, y, 0 * x][selection], tmp_path / "a.tif", surface="top", **options)
    assert not list(tmp_path.iterdir())
