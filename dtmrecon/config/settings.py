"""Merging of configuration sources: YAML sections, `--set` overrides and named options.

Sources are merged in order. Each value is validated on its own, so that an error names the file or
the option that supplied it.
"""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from dtmrecon.config.options import CONFIG_OPTIONS, format_flag
from dtmrecon.config.schema import CONFIG_KEYS, SECTION_MODELS, Config
from dtmrecon.core.errors import InputError, OptionError
from dtmrecon.runtime.memory import MIN_MEMORY_LIMIT_BYTES

# Each pair specifies one quantity, so a later source's key replaces both of an earlier source's.
EXCLUSIVE_KEY_PAIRS = (("field.m0", "field.k"), ("field.resolution", "field.voxel_size"))


@dataclass(frozen=True)
class Setting:
    """One configuration value, with its origin."""

    key: str  # section.name
    value: Any
    label: str  # the origin in error messages: "--m0", or "scan.yaml: field.m0"
    error_type: type[InputError] = InputError


def convert_options_to_settings(options: Mapping[str, Any]) -> list[Setting]:
    """Return one setting per configuration key of each named option that is not None."""
    return [
        Setting(key, value, format_flag(name), OptionError)
        for name, value in options.items()
        if value is not None
        for key in CONFIG_OPTIONS[name].key.split()
    ]


def parse_memory_size(value: str | int | None) -> int | None:
    """Convert a `--max-memory` value such as 2GB or 1.5GiB to bytes."""
    if value is None:
        return None
    try:
        size = int(TypeAdapter(ByteSize).validate_python(value))
    except ValidationError:
        size = 0
    if size < MIN_MEMORY_LIMIT_BYTES:
        raise OptionError(
            f"--max-memory should be a size of 256MB or more, such as 2GB, not {value}"
        )
    return size


def convert_sections_to_settings(document: Any, source: str) -> list[Setting]:
    """Flatten a mapping of sections, as a YAML file holds it. `source` names it in errors."""
    if not isinstance(document, Mapping):
        raise InputError(
            f"{source} must hold sections such as 'field:', with 'key: value' lines under each"
        )
    settings = []
    for name, section in document.items():
        if name not in SECTION_MODELS and name not in CONFIG_KEYS:
            suggestion = _find_closest_key(str(name), SECTION_MODELS)
            raise InputError(f"{source}: unknown section {name}; did you mean {suggestion}?")
        if name in CONFIG_KEYS:
            settings.append(Setting(name, section, f"{source}: {name}"))
        elif isinstance(section, Mapping):
            values = {f"{name}.{field}": value for field, value in section.items()}
            settings += [Setting(key, value, f"{source}: {key}") for key, value in values.items()]
        elif section is not None:
            raise InputError(
                f"{source}: {name} is a section; put indented 'key: value' lines under it, "
                f"with keys among {', '.join(SECTION_MODELS[name].model_fields)}"
            )
    return settings


def merge_settings(sources: Iterable[Iterable[Setting]]) -> Config:
    """Override the defaults with each source in turn."""
    merged: dict[str, Setting] = {}
    for source in sources:
        settings = {setting.key: _validate_setting(setting) for setting in source}
        for key in _list_superseded_keys(settings):
            merged.pop(key, None)
        merged |= settings
        _reject_conflicts(merged)
    document: dict[str, dict[str, Any]] = {section: {} for section in SECTION_MODELS}
    for key, setting in merged.items():
        section, name = key.split(".")
        document[section][name] = setting.value
    return Config.model_validate(document)


def _validate_setting(setting: Setting) -> Setting:
    if setting.key not in CONFIG_KEYS:
        raise setting.error_type(
            f"{setting.label}: unknown key; did you mean {_find_closest_key(setting.key)}?"
        )
    section, name = setting.key.split(".")
    try:
        SECTION_MODELS[section].model_validate({name: setting.value})
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise setting.error_type(
            f"{setting.label} {reason.partition(', unable')[0].partition(', got')[0]}, "
            f"not {reprlib.repr(setting.value)}"
        ) from None
    return setting


def _is_offset_excluded(settings: Mapping[str, Setting]) -> bool:
    return "surface.kind" in settings and settings["surface.kind"].value not in ("auto", "offset")


def _is_set(settings: Mapping[str, Setting], key: str) -> bool:
    return key in settings and settings[key].value is not None


def _list_superseded_keys(settings: Mapping[str, Setting]) -> list[str]:
    """List the keys of earlier sources that would conflict with `settings`."""
    pairs = [pair for pair in EXCLUSIVE_KEY_PAIRS if any(_is_set(settings, key) for key in pair)]
    keys = [key for pair in pairs for key in pair]
    return [*keys, "surface.eta"] if _is_offset_excluded(settings) else keys


def _reject_conflicts(settings: Mapping[str, Setting]) -> None:
    for pair in EXCLUSIVE_KEY_PAIRS:
        if all(_is_set(settings, key) for key in pair):
            first, second = (settings[key] for key in pair)
            raise second.error_type(
                f"{first.label} and {second.label} set the same parameter; give one"
            )
    if _is_offset_excluded(settings) and _is_set(settings, "surface.eta"):
        eta, kind = settings["surface.eta"], settings["surface.kind"]
        raise eta.error_type(
            f"{eta.label} is the level of the offset surface, but {kind.label} is {kind.value}; "
            "leave one out"
        )


def _find_closest_key(key: str, extra_candidates: Iterable[str] = ()) -> str:
    """Suggest a valid key: one with the same name, that of the option, or the closest spelling."""
    normalized = key.lower().replace("-", "_")
    section, _, name = normalized.rpartition(".")
    name_matches = [valid for valid in CONFIG_KEYS if valid.endswith(f".{name}")]
    if not name_matches and name in CONFIG_OPTIONS:
        name_matches = CONFIG_OPTIONS[name].key.split()
    section_keys = [valid for valid in CONFIG_KEYS if valid.startswith(f"{section}.")]
    candidates = name_matches or section_keys or [*CONFIG_KEYS, *extra_candidates]
    return difflib.get_close_matches(normalized, candidates, n=1, cutoff=0)[0]
