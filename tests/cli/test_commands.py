"""The offset surface, field and file commands, checked by reading their outputs back."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy.spatial import KDTree
from support.solids import UTM_OFFSET, make_torus, transform_mesh

import dtmrecon

PROJECT_ROOT = Path(__file__).parents[2]
OFFSET_OPTIONS = "--surface offset --resolution 48"


def compute_reference_dtm(points, queries, k):
    return np.sqrt((KDTree(points).query(queries, k)[0] ** 2).mean(axis=1))


def test_offset_surface_lies_at_eta(run_json, torus_scan):
    metrics = run_json("reconstruct scan.ply -k 20 --eta 0.16")
    mesh = dtmrecon.read_mesh("scan.mesh.ply")
    np.testing.assert_allclose(
        compute_reference_dtm(torus_scan.points, mesh.vertices, 20), 0.16, rtol=0.1
    )
    assert [metrics[key] for key in ("surface", "k", "m0", "eta")] == [
        "offset",
        20,
        20 / 7500,
        0.16,
    ]
    assert [metrics["mesh"][key] for key in ("faces", "parts", "genus")] == [len(mesh.faces), 2, 2]


def test_paper_figure_iv_2_topology(run_json):
    command_line = f"reconstruct '{PROJECT_ROOT}/sample_data/part.ply' -o out.ply"
    command_line += f" -c '{PROJECT_ROOT}/configs/recipes/figure-iv-2.yaml' --resolution 128"
    statistics, genus = (
        run_json(command_line)["mesh"],
        run_json(f"info '{PROJECT_ROOT}/sample_data/part.ply'")["genus"],
    )
    assert genus == 5
    assert statistics["closed"]
    assert (statistics["parts"], statistics["genus"]) == (2, 10)
    assert run_json(f"{command_line} -k 1")["mesh"]["parts"] > 500


@pytest.mark.parametrize(
    "options", ["", "-k 30 --eta 0.2 --voxel-size 0.07", "--m0 0.0047 --resolution 50"]
)
def test_separate_stages_match_reconstruct(run_cli, torus_scan, options):
    corruption = "--add-outliers 0.2 --add-noise 0.01 --seed 3"
    run_cli("sample torus.ply -o a.xyz --count 5000 --seed 3")
    run_cli(f"corrupt a.xyz -o b.ply {corruption}")
    run_cli(f"field b.ply -o c.npz {options}")
    run_cli("contour c.npz -o staged.ply")
    result = run_cli(
        f"reconstruct torus.ply -o direct.ply --count 5000 --surface offset {corruption} {options}"
    )
    assert "sampled 5,000 points uniformly by area" in result.stderr
    staged, direct = dtmrecon.read_mesh("staged.ply"), dtmrecon.read_mesh("direct.ply")
    np.testing.assert_array_equal(staged.faces, direct.faces)
    np.testing.assert_allclose(staged.vertices, direct.vertices, atol=1e-9)


def test_contour_rejects_eta_beyond_grid(run_cli, torus_scan):
    run_cli("field scan.ply -o field.npz --resolution 24")
    assert "holds levels from" in run_cli("contour field.npz -o out.ply --eta 5", 1).stderr


def test_reported_config_reproduces_bytes_at_any_worker_count(run_cli, run_json, torus_scan):
    metrics = run_json(
        f"reconstruct scan.ply -o a.ply {OFFSET_OPTIONS} --add-outliers 0.1 --seed 5 --workers 1"
    )
    Path("reported.yaml").write_text(json.dumps(metrics["config"]))
    run_cli("reconstruct scan.ply -o b.ply -c reported.yaml --workers 3")
    assert Path("a.ply").read_bytes() == Path("b.ply").read_bytes()


def test_duplicates_and_invalid_rows_do_not_change_defaults(run_cli, torus_scan):
    np.save("duplicates.npy", np.vstack([torus_scan.points, torus_scan.points, [[np.nan] * 3]]))
    run_cli(f"reconstruct scan.ply -o a.ply {OFFSET_OPTIONS}")
    stderr = run_cli(f"reconstruct duplicates.npy -o b.ply {OFFSET_OPTIONS}").stderr
    assert "1 row without finite coordinates and 7,500 duplicates" in stderr
    assert Path("a.ply").read_bytes() == Path("b.ply").read_bytes()


def test_multiple_inputs_merge_into_one_cloud(run_cli, torus_scan):
    np.save("west.npy", torus_scan.points[:3000])
    dtmrecon.write_points(torus_scan.points[3000:], "east.xyz")
    run_cli(f"reconstruct scan.ply -o a.ply {OFFSET_OPTIONS}")
    run_cli(f"reconstruct west.npy east.xyz -o b.ply {OFFSET_OPTIONS}")
    assert Path("a.ply").read_bytes() == Path("b.ply").read_bytes()


def test_crop_largest_and_max_faces_combine(run_json, torus_scan):
    metrics = run_json("reconstruct scan.ply --eta 0.16 --crop -9,0,9,9 --largest --max-faces 500")
    mesh = dtmrecon.read_mesh("scan.mesh.ply")
    assert metrics["cropped"] == (torus_scan.points[:, 1] < 0).sum()
    assert mesh.vertices[:, 1].min() > -0.2
    assert len(mesh.faces) <= 500 and metrics["mesh"]["closed"] and metrics["mesh"]["parts"] == 1


def test_stl_at_projected_coordinates_requires_recenter(run_cli, run_json, torus_scan):
    np.save("utm.npy", torus_scan.points + UTM_OFFSET)
    assert "--recenter" in run_cli(f"reconstruct utm.npy -o out.stl {OFFSET_OPTIONS}", 1).stderr
    shift = run_json(f"reconstruct utm.npy -o out.stl {OFFSET_OPTIONS} --recenter")["shift"]
    run_cli(f"reconstruct utm.npy -o out.ply {OFFSET_OPTIONS}")
    restored = transform_mesh(dtmrecon.read_mesh("out.stl"), -np.array(shift))
    assert dtmrecon.compare(restored, "out.ply", count=100).hausdorff < 1e-5


@pytest.mark.parametrize("suffix", ["csv", "ply", "xyz", "npy"])
def test_field_at_query_points(run_cli, torus_scan, suffix):
    run_cli(f"field scan.ply --at torus.ply -o out.{suffix} -k 7")
    if suffix in ("csv", "ply"):
        values = dtmrecon.read_points(f"out.{suffix}").properties["dtm"]
    else:
        values = (np.load if suffix == "npy" else np.loadtxt)(f"out.{suffix}")[:, 3]
    np.testing.assert_allclose(
        values, compute_reference_dtm(torus_scan.points, make_torus().vertices, 7)
    )


def test_field_in_five_dimensions(run_cli):
    np.save("wide.npy", points := np.random.default_rng(0).random((200, 5)))
    assert "--columns" in run_cli("field wide.npy --at wide.npy -o out.csv", 1).stderr
    assert "--at" in run_cli("field wide.npy --columns all -o out.npz", 1).stderr
    run_cli("field wide.npy --columns all --at wide.npy -o out.csv -k 4")
    values = np.loadtxt("out.csv", delimiter=",", skiprows=1)[:, -1]
    np.testing.assert_allclose(values, compute_reference_dtm(points, points, 4))


def test_weights_are_read_from_named_column(run_cli):
    Path("line.csv").write_text("x,mass\n0,1\n1,2\n2,5\n")
    run_cli("field line.csv --columns x --weights mass --at line.csv --m0 0.25 -o out.npy")
    np.testing.assert_allclose(np.load("out.npy")[:, 1], [0.5**0.5, 0, 0])


def test_field_in_two_dimensions(run_cli, run_json, torus_scan):
    np.save("planar.npy", torus_scan.points[:, :2])
    run_cli("field planar.npy -o planar.npz -k 9 --resolution 20")
    field = dtmrecon.read_field("planar.npz")
    nodes = field.grid.get_positions(np.arange(field.grid.size))
    np.testing.assert_allclose(
        field.values.ravel(), compute_reference_dtm(torus_scan.points[:, :2], nodes, 9)
    )
    assert max(run_json("info planar.npz")["grid"]["shape"]) == 20
    assert "2D" in run_cli("contour planar.npz -o out.ply", 1).stderr
    run_cli("convert planar.npz -o planar.vti")
    assert b"ImageData" in Path("planar.vti").read_bytes()


def test_convert_reports_omitted_data(run_cli, torus_scan):
    assert "Omitted 2,304 triangles" in run_cli("convert torus.ply -o torus.npy").stderr
    np.testing.assert_array_equal(np.load("torus.npy"), make_torus().vertices)
    run_cli("convert torus.ply -o torus.off")
    np.testing.assert_array_equal(dtmrecon.read_mesh("torus.off").faces, make_torus().faces)
    run_cli("sample torus.ply -o normals.ply --count 9")
    assert "cannot store: normals" in run_cli("convert normals.ply -o normals.npy").stderr


def test_info_and_compare_print_results(run_cli, run_json, torus_scan):
    assert "1 closed component of genus 1" in run_cli("info torus.ply").stdout
    assert "7,500" in run_cli("info scan.ply -q").stdout
    assert run_json("info scan.ply")["bounds"][0] == torus_scan.points.min(axis=0).tolist()
    assert "equal" in run_cli("compare torus.ply torus.ply --count 100").stdout
    metrics = run_json("compare torus.ply scan.ply --count 100 --threshold 0.01")
    assert metrics["recall"] == pytest.approx(0.8, abs=0.01)


def test_config_prints_resolved_values(run_cli):
    config = yaml.safe_load(run_cli("config field --set field.m0=1e-3").stdout)
    assert list(config) == ["field"] and config["field"]["m0"] == 0.001
