"""Shaded relief of a height field, with north up, a scale bar and the height range.

The intensity of a cell is a + (1 - a) max(n · l, 0), where n is its unit normal from finite
differences, l is the unit direction to the light, and a is `AMBIENT_INTENSITY`.
"""

from __future__ import annotations

import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dtmrecon.core import crs
from dtmrecon.core.arrays import Floats
from dtmrecon.core.geometry import HeightField
from dtmrecon.runtime.memory import release_mapped_pages
from dtmrecon.visualization.preview import CAPTION_HEIGHT, TEXT_COLOR
from dtmrecon.visualization.rasterizer import BACKGROUND_COLOR

# The cartographic convention, in degrees: clockwise from north, and above the horizon.
LIGHT_AZIMUTH = 315
LIGHT_ALTITUDE = 45
DEFAULT_MAX_SIDE_PIXELS = 1600
# In pixels: the width that the caption requires.
MIN_IMAGE_WIDTH = 760
# From low to high. The tints are pale and equally bright, so brightness depends only on the slope.
HEIGHT_TINTS = np.array([(216, 250, 216), (250, 246, 208), (255, 232, 212)])
# The tint range excludes this quantile at each end, so that a mast does not stretch it.
TINT_TAIL_FRACTION = 0.01
# The intensity of a slope that faces away from the light.
AMBIENT_INTENSITY = 0.08
# The scale bar is the longest 1, 2 or 5 times a power of ten that fits in this many pixels.
MAX_SCALE_BAR_PIXELS = 200
# By PROJ's unit name.
UNIT_SYMBOLS = {"metre": "m", "foot": "ft", "US survey foot": "US ft"}


