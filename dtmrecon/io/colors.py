"""Conversion of colors to 8 bits per channel, and between sRGB and linear intensity."""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Colors, Floats
from dtmrecon.io.tables.table import Column

WHITE_LEVEL_16_BIT = 65535


def _decode_srgb(encoded: Floats) -> Floats:
    """Apply the sRGB transfer function (IEC 61966-2-1). Input and output lie in [0, 1]."""
    return np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)


# The linear intensity of each 8-bit sRGB value.
SRGB_TO_LINEAR = _decode_srgb(np.arange(256) / 255)


def convert_linear_to_srgb(intensities: Floats) -> Colors:
    """Convert linear intensities in [0, 1] to the nearest 8-bit sRGB values. NaN becomes 0."""
    thresholds = _decode_srgb(np.arange(0.5, 255) / 255)
    return np.searchsorted(thresholds, np.nan_to_num(intensities)).astype(np.uint8)


def find_max_channel_value(channels: Column) -> float:
    """Return the largest finite value in `channels`, or 0 if none is positive."""
    return float(channels.max(initial=0, where=np.isfinite(channels)))


def infer_white_level(max_value: float, dtype: np.dtype) -> int:
    """Infer the channel value of white, 1, 255 or 65535, from a file's largest channel value."""
    if max_value < 1.5 and dtype.kind != "u":
        return 1
    return 255 if max_value < 255.5 else WHITE_LEVEL_16_BIT


def convert_to_8_bit_colors(channels: Column, white_level: int | None = None) -> Colors:
    """Scale color channels to uint8.

    Parameters
    ----------
    channels : any shape and numeric type; uint8 is returned unchanged
    white_level : 1, 255 or 65535
        By default it is inferred from `channels`, which must then be all the colors of the file.
    """
    if channels.dtype == np.uint8:
        return channels
    white_level = white_level or infer_white_level(find_max_channel_value(channels), channels.dtype)
    if channels.dtype.kind == "i" and white_level != 1:
        channels = channels.astype(np.int64, copy=False).clip(0, white_level)
    elif channels.dtype != np.uint16:
        channels = np.nan_to_num(channels.astype(np.float64), posinf=0).clip(0, white_level)
        channels = np.rint(channels * 255 if white_level == 1 else channels).astype(np.uint16)
    return (channels >> 8 if white_level == WHITE_LEVEL_16_BIT else channels).astype(np.uint8)
