"""The configuration schema: one pydantic model per stage. All default values are defined here.

None means either "estimated from the data" or "disabled".
"""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Number
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)

from dtmrecon.config.choices import OutlierKind, SurfaceKind
from dtmrecon.core.arrays import MAX_COORDINATE
from dtmrecon.core.axes import UpAxis, parse_up_axis

# A smaller texture would be mostly gutter.
MIN_TEXTURE_SIZE = 64
# The largest texture that many mobile GPUs support.
MAX_TEXTURE_SIZE = 8192


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # YAML parses "yes" and "on" as True, which would become 1
        raise ValueError("should be a number")
    return value


def _split_list(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _join_list(value: Any) -> Any:
    if isinstance(value, list | tuple) and all(isinstance(item, str | int) for item in value):
        return ",".join(map(str, value))
    return str(value) if type(value) is int else value


def _parse_classes(value: Any) -> Any:
    items = [value] if isinstance(value, Number) else _split_list(value)
    tokens = [str(item).lower() for item in items] if isinstance(items, Iterable) else []
    if tokens == ["all"]:
        return "all"
    if not tokens or not all(word.isdecimal() for word in tokens):
        raise ValueError("should be class numbers, such as 2,6, or all")
    return tuple(map(int, tokens))


def _validate_box(corners: tuple[float, ...]) -> tuple[float, ...]:
    half = len(corners) // 2
    if len(corners) not in (4, 6):
        raise ValueError("should be xmin,ymin,zmin,xmax,ymax,zmax or xmin,ymin,xmax,ymax")
    if any(low >= high for low, high in zip(corners[:half], corners[half:], strict=True)):
        raise ValueError("should give the low corner, then the high one")
    return corners


def _parse_positions(value: Any) -> Any:
    """Convert one position or several, each a sequence or a string, to a list of lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_nested = isinstance(value, list | tuple) and not all(isinstance(v, Number) for v in value)
    positions = [_split_list(position) for position in (value if is_nested else [value])]
    if not all(hasattr(position, "__len__") and len(position) == 3 for position in positions):
        raise ValueError("should be x,y,z, with a comma between the three numbers")
    return [list(position) for position in positions]


Real = Annotated[float, BeforeValidator(_reject_boolean), Field(allow_inf_nan=False)]
Integer = Annotated[int, BeforeValidator(_reject_boolean)]
ColumnList = Annotated[str, BeforeValidator(_join_list), Field(min_length=1)]
Box = Annotated[tuple[Real, ...], BeforeValidator(_split_list), AfterValidator(_validate_box)]
Classes = Annotated[tuple[int, ...] | Literal["all"], BeforeValidator(_parse_classes)]
Coordinate = Annotated[Real, Field(gt=-MAX_COORDINATE, lt=MAX_COORDINATE)]
Positions = Annotated[
    tuple[tuple[Coordinate, Coordinate, Coordinate], ...], BeforeValidator(_parse_positions)
]


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class LoadConfig(ConfigSection):
    """Input loading."""

    columns: ColumnList | None = Field(
        default=None, description="The coordinate columns: names, numbers or all. null: x, y and z."
    )
    weights: ColumnList | None = Field(
        default=None,
        description="The property or column with each point's weight. "
        "null: equal weights, or the opacity of splats.",
    )
    crop: Box | None = Field(
        default=None,
        description="Keep the points in [xmin, ymin, zmin, xmax, ymax, zmax], "
        "or in [xmin, ymin, xmax, ymax] at any height. null: keep all.",
    )
    classes: Classes | None = Field(
        default=None,
        description="Keep the points of these classes, such as [2, 6], or all. "
        "null: all but the noise (7 and 18) and the withheld points of LAS.",
    )
    viewpoints: Positions | None = Field(
        default=None,
        description="The sensor position: one [x, y, z], or a list with one per input. "
        "null: read from the files, or estimated from the points.",
    )
    no_sensor_search: bool = Field(
        default=False, description="Estimate no sensor position from the points."
    )
    count: Integer = Field(
        default=100_000,
        ge=1,
        description="Number of points to sample from a mesh, uniform by area.",
    )
    seed: Integer = Field(
        default=0,
        ge=0,
        description="Seed for sampling a mesh or splats, and for the bootstrap.",
    )


class OutliersConfig(ConfigSection):
    """Synthetic noise and outliers, for experiments."""

    fraction: Real = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="Add outliers until they are this fraction of the cloud.",
    )
    kind: OutlierKind = Field(
        default="uniform",
        description="uniform: uniform in an enclosing box. clumps: in Gaussian clumps.",
    )
    margin: Real = Field(
        default=0.1,
        ge=0,
        description="The box's margin around the cloud, as a fraction of its longest side.",
    )
    clumps: Integer = Field(default=12, ge=1, description="Number of clumps.")
    clump_size: Real = Field(
        default=0.02,
        gt=0,
        description="Standard deviation of a clump, as a fraction of the cloud's longest side.",
    )
    noise: Real = Field(
        default=0.0,
        ge=0,
        description="Standard deviation of the Gaussian noise added to each coordinate, "
        "in the input's units.",
    )
    seed: Integer = Field(default=0, ge=0, description="Seed for the outliers and the noise.")


class FieldConfig(ConfigSection):
    """The distance to the measure, and its grid."""

    m0: Real | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The mass parameter, as a fraction of the whole cloud. Give m0 or k. "
        "null: chosen from the data.",
    )
    k: Integer | None = Field(
        default=None, ge=1, description="The mass parameter, as a count of points."
    )
    q: Real = Field(
        default=2.0,
        ge=1,
        description="The exponent of the mean distance, for fields and offset surfaces.",
    )
    resolution: Integer | None = Field(
        default=None,
        ge=8,
        description="Nodes along the grid's longest side. Give resolution or voxel_size. "
        "null: chosen from the data.",
    )
    voxel_size: Real | None = Field(
        default=None, gt=0, description="The spacing of the grid's nodes, in the input's units."
    )


class SurfaceConfig(ConfigSection):
    """Surface extraction and postprocessing."""

    kind: SurfaceKind = Field(
        default="auto",
        description="closed: watertight, through the data. open: ends where the data ends. "
        "offset: the level set d = eta. terrain: the bare earth, as a height field. "
        "top: roofs and canopy, as a height field. auto: offset if eta is given, and otherwise "
        "closed or open, per component.",
    )
    eta: Real | None = Field(
        default=None,
        gt=0,
        description="The level of the offset surface, in the input's units. "
        "null: chosen from the data.",
    )
    noise: Real | None = Field(
        default=None,
        ge=0,
        description="Standard deviation of the points about the surface, in the input's units. "
        "null: chosen from the data.",
    )
    smoothing: Real = Field(
        default=1.0,
        gt=0,
        description="Above 1 the surface is smoother; below 1 it keeps more detail.",
    )
    max_gap: Real = Field(
        default=0.15,
        ge=0,
        description="auto closes a component whose gaps are narrower than this fraction "
        "of its diagonal.",
    )
    flip: bool = Field(
        default=False, description="Reverse the orientation of the mesh and its normals."
    )
    largest: bool = Field(
        default=False, description="Keep only the connected component with the largest area."
    )
    min_part: Real = Field(
        default=0.0,
        ge=0,
        le=1,
        description="Drop components with less than this fraction of the largest one's area.",
    )
    max_faces: Integer | None = Field(
        default=None,
        ge=4,
        description="Simplify to at most this many triangles. null: no limit.",
    )
    max_error: Real | None = Field(
        default=None,
        gt=0,
        description="Simplify while the Hausdorff distance to the original stays within this, "
        "in the input's units. null: only max_faces applies.",
    )
    fill_holes: Real | None = Field(
        default=None,
        gt=0,
        description="Fill the holes that are up to this wide, in the input's units. "
        "null: no filling.",
    )

    @property
    def is_offset(self) -> bool:
        return self.kind == "offset" or self.eta is not None

    @property
    def is_height_field(self) -> bool:
        return self.kind in ("terrain", "top")


class ExportConfig(ConfigSection):
    """Output writing."""

    ascii: bool = Field(default=False, description="Write PLY and STL as text.")
    up: Annotated[UpAxis, BeforeValidator(parse_up_axis)] = Field(
        default="y",
        description="The input's up axis, which the ground faces and GLB rotates to +y: "
        "x, y, z, -x, -y or -z.",
    )
    texture: Integer | None = Field(
        default=None,
        ge=MIN_TEXTURE_SIZE,
        le=MAX_TEXTURE_SIZE,
        description="Bake the input's colors into an image this many pixels wide, for GLB and "
        "OBJ. null: vertex colors.",
    )
    recenter: bool = Field(
        default=False,
        description="Translate the mesh to the origin and report the shift; STL may need it.",
    )


class Config(ConfigSection):
    """The complete, immutable configuration of a run, with one section per stage."""

    load: LoadConfig = LoadConfig()
    outliers: OutliersConfig = OutliersConfig()
    field: FieldConfig = FieldConfig()
    surface: SurfaceConfig = SurfaceConfig()
    export: ExportConfig = ExportConfig()


SECTION_MODELS: dict[str, type[ConfigSection]] = {
    stage: type(section) for stage, section in Config()
}
CONFIG_KEYS = tuple(
    f"{stage}.{name}" for stage, model in SECTION_MODELS.items() for name in model.model_fields
)
