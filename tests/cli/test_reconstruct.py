"""`reconstruct` with default options, and `clean`."""

from pathlib import Path

import laspy
import numpy as np
import pytest
from support.solids import UTM_OFFSET, make_square, make_torus

import dtmrecon


def test_defaults_recover_torus(run_cli, torus_scan):
    stderr = run_cli("reconstruct scan.ply").stderr
    assert "1 closed component of genus 1" in stderr and "outlier fraction is high" not in stderr
    result = dtmrecon.compare("scan.mesh.ply", make_torus(), count=5000)
    assert result.chamfer < 0.003 and result.same_topology and result.mesh.volume > 0


def test_estimated_parameters_are_reported_and_overridable(run_json, torus_scan):
    estimated = run_json("reconstruct scan.ply")
    assert estimated["surface"] == "closed"
    assert estimated["outliers"] == pytest.approx(1500, rel=0.15)
    assert 0.001 < estimated["noise"] < 0.005
    overridden = run_json(
        "reconstruct scan.ply --m0 0.004 --voxel-size 0.08 --set surface.noise=0.01"
    )
    assert (overridden["k"], overridden["noise"], overridden["voxel_size"]) == pytest.approx(
        (30, 0.01, 0.08)
    )


def test_open_surface_stays_open_and_preserves_color(run_cli):
    points = dtmrecon.sample(make_square(), count=3000).points
    dtmrecon.write_points(
        dtmrecon.PointCloud(points, colors=np.full((3000, 3), 77, np.uint8)), "a.ply"
    )
    stderr = run_cli("reconstruct a.ply --add-outliers 0.5").stderr
    assert "1 open component" in stderr and "outlier fraction is high" in stderr
    assert (dtmrecon.read_mesh("a.mesh.ply").colors == 77).all()


@pytest.mark.parametrize("command", ["reconstruct", "clean"])
def test_uniform_noise_is_rejected(run_cli, command):
    np.save("noise.npy", np.random.default_rng(0).random((3000, 3)))
    assert "surface" in run_cli(f"{command} noise.npy -o out.ply", 1).stderr
    assert not Path("out.ply").exists()


def test_clean_adds_labels_dtm_and_normals(run_json, torus_scan):
    k = run_json("clean scan.ply -o out.ply --label --with-dtm --with-normals")["k"]
    cloud = dtmrecon.read_points("out.ply")
    np.testing.assert_array_equal(cloud.points, torus_scan.points)
    is_outlier = cloud.properties["outlier"] == 1
    assert is_outlier[:6000].mean() < 0.02 and is_outlier[6000:].mean() > 0.85
    np.testing.assert_allclose(
        cloud.properties["dtm"], dtmrecon.DTM(torus_scan.points, k=k)(torus_scan.points)
    )
    projected = cloud.points * [1, 1, 0]
    expected_normals = (
        cloud.points - projected / np.linalg.norm(projected, axis=1, keepdims=True)
    ) / 0.4
    assert np.einsum("ij,ij->i", cloud.normals, expected_normals)[~is_outlier].mean() > 0.95


def test_clean_preserves_all_las_attributes(run_cli, torus_scan):
    header = laspy.LasHeader(point_format=6, version="1.4")
    header.scales, header.offsets = [1e-3] * 3, UTM_OFFSET
    las = laspy.LasData(header)
    las.x, las.y, las.z = (10 * torus_scan.points + UTM_OFFSET).T
    las.gps_time, las.classification = np.arange(7500.0), np.arange(7500) % 7
    las.write("input.las")
    run_cli("clean input.las -o out.las")
    cleaned = laspy.read("out.las")
    indices = np.asarray(cleaned.gps_time).astype(int)
    assert 5800 < len(indices) < 6300 and (np.diff(indices) > 0).all()
    assert (cleaned.points.array == las.points.array[indices]).all()
