"""Point-to-mesh distances, as used by `compare`, against Open3D in the same process.

    python benchmarks/mesh_distances.py [--points 1000000] [--repeats 3]

Both build their BVH inside the timed call and use all cores. Open3D computes in float32 and
dtmrecon in float64. The points are within about 0.001 times the mesh size of the surface.
"""

import argparse
from functools import partial

import numpy as np
import open3d
import trimesh
from timing import PART_MESH_PATH, compare_times, print_header

import dtmrecon
from dtmrecon.mesh.queries.distance import find_closest_faces


def compute_dtmrecon_distances(mesh, points):
    return find_closest_faces(mesh, points)[0]


def compute_open3d_distances(mesh, points):
    scene = open3d.t.geometry.RaycastingScene()
    scene.add_triangles(mesh.vertices.astype(np.float32), mesh.faces.astype(np.uint32))
    return scene.compute_distance(points.astype(np.float32)).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    coarse_mesh = fine_mesh = dtmrecon.read_mesh(PART_MESH_PATH)
    for _ in range(3):
        fine_mesh = dtmrecon.Mesh(*trimesh.remesh.subdivide(fine_mesh.vertices, fine_mesh.faces))
    points = dtmrecon.corrupt(
        dtmrecon.sample(coarse_mesh, count=arguments.points), add_noise=0.2
    ).points
    print(f"{arguments.points:,} points\n")
    print_header("mesh", "dtmrecon (s)", "Open3D (s)", "speed-up")
    for mesh in (coarse_mesh, fine_mesh):
        functions = (
            partial(compute_dtmrecon_distances, mesh, points),
            partial(compute_open3d_distances, mesh, points),
        )
        # float32 overestimates the distance to a few sliver triangles.
        differences = functions[1]() - functions[0]()
        assert differences.min() > -1e-2 and np.quantile(differences, 0.999) < 1e-2
        compare_times(f"{len(mesh.faces):,} triangles", *functions, arguments.repeats)


if __name__ == "__main__":
    main()
