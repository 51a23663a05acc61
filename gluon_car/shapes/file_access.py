"""Uniform access to regular files, zip archive members and gzipped files.

These functions raise OSError or FormatError. `loader.wrap_file_errors` adds the file name.
"""

import hashlib
import itertools
import mmap
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

from gluon_car.base import hashing
from gluon_car.base.errors import FormatError
from gluon_car.base.limits import MAX_FILE_BYTES
from gluon_car.shapes import zip_archives
from gluon_car.shapes.formats.registry import get_format, import_function, is_gzipped
from gluon_car.shapes.zip_archives import find_parent_archive

type Buffer = bytes | mmap.mmap

# Larger files are memory-mapped, so that one whose header exceeds the limits is never loaded.
_MMAP_THRESHOLD_BYTES = 1 << 26


def is_archive_member(path: Path) -> bool:
    """Return whether `path` is inside a zip archive, as `kit.zip/part.stl` is."""
    return find_parent_archive(path) is not None


def get_disk_path(path: Path) -> Path:
    """Return the archive that contains `path`, or `path` itself if it is not an archive member."""
    return find_parent_archive(path) or path


def get_stat_signature(path: Path) -> list[int]:
    """Return the concatenated stat signatures of `path` and its external dependencies.

    An archive member has the signature of its archive, which is not opened.
    """
    if archive_path := find_parent_archive(path):
        return hashing.get_stat_signature(archive_path)
    paths = (path, *get_external_dependencies(path))
    return [value for file_path in paths for value in hashing.get_stat_signature(file_path)]


def compute_content_hash(path: Path) -> str:
    """Return the hex SHA-256 of the bytes of `path`, followed by its external dependencies'."""
    digest = hashlib.sha256()
    for file_path in (path, *get_external_dependencies(path)):
        with open_original(file_path) as stream:
            for block in zip_archives.read_blocks(stream):
                digest.update(block)
    return digest.hexdigest()


def get_external_dependencies(path: Path) -> list[Path]:
    """Return the existing files from which `path` loads geometry, such as a glTF's `.bin`."""
    return list(filter(exists, list_dependency_candidates(path)))


def list_dependency_candidates(path: Path) -> list[Path]:
    """Return the files from which `path` loads geometry, whether or not they exist."""
    format_spec = get_format(path)
    try:
        return _find_files(path, format_spec.dependency_finder) if format_spec else []
    except FormatError:
        return []  # `read_shape` reports the error


def list_referenced_files(path: Path) -> list[Path]:
    """Return every file that `path` refers to: buffers, layers, materials and textures.

    The paths are normalized and distinct, and need not exist. Raises FormatError or OSError if
    the format can refer to files and `path` cannot be parsed.
    """
    if not (format_spec := get_format(path)):
        return []
    paths = _find_files(path, format_spec.dependency_finder)
    paths += _find_files(path, format_spec.reference_finder)
    return list(dict.fromkeys(Path(os.path.normpath(file_path)) for file_path in paths))


def _find_files(path: Path, finder_name: str) -> list[Path]:
    return list(import_function(finder_name)(path)) if finder_name else []


def exists(path: Path) -> bool:
    """Return whether `path` is a regular file or an archive member."""
    try:
        get_file_size(path)
    except OSError, FormatError, ValueError:  # a name from a file can contain a null character
        return False
    return True


def get_file_size(path: Path) -> int:
    """Return the size of `path` in bytes; for an archive member, its uncompressed size."""
    if archive_path := find_parent_archive(path):
        return zip_archives.get_member_size(archive_path, path)
    file_stat = path.stat()
    if not stat.S_ISREG(file_stat.st_mode):
        raise FormatError(f"expected a regular file, got mode {stat.filemode(file_stat.st_mode)}")
    return file_stat.st_size


def open_original(path: Path) -> AbstractContextManager[IO[bytes]]:
    """Open the file or archive member `path` for binary reading, without decoding gzip."""
    archive_path = find_parent_archive(path)
    return zip_archives.open_member(archive_path, path) if archive_path else path.open("rb")


def read_prefix(path: Path, byte_count: int) -> bytes:
    """Return the first `byte_count` bytes of `path`, after decompression."""
    with open_original(path) as stream:
        if is_gzipped(path):
            return next(zip_archives.read_blocks(stream, is_gzipped=True), b"")[:byte_count]
        return stream.read(byte_count)


def validate_file_size(path: Path) -> int:
    """Return the size of `path` in bytes, or raise FormatError if it exceeds MAX_FILE_BYTES."""
    size = get_file_size(path)
    if size > MAX_FILE_BYTES:
        raise FormatError(
            f"file size of {size:,} bytes exceeds the limit of {MAX_FILE_BYTES >> 30} GiB; "
            "simplify the shape"
        )
    return size


def read_bytes(path: Path) -> Buffer:
    """Return the decompressed content of `path`, memory-mapped if it is large."""
    size = validate_file_size(path)
    with open_original(path) as stream:
        if is_gzipped(path) or is_archive_member(path):
            return concatenate_blocks(zip_archives.read_blocks(stream, is_gzipped(path)))
        return stream.read() if size < _MMAP_THRESHOLD_BYTES else _map_file(stream)


def concatenate_blocks(blocks: Iterator[bytes]) -> Buffer:
    """Concatenate `blocks` in memory, or in a memory-mapped temporary file if they are large."""
    buffered_blocks, total_size = [], 0
    for block in blocks:
        buffered_blocks.append(block)
        total_size += len(block)
        if total_size >= _MMAP_THRESHOLD_BYTES:
            with tempfile.TemporaryFile() as file:
                file.writelines(itertools.chain(buffered_blocks, blocks))
                file.flush()
                return _map_file(file)
    return b"".join(buffered_blocks)


@contextmanager
def extract_to_disk(path: Path, dependencies: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield the path of a regular, decompressed file, for a library that accepts only paths.

    An archive member or a gzipped file is extracted to a temporary directory, together with its
    `dependencies`. Any other file is used in place.
    """
    archive_path = find_parent_archive(path)
    if not archive_path and not is_gzipped(path):
        yield path.absolute()
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        extracted_paths = []
        for source_path in (path, *dependencies):
            relative_path = Path(os.path.relpath(source_path, archive_path or path.parent))
            if ".." in relative_path.parts:
                continue
            if is_gzipped(source_path):
                relative_path = relative_path.with_suffix("")
            target_path = Path(directory, relative_path)
            target_path.parent.mkdir(parents=True, exist_ok=True)
            target_path.write_bytes(read_bytes(source_path))
            extracted_paths.append(target_path)
        if not extracted_paths:
            raise FormatError(
                f"member path must resolve inside the archive {archive_path}, got {path}"
            )
        yield extracted_paths[0]


def _map_file(file: IO[bytes]) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
