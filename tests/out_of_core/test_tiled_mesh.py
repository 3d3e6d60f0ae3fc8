"""Joining, seam repair, component removal and simplification of a tiled mesh."""

from dataclasses import asdict

import numpy as np
import pytest
from support.solids import (
    assert_valid_mesh,
    concatenate_meshes,
    count_self_intersections,
    make_square,
    make_tetrahedron,
    make_torus,
    transform_mesh,
)

from dtmrecon import InputError, Mesh
from dtmrecon.mesh.one_ring import compute_vertex_normals
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.statistics import compute_mesh_statistics
from dtmrecon.out_of_core import tiled_mesh
from dtmrecon.out_of_core.executor import open_executor
from dtmrecon.out_of_core.seams import save_owned_faces
from dtmrecon.reconstruction.postprocessing import (
    POSTPROCESSING_BYTES_PER_FACE,
    select_small_components,
)

TORUS = make_torus(120, 40)


@pytest.fixture
def make_tiled_mesh(tmp_path):
    """A factory that takes each tile's copy of a mesh. Each tile owns a sector about the z axis."""

    def split_into_sectors(tile_meshes):
        tiles = []
        for index, mesh in enumerate(tile_meshes):
            mesh = Mesh(
                mesh.vertices, mesh.faces, compute_vertex_normals(mesh.vertices, mesh.faces)
            )
            x, y, _ = mesh.vertices[mesh.faces].mean(axis=1).T
            is_owned = (np.arctan2(y, x) + 0.01) % (2 * np.pi) * len(tile_meshes) // (
                2 * np.pi
            ) == index
            tiles.append(
                save_owned_faces(str(tmp_path / str(index)), mesh, mesh.vertices, is_owned)
            )
        with open_executor(None, tmp_path, process_count=1) as execute:
            return tiled_mesh.TiledMesh(tiles, execute, tmp_path)

    return split_into_sectors


def join_and_verify(tiles):
    """Join the tiles, and assert that the combined statistics are those of the mesh."""
    mesh, statistics = tiles.join_tiles()
    for name, value in asdict(compute_mesh_statistics(mesh)).items():
        assert getattr(statistics, name) == (pytest.approx(value, rel=1e-3) if value else value)
    return mesh


@pytest.mark.parametrize("seed", range(4))
def test_seam_repair_closes_gaps(make_tiled_mesh, seed):
    random = np.random.default_rng(seed)
    shape = TORUS.vertices.shape
    perturbations = [
        random.uniform(-0.008, 0.008, shape) * (random.random((shape[0], 1)) < 0.15) for _ in "abc"
    ]
    tile_meshes = [
        Mesh(TORUS.vertices + perturbation, TORUS.faces) for perturbation in perturbations
    ]
    mesh = join_and_verify(make_tiled_mesh(tile_meshes))
    assert_valid_mesh(mesh, closed_count=1, genus=1)
    assert find_closest_faces(TORUS, mesh.vertices)[0].max() < 0.06


def test_tiles_with_no_shared_edge_join_without_intersections(make_tiled_mesh):
    tile_meshes = [
        transform_mesh(make_square(nodes_per_side=nodes), [-0.5, -0.5, 0]) for nodes in (40, 43)
    ]
    tile_meshes[1].vertices[:, 2] = 0.002 * (-1) ** np.arange(43**2)
    mesh = join_and_verify(make_tiled_mesh(tile_meshes))
    assert (
        not count_self_intersections(mesh)
        and compute_mesh_statistics(mesh).manifold
        and compute_mesh_statistics(mesh).area > 0.85
    )


def test_largest_ranks_components_by_area_over_all_tiles(make_tiled_mesh):
    scene = concatenate_meshes(TORUS, transform_mesh(make_tetrahedron(), [4, 4, 0], 1.5))
    tiles = make_tiled_mesh([scene] * 6)
    assert max(len(tile_mesh.faces) for tile_mesh in tiles.iter_meshes()) < len(TORUS.faces) / 4
    assert tiles.drop_components(lambda areas: select_small_components(areas, largest=True)) == 1
    assert compute_mesh_statistics(join_and_verify(tiles)).area == pytest.approx(
        compute_mesh_statistics(TORUS).area
    )


@pytest.mark.parametrize(
    ("tile_count", "max_faces", "max_error"), [(2, 300, None), (8, 3000, None), (8, None, 0.01)]
)
def test_simplify_stays_within_memory_budget(
    make_tiled_mesh, monkeypatch, tile_count, max_faces, max_error
):
    monkeypatch.setattr(
        tiled_mesh, "get_memory_budget", lambda: 2500 * POSTPROCESSING_BYTES_PER_FACE
    )
    face_counts, decimate = [], tiled_mesh.decimate_with_attributes
    monkeypatch.setattr(
        tiled_mesh,
        "decimate_with_attributes",
        lambda mesh, *args: face_counts.append(len(mesh.faces)) or decimate(mesh, *args),
    )
    tiles = make_tiled_mesh([TORUS] * tile_count)
    tiles.simplify(max_faces, max_error)
    assert_valid_mesh(mesh := join_and_verify(tiles), closed_count=1, genus=1)
    assert max(face_counts) <= 2500
    assert (
        len(mesh.faces) < len(TORUS.faces) / 3
        if max_error
        else 0.9 * max_faces < len(mesh.faces) <= max_faces
    )
    max_distance = max(
        find_closest_faces(a, b.vertices)[0].max() for a, b in ((mesh, TORUS), (TORUS, mesh))
    )
    assert max_distance < (max_error or 20 / max_faces)


def test_simplify_rejects_unreachable_face_count(make_tiled_mesh):
    with pytest.raises(InputError, match="raise --max-faces"):
        make_tiled_mesh([make_torus()] * 3).simplify(6, None)


def test_simplify_compensates_for_irreducible_tile(make_tiled_mesh, monkeypatch):
    monkeypatch.setattr(
        tiled_mesh, "get_memory_budget", lambda: 3000 * POSTPROCESSING_BYTES_PER_FACE
    )
    tiles = make_tiled_mesh(
        [concatenate_meshes(TORUS, transform_mesh(make_tetrahedron(), [3, 3, 0]))] * 4
    )
    decimate, first_tile_shape = (
        tiled_mesh.decimate_with_attributes,
        next(iter(tiles.iter_meshes())).faces.shape,
    )
    monkeypatch.setattr(
        tiled_mesh,
        "decimate_with_attributes",
        lambda mesh, *args: mesh if mesh.faces.shape == first_tile_shape else decimate(mesh, *args),
    )
    tiles.simplify(target_count := tiles.face_count - 100, None)
    assert len(join_and_verify(tiles).faces) <= target_count
