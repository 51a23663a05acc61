"""Cleanup planning: selection of the freeable copies and dependencies to move to the trash."""

import filecmp
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gluon_car.base.errors import BadFileError
from gluon_car.base.paths import walk_files
from gluon_car.library.cleanup.journal import TRASH_DIRECTORY_NAME, Journal
from gluon_car.library.cleanup.results import CleanupResult, FileMove, MoveReason, UnmovedFile
from gluon_car.library.duplicates.references import list_dependencies
from gluon_car.library.index import Index
from gluon_car.library.types import Entry
from gluon_car.shapes import list_shapes
from gluon_car.shapes.file_access import compute_content_hash, exists
from gluon_car.shapes.formats.registry import get_format

if TYPE_CHECKING:
    from gluon_car.library.duplicates.reviews import ReviewedGroup


class _FreeableCopy(NamedTuple):
    """A freeable file, with the keeper and the review state of its duplicate group."""

    entry: Entry
    keeper: Entry
    is_reviewed: bool
    equivalent_paths: list[Path]  # its keeper's, then those of its group's freeable files


def plan_cleanup(index: Index, groups: Sequence[ReviewedGroup]) -> CleanupResult:
    """Return the moves for the duplicate `groups` of `index`. Nothing is written.

    Raises UserError if the library cannot be listed.
    """
    library, journal = index.library, Journal.load_latest(index.library)
    pending_journal = journal if journal and journal.is_pending else None
    copies = _list_copies(index, groups)
    references = _ReferenceGraph(library) if copies or pending_journal else None
    causes = {
        path: cause
        for path in copies
        if references and (cause := _find_exclusion_cause(library, path, references))
    }
    movable_copies = {path: copy for path, copy in copies.items() if path not in causes}
    reasons = _select_copies(library, movable_copies)
    moves = [
        FileMove(
            path=copy.entry.name,
            reason=reasons[path],
            bytes=path.stat().st_size,
            sha256=copy.entry.sha256,
            keeper=copy.keeper.name,
            keeper_sha256=copy.keeper.sha256,
        )
        for path, copy in copies.items()
        if path in reasons
    ]
    if references:
        moves += _plan_dependencies(library, reasons, references, pending_journal)
    kept = [
        UnmovedFile(
            copy.entry.name,
            causes.get(path)
            or f"its keeper {copy.keeper.name} is in another directory and its group is unreviewed",
        )
        for path, copy in copies.items()
        if path not in reasons
    ]
    trash = library / TRASH_DIRECTORY_NAME
    return CleanupResult("plan", library, trash, moves, kept, interrupted=bool(pending_journal))


def _list_copies(index: Index, groups: Sequence[ReviewedGroup]) -> dict[Path, _FreeableCopy]:
    """Return the freeable files of `groups` that exist and whose keeper exists, sorted by path."""
    library, entries = index.library, {entry.id: entry for entry in index.list_entries()}
    copies = {}
    for group in groups:
        members = (entries.get(member.id) for member in (group.keeper, *group.freeable_members))
        keeper, *freeable_entries = [
            entry if entry and exists(library / entry.name) else None for entry in members
        ]
        if keeper:
            paths = [library / entry.name for entry in (keeper, *freeable_entries) if entry]
            for entry in filter(None, freeable_entries):
                copies[library / entry.name] = _FreeableCopy(
                    entry, keeper, group.is_reviewed, paths
                )
    return dict(sorted(copies.items()))


class _ReferenceGraph:
    """The file reference graph of `library`. It is read from disk, since the index can be stale."""

    def __init__(self, library: Path) -> None:
        self.errors: list[BadFileError] = []  # an unreadable file may refer to any file
        self.dependencies: dict[Path, list[Path]] = {}
        self._referrers: dict[tuple[int, int] | None, set[Path]] = defaultdict(set)
        self.shape_paths = set(list_shapes(library, []).shapes)
        for path in self.shape_paths:
            format_spec = get_format(path)
            if format_spec and (format_spec.dependency_finder or format_spec.reference_finder):
                try:
                    self.dependencies[path] = list_dependencies(path)
                except BadFileError as error:
                    self.errors.append(error)
            link_targets = [path] if path.is_symlink() else []
            for target in [*self.dependencies.get(path, ()), *link_targets]:
                self._referrers[_get_inode(target)].add(path)
        self._referrers.pop(None, None)

    def get_referrers(self, path: Path) -> set[Path]:
        return self._referrers.get(_get_inode(path), set())


