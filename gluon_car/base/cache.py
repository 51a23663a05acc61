"""The disk cache for data that can be recomputed or downloaded, with LRU eviction.

A lease protects an entry from eviction. Each process lists its leased entries in a text file, and
holds a lock on a companion file until it exits, so the leases of a killed process are detectable.
"""

import atexit
import math
import os
import re
import shutil
import threading
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from gluon_car.base.atomic_write import write_bytes
from gluon_car.base.concurrency import lock_path
from gluon_car.base.errors import UserError
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.base.hub_blobs import delete_shared_blob, find_shared_blobs
from gluon_car.base.paths import get_cache_directory, get_fallback_cache_directory, is_writable

_DEFAULT_LIMIT_GB = 20
_TRASH_DIRECTORY = ".removing"
_LEASE_DIRECTORY = ".in-use"
_FINGERPRINT_PATTERN = "[0-9a-f]{32}"

# Subdirectory -> (description, pattern of its entries' names). GLUON_CAR_HOME may contain the
# user's own `data` or `models` directory, so a name that does not match is never deleted.
CACHE_KINDS = {
    "views": ("rendered views", _FINGERPRINT_PATTERN),
    "signatures": ("shape signatures, for near-duplicate detection", _FINGERPRINT_PATTERN),
    "compiled": ("graphs compiled for this CPU", _FINGERPRINT_PATTERN),
    "models": ("downloaded and converted models", rf"{_FINGERPRINT_PATTERN}(\.\w+)?"),
    "huggingface": ("weights from Hugging Face", "models--.+"),
    "gluoncv": ("weights from GluonCV's model zoo", r"resnet\d+_v1b.*"),
    "search": ("graphs for search", rf"{_FINGERPRINT_PATTERN}(\.\w+)?"),
    "previews": ("3D previews for the page", _FINGERPRINT_PATTERN),
    "data": ("datasets", r"built-in-\d+|modelnet[14]0"),
    "reports": ("lists that are too long to print", r"[a-z]+-[0-9a-f]{8}\.txt"),
    "mxnet": ("MXNet", r"\d+\.\d+\.\d+"),
    "numba": ("compiled kernels", "kernels"),
}
_PRIVATE_KINDS = {"previews"}  # copies of a user's shapes, which other users must not read

_modified_roots: set[Path] = set()  # the caches that this process may have added to
_lease_mutex = threading.Lock()
_lease_locks: dict[Path, Any] = {}  # this process's file lock for each cache root
_leased_paths: set[Path] = set()


@dataclass(frozen=True)
class CacheUsage:
    """The entry count and total size of one kind of cache entry. The fields are JSON keys."""

    kind: str
    description: str
    entries: int
    bytes: int


def acquire_cache_path(kind: str, name: str) -> Path:
    """Return the path of entry `name` of `kind`, leased until this process exits.

    The entry can be a file or a directory, and is not created.
    """
    pattern = CACHE_KINDS[kind][1]
    assert re.fullmatch(pattern, name), f"{kind} entry {name!r} does not match {pattern!r}"
    root, configured_root = get_writable_root(), get_cache_directory()
    if (
        kind == "huggingface"
        and root != configured_root
        and (configured_root / kind / name).exists()
    ):
        return configured_root / kind / name  # a read-only container image can include its weights
    acquire_lease(root, f"{kind}/{name}")
    path = root / kind / name
    if not _record_access(path) or kind == "views":  # an existing view directory can still grow
        _modified_roots.add(root)
    return path


def get_or_create_bytes(kind: str, key: Any, create: Callable[[], bytes]) -> bytes:
    """Return the cached bytes for `key`, calling `create` if they are missing or corrupt."""
    root = get_writable_root()
    path = root / kind / compute_fingerprint(key)
    with suppress(FileNotFoundError, PermissionError), path.open("rb") as file:
        checksum, data = file.read(4), file.read()
        if data and checksum == zlib.crc32(data).to_bytes(4, "little"):
            _record_access(path)
            return data
    data = create()
    if kind in _PRIVATE_KINDS:
        path.parent.mkdir(0o700, exist_ok=True)
        if not os.access(path.parent, os.W_OK):  # owned by another user of a shared cache
            return data
    write_bytes(path, zlib.crc32(data).to_bytes(4, "little") + data, durable=False)
    _modified_roots.add(root)
    return data


def get_writable_root() -> Path:
    """Return the cache directory, or a temporary one if it is read-only."""
    return _resolve_writable_root(get_cache_directory().absolute())


def get_size_limit() -> int:
    """Return the cache's size limit in bytes. Raises UserError if GLUON_CAR_CACHE_GB is invalid."""
    limit_gb = os.environ.get("GLUON_CAR_CACHE_GB") or _DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 <= float(limit_gb) < math.inf:
            return round(float(limit_gb) * 1e9)
    raise UserError(
        f"GLUON_CAR_CACHE_GB must be a non-negative number of gigabytes, got {limit_gb!r}"
    )


def measure_usage() -> list[CacheUsage]:
    """Return a `CacheUsage` for each cache kind that has at least one entry."""
    root, usages = get_writable_root(), []
    for kind, (description, _) in CACHE_KINDS.items():
        entries = list(_iterate_entries(root, [kind]))
        blobs = find_shared_blobs(root / kind) if kind == "huggingface" else {}
        orphan_count = sum(not referrers for referrers in blobs.values())
        if entry_count := len(entries) + orphan_count:
            byte_count = sum(map(measure_size, [*entries, *blobs]))
            usages.append(CacheUsage(kind, description, entry_count, byte_count))
    return usages


