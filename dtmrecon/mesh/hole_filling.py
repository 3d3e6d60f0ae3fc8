"""Hole filling with thin plates, which continue the curvature of the surrounding surface.

1. Each boundary loop gets a collar: a ring of new vertices just inside it. The whole patch is then
   free to leave the boundary with the slope of the surface.
2. The collar is triangulated and refined to the boundary's edge length.
3. The patch is faired as a thin plate under tension (see `thin_plate.py`).
4. Where it folds or intersects the mesh, it is relaxed as a membrane. If that fails, the vertices
   around the hole are relaxed too. A hole whose patch still intersects stays open.

For triangulation, refinement and fairing in this order, see Liepa,
"Filling Holes in Meshes", 2003.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dtmrecon.core.arrays import Colors, Indices, Mask, Points, normalize_rows
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.boundary_loops import BoundaryLoop, find_holes
from dtmrecon.mesh.hole_triangulation import flip_to_delaunay, refine_patches, triangulate_loop
from dtmrecon.mesh.laplacian import build_cotangent_laplacian
from dtmrecon.mesh.one_ring import (
    compute_fold_cosines,
    compute_vertex_normals,
    convert_indices_to_mask,
    dilate_vertex_mask,
    extract_incident_faces,
)
from dtmrecon.mesh.queries.intersections import find_self_intersections
from dtmrecon.mesh.thin_plate import (
    compute_bending_widths,
    compute_cap_stiffness,
    solve_membrane,
    solve_thin_plate,
)
from dtmrecon.spatial.connected_components import label_components
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import find_nearest_point

# The collar's width is the smaller of these two.
COLLAR_WIDTH_IN_EDGE_LENGTHS = 0.7
MAX_COLLAR_WIDTH_IN_DIAMETERS = 0.1
# Triangulation is quadratic in a loop's vertex count, in time and memory. Longer loops stay open.
MAX_LOOP_VERTEX_COUNT = 8000
# The second solve uses the cotangent weights of a patch that already has its shape.
THIN_PLATE_ITERATIONS = 2
# Each relaxation covers a wider area. Folds with no intersection count only in the first few.
MAX_RELAXATION_ITERATIONS, MAX_UNFOLDING_ITERATIONS = 14, 6
# From this iteration on, original vertices may move too, within this many rings of a patch.
FIRST_BOUNDARY_RELAXATION_ITERATION = 2
MAX_RELAXED_RING_COUNT = 10


class HoleFillingResult(NamedTuple):
    """A mesh with its holes filled. The original vertices and faces keep their indices."""

    mesh: Mesh
    filled_count: int
    unfilled_count: int  # the selected holes that could not be closed


class _PatchedMesh(NamedTuple):
    """A mesh whose original vertices and faces are followed by those of the patches."""

    vertices: Points
    faces: Indices
    is_new: Mask  # per vertex
    hole_indices: Indices  # per new vertex


def fill_holes(mesh: Mesh, max_diameter: float) -> HoleFillingResult:
    """Fill each hole whose diameter is at most `max_diameter`, in the mesh's units."""
    return fill_boundary_loops(mesh, find_holes(mesh, max_diameter))


def fill_boundary_loops(mesh: Mesh, loops: list[BoundaryLoop]) -> HoleFillingResult:
    """Fill `loops`, except those that are too long or whose patches would intersect the mesh."""
    holes = [loop for loop in loops if len(loop.vertex_indices) <= MAX_LOOP_VERTEX_COUNT]
    while holes:
        patched = _triangulate_holes(mesh, holes)
        _fair_patches(patched, holes, len(mesh.faces))
        if not len(failed_indices := _relax_intersections(patched)):
            return HoleFillingResult(
                _interpolate_attributes(patched, mesh), len(holes), len(loops) - len(holes)
            )
        holes = [hole for index, hole in enumerate(holes) if index not in failed_indices]
    return HoleFillingResult(mesh, 0, len(loops))


def _triangulate_holes(mesh: Mesh, holes: list[BoundaryLoop]) -> _PatchedMesh:
    """Add a collar and a refined triangulation to each hole."""
    vertex_count, normals = len(mesh.vertices), compute_vertex_normals(mesh.vertices, mesh.faces)
    collars, target_lengths, interior_faces, collar_faces, offset = [], [], [], [], 0
    for loop, diameter, _ in holes:
        positions = mesh.vertices[loop]
        edges = np.roll(positions, -1, axis=0) - positions
        lengths = np.linalg.norm(edges, axis=1)
        # The mean is weighted by length, since a trimmed boundary has many tiny edges.
        mean_length = lengths @ lengths / lengths.sum()
        inward = normalize_rows(np.cross(normals[loop], edges + np.roll(edges, 1, axis=0)))
        collars.append(
            positions
            + min(
                COLLAR_WIDTH_IN_EDGE_LENGTHS * mean_length, MAX_COLLAR_WIDTH_IN_DIAMETERS * diameter
            )
            * inward
        )
        target_lengths.append(np.full(len(loop), mean_length))
        interior_faces.append(offset + triangulate_loop(collars[-1]))
        collar_indices = vertex_count + offset + np.arange(len(loop))
        a, b, c, d = loop, np.roll(loop, -1), np.roll(collar_indices, -1), collar_indices
        collar_faces.append(np.column_stack([a, b, c, a, c, d]).reshape(-1, 3))
        offset += len(loop)
    interior = refine_patches(
        Mesh(np.concatenate(collars), np.concatenate(interior_faces)),
        np.concatenate(target_lengths),
    )
    vertices = np.concatenate([mesh.vertices, interior.vertices])
    faces = np.concatenate(
        [mesh.faces, *collar_faces, vertex_count + interior.faces], dtype=np.int32
    )
    is_new = np.arange(len(vertices)) >= vertex_count
    return _PatchedMesh(
        vertices, faces, is_new, label_components(interior.faces, len(interior.vertices))
    )


