"""Accuracy on generated shapes under several conditions, against Open3D's Poisson reconstruction.

    python benchmarks/accuracy.py

The error is the Chamfer distance to the reference mesh, in thousandths of its diagonal. Open3D runs
with the settings of its tutorials, and again with oracle inputs: the true inliers, their true
normals, and the best of four depths. An asterisk marks an incorrect topology.
"""

import numpy as np
import open3d
from peers import reconstruct_poisson
from timing import PROJECT_ROOT, compute_diagonal, print_header, print_row

import dtmrecon

# The inlier count, the outlier fraction, and the noise as a fraction of the diagonal.
CONDITIONS = {
    "exact": (100_000, 0.0, 0.0),
    "usual": (100_000, 0.1, 0.001),
    "noisy": (100_000, 0.5, 0.003),
    "swamped": (100_000, 0.9, 0.001),
    "sparse": (10_000, 0.1, 0.002),
    "dense": (1_000_000, 0.1, 0.001),
}
POISSON_DEPTHS = (5, 6, 7, 8)
# Open3D's full pipeline is skipped for larger clouds.
MAX_PEER_POINT_COUNT = 200_000


def to_open3d_cloud(points, normals=None):
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
    if normals is not None:
        cloud.normals = open3d.utility.Vector3dVector(normals)
    return cloud


def to_dtmrecon_mesh(mesh):
    if isinstance(mesh, dtmrecon.Mesh):
        return mesh
    return dtmrecon.Mesh(np.array(mesh.vertices), np.array(mesh.triangles))


def score_chamfer(mesh, reference):
    """Return the Chamfer distance in thousandths of the diagonal, and whether topologies match."""
    comparison = dtmrecon.compare(to_dtmrecon_mesh(mesh), reference, count=50_000)
    return 1000 * comparison.chamfer / compute_diagonal(reference), comparison.same_topology


def format_score(score):
    """Format a pair of an error and whether the topology is correct."""
    if score is None:
        return "not run"
    error, has_same_topology = score
    return f"{error:.3f}{'' if has_same_topology else '*'}"


def main():
    solve_poisson = open3d.geometry.TriangleMesh.create_from_point_cloud_poisson
    print_header("shape", "condition", "dtmrecon", "Open3D", "Open3D, given the truth")
    for name in ("part", "torus"):
        reference = dtmrecon.read_mesh(PROJECT_ROOT / f"sample_data/{name}.ply")
        for condition, (inlier_count, outlier_fraction, noise) in CONDITIONS.items():
            samples = dtmrecon.sample(reference, count=inlier_count, seed=1)
            points = dtmrecon.corrupt(
                samples.points,
                add_outliers=outlier_fraction,
                add_noise=noise * compute_diagonal(reference),
            ).points
            oracle_cloud = to_open3d_cloud(points[:inlier_count], samples.normals)
            score, peer_score = score_chamfer(dtmrecon.reconstruct(points), reference), None
            if len(points) <= MAX_PEER_POINT_COUNT:
                peer_score = score_chamfer(reconstruct_poisson(to_open3d_cloud(points)), reference)
            oracle_score = min(
                score_chamfer(solve_poisson(oracle_cloud, depth=depth)[0], reference)
                for depth in POISSON_DEPTHS
            )
            print_row(name, condition, *map(format_score, (score, peer_score, oracle_score)))


if __name__ == "__main__":
    open3d.utility.set_verbosity_level(open3d.utility.VerbosityLevel.Error)
    main()
