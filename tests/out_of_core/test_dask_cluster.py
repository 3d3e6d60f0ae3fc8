"""Real Dask clusters on loopback, with worker processes."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from unittest.mock import patch

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from support.solids import corrupt_points, make_torus, sample_mesh_points, sample_unit_sphere

from dtmrecon import DtmreconError, reconstruct
from dtmrecon.out_of_core import dask_cluster
from dtmrecon.out_of_core.stages import sampling

POINTS = corrupt_points(sample_mesh_points(make_torus(), 16_000), outlier_fraction=0.2, noise=0.004)


@pytest.fixture(scope="module")
def serial_mesh():
    """The mesh without a cluster. Narrow halos, which are faster, apply to the whole module."""
    with patch.object(sampling, "HALO_WIDTHS_IN_SPACINGS", (14,)):
        yield reconstruct(POINTS, tile_points=3000)


def assert_meshes_equal(mesh, expected):
    np.testing.assert_array_equal(mesh.vertices, expected.vertices)
    np.testing.assert_array_equal(mesh.faces, expected.faces)


def test_local_cluster_matches_serial_run(serial_mesh, tmp_path):
    assert_meshes_equal(
        reconstruct(POINTS, tile_points=3000, scheduler="local", scratch=tmp_path), serial_mesh
    )
    assert not list(tmp_path.iterdir())


def test_killed_worker_does_not_change_mesh(serial_mesh, tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=2, silence_logs=logging.CRITICAL, **options) as cluster,
        Client(cluster) as client,
    ):
        worker_pid, was_killed_before_meshing = next(iter(client.run(os.getpid).values())), []

        def kill_worker_during_sampling():
            deadline = time.monotonic() + 60
            while not list(tmp_path.glob("*/samples-*")) and time.monotonic() < deadline:
                time.sleep(0.01)
            was_killed_before_meshing.append(not list(tmp_path.glob("*/mesh-*")))
            os.kill(worker_pid, signal.SIGKILL)

        kill_thread = threading.Thread(target=kill_worker_during_sampling)
        kill_thread.start()
        mesh = reconstruct(
            POINTS, tile_points=3000, scheduler=cluster.scheduler_address, scratch=tmp_path
        )
        kill_thread.join()
        assert (
            was_killed_before_meshing == [True] and worker_pid not in client.run(os.getpid).values()
        )
    assert_meshes_equal(mesh, serial_mesh)


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{port}", "carrier-pigeon://127.0.0.1:{port}"])
def test_unreachable_scheduler_raises_error(address, tmp_path):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(DtmreconError, match="cannot be reached"):
            reconstruct(
                POINTS,
                scheduler=address.format(port=unlistening_socket.getsockname()[1]),
                scratch=tmp_path,
            )
    assert not list(tmp_path.iterdir())


def test_script_without_main_guard_runs_once_and_cleans_up_on_sigint(tmp_path):
    np.save(tmp_path / "a.npy", sample_unit_sphere(50_000))
    (tmp_path / "script.py").write_text(
        "import signal, dtmrecon\nprint('started', flush=True)\n"
        # Tests that run in a shell's background inherit an ignored SIGINT.
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "dtmrecon.reconstruct('a.npy', 'a.ply', scheduler='local', tile_points=9000, workers=1)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, **pipes) as process:
        while not list(tmp_path.glob(".dtmrecon-*/points-*")) and process.poll() is None:
            time.sleep(0.02)
        (worker,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "started\n"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.npy", "script.py"]
    assert not worker.is_running()


@pytest.fixture
def threaded_cluster():
    """A cluster whose single worker runs in this process, so that it starts quickly."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with LocalCluster(
        n_workers=1, processes=False, silence_logs=logging.CRITICAL, **options
    ) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("stop_cluster", "message"),
    [
        (lambda cluster: cluster.scale(0), "every worker has died"),
        (LocalCluster.close, "scheduler was lost"),
    ],
)
def test_cluster_loss_raises_error(threaded_cluster, tmp_path, monkeypatch, stop_cluster, message):
    monkeypatch.setattr(dask_cluster, "RESTART_TIMEOUT_SECONDS", 0.2)
    with dask_cluster.connect_to_cluster(threaded_cluster.scheduler_address, tmp_path, 0) as client:
        results = dask_cluster.iter_task_results(client, time.sleep, [0.05] * 200, "sleep")
        next(results)
        stop_cluster(threaded_cluster)
        with pytest.raises(DtmreconError, match=message):
            list(results)


def test_worker_with_different_version_is_rejected(threaded_cluster, tmp_path, monkeypatch):
    build_ids = iter(["this one"])
    monkeypatch.setattr(dask_cluster, "_compute_build_id", lambda: next(build_ids, "another"))
    with pytest.raises(DtmreconError, match="does not have this machine's version"):
        reconstruct(POINTS, scheduler=threaded_cluster.scheduler_address, scratch=tmp_path)
    assert not list(tmp_path.iterdir())
