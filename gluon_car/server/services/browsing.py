"""Filtering, sorting, stacking, pagination and facet counts for the library's shapes."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple

from gluon_car.library.search.filters import ShapeFilter, get_longest_extent, to_directory_prefix
from gluon_car.library.types import Entry
from gluon_car.server.services.shapes import (
    IndexListing,
    NotFoundError,
    ShapeRepository,
    ShapeSummary,
    get_shape_key,
    to_display_name,
)
from gluon_car.server.services.suggestions import SuggestionService

_NO_STACKS: Mapping[int, int] = {}


@dataclass(frozen=True)
class ShapeFilters:
    """The query parameters of `/api/shapes` and `/api/facets`."""

    folder: str = ""  # a directory relative to the library; includes its subdirectories
    name: str = ""  # space-separated substrings that the path must contain
    format: str = ""
    smallest: float | None = None  # bounds on the longest of ShapeSummary.extents
    largest: float | None = None
    label: str | None = None  # the user's label; "" selects the shapes marked as in no category
    labelled: bool | None = None  # whether the user has labeled the shape
    proposed: str | None = None  # the suggested label of an unlabeled shape
    stack: str | None = None  # a shape's key; selects the files of its asset
    order: Literal["name", "newest", "largest", "smallest"] = "name"


@dataclass(frozen=True)
class ShapePage:
    total: int  # matching shapes on all pages
    shapes: list[ShapeSummary]
    files: int  # matching files on all pages; more than `total` if some are stacked
    stacks: dict[str, list[str]]  # the keys of a stack's matching files, by its listed shape's key


@dataclass(frozen=True)
class FacetCount:
    name: str
    shapes: int


@dataclass(frozen=True)
class Facets:
    """The number of shapes that each filter value would match, given the other filters."""

    folders: list[FacetCount]  # direct subdirectories of the selected directory
    formats: list[FacetCount]
    labels: list[FacetCount]
    unlabelled: int


class _CacheState(NamedTuple):
    """The part of the result caches' key that identifies the index, annotations and stacks."""

    listing: IndexListing
    annotation_revision: int
    stack_ids_identity: int  # BrowsingService keeps that object alive, so its `id` is unique


