"""Packing of UV charts into a square texture atlas, with xatlas.

xatlas receives only a coarse proxy of each chart, in units of the cells of its packing grid. Its
time is then independent of the face count, and its single precision and absolute epsilons are
harmless.
"""

from __future__ import annotations

import math

import numpy as np

from dtmrecon.core.arrays import Floats, Indices
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.texture.charts import UVCharts, build_charts

# xatlas cannot be interrupted, and packs this many charts in about ten seconds.
MAX_CHART_COUNT = 50_000
# Larger images are packed on a grid with this side, which is faster and scales their gutters.
DEFAULT_GRID_SIZE = 512
# The area of the smallest chart with its gutter.
MIN_CHART_AREA_IN_CELLS = 49
# With many charts, the grid is refined until the gutters take about this fraction of it.
TARGET_GUTTER_FRACTION = 0.1
# If the gutters need a larger fraction of the image, too little remains for the charts.
MAX_GUTTER_FRACTION = 0.5
# Around each chart, in addition to the cell that xatlas leaves for bilinear filtering.
PADDING_IN_CELLS = 1
# Between the charts and the border of the image.
MARGIN_IN_CELLS = 2
# A proxy is a stack of trapezoids of this height.
BAND_HEIGHT_IN_CELLS = 2.0
# The sample spacing along a chart's boundary, and so the boundary's largest distance from a sample.
BOUNDARY_SPACING_IN_CELLS = 0.5
# The fraction of the image that charts typically cover, which gives the initial scale.
INITIAL_COVERAGE = 0.6
# The search for the scale ends once the packing spans this fraction of the grid's side.
MIN_FILL_RATIO = 0.96
# Two or three packings usually suffice.
MAX_PACKING_ATTEMPTS = 8


def unwrap_mesh(mesh: Mesh, size: int) -> tuple[Floats, Indices]:
    """Compute texture coordinates for an image of `size` × `size` texels.

    Returns
    -------
    uv : shape (uv_count, 2), in the unit square
    uv_faces : shape (face_count, 3), the row of `uv` at each face corner

    Raises
    ------
    InputError : if the mesh has too many charts, or they do not fit in the image
    """
    charts = build_charts(mesh, size)
    chart_count = int(charts.chart_labels[-1]) + 1
    if chart_count > MAX_CHART_COUNT:
        raise InputError(
            f"the mesh is too rough to texture: it has {chart_count:,} charts, and the limit is "
            f"{MAX_CHART_COUNT:,}; simplify it with --max-faces"
        )
    gutter_area = chart_count * MIN_CHART_AREA_IN_CELLS
    grid_size = min(size, max(DEFAULT_GRID_SIZE, math.sqrt(gutter_area / TARGET_GUTTER_FRACTION)))
    uv = (
        None
        if gutter_area > MAX_GUTTER_FRACTION * size**2
        else _fit_charts_to_grid(charts, grid_size, grid_size / size)
    )
    if uv is None:
        raise InputError(
            f"the mesh's {chart_count:,} charts do not fit a texture of {size} × {size}; "
            "raise --texture, or simplify the mesh with --max-faces"
        )
    return uv, charts.faces


def _fit_charts_to_grid(
    charts: UVCharts, grid_size: float, cells_per_texel: float
) -> Floats | None:
    """Search for the largest scale at which the packing fits `grid_size` cells.

    Returns that packing's positions, stretched to the unit square, or None if no attempt fits.
    """
    usable_size, scale = (
        grid_size - 2 * MARGIN_IN_CELLS,
        cells_per_texel * math.sqrt(INITIAL_COVERAGE),
    )
    uv, lower_scale, upper_scale = None, 0.0, math.inf
    for attempt in range(1, MAX_PACKING_ATTEMPTS + 1):
        positions, extent = _pack_charts(charts._replace(positions=charts.positions * scale))
        if (fill_ratio := extent.max() / usable_size) <= 1:
            uv, lower_scale = (
                (MARGIN_IN_CELLS + positions * usable_size / extent) / grid_size,
                scale,
            )
        else:
            upper_scale = scale
        if MIN_FILL_RATIO <= fill_ratio <= 1 or lower_scale > MIN_FILL_RATIO * upper_scale:
            break
        # Gutters do not shrink with the scale, so the correction grows until a packing fits.
        scale *= ((1 + MIN_FILL_RATIO) / 2 / fill_ratio) ** (attempt if uv is None else 1)
        if not lower_scale < scale < upper_scale:
            scale = (lower_scale + upper_scale) / 2
    return uv


