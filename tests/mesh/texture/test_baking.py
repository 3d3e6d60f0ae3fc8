"""Baked textures, sampled as a viewer does and compared with an analytic color function."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from dtmrecon import InputError, Mesh, PointCloud
from dtmrecon.mesh.texture.baking import bake_texture, validate_texture_size
from dtmrecon.mesh.texture.color_transfer import (
    blend_nearest_colors,
    transfer_cloud_colors,
    transfer_mesh_colors,
)
from dtmrecon.runtime import memory
from dtmrecon.spatial.kdtree import build_kdtree

SIZE = 256


def make_lattice(rows, columns):
    """Make points at integer x and y in the plane z = 0."""
    return np.mgrid[:rows, :columns, :1].reshape(3, -1).T.astype(float)


def make_icosphere():
    sphere = trimesh.creation.icosphere(2)
    return Mesh(np.array(sphere.vertices), np.array(sphere.faces))


def make_helicoid():
    """Make three turns of a helicoid, which have similar normals and overlap in projection."""
    steps, columns, _ = make_lattice(91, 2).T
    angles, radii = steps * np.pi / 15, 0.5 + columns / 2
    first = 2 * np.arange(90)[:, None]
    vertices = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), steps / 90])
    return Mesh(vertices, np.vstack([first + [0, 1, 3], first + [0, 3, 2]]))


def make_sphere_with_degenerate_faces():
    """Add a tiny face, a face collapsed to an edge, and a face collapsed to a point."""
    mesh, tiny_triangle = make_icosphere(), 0.9 + 1e-9 * np.eye(3)
    degenerate_faces = len(mesh.vertices) + np.array([[0, 1, 2], [3, 4, 4], [5, 5, 5]])
    extra_vertices = [[-0.9, 0.9, 0.9], [-0.9, 0.8, 0.9], [0.9, -0.9, -0.9]]
    return Mesh(
        np.vstack([mesh.vertices, tiny_triangle, extra_vertices]),
        np.vstack([mesh.faces, degenerate_faces]),
    )


def compute_position_colors(points):
    return np.rint(128 + 120 * points).astype(np.uint8)


def sample_texture(mesh, weights, reduction=1):
    """Sample a mipmap of the texture bilinearly, at barycentric `weights` in every face."""
    texture, side = mesh.texture, len(mesh.texture.image) // reduction
    image = texture.image.reshape(side, reduction, side, reduction, 3).mean(axis=(1, 3))
    coordinates = (weights @ texture.uv[texture.corners]).reshape(-1, 2).T[::-1] * side - 0.5
    channels = [ndimage.map_coordinates(c, coordinates, order=1) for c in image.transpose(2, 0, 1)]
    return np.column_stack(channels)


@pytest.mark.parametrize(
    ("make_mesh", "size", "unit", "offset"),
    [
        (make_icosphere, SIZE, 1, 5e6),
        (make_icosphere, SIZE, 1e-30, 0),
        (make_sphere_with_degenerate_faces, SIZE, 1e6, 0),
        (make_helicoid, 128, 1, 0),
    ],
)
def test_texture_matches_color_function(make_mesh, size, unit, offset):
    mesh = make_mesh()
    transformed = replace(mesh, vertices=mesh.vertices * unit + offset)
    result = bake_texture(
        transformed, size, lambda points: compute_position_colors((points - offset) / unit)
    )
    assert result.texture.image.shape == (size, size, 3)
    assert result.faces is mesh.faces
    weights = np.vstack([np.eye(3), (1 - np.eye(3)) / 2, np.full(3, 1 / 3)])
    expected = 128 + 120 * (weights @ mesh.vertices[mesh.faces]).reshape(-1, 3)
    assert_allclose(sample_texture(result, weights), expected, atol=3.5)


def test_charts_do_not_bleed_in_first_mipmap():
    mesh = bake_texture(make_icosphere(), 1024, compute_position_colors)
    expected = 128 + 120 * mesh.vertices[mesh.faces.ravel()]
    assert_allclose(sample_texture(mesh, np.eye(3), reduction=2), expected, atol=2)


def test_atlas_is_dense_and_deterministic():
    first, second = (
        bake_texture(make_icosphere(), SIZE, compute_position_colors).texture for _ in range(2)
    )
    assert_array_equal(first.image, second.image)
    assert_array_equal(first.uv, second.uv)
    corners = first.uv[first.corners]
    assert 0.45 < abs(np.linalg.det(corners[:, 1:] - corners[:, :1])).sum() / 2 < 1
    assert first.image.min() >= 8  # no background is left


def test_untexturable_input_is_rejected():
    soup = Mesh(np.random.default_rng(0).random((600, 3)), np.arange(600).reshape(-1, 3))
    with pytest.raises(InputError, match=r"200 charts do not fit.*--max-faces"):
        bake_texture(soup, 64, compute_position_colors)
    with pytest.raises(InputError, match=r"5,000 faces do not fit.*--max-faces"):
        validate_texture_size(64, 5000)
    with pytest.raises(InputError, match=r"has 3,000,000.*--max-faces"):
        validate_texture_size(4096, 3_000_000)
    with memory.use_memory_limit(400_000_000), pytest.raises(InputError, match="lower --texture"):
        bake_texture(soup, 4096, compute_position_colors)
    with pytest.raises(InputError, match="no colors"):
        transfer_cloud_colors([PointCloud(soup.vertices)], soup.vertices)


def make_gray_cloud(points, levels):
    return PointCloud(points, colors=np.repeat(levels.astype(np.uint8)[:, None], 3, axis=1))


@pytest.mark.parametrize("height", [0, 30])
def test_color_edge_in_sparse_cloud_stays_sharp(height):
    points, queries = make_lattice(20, 20), make_lattice(96, 96) / 5 + [0, 0, height]
    cloud = make_gray_cloud(points, 200 * (points[:, 0] > 9.5))
    levels, edge_offsets = transfer_cloud_colors([cloud], queries)[:, 0], queries[:, 0] - 9.5
    is_far_from_edge = abs(edge_offsets) > 1
    assert_allclose(levels[is_far_from_edge], 200 * (edge_offsets[is_far_from_edge] > 0), atol=4)
    assert (levels[abs(edge_offsets) < 0.2] % 200).all()  # and the edge itself is interpolated
    tree = build_kdtree(points)
    assert_allclose(
        blend_nearest_colors(tree, cloud.colors[tree.order], queries)[:, 0], levels, atol=1
    )


def test_subtexel_stripes_are_averaged():
    points = make_lattice(200, 200) / 10
    cloud = make_gray_cloud(
        points, 200 * (np.rint(10 * points[:, 0]) % 5 < 3)
    )  # three rows in five
    assert_allclose(
        transfer_cloud_colors([cloud], make_lattice(17, 17) * 1.03 + [1, 1, 0]), 120, atol=15
    )


@pytest.mark.parametrize("count", [300, 10_000])
def test_chunked_transfer_matches_single_chunk(count):
    random = np.random.default_rng(0)
    points = random.random((count, 3)) * [20, 20, 0.1]
    cloud, queries = (
        make_gray_cloud(points[points[:, 0].argsort()], random.random(count) * 255),
        make_lattice(30, 30),
    )
    chunk_offsets = [0, 0, 2, 100, count // 2, count]
    chunks = (cloud.select(slice(*chunk_offsets[i : i + 2])) for i in range(5))
    assert_allclose(
        transfer_cloud_colors(chunks, queries),
        transfer_cloud_colors([cloud], queries).astype(int),
        atol=1,
    )


def test_mesh_transfer_uses_closest_point():
    colors = np.array([[0, 0, 0], [200, 0, 0], [0, 100, 0]], np.uint8)
    mesh = Mesh(make_lattice(2, 2)[[0, 2, 1]] + 5e6, np.array([[0, 1, 2]]), colors=colors)
    points = np.array([[0.25, 0.5, 7], [0.5, -3, 1], [-1, 0.3, 0], [2, 2, 0], [5, -1, 0]]) + 5e6
    expected = [[50, 50, 0], [100, 0, 0], [0, 30, 0], [100, 50, 0], [200, 0, 0]]
    assert_array_equal(transfer_mesh_colors(mesh, points), expected)
