"""The 3D view of the report, as a Plotly figure. `templates/camera.js` controls its camera."""

from __future__ import annotations

from typing import Any

import numpy as np

from dtmrecon.core.arrays import Floats, Mask, Points, normalize_rows
from dtmrecon.core.geometry import Mesh, PointCloud
from dtmrecon.visualization.rasterizer import DEFAULT_MESH_COLOR, Camera
from dtmrecon.visualization.report_charts import AXIS_NAMES, format_css_color, import_graph_objects
from dtmrecon.visualization.scene import (
    INLIER_COLOR,
    OUTLIER_COLOR,
    decimate_by_clustering,
    subsample_mask,
)
from dtmrecon.visualization.view_selection import choose_view_angles

# These three limits keep a page well under 15 MB, including 5 MB for Plotly itself.
MAX_FACE_COUNT = 160_000
MAX_INLIER_COUNT = 60_000
MAX_OUTLIER_COUNT = 8_000
# In bounding radii of the mesh: about the extent that is visible when fully zoomed out.
SCENE_HALF_WIDTH = 20
# Support points in this many directions approximate the convex hull to within the view's margin.
HULL_DIRECTION_COUNT = 300


def build_interactive_view(
    cloud: PointCloud, inliers: Mask, mesh: Mesh
) -> tuple[Any, dict[str, Any]]:
    """Build the 3D figure, with the mesh scaled into the unit ball because WebGL uses float32.

    Returns
    -------
    figure : a Plotly figure whose traces are the mesh, the inliers and the outliers
    framing : the initial camera axes `right`, `up` and `back`, and the `hull` points to frame
    """
    plotly, mesh = import_graph_objects(), decimate_by_clustering(mesh, MAX_FACE_COUNT)
    camera = Camera.fit_orthographic(mesh.vertices, *choose_view_angles(mesh)[0], (1, 1))
    radius = np.linalg.norm(mesh.vertices - camera.center, axis=1).max()

    def normalize_points(points: Points) -> Points:
        return (points - camera.center) / radius

    mesh_trace = plotly.Mesh3d(
        **_split_coordinates(normalize_points(mesh.vertices)),
        **dict(zip("ijk", mesh.faces.astype(np.int32).T, strict=True)),
        color=format_css_color(DEFAULT_MESH_COLOR),
        vertexcolor=mesh.colors,
        lighting={
            "ambient": 0.6 if mesh.colors is None else 0.9,
            "diffuse": 0.6,
            "specular": 0.05,
            "fresnel": 0,
        }
        | {"vertexnormalsepsilon": 0, "facenormalsepsilon": 0},
        lightposition={"x": -1000, "y": 1000, "z": 1000},
        hoverinfo="skip",
    )
    traces = [mesh_trace]
    is_in_scene = (np.abs(normalize_points(cloud.points)) < SCENE_HALF_WIDTH).all(axis=1)
    for mask, max_count, color in (
        (inliers, MAX_INLIER_COUNT, INLIER_COLOR),
        (~inliers, MAX_OUTLIER_COUNT, OUTLIER_COLOR),
    ):
        marker = {"size": 1.3, "color": format_css_color(color)}
        points = normalize_points(cloud.points[subsample_mask(mask & is_in_scene, max_count)])
        traces.append(
            plotly.Scatter3d(
                **_split_coordinates(points), mode="markers", marker=marker, hoverinfo="skip"
            )
        )
    traces[1].visible = False  # the inliers would occlude the mesh
    # The aspect ratio equals the axis range, so that camera coordinates are data coordinates.
    scene_axes = {
        f"{axis}axis": {"visible": False, "range": [-SCENE_HALF_WIDTH, SCENE_HALF_WIDTH]}
        for axis in AXIS_NAMES
    }
    figure = plotly.Figure(traces).update_layout(
        template="simple_white",
        margin=dict.fromkeys("lrtb", 0),
        showlegend=False,
        scene={
            **scene_axes,
            "aspectmode": "manual",
            "aspectratio": dict.fromkeys(AXIS_NAMES, 2 * SCENE_HALF_WIDTH),
        },
    )
    right, down, forward = normalize_rows(camera.axes.T)
    hull = _find_support_points(normalize_points(mesh.vertices))
    framing = {"right": right, "up": -down, "back": -forward, "hull": hull}
    return figure, {name: values.round(6).tolist() for name, values in framing.items()}


def _split_coordinates(points: Points) -> dict[str, Floats]:
    return dict(zip(AXIS_NAMES, points.astype(np.float32).T, strict=True))


def _find_support_points(points: Points) -> Points:
    """Find the points that are extreme in at least one of a fixed set of random directions."""
    directions = np.random.default_rng(0).normal(size=(HULL_DIRECTION_COUNT, 3))
    return points[np.unique([(points @ direction).argmax() for direction in directions])]
