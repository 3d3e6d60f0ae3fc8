"""Scanned scenes without poses or normals, against Poisson reconstruction with known viewpoints.

    python benchmarks/surveys.py

The sensors are those of sample_data/scenes.py. The error is the average of two mean distances, in
millimeters: from the mesh to the true surface, and from the exact ray hits to the mesh. "Facing" is
the fraction of the area that is oriented toward free space. Poisson receives the true inliers,
normals oriented toward the true viewpoints, trimming, and the best of two neighborhood sizes and
three depths.

The second table times the command on each scene, and on the sample part with equally many points.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import open3d
from accuracy import to_dtmrecon_mesh, to_open3d_cloud
from scipy.spatial import KDTree
from timing import (
    DTMRECON_COMMAND,
    PART_MESH_PATH,
    PROJECT_ROOT,
    format_ratio,
    generate_corrupted_points,
    measure_process,
    print_header,
    print_row,
)

import dtmrecon
from dtmrecon.mesh.queries.distance import find_closest_faces

sys.path.append(str(PROJECT_ROOT / "sample_data"))
from scenes import SCAN_SETUPS, compute_front_facing_fraction, simulate_scene_scan

NORMAL_NEIGHBOR_COUNTS = (30, 100)
POISSON_DEPTHS = (7, 8, 9)
# A vertex is kept if it lies within its nearest point's neighborhood of this many points.
TRIM_NEIGHBOR_COUNT = 12


def score_scene_mesh(mesh, scene, exact_hits):
    """Return the error in millimeters, and the front-facing fraction of the area."""
    accuracy = np.abs(scene(*dtmrecon.sample(mesh, count=50_000).points.T)).mean()
    completeness = find_closest_faces(mesh, exact_hits)[0].mean()
    return 500 * (accuracy + completeness), compute_front_facing_fraction(scene, mesh)


def generate_poisson_meshes(points, viewpoints):
    """Yield a trimmed Poisson mesh for each neighborhood size and depth."""
    tree = KDTree(points)
    trim_radii = tree.query(points, [TRIM_NEIGHBOR_COUNT])[0][:, 0]
    for neighbor_count in NORMAL_NEIGHBOR_COUNTS:
        cloud = to_open3d_cloud(points)
        cloud.estimate_normals(open3d.geometry.KDTreeSearchParamKNN(neighbor_count))
        normals = np.asarray(cloud.normals)
        normals[(normals * (viewpoints - points)).sum(axis=1) < 0] *= -1
        for depth in POISSON_DEPTHS:
            mesh = open3d.geometry.TriangleMesh.create_from_point_cloud_poisson(cloud, depth)[0]
            distances, nearest_indices = tree.query(np.asarray(mesh.vertices))
            mesh.remove_vertices_by_mask(distances > trim_radii[nearest_indices])
            yield to_dtmrecon_mesh(mesh.remove_degenerate_triangles())


def compute_exact_hits(name):
    """Simulate the scan `name` without any sensor error."""
    scene, sensor, positions = SCAN_SETUPS[name]
    exact_sensor = replace(
        sensor, noise=0, disparity_step=0, mixed_pixel_fraction=0, outlier_fraction=0
    )
    return exact_sensor.scan(scene, positions).points


def print_accuracy_table():
    print_header("survey", "sensors found", "error", "Poisson's", "facing", "Poisson's")
    for name, (scene, _, positions) in SCAN_SETUPS.items():
        (points, viewpoints, inliers), run = simulate_scene_scan(name), dtmrecon.Run()
        exact_hits = compute_exact_hits(name)
        error, facing = score_scene_mesh(dtmrecon.reconstruct(points, run=run), scene, exact_hits)
        peer_error, peer_facing = min(
            score_scene_mesh(mesh, scene, exact_hits)
            for mesh in generate_poisson_meshes(points[inliers], viewpoints[inliers])
        )
        estimates = np.reshape(run.facts["viewpoints"], (-1, 3))
        position_error = KDTree(positions).query(estimates)[0].max(initial=0)
        sensors = f"{len(estimates)} of {len(positions)}, to {1000 * position_error:.0f} mm"
        print_row(name, sensors, error, peer_error, f"{facing:.3f}", f"{peer_facing:.3f}")


def print_timing_table(directory):
    cloud_path = directory / "cloud.ply"

    def measure_reconstruction(points):
        dtmrecon.write_points(points, cloud_path)
        return measure_process([*DTMRECON_COMMAND, "reconstruct", cloud_path, "--quiet"], 3)[0]

    part = dtmrecon.read_mesh(PART_MESH_PATH)
    print_header("survey", "points", "time (s)", "the part (s)", "ratio")
    for name in SCAN_SETUPS:
        points = simulate_scene_scan(name).points
        seconds = measure_reconstruction(points)
        part_points = generate_corrupted_points(part, len(points), outlier_fraction=0)
        part_seconds = measure_reconstruction(part_points)
        print_row(name, len(points), seconds, part_seconds, format_ratio(seconds, part_seconds))


if __name__ == "__main__":
    open3d.utility.set_verbosity_level(open3d.utility.VerbosityLevel.Error)
    print_accuracy_table()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_timing_table(Path(temporary_directory))
