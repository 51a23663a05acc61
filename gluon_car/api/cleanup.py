"""The `cleanup` function, which moves a library's redundant copies to its trash directory."""

from contextlib import ExitStack, closing
from pathlib import Path

from gluon_car.api.progress_bars import show_stage_progress
from gluon_car.base.errors import require
from gluon_car.base.messages import Option
from gluon_car.library.annotations import FileTracker
from gluon_car.library.cleanup.execution import apply_cleanup, reindex_restored_files, undo_cleanup
from gluon_car.library.cleanup.planning import plan_cleanup
from gluon_car.library.cleanup.results import CleanupResult
from gluon_car.library.duplicates.reviews import find_reviewed_groups
from gluon_car.library.index import Index


def cleanup(index: Index | str | Path, *, apply: bool = False, undo: bool = False) -> CleanupResult:
    """Plan, apply or undo the move of freeable copies to a hidden directory in the library.

    By default it returns the plan, and changes nothing. No file is ever deleted or overwritten.

    Args:
        index: An open `Index`, or its directory.
        apply: Move the files. This also continues an interrupted cleanup.
        undo: Restore the files and labels of the last cleanup.

    Returns:
        `moves` and their `bytes`; `kept`, the freeable files excluded from the plan; and
        `failed`, the files that could not be moved. Paths are relative to `library`.

    Raises:
        UserError: The library is not mounted, there is no cleanup to undo, or an I/O error occurs.
    """
    require(
        not (apply and undo),
        t"expected at most one of {Option('apply', True)} and {Option('undo', True)}, got both",
    )
    with ExitStack() as stack:
        opened_index = index if isinstance(index, Index) else stack.enter_context(Index(index))
        library = opened_index.library
        require(
            library.is_absolute() and library.is_dir(),
            f"expected the library of the index {opened_index.folder} to be an existing "
            f"directory, got {library}",
            "check that it is mounted and indexed",
        )
        tracker = stack.enter_context(closing(FileTracker(library, in_memory=not (apply or undo))))
        on_progress = stack.enter_context(show_stage_progress())

        def create_plan() -> CleanupResult:
            file_ids = tracker.assign_file_ids(opened_index, opened_index.list_entries())
            keepers = tracker.store.get_records("keeper")
            groups = find_reviewed_groups(opened_index, keepers, file_ids, on_progress)
            return plan_cleanup(opened_index, groups)

        if not undo:
            return apply_cleanup(opened_index, tracker, create_plan) if apply else create_plan()
        result = undo_cleanup(opened_index, tracker)
        reindex_restored_files(opened_index, tracker, on_progress)
        return result
