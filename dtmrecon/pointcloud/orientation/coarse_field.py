"""The dipole field through which a coarse level imposes its orientation on finer samples."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Mask, Points, normalize_rows
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.spatial.kdtree import KDTree, build_kdtree
from dtmrecon.spatial.neighbors import find_nearest_point
from dtmrecon.spatial.winding_number import FastWindingNumber

# A coarse field is valid within this many of its own spacings from its dipoles.
COARSE_FIELD_RADIUS_IN_SPACINGS = 3.0
# On a wall the field is sharper than the default, so that it resolves one that is a spacing thick.
WALL_SOFTENING_FACTOR = 0.75


class FieldDirections(NamedTuple):
    """A coarse field at finer points, with one row per point."""

    directions: Points  # unit vectors toward the front
    is_solid: Mask  # whether the direction is the normal of a solid
    is_wall: Mask  # whether that solid is a thin wall
    is_unresolved: Mask  # whether the point is beyond the field, or on a solid too thin for it
    spacings: Floats  # of the nearest dipole; infinite beyond the field's radius


class CoarseDipoleField(NamedTuple):
    """Dipoles on a coarse level, in tree order."""

    tree: KDTree
    moments: Points  # in units of area
    spacings: Floats
    bounds_solid: Mask  # whether the dipole's field is valid on both sides of the surface
    is_wall: Mask  # whether it bounds a thin wall
    is_unresolved: Mask  # whether its solid is too thin to have an interior at this level

    def evaluate_winding(self, queries: Points, mask: Mask | bool = True) -> tuple[Floats, Points]:
        """Evaluate w and ∇w of the dipoles in `mask`, at `queries` in the order of a tree."""
        winding = FastWindingNumber(
            self.tree, self.spacings * np.where(self.is_wall, WALL_SOFTENING_FACTOR, 1)
        )
        sources = winding.build_sources(self.moments * np.reshape(mask, (-1, 1)))
        return winding.evaluate_at_queries(sources, queries, group_size=16)

    def evaluate_directions(self, queries: Points) -> FieldDirections:
        """Evaluate −∇w on a solid, and elsewhere the nearest dipole, at `queries` in tree order."""
        nearest, distances = find_nearest_point(self.tree, queries)
        is_covered = distances < COARSE_FIELD_RADIUS_IN_SPACINGS * self.spacings[nearest]
        directions = normalize_rows(self.moments).take(nearest, axis=0)
        if (is_solid := self.bounds_solid[nearest] & is_covered).any():
            directions[is_solid] = -normalize_rows(self.evaluate_winding(queries[is_solid])[1])
        return FieldDirections(
            directions,
            is_solid,
            is_solid & self.is_wall[nearest],
            self.is_unresolved[nearest] | ~is_covered,
            np.where(is_covered, self.spacings[nearest], np.inf),
        )

    def compute_external_winding(self, tree: KDTree) -> Floats | float:
        """Evaluate w at the points of `tree`, for the dipoles over one spacing from all of them."""
        nearest, distances = find_nearest_point(
            tree, self.tree.points, max_distance=self.spacings.max()
        )
        is_external = (nearest < 0) | (distances > self.spacings)
        return self.evaluate_winding(tree.points, is_external)[0] if is_external.any() else 0.0


def build_coarse_field(
    samples: OrientedSamples, tree: KDTree, dipoles: CoarseDipoleField | None
) -> CoarseDipoleField:
    """Build the field that orients the tiles of a cloud, from its coarse samples.

    A solid is represented by its dipoles, which resolve both sides of a wall that is too thin for
    the samples. An open surface is represented by the samples, which are finer.

    Parameters
    ----------
    samples : in the order of `tree`
    dipoles : the field that oriented `samples`; None if priors did
    """
    moments = samples.normals * samples.areas[:, None]
    field = CoarseDipoleField(tree, moments, samples.spacings, *np.zeros((3, len(moments)), bool))
    if dipoles is None:
        return field
    is_open = ~dipoles.bounds_solid[find_nearest_point(dipoles.tree, samples.points)[0]]
    tree = build_kdtree(
        np.vstack([dipoles.tree.points[dipoles.bounds_solid], tree.points[is_open]])
    )
    columns = (
        np.concatenate([solid_values[dipoles.bounds_solid], open_values[is_open]])[tree.order]
        for solid_values, open_values in zip(dipoles[1:], field[1:], strict=True)
    )
    return CoarseDipoleField(tree, *columns)
