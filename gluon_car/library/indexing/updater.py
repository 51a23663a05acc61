"""One pass of an index update: change detection, reconciliation and feature extraction."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gluon_car.base.concurrency import capture_file_errors
from gluon_car.base.errors import BadFileError, format_list, require
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.base.messages import Option
from gluon_car.base.paths import get_canonical_path
from gluon_car.base.progress import ProgressCallback, ProgressEvent, Stage
from gluon_car.library.indexing.change_detection import FileChangedError, detect_change
from gluon_car.library.indexing.copy_orientation import find_copy_rotations
from gluon_car.library.indexing.feature_extraction import (
    ExtractorFactory,
    FeatureExtractor,
    LocalExtractor,
)
from gluon_car.library.indexing.job_runner import JobRunner, PendingFile
from gluon_car.library.indexing.library_state import are_dependencies_current, hash_directory_state
from gluon_car.library.indexing.precision_check import discard_invalid_embeddings
from gluon_car.library.indexing.reconciliation import (
    is_mass_removal,
    reconcile_entries,
    validate_read_errors,
)
from gluon_car.library.indexing.shape_features import get_reader_key
from gluon_car.library.indexing.up_axis_priors import (
    MAX_SAMPLE_FILE_BYTES,
    update_up_axis_priors,
)
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.embedding_store import get_embedding_stores, refit_projections
from gluon_car.library.storage.entry_repository import EntryRepository
from gluon_car.library.storage.entry_writer import EntryWriter, IndexedFile
from gluon_car.library.storage.schema import (
    ALIGNED_ID_SETTING,
    LIBRARY_STATE_SETTING,
    VERIFIED_SETTING,
)
from gluon_car.library.types import SourceFile
from gluon_car.shapes import UnsupportedFiles, list_shapes
from gluon_car.shapes.file_access import exists
from gluon_car.shapes.formats.registry import FORMATS

_CHECK_PROGRESS_INTERVAL = 256  # files
# New shapes are encoded first, then those of a refit's sample, then the rest of the stale ones.
_MAX_ENCODING_ROUNDS = 3


@dataclass
class IndexUpdateResult:
    """The outcome of `update_index`. The field names are JSON keys."""

    shapes: int = 0  # entries in the index after the update
    described: int = 0  # shapes that an encoder ran on
    removed: int = 0  # entries of deleted files
    skipped: list[BadFileError] = field(default_factory=list)
    passed_over: UnsupportedFiles = field(default_factory=UnsupportedFiles)
    precision: str = ""
    encoders: list[str] = field(default_factory=list)
    stopped: bool = False
    missing: int = 0  # entries, among `shapes`, whose directory is unavailable


@dataclass(frozen=True)
class UpdateSettings:
    """The arguments of `update_index` that every pass uses."""

    library: Path
    prune: bool
    interactive: bool
    register_encoders: Callable[[IndexDatabase], None]
    extractor_factory: ExtractorFactory
    on_progress: ProgressCallback
    stop_event: threading.Event


class _Listing(NamedTuple):
    names: list[str]  # of shape files
    errors: list[BadFileError]
    unsupported_files: UnsupportedFiles


class IndexUpdater:
    """Runs one pass of an index update with `settings`. Call `run_pass` once per instance."""

    def __init__(self, settings: UpdateSettings) -> None:
        self._settings, self._library = settings, settings.library
        self._is_stopped = settings.stop_event.is_set
        self._prefix_length = len(str(self._library / "_")) - 1
        # Taken before the listing, so that the next update notices any later change.
        self._directory_state = hash_directory_state(self._library)
        self._result = IndexUpdateResult()
        self._errors: dict[str, BadFileError] = {}  # by name

    @property
    def has_changed_files(self) -> bool:
        """Whether files changed while the pass read them, so that it must be repeated."""
        return any(isinstance(error, FileChangedError) for error in self._errors.values())

    def require_shapes(self) -> None:
        """Raise UserError if the library has no shape files, unless the update is interactive."""
        if self._settings.interactive:
            return
        names, errors, unsupported_files = self._listing
        require(
            names,
            f"the library {self._library} contains no meshes or point clouds"
            + format_list(errors[:3])
            + (f"\n{unsupported_files.format_summary()}" if unsupported_files else ""),
            "check that it is mounted",
        )

    def run_pass(self, database: IndexDatabase) -> IndexUpdateResult:
        self._database = database
        self._repository, self._writer = EntryRepository(database), EntryWriter(database)
        self._runner = JobRunner(
            database, self._library, self._errors, self._settings.on_progress, self._is_stopped
        )
        with database.open_transaction():
            is_new = not get_embedding_stores(database)
        if not (self._settings.interactive and is_new):
            self._register_encoders()
        with database.open_transaction(write=True):
            self._writer.prepare_name_index()
        is_library_unchanged = self._is_library_unchanged()
        listing = self._list_skipped_files() if is_library_unchanged else self._listing
        self._result.passed_over = listing.unsupported_files
        with database.open_transaction():
            indexed = self._writer.get_indexed_files(
                listing.names if is_library_unchanged else None
            )
        self._sample_paths = (self._library / name for name in listing.names)
        changed = self._detect_changes(listing.names, indexed)
        if not self._is_stopped():  # an unchecked file may be a renamed one
            unmatched = (
                changed
                if is_library_unchanged
                else self._reconcile_index(listing, indexed, changed)
            )
            self._extract_files(unmatched, indexed, is_library_unchanged)
        self._finalize_pass(listing, indexed)
        return self._result

    @cached_property
    def _listing(self) -> _Listing:
        errors: list[BadFileError] = []
        listing = list_shapes(self._library, errors)
        return _Listing(self._to_relative_names(listing.shapes), errors, listing.unsupported_files)

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        sample_path = next(filter(exists, self._sample_paths), self._library)
        extractor = self._settings.extractor_factory(self._database, self._library, sample_path)
        self._result.precision = extractor.precision
        return extractor

    def _to_relative_names(self, paths: Iterable[Path]) -> list[str]:
        return [path.as_posix()[self._prefix_length :] for path in paths]  # `relative_to` is slow

    def _register_encoders(self) -> None:
        self._settings.on_progress(ProgressEvent(Stage.PREPARING))
        self._settings.register_encoders(self._database)

    def _compute_library_state(self) -> str:
        """Return a digest of the library's path and files, reader keys and encoder names."""
        reader_keys = [get_reader_key(Path(f"shape{suffix}")) for suffix in FORMATS]
        encoder_names = list(get_embedding_stores(self._database))
        library = str(get_canonical_path(self._library))
        return compute_fingerprint([self._directory_state, library, reader_keys, encoder_names])

    def _is_library_unchanged(self) -> bool:
        """Return whether the library state and dependencies match the last complete update."""
        with self._database.open_transaction():
            stored_state = self._database.get_setting(LIBRARY_STATE_SETTING)
            if self._settings.prune or stored_state != self._compute_library_state():
                return False
            dependencies_by_name = self._writer.get_dependencies()
        # A dependency can be in a hidden directory, or outside the library.
        return all(
            are_dependencies_current(self._library / name, dependencies)
            for name, dependencies in dependencies_by_name.items()
        )

    def _list_skipped_files(self) -> _Listing:
        """Return a listing of only the skipped files, whose errors may have been temporary."""
        with self._database.open_transaction():
            unsupported_names = self._repository.list_unsupported_names()
            errors = self._repository.list_skipped_files(self._library)
        unsupported_files = UnsupportedFiles()
        for name in unsupported_names:
            unsupported_files.add(self._library / name)
        return _Listing(
            self._to_relative_names(Path(error.name) for error in errors), [], unsupported_files
        )

    def _detect_changes(
        self, names: list[str], indexed: Mapping[str, IndexedFile]
    ) -> dict[str, SourceFile]:
        """Return the current state of the files in `names` that differ from `indexed`."""

        @capture_file_errors
        def check_file(name: str) -> SourceFile | None:
            return detect_change(
                self._library, name, indexed[name].source if name in indexed else None
            )

        changed = {}
        for done_count, name in enumerate(names):
            if self._is_stopped():
                break
            if done_count % _CHECK_PROGRESS_INTERVAL == 0:
                self._settings.on_progress(ProgressEvent(Stage.CHECKING, done_count, len(names)))
            if isinstance(result := check_file(name), BadFileError):
                self._errors[name] = result
            elif result:
                changed[name] = result
        return changed

    def _reconcile_index(
        self, listing: _Listing, indexed: dict[str, IndexedFile], changed: dict[str, SourceFile]
    ) -> dict[str, SourceFile]:
        """Apply renames, copies and deletions in one transaction, and update `indexed` to match.

        Returns the files in `changed` whose content and reader key are not in the index.
        """
        library, writer, prune = self._library, self._writer, self._settings.prune
        plan = reconcile_entries(
            library, indexed, set(listing.names), changed, listing.errors, prune
        )
        with self._database.open_transaction(write=True):
            stored_library = self._database.get_library()
            is_other_library = get_canonical_path(stored_library) != get_canonical_path(library)
            if is_other_library or not indexed:
                self.require_shapes()
            require(
                prune
                or not (is_other_library and is_mass_removal(plan.unlisted_count, len(indexed))),
                f"{plan.unlisted_count} of the index's {len(indexed)} files are not in {library}; "
                f"the index was built from {stored_library}",
                t"check the library path, or pass {Option('prune', True)} to remove "
                t"them from the index",
            )
            self._database.set_library(library)
            self._database.set_setting(LIBRARY_STATE_SETTING, None)
            writer.record_unsupported_files(
                self._to_relative_names(listing.unsupported_files.paths)
            )
            writer.rename_entries(plan.new_names)
            writer.set_missing_directories(plan.missing_directories)
            writer.remove_entries(plan.replaced_ids)
            unmatched = writer.reuse_all_features(changed)
            writer.remove_entries(plan.deleted_ids)
            affected_ids = {
                *plan.new_names,
                *plan.missing_directories,
                *plan.deleted_ids,
                *plan.replaced_ids,
            }
            affected_names = [name for name, file in indexed.items() if file.id in affected_ids]
            for name in affected_names:
                del indexed[name]
            indexed |= writer.get_indexed_files({*affected_names, *changed})
        self._result.removed = len(plan.deleted_ids) + len(plan.replaced_ids)
        return unmatched

    def _extract_files(
        self,
        unmatched: dict[str, SourceFile],
        indexed: dict[str, IndexedFile],
        is_library_unchanged: bool,
    ) -> None:
        """Extract the features of `unmatched` files and outdated or incomplete `indexed` ones."""
        pending = {
            name: PendingFile(unmatched.get(name, file.source), outdated=file)
            for name, file in indexed.items()
            if self._is_outdated(file, unmatched.get(name))
        }
        # The first shapes determine the priors and the PCA projection, so the order is by hash.
        new_sources = [source for name, source in unmatched.items() if name not in pending]
        new_sources.sort(key=lambda source: source.sha256)
        sample_paths = (
            self._library / source.name
            for source in new_sources
            if source.stat_signature[0] <= MAX_SAMPLE_FILE_BYTES
        )
        update_up_axis_priors(self._database, sample_paths, self._is_stopped)
        if self._settings.interactive:
            self._store_previews([source for source in new_sources if source.name not in indexed])
        if not is_library_unchanged:
            new_names = {source.name for source in new_sources}
            self._verify_embeddings([f for name, f in indexed.items() if name not in new_names])
        with self._database.open_transaction():
            encoder_names = tuple(get_embedding_stores(self._database))
        pending |= {source.name: PendingFile(source, encoder_names) for source in new_sources}
        for _ in range(_MAX_ENCODING_ROUNDS):
            if not is_library_unchanged:
                self._add_unencoded_files(pending)
            files = [file for name, file in pending.items() if name not in self._errors]
            if files and not self._is_stopped():
                self._runner.run_jobs(
                    files, self._extractor, Stage.INDEXING, allow_refit=not is_library_unchanged
                )
            if is_library_unchanged or self._is_stopped() or not refit_projections(self._database):
                break
            pending = {}
        if (self._runner.encoded_names or not is_library_unchanged) and not self._is_stopped():
            self._align_copy_orientations()

    def _align_copy_orientations(self) -> None:
        """Re-extract features for each copy whose upright rotation differs from its reference."""
        database = self._database
        with database.open_transaction():  # an older or interrupted update left entries unaligned
            query = "SELECT id, name FROM entries WHERE id > ?"
            aligned_id = database.get_setting(ALIGNED_ID_SETTING) or 0
            unaligned = dict(database.connection.execute(query, [aligned_id]))
        if not (names := self._runner.encoded_names | set(map(os.fsdecode, unaligned.values()))):
            return
        rotations = find_copy_rotations(database, self._library, names)
        with self._database.open_transaction():
            copies = self._writer.get_indexed_files(rotations)
        files = [PendingFile(file.source, (), file, rotations[n]) for n, file in copies.items()]
        if files:
            self._runner.run_jobs(files, self._extractor, Stage.INDEXING)
        if unaligned and not self._is_stopped():
            with database.open_transaction(write=True):
                database.set_setting(ALIGNED_ID_SETTING, max(unaligned))

    def _store_previews(self, sources: list[SourceFile]) -> None:
        """Store `sources` without embeddings, and then register a new index's encoders."""
        if sources:
            extractor = LocalExtractor(self._database, self._library, use_encoders=False)
            self._runner.run_jobs(list(map(PendingFile, sources)), extractor, Stage.PREVIEWING)
        with self._database.open_transaction():
            needs_encoders = self._repository.count_entries() and not get_embedding_stores(
                self._database
            )
        if needs_encoders:
            self._register_encoders()

    def _is_outdated(self, file: IndexedFile, changed_source: SourceFile | None) -> bool:
        """Return whether `file` has unchanged content, but outdated or incomplete features."""
        source = file.source
        if file.missing_directory is not None or source.reader_key is None:
            return False
        if changed_source:
            return changed_source.sha256 == source.sha256
        return not file.is_complete or bool(
            file.dependencies
            and not are_dependencies_current(self._library / source.name, file.dependencies)
        )

    def _verify_embeddings(self, kept_files: list[IndexedFile]) -> None:
        """Discard the embeddings of `kept_files` if they are from faulty int8 inference."""
        with self._database.open_transaction(write=True):
            if not kept_files:
                self._database.set_setting(VERIFIED_SETTING, True)
            if self._database.get_setting(VERIFIED_SETTING) or self._is_stopped():
                return
        if readable_files := [
            file
            for file in kept_files
            if file.missing_directory is None and file.source.name not in self._errors
        ]:
            discard_invalid_embeddings(self._database, readable_files, self._extractor)

    def _add_unencoded_files(self, pending: dict[str, PendingFile]) -> None:
        """Add to `pending` each file that lacks current embeddings, with the encoders to run."""
        with self._database.open_transaction():
            pending_ids = {
                encoder_name: store.find_pending_ids()
                for encoder_name, store in get_embedding_stores(self._database).items()
            }
            entries = self._repository.list_entries(list(set().union(*pending_ids.values())))
            files = self._writer.get_indexed_files([e.name for e in entries if not e.is_missing])
        for name, file in files.items():
            known = pending.get(name, PendingFile(file.source))
            names = [
                encoder_name
                for encoder_name, entry_ids in pending_ids.items()
                if file.id in entry_ids or encoder_name in known.encoder_names
            ]
            pending[name] = known._replace(encoder_names=tuple(names))

    def _finalize_pass(self, listing: _Listing, indexed: Mapping[str, IndexedFile]) -> None:
        """Record the skipped files and the library state, and set the totals of the result.

        The skipped files include the errors in `listing`. Entries of unreadable files are removed,
        but UserError is raised if they are most of `indexed` and `prune` is not set.
        """
        result, database = self._result, self._database
        result.stopped, result.described = self._is_stopped(), len(self._runner.encoded_names)
        result.skipped = [*listing.errors, *self._errors.values()]
        read_errors = {
            name: error
            for name, error in self._errors.items()
            if not isinstance(error, FileChangedError)
        }
        if not (result.stopped or self._settings.prune):
            present_count = sum(file.missing_directory is None for file in indexed.values())
            indexed_errors = [error for name, error in read_errors.items() if name in indexed]
            validate_read_errors(self._library, present_count, indexed_errors)
        with database.open_transaction(write=True):
            if not result.stopped:
                self._exclude_dependencies_from_unsupported_files()
                self._writer.record_skipped_files(self._library, result.skipped, remove_others=True)
                files = self._writer.get_indexed_files(read_errors)
                self._writer.remove_unreadable_entries({name: f.id for name, f in files.items()})
                if not (listing.errors or self.has_changed_files):
                    database.set_setting(LIBRARY_STATE_SETTING, self._compute_library_state())
            result.shapes = self._repository.count_entries()
            result.missing = self._repository.count_missing_entries()
            result.encoders = list(get_embedding_stores(database))
            result.precision = result.precision or database.get_setting("precision") or ""

    def _exclude_dependencies_from_unsupported_files(self) -> None:
        """Stop reporting the buffers, materials and textures that the indexed shapes use."""
        if not (paths := self._result.passed_over.paths):
            return
        used_paths = {
            os.path.normpath(self._library / name / ".." / dependency_name)
            for name, dependencies in self._writer.get_dependencies().items()
            for dependency_name in dependencies
        }
        unused_paths = [path for path in paths if os.path.normpath(path) not in used_paths]
        self._result.passed_over = UnsupportedFiles()
        for path in unused_paths:
            self._result.passed_over.add(path)
        self._writer.record_unsupported_files(self._to_relative_names(unused_paths))
