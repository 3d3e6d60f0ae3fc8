"""The memory and CPU limits of this process's Linux control groups, as in a container or Slurm."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

MEMORY_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
# The CPU time quota and its period, in cgroup v2 and in cgroup v1.
QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


class CgroupLimits(NamedTuple):
    """Each limit is None if no control group sets it."""

    memory_bytes: int | None
    core_count: int | None


@cache
def get_process_limits() -> CgroupLimits:
    return read_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))


def read_limits(membership: Path, root: Path) -> CgroupLimits:
    """Read the lowest limits of the groups that the file `membership` lists and their ancestors."""
    memory, cores = [], []
    for group in _iter_groups(membership, root):
        # An unset limit is a missing file, "max" or -1.
        for name in MEMORY_FILES:
            with suppress(OSError, ValueError):
                memory.append(int((group / name).read_text()))
        for names in QUOTA_FILES:
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                cores += [math.ceil(quota / period)] if quota > 0 else []
    return CgroupLimits(min(memory, default=None), min(cores, default=None))


def _iter_groups(membership: Path, root: Path) -> Iterator[Path]:
    """Yield group directories. v1 has a hierarchy per controller list; v2 has one, unnamed."""
    with suppress(OSError):
        for line in membership.read_text(errors="surrogateescape").splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            yield from (root / controllers / level for level in (group, *group.parents))
