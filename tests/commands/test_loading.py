"""Loading and validation of the inputs of a command."""

import numpy as np
import pytest
import trimesh
from support.solids import make_torus, sample_unit_sphere

import dtmrecon
from dtmrecon import InputError, Mesh, PointCloud, Run
from dtmrecon.commands.steps.loading import load_cloud

POINTS = sample_unit_sphere(50)


def test_non_finite_points_are_dropped_with_their_weights():
    run = Run()
    cloud = load_cloud([[0, 0, 0], [np.nan, 0, 0], [1, 1, 1]], run, weights=[1, 2, 3])
    assert cloud.weights.tolist() == [1, 3]
    assert (run.facts["loaded"], run.facts["not_finite"]) == (2, 1)


def test_multiple_inputs_are_concatenated_with_attributes():
    red_cloud = PointCloud(POINTS, normals=POINTS, colors=np.tile(np.uint8([255, 0, 0]), (50, 1)))
    cloud = load_cloud([red_cloud, POINTS + 5], Run())
    np.testing.assert_array_equal(cloud.points, np.vstack([POINTS, POINTS + 5]))
    np.testing.assert_array_equal(cloud.colors[:50], red_cloud.colors)
    assert cloud.colors.shape == (100, 3) and cloud.colors.dtype == np.uint8
    np.testing.assert_array_equal(cloud.normals, np.vstack([POINTS, 0 * POINTS]))


@pytest.mark.parametrize(("box", "axis_count"), [((0, 0, 0, 1, 1, 1), 3), ((0, 0, 1, 1), 2)])
def test_crop_keeps_points_inside_box(box, axis_count):
    cloud = load_cloud(POINTS, Run(dtmrecon.resolve_config(crop=box)))
    np.testing.assert_array_equal(cloud.points, POINTS[(POINTS[:, :axis_count] > 0).all(axis=1)])


def test_trimesh_input_gives_same_samples_as_mesh():
    external_mesh = trimesh.Trimesh(make_torus().vertices, make_torus().faces, process=False)
    expected = dtmrecon.sample(make_torus(), count=99)
    np.testing.assert_array_equal(dtmrecon.sample(external_mesh, count=99).points, expected.points)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (POINTS[:, :2], {}, r"shape \(n, 3\)"),
        (POINTS.ravel(), {}, "shape"),
        (np.empty((0, 3)), {}, "no points"),
        ([[1, 2, 3], [4]], {}, "array of points"),
        ([[1, 2, 3], [4]], {"weights": [1, 2]}, "array of points"),
        (None, {}, "shape"),
        (Mesh(POINTS, np.array([[0, 1, 50]])), {}, "0 to 49"),
        (POINTS, {"weights": np.ones(3)}, r"shape \(50,\)"),
        (POINTS, {"weights": "mass"}, "no property 'mass'"),
        (POINTS, {"columns": "1,2,3"}, "index the array"),
        (POINTS, {"crop": (5, 5, 6, 6)}, "the cloud spans"),
        (POINTS, {"k": 51}, "only 50 points"),
    ],
)
def test_invalid_python_input_is_rejected(source, options, message):
    with pytest.raises(InputError, match=message):
        dtmrecon.reconstruct(source, surface="offset", **options)


@pytest.mark.parametrize("surface", ["auto", "offset"])
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (-np.ones(50), "0 or more"),
        (np.zeros(50), "not all 0"),
        (np.ones(49), "shape"),
        (["a"] * 50, "numbers"),
    ],
)
def test_invalid_weight_array_is_rejected(surface, weights, message):
    with pytest.raises(InputError, match=message):
        dtmrecon.reconstruct(POINTS, weights=weights, surface=surface)


@pytest.mark.parametrize("scale", [9e99, 1e-80])
@pytest.mark.parametrize("command", [dtmrecon.reconstruct, dtmrecon.field, dtmrecon.topology])
def test_unsupported_extent_is_rejected(command, scale):
    with pytest.raises(InputError, match="scale it"):
        command(scale * sample_unit_sphere(500))


@pytest.mark.parametrize("scale", [1e59, 1e-59])
def test_extreme_supported_extent_gives_same_face_count(scale):
    unscaled, scaled = (
        dtmrecon.reconstruct(factor * sample_unit_sphere(500)) for factor in (1, scale)
    )
    assert len(scaled.faces) == len(unscaled.faces)


def test_streamed_inputs_have_colors_if_any_input_does(tmp_path):
    points, paths = sample_unit_sphere(3000), [tmp_path / "a.ply", tmp_path / "b.ply"]
    dtmrecon.write_points(points, paths[0])
    dtmrecon.write_points(PointCloud(points + 5, colors=np.full((3000, 3), 9, np.uint8)), paths[1])
    assert np.unique(dtmrecon.reconstruct(paths, tile_points=4000).colors).tolist() == [9, 180]
