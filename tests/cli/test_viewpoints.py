"""Viewpoint options, and how the commands report viewpoints."""

from pathlib import Path

import numpy as np
import pytest
from scenes import SCAN_SETUPS, simulate_scene_scan
from support.solids import sample_unit_square

import dtmrecon

SENSOR_POSITION = SCAN_SETUPS["room, one tripod"][2][0]


def test_estimated_viewpoint_is_reported(run_cli, run_json):
    np.save("room.npy", simulate_scene_scan("room, one tripod").points)
    assert "Found 1 viewpoint from the points: (-1." in run_cli("reconstruct room.npy").stderr
    for command in ("reconstruct room.npy", "clean room.npy -o clean.ply"):
        metrics = run_json(command)
        assert metrics["viewpoints"] == [pytest.approx(SENSOR_POSITION, abs=0.02)]
        assert (metrics["viewpoint_sources"], metrics["sides_from"]) == (["found"], "viewpoints")


def test_pose_is_read_from_each_input(run_cli):
    header = "FIELDS x y z\nSIZE 8 8 8\nTYPE F F F\nVIEWPOINT {} 0 -2 1 0 0 0\n"
    header += "POINTS 2000\nDATA binary\n"
    for x in (0, 2):
        points = sample_unit_square(2000) + [x, 0, 0]
        Path(f"{x}.pcd").write_bytes(header.format(x).encode() + points.tobytes())
    stderr = run_cli("reconstruct 0.pcd 2.pcd -o mesh.ply").stderr
    assert "Read 2 viewpoints from the input: (0, 0, -2), (2, 0, -2)." in stderr
    assert dtmrecon.read_mesh("mesh.ply").normals[:, 2].max() < 0


@pytest.mark.parametrize(
    ("options", "expected_sign", "message"),
    [
        ("", 1, "add --flip or --viewpoint"),
        ("--flip", -1, "Flipped the orientation"),
        ("--viewpoint -1,0,-3", -1, "Oriented the surface toward 1 viewpoint: (-1, 0, -3)"),
        ("--set 'load.viewpoints=[-1, 0, -3]' --flip", 1, "Flipped the orientation"),
    ],
)
def test_viewpoint_and_flip_set_orientation(run_cli, options, expected_sign, message):
    np.save("square.npy", sample_unit_square(2000))
    assert message in run_cli(f"reconstruct square.npy -o mesh.ply {options}").stderr
    run_cli(f"clean square.npy -o clean.ply --with-normals {options}")
    for name in ("mesh.ply", "clean.ply"):
        assert (expected_sign * dtmrecon.read_points(name).normals[:, 2]).min() > 0.99


@pytest.mark.parametrize("viewpoint", ["1,2", "1,5,2,5,3,5", "a,b,c", "1,2,nan", "1,2,1e200", "''"])
def test_malformed_viewpoint_is_usage_error(run_cli, viewpoint):
    assert "--viewpoint" in run_cli(f"reconstruct missing.npy --viewpoint {viewpoint}", 2).stderr


def test_printed_config_preserves_viewpoints(run_cli, tmp_path):
    config_text = run_cli("config --set 'load.viewpoints=[[1, 2, 3], [4, 5, 6]]'").stdout
    (tmp_path / "a.yaml").write_text(config_text)
    assert dtmrecon.resolve_config("a.yaml").load.viewpoints == ((1, 2, 3), (4, 5, 6))
