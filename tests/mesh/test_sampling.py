"""Uniform sampling of a mesh by area."""

import numpy as np
import pytest
from scipy import stats
from support.solids import concatenate_meshes, make_square, transform_mesh

from dtmrecon import InputError, Mesh
from dtmrecon.mesh.sampling import sample_by_area


def test_samples_are_uniform_regardless_of_triangulation():
    strip = concatenate_meshes(
        make_square(nodes_per_side=20), transform_mesh(make_square(), [1, 0, 0])
    )
    cloud = sample_by_area(strip, 20_000, seed=0)
    counts = np.histogram2d(*cloud.points[:, :2].T, bins=10, range=[(0, 2), (0, 1)])[0]
    assert counts.sum() == 20_000
    assert stats.chisquare(counts.ravel()).pvalue > 0.001
    np.testing.assert_allclose(cloud.normals, np.tile([0, 0, 1], (20_000, 1)))


def test_colors_are_interpolated():
    square = make_square()
    mesh = Mesh(square.vertices, square.faces, colors=(255 * square.vertices).astype(np.uint8))
    cloud = sample_by_area(mesh, 100, seed=0)
    np.testing.assert_allclose(cloud.colors, 255 * cloud.points, atol=0.5)


def test_zero_area_and_excessive_count_are_rejected():
    with pytest.raises(InputError, match="area"):
        sample_by_area(transform_mesh(make_square(), scale=0), 10, seed=0)
    with pytest.raises(InputError, match="--count"):
        sample_by_area(make_square(), 10**13, seed=0)
