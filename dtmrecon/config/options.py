"""The options that several commands share or that set a configuration key, each declared once.

A public function accepts a group as `**options: Unpack[Group]`, and its CLI command lists the same
group in declaration order. None means "not given"; `schema.py` holds the defaults and validates
the values. `--help` imports this module, so types from slow imports are forward references.
"""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    TypeAlias,
    TypedDict,
    TypeVar,
    cast,
    get_args,
    get_type_hints,
    is_typeddict,
)

from dtmrecon.config.choices import OutlierKind, SurfaceKind
from dtmrecon.config.option_docs import add_option_entries

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    import dtmrecon
    from dtmrecon.config.schema import Config

Function = TypeVar("Function", bound=Callable[..., Any])
FilePath: TypeAlias = str | os.PathLike[str]
ConfigSource: TypeAlias = "FilePath | Mapping[str, Any] | Config"
ConfigSources: TypeAlias = "ConfigSource | Sequence[ConfigSource] | None"
Overrides: TypeAlias = str | Sequence[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Option:
    """An option's command-line presentation and its configuration keys."""

    help: str
    metavar: str | None = None
    key: str = ""  # the configuration keys that it sets, separated by spaces
    related_keys: str = ""  # keys without an option, which a command with this option also uses
    choices: tuple[str, ...] = ()
    minimum: int | None = None
    short_flag: str | None = None
    is_path: bool = False
    is_repeatable: bool = False


class ConfigurationOptions(TypedDict, total=False):
    config: Annotated[
        ConfigSources,
        Option(
            "A YAML file or a directory of them; may be repeated.",
            "PATH",
            short_flag="-c",
            is_path=True,
            is_repeatable=True,
        ),
    ]
    set: Annotated[
        Overrides,
        Option(
            "Any key that `dtmrecon config` lists; may be repeated.",
            "STAGE.KEY=VALUE",
            is_repeatable=True,
        ),
    ]


class CommonOptions(ConfigurationOptions, total=False):
    workers: Annotated[
        int | None, Option("Number of threads. Default: every available core.", "N", minimum=1)
    ]
    run: Annotated["dtmrecon.Run | None", None]  # Python only; the CLI creates its own


class ColumnsOption(TypedDict, total=False):
    columns: Annotated[
        str | Sequence[str | int] | None,
        Option("The coordinate columns: names, numbers or all.", "LIST", "load.columns"),
    ]


WEIGHTS = Option("The property or column with each point's weight.", "NAME", "load.weights")


class WeightsOption(TypedDict, total=False):
    weights: Annotated["str | int | ArrayLike | None", WEIGHTS]


class NamedWeightsOption(TypedDict, total=False):
    weights: Annotated[str | int | None, WEIGHTS]


class CropOption(TypedDict, total=False):
    crop: Annotated[
        Sequence[float] | None,
        Option(
            "Keep the points in xmin,ymin,zmin,xmax,ymax,zmax, or in xmin,ymin,xmax,ymax.",
            "BOX",
            "load.crop",
        ),
    ]


class ClassesOption(TypedDict, total=False):
    classes: Annotated[
        Sequence[int] | int | str | None,
        Option(
            "Keep these classes, such as 2,6, or all. By default, LAS noise and withheld points "
            "are excluded from all geometry.",
            "LIST",
            "load.classes",
        ),
    ]


class LoadOptions(ColumnsOption, WeightsOption, CropOption, ClassesOption): ...


class FlipOption(TypedDict, total=False):
    flip: Annotated[
        bool | None,
        Option("Reverse the orientation of the mesh and its normals.", key="surface.flip"),
    ]


class ViewpointOption(TypedDict, total=False):
    viewpoint: Annotated[
        "ArrayLike | str | None",
        Option(
            "The sensor position; once, or once per input. Default: from the file, or estimated.",
            "X,Y,Z",
            "load.viewpoints",
            is_repeatable=True,
        ),
    ]
    no_sensor_search: Annotated[
        bool | None,
        Option(
            "Use only given viewpoints and the poses in the files; estimate none from the points.",
            key="load.no_sensor_search",
        ),
    ]


class CountOption(TypedDict, total=False):
    count: Annotated[
        int | None,
        Option(
            "Number of points to sample from a mesh.", "N", "load.count", related_keys="load.seed"
        ),
    ]


class SeedOption(TypedDict, total=False):
    seed: Annotated[
        int | None, Option("Seed of the random number generators.", "N", "load.seed outliers.seed")
    ]


class CorruptionOptions(TypedDict, total=False):
    add_outliers: Annotated[
        float | None,
        Option(
            "Add outliers until they are the fraction F of the cloud, such as 0.1.",
            "F",
            "outliers.fraction",
            related_keys="outliers.seed outliers.margin outliers.clumps outliers.clump_size",
        ),
    ]
    outlier_kind: Annotated[
        str | None,
        Option(
            "Outliers are uniform in an enclosing box, or in Gaussian clumps.",
            key="outliers.kind",
            choices=get_args(OutlierKind),
        ),
    ]
    add_noise: Annotated[
        float | None, Option("Add Gaussian noise of standard deviation S.", "S", "outliers.noise")
    ]


class MassOptions(TypedDict, total=False):
    k: Annotated[
        int | None,
        Option(
            "Number of neighbors that the DTM averages over. Default: from the data.",
            "K",
            "field.k",
        ),
    ]
    m0: Annotated[
        float | None, Option("Alternative to -k: the mass fraction k / n.", "M", "field.m0")
    ]


class ExponentOption(TypedDict, total=False):
    q: Annotated[
        float | None, Option("The exponent of the mean distance; 2 is the paper's.", "Q", "field.q")
    ]


class LevelOption(TypedDict, total=False):
    eta: Annotated[
        float | None,
        Option("The level of the offset surface. Default: from the data.", "E", "surface.eta"),
    ]


class ResolutionOptions(TypedDict, total=False):
    resolution: Annotated[
        int | None,
        Option(
            "Nodes along the grid's longest side. Default: from the data.", "N", "field.resolution"
        ),
    ]
    voxel_size: Annotated[
        float | None,
        Option("Alternative to --resolution: the node spacing.", "H", "field.voxel_size"),
    ]


class SurfaceOption(TypedDict, total=False):
    surface: Annotated[
        str | None,
        Option(
            "closed is watertight; open ends where the data ends; auto decides per component; "
            "offset is the DTM's level set at --eta; terrain is the bare earth of an airborne "
            "survey, and top its roofs and canopy.",
            key="surface.kind",
            choices=get_args(SurfaceKind),
        ),
    ]


class FinishingOptions(TypedDict, total=False):
    largest: Annotated[
        bool | None,
        Option("Keep only the connected component with the largest area.", key="surface.largest"),
    ]
    min_part: Annotated[
        float | None,
        Option(
            "Drop components with less than the fraction F of the largest one's area.",
            "F",
            "surface.min_part",
        ),
    ]
    max_faces: Annotated[
        int | None, Option("Simplify to at most N triangles.", "N", "surface.max_faces")
    ]
    max_error: Annotated[
        float | None,
        Option(
            "Simplify while the Hausdorff distance to the original stays within D.",
            "D",
            "surface.max_error",
        ),
    ]


class FillHolesOption(TypedDict, total=False):
    fill_holes: Annotated[
        float | None,
        Option("Fill the holes that are up to SIZE across.", "SIZE", "surface.fill_holes"),
    ]


class TextureOption(TypedDict, total=False):
    texture: Annotated[
        int | None,
        Option(
            "Bake the input's colors into an image SIZE pixels wide, for GLB and OBJ.",
            "SIZE",
            "export.texture",
        ),
    ]


class PreviewOption(TypedDict, total=False):
    preview: Annotated[
        FilePath | None,
        Option("Render a preview image from several directions.", "PNG", is_path=True),
    ]


class VisualizationOptions(PreviewOption, total=False):
    report: Annotated[
        FilePath | None,
        Option(
            "Write an HTML report with a 3D view, the dropped points and mesh statistics.",
            "HTML",
            is_path=True,
        ),
    ]


class AsciiOption(TypedDict, total=False):
    ascii: Annotated[bool | None, Option("Write PLY and STL as text.", key="export.ascii")]


class ExportOptions(AsciiOption, total=False):
    up: Annotated[
        str | None,
        Option(
            "The input's up axis, for the ground's side and for GLB: x, y, z, -x, -y or -z.",
            "AXIS",
            "export.up",
        ),
    ]
    recenter: Annotated[
        bool | None,
        Option(
            "Translate the mesh to the origin and report the shift; STL may need it.",
            key="export.recenter",
        ),
    ]


class TilingOptions(TypedDict, total=False):
    max_memory: Annotated[
        str | int | None,
        Option(
            "Memory limit, such as 2GB, met by tiling. Default: 80% of the machine's memory.",
            "SIZE",
        ),
    ]
    scratch: Annotated[
        FilePath | None,
        Option("Directory for tiles. Default: the output's directory.", "DIRECTORY", is_path=True),
    ]
    tile_points: Annotated[int | None, Option("Use tiles of at most N points.", "N")]
    scheduler: Annotated[
        str | None, Option("Run the tiles on this Dask cluster; local starts one.", "ADDRESS")
    ]


class CleanOptions(
    MassOptions, LoadOptions, ViewpointOption, FlipOption, AsciiOption, TilingOptions, CommonOptions
): ...


class ClusterOptions(MassOptions, LoadOptions, AsciiOption, CommonOptions): ...


class CompareOptions(
    PreviewOption, CountOption, SeedOption, ColumnsOption, ClassesOption, AsciiOption, CommonOptions
): ...


class ContourOptions(LevelOption, FinishingOptions, ExportOptions, CommonOptions): ...


class ConvertOptions(
    ColumnsOption, NamedWeightsOption, CropOption, ClassesOption, ExportOptions, CommonOptions
): ...


class CorruptOptions(CorruptionOptions, SeedOption, LoadOptions, AsciiOption, CommonOptions): ...


class FieldOptions(
    MassOptions, ExponentOption, LevelOption, ResolutionOptions, LoadOptions, CommonOptions
): ...


class GroundOptions(
    ColumnsOption, CropOption, ClassesOption, AsciiOption, TilingOptions, CommonOptions
): ...


class InfoOptions(PreviewOption, ColumnsOption, CommonOptions): ...


class PointwiseOptions(MassOptions, ExponentOption, LoadOptions, AsciiOption, CommonOptions): ...


class ReconstructOptions(
    SurfaceOption,
    VisualizationOptions,
    MassOptions,
    LevelOption,
    ResolutionOptions,
    LoadOptions,
    ViewpointOption,
    FlipOption,
    CountOption,
    CorruptionOptions,
    SeedOption,
    FinishingOptions,
    FillHolesOption,
    TextureOption,
    ExportOptions,
    TilingOptions,
    CommonOptions,
): ...


class SampleOptions(CountOption, SeedOption, AsciiOption, CommonOptions): ...


class SimplifyOptions(
    PreviewOption,
    FinishingOptions,
    FillHolesOption,
    FlipOption,
    TextureOption,
    ExportOptions,
    CommonOptions,
): ...


class StabilityOptions(
    MassOptions, ColumnsOption, NamedWeightsOption, CropOption, ClassesOption, CommonOptions
): ...


class TopologyOptions(SeedOption, FieldOptions): ...


def get_declared_options(*groups: type) -> dict[str, tuple[Any, Option | None]]:
    """Return the type and the declaration of each option in `groups`, by name."""
    hints = (item for group in groups for item in inspect.get_annotations(group).items())
    return {name: get_args(hint) for name, hint in hints}


# The options that set a configuration key.
CONFIG_OPTIONS = {
    name: option
    for name, (_, option) in get_declared_options(*filter(is_typeddict, globals().values())).items()
    if option and option.key
}


def format_flag(name: str) -> str:
    """Convert an option's keyword to its command-line flag."""
    return "-k" if name == "k" else f"--{name.replace('_', '-')}"


def expand_options(function: Function) -> Function:
    """Expand a function's `**options` into keyword-only parameters that default to None.

    The signature and the docstring list them, the function receives all of them, and any other
    keyword raises a TypeError.
    """
    signature = inspect.signature(function)
    *parameters, variadic = signature.parameters.values()
    options = get_declared_options(*get_args(get_type_hints(function)[variadic.name]))
    keywords = [
        inspect.Parameter(
            name,
            variadic.KEYWORD_ONLY,
            default=None,
            annotation=getattr(hint, "__forward_arg__", hint),
        )
        for name, (hint, _) in options.items()
    ]
    signature = signature.replace(parameters=parameters + keywords)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if unknown := sorted(kwargs.keys() - signature.parameters.keys()):
            raise TypeError(
                f"{function.__name__}() got an unexpected keyword argument {unknown[0]!r}"
            )
        return function(*args, **dict.fromkeys(options) | kwargs)

    cast(Any, wrapper).__signature__ = signature
    if function.__doc__ is not None:  # python -OO strips docstrings
        wrapper.__doc__ = add_option_entries(function.__doc__, options)
    return cast(Function, wrapper)
