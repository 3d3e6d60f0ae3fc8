"""Marching cubes, and the offset surface d = η."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.solids import corrupt_points, sample_unit_sphere

import dtmrecon
from dtmrecon.mesh.statistics import compute_mesh_statistics
from dtmrecon.reconstruction.implicit.marching_cubes import run_marching_cubes
from dtmrecon.reconstruction.implicit.octree import build_octree, find_active_dual_cells
from dtmrecon.reconstruction.repair import remove_nonmanifold_edges

ROOT = Path(__file__).parents[2]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_random_signs_on_random_octree_give_closed_mesh(seed):
    random = np.random.default_rng(seed)

    def evaluate_nodes(centers, node_size):
        is_interior = np.abs(centers).max(axis=1) + node_size / 2 < 0.49
        values = np.where(is_interior, random.integers(-1, 2, len(centers)), 1.0)
        return values, (node_size > 0.2) | (
            (node_size > 0.05) & (random.random(len(centers)) < 0.3)
        )

    octree = build_octree(np.zeros(3), 1.0, evaluate_nodes)
    mesh = run_marching_cubes(octree.centers, octree.values, find_active_dual_cells(octree))
    statistics = compute_mesh_statistics(remove_nonmanifold_edges(mesh)[0])
    assert (
        statistics.closed and statistics.oriented and statistics.manifold and statistics.volume > 0
    )


def test_offset_surface_lies_on_level_set_and_faces_outward():
    points = sample_unit_sphere(4000)
    mesh = dtmrecon.reconstruct(points, k=10, eta=0.25, resolution=64)
    statistics = compute_mesh_statistics(mesh)
    assert np.abs(dtmrecon.DTM(points, k=10)(mesh.vertices) - 0.25).max() < 0.005
    assert (statistics.closed_parts, statistics.genus, statistics.empty_faces) == (
        2,
        0,
        0,
    ) and statistics.volume > 0


@pytest.mark.parametrize(("outlier_fraction", "noise"), [(0, 0), (0.1, 0.005), (0.3, 0.02)])
@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_defaults_give_two_walls_at_any_scale_despite_distant_outliers(
    outlier_fraction, noise, scale
):
    points = corrupt_points(
        sample_unit_sphere(20_000), outlier_fraction=outlier_fraction, noise=noise
    )
    points = np.vstack([points, 2000 * np.eye(3)])
    mesh = dtmrecon.reconstruct(scale * points, surface="offset")
    statistics = compute_mesh_statistics(mesh)
    assert (statistics.closed_parts, statistics.genus) == (2, 0)
    assert np.abs(mesh.vertices).max() < 1.2 * scale


def test_empty_level_set_error_reports_valid_range():
    with pytest.raises(dtmrecon.NoSurfaceError, match="levels from about"):
        dtmrecon.reconstruct(sample_unit_sphere(1000), k=20, eta=0.01, resolution=32)


def test_figure_iv_2_recipe_gives_expected_topology():
    recipe, mesh_path = ROOT / "configs/recipes/figure-iv-2.yaml", ROOT / "sample_data/part.ply"
    statistics = compute_mesh_statistics(dtmrecon.reconstruct(mesh_path, config=recipe))
    assert (statistics.parts, statistics.closed_parts, statistics.genus) == (2, 2, 10)
    assert compute_mesh_statistics(dtmrecon.reconstruct(mesh_path, config=recipe, k=1)).parts > 100
