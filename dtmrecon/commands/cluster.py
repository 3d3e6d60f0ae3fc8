"""The `cluster` command: mean-shift clustering of a cloud, a table or the colors of an image."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from typing import Unpack

import numpy as np

from dtmrecon import io
from dtmrecon.analysis.clustering.mean_shift import Clustering, mean_shift
from dtmrecon.commands.steps.export import (
    check_output_dimension,
    check_output_path,
    export_point_values,
)
from dtmrecon.commands.steps.loading import (
    Source,
    WeightsOption,
    convert_to_uniform_units,
    get_path_suffix,
    get_source_paths,
    load_cloud,
)
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.config.options import ClusterOptions, FilePath, expand_options
from dtmrecon.core import crs
from dtmrecon.core.errors import InputError

logger = logging.getLogger(__name__)


@expand_options
def cluster(
    source: Source,
    output: FilePath | None = None,
    *,
    clusters: int | None = None,
    prominence: float | None = None,
    **options: Unpack[ClusterOptions],
) -> Clustering:
    """Cluster points of any dimension by mean shift on the distance to a measure, d.

    An option left as None comes from the configuration or is chosen from the data. Lengths are in
    the input's units.

    Parameters
    ----------
    source : path, array of shape (n, dimension), PointCloud or Mesh
        The points, or an image file, whose colors are clustered in LUV space.
    output : path, optional
        The file to write: the points with the property `cluster`, or the image with each pixel in
        the mean color of its cluster.
    clusters : int, optional
        Merge the modes into this many clusters by k-means, instead of by prominence. Needs the
        `sklearn` extra.
    prominence : float, optional
        Keep a mode if d at its lowest saddle is this multiple of d at the mode.

    Returns
    -------
    clustering : Clustering
        `labels`, of shape (n,), numbers the clusters from 0 in descending order of weight. `modes`
        has shape (cluster_count, dimension), and `shifted`, where each point converged, has shape
        (n, dimension). Both are in the input's units.

    Raises
    ------
    InputError
        If an input, an output or an option cannot be used.
    """
    with start_run(options) as run:
        if (image_path := _get_image_path(source)) is not None:
            clustering = _cluster_image(image_path, output, clusters, prominence, run)
        else:
            weights = options["weights"]
            clustering = _cluster_points(source, weights, output, clusters, prominence, run)
        _record_clustering(clustering, run)
    return clustering


def _get_image_path(source: Source) -> str | None:
    paths = get_source_paths(source)
    return next((path for path in paths if get_path_suffix(path) in io.IMAGE_SUFFIXES), None)


def _cluster_points(
    source: Source,
    weights: WeightsOption,
    output_path: FilePath | None,
    cluster_count: int | None,
    prominence: float | None,
    run: Run,
) -> Clustering:
    check_output_path(output_path, "cloud", source)
    cloud = load_cloud(source, run, weights=weights, any_dimension=True)
    check_output_dimension(output_path, cloud)
    with run.measure_stage("cluster"):
        clustering = mean_shift(
            convert_to_uniform_units(cloud, source, detect_degrees=False).points,
            m0=run.config.field.m0,
            k=run.config.field.k,
            weights=cloud.weights,
            clusters=cluster_count,
            prominence=prominence,
        )
    if cloud.crs is not None:
        scales = crs.get_axis_scales(cloud.crs)
        clustering = replace(
            clustering, modes=clustering.modes / scales, shifted=clustering.shifted / scales
        )
    export_point_values(cloud, "cluster", clustering.labels.astype(np.int32), output_path, run)
    return clustering


def _cluster_image(
    image_path: str,
    output_path: FilePath | None,
    cluster_count: int | None,
    prominence: float | None,
    run: Run,
) -> Clustering:
    from PIL import Image

    from dtmrecon.analysis.clustering.colors import cluster_colors

    check_output_path(output_path, io.IMAGE_SUFFIXES, image_path)
    load_config, k = run.config.load, run.config.field.k
    if load_config.columns or load_config.weights or load_config.crop or load_config.classes:
        raise InputError(
            f"{image_path} is an image; omit --columns, --weights, --crop and --classes"
        )
    with run.measure_stage("load"):
        pixels = np.array(io.read_image(image_path))
    colors = pixels.reshape(-1, pixels.shape[2])[:, :3]  # a view, without the alpha channel
    if k is not None and k > len(colors):
        raise InputError(f"-k is {k:,}, but there are only {len(colors):,} pixels; lower it")
    logger.info("Loaded %s: %d pixels, whose colors are clustered", image_path, len(colors))
    run.record_metrics(inputs=[image_path], pixels=len(colors))
    with run.measure_stage("cluster"):
        clustering, palette = cluster_colors(
            colors, m0=run.config.field.m0, k=k, clusters=cluster_count, prominence=prominence
        )
    run.record_metrics(palette=palette.tolist())
    if output_path is not None:
        colors[:] = palette[clustering.labels]
        with run.measure_stage("export"):
            io.write_image(Image.fromarray(pixels), output_path)
        logger.info("Wrote the image in %d colors to %s", len(palette), output_path)
        run.record_metrics(output=os.fspath(output_path))
    return clustering


def _record_clustering(clustering: Clustering, run: Run) -> None:
    logger.info(
        "Merged %d modes into %d clusters: k=%g, prominence=%s",
        clustering.raw_modes, len(clustering.modes), clustering.k, clustering.prominence,
    )  # fmt: skip
    run.record_metrics(
        clusters=len(clustering.modes),
        sizes=np.bincount(clustering.labels).tolist(),
        modes=clustering.modes.tolist(),
        raw_modes=clustering.raw_modes,
        prominence=clustering.prominence,
        k=clustering.k,
        m0=clustering.k / len(clustering.labels),
    )
