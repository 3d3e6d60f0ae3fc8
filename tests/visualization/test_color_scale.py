"""The range of the deviation color scale."""

import numpy as np
import pytest

from dtmrecon.visualization.color_scale import estimate_color_limit


@pytest.mark.parametrize("outlier_count", [0, 1000, 40_000])
def test_color_limit_ignores_outliers(outlier_count):
    rng = np.random.default_rng(0)
    values = np.append(rng.normal(0, 0.01, 10_000), rng.uniform(-50, 50, outlier_count))
    assert estimate_color_limit(values, 1e-6) == pytest.approx(0.03)
