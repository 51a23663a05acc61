"""A background job that detects duplicates, and reruns on demand when the index has changed."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from gluon_car.base.errors import BadFileError, UserError
from gluon_car.base.progress import ProgressEvent, Stage
from gluon_car.library.index import Index
from gluon_car.server.services.jobs import BackgroundJob, EventCallback, JobStatus
from gluon_car.server.services.shapes import get_shape_key

if TYPE_CHECKING:
    from gluon_car.library.duplicates import DuplicateMember

_MAX_PRECOMPUTED_KEEPERS = 3000


@dataclass(frozen=True)
class DetectionState:
    """The job's status, and the result of the last detection that completed."""

    status: JobStatus
    groups: list[list[DuplicateMember]] = field(default_factory=list)
    unchecked: list[BadFileError] = field(default_factory=list)
    shape_keys: dict[int, str] = field(default_factory=dict)  # by entry ID, at detection time


class DuplicateDetector:
    """Runs `find_duplicates` on `index` in a child process, and holds its latest result."""

    def __init__(
        self,
        index: Index,
        related: bool,
        is_indexing: Callable[[], bool],
        list_chosen_ids: Callable[[], list[int]],
    ) -> None:
        self._index, self._is_indexing, self._list_chosen_ids = index, is_indexing, list_chosen_ids
        self._job_arguments = {"index_directory": str(index.folder), "related": related}
        self._state = DetectionState(JobStatus(Stage.OFF))
        self._lock = threading.Lock()
        self._job: BackgroundJob | None = None
        self._index_revision: int | None = None

    def get_state(self) -> DetectionState:
        return self._state

    def poll_state(self, *, retry: bool = True) -> DetectionState:
        """Return the `DetectionState`. Start a detection if none has run or the result is stale.

        A stale result is not refreshed during indexing, which would invalidate it again. With
        `retry`, a failed state is returned once, and the next call restarts the detection.
        """
        with self._lock:
            revision, stage = self._index.get_revision(), self._state.status.stage
            is_stale = revision != self._index_revision and not self._is_indexing()
            if stage is Stage.OFF or (stage in (Stage.DONE, Stage.FAILED) and is_stale):
                self.close()
                self._index_revision = revision
                self._set_status(JobStatus(Stage.STARTING))
                # The IDs only warm a cache, so they are truncated to fit the command line.
                keep = self._list_chosen_ids()[:_MAX_PRECOMPUTED_KEEPERS]
                arguments = self._job_arguments | {"keep": keep}
                self._job = BackgroundJob(_detect_duplicates, arguments, self._handle_event)
            elif stage is Stage.FAILED and retry:
                self._index_revision = None
            return self._state

    def close(self) -> None:
        if self._job:
            self._job.stop()

    def _handle_event(self, event: object) -> None:
        match event:
            case ProgressEvent(stage, done, total):
                self._set_status(JobStatus(stage, done, total))
            case DetectionState():
                self._state = event
            case Exception():
                self._set_status(JobStatus.from_error(event))

    def _set_status(self, status: JobStatus) -> None:
        self._state = replace(self._state, status=status)


def _detect_duplicates(
    send_event: EventCallback, index_directory: str, related: bool, keep: list[int]
) -> None:
    from gluon_car.library.duplicates import find_duplicates
    from gluon_car.library.duplicates.keepers import apply_keepers

    try:
        with Index(index_directory) as index:
            all_keys = {entry.id: get_shape_key(entry) for entry in index.list_entries()}
            report = find_duplicates(index, related=related, progress=send_event)
            apply_keepers(index, report.groups, keep, [])  # fills the cache for the server
    except (UserError, OSError) as error:
        send_event(error)
        return
    # A shape that was indexed after `all_keys` was read has no key, and is not shown.
    member_ids = (member.id for group in report.groups for member in group)
    shape_keys = {entry_id: all_keys.get(entry_id, "") for entry_id in member_ids}
    send_event(DetectionState(JobStatus(Stage.DONE), report.groups, report.unchecked, shape_keys))
