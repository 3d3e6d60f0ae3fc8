"""From the same samples, tiles with halos give the same mesh as a single tile."""

import numpy as np
import pytest
from support.solids import make_exact_samples, sample_unit_sphere

from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.statistics import compute_mesh_statistics
from dtmrecon.out_of_core import planning
from dtmrecon.out_of_core.executor import open_executor
from dtmrecon.out_of_core.partition import PartitionTile, build_partition, is_owned_by
from dtmrecon.out_of_core.storage.sample_store import SampleStore
from dtmrecon.out_of_core.stored_samples import StoredSamples
from dtmrecon.out_of_core.tiled_mesh import TiledMesh
from dtmrecon.pointcloud.coarsening import coarsen_samples, rebuild_neighborhoods
from dtmrecon.pointcloud.samples import OrientedSamples
from dtmrecon.reconstruction.surface import reconstruct_surface
from dtmrecon.reconstruction.tiling import InMemorySamples

BOUNDS = np.array([[-2.0] * 3, [2.0] * 3])


def make_capsule_samples(count=5000, length=16):
    """Sample a long capsule along x, except for its underside."""
    normals = sample_unit_sphere(count // 8)
    angles, x = np.random.default_rng(0).uniform(0, [2 * np.pi, length], (2 * count, 2)).T
    side_normals = np.column_stack([0 * angles, np.cos(angles), np.sin(angles)])
    end_points = normals + np.outer(normals[:, 0] > 0, [length, 0, 0])
    points = np.vstack([end_points, side_normals + np.outer(x, [1, 0, 0])])
    is_scanned = points[:, 2] > -0.85
    return make_exact_samples(points[is_scanned], np.vstack([normals, side_normals])[is_scanned])


def reconstruct_in_tiles(samples, directory, **options):
    partition = build_partition(samples.points)
    tiles = [PartitionTile(index, 4 + index, partition.boxes[4 + index], 0) for index in range(4)]
    store = SampleStore(directory, partition, len(tiles), np.zeros(1))
    max_spacings = [
        store.write(tile, samples.select(is_owned_by(tile, samples.points))) for tile in tiles
    ]
    store = SampleStore(directory, partition, len(tiles), np.max(max_spacings, axis=0))
    with open_executor(None, directory, process_count=1) as execute:
        budget = planning.MemoryBudget.from_available_memory(None)
        stored = StoredSamples(store, tiles, samples, len(samples.ids), BOUNDS, budget, execute)
        return TiledMesh(
            reconstruct_surface(stored, **options).tile_meshes, execute, directory
        ).join_tiles()[0]


@pytest.mark.parametrize("surface", ["closed", "open"])
def test_tiled_mesh_matches_single_tile_on_cap_across_tiles(tmp_path, surface):
    samples, tree = make_capsule_samples()
    (expected,) = reconstruct_surface(
        InMemorySamples(samples, tree, BOUNDS), surface=surface
    ).tile_meshes
    actual = reconstruct_in_tiles(samples, tmp_path, surface=surface)
    assert len(actual.faces) == pytest.approx(len(expected.faces), rel=1e-3)
    assert (
        compute_mesh_statistics(actual).boundary_loops
        == compute_mesh_statistics(expected).boundary_loops
    )
    distances = find_closest_faces(expected, actual.vertices)[0] / np.median(samples.spacings)
    assert distances.max() < 0.2 and np.quantile(distances, 0.99) < 0.02


def test_coarse_samples_close_same_gap(tmp_path, monkeypatch):
    samples, tree = make_capsule_samples()
    (expected,) = reconstruct_surface(
        InMemorySamples(samples, tree, BOUNDS), surface="closed"
    ).tile_meshes
    monkeypatch.setattr(planning, "MAX_COARSE_POINTS", len(samples.ids) // 5)
    statistics = compute_mesh_statistics(reconstruct_in_tiles(samples, tmp_path, surface="closed"))
    assert (statistics.closed, statistics.parts, statistics.genus) == (True, 1, 0)
    assert statistics.volume == pytest.approx(compute_mesh_statistics(expected).volume, rel=0.01)


def test_coarsening_preserves_volume_and_small_component():
    large, small = sample_unit_sphere(20_000), sample_unit_sphere(200)
    components = [
        make_exact_samples(large, large)[0],
        make_exact_samples(0.1 * small + 2, small)[0],
    ]
    components[1] = components[1]._replace(
        ids=components[1].ids + len(large), component_labels=components[1].component_labels + 1
    )
    coarse_samples = rebuild_neighborhoods(
        coarsen_samples(*OrientedSamples.concatenate(*components).sort_into_tree(), 10)
    )[0]
    assert sorted(np.bincount(coarse_samples.component_labels)) == [
        200,
        pytest.approx(2000, rel=0.3),
    ]
    large_sphere = coarse_samples.select(coarse_samples.ids < len(large))
    volume = large_sphere.areas @ (large_sphere.points * large_sphere.normals).sum(axis=1) / 3
    assert volume == pytest.approx(components[0].areas.sum() / 3, rel=0.01)
