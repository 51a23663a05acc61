"""Thread pools for work that releases the GIL, and file locks between processes.

The operating system releases a file lock when the process that holds it dies.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from gluon_car.base.atomic_write import remove_partial_files
from gluon_car.base.errors import BadFileError, UserError
from gluon_car.base.messages import Option

_blas_lock = threading.Lock()
_blas_limit_stack: list[Any] = []
_worker_state = threading.local()  # has `closed_event` in a thread of `map_in_threads`


@cache
def get_cpu_count() -> int:
    """Return the number of usable CPUs, given this process's affinity and its cgroup's quota."""
    import loky

    return min(loky.cpu_count(), os.process_cpu_count() or 1)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within the block.

    BLAS threads busy-wait, which stalls `eigh` on a loaded machine.
    """
    import scipy.linalg  # noqa: F401 - SciPy bundles its own BLAS, which must be loaded to be limited
    from threadpoolctl import threadpool_limits

    # The limit is process-wide, so the last thread to exit restores the value that the first saved.
    with _blas_lock:
        _blas_limit_stack.append(threadpool_limits(1, "blas"))
    try:
        yield
    finally:
        with _blas_lock:
            _blas_limit_stack.pop().restore_original_limits()


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int | None = None
) -> Iterator[R]:
    """Yield `function(item)` for each of `items`, in order, computed on a thread pool.

    `thread_count` defaults to the CPU count. At most `2 * thread_count` results are buffered.
    """
    thread_count = thread_count or get_cpu_count()
    closed_event = threading.Event()

    def initialize_worker() -> None:
        _worker_state.closed_event = closed_event

    with ThreadPoolExecutor(thread_count, initializer=initialize_worker) as pool:
        try:
            yield from pool.map(function, items, buffersize=2 * thread_count)
        finally:
            closed_event.set()


def raise_if_cancelled() -> None:
    """Raise CancelledError in a thread of `map_in_threads` whose iterator has been closed."""
    closed_event = getattr(_worker_state, "closed_event", None)
    if closed_event and closed_event.is_set():
        raise CancelledError


def capture_file_errors[T, R](function: Callable[[T], R]) -> Callable[[T], R | BadFileError]:
    """Return a wrapper of `function` that returns a BadFileError instead of raising it."""

    def call_function(item: T) -> R | BadFileError:
        try:
            return function(item)
        except BadFileError as error:
            return error.with_traceback(None)

    return call_function


@contextmanager
def lock_directory(directory: Path, activity: str, option_name: str = "out") -> Iterator[None]:
    """Create and lock `directory`. Raises UserError if another process holds its lock.

    The message names `activity`, such as "training", and the directory's option `option_name`.
    """
    import filelock  # lazy, because it imports asyncio and `classify` takes no lock

    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"another process is {activity} in {directory}",
            t"wait for it to finish, or pass a different {Option(option_name)}",
        ) from None
    try:
        remove_partial_files(directory)
        yield
    finally:
        lock.release()


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an inter-process lock for `path`, blocking until it is available."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        yield
