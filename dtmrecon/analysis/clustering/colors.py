"""Mean-shift clustering of an image's colors in CIE LUV space (Figure IV.4 of the DTM paper)."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dtmrecon.analysis.clustering.mean_shift import Clustering, mean_shift
from dtmrecon.core.arrays import Colors

# Colors are quantized to this step, which is about the just-noticeable difference in CIE LUV.
LUV_QUANTIZATION_STEP = 2.0
# A color that covers a smaller fraction of the image is treated as a variation of another.
DEFAULT_M0 = 0.005
# An image has so many pixels that sampling noise is negligible, so a low prominence suffices.
DEFAULT_PROMINENCE = 1.2
# Exceeds the number of quantized values of L, u or v, so that the three pack into one integer key.
LUV_KEY_BASE = 256


def cluster_colors(
    pixels: Colors,
    *,
    m0: float | None = None,
    k: float | None = None,
    clusters: int | None = None,
    prominence: float | None = None,
) -> tuple[Clustering, Colors]:
    """Cluster RGB `pixels`, shape (pixel_count, 3). The other parameters are those of `mean_shift`.

    Returns
    -------
    clustering : with one label per pixel, and positions in LUV
    palette : shape (cluster_count, 3), the mean RGB color of each cluster
    """
    from skimage.color import rgb2luv

    packed_colors, pixel_to_rgb = np.unique(
        pixels @ np.array([1 << 16, 1 << 8, 1]), return_inverse=True
    )
    rgb = np.column_stack(
        [packed_colors >> 16, packed_colors >> 8 & 255, packed_colors & 255]
    ).astype(np.uint8)
    quantized_luv = np.rint(rgb2luv(rgb) / LUV_QUANTIZATION_STEP).astype(np.int64)
    keys = (quantized_luv + LUV_KEY_BASE // 2) @ LUV_KEY_BASE ** np.arange(3)
    _, unique_indices, rgb_to_luv = np.unique(keys, return_index=True, return_inverse=True)
    pixel_to_luv = rgb_to_luv[pixel_to_rgb]
    mass_fraction = m0 or (DEFAULT_M0 if k is None else k / len(pixels))
    clustering = mean_shift(
        LUV_QUANTIZATION_STEP * quantized_luv[unique_indices],
        m0=mass_fraction,
        weights=np.bincount(pixel_to_luv),
        clusters=clusters,
        prominence=prominence or (None if clusters else DEFAULT_PROMINENCE),
        grain=LUV_QUANTIZATION_STEP,
    )
    labels = clustering.labels[pixel_to_luv]
    color_sums = np.column_stack([np.bincount(labels, channel) for channel in pixels.T])
    palette = (color_sums / np.bincount(labels)[:, None]).round().astype(np.uint8)
    pixel_clustering = replace(
        clustering,
        labels=labels,
        shifted=clustering.shifted[pixel_to_luv],
        k=mass_fraction * len(pixels),
    )
    return pixel_clustering, palette
