import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import dtmrecon
from dtmrecon.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def extract_examples(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """Change to a temporary directory that links the repository files that the examples use."""
    for name in ("sample_data", "Makefile"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("page", "mesh"),
    [("docs/python.md", "torus.mesh.ply"), ("docs/research.md", "meshes/torus.ply.mesh.glb")],
)
def test_python_examples_run(page, mesh, clone):
    if "import open3d" in (code := "\n".join(extract_examples(page, "python"))):
        pytest.importorskip("open3d", exc_type=ImportError)  # it needs libGL
    exec(code, {})
    assert dtmrecon.compare(mesh, "sample_data/torus.ply", count=100).same_topology


def test_confidence_example_finds_torus(clone):
    (line,) = extract_examples("docs/research.md", "sh")
    result = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
    assert json.loads(result.stdout)["significant"] == [1, 2, 1]


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_shell_examples_run(page, clone, tmp_path):
    """The running interpreter replaces the virtual environment that make would create."""
    bin_directory = Path(sys.executable).parent
    make_command = f'command make --old-file=install BIN="{bin_directory}" "$@"'
    make = f'make() {{ [ "$1" = test ] || {make_command}; }}'
    environment = {"PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}", "MAKEFLAGS": ""}
    script = "\n".join([make, *extract_examples(page, "sh")])
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | environment, check=True)
    meshes = list(tmp_path.glob("out/*.mesh.ply"))
    assert meshes and all(dtmrecon.info(mesh)["genus"] == 5 for mesh in meshes)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link in re.findall(r"\]\(([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_tests_and_modules_exist(page):
    text = page.read_text(encoding="utf-8")
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests, name
    directories = "dtmrecon", "tests", "sample_data", "benchmarks", "scripts"
    modules = [path for name in directories for path in (ROOT / name).rglob("*.py")]
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert any(path.match(name) for path in modules), name


def test_every_export_exists():
    assert all(getattr(dtmrecon, name).__name__ == name for name in dtmrecon.__all__)
