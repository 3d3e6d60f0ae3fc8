"""The `contour` command: the level set of a saved field."""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import Unpack

from dtmrecon.commands.steps.export import check_output_path, export_mesh
from dtmrecon.commands.steps.finishing import finish_mesh
from dtmrecon.commands.steps.loading import get_source_name, load_field
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.config.options import ContourOptions, FilePath, expand_options
from dtmrecon.core.errors import InputError
from dtmrecon.core.geometry import Field, Mesh
from dtmrecon.reconstruction.offset_surface import contour_grid_field

logger = logging.getLogger(__name__)


@expand_options
def contour(
    source: FilePath | Field, output: FilePath | None = None, **options: Unpack[ContourOptions]
) -> Mesh:
    """Extract the level set d = `eta` of a 3D distance field d as a mesh.

    Parameters
    ----------
    source : path or Field
        The result of `field`, or its .npz file.
    output : path, optional
        The mesh file to write.
    eta : float, optional
        The level, as a length in the field's units. By default, the level that its grid was sized
        for.

    Returns
    -------
    mesh : Mesh
        Has `vertices` of shape (vertex_count, 3), in the units of the field's CRS, and `faces` of
        shape (face_count, 3).

    Raises
    ------
    NoSurfaceError
        If the level set is empty.
    InputError
        If an input, an output or an option cannot be used.
    """
    with start_run(options, extra_keys=["surface.flip"]) as run:
        check_output_path(output, "mesh", source)
        field = load_field(source, run)
        if (dimension := field.values.ndim) != 3:
            raise InputError(f"{get_source_name(source)} is a {dimension}D field; a mesh needs 3D")
        eta = _resolve_level(field, run)
        with run.measure_stage("surface"):
            mesh = contour_grid_field(field, eta)
        mesh = finish_mesh(mesh, run).mesh
        export_mesh(mesh, output, run)
    return mesh


def _resolve_level(field: Field, run: Run) -> float:
    """Return the level to contour, and record it with the parameters of `field`."""
    configured_eta = run.config.surface.eta
    eta = configured_eta or field.eta
    logger.info("Level eta=%.6g, from %s", eta, "surface.eta" if configured_eta else "the field")
    run.record_metrics(surface="offset", m0=field.m0, k=field.m0 * field.count)
    run.record_metrics(eta=eta, voxel_size=field.grid.spacing, grid=asdict(field.grid))
    return eta
