"""Applying a cleanup plan and undoing it, together with its labels and index entries."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gluon_car.base.concurrency import lock_directory
from gluon_car.base.errors import BadFileError, FormatError, UserError
from gluon_car.base.messages import Command
from gluon_car.base.progress import ProgressCallback, print_notice
from gluon_car.library.annotations import FileTracker
from gluon_car.library.annotations.inheritance import (
    propagate_labels,
    resolve_labels,
    revert_label_propagation,
)
from gluon_car.library.cleanup.journal import Journal
from gluon_car.library.cleanup.results import CleanupResult, FileMove, UnmovedFile
from gluon_car.library.duplicates.references import have_equal_contents, list_dependencies
from gluon_car.library.index import Index
from gluon_car.library.indexing.update import remove_entries, update_index
from gluon_car.shapes.file_access import compute_content_hash

# These errors affect one file, so the other moves continue. Any other error stops the cleanup.
_FILE_ERROR_CODES = (errno.EACCES, errno.EPERM, errno.EXDEV, errno.EBUSY, errno.ENAMETOOLONG)


def apply_cleanup(
    index: Index, tracker: FileTracker, create_plan: Callable[[], CleanupResult]
) -> CleanupResult:
    """Move the files in `create_plan()` to the trash directory, and remove them from `index`.

    The keepers inherit the moved files' labels in `tracker.store`. An interrupted cleanup is
    resumed. Raises UserError if another cleanup is running, or on an I/O error.
    """
    library = index.library
    with _lock_library(index, tracker):
        plan, journal = create_plan(), Journal.load_latest(library)
        if not (journal and journal.is_pending):
            if not plan.moves:
                return replace(plan, action="apply")
            journal = Journal.create_next(library)
        entries = index.list_entries()
        ids_by_entry = tracker.assign_file_ids(index, entries)
        file_ids = {entry.name: ids_by_entry[entry.id] for entry in entries}
        earlier_moves = journal.list_trashed_moves()
        earlier_paths = {move.path for move in earlier_moves}
        journal.moves = earlier_moves + [m for m in plan.moves if m.path not in earlier_paths]
        journal.file_ids |= {m.path: file_ids[m.path] for m in plan.moves if m.path in file_ids}
        journal.write_file()

        moved_paths, failed = set(), []
        for move in plan.moves:  # a dependency comes after the files that use it
            referrers = [path for path in move.used_by if (library / path).exists()]
            cause = (
                f"{referrers[0]} refers to it and was not moved"
                if referrers
                else _move_to_trash(journal, move)
            )
            if cause:
                failed.append(UnmovedFile(move.path, cause))
            else:
                moved_paths.add(move.path)
        _finish_cleanup(index, tracker, journal, file_ids)
    moves = [move for move in plan.moves if move.path in moved_paths]
    return replace(plan, action="apply", moves=moves, failed=failed, interrupted=False)


def undo_cleanup(index: Index, tracker: FileTracker) -> CleanupResult:
    """Restore the files of the last cleanup of `index`. Call `reindex_restored_files` afterward.

    A file whose original path exists remains in the trash for the next undo. Raises UserError if
    there is no cleanup to undo, if another one is running, or on an I/O error.
    """
    library = index.library
    with _lock_library(index, tracker):
        if not (journal := Journal.load_latest(library)):
            raise UserError(f"there is no cleanup to undo in {library}: its trash has no journal")
        restored_moves, failed = [], []
        for move in reversed(journal.list_trashed_moves()):
            if cause := _rename_file(journal.get_trash_path(move), library / move.path):
                failed.append(UnmovedFile(move.path, f"it remains in the trash: {cause}"))
            else:
                restored_moves.append(move)
        trashed_paths = {file.path for file in failed}
        restored_ids = {
            file_id
            for path, file_id in journal.file_ids.items()
            if path not in trashed_paths and (library / path).exists()
        }
        revert_label_propagation(tracker.store, restored_ids)
        unrestored_moves = [
            move for move in journal.moves if not os.path.lexists(library / move.path)
        ]
        failed += [
            UnmovedFile(
                move.path, f"expected it at {journal.get_trash_path(move)}, but it is missing"
            )
            for move in unrestored_moves
            if move.path not in trashed_paths
        ]
        if not trashed_paths:
            journal.remove_file()
    trash = journal.directory.parent
    return CleanupResult("undo", library, trash, restored_moves[::-1], failed=failed)


def reindex_restored_files(
    index: Index, tracker: FileTracker, progress: ProgressCallback = lambda _: None
) -> None:
    """Update `index` after an undo, and record the restored files in `tracker`.

    If the update raises UserError, as for a locked index, a notice is printed instead.
    """
    try:
        update_index(index.library, index.folder, progress=progress)
    except UserError as error:
        print_notice(f"The restored files will be listed after the index's next update: {error}")
    else:
        tracker.assign_file_ids(index, index.list_entries(), is_complete=True)


@contextmanager
def _lock_library(index: Index, tracker: FileTracker) -> Iterator[None]:
    """Hold the cleanup lock of `tracker`'s library, and convert an OSError to a UserError.

    The error's remediation gives the commands that resume or undo the cleanup of `index`.
    """
    try:
        with lock_directory(tracker.store.path.parent / "cleanup", "cleaning up", "index"):
            yield
    except OSError as error:
        command = ("cleanup", "--index", index.folder)
        raise UserError(
            f"the cleanup of {index.library} stopped: {error.strerror or error}. Each file is "
            "either at its original path or in the trash",
            t"check the disk, then run {Command(*command, '--apply')} or "
            t"{Command(*command, '--undo')}",
        ) from error


def _move_to_trash(journal: Journal, move: FileMove) -> str | None:
    """Verify the hashes in `move`, then move its file to the trash directory of `journal`.

    Returns an error message, or None on success.
    """
    path = journal.library / move.path
    if move.keeper:
        keeper_path = journal.library / move.keeper
        if not _has_content(keeper_path, move.keeper_sha256):
            return f"its keeper {move.keeper} has changed since it was indexed"
        if keeper_path.resolve() == path.resolve():
            return f"its keeper {move.keeper} is now a link to it"
        if move.sha256 == move.keeper_sha256 and not _have_equal_dependencies(path, keeper_path):
            return f"its materials or textures differ from those of its keeper {move.keeper}"
    if not _has_content(path, move.sha256):
        return "file has changed since it was indexed"
    return _rename_file(path, journal.get_trash_path(move))


def _have_equal_dependencies(path: Path, keeper_path: Path) -> bool:
    try:
        return have_equal_contents(list_dependencies(path), list_dependencies(keeper_path))
    except BadFileError:
        return False


def _has_content(path: Path, sha256: str | None) -> bool:
    try:
        return compute_content_hash(path) == sha256
    except OSError, FormatError:
        return False


def _rename_file(source: Path, destination: Path) -> str | None:
    """Rename `source` to `destination` without overwriting. Return an error message, or None."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(destination):
            return f"the destination {destination} already exists"
        source.rename(destination)
    except FileExistsError, NotADirectoryError:
        return f"the destination {destination} exists, or one of its parents is not a directory"
    except OSError as error:
        if error.errno not in _FILE_ERROR_CODES:
            raise
        return f"cannot move it to {destination}: {error.strerror}"
    return None


def _finish_cleanup(
    index: Index, tracker: FileTracker, journal: Journal, file_ids: dict[str, str]
) -> None:
    """Remove `journal`'s trashed files from `index`, and make the keepers inherit their labels.

    `file_ids` maps library-relative paths to the file IDs of `tracker`. Every step is idempotent.
    """
    if not (moves := journal.list_trashed_moves()):
        journal.remove_file()
        return
    labels, donor_ids = resolve_labels(tracker.store), dict[str, str]()
    for move in moves:
        if (file_id := journal.file_ids.get(move.path)) in labels and move.keeper in file_ids:
            donor_ids.setdefault(file_ids[move.keeper], file_id)
    propagate_labels(tracker.store, donor_ids)
    names = [move.path for move in moves if not (journal.library / move.path).exists()]
    remove_entries(index.folder, names)
    tracker.assign_file_ids(index, index.list_entries())
    journal.mark_applied()
