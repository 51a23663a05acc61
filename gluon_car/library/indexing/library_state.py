"""Change detection for directories and dependencies by stat signature, without opening files."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from gluon_car.base.hashing import get_stat_signature
from gluon_car.base.paths import is_ignored_name
from gluon_car.shapes.file_access import get_disk_path

type Dependencies = dict[str, list[int] | None]  # see `ShapeFeatures.dependencies`


def hash_directory_state(root: Path) -> str:
    """Return a digest of the name and stat signature of every file in `walk_files(root)`.

    It creates no `Path` for a file, which would cost several times as much as the `stat`.
    """
    digest = hashlib.sha256()

    def hash_directory(directory: Path, ancestors: frozenset[Path]) -> None:
        try:
            real_path = directory.resolve()
            if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):
                return
            entries = sorted(os.scandir(directory), key=attrgetter("name"))
        except OSError:
            digest.update(b"unreadable")
            return
        files, subdirectory_names = [], []
        for entry in entries:
            if is_ignored_name(entry.name):
                continue
            try:
                if entry.is_dir():
                    subdirectory_names.append(entry.name)
                else:
                    files.append((entry.name, get_stat_signature(entry.path)))
            except OSError:
                files.append((entry.name, []))
        digest.update(ascii((files, subdirectory_names)).encode())
        for name in subdirectory_names:
            hash_directory(directory / name, ancestors | {real_path})

    hash_directory(root, frozenset())
    return digest.hexdigest()


def read_dependencies(path: Path, dependency_paths: Iterable[Path]) -> Dependencies:
    """Return the stat signatures of `dependency_paths`, keyed relative to `path`'s directory."""
    dependencies = {}
    for dependency_path in dependency_paths:
        name = str(dependency_path)
        with suppress(ValueError):  # it is on another Windows drive
            name = Path(os.path.relpath(dependency_path, path.parent)).as_posix()
        dependencies[name] = _read_signature(path, name)
    return dependencies


def are_dependencies_current(path: Path, dependencies: Mapping[str, list[int] | None]) -> bool:
    """Return whether all `dependencies` of the shape at `path` have their recorded signatures."""
    return all(_read_signature(path, name) == value for name, value in dependencies.items())


def _read_signature(path: Path, dependency_name: str) -> list[int] | None:
    try:
        dependency_path = Path(os.path.normpath(path.parent / dependency_name))
        return get_stat_signature(get_disk_path(dependency_path))
    except OSError, ValueError:  # a name from a file can contain a null character
        return None
