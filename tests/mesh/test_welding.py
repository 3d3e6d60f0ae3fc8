import numpy as np
import pytest
from support.solids import make_torus

from dtmrecon import Mesh
from dtmrecon.mesh.connectivity import extract_submesh
from dtmrecon.mesh.statistics import compute_mesh_statistics
from dtmrecon.mesh.welding import stitch_boundary_edges, weld_seams


@pytest.mark.parametrize(("jitter", "tolerance"), [(0, 0), (1e-4, 0.1)])
def test_weld_seams_restores_split_mesh(jitter, tolerance):
    torus, rng = make_torus(), np.random.default_rng(0)
    labels = rng.integers(3, size=len(torus.faces))
    tiles = [extract_submesh(torus, torus.faces[labels == label]) for label in range(3)]
    tiles = [Mesh(rng.normal(tile.vertices, jitter), tile.faces) for tile in tiles]
    welded, _ = weld_seams(tiles, tolerance)
    assert len(welded.vertices) == len(torus.vertices)
    statistics = compute_mesh_statistics(welded)
    assert statistics.closed and statistics.manifold and statistics.genus == 1


@pytest.mark.parametrize(("face_count", "expected_vertex_count"), [(2, 4), (3, 9), (6, 18)])
def test_stitching_skips_nonmanifold_edges(face_count, expected_vertex_count):
    """The triangles share the edge from (0, 0, 0) to (0, 0, 1), in alternating directions."""
    triangles = [
        [[0, 0, index % 2], [0, 0, 1 - index % 2], [np.cos(index), np.sin(index), 0]]
        for index in range(face_count)
    ]
    soup = Mesh(np.reshape(triangles, (-1, 3)), np.arange(3 * face_count).reshape(-1, 3))
    assert len(stitch_boundary_edges(soup).vertices) == expected_vertex_count
