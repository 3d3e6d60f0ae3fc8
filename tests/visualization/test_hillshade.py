"""Orientation and lighting of the shaded relief."""

import numpy as np
import pytest
from pyproj import CRS

from dtmrecon import Grid, HeightField
from dtmrecon.visualization.hillshade import render_hillshade

# Horizontal coordinates in meters, and heights in US survey feet.
MIXED_UNIT_CRS = CRS("EPSG:26910+6360")
METERS_PER_FOOT = 1200 / 3937


def render_intensities(heights, crs=None):
    """Render a hillshade, and return its gray levels without the caption and the margins."""
    field = HeightField(Grid((500_000, 4_000_000), 2, heights.shape), heights, crs)
    pixels = np.asarray(render_hillshade(field, max_side_pixels=100), float)[38:]
    rows, columns = np.nonzero((pixels != pixels[-1, 0]).any(axis=2))
    return pixels[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1].mean(axis=2)


@pytest.mark.parametrize("resolution", [20, 300])
def test_cone_is_lit_from_northwest_with_north_up(resolution):
    x, y = np.indices((resolution, resolution)) - resolution / 2
    is_missing = (x > 0.3 * resolution) & (y > 0.3 * resolution)
    heights = np.where(is_missing, np.nan, -2 * np.hypot(x, y))
    intensities = render_intensities(heights)
    assert intensities.shape == (100, 100) and intensities[5, 95] == 255 > intensities[95, 5]
    # Slopes of 45° that face toward the light, perpendicular to it, and away from it.
    assert intensities[25, 25] > 220
    assert 110 < intensities[75, 25] < 140
    assert intensities[75, 75] < 30
    mixed_unit_intensities = render_intensities(heights / METERS_PER_FOOT, MIXED_UNIT_CRS)
    assert np.abs(mixed_unit_intensities - intensities).max() <= 1
