"""Comparison metrics on shapes whose distances are known in closed form."""

import numpy as np
import pytest
from support.solids import (
    UTM_OFFSET,
    concatenate_meshes,
    make_square,
    make_tetrahedron,
    make_torus,
    transform_mesh,
)

import dtmrecon
from dtmrecon import Mesh, PointCloud


@pytest.mark.parametrize("shift", [0.0, UTM_OFFSET])
def test_parallel_squares_have_exact_metrics(shift):
    lower, upper = (
        transform_mesh(make_square(), shift),
        transform_mesh(make_square(nodes_per_side=7), shift + np.array([0, 0, 0.25])),
    )
    result = dtmrecon.compare(lower, upper, count=1000, threshold=0.3)
    assert [result.chamfer, result.hausdorff] == pytest.approx([0.25, 0.25])
    assert (result.f_score, result.normal_consistency, result.same_topology) == (1, 1, True)
    assert dtmrecon.compare(lower, upper, count=1000, threshold=0.2).f_score == 0


def test_incomplete_mesh_has_full_precision_and_half_recall():
    reference = concatenate_meshes(make_square(), transform_mesh(make_square(), [1, 0, 0]))
    result = dtmrecon.compare(make_square(), reference, count=20_000, threshold=1e-6)
    assert (result.precision, result.hausdorff) == pytest.approx((1, 1))
    assert result.to_reference == pytest.approx(0, abs=1e-12)
    metrics = result.from_reference, result.chamfer, result.recall, result.f_score
    assert metrics == pytest.approx((0.25, 0.125, 0.5, 2 / 3), abs=0.01)


def test_normal_consistency_ignores_face_orientation():
    horizontal = make_square()
    tilted = Mesh(
        horizontal.vertices + horizontal.vertices[:, :1] * [0, 0, 1], horizontal.faces[:, ::-1]
    )
    assert dtmrecon.compare(horizontal, tilted, count=100).normal_consistency == pytest.approx(
        0.5**0.5
    )


def test_point_cloud_is_accepted_as_reference():
    points = make_square(nodes_per_side=101).vertices + np.array([0, 0, 0.5])
    result = dtmrecon.compare(make_square(), points, count=1000)
    assert result.from_reference == pytest.approx(0.5)
    assert 0.5 < result.to_reference < 0.5001
    assert (result.normal_consistency, result.same_topology, result.reference) == (None,) * 3
    cloud = PointCloud(points, normals=np.tile([0.0, 3, -4], (len(points), 1)))
    assert dtmrecon.compare(make_square(), cloud, count=100).normal_consistency == pytest.approx(
        0.8
    )


def test_same_topology_is_false_for_different_genus():
    assert dtmrecon.compare(make_torus(), make_tetrahedron(), count=100).same_topology is False


def test_unreferenced_vertices_are_ignored():
    mesh = Mesh(np.vstack([make_square().vertices, [50, 50, 50]]), make_square().faces)
    result = dtmrecon.compare(mesh, mesh, count=100)
    assert (result.hausdorff, result.diagonal) == pytest.approx((0, 2**0.5))
