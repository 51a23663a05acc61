"""Lookup of index entries by stable key, and their summaries for the page."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from gluon_car.base.errors import UserError
from gluon_car.base.paths import get_natural_sort_key
from gluon_car.library.annotations import FileTracker
from gluon_car.library.annotations.identity import CONTENT_HASH_LENGTH, compute_shape_key
from gluon_car.library.annotations.inheritance import resolve_labels
from gluon_car.library.index import Index
from gluon_car.library.types import Entry

_REFRESH_THROTTLE_FACTOR = 10  # the interval between listings is 10 times a listing's CPU time


class NotFoundError(UserError):
    """The requested shape, category or group does not exist. It maps to HTTP 404."""


@dataclass(frozen=True)
class ShapeSummary:
    """The metadata and label of an indexed shape."""

    key: str
    name: str  # the path relative to the library
    format: str
    size: list[float]  # oriented bounding box extents, longest first
    in_millimetres: bool  # False if the file declares no unit
    extents: list[float]  # along the file's X, Y and Z, in `unit`
    unit: str | None  # "mm", or None if the file declares no unit
    missing: bool  # its directory is unavailable
    stack: int | None  # shared by the files of one asset: its formats and its verified copies
    stack_size: int  # the number of those files, including this one
    faces: int | None  # 0 for a point cloud
    label: str | None  # the user's label; "" if they marked it as in no category


def get_shape_key(entry: Entry) -> str:
    """Return the key of `entry` in URLs. It still resolves after a rename or an edit."""
    return compute_shape_key(entry.name, entry.sha256)


def get_display_size(entry: Entry) -> list[float]:
    """Return `entry.size` in millimeters, or in file units if the file declares no unit."""
    return [extent * get_millimeters_per_unit(entry) for extent in entry.size]


def get_millimeters_per_unit(entry: Entry) -> float:
    """Return the length of `entry`'s unit in millimeters, or 1 if its file declares no unit."""
    return entry.unit * 1000 if entry.unit else 1


def to_display_name(name: str | os.PathLike[str]) -> str:
    """Return `name` with any bytes that are not valid UTF-8 replaced by U+FFFD."""
    return os.fsencode(name).decode(errors="replace")


class IndexListing:
    """The entries of one index revision, in natural order. It reuses `previous`'s sort keys."""

    def __init__(self, index: Index, previous: IndexListing | None = None) -> None:
        self.revision = index.get_revision()
        entries, cached_keys = index.list_entries(), previous._sort_keys if previous else {}
        self._sort_keys: dict[str, list[str | int]] = {
            entry.name: cached_keys.get(entry.name) or get_natural_sort_key(entry.name.casefold())
            for entry in entries
        }
        self.entries = sorted(entries, key=lambda entry: self._sort_keys[entry.name])
        self._entries_by_key: dict[str, Entry] = {}

    def find_entries_by_content(self, sha256_or_key: str) -> list[Entry]:
        """Return the entries whose content hash has the same prefix as `sha256_or_key`."""
        return self._entries_by_content_hash.get(sha256_or_key[:CONTENT_HASH_LENGTH], [])

    def find_entry_by_key(self, key: str) -> Entry | None:
        if key not in self._entries_by_key:  # keys are hashes, so they are computed on demand
            entries = self.find_entries_by_content(key)
            self._entries_by_key.update({get_shape_key(entry): entry for entry in entries})
        return self._entries_by_key.get(key)

    @cached_property
    def _entries_by_content_hash(self) -> dict[str, list[Entry]]:
        entries_by_hash = defaultdict(list)
        for entry in self.entries:
            entries_by_hash[entry.sha256[:CONTENT_HASH_LENGTH]].append(entry)
        return entries_by_hash


