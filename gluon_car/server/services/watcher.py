"""A background job that polls the library for changes and updates the index.

It polls because network file systems send no change notifications. The polling mode of
watchfiles is not a substitute: it fails on symlink cycles and undecodable names, and misses a
file replaced by one whose modification time is not newer.
"""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gluon_car.base.errors import UserError
from gluon_car.base.progress import ProgressEvent, Stage, print_notice
from gluon_car.library.indexing.library_state import hash_directory_state
from gluon_car.library.indexing.update import update_index
from gluon_car.server.services.jobs import BackgroundJob, EventCallback, JobCrashedError, JobStatus

_MIN_POLL_INTERVAL_SECONDS = 1.0
_POLL_THROTTLE_FACTOR = 30  # the interval between scans is at least 30 times a scan's duration
_DEBOUNCE_SECONDS = 1.0  # lets a copy or a move finish before the update starts
_INITIAL_RETRY_DELAY_SECONDS = 2
_MAX_RETRY_DELAY_SECONDS = 300


@dataclass(frozen=True)
class _UpdateCompleted:
    missing_count: int


class IndexWatcher:
    """Keeps an index up to date, and restarts its job after a crash.

    A listener thread calls `on_updated` after each full update.
    """

    def __init__(
        self,
        library_directory: Path,
        index_directory: Path,
        words: bool | None,
        on_updated: Callable[[], None],
    ) -> None:
        self.status = JobStatus(Stage.OFF)
        self._job_arguments = {
            "library_directory": str(library_directory),
            "index_directory": str(index_directory),
            "words": words,
        }
        self._on_updated = on_updated
        self._lock = threading.RLock()
        self._restart_delay_seconds = _INITIAL_RETRY_DELAY_SECONDS
        self._job: BackgroundJob | None = None

    def start(self, prune: bool = False) -> None:
        """Start or restart the job. With `prune`, its first update removes any number of files."""
        with self._lock:
            if self._job:
                self._job.stop()
            self.status = JobStatus(Stage.LISTING)
            arguments = self._job_arguments | {"prune": prune}
            self._job = BackgroundJob(_watch_library, arguments, self._handle_event)

    def close(self) -> None:
        with self._lock:
            if self._job:
                self._job.stop()
            self._job, self.status = None, JobStatus(Stage.OFF)

    def is_indexing(self) -> bool:
        return self.status.stage not in (Stage.WATCHING, Stage.FAILED, Stage.OFF)

    def _handle_event(self, event: object) -> None:
        match event:
            case ProgressEvent(stage, done, total):
                self.status = JobStatus(stage, done, total)
            case _UpdateCompleted(missing_count):
                self._restart_delay_seconds = _INITIAL_RETRY_DELAY_SECONDS
                try:
                    self._on_updated()
                except UserError as error:
                    self._report_failure(error)
                else:
                    self.status = JobStatus(
                        Stage.WATCHING, can_prune=missing_count > 0, missing=missing_count
                    )
            case JobCrashedError():
                self._report_failure(event)
                self._schedule_restart()
            case Exception():
                self._report_failure(event)

    def _schedule_restart(self) -> None:
        """Restart the crashed job with exponential backoff, unless it is stopped first."""
        crashed_listener = threading.current_thread()

        def restart_job() -> None:
            with self._lock:
                if self._job and self._job.listener is crashed_listener:
                    self.start()

        timer = threading.Timer(self._restart_delay_seconds, restart_job)
        timer.daemon = True
        timer.start()
        self._restart_delay_seconds = min(2 * self._restart_delay_seconds, _MAX_RETRY_DELAY_SECONDS)

    def _report_failure(self, error: Exception) -> None:
        status = JobStatus.from_error(error)
        if status != self.status:
            print_notice(f"The index is not up to date: {error}")
        self.status = status


def _watch_library(
    send_event: EventCallback,
    library_directory: str,
    index_directory: str,
    words: bool | None,
    prune: bool,
) -> None:
    """Update the index in `index_directory` whenever `library_directory` changes, until killed.

    `send_event` receives progress, completions and errors. A failed update is retried with
    exponential backoff. `words` and `prune` are as in `update_index`, but `prune` applies only to
    the first update.
    """
    retry_delay_seconds, is_retry = _INITIAL_RETRY_DELAY_SECONDS, False

    def send_progress(event: ProgressEvent) -> None:
        # A retry reports no progress before indexing, so that the Failed status remains visible.
        if not is_retry or event.stage in (Stage.PREVIEWING, Stage.INDEXING):
            send_event(event)

    while True:
        digest, retry_deadline = hash_directory_state(Path(library_directory)), math.inf
        try:
            result = update_index(
                library_directory,
                index_directory,
                prune=prune,
                words=words,
                progress=send_progress,
                interactive=True,
            )
        except (UserError, OSError) as error:
            send_event(error)
            retry_deadline, is_retry = time.monotonic() + retry_delay_seconds, True
            retry_delay_seconds = min(2 * retry_delay_seconds, _MAX_RETRY_DELAY_SECONDS)
        else:
            send_event(_UpdateCompleted(result.missing))
            retry_delay_seconds, is_retry = _INITIAL_RETRY_DELAY_SECONDS, False
        prune = False
        _wait_for_change(Path(library_directory), digest, retry_deadline)
        time.sleep(_DEBOUNCE_SECONDS)


def _wait_for_change(directory: Path, digest: str, deadline: float) -> None:
    """Poll until the state of `directory` differs from `digest`, or the monotonic `deadline`."""
    while (scan_start := time.monotonic()) < deadline:
        if hash_directory_state(directory) != digest:
            return
        scan_seconds = time.monotonic() - scan_start
        time.sleep(max(_MIN_POLL_INTERVAL_SECONDS, _POLL_THROTTLE_FACTOR * scan_seconds))
