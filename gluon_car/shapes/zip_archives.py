"""Zip and gzip decompression with size limits.

A zip member's path treats the archive as a directory: `kit.zip/part.stl`.
"""

import copy
import gzip
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from gluon_car.base.errors import FormatError
from gluon_car.base.hashing import get_stat_signature
from gluon_car.base.limits import (
    MAX_COMPRESSION_RATIO,
    RATIO_EXEMPT_BYTES,
    validate_decompressed_size,
)
from gluon_car.base.paths import get_natural_sort_key, is_ignored_name
from gluon_car.shapes.text_encodings import OEM_CODE_PAGES, detect_code_page, is_utf8

_ENCRYPTED_FLAG, _UTF8_NAME_FLAG = 0x1, 0x800  # bits of `ZipInfo.flag_bits`
_BLOCK_BYTES = 1 << 20
_DEFLATE64_METHOD = 9
_DEFLATE64_INPUT_BYTES = 1 << 11  # bounds one call's output, at a ratio of up to about 30,000


class _CentralDirectory(NamedTuple):
    zip_file: zipfile.ZipFile  # its file is closed
    entries: dict[str, zipfile.ZipInfo]  # by sanitized member name


def is_archive(path: Path) -> bool:
    """Return whether `path` is a regular file with the suffix `.zip`."""
    return path.suffix.lower() == ".zip" and path.is_file()


def find_parent_archive(path: Path) -> Path | None:
    """Return the zip archive that contains `path`, or None if `path` is not a member."""
    if ".zip" not in os.fspath(path).lower():  # fast path: avoids constructing `path.parents`
        return None
    return next(filter(is_archive, path.parents), None)


def list_members(archive_path: Path) -> list[Path]:
    """Return the paths of the files in `archive_path` in natural order, except ignored names."""
    entries = _read_directory(archive_path).entries
    names = [name for name in entries if not any(map(is_ignored_name, name.split("/")))]
    return [archive_path / name for name in sorted(names, key=get_natural_sort_key)]


def get_member_size(archive_path: Path, member_path: Path) -> int:
    """Return the declared uncompressed size in bytes of `member_path` in `archive_path`.

    Raises FileNotFoundError if there is no such member.
    """
    _, entry = _find_entry(archive_path, member_path)
    return entry.file_size


@contextmanager
def open_member(archive_path: Path, member_path: Path) -> Iterator[IO[bytes]]:
    """Open `member_path`, which starts with `archive_path`, for binary reading."""
    cached_zip_file, entry = _find_entry(archive_path, member_path)
    with archive_path.open("rb") as file:
        zip_file = copy.copy(cached_zip_file)
        zip_file.fp = file
        with open_entry(zip_file, entry) as stream:
            yield stream


