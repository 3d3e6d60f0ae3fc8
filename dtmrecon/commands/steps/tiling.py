"""The choice between in-memory and tiled processing, and the resources of a tiled run."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dtmrecon import io
from dtmrecon.commands.steps.loading import ChunkStream, Source, get_source_paths, is_path
from dtmrecon.commands.steps.run import Run
from dtmrecon.config.options import FilePath
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import PointCloud
from dtmrecon.io.temporary_files import remove_stale_temporary_paths, reserve_temporary_path
from dtmrecon.out_of_core.planning import RECONSTRUCTION_OVERHEAD_BYTES, MemoryBudget
from dtmrecon.runtime.memory import get_memory_budget, reserve_memory
from dtmrecon.runtime.parallel import get_worker_count, split_range

if TYPE_CHECKING:
    from dtmrecon.out_of_core.executor import TaskExecutor
    from dtmrecon.out_of_core.seams import TileMesh
    from dtmrecon.out_of_core.storage.stored_cloud import StoredCloud
    from dtmrecon.out_of_core.tiled_mesh import TiledMesh

logger = logging.getLogger(__name__)

MIN_TILE_POINTS = 1000


@dataclass(frozen=True)
class TilingPolicy:
    """The options that decide whether a cloud is tiled, and where its tiles are stored and run.

    Attributes
    ----------
    scheduler : the address of a Dask cluster or "local", either of which forces tiling; or None
    scratch : the directory for the tiles, or None for that of `output_path`
    tile_points : the maximum point count of a tile, or None to derive it from the memory budget
    output_path : the command's output, or None
    in_memory_bytes_per_point : the peak memory of a command that is faster untiled at any size
        If given, only the memory budget limits the size of an untiled cloud.
    """

    scheduler: str | None
    scratch: FilePath | None
    tile_points: int | None
    output_path: FilePath | None
    in_memory_bytes_per_point: float | None = None

    def __post_init__(self) -> None:
        if self.tile_points is not None and self.tile_points < MIN_TILE_POINTS:
            raise InputError(
                f"--tile-points must be at least {MIN_TILE_POINTS}, not {self.tile_points}"
            )
        if self.scratch is not None and not Path(self.scratch).is_dir():
            raise InputError(f"--scratch: {self.scratch} is not a directory; create it first")

    @classmethod
    def from_options(
        cls,
        options: Mapping[str, Any],
        output_path: FilePath | None,
        in_memory_bytes_per_point: float | None = None,
    ) -> TilingPolicy:
        """Build the policy from a command's options `scheduler`, `scratch` and `tile_points`."""
        return cls(
            options["scheduler"],
            options["scratch"],
            options["tile_points"],
            output_path,
            in_memory_bytes_per_point,
        )

    @property
    def memory_budget(self) -> MemoryBudget:
        """The budget at the time of access, which the active memory reservations reduce."""
        return MemoryBudget.from_available_memory(self.tile_points)

    @property
    def scratch_directory(self) -> Path:
        """The parent directory of the tile storage.

        The output's is preferred to the system's temporary directory, which may be held in memory.
        """
        output_path = self.output_path
        default = tempfile.gettempdir() if output_path is None else Path(output_path).parent
        return Path(self.scratch or default).resolve()

    def should_tile(self, point_count: int) -> bool:
        """Decide whether a loaded cloud is processed in tiles, and log why."""
        is_tiled, reason = self._check_tiling(point_count)
        mode = "in tiles" if is_tiled else "in memory"
        logger.info("Processing %d points %s: %s", point_count, mode, reason)
        return is_tiled

    def should_stream(self, sources: Sequence[Source], weights: object, run: Run) -> bool:
        """Decide whether `sources` need tiles, and are files that can be read in chunks.

        Synthetic corruption and an array of `weights` both need the whole cloud in memory.
        """
        is_corrupted = run.config.outliers.fraction or run.config.outliers.noise
        has_weight_array = np.ndim(weights)  # type: ignore[arg-type]
        if is_corrupted or has_weight_array or not all(map(is_path, sources)):
            return False
        estimates = [io.estimate_point_count(path) for path in get_source_paths(*sources)]
        if None in estimates:
            return False
        point_count = sum(filter(None, estimates))
        is_tiled, reason = self._check_tiling(point_count)
        if is_tiled:
            logger.info("The input of about %d points needs tiles: %s", point_count, reason)
        return is_tiled

    def _check_tiling(self, point_count: int) -> tuple[bool, str]:
        """Return whether `point_count` points need tiles, and the deciding limit as text."""
        if self.scheduler is not None:
            return True, "--scheduler is given"
        if self.tile_points:
            return point_count > self.tile_points, f"--tile-points is {self.tile_points}"
        bytes_per_point = self.in_memory_bytes_per_point
        limit = bytes_per_point and get_memory_budget() / bytes_per_point
        limit = limit or self.memory_budget.max_in_memory_points
        return point_count > limit, f"the in-memory limit is {limit:.0f} points"


