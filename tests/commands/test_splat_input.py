"""Gaussian splats as input: commands work on the surface that is visible in a rendering."""

import numpy as np
import pytest
import trimesh
from support.splat_files import (
    POSITION_COLUMNS,
    concatenate_splats,
    make_disk_splats,
    make_sphere_splats,
    stack_columns,
    write_compressed_splats,
    write_uncompressed_splats,
)

import dtmrecon
from dtmrecon import io
from dtmrecon.commands import clean
from dtmrecon.commands.steps.loading import load_cloud, stream_cloud
from dtmrecon.commands.steps.run import start_run
from dtmrecon.core.arrays import normalize_rows
from dtmrecon.core.geometry import concatenate_clouds

RNG = np.random.default_rng(0)
FLOATER_DIRECTIONS = normalize_rows(RNG.normal(size=(40, 3)))
# A red sphere, a green one inside it, a nearly transparent blue one around it, and opaque floaters.
CLUTTERED_SPLATS = concatenate_splats(
    make_sphere_splats(1500, color=(0.8, 0.2, 0.2)),
    make_sphere_splats(500, 0.5, color=(0, 1, 0)),
    make_sphere_splats(1500, 1.4, alpha=0.004, color=(0, 0, 1)),
    make_disk_splats(1.7 * FLOATER_DIRECTIONS, FLOATER_DIRECTIONS, 0.02, flatness=1),
)


def load_visible_surface(path, **options):
    with start_run(options) as run:
        return load_cloud(path, run, sample_meshes=True)


def compute_radial_alignment(cloud):
    """Compute the cosine between each normal and the direction away from the origin."""
    return (cloud.normals * normalize_rows(cloud.points)).sum(axis=1)


def test_reconstruct_meshes_only_visible_surface(tmp_path):
    mesh = dtmrecon.reconstruct(write_compressed_splats(tmp_path / "a.ply", CLUTTERED_SPLATS))
    surface = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
    assert surface.is_watertight and surface.euler_number == 2
    assert surface.volume == pytest.approx(4 / 3 * np.pi, rel=0.04)
    np.testing.assert_allclose(np.linalg.norm(mesh.vertices, axis=1), 1, atol=0.02)
    np.testing.assert_allclose(np.median(mesh.colors, axis=0), [204, 51, 51], atol=2)


@pytest.mark.parametrize("streamed", [False, True])
def test_clean_writes_only_visible_splats(tmp_path, monkeypatch, streamed):
    monkeypatch.setattr(clean, "BYTES_PER_LOADED_POINT", 1e12)
    path = write_uncompressed_splats(tmp_path / "a.ply", CLUTTERED_SPLATS)
    output = tmp_path / "b.ply"
    if streamed:  # the splat count exceeds tile_points, but the surface point count does not
        path = write_uncompressed_splats(
            path, concatenate_splats(CLUTTERED_SPLATS, make_sphere_splats(7000, 2, alpha=0))
        )
    result = dtmrecon.clean(path, output, tile_points=10_500 if streamed else None)
    expected = write_uncompressed_splats(
        tmp_path / "c.ply", {name: column[:1500] for name, column in CLUTTERED_SPLATS.items()}
    )
    assert (result is None) == streamed and output.read_bytes() == expected.read_bytes()


def test_streamed_and_split_inputs_match_single_file(tmp_path):
    path = write_uncompressed_splats(tmp_path / "a.ply", CLUTTERED_SPLATS)
    expected = load_visible_surface(path)
    with start_run({}) as run:
        streamed = concatenate_clouds(list(stream_cloud([path], 1000, run)()))
    half_paths = [
        write_uncompressed_splats(
            tmp_path / f"{rows.start}.ply",
            {name: column[rows] for name, column in CLUTTERED_SPLATS.items()},
        )
        for rows in (slice(0, 700), slice(700, None))
    ]
    np.testing.assert_array_equal(streamed.points, expected.points)
    np.testing.assert_array_equal(load_visible_surface(half_paths).points, expected.points)


def test_weights_override_opacity(tmp_path):
    radii = np.linalg.norm(stack_columns(CLUTTERED_SPLATS, POSITION_COLUMNS), axis=1)
    splats = CLUTTERED_SPLATS | {"interior": np.float32(radii < 0.6)}
    path = write_uncompressed_splats(tmp_path / "a.ply", splats)
    cloud = load_visible_surface(path, weights="interior")
    assert np.median(np.linalg.norm(cloud.points, axis=1)) == pytest.approx(0.5, abs=0.02)


def test_furnished_room_normals_point_inward(tmp_path):
    room_splats = concatenate_splats(
        make_sphere_splats(600, 3),
        make_sphere_splats(900, 0.5, (1, 0, 0)),
        make_sphere_splats(900, 0.5, (-1, 1, 0)),
    )
    cloud = load_visible_surface(write_uncompressed_splats(tmp_path / "a.ply", room_splats))
    is_wall = np.linalg.norm(cloud.points, axis=1) > 2.5
    assert 0.2 < is_wall.mean() < 0.8 and compute_radial_alignment(cloud)[is_wall].max() < 0


def test_interior_viewpoint_orients_sphere_inward(tmp_path):
    path = write_uncompressed_splats(tmp_path / "a.ply", make_sphere_splats(600))
    assert compute_radial_alignment(load_visible_surface(path)).min() > 0
    assert compute_radial_alignment(load_visible_surface(path, viewpoint="0,0,0")).max() < 0


@pytest.mark.parametrize("up_sign", [1, -1])
def test_ground_normals_point_toward_object(tmp_path, up_sign):
    centers = RNG.uniform(-2, 2, (1500, 3)) * [1, 0, 1]
    ground = make_disk_splats(centers, np.tile([0.0, 1.0, 0.0], (1500, 1)), 0.08)
    splats = concatenate_splats(ground, make_sphere_splats(600, 0.5, (0, up_sign / 2, 0)))
    cloud = load_visible_surface(write_uncompressed_splats(tmp_path / "a.ply", splats))
    is_ground = np.abs(cloud.points[:, 1]) < 0.02
    assert is_ground.mean() > 0.5 and (up_sign * cloud.normals[is_ground, 1] > 0).mean() > 0.99


def test_translucent_splats_fall_back_to_centers(tmp_path):
    path = write_uncompressed_splats(tmp_path / "a.ply", make_sphere_splats(600, alpha=0.02))
    np.testing.assert_array_equal(load_visible_surface(path).points, io.read_points(path).points)


def test_invalid_splats_are_not_rendered(tmp_path):
    splats = make_sphere_splats(600)
    splats["scale_0"][:3], splats["scale_2"][3:] = [np.nan, np.inf, 200], -np.inf
    splats["rot_0"][3], splats["x"][4], splats["f_dc_0"][5] = np.nan, 1e30, np.nan
    for name in ("rot_0", "rot_1", "rot_2", "rot_3"):
        splats[name][6] = 0
    cloud = load_visible_surface(write_uncompressed_splats(tmp_path / "a.ply", splats))
    radii = np.linalg.norm(cloud.points, axis=1)
    assert len(radii) > 3000 and np.quantile(np.abs(radii - 1), 0.98) < 0.05
