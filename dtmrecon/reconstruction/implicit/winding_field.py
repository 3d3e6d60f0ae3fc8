"""The global inside/outside field: the winding number of all the samples.

With aᵢ, pᵢ and nᵢ the area, the position and the normal of sample i, the winding number

    w(x) = Σ aᵢ (pᵢ − x) · nᵢ / (4π |pᵢ − x|³)

is 1 inside a solid and 0 outside it, so the level set w = ½ spans the gaps in the data (Barill et
al., "Fast Winding Numbers for Soups and Clouds", 2018). The winding deficit of a sample is ½ − w
there. It is positive where the level set fails to enclose the sample, as on a thin wall.
"""

from __future__ import annotations

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.pointcloud.orientation.coarse_field import COARSE_FIELD_RADIUS_IN_SPACINGS
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.reconstruction.implicit.area_calibration import calibrate_areas
from dtmrecon.reconstruction.implicit.enclosure import (
    is_nearly_closed,
)
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbor_graph import NeighborGraph, compute_regional_quantiles
from dtmrecon.spatial.neighbors import find_nearest_point
from dtmrecon.spatial.planes import compute_row_dots
from dtmrecon.spatial.winding_number import BOUNDARY_WINDING_TOLERANCE, FastWindingNumber

# After this much smoothing on the neighbor graph, noise alone leaves no sample off the level set.
DEFICIT_SMOOTHING_ITERATIONS = 3
# The thin-wall weight rises from 0 at this winding deficit to 1 at twice this deficit.
THIN_WALL_DEFICIT = 0.11
# A one-sided sample is on a thin wall only near samples with this deficit, which the boundary of a
# hole does not reach.
STRONG_DEFICIT = 0.35
# "Near" means that at least this fraction of its smoothed neighborhood has a strong deficit.
MIN_STRONG_DEFICIT_FRACTION = 0.05
# Whether an open component bounds a solid is decided over regions of this many k-d tree leaves,
# which are larger than a protrusion such as an ear.
REGION_LEAF_COUNT = 48


