"""Batching and retries in the Dask client, against an in-process fake cluster."""

from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import distributed

from gluon_car.library.indexing.change_detection import FileChangedError
from gluon_car.library.indexing.dask_executor import DaskExtractor
from gluon_car.library.indexing.feature_extraction import ExtractionJob
from gluon_car.library.types import SourceFile


def test_crashed_batch_fails_only_the_crashing_file():
    batch_sizes = []

    def submit_batch(_function, _plugin_name, batch, _expected_count, pure):
        names, future = [job.source.name for job in batch.jobs], Future()
        batch_sizes.append(len(names))
        if "7" in names:
            future.set_exception(distributed.KilledWorker("task", mock.Mock(), 0))
        else:
            future.set_result([FileChangedError("x", "changed") if n == "9" else n for n in names])
        return future

    client = mock.Mock(submit=submit_batch, nthreads=lambda: {"worker": 1})
    with (
        mock.patch.object(distributed, "Client", return_value=client),
        mock.patch.object(DaskExtractor, "_validate_versions"),
    ):
        extractor = DaskExtractor("unused", "cpu")
    extractor._library = Path("library")
    names = list(map(str, range(200)))
    jobs = [ExtractionJob(SourceFile(name, "", [1], None), (), None) for name in names]
    results = {source.name: result for source, result in extractor.run_jobs(jobs, len(jobs))}
    assert list(results) == names and max(batch_sizes) == 32
    assert "crashed" in results.pop("7").cause
    changed_error = results.pop("9")
    assert isinstance(changed_error, FileChangedError)
    assert Path(changed_error.name) == Path("library/9")
    assert all(name == result for name, result in results.items())
