"""Review of duplicate groups: listing them, choosing the files to retain, and CSV export."""

import threading
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from gluon_car.base.atomic_write import encode_csv
from gluon_car.base.errors import BadFileError, require
from gluon_car.base.messages import Interface
from gluon_car.base.progress import Stage
from gluon_car.library.annotations.store import UndoEntry
from gluon_car.library.types import Entry
from gluon_car.server.services.duplicate_detection import DetectionState, DuplicateDetector
from gluon_car.server.services.duplicate_stacks import compute_stack_ids
from gluon_car.server.services.jobs import JobStatus
from gluon_car.server.services.shapes import (
    IndexListing,
    NotFoundError,
    ShapeRepository,
    ShapeSummary,
    get_millimeters_per_unit,
    get_shape_key,
    to_display_name,
)
from gluon_car.server.services.watcher import IndexWatcher

if TYPE_CHECKING:
    from gluon_car.library import duplicates
    from gluon_car.library.duplicates.reviews import KeeperChanges, KeeperChoices, ReviewedGroup

type _Members = list[duplicates.DuplicateMember]
type _ChoiceKey = tuple[tuple[int, ...], tuple[int, ...]]  # a group's IDs, and the chosen ones


@dataclass(frozen=True)
class DuplicateMember:
    """A file of a duplicate group, compared with the group's retained file (the keeper)."""

    shape: ShapeSummary
    relation: str | None  # None for the keeper
    deviation: float  # maximum surface distance, in the units of the keeper's `size`
    bytes: int
    freeable: int  # the bytes that deleting it frees, or 0 if that could lose data
    is_link: bool  # a link cannot be the keeper
    is_chosen: bool  # whether the user chose to retain it
    notes: list[str]  # its scale, and why deleting it may lose data or free no space


@dataclass(frozen=True)
class DuplicateGroup:
    number: int  # as in the CSV
    members: list[DuplicateMember]  # the first is the suggested keeper
    chosen: str | None  # the key of the keeper, if the user chose it
    is_reviewed: bool  # False until a keeper is chosen, and again after a copy is added


@dataclass(frozen=True)
class DuplicateGroupPage:
    activity: JobStatus  # until its stage is Done, the groups are from the previous detection
    total: int
    reviewed: int
    freeable: int  # bytes, under the chosen keepers
    remeshed: int  # bytes of remeshed copies, which are never freeable
    unchecked: list[str]  # an error message for each candidate that could not be compared
    groups: list[DuplicateGroup]


@dataclass(frozen=True)
class ShapeDuplicates:
    working: bool  # detection is still running, so `shapes` may be incomplete
    shapes: list[ShapeSummary]


class _ReviewState(NamedTuple):
    """The detected groups, limited to current entries and with the user's keepers applied."""

    state: DetectionState
    entries: dict[int, Entry]  # of the members, in the order of detection
    choices: KeeperChoices
    groups: list[ReviewedGroup]
    errors: list[BadFileError]


