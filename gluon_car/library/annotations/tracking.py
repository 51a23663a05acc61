"""Synchronization of a library's annotation store with the entries of its index."""

import time
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gluon_car.base.errors import FormatError
from gluon_car.base.paths import get_canonical_path
from gluon_car.library.annotations.identity import (
    FileRecord,
    FileRecords,
    compute_shape_key,
    get_entry_link,
    is_linked_to_index,
    match_entries,
)
from gluon_car.library.annotations.inheritance import (
    assign_label_donors,
    find_label_sources,
    propagate_labels_to_copies,
    propagate_labels_to_identical_files,
    resolve_labels,
)
from gluon_car.library.annotations.location import (
    STORE_FILE_NAME,
    get_state_directory,
    list_store_paths,
)
from gluon_car.library.annotations.merging import import_related_stores
from gluon_car.library.annotations.store import AnnotationStore, RecordKey
from gluon_car.library.types import Entry
from gluon_car.shapes.file_access import exists, get_stat_signature

if TYPE_CHECKING:
    from gluon_car.library.index import Index

_MAX_FORMER_KEYS = 16


class FileTracker:
    """Opens or creates the `store` of the directory `library`, and assigns IDs to its files.

    With `in_memory`, it works on a private copy of the store and writes nothing.
    """

    def __init__(self, library: Path, *, in_memory: bool = False) -> None:
        self.library = get_canonical_path(library)
        state_directory = get_state_directory(self.library)
        if not in_memory:
            state_directory.mkdir(parents=True, exist_ok=True)
            state_directory.parent.chmod(0o700)  # labels and thumbnails are private to the user
        self.store = AnnotationStore(state_directory / STORE_FILE_NAME, in_memory=in_memory)
        inode = recorded_inode = self.store.get_records("about").get("inode")
        with suppress(OSError):  # the library need not be mounted
            inode = self.library.stat().st_ino
        self.store.apply_changes({("about", "library"): str(self.library)})
        is_replaced = recorded_inode not in (None, inode)
        import_related_stores(self.store, self.library, is_replaced=is_replaced)
        self.store.apply_changes({("about", "inode"): inode})
        self._has_imported_by_content = self._has_seen_complete_index = False

    def close(self) -> None:
        self.store.close()

    def assign_file_ids(
        self, index: Index, entries: Sequence[Entry], *, is_complete: bool = False
    ) -> dict[int, str]:
        """Record the file changes since the last call, and return the file IDs by entry ID.

        `entries` are all entries of `index`. `is_complete` means that they cover the whole library.
        """
        file_ids = self._record_entries(index, entries, is_complete)
        should_import = (
            not self._has_imported_by_content or is_complete > self._has_seen_complete_index
        )
        if should_import and entries and get_canonical_path(index.library) == self.library:
            self._has_imported_by_content, self._has_seen_complete_index = True, is_complete
            revision = self.store.get_revision()
            import_related_stores(self.store, self.library, is_replaced=False, by_content=True)
            if self.store.get_revision() != revision:
                file_ids = self._record_entries(index, entries, is_complete)
        return file_ids

    def _record_entries(
        self, index: Index, entries: Sequence[Entry], is_complete: bool
    ) -> dict[int, str]:
        identity = index.get_identity()

        def is_removed(file: FileRecord) -> bool:
            return is_linked_to_index(file, identity) or not exists(self.library / file["name"])

        store = self.store
        with store.open_transaction(write=True):
            old_files = store.get_records("file")
            labeled_ids = find_label_sources(old_files, store.get_records("label"))
            file_ids = match_entries(old_files, entries, identity, labeled_ids, is_removed)
            changes: dict[RecordKey, FileRecord] = {}
            new_content_ids = []
            for entry in entries:
                file_id = file_ids[entry.id] = file_ids.get(entry.id) or uuid.uuid4().hex
                old_file = old_files.get(file_id)
                link = get_entry_link(identity, entry)
                if file := _update_file_record(old_file, entry, link):
                    # The record can be newer than the index, as after the library moved back.
                    if old_file and not (is_complete or _is_entry_current(self.library, entry)):
                        file = old_file | {"entry": link}
                    changes["file", file_id] = file
                    if not old_file or old_file["sha256"] != file["sha256"]:
                        new_content_ids.append(file_id)
            # A file that another index recorded may be one that this index has not reached yet.
            deleted_ids = [
                file_id
                for file_id in sorted(old_files.keys() - file_ids.values())
                if not (file := old_files[file_id]).get("deleted")
                and (is_linked_to_index(file, identity) or (is_complete and is_removed(file)))
            ]
            for file_id in deleted_ids:
                changes["file", file_id] = old_files[file_id] | {"deleted": time.time_ns()}
            store.apply_changes(changes)
            assign_label_donors(store, new_content_ids, old_files)
            propagate_labels_to_identical_files(store)
            if deleted_ids:
                propagate_labels_to_copies(store, deleted_ids, partial(_find_copies, index.folder))
        return file_ids


def _update_file_record(
    file: FileRecord | None, entry: Entry, link: str | None
) -> FileRecord | None:
    """Return `file` updated with `link` and `entry`'s name and hash, or None if none differs."""
    state: FileRecord = {"name": entry.name, "sha256": entry.sha256, "entry": link, "deleted": None}
    if not file:
        return state
    if state.items() <= file.items():
        return None
    if (file["name"], file["sha256"]) != (entry.name, entry.sha256):
        former_keys = [*file.get("keys", []), compute_shape_key(file["name"], file["sha256"])]
        state["keys"] = former_keys[-_MAX_FORMER_KEYS:]
    return file | state


def _is_entry_current(library: Path, entry: Entry) -> bool:
    """Return whether the file of `entry` is in `library`, and unchanged since it was indexed."""
    try:
        return get_stat_signature(library / entry.name) == entry.stat_signature
    except OSError, FormatError:
        return False


def _find_copies(
    index_directory: Path, deleted_files: FileRecords, present_files: FileRecords
) -> dict[str, list[str]]:
    """A `CopyFinder`. A deleted file cannot be compared, so it uses the cached comparisons."""
    from gluon_car.library.duplicates.comparison_cache import CACHE_FILE_NAME, open_comparison_cache
    from gluon_car.library.duplicates.files import compute_file_key

    if not (index_directory / CACHE_FILE_NAME).exists():
        return {}
    with open_comparison_cache(index_directory) as cache:
        groups_by_key = cache.get_copy_groups()
    present_ids = defaultdict(list)
    for file_id, file in present_files.items():
        present_ids[compute_file_key(file["name"], file["sha256"])].append(file_id)
    copy_ids = {}
    for file_id, file in deleted_files.items():
        groups = groups_by_key.get(compute_file_key(file["name"], file["sha256"]), [])
        copy_ids[file_id] = [id_ for group in groups for key in group for id_ in present_ids[key]]
    return copy_ids


def read_user_labels(index: Index) -> Mapping[int, str]:
    """Return the user's labels for `index` by entry ID, without writing. "" means no category."""
    if not list_store_paths():
        return {}
    with closing(FileTracker(index.library, in_memory=True)) as tracker:
        if not tracker.store.get_records("label"):
            return {}
        file_ids = tracker.assign_file_ids(index, index.list_entries())
        labels = resolve_labels(tracker.store)
    return {entry_id: labels[key] for entry_id, key in file_ids.items() if key in labels}
