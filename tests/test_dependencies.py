import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from dtmrecon.runtime.extras import EXTRAS

ROOT = Path(__file__).parents[1]
DEVELOPMENT_EXTRAS = {"test", "lint", "bench"}


def normalize_project_name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def iter_imported_modules():
    for path in (ROOT / "dtmrecon").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    groups = [
        project["dependencies"],
        *(extras[name] for name in extras.keys() - DEVELOPMENT_EXTRAS),
    ]
    declared = {
        normalize_project_name(requirement)
        for requirements in groups
        for requirement in requirements
    }
    modules = {name.partition(".")[0] for name in [*iter_imported_modules(), *EXTRAS]}
    providers = packages_distributions()
    assert not {
        module
        for module in modules - sys.stdlib_module_names
        if declared.isdisjoint(map(normalize_project_name, providers.get(module, [module])))
    }
