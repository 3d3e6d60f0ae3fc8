"""Byte-level file access: decompression, memory mapping, atomic output and error reporting."""

from __future__ import annotations

import bz2
import codecs
import errno
import gzip
import io
import lzma
import mmap
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from dtmrecon.core.errors import DtmreconError, InputError
from dtmrecon.io.temporary_files import remove_stale_temporary_paths, reserve_temporary_path

PathLike: TypeAlias = str | os.PathLike[str]
FileBuffer: TypeAlias = bytes | mmap.mmap

UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Some programs pad a file to a multiple of their block size with these bytes.
PADDING_CHARACTERS = b"\0\x1a \t\r\n"
LFS_POINTER_PREFIX = b"version https://git-lfs"
# Smaller files are read into memory; larger ones are mapped, and paged in as they are parsed.
MIN_MAPPED_BYTES = 1 << 22
READ_BLOCK_BYTES = 1 << 22
# The prefix of a file that is searched for a header and its comments.
HEAD_BYTES = 1 << 16
# Compression wraps a file of any format, so it is handled here, below the format readers.
DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
# Clouds compress to about a third. A file is rejected as a decompression bomb once its data
# exceeds both this ratio and this size.
MAX_COMPRESSION_RATIO = 200
MAX_UNCHECKED_BYTES = 1 << 28


@contextmanager
def add_path_to_errors(path: PathLike) -> Iterator[None]:
    """Re-raise an `InputError` or `OSError` as an `InputError` that starts with `path`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file; check the path") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {_format_os_error(error)}") from error


@contextmanager
def translate_parser_errors(format_name: str) -> Iterator[None]:
    """Re-raise any failure of a third-party parser as an `InputError`.

    Such libraries raise many undocumented exception types on a corrupt file.
    """
    try:
        yield
    except (DtmreconError, MemoryError):
        raise
    except BaseException as error:
        # A panic in a Rust extension is not an Exception, and its class cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        cause = str(error).strip().partition("\n")[0][:100] or type(error).__name__
        raise InputError(
            f"not a valid {format_name} file ({cause}); copy or export it again"
        ) from error


def make_count_mismatch_error(declared_count: int, actual_count: int, noun: str) -> InputError:
    """Make the error for a header whose count of `noun`, such as "points", is wrong."""
    counts = f"{declared_count} {noun} declared, {actual_count} present"
    if actual_count < declared_count:
        return InputError(f"truncated: {counts}; copy or export it again")
    return InputError(f"{counts}; correct the count or export it again")


def require_suffix(path: PathLike, suffixes: Collection[str], hint: str) -> str:
    """Return the suffix of `path` in lower case, which must be in `suffixes`.

    In the error message, `hint` precedes the list of `suffixes`: "points are read from".
    """
    if (suffix := Path(path).suffix.lower()) not in suffixes:
        cause = f"unknown suffix {suffix}" if suffix else "no suffix"
        raise InputError(f"{cause}; {hint} {', '.join(suffixes)}")
    return suffix


def is_compressed(path: PathLike) -> bool:
    """Return whether `path` ends in a compression suffix."""
    return Path(path).suffix.lower() in DECOMPRESSORS


def strip_compression_suffix(path: PathLike) -> Path:
    """Return scan.xyz for scan.xyz.gz, and an uncompressed file's path unchanged."""
    return Path(path).with_suffix("") if is_compressed(path) else Path(path)


def read_buffer(path: Path) -> FileBuffer:
    """Return the decompressed contents of a file, memory-mapped if they are large."""
    with _decompress_to_temporary_file(path) if is_compressed(path) else _open_input(path) as file:
        is_large = os.fstat(file.fileno()).st_size >= MIN_MAPPED_BYTES
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_large else file.read()


def read_head(path: Path) -> bytes:
    """Return the first `HEAD_BYTES` of a file's decompressed contents."""
    with _open_input(path) as file:
        return file.read(HEAD_BYTES)


def iter_text_blocks(path: Path, block_size: int | None, *, skip_lines: int = 0) -> Iterator[bytes]:
    """Yield a text file in blocks of whole lines, as UTF-8 with LF line endings.

    Parameters
    ----------
    path : a file in UTF-8, or in UTF-16 with a byte order mark; may be compressed
    block_size : the approximate length of a block, or None for a single block
    skip_lines : the number of leading lines to discard
    """
    with (
        _open_input(path) as file,
        io.TextIOWrapper(file, _detect_encoding(read_head(path)), "replace") as text,
    ):

        def read_block() -> bytes:
            _check_compression_ratio(file.tell(), path)
            return (
                text.read(block_size or READ_BLOCK_BYTES) + text.readline(READ_BLOCK_BYTES)
            ).encode()

        for _ in range(skip_lines):
            text.readline()
        yield read_block() if block_size else b"".join(iter(read_block, b""))
        yield from iter(read_block, b"")


