"""The client side of feature extraction on a Dask cluster. Only the client writes the index."""

import logging
import pkgutil
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self

import distributed

import gluon_car
from gluon_car.base.errors import BadFileError, UserError, require
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.base.messages import Option
from gluon_car.library.indexing import dask_worker
from gluon_car.library.indexing.encoder_registry import INDEX_MODEL_FILE_NAME
from gluon_car.library.indexing.feature_extraction import ExtractionJob, ExtractionResult
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.types import SourceFile

_CONNECT_TIMEOUT_SECONDS = 10
_NO_WORKER_TIMEOUT_SECONDS = 120
_POLL_INTERVAL_SECONDS = 2
_MAX_PENDING_BATCHES_PER_THREAD = 4  # keeps the other threads busy while one batch is slow
_MAX_BATCH_SIZE, _MAX_BATCH_BYTES = 32, 32 << 20  # of the files in one task
_CRASH_CAUSE = "the Dask worker crashed while extracting this file's features, also on retry"

type _BatchFuture = Future[list[ExtractionResult] | None]  # None if the batch crashed its worker


class DaskExtractor:
    """A `FeatureExtractor` that runs on the workers of the scheduler at `address`.

    It connects in the constructor, so a wrong address or a version mismatch raises UserError
    before any work starts. Each worker runs its model on `device`.
    """

    def __init__(self, address: str, device: str) -> None:
        self.precision = ""
        self._address = address
        self._device = device
        self._plugin_name = ""
        self._thread_count = 1
        self._thread_count_time = 0.0
        self._downloader = ThreadPoolExecutor(2)  # fetches results while the index is written
        # Dask's errors are reported as UserError, so its own log would repeat them.
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        try:
            self._client: Any = distributed.Client(
                address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise UserError(
                t"cannot connect to {Option('scheduler')} {address} ({error})",
                "check that `dask scheduler` is running",
            ) from error
        try:
            self._validate_versions()
        except UserError:
            self._client.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        is_disconnected = self._client.status != "running"
        self._downloader.shutdown(wait=False, cancel_futures=True)
        with closing(self._client), suppress(Exception):  # a failure must not mask `error`
            if self._plugin_name and not is_disconnected:
                self._client.unregister_worker_plugin(self._plugin_name)
        if is_disconnected and isinstance(error, Exception) and not isinstance(error, UserError):
            raise self._create_disconnection_error() from error

    def register_plugin(self, database: IndexDatabase, library: Path, sample_path: Path) -> Self:
        """Send the settings and model of `database` to every worker, and return this extractor.

        Each worker must be able to access `sample_path`, a file in `library`. This method is an
        `ExtractorFactory`.
        """
        # The name is deterministic, so a new run replaces the plugin that a killed run left behind.
        index_key = compute_fingerprint([uuid.getnode(), str(database.directory.resolve())])
        self._plugin_name = f"gluon-car-{index_key}"
        self._library = library
        with database.open_transaction():
            settings = database.get_settings()
        plugin = dask_worker.ExtractorPlugin(
            name=self._plugin_name,
            client_version=gluon_car.__version__,
            settings=settings,
            model_bytes=(database.directory / INDEX_MODEL_FILE_NAME).read_bytes(),
            library=library.resolve(),
            sample_path=library.resolve() / sample_path.relative_to(library),
            device=self._device,
        )
        self._client.register_plugin(plugin)
        precisions = self._client.run(dask_worker.get_precision, self._plugin_name)
        self.precision = min(precisions.values(), default="")
        return self

    def run_jobs(
        self, jobs: Iterable[ExtractionJob], expected_count: int
    ) -> Iterator[tuple[SourceFile, ExtractionResult]]:
        """Run `jobs` on the cluster, and yield each job's source file and result, in order.

        `expected_count`, the approximate number of jobs, determines the batch sizes. The result of
        a job that crashes its worker again on retry is a BadFileError.
        """
        pending: deque[tuple[Sequence[ExtractionJob], _BatchFuture]] = deque()

        def submit_batch(batch: Sequence[ExtractionJob]) -> _BatchFuture:
            task = self._client.submit(
                dask_worker.run_batch,
                self._plugin_name,
                dask_worker.JobBatch(batch),
                expected_count,
                pure=False,
            )
            return self._downloader.submit(self._wait_for_results, task)

        def retry_job(job: ExtractionJob) -> ExtractionResult:
            for _, other_future in pending:  # Dask fails every task of a crashed worker
                other_future.result()
            results = submit_batch([job]).result()
            return results[0] if results else BadFileError(job.source.name, _CRASH_CAUSE)

        def collect_oldest_batch() -> Iterator[tuple[SourceFile, ExtractionResult]]:
            batch, future = pending.popleft()
            results = future.result() or map(retry_job, batch)
            for job, result in zip(batch, results, strict=True):
                if isinstance(result, BadFileError):  # it has the worker's path
                    result = type(result)(self._library / job.source.name, result.cause)
                yield job.source, result

        for batch in self._create_batches(jobs, expected_count):
            pending.append((batch, submit_batch(batch)))
            while len(pending) > _MAX_PENDING_BATCHES_PER_THREAD * max(self._count_threads(), 1):
                yield from collect_oldest_batch()
        while pending:
            yield from collect_oldest_batch()

    def _create_batches(
        self, jobs: Iterable[ExtractionJob], expected_count: int
    ) -> Iterator[list[ExtractionJob]]:
        """Yield `jobs` in batches whose size decreases toward the end, for load balancing."""
        batch, batch_bytes = [], 0
        for index, job in enumerate(jobs):
            batch.append(job)
            batch_bytes += job.source.stat_signature[0]
            task_count = _MAX_PENDING_BATCHES_PER_THREAD * max(self._count_threads(), 1)
            max_size = min((expected_count - index) // task_count, _MAX_BATCH_SIZE)
            if len(batch) >= max_size or batch_bytes >= _MAX_BATCH_BYTES:
                yield batch
                batch, batch_bytes = [], 0
        if batch:
            yield batch

    def _wait_for_results(self, future: Any) -> list[ExtractionResult] | None:
        """Return the result of `future`, or None if it exceeded Dask's limit of worker crashes."""
        last_worker_time = time.monotonic()
        while True:
            try:
                return future.result(_POLL_INTERVAL_SECONDS)
            except distributed.KilledWorker:
                return None
            except CancelledError as error:
                raise self._create_disconnection_error() from error
            except TimeoutError:
                if self._count_threads():
                    last_worker_time = time.monotonic()
                require(
                    time.monotonic() - last_worker_time < _NO_WORKER_TIMEOUT_SECONDS,
                    f"the scheduler at {self._address} has had no workers for "
                    f"{_NO_WORKER_TIMEOUT_SECONDS} s",
                    "start workers and index again to resume",
                )

    def _count_threads(self) -> int:
        """Return the cluster's thread count, which is cached for one poll interval."""
        if time.monotonic() - self._thread_count_time > _POLL_INTERVAL_SECONDS:
            self._thread_count = sum(self._client.nthreads().values())
            self._thread_count_time = time.monotonic()
        return self._thread_count

    def _validate_versions(self) -> None:
        # A standard library function can be unpickled even where gluon-car is not installed.
        version_call = pkgutil.resolve_name, "gluon_car:__version__"
        worker_versions = self._client.run(*version_call, on_error="return")
        require(
            worker_versions,
            f"the scheduler at {self._address} has no workers, expected at least one",
            "start workers with `dask worker`",
        )
        versions = {
            f"the worker at {address}": version for address, version in worker_versions.items()
        }
        try:  # the scheduler also unpickles each job
            versions["the scheduler"] = self._client.run_on_scheduler(*version_call)
        except ImportError, AttributeError:
            versions["the scheduler"] = None
        expected = gluon_car.__version__
        for node, version in versions.items():
            actual = f"gluon-car {version}" if isinstance(version, str) else "no gluon-car version"
            require(
                version == expected,
                f"{node} has {actual}, expected {expected}",
                f"install gluon-car {expected} there",
            )

    def _create_disconnection_error(self) -> UserError:
        return UserError(
            f"the connection to the scheduler at {self._address} was lost", "index again to resume"
        )
