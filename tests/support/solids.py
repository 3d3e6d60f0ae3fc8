"""Small meshes, clouds and samples with known geometry and topology, and mesh assertions."""

import numpy as np

from dtmrecon import Mesh, PointCloud, sample
from dtmrecon.mesh.one_ring import compute_fold_cosines
from dtmrecon.mesh.queries.intersections import find_self_intersections
from dtmrecon.mesh.statistics import compute_mesh_statistics
from dtmrecon.pointcloud.corruption import add_noise, add_outliers
from dtmrecon.pointcloud.quantization import WeightedPoints
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.spatial.connected_components import label_components
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbor_graph import NeighborGraph

# Georeferenced coordinates, large enough to expose a loss of precision.
UTM_OFFSET = np.array([500_000.0, 5_400_000.0, 300.0])


def make_grid_mesh(vertices, *, wrap_rows=False, wrap_columns=False):
    """Triangulate `vertices`, shape (row_count, column_count, 3), optionally as a periodic grid."""
    indices = np.arange(vertices[..., 0].size).reshape(vertices.shape[:2])
    indices = np.pad(indices, [(0, int(wrap_rows)), (0, int(wrap_columns))], mode="wrap")
    a, b, c, d = indices[:-1, :-1], indices[1:, :-1], indices[1:, 1:], indices[:-1, 1:]
    return Mesh(vertices.reshape(-1, 3), np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3))


def make_square(side=1.0, nodes_per_side=2):
    """Make the square [0, side]² in the plane z = 0, with normals along +z."""
    x, y = np.mgrid[0 : side : nodes_per_side * 1j, 0 : side : nodes_per_side * 1j]
    return make_grid_mesh(np.stack([x, y, 0 * x], axis=-1))


def make_torus(row_count=48, column_count=24, minor_radius=0.4):
    """Make a torus of major radius 1 around the z axis. Each row is a cross-section of the tube."""
    u, v = 2 * np.pi * np.mgrid[:row_count, :column_count] / [[[row_count]], [[column_count]]]
    radius = 1 + minor_radius * np.cos(v)
    vertices = np.stack([radius * np.cos(u), radius * np.sin(u), minor_radius * np.sin(v)], axis=-1)
    return make_grid_mesh(vertices, wrap_rows=True, wrap_columns=True)


def make_tetrahedron():
    """Make the tetrahedron of the origin and the three unit vectors."""
    faces = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])
    return Mesh(np.vstack([np.zeros(3), np.eye(3)]), faces)


def make_box(x=1.0, y=1.0, z=1.0):
    """Make a box with these side lengths, centered on the origin."""
    corners = np.array([[i, j, k] for i in (-x, x) for j in (-y, y) for k in (-z, z)]) / 2
    quads = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
    return Mesh(corners, np.array(quads)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3))


def transform_mesh(mesh, shift=0.0, scale=1.0):
    """Scale the vertices about the origin, and then shift them."""
    return Mesh(scale * mesh.vertices + shift, mesh.faces, mesh.normals, mesh.colors)


def concatenate_meshes(*meshes):
    """Combine meshes without welding them. Vertex attributes are dropped."""
    offsets = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes])
    faces = [mesh.faces + offset for mesh, offset in zip(meshes, offsets, strict=False)]
    return Mesh(np.vstack([mesh.vertices for mesh in meshes]), np.vstack(faces))


def sample_unit_sphere(count, seed=0):
    points = np.random.default_rng(seed).normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def sample_unit_square(count, noise=0.0, seed=0):
    """Sample [0, 1]² at z = 0, with Gaussian noise of standard deviation `noise` along z."""
    rng = np.random.default_rng(seed)
    return np.column_stack([rng.random((count, 2)), rng.normal(0, noise, count)])


def sample_mesh_points(mesh, count, seed=0):
    return sample(mesh, count=count, seed=seed).points


def corrupt_points(points, *, outlier_fraction=0.0, noise=0.0, seed=0):
    """Add Gaussian noise, and then uniform outliers in the bounding box enlarged by 20%."""
    noisy_cloud = add_noise(PointCloud(np.asarray(points, float)), noise, seed=seed)
    return add_outliers(noisy_cloud, outlier_fraction, margin=0.1, seed=seed).points


def make_uniform_measure(points):
    """Make `WeightedPoints` of unit mass, each identified by its index in `points`."""
    tree = build_kdtree(points)
    return WeightedPoints(tree, np.ones(len(points)), tree.order, tree.order)


def make_exact_samples(points, normals, standard_error=1e-4):
    """Return `OrientedSamples` at exactly these points, in k-d tree order, and the tree."""
    tree = build_kdtree(points)
    graph, normals, ones = NeighborGraph(tree), normals[tree.order], np.ones(len(points))
    samples = OrientedSamples(
        ids=tree.order,
        points=tree.points,
        normals=normals,
        spacings=graph.spacings,
        areas=graph.estimate_areas(normals),
        curvatures=graph.estimate_curvatures(tree.points, normals)[1],
        is_one_sided=graph.compute_aligned_fractions(normals) == 1,
        noise=4 * standard_error * ones,
        standard_errors=standard_error * ones,
        weights=ones,
        neighbor_counts=24 * ones,
        component_labels=label_components(graph.neighbor_indices, len(points)),
        viewpoints=np.empty((len(points), 0)),
        colors=np.empty((len(points), 0), np.uint8),
    )
    return samples, tree


def count_self_intersections(mesh):
    """Count the faces that intersect another face."""
    return int(find_self_intersections(mesh.vertices, mesh.faces).sum())


def assert_valid_mesh(mesh, *, closed_count, open_count=0, genus=0):
    """Assert the component counts, the genus and the invariants of every reconstructed mesh.

    Returns the mesh's statistics.
    """
    statistics = compute_mesh_statistics(mesh)
    assert statistics.closed_parts == closed_count
    assert statistics.parts == closed_count + open_count
    assert statistics.genus == genus
    assert statistics.manifold and statistics.oriented
    assert not statistics.empty_faces
    assert not count_self_intersections(mesh)
    assert compute_fold_cosines(mesh.vertices, mesh.faces).min() > 0
    np.testing.assert_allclose(np.linalg.norm(mesh.normals, axis=1), 1)
    return statistics
