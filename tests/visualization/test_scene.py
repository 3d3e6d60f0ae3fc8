"""Decimation for display."""

from support.solids import make_torus

import dtmrecon
from dtmrecon.visualization.scene import decimate_by_clustering


def test_vertex_clustering_meets_face_limit_and_preserves_shape():
    decimated = decimate_by_clustering(make_torus(400, 200), 5000)
    assert 2500 < len(decimated.faces) <= 5000
    assert dtmrecon.compare(decimated, make_torus(400, 200)).hausdorff < 0.03
