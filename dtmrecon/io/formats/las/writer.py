"""LAS and LAZ output, through laspy.

Layout
------
A point data record has the standard dimensions of its record format, such as intensity and
classification, followed by extra bytes. An attribute is stored in the dimension of the same name if
that dimension represents its values exactly. Any other numeric attribute gets a new extra
dimension, whose name has at most 32 bytes.

The standard dimensions red, green, blue and intensity are uint16, normalized to 65535.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, BinaryIO, cast

import numpy as np

from dtmrecon.core import column_names
from dtmrecon.core.arrays import Points
from dtmrecon.core.geometry import PointCloud
from dtmrecon.io.colors import WHITE_LEVEL_16_BIT
from dtmrecon.io.formats.las.header import (
    build_las_header,
    has_waveforms,
    repair_extra_bytes_descriptors,
)
from dtmrecon.io.formats.las.reader import is_las_header, select_laz_backends
from dtmrecon.io.tables.table import (
    AXIS_COLUMNS,
    COLOR_16_BIT_COLUMNS,
    COLOR_COLUMNS,
    NORMAL_COLUMNS,
    Column,
    cast_if_lossless,
    deduplicate_names,
    flatten_columns,
    get_attribute_arrays,
    is_numeric,
    sanitize_names,
)

# Of the 32 bytes in a descriptor's name, 4 are left for a suffix that makes it unique.
MAX_NAME_BYTES = 28
# The descriptors, 192 bytes each, must fit in one VLR of 64 KiB.
MAX_EXTRA_DIMENSIONS = 341
# The ranges in which scanners report intensity. The third is that of PTS.
INTENSITY_RANGES = ((0, 1), (0, 255), (-2048, 2047), (0, 65535))


def write_las(
    chunks: Iterable[PointCloud],
    sample: PointCloud,
    bounds: Points,
    file: BinaryIO,
    *,
    compress: bool,
) -> list[str]:
    """Write chunks of a cloud as one LAS file, or as LAZ if `compress` is set.

    Parameters
    ----------
    sample : a subset of the points; a dtype that holds its values exactly holds all chunks
    bounds : shape (2, 3), the lower and the upper corner of all chunks

    Returns
    -------
    omitted_names : the attributes that were not written, and "waveforms" if those were dropped
    """
    import laspy

    header, output = build_las_header(sample, bounds), _DeferredErrorFile(file)
    mapping = _DimensionMapping(sample, header)
    repair_extra_bytes_descriptors(header, sample.header)
    # The last arguments are closefd and encoding_errors. "replace" admits non-ASCII header text.
    writer = laspy.LasWriter(
        cast(BinaryIO, output), header, compress, select_laz_backends(), False, "replace"
    )
    for chunk in chunks:
        records = laspy.ScaleAwarePointRecord.zeros(len(chunk), header=header)
        quantized = np.rint((chunk.points - header.offsets) / header.scales).astype(np.int32)
        for name, column in (*zip("XYZ", quantized.T, strict=True), *mapping.iter_columns(chunk)):
            records[name] = column
        writer.write_points(records)
        output.raise_deferred_error()
    if header.version.minor >= 4 and header.evlrs:
        writer.write_evlrs(header.evlrs)
    if has_waveforms(header):
        writer.header.start_of_waveform_data_packet_record = writer.header.start_of_first_evlr
    writer.close()
    output.raise_deferred_error()
    are_waveforms_dropped = has_waveforms(sample.header) and not has_waveforms(header)
    return mapping.omitted_names + ["waveforms"] * are_waveforms_dropped


class _DeferredErrorFile:
    """A file proxy that records each `OSError` instead of raising it.

    lazrs would replace the exception with its own, and so hide a cause such as a full disk.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._errors = file, list[OSError]()

    def __getattr__(self, name: str) -> Any:
        def call_method(*arguments: Any) -> Any:
            try:
                return getattr(self._file, name)(*arguments)
            except OSError as error:
                self._errors.append(error)
                return len(arguments[0]) if name == "write" else 0

        return call_method

    def raise_deferred_error(self) -> None:
        """Raise the first recorded error, if there is one."""
        if self._errors:
            raise self._errors[0]


