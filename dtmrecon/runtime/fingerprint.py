"""A fingerprint of a function, which changes with any code or constant that the function uses."""

from __future__ import annotations

import dis
import hashlib
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, ModuleType
from typing import Any

import numpy as np


def compute_fingerprint(function: Callable[..., Any]) -> str:
    """Describe `function` and, transitively, the functions and records of its package that it uses.

    The result is equal in every process. It is computed from the objects in memory, so it stays
    valid if a source file is edited after its import.
    """
    return repr(list(_DependencyWalker(function.__module__.partition(".")[0]).describe(function)))


class _DependencyWalker:
    def __init__(self, package: str) -> None:
        self.package = package
        self.visited: set[Any] = set()

    def describe(self, value: Any) -> Iterator[Any]:
        if isinstance(value, np.ndarray):
            yield value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
        elif isinstance(value, tuple):
            yield getattr(value, "_fields", len(value))
            for item in value:
                yield from self.describe(item)
        elif isinstance(value, frozenset):  # its iteration order differs between processes
            yield sorted(map(repr, value))
        elif isinstance(value, CodeType):
            yield value.co_code, value.co_names, value.co_varnames
            yield from self.describe(value.co_consts)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, type) or inspect.isroutine(inspect.unwrap(value)):
            target = value if isinstance(value, type) else inspect.unwrap(value)
            yield type(value).__name__, target.__name__
            is_in_package = str(target.__module__).partition(".")[0] == self.package
            if is_in_package and target not in self.visited:
                self.visited.add(target)
                yield from self.describe(_get_definition(target))
        else:
            yield value


def _get_definition(target: Any) -> tuple[Any, ...]:
    """Return a function's code or a record's fields, with the globals that they refer to."""
    # A record that is only a parameter appears only in an annotation, yet its field order matters.
    hints = inspect.get_annotations(target)
    paths = {tuple(name.split(".")) for name in re.findall(r"[\w.]+", str([*hints.values()]))}
    if inspect.isfunction(target):
        paths |= _find_global_paths(target.__code__)
        cells = (cell.cell_contents for cell in target.__closure__ or ())
        body = target.__code__, target.__defaults__, *cells
    else:
        body = getattr(target, "_fields", None), getattr(target, "_field_defaults", None)
    module = inspect.getmodule(target)
    return hints, body, *(_resolve_path(path, module) for path in sorted(paths))


@cache
def _find_global_paths(code: CodeType) -> frozenset[tuple[str, ...]]:
    """Find the globals that `code` loads, each with its attribute chain, such as ("np", "pi")."""
    paths: list[tuple[str, ...]] = []
    is_in_chain = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            paths.append((instruction.argval,))
            is_in_chain = True
        elif is_in_chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1] += (instruction.argval,)
        elif instruction.opname != "EXTENDED_ARG":
            is_in_chain = False
    nested = (_find_global_paths(item) for item in code.co_consts if isinstance(item, CodeType))
    return frozenset(paths).union(*nested)


def _resolve_path(path: tuple[str, ...], value: Any) -> Any:
    """Look up a dotted name in the module `value`, stopping at the first non-module."""
    for name in path:
        if isinstance(value, ModuleType):
            value = getattr(value, name, None)
    return value
