"""Outputs are atomic, reproducible, and validated before any computation."""

import errno
import os
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from dtmrecon.core.errors import DtmreconError, InputError
from dtmrecon.core.geometry import Field, Grid
from dtmrecon.io import (
    OUTPUT_SUFFIXES,
    check_output,
    open_atomic_output,
    read_points,
    write_field,
    write_mesh,
    write_points,
)


@pytest.mark.parametrize(
    ("failure", "expected_error", "message"),
    [
        (
            OSError(errno.ENOSPC, "No space left on device"),
            DtmreconError,
            "a.ply: .*free some space",
        ),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_failed_write_preserves_existing_output(save_file, failure, expected_error, message):
    path = save_file("a.ply", "older")
    with pytest.raises(expected_error, match=message), open_atomic_output(path) as file:
        file.write(b"half")
        raise failure
    assert [entry.read_text() for entry in path.parent.iterdir()] == ["older"]


@pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES["cloud"])
def test_write_beyond_file_size_limit_raises_and_preserves_output(tmp_path, survey_cloud, suffix):
    resource = pytest.importorskip("resource")
    cloud = survey_cloud.select(np.random.default_rng(0).integers(40, size=5000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    write_points(survey_cloud, path := tmp_path / f"a{suffix}")
    with pytest.raises(DtmreconError, match="cannot be written"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            write_points(cloud, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    assert len(read_points(path)) == 40


def test_output_preserves_permissions_and_symlinks(tmp_path, save_file, survey_cloud):
    write_points(survey_cloud, tmp_path / "new.ply")
    assert (tmp_path / "new.ply").stat().st_mode == save_file("reference", "").stat().st_mode
    (private_path := save_file("private.ply", "")).chmod(0o600)
    (tmp_path / "link.ply").symlink_to(private_path)
    write_points(survey_cloud, tmp_path / "link.ply")
    assert len(read_points(private_path)) == 40
    assert private_path.stat().st_mode & 0o777 == 0o600


def test_check_output_rejects_invalid_paths(tmp_path, save_file):
    source = save_file("in.ply", "")
    (tmp_path / "soft.ply").symlink_to(source)
    os.link(source, tmp_path / "hard.ply")
    (tmp_path / "directory.ply").mkdir()
    initial_entries = set(tmp_path.iterdir())
    for name, message in {
        "absent/a.ply": "directory .*absent does not exist",
        "a.xyz": r"unknown suffix \.xyz; a mesh is written as \.ply",
        "a": "no suffix",
        "directory.ply": "or a device; give the name of a file",
        "n" * 300 + ".ply": "cannot be written",
        **dict.fromkeys(
            ["in.ply", "directory.ply/../in.ply", "soft.ply", "hard.ply"], "also an input"
        ),
    }.items():
        with pytest.raises(DtmreconError, match=message):
            check_output(tmp_path / name, "mesh", inputs=[source])
    check_output(tmp_path / "A.STL", "mesh", inputs=[source])
    check_output(tmp_path / "a.png", (".png",))
    assert set(tmp_path.iterdir()) == initial_entries


def test_invalid_input_paths_report_their_cause(tmp_path, save_file):
    for path, message in (
        (tmp_path / "absent.ply", "absent.ply: no such file"),
        (tmp_path, "is a directory"),
        (save_file("a.docx", "1 2 3"), r"unknown suffix \.docx; .*\.ply"),
    ):
        with pytest.raises(InputError, match=message):
            read_points(path)


def test_writers_reject_inconsistent_arrays(tmp_path, survey_cloud, octahedron):
    with pytest.raises(InputError, match="normals must have shape"):
        write_points(replace(survey_cloud, normals=survey_cloud.normals[1:]), tmp_path / "a.ply")
    with pytest.raises(InputError, match="LAS holds 3 coordinates"):
        write_points(np.ones((4, 2)), tmp_path / "a.las")
    with pytest.raises(InputError, match="faces must index"):
        write_mesh(replace(octahedron, faces=octahedron.faces + 1), tmp_path / "a.ply")
    assert not list(tmp_path.iterdir())


def test_output_bytes_do_not_depend_on_time(tmp_path, monkeypatch, survey_cloud, octahedron):
    field = Field(Grid([0, 0], 1, [2, 2]), np.eye(2), 0.1, 9, 0.2)
    writers = {
        "cloud": (write_points, survey_cloud),
        "mesh": (write_mesh, octahedron),
        "field": (write_field, field),
    }

    def iter_output_bytes():
        for kind, (write, geometry) in writers.items():
            for suffix in OUTPUT_SUFFIXES[kind]:
                write(geometry, tmp_path / f"a{suffix}")
                yield (tmp_path / f"a{suffix}").read_bytes()

    expected = list(iter_output_bytes())
    monkeypatch.setattr(time, "time", lambda: 4e9)
    assert list(iter_output_bytes()) == expected


def test_ply_and_text_io_do_not_import_heavy_libraries(tmp_path):
    script = """
import sys, numpy
from dtmrecon import io
for name in "a.ply", "a.xyz":
    io.write_points(numpy.random.rand(1000, 3), name)
    io.read_points(name)
print(*{"numba", "scipy", "trimesh", "laspy", "pydantic"} & set(sys.modules))
"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True
    )
    assert process.stdout.split() == []


def test_cloud_does_not_alias_mapped_file(tmp_path, monkeypatch, survey_cloud):
    monkeypatch.setattr("dtmrecon.io.files.MIN_MAPPED_BYTES", 1)
    write_points(survey_cloud, path := tmp_path / "a.ply")
    cloud = read_points(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert np.array_equal(cloud.points, survey_cloud.points)
    assert np.array_equal(cloud.properties["roughness"], survey_cloud.properties["roughness"])
