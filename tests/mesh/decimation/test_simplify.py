"""Mesh simplification to a face count or an error bound."""

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation
from skimage.measure import marching_cubes
from support.solids import (
    UTM_OFFSET,
    concatenate_meshes,
    count_self_intersections,
    make_box,
    make_grid_mesh,
    make_square,
    make_tetrahedron,
    make_torus,
    transform_mesh,
)

from dtmrecon import InputError, Mesh, compare
from dtmrecon.core.arrays import normalize_rows
from dtmrecon.mesh.connectivity import extract_submesh
from dtmrecon.mesh.decimation.simplify import select_excess_components, simplify_mesh
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.sampling import compute_area_vectors
from dtmrecon.mesh.statistics import compute_mesh_statistics
from dtmrecon.reconstruction.postprocessing import remove_components


def contour_values(values):
    vertices, faces, *_ = marching_cubes(values, 0)
    return Mesh(vertices.astype(float), faces)


def make_random_isosurface(seed, nodes_per_side, *, closed):
    values = gaussian_filter(np.random.default_rng(seed).normal(size=(nodes_per_side,) * 3), 2.5)
    values -= np.quantile(values, 0.8)
    return contour_values(np.pad(values, int(closed), constant_values=-0.03))


def subdivide_mesh(mesh, iteration_count):
    for _ in range(iteration_count):
        mesh = Mesh(*trimesh.remesh.subdivide(mesh.vertices, mesh.faces))
    return mesh


def make_perforated_surface(seed):
    """Make a rough open surface with holes and boundary concavities of many sizes."""
    random, surface = np.random.default_rng(seed), make_square(16, nodes_per_side=25)
    surface.vertices[:, 2] = gaussian_filter(random.normal(size=(25, 25)), 1).ravel()
    is_kept = gaussian_filter(random.normal(size=(25, 25)), 1.2).ravel() < 0.2
    return extract_submesh(surface, surface.faces[is_kept[surface.faces].all(axis=1)])


def make_rough_sphere(seed):
    """Make a coarse mesh, on which the largest error lies between the vertices."""
    sphere = trimesh.creation.icosphere(2)
    radii = np.random.default_rng(seed).uniform(7, 8, (len(sphere.vertices), 1))
    return Mesh(sphere.vertices * radii, np.array(sphere.faces))


MESH_FACTORIES = [
    make_perforated_surface,
    make_rough_sphere,
    *(lambda seed, c=c: make_random_isosurface(seed, 16, closed=c) for c in (False, True)),
]


@pytest.mark.parametrize(("shift", "scale"), [(0.0, 1e-4), (0.0, 1e4), (UTM_OFFSET, 0.1)])
def test_simplify_preserves_shape_and_attributes_at_any_scale(shift, scale):
    torus = make_torus(120, 60)
    colors = (80 * (torus.vertices + 1.5)).astype(np.uint8)
    torus = Mesh(torus.vertices, torus.faces, normalize_rows(torus.vertices), colors)
    result = transform_mesh(
        transform_mesh(simplify_mesh(transform_mesh(torus, shift, scale), max_faces=1500), -shift),
        scale=1 / scale,
    )
    statistics = compute_mesh_statistics(result)
    assert 1400 < statistics.faces <= 1500
    assert (
        statistics.closed and statistics.manifold and (statistics.parts, statistics.genus) == (1, 1)
    )
    assert find_closest_faces(result, torus.vertices)[0].max() < 0.02
    np.testing.assert_allclose(result.colors, 80 * (result.vertices + 1.5), atol=5)
    outward = normalize_rows(result.vertices - normalize_rows(result.vertices * [1, 1, 0]))
    assert np.einsum("ij,ij->i", result.normals, outward).min() > 0.95