class WindingField:
    """The solids that the samples enclose, as a level set of their winding number.

    Parameters
    ----------
    samples : in the order of `tree`; for a large cloud, the coarse samples
    is_component_closed : shape (component_count,)

    Attributes
    ----------
    Each of these has shape (sample_count,).

    is_closed : the sample's component is closed, up to gaps
        Closed samples have a winding number of their own, so their gaps close whatever else is in
        the scene.
    is_solid : the sample bounds a solid, as does also the face of a bust that is open below
    is_exposed : the sample is closed, but lies on an open surface that the level set leaves outside
    thin_wall_weights : from 0 to 1, how far the sample's wall is too thin for the level set
    component_sizes : the number of samples in the sample's component
    """

    def __init__(self, samples: OrientedSamples, tree: KDTree, is_component_closed: Mask) -> None:
        self.tree, self.spacings, labels = tree, samples.spacings, samples.component_labels
        self.is_closed = is_component_closed[labels]
        self.component_sizes = np.bincount(labels)[labels]
        # `_sources` and `_levels` have one entry for the open samples and one for the closed ones.
        self._winding, self._sources = FastWindingNumber(tree, samples.spacings), {}
        self.samples = samples
        has_zero_normal_sum = is_nearly_closed(samples.normals, samples.areas, labels)
        self._levels = {}
        deviations = np.empty(len(labels))  # w minus its level
        for is_closed in np.unique(self.is_closed):
            is_member = self.is_closed == is_closed
            dipoles = samples.normals * (samples.areas * is_member)[:, None]
            values = self._winding.evaluate_at_samples(dipoles)[0]
            # The solid lies outside a closed room, so w runs from −1 to 0 and the level is −½.
            is_room = (
                is_closed and values @ (samples.areas * is_member * has_zero_normal_sum[labels]) < 0
            )
            self._levels[is_closed] = -0.5 if is_room else 0.5
            deviations[is_member] = values[is_member] - self._levels[is_closed]
            if is_closed:
                graph = NeighborGraph(tree)
            if is_closed and not is_room and has_zero_normal_sum[labels[is_member]].all():
                areas = calibrate_areas(samples, graph, self._winding, is_member, values - 0.5)
                dipoles = samples.normals * areas[:, None]
            self._sources[is_closed] = self._winding.build_sources(dipoles)
        self.is_solid, self.is_exposed = self.is_closed.copy(), np.zeros_like(self.is_closed)
        self.thin_wall_weights: Floats = np.zeros(len(labels))
        if self.is_closed.any():
            deficits = -graph.smooth(deviations, DEFICIT_SMOOTHING_ITERATIONS) * self.is_closed
            self.is_exposed = ~has_zero_normal_sum[labels] & (deficits > THIN_WALL_DEFICIT)
            # The deficit is weak where a thin wall joins its body, so the neighbors decide there.
            is_near_strong_deficit = (
                graph.smooth(deficits > STRONG_DEFICIT, 2 * DEFICIT_SMOOTHING_ITERATIONS)
                > MIN_STRONG_DEFICIT_FRACTION
            )
            is_thin = ~samples.is_one_sided | has_zero_normal_sum[labels] & is_near_strong_deficit
            self.thin_wall_weights = is_thin * np.clip(deficits / THIN_WALL_DEFICIT - 1, 0, 1)
        if not self.is_closed.all():
            probe_indices = tree.leaf_offsets[:-1]
            regional_deviations = compute_regional_quantiles(
                tree.points[probe_indices], deviations[probe_indices], REGION_LEAF_COUNT, tree
            )
            self.is_solid |= np.abs(regional_deviations) < BOUNDARY_WINDING_TOLERANCE

    def find_coarse_samples(self, tree: KDTree) -> tuple[Indices, Mask]:
        """Find the nearest of this field's samples to each point of `tree`.

        Returns
        -------
        coarse_indices : shape (point_count,)
        is_represented : shape (point_count,), whether that sample is near enough to apply
            A tile of finer samples may contain small objects that the coarse samples lack.
        """
        if tree is self.tree:
            return np.arange(len(tree.points)), np.ones(len(tree.points), bool)
        coarse_indices, distances = find_nearest_point(self.tree, tree.points)
        heights = np.abs(
            compute_row_dots(
                tree.points - self.tree.points[coarse_indices], self.samples.normals[coarse_indices]
            )
        )
        radii = COARSE_FIELD_RADIUS_IN_SPACINGS * self.spacings[coarse_indices]
        return coarse_indices, np.maximum(distances, 2 * heights) < radii

    def estimate_signed_distances(
        self, queries: Points, coarse_indices: Indices, query_mask: Mask
    ) -> Floats:
        """Estimate the signed distance to the level set by one Newton step, (½ − w) / |∇w|.

        Parameters
        ----------
        queries : shape (query_count, 3), in consecutive groups of eight nearby points
            Each group is evaluated whole, so a result does not depend on the rest of `query_mask`.
        coarse_indices : shape (query_count,), the sample that selects the open or the closed field
        query_mask : shape (query_count,), the queries to evaluate; the others get 0
        """
        distances = np.zeros(len(queries))
        for is_closed, sources in self._sources.items():
            is_selected = query_mask & (self.is_closed[coarse_indices] == is_closed)
            is_evaluated = np.repeat(is_selected.reshape(-1, 8).any(axis=1), 8)
            values, gradients = self._winding.evaluate_at_queries(
                sources, queries[is_evaluated], group_size=8
            )
            newton_steps = (self._levels[is_closed] - values) / (
                np.linalg.norm(gradients, axis=1) + 1e-300
            )
            distances[is_selected] = newton_steps[is_selected[is_evaluated]]
        return distances
