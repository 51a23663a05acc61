"""The duplicate detection pipeline. The library is never modified."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, repeat, takewhile
from pathlib import Path

import numpy as np

from gluon_car.base.concurrency import capture_file_errors, limit_blas_threads, map_in_threads
from gluon_car.base.errors import BadFileError
from gluon_car.base.progress import ProgressCallback, ProgressEvent, Stage
from gluon_car.geometry import tolerances
from gluon_car.geometry.units import SizeReference, find_unit_conversion_factor
from gluon_car.library.duplicates.candidates import CandidateIndex
from gluon_car.library.duplicates.comparison_cache import ComparisonCache, open_comparison_cache
from gluon_car.library.duplicates.dense_clusters import SignatureFilter
from gluon_car.library.duplicates.files import (
    Candidate,
    IndexView,
    VerifiedFile,
    compute_content_key,
)
from gluon_car.library.duplicates.grouping import GroupBuilder
from gluon_car.library.duplicates.keepers import apply_keepers
from gluon_car.library.duplicates.members import (
    convert_to_revision,
    create_members,
    create_single_member,
)
from gluon_car.library.duplicates.references import find_referenced_inodes
from gluon_car.library.duplicates.results import DuplicateMember, DuplicateReport
from gluon_car.library.duplicates.retention import compute_retention_key
from gluon_car.library.duplicates.revisions import OverlapMeter, find_revision_sets
from gluon_car.library.types import Entry, compute_size_mask, require_non_negative


@limit_blas_threads()
def find_duplicates(
    index: IndexView,
    *,
    related: bool = False,
    similar: bool = False,
    within: float | None = None,
    size_within: float | None = None,
    keep: Sequence[int] = (),
    progress: ProgressCallback = lambda _: None,
    stop: threading.Event | None = None,
) -> DuplicateReport:
    """Return the groups of files in `index` whose surfaces match that of the group's first file.

    `related` adds scaled and mirrored copies, and `similar` adds revisions. `within` (an embedding
    distance) and `size_within` exclude members, and raise UserError if negative. `keep` is as in
    `apply_keepers`, and applies to the groups of copies before revisions join them. Setting `stop`
    returns a partial report.
    """
    require_non_negative("within", within)
    require_non_negative("size_within", size_within)
    stop = stop or threading.Event()
    with open_comparison_cache(index.folder) as cache:
        detector = _DuplicateDetector(index, cache, related, within, size_within, progress, stop)
        entries = index.list_entries()
        cache.remove_stale_rows(set(map(compute_content_key, entries)))
        entries = [entry for entry in entries if not entry.is_missing]
        candidates = detector.load_candidates(entries)
        groups = detector.find_groups(sorted(candidates, key=compute_retention_key))
        cache.flush()
        groups.sort(key=_get_group_sort_key)
        groups = list(filter(None, apply_keepers(index, groups, keep, detector.errors)))
        if similar:
            groups = sorted(detector.join_revisions(groups, entries), key=_get_group_sort_key)
    errors_by_name = {error.name: error for error in detector.errors}
    return DuplicateReport(
        groups=groups,
        unchecked=[errors_by_name[name] for name in sorted(errors_by_name)],
        stopped=stop.is_set(),
    )


def _get_group_sort_key(group: list[DuplicateMember]) -> tuple[int, Path]:
    return -len(group), group[0].path


@dataclass
class _DuplicateDetector:
    """The state of one call of `find_duplicates`."""

    index: IndexView
    cache: ComparisonCache
    related: bool
    max_distance: float | None
    size_within: float | None
    on_progress: ProgressCallback
    stop_event: threading.Event
    errors: list[BadFileError] = field(default_factory=list)

    def load_candidates(self, entries: Sequence[Entry]) -> list[Candidate]:
        """Verify and measure the `entries` that have a neighbor by their moment invariants.

        If any entry has no stored invariants, all of them are measured.
        """
        if all(entry.moment_invariants for entry in entries):
            candidate_index = CandidateIndex.from_shapes(entries, any_size=self.related)
            rows = candidate_index.find_rows_with_candidates()
            entries = [entries[row] for row in rows]
        return self._measure_file_geometry(self._verify_files(entries))

    def find_groups(self, candidates: list[Candidate]) -> list[list[DuplicateMember]]:
        """Compare and group `candidates`, which must be sorted by retention priority."""
        all_metadata = [candidate.metadata for candidate in candidates]
        candidate_index = CandidateIndex.from_shapes(all_metadata, any_size=self.related)
        relative_errors = np.array(
            [(data.tessellation_error, data.quantization_error) for data in all_metadata]
        )

        find_candidates = partial(candidate_index.find_candidates, relative_errors=relative_errors)
        signature_filter = SignatureFilter(candidates, relative_errors)
        signature_filter.compute_signatures(
            find_candidates, self.cache, lambda: not self.stop_event.is_set()
        )

        def find_neighbors(row: int) -> np.ndarray:
            rows = signature_filter.filter_neighbors(row, find_candidates(row))
            neighbors = [candidates[neighbor_row] for neighbor_row in rows]
            return rows[self._compute_filter_mask(candidates[row], neighbors)]

        def report_progress(done_count: int) -> None:
            self.on_progress(ProgressEvent(Stage.COMPARING, done_count, len(candidates)))

        builder = GroupBuilder(
            candidates, find_neighbors, self.cache, self.related, self.stop_event, self.errors
        )
        groups = []
        # Files can change during a long run, so they are checked again after the last comparison.
        for group in list(builder.build_groups(report_progress)):
            unchanged = [member for member in group if self._check_file_unchanged(member[0].file)]
            if len(unchanged) > 1 and unchanged[0] is group[0]:
                groups.append(unchanged)
        if not groups:
            return []
        inodes = find_referenced_inodes(self.index, self.cache, self.errors)
        referenced_ids = {file.entry.id for file, _ in candidates if file.inode_key[:2] in inodes}
        return [create_members(self.index, group, referenced_ids) for group in groups]

    def join_revisions(
        self, groups: list[list[DuplicateMember]], entries: Sequence[Entry]
    ) -> list[list[DuplicateMember]]:
        """Merge the `groups` and ungrouped `entries` that are revisions of one part.

        Each merged group starts with the most recently modified file and that file's copies. The
        remaining members get the relation `SIMILAR`.
        """
        index, groups_by_id = self.index, {group[0].id: group for group in groups}
        copy_ids = {member.id for group in groups for member in group[1:]}
        entries_by_id = {entry.id: entry for entry in entries}
        meter = OverlapMeter(index.library, self.cache, self.errors)

        def report_progress(done_count: int, total_count: int) -> bool:
            self.on_progress(ProgressEvent(Stage.COMPARING, done_count, total_count))
            return not self.stop_event.is_set()

        leaders = [entry for entry in entries if entry.id not in copy_ids]
        for revisions in find_revision_sets(leaders, meter, report_progress):
            files = sorted(self._verify_files(revisions), key=lambda file: -file.modified_ns)
            if len(files) < 2:
                continue
            newest, *others = files
            mask = self._compute_revision_mask(newest.entry, [file.entry for file in others])
            others = list(compress(others, mask))
            pairs = [(newest.entry, file.entry) for file in others]
            matches = meter.measure_pairs(pairs, tolerances.MIN_CHAINED_REVISION_OVERLAP)
            members: list[DuplicateMember] = []
            for file, match in zip(others, matches, strict=True):
                if match:
                    group = groups_by_id.pop(file.entry.id, None) or [create_single_member(file)]
                    member_entries = [entries_by_id[member.id] for member in group]
                    distances = index.compute_distances(newest.entry, member_entries).tolist()
                    members += map(convert_to_revision, group, repeat(match), distances)
            if members:
                own_members = groups_by_id.get(newest.entry.id) or [create_single_member(newest)]
                groups_by_id[newest.entry.id] = own_members + members
        return list(groups_by_id.values())

    def _iterate_until_stopped[T](self, values: Iterable[T]) -> Iterator[T]:
        return takewhile(lambda _: not self.stop_event.is_set(), values)

    def _verify_files(self, entries: Sequence[Entry]) -> list[VerifiedFile]:
        library, files = self.index.library, []
        for done_count, entry in enumerate(self._iterate_until_stopped(entries), 1):
            try:
                files.append(VerifiedFile.from_entry(library, entry))
            except BadFileError as error:
                self.errors.append(error)
            self.on_progress(ProgressEvent(Stage.CHECKING, done_count, len(entries)))
        return files

    def _measure_file_geometry(self, files: list[VerifiedFile]) -> list[Candidate]:
        files_by_key = {file.content_key: file for file in files}
        metadata_by_key = {key: self.cache.get_metadata(key) for key in files_by_key}
        uncached_files = [file for key, file in files_by_key.items() if not metadata_by_key[key]]
        results = map_in_threads(
            capture_file_errors(VerifiedFile.measure_geometry),
            self._iterate_until_stopped(uncached_files),
        )
        for done_count, (file, result) in enumerate(zip(uncached_files, results, strict=False), 1):
            if isinstance(result, BadFileError):
                self.errors.append(result)
            else:
                metadata_by_key[file.content_key] = result
                self.cache.add_metadata(file.content_key, result)
            self.on_progress(ProgressEvent(Stage.MEASURING, done_count, len(uncached_files)))
        return [
            Candidate(file, metadata)
            for file in files
            if (metadata := metadata_by_key[file.content_key])
        ]

    def _compute_filter_mask(self, reference: Candidate, neighbors: list[Candidate]) -> np.ndarray:
        """Return a mask of the `neighbors` that pass the size and embedding distance filters."""
        radii = [
            neighbor.file.entry.radius
            * find_unit_conversion_factor(reference.size_reference, neighbor.size_reference)
            for neighbor in neighbors
        ]
        neighbor_entries = [neighbor.file.entry for neighbor in neighbors]
        return self._apply_filters(reference.file.entry, neighbor_entries, radii)

    def _compute_revision_mask(self, reference: Entry, others: list[Entry]) -> np.ndarray:
        sizes = [SizeReference(entry.radius, entry.unit, None) for entry in (reference, *others)]
        radii = [size.length * find_unit_conversion_factor(sizes[0], size) for size in sizes[1:]]
        return self._apply_filters(reference, others, radii)

    def _apply_filters(self, entry: Entry, others: list[Entry], radii: list[float]) -> np.ndarray:
        mask = compute_size_mask(np.array(radii), entry.radius, self.size_within)
        if self.max_distance is not None:
            mask &= self.index.compute_distances(entry, others) <= self.max_distance
        return mask

    def _check_file_unchanged(self, file: VerifiedFile) -> bool:
        """Return whether `file` is unchanged, and record an error if it is not."""
        if error := capture_file_errors(VerifiedFile.require_unchanged)(file):
            self.errors.append(error)
        return not error
