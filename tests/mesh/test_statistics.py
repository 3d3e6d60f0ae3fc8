"""Mesh statistics, against known shapes and trimesh."""

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from support.solids import (
    UTM_OFFSET,
    concatenate_meshes,
    make_grid_mesh,
    make_square,
    make_tetrahedron,
    make_torus,
    transform_mesh,
)

from dtmrecon import Mesh
from dtmrecon.mesh.statistics import compute_mesh_statistics


@pytest.mark.parametrize("shift", [0.0, UTM_OFFSET])
def test_tetrahedron_statistics_are_exact(shift):
    statistics = compute_mesh_statistics(transform_mesh(make_tetrahedron(), shift))
    assert statistics.closed and statistics.manifold and statistics.oriented
    assert (statistics.parts, statistics.genus, statistics.euler, statistics.boundary_loops) == (
        1,
        0,
        2,
        0,
    )
    assert statistics.volume == pytest.approx(1 / 6, rel=1e-9)
    assert statistics.area == pytest.approx(1.5 + 3**0.5 / 2, rel=1e-9)


def test_inward_orientation_gives_negative_volume():
    tetrahedron = make_tetrahedron()
    assert compute_mesh_statistics(
        Mesh(tetrahedron.vertices, tetrahedron.faces[:, ::-1])
    ).volume == pytest.approx(-1 / 6)


def test_components_are_counted_and_genera_summed():
    statistics = compute_mesh_statistics(
        concatenate_meshes(
            make_torus(), transform_mesh(make_torus(), 5), make_square(), make_tetrahedron()
        )
    )
    assert (
        statistics.parts,
        statistics.closed_parts,
        statistics.genus,
        statistics.boundary_loops,
    ) == (4, 3, 2, 1)
    assert not statistics.closed and statistics.volume is None


def test_removed_faces_add_boundary_loops_but_no_genus():
    torus = make_torus()
    statistics = compute_mesh_statistics(
        Mesh(torus.vertices, np.delete(torus.faces, [0, 700], axis=0))
    )
    assert (statistics.genus, statistics.boundary_loops, statistics.euler) == (1, 2, -2)


def test_tube_has_two_boundary_loops():
    tube = make_grid_mesh(make_torus().vertices.reshape(48, 24, 3)[:5], wrap_columns=True)
    assert (compute_mesh_statistics(tube).genus, compute_mesh_statistics(tube).boundary_loops) == (
        0,
        2,
    )


def test_nonmanifold_inconsistent_and_degenerate_meshes_are_detected():
    points = np.random.default_rng(0).random((5, 3))
    bowtie = compute_mesh_statistics(Mesh(points, np.array([[0, 1, 2], [0, 3, 4]])))
    assert not bowtie.manifold and bowtie.parts == 2
    three_face_edge = compute_mesh_statistics(
        Mesh(points, np.array([[0, 1, 2], [1, 0, 3], [0, 1, 4]]))
    )
    assert not three_face_edge.manifold and three_face_edge.genus is None
    inconsistent = compute_mesh_statistics(Mesh(points, np.array([[0, 1, 2], [0, 1, 3]])))
    assert inconsistent.manifold and not inconsistent.oriented
    assert compute_mesh_statistics(Mesh(points, np.array([[0, 1, 1], [2, 3, 4]]))).empty_faces == 1


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 2**32 - 1), st.floats(0.2, 1))
def test_random_face_subsets_match_trimesh(seed, fraction):
    torus, rng = make_torus(12, 8), np.random.default_rng(seed)
    faces = rng.permutation(torus.faces)[: round(fraction * len(torus.faces))]
    actual, expected = (
        compute_mesh_statistics(Mesh(torus.vertices, faces)),
        trimesh.Trimesh(torus.vertices, faces, process=False),
    )
    component_labels = trimesh.graph.connected_component_labels(expected.face_adjacency, len(faces))
    assert (actual.parts, actual.euler) == (component_labels.max() + 1, expected.euler_number)
    assert actual.closed == expected.is_watertight
    assert actual.area == pytest.approx(expected.area)
    assert actual.genus in (0, 1)
