"""The output cloud and the deviation map of `compare`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pyproj import CRS
from support.solids import UTM_OFFSET, make_box, make_square, sample_unit_square, transform_mesh

import dtmrecon
from dtmrecon import PointCloud

# Horizontal coordinates in meters, and heights in feet.
MIXED_UNIT_CRS, METERS_PER_FOOT = CRS("EPSG:26910+8228"), 0.3048


@pytest.mark.parametrize(
    "arguments", ["scan.ply plate.ply -o d.ply", "plate.ply scan.ply -o d.las"]
)
def test_output_cloud_is_input_with_deviation(run_cli, arguments):
    points = sample_unit_square(50, noise=1).round(3)
    colors, labels = np.arange(150, dtype=np.uint8).reshape(-1, 3), np.arange(50)
    scan = PointCloud(
        points + UTM_OFFSET, colors=colors, properties={"label": labels}, crs=MIXED_UNIT_CRS
    )
    dtmrecon.write_points(scan, "scan.ply")
    dtmrecon.write_mesh(
        replace(transform_mesh(make_square(), UTM_OFFSET), crs=MIXED_UNIT_CRS), "plate.ply"
    )
    result = run_cli(f"compare {arguments} --count 100")
    assert "50 points of scan.ply from plate.ply" in result.stdout
    assert ": 50 points" in result.stderr
    output = dtmrecon.read_points(arguments.split()[-1])
    np.testing.assert_allclose(output.points, scan.points, rtol=0, atol=1e-6)
    np.testing.assert_allclose(
        output.properties["deviation"], METERS_PER_FOOT * points[:, 2], atol=1e-6
    )
    assert (output.colors == colors).all() and (output.properties["label"] == labels).all()
    assert output.crs == MIXED_UNIT_CRS


def test_two_meshes_write_samples_of_first(run_json):
    dtmrecon.write_mesh(make_box(), "small.stl")
    dtmrecon.write_mesh(make_box(2, 2, 2), "large.stl")
    metrics = run_json("compare small.stl large.stl --count 300 -o d.npy --preview p.png")
    assert metrics["rms"] == metrics["percentiles"]["99"] == -metrics["deviation"]["mean"] == 0.5
    table = np.load("d.npy")
    assert table.shape == (300, 4) and (table[:, 3] == -0.5).all()
    np.testing.assert_allclose(np.abs(table[:, :3]).max(axis=1), 0.5)


def test_two_clouds_are_unsigned_and_sum_skipped_rows(run_json):
    points = np.vstack([make_square(nodes_per_side=5).vertices, [np.nan] * 3])
    np.save("a.npy", points - [0, 0, 0.5])
    np.save("b.npy", points)
    metrics = run_json("compare a.npy b.npy -o d.csv --preview p.png")
    assert metrics["not_finite"] == 2 and metrics["mesh"] is None
    assert metrics["deviation"]["signed"] is False
    output = dtmrecon.read_points("d.csv")
    assert (output.properties["deviation"] == 0.5).all() and (output.points[:, 2] == -0.5).all()


@pytest.mark.parametrize("inputs", ["table.csv plate.ply", "plate.ply table.csv"])
def test_columns_option_applies_to_cloud(run_json, inputs):
    Path("table.csv").write_text("h,e,n\n-2,0.5,0.5\n")
    dtmrecon.write_mesh(make_square(), "plate.ply")
    metrics = run_json(f"compare {inputs} --columns e,n,h --count 10 --preview p.png")
    assert metrics["deviation"]["mean"] == -2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o scan.ply", "also an input"),
        ("-o torus.ply", "also an input"),
        ("-o d.stl", "unknown suffix"),
        ("-o d.ply --preview missing/p.png", "does not exist"),
    ],
)
def test_invalid_output_changes_no_files(run_cli, torus_scan, tmp_path, options, message):
    initial_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in run_cli(f"compare scan.ply torus.ply {options}", 1).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == initial_contents


def test_deviation_map_colors_by_sign_despite_distant_outliers(tmp_path):
    points = sample_unit_square(5000)
    points[:, 2] = np.where(points[:, 0] < 0.25, -0.01, 0.01)
    points[:250] = np.random.default_rng(0).normal(0, 1000, (250, 3))

    def measure_color_fractions(**options):
        """Measure the red and blue fractions in four columns of the top view and the legend."""
        dtmrecon.compare(points, make_square(), preview=tmp_path / "p.png", count=100, **options)
        pixels = np.asarray(Image.open(tmp_path / "p.png")).astype(int)
        red_minus_blue = pixels[..., 0] - pixels[..., 2]
        quarters = [
            np.split(region, 4, axis=1)
            for region in (red_minus_blue[80:470, 1330:1770], red_minus_blue[520:])
        ]
        return [
            [(sign * quarter > 60).mean() for quarter in row]
            for row in quarters
            for sign in (1, -1)
        ]

    red, blue, red_legend, blue_legend = measure_color_fractions()
    assert blue[0] > 0.8 > 0.05 > max(blue[1:]) and min(red[1:]) > 0.8 > 0.05 > red[0]
    assert red_legend[3] > 0.02 and blue_legend[0] > 0.02 and red_legend[0] == blue_legend[3] == 0
    assert np.max(measure_color_fractions(threshold=1)[:2]) < 0.01  # all deviations are far below 1
