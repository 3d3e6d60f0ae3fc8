"""Ground classification against SMRF: Cohen's kappa on synthetic landscapes, time and memory.

    python benchmarks/terrain.py

The landscapes are those of sample_data/landscapes.py. SMRF uses the single parameter set that its
paper gives for all sites. The benchmark takes about six minutes.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from peers import classify_ground_smrf
from timing import (
    DTMRECON_COMMAND,
    PEERS_COMMAND,
    PROJECT_ROOT,
    format_ratio,
    measure_process,
    measure_seconds,
    print_header,
    print_row,
)

import dtmrecon

sys.path.append(str(PROJECT_ROOT / "sample_data"))
from landscapes import GROUND_CLASS, LANDSCAPES, compute_kappa, simulate_airborne_survey

# Pulses per square meter, as in an old national survey and in a recent one.
PULSE_DENSITIES = (1, 10)


def classify_ground(points):
    return dtmrecon.ground(points).properties["classification"] == GROUND_CLASS


def simulate_village(point_count, density):
    """Simulate a survey of exactly `point_count` points, sorted by y."""
    size = (point_count / density) ** 0.5
    points = simulate_airborne_survey("village", size=size, density=density).points
    return points[np.argsort(points[:, 1])[:point_count]]


def print_accuracy_table():
    print_header("Landscape", "Kappa", "SMRF's")
    for name in LANDSCAPES:
        points, classes, *_ = simulate_airborne_survey(name, seed=100)
        masks = (classify(points) for classify in (classify_ground, classify_ground_smrf))
        print_row(name, *(compute_kappa(mask, classes == GROUND_CLASS) for mask in masks))


def print_timing_table(directory):
    print_header("Job", "Pulses per m²", "Seconds", "GB", "SMRF: seconds", "GB", "Speed")
    source, output = directory / "survey.las", directory / "ground.las"
    ground_command = [*DTMRECON_COMMAND, "ground", source, "-o", output, "-q"]
    terrain_command = [*DTMRECON_COMMAND, "reconstruct", source, "--surface", "terrain"]
    terrain_command += ["-o", directory / "dem.tif", "-q"]
    no_peer = "", "", ""
    for density in PULSE_DENSITIES:
        points = simulate_village(10**6, density)
        seconds = measure_seconds(partial(classify_ground, points))
        peer_seconds = measure_seconds(partial(classify_ground_smrf, points), 1, warm_up=False)
        speedup = format_ratio(peer_seconds, seconds)
        print_row("1M points, in Python", density, seconds, "", peer_seconds, "", speedup)

        dtmrecon.write_points(points, source)
        usage = measure_process(ground_command, 3)  # seconds and peak GB
        peer_usage = measure_process([*PEERS_COMMAND, "smrf", source, output])
        speedup = format_ratio(peer_usage[0], usage[0])
        print_row("1M points, LAS to LAS", density, *usage, *peer_usage, speedup)
        usage = measure_process(terrain_command, 2)
        print_row("1M points, LAS to GeoTIFF", density, *usage, *no_peer)

        dtmrecon.write_points(simulate_village(10**7, density), source)
        for options in ([], ["--max-memory", "1GB"]):
            usage = measure_process([*ground_command, *options])
            print_row(" ".join(["10M points, LAS to LAS", *options]), density, *usage, *no_peer)
        usage = measure_process(terrain_command)
        print_row("10M points, LAS to GeoTIFF", density, *usage, *no_peer)


if __name__ == "__main__":
    print_accuracy_table()
    print()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_timing_table(Path(temporary_directory))
