"""The texture stage: baking the input's colors into an image on the finished mesh."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from dtmrecon import io
from dtmrecon.commands.steps.export import check_output_path
from dtmrecon.commands.steps.loading import get_path_suffix
from dtmrecon.commands.steps.run import Run
from dtmrecon.config.options import FilePath
from dtmrecon.core import crs
from dtmrecon.core.arrays import Colors, Mask, Points
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Mesh, PointCloud

logger = logging.getLogger(__name__)


def check_texture_output(
    output_path: FilePath | None, preview_path: FilePath | None, run: Run, *sources: object
) -> None:
    """Check that the configured texture fits in memory and that its files can be written.

    If the format of `output_path` holds no texture, an explicit `export.texture` is an error, and
    one from a configuration file is disabled.
    """
    if output_path is not None:
        suffix = get_path_suffix(output_path)
        if suffix not in io.TEXTURED_SUFFIXES:
            _reject_or_drop_texture(run, f"a {suffix} file, but only on .glb and .obj")
    if (size := run.config.export.texture) is None:
        return
    from dtmrecon.mesh.texture.baking import validate_texture_size

    validate_texture_size(size)
    for sidecar_path in io.get_sidecar_paths(output_path or ""):
        check_output_path(sidecar_path, (sidecar_path.suffix,), *sources)
        if preview_path is None:
            continue
        if os.path.realpath(preview_path) == os.path.realpath(sidecar_path):
            raise InputError(f"{Path(preview_path)} is the texture's path; rename --preview")


def check_texture_colors(colors: Colors | None, run: Run) -> None:
    """Reject or disable the texture, as `check_texture_output` does, if `colors` is None."""
    if colors is None:
        _reject_or_drop_texture(run, "an input with no colors")


def apply_texture(mesh: Mesh, compute_colors: Callable[[Points], Colors], run: Run) -> Mesh:
    """Return `mesh` with a baked texture if `export.texture` is set, and otherwise unchanged.

    Parameters
    ----------
    mesh : in CRS units
    compute_colors : maps positions in uniform units, shape (n, 3), to colors, shape (n, 3)
    """
    if (size := run.config.export.texture) is None:
        return mesh
    from dtmrecon.mesh.texture.baking import bake_texture

    logger.info("Baking a texture %d pixels wide on %d faces", size, len(mesh.faces))
    with run.measure_stage("texture"):
        texture = bake_texture(crs.to_uniform_units(mesh), size, compute_colors).texture
    run.record_metrics(texture=size)
    return replace(mesh, texture=texture)


def apply_cloud_texture(mesh: Mesh, inlier_chunks: Iterable[PointCloud], run: Run) -> Mesh:
    """Call `apply_texture` with the colors of `inlier_chunks`, which are read only if needed."""
    from dtmrecon.mesh.texture.color_transfer import transfer_cloud_colors

    return apply_texture(
        mesh, lambda positions: transfer_cloud_colors(inlier_chunks, positions), run
    )


def iter_selected_points(cloud: PointCloud, mask: Mask) -> Iterator[PointCloud]:
    """Yield the points in `mask` as one chunk without properties, copying them only on demand."""
    yield replace(cloud, properties={}).select(mask)


def _reject_or_drop_texture(run: Run, subject: str) -> None:
    run.reject_unused_options(["export.texture"], subject)
    if run.config.export.texture is not None:
        logger.info("Ignoring export.texture, which has no effect on %s", subject)
    export_config = run.config.export.model_copy(update={"texture": None})
    run.config = run.config.model_copy(update={"export": export_config})
