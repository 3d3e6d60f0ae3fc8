"""The `topology` command: the persistent homology of the sublevel sets of a cloud's DTM."""

from __future__ import annotations

import logging
import math
import os
from dataclasses import asdict
from functools import partial
from numbers import Real
from typing import Unpack

import numpy as np

from dtmrecon import io
from dtmrecon.analysis.topology import confidence as bootstrap
from dtmrecon.analysis.topology.inference import (
    TopologyResult,
    adjust_mass_for_outliers,
    infer_topology,
)
from dtmrecon.analysis.topology.rips import validate_rips_point_count
from dtmrecon.commands.steps.distance_field import build_dtm
from dtmrecon.commands.steps.export import check_output_path
from dtmrecon.commands.steps.loading import (
    Source,
    WeightsOption,
    convert_to_uniform_units,
    get_source_name,
    load_cloud,
)
from dtmrecon.commands.steps.preprocessing import remove_duplicate_points
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.config.options import FilePath, TopologyOptions, expand_options
from dtmrecon.core.errors import InputError, OptionError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.dtm.distance import DTM
from dtmrecon.dtm.resampling import subsample_dtm
from dtmrecon.io.precision import require_supported_extent
from dtmrecon.runtime import extras
from dtmrecon.visualization import topology_plots

logger = logging.getLogger(__name__)

# At a lower confidence, a band would be wrong more often than right.
MIN_CONFIDENCE = 0.5
# A higher one would need more than 5,000 resamples.
MAX_CONFIDENCE = 0.999


@expand_options
def topology(
    source: Source,
    output: FilePath | None = None,
    *,
    plot: FilePath | None = None,
    confidence: float | None = None,
    **options: Unpack[TopologyOptions],
) -> TopologyResult:
    """Compute the Betti numbers of {d ≤ η} for every η, where d is the distance to a measure.

    In 2D and 3D, d is evaluated on a grid. In higher dimensions, the DTM-Rips filtration is used.
    An option left as None comes from the configuration or is chosen from the data. Lengths are in
    the input's units.

    Parameters
    ----------
    source : path, array of shape (n, dimension), PointCloud or Mesh
        The input, of dimension 2 or more. A mesh is sampled by area.
    output : path, optional
        A CSV file to write each feature's dimension, birth and death to.
    plot : path, optional
        An image file for the Betti curves and the persistence diagram. Needs the `plot` extra.
    confidence : float, optional
        A probability from 0.5 to 0.999. Adds a bootstrap confidence band and the counts of the
        significant features. Unless `k` or `m0` is given, the mass is chosen to maximize those.
    seed : int, optional
        The seed for sampling a mesh and for the bootstrap.
    eta : float, optional
        The level at which to report the Betti numbers. By default, one in the first long range of
        levels over which they are stable.

    Returns
    -------
    result : TopologyResult
        Has `betti`, the counts of components, loops and cavities at the level `eta`; `settled`,
        whether they are reliable; the stable `ranges`; the intrinsic `dimension`; and the
        persistence `diagram`. With `confidence`, it also has `band` and `significant`. Levels are
        lengths in the input's unit of x.

    Raises
    ------
    InputError
        If an input, an output or an option cannot be used.
    """
    with start_run(options, extra_keys=["load.count", "load.seed"]) as run:
        _check_confidence(confidence)
        check_output_path(output, "table", source)
        check_output_path(plot, topology_plots.PLOT_SUFFIXES, source)
        if plot is not None:
            extras.import_optional("matplotlib", "--plot")

        cloud = _load_points(source, options["weights"], run)
        if cloud.points.shape[1] > 3:
            _check_rips_requirements(cloud, run)
        dtm = build_dtm(cloud, run)
        with run.measure_stage("topology"):
            dtm, result = _select_mass_and_infer(dtm, confidence, run)
        _record_topology(result, dtm, confidence, run)
        _export_topology(result, output, plot, run)
    return result


