"""Terminal behavior: the progress bar, the compilation notice, signals and stream errors."""

import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dtmrecon.cli import terminal
from dtmrecon.cli.log_output import print_log_records
from dtmrecon.runtime.parallel import map_rows, report_progress

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and a pseudo-terminal")
DTMRECON_COMMAND = [sys.executable, "-m", "dtmrecon"]


def capture_terminal(monkeypatch, function):
    """Call `function` with stderr attached to a pseudo-terminal, and return what it wrote."""
    import pty
    import termios

    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 80))
    output = b""
    with os.fdopen(writer, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        function()
        print("\0", end="", file=stream, flush=True)
        while not output.endswith(b"\0"):
            output += os.read(reader, 4096)
    os.close(reader)
    return output[:-1].decode()


def render_screen(output):
    """Return the lines that a terminal shows, where a carriage return overwrites the line."""
    lines = []
    for raw_line in output.split("\n"):
        line = ""
        for segment in raw_line.split("\r"):
            line = segment + line[len(segment) :]
        lines.append(line.rstrip())
    return lines


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_first_run_reports_compilation_and_stops_on_signal(torus_scan, tmp_path, signal_number):
    (tmp_path / "out").mkdir()
    (output := tmp_path / "out/mesh.ply").write_text("an older mesh")
    with subprocess.Popen(
        [*DTMRECON_COMMAND, "reconstruct", tmp_path / "scan.ply", "--surface=offset", "-o", output],
        env={**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stderr.readline().startswith("Compiling")
        process.send_signal(signal_number)
        assert process.stderr.read().strip() == "Interrupted."
    assert process.returncode == 128 + signal_number
    assert list(output.parent.iterdir()) == [output] and output.read_text() == "an older mesh"


@pytest.mark.parametrize(("quiet", "is_bar_expected"), [(False, True), (True, False)])
def test_progress_bar_appears_on_terminal_unless_quiet(monkeypatch, quiet, is_bar_expected):
    def run_step():
        with terminal.report_progress(quiet=quiet, uses_jit=False):
            map_rows(str, 10, block_size=1, label="Counting")

    monkeypatch.setattr(terminal, "BAR_DELAY_SECONDS", 0)
    assert ("Counting" in capture_terminal(monkeypatch, run_step)) == is_bar_expected


@pytest.mark.parametrize(("delay_seconds", "is_bar_expected"), [(0, True), (3600, False)])
def test_log_record_does_not_corrupt_progress_bar(monkeypatch, delay_seconds, is_bar_expected):
    def run_step():
        with (
            terminal.report_progress(quiet=False, uses_jit=False) as print_line,
            print_log_records(2, print_line),
        ):
            report_progress("Counting", 1, 2)
            logging.getLogger("dtmrecon.step").info("halfway")
            report_progress("Counting", 2, 2)

    monkeypatch.setattr(terminal, "BAR_DELAY_SECONDS", delay_seconds)
    output = capture_terminal(monkeypatch, run_step)
    assert render_screen(output) == ["INFO dtmrecon.step: halfway", ""]
    before_record, after_record = output.split("halfway")
    assert ("Counting" in before_record) == ("Counting" in after_record) == is_bar_expected


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_stdout_write_failure_prints_one_error_line(torus_scan, tmp_path):
    with Path("/dev/full").open("w") as full_device:
        process = subprocess.run(
            [*DTMRECON_COMMAND, "info", tmp_path / "scan.ply", "--json"],
            stdout=full_device,
            stderr=subprocess.PIPE,
        )
    assert process.returncode == 1
    assert process.stderr.splitlines() == [
        b"Error: cannot print the results: no space left on device; redirect stdout"
    ]
