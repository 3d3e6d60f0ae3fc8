"""The `batch` command: incremental reconstruction of every cloud under a directory.

Each cloud runs in its own process, so that one that exhausts the memory does not stop the others.
"""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Unpack

from dtmrecon import io
from dtmrecon.commands.configuration import config_yaml
from dtmrecon.commands.steps.batch_jobs import BatchJob, BatchPlan, plan_jobs
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.config.options import CommonOptions, FilePath, expand_options
from dtmrecon.config.schema import CONFIG_KEYS
from dtmrecon.core.errors import DtmreconError, InputError, OptionError
from dtmrecon.runtime.parallel import get_worker_count
from dtmrecon.visualization import html_pages

logger = logging.getLogger(__name__)

OUTPUT_FORMATS = tuple(suffix[1:] for suffix in (*io.MESH_SUFFIXES, io.HEIGHT_SUFFIXES[0]))


@dataclass(frozen=True)
class BatchOutcome:
    """The result of a batch for one file.

    Attributes
    ----------
    name : str
        The file's path within the input directory.
    status : {"made", "remade", "up to date", "failed", "ignored"}
    output : str or None
        The path of the mesh; None if the file failed or was ignored.
    reason : str or None
        Why the file failed or was ignored.
    facts : dict or None
        The `--json` output of the run that wrote `output`, unless that file was modified since.
    """

    name: str
    status: Literal["made", "remade", "up to date", "failed", "ignored"]
    output: str | None = None
    reason: str | None = None
    facts: dict[str, Any] | None = None


@expand_options
def batch(
    source: FilePath,
    output: FilePath,
    *,
    format: str = "ply",
    previews: bool = False,
    jobs: int = 1,
    on_outcome: Callable[[BatchOutcome], None] | None = None,
    **options: Unpack[CommonOptions],
) -> list[BatchOutcome]:
    """Reconstruct each cloud under a directory, skipping those whose mesh is up to date.

    A cloud that fails raises no exception and does not stop the others; its outcome has the
    reason. The options of `reconstruct` are given through `config` and `set`.

    Parameters
    ----------
    source : path
        The directory to search recursively.
    output : path
        The directory to write to. `source`/a/b.xyz becomes `output`/a/b.xyz.mesh.ply.
    format : str, optional
        The suffix of the meshes, or "tif" for the surfaces "terrain" and "top".
    previews : bool, optional
        Render each mesh, and write `output`/index.html.
    jobs : int, optional
        The maximum number of clouds that are processed at once. They share the `workers` threads.
    on_outcome : callable, optional
        Called with each outcome as soon as it is known.

    Returns
    -------
    outcomes : list of BatchOutcome
        One for each file, sorted by path, with `name`, `status`, `output`, `reason` and `facts`.

    Raises
    ------
    InputError
        If a directory or an option cannot be used, or `source` contains no cloud.
    """
    with start_run(options, extra_keys=CONFIG_KEYS) as run:
        input_directory, output_directory = _resolve_directories(source, output)
        mesh_format = str(format).lower().lstrip(".")
        _check_options(mesh_format, jobs, run)
        plan = plan_jobs(input_directory, output_directory, mesh_format, run.config)
        if not plan.jobs:
            suffixes = ", ".join(io.CLOUD_SUFFIXES)
            raise InputError(f"{input_directory} holds no cloud; the suffixes are {suffixes}")
        index_path = _resolve_index_path(output_directory, previews)

        collector = _OutcomeCollector(on_outcome)
        stale_jobs = _skip_current_files(plan, previews, collector)
        with (
            run.measure_stage("batch"),
            _track_outcomes_in_index(index_path, plan.jobs, collector.outcomes),
            _open_job_runner(run, previews) as runner,
        ):
            _run_jobs(stale_jobs, runner, jobs, collector)

        outcomes = [collector.outcomes[path] for path in sorted(collector.outcomes)]
        run.record_metrics(
            inputs=[str(input_directory)],
            output=str(output_directory),
            index=index_path and str(index_path),
            counts=dict(Counter(outcome.status for outcome in outcomes)),
            files=list(map(vars, outcomes)),
        )
    return outcomes


