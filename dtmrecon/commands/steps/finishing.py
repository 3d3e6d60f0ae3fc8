"""The finish stage: component removal, hole filling, simplification and orientation of a mesh."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from dtmrecon.commands.steps.run import Run
from dtmrecon.config.schema import SurfaceConfig
from dtmrecon.core import crs
from dtmrecon.core.arrays import Floats, Mask
from dtmrecon.core.geometry import Mesh
from dtmrecon.io.tables.table import iter_row_blocks

if TYPE_CHECKING:
    from dtmrecon.mesh.statistics import MeshStatistics
    from dtmrecon.out_of_core.tiled_mesh import TiledMesh
    from dtmrecon.pointcloud.samples import OrientedSamples

logger = logging.getLogger(__name__)


class SurfaceSupport(NamedTuple):
    """The data that a mesh was fitted to, for the metrics that finishing affects."""

    samples: OrientedSamples  # a uniform subsample of the surface samples
    voxel_size: float
    interpolated_area_fraction: float  # of the unfinished mesh


class FinishedMesh(NamedTuple):
    """The result of `finish_mesh`."""

    mesh: Mesh  # in CRS units
    statistics: MeshStatistics  # in uniform units


@dataclass
class _InMemoryMesh:
    """The interface of `TiledMesh`, for a mesh that is a single tile."""

    mesh: Mesh

    @property
    def face_count(self) -> int:
        return len(self.mesh.faces)

    def iter_meshes(self) -> Iterable[Mesh]:
        return [self.mesh]

    def load_mesh(self) -> Mesh:
        return self.mesh

    def drop_components(self, select_components: Callable[[Floats], Mask]) -> int:
        from dtmrecon.reconstruction.postprocessing import remove_components

        self.mesh, dropped_count = remove_components(self.mesh, select_components)
        return dropped_count

    def simplify(self, max_faces: int | None, max_error: float | None) -> None:
        from dtmrecon.mesh.decimation.simplify import simplify_mesh

        self.mesh = simplify_mesh(self.mesh, max_faces=max_faces, max_error=max_error)

    def join_tiles(self) -> tuple[Mesh, MeshStatistics]:
        from dtmrecon.mesh.statistics import compute_mesh_statistics

        return self.mesh, compute_mesh_statistics(self.mesh)


def is_finishing_requested(run: Run) -> bool:
    """Check whether component removal, hole filling or simplification is configured."""
    config = run.config.surface
    drops_components = config.largest or config.min_part
    return bool(drops_components or config.fill_holes or _should_simplify(config, math.inf))


def finish_mesh(
    raw_mesh: Mesh | TiledMesh, run: Run, support: SurfaceSupport | None = None
) -> FinishedMesh:
    """Apply the finishing options of section `surface`, and record the mesh's statistics.

    Parameters
    ----------
    raw_mesh : in uniform units; its arrays may be modified in place
    support : if given, `unmeshed` is recorded, and `spanned` is updated for the filled holes
    """
    config = run.config.surface
    mesh = _InMemoryMesh(raw_mesh) if isinstance(raw_mesh, Mesh) else raw_mesh
    del raw_mesh  # Lets each step free the mesh that it replaces.
    with run.measure_stage("finish"):
        if config.largest or config.min_part:
            _drop_small_components(mesh, run)
        if config.fill_holes:
            mesh = _InMemoryMesh(mesh.load_mesh())
            _fill_holes(mesh, config.fill_holes, support, run)
        if support is not None:
            _record_unmeshed_fraction(mesh, support, run)
        if _should_simplify(config, mesh.face_count):
            _simplify_mesh(mesh, run)
        joined_mesh, statistics = mesh.join_tiles()
        if config.flip:
            _flip_inplace(joined_mesh)
            statistics = replace(statistics, volume=statistics.volume and -statistics.volume)
        _record_statistics(statistics, run)
        return FinishedMesh(_convert_to_crs_units_inplace(joined_mesh, run), statistics)


def _should_simplify(config: SurfaceConfig, face_count: float) -> bool:
    return config.max_error is not None or (config.max_faces or face_count) < face_count


def _drop_small_components(mesh: _InMemoryMesh | TiledMesh, run: Run) -> None:
    from dtmrecon.reconstruction.postprocessing import select_small_components

    largest, min_part = run.config.surface.largest, run.config.surface.min_part
    dropped_count = mesh.drop_components(
        partial(select_small_components, largest=largest, min_part=min_part)
    )
    logger.info("Dropped %d components: largest=%s, min_part=%g", dropped_count, largest, min_part)
    run.record_metrics(dropped_parts=dropped_count)


def _fill_holes(
    target: _InMemoryMesh, max_size: float, support: SurfaceSupport | None, run: Run
) -> None:
    from dtmrecon.mesh.hole_filling import fill_holes
    from dtmrecon.mesh.one_ring import compute_areas_and_volumes

    original_face_count = target.face_count
    target.mesh, filled_count, unfilled_count = fill_holes(target.mesh, max_size)
    logger.info(
        "Filled %d holes up to %g wide; %d could not be filled",
        filled_count, max_size, unfilled_count,
    )  # fmt: skip
    run.record_metrics(filled_holes=filled_count, unfilled_holes=unfilled_count)
    if support is not None:
        # The patches follow the original faces, and all of their area is interpolated.
        areas = compute_areas_and_volumes(target.mesh.vertices, target.mesh.faces)[0]
        original_area = areas[:original_face_count].sum()
        patch_area = areas[original_face_count:].sum()
        interpolated_area = support.interpolated_area_fraction * original_area + patch_area
        run.record_metrics(spanned=float(interpolated_area / areas.sum()))


def _record_unmeshed_fraction(
    mesh: _InMemoryMesh | TiledMesh, support: SurfaceSupport, run: Run
) -> None:
    from dtmrecon.reconstruction.postprocessing import measure_unmeshed_fraction

    fraction = measure_unmeshed_fraction(mesh.iter_meshes(), support.samples, support.voxel_size)
    run.record_metrics(unmeshed=fraction)


def _simplify_mesh(mesh: _InMemoryMesh | TiledMesh, run: Run) -> None:
    """Simplify `mesh`. Components are dropped to meet `max_faces` only without `max_error`."""
    from dtmrecon.mesh.decimation.simplify import select_excess_components

    max_faces, max_error = run.config.surface.max_faces, run.config.surface.max_error
    logger.info(
        "Simplifying %d faces: max_faces=%s, max_error=%s", mesh.face_count, max_faces, max_error
    )
    run.record_metrics(simplified_from=mesh.face_count)
    if max_error is not None:
        run.record_metrics(max_error=max_error)
    elif dropped_count := mesh.drop_components(
        partial(select_excess_components, max_faces=max_faces or 0)
    ):
        logger.info("Dropped %d components that do not fit in max_faces", dropped_count)
        run.accumulate_metrics(dropped_parts=dropped_count)
    mesh.simplify(max_faces, max_error)


def _flip_inplace(mesh: Mesh) -> None:
    """Reverse the faces and the normals, in blocks since the arrays may be memory-mapped."""
    for (faces,) in iter_row_blocks([mesh.faces]):
        faces[:] = faces[:, ::-1]
    if mesh.normals is not None:
        for (normals,) in iter_row_blocks([mesh.normals]):
            normals *= -1


def _record_statistics(statistics: MeshStatistics, run: Run) -> None:
    is_flipped = run.config.surface.flip
    logger.info(
        "Finished mesh: %d faces in %d components, of which %d are closed%s",
        statistics.faces, statistics.parts, statistics.closed_parts, "; flipped" * is_flipped,
    )  # fmt: skip
    run.record_metrics(mesh=asdict(statistics), flipped=is_flipped)


def _convert_to_crs_units_inplace(mesh: Mesh, run: Run) -> Mesh:
    """Rescale `mesh` in blocks, and return it with the run's CRS."""
    axis_scales = crs.get_axis_scales(run.crs)
    if (axis_scales != 1).any():
        for (vertices,) in iter_row_blocks([mesh.vertices]):
            vertices /= axis_scales
        if mesh.normals is not None:
            for (normals,) in iter_row_blocks([mesh.normals]):
                normals[:] = crs.scale_normals(normals, 1 / axis_scales)
    return replace(mesh, crs=run.crs)
