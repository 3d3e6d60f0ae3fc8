"""Signed deviations, against exact winding numbers and closed-form distances."""

import numpy as np
import pytest
from support.solids import (
    UTM_OFFSET,
    concatenate_meshes,
    make_box,
    make_grid_mesh,
    make_square,
    make_tetrahedron,
    make_torus,
    transform_mesh,
)

import dtmrecon
from dtmrecon import Mesh
from dtmrecon.analysis.comparison.deviation import compute_signed_distances
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.sampling import compute_area_vectors


def compute_deviations(mesh, points):
    points = np.asarray(points, float)
    return compute_signed_distances(mesh, points, *find_closest_faces(mesh, points))


def is_inside(mesh, points):
    """Test containment by the sum of the faces' solid angles (Van Oosterom and Strackee)."""
    rays = mesh.vertices[mesh.faces.T][:, None] - points[:, None]
    a, b, c = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
    angles = np.arctan2((a * np.cross(b, c)).sum(-1), 1 + (a * b + b * c + c * a).sum(-1))
    return angles.sum(axis=1) / (2 * np.pi) > 0.5


def sample_near_mesh(mesh, count=1500):
    """Sample points at log-uniform distances from the vertices and the edges."""
    rng = np.random.default_rng(0)
    a, b, _ = mesh.vertices[rng.permuted(rng.choice(mesh.faces, count), axis=1).T]
    edge_parameters = rng.random((count, 1)) * rng.integers(2, size=(count, 1))
    noise_scales = 10 ** rng.uniform(-3, 0, (count, 1))
    return a + edge_parameters * (b - a) + noise_scales * rng.normal(size=(count, 3))


def flip_faces(mesh, mask=True):
    return Mesh(mesh.vertices, np.where(np.c_[mask], mesh.faces[:, ::-1], mesh.faces))


def split_vertices(mesh):
    corners = mesh.vertices[mesh.faces.ravel()]
    rounding_errors = np.random.default_rng(0).normal(0, 1e-16, corners.shape)
    return Mesh(corners + rounding_errors, np.arange(len(corners)).reshape(-1, 3))


def make_jagged_torus():
    """Make a torus with sharp convex edges, concave edges and saddle vertices."""
    torus = make_torus(12, 8)
    centerline = (
        torus.vertices * [1, 1, 0] / np.linalg.norm(torus.vertices[:, :2], axis=1, keepdims=True)
    )
    radial_scales = np.random.default_rng(1).uniform(0.1, 2, (len(centerline), 1))
    return Mesh(centerline + radial_scales * (torus.vertices - centerline), torus.faces)


def make_spike():
    """Make a spike with many faces on one side of its tip, so its normal needs angle weights."""
    base = np.vstack([np.linspace([0.1, -0.1, 0], [0.1, 0.1, 0], 20), [-0.1, 0, 0]])
    start, end = np.arange(21), (np.arange(21) + 1) % 21
    faces = np.vstack([np.c_[start, end, [21] * 21], np.c_[end, start, [22] * 21]])
    return Mesh(np.vstack([base, [0, 0, 2], [0, 0, -0.01]]), faces)


SOLIDS = {
    "blade": transform_mesh(make_tetrahedron(), scale=np.array([1, 1, 0.01])),
    "spike": make_spike(),
    "jagged": make_jagged_torus(),
    "hollow": concatenate_meshes(
        make_box(2, 2, 2), flip_faces(make_box()), make_box(0.3, 0.3, 0.3)
    ),
}
MESH_VARIANTS = {
    "original": lambda mesh: mesh,
    "inward": flip_faces,
    "unwelded and inward": lambda mesh: split_vertices(flip_faces(mesh)),
    "some faces flipped": lambda mesh: flip_faces(mesh, np.arange(len(mesh.faces)) % 7 == 3),
    "with degenerate faces": lambda mesh: Mesh(
        mesh.vertices, np.vstack([mesh.faces[:, [0, 1, 1]], flip_faces(mesh).faces])
    ),
}


@pytest.mark.parametrize("variant", MESH_VARIANTS)
@pytest.mark.parametrize("solid", SOLIDS)
def test_sign_matches_winding_number(solid, variant):
    mesh = SOLIDS[solid]
    points = sample_near_mesh(mesh)
    np.testing.assert_array_equal(
        compute_deviations(MESH_VARIANTS[variant](mesh), points) < 0, is_inside(mesh, points)
    )


