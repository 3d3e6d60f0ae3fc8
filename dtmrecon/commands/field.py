"""The `field` command: the distance to a measure (DTM) on a grid, or at given points."""

from __future__ import annotations

from typing import Unpack

from dtmrecon.commands.steps.distance_field import build_dtm, choose_level_and_grid
from dtmrecon.commands.steps.export import (
    check_output_dimension,
    check_output_path,
    export_field,
    export_point_values,
)
from dtmrecon.commands.steps.loading import (
    Source,
    convert_to_shared_units,
    convert_to_uniform_units,
    get_source_name,
    load_cloud,
    load_geometry,
)
from dtmrecon.commands.steps.preprocessing import remove_duplicate_points
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.config.options import FieldOptions, FilePath, PointwiseOptions, expand_options
from dtmrecon.core.arrays import Floats
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Field, PointCloud, convert_to_cloud


@expand_options
def field(source: Source, output: FilePath | None = None, **options: Unpack[FieldOptions]) -> Field:
    """Evaluate the distance to the measure of a 2D or 3D cloud, d, on a regular grid.

    An option left as None comes from the configuration or is chosen from the data. Lengths are in
    the input's units.

    Parameters
    ----------
    source : path, array of shape (n, 2) or (n, 3), PointCloud or Mesh
        The input. A mesh gives its vertices. Duplicate points count once, unless `k`, `m0` or
        `weights` is given.
    output : path, optional
        The file to write: .npz, which `contour` reads, or .vti for ParaView.
    eta : float, optional
        The grid is sized to contain the whole level set d = `eta`.

    Returns
    -------
    field : Field
        Has `values` of shape `grid.shape`, in the input's unit of x, and the parameters used.

    Raises
    ------
    InputError
        If an input, an output or an option cannot be used.
    """
    with start_run(options) as run:
        check_output_path(output, "field", source)
        cloud = load_cloud(source, run, weights=options["weights"], any_dimension=True)
        _check_grid_dimension(cloud, source)
        cloud = remove_duplicate_points(convert_to_uniform_units(cloud, source), run)
        dtm = build_dtm(cloud, run)
        eta, grid = choose_level_and_grid(dtm, run)
        with run.measure_stage("field"):
            result = Field(grid, dtm.on_grid(grid), dtm.m0, len(cloud), eta, dtm.q, run.crs)
        run.record_metrics(min=float(result.values.min()), max=float(result.values.max()))
        export_field(result, output, run)
    return result


@expand_options
def field_at(
    source: Source,
    output: FilePath | None = None,
    *,
    at: Source,
    **options: Unpack[PointwiseOptions],
) -> Floats:
    """Evaluate the distance to the measure of a cloud of any dimension at query points.

    An option left as None comes from the configuration or is chosen from the data. Lengths are in
    the input's units.

    Parameters
    ----------
    source : path, array of shape (n, dimension), PointCloud or Mesh
        The cloud that defines the measure. A mesh gives its vertices.
    output : path, optional
        The file to write the queries to, with the property `dtm`. In .xyz and .npy, that is the
        last column.
    at : path, array of shape (query_count, dimension), PointCloud or Mesh
        The queries. `columns` applies to them too, and non-finite ones are dropped.

    Returns
    -------
    distances : ndarray of shape (query_count,)
        In the input's unit of x.

    Raises
    ------
    InputError
        If an input, an output or an option cannot be used.
    """
    with start_run(options) as run:
        check_output_path(output, "cloud", source, at)
        cloud = load_cloud(source, run, weights=options["weights"], any_dimension=True)
        queries = _load_queries(at, cloud.points.shape[1], run)
        check_output_dimension(output, cloud)
        cloud, converted_queries = convert_to_shared_units(run, (cloud, source), (queries, at))
        dtm = build_dtm(cloud, run)
        with run.measure_stage("field"):
            values = dtm(converted_queries.points)
        run.record_metrics(queries=len(queries), queries_not_finite=queries.dropped)
        run.record_metrics(min=float(values.min()), max=float(values.max()))
        export_point_values(queries, "dtm", values, output, run)
    return values


def _check_grid_dimension(cloud: PointCloud, source: Source) -> None:
    if (dimension := cloud.points.shape[1]) not in (2, 3):
        raise InputError(
            f"{get_source_name(source)} is {dimension}D, and a grid is 2D or 3D; "
            "choose coordinates with --columns, or evaluate at points with --at"
        )


def _load_queries(source: Source, dimension: int, run: Run) -> PointCloud:
    """Load at least one query point of the given `dimension`, without the point filters."""
    with run.measure_stage("load"):
        geometry = load_geometry(source, columns=run.config.load.columns, any_dimension=True)
    queries = geometry if isinstance(geometry, PointCloud) else convert_to_cloud(geometry)
    query_count, query_dimension = queries.points.shape
    if not query_count or query_dimension != dimension:
        raise InputError(
            f"--at: {get_source_name(source)} has {query_count:,} points in {query_dimension}D; "
            f"it needs at least one in {dimension}D, the dimension of the cloud"
        )
    return queries
