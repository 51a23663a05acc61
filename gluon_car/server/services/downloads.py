"""Downloads of a shape: its file alone, or a zip archive with the files that it refers to."""

import io
import os
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gluon_car.base.errors import BadFileError
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.server.services.shapes import to_display_name
from gluon_car.shapes.file_access import exists, get_file_size, list_referenced_files, open_original
from gluon_car.shapes.formats.registry import get_format
from gluon_car.shapes.loader import wrap_file_errors

_CHUNK_BYTES = 1 << 18


@dataclass(frozen=True)
class FileDownload:
    file_name: str
    byte_count: int | None  # None for an archive, which is compressed while it is sent
    chunks: Iterator[bytes]


@dataclass(frozen=True)
class ShapeDependencies:
    """The existing files that a shape's file refers to."""

    included: list[str]  # relative to the shape's directory
    excluded: int  # the number that are hidden or outside the library, and are never served


def describe_dependencies(path: Path, library_directory: Path) -> ShapeDependencies:
    included, excluded_count = _find_dependencies(path, library_directory)
    names = [_to_relative_name(dependency, path.parent) for dependency in included]
    return ShapeDependencies(names, excluded_count)


def prepare_file_download(path: Path) -> FileDownload:
    with wrap_file_errors(path):
        return FileDownload(to_display_name(path.name), get_file_size(path), _read_chunks(path))


def prepare_asset_download(path: Path, library_directory: Path) -> FileDownload:
    """Return a zip archive of `path` and its dependencies, or the file itself if it has none."""
    paths = [path, *_find_dependencies(path, library_directory)[0]]
    if len(paths) == 1:
        return prepare_file_download(path)
    root = Path(os.path.commonpath([file_path.parent for file_path in paths]))
    paths_by_name = {_to_relative_name(file_path, root): file_path for file_path in paths}
    return FileDownload(f"{to_display_name(path.stem)}.zip", None, _stream_zip(paths_by_name))


def _find_dependencies(path: Path, library_directory: Path) -> tuple[Sequence[Path], int]:
    """Return the dependencies of `path` that may be served, and the number of excluded ones.

    A dependency is excluded if it is hidden or outside `library_directory`.
    """
    format_spec = get_format(path)
    if not format_spec or not (format_spec.dependency_finder or format_spec.reference_finder):
        return [], 0
    try:
        with wrap_file_errors(path):
            candidates = run_in_subprocess(list_referenced_files, path)
    except BadFileError:  # the file itself can still be downloaded
        return [], 0
    referenced_paths = [other for other in candidates if other != path and exists(other)]
    # The shape's directory can be a symlink target outside the library, so it is trusted too.
    trusted_directories = (library_directory.resolve(), path.parent.resolve())
    included = [
        dependency
        for dependency in referenced_paths
        if _is_non_hidden_descendant(dependency, library_directory)
        and any(
            _is_non_hidden_descendant(dependency.resolve(), root) for root in trusted_directories
        )
    ]
    return included, len(referenced_paths) - len(included)


def _is_non_hidden_descendant(path: Path, directory: Path) -> bool:
    """Return whether `path` is under `directory`, with no dot-prefixed component below it."""
    return path.is_relative_to(directory) and not any(
        part.startswith(".") for part in path.relative_to(directory).parts
    )


def _to_relative_name(path: Path, directory: Path) -> str:
    return to_display_name(path.relative_to(directory, walk_up=True).as_posix())


def _read_chunks(path: Path) -> Iterator[bytes]:
    with open_original(path) as stream:
        yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")


class _ChunkSink(io.RawIOBase):
    """An unseekable stream that buffers written bytes until `pop_bytes` returns them."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: Any) -> int:
        self._chunks.append(bytes(data))
        return len(data)

    def pop_bytes(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def _stream_zip(paths_by_name: Mapping[str, Path]) -> Iterator[bytes]:
    """Yield the chunks of a zip archive of the files in `paths_by_name`, in constant memory."""
    sink = _ChunkSink()
    with zipfile.ZipFile(sink, "w") as archive:
        for name, path in paths_by_name.items():
            info = zipfile.ZipInfo(name, time.localtime()[:6])
            info.compress_type, info.compress_level = zipfile.ZIP_DEFLATED, 1
            info.file_size = get_file_size(path)  # selects ZIP64 where it is needed
            info.external_attr = 0o644 << 16
            with archive.open(info, "w") as member:
                for chunk in _read_chunks(path):
                    member.write(chunk)
                    yield sink.pop_bytes()
    yield sink.pop_bytes()
