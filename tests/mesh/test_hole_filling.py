"""Hole filling."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from support.solids import (
    UTM_OFFSET,
    concatenate_meshes,
    count_self_intersections,
    make_box,
    make_square,
    transform_mesh,
)

from dtmrecon import Mesh
from dtmrecon.mesh.connectivity import extract_submesh
from dtmrecon.mesh.hole_filling import fill_holes
from dtmrecon.mesh.nonmanifold_vertices import split_nonmanifold_vertices
from dtmrecon.mesh.sampling import compute_area_vectors
from dtmrecon.mesh.statistics import compute_mesh_statistics


def remove_region(mesh, is_removed):
    return extract_submesh(mesh, mesh.faces[~is_removed(*mesh.vertices.T)[mesh.faces].any(axis=1)])


def make_icosphere():
    sphere = trimesh.creation.icosphere(4)
    return Mesh(np.array(sphere.vertices), np.array(sphere.faces))


@pytest.mark.parametrize(("shift", "scale"), [(0.0, 1e-5), (UTM_OFFSET, 10.0)])
def test_patch_continues_sphere_curvature(shift, scale):
    open_sphere = transform_mesh(
        remove_region(make_icosphere(), lambda x, y, z: z > 0.9), shift, scale
    )
    mesh, filled_count, unfilled_count = fill_holes(open_sphere, 1.1 * scale)
    assert (
        (filled_count, unfilled_count) == (1, 0)
        and compute_mesh_statistics(mesh).closed
        and compute_mesh_statistics(mesh).volume > 0
    )
    np.testing.assert_array_equal(mesh.vertices[: len(open_sphere.vertices)], open_sphere.vertices)
    # A planar patch would have an error of 0.1.
    assert np.abs(np.linalg.norm(mesh.vertices - shift, axis=1) / scale - 1).max() < 0.01
    assert fill_holes(open_sphere, 0.8 * scale)[1:] == (0, 0)


def test_outer_boundary_is_never_filled():
    for surface in (
        make_square(nodes_per_side=5),
        make_square(),
        remove_region(make_icosphere(), lambda x, y, z: z > 0),
    ):
        assert fill_holes(surface, 100)[1:] == (0, 0)


def test_nonconvex_hole_gets_planar_patch_with_interpolated_colors():
    surface = make_square(nodes_per_side=41)
    surface = replace(surface, colors=(200 * surface.vertices).round().astype(np.uint8))

    def is_in_horseshoe(x, y, z):
        return (np.abs(np.hypot(x - 0.5, y - 0.5) - 0.25) < 0.07) & (x < 0.65)

    mesh = fill_holes(remove_region(surface, is_in_horseshoe), 1).mesh
    assert compute_mesh_statistics(mesh).boundary_loops == 1 and not mesh.vertices[:, 2].any()
    assert compute_area_vectors(mesh)[:, 2].min() > 0 and compute_mesh_statistics(
        mesh
    ).area == pytest.approx(1)
    np.testing.assert_allclose(mesh.colors, 200 * mesh.vertices, atol=8)


def test_missing_face_of_coarse_solid_is_filled():
    solid = Mesh(*trimesh.remesh.subdivide(make_box().vertices, make_box().faces))
    for face in range(4):
        mesh = fill_holes(Mesh(solid.vertices, np.delete(solid.faces, face, axis=0)), 1).mesh
        assert compute_mesh_statistics(mesh).volume == pytest.approx(
            1, abs=0.01
        ) and not count_self_intersections(mesh)


def test_hole_stays_open_if_patch_would_intersect():
    floor = remove_region(
        make_square(nodes_per_side=30),
        lambda x, y, z: np.hypot(np.abs(x - 0.5) - 0.25, y - 0.5) < 0.1,
    )
    scene = concatenate_meshes(floor, transform_mesh(make_box(0.05, 0.05, 2), [0.25, 0.5, 0]))
    mesh, filled_count, unfilled_count = fill_holes(scene, 0.4)
    assert (filled_count, unfilled_count, count_self_intersections(mesh)) == (1, 1, 0)


@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.integers(0, 2**32 - 1), st.floats(0, 1), st.booleans())
def test_irregular_holes_give_valid_mesh(seed, roughness, keep_nonmanifold):
    random, surface = np.random.default_rng(seed), make_square(30, nodes_per_side=31)
    surface.vertices[:, 2] = roughness * random.normal(size=31 * 31)
    is_removed = gaussian_filter(random.normal(size=(31, 31)), 1.2).ravel() > 0.2
    perforated = remove_region(
        surface, lambda x, y, z: is_removed & (np.maximum(abs(x - 15), abs(y - 15)) < 13)
    )
    perforated = perforated if keep_nonmanifold else split_nonmanifold_vertices(perforated)[0]
    mesh, filled_count, unfilled_count = fill_holes(perforated, 50)
    statistics = compute_mesh_statistics(mesh)
    assert filled_count > unfilled_count and statistics.oriented and not statistics.empty_faces
    assert not count_self_intersections(mesh) or count_self_intersections(perforated)
    assert keep_nonmanifold or (
        statistics.manifold
        and statistics.boundary_loops
        == compute_mesh_statistics(perforated).boundary_loops - filled_count
    )
