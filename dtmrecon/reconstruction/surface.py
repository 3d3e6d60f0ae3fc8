"""The sequence of steps from oriented samples to a triangle mesh through them.

Each tile is processed in two passes. The caps are solved between the passes, since one gap may
extend over many tiles. Samples that fit in memory are the case of one tile.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dtmrecon.core.arrays import Floats, Indices, Mask
from dtmrecon.core.errors import NoSurfaceError
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.connectivity import extract_submesh
from dtmrecon.mesh.nonmanifold_vertices import split_nonmanifold_vertices
from dtmrecon.mesh.texture.color_transfer import blend_nearest_colors
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.reconstruction.caps import (
    CapDisplacements,
    GapMesh,
    apply_cap_displacements,
    extract_gap_neighborhood,
    find_gap_vertices,
    solve_cap_displacements,
)
from dtmrecon.reconstruction.contouring import compute_adaptive_voxel_sizes, contour_implicit_field
from dtmrecon.reconstruction.creases import sharpen_creases
from dtmrecon.reconstruction.fairing import fair_mesh
from dtmrecon.reconstruction.implicit.closure import (
    classify_closed_components,
    compute_max_gap_widths,
)
from dtmrecon.reconstruction.implicit.field import ImplicitField
from dtmrecon.reconstruction.implicit.octree import OctreeRoot, fit_octree_root, snap_voxel_size
from dtmrecon.reconstruction.implicit.winding_field import WindingField
from dtmrecon.reconstruction.postprocessing import measure_interpolated_area
from dtmrecon.reconstruction.repair import remove_nonmanifold_edges, repair_mesh
from dtmrecon.reconstruction.small_components import find_spurious_components
from dtmrecon.reconstruction.tiling import SampleTile, TiledSamples
from dtmrecon.reconstruction.trimming import trim_open_surface
from dtmrecon.reconstruction.wall_completion import infer_wall_samples
from dtmrecon.spatial.connected_components import label_components
from dtmrecon.spatial.kdtree import KDTree
from dtmrecon.spatial.neighbors import find_nearest_point

logger = logging.getLogger(__name__)


class SurfaceResult(NamedTuple):
    """The reconstructed surface, before its tiles are joined."""

    tile_meshes: list[Any]  # one result of `SampleTile.extract_owned_mesh` per tile
    voxel_size: float  # the requested size, or the median of the adaptive sizes
    interpolated_area_fraction: float  # the fraction of the area that spans gaps in the samples


class _GlobalModel(NamedTuple):
    """The data that is computed once from the coarse samples, and shared by all tiles."""

    winding_field: WindingField
    octree_root: OctreeRoot
    max_gap_widths: Floats  # per coarse sample; a wider gap gets a membrane-like cap
    wall_samples: OrientedSamples  # inferred on the unscanned sides of thin walls


class _InitialMesh(NamedTuple):
    """A tile's mesh after the first pass. Each array has shape (vertex_count,)."""

    mesh: Mesh
    sample_distances: Floats  # to the nearest sample, in spacings
    is_boundary: Mask
    is_open: Mask  # whether the vertex's component is to be trimmed to the data
    is_in_gap: Mask  # whether the vertex may lie on a cap


class _ContouredTile(NamedTuple):
    """The result of the first pass."""

    fetch_initial_mesh: Callable[[], _InitialMesh]
    gaps: GapMesh  # the faces in and around gaps that the tile owns


class _RefinedTile(NamedTuple):
    """The result of the second pass."""

    owned_mesh: Any  # from `SampleTile.extract_owned_mesh`
    interpolated_area: float
    total_area: float


