"""The `sample` command: random points on a mesh."""

from __future__ import annotations

from typing import Unpack

from dtmrecon.commands.steps.export import check_output_path, export_cloud
from dtmrecon.commands.steps.loading import Source, get_source_paths, load_mesh, sample_mesh_surface
from dtmrecon.commands.steps.run import start_run
from dtmrecon.config.options import FilePath, SampleOptions, expand_options
from dtmrecon.core.geometry import PointCloud


@expand_options
def sample(
    source: Source, output: FilePath | None = None, **options: Unpack[SampleOptions]
) -> PointCloud:
    """Sample random points on a mesh, uniformly by area.

    Parameters
    ----------
    source : path or Mesh
        The mesh. Any object with `vertices` and `faces` is accepted too.
    output : path, optional
        The cloud file to write.
    count : int, optional
        The number of points. The default is 100,000.
    seed : int, optional
        The seed of the sampling. The default is 0.

    Returns
    -------
    cloud : PointCloud
        Has `points`, in the mesh's units, and `normals`, each of shape (count, 3). It has `colors`
        if the mesh does.

    Raises
    ------
    InputError
        If an input, an output or an option cannot be used.
    """
    with start_run(options) as run:
        check_output_path(output, "cloud", source)
        mesh = load_mesh(source, run)
        with run.measure_stage("sample"):
            cloud = sample_mesh_surface(mesh, run.config.load)
        run.record_metrics(
            inputs=get_source_paths(source), faces=len(mesh.faces), points=len(cloud)
        )
        run.record_crs(mesh.crs)
        export_cloud(cloud, output, run)
    return cloud
