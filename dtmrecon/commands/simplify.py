"""The `simplify` command: the finishing steps of `reconstruct`, applied to an existing mesh."""

from __future__ import annotations

from functools import partial
from typing import Unpack

from dtmrecon.commands.steps.export import check_output_path, check_output_precision, export_mesh
from dtmrecon.commands.steps.finishing import finish_mesh, is_finishing_requested
from dtmrecon.commands.steps.loading import (
    Source,
    convert_to_shared_units,
    get_source_name,
    get_source_paths,
    load_mesh,
)
from dtmrecon.commands.steps.previews import (
    PreviewContent,
    check_preview_and_report,
    export_preview_and_report,
)
from dtmrecon.commands.steps.run import Run, start_run
from dtmrecon.commands.steps.texturing import (
    apply_texture,
    check_texture_colors,
    check_texture_output,
)
from dtmrecon.config.options import FilePath, SimplifyOptions, expand_options
from dtmrecon.core.errors import InputError, OptionError
from dtmrecon.core.geometry import Mesh
from dtmrecon.mesh.queries.intersections import find_self_intersections
from dtmrecon.mesh.texture.color_transfer import transfer_mesh_colors
from dtmrecon.mesh.welding import stitch_boundary_edges
from dtmrecon.reconstruction.postprocessing import POSTPROCESSING_BYTES_PER_FACE
from dtmrecon.runtime.memory import require_memory


@expand_options
def simplify(
    source: Source, output: FilePath | None = None, **options: Unpack[SimplifyOptions]
) -> Mesh:
    """Simplify a mesh, drop its small components, fill its holes, flip it or bake a texture.

    At least one of these operations must be given or configured. Lengths are in the mesh's units.
    A texture shows the colors that the mesh had before simplification.

    Parameters
    ----------
    source : path or Mesh
        The mesh. Any object with `vertices` and `faces` is accepted too.
    output : path, optional
        The mesh file to write.

    Returns
    -------
    mesh : Mesh
        Has `vertices` of shape (vertex_count, 3), in the input's units and CRS, and `faces` of
        shape (face_count, 3).

    Raises
    ------
    InputError
        If an input, an output or an option cannot be used.
    """
    preview_path = options["preview"]
    with start_run(options) as run:
        check_output_path(output, "mesh", source)
        check_preview_and_report(preview_path, None, source)
        check_texture_output(output, preview_path, run, source)
        _require_operation(run)

        original = _load_and_check_mesh(source, output, run)
        mesh = _stitch_mesh(original, source, run)
        mesh = finish_mesh(mesh, run).mesh
        _record_self_intersections(mesh, run)
        mesh = apply_texture(mesh, partial(transfer_mesh_colors, original), run)
        export_mesh(mesh, output, run)
        export_preview_and_report(PreviewContent(mesh=mesh), run, preview_path=preview_path)
    return mesh


def _require_operation(run: Run) -> None:
    if not (is_finishing_requested(run) or run.config.surface.flip or run.config.export.texture):
        raise OptionError(
            "there is nothing to do; give --max-faces or --max-error, or another option that "
            "changes the mesh"
        )


def _load_and_check_mesh(source: Source, output_path: FilePath | None, run: Run) -> Mesh:
    """Load the mesh in uniform units, and run the checks that depend on it."""
    (mesh,) = convert_to_shared_units(run, (load_mesh(source, run), source))
    face_count = len(mesh.faces)
    run.record_metrics(inputs=get_source_paths(source), faces=face_count)
    check_texture_colors(mesh.colors, run)
    check_output_precision(output_path, mesh.vertices, run)
    byte_count = POSTPROCESSING_BYTES_PER_FACE * face_count
    require_memory(byte_count, f"finishing {face_count:,} triangles", "split the mesh")
    return mesh


def _stitch_mesh(mesh: Mesh, source: Source, run: Run) -> Mesh:
    with run.measure_stage("finish"):
        stitched = stitch_boundary_edges(mesh)
        if not len(stitched.faces):
            raise InputError(f"{get_source_name(source)} has no triangle with 3 distinct vertices")
    return stitched


def _record_self_intersections(mesh: Mesh, run: Run) -> None:
    with run.measure_stage("finish"):
        is_intersecting = find_self_intersections(mesh.vertices, mesh.faces)
        run.record_metrics(self_intersections=int(is_intersecting.sum()))
