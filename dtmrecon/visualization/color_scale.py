"""The color map for deviations, and its legend: a labeled color bar under a histogram."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dtmrecon.core.arrays import Colors, Floats
from dtmrecon.visualization.preview import TEXT_COLOR
from dtmrecon.visualization.rasterizer import BACKGROUND_COLOR

# Diverging from blue to red, which is colorblind-safe, through a gray that is visible on white.
COLOR_STOPS = np.array(
    [(30, 80, 200), (110, 175, 235), (226, 226, 222), (245, 165, 90), (210, 45, 35)]
)
# Out-of-range values are darker than the nearest end of the color map.
UNDERFLOW_COLOR = (25, 25, 105)
OVERFLOW_COLOR = (115, 10, 40)
# The inlier set starts as this fraction of the values, so all the others may be outliers.
INITIAL_INLIER_FRACTION = 0.1
# The inlier threshold, in medians of the inlier magnitudes: over 5σ for Gaussian noise.
INLIER_THRESHOLD_IN_MEDIANS = 8
# The quantile of the inlier magnitudes that the color range covers.
COVERED_QUANTILE = 0.99
# The limit is one of these times a power of ten. Their halves also have few digits.
LIMIT_MANTISSAS = (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10)
# Even, so that no bin straddles 0.
BIN_COUNT = 80
# Ticks at the ends, the center and the quarter points of the color bar.
TICK_COUNT = 5
# The remaining sizes are in pixels.
FONT_SIZE = 17
# The height of the color bar, and the width of each out-of-range bar.
BAR_THICKNESS = 22
# The left and right margin, which contains an out-of-range bar and its label.
SIDE_MARGIN = 150


@dataclass(frozen=True)
class DeviationColorScale:
    """A color map over [-limit, limit], or over [0, limit] for unsigned deviations."""

    limit: float
    is_signed: bool

    @property
    def lower_limit(self) -> float:
        return -self.limit if self.is_signed else 0.0

    def map_to_colors(self, values: Floats) -> Colors:
        """Map deviations of shape (n,) to RGB colors of shape (n, 3)."""
        stop_values = np.linspace(-self.limit, self.limit, len(COLOR_STOPS))
        channels = (
            np.interp(values, stop_values, channel, left=underflow, right=overflow)
            for channel, underflow, overflow in zip(
                COLOR_STOPS.T, UNDERFLOW_COLOR, OVERFLOW_COLOR, strict=True
            )
        )
        return np.column_stack(list(channels)).round().astype(np.uint8)

    def format_value(self, value: float) -> str:
        """Format a deviation, with an explicit sign if the scale is signed."""
        return f"{value:{'+' * self.is_signed}.4g}" if value else "0"


def estimate_color_limit(values: Floats, rounding_error: float) -> float:
    """Estimate a round upper bound on the inlier deviations that is robust to many outliers.

    This is sigma clipping that starts from the smallest magnitudes: the inlier set grows until
    it contains every magnitude up to `INLIER_THRESHOLD_IN_MEDIANS` times its median. Magnitudes up
    to `rounding_error` carry no information about the scale, and are ignored.
    """
    magnitudes = np.abs(values)
    magnitudes = np.sort(magnitudes[magnitudes > rounding_error])
    if not len(magnitudes):
        magnitudes = np.array([rounding_error])
    inlier_count = 1 + int(INITIAL_INLIER_FRACTION * len(magnitudes))
    while True:
        threshold = INLIER_THRESHOLD_IN_MEDIANS * magnitudes[inlier_count // 2]
        next_count = int(magnitudes.searchsorted(threshold, "right"))
        if next_count <= inlier_count:
            break
        inlier_count = next_count
    bound = magnitudes[int(COVERED_QUANTILE * inlier_count)]
    candidates = np.array(LIMIT_MANTISSAS) * 10 ** np.floor(np.log10(bound))
    return float(candidates[candidates[:-1].searchsorted(bound)])


def draw_legend(
    scale: DeviationColorScale, values: Floats, title: str, image_size: tuple[int, int]
) -> Image.Image:
    """Draw a histogram of `values` above the color bar, with out-of-range bars at its ends."""
    image = Image.new("RGB", image_size, BACKGROUND_COLOR)
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(FONT_SIZE)
    left, right, top, baseline = (
        SIDE_MARGIN,
        image_size[0] - SIDE_MARGIN,
        2 * FONT_SIZE,
        image_size[1] - 4 * FONT_SIZE - BAR_THICKNESS,
    )
    counts, bin_edges = np.histogram(values, BIN_COUNT, (scale.lower_limit, scale.limit))

    def draw_text(x: float, y: float, text: str, anchor: str = "ma") -> None:
        canvas.text((x, y), text, fill=TEXT_COLOR, font=font, anchor=anchor)

    def draw_bar(start: float, stop: float, count: int, color: tuple[int, ...]) -> float:
        """Draw a bar above its color swatch, clipped to the tallest bin, and return its top."""
        bar_top = baseline - (baseline - top) * min(count / max(counts.max(), 1), 1)
        canvas.rectangle((start, baseline + 4, stop, baseline + BAR_THICKNESS), color)
        if count:
            canvas.rectangle((start, bar_top, stop, baseline), color, outline=TEXT_COLOR)
        return bar_top

    edge_xs = np.linspace(left, right, BIN_COUNT + 1).round()
    colors = scale.map_to_colors((bin_edges[:-1] + bin_edges[1:]) / 2).tolist()
    for start, stop, count, color in zip(edge_xs, edge_xs[1:], counts, colors, strict=False):
        draw_bar(start, stop, count, tuple(color))
    for fraction in np.linspace(0, 1, TICK_COUNT):
        x = left + fraction * (right - left)
        canvas.line((x, baseline + 4, x, baseline + BAR_THICKNESS + 5), TEXT_COLOR)
        draw_text(
            x,
            baseline + BAR_THICKNESS + 7,
            scale.format_value(scale.lower_limit + fraction * (scale.limit - scale.lower_limit)),
        )
    draw_text(left, top, f"tallest bin: {counts.max() / len(values):.1%} of the points", "lb")
    draw_text((left + right) / 2, baseline + BAR_THICKNESS + 2 * FONT_SIZE, title)

    end_bars = [(right + SIDE_MARGIN / 2, "above", values > scale.limit, OVERFLOW_COLOR)]
    end_bars += [
        (left - SIDE_MARGIN / 2, "below", values < scale.lower_limit, UNDERFLOW_COLOR)
    ] * scale.is_signed
    for x, label, is_out_of_range, color in end_bars:
        count = int(np.count_nonzero(is_out_of_range))
        fraction = count / len(values)
        bar_top = draw_bar(x - BAR_THICKNESS / 2, x + BAR_THICKNESS / 2, count, color)
        draw_text(x, bar_top - 5, "<0.1%" if 0 < fraction < 0.001 else f"{fraction:.1%}", "mb")
        draw_text(x, baseline + BAR_THICKNESS + 7, label)
    return image