def reconstruct_surface(
    tiled_samples: TiledSamples,
    *,
    surface: str = "auto",
    voxel_size: float | None = None,
    max_gap: float = 0.15,
) -> SurfaceResult:
    """Reconstruct a triangle mesh through oriented samples.

    Parameters
    ----------
    tiled_samples : the samples, in memory or on disk
    surface : "closed", "open", or "auto" to decide for each component
    voxel_size : the octree's leaf size in the input's units, or None to adapt it to the samples
    max_gap : a fraction of a component's box diagonal
        "auto" leaves a component with a wider gap open. "closed" gives such a gap a membrane-like
        cap.

    Raises
    ------
    NoSurfaceError : if the mesh is empty
    """
    # Global decisions, on the coarse samples.
    coarse_samples, coarse_tree, wall_samples, is_closed = _close_components(
        *tiled_samples.build_coarse_samples(), surface, max_gap
    )
    tiles = tiled_samples.split_into_tiles(voxel_size, has_closed_components=bool(is_closed.any()))
    median_voxel_size = _choose_voxel_size(tiled_samples, voxel_size)
    octree_root = fit_octree_root(
        coarse_samples.points,
        coarse_samples.spacings,
        median_voxel_size,
        tiled_samples.cloud_bounds[0],
        is_uniform=voxel_size is not None,
    )
    max_gap_widths = compute_max_gap_widths(
        coarse_samples, max_gap if surface == "closed" else np.inf
    )
    winding_field = WindingField(coarse_samples, coarse_tree, is_closed)
    fetch_model = tiled_samples.broadcast_value(
        "model", _GlobalModel(winding_field, octree_root, max_gap_widths, wall_samples)
    )
    del coarse_samples, coarse_tree, winding_field, max_gap_widths

    # First pass: contour each tile. Then solve the caps of all tiles together.
    contoured_tiles = tiled_samples.execute(partial(_contour_tile, fetch_model), tiles, "meshing")
    mesh_fetchers, gaps = zip(*contoured_tiles, strict=True)
    fetch_caps = tiled_samples.broadcast_value("caps", solve_cap_displacements(gaps))
    del contoured_tiles, gaps

    # Second pass: cap, trim, repair and fair each tile.
    tasks = list(zip(tiles, mesh_fetchers, strict=True))
    refined_tiles = tiled_samples.execute(
        partial(_refine_tile, fetch_model, fetch_caps), tasks, "fitting the mesh"
    )
    return _collect_tiles(refined_tiles, median_voxel_size, is_requested_size=bool(voxel_size))


def resolve_voxel_size(
    samples: OrientedSamples, resolution: int | None, voxel_size: float | None
) -> float | None:
    """Return the voxel size that `resolution` or else `voxel_size` requests; None if neither does.

    `resolution` is the number of grid nodes along the longest side of the samples' bounding box.
    """
    if resolution is None:
        return voxel_size
    return float(np.ptp(samples.points, axis=0).max() / (resolution - 1))


def _close_components(
    samples: OrientedSamples, tree: KDTree, surface: str, max_gap: float
) -> tuple[OrientedSamples, KDTree, OrientedSamples, Mask]:
    """Decide which components are closed, and complete the thin walls of those.

    Returns
    -------
    samples, tree : with the inferred samples
    wall_samples : the inferred samples alone
    is_closed : shape (component_count,)
    """
    wall_samples = infer_wall_samples(samples, tree)
    completed = _append_samples(samples, tree, wall_samples)
    is_closed = classify_closed_components(*completed, surface, max_gap)
    if not (is_kept := is_closed[wall_samples.component_labels]).all():
        wall_samples = wall_samples.select(is_kept)
        completed = _append_samples(samples, tree, wall_samples)
    return *completed, wall_samples, is_closed


def _append_samples(
    samples: OrientedSamples, tree: KDTree, new_samples: OrientedSamples
) -> tuple[OrientedSamples, KDTree]:
    if not len(new_samples.ids):
        return samples, tree
    return OrientedSamples.concatenate(samples, new_samples).sort_into_tree()


def _choose_voxel_size(tiled_samples: TiledSamples, requested_size: float | None) -> float:
    """Return `requested_size`, or else the median of the adaptive voxel sizes."""
    if requested_size:
        logger.info("Voxel size: %.4g everywhere, as requested", requested_size)
        return requested_size
    sizes = compute_adaptive_voxel_sizes(tiled_samples.subsample)
    median_size = snap_voxel_size(float(np.median(sizes)), tiled_samples.cloud_bounds)
    logger.info(
        "Voxel size: adapted to the sample spacing and curvature, with a median of %.4g",
        median_size,
    )
    return median_size


def _contour_tile(fetch_model: Callable[[], _GlobalModel], tile: SampleTile) -> _ContouredTile:
    """Run the first pass: contour the field, sharpen the creases and locate the gaps."""
    model = fetch_model()
    samples, tree = _append_samples(*tile.load_samples(), model.wall_samples)
    field = ImplicitField(samples, tree, model.winding_field)

    mesh = contour_implicit_field(field, model.octree_root, tile.clip_octree_nodes)
    mesh, is_boundary = remove_nonmanifold_edges(mesh)
    mesh, nearest_indices, distances = sharpen_creases(mesh, samples, tree)
    logger.info("Contouring: %d faces from %d samples", len(mesh.faces), len(samples.ids))

    is_on_slab = field.is_on_backing_slab(nearest_indices, distances)
    distances = _convert_to_spacings(distances, nearest_indices, samples, model.octree_root)
    is_open = _find_open_vertices(mesh, ~field.is_closed[nearest_indices], is_boundary)
    is_spurious = find_spurious_components(mesh, field, nearest_indices, distances)
    cap_distances = distances * ~(is_open | is_on_slab | is_spurious)
    is_in_gap = find_gap_vertices(mesh.faces, cap_distances, is_boundary)
    gaps = GapMesh(
        replace(mesh, normals=samples.normals[nearest_indices]),
        cap_distances,
        model.max_gap_widths[field.coarse_indices[nearest_indices]],
    )
    return _ContouredTile(
        tile.store_intermediate(_InitialMesh(mesh, distances, is_boundary, is_open, is_in_gap)),
        extract_gap_neighborhood(gaps, is_in_gap, tile.select_owned_faces),
    )