def _get_inode(path: Path) -> tuple[int, int] | None:
    """Return the device and inode numbers of `path`, or None if `stat` fails."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _find_exclusion_cause(library: Path, path: Path, references: _ReferenceGraph) -> str | None:
    """Return why the file at `path` cannot be moved to the trash of `library`, or None if it can.

    A file is excluded if it has a referrer in `references`, or if it fails `_is_movable_file`.
    """
    if referrers := references.get_referrers(path):
        return f"{min(referrers).relative_to(library).as_posix()} refers to it"
    if not _is_movable_file(library, path):
        return "its path contains a symbolic link, or it is not on the trash directory's filesystem"
    return None


def _is_movable_file(library: Path, path: Path) -> bool:
    """Return whether `path` is a regular file under `library` on the same device.

    A path with a symbolic link below `library` is rejected.
    """
    return (
        path.is_relative_to(library)
        and path.is_file()
        and path.resolve() == library.resolve() / path.relative_to(library)
        and path.parent.stat().st_dev == library.stat().st_dev
    )


def _select_copies(library: Path, copies: Mapping[Path, _FreeableCopy]) -> dict[Path, MoveReason]:
    reasons, paths_by_directory = {}, defaultdict(list)
    for path, copy in copies.items():
        if path.parent == (library / copy.keeper.name).parent:
            reasons[path] = MoveReason.SAME_DIRECTORY
        elif copy.is_reviewed:
            reasons[path] = MoveReason.REVIEWED
        else:
            paths_by_directory[path.parent].append(path)

    retained_paths: set[Path] = set()  # the copies on which an earlier decision relies
    reduced_directories: set[Path] = set()
    for directory in sorted(paths_by_directory, key=lambda key: -len(paths_by_directory[key])):
        paths = paths_by_directory[directory]
        if not retained_paths.isdisjoint(paths):
            continue
        for target in dict.fromkeys(path.parent for path in copies[paths[0]].equivalent_paths):
            if target == directory or target in reduced_directories:
                continue
            if counterparts := _find_counterparts(directory, target, copies, reasons):
                retained_paths |= counterparts
                reduced_directories.add(directory)
                reasons |= dict.fromkeys(paths, MoveReason.COPIED_DIRECTORY)
                break
    return reasons


def _find_counterparts(
    directory: Path,
    target: Path,
    copies: Mapping[Path, _FreeableCopy],
    moving_paths: Collection[Path],
) -> set[Path] | None:
    """Return a copy in `target` of each file in `directory`, or None if a file has no copy there.

    A copy must have the same relative directory, and must not be in `moving_paths`.
    """
    counterparts = set()
    try:
        for path in walk_files(directory):
            parent = target / path.parent.relative_to(directory)
            equivalent_paths = copies[path].equivalent_paths if path in copies else []
            candidates = chain(
                (other for other in equivalent_paths if other.parent == parent),
                _iterate_identical_files(path, parent),
            )
            if not (other := next((p for p in candidates if p not in moving_paths), None)):
                return None
            counterparts.add(other)
    except OSError, BadFileError:
        return None
    return counterparts


def _iterate_identical_files(path: Path, directory: Path) -> Iterator[Path]:
    """Yield the files in `directory` that have the bytes of `path`, and are not links to it."""

    def is_identical(other: Path) -> bool:
        return other.is_file() and not other.samefile(path) and filecmp.cmp(path, other, False)

    yield from filter(is_identical, [directory / path.name])  # usually avoids the directory listing
    yield from filter(is_identical, directory.iterdir())


def _plan_dependencies(
    library: Path,
    moving_paths: Collection[Path],
    references: _ReferenceGraph,
    pending_journal: Journal | None,
) -> list[FileMove]:
    """Return a move for each dependency in `library` that the cleanup leaves unreferenced.

    Each of its referrers in `references` must be in `moving_paths`, or already trashed by
    `pending_journal`. No dependency is moved if the references of any file are unreadable.
    """
    if references.errors:
        return []
    trashed_referrers: dict[Path, list[str]] = {
        path: [] for copy in moving_paths for path in references.dependencies.get(copy, ())
    }
    if pending_journal:
        trashed_names = {move.path for move in pending_journal.list_trashed_moves()}
        for move in pending_journal.moves:
            if names := trashed_names.intersection(move.used_by):
                trashed_referrers[library / move.path] = sorted(names)
    retained_paths = {
        dependency
        for path, dependencies in references.dependencies.items()
        if path not in moving_paths
        for dependency in dependencies
        if dependency.is_file()
    }
    retained_by_size = defaultdict(list)
    for path in retained_paths:
        retained_by_size[path.stat().st_size].append(path)

    def is_redundant(path: Path) -> bool:
        """A buffer holds the verified geometry. A material or a texture needs a retained copy."""
        others = retained_by_size[path.stat().st_size]
        return path.suffix.lower() == ".bin" or any(filecmp.cmp(path, p, False) for p in others)

    moves = []
    for path in sorted(
        trashed_referrers.keys() - references.shape_paths
    ):  # a shape can have a label
        referrers = references.get_referrers(path)
        if (
            _is_movable_file(library, path)
            and all(other in moving_paths for other in referrers)
            and is_redundant(path)
        ):
            name, *referrer_names = (
                p.relative_to(library).as_posix() for p in [path, *sorted(referrers)]
            )
            moves.append(
                FileMove(
                    path=name,
                    reason=MoveReason.DEPENDENCY,
                    bytes=path.stat().st_size,
                    sha256=compute_content_hash(path),
                    used_by=trashed_referrers[path] + referrer_names,
                )
            )
    return moves
