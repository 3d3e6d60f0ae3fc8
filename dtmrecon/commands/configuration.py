"""Resolving the configuration from YAML files, `--set` and named options, and formatting it."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from dtmrecon import io
from dtmrecon.config.options import CONFIG_OPTIONS, ConfigSources, Overrides
from dtmrecon.config.schema import Config
from dtmrecon.config.settings import (
    Setting,
    convert_options_to_settings,
    convert_sections_to_settings,
    merge_settings,
)
from dtmrecon.core.errors import InputError, OptionError

YAML_SUFFIXES = (".yaml", ".yml")
COMMENT_WIDTH = 88


def resolve_config(
    config: ConfigSources = None, *, set: Overrides = None, **options: Any
) -> Config:
    """Merge the defaults, `config`, `set` and named options, each overriding those before it.

    Parameters
    ----------
    config : path, mapping, Config, or a list of these, optional
        A YAML file, a directory of YAML files, or a mapping of sections. Later ones take
        precedence, and the files of a directory are read in the order of their names.
    set : str, list of str or mapping, optional
        Overrides, as "stage.key=value" with a YAML value or as {"stage.key": value}.
    **options
        Any option of a command that sets a configuration key, such as `k=20`. None is ignored.

    Returns
    -------
    config : Config
        The validated, immutable configuration.

    Raises
    ------
    InputError
        If a file cannot be read, or a key or a value is invalid.
    TypeError
        If a keyword is not such an option.

    Examples
    --------
    >>> dtmrecon.resolve_config({"field": {"k": 10}}, k=20).field.k
    20
    """
    if unknown_names := sorted(options.keys() - CONFIG_OPTIONS.keys()):
        raise TypeError(f"resolve_config() got an unexpected keyword argument {unknown_names[0]!r}")
    sources = config if isinstance(config, list | tuple) else [] if config is None else [config]
    layers = [settings for source in sources for settings in _iter_setting_layers(source)]
    return merge_settings([*layers, parse_overrides(set), convert_options_to_settings(options)])


def config_yaml(config: Config, stages: Iterable[str] = ()) -> str:
    """Format a configuration as YAML, with each key's description as a comment.

    Parameters
    ----------
    config : Config
        The configuration, such as the result of `resolve_config` or a run's `config`.
    stages : iterable of str, optional
        The sections to include, such as ["field"]. By default, all of them.

    Returns
    -------
    text : str
        YAML from which `resolve_config` reads the same values.
    """
    blocks = []
    for stage, values in config.model_dump(mode="json", include={*stages} or None).items():
        model = type(getattr(config, stage))
        lines = [f"# {model.__doc__}", f"{stage}:"]
        for name, value in values.items():
            description = model.model_fields[name].description
            lines += [f"  # {line}" for line in textwrap.wrap(description, COMMENT_WIDTH)]
            flow_style = None if isinstance(value, list) else False
            entry = yaml.safe_dump({name: value}, default_flow_style=flow_style)
            lines.append(textwrap.indent(entry.rstrip(), "  "))
        blocks.append("\n".join(lines) + "\n")
    return "\n".join(blocks)


def parse_overrides(overrides: Overrides) -> list[Setting]:
    """Convert the option `set`, in any form that `resolve_config` accepts, to settings."""
    if isinstance(overrides, Mapping):
        pairs = list(overrides.items())
    else:
        assignments = [overrides] if isinstance(overrides, str) else overrides or ()
        pairs = list(map(_parse_assignment, assignments))
    return [Setting(key, value, f"--set {key}", OptionError) for key, value in pairs]


class _ConfigLoader(yaml.SafeLoader):
    """A safe YAML loader that rejects duplicate keys, and parses 1e-3 as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    problem = f"{key.value} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, whose floats need a decimal point and a signed exponent.
_ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def _iter_setting_layers(source: Any) -> Iterator[list[Setting]]:
    """Yield the settings of a mapping or a `Config`, or those of each YAML file at a path."""
    if isinstance(source, Config | Mapping):
        sections = source.model_dump() if isinstance(source, Config) else source
        yield convert_sections_to_settings(sections, "config")
        return
    for path in _list_yaml_files(Path(source)):
        document = _parse_yaml(io.read_text(path), str(path), InputError)
        yield [] if document is None else convert_sections_to_settings(document, str(path))


def _list_yaml_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(
        file
        for file in path.iterdir()
        if file.suffix.lower() in YAML_SUFFIXES and not file.name.startswith(".")
    )
    if not files:
        raise InputError(
            f"{path} holds no .yaml file; name a configuration file or a directory of them"
        )
    return files


def _parse_yaml(text: str, source_name: str, error_type: type[InputError]) -> Any:
    try:
        return yaml.load(text, _ConfigLoader)
    except yaml.MarkedYAMLError as error:
        location = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "YAML allows no tab here; use spaces" if r"'\t'" in str(error) else error.problem
        raise error_type(f"{source_name}{location}: {problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise error_type(
            f"{source_name} is not YAML; `dtmrecon config` prints an example"
        ) from None


def _parse_assignment(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition("=")
    if not separator:
        raise OptionError(f"--set {text}: write stage.key=value, such as field.k=20")
    return key.strip(), _parse_yaml(value, f"--set {key}", OptionError)