@dataclass(frozen=True)
class TileContext:
    """A cloud in scratch storage, and the executor for its tiles.

    Attributes
    ----------
    coarse_cloud : a uniform random subsample that fits in memory
    input_point_count : the number of points that were read, before any duplicate removal
    """

    tiling: TilingPolicy
    execute: TaskExecutor
    stored_cloud: StoredCloud
    coarse_cloud: PointCloud
    input_point_count: int

    def assemble_mesh(self, tile_meshes: list[TileMesh], run: Run) -> TiledMesh:
        """Combine the stored meshes of the tiles into the input of `finish_mesh`."""
        from dtmrecon.out_of_core.tiled_mesh import TiledMesh

        with run.measure_stage("finish"):
            return TiledMesh(tile_meshes, self.execute, self.tiling.scratch_directory)


def reserve_method_memory(*, is_offset_surface: bool = False) -> AbstractContextManager[None]:
    """Reserve the fixed memory overhead of the reconstruction. The offset surface has none."""
    byte_count = 0 if is_offset_surface else RECONSTRUCTION_OVERHEAD_BYTES
    return reserve_memory(byte_count, "finding the surface", "raise --max-memory")


def reserve_cloud_memory(points: ChunkStream | PointCloud) -> AbstractContextManager[None]:
    """Reserve the memory of a loaded cloud, and of the cloud that it may be a selection from."""
    byte_count = 2 * points.nbytes if isinstance(points, PointCloud) else 0
    hint = "raise --max-memory, or give it as PLY, LAS, E57, PCD or text, which are streamed"
    return reserve_memory(byte_count, "keeping this cloud in memory", hint)


@contextmanager
def open_tile_context(
    points: ChunkStream | PointCloud,
    tiling: TilingPolicy,
    run: Run,
    *,
    keep_duplicates: bool,
    split_xy_only: bool = False,
) -> Iterator[TileContext]:
    """Start an executor, and store `points` in a scratch directory that is removed on any exit.

    Parameters
    ----------
    points : a streamed or a loaded cloud
    keep_duplicates : whether to store every copy of a point that occurs repeatedly in a chunk
    split_xy_only : whether tiles are split along x and y only, and span all of z
    """
    from dtmrecon.out_of_core.executor import open_executor
    from dtmrecon.out_of_core.storage.stored_cloud import store_cloud

    chunk_sizes = []

    def count_chunk(chunk: PointCloud) -> PointCloud:
        chunk_sizes.append(len(chunk))
        return chunk

    parent_directory = tiling.scratch_directory
    remove_stale_temporary_paths(parent_directory)
    with reserve_cloud_memory(points), reserve_temporary_path(parent_directory) as directory:
        directory.mkdir(mode=0o700)
        budget = tiling.memory_budget
        process_count = min(get_worker_count(), budget.max_process_count)
        with open_executor(tiling.scheduler, directory, process_count=process_count) as execute:
            with run.measure_stage("load"):
                stored_cloud, coarse_cloud = store_cloud(
                    map(count_chunk, as_chunk_stream(points, tiling)()),
                    directory,
                    execute,
                    max_subsample_count=budget.max_coarse_points,
                    keep_duplicates=keep_duplicates,
                    split_xy_only=split_xy_only,
                )
            logger.info(
                "Stored %d points in %s; the coarse level has %d",
                stored_cloud.point_count, directory, len(coarse_cloud),
            )  # fmt: skip
            yield TileContext(tiling, execute, stored_cloud, coarse_cloud, sum(chunk_sizes))


def open_survey_tile_context(
    stream: ChunkStream, tiling: TilingPolicy, run: Run
) -> AbstractContextManager[TileContext]:
    """Open a tile context for an airborne survey: with every point, and tiled in x and y only."""
    return open_tile_context(stream, tiling, run, keep_duplicates=True, split_xy_only=True)


def as_chunk_stream(points: ChunkStream | PointCloud, tiling: TilingPolicy) -> ChunkStream:
    """Return a stream unchanged, or wrap a loaded cloud in one."""
    return partial(split_into_chunks, points, tiling) if isinstance(points, PointCloud) else points


def split_into_chunks(cloud: PointCloud, tiling: TilingPolicy) -> Iterator[PointCloud]:
    """Split a loaded cloud into the chunks in which `open_tile_context` stores it."""
    return map(cloud.select, split_range(len(cloud), tiling.memory_budget.max_chunk_rows))
