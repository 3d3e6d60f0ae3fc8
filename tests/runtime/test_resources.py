"""Memory and CPU limits."""

import gc
import weakref

import numpy as np
import pytest
from support.solids import sample_unit_sphere

import dtmrecon
from dtmrecon.runtime.cgroup import read_limits
from dtmrecon.runtime.memory import release_mapped_pages


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        (
            "0::/slurm/job/step",
            {
                "slurm/memory.max": "9000",
                "slurm/job/memory.max": "4000",
                "slurm/job/cpu.max": "250000 100000",
                "slurm/job/step/memory.max": "max",
                "slurm/job/step/cpu.max": "max 100000",
                "other/memory.max": "1",
            },
            (4000, 3),
        ),
        (
            "4:memory:/job/step\n3:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": "5000",
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/job/cpu.cfs_quota_us": "200000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
            },
            (5000, 2),
        ),
        ("0::/the/hosts/path", {"memory.max": "6000"}, (6000, None)),
        ("0::/", {}, (None, None)),
    ],
)
def test_lowest_limit_of_ancestor_cgroups_applies(tmp_path, membership, files, limits):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert read_limits(tmp_path / "membership", tmp_path) == limits


@pytest.mark.parametrize("mode", ["c", "r+"])
def test_releasing_mapped_pages_keeps_modifications(tmp_path, mode):
    np.save(tmp_path / "a.npy", np.zeros((5000, 3)))
    points = np.load(tmp_path / "a.npy", mmap_mode=mode)
    points += 1
    release_mapped_pages(np.asarray(points)[100:])
    assert (points == 1).all()


def test_dtm_is_freed_without_garbage_collector():
    """A reference cycle would keep every tile's DTM in memory."""
    gc.disable()
    try:
        dtm = dtmrecon.DTM(sample_unit_sphere(100))
        dtm.on_grid(dtmrecon.Grid(np.zeros(3), 0.5, (3, 3, 3)))
        reference, dtm = weakref.ref(dtm), None
        assert reference() is None
    finally:
        gc.enable()
