"""Triangulation of height fields with missing values."""

import numpy as np
import pytest

from dtmrecon import Grid, HeightField
from dtmrecon.mesh import grid_triangulation
from dtmrecon.mesh.sampling import compute_area_vectors
from dtmrecon.mesh.statistics import compute_mesh_statistics


def triangulate_heights(heights):
    return grid_triangulation.triangulate_height_field(
        HeightField(Grid((0, 0), 1, heights.shape), heights)
    )


@pytest.mark.parametrize("missing_fraction", [0.05, 0.3, 0.6])
def test_random_missing_heights_give_upward_manifold(missing_fraction, monkeypatch):
    monkeypatch.setattr(grid_triangulation, "NODES_PER_BLOCK", 500)
    heights, variates = np.random.default_rng(0).random((2, 60, 50))
    heights[variates < missing_fraction] = np.nan
    mesh = triangulate_heights(heights)
    statistics, (i, j) = compute_mesh_statistics(mesh), mesh.vertices[:, :2].astype(int).T
    assert (
        statistics.manifold
        and statistics.oriented
        and (compute_area_vectors(mesh)[:, 2] == 0.5).all()
    )
    assert (mesh.vertices[:, 2] == heights[i, j]).all()
    assert len(np.unique(mesh.faces)) == len(set(zip(i, j, strict=True))) == len(mesh.vertices)
    is_complete = np.isfinite(
        heights[1:, 1:] + heights[1:, :-1] + heights[:-1, 1:] + heights[:-1, :-1]
    )
    quads = mesh.vertices[mesh.faces, :2].min(axis=1).astype(int)
    assert is_complete[*quads.T].sum() == 2 * is_complete.sum()


def test_quad_needs_three_heights_for_one_triangle():
    assert len(triangulate_heights(np.array([[1, 2], [3, np.nan]])).faces) == 1
    assert triangulate_heights(np.array([[1, np.nan], [np.nan, 2]])).vertices.shape == (0, 3)


@pytest.mark.parametrize("direction", [1, -1])
def test_diagonals_follow_ridge_on_slope(direction):
    def compute_ridge_height(x, y):
        return 3 * x + direction * y - np.abs(x - 5 - direction * (y - 5))

    mesh = triangulate_heights(compute_ridge_height(*np.indices((11, 11), float)))
    x, y, z = mesh.vertices[mesh.faces].mean(axis=1).T
    is_interior = (np.abs(x - 5) < 4) & (np.abs(y - 5) < 4)
    assert np.allclose(z[is_interior], compute_ridge_height(x, y)[is_interior])
