"""The default surface through the data, compared with shapes that are known exactly."""

import numpy as np
import pytest
from numpy.random import default_rng
from scipy.spatial import KDTree
from support.solids import (
    UTM_OFFSET,
    assert_valid_mesh,
    concatenate_meshes,
    corrupt_points,
    make_box,
    make_square,
    make_torus,
    sample_mesh_points,
    sample_unit_sphere,
    transform_mesh,
)

import dtmrecon
from dtmrecon import NoSurfaceError, PointCloud, reconstruct
from dtmrecon.mesh.one_ring import compute_fold_cosines
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.statistics import compute_mesh_statistics

UNIT_BALL_VOLUME = 4 / 3 * np.pi


def count_edge_face_intersections(mesh):
    """Count the edges that cross a nearby triangle with which their own face shares no vertex."""
    corners = mesh.vertices[mesh.faces]
    centers = corners.mean(axis=1)
    neighbor_indices = KDTree(centers).query(centers, 24)[1]
    first, second = np.repeat(np.arange(len(neighbor_indices)), 24), neighbor_indices.ravel()
    are_disjoint = (mesh.faces[first, :, None] != mesh.faces[second, None]).all(axis=(1, 2))
    (a, b, c), edges = (
        corners[first[are_disjoint]].transpose(1, 0, 2),
        corners[second[are_disjoint]],
    )

    def compute_orientation_sign(p, q, r, s):
        return np.sign(np.einsum("nx,nx->n", np.cross(q - p, r - p), s - p).round(18))

    count = 0
    for p, q in zip(edges.transpose(1, 0, 2), np.roll(edges, 1, 1).transpose(1, 0, 2), strict=True):
        is_inside = (
            np.abs(
                compute_orientation_sign(p, q, a, b)
                + compute_orientation_sign(p, q, b, c)
                + compute_orientation_sign(p, q, c, a)
            )
            == 3
        )
        count += np.count_nonzero(
            is_inside
            & (compute_orientation_sign(a, b, c, p) * compute_orientation_sign(a, b, c, q) < 0)
        )
    return count


def compute_sphere_errors(mesh):
    return np.abs(np.linalg.norm(mesh.vertices, axis=1) - 1)


def compute_hill_height(x, y):
    return 0.1 * np.sin(4 * x) * np.cos(3 * y)


def sample_scan_rows(row_count, column_count):
    x, y = np.mgrid[0 : 1 : row_count * 1j, 0 : 1 : column_count * 1j].reshape(2, -1)
    return np.column_stack([x, y, compute_hill_height(x, y)])


def sample_tube(count, height):
    angles, heights = default_rng(0).uniform(0, [2 * np.pi, height], (count, 2)).T
    return np.column_stack([np.cos(angles), np.sin(angles), heights])


def sample_clusters(cluster_count, cluster_size, deviation):
    centers = default_rng(0).uniform(-1.3, 1.3, (cluster_count, 1, 3))
    return (
        centers + default_rng(1).normal(0, deviation, (cluster_count, cluster_size, 3))
    ).reshape(-1, 3)


@pytest.mark.parametrize(
    ("count", "outlier_fraction", "noise"),
    [(1000, 0.5, 0.01), (10_000, 0.1, 0.01), (40_000, 0.9, 0.004), (50_000, 0.2, 0.05)],
)
def test_corrupted_sphere_error_is_far_below_noise(count, outlier_fraction, noise):
    mesh = reconstruct(
        corrupt_points(sample_unit_sphere(count), outlier_fraction=outlier_fraction, noise=noise)
    )
    assert assert_valid_mesh(mesh, closed_count=1).volume == pytest.approx(
        UNIT_BALL_VOLUME, rel=0.01
    )
    assert compute_sphere_errors(mesh).mean() < 0.3 * noise


@pytest.mark.parametrize("noise", [0, 0.004])
def test_edges_stay_sharp(noise):
    mesh = reconstruct(
        corrupt_points(sample_mesh_points(make_box(), 20_000), outlier_fraction=0.2, noise=noise)
    )
    assert_valid_mesh(mesh, closed_count=1)
    assert find_closest_faces(make_box(), mesh.vertices)[0].mean() < 0.0006
    along_edge = np.linspace([0.5, 0.5, -0.4], [0.5, 0.5, 0.4], 50)
    assert find_closest_faces(mesh, along_edge)[0].mean() < 0.3 * (6 / 20_000) ** 0.5


