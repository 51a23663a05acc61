"""Detection of library files that changed since they were indexed, or while they are being read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from gluon_car.base import hashing
from gluon_car.base.errors import BadFileError, FormatError
from gluon_car.library.indexing.shape_features import get_reader_key
from gluon_car.library.types import SourceFile
from gluon_car.shapes.file_access import compute_content_hash, get_disk_path, get_stat_signature
from gluon_car.shapes.formats.registry import get_format
from gluon_car.shapes.loader import validate_shape_file, wrap_file_errors

_CHANGED_CAUSE = "file changed while it was being indexed; index again"


class FileChangedError(BadFileError):
    """A file was modified, replaced or removed during an update, so its features are discarded."""


def detect_change(library: Path, name: str, indexed: SourceFile | None) -> SourceFile | None:
    """Return the current state of the file `name`, or None if it still matches `indexed`.

    A new reader version counts as a change. Raises BadFileError if the file cannot be read.
    """
    if indexed and _is_unchanged_fast_path(f"{library}/{name}", indexed):
        return None
    path = library / name
    with _wrap_errors_of_listed_file(path):
        stat_signature, reader_key = get_stat_signature(path), get_reader_key(path)
        if indexed and (indexed.stat_signature, indexed.reader_key) == (stat_signature, reader_key):
            return None
        validate_shape_file(path)
        return SourceFile(name, compute_content_hash(path), stat_signature, reader_key)


@contextmanager
def require_unchanged(path: Path, source: SourceFile) -> Iterator[None]:
    """Raise FileChangedError unless `path` has the content of `source` throughout the block."""
    with _wrap_errors_of_listed_file(path):
        stat_signature = get_stat_signature(path)
        # Another machine can see another signature for the same file.
        if stat_signature != source.stat_signature and compute_content_hash(path) != source.sha256:
            raise FileChangedError(path, _CHANGED_CAUSE)
    try:
        yield
    finally:  # a change also explains a read error
        try:
            is_unchanged = get_stat_signature(path) == stat_signature
        except OSError, FormatError:
            is_unchanged = False
        if not is_unchanged:
            raise FileChangedError(path, _CHANGED_CAUSE)


@contextmanager
def _wrap_errors_of_listed_file(path: Path) -> Iterator[None]:
    try:
        with wrap_file_errors(path):
            yield
    except BadFileError:
        if os.path.lexists(get_disk_path(path)):
            raise
        raise FileChangedError(path, _CHANGED_CAUSE) from None


def _is_unchanged_fast_path(path: str, indexed: SourceFile) -> bool:
    """Return whether `path` is a self-contained file with the signature and reader of `indexed`.

    It constructs no `Path`, which would cost ten times as much as the `stat`.
    """
    reader_key = _get_self_contained_reader_key(path.rpartition(".")[2])
    if reader_key is None or reader_key != indexed.reader_key:
        return False
    try:
        return hashing.get_stat_signature(path) == indexed.stat_signature
    except OSError:
        return False


@lru_cache
def _get_self_contained_reader_key(extension: str) -> str | None:
    """Return the reader key of `extension`, or None if it is unknown or can have dependencies."""
    path = Path(f"shape.{extension}")
    format_spec = get_format(path)
    return get_reader_key(path) if format_spec and not format_spec.dependency_finder else None
