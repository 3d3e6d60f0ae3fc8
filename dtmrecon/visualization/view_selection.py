"""Selection of a preview's cameras, from the sensor position or from the mean surface normal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from dtmrecon.core.arrays import Floats, Points, normalize_rows
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.sampling import compute_area_vectors
from dtmrecon.visualization.rasterizer import FRAMING_MARGIN, Camera
from dtmrecon.visualization.scene import RenderScene

CameraFactory: TypeAlias = Callable[[Points], Camera]  # takes the points to be framed
ViewAngles: TypeAlias = tuple[float, float]  # azimuth and elevation, in degrees

OBLIQUE_VIEW = (20, 40)
TOP_VIEW = (0, 89.9)
# Two opposite corners, and the top.
DEFAULT_VIEWS = ((30, 25), (210, -20), TOP_VIEW)
# If the area-weighted mean normal is at least this long, the surface is viewed from its front.
MIN_MEAN_NORMAL_LENGTH = 0.3
FRAMING_SAMPLE_COUNT = 20_000
# If the mean unit ray is longer than this, the sensor is directional instead of panoramic.
MIN_MEAN_RAY_LENGTH = 0.7
# The tangent of half the widest horizontal field of view.
MAX_TAN_HALF_FOV = 1.2
# The lateral offset of the side views, as a fraction of the median range. Parallax shows depth.
BASELINE_FRACTION = 0.5


def choose_views(
    scene: RenderScene, angles: tuple[ViewAngles, ...], panel_size: tuple[int, int]
) -> list[CameraFactory]:
    """Choose one camera for each column of a preview.

    Nonempty `angles` give one orthographic view each. Otherwise there are three views, and the
    first is from the scene's viewpoint if it has one and a mesh.
    """

    def make_fitted_view(view: ViewAngles, *, shows_back_faces: bool = True) -> CameraFactory:
        return lambda points: replace(
            Camera.fit_orthographic(_subsample_points(points), *view, panel_size),
            shows_back_faces=shows_back_faces,
        )

    def make_fixed_view(camera: Camera) -> CameraFactory:
        return lambda _: camera

    if angles or scene.mesh is None or (eye := scene.viewpoint) is None:
        return [make_fitted_view(view) for view in angles or choose_view_angles(scene.mesh)]
    points = _subsample_points(scene.mesh.vertices)
    mean_ray = normalize_rows(points - eye).mean(axis=0)
    if np.linalg.norm(mean_ray) > MIN_MEAN_RAY_LENGTH:
        sensor_camera = _fit_perspective(eye, points, panel_size)
        baseline = (
            BASELINE_FRACTION
            * np.median(np.linalg.norm(points - eye, axis=1))
            * sensor_camera.axes[:, 0]
        )
        return [
            make_fixed_view(sensor_camera),
            *(
                make_fixed_view(_fit_perspective(eye + sign * baseline, points, panel_size))
                for sign in (-1, 1)
            ),
        ]
    # A panoramic scan encloses its sensor, so the exterior views need back-face culling.
    heading = np.arctan2(*(points.mean(axis=0) - eye)[1::-1])
    sensor_camera = Camera.create_perspective(
        eye, np.array([np.cos(heading), np.sin(heading), 0]), MAX_TAN_HALF_FOV, panel_size
    )
    return [
        make_fixed_view(sensor_camera),
        make_fitted_view(OBLIQUE_VIEW, shows_back_faces=False),
        make_fitted_view(TOP_VIEW, shows_back_faces=False),
    ]


def choose_view_angles(mesh: Mesh | None) -> tuple[ViewAngles, ...]:
    """Choose three view directions, on the front side of the mesh if it has a dominant normal."""
    if mesh is None:
        return DEFAULT_VIEWS
    area_vectors = compute_area_vectors(
        Mesh(mesh.vertices, mesh.faces[:: 1 + len(mesh.faces) // FRAMING_SAMPLE_COUNT])
    )
    # The area-weighted mean normal.
    x, y, z = area_vectors.sum(axis=0) / (np.linalg.norm(area_vectors, axis=1).sum() + 1e-300)
    if (horizontal_length := np.hypot(x, y)) ** 2 + z * z < MIN_MEAN_NORMAL_LENGTH**2:
        return DEFAULT_VIEWS
    if abs(z) > 2 * horizontal_length:
        return tuple(
            (azimuth, elevation * np.sign(z))
            for azimuth, elevation in (OBLIQUE_VIEW, (200, 30), TOP_VIEW)
        )
    azimuth, elevation = np.degrees([np.arctan2(x, -y), np.arctan2(z, horizontal_length)])
    return tuple((azimuth + offset, elevation) for offset in (-40, 0, 40))


def _subsample_points(points: Points) -> Points:
    return points[:: 1 + len(points) // FRAMING_SAMPLE_COUNT]


def _fit_perspective(eye: Floats, points: Points, panel_size: tuple[int, int]) -> Camera:
    """Create the camera at `eye` whose field of view contains nearly all of `points`."""
    rays = normalize_rows(points - eye)
    forward = normalize_rows(rays.mean(axis=0, keepdims=True))[0]
    camera_rays = rays @ Camera.create_perspective(eye, forward, MAX_TAN_HALF_FOV, panel_size).axes
    tangents = (
        np.abs(camera_rays[:, :2])
        * [1, panel_size[0] / panel_size[1]]
        / np.maximum(camera_rays[:, 2:], 1e-9)
    )
    return Camera.create_perspective(
        eye,
        forward,
        min(FRAMING_MARGIN * np.quantile(tangents, 0.995), MAX_TAN_HALF_FOV),
        panel_size,
    )