class ShapeRepository:
    """Thread-safe read access to an index's entries and their labels."""

    def __init__(self, index: Index, tracker: FileTracker) -> None:
        self.index, self.annotations, self._tracker = index, tracker.store, tracker
        self._listing: IndexListing | None = None
        self._file_ids: dict[int, str] = {}  # by entry ID; an index never reuses one
        self._former_keys: tuple[IndexListing, dict[str, Entry | None]] | None = None
        self._labels: dict[int, str] = {}
        self._labels_state: tuple[IndexListing, int] | None = None
        self._lock = self.annotations.lock  # shared, to prevent a lock-order deadlock
        self._next_refresh_time = 0.0
        # Returns the ID of each stacked entry's representative, by entry ID. It must return the
        # same object while they are unchanged. The workspace sets it.
        self.get_stack_ids: Callable[[], Mapping[int, int]] = dict
        self._stack_sizes: tuple[Mapping[int, int], Counter[int]] = {}, Counter()

    def get_listing(self, *, refresh: bool = False, is_complete: bool = False) -> IndexListing:
        """Return the cached listing. It can be stale during an update, unless `refresh` is true.

        `is_complete` forces a reload, and marks the index as covering the whole library.
        """
        with self._lock:
            should_refresh = refresh or time.monotonic() > self._next_refresh_time
            if (
                not self._listing
                or is_complete
                or (should_refresh and self._listing.revision != self.index.get_revision())
            ):
                start_time = time.thread_time()
                listing = IndexListing(self.index, self._listing)
                self._file_ids |= self._tracker.assign_file_ids(
                    self.index, listing.entries, is_complete=is_complete
                )
                self._listing, cpu_seconds = listing, time.thread_time() - start_time
                self._next_refresh_time = time.monotonic() + _REFRESH_THROTTLE_FACTOR * cpu_seconds
            return self._listing

    def get_entry(self, key: str) -> Entry:
        """Return the entry for `key`, also after a rename or an edit, or raise NotFoundError."""
        if entry := self.get_listing().find_entry_by_key(key):
            return entry
        listing = self.get_listing(refresh=True)
        with self._lock:
            if not self._former_keys or self._former_keys[0] is not listing:
                self._former_keys = listing, self._map_former_keys(listing)
            entries_by_former_key = self._former_keys[1]
        if key in entries_by_former_key:
            entry = entries_by_former_key[key]
        else:  # the key can be older than the records
            entry = next(iter(listing.find_entries_by_content(key)), None)
        if entry := listing.find_entry_by_key(key) or entry:
            return entry
        raise NotFoundError(f"shape {key!r} is not in the library; it may have been deleted")

    def get_file_id(self, entry: Entry) -> str:
        """Return the ID of `entry`'s file, which is stable across edits, renames and reindexing."""
        if entry.id not in self._file_ids:
            self.get_listing(refresh=True)
        if file_id := self._file_ids.get(entry.id):
            return file_id
        raise NotFoundError(f"{to_display_name(entry.name)} is no longer in the library")

    def get_labels(self) -> Mapping[int, str]:
        """Return the user's label of each labeled shape, by entry ID. "" means no category."""
        with self._lock:
            listing = self.get_listing()
            if (state := (listing, self.annotations.get_revision())) != self._labels_state:
                labels, file_ids = resolve_labels(self.annotations), self._file_ids
                self._labels_state, self._labels = (
                    state,
                    {
                        entry.id: label
                        for entry in listing.entries
                        if (label := labels.get(file_ids[entry.id])) is not None
                    },
                )
            return self._labels

    def _map_former_keys(self, listing: IndexListing) -> dict[str, Entry | None]:
        """Map each former key to its file's entry in `listing`, or to None if it was deleted."""
        entries = {self._file_ids[entry.id]: entry for entry in listing.entries}
        entries_by_key: dict[str, Entry | None] = {}
        for file_id, file in self.annotations.get_records("file").items():
            keys = file.get("keys", [])
            if not (entry := entries.get(file_id)):
                keys = [*keys, compute_shape_key(file["name"], file["sha256"])]
            entries_by_key |= {key: entry or entries_by_key.get(key) for key in keys}
        return entries_by_key

    def summarize_entries(self, entries: list[Entry]) -> list[ShapeSummary]:
        if (stack_ids := self.get_stack_ids()) is not self._stack_sizes[0]:
            self._stack_sizes = stack_ids, Counter(stack_ids.values())
        stack_ids, stack_sizes = self._stack_sizes
        labels = self.get_labels()
        return [
            ShapeSummary(
                key=get_shape_key(entry),
                name=to_display_name(entry.name),
                format=entry.format,
                size=get_display_size(entry),
                in_millimetres=bool(entry.unit),
                extents=entry.extents,
                unit=entry.extents_unit,
                missing=entry.is_missing,
                stack=stack_ids.get(entry.id),
                stack_size=stack_sizes[stack_ids[entry.id]] if entry.id in stack_ids else 1,
                faces=entry.face_count,
                label=labels.get(entry.id),
            )
            for entry in entries
        ]
