"""The `--preview` option, and the summary lines that accompany a reconstruction."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scenes import simulate_scene_scan
from support.solids import make_torus, transform_mesh

import dtmrecon


def read_pixels(path):
    return np.asarray(Image.open(path).convert("RGB")).astype(int)


def count_outlier_pixels(image):
    return np.count_nonzero(image[..., 0] - image[..., 2] > 80)


def test_room_preview_starts_from_sensor_position(run_cli):
    np.save("room.npy", simulate_scene_scan("room, one tripod").points)
    run_cli("reconstruct room.npy --preview p.png")
    first_panel = read_pixels("p.png")[-480:, :620]
    # Front faces fill the panel, with little white background and few blue back faces.
    assert (first_panel[..., 0] > first_panel[..., 2]).mean() > 0.9


@pytest.mark.parametrize("surface", ["auto", "offset"])
def test_preview_highlights_outliers_only_in_cloud_row(run_cli, torus_scan, surface):
    assert (
        "open p.png" in run_cli(f"reconstruct scan.ply --surface {surface} --preview p.png").stderr
    )
    cloud, mesh = np.split(read_pixels("p.png"), 2)
    assert count_outlier_pixels(cloud) > 1000
    assert count_outlier_pixels(mesh) == 0
    assert (mesh.min(axis=2) < 200).mean() > 0.2


def test_info_previews_clouds_and_meshes(run_cli, torus_scan):
    for name in ("scan.ply", "torus.ply"):
        run_cli(f"info {name} --preview p.png")
        assert (read_pixels("p.png").min(axis=2) < 200).mean() > 0.05


def test_unwritable_report_path_fails_before_reconstruction(run_cli, torus_scan):
    assert "does not exist" in run_cli("reconstruct scan.ply --report missing/r.html", 1).stderr
    assert not Path("scan.mesh.ply").exists()


def test_summary_reports_unmeshed_inliers(run_cli):
    tori = [
        dtmrecon.sample(transform_mesh(make_torus(), 4 * n), count=3000).points for n in range(2)
    ]
    dtmrecon.write_points(np.vstack(tori), "two.ply")
    assert "far from the mesh" not in run_cli("reconstruct two.ply").stderr
    assert "50% of the inliers are far" in run_cli("reconstruct two.ply --largest").stderr