def read_utf8_bytes(path: Path) -> bytes:
    """Return a whole text file as UTF-8 with LF line endings."""
    (text,) = iter_text_blocks(path, None)
    return text


def estimate_line_count(path: Path) -> int:
    """Extrapolate a file's line count from the line length and compression ratio of its start."""
    with path.open("rb") as raw_file, _wrap_decompressor(raw_file, path) as file:
        head = file.read(READ_BLOCK_BYTES if is_compressed(path) else HEAD_BYTES)
        decompressed_size = path.stat().st_size * len(head) / max(raw_file.tell(), 1)
        return int(decompressed_size / compute_mean_line_length(head))


def compute_mean_line_length(text: bytes) -> float:
    """Compute the mean number of bytes per line, for any style of line ending."""
    return (len(text) or 1) / max(text.count(b"\n"), text.count(b"\r"), 1)


@contextmanager
def _open_input(path: Path) -> Iterator[BinaryIO]:
    """Open a file's decompressed contents, rejecting an empty file and a Git LFS pointer."""
    with path.open("rb") as raw_file, _wrap_decompressor(raw_file, path) as file:
        if not (head := file.read(len(LFS_POINTER_PREFIX))):
            raise InputError("the file is empty; copy or export it again")
        if head == LFS_POINTER_PREFIX:
            raise InputError("this is a Git LFS pointer, not the data; run git lfs pull")
        file.seek(0)
        yield file


@contextmanager
def _wrap_decompressor(raw_file: BinaryIO, path: Path) -> Iterator[BinaryIO]:
    if not is_compressed(path):
        yield raw_file
        return
    with translate_parser_errors(path.suffix), DECOMPRESSORS[path.suffix.lower()](raw_file) as file:
        yield file


@contextmanager
def _decompress_to_temporary_file(path: Path) -> Iterator[BinaryIO]:
    """Decompress `path` to an unnamed file, which can be memory-mapped."""

    # A generator keeps write errors, such as a full disk, from being reported as a corrupt input.
    def iter_blocks() -> Iterator[bytes]:
        with _open_input(path) as file:
            while block := file.read(READ_BLOCK_BYTES):
                _check_compression_ratio(file.tell(), path)
                yield block

    with tempfile.TemporaryFile() as temporary_file:
        temporary_file.writelines(iter_blocks())
        temporary_file.seek(0)
        yield temporary_file


def _check_compression_ratio(decompressed_size: int, path: Path) -> None:
    if is_compressed(path) and decompressed_size > max(
        MAX_COMPRESSION_RATIO * path.stat().st_size, MAX_UNCHECKED_BYTES
    ):
        raise InputError(
            f"the file decompresses to over {MAX_COMPRESSION_RATIO} times its size; "
            "decompress it first if that is expected"
        )


def _detect_encoding(head: bytes) -> str:
    return "utf-16" if head.startswith(UTF16_BOMS) else "utf-8-sig"


def read_text(path: PathLike) -> str:
    """Read a UTF-8 or UTF-16 text file, normalizing its line endings to LF."""
    with add_path_to_errors(path):
        data = Path(path).read_bytes()
    return io.TextIOWrapper(io.BytesIO(data), _detect_encoding(data), "replace").read()


@contextmanager
def open_atomic_output(path: PathLike) -> Iterator[BinaryIO]:
    """Open a temporary binary file that replaces `path` if the context exits without an error.

    An existing file keeps its permissions, and a symbolic link is followed.
    """
    with _reserve_output(path) as (temporary_path, target):
        with temporary_path.open("x+b") as file:
            yield file
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


def check_writable(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Reject an output that is one of `inputs`, or whose directory fails a test write.

    This also removes the temporary files that killed runs left in that directory.
    """
    with _reserve_output(path) as (temporary_path, target):
        remove_stale_temporary_paths(target.parent)
        for source in inputs:
            if target.exists() and Path(source).exists() and target.samefile(source):
                raise InputError(f"{path}: the output is also an input; give it another name")
        temporary_path.write_bytes(b"\0")


@contextmanager
def _reserve_output(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """Yield a temporary path in the target's directory, and the target: `path` resolved."""
    try:
        target = Path(os.path.realpath(path))
        if not target.parent.is_dir():
            raise InputError(
                f"{path}: the directory {target.parent} does not exist; create it first"
            )
        if target.exists() and not stat.S_ISREG(target.stat().st_mode):
            raise InputError(f"{path}: this is a directory or a device; give the name of a file")
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "the file is read-only")
        with reserve_temporary_path(target.parent) as temporary_path:
            yield temporary_path, target
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = "free some space or write elsewhere" if is_disk_full else "write elsewhere"
        raise DtmreconError(
            f"{path}: cannot be written: {_format_os_error(error)}; {hint}"
        ) from error


def _format_os_error(error: OSError) -> str:
    return (error.strerror or str(error)).lower()