def render_hillshade(
    field: HeightField, *, max_side_pixels: int = DEFAULT_MAX_SIDE_PIXELS
) -> Image.Image:
    """Render the shaded relief under a caption.

    The grid is downsampled or enlarged by an integer factor, so that its longer side is at most
    `max_side_pixels`.
    """
    downsampling_factor = math.ceil(max(field.grid.shape) / max_side_pixels)
    zoom = max(max_side_pixels // max(field.grid.shape), 1)
    heights, min_height, max_height = _downsample_heights(field.heights, downsampling_factor)
    cell_size = field.grid.spacing * downsampling_factor
    cell_image = _render_cells(heights, crs.get_axis_scales(field.crs)[2] / cell_size)
    size = cell_image.width * zoom, cell_image.height * zoom
    alpha = cell_image.getchannel("A").resize(size, Image.Resampling.NEAREST)
    relief = cell_image.resize(size, Image.Resampling.BILINEAR).convert("RGB")
    width = max(size[0] + CAPTION_HEIGHT, MIN_IMAGE_WIDTH)
    image = Image.new(
        "RGB", (width, size[1] + 3 * CAPTION_HEIGHT // 2 + CAPTION_HEIGHT // 4), BACKGROUND_COLOR
    )
    image.paste(relief, ((width - size[0]) // 2, CAPTION_HEIGHT + CAPTION_HEIGHT // 4), alpha)
    _draw_caption(image, field, (min_height, max_height), cell_size / zoom)
    return image


def _render_cells(heights: Floats, cells_per_height_unit: float) -> Image.Image:
    """Render one RGBA pixel per cell, transparent where the height is NaN."""
    is_valid = np.isfinite(heights)
    low, high = (
        np.quantile(heights[is_valid], [TINT_TAIL_FRACTION, 1 - TINT_TAIL_FRACTION])
        if is_valid.any()
        else (0, 0)
    )
    # float32 halves the memory, and is precise enough once `low` is subtracted.
    relief = ((heights - low) * cells_per_height_unit).astype(np.float32)
    intensities = AMBIENT_INTENSITY + (1 - AMBIENT_INTENSITY) * _compute_light_cosines(relief)
    tint_heights = np.linspace(0, (high - low) * cells_per_height_unit, len(HEIGHT_TINTS))
    pixels = np.repeat(np.uint8(255) * is_valid[..., None], 4, axis=2)
    for channel, tints in enumerate(HEIGHT_TINTS.T):
        pixels[..., channel] = np.where(
            is_valid, np.interp(relief, tint_heights, tints) * intensities, 0
        )
    return Image.fromarray(pixels.transpose(1, 0, 2)[::-1])


def _compute_light_cosines(heights: Floats) -> Floats:
    """Compute max(n · l, 0) for each cell. `heights` are in units of the cell size."""
    azimuth, altitude = np.radians([LIGHT_AZIMUTH, LIGHT_ALTITUDE], dtype=np.float32)
    east_slopes, north_slopes = _compute_slopes(heights), _compute_slopes(heights.T).T
    slopes_toward_light = east_slopes * np.sin(azimuth) + north_slopes * np.cos(azimuth)
    cosines = (np.sin(altitude) - np.cos(altitude) * slopes_toward_light) / np.sqrt(
        1 + east_slopes**2 + north_slopes**2
    )
    return cosines.clip(0, 1)


def _compute_slopes(heights: Floats) -> Floats:
    """Compute central differences along axis 0, or one-sided ones next to a NaN or the border."""
    differences = np.diff(heights, axis=0, prepend=np.nan, append=np.nan)
    is_valid, differences = np.isfinite(differences).astype(np.uint8), np.nan_to_num(differences)
    return (differences[:-1] + differences[1:]) / np.maximum(is_valid[:-1] + is_valid[1:], 1)


def _downsample_heights(heights: Floats, factor: int) -> tuple[Floats, float, float]:
    """Average blocks of `factor` x `factor` cells, and find the minimum and maximum height.

    NaNs are ignored. `heights` may be a memory map, so it is read one strip at a time.
    """
    column_starts = np.arange(0, heights.shape[1], factor)
    rows, min_height, max_height = [], math.inf, -math.inf
    for start in range(0, len(heights), factor):
        strip = np.asarray(heights[start : start + factor], np.float64)
        is_valid = np.isfinite(strip)
        min_height, max_height = (
            strip.min(where=is_valid, initial=min_height),
            strip.max(where=is_valid, initial=max_height),
        )
        sums = np.add.reduceat(strip.sum(axis=0, where=is_valid), column_starts)
        counts = np.add.reduceat(is_valid.sum(axis=0), column_starts)
        rows.append(np.where(counts, sums / np.maximum(counts, 1), np.nan))
        release_mapped_pages(heights)
    return np.array(rows), min_height, max_height


def _draw_caption(
    image: Image.Image, field: HeightField, height_range: tuple[float, float], pixel_size: float
) -> None:
    """Draw the grid size, the height range and the scale bar. `pixel_size` is a ground distance."""
    horizontal_unit = vertical_unit = ""
    if field.crs is not None:
        names = (field.crs.axis_info[axis].unit_name for axis in (0, -1))
        horizontal_unit, vertical_unit = (f" {UNIT_SYMBOLS.get(name, name)}" for name in names)
    text = "{:,} by {:,} cells of {:.4g}{}".format(
        *field.grid.shape, field.grid.spacing, horizontal_unit
    )
    low, high = height_range
    if low <= high:  # false if every height is NaN
        decimals = max(1, 2 - math.floor(math.log10(high - low or 1)))
        text += f"      heights {low:,.{decimals}f} to {high:,.{decimals}f}{vertical_unit}"
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(CAPTION_HEIGHT // 2)
    canvas.text((CAPTION_HEIGHT / 2, CAPTION_HEIGHT / 3), text, fill=TEXT_COLOR, font=font)

    max_bar_length = MAX_SCALE_BAR_PIXELS * pixel_size
    power_of_ten = 10.0 ** math.floor(math.log10(max_bar_length))
    bar_length = max(
        mantissa * power_of_ten
        for mantissa in (1, 2, 5)
        if mantissa == 1 or mantissa * power_of_ten <= max_bar_length
    )
    right, bottom = image.width - CAPTION_HEIGHT / 2, 0.75 * CAPTION_HEIGHT
    left, top = right - bar_length / pixel_size, bottom - CAPTION_HEIGHT / 5
    canvas.line([(left, top), (left, bottom), (right, bottom), (right, top)], TEXT_COLOR, 2)
    canvas.text(
        (left - CAPTION_HEIGHT / 4, CAPTION_HEIGHT / 3),
        f"{bar_length:,g}{horizontal_unit}",
        TEXT_COLOR,
        font,
        "ra",
    )