@pytest.mark.parametrize("shape", [make_box(1, 1, 0.06), make_box(), make_torus(96, 24, 0.06)])
def test_closed_meshes_have_no_self_intersections(shape):
    assert (
        count_edge_face_intersections(
            concatenate_meshes(shape, transform_mesh(shape, [0.013, 0.029, 0.007]))
        )
        > 0
    )
    mesh = reconstruct(
        corrupt_points(sample_mesh_points(shape, 6000), outlier_fraction=0.3, noise=0.003)
    )
    assert compute_mesh_statistics(mesh).closed and count_edge_face_intersections(mesh) == 0


def test_foliage_on_open_ground_has_no_folds():
    bush = default_rng(0).normal([0.5, 0.5, 0.06], 0.04, (3000, 3))
    ground = sample_mesh_points(make_square(), 10_000)
    mesh = reconstruct(np.vstack([ground[np.abs(ground - 0.5)[:, :2].max(axis=1) > 0.1], bush]))
    assert mesh.vertices[:, 2].max() > 0.1 and compute_mesh_statistics(mesh).manifold
    assert compute_fold_cosines(mesh.vertices, mesh.faces).min() >= 0


def test_k_beyond_memory_limit_is_rejected_with_suggestion():
    with pytest.raises(dtmrecon.InputError, match="lower it to 375"):
        reconstruct(sample_unit_sphere(20_000), k=5000, max_memory="350MB")


def test_planar_cloud_at_negative_zero_gives_open_surface():
    """With 1301 points, the lower quantile of z is 0.0 and the upper one is -0.0."""
    assert_valid_mesh(
        reconstruct(default_rng(0).random((1301, 3)) * [1, 1, -0.0]), closed_count=0, open_count=1
    )


def test_lattice_cube_has_correct_volume():
    nodes = np.mgrid[:31, :31, :31].reshape(3, -1).T
    mesh = reconstruct(nodes[(nodes % 30 == 0).any(axis=1)])
    assert assert_valid_mesh(mesh, closed_count=1).volume == pytest.approx(30**3, rel=0.002)


@pytest.mark.parametrize("seed", [4, 5])
def test_accidentally_planar_scan_row_causes_no_spike(seed):
    x, y, z = reconstruct(
        corrupt_points(sample_scan_rows(40, 400), noise=5e-4, seed=seed)
    ).vertices.T
    assert np.abs(z - compute_hill_height(x, y)).max() < 2 * 5e-4


@pytest.mark.parametrize(
    ("row_count", "column_count", "noise"), [(40, 400, 5e-4), (30, 900, 0), (80, 80, 0)]
)
def test_scan_rows_give_one_upward_open_surface(row_count, column_count, noise):
    mesh = reconstruct(corrupt_points(sample_scan_rows(row_count, column_count), noise=noise))
    assert assert_valid_mesh(mesh, closed_count=0, open_count=1).boundary_loops == 1
    x, y, z = mesh.vertices.T
    assert np.abs(z - compute_hill_height(x, y)).mean() < 5e-4 and (mesh.normals[:, 2] > 0.8).all()


def test_only_consistent_input_normals_set_orientation():
    points = sample_scan_rows(50, 50)
    from_downward_normals = reconstruct(
        PointCloud(points, normals=np.tile([0.0, 0, -1], (len(points), 1)))
    )
    from_random_normals = reconstruct(PointCloud(points, normals=sample_unit_sphere(len(points))))
    assert (from_downward_normals.normals[:, 2] < 0).all() and (
        from_random_normals.normals[:, 2] > 0
    ).all()


@pytest.mark.parametrize("height", [0.6, 3])
def test_open_tube_stays_open_and_faces_outward(height):
    mesh = reconstruct(
        corrupt_points(sample_tube(10_000, height), outlier_fraction=0.2, noise=0.005)
    )
    statistics = assert_valid_mesh(mesh, closed_count=0, open_count=1)
    assert statistics.boundary_loops == 2
    assert statistics.area == pytest.approx(2 * np.pi * height, rel=0.07)
    assert (np.einsum("vx,vx->v", mesh.normals[:, :2], mesh.vertices[:, :2]) > 0.9).all()


def test_unscanned_base_gets_flat_cap():
    points = sample_unit_sphere(20_000)
    dome = corrupt_points(points[points[:, 2] > 0], outlier_fraction=0.2, noise=0.003)
    assert_valid_mesh(reconstruct(dome), closed_count=0, open_count=1)
    capped = reconstruct(dome, surface="closed")
    assert assert_valid_mesh(capped, closed_count=1).volume == pytest.approx(
        UNIT_BALL_VOLUME / 2, rel=0.04
    )
    assert capped.vertices[:, 2].min() > -0.08


