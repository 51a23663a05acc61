"""The service that plans, applies and undoes a cleanup for the HTTP API."""

from dataclasses import asdict, dataclass

from gluon_car.base.errors import require
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.base.messages import Command
from gluon_car.base.paths import get_canonical_path
from gluon_car.base.progress import Stage
from gluon_car.library.annotations import FileTracker
from gluon_car.library.cleanup.journal import Journal
from gluon_car.library.cleanup.results import CleanupResult, FileMove, UnmovedFile
from gluon_car.server.services.duplicates import DuplicateService
from gluon_car.server.services.jobs import JobStatus
from gluon_car.server.services.shapes import ShapeRepository
from gluon_car.server.services.watcher import IndexWatcher


@dataclass(frozen=True)
class CleanupPlan:
    activity: JobStatus  # of duplicate detection; the plan is empty until its stage is Done
    id: str  # a fingerprint of `moves`
    moves: list[FileMove]
    kept: list[UnmovedFile]  # freeable, but not part of the plan
    trash: str
    trashed: int | None  # the number of files that an undo would restore; None if no journal exists
    interrupted: bool
    allowed: bool  # whether this server can apply and undo it
    apply_command: str
    undo_command: str


@dataclass(frozen=True)
class CleanupOutcome:
    moved: int
    failed: list[UnmovedFile]


class CleanupService:
    """Plans a cleanup from the reviewed duplicate groups, applies it, and undoes the last one."""

    def __init__(
        self,
        repository: ShapeRepository,
        tracker: FileTracker,
        duplicates: DuplicateService,
        watcher: IndexWatcher,
        is_allowed: bool,
    ) -> None:
        self._repository, self._tracker, self._index = repository, tracker, repository.index
        self._duplicates, self._watcher, self.is_allowed = duplicates, watcher, is_allowed

    def get_plan(self) -> CleanupPlan:
        status = self._duplicates.get_detection_status()
        plan, journal = self._create_plan(status), Journal.load_latest(self._tracker.library)
        command = ("cleanup", "--index", self._index.folder)
        return CleanupPlan(
            activity=status,
            id=_compute_plan_id(plan),
            moves=plan.moves,
            kept=plan.kept,
            trash=str(plan.trash),
            trashed=len(journal.list_trashed_moves()) if journal else None,
            interrupted=plan.interrupted,
            allowed=self.is_allowed,
            apply_command=Command(*command, "--apply").to_shell_string(),
            undo_command=Command(*command, "--undo").to_shell_string(),
        )

    def apply_plan(self, plan_id: str) -> CleanupOutcome:
        """Apply the plan `plan_id`. Raise UserError if the current plan is a different one."""
        from gluon_car.library.cleanup.execution import apply_cleanup

        def create_plan() -> CleanupResult:
            plan = self._create_plan(self._duplicates.get_detection_status())
            current_id = _compute_plan_id(plan)
            require(
                current_id == plan_id,
                f"the cleanup plan has changed from ID {plan_id[:8]!r} to {current_id[:8]!r}",
                "review it again",
            )
            return plan

        self._require_matching_library()
        return self._finish_cleanup(apply_cleanup(self._index, self._tracker, create_plan))

    def undo_last_cleanup(self) -> CleanupOutcome:
        from gluon_car.library.cleanup.execution import reindex_restored_files, undo_cleanup

        self._require_matching_library()
        result = undo_cleanup(self._index, self._tracker)
        if self._watcher.status.stage is Stage.OFF:
            reindex_restored_files(self._index, self._tracker)
        return self._finish_cleanup(result)

    def _create_plan(self, status: JobStatus) -> CleanupResult:
        from gluon_car.library.cleanup.planning import plan_cleanup

        is_done = status.stage is Stage.DONE
        return plan_cleanup(self._index, self._duplicates.list_reviewed_groups() if is_done else [])

    def _require_matching_library(self) -> None:
        """Raise UserError if the index's library directory differs from the served directory."""
        require(
            get_canonical_path(self._index.library) == self._tracker.library,
            f"the index's library is {self._index.library}, expected {self._tracker.library}",
            "update the index first",
        )

    def _finish_cleanup(self, result: CleanupResult) -> CleanupOutcome:
        self._repository.get_listing(refresh=True)
        return CleanupOutcome(len(result.moves), result.failed)


def _compute_plan_id(plan: CleanupResult) -> str:
    return compute_fingerprint(list(map(asdict, plan.moves)))
