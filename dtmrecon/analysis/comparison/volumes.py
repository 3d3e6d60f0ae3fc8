"""Exact cut and fill volumes between two triangulated height fields.

With the height difference h(x, y) = z_after − z_before, over the region that both surfaces cover,

    fill = ∫ max(h, 0) dx dy,    cut = ∫ max(−h, 0) dx dy

h is linear wherever a triangle of one surface overlaps a triangle of the other in the xy plane, so
both integrals are exact sums over those convex polygons.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dtmrecon.core.arrays import Floats
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.queries.bvh_traversal import BVH
from dtmrecon.mesh.queries.planar_overlay import build_planar_bvh, integrate_overlay
from dtmrecon.mesh.sampling import compute_area_vectors
from dtmrecon.runtime.parallel import map_rows

# The fraction of its projected area over which a height field may have several heights, since
# simplification leaves a few overhangs at cliffs and walls.
MAX_OVERHANG_FRACTION = 0.02
# Triangles that are sampled to detect overhangs, and to detect a second layer above or below.
ORIENTATION_PROBE_COUNT, LAYER_PROBE_COUNT = 20_000, 1000
FACES_PER_BLOCK = 8192


@dataclass(frozen=True)
class CutFillVolumes:
    """The volumes between an earlier and a later surface, in the cube of the horizontal unit.

    Attributes
    ----------
    cut : float
        The volume where the later surface is lower.
    fill : float
        The volume where the later surface is higher.
    net : float
        `fill - cut`.
    area : float
        The area in the xy plane that both surfaces cover.
    """

    cut: float
    fill: float
    net: float
    area: float


def compute_cut_and_fill(before: Mesh, after: Mesh) -> CutFillVolumes | None:
    """Compute the volumes from `before` to `after`; None unless both are height fields.

    The faces of either mesh may point up or down.
    """
    if not (_has_uniform_orientation(before) and _has_uniform_orientation(after)):
        return None
    # The larger triangles query a BVH of the smaller ones, whose bounding boxes are tighter.
    coarse, fine = sorted((before, after), key=lambda mesh: len(mesh.faces))
    if not _is_single_layer(coarse, build_planar_bvh(coarse)):
        return None
    if not _is_single_layer(fine, bvh := build_planar_bvh(fine)):
        return None

    def integrate_block(block: slice) -> Floats:
        triangles = coarse.vertices.take(coarse.faces[block], axis=0)
        return integrate_overlay(bvh, triangles).sum(axis=0)

    block_sums = map_rows(
        integrate_block, len(coarse.faces), block_size=FACES_PER_BLOCK, label="Measuring volumes"
    )
    # All three sums are negative if the meshes have opposite orientations.
    area, fine_above, fine_below = np.abs(np.sum(block_sums, axis=0)).tolist()
    if np.array_equal(before.vertices, after.vertices) and np.array_equal(
        before.faces, after.faces
    ):
        fine_above = fine_below = 0.0  # at overhangs, the terms cancel only approximately
    fill, cut = (fine_above, fine_below) if coarse is before else (fine_below, fine_above)
    return CutFillVolumes(cut, fill, fill - cut, area)


def _has_uniform_orientation(mesh: Mesh) -> bool:
    """Test cheaply whether nearly all faces point up, or down. Solids and rooms fail this."""
    probe_faces = mesh.faces[:: 1 + len(mesh.faces) // ORIENTATION_PROBE_COUNT]
    areas = compute_area_vectors(Mesh(mesh.vertices, probe_faces))[:, 2]
    minority_area, majority_area = sorted((areas[areas > 0].sum(), -areas[areas < 0].sum()))
    return bool(minority_area < MAX_OVERHANG_FRACTION * majority_area)


def _is_single_layer(mesh: Mesh, bvh: BVH) -> bool:
    """Test whether the mesh's projection covers each of a sample of its triangles only once."""
    areas = np.abs(compute_area_vectors(mesh)[:, 2])
    thresholds = (np.arange(LAYER_PROBE_COUNT) + 0.5) * areas.sum() / LAYER_PROBE_COUNT
    probes, multiplicities = np.unique(
        np.cumsum(areas).searchsorted(thresholds), return_counts=True
    )
    triangles = mesh.vertices.take(mesh.faces[probes], axis=0)
    layer_counts = np.abs(integrate_overlay(bvh, triangles)[:, 0]) / areas[probes]
    return bool(
        np.average(np.abs(layer_counts - 1), weights=multiplicities) < 2 * MAX_OVERHANG_FRACTION
    )
