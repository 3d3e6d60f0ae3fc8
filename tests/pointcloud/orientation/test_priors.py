"""Validation of stored normals, and the other orientation priors."""

import numpy as np
import pytest
from numpy.random import default_rng
from scenes import simulate_scene_scan
from scipy.spatial.transform import Rotation
from support.solids import make_box, make_torus, sample_unit_sphere, sample_unit_square

from dtmrecon import PointCloud, sample
from dtmrecon.pointcloud.orientation.priors import are_normals_consistent, find_orientation_priors
from dtmrecon.pointcloud.sensors.locator import LocatedSensor

SHAPES = {"box": make_box(), "plate": make_box(1, 1, 0.01), "torus": make_torus()}


def sample_rotated_shape(name):
    cloud, rotation = sample(SHAPES[name], count=20_000), Rotation.from_rotvec([0.3, 0.5, 0.2])
    return rotation.apply(cloud.points), rotation.apply(cloud.normals)


@pytest.mark.parametrize("name", SHAPES)
def test_oriented_normals_are_consistent_even_if_noisy_or_inward(name):
    points, normals = sample_rotated_shape(name)
    assert are_normals_consistent(points, normals) and are_normals_consistent(points, -3 * normals)
    assert are_normals_consistent(points, normals + default_rng(0).normal(0, 0.1, normals.shape))


@pytest.mark.parametrize("name", ["box", "torus"])
@pytest.mark.parametrize("defect", ["unoriented", "upward", "to a point", "random", "missing"])
def test_unoriented_or_invalid_normals_are_inconsistent(name, defect):
    points, normals = sample_rotated_shape(name)
    reference_directions = {
        "unoriented": default_rng(0).normal(size=points.shape),
        "upward": [0, 0, 1],
        "to a point": [5, 0, 0] - points,
        "missing": np.nan,
    }
    if defect == "random":
        normals = sample_unit_sphere(len(points))
    else:
        normals = normals * np.sign(
            (normals * reference_directions[defect]).sum(axis=1, keepdims=True)
        )
    assert not are_normals_consistent(points, normals)


def test_view_from_above_requires_wide_single_layer_survey():
    def is_top_view(points, is_survey=True):
        return find_orientation_priors(
            PointCloud(points), [], is_survey=is_survey
        ).is_seen_from_above

    terrain = sample_unit_square(10_000, noise=0.001)
    assert is_top_view(terrain) and not is_top_view(terrain, is_survey=False)
    assert not is_top_view(terrain[:, ::-1].copy())
    assert not is_top_view(sample(make_box(9, 8, 2), count=10_000).points)


def test_occluded_given_viewpoint_is_used_only_for_orientation():
    def find_orientation_viewpoints(points, viewpoint):
        cloud = PointCloud(points, viewpoints=np.broadcast_to(viewpoint, points.shape))
        return find_orientation_priors(
            cloud, [LocatedSensor(viewpoint, "given")], is_survey=False
        ).orientation_viewpoints.tolist()

    scan = simulate_scene_scan("room, one tripod")
    assert find_orientation_viewpoints(scan.points, scan.viewpoints[0]) == []
    assert find_orientation_viewpoints(sample_unit_sphere(10_000), np.array([0.0, 0, 4])) == [
        [0, 0, 4]
    ]
