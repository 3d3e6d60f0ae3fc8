"""Crease sharpening, fairing, caps, trimming and repair, on meshes with known exact results."""

import numpy as np
import pytest
from shapes import contour_sdf
from support.solids import (
    concatenate_meshes,
    count_self_intersections,
    make_box,
    make_exact_samples,
    make_square,
    make_tetrahedron,
    make_torus,
    sample_unit_sphere,
    sample_unit_square,
)

from dtmrecon import Mesh, sample
from dtmrecon.core.arrays import normalize_rows
from dtmrecon.mesh.connectivity import compute_boundary_vertex_mask
from dtmrecon.mesh.handles import find_handle_loops
from dtmrecon.mesh.laplacian import build_cotangent_laplacian
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.statistics import compute_mesh_statistics
from dtmrecon.reconstruction.caps import GapMesh, apply_cap_displacements, solve_cap_displacements
from dtmrecon.reconstruction.creases import sharpen_creases
from dtmrecon.reconstruction.fairing import fair_mesh
from dtmrecon.reconstruction.repair import repair_mesh
from dtmrecon.reconstruction.trimming import trim_open_surface
from dtmrecon.spatial.neighbors import find_nearest_point


def contour_solid(sdf, spacing=0.05):
    mesh = contour_sdf(sdf, (-1.5, -1.5, -1.5), (1.3, 1.3, 1.3), spacing)
    return Mesh(mesh.vertices, mesh.faces.astype(np.int32))


def make_sphere_mesh():
    """Make a tangentially smoothed mesh with its vertices exactly on the unit sphere."""
    points = sample_unit_sphere(5000)
    mesh = contour_solid(lambda x, y, z: np.sqrt(x * x + y * y + z * z) - 1)
    mesh = sharpen_creases(mesh, *make_exact_samples(points, points))[0]
    return Mesh(normalize_rows(mesh.vertices), mesh.faces)


def fair_to_points(mesh, points, normals):
    samples, tree = make_exact_samples(points, normals)
    return fair_mesh(mesh, samples, find_nearest_point(tree, mesh.vertices)[0])


def compute_sphere_errors(mesh):
    return np.abs(np.linalg.norm(mesh.vertices, axis=1) - 1)


def test_laplacian_gives_sphere_area_and_curvature():
    mesh = make_sphere_mesh()
    row_offsets, column_indices, _, weights, areas, is_interior = build_cotangent_laplacian(
        mesh.vertices, mesh.faces
    )
    row_vertices = np.repeat(mesh.vertices, np.diff(row_offsets), axis=0)
    curvature = (
        (
            weights * ((row_vertices - mesh.vertices[column_indices]) * row_vertices).sum(axis=1)
        ).sum()
        / areas.sum()
        / 2
    )
    assert is_interior.all() and areas.sum() == pytest.approx(4 * np.pi, rel=0.002)
    assert curvature == pytest.approx(1, rel=0.08)  # obtuse triangles' cotangents are clamped
    square = make_square(nodes_per_side=5)
    assert build_cotangent_laplacian(square.vertices, square.faces).interior_mask.sum() == 9


def test_crease_sharpening_restores_box_edges():
    def compute_rounded_box_sdf(*axes):
        return np.sqrt(sum(np.maximum(np.abs(a) - 0.42, 0) ** 2 for a in axes)) - 0.08

    mesh, cloud = contour_solid(compute_rounded_box_sdf, 0.03), sample(make_box(), count=4000)
    sharpened = sharpen_creases(mesh, *make_exact_samples(cloud.points, cloud.normals))[0]
    initial_error, final_error = (
        find_closest_faces(make_box(), m.vertices)[0].mean() for m in (mesh, sharpened)
    )
    assert final_error < 0.4 * initial_error


def test_fairing_continues_curvature_between_scan_rows():
    angles, heights = np.mgrid[0 : 2 * np.pi : 300j, -0.9:0.9:7j].reshape(2, -1)
    radii = np.sqrt(1 - heights**2)
    scan_points = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])[7:]
    mesh = make_sphere_mesh()
    radial_scales = 1 - 0.02 * np.sin(np.pi * mesh.vertices[:, 2:] / 0.3) ** 2
    dented = Mesh(mesh.vertices * radial_scales, mesh.faces)
    assert (
        compute_sphere_errors(fair_to_points(dented, scan_points, scan_points)).mean()
        < 0.5 * compute_sphere_errors(dented).mean()
    )