def evict_lru_entries(limit_bytes: int, root: Path | None = None) -> int:
    """Delete least recently used entries until `limit_bytes` remain, and return the bytes freed.

    Leased entries are kept. A shared blob is deleted with the last entry that links to it.
    """
    root = root or get_writable_root()
    entries, blobs = (
        set(_iterate_entries(root, CACHE_KINDS)),
        find_shared_blobs(root / "huggingface"),
    )
    sizes = {path: measure_size(path) for path in [*entries, *blobs]}
    total_bytes, freed_bytes = sum(sizes.values()), 0

    def delete_unreferenced_blobs() -> int:
        orphans = [blob for blob, referrers in blobs.items() if not referrers]
        for blob in orphans:
            del blobs[blob]
        return sum(sizes[blob] for blob in orphans if delete_shared_blob(blob))

    with lock_leases(root):
        if not limit_bytes or total_bytes > limit_bytes:
            freed_bytes += delete_unreferenced_blobs()
        for path in sorted(entries - find_leased_paths(root), key=_get_access_time):
            if limit_bytes and total_bytes - freed_bytes <= limit_bytes:
                break
            # Rename first, so that a killed process cannot leave a partly deleted entry.
            with suppress(OSError):
                (root / _TRASH_DIRECTORY).mkdir(exist_ok=True)
                path.rename(root / _TRASH_DIRECTORY / uuid.uuid4().hex)
                for referrers in blobs.values():
                    referrers.discard(path)
                freed_bytes += sizes[path] + delete_unreferenced_blobs()
    shutil.rmtree(root / _TRASH_DIRECTORY, ignore_errors=True)
    return freed_bytes


def measure_size(path: Path) -> int:
    """Return the size in bytes of the file `path`, or of all files under the directory `path`."""
    descendants = (directory / name for directory, _, names in path.walk() for name in names)
    total_bytes = 0
    for file_path in descendants if path.is_dir() else [path]:
        with suppress(OSError):  # another process may be replacing the file
            total_bytes += file_path.lstat().st_size
    return total_bytes


def acquire_lease(root: Path, name: str) -> None:
    """Protect the entry `root / name` from eviction until `release_leases` or process exit."""
    import filelock

    with _lease_mutex:
        if root / name in _leased_paths:
            return
        with lock_leases(root):
            (root / _LEASE_DIRECTORY).mkdir(exist_ok=True)
            if root not in _lease_locks:
                lock_file = root / _LEASE_DIRECTORY / f"{uuid.uuid4().hex}.lock"
                _lease_locks[root] = filelock.FileLock(lock_file, thread_local=False)
                _lease_locks[root].acquire()
            lease_file = Path(_lease_locks[root].lock_file).with_suffix(".txt")
            with lease_file.open("a", encoding="utf-8") as file:
                print(name, file=file)
        _leased_paths.add(root / name)


def release_leases() -> None:
    """Release all of this process's leases."""
    with _lease_mutex:
        for lock in _lease_locks.values():
            lock.release()
            _delete_lease_files(Path(lock.lock_file))
        _lease_locks.clear()
        _leased_paths.clear()


def lock_leases(root: Path) -> AbstractContextManager[None]:
    """Return a context in which no other process can acquire a lease in the cache `root`."""
    return lock_path(root / _LEASE_DIRECTORY)


def find_leased_paths(root: Path) -> set[Path]:
    """Return the entries that running processes lease, and delete the leases of dead processes.

    The caller must hold `lock_leases(root)`.
    """
    import filelock

    names: list[str] = []
    for lease_file in (root / _LEASE_DIRECTORY).glob("*.txt"):
        try:
            with filelock.FileLock(lease_file.with_suffix(".lock"), timeout=0):
                pass
        except filelock.Timeout, PermissionError:  # another user's lease is treated as held
            with suppress(FileNotFoundError):
                names += lease_file.read_text("utf-8").splitlines()
        else:
            _delete_lease_files(lease_file)
    return {root / name for name in names}


def _delete_lease_files(lease_file: Path) -> None:
    for suffix in (".txt", ".lock"):
        with suppress(OSError):
            lease_file.with_suffix(suffix).unlink()


@cache
def _resolve_writable_root(directory: Path) -> Path:
    get_size_limit()  # reports an invalid limit now rather than at exit
    if not is_writable(directory):
        return get_fallback_cache_directory()
    if not os.environ.get("GLUON_CAR_HOME"):  # the cache has private views and shape names
        with suppress(OSError):
            directory.chmod(0o700)
    return directory


def _iterate_entries(root: Path, kinds: Iterable[str]) -> Iterator[Path]:
    for kind in kinds:
        for path in (root / kind).glob("*"):
            if re.fullmatch(CACHE_KINDS[kind][1], path.name) and not path.is_symlink():
                yield path


def _record_access(path: Path) -> bool:
    """Set the modification time of `path`, which orders eviction. Return whether that succeeded."""
    try:
        os.utime(path)
    except OSError:
        return False
    return True


def _get_access_time(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


@atexit.register
def _enforce_size_limit() -> None:
    release_leases()
    for root in _modified_roots:
        if root.is_dir():
            with suppress(OSError):
                evict_lru_entries(get_size_limit(), root)
