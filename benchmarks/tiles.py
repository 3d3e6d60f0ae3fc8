"""Tiled reconstruction against in-memory reconstruction of the same scans.

    python benchmarks/tiles.py

`--max-memory` is low enough that the coarse level is a strict subsample and the halos have their
minimum width. The points are shuffled, and no viewpoints are given. The errors are those of
scans.py and surveys.py.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scans import sample_visible_surface, scan_shape, score_object_mesh
from surveys import compute_exact_hits, score_scene_mesh
from timing import PROJECT_ROOT, print_header, print_row

import dtmrecon

sys.path.append(str(PROJECT_ROOT / "sample_data"))
from scanner import SCANNERS
from scenes import SCAN_SETUPS, simulate_scene_scan

MEMORY_LIMIT = "380MB"
OBJECT_POINT_COUNT = 150_000
# The shape and the scanner.
OBJECT_CASES = ("glider", "stereo"), ("glider", "line laser"), ("part", "structured light")
SCENE_CASES = "room, three tripods", "room, three depth frames", "street, a drive"


def compare_tiling(name, points, score_mesh, cloud_path):
    """Print the topology and error without and with tiles. The error is `score_mesh(mesh)[0]`."""
    np.save(cloud_path, np.random.default_rng(0).permutation(points))
    cells = []
    for max_memory in None, MEMORY_LIMIT:
        run = dtmrecon.Run()
        mesh = dtmrecon.reconstruct(cloud_path, max_memory=max_memory, run=run)
        topology = "{parts}, {genus}, {boundary_loops}".format(**run.facts["mesh"])
        cells += [topology, float(score_mesh(mesh)[0])]
    print_row(name, len(points), run.facts["tiles"], *cells)


def main(cloud_path):
    print_header(
        "scan",
        "points",
        "tiles",
        "in memory: components, genus, loops",
        "error",
        "in tiles",
        "error",
    )
    for name, scanner_name in OBJECT_CASES:
        score_mesh = partial(
            score_object_mesh,
            reference=dtmrecon.read_mesh(PROJECT_ROOT / f"sample_data/{name}.ply"),
            visible_points=sample_visible_surface(name),
        )
        points = scan_shape(name, SCANNERS[scanner_name], OBJECT_POINT_COUNT).points
        compare_tiling(f"{name}, {scanner_name}", points, score_mesh, cloud_path)
    for name in SCENE_CASES:
        score_mesh = partial(
            score_scene_mesh, scene=SCAN_SETUPS[name][0], exact_hits=compute_exact_hits(name)
        )
        compare_tiling(name, simulate_scene_scan(name).points, score_mesh, cloud_path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory, "cloud.npy"))
