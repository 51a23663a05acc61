"""Label suggestions for unlabeled shapes, least confident first (uncertainty sampling)."""

import threading
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gluon_car.base.atomic_write import encode_csv
from gluon_car.library.constants import SIGLIP
from gluon_car.library.label_prediction import Category, LabelPredictions
from gluon_car.library.types import Entry
from gluon_car.runtime.prediction import LabelProbability
from gluon_car.server.services.labels import NO_CATEGORY, LabelService
from gluon_car.server.services.shapes import (
    NotFoundError,
    ShapeRepository,
    ShapeSummary,
    get_shape_key,
)


@dataclass(frozen=True)
class LabelSuggestion:
    shape: ShapeSummary
    label: str  # "" if the shape matches no category
    candidates: list[LabelProbability]


@dataclass(frozen=True)
class CategoryCounts:
    name: str
    words: str  # the category's text prompt
    labelled: int  # shapes that the user has labeled with it
    proposed: int  # unlabeled shapes for which it is suggested


@dataclass(frozen=True)
class SuggestionQueue:
    categories: list[CategoryCounts]
    unplaced: CategoryCounts  # the shapes in no category
    shapes: int  # in the library
    waiting: int  # the number of suggestions in the whole queue
    proposals: list[LabelSuggestion]  # the head of the queue
    undo: str | None  # the description of the change that an undo would revert


class _SuggestionSnapshot(NamedTuple):
    """The suggestions for one revision of the index and the annotations."""

    category_names: list[str]  # of the categories that have a usable prompt or examples
    predictions: LabelPredictions | None  # None if there is no such category, or no shape
    unlabeled_rows: list[int]  # indices into `predictions`, in queue order
    suggested_labels: list[str]  # one for each row of `predictions`
    labeled_counts: Counter[str]


