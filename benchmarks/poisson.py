"""Reconstruction without normals, against Open3D's Poisson solver alone with the true normals.

    python benchmarks/poisson.py

Both run alternately in this process, and the minimum time of each is reported. The noise is 0.0003
times the diagonal. The error is the Chamfer distance to the reference mesh, in thousandths of its
diagonal.
"""

import numpy as np
import open3d
from accuracy import score_chamfer, to_open3d_cloud
from scipy.spatial.transform import Rotation
from skimage.measure import marching_cubes
from timing import (
    PART_MESH_PATH,
    compute_diagonal,
    format_ratio,
    measure_once,
    print_header,
    print_row,
)

import dtmrecon

RELATIVE_NOISE = 0.0003
# The point count, the Poisson octree depth, and the number of timed runs.
CASES = (100_000, 8, 3), (1_000_000, 9, 2)


def make_rock(resolution=330, octave_count=6):
    """Make a sphere with multiscale displacement, down to a fortieth of its diameter."""
    axis, rng = np.linspace(-1.4, 1.4, resolution, dtype=np.float32), np.random.default_rng(0)
    nodes = np.stack(np.meshgrid(axis, axis, axis, indexing="ij"), axis=-1)
    values = np.linalg.norm(nodes, axis=-1) - 1
    is_near_surface = np.abs(values) < 0.35
    for octave in range(octave_count):
        wave_vectors = 3 * 2**octave * Rotation.random(8, rng=rng).apply([1, 0, 0])
        phases = nodes[is_near_surface] @ wave_vectors.T + rng.uniform(0, 2 * np.pi, 8)
        values[is_near_surface] += 0.03 * 0.4**octave * np.sin(phases).sum(axis=1)
    vertices, faces, *_ = marching_cubes(values, 0)
    return dtmrecon.Mesh(vertices.astype(np.float64), faces.astype(np.int32))


def main():
    solve_poisson = open3d.geometry.TriangleMesh.create_from_point_cloud_poisson
    print_header(
        "shape", "points", "time (s)", "Poisson's", "speed-up", "error", "Poisson's", "ratio"
    )
    for name, reference in ("rock", make_rock()), ("part", dtmrecon.read_mesh(PART_MESH_PATH)):
        for point_count, depth, repeat_count in CASES:
            samples = dtmrecon.sample(reference, count=point_count, seed=1)
            noise = RELATIVE_NOISE * compute_diagonal(reference)
            points = dtmrecon.corrupt(samples.points, add_noise=noise).points
            oriented_cloud, durations = to_open3d_cloud(points, samples.normals), []
            for _ in range(repeat_count):
                seconds, mesh = measure_once(dtmrecon.reconstruct, points)
                peer_seconds, (peer_mesh, _) = measure_once(
                    solve_poisson, oriented_cloud, depth=depth
                )
                durations.append((seconds, peer_seconds))
            seconds, peer_seconds = np.min(durations, axis=0).tolist()
            error, peer_error = (score_chamfer(m, reference)[0] for m in (mesh, peer_mesh))
            time_cells = seconds, peer_seconds, format_ratio(peer_seconds, seconds)
            error_cells = error, peer_error, f"{error / peer_error:.2f}"
            print_row(name, point_count, *time_cells, *error_cells)


if __name__ == "__main__":
    open3d.utility.set_verbosity_level(open3d.utility.VerbosityLevel.Error)
    main()
