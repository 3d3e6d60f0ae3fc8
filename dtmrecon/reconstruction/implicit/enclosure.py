"""The vector area and the volume of each connected component of oriented samples.

With aᵢ, pᵢ and nᵢ the area, position and normal of sample i, and c the component's centroid, a
closed component has Σ aᵢ nᵢ = 0 and encloses the signed volume

    V = Σ aᵢ (pᵢ − c) · nᵢ / 3

In every function, the input arrays have one row per sample, and `labels` holds component labels.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.spatial.connected_components import sum_by_label
from dtmrecon.spatial.planes import compute_row_dots

# A component may be closed if |Σ aᵢ nᵢ| is below this fraction of its area.
MAX_OPEN_AREA_FRACTION = 0.2


def is_nearly_closed(normals: Points, areas: Floats, labels: Indices) -> Mask:
    """Test whether each component's area-weighted normals cancel; shape (component_count,)."""
    vector_areas = np.linalg.norm(sum_by_label(labels, normals * areas[:, None]), axis=1)
    return vector_areas < MAX_OPEN_AREA_FRACTION * np.bincount(labels, areas)


def compute_enclosed_volumes(
    points: Points, normals: Points, areas: Floats, labels: Indices
) -> Floats:
    """Compute V for each component. It is negative if a closed component faces inward."""
    return (
        np.bincount(
            labels,
            areas * compute_row_dots(_compute_centroid_offsets(points, areas, labels), normals),
        )
        / 3
    )


def _compute_centroid_offsets(points: Points, areas: Floats, labels: Indices) -> Points:
    centroids = sum_by_label(labels, points * areas[:, None]) / np.bincount(labels, areas)[:, None]
    return points - centroids[labels]
