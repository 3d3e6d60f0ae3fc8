"""Point-to-mesh distances, against brute force and analytic values."""

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from support.solids import UTM_OFFSET, make_square, make_torus, transform_mesh

from dtmrecon import Mesh
from dtmrecon.mesh.queries.distance import find_closest_faces


def compute_face_distances(mesh, point):
    triangles = mesh.vertices[mesh.faces]
    closest_points = trimesh.triangles.closest_point(triangles, np.tile(point, (len(triangles), 1)))
    return np.linalg.norm(closest_points - point, axis=1)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 2**32 - 1), st.integers(1, 200), st.sampled_from([0.1, 1.0]))
def test_triangle_soup_distances_match_brute_force(seed, face_count, face_size):
    rng = np.random.default_rng(seed)
    triangles = rng.normal(size=(face_count, 1, 3)) + face_size * rng.normal(
        size=(face_count, 3, 3)
    )
    mesh = Mesh(triangles.reshape(-1, 3), np.arange(3 * face_count).reshape(-1, 3))
    points = 2 * rng.normal(size=(20, 3))
    expected = np.array([compute_face_distances(mesh, point) for point in points])
    distances, faces = find_closest_faces(mesh, points)
    np.testing.assert_allclose(distances, expected.min(axis=1), atol=1e-12)
    np.testing.assert_allclose(expected[np.arange(20), faces], distances, atol=1e-12)


@pytest.mark.parametrize("shift", [0.0, UTM_OFFSET])
def test_distances_to_face_edge_and_corner_are_exact(shift):
    points = np.array([[0.25, 0.5, 2], [0.5, -3, 4], [4, 5, 0], [0.5, 0.5, 0]])
    distances, _ = find_closest_faces(
        transform_mesh(make_square(nodes_per_side=9), shift), points + shift
    )
    np.testing.assert_allclose(distances, [2, 5, 5, 0], atol=1e-9)


def test_degenerate_and_duplicate_faces_are_treated_as_edges():
    vertices = np.array([[0.0, 0, 0], [1, 0, 0], [2, 0, 0], [9, 9, 9]])
    mesh = Mesh(vertices, np.array([[0, 1, 2]] * 50 + [[3, 3, 3]]))
    distances, _ = find_closest_faces(mesh, np.array([[1.5, 1, 0], [5, 4, 0], [9, 9, 8]]))
    np.testing.assert_allclose(distances, [1, 5, 1])


def test_many_queries_match_analytic_torus_distance():
    points = np.random.default_rng(0).uniform(-2, 2, (20_000, 3))
    expected = np.abs(np.hypot(np.hypot(points[:, 0], points[:, 1]) - 1, points[:, 2]) - 0.4)
    np.testing.assert_allclose(
        find_closest_faces(make_torus(200, 100), points)[0], expected, atol=5e-4
    )
