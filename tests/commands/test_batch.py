"""`dtmrecon batch`, mostly through `make batch` with this interpreter as its environment."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest
from click.testing import CliRunner
from support.browser import open_page, requires_chromium
from support.solids import sample_unit_sphere, sample_unit_square

import dtmrecon
from dtmrecon.cli import main
from dtmrecon.visualization import html_pages

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


@pytest.fixture
def run_make_batch(tmp_path):
    """A function that runs `make batch` on directories in `tmp_path`, and returns its output."""
    (tmp_path / "my scans").mkdir()
    (tmp_path / "my.yaml").write_text("surface: {kind: offset}\nfield: {resolution: 16}")

    def run(*make_arguments, should_fail=False):
        command = [
            "make",
            "-j2",
            "--old-file=install",
            "batch",
            f"BIN={Path(sys.executable).parent}",
        ]
        command += [
            f"IN={tmp_path}/my scans",
            f"OUT={tmp_path}/it's out",
            f"CONFIG={tmp_path}/my.yaml",
        ]
        command += make_arguments
        environment = {key: value for key, value in os.environ.items() if key != "MAKEFLAGS"}
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert bool(result.returncode) == should_fail, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


def test_batch_rebuilds_only_changed_inputs(run_make_batch, tmp_path):
    input_directory, output_directory = tmp_path / "my scans", tmp_path / "it's out"
    (input_directory / "day 2").mkdir()
    radii = {"a.ply": 1, "a.xyz": 2, "day 2/-b $c.PLY": 4}
    for name, radius in radii.items():
        dtmrecon.write_points(radius * sample_unit_sphere(500), input_directory / name)
    (input_directory / "notes.md").touch()
    (input_directory / "scene.bin").write_bytes(bytes(100))

    log = run_make_batch()
    assert "3 made." in log and "ignored     notes.md" in log and "ignored     scene.bin" in log
    for name, radius in radii.items():
        mesh = dtmrecon.read_mesh(output_directory / f"{name}.mesh.ply")
        assert radius < mesh.vertices.max() < 1.5 * radius
    assert "3 up to date." in run_make_batch()
    dtmrecon.write_points(sample_unit_sphere(400), input_directory / "a.xyz")
    assert "1 remade, 2 up to date." in run_make_batch()


def test_failed_and_conflicting_jobs_do_not_stop_others(run_make_batch, tmp_path):
    input_directory, output_directory = tmp_path / "my scans", tmp_path / "it's out"
    output_directory.mkdir()
    for name in ("good.npy", "taken.npy"):
        dtmrecon.write_points(sample_unit_sphere(500), input_directory / name)
    (input_directory / "broken.ply").write_text("ply\n")
    (output_directory / "taken.npy.mesh.ply").write_text("someone's work")

    log = run_make_batch(should_fail=True)
    assert "FAILED      broken.ply" in log and "2 failed, 1 made." in log
    assert (output_directory / "taken.npy.mesh.ply").read_text() == "someone's work"

    for name in ("broken.ply", "taken.npy"):
        (input_directory / name).unlink()
    (tmp_path / "my.yaml").write_text("surface: {kind: offset}\nfield: {resolution: 20}")
    assert "1 remade." in run_make_batch()
    (tmp_path / "my.yaml").write_text("field: {resoluton: 20}")
    assert "did you mean field.resolution" in run_make_batch(should_fail=True)


def test_index_lists_previews_and_failures_and_escapes_names(run_make_batch, tmp_path):
    input_directory, output_directory = tmp_path / "my scans", tmp_path / "it's out"
    name = "<b>#1" + os.fsdecode(b"\xe9" * (sys.platform == "linux"))  # invalid UTF-8
    dtmrecon.write_points(sample_unit_sphere(500), input_directory / f"{name}.npy")
    (input_directory / "broken.ply").write_text("ply\n")
    for _ in range(2):  # in the second run, the valid cloud is up to date
        run_make_batch("PREVIEWS=1", should_fail=True)
        page = (output_directory / "index.html").read_text()
        assert page.index("broken.ply: failed") < page.index("&lt;b&gt;#1") and "<b>" not in page
        preview_name = unquote(re.search('img src="(.*?)"', page)[1], errors="surrogateescape")
        assert (output_directory / preview_name).stat().st_size > 10_000
    (output_directory / "index.html").write_text("mine")
    assert "was not made by a batch" in run_make_batch("PREVIEWS=1", should_fail=True)


def test_index_never_describes_replaced_mesh(tmp_path):
    input_directory, output_directory = tmp_path / "scans", tmp_path / "out"
    input_directory.mkdir()
    dtmrecon.write_points(sample_unit_sphere(500), input_directory / "a.npy")
    (input_directory / "notes.md").touch()
    overrides, index_snapshots = {"surface.kind": "offset", "field.resolution": 16}, []

    def read_index():
        return (output_directory / "index.html").read_text()

    dtmrecon.batch(input_directory, output_directory, previews=True, set=overrides)
    page = read_index()
    assert "<td>500</td>" in page and "<img" in page and "notes.md: its suffix" in page

    dtmrecon.write_points(sample_unit_sphere(400), input_directory / "a.npy")
    outcome, _ = dtmrecon.batch(
        input_directory,
        output_directory,
        set=overrides,
        on_outcome=lambda _: index_snapshots.append(read_index()),
    )
    assert "Not made yet" in index_snapshots[-1], "the index that a killed batch would leave"
    page = read_index()
    assert outcome.status == "remade" and "<td>400</td>" in page and "<img" not in page
    assert not list(output_directory.glob("*.png"))

    dtmrecon.simplify(dtmrecon.read_mesh(outcome.output), outcome.output, max_faces=100)
    dtmrecon.batch(input_directory, output_directory, set=overrides)
    assert "was changed after" in read_index() and "Triangles" not in read_index()


def test_cli_writes_rasters_and_reports_json_and_exit_code(tmp_path):
    dtmrecon.write_points(50 * sample_unit_square(2000), tmp_path / "field.npy")
    (tmp_path / "broken.ply").write_text("ply\n")
    arguments = ["batch", str(tmp_path), "-o", str(tmp_path / "out"), "--format", "tif", "--json"]
    assert CliRunner().invoke(main, arguments).exit_code == 2 and not (tmp_path / "out").exists()
    result = CliRunner().invoke(main, [*arguments, "--set", "surface.kind=top", "--previews"])
    metrics = json.loads(result.stdout)
    assert result.exit_code == 1 and metrics["counts"] == {"failed": 1, "made": 1}
    assert dtmrecon.read_heights(metrics["files"][1]["output"]).heights.size > 100
    assert "Cells" in Path(metrics["index"]).read_text()


@requires_chromium
def test_index_fits_narrow_viewport_with_long_names(tmp_path):
    name = "_".join(["scanner"] * 20)
    metrics = {"points": 10**9, "outliers": 10**8, "raster": {"shape": [9, 9]}, "timings": {}}
    entries = [
        {"name": name, "status": status, "reason": name, "facts": metrics, "mesh": name}
        for status in ("failed", "made", "waiting", "ignored")
    ]
    html_pages.write_batch_index(tmp_path / "index.html", entries)
    with open_page(viewport={"width": 320, "height": 600}) as page:
        page.goto((tmp_path / "index.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 320