def _refine_tile(
    fetch_model: Callable[[], _GlobalModel],
    fetch_caps: Callable[[], CapDisplacements],
    task: tuple[SampleTile, Callable[[], _InitialMesh]],
) -> _RefinedTile:
    """Run the second pass: cap, trim, repair, color and fair a tile's initial mesh."""
    model, (tile, fetch_initial_mesh) = fetch_model(), task
    measured = tile.load_samples()
    samples, tree = _append_samples(*measured, model.wall_samples)
    field = ImplicitField(samples, tree, model.winding_field)
    mesh, distances, is_boundary, is_open, is_in_gap = fetch_initial_mesh()

    mesh = apply_cap_displacements(mesh, is_in_gap, fetch_caps())
    if is_open.any():
        mesh = trim_open_surface(
            mesh, samples, tree, distances, is_open, is_boundary, model.winding_field.samples
        )
        mesh = split_nonmanifold_vertices(mesh)[0]
    else:
        logger.info("Trimming: skipped, since no component of the mesh is open")
    mesh = repair_mesh(mesh, samples, tree, field.is_closed)
    mesh, nearest_indices = _remove_spurious_components(mesh, field, model.octree_root)
    if samples.colors.shape[1]:
        mesh = replace(mesh, colors=blend_nearest_colors(tree, samples.colors, mesh.vertices))
    # Fairing is not strictly local, so tiles are cut and matched by the positions before it.
    matching_positions, owned_faces = mesh.vertices, mesh.faces[tile.select_owned_faces(mesh)]
    mesh = fair_mesh(mesh, samples, nearest_indices)
    return _RefinedTile(
        tile.extract_owned_mesh(mesh, matching_positions),
        *measure_interpolated_area(Mesh(mesh.vertices, owned_faces), *measured),
    )


def _collect_tiles(
    tiles: list[_RefinedTile], voxel_size: float, *, is_requested_size: bool
) -> SurfaceResult:
    """Combine the results of the tiles, and reject an empty surface."""
    meshes, interpolated_areas, total_areas = zip(*tiles, strict=True)
    if not any(total_areas):
        hint = (
            "lower --voxel-size or raise --resolution"
            if is_requested_size
            else "try --surface open"
        )
        raise NoSurfaceError(f"the isosurface is empty at a voxel size of {voxel_size:.3g}; {hint}")
    return SurfaceResult(list(meshes), voxel_size, sum(interpolated_areas) / sum(total_areas))


def _find_open_vertices(mesh: Mesh, is_near_open_sample: Mask, is_boundary: Mask) -> Mask:
    """Mark the mesh components that have a boundary vertex whose nearest sample is open.

    A closed object that merges with an open surface is therefore open too.
    """
    if not is_near_open_sample.any():
        return is_near_open_sample
    labels = label_components(mesh.faces, len(is_boundary))
    return (np.bincount(labels, is_near_open_sample & is_boundary) > 0)[labels]


def _remove_spurious_components(
    mesh: Mesh, field: ImplicitField, octree_root: OctreeRoot
) -> tuple[Mesh, Indices]:
    """Return the mesh without its spurious components, and each vertex's nearest sample."""
    nearest_indices, distances = find_nearest_point(field.tree, mesh.vertices)
    distances = _convert_to_spacings(distances, nearest_indices, field.samples, octree_root)
    is_spurious = find_spurious_components(mesh, field, nearest_indices, distances)
    if is_spurious.any():
        logger.info(
            "Removed %d vertices on components that cover too few samples", is_spurious.sum()
        )
    mesh = extract_submesh(mesh, mesh.faces[~is_spurious[mesh.faces[:, 0]]])
    return mesh, nearest_indices[~is_spurious]


def _convert_to_spacings(
    distances: Floats, nearest_indices: Indices, samples: OrientedSamples, octree_root: OctreeRoot
) -> Floats:
    """Divide by the nearest sample's spacing, or by the requested voxel size if that is larger."""
    return distances / np.maximum(samples.spacings[nearest_indices], octree_root.voxel_size or 0)
