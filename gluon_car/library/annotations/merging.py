"""Import of annotations from the stores of other library paths that share files with a library.

For a moved library, a parent directory or a subdirectory, each record takes the latest change from
either store. A copied library imports the original's annotations once, and is then independent.
"""

import os
import posixpath
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gluon_car.base.errors import FormatError, UserError
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.base.paths import get_canonical_path
from gluon_car.library.annotations.categories import repair_categories
from gluon_car.library.annotations.identity import (
    FileMatcher,
    FileRecord,
    FileRecords,
    get_name_and_content,
    is_present,
)
from gluon_car.library.annotations.inheritance import find_label_sources
from gluon_car.library.annotations.location import list_store_paths
from gluon_car.library.annotations.store import AnnotationStore, RecordKey, RecordKind, UndoStep
from gluon_car.shapes.file_access import compute_content_hash, exists

_USER_RECORD_KINDS: tuple[RecordKind, ...] = ("category", "label", "keeper")
_MAX_SAMPLED_FILES = 20  # hashed to recognize a library under another path
_OUTSIDE_PREFIX = "../"  # of the name of a file that only a parent directory's store lists


def import_related_stores(
    store: AnnotationStore, library: Path, *, is_replaced: bool, by_content: bool = False
) -> None:
    """Import into `store` the records of each other changed store that lists files of `library`.

    Files are matched on disk by name and hash or, with `by_content`, by the hashes in `store`.
    `is_replaced` means that the inode of `library` has changed since `store` was last opened.
    """
    for path in list_store_paths():
        source_record = store.get_records("source").get(path.parent.name, {})
        # An unusable store is reported when its own library is opened.
        with suppress(UserError, OSError):
            version = path.stat().st_mtime_ns
            if path == store.path or (source_record.get("version") == version and not is_replaced):
                continue
            with closing(AnnotationStore(path, in_memory=True)) as source:
                importer = _create_importer(store, library, source, is_replaced, by_content)
                if importer:
                    with store.open_transaction(write=True):
                        importer.import_records()
                        source_record = {"version": version, "is_copy": importer.is_copy}
                        store.apply_changes({("source", path.parent.name): source_record})


