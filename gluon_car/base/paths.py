"""The cache and data directories, and recursive file listing."""

import atexit
import os
import re
import shutil
import stat
import sys
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from gluon_car.base.errors import BadFileError

_IGNORED_NAMES = {
    "__macosx", "system volume information", "lost+found",
    "@eadir", "#snapshot", "@recently-snapshot", "~snapshot",  # NAS thumbnails and snapshots
    "$recycle.bin", "recycler", "#recycle", "@recycle", "network trash folder",
}  # fmt: skip


def get_cache_directory() -> Path:
    """Return the configured cache root. Use `cache.acquire_cache_path` to store entries in it."""
    override = os.environ.get("GLUON_CAR_HOME")
    return Path(override).expanduser() if override else platformdirs.user_cache_path("gluon-car")


def get_data_directory() -> Path:
    """Return the directory for persistent user data, which is never evicted."""
    override = os.environ.get("GLUON_CAR_DATA")
    return Path(override).expanduser() if override else platformdirs.user_data_path("gluon-car")


def is_writable(directory: Path) -> bool:
    """Return whether files can be created in `directory`, creating it if necessary."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


@cache
def get_fallback_cache_directory() -> Path:
    """Return a temporary cache root, for use when the configured one is read-only.

    The cache contains executable code, so only the current user may have access to it.
    """
    if sys.platform == "win32":  # the temporary directory is per user
        return Path(tempfile.gettempdir(), "gluon-car")
    directory = Path(tempfile.gettempdir(), f"gluon-car-{os.getuid()}")
    with suppress(OSError):
        directory.mkdir(0o700, exist_ok=True)
        status = directory.lstat()
        if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700:
            return directory
    directory = Path(tempfile.mkdtemp(prefix="gluon-car-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def get_canonical_path(path: Path) -> Path:
    """Return `path` with symlinks resolved, and each name spelled as its directory stores it.

    On a case-insensitive or normalization-insensitive disk, all spellings of one directory give
    the same result. Components that do not exist are unchanged.
    """
    anchor, *names = path.resolve().parts
    canonical_path = Path(anchor)
    for name in names:
        canonical_path /= _find_stored_name(canonical_path, name)
    return canonical_path


def _find_stored_name(directory: Path, name: str) -> str:
    """Return the entry of `directory` that equals `name` up to case and Unicode normalization.

    Returns `name` itself if it does not exist or `directory` cannot be listed.
    """

    def fold_name(text: str) -> str:
        return unicodedata.normalize("NFD", text).casefold()

    with suppress(OSError):  # a missing component, or a directory that cannot be listed
        (directory / name).lstat()
        stored_names = os.listdir(directory)  # noqa: PTH208
        if name not in stored_names:
            return next((n for n in stored_names if fold_name(n) == fold_name(name)), name)
    return name


def get_natural_sort_key(text: object) -> list[str | int]:
    """Return a sort key for `text` that compares digit runs as integers: `v2` before `v10`."""
    parts = re.split(r"([0-9]+)", str(text))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is that of a hidden file, or a system, snapshot or trash directory."""
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def walk_files(root: Path, errors: list[BadFileError] | None = None) -> Iterator[Path]:
    """Yield the files under `root` in natural order, following symlinks except those in a cycle.

    Raises BadFileError if a directory cannot be listed. If `errors` is given, the errors of
    subdirectories are appended to it instead.
    """

    def walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        try:
            real_path = directory.resolve()
            if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):
                return
            entries = sorted(
                os.scandir(directory), key=lambda entry: get_natural_sort_key(entry.name)
            )
        except OSError as error:
            listing_error = BadFileError(directory, f"cannot be listed: {error.strerror}")
            if errors is None or not ancestors:
                raise listing_error from error
            errors.append(listing_error)
            return
        for entry in entries:
            if is_ignored_name(entry.name):
                continue
            path = directory / entry.name
            # DirEntry.is_dir raises on a self-referential symlink; Path.is_dir returns False.
            if path.is_dir() if entry.is_symlink() else entry.is_dir():
                yield from walk_directory(path, ancestors | {real_path})
            else:
                yield path

    return walk_directory(root, frozenset())
