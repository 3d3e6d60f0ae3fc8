"""Self-contained HTML pages: the report and the batch index. Jinja escapes all user text."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

import numpy as np

from dtmrecon import io
from dtmrecon.io.files import PathLike
from dtmrecon.runtime import extras

if TYPE_CHECKING:
    from dtmrecon.visualization.scene import RenderScene

# The quantiles of the inlier-to-mesh distance are estimated from at most this many points.
DISTANCE_SAMPLE_COUNT = 20_000
# Distinguishes an index.html that a batch wrote from any other. It must match the template.
BATCH_INDEX_MARKER = b'<div class="cards" id="dtmrecon-batch">'


class ReportParameters(NamedTuple):
    """What a report needs to know about a surface, beyond its geometry.

    Attributes
    ----------
    k, q : the parameters of the DTM that the report plots
    is_closed : whether the mesh is closed
    outlier_count : over the whole cloud, or None to derive it from the scene's inlier mask
    """

    k: float
    q: float = 2
    is_closed: bool = False
    outlier_count: int | None = None


def build_report_context(scene: RenderScene, parameters: ReportParameters) -> dict[str, Any]:
    """Compute the report's figures and statistics, as variables for its template.

    This is separate from `write_report` so that the report can list the time spent here. `scene`
    must have a cloud, an inlier mask and a mesh.
    """
    from dtmrecon.dtm.distance import DTM
    from dtmrecon.mesh.queries.distance import find_closest_faces
    from dtmrecon.visualization import interactive_view, report_charts
    from dtmrecon.visualization.scene import subsample_mask

    cloud, inliers, mesh = scene.cloud, scene.inliers, scene.mesh
    assert cloud is not None and inliers is not None and mesh is not None
    dtm = DTM(cloud.points, k=min(parameters.k, len(cloud)), weights=cloud.weights, q=parameters.q)
    view, framing = interactive_view.build_interactive_view(cloud, inliers, mesh)
    figures = {
        "view": view,
        "slice": report_charts.plot_dtm_slice(dtm, mesh, is_closed=parameters.is_closed),
        "histogram": report_charts.plot_dtm_histogram(dtm, inliers),
    }
    inlier_points = cloud.points[subsample_mask(inliers, DISTANCE_SAMPLE_COUNT)]
    distances = find_closest_faces(mesh, inlier_points)[0]
    outlier_count, is_estimated = parameters.outlier_count, False
    if outlier_count is None:
        outlier_count = round((~inliers).mean() * scene.total_point_count)
        is_estimated = len(cloud) < scene.total_point_count  # the mask covers only a subsample
    return {
        "outlier_count": outlier_count,
        "is_outlier_count_estimated": is_estimated,
        "distance_quantiles": np.quantile(distances, [0.5, 0.95]) if len(distances) else None,
        "framing": framing,
        # Plotly's JSON escapes "<", so it cannot close the enclosing script element.
        "figures": {name: figure.to_json() for name, figure in figures.items()},
        "plotly_source": extras.import_optional("plotly.offline", "--report").get_plotlyjs(),
    }


def write_report(
    path: PathLike,
    context: Mapping[str, Any],
    metrics: Mapping[str, Any],
    timings: Mapping[str, float],
    config: str,
) -> None:
    """Write the report of one run.

    Parameters
    ----------
    context : the result of `build_report_context`
    metrics : the run's metrics, which are only displayed
    timings : the duration of each stage, in seconds
    config : the YAML configuration that reproduces the run
    """
    _render_page("report.html", path, **context, metrics=metrics, timings=timings, config=config)


def write_batch_index(path: PathLike, entries: Sequence[Mapping[str, Any]]) -> None:
    """Write the index of a batch, sorted by name with the failures first.

    Each entry has the keys `name` and `status`, and optionally `reason`, `facts`, `mesh` and
    `preview`. The last two are paths relative to the directory of `path`.
    """
    sorted_entries = sorted(entries, key=lambda entry: (entry["status"] != "failed", entry["name"]))
    _render_page("index.html", path, entries=sorted_entries)


def _render_page(template_name: str, path: PathLike, **variables: Any) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dtmrecon.visualization"), autoescape=True
    )
    environment.filters.update(
        format_integer="{:,.0f}".format,
        format_float="{:.4g}".format,
        format_percent="{:.1%}".format,
        quote_path=lambda path: quote(os.fsencode(path)),  # a file name may not be valid UTF-8
    )
    with io.open_atomic_output(path) as file:
        page = environment.get_template(template_name).render(variables)
        file.write(page.encode(errors="replace"))
