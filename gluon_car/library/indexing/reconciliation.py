"""Matching of an index's entries to a library's files: renames, deletions and missing files."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from gluon_car.base.errors import BadFileError, format_list, require
from gluon_car.base.messages import Option
from gluon_car.base.paths import is_ignored_name
from gluon_car.library.storage.entry_writer import IndexedFile
from gluon_car.library.types import SourceFile

# Removing more entries than this, and more than half of the index, requires `prune`.
_MAX_UNCONFIRMED_REMOVALS = 20
_LIBRARY_ROOT = ""


@dataclass
class Reconciliation:
    """The renames, deletions and missing states to apply, by entry ID. Others are unchanged."""

    new_names: dict[int, str] = field(default_factory=dict)
    deleted_ids: list[int] = field(default_factory=list)
    replaced_ids: list[int] = field(default_factory=list)  # an unrelated file has their name
    # The unavailable directory of each newly missing file, and None for each that has returned.
    missing_directories: dict[int, str | None] = field(default_factory=dict)
    unlisted_count: int = 0  # of files that were present, and are neither listed nor renamed


def reconcile_entries(
    library: Path,
    indexed: Mapping[str, IndexedFile],
    listed_names: Collection[str],
    changed: Mapping[str, SourceFile],
    listing_errors: Iterable[BadFileError],
    prune: bool,
) -> Reconciliation:
    """Return the changes that reconcile the `indexed` entries with `listed_names` in `library`.

    `changed` maps the listed files that are new or have a new stat signature. With `prune`, no
    entry is kept as missing.
    """
    absent = {name: indexed[name] for name in indexed.keys() - listed_names}
    new_sources = [source for name, source in changed.items() if name not in indexed]
    plan = Reconciliation()
    renames = match_renames([file.source for file in absent.values()], new_sources)
    renames |= _match_edited_files(renames, absent, {source.name for source in new_sources})
    for old_name, new_name in renames.items():
        plan.new_names[absent.pop(old_name).id] = new_name
    unlisted_names = [name for name, file in absent.items() if file.missing_directory is None]
    plan.unlisted_count = len(unlisted_names)
    _reconcile_returned_files(plan, indexed, listed_names, changed)
    if prune:
        plan.deleted_ids = [file.id for file in absent.values()]
        return plan
    directories = _find_unavailable_directories(library, unlisted_names, listing_errors)
    present_count = sum(file.missing_directory is None for file in indexed.values())
    if not listed_names or is_mass_removal(len(unlisted_names), present_count):
        directories = dict.fromkeys(unlisted_names, _LIBRARY_ROOT) | directories
    for name in unlisted_names:
        if name in directories:
            plan.missing_directories[absent[name].id] = directories[name]
        else:
            plan.deleted_ids.append(absent[name].id)
    return plan


def match_renames(old: Iterable[SourceFile], new: Iterable[SourceFile]) -> dict[str, str]:
    """Map names in `old` to the names of byte-identical files in `new`, one to one.

    Among identical files, those with the longest common path suffix are paired first.
    """
    groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for source in old:
        groups[source.sha256][0].append(source.name)
    for source in new:
        if source.sha256 in groups:
            groups[source.sha256][1].append(source.name)
    renames: dict[str, str] = {}
    for old_names, new_names in groups.values():
        unmatched_names = set(new_names)
        max_depth = max(name.count("/") for name in old_names) + 1
        # The keys are successively shorter suffixes, then the directory, then the content alone.
        suffixes = [slice(-depth, None) for depth in range(max_depth, 0, -1)]
        for key_slice in (*suffixes, slice(-1), slice(0)):
            candidates = defaultdict(list)
            for name in sorted(unmatched_names, reverse=True):
                candidates[tuple(name.split("/")[key_slice])].append(name)
            for name in sorted(old_names):
                if name not in renames and (
                    matches := candidates[tuple(name.split("/")[key_slice])]
                ):
                    renames[name] = matches.pop()
                    unmatched_names.remove(renames[name])
    return renames


def _match_edited_files(
    renames: Mapping[str, str], absent_names: Iterable[str], new_names: set[str]
) -> dict[str, str]:
    """Return the new name of each edited file that moved with the unedited files of `renames`.

    Its old name is in `absent_names`. Its new name is in `new_names`, with the same base name.
    """
    directory_renames = {
        posixpath.dirname(old_name): posixpath.dirname(new_name)
        for old_name, new_name in sorted(renames.items())
        if posixpath.basename(old_name) == posixpath.basename(new_name)
    }
    unmatched_names, matches = new_names - set(renames.values()), {}
    for old_name in sorted(set(absent_names) - renames.keys()):
        directory, base_name = posixpath.split(old_name)
        new_name = posixpath.join(directory_renames.get(directory, directory), base_name)
        if new_name in unmatched_names:
            unmatched_names.remove(new_name)
            matches[old_name] = new_name
    return matches


def is_mass_removal(removal_count: int, indexed_count: int) -> bool:
    return removal_count > max(_MAX_UNCONFIRMED_REMOVALS, indexed_count / 2)


def validate_read_errors(
    library: Path, present_count: int, read_errors: Collection[BadFileError]
) -> None:
    """Raise UserError if most of the `present_count` indexed files have `read_errors`."""
    require(
        len(read_errors) <= present_count / 2,
        f"{len(read_errors)} of the index's {present_count} files are in {library} but cannot be "
        f"read. They remain in the index. For example:{format_list(list(read_errors)[:3])}",
        t"Check the disk, or pass {Option('prune', True)} to remove them from the index",
    )


def _reconcile_returned_files(
    plan: Reconciliation,
    indexed: Mapping[str, IndexedFile],
    listed_names: Collection[str],
    changed: Mapping[str, SourceFile],
) -> None:
    """Add to `plan` each missing entry of `indexed` whose name is in `listed_names` again.

    A file with new content in `changed` counts as edited if another file of the same missing
    directory is unchanged. Otherwise it counts as an unrelated file that replaces the entry.
    """
    returned = [
        (file, changed.get(name, file.source).sha256 == file.source.sha256)
        for name, file in indexed.items()
        if file.missing_directory is not None and name in listed_names
    ]
    restored_directories = {file.missing_directory for file, is_same in returned if is_same}
    for file, _ in returned:
        if file.missing_directory in restored_directories:
            plan.missing_directories[file.id] = None
        else:
            plan.replaced_ids.append(file.id)


def _find_unavailable_directories(
    library: Path, names: Iterable[str], listing_errors: Iterable[BadFileError]
) -> dict[str, str]:
    """Map each of the unlisted `names` in `library` to its unavailable directory, if it has one.

    An unavailable directory is a directory or archive that cannot be listed (see `listing_errors`),
    a broken link, or an empty directory that had several indexed files, such as an unmounted mount
    point.
    """
    unreadable_paths = {Path(error.name) for error in listing_errors}

    @cache
    def find_nearest_ancestor(directory: str) -> str:
        path = library / directory
        if not directory or path in unreadable_paths or os.path.lexists(path):
            return directory
        return find_nearest_ancestor(directory.rpartition("/")[0])

    def is_unavailable(directory: str, unlisted_count: int) -> bool:
        path = library / directory
        if not (path.exists() and unreadable_paths.isdisjoint([path, *path.parents])):
            return True
        try:
            return unlisted_count > 1 and all(map(is_ignored_name, os.listdir(path)))  # noqa: PTH208
        except NotADirectoryError:
            return False  # an archive
        except OSError:
            return True

    ancestors = {name: find_nearest_ancestor(name.rpartition("/")[0]) for name in names}
    unavailable = {
        directory
        for directory, unlisted_count in Counter(ancestors.values()).items()
        if is_unavailable(directory, unlisted_count)
    }
    return {name: directory for name, directory in ancestors.items() if directory in unavailable}
