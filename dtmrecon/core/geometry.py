"""The immutable containers that stages exchange: point clouds, grids, fields and meshes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dtmrecon.core.arrays import MAX_COORDINATE, Colors, Floats, Indices, Mask, Points
from dtmrecon.core.errors import InputError

if TYPE_CHECKING:
    from pyproj import CRS
    from trimesh import Trimesh

# The value of an attribute for points that lack it, when clouds are concatenated.
ATTRIBUTE_FILL_VALUES: dict[str, NDArray[Any]] = {
    "normals": np.zeros(3),
    "colors": np.full(3, 180, np.uint8),
    "weights": np.ones(()),
    "viewpoints": np.full(3, np.nan),
}


@dataclass(frozen=True, eq=False)
class PointCloud:
    """Points with optional per-point attributes.

    Attributes
    ----------
    points : float64, shape (point_count, dimension), in the input's units
    normals : shape (point_count, 3), or None
    colors : uint8, shape (point_count, 3), or None
    weights : shape (point_count,), or None for equal weights
    properties : further arrays by name, each with one row per point
    header : format-specific metadata that a writer needs for a lossless round trip
    dropped : the number of non-finite rows that the reader skipped
    viewpoints : shape (point_count, 3), or None
        The sensor position of each point; NaN where it is unknown.
    crs : the coordinate reference system, or None
    """

    points: Points
    normals: Points | None = None
    colors: Colors | None = None
    weights: Floats | None = None
    properties: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    header: object = None
    dropped: int = 0
    viewpoints: Points | None = None
    crs: CRS | None = None

    def __len__(self) -> int:
        return len(self.points)

    @property
    def nbytes(self) -> int:
        """The total size of the cloud's arrays, in bytes."""
        attributes = (getattr(self, name) for name in ATTRIBUTE_FILL_VALUES)
        arrays = (self.points, *attributes, *self.properties.values())
        return sum(array.nbytes for array in arrays if array is not None)

    def select(self, rows: Mask | Indices | slice) -> PointCloud:
        """Return the points that a mask, indices or a slice select, with all their attributes."""
        return replace(
            self,
            points=self.points[rows],
            normals=None if self.normals is None else self.normals[rows],
            colors=None if self.colors is None else self.colors[rows],
            weights=None if self.weights is None else self.weights[rows],
            viewpoints=None if self.viewpoints is None else self.viewpoints[rows],
            properties={name: values[rows] for name, values in self.properties.items()},
        )


@dataclass(frozen=True, init=False)
class Grid:
    """A regular grid, whose node (i, j, k) lies at origin + spacing * (i, j, k).

    Parameters
    ----------
    origin : shape (dimension,), the position of the first node
    spacing : the distance between adjacent nodes, equal on all axes
    shape : the node count along each axis
    """

    origin: tuple[float, ...]
    spacing: float
    shape: tuple[int, ...]

    def __init__(self, origin: ArrayLike, spacing: float, shape: ArrayLike) -> None:
        corner, counts = np.asarray(origin, dtype=np.float64), np.asarray(shape)
        if corner.ndim != 1 or corner.shape != counts.shape or not np.isfinite(corner).all():
            raise InputError("a grid needs one finite origin coordinate and one count per axis")
        if np.ndim(spacing) or not 0 < spacing < math.inf:
            raise InputError(f"a grid's spacing must be one positive number, not {spacing}")
        if counts.dtype.kind not in "iu" or (counts < 1).any():
            raise InputError(f"a grid's shape must be positive integers, not {shape!r}")
        object.__setattr__(self, "origin", tuple(corner.tolist()))
        object.__setattr__(self, "spacing", float(spacing))
        object.__setattr__(self, "shape", tuple(counts.tolist()))

    @property
    def size(self) -> int:
        """The number of nodes."""
        return math.prod(self.shape)

    def get_positions(self, node_indices: Indices) -> Points:
        """Return the positions, shape (n, dimension), of nodes given by flat C-order indices."""
        coordinates = np.column_stack(np.unravel_index(node_indices, self.shape))
        return np.array(self.origin) + self.spacing * coordinates


@dataclass(frozen=True, eq=False)
class Field:
    """The distance to a measure on a grid, with the parameters that produced it.

    Attributes
    ----------
    grid : the nodes; all its axes are in the unit of x
    values : shape grid.shape, in the unit of x
    m0 : the mass parameter, as a fraction of the total mass
    count : the number of points in the cloud
    eta : the highest level whose level set the grid was sized to contain
    q : the exponent of the mean distance
    crs : the cloud's coordinate reference system, or None
    """

    grid: Grid
    values: Floats
    m0: float
    count: int
    eta: float
    q: float = 2.0
    crs: CRS | None = None


@dataclass(frozen=True, eq=False)
class HeightField:
    """An elevation raster.

    Attributes
    ----------
    grid : a 2D grid in x and y, whose nodes are the centers of the raster's cells
    heights : shape grid.shape; NaN outside the survey
    crs : the coordinate reference system, or None
    """

    grid: Grid
    heights: Floats
    crs: CRS | None = None


