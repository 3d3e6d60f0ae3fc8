"""The deviation map: three views of points colored by their deviation, above a legend."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dtmrecon.analysis.comparison.surface_metrics import PointDeviations, SurfaceComparison
from dtmrecon.core.arrays import Colors, Floats, Mask, Points, normalize_rows
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.queries.pseudonormals import find_closest_features
from dtmrecon.mesh.sampling import compute_area_vectors
from dtmrecon.runtime.parallel import get_worker_count, map_blocks
from dtmrecon.visualization.color_scale import (
    DeviationColorScale,
    draw_legend,
    estimate_color_limit,
)
from dtmrecon.visualization.preview import (
    CAPTION_HEIGHT,
    DEFAULT_PANEL_SIZE,
    MAX_DRAWN_INLIERS,
    OUTLIER_DOT_RADIUS,
    TEXT_COLOR,
)
from dtmrecon.visualization.rasterizer import (
    BACKGROUND_COLOR,
    SUPERSAMPLING_FACTOR,
    Camera,
    render_points,
)
from dtmrecon.visualization.scene import compute_framing_mask, subsample_mask
from dtmrecon.visualization.view_selection import ViewAngles, choose_view_angles

# In pixels.
LEGEND_HEIGHT = 250
# Deviations below this fraction of the cloud's extent are float32 rounding error.
RELATIVE_ROUNDING_ERROR = 1e-6
# A disk's radius is the distance to this neighbor, so that few gaps reveal the far side.
DISK_NEIGHBOR_RANK = 4
# In pixels. Larger disks would obscure the shape of a sparse cloud.
MAX_DISK_RADIUS = 5.0
# An out-of-range point is an outlier, not a defect, if its spacing exceeds the 90th percentile of
# the in-range spacings by this factor.
OUTLIER_SPACING_RATIO = 1.5
# The radius factor for an out-of-range point that is isolated among in-range points.
ISOLATED_RADIUS_FACTOR = 0.4
# More outliers would occlude the surface.
MAX_DRAWN_OUTLIERS = 1500
# Shading and outlines convey the shape, and are weak so that the colors remain readable.
SHADING_STRENGTH = 0.25
OUTLINE_STRENGTH = 0.3


class _Disks(NamedTuple):
    points: Points
    colors: Colors
    radii: Floats  # in the units of `points`; 0 for an outlier
    normals: Points | None  # of the closest faces; None if the target is a cloud
    framing_mask: Mask  # the points that the camera must frame


def render_deviation_map(
    deviations: PointDeviations,
    comparison: SurfaceComparison,
    *,
    limit: float | None,
    unit: str | None,
) -> Image.Image:
    """Render the measured points, colored by deviation, with a caption and a legend.

    Parameters
    ----------
    deviations : the points, their deviations, and the mesh or cloud they were measured against
    comparison : the statistics for the caption
    limit : the deviation at the end of the color scale; None estimates it from the values
    unit : the name of the length unit, if known
    """
    points, values, target = deviations.cloud.points, deviations.values, deviations.target
    if limit is None:
        extent = float(np.ptp(points[compute_framing_mask(points)], axis=0).max())
        limit = estimate_color_limit(values, RELATIVE_ROUNDING_ERROR * (extent or 1))
    scale = DeviationColorScale(limit, comparison.deviation.signed)
    disks, views = (
        _build_disks(deviations, scale),
        choose_view_angles(target if isinstance(target, Mesh) else None),
    )
    width, height = DEFAULT_PANEL_SIZE[0] * len(views), CAPTION_HEIGHT + DEFAULT_PANEL_SIZE[1]
    image = Image.new("RGB", (width, height + LEGEND_HEIGHT), BACKGROUND_COLOR)
    panels = map_blocks(lambda view: _render_panel(disks, view), views, total=len(views))
    for column, panel in enumerate(panels):
        image.paste(panel, (column * DEFAULT_PANEL_SIZE[0], CAPTION_HEIGHT))
    title = f"deviation, in {f'units of one {unit}' if unit else 'the units of the input'}: "
    title += "positive outside, or in front" if scale.is_signed else "distance to the nearest point"
    image.paste(draw_legend(scale, values, title, (width, LEGEND_HEIGHT)), (0, height))
    font, caption = ImageFont.load_default(CAPTION_HEIGHT // 2), _format_caption(comparison, scale)
    ImageDraw.Draw(image).text(
        (CAPTION_HEIGHT / 2, CAPTION_HEIGHT / 3), caption, fill=TEXT_COLOR, font=font
    )
    return image


def _build_disks(deviations: PointDeviations, scale: DeviationColorScale) -> _Disks:
    """Build disks for the surface and its defects, and for a subsample of the outliers."""
    indices = subsample_mask(np.ones(len(deviations.values), bool), MAX_DRAWN_INLIERS)
    points, values = deviations.cloud.points[indices], deviations.values[indices]
    radii, is_in_range = _compute_spacings(points), np.abs(values) <= scale.limit
    max_radius = np.quantile(radii[is_in_range] if is_in_range.any() else radii, 0.9)
    is_outlier = ~is_in_range & (radii > OUTLIER_SPACING_RATIO * max_radius)
    radii = np.where(is_outlier, 0, np.minimum(radii, max_radius))
    if not is_in_range.all():
        radii[~is_in_range] *= np.where(
            _compute_spacings(points[~is_in_range]) > OUTLIER_SPACING_RATIO * max_radius,
            ISOLATED_RADIUS_FACTOR,
            1,
        )
    framing_mask, normals = ~is_outlier, None
    framing_mask[framing_mask] = compute_framing_mask(points[framing_mask])
    if isinstance(mesh := deviations.target, Mesh):
        # Project the in-range points onto the mesh. Otherwise the outermost of overlapping disks
        # would pass the depth test, and zero-mean noise would appear as a positive deviation.
        face_indices = find_closest_faces(mesh, points)[1]
        points = (
            points - is_in_range[:, None] * find_closest_features(mesh, points, face_indices)[0]
        )
        normals = normalize_rows(
            compute_area_vectors(Mesh(mesh.vertices, mesh.faces[face_indices]))
        )
    drawn_indices = np.append(
        np.flatnonzero(~is_outlier), subsample_mask(is_outlier, MAX_DRAWN_OUTLIERS)
    )
    return _Disks(
        points[drawn_indices],
        scale.map_to_colors(values[drawn_indices]),
        radii[drawn_indices],
        None if normals is None else normals[drawn_indices],
        framing_mask[drawn_indices],
    )


def _compute_spacings(points: Points) -> Floats:
    """Compute each point's distance to its neighbor of rank `DISK_NEIGHBOR_RANK`."""
    from scipy.spatial import KDTree

    rank = min(DISK_NEIGHBOR_RANK + 1, len(points))  # rank 1 is the point itself
    return KDTree(points).query(points, [rank], workers=get_worker_count())[0][:, 0]


