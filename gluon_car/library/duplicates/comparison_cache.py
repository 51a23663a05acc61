"""A persistent cache of geometry metadata, comparison results and references between files.

Every value can be recomputed. A row with an invalid checksum is a cache miss, and a cache file that
is corrupt or has another version is recreated.
"""

import base64
import json
import sqlite3
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np

from gluon_car.base.errors import UserError
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.base.paths import is_writable
from gluon_car.base.sqlite import SqliteDatabase
from gluon_car.geometry.comparison.distance_signature import DistanceSignature
from gluon_car.geometry.comparison.results import COMPARISON_VERSION, Relation
from gluon_car.geometry.moments import MOMENT_INVARIANTS_VERSION
from gluon_car.geometry.tolerances import compute_tolerances_fingerprint
from gluon_car.library.duplicates.files import MIN_AXIS_ALIGNED_FRACTION, GeometryMetadata

CACHE_FILE_NAME = "duplicates.sqlite"
_FORMAT_VERSION = 3
_FLUSH_INTERVAL_SECONDS = 2  # bounds the work that a killed run loses
# `first` is a content key. `second` is another file's content key in the pair tables.
_TABLES = "facts", "verdicts", "overlaps", "refs", "signatures"
_METADATA, _MATCHES, _OVERLAPS, _REFERENCES, _SIGNATURES = _TABLES
_TABLE_COLUMNS = "first TEXT, second TEXT, value TEXT, checksum INT, PRIMARY KEY (first, second)"
_IS_COPY = f"(value LIKE '%{Relation.IDENTICAL}%' OR value LIKE '%{Relation.REMESHED}%')"
# Recreating the file does not fix these errors.
_ENVIRONMENT_ERROR_CODES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
}


class MatchResult(NamedTuple):
    """The fields of a `Comparison` that grouping needs."""

    relation: Relation
    scale: float = 1.0
    deviation: float = 0.0
    exact: bool = True
    overlap: float = 1.0


def compute_cache_version() -> int:
    """Return a positive hash of every algorithm version and tolerance that cached values use."""
    fingerprint = compute_fingerprint(
        [
            _FORMAT_VERSION,
            MOMENT_INVARIANTS_VERSION,
            COMPARISON_VERSION,
            compute_tolerances_fingerprint(),
            MIN_AXIS_ALIGNED_FRACTION,
            GeometryMetadata._fields,
        ]
    )
    return int(fingerprint[:7], 16) + 1  # `user_version` has 32 bits, and is 0 in a new file


class _CacheDatabase(SqliteDatabase):
    def __init__(self, path: Path | None) -> None:
        super().__init__(path)
        self.connection.text_factory = bytes  # corrupt text must reach the checksum test
        self._is_prepared = False

    @override
    def _prepare_transaction(self, write: bool) -> None:
        if not self._is_prepared and self.get_schema_version() != compute_cache_version():
            for table in _TABLES:
                self.connection.execute(f"DROP TABLE IF EXISTS {table}")
                self.connection.execute(f"CREATE TABLE {table} ({_TABLE_COLUMNS}) WITHOUT ROWID")
            self.connection.execute(f"PRAGMA user_version = {compute_cache_version()}")
        self._is_prepared = True

    @override
    def _convert_error(self, error: sqlite3.DatabaseError) -> Exception:
        return error  # `ComparisonCache` recovers from it


