"""The user's choices of files to retain, and duplicate groups under those choices.

A `keeper` record is keyed by file ID, and is valid only while the file has the recorded `sha256`.
`members` lists the IDs of the copies that the user saw, or is None in a migrated record, whose
group needs one confirmation.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gluon_car.base.progress import ProgressCallback
from gluon_car.library.annotations.store import RecordKey
from gluon_car.library.duplicates.detection import find_duplicates
from gluon_car.library.duplicates.files import IndexView
from gluon_car.library.duplicates.results import DuplicateMember
from gluon_car.library.types import Entry

type KeeperRecords = Mapping[str, Any]  # by file ID
type KeeperChanges = dict[RecordKey, Any]  # None deletes a record


@dataclass(frozen=True)
class ReviewedGroup:
    """A duplicate group, measured and flagged relative to its keeper."""

    members: list[DuplicateMember]  # the keeper is first
    is_reviewed: bool  # whether the user chose the keeper, and has seen each of its copies

    @property
    def keeper(self) -> DuplicateMember:
        return self.members[0]

    @property
    def freeable_members(self) -> list[DuplicateMember]:
        return [member for member in self.members if member.freeable]


class KeeperChoices:
    """The user's valid keeper `records` for `entries`. `file_ids` maps entry IDs to file IDs."""

    def __init__(
        self, entries: Iterable[Entry], records: KeeperRecords, file_ids: Mapping[int, str]
    ) -> None:
        self._entries, self._file_ids = {entry.id: entry for entry in entries}, file_ids
        self._records: dict[int, dict[str, Any]] = {
            entry.id: record
            for entry in self._entries.values()
            if (record := records.get(file_ids[entry.id])) and record["sha256"] == entry.sha256
        }

    def list_chosen_ids(self) -> list[int]:
        """Return the entry IDs of the chosen files, the most recent choice first."""
        return sorted(self._records, key=lambda entry_id: -self._records[entry_id]["time"])

    def review_group(self, members: list[DuplicateMember]) -> ReviewedGroup:
        """Return the review state of `members`, to which these choices have been applied."""
        copies = _select_copies(members)
        seen_lists = [self._records[m.id]["members"] for m in copies if m.is_chosen]
        seen_ids = {file_id for seen in seen_lists for file_id in seen or ()}
        is_reviewed = members[0].is_chosen and seen_ids.issuperset(self._list_file_ids(copies))
        return ReviewedGroup(members, is_reviewed)

    def create_keeper_changes(self, members: list[DuplicateMember]) -> KeeperChanges:
        """Return the changes that retain `members[0]` instead of its copies.

        Scaled and mirrored members are not its copies, and keep their records.
        """
        copies = _select_copies(members)
        return {
            **self.create_clear_choice_changes(copies),
            **self._create_record_change(members[0], copies, time.time()),
        }

    def create_retain_all_changes(self, members: list[DuplicateMember]) -> KeeperChanges:
        """Return the record changes that retain all `members`, with the first as the reference."""
        # Each file is covered only by its own record, so an edit makes the group unreviewed.
        links = [member for member in members[1:] if member.is_link]
        changes = self._create_record_change(members[0], [members[0], *links], time.time())
        for member in members[1:]:
            if not member.is_link:
                choice_time = self._records.get(member.id, {}).get("time", 0)
                changes |= self._create_record_change(member, [member], choice_time)
        return changes

    def create_clear_choice_changes(self, members: Sequence[DuplicateMember]) -> KeeperChanges:
        """Return the changes that remove every choice among `members`."""
        return {("keeper", file_id): None for file_id in self._list_file_ids(members)}

    def _create_record_change(
        self, keeper: DuplicateMember, seen: Sequence[DuplicateMember], choice_time: float
    ) -> KeeperChanges:
        entry = self._entries[keeper.id]
        record = {"sha256": entry.sha256, "members": self._list_file_ids(seen), "time": choice_time}
        return {("keeper", self._file_ids[keeper.id]): record}

    def _list_file_ids(self, members: Sequence[DuplicateMember]) -> list[str]:
        return [self._file_ids[member.id] for member in members]


def find_reviewed_groups(
    index: IndexView,
    keeper_records: KeeperRecords,
    file_ids: Mapping[int, str],
    progress: ProgressCallback = lambda _: None,
) -> list[ReviewedGroup]:
    """Detect duplicates in `index`, and return the groups under the choices in `keeper_records`.

    `file_ids` maps entry IDs to file IDs. A group with an unmapped entry is omitted.
    """
    entries = [entry for entry in index.list_entries() if entry.id in file_ids]
    choices = KeeperChoices(entries, keeper_records, file_ids)
    report = find_duplicates(index, keep=choices.list_chosen_ids(), progress=progress)
    return [
        choices.review_group(group)
        for group in report.groups
        if all(member.id in file_ids for member in group)
    ]


def _select_copies(members: list[DuplicateMember]) -> list[DuplicateMember]:
    return [member for member in members if not member.relation or member.relation.is_copy]
