"""Run the commands on the sample data and check their outputs. `make smoke` runs this."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[1]
SAMPLE_DIRECTORY = PROJECT_ROOT / "sample_data"
# The limit on the Chamfer distance from a reconstruction to its reference, in point spacings.
MAX_ERROR_IN_SPACINGS = 0.15


def run_dtmrecon(*arguments):
    """Run a command in a subprocess, and return its JSON output."""
    command = [sys.executable, "-m", "dtmrecon", *map(str, arguments), "--json", "--quiet"]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        sys.exit(f"FAILED  dtmrecon {' '.join(map(str, arguments))}")
    return json.loads(process.stdout)


def report_check(description, has_passed, actual_value):
    print(f"{'ok' if has_passed else 'FAILED':<7} {description}: {actual_value}", flush=True)
    return has_passed


def format_topology(statistics):
    return ", ".join(f"{key} {statistics[key]}" for key in ("parts", "genus", "boundary_loops"))


def check_reconstruction(name, point_count, directory):
    """Check that a sample mesh is recovered from its samples with 10% outliers."""
    reference, output = SAMPLE_DIRECTORY / f"{name}.ply", directory / f"{name}.mesh.ply"
    run_dtmrecon(
        "reconstruct", reference, "-o", output, "--count", point_count, "--add-outliers", 0.1
    )
    metrics = run_dtmrecon("compare", output, reference)
    tolerance = MAX_ERROR_IN_SPACINGS * (metrics["reference"]["area"] / point_count) ** 0.5
    yield report_check(
        f"{name} is within {tolerance:.2g} of the reference",
        metrics["chamfer"] < tolerance,
        f"{metrics['chamfer']:.2g}",
    )
    yield report_check(
        f"{name} has the reference topology",
        metrics["same_topology"],
        format_topology(metrics["mesh"]),
    )


def check_determinism(directory):
    """Check that two runs agree. With an empty cache, one compiles and one loads the kernels."""
    outputs = directory / "first.ply", directory / "second.ply"
    for output in outputs:
        run_dtmrecon("reconstruct", SAMPLE_DIRECTORY / "torus_outliers.xyz", "-o", output)
    first, second = (output.read_bytes() for output in outputs)
    yield report_check("a second run writes identical bytes", first == second, f"{len(first):,}")


def check_glider_scan(directory):
    """Check a stereo scan, with flakes and outliers, of an object with thin wings."""
    output = directory / "glider.mesh.ply"
    run_dtmrecon("reconstruct", SAMPLE_DIRECTORY / "glider_scan.ply", "-o", output)
    metrics = run_dtmrecon("compare", output, SAMPLE_DIRECTORY / "glider.ply")
    yield report_check(
        "the scanned glider has the reference topology",
        metrics["same_topology"],
        format_topology(metrics["mesh"]),
    )
    yield report_check(
        "its error is below a tenth of the wing thickness",
        metrics["chamfer"] < 0.2,
        f"{metrics['chamfer']:.2g}",
    )


def check_paper_figure(directory):
    recipe, part = PROJECT_ROOT / "configs/recipes/figure-iv-2.yaml", SAMPLE_DIRECTORY / "part.ply"
    genus = run_dtmrecon("info", part)["genus"]
    mesh = run_dtmrecon("reconstruct", part, "-c", recipe, "-o", directory / "offset.ply")["mesh"]
    yield report_check(
        "the offset surface has two closed components of the part's genus",
        mesh["closed"] and (mesh["parts"], mesh["genus"]) == (2, 2 * genus),
        format_topology(mesh),
    )


def check_separate_stages(directory):
    """Check that sample, corrupt, field and contour together equal one reconstruct."""
    torus, corruption = SAMPLE_DIRECTORY / "torus.ply", ("--add-outliers", 0.2, "--add-noise", 0.1)
    samples, corrupted = directory / "samples.xyz", directory / "corrupted.ply"
    field = directory / "field.npz"
    staged, direct = directory / "staged.ply", directory / "direct.ply"
    run_dtmrecon("sample", torus, "-o", samples, "--count", 10_000)
    run_dtmrecon("corrupt", samples, "-o", corrupted, *corruption)
    run_dtmrecon("field", corrupted, "-o", field)
    run_dtmrecon("contour", field, "-o", staged)
    run_dtmrecon(
        "reconstruct", torus, "-o", direct, "--count", 10_000, *corruption, "--surface", "offset"
    )
    metrics = run_dtmrecon("compare", staged, direct)
    yield report_check(
        "the separate stages match reconstruct",
        metrics["same_topology"] and metrics["hausdorff"] < 1e-9 * metrics["diagonal"],
        f"Hausdorff distance {metrics['hausdorff']:.1g}",
    )
    inlier_count = run_dtmrecon("clean", corrupted, "-o", directory / "cleaned.ply")["inliers"]
    yield report_check(
        "clean keeps about 10,000 inliers", 9_800 < inlier_count < 10_300, f"{inlier_count:,}"
    )


def check_simplification(directory):
    reference, output = SAMPLE_DIRECTORY / "sheet.ply", directory / "simplified.glb"
    run_dtmrecon("simplify", reference, "-o", output, "--max-error", 0.2, "--texture", 128)
    metrics = run_dtmrecon("compare", output, reference)
    yield report_check(
        "the simplified, textured sheet is within 0.2",
        metrics["same_topology"] and metrics["hausdorff"] <= 0.2,
        f"{metrics['hausdorff']:.3g}",
    )


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        # Compilation is single-threaded, so two groups that use different kernels run concurrently.
        check_groups = (
            chain(
                check_determinism(directory),
                check_reconstruction("part", 72_000, directory),
                check_reconstruction("torus", 10_000, directory),
                check_reconstruction("sheet", 10_000, directory),
                check_glider_scan(directory),
            ),
            chain(
                check_simplification(directory),
                check_paper_figure(directory),
                check_separate_stages(directory),
            ),
        )
        with ThreadPoolExecutor() as pool:
            results = list(chain(*pool.map(list, check_groups)))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