@dataclass(frozen=True, eq=False)
class Texture:
    """A texture image with per-corner texture coordinates.

    Attributes
    ----------
    uv : shape (uv_count, 2), from (0, 0) at the image's top left to (1, 1) at its bottom right
    corners : shape (face_count, 3), the row of `uv` for each corner of each face
    image : uint8 sRGB, shape (height, width, 3)
    """

    uv: Floats
    corners: Indices
    image: NDArray[np.uint8]

    def split_seams(self, faces: Indices) -> tuple[Indices, Floats, Indices]:
        """Duplicate the vertices on texture seams, so that each vertex has one uv.

        Returns
        -------
        source_indices : shape (vertex_count,), the original index of each new vertex
        uv : shape (vertex_count, 2)
        faces : shape (face_count, 3), indices of the new vertices
        """
        pair_keys = faces.astype(np.int64) * len(self.uv) + self.corners.astype(np.int64)
        pair_keys, corners = np.unique(pair_keys.ravel(), return_inverse=True)
        source_indices, uv_indices = np.divmod(pair_keys, len(self.uv))
        return source_indices, self.uv[uv_indices], corners.reshape(-1, 3)


@dataclass(frozen=True, eq=False)
class Mesh:
    """A triangle mesh, whose faces are counterclockwise when seen from the front.

    Attributes
    ----------
    vertices : float64, shape (vertex_count, 3), in the input's units
    faces : shape (face_count, 3), rows of `vertices`
    normals : shape (vertex_count, 3), or None
    colors : uint8, shape (vertex_count, 3), or None
    crs : the coordinate reference system, or None
    texture : a `Texture`, or None
    """

    vertices: Points
    faces: Indices
    normals: Points | None = None
    colors: Colors | None = None
    crs: CRS | None = None
    texture: Texture | None = None

    def to_trimesh(self) -> Trimesh:
        """Copy the mesh to a `trimesh.Trimesh`, with its normals and its colors or texture.

        Vertices on texture seams are duplicated.
        """
        import trimesh
        from PIL import Image

        source_indices: Indices = np.arange(len(self.vertices))
        faces, visual = np.array(self.faces), None
        if self.texture is not None:
            source_indices, uv, faces = self.texture.split_seams(faces)
            image = Image.fromarray(self.texture.image)
            # trimesh's v axis points up, and its default material would darken the image.
            material = trimesh.visual.material.SimpleMaterial(image, diffuse=[255] * 4)
            visual = trimesh.visual.TextureVisuals(uv * (1, -1) + (0, 1), material)
        vertices, normals, colors = (
            None if values is None else np.asarray(values)[source_indices]
            for values in (self.vertices, self.normals, self.colors if visual is None else None)
        )
        return trimesh.Trimesh(
            vertices, faces, vertex_normals=normals, vertex_colors=colors, visual=visual,
            process=False,
        )  # fmt: skip


def convert_to_cloud(mesh: Mesh) -> PointCloud:
    """Return the vertices of `mesh` as a cloud, with their normals and colors."""
    return PointCloud(mesh.vertices, normals=mesh.normals, colors=mesh.colors, crs=mesh.crs)


def concatenate_clouds(clouds: Sequence[PointCloud]) -> PointCloud:
    """Concatenate `clouds`, keeping the first one's header and the properties that all have."""
    if len(clouds) == 1:
        return clouds[0]

    def concatenate_attribute(name: str, fill: NDArray[Any]) -> Any:
        arrays = [getattr(cloud, name) for cloud in clouds]
        if all(array is None for array in arrays):
            return None
        return np.concatenate(
            [
                np.broadcast_to(fill, (len(cloud), *fill.shape)) if array is None else array
                for cloud, array in zip(clouds, arrays, strict=True)
            ]
        )

    common = [name for name in clouds[0].properties if all(name in c.properties for c in clouds)]
    return replace(
        clouds[0],
        points=np.concatenate([cloud.points for cloud in clouds]),
        **{name: concatenate_attribute(name, fill) for name, fill in ATTRIBUTE_FILL_VALUES.items()},
        properties={name: np.concatenate([c.properties[name] for c in clouds]) for name in common},
        dropped=sum(cloud.dropped for cloud in clouds),
    )


def get_finite_mask(cloud: PointCloud) -> Mask:
    """Mark the points with a finite weight and with coordinates below `MAX_COORDINATE`.

    Some programs write the largest float as a no-data value, so it counts as non-finite.
    """
    is_finite: Any
    if not cloud.points.size or (
        -MAX_COORDINATE < cloud.points.min() <= cloud.points.max() < MAX_COORDINATE
    ):
        is_finite = np.ones(len(cloud), bool)
    else:
        is_finite = (np.abs(cloud.points) < MAX_COORDINATE).all(axis=1)
    return is_finite if cloud.weights is None else is_finite & np.isfinite(cloud.weights)
