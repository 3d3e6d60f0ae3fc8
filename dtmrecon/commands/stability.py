"""The `stability` command: the Wasserstein bound on the difference between two clouds' DTMs."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Unpack

from dtmrecon.analysis.transport.stability import StabilityResult, compare_measures
from dtmrecon.commands.steps.distance_field import build_dtm
from dtmrecon.commands.steps.loading import (
    Source,
    convert_to_shared_units,
    get_source_name,
    get_source_paths,
    load_and_count_cloud,
)
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.config.options import StabilityOptions, expand_options
from dtmrecon.core import crs
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.dtm.distance import DTM
from dtmrecon.runtime import extras


@expand_options
def stability(a: Source, b: Source, **options: Unpack[StabilityOptions]) -> StabilityResult:
    """Evaluate both sides of the stability theorem (Theorem III.6) for two clouds.

    The theorem states that sup |d_a - d_b| ≤ W₂(a, b) / √m0, where d_a and d_b are the clouds'
    distances to a measure with the same m0, and W₂ is the Wasserstein distance. Needs the
    `transport` extra.

    Parameters
    ----------
    a, b : path, array of shape (n, dimension), PointCloud or Mesh
        The clouds, of equal dimension and any sizes. A mesh gives its vertices.
    k : int, optional
        The mass parameter, as a number of points of `a`. By default it is chosen from the data.
    m0 : float, optional
        The mass parameter as a fraction in (0, 1], instead of `k`.
    weights : str or int, optional
        The property or column with the point weights.

    Returns
    -------
    result : StabilityResult
        Has `w2`, `bound` and `sup_difference` in the input's unit of x, and `m0`. The supremum is
        found by a search, so it is a lower bound; `sup_at` is its position. `w2_is_upper_bound` is
        True if the clouds were too large for exact transport.

    Raises
    ------
    InputError
        If an input, an output or an option cannot be used.
    """
    with start_run(options) as run:
        extras.import_optional("ot", "stability")
        if run.config.field.q != 2:
            raise InputError("the stability bound holds only for field.q = 2; omit that key")

        cloud_a, counts_a = load_and_count_cloud(a, run, any_dimension=True)
        cloud_b, counts_b = load_and_count_cloud(b, run, any_dimension=True)
        cloud_a, cloud_b = convert_to_shared_units(run, (cloud_a, a), (cloud_b, b))
        if cloud_a.points.shape[1] != cloud_b.points.shape[1]:
            raise InputError(
                f"{get_source_name(a)} is {cloud_a.points.shape[1]}D and {get_source_name(b)} is "
                f"{cloud_b.points.shape[1]}D; choose the same coordinates with --columns"
            )
        result = _compare_clouds(cloud_a, cloud_b, run)

        run.clear_metrics()  # The shared steps record single values, where this command has pairs.
        run.record_crs(run.crs)
        run.record_metrics(
            inputs=get_source_paths(a, b),
            points=[len(cloud_a), len(cloud_b)],
            not_finite=[cloud_a.dropped, cloud_b.dropped],
            noise_or_withheld=[counts_a.noise_or_withheld, counts_b.noise_or_withheld],
            **asdict(result),
        )
    return result


def _compare_clouds(cloud_a: PointCloud, cloud_b: PointCloud, run: Run) -> StabilityResult:
    """Compare two clouds in uniform units, and convert the result's `sup_at` to CRS units."""
    dtm_a = build_dtm(cloud_a, run)
    with run.measure_stage("stability"):
        dtm_b = DTM(cloud_b.points, m0=dtm_a.m0, weights=cloud_b.weights)
        result = compare_measures(dtm_a, dtm_b)
    if run.crs is None:
        return result
    return replace(result, sup_at=(result.sup_at / crs.get_axis_scales(run.crs)).tolist())