def _render_panel(disks: _Disks, view: ViewAngles) -> Image.Image:
    camera = Camera.fit_orthographic(disks.points[disks.framing_mask], *view, DEFAULT_PANEL_SIZE)
    pixels_per_unit, colors = np.linalg.norm(camera.axes[:, 2]), disks.colors
    if disks.normals is not None:
        view_cosines = np.abs(disks.normals @ camera.axes[:, 2:]) / pixels_per_unit
        colors = (colors * (1 - SHADING_STRENGTH * (1 - view_cosines))).astype(np.uint8)
    radii = np.clip(
        disks.radii * pixels_per_unit / SUPERSAMPLING_FACTOR, OUTLIER_DOT_RADIUS, MAX_DISK_RADIUS
    )
    return render_points(camera, disks.points, colors, radii, OUTLINE_STRENGTH)


def _format_caption(comparison: SurfaceComparison, scale: DeviationColorScale) -> str:
    deviation = comparison.deviation
    fields = [
        f"{deviation.count:,} points",
        f"mean {scale.format_value(deviation.mean)}",
        f"RMS {comparison.rms:.4g}",
        *(
            f"{percentile}% within {distance:.4g}"
            for percentile, distance in comparison.percentiles.items()
        ),
        f"from {scale.format_value(deviation.min)} to {scale.format_value(deviation.max)}",
    ]
    return "      ".join(fields)
