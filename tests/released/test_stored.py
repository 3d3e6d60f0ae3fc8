"""Files of earlier releases still load completely. Each directory was written by its release.

`field.npz` is its field of the points 0, 1 and 2 on the x axis, with m0 = 0.5. `defaults.yaml` is
what its `dtmrecon config` printed, and the other files are its recipes.
"""

from pathlib import Path

import numpy as np
import pytest
import yaml

import dtmrecon

RELEASES_DIRECTORY = Path(__file__).parent


def mark_each_file(pattern):
    paths = sorted(RELEASES_DIRECTORY.glob(pattern))
    assert paths
    return pytest.mark.parametrize(
        "path", paths, ids=lambda path: f"{path.parent.name}/{path.name}"
    )


@mark_each_file("*/field.npz")
def test_stored_field_keeps_its_values_and_can_be_contoured(path):
    field = dtmrecon.read_field(path)
    assert (field.m0, field.count, field.eta, field.q) == (0.5, 3, 0.9, 2)
    nodes = field.grid.get_positions(np.arange(field.grid.size))
    squared = np.sort(((nodes[:, None] - np.outer([0, 1, 2], [1, 0, 0])) ** 2).sum(axis=2), axis=1)
    np.testing.assert_allclose(field.values.ravel() ** 2, squared[:, :2] @ [2 / 3, 1 / 3])
    assert dtmrecon.info(dtmrecon.contour(path))["closed"]


@mark_each_file("*/*.yaml")
def test_stored_configuration_keeps_every_value(path):
    config = dtmrecon.resolve_config(path).model_dump(mode="json")
    for stage, keys in yaml.safe_load(path.read_text()).items():
        assert {key: config[stage][key] for key in keys} == keys