def test_fairing_preserves_sphere_radius_and_ignores_outlier():
    points = sample_unit_sphere(3000)
    points[0] *= 1.2
    assert (
        compute_sphere_errors(
            fair_to_points(make_sphere_mesh(), points, normalize_rows(points))
        ).max()
        < 0.002
    )


def cap_gaps(mesh, distances, normals):
    gaps = GapMesh(
        Mesh(mesh.vertices, mesh.faces, normals), distances, np.full(len(normals), np.inf)
    )
    return apply_cap_displacements(mesh, distances > 0, solve_cap_displacements([gaps]))


def test_cap_on_small_hole_continues_curvature():
    mesh = make_sphere_mesh()
    is_in_gap = mesh.vertices[:, 2] > 0.95
    flattened = Mesh(np.minimum(mesh.vertices, [2, 2, 0.95]), mesh.faces)
    assert compute_sphere_errors(cap_gaps(flattened, 9.0 * is_in_gap, mesh.vertices)).max() < 0.01


def test_component_without_fixed_vertices_is_not_displaced():
    """Its linear system would be singular."""
    mesh = concatenate_meshes(make_tetrahedron(), make_square(nodes_per_side=9))
    distances = np.where(np.isin(np.arange(85), [0, 1, 2, 3, 44]), 9.0, 0)
    capped = cap_gaps(mesh, distances, np.tile([0.0, 0, 1], (85, 1)))
    np.testing.assert_allclose(capped.vertices, mesh.vertices, atol=1e-9)


def test_open_surface_is_trimmed_to_samples():
    mesh = make_square(2, nodes_per_side=81)
    samples, tree = make_exact_samples(
        sample_unit_square(4000) + [0.5, 0.5, 0], np.tile([0.0, 0, 1], (4000, 1))
    )
    nearest_indices, distances = find_nearest_point(tree, mesh.vertices)
    is_open = np.ones(len(nearest_indices), bool)
    statistics = compute_mesh_statistics(
        trim_open_surface(
            mesh,
            samples,
            tree,
            distances / samples.spacings[nearest_indices],
            is_open,
            compute_boundary_vertex_mask(mesh),
            samples,
        )
    )
    assert statistics.boundary_loops == 1 and statistics.area == pytest.approx(1, rel=0.06)


def test_shortest_handle_loop_of_torus_is_meridian():
    mesh = make_torus(30, 9)
    scores = np.ones(len(mesh.vertices))
    assert find_handle_loops(mesh, scores, 20).sum() == 9
    assert (
        not find_handle_loops(mesh, scores, 8).any()
        and not find_handle_loops(mesh, -scores, 20).any()
    )


def test_long_thin_torus_is_not_small_handle():
    mesh = make_torus(200, 9)
    assert not find_handle_loops(mesh, np.ones(len(mesh.vertices)), 20).any()


def test_repair_removes_small_handle_only_if_unsupported():
    def compute_handle_sdf(x, y, z):
        return np.hypot(np.hypot(x - 1.03, y) - 0.13, z) - 0.05

    mesh = contour_solid(
        lambda x, y, z: np.minimum(np.sqrt(x * x + y * y + z * z) - 1, compute_handle_sdf(x, y, z)),
        0.03,
    )
    assert compute_mesh_statistics(mesh).genus == 1
    cloud, sphere = sample(mesh, count=60_000), sample_unit_sphere(5000)
    for points, normals, genus in ((cloud.points, cloud.normals, 1), (sphere, sphere, 0)):
        samples, tree = make_exact_samples(points, normals)
        statistics = compute_mesh_statistics(
            repair_mesh(mesh, samples, tree, np.ones(len(points), bool))
        )
        assert (statistics.closed, statistics.parts, statistics.genus) == (True, 1, genus)


def test_repair_removes_self_intersection_of_thin_solid():
    lens = make_sphere_mesh()
    vertices = lens.vertices * [1, 1, 0.05]
    dent = np.exp(-(vertices[:, :2] ** 2).sum(axis=1) / 0.04) * (vertices[:, 2] > 0)
    lens = Mesh(vertices - dent[:, None] * [0, 0, 0.12], lens.faces)
    cloud = sample(lens, count=5000)
    samples, tree = make_exact_samples(cloud.points, cloud.normals)
    repaired = repair_mesh(lens, samples, tree, np.ones(len(cloud), bool))
    statistics = compute_mesh_statistics(repaired)
    assert (
        count_self_intersections(lens)
        and not count_self_intersections(repaired)
        and statistics.closed
        and statistics.manifold
    )
    assert statistics.area == pytest.approx(compute_mesh_statistics(lens).area, rel=0.03)