def _check_confidence(confidence: float | None) -> None:
    if confidence is not None and not (
        isinstance(confidence, Real) and MIN_CONFIDENCE <= confidence <= MAX_CONFIDENCE
    ):
        raise OptionError(
            f"--confidence should be a probability from {MIN_CONFIDENCE} to {MAX_CONFIDENCE}, "
            f"such as 0.95, not {confidence}"
        )


def _load_points(source: Source, weights: WeightsOption, run: Run) -> PointCloud:
    cloud = load_cloud(source, run, weights=weights, any_dimension=True, sample_meshes=True)
    if cloud.points.shape[1] < 2:
        raise InputError(
            f"{get_source_name(source)} is 1D, and topology needs 2D or more; "
            "choose coordinates with --columns"
        )
    require_supported_extent(cloud.points)
    return remove_duplicate_points(convert_to_uniform_units(cloud, source), run)


def _check_rips_requirements(cloud: PointCloud, run: Run) -> None:
    logger.info("Using DTM-Rips instead of a grid, because the cloud is %dD", cloud.points.shape[1])
    grid_keys = "field.resolution", "field.voxel_size"
    run.reject_unused_options(grid_keys, "DTM-Rips, which has no grid")
    validate_rips_point_count(len(cloud))
    extras.import_optional("ripser", "topology above three dimensions")


def _select_mass_and_infer(
    dtm: DTM, confidence: float | None, run: Run
) -> tuple[DTM, TopologyResult]:
    """Return the DTM that was analyzed, which may have another mass or size, and its topology."""
    config, eta = run.config.field, run.config.surface.eta
    infer = partial(
        infer_topology, eta=eta, resolution=config.resolution, voxel_size=config.voxel_size
    )
    should_select_mass = config.k is None and config.m0 is None
    if confidence is None:
        if should_select_mass:
            dtm = adjust_mass_for_outliers(dtm)
        return dtm, infer(dtm)
    rng = np.random.default_rng(run.config.load.seed)
    dtm = subsample_dtm(dtm, bootstrap.MAX_BOOTSTRAP_POINT_COUNT, rng)
    infer = partial(infer, max_node_count=bootstrap.MAX_BOOTSTRAP_NODE_COUNT)
    if should_select_mass:
        dtm = bootstrap.select_most_significant_mass(dtm, infer, confidence, rng)
    return dtm, bootstrap.add_confidence_bands(dtm, infer(dtm), confidence, rng)


def _record_topology(result: TopologyResult, dtm: DTM, confidence: float | None, run: Run) -> None:
    logger.info(
        "Betti numbers %s at eta=%.6g, with k=%g of %d points",
        result.betti, result.eta, dtm.k, len(dtm.points),
    )  # fmt: skip
    # JSON has no infinity, so an unbounded range ends at null.
    ranges = [
        {**asdict(interval), "high": interval.high if math.isfinite(interval.high) else None}
        for interval in result.ranges
    ]
    run.record_metrics(
        eta=result.eta,
        betti=result.betti,
        ranges=ranges,
        settled=result.settled,
        unsettled=result.unsettled,
        groups=len(result.grids),
        k=dtm.k,
        m0=dtm.m0,
        dimension=result.dimension,
        features=len(result.diagram.births),
        grid=result.grid and asdict(result.grid),
    )
    if confidence is not None:
        run.record_metrics(
            confidence=confidence,
            band=result.band,
            significant=result.significant,
            uniform_band=result.uniform_band,
            resamples=result.resamples,
            resampled_points=len(dtm.points),
        )


def _export_topology(
    result: TopologyResult, table_path: FilePath | None, plot_path: FilePath | None, run: Run
) -> None:
    with run.measure_stage("export"):
        if table_path is not None:
            diagram = result.diagram
            table = {"dimension": diagram.dimensions, "birth": diagram.births}
            io.write_table({**table, "death": diagram.deaths}, table_path)
            logger.info("Wrote %d features to %s", len(diagram.births), table_path)
            run.record_metrics(output=os.fspath(table_path))
        if plot_path is not None:
            topology_plots.save_figure(topology_plots.plot_topology(result), plot_path)
            logger.info("Wrote the plot to %s", plot_path)
            run.record_metrics(plot=os.fspath(plot_path))