class DuplicateService:
    """Lists, stacks and exports duplicate groups, and stores the user's choice of files to retain.

    In each method, `related` selects the groups that include scaled and mirrored shapes.
    """

    def __init__(self, repository: ShapeRepository, watcher: IndexWatcher) -> None:
        self._repository, self._watcher = repository, watcher
        self._detectors = {
            related: DuplicateDetector(
                repository.index, related, watcher.is_indexing, self._list_chosen_ids
            )
            for related in (False, True)
        }
        self._review_lock = threading.Lock()
        # For each `related`: the detected groups, and those that are rebuilt for chosen keepers.
        self._rebuilt_groups: dict[bool, tuple[object, dict[_ChoiceKey, _Members]]] = {}
        self._stacks: tuple[object, object, dict[int, int]] = None, None, {}
        self._is_automatic = False

    def enable_automatic_detection(self) -> None:
        """Make `get_stack_ids` start a detection whenever the last result is stale."""
        self._is_automatic = True

    def close(self) -> None:
        self._is_automatic = False
        for detector in self._detectors.values():
            detector.close()

    def list_groups(
        self, related: bool, offset: int, limit: int, unreviewed: bool = False
    ) -> DuplicateGroupPage:
        review = self._load_review(related)
        numbered = [
            (number, group)
            for number, group in enumerate(review.groups, 1)
            if not (unreviewed and group.is_reviewed)
        ]
        members = [member for group in review.groups for member in group.members]
        positions = {entry_id: position for position, entry_id in enumerate(review.entries)}
        return DuplicateGroupPage(
            activity=review.state.status,
            total=len(review.groups),
            reviewed=sum(group.is_reviewed for group in review.groups),
            freeable=sum(member.freeable for member in members),
            remeshed=sum(member.remeshed for member in members),
            unchecked=[to_display_name(error.format(Interface.PAGE)) for error in review.errors],
            groups=[
                self._to_response_group(number, group, review.entries, positions)
                for number, group in numbered[offset : offset + limit]
            ],
        )

    def list_reviewed_groups(self) -> list[ReviewedGroup]:
        """Return the last completed detection's groups, with the user's keepers applied."""
        return self._load_review(related=False).groups

    def get_detection_status(self) -> JobStatus:
        """Return the status of duplicate detection, after starting it if its result is stale."""
        return self._detectors[False].poll_state().status

    def list_shape_duplicates(self, key: str) -> ShapeDuplicates:
        """Return the duplicates of the shape `key`. Byte-identical files need no detection."""
        shape_entry, listing = self._repository.get_entry(key), self._repository.get_listing()
        state = self._detectors[False].poll_state()
        entries, groups = _resolve_groups(state, listing)
        copies = [entries[member.id] for member in _find_group(shape_entry, groups)]
        copies += listing.find_entries_by_content(shape_entry.sha256)
        copies_by_id = {entry.id: entry for entry in copies if entry.id != shape_entry.id}
        return ShapeDuplicates(
            working=state.status.stage not in (Stage.DONE, Stage.FAILED),
            shapes=self._repository.summarize_entries(list(copies_by_id.values())),
        )

    def get_stack_ids(self) -> dict[int, int]:
        """Return `compute_stack_ids` of the index, cached until the listing or groups change."""
        detector, listing = self._detectors[False], self._repository.get_listing()
        should_poll = self._is_automatic and listing.entries and not self._watcher.is_indexing()
        state = detector.poll_state(retry=False) if should_poll else detector.get_state()
        cached_listing, cached_groups, stack_ids = self._stacks
        if cached_listing is not listing or cached_groups is not state.groups:
            stack_ids = compute_stack_ids(listing.entries, _resolve_groups(state, listing)[1])
            self._stacks = listing, state.groups, stack_ids
        return stack_ids

    def set_retained_file(self, key: str, related: bool) -> int | None:
        """Make the shape `key` the keeper of its copies. Return the undo step's ID, if any."""
        from gluon_car.library.duplicates.keepers import apply_keepers

        entry, choices, members = self._load_group(key, related)
        name = to_display_name(entry.name)
        require(
            not any(member.is_link for member in members if member.id == entry.id),
            f"cannot retain {name}: expected a regular file, got a symbolic link",
            "select the link's target",
        )
        errors: list[BadFileError] = []
        (members,) = apply_keepers(self._repository.index, [members], [entry.id], errors)
        if errors:
            raise errors[0]
        return self._apply_keeper_changes(choices.create_keeper_changes(members), f"Keep {name}")

    def retain_all_files(self, key: str, related: bool) -> int | None:
        """Retain every file in the group of the shape `key`. Return the undo step's ID, if any."""
        entry, choices, members = self._load_group(key, related)
        name = f"Keep all copies of {to_display_name(entry.name)}"
        return self._apply_keeper_changes(choices.create_retain_all_changes(members), name)

    def clear_retained_files(self, key: str, related: bool) -> int | None:
        """Clear the keepers in the group of the shape `key`. Return the undo step's ID, if any."""
        entry, choices, members = self._load_group(key, related)
        name = f"Clear the choice for {to_display_name(entry.name)}"
        return self._apply_keeper_changes(choices.create_clear_choice_changes(members), name)

    def export_csv(self, related: bool) -> bytes:
        """Return the duplicate groups as CSV, with the report's columns and a `reviewed` column.

        `related` includes scaled and mirrored shapes. Raises UserError unless detection is
        complete.
        """
        from gluon_car.library.duplicates import DuplicateReport
        from gluon_car.reports.duplicates import generate_csv_rows

        state, _, _, groups, errors = self._load_review(related)
        require(
            state.status.stage is Stage.DONE,
            state.status.problem
            or f"cannot export duplicates: expected detection stage Done, got {state.status.stage}",
        )
        header, *rows = generate_csv_rows(DuplicateReport([g.members for g in groups], errors))
        column = ["yes" if group.is_reviewed else "no" for group in groups for _ in group.members]
        rows = [(*row, reviewed) for row, reviewed in zip(rows, column, strict=True)]
        return encode_csv([(*header, "reviewed"), *rows])

    def refresh_detection_if_labeled(self) -> None:
        """Refresh a stale detection if labels exist, since only verified copies inherit labels."""
        has_labels = bool(self._repository.annotations.get_records("label"))
        if has_labels and not self._watcher.is_indexing():
            self._detectors[False].poll_state(retry=False)

    def _list_chosen_ids(self) -> list[int]:
        return self._load_choices(self._repository.get_listing().entries).list_chosen_ids()

    def _load_choices(self, entries: Collection[Entry]) -> KeeperChoices:
        from gluon_car.library.duplicates.reviews import KeeperChoices

        file_ids = {entry.id: self._repository.get_file_id(entry) for entry in entries}
        return KeeperChoices(entries, self._repository.annotations.get_records("keeper"), file_ids)

    def _apply_keeper_changes(self, changes: KeeperChanges, name: str) -> int | None:
        """Store `changes` as the undo step `name`. Return its ID, or None if nothing changed."""
        return self._repository.annotations.apply_changes(changes, UndoEntry(name))

    def _load_group(self, key: str, related: bool) -> tuple[Entry, KeeperChoices, _Members]:
        entry, review = self._repository.get_entry(key), self._load_review(related)
        if not (members := _find_group(entry, [group.members for group in review.groups])):
            raise NotFoundError(f"{to_display_name(entry.name)} is not in any duplicate group")
        return entry, review.choices, members

    def _load_review(self, related: bool) -> _ReviewState:
        from gluon_car.library.duplicates.keepers import apply_keepers

        state = self._detectors[related].poll_state()
        entries, groups = _resolve_groups(state, self._repository.get_listing())
        choices, errors = self._load_choices(entries.values()), list(state.unchecked)
        keep = choices.list_chosen_ids()
        ranks = {entry_id: rank for rank, entry_id in enumerate(keep)}
        keys = [
            (ids, tuple(sorted(ranks.keys() & ids, key=ranks.__getitem__)))
            for ids in (tuple(member.id for member in group) for group in groups)
        ]
        with self._review_lock:
            detected_groups, rebuilt = self._rebuilt_groups.get(related, (None, {}))
            if detected_groups is state.groups:
                groups = [rebuilt.get(key) or g for key, g in zip(keys, groups, strict=True)]
            groups = apply_keepers(self._repository.index, groups, keep, errors)
            self._rebuilt_groups[related] = state.groups, dict(zip(keys, groups, strict=True))
        reviewed_groups = [choices.review_group(group) for group in groups if group]
        return _ReviewState(state, entries, choices, reviewed_groups, errors)

    def _to_response_group(
        self,
        number: int,
        group: ReviewedGroup,
        entries: dict[int, Entry],
        positions: dict[int, int],
    ) -> DuplicateGroup:
        # Sorting by detection order keeps the members' order stable when the keeper changes.
        members = sorted(group.members, key=lambda member: positions[member.id])
        summaries = self._repository.summarize_entries([entries[member.id] for member in members])
        keeper_entry = entries[group.keeper.id]
        response_members = [
            DuplicateMember(
                shape=summary,
                relation=member.relation,
                deviation=member.deviation * get_millimeters_per_unit(keeper_entry),
                bytes=member.bytes,
                freeable=member.freeable,
                is_link=member.is_link,
                is_chosen=member.is_chosen,
                notes=member.notes,
            )
            for summary, member in zip(summaries, members, strict=True)
        ]
        chosen_key = get_shape_key(keeper_entry) if group.keeper.is_chosen else None
        return DuplicateGroup(number, response_members, chosen_key, group.is_reviewed)


def _resolve_groups(
    state: DetectionState, listing: IndexListing
) -> tuple[dict[int, Entry], list[_Members]]:
    """Return the members' entries by ID, and `state.groups` without files changed in `listing`.

    A group whose first member has changed is omitted, since the relations refer to that member.
    """
    entries = {
        entry_id: entry
        for entry_id, key in state.shape_keys.items()
        if (entry := listing.find_entry_by_key(key))
        and entry.id == entry_id
        and not entry.is_missing
    }
    groups = (
        [member for member in group if member.id in entries]
        for group in state.groups
        if group[0].id in entries
    )
    return entries, [group for group in groups if len(group) > 1]


def _find_group(target: Entry, groups: list[_Members]) -> _Members:
    """Return the group that contains `target`, or an empty list."""
    return next((group for group in groups if any(m.id == target.id for m in group)), [])
