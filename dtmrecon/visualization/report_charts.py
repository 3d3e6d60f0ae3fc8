"""The 2D charts of the report, as Plotly figures: a slice and a histogram of the DTM."""

from __future__ import annotations

from typing import Any

import numpy as np

from dtmrecon.core.arrays import Mask, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.dtm.distance import DTM
from dtmrecon.runtime import extras
from dtmrecon.visualization.scene import (
    INLIER_COLOR,
    OUTLIER_COLOR,
    decimate_by_clustering,
    subsample_mask,
)

# The slice can use a finer mesh than the 3D view, since the page embeds only its cross-section.
MAX_SLICED_FACE_COUNT = 640_000
# Samples along the longer side of the slice.
SLICE_RESOLUTION = 360
# Vertical ticks of a square slice, in addition to two. The count scales with the aspect ratio.
EXTRA_TICK_COUNT = 6
HISTOGRAM_SAMPLE_COUNT = 50_000
HISTOGRAM_BIN_COUNT = 80
AXIS_NAMES = "xyz"
# The top margin is reserved for the toolbar, so that it covers nothing at any page width.
BASE_LAYOUT = {"template": "simple_white", "margin": {"l": 60, "r": 10, "t": 36, "b": 50}}
# In pixels: the top margin when a legend lies between the toolbar and the chart.
LEGEND_TOP_MARGIN = 66


def plot_dtm_slice(dtm: DTM, mesh: Mesh, *, is_closed: bool) -> Any:
    """Plot the DTM and the mesh's cross-section on an axis-aligned plane through the mesh."""
    plotly = import_graph_objects()
    low, high = mesh.vertices.min(axis=0), mesh.vertices.max(axis=0)
    # The plane is normal to the shortest axis, except for an open surface, which would be nearly
    # parallel to that plane.
    normal_axis = int(np.argsort(high - low)[0 if is_closed else 1])
    plane_axes = [axis for axis in range(3) if axis != normal_axis]
    plane_offset, extent = (
        float(np.median(mesh.vertices[:, normal_axis])),
        (high - low)[plane_axes].max(),
    )
    spacing = 1.2 * extent / SLICE_RESOLUTION
    xs, ys = (
        np.arange(low[axis] - extent / 10, high[axis] + extent / 10, spacing) for axis in plane_axes
    )
    nodes = np.insert(
        np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2), normal_axis, plane_offset, axis=1
    )
    values = dtm(nodes).astype(np.float32).reshape(len(ys), len(xs))
    heatmap = plotly.Heatmap(
        x=xs, y=ys, z=values, colorscale="Viridis", zsmooth="best", colorbar={"title": "DTM"},
        zmin=0, zmax=float(np.quantile(values, 0.9)), name="",
    )  # fmt: skip
    segments = _slice_mesh(
        decimate_by_clustering(mesh, MAX_SLICED_FACE_COUNT), normal_axis, plane_offset
    )
    x, y = segments[:, plane_axes].T
    cross_section = plotly.Scatter(x=x, y=y, mode="lines", line={"color": "white", "width": 1.2})
    tick_count = 2 + round(EXTRA_TICK_COUNT * min(len(ys) / len(xs), 1))
    x_name, y_name = (AXIS_NAMES[axis] for axis in plane_axes)
    return plotly.Figure([heatmap, cross_section.update(hoverinfo="skip")]).update_layout(
        BASE_LAYOUT,
        xaxis={
            "title": f"{x_name}, at {AXIS_NAMES[normal_axis]} = {plane_offset:.8g}",
            "constrain": "domain",
        },
        yaxis={"title": y_name, "scaleanchor": "x", "constrain": "domain", "nticks": tick_count},
    )


def plot_dtm_histogram(dtm: DTM, inliers: Mask) -> Any:
    """Plot histograms of the DTM at the inliers and at the outliers, on a logarithmic axis."""
    plotly, indices = (
        import_graph_objects(),
        subsample_mask(np.ones(len(inliers), bool), HISTOGRAM_SAMPLE_COUNT),
    )
    values = dtm(dtm.points[indices])
    low, high = np.quantile(np.append(values[values > 0], values.max() or 1), [0.001, 0.999])
    bin_edges = np.geomspace(low / 1.1, high * 1.1, HISTOGRAM_BIN_COUNT)
    traces = []
    for name, mask, color in (
        ("inliers", inliers, INLIER_COLOR),
        ("outliers", ~inliers, OUTLIER_COLOR),
    ):
        fractions = np.histogram(values[mask[indices]], bin_edges)[0] / len(indices)
        line = {"color": format_css_color(color), "shape": "hv"}
        traces.append(
            plotly.Scatter(x=bin_edges[:-1], y=fractions, name=name, line=line, fill="tozeroy")
        )
    return plotly.Figure(traces).update_layout(
        BASE_LAYOUT,
        xaxis={"title": "DTM at the point", "type": "log"},
        yaxis={"title": "fraction of the points", "tickformat": ".1%"},
        legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        margin={"t": LEGEND_TOP_MARGIN},
    )


def _slice_mesh(mesh: Mesh, axis: int, offset: float) -> Points:
    """Intersect a mesh with the plane x[axis] = offset.

    Returns
    -------
    points : shape (3 * segment_count, 3)
        Each segment's two endpoints, followed by a row of NaN at which Plotly breaks the line.
    """
    corners = mesh.vertices[
        mesh.faces[np.ptp((mesh.vertices[:, axis] > offset)[mesh.faces] * 1, axis=1) > 0]
    ]
    previous_corners = np.roll(corners, 1, axis=1)
    is_crossing_edge = (corners[..., axis] > offset) != (previous_corners[..., axis] > offset)
    a, b = corners[is_crossing_edge], previous_corners[is_crossing_edge]
    endpoints = a + ((offset - a[:, axis]) / (b - a)[:, axis])[:, None] * (b - a)
    return np.insert(endpoints.reshape(-1, 2, 3), 2, np.nan, axis=1).reshape(-1, 3)


def format_css_color(color: tuple[int, int, int]) -> str:
    return "rgb({},{},{})".format(*color)


def import_graph_objects() -> Any:
    """Import `plotly.graph_objects`, or raise an error that names the extra to install."""
    return extras.import_optional("plotly.graph_objects", "--report")
