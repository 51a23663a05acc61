"""Incremental update of an index from its library. The library is never modified."""

import threading
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from gluon_car.base.concurrency import limit_blas_threads, lock_directory
from gluon_car.base.errors import require, require_choice
from gluon_car.base.messages import Option
from gluon_car.base.paths import get_canonical_path
from gluon_car.base.progress import ProgressCallback, ProgressEvent, Stage
from gluon_car.library.constants import POSES
from gluon_car.library.indexing.encoder_registry import register_encoders
from gluon_car.library.indexing.feature_extraction import ExtractorFactory, LocalExtractor
from gluon_car.library.indexing.updater import IndexUpdater, IndexUpdateResult, UpdateSettings
from gluon_car.library.storage.database import IndexDatabase, create_database, is_index
from gluon_car.library.storage.entry_writer import EntryWriter
from gluon_car.library.storage.schema import LIBRARY_STATE_SETTING
from gluon_car.library.storage.search_blocks import write_search_blocks
from gluon_car.store.model_file import StoredModel

__all__ = [
    "IndexUpdateResult",
    "create_index",
    "create_local_extractor_factory",
    "remove_entries",
    "update_index",
    "validate_index_paths",
]

_MAX_PASS_COUNT = 3  # a pass is repeated if files changed while it read them


def update_index(
    library: str | Path,
    index_directory: str | Path,
    model: StoredModel | None = None,
    pose: str | None = None,
    prune: bool = False,
    *,
    words: bool | None = None,
    progress: ProgressCallback = lambda _: None,
    stop: threading.Event | None = None,
    extractor_factory: ExtractorFactory | None = None,
    interactive: bool = False,
) -> IndexUpdateResult:
    """Create or update the index of `library`. An interrupted update resumes on the next call.

    `model` replaces the default encoders, `pose` is one of `POSES`, and `words` enables or
    disables SigLIP; None keeps the index's setting. `prune` removes missing and unreadable files.
    Setting `stop` ends the update early. An `interactive` update accepts an empty library, and
    stores every new shape's thumbnail before it loads the encoders. Raises UserError if the library
    is empty or is not the index's, if most of it is unreadable, or if an argument conflicts with
    the index.
    """
    library, index_directory = Path(library).expanduser(), Path(index_directory).expanduser()
    validate_index_paths(library, index_directory)
    if pose:
        require_choice("pose", pose, POSES)
    settings = UpdateSettings(
        library=library,
        prune=prune,
        interactive=interactive,
        register_encoders=lambda database: register_encoders(database, model, pose, words),
        extractor_factory=extractor_factory or create_local_extractor_factory(),
        on_progress=progress,
        stop_event=stop or threading.Event(),
    )
    progress(ProgressEvent(Stage.LISTING))
    updater = IndexUpdater(settings)
    if not is_index(index_directory):
        updater.require_shapes()  # before anything is created
    with lock_directory(index_directory, "indexing"), limit_blas_threads():
        create_database(index_directory)
        with closing(IndexDatabase(index_directory)) as database:
            result = updater.run_pass(database)
            for _ in range(_MAX_PASS_COUNT - 1):
                if result.stopped or not updater.has_changed_files:
                    break
                updater, previous = IndexUpdater(settings), result
                result = updater.run_pass(database)
                result.described += previous.described
                result.removed += previous.removed
            if not result.stopped:
                write_search_blocks(database)
    return result


def remove_entries(index_directory: str | Path, names: Collection[str]) -> None:
    """Remove the entries of the deleted files `names` from the index in `index_directory`.

    Otherwise the next update could retain them as missing files.
    """
    with (
        closing(IndexDatabase(Path(index_directory))) as database,
        database.open_transaction(write=True),
    ):
        writer = EntryWriter(database)
        writer.remove_entries(file.id for file in writer.get_indexed_files(names).values())
        database.set_setting(LIBRARY_STATE_SETTING, None)


def create_index(index_directory: str | Path, option_name: str = "out") -> None:
    """Create an empty, readable index in `index_directory`, unless one exists.

    Errors refer to `index_directory` as the option `option_name`.
    """
    index_directory = Path(index_directory).expanduser()
    if not is_index(index_directory):
        with lock_directory(index_directory, "indexing", option_name):
            create_database(index_directory, option_name)


def create_local_extractor_factory(device: str = "cpu") -> ExtractorFactory:
    """Return a factory of extractors that run in this process, with the model on `device`."""
    return lambda database, library, _: LocalExtractor(database, library, device)


def validate_index_paths(library: Path, index_directory: Path, option_name: str = "out") -> None:
    """Raise UserError unless `library` is a directory and `index_directory` is outside it.

    `index_directory` must also not be a file. Errors refer to it as the option `option_name`.
    """
    option = Option(option_name)
    require(
        library.is_dir(),
        f"expected the library to be an existing directory, got {library}",
        "check that it is mounted",
    )
    require(
        not get_canonical_path(index_directory).is_relative_to(get_canonical_path(library)),
        t"{option} {index_directory} is inside the library {library}, which is read-only input",
        "choose a directory outside the library",
    )
    require(
        not index_directory.is_file(), t"{option} {index_directory} is a file, expected a directory"
    )
