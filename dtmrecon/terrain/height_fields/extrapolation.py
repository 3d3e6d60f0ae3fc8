"""Ghost sites just outside the outline, which bound every Voronoi cell inside it.

A ghost's height is z̄ + g·(x − x̄), by moving least squares (Lancaster and Salkauskas 1981). The
means are those of the nearest sites. The slope g also rests on sparser and wider samples, so that
behind a house at the edge it is measured over as long a way as it is carried.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask, Points
from dtmrecon.runtime.parallel import map_rows
from dtmrecon.spatial.duplicates import hash_points
from dtmrecon.spatial.kdtree import build_subset_kdtree
from dtmrecon.spatial.neighbors import find_neighbors
from dtmrecon.terrain.height_fields.sites import (
    SLOPE_X,
    Sites,
    compute_cell_indices,
    compute_taper_weights,
    fit_slopes,
    make_flat_sites,
)

# From each sample: enough to fit a plane on one side.
EXTRAPOLATION_NEIGHBOR_COUNT = 16
# Each sample holds one site in so many, and so reaches four times as far as the one before.
THINNINGS = (1, 16, 256)
# Weights fall as this power of the distance, so that the nearest ground decides.
FALLOFF = 6
# A plane that leaves this share of the variance, as at a cliff, may not pass its sites' heights.
ROUGH = 0.1
GHOSTS_PER_BLOCK = 4096


def find_supporting_sites(sites: Sites, places: Points) -> Mask:
    """The sites that ghosts at these places may rest on, whatever sites are added."""
    used = np.zeros(len(sites), bool)
    for _, rows, _ in _nearest_of_each_sample(sites, places):
        used[rows] = True
    return used


def extrapolate_sites(sites: Sites, places: Points) -> Sites:
    samples = list(_nearest_of_each_sample(sites, places))

    def extrapolate(block: slice) -> Floats:
        rows = [found[block] for _, found, _ in samples]
        weights = [
            thinning * compute_taper_weights(squared[block]) / (1 + squared[block]) ** (FALLOFF / 2)
            for thinning, _, squared in samples
        ]
        slopes = fit_slopes(sites[np.hstack(rows), :3], np.hstack(weights)).slopes
        near, shares = sites[rows[0], :SLOPE_X], weights[0] / weights[0].sum(axis=1, keepdims=True)
        means = np.einsum("nk,nkc->nc", shares, near)
        offsets = near[..., :3] - means[:, None, :3]
        rises = np.where(shares > 0, offsets[..., 2], 0)
        residuals = np.where(
            shares > 0, rises - np.einsum("nkx,nx->nk", offsets[..., :2], slopes), 0
        )
        left, allowed = (residuals**2).sum(axis=1), ROUGH * (rises**2).sum(axis=1)
        rough = np.divide(left, allowed, out=np.ones_like(left), where=left < allowed)
        free = ((places[block] - means[:, :2]) * slopes).sum(axis=1)
        held = free.clip(rises.min(axis=1), rises.max(axis=1))
        means[:, :2] = places[block]
        means[:, 2] += free + (held - free) * rough
        return means

    return make_flat_sites(
        np.vstack(map_rows(extrapolate, len(places), block_size=GHOSTS_PER_BLOCK))
    )


def _nearest_of_each_sample(sites: Sites, places: Points) -> Iterator[tuple[int, Indices, Floats]]:
    """Each sample's thinning, the rows of its nearest sites, and their squared distances."""
    variates = hash_points(compute_cell_indices(sites))
    for thinning in THINNINGS:
        if (members := variates % thinning == 0).any():
            tree, rows = build_subset_kdtree(sites[:, :2], members)
            found = find_neighbors(tree, places, min(EXTRAPOLATION_NEIGHBOR_COUNT, len(rows)))
            yield thinning, rows[found.indices], found.squared_distances
