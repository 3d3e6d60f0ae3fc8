"""Time, memory and accuracy as the point count grows, against Open3D.

    python benchmarks/large.py [MILLIONS]...     # a subset of 1, 5, 10 and 50

The shape is an analytic rippled torus, with 10% outliers and noise of a third of the spacing of one
million points. The benchmark needs about 10 GB of disk space, and takes about twenty minutes.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from timing import DTMRECON_COMMAND, PEERS_COMMAND, measure_process, print_header, print_row

import dtmrecon
from dtmrecon import io

# The major radius is 1.
MINOR_RADIUS = 0.4
RIPPLE_AMPLITUDE = 0.004
# Periods in the toroidal angle u and in the poloidal angle v.
RIPPLE_FREQUENCIES = (120, 48)
DEFAULT_NOISE = 0.0013
# Open3D takes one minute and 2 GB per million points.
MAX_PEER_MILLIONS = 1
CHUNK_POINT_COUNT = 1_000_000
OUTLIER_BOX = np.array([[-1.6, -1.6, -0.6], [1.6, 1.6, 0.6]])


def compute_minor_radius(u, v):
    u_frequency, v_frequency = RIPPLE_FREQUENCIES
    return MINOR_RADIUS + RIPPLE_AMPLITUDE * np.sin(u_frequency * u) * np.sin(v_frequency * v)


def generate_torus_chunk(seed, noise=DEFAULT_NOISE):
    """Generate `CHUNK_POINT_COUNT` points, of which every tenth is an outlier."""
    rng = np.random.default_rng(seed)
    u, v = rng.uniform(0, 2 * np.pi, (2, CHUNK_POINT_COUNT))
    minor_radii = compute_minor_radius(u, v)
    axis_distances = 1 + minor_radii * np.cos(v)
    points = np.column_stack(
        [axis_distances * np.cos(u), axis_distances * np.sin(u), minor_radii * np.sin(v)]
    )
    points += rng.normal(0, noise, points.shape)
    points[::10] = rng.uniform(OUTLIER_BOX[0], OUTLIER_BOX[1], (CHUNK_POINT_COUNT // 10, 3))
    return dtmrecon.PointCloud(points)


def compute_radial_error(mesh_path):
    """Compute the mean radial distance from the mesh to the exact torus, in thousandths."""
    x, y, z = dtmrecon.sample(mesh_path, count=200_000).points.T
    radial_offsets = np.hypot(x, y) - 1
    expected_radii = compute_minor_radius(np.arctan2(y, x), np.arctan2(z, radial_offsets))
    return 1000 * np.abs(np.hypot(radial_offsets, z) - expected_radii).mean()


def measure_reconstruction(name, millions, command, mesh_path):
    try:
        seconds, peak_gb = measure_process(command)
    except subprocess.CalledProcessError:
        print_row(name, f"{millions}M", "failed", "", "", "", "")
        return
    statistics = dtmrecon.info(mesh_path)
    topology = "{closed_parts} of {parts} closed, genus {genus}".format(**statistics)
    error = float(compute_radial_error(mesh_path))
    print_row(name, f"{millions}M", seconds, peak_gb, statistics["faces"], error, topology)


def main(directory, selected_millions):
    cloud_path, mesh_path = directory / "cloud.ply", directory / "mesh.ply"
    command = [*DTMRECON_COMMAND, "reconstruct", cloud_path, "-o", mesh_path, "--quiet"]
    peer_command = [*PEERS_COMMAND, "poisson", cloud_path, mesh_path]
    print_header("tool", "points", "time (s)", "memory (GB)", "triangles", "error", "components")
    for millions, options in ((1, []), (5, []), (10, []), (50, ["--max-memory=2GB"])):
        if selected_millions and str(millions) not in selected_millions:
            continue
        io.write_point_chunks(partial(map, generate_torus_chunk, range(millions)), cloud_path)
        name = " ".join(["dtmrecon", *options])
        measure_reconstruction(name, millions, [*command, *options], mesh_path)
        if millions <= MAX_PEER_MILLIONS:
            measure_reconstruction("Open3D", millions, peer_command, mesh_path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), sys.argv[1:])
