"""The per-point properties of lidar surveys: classes, return numbers and the withheld flag."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dtmrecon import io
from dtmrecon.core import column_names
from dtmrecon.core.arrays import Mask
from dtmrecon.core.geometry import PointCloud
from dtmrecon.terrain.las_classes import NOISE_CLASSES

CLASS_PROPERTY_NAMES = ("classification", "class")
# The property that holds the index of the input that a point of a survey came from.
INPUT_INDEX_PROPERTY = "dtmrecon_input"


def find_property_name(cloud: PointCloud, *keys: str) -> str:
    """Return the name of the first numeric scalar property that matches a key, or "".

    `keys` are normalized names, which cover the spellings of LAS, PDAL and CloudCompare.
    """
    for name, values in cloud.properties.items():
        is_match = column_names.normalize_name(name).removeprefix("scalar") in keys
        if is_match and values.ndim == 1 and values.dtype.kind in "iuf":
            return name
    return ""


def get_point_classes(cloud: PointCloud) -> Any:
    """Return the class of each point, with shape (point_count,), or None if there is none."""
    return cloud.properties.get(find_property_name(cloud, *CLASS_PROPERTY_NAMES))


def get_return_numbers(cloud: PointCloud) -> list[Any]:
    """Return each point's return number, and the return count of its pulse.

    Each has shape (point_count,), or is the array [1] if the cloud lacks that property.
    """
    keys = "returnnumber", "numberofreturns"
    return [cloud.properties.get(find_property_name(cloud, key), np.ones(1)) for key in keys]


def mask_noise_or_withheld(cloud: PointCloud, selected_classes: object) -> Mask:
    """Mark the points that a LAS file flags as withheld or classifies as noise.

    Parameters
    ----------
    cloud : no point is marked unless it has a LAS header
    selected_classes : the value of `load.classes`
        An explicit list may select noise, so only withheld points are marked. "all" marks none.
    """
    is_excluded = np.zeros(len(cloud), bool)
    if io.is_las_header(cloud.header) and selected_classes != "all":
        is_excluded |= cloud.properties.get("withheld", 0) != 0
        if selected_classes is None and "classification" in cloud.properties:
            is_excluded |= np.isin(cloud.properties["classification"], NOISE_CLASSES)
    return is_excluded


def normalize_survey_properties(cloud: PointCloud) -> PointCloud:
    """Give `cloud` the properties that all surveys share, so that any two can be concatenated.

    Those are `INPUT_INDEX_PROPERTY`, and uint8 classes and returns under their LAS names, with 0
    for a missing class or an out-of-range value. Normals, weights and viewpoints are removed.
    """
    names = "classification", "return_number", "number_of_returns"
    columns = get_point_classes(cloud), *get_return_numbers(cloud)
    input_indices = cloud.properties.get(INPUT_INDEX_PROPERTY, np.zeros(len(cloud), np.int32))
    properties = {INPUT_INDEX_PROPERTY: input_indices}
    for name, values in zip(names, columns, strict=True):
        properties[name] = np.zeros(len(cloud), np.uint8)
        if values is not None:
            np.copyto(properties[name], values, "unsafe", where=(values >= 0) & (values < 256))
    return replace(cloud, properties=properties, normals=None, weights=None, viewpoints=None)
