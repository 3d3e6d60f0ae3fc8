"""Write the sample data: four meshes, and a cloud with noise and outliers for each.

Lengths are in millimeters. `make sample-data` runs this.
"""

from pathlib import Path

import numpy as np
from scanner import SCANNERS
from shapes import contour_sdf, evaluate_bearing_housing_sdf, evaluate_glider_sdf

import dtmrecon
from dtmrecon import Mesh, PointCloud
from dtmrecon.mesh.decimation.simplify import simplify_mesh


def make_part():
    return simplify_mesh(
        contour_sdf(evaluate_bearing_housing_sdf, (-93, -47, -3), (93, 47, 124), 0.5),
        max_faces=24_000,
    )


def make_glider():
    return simplify_mesh(
        contour_sdf(evaluate_glider_sdf, (-73, -103, -12), (63, 103, 38), 0.4), max_faces=6000
    )


def triangulate_grid(row_count, column_count, *, is_periodic):
    """Return two triangles for each cell of a grid whose vertices are in row-major order."""
    indices = np.arange(row_count * column_count).reshape(row_count, column_count)
    if is_periodic:
        indices = np.pad(indices, (0, 1), mode="wrap")
    a, b, c, d = indices[:-1, :-1], indices[1:, :-1], indices[1:, 1:], indices[:-1, 1:]
    return np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)


def make_torus(row_count=96, column_count=48):
    """Make a torus with radii 50 and 18, from the toroidal angle u and the poloidal angle v."""
    u, v = 2 * np.pi * np.mgrid[:row_count, :column_count] / [[[row_count]], [[column_count]]]
    radii = 50 + 18 * np.cos(v)
    vertices = np.stack([radii * np.cos(u), radii * np.sin(u), 18 * np.sin(v)], -1)
    faces = triangulate_grid(row_count, column_count, is_periodic=True)
    return Mesh(vertices.reshape(-1, 3), faces)


def make_open_surface(row_count=81, column_count=61):
    """Make a smooth height field, colored by height from green to tan."""
    x, y = np.mgrid[-100 : 100 : row_count * 1j, -75 : 75 : column_count * 1j]
    z = 12 * np.sin(x / 28) * np.cos(y / 24) + 25 * np.exp(-((x + 35) ** 2 + (y - 20) ** 2) / 900)
    relative_heights = ((z - z.min()) / np.ptp(z)).reshape(-1, 1)
    colors = (1 - relative_heights) * [40, 110, 70] + relative_heights * [235, 210, 150]
    vertices = np.stack([x, y, z], axis=-1).reshape(-1, 3)
    faces = triangulate_grid(row_count, column_count, is_periodic=False)
    return Mesh(vertices, faces, colors=colors.astype(np.uint8))


def sample_corrupted_cloud(mesh, inlier_count, *, outlier_fraction, noise):
    """Sample a shuffled cloud with noise and outliers, without normals, rounded to 0.001."""
    cloud = dtmrecon.sample(mesh, count=inlier_count)
    cloud = dtmrecon.corrupt(cloud, add_outliers=outlier_fraction, add_noise=noise)
    cloud = cloud.select(np.random.default_rng(0).permutation(len(cloud)))
    return PointCloud(cloud.points.round(3), colors=cloud.colors)


def main(output_directory):
    for mesh, name, suffix, inlier_count, outlier_fraction, noise in (
        (make_part(), "part", ".ply", 72_000, 0.1, 0.05),
        (make_torus(), "torus", ".xyz", 10_000, 0.5, 0.2),
        (make_open_surface(), "sheet", ".ply", 12_000, 0.2, 0.2),
    ):
        dtmrecon.write_mesh(mesh, output_directory / f"{name}.ply")
        cloud = sample_corrupted_cloud(
            mesh, inlier_count, outlier_fraction=outlier_fraction, noise=noise
        )
        dtmrecon.write_points(cloud, output_directory / f"{name}_outliers{suffix}")
    dtmrecon.write_mesh(make_glider(), output_directory / "glider.ply")
    scan = SCANNERS["stereo"].scan(evaluate_glider_sdf, radius=110, count=30_000)
    dtmrecon.write_points(scan.points.round(3), output_directory / "glider_scan.ply")


if __name__ == "__main__":
    main(Path(__file__).parent)
