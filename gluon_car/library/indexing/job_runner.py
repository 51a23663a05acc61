"""Execution of an update's extraction jobs, with periodic commits of their results."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gluon_car.base.errors import BadFileError
from gluon_car.base.progress import ProgressCallback, ProgressEvent, Stage
from gluon_car.encoders.upright_orientation import UpAxisPrior
from gluon_car.library.indexing.feature_extraction import ExtractionJob, FeatureExtractor
from gluon_car.library.indexing.shape_features import PreviousFeatures
from gluon_car.library.indexing.up_axis_priors import load_up_axis_prior
from gluon_car.library.storage import embedding_store
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.entry_repository import EntryRepository
from gluon_car.library.storage.entry_writer import EntryWriter, IndexedFile
from gluon_car.library.storage.schema import LIBRARY_STATE_SETTING
from gluon_car.library.types import ShapeFeatures, SourceFile
from gluon_car.shapes.formats.registry import get_format_suffix

# Bounds both the work that a killed update loses and the delay until a new shape is searchable.
_COMMIT_INTERVAL_SECONDS = 2
_MAX_COMMIT_SIZE = 256  # shapes; a cluster's workers are idle during a longer commit


class PendingFile(NamedTuple):
    """A file that awaits feature extraction, with the encoders to run on it."""

    source: SourceFile
    encoder_names: tuple[str, ...] = ()  # run even if their input is unchanged
    outdated: IndexedFile | None = None  # its existing entry, if the content hash is unchanged
    upright_rotation: np.ndarray | None = None  # from a copy of the file; overrides the estimate


class JobRunner:
    """Extracts the features of files in `library`, and commits them to `database` periodically.

    The error of each failed file is added to `errors` under the file's name.
    """

    def __init__(
        self,
        database: IndexDatabase,
        library: Path,
        errors: dict[str, BadFileError],
        on_progress: ProgressCallback,
        is_stopped: Callable[[], bool],
    ) -> None:
        self.encoded_names: set[str] = set()
        self._database, self._library, self._errors = database, library, errors
        self._on_progress, self._is_stopped = on_progress, is_stopped

    def run_jobs(
        self,
        files: list[PendingFile],
        extractor: FeatureExtractor,
        stage: Stage,
        *,
        allow_refit: bool = False,
    ) -> None:
        """Run `extractor` on `files`, sorted by content hash, and report progress as `stage`.

        With `allow_refit`, the projections are refitted as soon as their sample is encoded, so
        that the remaining files seldom need a second compression.
        """
        files = sorted(files, key=lambda file: file.source.sha256)

        @cache
        def get_prior(suffix: str) -> UpAxisPrior:
            return load_up_axis_prior(self._database, Path(f"shape{suffix}"))

        jobs = (
            ExtractionJob(
                file.source,
                file.encoder_names,
                replace(
                    get_prior(get_format_suffix(Path(file.source.name))),
                    known_rotation=file.upright_rotation,
                ),
                file.outdated and self._read_previous_features(file.outdated),
            )
            for file in takewhile(lambda _: not self._is_stopped(), files)
        )
        self._on_progress(ProgressEvent(stage, 0, len(files)))
        uncommitted: list[tuple[SourceFile, ShapeFeatures]] = []
        last_commit_time, encoded_hashes = time.monotonic(), set[str]()
        for done_count, (source, result) in enumerate(extractor.run_jobs(jobs, len(files)), 1):
            if isinstance(result, BadFileError):
                self._errors[source.name] = result
            else:
                uncommitted.append((source, result))
                if allow_refit:
                    encoded_hashes.add(source.sha256)
            should_refit = allow_refit and len(encoded_hashes) == embedding_store.PCA_SAMPLE_SIZE
            has_interval_elapsed = time.monotonic() - last_commit_time > _COMMIT_INTERVAL_SECONDS
            if should_refit or has_interval_elapsed or len(uncommitted) >= _MAX_COMMIT_SIZE:
                self._commit_shapes(uncommitted, extractor.precision)
                uncommitted, last_commit_time = [], time.monotonic()
            if should_refit:
                embedding_store.refit_projections(self._database)
                allow_refit = False
            self._on_progress(ProgressEvent(stage, done_count, len(files)))
        self._commit_shapes(uncommitted, extractor.precision)

    def _read_previous_features(self, file: IndexedFile) -> PreviousFeatures:
        repository = EntryRepository(self._database)
        with self._database.open_transaction():
            (entry,) = repository.list_entries([file.id])
            return PreviousFeatures(
                file.source.reader_key or "",
                entry.face_count or 0,
                entry.radius,
                repository.get_surface_points(file.id),
                repository.get_upright_rotations([file.id])[0],
            )

    def _commit_shapes(
        self, shapes: list[tuple[SourceFile, ShapeFeatures]], precision: str
    ) -> None:
        encoded_names = [source.name for source, features in shapes if features.embeddings]
        writer = EntryWriter(self._database)
        with self._database.open_transaction(write=True):
            if shapes:
                writer.upsert_shapes(shapes)
                self._database.set_setting(LIBRARY_STATE_SETTING, None)
            if encoded_names:
                self._database.set_setting("precision", precision)
            errors = list(self._errors.values())
            writer.record_skipped_files(self._library, errors, remove_others=False)
        self.encoded_names.update(encoded_names)
