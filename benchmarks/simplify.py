"""Simplification against MeshLab's and Open3D's quadric decimation, at equal face counts.

    python benchmarks/simplify.py

Each starts from arrays, with default parameters, on one core. The errors are the symmetric mean and
maximum distance between the input and the result, in thousandths of the diagonal.
"""

import sys

import numpy as np
import open3d
import pymeshlab
from timing import (
    PART_MESH_PATH,
    PROJECT_ROOT,
    compute_diagonal,
    format_ratio,
    measure_once,
    print_header,
    print_row,
)

import dtmrecon
from dtmrecon import Mesh
from dtmrecon.mesh.decimation.simplify import simplify_mesh

sys.path.append(str(PROJECT_ROOT / "sample_data"))
from scenes import simulate_scene_scan
from shapes import contour_sdf, evaluate_bearing_housing_sdf

RELATIVE_MAX_ERROR = 0.0005  # as a fraction of the diagonal
PART_BOUNDS = (-93, -47, -3), (93, 47, 124)


def decimate_with_meshlab(mesh, face_count):
    mesh_set = pymeshlab.MeshSet()
    mesh_set.add_mesh(pymeshlab.Mesh(mesh.vertices, mesh.faces.astype(np.int32)))
    mesh_set.meshing_decimation_quadric_edge_collapse(targetfacenum=face_count)
    return Mesh(mesh_set.current_mesh().vertex_matrix(), mesh_set.current_mesh().face_matrix())


def decimate_with_open3d(mesh, face_count):
    arrays = open3d.utility.Vector3dVector(mesh.vertices), open3d.utility.Vector3iVector(mesh.faces)
    result = open3d.geometry.TriangleMesh(*arrays).simplify_quadric_decimation(face_count)
    return Mesh(np.array(result.vertices), np.array(result.triangles))


def generate_meshes():
    yield "part, exact", contour_sdf(evaluate_bearing_housing_sdf, *PART_BOUNDS, 0.8)
    yield "part, scanned", dtmrecon.reconstruct(PART_MESH_PATH, count=160_000, add_noise=0.05)
    yield "room, scanned", dtmrecon.reconstruct(simulate_scene_scan("room, three tripods").points)
    yield "part, exact", contour_sdf(evaluate_bearing_housing_sdf, *PART_BOUNDS, 0.35)


def measure_decimation(mesh, decimate, *arguments, **keywords):
    """Return the time, face count, mean error, maximum error and self-intersection count."""
    seconds, result = measure_once(decimate, mesh, *arguments, **keywords)
    comparison, unit = dtmrecon.compare(result, mesh), compute_diagonal(mesh) / 1000
    errors = comparison.chamfer / unit, comparison.hausdorff / unit
    return seconds, len(result.faces), *errors, dtmrecon.info(result)["self_intersections"]


def main():
    simplify_mesh(dtmrecon.read_mesh(PART_MESH_PATH), max_faces=1000)  # compiles the kernels
    print_header(
        "mesh", "tool", "time (s)", "speed-up", "triangles", "mean", "largest", "intersecting"
    )
    for name, mesh in generate_meshes():
        mesh, face_count = Mesh(mesh.vertices, mesh.faces), len(mesh.faces) // 40
        seconds, *metrics = measure_decimation(mesh, simplify_mesh, max_faces=face_count)
        print_row(f"{name}, {len(mesh.faces):,}", "`--max-faces`", seconds, "", *metrics)
        for peer_name, decimate in (
            ("MeshLab", decimate_with_meshlab),
            ("Open3D", decimate_with_open3d),
        ):
            peer_seconds, *metrics = measure_decimation(mesh, decimate, face_count)
            print_row("", peer_name, peer_seconds, format_ratio(peer_seconds, seconds), *metrics)
        max_error = RELATIVE_MAX_ERROR * compute_diagonal(mesh)
        seconds, *metrics = measure_decimation(mesh, simplify_mesh, max_error=max_error)
        print_row("", "`--max-error`", seconds, "", *metrics)


if __name__ == "__main__":
    main()
