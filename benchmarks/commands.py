"""End-to-end commands, from process start to written mesh, against the scripts in peers.py.

    python benchmarks/commands.py

The input is the sample part with 10% outliers and noise of 0.001 times its diagonal. An untimed
first run fills the kernel cache.
"""

import tempfile
from pathlib import Path

from timing import (
    DTMRECON_COMMAND,
    PART_MESH_PATH,
    PEERS_COMMAND,
    format_ratio,
    generate_corrupted_points,
    measure_process,
    print_header,
    print_row,
)

import dtmrecon


def compare_processes(name, command, peer_command, peer_repeat_count):
    seconds, peak_gb = measure_process(command, 3)
    peer_seconds, peer_peak_gb = measure_process(peer_command, peer_repeat_count)
    speedup = format_ratio(peer_seconds, seconds)
    print_row(name, seconds, peer_seconds, speedup, peak_gb, peer_peak_gb)


def main(directory):
    part = dtmrecon.read_mesh(PART_MESH_PATH)
    cloud_path, mesh_path = directory / "cloud.ply", directory / "mesh.ply"
    command = [*DTMRECON_COMMAND, "reconstruct", cloud_path, "-o", mesh_path, "--quiet"]
    print_header("job", "dtmrecon (s)", "peer (s)", "speed-up", "dtmrecon (GB)", "peer (GB)")

    dtmrecon.write_points(generate_corrupted_points(part, 100_000), cloud_path)
    run = dtmrecon.Run()
    dtmrecon.reconstruct(cloud_path, surface="offset", k=20, resolution=256, run=run)
    eta = str(run.facts["eta"])
    offset_command = [*command, "-k", "20", "--eta", eta, "--resolution"]
    peer_offset_command = [*PEERS_COMMAND, "offset", cloud_path, mesh_path, "20", "256", eta]
    compare_processes(
        "offset surface, 100k, resolution 256", [*offset_command, "256"], peer_offset_command, 1
    )
    seconds, peak_gb = measure_process([*offset_command, "512"])
    print_row("offset surface, 100k, resolution 512", seconds, "", "", peak_gb, "")

    poisson_command = [*PEERS_COMMAND, "poisson", cloud_path, mesh_path]
    compare_processes("true surface, 100k", command, poisson_command, 3)
    dtmrecon.write_points(generate_corrupted_points(part, 1_000_000), cloud_path)
    compare_processes("true surface, 1M", command, poisson_command, 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
