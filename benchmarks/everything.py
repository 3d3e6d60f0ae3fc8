"""Wall time in seconds of the most common commands, as separate processes, on four clouds.

    python benchmarks/everything.py [WORD]...     # only the commands that contain a WORD

Three clouds sample the torus of large.py, with a tenth of its noise. The fourth is a room scanned
from three tripod positions. An empty cell marks a size that the command is not intended for.
"""

import sys
import tempfile
from contextlib import chdir
from dataclasses import replace

import numpy as np
from large import generate_torus_chunk
from timing import DTMRECON_COMMAND, PROJECT_ROOT, measure_process, print_header, print_row

import dtmrecon

sys.path.append(str(PROJECT_ROOT / "sample_data"))
from scenes import SCAN_SETUPS

SMALL_POINT_COUNT = 5_000
MEDIUM_POINT_COUNT = 200_000
LARGE_POINT_COUNT = 5_000_000
# Later commands read the outputs of earlier ones.
COMMAND_LINES = (
    "info cloud.ply",
    "convert cloud.ply -o cloud.laz",
    "corrupt cloud.ply -o dirty.ply --add-outliers 0.1",
    "reconstruct cloud.ply -o mesh.ply",
    "reconstruct cloud.ply -o offset.ply --surface offset",
    "clean cloud.laz -o clean.laz",
    "convert mesh.ply -o mesh.obj",
    "compare cloud.ply mesh.ply",
    "simplify mesh.ply -o light.glb --max-faces 5000",
    "field cloud.ply -o field.npz --resolution 128",
    "topology cloud.ply",
    "density cloud.ply -o density.ply",
)
# These are skipped for the large cloud.
SIZE_LIMITED_COMMAND_LINES = (
    "simplify mesh.ply -o light.ply --max-error 0.003",
    "cluster cloud.ply -o clusters.ply",
    "stability cloud.ply dirty.ply",
)


def sample_torus(count):
    chunks = [generate_torus_chunk(seed, noise=1e-4).points for seed in range(1 + count // 10**6)]
    return np.concatenate(chunks)[:count]


def scan_room():
    scene, sensor, positions = SCAN_SETUPS["room, three tripods"]
    return replace(sensor, row_count=162, column_count=412).scan(scene, positions).points


def measure_commands(points, command_lines):
    """Return each command's wall time on `points`, or "" if it is skipped."""
    dtmrecon.write_points(points, "cloud.ply")
    # The smallest cloud runs twice, since the first run may compile kernels.
    repeat_count = 2 if len(points) == SMALL_POINT_COUNT else 1
    return [
        ""
        if len(points) == LARGE_POINT_COUNT and line in SIZE_LIMITED_COMMAND_LINES
        else measure_process([*DTMRECON_COMMAND, *line.split(), "--quiet"], repeat_count)[0]
        for line in command_lines
    ]


def main(filter_words):
    command_lines = [
        line
        for line in COMMAND_LINES + SIZE_LIMITED_COMMAND_LINES
        if not filter_words or any(word in line for word in filter_words)
    ]
    clouds = (
        sample_torus(SMALL_POINT_COUNT),
        sample_torus(MEDIUM_POINT_COUNT),
        scan_room(),
        sample_torus(LARGE_POINT_COUNT),
    )
    small, medium, room, large = (f"{len(points):,}" for points in clouds)
    print_header("command", small, medium, f"room, {room}", large)
    columns = [measure_commands(points, command_lines) for points in clouds]
    for line, *durations in zip(command_lines, *columns, strict=True):
        print_row(f"`{line}`", *durations)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        main(sys.argv[1:])
