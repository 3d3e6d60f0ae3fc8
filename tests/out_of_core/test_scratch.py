"""Scratch directories are removed however a run ends."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
from support.solids import sample_unit_sphere

import dtmrecon
from dtmrecon.io.temporary_files import remove_stale_temporary_paths, reserve_temporary_path


def test_scratch_files_are_removed_on_error(tmp_path):
    noise = np.random.default_rng(0).random((5000, 3))
    with pytest.raises(dtmrecon.NoSurfaceError):
        dtmrecon.reconstruct(noise, tile_points=1000, scratch=tmp_path)
    assert not list(tmp_path.iterdir())


def interrupt_tiled_run(directory, signal_number):
    """Signal a tiled run once it has scratch files, and return its exit status."""
    dtmrecon.write_points(sample_unit_sphere(400_000), directory / "a.ply")
    command = [sys.executable, "-m", "dtmrecon", "reconstruct", "a.ply", "--tile-points=20000"]
    # Under nohup, the subprocess would inherit an ignored SIGHUP.
    restore_sighup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(
        command, cwd=directory, stderr=subprocess.DEVNULL, preexec_fn=restore_sighup
    ) as process:
        while not list(directory.glob(".dtmrecon-*/*")) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal_number)
    return process.returncode


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP])
def test_scratch_files_are_removed_on_signal(tmp_path, signal_number):
    assert interrupt_tiled_run(tmp_path, signal_number) == 128 + signal_number
    assert [file.name for file in tmp_path.iterdir()] == ["a.ply"]


def test_next_run_removes_scratch_files_of_killed_run(tmp_path):
    interrupt_tiled_run(tmp_path, signal.SIGKILL)
    assert list(tmp_path.glob(".dtmrecon-*"))
    dtmrecon.convert(np.eye(3), tmp_path / "b.ply")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.ply", "b.ply"]


def test_cleanup_keeps_active_and_unrelated_directories(tmp_path):
    recent, stale = (tmp_path / f".dtmrecon-00000000-1-0000000{n}" for n in range(2))
    with reserve_temporary_path(tmp_path) as reserved:
        for directory in (reserved, recent, stale, unrelated := tmp_path / ".dtmrecon-notes"):
            directory.mkdir()
            if directory != recent:
                os.utime(directory, (0, 0))
        remove_stale_temporary_paths(tmp_path)
        assert set(tmp_path.iterdir()) == {reserved, recent, unrelated}
