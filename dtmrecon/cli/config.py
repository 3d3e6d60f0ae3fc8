"""The `dtmrecon config` command."""

from __future__ import annotations

from typing import Any

import click

import dtmrecon
from dtmrecon.cli import options
from dtmrecon.cli.command import format_epilog, translate_errors
from dtmrecon.config.options import ConfigurationOptions


@click.command(
    epilog=format_epilog(["config > scan.yaml", "config field -c scan.yaml --set field.k=50"]),
)
@click.argument(
    "stages",
    metavar="[STAGE]...",
    nargs=-1,
    type=click.Choice(["load", "outliers", "field", "surface", "export"]),
)
@options.add_option_groups(ConfigurationOptions)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of YAML.")
def config(stages: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Print the resolved configuration as commented YAML.

    The defaults are overridden by each -c in order, and then by --set. Each STAGE (load, outliers,
    field, surface or export) selects a section to print; by default, all are printed.
    """
    with translate_errors():
        resolved_config = dtmrecon.resolve_config(**arguments)
    if as_json:
        click.echo(resolved_config.model_dump_json(include={*stages} or None))
    else:
        click.echo(dtmrecon.config_yaml(resolved_config, stages), nl=False)