class SuggestionService:
    """Predicts labels from the categories' prompts and examples, and caches the predictions."""

    def __init__(self, repository: ShapeRepository, labels: LabelService) -> None:
        self._repository, self._labels = repository, labels
        self._lock = threading.Lock()
        self._snapshot: _SuggestionSnapshot | None = None
        self._snapshot_revisions: tuple[int, int] | None = None

    def get_queue(
        self, category: str | None = None, limit: int = 24, first_key: str = ""
    ) -> SuggestionQueue:
        """Return the first `limit` suggestions, filtered by `category` unless it is None.

        The unlabeled shape with the key `first_key`, if any, is moved or added to the front.
        """
        snapshot = self._get_snapshot()
        labels = snapshot.suggested_labels
        suggested_counts = Counter(labels[row] for row in snapshot.unlabeled_rows)
        rows = [row for row in snapshot.unlabeled_rows if category in (None, labels[row])]

        def get_counts(name: str, prompt: str = "") -> CategoryCounts:
            labeled_count = snapshot.labeled_counts[name]
            return CategoryCounts(name, prompt, labeled_count, suggested_counts[name])

        prompts = self._labels.get_category_prompts()
        undo_entry = self._repository.annotations.get_last_undo_entry()
        return SuggestionQueue(
            categories=[get_counts(name, prompt) for name, prompt in prompts.items()],
            unplaced=get_counts(NO_CATEGORY),
            shapes=len(self._repository.get_listing().entries),
            waiting=len(rows),
            proposals=self._create_suggestions(snapshot, rows[:limit], first_key),
            undo=undo_entry.name if undo_entry else None,
        )

    def list_suggested_entries(self, category: str) -> list[Entry]:
        """Return the unlabeled entries for which `category` is suggested."""
        return [entry for entry, label in self._list_suggestions() if label == category]

    def accept_suggestions(self, category: str, skipped_keys: Collection[str] = ()) -> None:
        """Assign `category` to the shapes for which it is suggested, except `skipped_keys`."""
        category, skipped_ids = self._labels.get_current_name(category), set()
        for key in skipped_keys:
            with suppress(NotFoundError):
                skipped_ids.add(self._repository.get_entry(key).id)
        entries = self.list_suggested_entries(category)
        keys = [get_shape_key(entry) for entry in entries if entry.id not in skipped_ids]
        self._labels.label_shapes(keys, category, create=False)

    def export_csv(self, include_suggestions: bool = False) -> bytes:
        """Return a `path,label` CSV of the user's labels, and suggestions if `include_suggestions`.

        Shapes in no category are omitted.
        """
        entries = self._repository.get_listing(refresh=True).entries
        user_labels = self._repository.get_labels()
        library_directory = self._repository.index.library
        suggestions = self._list_suggestions() if include_suggestions else []
        suggested_labels = {entry.id: label for entry, label in suggestions}
        rows = [("path", "label")]
        for entry in entries:
            if label := user_labels.get(entry.id, suggested_labels.get(entry.id)):
                rows.append((str(library_directory / entry.name), label))
        return encode_csv(rows)

    def _list_suggestions(self) -> list[tuple[Entry, str]]:
        """Return each unlabeled entry with its suggested label, in queue order."""
        snapshot = self._get_snapshot()
        entries = snapshot.predictions.entries if snapshot.predictions else ()
        return [(entries[row], snapshot.suggested_labels[row]) for row in snapshot.unlabeled_rows]

    def _create_suggestions(
        self, snapshot: _SuggestionSnapshot, rows: list[int], first_key: str
    ) -> list[LabelSuggestion]:
        if not (predictions := snapshot.predictions):
            return []
        entries = predictions.entries
        if first_key and (
            first_entry := self._repository.get_listing().find_entry_by_key(first_key)
        ):
            first_rows = [
                row for row in snapshot.unlabeled_rows if entries[row].id == first_entry.id
            ]
            rows = list(dict.fromkeys(first_rows + rows))
        summaries = self._repository.summarize_entries([entries[row] for row in rows])
        suggestions = []
        for row, summary in zip(rows, summaries, strict=True):
            names = [snapshot.category_names[index] for index in predictions.category_indices[row]]
            probabilities = predictions.probabilities[row].tolist()
            candidates = list(map(LabelProbability, names, probabilities, strict=True))
            suggestions.append(LabelSuggestion(summary, snapshot.suggested_labels[row], candidates))
        return suggestions

    def _get_snapshot(self) -> _SuggestionSnapshot:
        with self._lock:
            revisions = (
                self._repository.get_listing().revision,
                self._repository.annotations.get_revision(),
            )
            if not self._snapshot or self._snapshot_revisions != revisions:
                self._snapshot, self._snapshot_revisions = self._compute_snapshot(), revisions
            return self._snapshot

    def _compute_snapshot(self) -> _SuggestionSnapshot:
        index, user_labels = self._repository.index, self._repository.get_labels()
        entries, example_ids = self._repository.get_listing().entries, defaultdict(list)
        for entry_id, label in user_labels.items():
            example_ids[label].append(entry_id)
        labeled_counts = Counter({name: len(ids) for name, ids in example_ids.items()})

        supports_text, categories = SIGLIP in index.encoders(), []
        for name, prompt in self._labels.get_category_prompts().items():
            usable_prompt = prompt if supports_text and any(map(str.isalnum, prompt)) else None
            if usable_prompt or example_ids[name]:
                categories.append(Category(name, usable_prompt, example_ids[name]))
        if not (entries and categories):
            return _SuggestionSnapshot([], None, [], [], labeled_counts)

        predictions = index.predict_labels(categories)
        names = [category.name for category in categories]
        is_accepted = predictions.is_accepted
        label_indices = np.where(is_accepted, predictions.category_indices[:, 0], len(names))
        labels = np.array([*names, NO_CATEGORY], object)[label_indices].tolist()
        # Shapes that match no category are sorted last, because they can be the majority.
        order = np.lexsort((predictions.probabilities[:, 0], ~is_accepted)).tolist()
        rows = [row for row in order if predictions.entries[row].id not in user_labels]
        return _SuggestionSnapshot(names, predictions, rows, labels, labeled_counts)
