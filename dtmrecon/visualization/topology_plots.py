"""Matplotlib plots of Betti curves and persistence diagrams."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from dtmrecon import io
from dtmrecon.analysis.topology.inference import TopologyResult
from dtmrecon.io.files import PathLike
from dtmrecon.runtime import extras

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
# By homology dimension.
FEATURE_NAMES = ("components", "loops", "cavities")
# The number of levels at which the Betti curves are evaluated.
LEVEL_COUNT = 800
DOTS_PER_INCH = 130
# Per axis; few enough that the longest labels do not overlap.
TICK_COUNT = 5


def create_figure(width: float, height: float) -> Any:
    """Create a Matplotlib figure that needs no display. The size is in inches."""
    return extras.import_optional("matplotlib.figure", "plotting").Figure(
        (width, height), layout="constrained"
    )


def save_figure(figure: Any, path: PathLike) -> None:
    """Write a figure atomically, in the format of the suffix of `path`."""
    with io.open_atomic_output(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=DOTS_PER_INCH)


def plot_topology(result: TopologyResult) -> Any:
    """Create a figure with the Betti curves next to the persistence diagram."""
    figure = create_figure(10, 4.2)
    curve_axes, diagram_axes = figure.subplots(1, 2, width_ratios=(4, 3))
    _draw_betti_curves(result, curve_axes)
    _draw_persistence_diagram(result, diagram_axes)
    return figure


def _draw_betti_curves(result: TopologyResult, axes: Any) -> None:
    critical_values = np.append(result.diagram.compute_critical_values(), result.eta)
    low, high = max(critical_values.min(), result.eta / 20) / 1.05, 1.3 * critical_values.max()
    levels = np.geomspace(low, high, LEVEL_COUNT)
    for dimension, counts in enumerate(result.diagram.betti(levels).T):
        axes.step(
            levels,
            counts,
            where="post",
            label=f"{FEATURE_NAMES[dimension]}: {result.betti[dimension]}",
        )
    for stable_range in result.ranges:
        axes.axvspan(
            stable_range.low, min(stable_range.high, high), facecolor="0.93", edgecolor="white"
        )
    axes.axvline(result.eta, color="black", linestyle=":", label=f"η = {result.eta:.3g}")
    axes.set_yscale("symlog", linthresh=10)
    axes.set(xscale="log", xlim=(low, high), ylim=(-0.5, None), xlabel="level η")
    # On a range of one or two decades, Matplotlib's minor tick labels would overlap.
    ticks = [float(f"{level:.2g}") for level in np.geomspace(low, high, TICK_COUNT + 2)[1:-1]]
    axes.set_xticks(ticks := sorted(set(ticks)), [f"{tick:g}" for tick in ticks])
    axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    filtration = "{d ≤ η}" if result.grids else "DTM-Rips"
    axes.set(xlim=(low, high), title=f"Betti numbers of {filtration}; stable ranges are shaded")
    axes.legend()


def _draw_persistence_diagram(result: TopologyResult, axes: Any) -> None:
    """Draw the diagram on linear axes, where the confidence band has constant width.

    A feature with an infinite death is drawn on a dotted line at the top.
    """
    diagram, band_width = result.diagram, 2 * (result.band or 0)
    min_birth = diagram.births.min()
    margin = (
        0.08 * max(diagram.compute_critical_values()[-1] - min_birth, band_width)
        or 0.1 * min_birth
        or 1.0
    )
    infinity_level = max(diagram.compute_critical_values()[-1], min_birth + band_width) + margin
    limits = np.array([min_birth - margin, infinity_level + margin])
    axes.plot(limits, limits, color="0.6", linewidth=1)
    axes.axhline(infinity_level, color="0.6", linewidth=1, linestyle=":")
    axes.annotate(
        "∞", (limits[0], infinity_level), xytext=(3, 2), textcoords="offset points", color="0.4"
    )
    for dimension in range(diagram.dimension_count):
        features = diagram.select(diagram.dimensions == dimension)
        marker_sizes = np.where((features.lifetimes > band_width) & (band_width > 0), 30, 7)
        suffix = (
            "" if result.significant is None else f": {result.significant[dimension]} significant"
        )
        label = FEATURE_NAMES[dimension] + suffix
        axes.scatter(
            features.births,
            np.minimum(features.deaths, infinity_level),
            marker_sizes,
            label=label,
            rasterized=True,
        )
    if result.band is not None:
        label = f"band: 2 × {result.band:.3g}"
        axes.fill_between(limits, limits, limits + band_width, color="0.88", zorder=0, label=label)
    axes.set(xlim=limits, ylim=limits, xlabel="birth", ylabel="death", title="Persistence")
    axes.locator_params(nbins=TICK_COUNT)
    axes.legend(loc="lower right")
