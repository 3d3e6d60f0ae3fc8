"""Baseline scripts that use other libraries, to be timed as separate processes.

python benchmarks/peers.py poisson CLOUD MESH [DEPTH]
python benchmarks/peers.py offset CLOUD MESH K RESOLUTION ETA
python benchmarks/peers.py smrf LAS LAS
"""

import os
import sys

import numpy as np


def reconstruct_poisson(cloud, depth=8):
    """Run Open3D's outlier removal, normal estimation and Poisson, with its tutorials' settings."""
    import open3d

    cloud = cloud.remove_statistical_outlier(nb_neighbors=20, std_ratio=2.0)[0]
    cloud.estimate_normals(open3d.geometry.KDTreeSearchParamKNN(30))
    cloud.orient_normals_consistent_tangent_plane(10)
    return open3d.geometry.TriangleMesh.create_from_point_cloud_poisson(cloud, depth=depth)[0]


def run_poisson(input_path, output_path, depth="8"):
    import open3d

    open3d.io.write_triangle_mesh(
        output_path, reconstruct_poisson(open3d.io.read_point_cloud(input_path), int(depth))
    )


def run_offset_surface(input_path, output_path, k, resolution, eta):
    import trimesh
    from pykdtree.kdtree import KDTree
    from skimage.measure import marching_cubes

    points, k, eta = np.asarray(trimesh.load(input_path).vertices), int(k), float(eta)
    tree = KDTree(points)

    def evaluate_dtm(queries):
        return np.sqrt(tree.query(queries, k, sqr_dists=True)[0].mean(axis=1))

    inliers = points[evaluate_dtm(points) < 2 * eta]
    low, high = inliers.min(axis=0) - 1.5 * eta, inliers.max(axis=0) + 1.5 * eta
    spacing = (high - low).max() / (int(resolution) - 1)
    xs, ys, zs = (np.arange(a, b + spacing / 2, spacing) for a, b in zip(low, high, strict=True))
    planes = (np.stack(np.meshgrid(x, ys, zs, indexing="ij"), -1).reshape(-1, 3) for x in xs)
    values = np.stack([evaluate_dtm(plane) for plane in planes]).reshape(len(xs), len(ys), len(zs))
    vertices, faces, *_ = marching_cubes(values, eta)
    trimesh.Trimesh(low + spacing * vertices, faces, process=False).export(output_path)


def classify_ground_smrf(points):
    """Classify ground by the simple morphological filter, with its paper's general parameters."""
    import pysmrf

    parameters = {"windows": 18, "slope_threshold": 0.15, "elevation_threshold": 0.5}
    return pysmrf.classify(*points.T, cellsize=1.0, workers=os.cpu_count(), **parameters).is_ground


def run_smrf(input_path, output_path):
    import laspy

    las = laspy.read(input_path)
    las.classification = 1 + classify_ground_smrf(las.xyz).astype(np.uint8)
    las.write(output_path)


if __name__ == "__main__":
    commands = {"poisson": run_poisson, "offset": run_offset_surface, "smrf": run_smrf}
    commands[sys.argv[1]](*sys.argv[2:])
