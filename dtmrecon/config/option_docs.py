"""The docstring entries of the options that several public functions share."""

import inspect
import re
from collections.abc import Iterable

_SHARED_ENTRIES = """\
preview : path, optional
    An image file to render the result to.
k : int, optional
    The mass parameter: the number of neighbors that the distance to the measure averages over.
m0 : float, optional
    The mass parameter as a fraction of the cloud in (0, 1], instead of `k`.
q : float, optional
    The exponent of the mean distance, at least 1. The default is 2.
resolution : int, optional
    The number of grid nodes along the longest axis.
voxel_size : float, optional
    The distance between grid nodes, instead of `resolution`.
columns : str or sequence of str or int, optional
    The coordinate columns: names, numbers from 1, or "all". The default is x, y and z.
weights : str, int or array of shape (n,), optional
    The property or column with the point weights or, for one source in memory, the weights.
crop : sequence of float, optional
    Keep the points in (xmin, ymin, zmin, xmax, ymax, zmax) or in (xmin, ymin, xmax, ymax).
classes : int, sequence of int or "all", optional
    The classes to keep. By default, only the noise and withheld points of LAS are dropped.
no_sensor_search : bool, optional
    Use only `viewpoint` and the poses in the files; estimate no sensor position from the points.
flip : bool, optional
    Reverse the orientation of the faces and the normals.
add_outliers : float, optional
    Add outliers until they are this fraction of the cloud, in [0, 1).
outlier_kind : {"uniform", "clumps"}, optional
    Distribute the added outliers uniformly in an enclosing box, or in dense clusters.
add_noise : float, optional
    Add Gaussian noise of this standard deviation, a length, to each coordinate.
largest : bool, optional
    Keep only the connected component with the largest area.
min_part : float, optional
    Drop the components with less than this fraction of the largest one's area.
max_faces : int, optional
    Simplify to at most this many triangles.
max_error : float, optional
    Simplify while the result stays within this distance of the unsimplified mesh.
fill_holes : float, optional
    Fill the holes that are up to this length across.
texture : int, optional
    Bake the input's colors into a texture this many pixels wide, for .glb and .obj.
ascii : bool, optional
    Write PLY and STL as text.
up : {"x", "y", "z", "-x", "-y", "-z"}, optional
    The input's up axis, which the ground faces and GLB rotates to +y.
recenter : bool, optional
    Translate the written mesh to the origin, and record the translation as `shift`.
max_memory : str or int, optional
    The memory limit, such as "2GB" or a byte count. A larger job is processed in tiles.
scratch : path, optional
    The directory for the tiles. The default is that of `output`, or else the temporary one.
tile_points : int, optional
    The maximum number of points in a tile, at least 1000.
scheduler : str, optional
    The address of a Dask cluster to run the tiles on, or "local" to start one.
config : path, mapping, Config, or a list of these, optional
    The configuration; see `resolve_config`.
set : str, list of str or mapping, optional
    Overrides of configuration keys, as "stage.key=value" or {"stage.key": value}.
workers : int, optional
    The number of threads. The default is one per core; the result does not depend on it.
run : Run, optional
    Receives the metrics, the timings and the resolved configuration."""
_ENTRIES_BY_NAME = {entry.split()[0]: entry for entry in re.split(r"\n(?=\S)", _SHARED_ENTRIES)}


def add_option_entries(docstring: str, option_names: Iterable[str]) -> str:
    """Append to the Parameters section of `docstring` the shared entries that it lacks.

    A function in which an option has a more specific meaning documents that option itself.
    """
    head, separator, tail = inspect.cleandoc(docstring).partition("\n\nReturns\n")
    entries = [_ENTRIES_BY_NAME[name] for name in option_names if f"\n{name} : " not in head]
    return "\n".join([head, *entries]) + separator + tail
