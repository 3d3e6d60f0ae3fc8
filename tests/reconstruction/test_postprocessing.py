"""Removal of small components."""

import numpy as np
from support.solids import (
    concatenate_meshes,
    make_square,
    make_tetrahedron,
    make_torus,
    transform_mesh,
)

from dtmrecon import Mesh
from dtmrecon.reconstruction.postprocessing import remove_components, select_small_components


def remove_small_components(mesh, **options):
    return remove_components(mesh, lambda areas: select_small_components(areas, **options))


def test_components_are_ranked_by_area_not_face_count():
    scene = concatenate_meshes(
        transform_mesh(make_torus(), scale=0.1),
        transform_mesh(make_tetrahedron(), 5),
        transform_mesh(make_square(), 9),
    )
    scene = Mesh(scene.vertices, scene.faces, scene.vertices + 1, scene.vertices.astype(np.uint8))
    largest, removed_count = remove_small_components(scene, largest=True)
    assert removed_count == 2
    np.testing.assert_array_equal(largest.vertices, make_tetrahedron().vertices + 5)
    np.testing.assert_array_equal(largest.faces, make_tetrahedron().faces)
    np.testing.assert_array_equal(largest.normals, largest.vertices + 1)
    np.testing.assert_array_equal(largest.colors, largest.vertices)
    assert [
        remove_small_components(scene, min_part=fraction)[1] for fraction in (0.05, 0.1, 0.5, 1)
    ] == [0, 1, 2, 2]
