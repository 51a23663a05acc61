"""Queries by a mesh or by an indexed entry, against whole files and the objects inside them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gluon_car.encoders.base import EncoderInput
from gluon_car.library.indexing.shape_features import extract_features
from gluon_car.library.search.matches import create_match
from gluon_car.library.search.ranking import Codes
from gluon_car.library.search.reader import IndexReader
from gluon_car.library.search.snapshot import Snapshot
from gluon_car.library.thresholds import MAX_CLOSE_DISTANCE
from gluon_car.library.types import Entry, Match, SearchOptions, SearchResult, convert_extents


def search_by_entry(
    reader: IndexReader, entry: Entry, options: SearchOptions, *, include_self: bool
) -> SearchResult:
    """Return the nearest shapes to the stored embeddings of `entry`, subject to `options`."""
    with reader.open_snapshot() as snapshot:
        query_row = snapshot.find_rows([entry.id])
        rows = snapshot.filter_rows(options.among)
        rows = rows[include_self | (rows != query_row)]
        matches, close_count = _search_codes(
            snapshot, snapshot.read_codes(query_row), rows, options, entry.radius, entry.unit
        )
        return SearchResult(
            str(snapshot.library / entry.name),
            matches,
            close_count,
            snapshot.precision,
            entry.size,
            snapshot.repository.get_thumbnail(entry.id),
            entry.extents,
            entry.extents_unit,
        )


def search_by_shape(
    reader: IndexReader,
    path: Path,
    encoder_input: EncoderInput,
    options: SearchOptions,
    expected_count: int,
) -> SearchResult:
    """Encode `encoder_input`, which was read from `path`, and return the nearest indexed shapes.

    `options` gives the match count and the filters. `expected_count` is as in `run_query`.
    """
    encoders = reader.open_encoders()
    features = extract_features(path, encoder_input, encoders, expected_count)
    result = SearchResult(
        str(path),
        [],
        0,
        next((encoder.precision for encoder in encoders.values()), ""),
        features.size,
        features.thumbnail,
        convert_extents(features.file_extents, features.unit),
        "mm" if features.unit else None,
    )
    if not encoders:
        return result
    with reader.open_snapshot() as snapshot:
        codes = snapshot.compress_embeddings(features.embeddings)
        rows = snapshot.filter_rows(options.among)
        matches, close_count = _search_codes(
            snapshot, codes, rows, options, features.radius, features.unit
        )
    return replace(result, matches=matches, close_count=close_count)


def _search_codes(
    snapshot: Snapshot,
    query: Codes,
    rows: np.ndarray,
    options: SearchOptions,
    radius: float,
    unit: float | None,
) -> tuple[list[Match], int]:
    """Return the `options.top` matches of `query` among `rows`, and the number of close matches.

    `radius` and `unit` are the query shape's, for the size filter. A multi-object file is ranked by
    its nearest object, if that object is a close match and nearer than the whole file.
    """
    if not len(rows):
        return [], 0
    size_filter = options.size_within, radius, unit
    sized_rows = rows[np.isin(rows, snapshot.filter_rows(None, *size_filter), assume_unique=True)]
    ranked = snapshot.rank_rows(query, sized_rows, options.top)
    distances = dict(zip(ranked.rows.tolist(), ranked.distances.tolist(), strict=True))
    initial_distances = dict(zip(distances, ranked.initial_distances.tolist(), strict=True))
    # Re-ranking shortens only the files' distances, so a part's is mapped by the same quantiles.
    quantiles = [np.r_[0, np.sort(d), 2] for d in (ranked.initial_distances, ranked.distances)]
    object_names = {}
    for part in snapshot.find_nearest_parts(query, rows, options.top, *size_filter):
        if part.distance < min(initial_distances.get(part.row, 2), MAX_CLOSE_DISTANCE):
            distance = float(np.interp(part.distance, *quantiles))
            distances[part.row] = min(distance, distances.get(part.row, 2))
            initial_distances[part.row], object_names[part.row] = part.distance, part.name
    top_rows = sorted(distances, key=distances.__getitem__)[: options.top]
    entries = snapshot.repository.list_entries(snapshot.entry_ids[top_rows].tolist())
    matches = [
        create_match(
            snapshot.library,
            entry,
            distances[row],
            ["appearance", "part"] if row in object_names else ["appearance"],
            object_names.get(row),
        )
        for row, entry in zip(top_rows, entries, strict=True)
    ]
    close_count = sum(distance < MAX_CLOSE_DISTANCE for distance in initial_distances.values())
    return matches, min(close_count, len(matches))