def _fair_patches(patched: _PatchedMesh, holes: list[BoundaryLoop], first_new_face: int) -> None:
    """Shape the patches as thin plates, in place. An unscanned base gets a high tension."""
    vertices, faces, is_new, hole_indices = patched
    radii, cosines = np.array([(hole.diameter / 2, hole.cap_cosine) for hole in holes]).T
    tension = np.zeros(len(vertices))
    tension[is_new] = (
        compute_bending_widths(radii, compute_cap_stiffness(cosines))[hole_indices] ** -2
    )
    for _ in range(THIN_PLATE_ITERATIONS):
        vertex_indices, local_faces = extract_incident_faces(
            dilate_vertex_mask(is_new, faces), faces
        )
        positions = vertices[vertex_indices] - vertices[vertex_indices[0]]
        laplacian = build_cotangent_laplacian(positions, local_faces)
        # The system divides by vertex areas, so unclamped boundary slivers would dominate it.
        mean_areas = laplacian.average_neighbors(
            laplacian.average_neighbors(laplacian.vertex_areas)
        )
        clamped_laplacian = laplacian._replace(
            vertex_areas=np.maximum(laplacian.vertex_areas, mean_areas / 2)
        )
        vertices[is_new] += solve_thin_plate(
            positions, clamped_laplacian, is_new[vertex_indices], tension[vertex_indices]
        )
        faces[first_new_face:] = flip_to_delaunay(
            vertices, faces[first_new_face:], len(is_new) - len(hole_indices)
        )


def _relax_intersections(patched: _PatchedMesh) -> Indices:
    """Relax folds and intersections in place, and return the holes that still intersect."""
    vertices, faces, is_new, hole_indices = patched
    can_be_freed = (
        dilate_vertex_mask(is_new, faces, MAX_RELAXED_RING_COUNT)
        & build_cotangent_laplacian(vertices, faces).interior_mask
    )
    is_free, is_changed = is_new.copy(), is_new
    for iteration in range(MAX_RELAXATION_ITERATIONS + 1):
        intersecting_faces = faces[find_self_intersections(vertices, faces, is_changed)]
        is_intersecting = convert_indices_to_mask(
            intersecting_faces[is_free[intersecting_faces].any(axis=1)], len(is_free)
        )
        if iteration >= FIRST_BOUNDARY_RELAXATION_ITERATION:
            is_free |= (
                dilate_vertex_mask(
                    is_intersecting, faces, (iteration - FIRST_BOUNDARY_RELAXATION_ITERATION) // 2
                )
                & can_be_freed
            )
        is_moving = dilate_vertex_mask(is_intersecting, faces, 1 + iteration // 2) & is_free
        if iteration < MAX_UNFOLDING_ITERATIONS:
            is_folded = (
                convert_indices_to_mask(
                    faces[compute_fold_cosines(vertices, faces) < 0], len(is_free)
                )
                & is_new
            )
            is_moving |= (
                dilate_vertex_mask(is_folded, faces, 2 * iteration // MAX_UNFOLDING_ITERATIONS)
                & is_new
            )
        if iteration == MAX_RELAXATION_ITERATIONS or not is_moving.any():
            break
        vertices[is_moving] += solve_membrane(vertices, faces, is_moving)
        is_changed = is_moving | is_intersecting
    tree = build_kdtree(vertices[is_new])
    return np.unique(
        hole_indices[tree.order[find_nearest_point(tree, vertices[is_intersecting])[0]]]
    )


def _interpolate_attributes(patched: _PatchedMesh, mesh: Mesh) -> Mesh:
    """Extend the normals and the colors of `mesh`, if it has them, to the patches."""
    vertices, faces, is_new, _ = patched
    normals = None
    if mesh.normals is not None:
        normals, is_unchanged = (
            compute_vertex_normals(vertices, faces),
            ~dilate_vertex_mask(is_new, faces, MAX_RELAXED_RING_COUNT),
        )
        normals[is_unchanged] = mesh.normals[is_unchanged[~is_new]]
    colors = None if mesh.colors is None else _interpolate_colors(mesh.colors, faces, is_new)
    return replace(mesh, vertices=vertices, faces=faces, normals=normals, colors=colors)


def _interpolate_colors(colors: Colors, faces: Indices, is_new: Mask) -> Colors:
    """Extend `colors` to the new vertices by harmonic interpolation."""
    values = np.zeros((len(is_new), 3))
    values[~is_new] = colors
    values[is_new] = solve_membrane(values, faces, is_new)
    return values.round().astype(np.uint8)