@pytest.mark.parametrize("solid", ["blade", "spike", "jagged"])
def test_closest_face_normal_gives_wrong_signs_on_sharp_solids(solid):
    mesh = SOLIDS[solid]
    points = sample_near_mesh(mesh)
    closest_faces = find_closest_faces(mesh, points)[1]
    heights = (
        (points - mesh.vertices[mesh.faces[closest_faces, 0]])
        * compute_area_vectors(mesh)[closest_faces]
    ).sum(1)
    assert ((heights < 0) != is_inside(mesh, points)).sum() > 10


@pytest.mark.parametrize("has_degenerate_face", [False, True])
def test_sign_is_correct_at_t_junction_on_sharp_edge(has_degenerate_face):
    """The top face is split and the bottom one is not. A zero-area face may close the gap."""
    blade = SOLIDS["blade"]
    vertices = np.vstack([blade.vertices, [0.5, 0.5, 0]])
    faces = np.array([*blade.faces[:3], [1, 4, 3], [4, 2, 3], *[[1, 2, 4]] * has_degenerate_face])
    points = sample_near_mesh(blade)
    np.testing.assert_array_equal(
        compute_deviations(Mesh(vertices, faces), points) < 0, is_inside(blade, points)
    )


def test_box_at_utm_coordinates_has_exact_signed_distance():
    points = sample_near_mesh(make_box())
    excess = np.abs(points) - 0.5
    expected = np.linalg.norm(excess.clip(0), axis=1) + excess.max(axis=1).clip(None, 0)
    np.testing.assert_allclose(
        compute_deviations(transform_mesh(make_box(), UTM_OFFSET), points + UTM_OFFSET),
        expected,
        atol=1e-8,
    )


def test_inverted_solid_is_reoriented_inside_bounding_box_of_another():
    mesh = concatenate_meshes(make_torus(), flip_faces(make_box(0.2, 0.2, 0.2)))
    assert compute_deviations(mesh, [[0, 0, 0], [0, 0, 0.2]]) == pytest.approx([-0.1, 0.1])


def test_cavity_keeps_orientation_inside_shell_with_hole():
    shell = Mesh(make_box(4, 4, 4).vertices, make_box().faces[1:])
    assert compute_deviations(
        concatenate_meshes(shell, flip_faces(make_box())), [[0, 0, 0]]
    ) == pytest.approx([0.5])


def test_open_surface_has_positive_sign_in_front():
    points = [[0.5, 0.5, 0.2], [0.5, 0.5, -0.2], [1.3, 0.5, 0.4], [1.3, 0.5, -0.4]]
    assert compute_deviations(make_square(), points) == pytest.approx([0.2, -0.2, 0.5, -0.5])
    assert compute_deviations(flip_faces(make_square()), points) == pytest.approx(
        [-0.2, 0.2, -0.5, 0.5]
    )
    x, y = np.mgrid[-1:1:5j, -1:1:5j]
    bowl = make_grid_mesh(np.stack([x, y, x * x + y * y], axis=-1))  # its front is concave
    assert compute_deviations(bowl, [[0, 0, 0.5]]) > 0


def test_zero_area_face_does_not_determine_sign():
    square = make_square()
    degenerate_face = Mesh(np.array([[1, 0, 0], [1, 0.5, 0], [1, 1.0, 0]]), np.array([[0, 1, 2]]))
    mesh, points = concatenate_meshes(degenerate_face, square), np.array([[1.3, 0.5, -0.4]])
    assert compute_signed_distances(mesh, points, np.array([0.5]), np.array([0])) == [-0.5]


def test_statistics_describe_cloud_in_either_argument_order():
    heights = np.linspace(-0.25, 1, 501)
    points = np.c_[np.full((501, 2), 0.5), heights]
    for inputs, input_name in (
        ((points, make_square()), "mesh"),
        ((make_square(), points), "reference"),
    ):
        result = dtmrecon.compare(*inputs, count=100)
        statistics = result.deviation
        assert (statistics.of, statistics.count, statistics.signed) == (input_name, 501, True)
        assert (statistics.min, statistics.mean, statistics.max) == pytest.approx((-0.25, 0.375, 1))
        assert (statistics.outside, statistics.std) == pytest.approx(
            (0.8, 1.25 / 12**0.5), abs=0.003
        )
        assert result.rms == pytest.approx(np.hypot(statistics.mean, statistics.std))
        expected = {"50": 0.375, "90": 0.875, "95": 0.9375, "99": 0.9875}
        assert result.percentiles == pytest.approx(expected)