class _DimensionMapping:
    """The assignment of a cloud's attributes to LAS dimensions.

    The constructor edits `header`, so that it has exactly the extra dimensions that are needed.

    Attributes
    ----------
    omitted_names : the attributes that are not numeric, or that exceed `MAX_EXTRA_DIMENSIONS`
    """

    def __init__(self, sample: PointCloud, header: Any) -> None:
        import laspy

        self._header, self._needs_default_returns = header, not is_las_header(sample.header)
        attributes = _collect_attributes(sample)
        self.omitted_names = [name for name, values in attributes if not is_numeric(values)]
        self._matches = _match_dimensions(attributes, header.point_format)
        unused_names = set(header.point_format.extra_dimension_names) - set(self._matches)
        header.remove_extra_dims(unused_names)  # they would be written as zeros

        self._unmatched_indices = [
            index
            for index, (_, values) in enumerate(attributes)
            if is_numeric(values) and index not in self._matches.values()
        ]
        extra_columns = flatten_columns(attributes[index] for index in self._unmatched_indices)
        capacity = MAX_EXTRA_DIMENSIONS - len(list(header.point_format.extra_dimensions))
        self.omitted_names += list(extra_columns)[capacity:]
        existing_names = deduplicate_names(
            [*AXIS_COLUMNS, *list(header.point_format.dimension_names)[3:]]
        )
        all_names = deduplicate_names(
            existing_names + [name[:MAX_NAME_BYTES] for name in sanitize_names(extra_columns)]
        )
        self._added_names = all_names[len(existing_names) :][:capacity]
        header.add_extra_dims(
            [
                laspy.ExtraBytesParams(name, _choose_extra_bytes_dtype(values))
                for name, values in zip(self._added_names, extra_columns.values(), strict=False)
            ]
        )
        self._intensity_range = (
            None if "intensity" in self._matches else _infer_intensity_range(extra_columns)
        )

    def iter_columns(self, chunk: PointCloud) -> Iterable[tuple[str, Column]]:
        """Yield the name and the values of each dimension to write, except X, Y and Z."""
        attributes = _collect_attributes(chunk)
        if self._needs_default_returns and "return_number" not in self._matches:
            # Return numbers start at 1, so each point becomes the only return of its pulse.
            ones = np.ones(len(chunk), np.uint8)
            yield from (("return_number", ones), ("number_of_returns", ones))
        for name, index in self._matches.items():
            dimension = self._header.point_format.dimension_by_name(name)
            values = attributes[index][1]
            yield (
                name,
                values if dimension.is_scaled else values.astype(_get_storage_dtype(dimension)),
            )
        extra_columns = flatten_columns(attributes[index] for index in self._unmatched_indices)
        yield from zip(self._added_names, extra_columns.values(), strict=False)
        if self._intensity_range:
            # The exact values are in an extra dimension; the standard one gets them rescaled.
            name, low, high = self._intensity_range
            normalized = (extra_columns[name].astype(np.float64) - low) / (high - low or 1)
            normalized = np.nan_to_num(normalized, posinf=0).clip(0, 1)
            yield "intensity", np.rint(normalized * WHITE_LEVEL_16_BIT).astype(np.uint16)


def _collect_attributes(cloud: PointCloud) -> list[tuple[str, Column]]:
    """List a cloud's attributes, with its colors in 16 bits.

    The input's 16-bit colors are used if they still match `cloud.colors`. Otherwise the 8-bit
    colors are scaled by 257, which maps 255 to 65535.
    """
    attributes = get_attribute_arrays(cloud)
    if cloud.colors is None:
        return attributes
    colors_16_bit = cloud.colors.astype(np.uint16) * 257
    if all(name in cloud.properties for name in COLOR_16_BIT_COLUMNS):
        channels = [cloud.properties[name] for name in COLOR_16_BIT_COLUMNS]
        with np.errstate(invalid="ignore"):
            input_colors = np.column_stack(channels).astype(np.uint16)
        # Some files store 8-bit values in the 16-bit fields without scaling them.
        if any(
            np.array_equal(colors, cloud.colors) for colors in (input_colors >> 8, input_colors)
        ):
            colors_16_bit = input_colors
    other_attributes = [
        (name, values)
        for name, values in attributes
        if name not in COLOR_COLUMNS + COLOR_16_BIT_COLUMNS
    ]
    return [*zip(COLOR_COLUMNS, colors_16_bit.T, strict=True), *other_attributes]


