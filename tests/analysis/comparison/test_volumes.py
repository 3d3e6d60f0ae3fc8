"""Cut and fill, against volumes that are known in closed form."""

from dataclasses import astuple, replace

import numpy as np
import pytest
from scipy.spatial import Delaunay
from support.solids import make_box, make_torus

from dtmrecon import Grid, HeightField, Mesh
from dtmrecon.analysis.comparison.volumes import compute_cut_and_fill
from dtmrecon.mesh.grid_triangulation import triangulate_height_field

HORIZONTAL_OFFSET = np.array([500_000.0, 5_400_000.0, 0])


def make_raster_mesh(height_function, origin=(0, 0), cell_size=1.0, nodes_per_side=41):
    grid = Grid(origin, cell_size, (nodes_per_side, nodes_per_side))
    heights = height_function(*grid.get_positions(np.arange(grid.size)).T).reshape(grid.shape)
    mesh = triangulate_height_field(HeightField(grid, heights))
    return replace(mesh, vertices=mesh.vertices + HORIZONTAL_OFFSET)


def make_tin(height_function, side_length=40):
    """Make a triangulated irregular network on random points of a square."""
    corners = [(0, 0), (0, 1), (1, 0), (1, 1)]
    xy = side_length * np.vstack([corners, np.random.default_rng(0).random((200, 2))])
    return Mesh(
        np.column_stack([xy, height_function(*xy.T)]) + HORIZONTAL_OFFSET, Delaunay(xy).simplices
    )


def evaluate_slope(x, y):
    return 300 + 0.3 * x - 0.1 * y


def evaluate_earthworks(x, y):
    """Add a Gaussian mound of volume 30π and a Gaussian pit of volume 16π to the slope."""
    mound = 3 * np.exp(-((x - 12) ** 2 + (y - 12) ** 2) / 10)
    return evaluate_slope(x, y) + mound - 2 * np.exp(-((x - 29) ** 2 + (y - 29) ** 2) / 8)


def flip_faces(mesh):
    return replace(mesh, faces=mesh.faces[:, ::-1])


def test_mound_and_pit_volumes_ignore_face_orientation():
    before, after = (
        make_tin(evaluate_slope),
        make_raster_mesh(evaluate_earthworks, cell_size=0.5, nodes_per_side=81),
    )
    cut, fill = 16 * np.pi, 30 * np.pi  # the triangulation's relative error is about 0.001
    for pair in ((before, after), (flip_faces(before), after), (before, flip_faces(after))):
        assert astuple(compute_cut_and_fill(*pair)) == pytest.approx(
            (cut, fill, fill - cut, 1600), 2e-3
        )
    assert astuple(compute_cut_and_fill(after, before)) == pytest.approx(
        (fill, cut, cut - fill, 1600), 2e-3
    )


def test_intersecting_planes_with_partial_overlap_have_exact_volumes():
    # The planes overlap in 10.3 < x < 40 and 0 < y < 23, and intersect at x = 17.7.
    after = make_raster_mesh(
        lambda x, y: evaluate_slope(x, y) + 0.2 * (x - 17.7), (10.3, -12), 0.7, 51
    )
    cut, fill = 23 * 0.1 * 7.4**2, 23 * 0.1 * 22.3**2
    for before in (make_tin(evaluate_slope), make_raster_mesh(evaluate_slope)):
        expected = cut, fill, fill - cut, 29.7 * 23
        assert astuple(compute_cut_and_fill(before, after)) == pytest.approx(expected, 1e-8)


def test_holes_and_adjacent_surfaces_contribute_no_volume():
    mesh_with_hole = make_raster_mesh(
        lambda x, y: np.where((x == 9) & (y == 9), np.nan, evaluate_slope(x, y) + 1)
    )
    assert astuple(compute_cut_and_fill(make_tin(evaluate_slope), mesh_with_hole)) == pytest.approx(
        (0, 1598, 1598, 1598)
    )
    assert astuple(
        compute_cut_and_fill(mesh_with_hole, make_raster_mesh(evaluate_earthworks, (40, 0)))
    ) == (0, 0, 0, 0)


def test_identical_surfaces_have_zero_volume_in_any_face_order():
    for mesh in (
        make_tin(evaluate_earthworks),
        make_raster_mesh(evaluate_earthworks, cell_size=0.3),
    ):
        for faces in (mesh.faces, mesh.faces[::-1, ::-1]):
            assert astuple(compute_cut_and_fill(mesh, replace(mesh, faces=faces)))[:3] == (0, 0, 0)


def test_solids_walls_and_multiple_layers_have_no_volumes():
    ground = make_tin(evaluate_slope)
    two_layers = Mesh(
        np.vstack([ground.vertices, ground.vertices + [20, 0, 30]]),
        np.vstack([ground.faces, ground.faces + len(ground.vertices)]),
    )
    wall = replace(ground, vertices=ground.vertices[:, [0, 2, 1]] * [1, 0, 1])
    for other in (make_box(), make_torus(), two_layers, wall):
        assert (
            compute_cut_and_fill(ground, other) is None
            and compute_cut_and_fill(other, ground) is None
        )
