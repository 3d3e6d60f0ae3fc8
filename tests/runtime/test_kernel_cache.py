"""The kernel cache, tested on a tiny package that each run imports again."""

import errno
import importlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from dtmrecon.runtime import jit, kernel_cache
from dtmrecon.runtime.fingerprint import compute_fingerprint

FILES = {
    "__init__": "",
    "constants": "import numpy as np\nSCALE = 2\nSHIFT = 0\nTABLE = np.array([0])\nUNUSED = 0",
    "steps": """
from typing import NamedTuple
from dtmrecon.runtime.jit import kernel_helper
from tiny import constants
class Pair(NamedTuple):
    left: int
    right: int
@kernel_helper
def add_shift(x): return x + constants.SHIFT
@kernel_helper
def unused(x): return x + 5
""",
    "kernels": """
from __future__ import annotations
from dtmrecon.runtime.jit import kernel
from tiny.constants import SCALE, TABLE
from tiny.steps import Pair, add_shift
@kernel
def answer(pair: Pair): return add_shift(SCALE * pair.left) + get_table_value()
@kernel
def get_table_value(): return TABLE[0]
""",
}


class TinyPackage:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        for name, text in FILES.items():
            (directory / f"{name}.py").write_text(text)

    def replace_text(self, name, old, new):
        path = self.directory / f"{name}.py"
        path.write_text(path.read_text().replace(old, new))

    def drop_modules(self):
        for name in [name for name in sys.modules if name.partition(".")[0] == "tiny"]:
            del sys.modules[name]

    def run(self):
        """Return the kernel's result, and whether its code came from the cache."""
        self.drop_modules()
        kernels = importlib.import_module("tiny.kernels")
        answer = kernels.answer(kernels.Pair(left=21, right=1))
        return answer, bool(kernels.answer.dispatcher.stats.cache_hits)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    monkeypatch.undo()
    numba.config.reload_config()


@pytest.fixture
def tiny(tmp_path, monkeypatch, cache):
    package = TinyPackage(tmp_path / "tiny")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield package
    package.drop_modules()


def test_edit_in_another_module_invalidates_only_dependent_kernels(tiny):
    assert tiny.run() == (42, False)
    tiny.replace_text("constants", "UNUSED = 0", "UNUSED = 1")
    tiny.replace_text("steps", "x + 5", "x + 6")
    assert tiny.run() == (42, True)
    for edit, answer in [
        (("constants", "SCALE = 2", "SCALE = 3"), 63),
        (("constants", "SHIFT = 0", "SHIFT = 1"), 64),
        (("constants", "[0]", "[10]"), 74),
        (("steps", "x + constants", "x - constants"), 72),
        (("steps", "left: int\n    right: int", "right: int\n    left: int"), 72),
    ]:
        tiny.replace_text(*edit)
        assert tiny.run() == (answer, False)


def test_listener_is_called_on_compilation_and_not_on_load(tiny):
    calls = []
    with kernel_cache.register_compilation_listener(lambda: calls.append(True)):
        tiny.run()
        tiny.run()
    assert calls == [True]


def test_least_recently_used_directories_are_evicted(tiny, cache, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MAX_DIRECTORY_COUNT", 2)
    for age in 1, 2:
        (old := cache / "dtmrecon-kernels" / f"old-{age}").mkdir(parents=True)
        os.utime(old, (0, 1000 - age))
    tiny.run()
    assert [path.name for path in cache.glob("*/old-*")] == ["old-1"]
    assert tiny.run() == (42, True)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_corrupt_cache_is_rebuilt_once(tiny, cache, pattern):
    tiny.run()
    (file,) = cache.rglob(pattern)
    file.write_bytes(file.read_bytes()[:50])
    assert [tiny.run(), tiny.run()] == [(42, False), (42, True)]


def test_unreadable_undeletable_cache_is_bypassed(tiny, cache, monkeypatch):
    tiny.run()
    (index,) = cache.rglob("*.nbi")
    index.unlink()
    index.mkdir()  # no user, not even root, can open a directory as a file
    monkeypatch.setattr(jit.shutil, "rmtree", lambda *_, **__: None)
    assert tiny.run() == (42, False)


@pytest.mark.parametrize("step", ["os.replace", "tempfile.TemporaryFile"])
def test_kernel_runs_on_full_disk(tiny, cache, monkeypatch, step):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(kernel_cache, "__file__", str(cache / "kernel_cache.py"))
    monkeypatch.setattr(step, raise_disk_full)
    assert tiny.run() == (42, False)


def test_numba_cache_directory_is_restored(tiny, monkeypatch):
    numba.config.reload_config()
    monkeypatch.setattr(numba.config, "CACHE_DIR", "other")
    tiny.run()
    assert numba.config.CACHE_DIR == "other"


def test_kernel_that_raises_is_not_retried(cache):
    @jit.kernel
    def count_and_raise(calls):
        calls[0] += 1
        raise ValueError("from the kernel")

    with pytest.raises(ValueError, match="from the kernel"):
        count_and_raise(calls := np.zeros(1))
    assert calls[0] == 1


def test_kernel_is_pickled_by_name(tiny):
    answer = importlib.import_module("tiny.kernels").answer
    assert pickle.loads(pickle.dumps(answer)) is answer


def test_no_fingerprint_contains_memory_address():
    """An address differs between processes, so that kernel would compile in every run."""
    root, kernels = Path(jit.__file__).parents[1], []
    for path in root.rglob("*.py"):
        if b"@kernel" in path.read_bytes():
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            values = vars(importlib.import_module(name)).values()
            kernels += [value for value in values if isinstance(value, jit._Kernel)]
    assert kernels
    assert not [
        kernel.__name__ for kernel in kernels if " at 0x" in compute_fingerprint(kernel.function)
    ]


def test_fingerprint_is_equal_in_another_process(tiny):
    tiny.replace_text(
        "steps", "x + constants.SHIFT", "x + constants.SHIFT * ('a' in {'a', 'b', 'c', 'd'})"
    )
    code = (
        "from tiny.kernels import answer;"
        "from dtmrecon.runtime.fingerprint import compute_fingerprint;"
        "print(compute_fingerprint(answer.function))"
    )
    command = [sys.executable, "-c", code]
    output = subprocess.check_output(command, cwd=tiny.directory.parent, text=True)
    assert output.strip() == compute_fingerprint(
        importlib.import_module("tiny.kernels").answer.function
    )
