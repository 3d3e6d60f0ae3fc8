"""Invariants of all commands: help, parity with the Python API, and error handling."""

import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import dtmrecon
from dtmrecon.cli import COMMAND_NAMES, main

# The commands whose Python functions have other names.
API_FUNCTION_NAMES = {
    "config": ["resolve_config"],
    "field": ["field", "field_at"],
}
CLI_ONLY_OPTIONS = {"as_json", "quiet", "verbose"}


def get_options(name):
    parameters = main.get_command(None, name).params
    return [parameter for parameter in parameters if parameter.param_type_name == "option"]


def test_help_imports_no_numerical_library():
    code = (
        "import sys; from dtmrecon.cli import main, COMMAND_NAMES\n"
        "for arguments in [[], *([name] for name in COMMAND_NAMES)]:\n"
        "    main([*arguments, '--help'], standalone_mode=False)\n"
        "assert not {'numpy', 'numba', 'scipy', 'pydantic', 'yaml'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_help_examples_parse(run_cli, name):
    examples = re.findall(
        rf"^ +dtmrecon {name}\b([^>\n]*)", run_cli(f"{name} -h").stdout, re.MULTILINE
    )
    assert examples
    for example in examples:
        main.get_command(None, name).make_context(name, shlex.split(example))


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_python_api_accepts_command_options(name):
    functions = [getattr(dtmrecon, function) for function in API_FUNCTION_NAMES.get(name, [name])]
    keywords = {key for function in functions for key in inspect.signature(function).parameters}
    assert {option.name for option in get_options(name)} - CLI_ONLY_OPTIONS <= keywords


@pytest.mark.parametrize("name", sorted({*COMMAND_NAMES, "field_at"} - {"config"}))
def test_python_api_rejects_unknown_keywords_before_reading(name):
    function = getattr(dtmrecon, name)
    parameters = inspect.signature(function).parameters
    for keyword in {"wrokers", "q", "max_faces", "options"} - parameters.keys():
        with pytest.raises(TypeError, match=rf"^{name}\(\) .* '{keyword}'"):
            function("missing.ply", **{keyword: None})


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_manual_documents_every_option(name):
    docs_directory = Path(__file__).parents[2] / "docs"
    manual = "".join(page.read_text(encoding="utf-8") for page in docs_directory.glob("*.md"))
    assert f"dtmrecon {name}" in manual
    for option in get_options(name):
        assert any(re.search(rf"`{flag}\b", manual) for flag in option.opts), option.opts


@pytest.mark.parametrize(
    ("command_line", "status", "message"),
    [
        ("reconstruct nothing.ply", 1, "nothing.ply: no such file"),
        ("reconstruct scan.ply -o scan.ply", 1, "also an input"),
        ("reconstruct scan.ply -o missing/out.ply", 1, "does not exist"),
        ("reconstruct scan.ply -o out.xyz", 1, "unknown suffix"),
        ("reconstruct scan.ply -c missing.yaml", 1, "missing.yaml"),
        ("reconstruct scan.ply --eta 1e-5 -o torus.ply", 1, "has no surface"),
        ("reconstruct scan.ply -k 9999999", 1, "-k"),
        ("reconstruct scan.ply torus.ply", 2, "-o"),
        ("reconstruct scan.ply -k 5 --m0 0.1", 2, "--m0 and -k"),
        ("reconstruct scan.ply --m0 nan", 2, "--m0"),
        ("reconstruct scan.ply --resolution 64 --voxel-size 1", 2, "--voxel-size"),
        ("reconstruct scan.ply --surface closed --eta 1", 2, "--eta"),
        ("reconstruct scan.ply --add-outliers 10", 2, "--add-outliers"),
        ("reconstruct scan.ply --set field.kk=1", 2, "did you mean field.k"),
        ("reconstruct scan.ply --set field.k", 2, "stage.key=value"),
        ("reconstruct scan.ply --workers 0", 2, "--workers"),
        ("sample scan.ply -o out.ply", 1, "no triangles"),
        ("corrupt scan.ply -o out.ply", 2, "nothing to add"),
        ("corrupt scan.ply -o out.xyz --add-noise 1 --label", 1, "cannot hold"),
        ("clean scan.ply -o out.npy --with-dtm", 1, "cannot hold"),
        ("convert scan.ply -o out.stl", 1, "dtmrecon reconstruct"),
        ("convert torus.ply -o out.obj --crop 0,0,1,1", 1, "--crop"),
        ("contour scan.ply -o out.ply", 1, ".npz"),
        ("field scan.ply -o out.csv --at torus.ply --resolution 9", 2, "no grid"),
        ("field scan.ply -o torus.ply --at torus.ply", 1, "also an input"),
        ("compare torus.ply scan.ply --threshold 0", 2, "--threshold"),
    ],
)
def test_error_is_one_line_and_changes_no_files(
    run_cli, torus_scan, tmp_path, command_line, status, message
):
    initial_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run_cli(command_line, status)
    assert message in result.stderr.splitlines()[-1] and not result.stdout
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == initial_contents


def test_quiet_prints_nothing_and_verbose_prints_timings(run_cli, torus_scan):
    assert run_cli("convert scan.ply -o scan.npy -q").output == ""
    assert re.search(r"Time: load .* export", run_cli("convert scan.ply -o scan.npy -v").stderr)


@pytest.mark.parametrize(
    ("command_line", "option_name"),
    [
        ("convert torus.ply -o a.obj --set surface.max_faces=1000", "surface.max_faces"),
        ("convert scan.ply -o a.xyz --recenter", "--recenter"),
        ("clean scan.ply -o a.ply --set outliers.fraction=0.1", "outliers.fraction"),
        ("reconstruct scan.ply -o a.ply --set field.q=1", "field.q"),
        ("reconstruct scan.ply -o a.ply --eta 0.1 --set surface.smoothing=3", "surface.smoothing"),
    ],
)
def test_unused_config_key_is_rejected(run_cli, torus_scan, command_line, option_name):
    stderr = run_cli(command_line, 2).stderr
    assert option_name in stderr and "has no effect" in stderr and not list(Path().glob("a.*"))


def test_config_file_may_contain_keys_of_other_commands(run_cli, torus_scan):
    Path("all.yaml").write_text("surface: {max_faces: 1000}")
    run_cli("convert torus.ply -o a.obj -c all.yaml")
    assert Path("a.obj").exists()
