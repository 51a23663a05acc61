"""Stable file IDs: matching the recorded files with the entries of an index."""

import os
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NotRequired, TypedDict

from gluon_car.library.types import Entry

CONTENT_HASH_LENGTH = 16  # hex digits of the SHA-256 in a shape key


class Inheritance(TypedDict):
    """The state of a file before it inherited the label of a deleted copy."""

    donor: str | None
    was_unlabeled: bool  # whether the user had removed its label


class FileRecord(TypedDict):
    """The last known state of one file. Its key in the store is its file ID."""

    name: str
    sha256: str
    entry: NotRequired[str | None]  # see `get_entry_link`
    deleted: NotRequired[int | None]  # when its deletion was detected, in Unix nanoseconds
    keys: NotRequired[list[str]]  # its latest former shape keys
    donor: NotRequired[str | None]  # ID of the file whose label it inherits if it has none
    inherited: NotRequired[Inheritance | None]


type FileRecords = Mapping[str, FileRecord]


def compute_shape_key(name: str, sha256: str) -> str:
    """Return the key "<`sha256` prefix>-<hash of `name`>", which is stable across rebuilds."""
    return f"{sha256[:CONTENT_HASH_LENGTH]}-{hash_name(name)}"


def hash_name(name: str) -> str:
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def get_entry_link(index_identity: str | None, entry: Entry) -> str | None:
    """Return a globally unique identifier of `entry`, or None if `index_identity` is None."""
    return index_identity and f"{index_identity}:{entry.id}"


def is_linked_to_index(file: FileRecord, index_identity: str | None) -> bool:
    return (file.get("entry") or "").partition(":")[0] == index_identity


class FileMatcher[L: Hashable, R: Hashable]:
    """Pairs the keys of two mappings of files, one to one, in passes of decreasing priority."""

    def __init__(self, left: Mapping[L, FileRecord], right: Mapping[R, FileRecord]) -> None:
        self.left, self.right = dict(left), dict(right)  # the unmatched files
        self.matches: dict[L, R] = {}

    def add_match(self, left_key: L, right_key: R) -> None:
        self.matches[left_key] = right_key
        del self.left[left_key], self.right[right_key]

    def match_by_value(
        self,
        get_value: Callable[[FileRecord], Hashable],
        is_eligible: Callable[[R, FileRecord], object] = lambda *_: True,
    ) -> None:
        """Pair the unmatched files for which `get_value` returns equal values other than None.

        `is_eligible` filters the files of `right`.
        """
        left_keys: dict[Hashable, deque[L]] = defaultdict(deque)
        for left_key, file in self.left.items():
            left_keys[get_value(file)].append(left_key)
        left_keys.pop(None, None)
        for right_key, file in list(self.right.items()) if left_keys else ():
            if (candidates := left_keys.get(get_value(file))) and is_eligible(right_key, file):
                self.add_match(candidates.popleft(), right_key)

    def match_by_content(self, is_eligible: Callable[[R, FileRecord], object]) -> None:
        """Pair byte-identical files, preferring those with the longest common path suffix.

        Only the files of `right` for which `is_eligible(key, file)` is true are paired.
        """
        max_depth = max((file["name"].count("/") for file in self.left.values()), default=0)
        for depth in range(max_depth + 1, 0, -1):
            self.match_by_value(
                lambda f, n=depth: (f["sha256"], *f["name"].split("/")[-n:]),  # type: ignore[misc]
                is_eligible,
            )
        self.match_by_value(lambda file: file["sha256"], is_eligible)


def get_name_and_content(file: FileRecord) -> tuple[str, str]:
    return file["name"], file["sha256"]


def is_present(_: object, file: FileRecord) -> bool:
    return not file.get("deleted")


def match_entries(
    files: FileRecords,
    entries: Sequence[Entry],
    index_identity: str | None,
    labeled_ids: Collection[str],
    is_removed: Callable[[FileRecord], bool],
) -> dict[int, str]:
    """Match `entries` to the recorded `files`, and return the file IDs by entry ID.

    `index_identity` identifies the index of `entries`, and `labeled_ids` are the IDs of the labeled
    files. `is_removed(file)` returns whether a file that is not in `entries` is absent from its
    recorded path. Unmatched entries are omitted.
    """
    listed_files: dict[int, FileRecord] = {
        entry.id: {
            "name": entry.name,
            "sha256": entry.sha256,
            "entry": get_entry_link(index_identity, entry),
        }
        for entry in entries
    }
    latest_first = sorted(files.items(), key=lambda item: -(item[1].get("deleted") or 0))
    matcher = FileMatcher(listed_files, dict(latest_first))
    matcher.match_by_value(get_name_and_content, is_present)

    # Files that exchanged names. The index reports them as edits, but no content was replaced.
    present_files = [file for file in matcher.right.values() if is_present(None, file)]
    moved_hashes = _collect_hashes(present_files) & _collect_hashes(matcher.left.values())
    new_hashes = {file["name"]: file["sha256"] for file in matcher.left.values()}
    matcher.match_by_content(
        lambda _, file: is_present(_, file) and new_hashes.get(file["name"]) in moved_hashes
    )
    matcher.match_by_value(
        lambda file: file.get("entry") and (file["entry"], file["sha256"])  # renamed
    )
    matcher.match_by_value(  # restored over another file
        get_name_and_content,
        lambda file_id, file: file_id in labeled_ids and file["sha256"] not in moved_hashes,
    )
    matcher.match_by_value(lambda file: file.get("entry"))  # edited
    # Within one index, a new entry under a recorded name is a new file: an update saw the deletion.
    matcher.match_by_value(
        lambda file: file["name"],
        lambda _, file: is_present(_, file) and not is_linked_to_index(file, index_identity),
    )
    matcher.match_by_content(lambda _, file: is_present(_, file) and is_removed(file))
    matcher.match_by_value(get_name_and_content)  # restored
    return matcher.matches


def _collect_hashes(files: Iterable[FileRecord]) -> set[str]:
    return {file["sha256"] for file in files}
