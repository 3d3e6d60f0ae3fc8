"""Detection of airborne surveys."""

import numpy as np
from support.solids import make_box

from dtmrecon import sample
from dtmrecon.pointcloud.airborne import is_airborne_survey


def is_airborne(points, is_survey=False, meters_per_unit=1.0):
    return is_airborne_survey(points, meters_per_unit=meters_per_unit, is_survey=is_survey)


def test_terrain_is_detected_by_roughness_coordinates_or_format():
    x, y, variates = np.random.default_rng(0).random((3, 5000))
    ground = np.column_stack([200 * x, 150 * y, 10 * np.sin(4 * x + y)])
    forest = ground + np.outer(np.maximum(60 * variates - 40, 0), [0, 0, 1])
    assert is_airborne(forest) and is_airborne(ground + [5e5, 5e6, 0]) and is_airborne(ground, True)
    assert not is_airborne(ground)  # it may be a small object in millimeters
    assert not is_airborne(forest / 20, True) and not is_airborne(
        forest, True, meters_per_unit=0.001
    )


def test_hall_terrestrial_scan_and_line_are_not_airborne():
    assert not is_airborne(sample(make_box(90, 80, 20), count=5000).points, True)
    azimuths, log_ranges = np.random.default_rng(0).random((2, 5000)) * [[2 * np.pi], [4]]
    assert not is_airborne(
        np.exp(log_ranges)[:, None] * np.c_[np.cos(azimuths), np.sin(azimuths), 0 * azimuths], True
    )
    assert not is_airborne(np.outer(log_ranges, [100, 0, 0]), True)
