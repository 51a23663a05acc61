"""Editing of the user's categories and labels."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gluon_car.base.errors import UserError, require
from gluon_car.data.label_csv import clean_label, get_label_key, match_label_rows
from gluon_car.data.spreadsheets import Spreadsheet
from gluon_car.library.annotations.categories import create_category_records, repair_categories
from gluon_car.library.annotations.inheritance import (
    create_label_changes,
    propagate_labels_to_identical_files,
)
from gluon_car.library.annotations.store import RecordChanges, UndoEntry
from gluon_car.library.types import Entry
from gluon_car.server.services.shapes import (
    NotFoundError,
    ShapeRepository,
    get_shape_key,
    to_display_name,
)

NO_CATEGORY = ""  # the label of a shape that belongs to no category
_NO_CATEGORY_NAME = "None fits"  # how the page shows it
_MAX_TEXT_LENGTH = 100


@dataclass(frozen=True)
class LabelImport:
    labelled: int  # the number of shapes that the table labels
    unmatched: list[str]  # the table's paths that match no shape in the library
    undo_id: int | None  # None if nothing changed


class LabelService:
    """Edits categories and labels. Names with the same `get_label_key` are one category."""

    def __init__(self, repository: ShapeRepository) -> None:
        self._repository, self._annotations = repository, repository.annotations

    def get_category_prompts(self) -> dict[str, str]:
        """Return each category's text prompt by name, in order of creation."""
        records = self._annotations.get_records("category")
        names = sorted(records, key=lambda name: records[name]["place"])
        return {name: records[name]["words"] for name in names}

    def add_categories(self, names: Sequence[str]) -> None:
        """Create a category for each new name in `names`, with that name as its text prompt."""
        require(names, "expected at least one category name, got none")
        with self._annotations.open_transaction(write=True):
            new_names = {
                get_label_key(name): name
                for name in map(_normalize_category_name, names)
                if not self._find_category_name(name)
            }.values()
            require(
                new_names,
                f"expected a new category name, but each already exists: {', '.join(names)}",
            )
            self._annotations.apply_changes(
                create_category_records(self._annotations, {name: name for name in new_names}),
                UndoEntry(f"add {', '.join(new_names)}"),
            )

    def update_category(self, name: str, new_name: str, prompt: str, merge: bool = False) -> None:
        """Rename the category `name` to `new_name`, and set its text `prompt`, which can be empty.

        An unchanged prompt that equals `name` is renamed too. If `new_name` is another category,
        the labels are reassigned to it if `merge` is true; otherwise UserError is raised.
        """
        new_name = _normalize_category_name(new_name)
        prompt = prompt.strip() and _normalize_category_text(prompt)
        with self._annotations.open_transaction(write=True):
            record = self._get_category_record(name)
            former_names = [*record.get("former_names", []), name]
            if (target_name := self._find_category_name(new_name)) in (None, name):
                follows_name = prompt == record["words"] and prompt.casefold() == name.casefold()
                record = record | {"words": new_name if follows_name else prompt}
                description = f"edit {name}"
            elif merge:
                new_name, record = target_name, self._get_category_record(target_name)
                former_names += record.get("former_names", [])
                description = f"merge {name} into {new_name}"
            else:
                raise UserError(
                    f"cannot rename {name!r}: the category {target_name!r} already exists"
                )
            if new_name != name:
                record = record | {"former_names": sorted(set(former_names) - {new_name})}
            changes: RecordChanges = {
                ("category", name): None,
                ("category", new_name): record,
                **self._create_relabel_changes(name, new_name),
            }
            self._annotations.apply_changes(changes, UndoEntry(description))

    def remove_category(self, name: str) -> None:
        """Remove the category `name` and its labels. Raise NotFoundError if it does not exist."""
        with self._annotations.open_transaction(write=True):
            self._get_category_record(name)
            changes = {("category", name): None, **self._create_relabel_changes(name, None)}
            self._annotations.apply_changes(changes, UndoEntry(f"remove {name}"))

    def get_current_name(self, name: str) -> str:
        """Return the current name for a current or former `name`, or raise NotFoundError."""
        records = self._annotations.get_records("category")
        if name == NO_CATEGORY or name in records:
            return name
        for current_name, record in records.items():
            if name in record.get("former_names", ()):
                return current_name
        raise NotFoundError(f"category {name!r} does not exist")

    def label_shapes(
        self, keys: Sequence[str], label: str | None, create: bool = True
    ) -> int | None:
        """Assign `label` to the shapes `keys`, and return the undo step's ID, as `label_entries`.

        If `create` is false, `label` must be a current or former category name.
        """
        entries = [self._repository.get_entry(key) for key in keys]
        with self._annotations.open_transaction(write=True):
            if label and not create:
                label = self.get_current_name(label)
            return self.label_entries(entries, label)

    def label_entries(self, entries: Sequence[Entry], label: str | None) -> int | None:
        """Assign `label` to `entries`. A new label creates a category; None removes their labels.

        Returns the ID of the undo step, or None if nothing changed.
        """
        require(entries, "expected at least one shape to label, got none")
        if len(entries) == 1:
            subject = to_display_name(entries[0].name).rpartition("/")[2]
            shape_key = get_shape_key(entries[0])
        else:
            subject, shape_key = f"{len(entries):,} shapes", None
        with self._annotations.open_transaction(write=True):
            if label:
                label = self._find_category_name(label) or _normalize_category_name(label)
            description = (
                f"unlabel {subject}" if label is None else f"label {subject} as {label or 'none'}"
            )
            labels = dict.fromkeys(map(self._repository.get_file_id, entries), label)
            return self._set_labels(labels, UndoEntry(description, shape_key))

    def import_csv(self, path: Path, display_name: str) -> LabelImport:
        """Label the shapes that the `path,label` table at `path` lists, as one undo step."""
        spreadsheet = Spreadsheet(path, display_name)
        entries = {
            entry.name: entry for entry in self._repository.get_listing(refresh=True).entries
        }
        labels, unmatched_paths = match_label_rows(
            spreadsheet, self._repository.index.library, entries
        )
        with self._annotations.open_transaction(write=True):
            names_by_key: dict[str, str] = {}
            for label in dict.fromkeys(labels.values()):
                name = self._find_category_name(label) or _normalize_category_name(label)
                names_by_key.setdefault(get_label_key(label), name)
            labels_by_id = {
                self._repository.get_file_id(entries[name]): names_by_key[get_label_key(label)]
                for name, label in labels.items()
            }
            undo_id = self._set_labels(labels_by_id, UndoEntry(f"import {display_name}"))
        return LabelImport(len(labels), unmatched_paths, undo_id)

    def undo_change(self, step_id: int | None = None) -> UndoEntry:
        """Revert the undo step `step_id`, by default the newest, and return its entry."""
        with self._annotations.open_transaction(write=True):
            entry = self._annotations.undo_change(step_id)
            repair_categories(self._annotations)
            propagate_labels_to_identical_files(self._annotations)
            return entry

    def sync_with_index(self) -> None:
        """Record added, renamed, edited and deleted files. Call after a complete index update."""
        self._repository.get_listing(is_complete=True)

    def _set_labels(self, labels: Mapping[str, str | None], undo_entry: UndoEntry) -> int | None:
        """Set `labels`, by file ID, and create their categories. Call it in a transaction."""
        store = self._annotations
        categories = store.get_records("category")
        new_prompts = {label: "" for label in labels.values() if label and label not in categories}
        changes = {
            **create_category_records(store, new_prompts),
            **create_label_changes(store, labels),
        }
        step_id = store.apply_changes(changes, undo_entry)
        propagate_labels_to_identical_files(store)
        return step_id

    def _find_category_name(self, name: str) -> str | None:
        """Return the stored category name with the same label key as `name`, or None."""
        stored_names, key = (
            self._annotations.get_records("category"),
            get_label_key(clean_label(name)),
        )
        if name in stored_names:
            return name
        return next((other for other in stored_names if get_label_key(other) == key), None)

    def _get_category_record(self, name: str) -> dict[str, Any]:
        if record := self._annotations.get_records("category").get(name):
            return record
        raise NotFoundError(f"category {name!r} does not exist")

    def _create_relabel_changes(self, label: str, new_label: str | None) -> RecordChanges:
        return {
            ("label", file_id): {"label": new_label}
            for file_id, record in self._annotations.get_records("label").items()
            if record["label"] == label
        }


def _normalize_category_name(name: str) -> str:
    """Return `name` as training reads it from an exported table, or raise UserError if invalid."""
    name = _normalize_category_text(name)
    require(
        get_label_key(name) != get_label_key(_NO_CATEGORY_NAME),
        f"the name {_NO_CATEGORY_NAME!r} is reserved for shapes in no category",
        "choose another name",
    )
    require(
        not re.match(r"'[=+\-@]", name),
        f"a category name must not start with {name[:2]}, which escapes a formula in CSV",
        "remove the apostrophe",
    )
    return name


def _normalize_category_text(text: str) -> str:
    """Return `text` in NFC with whitespace collapsed, or raise UserError if it is invalid."""
    require(
        all(unicodedata.category(char) not in ("Cc", "Cs") for char in "".join(text.split())),
        f"a category name or prompt must not contain control characters, got {text!r}",
    )
    cleaned_text = clean_label(text)
    require(cleaned_text, f"a category name or prompt must not be empty or blank, got {text!r}")
    require(
        len(cleaned_text) <= _MAX_TEXT_LENGTH,
        f"a category name or prompt must have at most {_MAX_TEXT_LENGTH} characters, "
        f"got {len(cleaned_text)}",
    )
    return cleaned_text
