"""Revisions of a part: shapes that differ, but most of whose surfaces coincide.

Only a shape's nearest neighbors by moment invariants are registered, so the cost is linear in N.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gluon_car.base.concurrency import capture_file_errors, limit_blas_threads, map_in_threads
from gluon_car.base.errors import BadFileError
from gluon_car.geometry import tolerances
from gluon_car.geometry.comparison.compare import find_large_overlap
from gluon_car.geometry.comparison.results import Relation
from gluon_car.geometry.surface import PreparedSurface, compute_pair_tolerance
from gluon_car.library.duplicates.candidates import CandidateIndex
from gluon_car.library.duplicates.comparison_cache import (
    ComparisonCache,
    MatchResult,
    open_comparison_cache,
)
from gluon_car.library.duplicates.files import IndexView, VerifiedFile
from gluon_car.library.types import Entry
from gluon_car.shapes.memory_budget import reserve_memory

_SEARCH_RADIUS = 0.12  # the largest Chebyshev distance between revisions' search coordinates
_NEIGHBOR_COUNT = 4  # for each shape of a library; farther revisions join through nearer ones
_SINGLE_NEIGHBOR_COUNT = 8  # for the revisions of one shape
_MAX_FACE_COUNT = 200_000  # larger meshes are decimated
_CACHED_SURFACE_COUNT = 6


class Revision(NamedTuple):
    entry: Entry
    overlap: float
    deviation: float  # in the file units of the shape whose revision it is


class OverlapMeter:
    """Measures the surface overlap of pairs of files in `library`, and stores it in `cache`.

    A BadFileError is appended to `errors` for each pair with a changed or unreadable file.
    """

    def __init__(self, library: Path, cache: ComparisonCache, errors: list[BadFileError]) -> None:
        self._library, self._cache, self._errors = library, cache, errors
        self._load_surface = lru_cache(_CACHED_SURFACE_COUNT)(self._read_surface)
        self._files: dict[str, VerifiedFile] = {}  # by content key

    def measure_pairs(
        self, pairs: Sequence[tuple[Entry, Entry]], min_overlap: float
    ) -> Iterator[MatchResult | None]:
        """Yield the `MatchResult` of each of `pairs`, in order.

        None is yielded for a pair that has a file error, or an overlap below `min_overlap`.
        """
        for keys, result in map_in_threads(self._run_job, map(self._create_job, pairs)):
            if isinstance(result, BadFileError):
                self._errors.append(result)
                yield None
                continue
            if keys:
                self._cache.add_overlap_result(*keys, result)
            yield result if result.overlap >= min_overlap else None
        self._cache.flush()

    def _create_job(
        self, pair: tuple[Entry, Entry]
    ) -> tuple[str, str] | MatchResult | BadFileError:
        """Return the content keys of `pair` if its overlap must be measured.

        Otherwise return the cached `MatchResult`, or the BadFileError of a missing or changed file.
        """
        try:
            first, second = (VerifiedFile.from_entry(self._library, entry) for entry in pair)
        except BadFileError as error:
            return error
        self._files |= {first.content_key: first, second.content_key: second}
        cached_result = self._cache.get_overlap_results(first.content_key).get(second.content_key)
        return cached_result or (first.content_key, second.content_key)

    def _run_job(
        self, job: tuple[str, str] | MatchResult | BadFileError
    ) -> tuple[tuple[str, str] | None, MatchResult | BadFileError]:
        if isinstance(job, MatchResult | BadFileError):
            return None, job
        with reserve_memory(sum(self._files[key].estimate_working_bytes() for key in job)):
            return job, capture_file_errors(self._register_pair)(job)

    def _register_pair(self, keys: tuple[str, str]) -> MatchResult:
        first, second = map(self._load_surface, keys)
        if not (
            match := find_large_overlap(first, second, tolerances.MIN_CHAINED_REVISION_OVERLAP)
        ):
            return MatchResult(Relation.DIFFERENT, overlap=0.0)
        is_exact = match.deviation <= compute_pair_tolerance(first, second) * first.diameter
        return MatchResult(Relation.SIMILAR, 1.0, match.deviation, bool(is_exact), match.overlap)

    def _read_surface(self, content_key: str) -> PreparedSurface:
        return self._files[content_key].load_surface(_MAX_FACE_COUNT)


def find_revision_sets(
    entries: Sequence[Entry], meter: OverlapMeter, on_progress: Callable[[int, int], bool]
) -> list[list[Entry]]:
    """Return the connected components, of two or more `entries`, of the surface overlap graph.

    `on_progress` receives the finished and the total pair count, and returns False to stop.
    """
    from scipy.cluster.hierarchy import DisjointSet

    entries = [entry for entry in entries if entry.moment_invariants]
    candidate_index = CandidateIndex.from_shapes(entries, any_size=False)
    neighbor_lists = [
        [
            (min(row, neighbor), max(row, neighbor))
            for neighbor in candidate_index.find_nearest(row, _NEIGHBOR_COUNT, _SEARCH_RADIUS)
        ]
        for row in range(len(entries))
    ]
    total_count = len({pair for pairs in neighbor_lists for pair in pairs})
    components, seen_pairs = DisjointSet(range(len(entries))), set[tuple[int, int]]()
    # The nearest neighbors come first, so that many farther ones are connected by then.
    for rank_pairs in zip_longest(*neighbor_lists):
        new_pairs = set(filter(None, rank_pairs)) - seen_pairs
        seen_pairs |= new_pairs
        pairs = sorted(pair for pair in new_pairs if not components.connected(*pair))
        results = meter.measure_pairs(
            [(entries[first], entries[second]) for first, second in pairs],
            tolerances.MIN_REVISION_OVERLAP,
        )
        first_count = len(seen_pairs) - len(pairs) + 1
        for done_count, (result, pair) in enumerate(zip(results, pairs, strict=True), first_count):
            if result:
                components.merge(*pair)
            if not on_progress(done_count, total_count):
                return []
    return [
        [entries[row] for row in sorted(rows)] for rows in components.subsets() if len(rows) > 1
    ]


@limit_blas_threads()
def find_revisions(index: IndexView, entry: Entry, others: Sequence[Entry]) -> list[Revision]:
    """Return the revisions of `entry` among `others`, without exact copies or unreadable files."""
    contents = {other.sha256: other for other in reversed(others) if other.moment_invariants}
    entries = [entry, *(other for other in contents.values() if other.sha256 != entry.sha256)]
    if not entry.moment_invariants:
        return []
    invariants = np.array([other.moment_invariants for other in entries])
    # Only shapes with similar higher moments enter the k-d tree, which is built for one query.
    is_near = np.abs(np.log1p(invariants[:, 4:]) - np.log1p(invariants[0, 4:])) <= _SEARCH_RADIUS
    entries = [entries[row] for row in np.flatnonzero(is_near.all(axis=1))]
    candidate_index = CandidateIndex.from_shapes(entries, any_size=False)
    rows = candidate_index.find_nearest(0, _SINGLE_NEIGHBOR_COUNT, _SEARCH_RADIUS)
    if not rows:
        return []
    with open_comparison_cache(index.folder) as cache:
        meter = OverlapMeter(index.library, cache, [])
        results = list(
            meter.measure_pairs(
                [(entry, entries[row]) for row in rows], tolerances.MIN_REVISION_OVERLAP
            )
        )
    return [
        Revision(entries[row], result.overlap, result.deviation)
        for row, result in zip(rows, results, strict=True)
        if result and not result.exact
    ]
