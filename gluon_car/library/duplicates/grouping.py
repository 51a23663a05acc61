"""Greedy leader clustering of candidates.

Every member is compared directly with its group's first file, so tolerances cannot accumulate
along a chain of matches.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from gluon_car.base.concurrency import capture_file_errors, map_in_threads
from gluon_car.base.errors import BadFileError
from gluon_car.geometry.comparison.compare import find_relation
from gluon_car.geometry.comparison.large_meshes import compare_large_meshes
from gluon_car.geometry.comparison.results import Comparison, Relation
from gluon_car.geometry.surface import PreparedSurface
from gluon_car.library.duplicates.candidates import CANDIDATE_RADIUS
from gluon_car.library.duplicates.comparison_cache import ComparisonCache, MatchResult
from gluon_car.library.duplicates.files import Candidate, VerifiedFile
from gluon_car.shapes.loader import wrap_file_errors
from gluon_car.shapes.memory_budget import reserve_memory

# The leader, then each member with the result of its comparison with the leader.
type CandidateGroup = list[tuple[Candidate, MatchResult]]

IDENTICAL = MatchResult(Relation.IDENTICAL)
_DIFFERENT = MatchResult(Relation.DIFFERENT, overlap=0.0)


def compare_files(
    reference: VerifiedFile,
    files: Iterable[VerifiedFile],
    *,
    related: bool,
    is_running: Callable[[], bool] = lambda: True,
) -> dict[str, MatchResult | BadFileError]:
    """Compare each distinct content of `files` with `reference`. The result is by content key.

    It omits the content keys that are not yet compared when `is_running()` becomes false.
    """
    files_by_key = {file.content_key: file for file in files}
    if not files_by_key:
        return {}
    load_reference_shape = cache(reference.load_shape)
    load_reference_surface = cache(lambda: PreparedSurface(load_reference_shape()))

    @capture_file_errors
    def compare_file(file: VerifiedFile) -> MatchResult:
        with wrap_file_errors(file.path):
            shape = file.load_shape()
            match = compare_large_meshes(load_reference_shape(), shape)
            if match is None:
                surfaces = load_reference_surface(), PreparedSurface(shape)
                match = find_relation(*surfaces, related=related)
        if not isinstance(match, Comparison):
            return _DIFFERENT
        return MatchResult(match.relation, match.scale, match.deviation, match.exact)

    byte_count = max(file.estimate_working_bytes() for file in files_by_key.values())
    with reserve_memory(reference.estimate_working_bytes() + byte_count):
        return {key: compare_file(file) for key, file in files_by_key.items() if is_running()}


def record_results(
    comparison_cache: ComparisonCache,
    reference: VerifiedFile,
    results: dict[str, MatchResult | BadFileError],
    related: bool,
    errors: list[BadFileError],
) -> dict[str, MatchResult]:
    """Append each BadFileError in `results` to `errors`, and return the other results.

    Those are stored in `comparison_cache`, under the key of `reference` and with `related`.
    """
    match_results = {}
    for key, result in results.items():
        if isinstance(result, BadFileError):
            errors.append(result)
        else:
            match_results[key] = result
            comparison_cache.add_match_result(reference.content_key, key, related, result)
    return match_results


class _ComparisonJob(NamedTuple):
    leader_row: int
    neighbor_rows: list[int]
    cached_results: dict[str, MatchResult]  # by content key


@dataclass
class GroupBuilder:
    """Groups `candidates` greedily: in priority order, each unassigned one takes its matches."""

    candidates: Sequence[Candidate]  # highest retention priority first
    find_neighbors: Callable[[int], np.ndarray]  # returns the rows to compare with a row
    comparison_cache: ComparisonCache
    related: bool
    stop_event: threading.Event
    errors: list[BadFileError]  # errors of unreadable files are appended

    def build_groups(self, on_progress: Callable[[int], object]) -> Iterator[CandidateGroup]:
        """Yield each group of two or more. `on_progress` receives the count of assigned rows."""
        is_unassigned, assigned_count = np.ones(len(self.candidates), bool), 0
        while is_unassigned.any() and self._is_running():
            jobs = takewhile(self._is_running, self._generate_jobs(is_unassigned.copy()))
            for job, results in map_in_threads(lambda job: (job, self._run_job(job)), jobs):
                leader = self.candidates[job.leader_row].file
                match_results = job.cached_results | record_results(
                    self.comparison_cache, leader, results, self.related, self.errors
                )
                members = self._select_members(job, match_results, is_unassigned)
                is_unassigned[[job.leader_row, *members]] = False
                assigned_count += 1 + len(members)
                on_progress(assigned_count)
                if members:
                    group = {job.leader_row: IDENTICAL} | members
                    yield [(self.candidates[row], match) for row, match in group.items()]
            self.comparison_cache.flush()

    def _is_running(self, *_: object) -> bool:
        return not self.stop_event.is_set()

    def _generate_jobs(self, is_unassigned: np.ndarray) -> Iterator[_ComparisonJob]:
        """Yield a job for each row that cannot join a higher-priority row's group.

        These rows are all leaders, so their jobs can run in parallel.
        """
        is_reserved = np.zeros(len(is_unassigned), bool)
        for row in np.flatnonzero(is_unassigned).tolist():
            if is_reserved[row]:
                continue
            neighbor_rows = self.find_neighbors(row)
            neighbor_rows = neighbor_rows[is_unassigned[neighbor_rows]]
            is_reserved[neighbor_rows] = True
            if (neighbor_rows > row).all():
                key, cached_results = self.candidates[row].file.content_key, {}
                if len(neighbor_rows):
                    cached_results = self.comparison_cache.get_match_results(key, self.related)
                cached_results[key] = IDENTICAL
                yield _ComparisonJob(row, neighbor_rows.tolist(), cached_results)

    def _run_job(self, job: _ComparisonJob) -> dict[str, MatchResult | BadFileError]:
        """Compare `job`'s leader with its uncached neighbors. Return results by content key."""
        files = (self.candidates[row].file for row in job.neighbor_rows)
        uncached_files = (file for file in files if file.content_key not in job.cached_results)
        leader = self.candidates[job.leader_row].file
        return compare_files(
            leader, uncached_files, related=self.related, is_running=self._is_running
        )

    def _select_members(
        self, job: _ComparisonJob, match_results: dict[str, MatchResult], is_unassigned: np.ndarray
    ) -> dict[int, MatchResult]:
        """Return the match result of each neighbor that joins the leader's group, by row."""
        members = {}
        leader_unit, first_size = self.candidates[job.leader_row].metadata.unit, None
        for row in job.neighbor_rows:
            file, metadata = self.candidates[row]
            match = match_results.get(file.content_key, _DIFFERENT)
            relation = match.relation
            is_match = relation.is_copy or (self.related and relation != Relation.DIFFERENT)
            if not (is_match and is_unassigned[row]):
                continue
            # The same coordinates in inches and in millimeters both match a leader with no unit,
            # but not each other. Only files of the first such physical size join the group.
            if relation.is_copy and metadata.unit and not leader_unit:
                size = metadata.unit * metadata.moment_invariants[0]
                first_size = first_size or size
                if not math.isclose(size, first_size, rel_tol=2 * CANDIDATE_RADIUS):
                    continue
            members[row] = match
        return members