def test_small_ends_of_long_tube_get_flat_caps():
    mesh = reconstruct(corrupt_points(sample_tube(40_000, 20), noise=0.005))
    assert assert_valid_mesh(mesh, closed_count=1).volume == pytest.approx(20 * np.pi, rel=0.015)


def test_small_hole_fill_follows_curvature_unless_surface_is_open():
    points = sample_unit_sphere(20_000)
    points = corrupt_points(points[points[:, 2] < 0.98], outlier_fraction=0.1, noise=0.002)
    filled = reconstruct(points)
    assert_valid_mesh(filled, closed_count=1)
    assert compute_sphere_errors(filled).max() < 0.008  # a planar patch would have an error of 0.02
    unfilled = reconstruct(points, surface="open")
    assert assert_valid_mesh(unfilled, closed_count=0, open_count=1).boundary_loops == 1


def test_nested_shells_face_away_from_solid():
    shells = [radius * sample_unit_sphere(round(15_000 * radius**2), 1) for radius in (1, 0.7, 0.3)]
    mesh = reconstruct(corrupt_points(np.vstack(shells), outlier_fraction=0.3, noise=0.003))
    assert assert_valid_mesh(mesh, closed_count=3).volume == pytest.approx(
        UNIT_BALL_VOLUME * (1 - 0.7**3 + 0.3**3), rel=0.005
    )


def test_sphere_above_open_ground_is_closed():
    ground = sample_mesh_points(make_square(5), 15_000) - [2.5, 2.5, 1.4]
    points = corrupt_points(np.vstack([sample_unit_sphere(8000), ground]), outlier_fraction=0.1)
    assert_valid_mesh(reconstruct(points), closed_count=1, open_count=1)


def test_small_separate_component_is_preserved():
    small_sphere = 0.07 * sample_unit_sphere(150) + [1.3, 0, 0]
    points = corrupt_points(
        np.vstack([sample_unit_sphere(30_000), small_sphere]), outlier_fraction=0.3, noise=0.002
    )
    assert_valid_mesh(reconstruct(points), closed_count=2)


@pytest.mark.parametrize(
    ("shape", "genus"), [(make_box(1, 1, 0.03), 0), (make_torus(96, 24, 0.03), 1)]
)
def test_thin_solids_keep_genus_and_volume(shape, genus):
    mesh = reconstruct(
        corrupt_points(sample_mesh_points(shape, 20_000), outlier_fraction=0.2, noise=0.001)
    )
    volume = assert_valid_mesh(mesh, closed_count=1, genus=genus).volume
    assert volume == pytest.approx(compute_mesh_statistics(shape).volume, rel=0.03)


def test_plate_under_three_spacings_thick_keeps_volume_among_outliers():
    plate = corrupt_points(
        sample_mesh_points(make_box(1, 1, 0.05), 6000), outlier_fraction=0.3, noise=0.0005
    )
    assert assert_valid_mesh(reconstruct(plate), closed_count=1).volume == pytest.approx(
        0.05, rel=0.03
    )


def test_thin_rod_on_solid_is_preserved():
    rod = sample_tube(700, 1.0) * [0.035, 0.035, 1] + [0, 0, 1]
    points = np.vstack([sample_unit_sphere(40_000), rod])
    mesh = reconstruct(corrupt_points(points, outlier_fraction=0.1, noise=0.005))
    assert mesh.vertices[:, 2].max() > 1.9


def test_zero_thickness_fin_on_solid_is_preserved():
    fin = sample_mesh_points(make_square(), 3000)[:, [0, 2, 1]] * [1, 0, 0.9] + [1, 0, -0.45]
    mesh = reconstruct(corrupt_points(np.vstack([sample_unit_sphere(40_000), fin]), noise=0.002))
    assert compute_mesh_statistics(mesh).closed
    assert np.quantile(find_closest_faces(mesh, fin)[0], 0.95) < 0.02


def test_hundredfold_density_variation_gives_accurate_sphere():
    points = sample_unit_sphere(100_000)
    points = points[default_rng(1).random(len(points)) < 100 ** -(points[:, 0] / 2 + 0.5)]
    mesh = reconstruct(corrupt_points(points, outlier_fraction=0.1, noise=0.002))
    assert_valid_mesh(mesh, closed_count=1)
    assert compute_sphere_errors(mesh).max() < 0.02