@contextmanager
def open_entry(zip_file: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    """Open `entry` of `zip_file`. Raises FormatError if it is encrypted, too large or corrupt."""
    if entry.flag_bits & _ENCRYPTED_FLAG:
        raise FormatError("archive member is encrypted; extract the archive with its password")
    # `zipfile` never returns more bytes than an entry declares, so the declared size is reliable.
    validate_decompressed_size(entry.file_size, entry.compress_size)
    is_deflate64 = entry.compress_type == _DEFLATE64_METHOD
    with (
        _wrap_decompression_errors(),
        _open_deflate64(zip_file, entry) if is_deflate64 else zip_file.open(entry) as stream,
    ):
        yield stream


@contextmanager
def _open_deflate64(zip_file: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    """Decompress a Deflate64 entry, which Windows writes and `zipfile` cannot read."""
    import inflate64

    raw_entry = copy.copy(entry)
    raw_entry.compress_type, raw_entry.file_size = zipfile.ZIP_STORED, entry.compress_size
    del raw_entry.CRC  # the CRC covers the decompressed bytes
    inflater, checksum = inflate64.Inflater(), 0
    with zip_file.open(raw_entry) as source, tempfile.SpooledTemporaryFile(1 << 24) as output:
        while output.tell() <= entry.file_size and (block := source.read(_DEFLATE64_INPUT_BYTES)):
            output.write(block := inflater.inflate(block))
            checksum = zlib.crc32(block, checksum)
        if (output.tell(), checksum) != (entry.file_size, entry.CRC):
            raise zipfile.BadZipFile(f"bad size or CRC-32 for file {entry.filename!r}")
        output.seek(0)
        yield output


def read_blocks(stream: IO[bytes], is_gzipped: bool = False) -> Iterator[bytes]:
    """Yield the content of `stream` in blocks, decompressed if `is_gzipped`.

    gzip declares no reliable size, so the size limits are checked after each block.
    """
    source, total_size = gzip.GzipFile(fileobj=stream) if is_gzipped else stream, 0
    with _wrap_decompression_errors():
        while block := source.read(_BLOCK_BYTES):
            total_size += len(block)
            if is_gzipped:
                validate_decompressed_size(total_size, stream.tell())
            yield block


@contextmanager
def _wrap_decompression_errors() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise FormatError(f"unsupported archive feature: {error}; extract the archive") from None
    except Exception as error:  # each decompressor has its own types; gzip and bz2 use OSError
        if isinstance(error, FormatError | MemoryError) or getattr(error, "errno", None):
            raise
        raise FormatError(f"corrupt or truncated archive: {error}") from None


def _find_entry(archive_path: Path, member_path: Path) -> tuple[zipfile.ZipFile, zipfile.ZipInfo]:
    zip_file, entries = _read_directory(archive_path)
    name = Path(os.path.normpath(member_path.relative_to(archive_path))).as_posix()
    if name not in entries:
        raise FileNotFoundError(f"archive {archive_path.name} has no member {name}")
    return zip_file, entries[name]


def _read_directory(archive_path: Path) -> _CentralDirectory:
    # The process ID is in the cache key because a forked child could inherit a held lock.
    cache_key = os.getpid(), *get_stat_signature(archive_path)
    return _read_directory_cached(archive_path.absolute(), *cache_key)


@lru_cache(4)  # avoids parsing the central directory again for each member
def _read_directory_cached(archive_path: Path, *_cache_key: int) -> _CentralDirectory:
    # An open file would keep Windows from moving the archive, and any system from unmounting it.
    with archive_path.open("rb") as file, _wrap_decompression_errors():
        zip_file = zipfile.ZipFile(file)
    names = _decode_member_names(zip_file.infolist())
    entries = {
        _sanitize_member_name(name): entry
        for name, entry in zip(names, zip_file.infolist(), strict=True)
        if name[-1:] not in "/\\"
    }
    entries.pop("", None)
    # `open_entry` checks large members. Small ones are exempt there, so their sum is checked here.
    exempt_size = sum(
        entry.file_size for entry in entries.values() if entry.file_size <= RATIO_EXEMPT_BYTES
    )
    archive_size = archive_path.stat().st_size
    if exempt_size > max(4 * RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * archive_size):
        raise FormatError(
            f"decompressed size of {exempt_size:,} bytes exceeds the limit of "
            f"{MAX_COMPRESSION_RATIO} times the archive's {archive_size:,} bytes"
        )
    return _CentralDirectory(zip_file, entries)


def _decode_member_names(entries: list[zipfile.ZipInfo]) -> list[str]:
    """Return the decoded names of `entries`. Non-UTF-8 names share one detected code page."""
    # `orig_filename` keeps a 0x5C trail byte, which `filename` takes for a separator on Windows.
    raw_names = {
        entry: entry.orig_filename.partition("\0")[0].encode("cp437")
        for entry in entries
        if not (entry.flag_bits & _UTF8_NAME_FLAG or entry.filename.isascii())
        and entry.filename == zipfile.ZipInfo(entry.orig_filename).filename  # no Unicode Path field
    }
    legacy_names = [name for name in raw_names.values() if not is_utf8(name)]
    code_page = detect_code_page(legacy_names, OEM_CODE_PAGES) if legacy_names else "utf-8"
    decoded_names = {  # macOS writes UTF-8 without setting the flag
        entry: name.decode("utf-8" if is_utf8(name) else code_page)
        for entry, name in raw_names.items()
    }
    return [decoded_names.get(entry, entry.filename) for entry in entries]


def _sanitize_member_name(name: str) -> str:
    """Return `name` as a relative POSIX path with no `..` and no drive letter."""
    parts = name.replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", ".", "..") and part[1:] != ":")
