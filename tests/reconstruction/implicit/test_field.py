"""Closure, the implicit field and its contour, from noise-free samples."""

import logging

import numpy as np
import pytest
from support.solids import make_exact_samples, sample_unit_sphere, sample_unit_square

from dtmrecon.mesh.statistics import compute_mesh_statistics
from dtmrecon.reconstruction.implicit.closure import classify_closed_components
from dtmrecon.reconstruction.implicit.field import ImplicitField
from dtmrecon.reconstruction.implicit.marching_cubes import run_marching_cubes
from dtmrecon.reconstruction.implicit.octree import build_octree, find_active_dual_cells
from dtmrecon.reconstruction.implicit.winding_field import WindingField

SPHERE = sample_unit_sphere(8000)


def build_closed_field(points, normals):
    samples, tree = make_exact_samples(points, normals)
    return ImplicitField(samples, tree, WindingField(samples, tree, np.ones(1, bool)))


@pytest.mark.parametrize(
    ("max_height", "expected"), [(1, True), (0.98, True), (0.8, False), (0, False)]
)
def test_sphere_is_closed_unless_gap_is_wide(max_height, expected):
    points = SPHERE[SPHERE[:, 2] < max_height]
    assert classify_closed_components(
        *make_exact_samples(points, points), "auto", 0.15
    ).tolist() == [expected]


def test_wide_gap_inside_cavity_keeps_component_closed():
    is_in_cavity = SPHERE[:, 2] > 0.5
    points = np.where(is_in_cavity[:, None], SPHERE * [1, 1, -1] + [0, 0, 1], SPHERE)
    normals = np.where(is_in_cavity[:, None], SPHERE * [-1, -1, 1], SPHERE)
    is_scanned = SPHERE[:, 2] < 0.85
    assert classify_closed_components(
        *make_exact_samples(points[is_scanned], normals[is_scanned]), "auto", 0.15
    ).all()
    assert not classify_closed_components(
        *make_exact_samples(SPHERE[is_scanned], SPHERE[is_scanned]), "auto", 0.15
    ).any()


@pytest.mark.parametrize(
    ("max_height", "sign", "expected"),
    [
        (1, 1, "is closed: it bounds a solid"),
        (0.8, 1, "is open: a gap's radius exceeds"),
        (0, 1, "is open: its normals do not cancel"),
        (1, -1, "is open: its enclosed volume is negative"),
    ],
)
def test_closure_logs_reason(caplog, max_height, sign, expected):
    points = SPHERE[SPHERE[:, 2] < max_height]
    with caplog.at_level(logging.INFO, logger="dtmrecon"):
        classify_closed_components(*make_exact_samples(points, sign * points), "auto", 0.15)
    assert expected in caplog.text


def test_field_is_signed_distance_near_samples():
    heights = np.random.default_rng(0).uniform(-0.03, 0.03, 400)
    values = build_closed_field(SPHERE, SPHERE)(
        sample_unit_sphere(400, seed=1) * (1 + heights[:, None])
    ).values
    np.testing.assert_allclose(values, heights, atol=0.003)


def test_field_changes_sign_across_gap():
    points = SPHERE[SPHERE[:, 2] < 0.7]
    values = build_closed_field(points, points)(np.linspace([0, 0, 0.35], [0, 0, 1.05], 8)).values
    assert (values[:3] < 0).all() and (values[4:] > 0).all()


def test_thin_wall_has_interior_for_mixed_orientations():
    points = sample_unit_square(2500)
    normals = np.outer(np.sign(np.sin(20 * points[:, 0])), [0, 0, 1])
    field, queries = (
        build_closed_field(points, normals),
        0.2 + 0.6 * sample_unit_square(80, seed=1) - [0, 0, 0.2],
    )
    assert (field(queries).values < 0).all()
    assert (field(queries + [0, 0, 0.15]).values > 0).all()


def test_nonuniform_octree_gives_closed_sphere():
    def evaluate_nodes(centers, node_size):
        values = np.linalg.norm(centers, axis=1) - 1
        return values, (np.abs(values) < node_size) & (
            node_size > np.where(centers[:, 0] > 0, 0.03, 0.1)
        )

    octree = build_octree(np.full(3, 0.01), 4.0, evaluate_nodes)
    statistics = compute_mesh_statistics(
        run_marching_cubes(octree.centers, octree.values, find_active_dual_cells(octree))
    )
    assert statistics.closed and statistics.genus == 0
    assert statistics.volume == pytest.approx(4 / 3 * np.pi, rel=0.005)