class ComparisonCache:
    """The cache in the SQLite file at `path`, or in memory if `path` is None.

    Writes are buffered until `flush`, which also runs periodically.
    """

    def __init__(self, path: Path | None) -> None:
        self._database = _CacheDatabase(path)
        self._pending_rows: list[tuple[str, list[object]]] = []
        self._last_flush_time = time.monotonic()
        self._run_transaction(lambda _: None, write=True)  # creates the tables

    def close(self) -> None:
        self._database.close()

    def get_metadata(self, content_key: str) -> GeometryMetadata | None:
        values = self._get_values(_METADATA, content_key).get("")
        return values and GeometryMetadata(*values)

    def add_metadata(self, content_key: str, metadata: GeometryMetadata) -> None:
        self._add_row(_METADATA, content_key, "", metadata)

    def get_match_results(self, reference_key: str, related: bool) -> dict[str, MatchResult]:
        """Return the results of comparisons with `reference_key`, by the other file's key.

        A mismatch from a run without `related` is omitted if `related` is true, because that run
        did not test for scaled or mirrored copies.
        """
        rows = self._get_values(_MATCHES, reference_key)
        return {
            key: MatchResult(Relation(relation), *values)
            for key, (was_related, relation, *values) in rows.items()
            if was_related >= related or relation != Relation.DIFFERENT
        }

    def get_copy_groups(self) -> dict[str, list[set[str]]]:
        """Return each content key's groups, each of which is a reference and its copies."""
        query = f"SELECT DISTINCT first FROM {_MATCHES} WHERE {_IS_COPY}"
        rows = self._run_transaction(lambda connection: connection.execute(query).fetchall())
        groups_by_key = defaultdict(list)
        for reference_key in (_decode_column(key) for (key,) in rows):
            results = self.get_match_results(reference_key, related=False)
            group = {reference_key, *(key for key in results if results[key].relation.is_copy)}
            for key in group:
                groups_by_key[key].append(group)
        return groups_by_key

    def add_match_result(
        self, reference_key: str, other_key: str, related: bool, result: MatchResult
    ) -> None:
        self._add_row(_MATCHES, reference_key, other_key, [related, *result])

    def get_overlap_results(self, reference_key: str) -> dict[str, MatchResult]:
        """Return the overlap results for `reference_key`, by the other file's content key."""
        return {
            key: MatchResult(Relation(relation), *values)
            for key, (relation, *values) in self._get_values(_OVERLAPS, reference_key).items()
        }

    def add_overlap_result(self, reference_key: str, other_key: str, result: MatchResult) -> None:
        self._add_row(_OVERLAPS, reference_key, other_key, result)

    def get_references(self, content_key: str, location_key: str) -> list[str] | None:
        """Return the cached referenced paths for `content_key` and `location_key`, or None."""
        return self._get_values(_REFERENCES, content_key, location_key).get(location_key)

    def add_references(self, content_key: str, location_key: str, paths: list[str]) -> None:
        self._add_row(_REFERENCES, content_key, location_key, paths)

    def get_signature(self, content_key: str, probe_set_id: str) -> DistanceSignature | None:
        values = self._get_values(_SIGNATURES, content_key).get("")
        if not values or values[0] != probe_set_id:
            return None
        return DistanceSignature(np.frombuffer(base64.b64decode(values[1]), "<f4"), *values[2:])

    def add_signature(self, content_key: str, probe_set_id: str, value: DistanceSignature) -> None:
        distances = base64.b64encode(value.distances.astype("<f4").tobytes()).decode()
        self._add_row(_SIGNATURES, content_key, "", [probe_set_id, distances, *value[1:]])

    def remove_stale_rows(self, indexed_keys: Collection[str]) -> None:
        """Delete the rows of every content key that is not in `indexed_keys`.

        Verified copies stay, because a deleted file's label passes to them.
        """

        def delete_rows(connection: sqlite3.Connection) -> None:
            query = f"SELECT first FROM {_METADATA} UNION SELECT first FROM {_REFERENCES}"
            query += f" UNION SELECT first FROM {_OVERLAPS}"
            cached_keys = {_decode_column(key) for (key,) in connection.execute(query)}
            if stale_keys := list(cached_keys.difference(indexed_keys)):
                for table in _TABLES:
                    connection.execute(
                        f"WITH stale AS (SELECT value FROM json_each(?)) "
                        f"DELETE FROM {table} WHERE (first IN stale OR second IN stale)"
                        + (f" AND NOT {_IS_COPY}" if table == _MATCHES else ""),
                        [json.dumps(stale_keys)],
                    )

        self._run_transaction(delete_rows, write=True)

    def flush(self) -> None:
        """Write the buffered rows in one short transaction, which minimizes lock contention."""

        def write_rows(connection: sqlite3.Connection) -> None:
            for table, row in self._pending_rows:
                connection.execute(f"REPLACE INTO {table} VALUES (?, ?, ?, ?)", row)

        if self._pending_rows:
            self._run_transaction(write_rows, write=True)
        self._pending_rows, self._last_flush_time = [], time.monotonic()

    def _get_values(self, table: str, first: str, second: str | None = None) -> dict[str, Any]:
        """Return the checksum-verified values in `table` for `first`, by their `second` column."""
        query, keys = f"SELECT second, value, checksum FROM {table} WHERE first = ?", [first]
        if second is not None:
            query, keys = f"{query} AND second = ?", [first, second]
        rows = self._run_transaction(lambda connection: connection.execute(query, keys).fetchall())
        return {
            _decode_column(key): json.loads(value)
            for key, value, checksum in rows
            if checksum == _compute_checksum(first, _decode_column(key), _decode_column(value))
        }

    def _add_row(self, table: str, first: str, second: str, value: object) -> None:
        row = [first, second, json.dumps(value)]
        self._pending_rows.append((table, [*row, _compute_checksum(*row)]))
        if time.monotonic() - self._last_flush_time > _FLUSH_INTERVAL_SECONDS:
            self.flush()

    def _run_transaction[R](
        self, function: Callable[[sqlite3.Connection], R], *, write: bool = False
    ) -> R:
        """Return `function(connection)`. If the cache file is corrupt, recreate it and retry."""
        try:
            with self._database.open_transaction(write=write):
                return function(self._database.connection)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # a message can quote bytes
            path = self._database.path
            if not path or getattr(error, "sqlite_errorcode", 0) & 0xFF in _ENVIRONMENT_ERROR_CODES:
                raise
        self._database.close()
        path.unlink(missing_ok=True)
        self._database = _CacheDatabase(path)
        with self._database.open_transaction(write=True):
            return function(self._database.connection)


@contextmanager
def open_comparison_cache(index_directory: Path) -> Iterator[ComparisonCache]:
    """Yield the comparison cache in `index_directory`, and flush it on exit.

    If `index_directory` is read-only, the cache is in memory. Raises UserError if SQLite fails.
    """
    path = index_directory / CACHE_FILE_NAME
    try:
        with closing(ComparisonCache(path if is_writable(index_directory) else None)) as cache:
            try:
                yield cache
            finally:
                cache.flush()
    except sqlite3.Error as error:
        raise UserError(
            f"cannot use the comparison cache {path}: {error}", "it is safe to delete this file"
        ) from error


def _decode_column(column: object) -> str:
    """Decode `column` as UTF-8 with replacement. Return "" if it is not bytes (a corrupt row)."""
    return column.decode(errors="replace") if isinstance(column, bytes) else ""


def _compute_checksum(*columns: str) -> int:
    return zlib.crc32("\0".join(columns).encode())
