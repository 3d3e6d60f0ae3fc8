"""The jobs of a batch: which files of a directory are clouds, and which outputs are current.

INPUT/a/b.xyz becomes OUTPUT/a/b.xyz.mesh.ply. The input's suffix stays in the name, so b.xyz and
b.ply cannot collide. OUTPUT/.batch holds a JSON record for each mesh, with these keys:

made_from : the provenance: the input's path, size and modification time, the configuration and
    the package version
sha256 : the digest of each output file, by file name
facts : the `--json` output of the run
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from dtmrecon import io
from dtmrecon.config.schema import Config
from dtmrecon.core.errors import InputError
from dtmrecon.io.registry import FORMATS_BY_SUFFIX


@dataclass(frozen=True)
class BatchJob:
    """One input cloud and its outputs. `with_preview` says whether a preview is among them."""

    relative_path: Path  # of the input, within the input directory
    source_path: Path
    mesh_path: Path
    record_path: Path
    has_texture: bool
    provenance: dict[str, Any]  # the mesh is rebuilt when any of this changes

    @property
    def preview_path(self) -> Path:
        return self.mesh_path.with_name(f"{self.mesh_path.name}.png")

    def get_output_paths(self, with_preview: bool) -> list[Path]:
        """Return the paths of the mesh, its preview and the sidecar files of its texture."""
        sidecar_paths = io.get_sidecar_paths(self.mesh_path) * self.has_texture
        return [self.mesh_path, *[self.preview_path] * with_preview, *sidecar_paths]

    def read_record(self) -> dict[str, Any]:
        """Read the record of the last successful run. It is empty if missing or unreadable."""
        try:
            return json.loads(self.record_path.read_bytes())
        except (OSError, ValueError):
            return {}

    def is_up_to_date(self, with_preview: bool) -> bool:
        """Check that the provenance is unchanged, and that the recorded outputs exist."""
        record = self.read_record()
        return record.get("made_from") == self.provenance and all(
            path.exists() and path.name in record["sha256"]
            for path in (self.mesh_path, *[self.preview_path] * with_preview)
        )

    def is_unmodified(self, path: Path) -> bool:
        """Check that the output at `path` has the digest that the batch recorded for it."""
        digest = self.read_record().get("sha256", {}).get(path.name)
        return digest is not None and path.is_file() and digest == _compute_digest(path)

    def find_output_conflict(self, with_preview: bool) -> str | None:
        """Return an error message if an existing file must not be overwritten, or else None."""
        for path in filter(Path.exists, self.get_output_paths(with_preview)):
            if not self.is_unmodified(path):
                return f"{path} was not made by a batch, or was edited since; move or delete it"
            recorded_source = Path(self.read_record()["made_from"]["source"])
            if recorded_source.exists() and not recorded_source.samefile(self.source_path):
                return (
                    f"{path} was made from {recorded_source}; "
                    "delete it, or use another output directory"
                )
        return None

    def write_record(self, metrics: dict[str, Any], with_preview: bool) -> None:
        """Record the new outputs, and delete the unmodified files that only the old mesh had."""
        output_paths = list(filter(Path.exists, self.get_output_paths(with_preview)))
        for path in self.preview_path, *io.get_sidecar_paths(self.mesh_path):
            if path not in output_paths and self.is_unmodified(path):
                path.unlink()
        digests = {path.name: _compute_digest(path) for path in output_paths}
        record = {"made_from": self.provenance, "sha256": digests, "facts": metrics}
        with io.open_atomic_output(self.record_path) as file:
            file.write(json.dumps(record).encode())


class BatchPlan(NamedTuple):
    """The files of an input directory, divided into jobs and ignored files."""

    jobs: list[BatchJob]  # in ascending order of file size
    ignore_reasons: dict[Path, str]  # by path within the input directory


def plan_jobs(
    input_directory: Path, output_directory: Path, mesh_format: str, config: Config
) -> BatchPlan:
    """Create a job for each cloud under `input_directory`. `mesh_format` is a dotless suffix."""
    settings = {"config": config.model_dump(mode="json"), "version": version("dtmrecon")}
    jobs, ignore_reasons = [], {}
    for path in _iter_files(input_directory, output_directory):
        relative_path = path.relative_to(input_directory)
        if reason := _find_ignore_reason(path):
            ignore_reasons[relative_path] = reason
            continue
        mesh_name, stat = f"{relative_path}.mesh.{mesh_format}", path.stat()
        input_state = {"source": str(path.resolve()), "file": [stat.st_size, stat.st_mtime_ns]}
        job = BatchJob(
            relative_path=relative_path,
            source_path=path,
            mesh_path=output_directory / mesh_name,
            record_path=output_directory / ".batch" / f"{mesh_name}.json",
            has_texture=config.export.texture is not None,
            provenance=input_state | settings,
        )
        jobs.append(job)
    return BatchPlan(sorted(jobs, key=lambda job: job.provenance["file"]), ignore_reasons)


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _iter_files(directory: Path, excluded_directory: Path) -> Iterator[Path]:
    """Yield the files recursively. Hidden and linked directories are yielded, not entered."""
    for path in sorted(directory.iterdir()):
        if not path.is_dir() or path.is_symlink() or path.name.startswith("."):
            yield path
        elif path.resolve() != excluded_directory.resolve():
            yield from _iter_files(path, excluded_directory)


def _find_ignore_reason(path: Path) -> str | None:
    """Return why `path` is not an input cloud, as `--json` reports it, or None if it is one."""
    if path.name.startswith("."):
        return "it is hidden"
    if not path.is_file():
        return "it is a link to a directory, a broken link or a device"
    uncompressed_path = io.strip_compression_suffix(path)
    suffix = uncompressed_path.suffix.lower()
    if suffix not in io.CLOUD_SUFFIXES:
        return "its suffix is not that of a cloud"
    if (file_format := FORMATS_BY_SUFFIX[suffix]).has_generic_suffix:
        try:
            io.read_points(path)
        except InputError:
            return f"it is not a {file_format.name} file"
    if uncompressed_path.stem.endswith(".mesh"):
        return "it is the result of a reconstruction"
    return None
