"""Construction of the matches of a search result."""

from pathlib import Path

import numpy as np

from gluon_car.library.types import Entry, Match, MatchReason
from gluon_car.shapes.file_access import get_disk_path


def create_match(
    library: Path,
    entry: Entry,
    distance: float,
    matched: list[MatchReason],
    object_name: str | None = None,
) -> Match:
    """Return the `Match` of `entry` in `library`, at `distance` from the query.

    `matched` lists the match reasons, and `object_name` is the matching object of a multi-object
    file. `Match.missing` is set if the file is absent.
    """
    path = library / entry.name
    is_missing = entry.is_missing or not (path.exists() or get_disk_path(path) != path)
    return Match(
        path,
        float(distance),
        entry.size,
        entry.id,
        entry.extents,
        entry.extents_unit,
        matched,
        object_name,
        is_missing,
    )


def count_leading_true_values(mask: np.ndarray) -> int:
    """Return the number of true values before the first false one in `mask` (N,)."""
    return int(np.logical_and.accumulate(mask).sum())