@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_thin_features_stay_manifold(seed, closed):
    mesh = make_random_isosurface(seed, 30, closed=closed)
    result = simplify_mesh(mesh, max_faces=len(mesh.faces) // 12)
    statistics = compute_mesh_statistics(result)
    assert statistics.faces <= len(mesh.faces) // 12 and not count_self_intersections(result)
    assert (
        statistics.manifold
        and statistics.oriented
        and statistics.closed == closed
        and not statistics.empty_faces
    )


def test_simplify_reaches_target_on_exactly_planar_faces():
    x, y, z = np.ogrid[-40:41, -40:41, -10:11]
    plate = contour_values(
        np.maximum(
            np.maximum(abs(x), abs(y)) - 36.5, np.maximum(abs(z) - 6.5, 15.3 - np.hypot(x, y))
        )
    )
    statistics = compute_mesh_statistics(simplify_mesh(plate, max_faces=200))
    assert statistics.closed and statistics.genus == 1
    assert statistics.volume == pytest.approx(compute_mesh_statistics(plate).volume, rel=0.02)


def test_open_surface_keeps_boundary_and_does_not_fold():
    result = simplify_mesh(make_square(nodes_per_side=60), max_faces=600)
    assert compute_mesh_statistics(result).area == pytest.approx(1, abs=1e-4)
    assert compute_area_vectors(result)[:, 2].min() > 0


def test_unreachable_face_count_is_rejected():
    with pytest.raises(InputError, match="raise --max-faces"):
        simplify_mesh(make_torus(), max_faces=6)


@settings(derandomize=True, max_examples=16, deadline=None)
@given(
    st.integers(0, 2**32 - 1), st.sampled_from(MESH_FACTORIES), st.floats(0.03, 2), st.booleans()
)
def test_max_error_bounds_symmetric_hausdorff_distance(seed, make_mesh, tolerance, has_utm_offset):
    mesh = transform_mesh(make_mesh(seed), UTM_OFFSET * has_utm_offset)
    result = simplify_mesh(mesh, max_error=tolerance)
    assert compare(result, mesh, count=20_000).hausdorff <= tolerance
    before, after = compute_mesh_statistics(mesh), compute_mesh_statistics(result)
    assert (after.parts, after.genus) == (before.parts, before.genus)
    assert after.manifold >= before.manifold and after.closed >= before.closed
    assert not count_self_intersections(result) or count_self_intersections(mesh)


@pytest.mark.parametrize("tolerance", [1e-6, 1e-3])
def test_planar_faces_reduce_to_minimal_triangulation(tolerance):
    rotate = Rotation.from_rotvec([0.3, 0.5, 0.7]).apply
    for solid, faces, area in ((make_box(1, 2, 3), 12, 22), (make_square(), 2, 1)):
        fine = subdivide_mesh(solid, 4)
        result = simplify_mesh(Mesh(rotate(fine.vertices), fine.faces), max_error=tolerance)
        assert len(result.faces) == faces
        assert compute_mesh_statistics(result).area == pytest.approx(area, rel=1e-5)


def test_cylinder_stays_round_with_near_minimal_face_count():
    angles, heights = np.meshgrid(np.arange(240) * np.pi / 120, np.linspace(0, 2, 30))
    cylinder = make_grid_mesh(
        np.stack([np.cos(angles), np.sin(angles), heights], -1), wrap_columns=True
    )
    result = simplify_mesh(cylinder, max_error=0.002)
    assert np.abs(np.hypot(*result.vertices[:, :2].T) - 1).max() <= 0.002
    assert np.abs(np.abs(result.vertices[:, 2] - 1) - 1).min() < 1e-6
    # The sagitta of a regular n-gon is π² / 2n², and may span twice the tolerance.
    assert len(result.faces) < 2 * 2 * np.pi / np.sqrt(4 * 0.002)


def test_adjacent_walls_do_not_intersect():
    walls = concatenate_meshes(
        make_torus(60, 30, minor_radius=0.4), make_torus(50, 25, minor_radius=0.39)
    )
    assert not count_self_intersections(walls)
    assert not count_self_intersections(simplify_mesh(walls, max_faces=1500))


def test_intersecting_components_are_simplified():
    result = simplify_mesh(
        concatenate_meshes(make_torus(), transform_mesh(make_torus(), 0.3)), max_faces=200
    )
    assert len(result.faces) == 200 and compute_mesh_statistics(result).genus == 2


def test_nonmanifold_fin_stays_attached():
    surface = make_square(nodes_per_side=9)
    fin = make_grid_mesh(np.stack([surface.vertices[36:45], surface.vertices[36:45] + [0, 0, 0.2]]))
    faces = np.vstack([surface.faces, np.where(fin.faces < 9, 36 + fin.faces, 72 + fin.faces)])
    finned = Mesh(np.vstack([surface.vertices, fin.vertices[9:]]), faces)
    statistics = compute_mesh_statistics(simplify_mesh(finned, max_error=1e-6))
    assert statistics.parts == 1 and statistics.area == pytest.approx(1.2) and statistics.faces < 60


def test_max_faces_with_max_error_is_satisfied_or_rejected():
    assert len(simplify_mesh(make_torus(), max_error=0.05, max_faces=1000).faces) < 300
    with pytest.raises(InputError, match="to stay within --max-error"):
        simplify_mesh(make_torus(), max_error=0.05, max_faces=50)


def test_tiny_components_are_dropped_only_beyond_face_quota():
    tiny_components = (
        transform_mesh(make_tetrahedron(), 3 + n, 0.001 * (1 + n)) for n in range(30)
    )
    scene = concatenate_meshes(make_torus(), *tiny_components)
    assert remove_components(scene, lambda areas: select_excess_components(areas, 1200))[1] == 0
    remainder, removed_count = remove_components(
        scene, lambda areas: select_excess_components(areas, 400)
    )
    assert removed_count == 20 and remainder.vertices[len(make_torus().vertices) :].min() == 23
