"""Projection, coverage and back-face color in the software rasterizer."""

from dataclasses import replace

import numpy as np
import pytest
from support.solids import UTM_OFFSET, make_square, transform_mesh

from dtmrecon.visualization.rasterizer import Camera, render_mesh


def render_orthographic(mesh, elevation, image_size):
    camera = Camera.fit_orthographic(mesh.vertices, 0, elevation, image_size)
    return np.asarray(render_mesh(camera, mesh)).astype(int)


def test_square_covers_its_area_and_has_blue_back_face():
    mesh = transform_mesh(make_square(), UTM_OFFSET)
    front, back = (render_orthographic(mesh, elevation, (200, 100)) for elevation in (90, -90))
    assert (front.min(axis=2) < 220).sum() == pytest.approx((100 / 1.06) ** 2, rel=0.03)
    assert front[50, 100, 0] > front[50, 100, 2] and back[50, 100, 0] < back[50, 100, 2]


def test_colored_mesh_has_blue_back_face():
    mesh = replace(make_square(), colors=np.tile(np.uint8([200, 30, 30]), (4, 1)))
    front, back = (render_orthographic(mesh, elevation, (100, 100)) for elevation in (90, -90))
    assert front[50, 50].argmax() == 0 and back[50, 50].argmax() == 2


def test_perspective_camera_scales_with_depth_and_clips_behind_eye():
    def measure_coverage(eye_height):
        eye, forward = np.array([0.5, 0.5, eye_height]), np.array([0, 0, -1])
        camera = Camera.create_perspective(eye, forward, 1, (200, 200))
        return (np.asarray(render_mesh(camera, make_square())).min(axis=2) < 220).mean()

    coverages = [measure_coverage(eye_height) for eye_height in (1, 2, -1)]
    assert coverages == pytest.approx([1 / 4, 1 / 16, 0], rel=0.05)