def _match_dimensions(attributes: list[tuple[str, Column]], point_format: Any) -> dict[str, int]:
    """Match attributes one-to-one with existing dimensions that store them exactly.

    Identical names are matched first, then normals under any recognized names, then names that
    differ only in case. Return the index in `attributes` by dimension name.
    """
    dimensions = {dimension.name: dimension for dimension in point_format.dimensions[3:]}
    normal_dimension_names = dict(
        zip(
            NORMAL_COLUMNS,
            column_names.match_names(column_names.NORMAL_NAMES, dimensions),
            strict=False,
        )
    )
    names_by_lower_case = {name.lower(): name for name in reversed(dimensions)}
    matches: dict[str, int] = {}
    for find_dimension_name in (
        lambda name: name,
        normal_dimension_names.get,
        lambda name: names_by_lower_case.get(name.lower()),
    ):
        for index, (name, values) in enumerate(attributes):
            dimension_name = find_dimension_name(name) or ""
            is_available = (
                dimension_name in dimensions
                and dimension_name not in matches
                and index not in matches.values()
            )
            if is_available and _can_store_exactly(dimensions[dimension_name], values):
                matches[dimension_name] = index
    return matches


def _can_store_exactly(dimension: Any, values: Column) -> bool:
    """Test whether `values` are unchanged by a round trip through a laspy dimension."""
    if not is_numeric(values) or math.prod(values.shape[1:]) != dimension.num_elements:
        return False
    if dimension.is_scaled:
        with np.errstate(invalid="ignore", over="ignore"):
            quantized = np.rint((values - dimension.offsets) / dimension.scales)
            stored = (
                quantized.astype(_get_storage_dtype(dimension)) * dimension.scales
                + dimension.offsets
            )
        is_floating_point = dimension.dtype.base.kind == "f"
        return is_floating_point or np.allclose(stored, values, rtol=1e-12, atol=0)
    stored = cast_if_lossless(values, _get_storage_dtype(dimension))
    is_bit_field = dimension.dtype is None
    return stored.dtype == _get_storage_dtype(dimension) and not (
        is_bit_field and (stored > dimension.max).any()
    )


def _get_storage_dtype(dimension: Any) -> np.dtype:
    """Return the dtype of one element. A bit field has none in laspy, and counts as uint8."""
    return np.dtype(np.uint8) if dimension.dtype is None else dimension.dtype.base


def _choose_extra_bytes_dtype(values: Column) -> np.dtype:
    """Choose a native dtype for `values`, widening bool and float16, which LAS lacks."""
    wider_dtypes = {"b1": np.uint8, "f2": np.float32}
    return np.dtype(wider_dtypes.get(values.dtype.str[1:], values.dtype.newbyteorder("=")))


def _infer_intensity_range(columns: dict[str, Column]) -> tuple[str, float, float] | None:
    """Find the intensity column, and the range of values to map to [0, 65535].

    The range is the first of `INTENSITY_RANGES` that contains all finite values, or else their
    minimum and maximum. Return (name, low, high), or None if there is no finite intensity.
    """
    name = next((name for name in columns if name.lower() == "intensity"), None)
    if name is None or not len(values := columns[name][np.isfinite(columns[name])]):
        return None
    minimum, maximum = float(values.min()), float(values.max())
    candidates = (
        (low, high) for low, high in INTENSITY_RANGES if low <= minimum and maximum <= high
    )
    low, high = next(candidates, (minimum, maximum))
    return name, low, high
