import json
import shlex

import pytest
from click.testing import CliRunner
from support.solids import make_torus

import dtmrecon
from dtmrecon.cli import main


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """A function that runs a command line in an empty directory and asserts its exit status."""
    monkeypatch.chdir(tmp_path)

    def run_command(command_line, expected_status=0):
        result = CliRunner().invoke(main, shlex.split(command_line), catch_exceptions=False)
        assert result.exit_code == expected_status, result.output
        return result

    return run_command


@pytest.fixture
def run_json(run_cli):
    """A function that runs a command line with --json and returns the parsed output."""
    return lambda command_line: json.loads(run_cli(f"{command_line} --json").stdout)


@pytest.fixture
def torus_scan(tmp_path):
    """A cloud of 6,000 noisy points on a torus, followed by 1,500 outliers.

    The cloud is also written to scan.ply, and the torus mesh to torus.ply.
    """
    dtmrecon.write_mesh(make_torus(), tmp_path / "torus.ply")
    points = dtmrecon.sample(make_torus(), count=6000).points
    return dtmrecon.corrupt(points, tmp_path / "scan.ply", add_outliers=0.2, add_noise=0.002)
