"""Label inheritance: a file without its own label inherits that of its donor, a copy of the file.

A donor is stored by file ID, so renaming a category or undoing a label also affects the copies.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from gluon_car.library.annotations.identity import FileRecords, Inheritance
from gluon_car.library.annotations.store import AnnotationStore, RecordChanges, RecordKey

type LabelRecords = Mapping[str, Mapping[str, str | None]]  # by file ID; None means unlabeled
# Given deleted and present files, returns the IDs of each deleted file's verified present copies.
type CopyFinder = Callable[[FileRecords, FileRecords], Mapping[str, Collection[str]]]


def find_label_sources(files: FileRecords, records: LabelRecords) -> dict[str, str]:
    """Map the ID of each labeled file to the ID of the file whose label record applies to it.

    A file that has a label in `records` maps to itself. For any other file, the chain of donors in
    `files` is followed.
    """
    sources = {file_id: file_id for file_id in records}
    for file_id in [file_id for file_id, file in files.items() if file.get("donor")]:
        chain: dict[str, None] = {}
        current_id: str | None = file_id
        while (
            current_id
            and current_id in files
            and current_id not in sources
            and current_id not in chain
        ):
            chain[current_id] = None
            current_id = files[current_id].get("donor")
        if current_id in sources:
            sources |= dict.fromkeys(chain, sources[current_id])
    return {
        file_id: source_id
        for file_id, source_id in sources.items()
        if records[source_id]["label"] is not None
    }


def resolve_labels(store: AnnotationStore) -> dict[str, str]:
    """Return the own or inherited label of each labeled file in `store`, by file ID."""
    with store.open_transaction():
        files, records = store.get_records("file"), store.get_records("label")
    sources = find_label_sources(files, records)
    return {file_id: records[source_id]["label"] for file_id, source_id in sources.items()}


def create_label_changes(store: AnnotationStore, labels: Mapping[str, str | None]) -> RecordChanges:
    """Return the changes to `store` that set `labels`, which is keyed by file ID.

    After applying them, call `propagate_labels_to_identical_files`, so that a byte-identical copy
    without its own label inherits the new one. No other label changes.
    """
    files, records = store.get_records("file"), store.get_records("label")
    new_records: dict[str, Any] = {file_id: {"label": label} for file_id, label in labels.items()}
    hashes = {files[file_id]["sha256"] for file_id in labels}
    old_sources = find_label_sources(files, records)
    # Placeholders, so that the files that inherit from a target are found even if it is unlabeled.
    placeholders = {**records, **{file_id: {"label": ""} for file_id in labels}}
    for file_id, source_id in find_label_sources(files, placeholders).items():
        if source_id in labels and files[file_id]["sha256"] not in hashes:
            old_source_id = old_sources.get(file_id)
            new_records[file_id] = records[old_source_id] if old_source_id else {"label": None}
    return {("label", file_id): record for file_id, record in new_records.items()}


def propagate_labels_to_identical_files(store: AnnotationStore) -> None:
    """Set the donor of each never-labeled file in `store` to a labeled, byte-identical file."""
    with store.open_transaction(write=True):
        files = store.get_records("file")
        present_files = {key: file for key, file in files.items() if not file.get("deleted")}
        assign_label_donors(store, present_files, present_files)


def assign_label_donors(
    store: AnnotationStore, file_ids: Iterable[str], donors: FileRecords
) -> None:
    """Link each never-labeled file in `file_ids` to a labeled, byte-identical file in `donors`.

    A deleted donor is used only if no present one has that content. The last deleted is preferred.
    """
    files, records = store.get_records("file"), store.get_records("label")
    if not (sources := find_label_sources(files, records)):
        return
    labeled_ids = sorted(
        sources.keys() & donors.keys(), key=lambda key: (donors[key].get("deleted") or 0, key)
    )
    present_hashes = {file["sha256"] for file in donors.values() if not file.get("deleted")}
    sources_by_content = {
        donors[donor_id]["sha256"]: sources[donor_id]
        for donor_id in labeled_ids
        if not (donors[donor_id].get("deleted") and donors[donor_id]["sha256"] in present_hashes)
    }
    store.apply_changes(
        {
            ("file", file_id): files[file_id] | {"donor": source_id, "inherited": None}
            for file_id in file_ids
            if (source_id := sources_by_content.get(files[file_id]["sha256"]))
            and file_id not in sources
            and file_id not in records
        }
    )


def propagate_labels(store: AnnotationStore, donor_ids: Mapping[str, str]) -> None:
    """Make each unlabeled file in `donor_ids` (file ID to donor ID) inherit its donor's label."""
    with store.open_transaction(write=True):
        files, records = store.get_records("file"), store.get_records("label")
        sources = find_label_sources(files, records)
        changes: dict[RecordKey, Any] = {}
        for file_id, donor_id in donor_ids.items():
            if donor_id in sources and file_id not in sources:
                file = files[file_id]
                previous = Inheritance(donor=file.get("donor"), was_unlabeled=file_id in records)
                changes["file", file_id] = file | {"donor": donor_id, "inherited": previous}
                changes["label", file_id] = None
        store.apply_changes(changes)


def revert_label_propagation(store: AnnotationStore, donor_ids: Collection[str]) -> None:
    """Reverse `propagate_labels` for `donor_ids`, preserving labels that the user set later."""
    with store.open_transaction(write=True):
        records = store.get_records("label")
        changes: dict[RecordKey, Any] = {}
        for file_id, file in store.get_records("file").items():
            if (previous := file.get("inherited")) and file["donor"] in donor_ids:
                changes["file", file_id] = file | {"donor": previous["donor"], "inherited": None}
                if previous["was_unlabeled"] and file_id not in records:
                    changes["label", file_id] = {"label": None}
        store.apply_changes(changes)


def propagate_labels_to_copies(
    store: AnnotationStore, deleted_ids: Iterable[str], find_copies: CopyFinder
) -> None:
    """Pass the label of each of `deleted_ids` to its keeper or, without one, to all its copies."""
    files, keepers = store.get_records("file"), store.get_records("keeper")
    sources = find_label_sources(files, store.get_records("label"))
    present_files = {key: file for key, file in files.items() if not file.get("deleted")}
    passed_ids = {file["donor"] for file in present_files.values() if file.get("inherited")}
    deleted_files = {
        key: files[key] for key in deleted_ids if key in sources and key not in passed_ids
    }
    if not deleted_files:
        return
    donor_ids: dict[str, str] = {}
    for deleted_id, copy_ids in find_copies(deleted_files, present_files).items():
        for recipient_id in keepers.keys() & copy_ids or copy_ids:
            donor_ids.setdefault(recipient_id, deleted_id)
    propagate_labels(store, donor_ids)
