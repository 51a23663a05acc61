"""References between files, as from a USD stage to its layers or from an OBJ to its textures."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gluon_car.base import hashing
from gluon_car.base.errors import BadFileError
from gluon_car.library.duplicates.comparison_cache import ComparisonCache
from gluon_car.library.duplicates.files import IndexView, compute_content_key
from gluon_car.library.types import Entry
from gluon_car.shapes import file_access
from gluon_car.shapes.formats.registry import get_format
from gluon_car.shapes.loader import wrap_file_errors


def list_dependencies(path: Path) -> list[Path]:
    """Return the paths that `path` refers to, existing or not. Raises BadFileError."""
    with wrap_file_errors(path):
        return file_access.list_referenced_files(path) if file_access.exists(path) else []


def find_referrers(index: IndexView) -> dict[Path, set[Path]]:
    """Map each referenced file's resolved path to its indexed or skipped referrers in `index`.

    No cache is used. Raises BadFileError if a file that may refer to others is unreadable.
    """
    library, referrers = index.library, defaultdict(set)
    paths = [library / entry.name for entry in index.list_entries()] + _list_skipped_paths(index)
    for path in filter(_can_have_references, paths):
        for dependency in list_dependencies(path):
            referrers[dependency.resolve()].add(path)
    return dict(referrers)


def find_referenced_inodes(
    index: IndexView, cache: ComparisonCache, errors: list[BadFileError]
) -> set[tuple[int, int]]:
    """Return the (device, inode) of each file referenced by an indexed or skipped file of `index`.

    An inode identifies a file independently of links and letter case. A BadFileError is appended to
    `errors` for each unreadable indexed file.
    """
    library, dependencies = index.library, set()
    for entry in index.list_entries():
        if _can_have_references(path := library / entry.name):
            try:
                dependencies.update(_load_dependencies(entry, path, cache))
            except BadFileError as error:
                errors.append(error)
    for path in filter(_can_have_references, _list_skipped_paths(index)):
        with suppress(BadFileError):  # the index already reports this file
            dependencies.update(list_dependencies(path))
    inodes = set()
    for dependency in dependencies:
        with suppress(OSError):  # it was deleted, or is an archive member
            status = dependency.stat()
            inodes.add((status.st_dev, status.st_ino))
    return inodes


def have_equal_contents(paths: Sequence[Path], other_paths: Sequence[Path]) -> bool:
    """Return whether `paths` and `other_paths` are pairwise byte-identical or both missing."""
    return len(paths) == len(other_paths) and all(
        path == other_path or _hash_file(path) == _hash_file(other_path)
        for path, other_path in zip(paths, other_paths, strict=True)
    )


def _hash_file(path: Path) -> bytes | None:
    if not file_access.exists(path):
        return None
    digest = hashlib.sha256()
    with wrap_file_errors(path), file_access.open_original(path) as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.digest()


def _can_have_references(path: Path) -> bool:
    format_spec = get_format(path)
    return bool(format_spec and (format_spec.dependency_finder or format_spec.reference_finder))


def _list_skipped_paths(index: IndexView) -> list[Path]:
    return [Path(error.name) for error in index.list_skipped_files()]


def _load_dependencies(entry: Entry, path: Path, cache: ComparisonCache) -> list[Path]:
    """Return the dependencies of `entry` from `cache`, or read them from `path` on a cache miss."""
    try:
        signature = hashing.get_stat_signature(file_access.get_disk_path(path))
    except OSError:
        return []
    content_key = compute_content_key(entry)
    location_key = hashing.compute_fingerprint([ascii(str(path)), signature, entry.stat_signature])
    names = cache.get_references(content_key, location_key)
    if names is None:
        names = list(map(str, list_dependencies(path)))
        cache.add_references(content_key, location_key, names)
    return list(map(Path, names))
