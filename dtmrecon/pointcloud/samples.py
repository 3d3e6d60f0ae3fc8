"""Oriented samples: the output of point cloud processing, and the input of reconstruction."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Colors, Floats, Indices, Mask, Points
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.point_ids import build_canonical_kdtree

# A position farther than this from every sample lies in a gap in the data. Uniform random sampling
# leaves no such gap among 10⁹ points.
GAP_DISTANCE_IN_SPACINGS = 2.6
# On a single layer, at least this fraction of a sample's neighbors have a compatible normal.
MIN_ONE_SIDED_FRACTION = 0.85
# Two normals are parallel or antiparallel from this absolute cosine, about 30°.
MIN_PARALLEL_COSINE = 0.85
# Assumed bound on the noise of any point.
MAX_NOISE_IN_SIGMAS = 4.0


class OrientedSamples(NamedTuple):
    """Denoised surface points with oriented normals. Every field has one row per sample.

    Lengths are in the units of the cloud.
    """

    # The id of the input point that seeded the sample; if that point was interpolated, that of its
    # parent plus a multiple of POINT_ID_COUNT.
    ids: Indices
    points: Points
    normals: Points  # unit length
    spacings: Floats  # local distance between samples
    areas: Floats  # surface area that the sample represents
    curvatures: Floats  # unsigned rate of change of the normal, in radians per unit length
    is_one_sided: Mask  # False if the neighbors include the opposite side of a thin wall or a slit
    noise: Floats  # standard deviation of the input points about the surface
    standard_errors: Floats  # standard deviation of the sample's own position
    weights: Floats  # total weight of the input points that the sample represents
    neighbor_counts: Floats  # the k at which the DTM has a valley at the sample
    component_labels: Indices  # connected component in the neighbor graph
    viewpoints: (
        Points  # sensor position of the seed point; shape (sample_count, 0) if none is known
    )
    colors: Colors  # shape (sample_count, 0) if the cloud has no colors

    @property
    def ray_margins(self) -> Floats:
        """The distance behind the surface at which a ray must end to count as passing through."""
        return MAX_NOISE_IN_SIGMAS * self.noise + self.spacings

    def select(self, selection: Mask | Indices) -> OrientedSamples:
        """Select samples by a mask or by indices."""
        selection = np.flatnonzero(selection) if selection.dtype == bool else selection
        return OrientedSamples._make(column.take(selection, axis=0) for column in self)

    @classmethod
    def concatenate(cls, *groups: OrientedSamples) -> OrientedSamples:
        """Concatenate each field. Component labels are not renumbered."""
        return cls._make(
            np.concatenate([getattr(group, name) for group in groups]) for name in cls._fields
        )

    def sort_into_tree(self) -> tuple[OrientedSamples, KDTree]:
        """Build a k-d tree of the samples, and return them in its order, with the tree."""
        tree, indices = build_canonical_kdtree(self.points, self.ids, np.ones(len(self.ids), bool))
        return self.select(indices), tree
