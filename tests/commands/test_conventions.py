"""Conventions that every command follows: documented parameters, write-only metrics and logging."""

import ast
import inspect
import logging
import re
from pathlib import Path

import pytest
from support.solids import sample_unit_sphere

import dtmrecon
import dtmrecon.commands

COMMAND_FUNCTIONS = [
    value
    for value in (getattr(dtmrecon, name) for name in dtmrecon.__all__)
    if inspect.isfunction(value) and value.__module__.startswith("dtmrecon.commands.")
]


@pytest.mark.parametrize("function", COMMAND_FUNCTIONS)
def test_docstring_lists_every_parameter(function):
    section = re.search(r"Parameters\n-+\n(.*?)\n\nReturns\n", inspect.getdoc(function), re.S)[1]
    entries = re.findall(r"^\**(\w+(?:, \w+)*)(?: :|$)", section, re.M)
    documented_names = ", ".join(entries).split(", ")
    assert sorted(documented_names) == sorted(inspect.signature(function).parameters)


def test_only_run_class_accesses_metrics_dictionary():
    accessing_files = {
        path.name
        for path in Path(dtmrecon.commands.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and node.attr == "facts"
    }
    assert accessing_files == {"run.py"}


def test_reconstruct_logs_decisions_and_stages(caplog, tmp_path):
    run = dtmrecon.Run()
    with caplog.at_level(logging.INFO, logger="dtmrecon"):
        dtmrecon.reconstruct(
            sample_unit_sphere(500), tmp_path / "a.ply", surface="offset", k=7, run=run
        )
    expected_messages = ["Kept 500 of 500", "500 points in memory", "k=7 ", "Grid of", "Wrote"]
    expected_messages.append(f"eta={run.facts['eta']:.6g}, from the data")
    for stage in run.timings:
        expected_messages += [f"Stage {stage} started", f"Stage {stage} took"]
    assert [message for message in expected_messages if message not in caplog.text] == []
