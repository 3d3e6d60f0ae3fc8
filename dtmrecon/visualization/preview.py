"""The preview image: several views of a point cloud and of its mesh."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dtmrecon.core.arrays import Colors, Floats, Mask, Points
from dtmrecon.core.geometry import PointCloud
from dtmrecon.runtime.parallel import map_blocks
from dtmrecon.visualization.rasterizer import BACKGROUND_COLOR, render_mesh, render_points
from dtmrecon.visualization.scene import (
    INLIER_COLOR,
    OUTLIER_COLOR,
    RenderScene,
    compute_framing_mask,
    subsample_mask,
)
from dtmrecon.visualization.view_selection import CameraFactory, ViewAngles, choose_views

# Sizes and radii are in pixels.
DEFAULT_PANEL_SIZE = (620, 480)
CAPTION_HEIGHT = 34
MIN_INLIER_DOT_RADIUS = 0.6
MAX_INLIER_DOT_RADIUS = 2.5
OUTLIER_DOT_RADIUS = 0.75
# More inliers add no visible detail, and more outliers would occlude the inliers.
MAX_DRAWN_INLIERS = 400_000
MAX_DRAWN_OUTLIERS = 12_000
TEXT_COLOR = (60, 60, 60)


def render_preview(
    scene: RenderScene,
    angles: tuple[ViewAngles, ...] = (),
    panel_size: tuple[int, int] = DEFAULT_PANEL_SIZE,
) -> Image.Image:
    """Render a row of views of the cloud, with outliers highlighted, above a row of the mesh.

    Parameters
    ----------
    scene : a row is omitted if its cloud or mesh is None
    angles : the azimuth and elevation of each column, in degrees; chosen from the scene if empty
    panel_size : the width and height of each view, in pixels
    """
    dots = None if scene.cloud is None else _build_dots(scene.cloud, scene.inliers, panel_size)

    def render_column(make_camera: CameraFactory) -> list[Image.Image]:
        panels = [] if dots is None else [render_points(make_camera(dots[0]), *dots)]
        if scene.mesh is not None:
            panels.append(render_mesh(make_camera(scene.mesh.vertices), scene.mesh))
        return panels

    views, captions = choose_views(scene, angles, panel_size), _format_captions(scene)
    columns = map_blocks(render_column, views, total=len(views))
    width, height = panel_size[0], panel_size[1] + CAPTION_HEIGHT
    image = Image.new("RGB", (width * len(columns), height * len(captions)), BACKGROUND_COLOR)
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(CAPTION_HEIGHT // 2)
    for row, caption in enumerate(captions):
        for column, panels in enumerate(columns):
            image.paste(panels[row], (column * width, row * height + CAPTION_HEIGHT))
        left = CAPTION_HEIGHT / 2
        for text, color in caption:
            canvas.text((left, row * height + CAPTION_HEIGHT / 3), text, fill=color, font=font)
            left += canvas.textlength(text + "   ", font)
    return image


def _build_dots(
    cloud: PointCloud, inliers: Mask | None, panel_size: tuple[int, int]
) -> tuple[Points, Colors, Floats]:
    """Subsample the cloud, and return the points, colors and radii for `render_points`."""
    is_inlier = np.ones(len(cloud), bool) if inliers is None else inliers
    is_in_frame = compute_framing_mask(cloud.points)
    inlier_indices = subsample_mask(is_inlier & is_in_frame, MAX_DRAWN_INLIERS)
    outlier_indices = subsample_mask(~is_inlier & is_in_frame, MAX_DRAWN_OUTLIERS)
    inlier_count, outlier_count = len(inlier_indices), len(outlier_indices)
    inlier_colors = (
        np.tile(INLIER_COLOR, (inlier_count, 1))
        if cloud.colors is None
        else cloud.colors[inlier_indices]
    )
    outlier_colors = np.tile(OUTLIER_COLOR, (outlier_count, 1))
    colors = np.concatenate([inlier_colors, outlier_colors]).astype(np.uint8)
    # Approximately the radius at which the dots would cover half of the panel without gaps.
    inlier_radius = np.clip(
        0.6 * np.sqrt(panel_size[0] * panel_size[1] / (inlier_count + 1)),
        MIN_INLIER_DOT_RADIUS,
        MAX_INLIER_DOT_RADIUS,
    )
    radii = np.repeat([inlier_radius, OUTLIER_DOT_RADIUS], [inlier_count, outlier_count])
    return cloud.points[np.concatenate([inlier_indices, outlier_indices])], colors, radii


def _format_captions(scene: RenderScene) -> list[list[tuple[str, tuple[int, int, int]]]]:
    """Format each row's caption as a list of (text, color) segments."""
    captions = []
    if scene.cloud is not None:
        point_count = scene.total_point_count or len(scene.cloud)
        captions.append([(f"{point_count:,} points", TEXT_COLOR)])
        if scene.inliers is not None:
            outlier_count = np.count_nonzero(~scene.inliers)
            suffix = ", of which some are drawn" * bool(outlier_count > MAX_DRAWN_OUTLIERS)
            captions[0].append(
                (f"{outlier_count / len(scene.cloud):.1%} outliers{suffix}", OUTLIER_COLOR)
            )
    if scene.mesh is not None:
        captions.append(
            [(f"{scene.total_face_count or len(scene.mesh.faces):,} triangles", TEXT_COLOR)]
        )
    return captions
