"""The interface of a feature extractor, and its implementation on local threads."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from gluon_car.base.concurrency import capture_file_errors, map_in_threads
from gluon_car.base.errors import BadFileError
from gluon_car.encoders.upright_orientation import UpAxisPrior
from gluon_car.library.indexing.change_detection import require_unchanged
from gluon_car.library.indexing.encoder_registry import open_encoder
from gluon_car.library.indexing.shape_features import PreviousFeatures, extract_file_features
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.embedding_store import get_embedding_stores
from gluon_car.library.types import ShapeFeatures, SourceFile
from gluon_car.shapes.memory_budget import reserve_file_memory


class ExtractionJob(NamedTuple):
    """One file, and the encoders to run on it."""

    source: SourceFile
    encoder_names: tuple[str, ...]
    up_axis_prior: UpAxisPrior
    previous: PreviousFeatures | None = None  # if set, encoders whose input has changed also run


type ExtractionResult = ShapeFeatures | BadFileError


class FeatureExtractor(Protocol):
    """Runs an index's encoders on the files of its library."""

    @property
    def precision(self) -> str:
        """The inference precision of the index's model, such as "int8"."""

    def run_jobs(
        self, jobs: Iterable[ExtractionJob], expected_count: int
    ) -> Iterator[tuple[SourceFile, ExtractionResult]]:
        """Yield each job's file and result, in order, with a bounded lookahead into `jobs`.

        `expected_count` is the approximate number of jobs.
        """


# Its arguments are the index, the library directory, and the path of one existing library file.
type ExtractorFactory = Callable[[IndexDatabase, Path, Path], FeatureExtractor]


class LocalExtractor:
    """A `FeatureExtractor` that runs in this process, with the index's encoders on `device`.

    Without `use_encoders`, it extracts the geometry metadata and thumbnail, but no embeddings.
    """

    def __init__(
        self, database: IndexDatabase, library: Path, device: str = "cpu", use_encoders: bool = True
    ) -> None:
        self._library = library
        with database.open_transaction():
            names = list(get_embedding_stores(database)) if use_encoders else []
        self._encoders = {name: open_encoder(database, name, device) for name in names}
        self.precision = self._encoders[names[0]].precision if names else ""

    def run_job(self, job: ExtractionJob, expected_count: int) -> ExtractionResult:
        @capture_file_errors
        def extract_features(path: Path) -> ShapeFeatures:
            with reserve_file_memory(path), require_unchanged(path, job.source):
                return extract_file_features(
                    path,
                    library=self._library,
                    up_axis_prior=job.up_axis_prior,
                    encoders=self._encoders,
                    required_names=job.encoder_names,
                    previous=job.previous,
                    expected_count=expected_count,
                )

        return extract_features(self._library / job.source.name)

    def run_jobs(
        self, jobs: Iterable[ExtractionJob], expected_count: int
    ) -> Iterator[tuple[SourceFile, ExtractionResult]]:
        return map_in_threads(lambda job: (job.source, self.run_job(job, expected_count)), jobs)
