"""The worker side of feature extraction on Dask: a `LocalExtractor` on an empty index."""

import multiprocessing
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import distributed

import gluon_car
from gluon_car.base.errors import UserError, require
from gluon_car.library.indexing.encoder_registry import INDEX_MODEL_FILE_NAME
from gluon_car.library.indexing.feature_extraction import (
    ExtractionJob,
    ExtractionResult,
    LocalExtractor,
)
from gluon_car.library.storage.database import IndexDatabase, create_database
from gluon_car.shapes.file_access import exists


@dataclass
class ExtractorPlugin(distributed.WorkerPlugin):
    """A Dask worker plugin that builds a `LocalExtractor` from an index's settings and model."""

    name: str
    client_version: str
    settings: dict[str, Any]
    model_bytes: bytes
    library: Path
    sample_path: Path  # a library file that exists on the client
    device: str

    @cached_property
    def extractor(self) -> LocalExtractor:
        """The worker's extractor. Raises UserError on a version mismatch or an unmounted library.

        It is created lazily, because Dask only logs a `setup` error on a worker that joins late.
        """
        worker_name = f"the worker at {self._address}"
        require(
            self.client_version == gluon_car.__version__,
            f"{worker_name} has gluon-car {gluon_car.__version__}, expected {self.client_version}",
            f"install gluon-car {self.client_version} there",
        )
        require(
            exists(self.sample_path),
            f"{worker_name} cannot access the library file {self.sample_path}",
            "mount the library at the same path on each worker",
        )
        try:
            return LocalExtractor(self._database, self.library, self.device)
        except UserError as error:
            raise UserError(t"on {worker_name}: {error.message}", error.remediation) from error

    def setup(self, worker: Any) -> None:
        # Some readers run in a child process, which a daemon process cannot start.
        multiprocessing.current_process().daemon = False
        self._address = worker.address
        self._temporary_directory = tempfile.TemporaryDirectory(dir=worker.local_directory)
        index_directory = Path(self._temporary_directory.name)
        create_database(index_directory)
        (index_directory / INDEX_MODEL_FILE_NAME).write_bytes(self.model_bytes)
        self._database = IndexDatabase(index_directory)
        with self._database.open_transaction(write=True):
            for name, value in self.settings.items():
                self._database.set_setting(name, value)

    def teardown(self, worker: Any) -> None:
        self._database.close()
        self._temporary_directory.cleanup()


def get_precision(plugin_name: str, dask_worker: Any) -> str:
    """Return the inference precision of the plugin `plugin_name`. Dask injects `dask_worker`."""
    return dask_worker.plugins[plugin_name].extractor.precision


class JobBatch:
    """An opaque wrapper of one task's `jobs`, which stops Dask from traversing them for futures."""

    def __init__(self, jobs: Sequence[ExtractionJob]) -> None:
        self.jobs = jobs


def run_batch(plugin_name: str, batch: JobBatch, expected_count: int) -> list[ExtractionResult]:
    """Run `batch` with the extractor of the current worker's plugin `plugin_name`."""
    plugin: Any = distributed.get_worker().plugins[plugin_name]
    return [plugin.extractor.run_job(job, expected_count) for job in batch.jobs]
