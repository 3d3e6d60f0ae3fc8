"""Ray casting through Gaussians, against compositing with no acceleration structure."""

import numpy as np
from scipy.spatial.transform import Rotation

from dtmrecon.core.arrays import normalize_rows
from dtmrecon.spatial.gaussian_ray_casting import GaussianScene


def test_ray_depths_and_colors_match_brute_force():
    rng = np.random.default_rng(0)
    centers, colors, alphas = rng.random((500, 3)), rng.random((500, 3)), rng.random(500)
    axes = Rotation.from_quat(rng.normal(size=(500, 4))).as_matrix()
    deviations = rng.uniform(0.002, 0.06, (500, 3))
    origins, directions = rng.random((200, 3)), normalize_rows(rng.normal(size=(200, 3)))
    directions[:3] = np.eye(3)
    hits = GaussianScene(centers, axes, deviations, alphas, colors).cast_rays(origins, directions)
    assert 0.5 < np.isfinite(hits.depths).mean() < 1

    precisions = np.linalg.inv(np.einsum("nax,na,nay->nxy", axes, deviations**2, axes))
    for origin, direction, depth, color in zip(origins, directions, *hits, strict=True):
        conjugates = precisions @ direction
        hit_depths = ((centers - origin) * conjugates).sum(axis=1) / (conjugates @ direction)
        offsets = origin + hit_depths[:, None] * direction - centers
        opacities = alphas * np.exp(-np.einsum("nx,nxy,ny->n", offsets, precisions, offsets) / 2)
        transmittance, color_sum, expected_depth = 1.0, np.zeros(3), np.inf
        for i in np.argsort(hit_depths):
            if hit_depths[i] > 0 and opacities[i] >= 0.01 and transmittance > 0.1:
                color_sum += transmittance * min(opacities[i], 0.99) * colors[i]
                transmittance *= 1 - min(opacities[i], 0.99)
                expected_depth = min(
                    expected_depth, hit_depths[i] if transmittance <= 0.75 else np.inf
                )
        np.testing.assert_allclose(depth, expected_depth)
        np.testing.assert_allclose(color * (1 - transmittance), color_sum, atol=1e-9)
