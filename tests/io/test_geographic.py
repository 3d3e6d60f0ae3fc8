"""Detection of longitude and latitude from the shape of a cloud that has no CRS."""

import numpy as np
import pytest

from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.io import reject_geographic_coordinates

METERS_PER_DEGREE = 111_000
U, V, W = np.random.default_rng(0).random((3, 3000))
HILLS = np.column_stack([U, V, (np.sin(5 * U) * np.cos(4 * V) + 1) / 2])
FOREST = np.column_stack([U, V, W])
TUBE = np.column_stack([np.cos(7 * U), np.sin(7 * U), W])


@pytest.mark.parametrize("location", [(8.5, 47.4), (-122.3, 37.8), (-33.9, 151.2), (-0.1, 51.5)])
@pytest.mark.parametrize(
    ("shape", "width", "height"),
    [(HILLS, 50_000, 2000), (HILLS, 2000, 3), (FOREST, 300, 30), (TUBE, 10, 40)],
)
def test_degrees_with_heights_in_meters_are_rejected(location, shape, width, height):
    width_in_degrees = width / METERS_PER_DEGREE
    points = shape * [width_in_degrees, width_in_degrees, height] + [*location, 400]
    with pytest.raises(InputError, match=r"site.las: .*longitude and latitude.*UTM"):
        reject_geographic_coordinates(
            PointCloud(np.vstack([points, np.zeros((600, 3))])), "site.las"
        )


@pytest.mark.parametrize("offset", [(0, 0, 0), (8.5, 47.4, 400), (512_000, 5_403_000, 300)])
@pytest.mark.parametrize("scale", [1e-4, 1, 1000])
@pytest.mark.parametrize(
    "shape",
    [
        HILLS,
        HILLS * [1, 1, 10],
        FOREST * [1, 1, 0],
        FOREST * [1, 0, 100],
        FOREST * [0.01, 0.01, 3],
        TUBE * [0.01, 0.01, 3],
        TUBE * [0.01, 0.01, 3] + np.outer(W, [0.05, 0.05, 0]),
        HILLS[:1],
        HILLS[:, :2],
    ],
)
def test_cartesian_shapes_pass_at_any_scale_and_offset(shape, scale, offset):
    assert (
        reject_geographic_coordinates(PointCloud(shape * scale + offset[: shape.shape[1]]), "a")
        is None
    )