@dataclass
class _OutcomeCollector:
    """The outcomes so far, by path within the input directory, and the caller's callback."""

    on_outcome: Callable[[BatchOutcome], None] | None
    outcomes: dict[Path, BatchOutcome] = field(default_factory=dict)

    def add(self, relative_path: Path, outcome: BatchOutcome) -> None:
        self.outcomes[relative_path] = outcome
        if self.on_outcome is not None:
            self.on_outcome(outcome)


@dataclass
class _JobRunner:
    """Runs `dtmrecon reconstruct` in a subprocess for each job."""

    config_arguments: list[str]
    with_previews: bool
    processes: list[subprocess.Popen[str]] = field(default_factory=list)

    def run_job(self, job: BatchJob, worker_count: int) -> BatchOutcome:
        """Write the job's outputs and its record. A failure is returned as the outcome."""
        name, has_old_mesh = str(job.relative_path), job.mesh_path.exists()
        logger.info("Reconstructing %s with %d workers", name, worker_count)
        try:
            if conflict := job.find_output_conflict(self.with_previews):
                return BatchOutcome(name, "failed", reason=conflict)
            metrics = self._run_subprocess(job, worker_count)
            job.write_record(metrics, self.with_previews)
        except (DtmreconError, OSError) as error:
            remark = f" ({job.mesh_path} is left from an earlier run)" * has_old_mesh
            return BatchOutcome(name, "failed", reason=f"{error}{remark}")
        return BatchOutcome(
            name, "remade" if has_old_mesh else "made", str(job.mesh_path), facts=metrics
        )

    def terminate_processes(self) -> None:
        """Terminate the running subprocesses, which then remove their incomplete outputs."""
        for process in self.processes:
            process.terminate()

    def _run_subprocess(self, job: BatchJob, worker_count: int) -> dict[str, Any]:
        for path in job.mesh_path, job.record_path:
            path.parent.mkdir(parents=True, exist_ok=True)
        # -P keeps the working directory off sys.path, where its files could shadow modules.
        command = [sys.executable, "-P", "-m", "dtmrecon", "reconstruct", "--json", "--quiet"]
        command += [f"--output={job.mesh_path}", f"--workers={worker_count}"]
        command += self.config_arguments
        command += [f"--preview={job.preview_path}"] * self.with_previews
        command += ["--", str(job.source_path)]
        process = subprocess.Popen(
            command, text=True, errors="replace", stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        self.processes.append(process)
        stdout, stderr = process.communicate()
        if process.returncode < 0:
            raise DtmreconError(
                f"killed by signal {-process.returncode}, possibly for lack of memory"
            )
        if process.returncode:
            message = stderr.strip().split("Error: ", 1)[-1]
            raise DtmreconError(message or f"exit status {process.returncode}, with no message")
        return json.loads(stdout)


def _resolve_directories(source: FilePath, output: FilePath) -> tuple[Path, Path]:
    if not os.fspath(source) or not os.fspath(output):
        raise OptionError("name both directories, as in: make batch IN=scans OUT=meshes")
    input_directory, output_directory = Path(source).expanduser(), Path(output).expanduser()
    if not input_directory.is_dir():
        raise InputError(
            f"{input_directory} is not a directory; for one file, use `dtmrecon reconstruct`"
        )
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file; name a directory for the meshes")
    return input_directory, output_directory


def _check_options(mesh_format: str, max_job_count: int, run: Run) -> None:
    if mesh_format not in OUTPUT_FORMATS:
        raise OptionError(
            f"--format should be one of {', '.join(OUTPUT_FORMATS)}, not {mesh_format!r}"
        )
    if f".{mesh_format}" in io.HEIGHT_SUFFIXES and not run.config.surface.is_height_field:
        raise OptionError("--format tif holds a height field; set surface.kind to terrain or top")
    if not isinstance(max_job_count, int) or max_job_count < 1:
        raise OptionError(f"--jobs should be an integer of at least 1, not {max_job_count}")


def _skip_current_files(
    plan: BatchPlan, with_previews: bool, collector: _OutcomeCollector
) -> list[BatchJob]:
    """Report the ignored and the up-to-date files, and return the jobs that remain."""
    for path, reason in plan.ignore_reasons.items():
        collector.add(path, BatchOutcome(str(path), "ignored", reason=reason))
    stale_jobs = []
    for job in plan.jobs:
        if not job.is_up_to_date(with_previews):
            stale_jobs.append(job)
            continue
        metrics = job.read_record()["facts"] if job.is_unmodified(job.mesh_path) else None
        name, mesh_path = str(job.relative_path), str(job.mesh_path)
        collector.add(job.relative_path, BatchOutcome(name, "up to date", mesh_path, facts=metrics))
    logger.info(
        "%d of %d clouds need reconstruction; %d other files are ignored",
        len(stale_jobs), len(plan.jobs), len(plan.ignore_reasons),
    )  # fmt: skip
    return stale_jobs


def _run_jobs(
    jobs: list[BatchJob], runner: _JobRunner, max_job_count: int, collector: _OutcomeCollector
) -> None:
    pending_jobs, worker_count = list(jobs), get_worker_count()
    # Jobs run serially until one succeeds, so that the kernels are compiled only once.
    while pending_jobs:
        job = pending_jobs.pop(0)
        outcome = runner.run_job(job, worker_count)
        collector.add(job.relative_path, outcome)
        if outcome.status != "failed":
            break
    concurrency = max(1, min(max_job_count, worker_count, len(pending_jobs)))
    with ThreadPoolExecutor(concurrency) as pool:
        try:
            paths_by_future = {
                pool.submit(runner.run_job, job, worker_count // concurrency): job.relative_path
                for job in pending_jobs
            }
            for future in as_completed(paths_by_future):
                collector.add(paths_by_future[future], future.result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            runner.terminate_processes()


@contextmanager
def _open_job_runner(run: Run, with_previews: bool) -> Iterator[_JobRunner]:
    """Yield a runner whose jobs all use a snapshot of the configuration.

    The explicit settings are repeated as `--set`, so that a job rejects those it cannot use.
    """
    values = run.config.model_dump(mode="json")
    explicit_keys = (setting.key.split(".") for setting in run.explicit_settings)
    set_arguments = [
        f"--set={section}.{key}={json.dumps(values[section][key])}"
        for section, key in explicit_keys
    ]
    with tempfile.TemporaryDirectory() as directory:
        snapshot_path = Path(directory, "batch.yaml")
        snapshot_path.write_text(config_yaml(run.config), encoding="utf-8")
        runner = _JobRunner([f"--config={snapshot_path}", *set_arguments], with_previews)
        try:
            yield runner
        finally:
            runner.terminate_processes()


def _resolve_index_path(output_directory: Path, with_previews: bool) -> Path | None:
    """Return the path of the index page if it is requested or an earlier batch wrote one."""
    path = output_directory / "index.html"
    is_batch_index = path.is_file() and html_pages.BATCH_INDEX_MARKER in path.read_bytes()
    if with_previews and path.exists() and not is_batch_index:
        raise InputError(
            f"{path} was not made by a batch; move it, or use another output directory"
        )
    return path if with_previews or is_batch_index else None


@contextmanager
def _track_outcomes_in_index(
    index_path: Path | None, jobs: list[BatchJob], outcomes: dict[Path, BatchOutcome]
) -> Iterator[None]:
    """Write the index page on entry and on exit.

    The first version marks the stale jobs as waiting, so that a batch that is killed leaves no
    description of a mesh that it has replaced.
    """
    _write_index(index_path, jobs, outcomes)
    try:
        yield
    finally:
        _write_index(index_path, jobs, outcomes)


def _write_index(
    index_path: Path | None, jobs: list[BatchJob], outcomes: dict[Path, BatchOutcome]
) -> None:
    if index_path is None:
        return
    entries = {path: vars(outcome) for path, outcome in outcomes.items()}
    for job in jobs:
        waiting_entry = {"name": str(job.relative_path), "status": "waiting"}
        entry = entries.get(job.relative_path, waiting_entry)
        links = {"mesh": job.mesh_path}
        if entry.get("facts") and job.is_unmodified(job.preview_path):
            links["preview"] = job.preview_path
        entries[job.relative_path] = entry | {
            key: path.relative_to(index_path.parent).as_posix() for key, path in links.items()
        }
    index_path.parent.mkdir(parents=True, exist_ok=True)
    html_pages.write_batch_index(index_path, list(entries.values()))
