"""Detection and avoidance of self-intersections."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from support.solids import (
    UTM_OFFSET,
    concatenate_meshes,
    count_self_intersections,
    make_box,
    make_square,
    make_torus,
    transform_mesh,
)

from dtmrecon import Mesh
from dtmrecon.mesh.nonmanifold_vertices import split_nonmanifold_vertices
from dtmrecon.mesh.one_ring import convert_indices_to_mask
from dtmrecon.mesh.queries.intersections import find_self_intersections
from dtmrecon.mesh.statistics import compute_mesh_statistics
from dtmrecon.mesh.vertex_updates import move_without_intersections
from dtmrecon.mesh.welding import stitch_boundary_edges


def compute_piercing_matrix(mesh):
    """Test by brute force whether an edge of face i passes through the interior of face j."""
    corners = mesh.vertices[mesh.faces]
    starts, ends = corners[:, None], np.roll(corners, 1, axis=1)[:, None]
    a, b, c = (corners[None, :, None, corner] for corner in range(3))
    matrices = np.stack(np.broadcast_arrays(b - a, c - a, starts - ends), axis=-1)
    is_solvable = np.abs(np.linalg.det(matrices)) > 1e-12
    matrices[~is_solvable] = np.eye(3)
    u, v, t = np.moveaxis(np.linalg.solve(matrices, (starts - a)[..., None])[..., 0], -1, 0)
    return (is_solvable & (np.min([u, v, 1 - u - v, t, 1 - t], axis=0) > 1e-9)).any(axis=2)


def make_triangle_soup(mesh):
    return Mesh(mesh.vertices[mesh.faces.ravel()], np.arange(mesh.faces.size).reshape(-1, 3))


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(0, 2**32 - 1), st.floats(0.01, 0.15), st.booleans())
def test_noisy_grid_intersections_match_brute_force(seed, noise, is_soup):
    rng, grid = np.random.default_rng(seed), make_square(nodes_per_side=8)
    grid = transform_mesh(grid, rng.normal(0, noise, grid.vertices.shape))
    mesh = make_triangle_soup(grid) if is_soup else grid
    pairs = compute_piercing_matrix(mesh) | compute_piercing_matrix(mesh).T
    np.testing.assert_array_equal(
        find_self_intersections(mesh.vertices, mesh.faces), pairs.any(axis=1)
    )
    changed_mask = convert_indices_to_mask(rng.choice(len(mesh.vertices), 3), len(mesh.vertices))
    is_intersecting = find_self_intersections(mesh.vertices, mesh.faces, changed_mask)
    assert (pairs[changed_mask[mesh.faces].any(axis=1)].any(axis=0) <= is_intersecting).all()
    assert (is_intersecting <= pairs.any(axis=1)).all()


@pytest.mark.parametrize("shift", [0.0, UTM_OFFSET])
def test_coplanar_overlap_intersects_but_contact_does_not(shift):
    def count_after_transform(*meshes):
        mesh = concatenate_meshes(*meshes)
        rotated = Rotation.from_rotvec([0.4, 0.9, 0.2]).apply(mesh.vertices)
        return count_self_intersections(Mesh(rotated + shift, mesh.faces))

    assert (
        count_after_transform(make_triangle_soup(make_square(nodes_per_side=30)))
        == count_after_transform(make_triangle_soup(make_torus()))
        == 0
    )
    assert (
        count_after_transform(
            make_square(nodes_per_side=5), transform_mesh(make_square(nodes_per_side=4), [1, 0, 0])
        )
        == 0
    )
    assert count_after_transform(make_box(), transform_mesh(make_box(), [1, 1, 0])) == 0
    assert count_after_transform(make_square(), transform_mesh(make_square(), [0.6, 0.7, 0])) == 4
    assert count_after_transform(make_square(), make_square()) == 4
    assert (
        count_after_transform(make_box(), transform_mesh(make_box(), 0.5)) > 0
    )  # where edges meet edges exactly


def test_vertex_update_is_reverted_only_near_intersection():
    layers = concatenate_meshes(
        make_square(nodes_per_side=20), transform_mesh(make_square(nodes_per_side=20), [0, 0, 0.01])
    )
    targets = layers.vertices + [0, 0, 0.001]
    targets[210, 2] = 0.02
    positions = move_without_intersections(layers.vertices, targets, layers.faces)
    assert count_self_intersections(Mesh(targets, layers.faces)) and not count_self_intersections(
        Mesh(positions, layers.faces)
    )
    assert (positions == targets).all(axis=1).mean() > 0.9


def test_split_vertices_are_distinct_and_stitching_merges_only_edges():
    corners = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [-1, 0, 0], [-1, -1, 0.0]])
    bowtie = Mesh(corners, np.array([[0, 1, 2], [0, 3, 4]]))
    assert len(np.unique(split_nonmanifold_vertices(bowtie)[0].vertices, axis=0)) == 6
    assert len(stitch_boundary_edges(make_triangle_soup(bowtie)).vertices) == 6
    statistics = compute_mesh_statistics(stitch_boundary_edges(make_triangle_soup(make_torus())))
    assert statistics.closed and statistics.manifold and statistics.genus == 1
