"""Category records, and the rule that every label names an existing category."""

from collections.abc import Mapping
from typing import Any

from gluon_car.library.annotations.store import AnnotationStore, RecordChanges, RecordKey


def create_category_records(store: AnnotationStore, prompts: Mapping[str, str]) -> RecordChanges:
    """Return the changes that append a category for each name in `prompts`."""
    records = store.get_records("category").values()
    last_position = max((record["place"] for record in records), default=0)
    return {
        ("category", name): {"words": prompts[name], "place": position}
        for position, name in enumerate(prompts, last_position + 1)
    }


def repair_categories(store: AnnotationStore) -> None:
    """Create each missing category of a label in `store`, and merge names that differ only in case.

    Call it after a merge or an undo, which can change a category without updating its labels.
    """
    with store.open_transaction(write=True):
        categories, names_by_key = store.get_records("category"), dict[str, str]()
        changes: dict[RecordKey, Any] = {}
        for name in sorted(categories, key=lambda name: categories[name]["place"]):
            if names_by_key.setdefault(name.casefold(), name) != name:
                changes["category", name] = None
        for file_id, record in store.get_records("label").items():
            if label := record["label"]:
                name = names_by_key.setdefault(label.casefold(), label)
                changes["label", file_id] = {"label": name}
        missing_names = [name for name in names_by_key.values() if name not in categories]
        changes |= create_category_records(store, dict.fromkeys(missing_names, ""))
        store.apply_changes(changes)
