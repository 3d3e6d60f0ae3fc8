"""The `topology`, `stability`, `density` and `cluster` commands."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.solids import sample_unit_sphere

import dtmrecon


def test_topology_writes_features_and_plot(run_cli, run_json, torus_scan):
    metrics = run_json("topology scan.ply -o features.csv --plot curves.png")
    assert metrics["betti"] == [1, 2, 1] and metrics["ranges"][-1]["high"] is None
    dimension, birth, death = np.loadtxt("features.csv", delimiter=",", skiprows=1).T
    dimensions_at_eta = dimension[(birth <= metrics["eta"]) & (metrics["eta"] < death)]
    assert sorted(dimensions_at_eta) == [0, 1, 1, 2] and Image.open("curves.png").width > 1000
    assert "[1, 0, 0]: 1 component, 0 loops" in run_cli("topology scan.ply --eta 1.5").stdout


@pytest.mark.parametrize("ambient_dimension", [2, 4])
def test_topology_counts_significant_features(run_cli, run_json, ambient_dimension):
    circle = sample_unit_sphere(150)[:, :2]
    circle /= np.linalg.norm(circle, axis=1, keepdims=True)
    np.save("circle.npy", np.tile(circle, ambient_dimension // 2))
    command_line = "topology circle.npy --columns all -k 5 --confidence 0.9"
    metrics = run_json(f"{command_line} -o features.csv --plot curves.png")
    dimension, birth, death = np.loadtxt("features.csv", delimiter=",", skiprows=1).T
    assert sorted(dimension[death - birth > 2 * metrics["band"]]) == [0, 1]
    assert metrics["significant"][:2] == [1, 1]
    assert (metrics["grid"] is None) == (ambient_dimension > 3)
    assert "significant  [1, 1" in run_cli(command_line).stdout


def test_stability_of_translated_copy(run_cli, run_json):
    dtmrecon.write_points(sample_unit_sphere(300), "a.xyz")
    dtmrecon.write_points(sample_unit_sphere(300) + [0, 0, 0.1], "b.ply")
    metrics = run_json("stability a.xyz b.ply --m0 0.25")
    assert (metrics["w2"], metrics["bound"]) == pytest.approx((0.1, 0.2))
    assert 0.09 < metrics["sup_difference"] <= 0.1 + 1e-12
    assert "at least" in run_cli("stability a.xyz b.ply").stdout


def test_density_in_five_dimensions(run_cli):
    points = np.random.default_rng(0).normal(size=(400, 5))
    np.save("wide.npy", points)
    assert "--columns" in run_cli("density wide.npy -o out.csv", 1).stderr
    run_cli("density wide.npy -o out.csv --columns all -k 10 --estimator knn")
    output = np.loadtxt("out.csv", delimiter=",", skiprows=1)[:, -1]
    np.testing.assert_allclose(output, dtmrecon.DTM(points, k=10).density(points, estimator="knn"))


def test_density_rejects_infinite_values(run_cli):
    dtmrecon.write_points(np.repeat(sample_unit_sphere(10), 30, axis=0), "duplicates.ply")
    assert "raise -k" in run_cli("density duplicates.ply -o out.ply -k 20", 1).stderr


def test_cluster_preserves_other_columns(run_cli):
    points = np.random.default_rng(0).normal(size=(400, 2)) + np.repeat(
        [[0], [9]], [250, 150], axis=0
    )
    np.savetxt("t.csv", np.c_[points, np.arange(400)], delimiter=",", header="a,b,id", comments="")
    assert "2 clusters of size 250, 150" in run_cli("cluster t.csv --columns a,b -o out.csv").stderr
    output = np.genfromtxt("out.csv", delimiter=",", names=True)
    np.testing.assert_array_equal(output["cluster"], output["id"] >= 250)


def test_cluster_segments_noisy_image_and_preserves_alpha(run_cli):
    bands = np.repeat([[200, 40, 40, 255], [40, 160, 60, 255], [50, 60, 210, 90]], 30, axis=0)
    noise = np.random.default_rng(0).normal(0, 6, (60, 90, 4)) * [1, 1, 1, 0]
    Image.fromarray((bands + noise).clip(0, 255).astype(np.uint8)).save("flag.PNG")
    assert "3 clusters" in run_cli("cluster flag.PNG -o segmented.png").stderr
    assert np.abs(np.array(Image.open("segmented.png")) - bands).max() <= 1
    Path("broken.jpg").write_text("not an image")
    assert "not a valid image" in run_cli("cluster broken.jpg -o segmented.png", 1).stderr