def _create_importer(
    store: AnnotationStore,
    library: Path,
    source: AnnotationStore,
    is_replaced: bool,
    by_content: bool,
) -> _StoreImporter | None:
    """Return an importer of `source`'s records into `store`, the store of `library`.

    Returns None if `source` has no user edits, belongs to an unrelated library, or belongs to a
    copy that is now independent. `is_replaced` and `by_content` are as in `import_related_stores`.
    """
    if not _get_last_edit_time(source):
        return None
    source_library = get_canonical_path(Path(source.get_records("about")["library"]))
    source_files = _list_present_files(source)
    sample = source_files[:: len(source_files) // _MAX_SAMPLED_FILES + 1]
    source_exists = _is_at_least_half_true(
        [exists(source_library / file["name"]) for file in sample]
    )
    has_same_names = not by_content and _is_at_least_half_true(
        [_has_matching_file(library, file) for file in sample]
    )
    is_nested = library.is_relative_to(source_library) or source_library.is_relative_to(library)
    if source_library == library or (is_nested and (source_exists or not has_same_names)):
        return _StoreImporter(
            store, source, Path(os.path.relpath(source_library, library)).as_posix()
        )
    if not (has_same_names or (by_content and _has_same_content(store, source))):
        return None
    links = [
        link
        for first, second in ((store, source), (source, store))
        if (link := first.get_records("source").get(second.path.parent.name))
    ]
    if links and is_replaced:
        return _StoreImporter(store, source, has_same_names=has_same_names)
    if links and source_exists:
        return None
    is_copy = source_exists or any(link["is_copy"] for link in links)
    return _StoreImporter(store, source, is_copy=is_copy, has_same_names=has_same_names)


@dataclass
class _StoreImporter:
    """Copies the records of `source` into `store`, under `store`'s names and file IDs."""

    store: AnnotationStore
    source: AnnotationStore
    source_prefix: str = "."  # the source's directory, relative to the library
    is_copy: bool = False  # if true, files get new IDs, and no record of `store` is replaced
    has_same_names: bool = True  # if false, only the content identifies a file

    def import_records(self) -> None:
        store, source = self.store, self.source
        last_edit_time = _get_last_edit_time(store)
        files = self._translate_files()
        self._file_ids = self._map_file_ids(files)
        changes: dict[RecordKey, Any] = {}
        times: dict[RecordKey, int] = {}
        for kind in (*_USER_RECORD_KINDS, "file"):
            own_times = store.get_change_times(kind)
            records = files if kind == "file" else source.get_records(kind)
            for source_key, change_time in source.get_change_times(kind).items():
                if record := self._translate_record(kind, source_key, records.get(source_key)):
                    record_key, value = record
                    own_time = own_times.get(record_key[1])
                    if own_time is None or (change_time > own_time and not self.is_copy):
                        changes[record_key], times[record_key] = value, change_time
        for source_id, file in files.items():
            self._merge_known_file(source_id, file, changes)
        if not self.is_copy:
            own_links = store.get_records("source")
            for name, link in source.get_records("source").items():
                changes["source", name] = own_links.get(name, link | {"version": None})
        store.apply_changes(changes, times=times)
        repair_categories(store)
        is_newer = _get_last_edit_time(source) > last_edit_time and not self.is_copy
        if is_newer or not last_edit_time:
            self._import_undo_log()

    def _translate_files(self) -> FileRecords:
        """Return `source`'s file records by file ID, with names relative to the library.

        A file outside the library is included only if it is labeled, and is marked as deleted.
        """
        source_files = self.source.get_records("file")
        labeled_ids = find_label_sources(source_files, self.source.get_records("label"))
        library = Path(self.store.get_records("about")["library"]).as_posix()
        root, now, files = library.rstrip("/") + "/", time.time_ns(), {}
        for file_id, file in source_files.items():
            if file["name"].startswith(_OUTSIDE_PREFIX) and self.source_prefix != ".":
                continue  # the source has only a snapshot of it
            path = posixpath.normpath(posixpath.join(root, self.source_prefix, file["name"]))
            if path.startswith(root):
                files[file_id] = file | {"name": path.removeprefix(root), "entry": None}
            elif file_id in labeled_ids:  # it may be a donor
                name = _OUTSIDE_PREFIX + file["name"]
                files[file_id] = file | {"name": name, "entry": None, "deleted": now}
        return files

    def _map_file_ids(self, files: FileRecords) -> dict[str, str]:
        """Map each source file ID in `files` to an existing or new file ID of `store`."""
        own_files = self.store.get_records("file")
        # A copy's files get new IDs, since a parent directory can hold both.
        new_ids = {
            key: compute_fingerprint([self.store.path.parent.name, key]) if self.is_copy else key
            for key in files
        }
        matcher = FileMatcher(
            {key: file for key, file in files.items() if is_present(key, file)}, own_files
        )
        for source_id, file_id in new_ids.items():
            if file_id in own_files:
                matcher.left.pop(source_id, None)
                del matcher.right[file_id]
        matcher.match_by_value(get_name_and_content, is_present)
        if self.has_same_names:
            matcher.match_by_value(lambda file: file["name"], is_present)
        # If both names exist, they are two copies rather than one renamed file.
        library = Path(self.store.get_records("about")["library"])
        matcher.match_by_content(lambda _, f: is_present(_, f) and not exists(library / f["name"]))
        matcher.left = {k: f for k, f in matcher.left.items() if not exists(library / f["name"])}
        matcher.match_by_content(is_present)
        return new_ids | matcher.matches

    def _translate_record(
        self, kind: RecordKind, key: str, value: Any
    ) -> tuple[RecordKey, Any] | None:
        """Return `key` and `value` with the file IDs of `store`, or None for an unimported file."""
        file_ids = self._file_ids
        if kind == "category":
            return (kind, key), value
        if key not in file_ids:
            return None
        if kind == "keeper" and value and value["members"]:
            value = value | {"members": [file_ids.get(key, key) for key in value["members"]]}
        if kind == "file":
            value = value | {"donor": file_ids.get(value.get("donor")), "inherited": None}
            if not self.has_same_names:
                value["deleted"] = value.get("deleted") or time.time_ns()
        return (kind, file_ids[key]), value

    def _merge_known_file(
        self, source_id: str, file: FileRecord, changes: dict[RecordKey, Any]
    ) -> None:
        """If `store` already lists `source_id`, preserve its entry link and donor in `changes`."""
        file_id = self._file_ids[source_id]
        if not (own_file := self.store.get_records("file").get(file_id)):
            return
        is_same_record = file_id == source_id and self.has_same_names
        merged_file = changes.get(("file", file_id), own_file) if is_same_record else own_file
        donor_id = merged_file.get("donor") or self._file_ids.get(file.get("donor") or "")
        merged_file = merged_file | {"entry": own_file.get("entry")}
        changes["file", file_id] = merged_file | ({"donor": donor_id} if donor_id else {})

    def _import_undo_log(self) -> None:
        steps = []
        for entry, old_values in self.source.list_undo_steps().values():
            records = (self._translate_record(*key, value) for key, value in old_values.items())
            if translated_values := dict(filter(None, records)):
                steps.append(UndoStep(entry, translated_values))
        self.store.replace_undo_log(steps)


def _get_last_edit_time(store: AnnotationStore) -> int:
    """Return the time of the user's last change in `store`, or 0 if there has been none."""
    return max(max(store.get_change_times(kind).values(), default=0) for kind in _USER_RECORD_KINDS)


def _list_present_files(store: AnnotationStore) -> list[FileRecord]:
    """Return the records of the present files in `store`, or all records if none is present."""
    files: Mapping[str, FileRecord] = store.get_records("file")
    return [file for file in files.values() if is_present(None, file)] or list(files.values())


def _has_matching_file(library: Path, file: FileRecord) -> bool:
    try:
        path = library / file["name"]
        return exists(path) and compute_content_hash(path) == file["sha256"]
    except OSError, FormatError:
        return False


def _has_same_content(store: AnnotationStore, source: AnnotationStore) -> bool:
    """Return whether at least half of the file hashes in `store` are in `source`, or vice versa."""
    smaller, larger = sorted(
        ({file["sha256"] for file in _list_present_files(each)} for each in (store, source)),
        key=len,
    )
    return _is_at_least_half_true([sha256 in larger for sha256 in smaller])


def _is_at_least_half_true(conditions: list[bool]) -> bool:
    return any(conditions) and sum(conditions) >= len(conditions) / 2