def _pack_charts(charts: UVCharts) -> tuple[Floats, Floats]:
    """Pack the charts at their current scale. Return their positions and the atlas's size."""
    import xatlas

    proxy_vertices, proxy_labels, proxy_faces = _build_chart_proxies(charts)
    atlas, options = xatlas.Atlas(), xatlas.PackOptions()
    options.texels_per_unit, options.padding = 1.0, PADDING_IN_CELLS
    # Without distinct materials, xatlas would merge the charts that have a coincident vertex.
    materials = proxy_labels[proxy_faces[:, :1]].astype(np.uint32)
    atlas.add_uv_mesh(proxy_vertices.astype(np.float32), proxy_faces.astype(np.uint32), materials)
    atlas.generate(pack_options=options)
    indices, _, uv = atlas.get_mesh(0)
    extent = np.array([atlas.width, atlas.height], float)

    # xatlas rotates, translates and stretches each proxy to whole cells. Recover that affine map
    # by least squares, and apply it to the chart.
    sources, targets = (
        np.column_stack([proxy_vertices[indices], np.ones(len(indices))]),
        uv * extent,
    )
    moments = np.zeros((proxy_labels[-1] + 1, 3, 5))
    np.add.at(
        moments, proxy_labels[indices], sources[:, :, None] * np.hstack([sources, targets])[:, None]
    )
    transforms = np.linalg.solve(moments[:, :, :3], moments[:, :, 3:])[charts.chart_labels]
    return np.einsum("ti,tij->tj", charts.positions, transforms[:, :2]) + transforms[:, 2], extent


def _build_chart_proxies(charts: UVCharts) -> tuple[Floats, Indices, Indices]:
    """Cover each chart with a stack of trapezoids. Return the vertices, their charts, and faces."""
    samples, labels = _sample_chart_boundaries(charts)
    min_y = np.full(charts.chart_labels[-1] + 1, np.inf)
    np.minimum.at(min_y, labels, samples[:, 1])
    bands = ((samples[:, 1] - min_y[labels]) / BAND_HEIGHT_IN_CELLS).astype(np.int64)
    # The horizontal line between two bands spans the samples of both.
    lines_per_chart = bands.max() + 2
    lower_keys = labels * lines_per_chart + bands
    line_keys, line_indices = np.unique(
        np.concatenate([lower_keys, lower_keys + 1]), return_inverse=True
    )
    left, right = np.full(len(line_keys), np.inf), np.full(len(line_keys), -np.inf)
    np.minimum.at(left, line_indices, np.tile(samples[:, 0], 2) - BOUNDARY_SPACING_IN_CELLS)
    np.maximum.at(right, line_indices, np.tile(samples[:, 0], 2) + BOUNDARY_SPACING_IN_CELLS)
    labels, levels = np.divmod(line_keys, lines_per_chart)
    y = min_y[labels] + BAND_HEIGHT_IN_CELLS * levels
    vertices = np.column_stack([left, y, right, y]).reshape(-1, 2)
    lower_left_indices = 2 * np.flatnonzero(labels[:-1] == labels[1:])
    faces = lower_left_indices[:, None] + np.array([0, 1, 3, 0, 3, 2], np.int64)
    return vertices, labels.repeat(2), faces.reshape(-1, 3)


def _sample_chart_boundaries(charts: UVCharts) -> tuple[Floats, Indices]:
    """Return positions along the boundary edges, and the chart of each.

    All vertices are included, since a tiny closed component may be a chart with no boundary.
    """
    starts, ends = charts.positions[charts.boundary_edges.T]
    counts = (np.linalg.norm(ends - starts, axis=1) / BOUNDARY_SPACING_IN_CELLS).astype(
        np.int64
    ) + 1
    edges = np.repeat(np.arange(len(counts)), counts)
    fractions = (np.arange(len(edges)) - (np.cumsum(counts) - counts)[edges]) / counts[edges]
    samples = starts[edges] + fractions[:, None] * (ends - starts)[edges]
    labels = charts.chart_labels[charts.boundary_edges[edges, 0]]
    return np.vstack([charts.positions, samples]), np.concatenate([charts.chart_labels, labels])
