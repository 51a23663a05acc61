"""Worker processes for third-party file readers, which may crash or exhaust memory or CPU time."""

import atexit
import os
import queue
import signal
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import compute_reader_limits
from gluon_car.base.processes import exit_with_parent

_POLL_INTERVAL_SECONDS = 0.05
# Stops loky from restarting a worker whose memory has grown: it would print a warning, and the
# new process would not be monitored.
_WORKER_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}

_idle_executors: queue.SimpleQueue[Any] = queue.SimpleQueue()  # each has one worker process


def run_in_subprocess[R](reader: Callable[..., R], *args: Any, input_bytes: int | None = None) -> R:
    """Return `reader(*args)`, computed in a worker process so that a crash affects only one file.

    Raises FormatError if the worker crashes or, given `input_bytes`, exceeds the limits from
    `compute_reader_limits`.
    """
    from loky import BrokenProcessPool, ProcessPoolExecutor

    try:
        executor = _idle_executors.get_nowait()
    except queue.Empty:
        executor = ProcessPoolExecutor(
            1,
            timeout=30,
            initializer=_initialize_worker,
            initargs=(os.getpid(),),
            env=_WORKER_ENVIRONMENT,
        )
    try:
        process_id = 0 if input_bytes is None else executor.submit(os.getpid).result()
        future = executor.submit(reader, *args)
        if input_bytes is not None:
            _enforce_resource_limits(future, process_id, input_bytes)
        if isinstance(future.exception(), BrokenProcessPool):
            raise BrokenProcessPool
    except BaseException as error:
        executor.shutdown(kill_workers=True)
        if isinstance(error, BrokenProcessPool):
            raise FormatError(
                "the reader process crashed while parsing the file; "
                "export the file again from its source application"
            ) from None
        raise
    _idle_executors.put(executor)
    return future.result()


def _enforce_resource_limits(future: Future[Any], process_id: int, input_bytes: int) -> None:
    """Wait for `future` while monitoring the worker process `process_id`.

    Raises FormatError if its memory or CPU time exceeds `compute_reader_limits(input_bytes)`.
    """
    import psutil

    max_bytes, max_seconds = compute_reader_limits(input_bytes)
    with suppress(psutil.Error):  # the worker has crashed, which `future` reports
        worker = psutil.Process(process_id)
        initial_bytes, initial_seconds = worker.memory_info().rss, sum(worker.cpu_times()[:2])
        while wait([future], _POLL_INTERVAL_SECONDS).not_done:
            if worker.memory_info().rss - initial_bytes > max_bytes:
                limit = f"{max_bytes >> 20:,} MiB of memory"
            elif sum(worker.cpu_times()[:2]) - initial_seconds > max_seconds:
                limit = f"{max_seconds:,.0f} s of CPU time"
            else:
                continue
            raise FormatError(
                f"the reader exceeds the limit of {limit} for {input_bytes:,} bytes of input"
            )


@atexit.register
def _shutdown_executors() -> None:
    """Stop the workers before module teardown, during which loky would print a traceback."""
    while not _idle_executors.empty():
        _idle_executors.get().shutdown()


def _initialize_worker(parent_id: int) -> None:
    """Ignore SIGINT, discard output, and exit when the process `parent_id` does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for file_descriptor in (1, 2):  # warnings from native libraries would corrupt JSON output
        os.dup2(os.open(os.devnull, os.O_WRONLY), file_descriptor)
    exit_with_parent(parent_id)