class BrowsingService:
    """Applies `ShapeFilters`, and caches results until the index or the annotations change."""

    def __init__(self, repository: ShapeRepository, suggestions: SuggestionService) -> None:
        self._repository, self._suggestions = repository, suggestions
        self._apply_filters_cached = lru_cache(8)(self._apply_filters)
        self._stack_entries_cached = lru_cache(2)(self._stack_entries)
        self._cached_state: _CacheState | None = None
        self._stack_ids: Mapping[int, int] = {}

    def get_page(self, filters: ShapeFilters, stacked: bool, offset: int, limit: int) -> ShapePage:
        """Return `limit` shapes matching `filters`, from `offset`; one per stack if `stacked`."""
        state = self._get_state()
        entries = self._apply_filters_cached(filters, state)
        cards, stacks = self._stack_entries_cached(filters, state) if stacked else (entries, {})
        page = cards[offset : offset + limit]
        keys_by_card = {
            get_shape_key(entry): list(map(get_shape_key, stacks[entry.id]))
            for entry in page
            if entry.id in stacks
        }
        summaries = self._repository.summarize_entries(page)
        return ShapePage(len(cards), summaries, len(entries), keys_by_card)

    def list_keys(self, filters: ShapeFilters, stacked: bool, offset: int, limit: int) -> list[str]:
        """Return the shape keys of `get_page(filters, stacked, offset, limit)`.

        Each stack is expanded to the keys of its matching files.
        """
        state = self._get_state()
        entries = self._apply_filters_cached(filters, state)
        cards, stacks = self._stack_entries_cached(filters, state) if stacked else (entries, {})
        page = cards[offset : offset + limit]
        return [get_shape_key(entry) for card in page for entry in stacks.get(card.id, [card])]

    def resolve_keys(self, keys: Sequence[str]) -> dict[str, str | None]:
        """Return the current key for each of `keys` that changed; None for a deleted file."""
        new_keys: dict[str, str | None] = {}
        for key in keys:
            try:
                new_keys[key] = get_shape_key(self._repository.get_entry(key))
            except NotFoundError:
                new_keys[key] = None
        return {key: new_key for key, new_key in new_keys.items() if new_key != key}

    def count_facets(self, filters: ShapeFilters) -> Facets:
        filters = replace(filters, order="name")  # directories are listed in the entries' order
        depth = to_directory_prefix(filters.folder).count("/")
        path_parts = (entry.name.split("/", depth + 1) for entry in self._select_entries(filters))
        directory_counts = Counter(parts[depth] for parts in path_parts if len(parts) > depth + 1)
        format_counts = Counter(
            entry.format for entry in self._select_entries(replace(filters, format=""))
        )
        labels = self._repository.get_labels()
        entries = self._select_entries(replace(filters, label=None, labelled=None, proposed=None))
        label_counts = Counter(labels[entry.id] for entry in entries if entry.id in labels)
        return Facets(
            folders=[
                FacetCount(to_display_name(name), count) for name, count in directory_counts.items()
            ],
            formats=[FacetCount(name, count) for name, count in format_counts.most_common()],
            labels=[FacetCount(name, count) for name, count in sorted(label_counts.items())],
            unlabelled=len(entries) - label_counts.total(),
        )

    def _get_state(self) -> _CacheState:
        repository = self._repository
        self._stack_ids = stack_ids = repository.get_stack_ids() or _NO_STACKS
        state = _CacheState(
            repository.get_listing(), repository.annotations.get_revision(), id(stack_ids)
        )
        if state != self._cached_state:
            # The caches' keys would keep old listings in memory.
            self._apply_filters_cached.cache_clear()
            self._stack_entries_cached.cache_clear()
            self._cached_state = state
        return state

    def _select_entries(self, filters: ShapeFilters) -> list[Entry]:
        return self._apply_filters_cached(filters, self._get_state())

    def _stack_entries(
        self, filters: ShapeFilters, state: _CacheState
    ) -> tuple[list[Entry], dict[int, list[Entry]]]:
        """Return the entries that match `filters`, one per stack, and the members of each stack.

        A stack is listed as its representative if that matches, and otherwise as its first match.
        The second result maps the listed entry's ID to the stack's matching entries.
        """
        entries, stack_ids = self._apply_filters_cached(filters, state), self._stack_ids
        members_by_stack = defaultdict(list)
        for entry in entries:
            if entry.id in stack_ids:
                members_by_stack[stack_ids[entry.id]].append(entry)
        stacks = {
            next((entry for entry in members if entry.id == stack_id), members[0]).id: members
            for stack_id, members in members_by_stack.items()
        }
        return [e for e in entries if e.id in stacks or e.id not in stack_ids], stacks

    def _apply_filters(self, filters: ShapeFilters, state: _CacheState) -> list[Entry]:
        """Return the entries of `state.listing` that match `filters`, sorted by `filters.order`."""
        labels = self._repository.get_labels()
        # The bounds are applied separately, because `smallest` can exceed `largest` during input.
        entries = ShapeFilter(
            filters.folder, filters.format, filters.label, filters.smallest
        ).select_entries(state.listing.entries, labels)
        entries = ShapeFilter(largest=filters.largest).select_entries(entries, labels)
        for term in _normalize_text(filters.name).split():
            entries = [entry for entry in entries if term in _normalize_text(entry.name)]
        if filters.labelled is not None:
            entries = [entry for entry in entries if (entry.id in labels) == filters.labelled]
        if filters.proposed is not None:
            ids = {entry.id for entry in self._suggestions.list_suggested_entries(filters.proposed)}
            entries = [entry for entry in entries if entry.id in ids]
        if filters.stack is not None:
            member_id, stack_ids = self._repository.get_entry(filters.stack).id, self._stack_ids
            stack_id = stack_ids.get(member_id, member_id)
            entries = [entry for entry in entries if stack_ids.get(entry.id, entry.id) == stack_id]
        if filters.order == "newest":
            return sorted(entries, key=lambda entry: entry.stat_signature[1], reverse=True)  # mtime
        if filters.order != "name":
            return sorted(entries, key=get_longest_extent, reverse=filters.order == "largest")
        return entries


def _normalize_text(text: str) -> str:
    """Case-fold `text` in NFC. macOS stores file names in NFD, while typed text is NFC."""
    return unicodedata.normalize("NFC", text).casefold()
