"""Pruning of candidate pairs in dense clusters, where all pairs would otherwise be registered."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gluon_car.base.concurrency import capture_file_errors, map_in_threads
from gluon_car.base.errors import BadFileError
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.geometry import tolerances
from gluon_car.geometry.comparison.distance_signature import (
    DistanceSignature,
    compute_distance_signature,
    select_probes,
)
from gluon_car.geometry.moments import compute_moment_tolerance
from gluon_car.library.duplicates.comparison_cache import ComparisonCache
from gluon_car.library.duplicates.files import Candidate, VerifiedFile
from gluon_car.shapes.memory_budget import reserve_memory

_MIN_NEIGHBOR_COUNT = 8  # distinct contents; with fewer, signatures cost more than they save
_PROBE_FILE_COUNT = 8
_COLUMN_BLOCK_SIZE = 64


class SignatureFilter:
    """Prunes the pairs in dense clusters of `candidates` by comparing their distance signatures.

    `relative_errors` is as in `CandidateIndex.find_candidates`.
    """

    def __init__(self, candidates: Sequence[Candidate], relative_errors: np.ndarray) -> None:
        self._files, self._relative_errors = [file for file, _ in candidates], relative_errors
        self._cluster_ids = np.full(len(candidates), -1)  # -1 for a row with no signature
        self._positions = np.zeros(len(candidates), int)  # within its cluster's arrays
        self._clusters: list[list[np.ndarray]] = []  # the stacked fields of the signatures

    def compute_signatures(
        self,
        find_neighbors: Callable[[int], np.ndarray],
        comparison_cache: ComparisonCache,
        is_running: Callable[[], bool],
    ) -> None:
        for rows in self._find_dense_clusters(find_neighbors):
            files = {self._files[row].content_key: self._files[row] for row in rows}
            signatures = dict(_load_signatures(files, comparison_cache, is_running))
            if rows := [row for row in rows if self._files[row].content_key in signatures]:
                self._cluster_ids[rows] = len(self._clusters)
                self._positions[rows] = np.arange(len(rows))
                ordered = (signatures[self._files[row].content_key] for row in rows)
                self._clusters.append(list(map(np.array, zip(*ordered, strict=True))))

    def filter_neighbors(self, row: int, neighbor_rows: np.ndarray) -> np.ndarray:
        """Return the sorted `neighbor_rows`, without those whose signature rules out a match."""
        if (cluster_id := self._cluster_ids[row]) < 0:
            return neighbor_rows
        distances, surface_errors, pose_gains = self._clusters[cluster_id]
        is_in_cluster = self._cluster_ids[neighbor_rows] == cluster_id
        rows, own = neighbor_rows[is_in_cluster], self._positions[row]
        errors, others = self._relative_errors, self._positions[rows]
        limits = np.maximum(surface_errors[own], surface_errors[others])
        gains = np.maximum(pose_gains[own], pose_gains[others])
        limits += gains * compute_moment_tolerance(errors[row], errors[rows])
        # Most pairs differ within the first block.
        for start in range(0, distances.shape[1], _COLUMN_BLOCK_SIZE):
            block = distances[:, start : start + _COLUMN_BLOCK_SIZE]
            is_close = np.abs(block[self._positions[rows]] - block[own]).max(axis=1) <= limits
            rows, limits = rows[is_close], limits[is_close]
        return np.union1d(neighbor_rows[~is_in_cluster], rows)

    def _find_dense_clusters(
        self, find_neighbors: Callable[[int], np.ndarray]
    ) -> Iterator[list[int]]:
        """Yield the rows of each dense cluster, as in DBSCAN.

        A core row has at least `_MIN_NEIGHBOR_COUNT` distinct contents in `find_neighbors(row)`.
        """
        content_ids = np.unique([file.content_key for file in self._files], return_inverse=True)[1]
        is_visited = np.array([file.is_large for file in self._files], bool)
        for seed in range(len(self._files)):
            if is_visited[seed]:
                continue
            rows = [seed]
            for row in rows:
                neighbors = find_neighbors(row)
                if len(np.unique(content_ids[neighbors])) >= _MIN_NEIGHBOR_COUNT:
                    is_visited[row] = True
                    rows += neighbors[~is_visited[neighbors]].tolist()
                    is_visited[neighbors] = True
            if len(rows) > _MIN_NEIGHBOR_COUNT:
                yield rows


def _load_signatures(
    files: dict[str, VerifiedFile],
    comparison_cache: ComparisonCache,
    is_running: Callable[[], bool],
) -> Iterator[tuple[str, DistanceSignature]]:
    """Yield the content key and the distance signature of each readable file in `files`.

    A signature that is not in `comparison_cache` is computed and added to it, for as long as
    `is_running()` is true.
    """
    probe_keys = sorted(files)[:_PROBE_FILE_COUNT]  # hashes, so adding a file seldom changes them
    probe_set_id, uncached_keys = compute_fingerprint(probe_keys), []
    for key in files:
        if signature := comparison_cache.get_signature(key, probe_set_id):
            yield key, signature
        else:
            uncached_keys.append(key)
    if not (uncached_keys and is_running()):
        return
    try:
        count = tolerances.SIGNATURE_PROBE_COUNT // _PROBE_FILE_COUNT
        probes = np.concatenate(
            [select_probes(files[key].load_surface(), count) for key in probe_keys]
        )
    except BadFileError:
        return

    @capture_file_errors
    def compute_signature(key: str) -> DistanceSignature:
        with reserve_memory(files[key].estimate_working_bytes()):
            return compute_distance_signature(files[key].load_surface(), probes)

    results = map_in_threads(compute_signature, (key for key in uncached_keys if is_running()))
    for key, result in zip(uncached_keys, results, strict=False):
        if not isinstance(result, BadFileError):
            comparison_cache.add_signature(key, probe_set_id, result)
            yield key, result
