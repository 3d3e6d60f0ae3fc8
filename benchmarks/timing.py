"""Utilities shared by the benchmarks: timers, Markdown tables and input clouds."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import dtmrecon

PROJECT_ROOT = Path(__file__).parents[1]
PART_MESH_PATH = PROJECT_ROOT / "sample_data/part.ply"
DTMRECON_COMMAND = [sys.executable, "-m", "dtmrecon"]
PEERS_COMMAND = [sys.executable, PROJECT_ROOT / "benchmarks/peers.py"]
# A child process inherits its parent's peak memory, so a small intermediate process launches it.
LAUNCHER_SOURCE = (
    "import resource, subprocess, sys, time; start = time.perf_counter();"
    "status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode;"
    "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss);"
    "sys.exit(status)"
)


def measure_seconds(function, repeat_count=3, *, warm_up=True):
    """Return the minimum wall time of `repeat_count` calls, after an untimed one if `warm_up`."""
    durations = []
    for _ in range(repeat_count + warm_up):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations[warm_up:])


def measure_once(function, *arguments, **keywords):
    """Call `function` once, and return its wall time in seconds and its result."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result


def measure_process(command, repeat_count=1):
    """Return the wall time in seconds and the peak memory in GB of the fastest run of `command`."""
    launcher = [sys.executable, "-c", LAUNCHER_SOURCE, *map(os.fspath, command)]
    outputs = [subprocess.check_output(launcher).split() for _ in range(repeat_count)]
    seconds, max_rss = min((float(seconds), int(max_rss)) for seconds, max_rss in outputs)
    # ru_maxrss is in bytes on macOS, and in kibibytes on Linux.
    return seconds, max_rss * (1 if sys.platform == "darwin" else 1024) / 1e9


def print_header(*column_names):
    """Print the header of a Markdown table whose columns after the first are right-aligned."""
    print_row(*column_names)
    print_row("---", *["---:"] * (len(column_names) - 1))


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(_format_cell, cells)), "|", flush=True)


def _format_cell(cell):
    if isinstance(cell, float) and cell < 999:
        return f"{cell:.3g}"
    return f"{cell:,.0f}" if isinstance(cell, int | float) else cell


def format_ratio(numerator, denominator):
    return f"{numerator / denominator:.1f}×"


def compare_times(name, function, peer_function, repeat_count):
    """Time both functions, and print a row with their times and the speedup."""
    seconds = measure_seconds(function, repeat_count)
    peer_seconds = measure_seconds(peer_function, repeat_count)
    print_row(name, seconds, peer_seconds, format_ratio(peer_seconds, seconds))


def compute_diagonal(mesh):
    """Compute the length of the diagonal of the mesh's bounding box."""
    return float(np.linalg.norm(np.ptp(mesh.vertices, axis=0)))


def generate_corrupted_points(mesh, inlier_count, *, outlier_fraction=0.1, noise=0.001, seed=0):
    """Sample a mesh, add outliers and noise, and shuffle. `noise` is relative to the diagonal."""
    cloud = dtmrecon.PointCloud(dtmrecon.sample(mesh, count=inlier_count, seed=seed).points)
    cloud = dtmrecon.corrupt(
        cloud, add_outliers=outlier_fraction, add_noise=noise * compute_diagonal(mesh), seed=seed
    )
    return np.random.default_rng(seed).permutation(cloud.points)
