"""Reading clouds and writing a mesh, against Open3D in the same process.

    python benchmarks/files.py [--points 5000000] [--triangles 2000000] [--repeats 3]

Both tools read the same files from the page cache, and each time is the minimum over the repeats,
after one untimed call. Open3D writes the input files, except for the last, whose numbers have 17
significant digits.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import open3d
from timing import compare_times, print_header

from dtmrecon import Mesh, read_points, write_mesh, write_points


def measure_reading(directory: Path, point_count: int, repeat_count: int) -> None:
    points = np.random.default_rng(0).normal(size=(point_count, 3))
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
    write_with_open3d = partial(open3d.io.write_point_cloud, pointcloud=cloud)
    for name, suffix, write in (
        ("binary PLY", ".ply", write_with_open3d),
        ("ASCII PLY", ".ply", partial(write_with_open3d, write_ascii=True)),
        ("XYZ", ".xyz", write_with_open3d),
        ("XYZ, 17 digits", ".xyz", partial(write_points, points)),
    ):
        path = directory / f"cloud{suffix}"
        write(path)
        run_dtmrecon, run_open3d = (
            partial(read_points, path),
            partial(open3d.io.read_point_cloud, path),
        )
        if not np.array_equal(run_dtmrecon().points, run_open3d().points):
            raise SystemExit(f"{name}: the two tools read different points")
        compare_times(f"load {name}", run_dtmrecon, run_open3d, repeat_count)
        path.unlink()


def measure_writing(directory: Path, face_count: int, repeat_count: int) -> None:
    rng = np.random.default_rng(0)
    vertices = rng.normal(size=(face_count // 2, 3))  # V ≈ F / 2 on a closed mesh
    mesh = Mesh(vertices, rng.integers(len(vertices), size=(face_count, 3)))
    open3d_mesh = open3d.geometry.TriangleMesh(
        open3d.utility.Vector3dVector(mesh.vertices), open3d.utility.Vector3iVector(mesh.faces)
    )
    run_dtmrecon = partial(write_mesh, mesh, directory / "dtmrecon.ply")
    run_open3d = partial(open3d.io.write_triangle_mesh, directory / "open3d.ply", open3d_mesh)
    compare_times("write binary PLY mesh", run_dtmrecon, run_open3d, repeat_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--points", type=int, default=5_000_000)
    parser.add_argument("--triangles", type=int, default=2_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{arguments.points:,} points, {arguments.triangles:,} triangles\n")
    print_header("job", "dtmrecon (s)", "Open3D (s)", "speed-up")
    with tempfile.TemporaryDirectory() as directory:
        measure_reading(Path(directory), arguments.points, arguments.repeats)
        measure_writing(Path(directory), arguments.triangles, arguments.repeats)


if __name__ == "__main__":
    main()