@pytest.mark.parametrize(
    "outlier_points",
    [sample_clusters(30, 60, 0.02), sample_clusters(5, 4000, 0.05), 1e4 * np.eye(3)],
)
def test_clustered_and_distant_outliers_are_ignored(outlier_points):
    points = corrupt_points(sample_unit_sphere(20_000), outlier_fraction=0.1, noise=0.003)
    mesh = reconstruct(np.vstack([points, outlier_points]))
    assert_valid_mesh(mesh, closed_count=1)
    assert compute_sphere_errors(mesh).max() < 0.02


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e12, 0), (1, UTM_OFFSET)])
def test_mesh_is_invariant_to_scale_and_translation(scale, shift):
    points = corrupt_points(sample_unit_sphere(3000), outlier_fraction=0.2, noise=0.005)
    reference, transformed = reconstruct(points), reconstruct(scale * points + shift)
    np.testing.assert_allclose(
        (transformed.vertices - shift) / scale, reference.vertices, atol=1e-6
    )


def test_mesh_is_invariant_to_duplicate_points():
    points = sample_unit_sphere(3000) + 5
    distinct = reconstruct(np.vstack([points, np.zeros(3)]))
    duplicated = reconstruct(np.vstack([points, np.zeros((9000, 3)), points]))
    np.testing.assert_array_equal(duplicated.vertices, distinct.vertices)


def test_mesh_is_independent_of_worker_count():
    points = corrupt_points(
        sample_mesh_points(make_torus(), 30_000), outlier_fraction=0.3, noise=0.005
    )
    serial, parallel = (reconstruct(points, workers=workers) for workers in (1, 3))
    assert serial.vertices.tobytes() == parallel.vertices.tobytes()
    assert serial.faces.tobytes() == parallel.faces.tobytes()


def test_colors_come_only_from_inliers():
    points = corrupt_points(sample_unit_sphere(4000), outlier_fraction=0.5)
    colors = np.where(np.arange(len(points))[:, None] < 4000, [0, 200, 0], [255, 0, 0])
    mesh = reconstruct(PointCloud(points, colors=colors.astype(np.uint8)))
    assert mesh.colors[:, 0].mean() < 10 and (mesh.colors[:, 0] == 0).mean() > 0.8


def test_zero_weight_points_are_ignored():
    points = np.vstack([sample_unit_sphere(3000), 2 * sample_unit_sphere(9000)])
    mesh = reconstruct(points, weights=(np.arange(len(points)) < 3000) * 1.0)
    assert compute_sphere_errors(mesh).max() < 0.01


def test_resolution_voxel_size_and_noise_can_be_overridden():
    points = corrupt_points(sample_unit_sphere(5000), noise=0.01)
    assert len(reconstruct(points, resolution=12).faces) < 1500
    assert len(reconstruct(points, voxel_size=0.02).faces) > 30_000
    rough, smooth = (reconstruct(points, set={"surface.noise": noise}) for noise in (0, 0.01))
    assert compute_sphere_errors(rough).mean() > 2 * compute_sphere_errors(smooth).mean()
    with pytest.raises(dtmrecon.InputError, match="raise --voxel-size"):
        reconstruct(points, voxel_size=1e-6)


def test_clean_keeps_noise_free_points():
    assert len(dtmrecon.clean(sample_mesh_points(make_box(), 20_000))) > 0.998 * 20_000


@pytest.mark.parametrize(
    "points",
    [
        default_rng(0).random((20_000, 3)),
        default_rng(0).random((200, 3)),
        default_rng(0).normal(size=(20_000, 3)),
        np.mgrid[:20, :20, :20].reshape(3, -1).T,
        np.outer(default_rng(0).random(3000), [1, 2, 3]),
        corrupt_points(np.outer(default_rng(0).random(3000), [1, 2, 3]), noise=0.005),
        sample_tube(3000, 0),
        sample_clusters(40, 300, 0.03),
        sample_unit_sphere(5),
        np.ones((500, 3)),
    ],
)
def test_cloud_without_surface_is_rejected(points):
    with pytest.raises(NoSurfaceError, match="surface"):
        reconstruct(points)


@pytest.mark.filterwarnings("error")
def test_no_data_sentinel_point_causes_no_warning():
    points = np.vstack(
        [corrupt_points(sample_unit_sphere(3000), outlier_fraction=0.2), [[1e30, 0, -1e30]]]
    )
    assert np.abs(reconstruct(points).vertices).max() < 1.01
