"""A memory budget for concurrent file processing, which bounds peak memory at any core count."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from gluon_car.base.concurrency import raise_if_cancelled
from gluon_car.base.errors import BadFileError, UserError
from gluon_car.base.system import release_free_memory
from gluon_car.shapes.file_access import get_external_dependencies, get_file_size
from gluon_car.shapes.formats.registry import get_format_suffix, is_gzipped
from gluon_car.shapes.loader import wrap_file_errors

_BUDGET_VARIABLE = "GLUON_CAR_MEMORY_GB"
_MIN_DEFAULT_BUDGET_BYTES = 1 << 30
_DEFAULT_MEMORY_FRACTION = 1 / 32
# Peak working memory per byte of a file. A binary STL spends 50 bytes on a face, a format with
# indexed vertices about 18, and a compressed one about 10.
_BYTES_PER_FILE_BYTE = {".stl": 6, ".3mf": 25, ".laz": 25, ".fbx": 25, ".usdc": 25, ".usdz": 25}
_DEFAULT_BYTES_PER_FILE_BYTE = 14
_GZIP_RATIO = 4
_MIN_RESERVATION_BYTES = 32 << 20  # smaller reservations are not counted, and bypass the queue
_MIN_RELEASE_BYTES = 128 << 20  # below it, the later page faults outweigh the freed memory
# A larger file is not parsed for its dependencies before admission. Its buffers are embedded.
_MAX_PARSED_FILE_BYTES = 8 << 20


def get_default_budget() -> int:
    """Return the budget in bytes: GLUON_CAR_MEMORY_GB, or else a fraction of physical memory."""
    import psutil

    if (configured_bytes := _read_configured_budget()) is not None:
        return configured_bytes
    memory = psutil.virtual_memory()
    budget = max(_MIN_DEFAULT_BUDGET_BYTES, int(memory.total * _DEFAULT_MEMORY_FRACTION))
    return min(budget, memory.available // 2)


def _read_configured_budget() -> int | None:
    text = os.environ.get(_BUDGET_VARIABLE)
    try:
        return int(float(text) * 1e9) if text else None
    except ValueError, OverflowError:
        raise UserError(f"{_BUDGET_VARIABLE} must be a number of gigabytes, got {text!r}") from None


def estimate_working_bytes(path: Path) -> int:
    """Return the approximate peak memory to read and process the shape file at `path`."""
    file_size = 0
    with suppress(BadFileError), wrap_file_errors(path):  # the reader reports the error
        file_size = get_file_size(path)
        if file_size <= _MAX_PARSED_FILE_BYTES:
            file_size += sum(map(get_file_size, get_external_dependencies(path)))
    factor = _BYTES_PER_FILE_BYTE.get(get_format_suffix(path), _DEFAULT_BYTES_PER_FILE_BYTE)
    return file_size * factor * (_GZIP_RATIO if is_gzipped(path) else 1)


class MemoryBudget:
    """A FIFO semaphore of `budget_bytes` bytes.

    A reservation larger than the budget is admitted when no other reservation is held. A thread's
    outermost reservation must cover its nested ones, which are not counted and never block.
    Without `budget_bytes`, `get_default_budget` is called for each reservation.
    """

    def __init__(self, budget_bytes: int | None = None) -> None:
        self._budget_bytes = budget_bytes
        self._reserved_bytes = 0
        self._queue: deque[int] = deque()  # of thread IDs
        self._condition = threading.Condition()
        self._holder_ids: set[int] = set()  # of threads

    @contextmanager
    def reserve_bytes(self, byte_count: int) -> Iterator[None]:
        """Block until `byte_count` bytes are available, and reserve them for the `with` block."""
        thread_id = threading.get_ident()
        if thread_id in self._holder_ids:
            yield
            return
        budget_bytes = self._budget_bytes or get_default_budget()

        def is_admitted() -> bool:
            fits = self._reserved_bytes + byte_count <= budget_bytes
            return self._queue[0] == thread_id and (fits or not self._reserved_bytes)

        with self._condition:
            self._queue.append(thread_id)
            try:
                self._condition.wait_for(is_admitted)
            finally:
                self._queue.remove(thread_id)
                self._condition.notify_all()
            self._reserved_bytes += byte_count
            self._holder_ids.add(thread_id)
        try:
            raise_if_cancelled()
            yield
            if byte_count >= _MIN_RELEASE_BYTES:
                release_free_memory()
        finally:
            with self._condition:
                self._reserved_bytes -= byte_count
                self._holder_ids.remove(thread_id)
                self._condition.notify_all()


_process_budget = MemoryBudget()


def reserve_memory(byte_count: int) -> AbstractContextManager[None]:
    """Return a context manager that reserves `byte_count` bytes of the process's budget."""
    _read_configured_budget()  # an invalid value fails at the first file, whatever its size
    is_small = byte_count < _MIN_RESERVATION_BYTES
    return nullcontext() if is_small else _process_budget.reserve_bytes(byte_count)


def reserve_file_memory(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that reserves the memory to read and process the file at `path`."""
    return reserve_memory(estimate_working_bytes(path))
