"""The `density` command: the probability density of a cloud at its own points."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

import numpy as np

from dtmrecon.commands.steps.distance_field import build_dtm
from dtmrecon.commands.steps.export import (
    check_output_dimension,
    check_output_path,
    export_point_values,
)
from dtmrecon.commands.steps.loading import Source, convert_to_uniform_units, load_cloud
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.config.options import FilePath, PointwiseOptions, expand_options
from dtmrecon.core.arrays import Floats
from dtmrecon.core.errors import InputError

if TYPE_CHECKING:
    from dtmrecon.dtm.distance import DTM


@expand_options
def density(
    source: Source,
    output: FilePath | None = None,
    *,
    estimator: str = "dtm",
    log: bool = False,
    **options: Unpack[PointwiseOptions],
) -> Floats:
    """Estimate the probability density at each point of a cloud of any dimension.

    An option left as None comes from the configuration or is chosen from the data. Lengths are in
    the input's units.

    Parameters
    ----------
    source : path, array of shape (n, dimension), PointCloud or Mesh
        The input. A mesh gives its vertices.
    output : path, optional
        The file to write the points to, with the property `density` or `log_density`. In .xyz and
        .npy, that is the last column.
    estimator : {"dtm", "knn"}, optional
        Estimate from the distance to the measure, which is smoother, or from the distance to the
        k-th nearest point.
    log : bool, optional
        Compute the natural logarithm of the density.

    Returns
    -------
    density : ndarray of shape (n,)
        In units of length ** -dimension, at the n points that pass the filters.

    Raises
    ------
    InputError
        If an input or an option cannot be used, or a density is infinite or out of float64 range.
    """
    with start_run(options) as run:
        check_output_path(output, "cloud", source)
        cloud = load_cloud(source, run, weights=options["weights"], any_dimension=True)
        check_output_dimension(output, cloud)
        dtm = build_dtm(convert_to_uniform_units(cloud, source, detect_degrees=False), run)
        values = _estimate_density(dtm, estimator, log, run)
        run.record_metrics(estimator=estimator, log=log, dimension=cloud.points.shape[1])
        run.record_metrics(min=float(values.min()), max=float(values.max()))
        export_point_values(cloud, "log_density" if log else "density", values, output, run)
    return values


def _estimate_density(dtm: DTM, estimator: str, as_logarithm: bool, run: Run) -> Floats:
    with run.measure_stage("field"):
        log_density = dtm.density(dtm.points, estimator=estimator, log=True)
    if infinite_count := int(np.isinf(log_density).sum()):
        raise InputError(
            f"the density is infinite at {infinite_count:,} points, each of which coincides with "
            f"its {dtm.k:g} nearest neighbors; raise -k above the number of duplicates"
        )
    if as_logarithm:
        return log_density
    if np.abs(log_density).max() > np.log(np.finfo(float).max):
        raise InputError("in these units the density is out of floating-point range; use --log")
    return np.exp(log_density)
