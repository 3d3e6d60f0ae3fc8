"""The `corrupt` command: synthetic noise and outliers, for experiments."""

from __future__ import annotations

from dataclasses import replace
from typing import Unpack

import numpy as np

from dtmrecon.commands.steps.export import (
    check_output_path,
    check_output_supports_properties,
    export_cloud,
)
from dtmrecon.commands.steps.loading import Source, convert_to_uniform_units, load_cloud
from dtmrecon.commands.steps.preprocessing import add_noise_and_outliers
from dtmrecon.commands.steps.run import start_run
from dtmrecon.config.options import CorruptOptions, FilePath, expand_options
from dtmrecon.core import crs
from dtmrecon.core.errors import OptionError
from dtmrecon.core.geometry import PointCloud


@expand_options
def corrupt(
    source: Source,
    output: FilePath | None = None,
    *,
    label: bool = False,
    **options: Unpack[CorruptOptions],
) -> PointCloud:
    """Add Gaussian noise to the points of a cloud, and append outliers.

    At least one of `add_outliers` and `add_noise` must be given or configured.

    Parameters
    ----------
    source : path, array of shape (n, 3), PointCloud or Mesh
        The input. A mesh gives its vertices.
    output : path, optional
        The cloud file to write.
    label : bool, optional
        Add the uint8 property `outlier`, which is 1 at the added points.
    seed : int, optional
        The seed of the noise and the outliers.

    Returns
    -------
    cloud : PointCloud
        Has `points` of shape (n + outlier_count, 3), in the input's units. The outliers come last,
        and copy the attributes of random input points.

    Raises
    ------
    InputError
        If an input, an output or an option cannot be used.
    """
    with start_run(options) as run:
        if not run.config.outliers.model_fields_set & {"fraction", "noise"}:
            raise OptionError("nothing to add; give --add-outliers, --add-noise or both")
        check_output_path(output, "cloud", source)
        if label:
            check_output_supports_properties(output, "--label")

        original = load_cloud(source, run, weights=options["weights"])
        cloud = convert_to_uniform_units(original, source, detect_degrees=False)
        cloud = add_noise_and_outliers(cloud, run)
        cloud = crs.to_crs_units(cloud, run.crs)
        if label:
            cloud = _label_added_points(cloud, len(original))
        export_cloud(cloud, output, run)
    return cloud


def _label_added_points(cloud: PointCloud, original_count: int) -> PointCloud:
    labels = (np.arange(len(cloud)) >= original_count).astype(np.uint8)
    return replace(cloud, properties={**cloud.properties, "outlier": labels})
