"""`simplify`, and the options that it shares with `reconstruct`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image
from support.solids import (
    concatenate_meshes,
    make_square,
    make_torus,
    sample_unit_square,
    transform_mesh,
)

import dtmrecon

RECIPE_DIRECTORY = Path(__file__).parents[2] / "configs/recipes"


def compute_checkerboard_colors(points):
    is_dark = (np.floor(6 * points[:, :2]).sum(axis=1) % 2).astype(bool)
    return np.where(is_dark[:, None], [30, 60, 90], [230, 200, 170]).astype(np.uint8)


def compute_correct_color_fraction(path):
    """Compute the area fraction of a textured mesh, read by trimesh, that has the right color."""
    mesh = trimesh.load_mesh(path, process=False)
    points, _, colors = trimesh.sample.sample_surface(mesh, 2000, sample_color=True, seed=0)
    return (
        np.abs(colors[:, :3].astype(int) - compute_checkerboard_colors(points)).max(axis=1) < 60
    ).mean()


@pytest.fixture
def checkerboard_scan(tmp_path):
    """Write checkerboard.ply: a colored square with a hole and outliers."""
    points = sample_unit_square(9000, noise=0.0005)
    points = points[np.hypot(points[:, 0] - 0.5, points[:, 1] - 0.5) > 0.08]
    cloud = dtmrecon.PointCloud(points, colors=compute_checkerboard_colors(points))
    dtmrecon.corrupt(cloud, tmp_path / "checkerboard.ply", add_outliers=0.05)


@pytest.mark.parametrize(
    "options", ["-o simplified.obj", "-o simplified.obj --flip --tile-points 6000 --workers 1"]
)
def test_texture_preserves_cloud_colors_on_decimated_mesh(run_json, checkerboard_scan, options):
    metrics = run_json(
        f"reconstruct checkerboard.ply --fill-holes 0.3 --max-faces 20 --texture 256 {options}"
    )
    assert metrics["filled_holes"] == metrics["mesh"]["boundary_loops"] == 1
    assert metrics["mesh"]["faces"] <= 20
    assert metrics["companions"] == ["simplified.mtl", "simplified.texture.png"]
    assert Image.open("simplified.texture.png").size == (256, 256)
    assert compute_correct_color_fraction("simplified.obj") > 0.85


def test_simplify_bakes_vertex_colors_without_modifying_input(tmp_path):
    mesh = make_square(nodes_per_side=100)
    mesh = replace(mesh, colors=compute_checkerboard_colors(mesh.vertices))
    faces = mesh.faces.copy()
    simplified = dtmrecon.simplify(mesh, tmp_path / "a.obj", max_error=1e-3, texture=128, flip=True)
    assert len(simplified.faces) == 2 and compute_correct_color_fraction(tmp_path / "a.obj") > 0.9
    dtmrecon.simplify(mesh, flip=True)
    np.testing.assert_array_equal(mesh.faces, faces)


def test_simplify_respects_max_error_and_preserves_crs(run_cli, run_json):
    crs = "EPSG:26910+6360"  # meters, with heights in feet
    torus = replace(transform_mesh(make_torus(90, 45), [5e5, 4e6, 0]), crs=crs)
    dtmrecon.write_mesh(torus, "torus.ply")
    assert (
        "maximum error of 0.01"
        in run_cli("simplify torus.ply -o simplified.ply --max-error 0.01").stderr
    )
    metrics = run_json("compare simplified.ply torus.ply --count 20000")
    assert 0.009 < metrics["hausdorff"] <= 0.01 and metrics["same_topology"]
    assert run_json("info simplified.ply")["crs"]["definition"] == crs


def test_self_intersections_are_counted_and_reported(run_cli, run_json, torus_scan):
    dtmrecon.write_mesh(
        concatenate_meshes(make_torus(), transform_mesh(make_torus(), 0.3)), "two.stl"
    )
    assert run_json("info torus.ply")["self_intersections"] == 0
    assert (count := run_json("info two.stl")["self_intersections"]) > 100
    assert f"{count} self-intersecting triangles" in run_cli("info two.stl").stdout
    assert "has self-intersections" in run_cli("simplify two.stl -o a.ply --max-faces 500").stderr


def test_recipe_texture_is_skipped_without_colors(run_json, torus_scan):
    metrics = run_json(f"simplify torus.ply -o a.glb -c '{RECIPE_DIRECTORY}/web-viewer.yaml'")
    assert "texture" not in metrics and metrics["config"]["export"]["texture"] is None


def test_preview_respects_up_axis(run_cli):
    def measure_aspect_ratio(options):
        run_cli(f"simplify elongated.ply -o a.glb --largest --preview a.png {options}")
        rows, columns = np.nonzero(np.asarray(Image.open("a.png"))[40:, :620].min(axis=2) < 220)
        return np.ptp(rows) / np.ptp(columns)

    dtmrecon.write_mesh(transform_mesh(make_torus(), scale=[20, 1, 1]), "elongated.ply")
    assert measure_aspect_ratio("") < 0.5 < 2 < measure_aspect_ratio("--up -X")


@pytest.mark.parametrize(
    ("command_line", "status", "message"),
    [
        ("simplify torus.ply -o a.ply", 2, "nothing to do"),
        ("simplify scan.ply -o a.ply --max-faces 100", 1, "no triangles"),
        ("simplify torus.ply -o torus.ply --max-faces 100", 1, "also an input"),
        ("simplify torus.ply -o a.ply --max-error 0", 2, "--max-error"),
        ("simplify torus.ply -o a.glb --texture 10", 2, "--texture"),
        ("simplify torus.ply -o a.glb --texture 64", 2, "no colors"),
        ("simplify torus.ply -o a.glb --flip --up w", 2, "-x, -y, -z"),
        ("reconstruct scan.ply -o a.glb --texture 64", 2, "no colors"),
        ("reconstruct scan.ply -o a.ply --texture 64", 2, ".glb and .obj"),
        ("reconstruct scan.ply -o a.obj --texture 64 --preview a.texture.png", 1, "--preview"),
        ("reconstruct scan.ply -o a.ply --eta 0.1 --fill-holes 1", 2, "--fill-holes"),
    ],
)
def test_invalid_options_write_no_output(run_cli, torus_scan, command_line, status, message):
    assert message in run_cli(command_line, status).stderr.splitlines()[-1]
    assert not list(Path().glob("a.*"))
