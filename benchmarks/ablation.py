"""What each term of the method contributes, on random parts and scenes.

    python benchmarks/ablation.py [--first-seed N] [--count N] [VARIANT ...]

Each variant switches off one term or step, and reconstructs the same cases of
`sample_data/families.py`. A term whose row is no worse than the first does not pay on these cases.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
from timing import PROJECT_ROOT, print_header, print_row

import dtmrecon

sys.path.insert(0, str(PROJECT_ROOT / "sample_data"))
from families import evaluate_part, evaluate_scene, generate_part_case, generate_scene_case

ORIENTATION = "pointcloud.orientation."


def compute_no_evidence(level, *_):
    return np.zeros_like(level.points)


def compute_no_support(level, _):
    return np.zeros_like(level.points), np.zeros(len(level.points), bool)


# Each variant maps names within the package to their replacements.
VARIANTS = {
    "complete": {},
    "winding number": {ORIENTATION + "coarse_level.WINDING_WEIGHT": 0.0},
    "wall start": {ORIENTATION + "dipoles._compute_neighbor_fields": compute_no_evidence},
    "support planes": {ORIENTATION + "scene_terms.compute_support_evidence": compute_no_support},
    "gravity": {ORIENTATION + "scene_terms.compute_gravity_evidence": compute_no_evidence},
    "convexity": {ORIENTATION + "scene_terms.compute_convexity_evidence": compute_no_evidence},
    "free space": {ORIENTATION + "coarse_level.FREE_SPACE_WEIGHT": 0.0},
    "room test": {ORIENTATION + "closedness.HIDDEN_GAIN": 0.0},
    "relaxation": {ORIENTATION + "normals.RELAXATION_ITERATION_COUNT": 0},
    "pilot rejection": {"pointcloud.pilot.MIN_ROBUST_WEIGHT": -1.0},
    "artifact energy": {"pointcloud.outliers.artifacts.WINDING_WEIGHT": 0.0},
    "wall completion": {"reconstruction.wall_completion.MIN_WALL_FRACTION": 1.0},
    "pinhole removal": {"reconstruction.repair.MIN_THIN_SAMPLE_FRACTION": 1.0},
    "area calibration": {"reconstruction.implicit.area_calibration.MAX_EXCESS_RATIO": -1},
    "handle removal": {"reconstruction.repair.MIN_SUSPECT_FRACTION": 2.0},
}


def evaluate_seed(seed, variants):
    """Return, per variant: whether the part is accurate, whether its genus is right, and facing."""
    part, scene, results = generate_part_case(seed), generate_scene_case(seed), []
    for variant in variants:
        with ExitStack() as stack, dtmrecon.running(workers=1):
            for name, replacement in VARIANTS[variant].items():
                stack.enter_context(patch(f"dtmrecon.{name}", replacement))
            results.append((*evaluate_part(part), evaluate_scene(scene)))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("variants", nargs="*", default=[*VARIANTS], metavar="VARIANT")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--count", type=int, default=30)
    options = parser.parse_args()
    if unknown := set(options.variants) - set(VARIANTS):
        parser.error(f"unknown variants {sorted(unknown)}; choose from {[*VARIANTS]}")
    seeds = range(options.first_seed, options.first_seed + options.count)
    with ProcessPoolExecutor() as pool:
        results = np.array([*pool.map(evaluate_seed, seeds, [options.variants] * len(seeds))])
    print_header("switched off", "failed parts", "wrong topology", "mean facing", "worst facing")
    for variant, (is_accurate, has_topology, facing) in zip(
        options.variants, results.transpose(1, 2, 0), strict=True
    ):
        print_row(
            "nothing" if variant == "complete" else variant,
            f"{np.count_nonzero(is_accurate == 0)} of {len(seeds)}",
            str(np.count_nonzero(has_topology == 0)),
            f"{facing.mean():.3f}",
            f"{facing.min():.3f}",
        )


if __name__ == "__main__":
    main()
