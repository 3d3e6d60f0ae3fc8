"""The exact DTM, on a full grid and at the input points, against GUDHI, SciPy and pykdtree.

    python benchmarks/field.py

Every time includes building the search tree, and uses all cores. The peers are timed on a random
subsample of the grid's rows and extrapolated to the full grid. Their values there must equal
dtmrecon's.
"""

import numpy as np
from gudhi.point_cloud.dtm import DistanceToMeasure
from pykdtree.kdtree import KDTree as PyKDTree
from scipy.spatial import KDTree
from timing import (
    PART_MESH_PATH,
    format_ratio,
    generate_corrupted_points,
    measure_once,
    measure_seconds,
    print_header,
    print_row,
)

import dtmrecon

GRID_RESOLUTION = 256
# Sets the size of a peer's subsample, in neighbors searched, to one or two seconds of work.
SUBSAMPLE_NEIGHBOR_COUNT = 8_000_000


def build_gudhi_dtm(points, k):
    return DistanceToMeasure(k, n_jobs=-1).fit(points).transform


def build_scipy_dtm(points, k):
    tree = KDTree(points)
    return lambda queries: np.sqrt((tree.query(queries, k, workers=-1)[0] ** 2).mean(axis=1))


def build_pykdtree_dtm(points, k):
    tree = PyKDTree(points)
    return lambda queries: np.sqrt(tree.query(queries, k, sqr_dists=True)[0].mean(axis=1))


PEER_BUILDERS = (build_gudhi_dtm, build_scipy_dtm, build_pykdtree_dtm)


def measure_on_grid(points, k):
    """Return dtmrecon's time on the grid, and the extrapolated time of each peer."""
    origin, extent = points.min(axis=0), np.ptp(points, axis=0)
    spacing = extent.max() / (GRID_RESOLUTION - 1)
    grid = dtmrecon.Grid(origin, spacing, np.round(extent / spacing).astype(int) + 1)
    values = dtmrecon.DTM(points, k=k).on_grid(grid).ravel()
    seconds = measure_seconds(lambda: dtmrecon.DTM(points, k=k).on_grid(grid), 2, warm_up=False)

    row_length = grid.shape[2]
    row_count = max(200, SUBSAMPLE_NEIGHBOR_COUNT // k // row_length // 2)
    rows = np.sort(
        np.random.default_rng(0).choice(grid.size // row_length, row_count, replace=False)
    )
    node_indices = (row_length * rows[:, None] + np.arange(row_length)).ravel()

    def extrapolate_seconds(build_dtm):
        build_seconds, peer_dtm = measure_once(build_dtm, points, k)
        query_seconds, peer_values = measure_once(
            lambda: peer_dtm(grid.get_positions(node_indices))
        )
        np.testing.assert_allclose(peer_values, values[node_indices], rtol=1e-9)
        return build_seconds + query_seconds * grid.size / len(node_indices)

    return seconds, [extrapolate_seconds(build_dtm) for build_dtm in PEER_BUILDERS]


def measure_at_points(points, k):
    """Return dtmrecon's time at the input points, and the time of each peer."""
    seconds = measure_seconds(lambda: dtmrecon.DTM(points, k=k)(points))
    return seconds, [
        measure_seconds(lambda build_dtm=build_dtm: build_dtm(points, k)(points), 2, warm_up=False)
        for build_dtm in PEER_BUILDERS
    ]


def main():
    part = dtmrecon.read_mesh(PART_MESH_PATH)
    print_header("job", "inliers", "k", "dtmrecon (s)", "GUDHI", "SciPy", "pykdtree", "speed-up")
    for name, measure_times, inlier_count, k in (
        ("grid", measure_on_grid, 100_000, 20),
        ("grid", measure_on_grid, 100_000, 100),
        ("grid", measure_on_grid, 100_000, 1000),
        ("grid", measure_on_grid, 1_000_000, 50),
        ("own points", measure_at_points, 1_000_000, 20),
        ("own points", measure_at_points, 100_000, 200),
    ):
        seconds, peer_seconds = measure_times(generate_corrupted_points(part, inlier_count), k)
        speedup = format_ratio(min(peer_seconds), seconds)
        print_row(name, inlier_count, k, seconds, *peer_seconds, speedup)


if __name__ == "__main__":
    main()
