"""Grouping of an asset's file formats and verified copies into a stack, displayed as one item."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import numpy as np

from gluon_car.library.types import Entry

if TYPE_CHECKING:
    from gluon_car.library.duplicates import DuplicateMember

# The maximum difference in scale-invariant moments between two files with the same stem. The first
# requires equal tessellations; the second, for files in the same directory, allows remeshing.
_EXPORT_TOLERANCE, _SAME_DIRECTORY_TOLERANCE = 2e-4, 0.03


def compute_stack_ids(
    entries: Sequence[Entry], groups: Sequence[Sequence[DuplicateMember]]
) -> dict[int, int]:
    """Map the ID of each of `entries` in a stack of two or more to its representative's ID.

    Files are stacked if their hashes are equal, or if their stems and moments match. A copy in
    `groups` is stacked with its retained file unless it has unique attributes, such as colors.
    """
    from scipy.cluster.hierarchy import DisjointSet

    by_hash, by_stem, by_path = defaultdict(list), defaultdict(list), defaultdict(list)
    for entry in entries:
        by_hash[entry.sha256].append(entry.id)
        if entry.moment_invariants:
            path = entry.name.casefold().removesuffix(".gz").rpartition(".")[0]
            by_path[path].append(entry)
            by_stem[path.rpartition("/")[2]].append(entry)
    clusters = [
        *by_hash.values(),
        *_cluster_by_moments(by_stem, _EXPORT_TOLERANCE),
        *_cluster_by_moments(by_path, _SAME_DIRECTORY_TOLERANCE),
        *([m.id for m in group if not m.holds] for group in groups),
    ]
    stacks = DisjointSet()
    for cluster in clusters:
        for entry_id in cluster if len(cluster) > 1 else ():
            stacks.add(entry_id)
            stacks.merge(cluster[0], entry_id)
    names = {entry.id: entry.name for entry in entries if entry.id in stacks}
    stack_ids: dict[int, int] = {}
    for stack in stacks.subsets():
        representative = min(stack, key=lambda i: (len(PurePosixPath(names[i]).stem), names[i]))
        stack_ids |= dict.fromkeys(stack, representative)
    return stack_ids


def _cluster_by_moments(buckets: dict[str, list[Entry]], tolerance: float) -> Iterator[list[int]]:
    """Yield the entry IDs of each cluster in `buckets`, by leader clustering within `tolerance`."""
    from scipy.spatial import KDTree

    from gluon_car.library.duplicates.candidates import compute_search_coordinates

    for entries in (bucket for bucket in buckets.values() if len(bucket) > 1):
        invariants = np.array([entry.moment_invariants for entry in entries])
        tree = KDTree(compute_search_coordinates(invariants)[:, 1:])
        assigned_rows: set[int] = set()
        for row, point in enumerate(tree.data):
            if row not in assigned_rows:
                rows = set(tree.query_ball_point(point, tolerance, np.inf)) - assigned_rows
                assigned_rows |= rows
                yield [entries[member_row].id for member_row in rows]
