"""Click parameters: those generated from `dtmrecon.config.options`, and shared CLI-only ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import click

from dtmrecon.config.options import CommonOptions, Option, format_flag, get_declared_options

Decorator: TypeAlias = Callable[[Any], Any]

# Paths are validated by the readers and writers, whose errors are more specific than Click's.
PATH_TYPE = click.Path(readable=False)


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Combine parameter decorators into one. Help lists the parameters in the order given."""

    def apply_decorators(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply_decorators


def add_option_groups(*groups: type) -> Decorator:
    """Add the options that the TypedDicts `groups` declare, with `CommonOptions` last."""
    declarations = sorted(
        get_declared_options(*groups).items(),
        key=lambda item: item[0] in get_declared_options(CommonOptions),
    )
    return combine_decorators(
        *(
            _build_click_option(name, value_type, option)
            for name, (value_type, option) in declarations
            if option
        )
    )


def _build_click_option(name: str, value_type: Any, option: Option) -> Decorator:
    """Build an option whose value is None when omitted, so that the configuration applies."""
    settings: dict[str, Any] = {"type": {int | None: int, float | None: float}.get(value_type, str)}
    if value_type == bool | None:
        settings = {"is_flag": True, "default": None}
    elif option.choices:
        settings["type"] = click.Choice(option.choices, case_sensitive=False)
    elif option.minimum is not None:
        settings["type"] = click.IntRange(min=option.minimum)
    elif option.is_path:
        settings["type"] = PATH_TYPE
    if option.is_repeatable:
        settings |= {"multiple": True, "callback": lambda _context, _option, values: values or None}
    flags = filter(None, (option.short_flag, format_flag(name)))
    return click.option(*flags, metavar=option.metavar, help=option.help, **settings)


def add_source_argument(metavar: str) -> Decorator:
    """Add the positional input path, which the command receives as `source`."""
    return click.argument("source", metavar=metavar, type=PATH_TYPE)


def add_output_option(metavar: str, help: str, *, required: bool = True) -> Decorator:
    """Add `-o` and `--output`, which the command receives as `output`."""
    return click.option(
        "-o", "--output", metavar=metavar, type=PATH_TYPE, required=required, help=help
    )


MESH_OUTPUT_OPTION = add_output_option("MESH", "A .ply, .obj, .stl, .off or .glb file.")
CLOUD_OUTPUT_OPTION = add_output_option("CLOUD", "A .ply, .xyz, .csv, .las, .laz or .npy file.")

REPORTING_OPTIONS = combine_decorators(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout."),
    click.option("-q", "--quiet", is_flag=True, help="Print no progress and no summary."),
    click.option(
        "-v",
        "--verbose",
        count=True,
        help="Print the time of each stage. -vv also logs each step's decisions, and -vvv "
        "debugging detail.",
    ),
)
