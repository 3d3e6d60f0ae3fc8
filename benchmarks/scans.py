"""Accuracy under simulated scanner errors, against Poisson reconstruction with oracle inputs.

    python benchmarks/scans.py

Each shape is scanned from all directions by the scanners of sample_data/scanner.py. The error is
the average of two mean distances, in thousandths of the diagonal: from the mesh to the reference,
and from the visible part of the reference to the mesh. Poisson receives the true inliers, their
true normals and the best of three depths. An asterisk marks an incorrect topology.
"""

import sys

import open3d
from accuracy import format_score, to_dtmrecon_mesh, to_open3d_cloud
from timing import PROJECT_ROOT, compute_diagonal, print_header, print_row

import dtmrecon
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.statistics import compute_mesh_statistics

sys.path.append(str(PROJECT_ROOT / "sample_data"))
from scanner import SCANNERS, Scanner
from shapes import evaluate_bearing_housing_sdf, evaluate_glider_sdf

# The SDF, and the center and radius of a bounding sphere.
SHAPES = {
    "glider": (evaluate_glider_sdf, (0, 0, 0), 110),
    "part": (evaluate_bearing_housing_sdf, (0, 0, 45), 115),
}
# The scanner and the point count.
SCAN_CASES = {name: (scanner, 60_000) for name, scanner in SCANNERS.items()}
SCAN_CASES["4,000 points"] = Scanner(noise=0.002), 4000
POISSON_DEPTHS = (6, 7, 8)


def scan_shape(name, scanner, point_count):
    sdf, center, radius = SHAPES[name]
    return scanner.scan(sdf, count=point_count, radius=radius, center=center)


def sample_visible_surface(name):
    """Sample exact points on the part of a shape that a scanner can observe."""
    return scan_shape(name, Scanner(noise=0, outlier_fraction=0), 50_000).points


def score_object_mesh(mesh, reference, visible_points):
    """Return the error defined above, and whether the mesh has the reference's topology."""
    accuracy = find_closest_faces(reference, dtmrecon.sample(mesh, count=50_000).points)[0].mean()
    completeness = find_closest_faces(mesh, visible_points)[0].mean()
    actual, expected = compute_mesh_statistics(mesh), compute_mesh_statistics(reference)
    has_same_topology = (
        actual.closed and actual.parts == expected.parts and actual.genus == expected.genus
    )
    return 500 * (accuracy + completeness) / compute_diagonal(reference), has_same_topology


def main():
    solve_poisson = open3d.geometry.TriangleMesh.create_from_point_cloud_poisson
    print_header("shape", "scan", "dtmrecon", "Open3D, given the truth")
    for name in SHAPES:
        reference = dtmrecon.read_mesh(PROJECT_ROOT / f"sample_data/{name}.ply")
        visible_points = sample_visible_surface(name)
        for case_name, (scanner, point_count) in SCAN_CASES.items():
            points, normals, inliers = scan_shape(name, scanner, point_count)
            oracle_cloud = to_open3d_cloud(points[inliers], normals[inliers])
            score = score_object_mesh(dtmrecon.reconstruct(points), reference, visible_points)
            peer_meshes = (
                to_dtmrecon_mesh(solve_poisson(oracle_cloud, depth=depth)[0])
                for depth in POISSON_DEPTHS
            )
            peer_score = min(
                score_object_mesh(mesh, reference, visible_points) for mesh in peer_meshes
            )
            print_row(name, case_name, format_score(score), format_score(peer_score))


if __name__ == "__main__":
    open3d.utility.set_verbosity_level(open3d.utility.VerbosityLevel.Error)
    main()
