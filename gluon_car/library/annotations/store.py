"""The SQLite store of a library's annotations, with an undo log."""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gluon_car.base.errors import UserError, require
from gluon_car.base.sqlite import SqliteDatabase
from gluon_car.library.annotations.migration import read_version_1

FORMAT_VERSION = 2
# `facts` holds the records and `steps` the undo log. docs/labels.md specifies both.
_TABLE_DEFINITIONS = (
    "facts (kind TEXT, key TEXT, value TEXT, time INTEGER, PRIMARY KEY (kind, key))",
    "steps (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, shape TEXT, before TEXT)",
)
_MAX_UNDO_ENTRIES = 200

type RecordKind = Literal["about", "category", "file", "keeper", "label", "source"]
type RecordKey = tuple[RecordKind, str]
type RecordChanges = Mapping[RecordKey, Any]  # a value of None deletes the record


@dataclass(frozen=True)
class UndoEntry:
    """The name and the affected shape of one change in the undo log."""

    name: str  # a description for display
    shape: str | None = None  # the shape's key, if the change affected exactly one


class UndoStep(NamedTuple):
    entry: UndoEntry
    old_values: RecordChanges


class AnnotationStore(SqliteDatabase):
    """JSON records by kind and key, with an undo log. Threads and processes can share the file.

    A change is durable when its call returns. Wrap a read-modify-write sequence in
    `open_transaction(write=True)`. With `in_memory`, the store is a private copy of the file at
    `path`, if there is one, and nothing is written to disk.
    """

    def __init__(self, path: Path, *, in_memory: bool = False) -> None:
        if not in_memory:
            path.parent.mkdir(parents=True, exist_ok=True)
        modification_time = path.stat().st_mtime_ns if path.exists() else None
        super().__init__(None if in_memory else path, timeout_seconds=30)
        self.path: Path = path
        self.lock = self._lock  # held during a transaction
        self._cached_records: dict[str, dict[str, Any]] | None = None
        self._data_version = self._revision = 0
        try:
            if in_memory and modification_time is not None:
                self._copy_from_file()
            with self.open_transaction(write=True):
                if (version := self.require_schema_version(FORMAT_VERSION)) < FORMAT_VERSION:
                    self._upgrade_schema(version, modification_time or 0)
        except UserError:
            self.close()
            raise

    def get_revision(self) -> int:
        """Return a counter that increases whenever any process changes the records."""
        with self.open_transaction():
            self._load_records()
            return self._revision

    def get_records(self, kind: RecordKind) -> Mapping[str, Any]:
        """Return a snapshot of the records of `kind`, by key."""
        with self.open_transaction():
            return self._load_records().get(kind, {})

    def get_change_times(self, kind: RecordKind) -> dict[str, int]:
        """Return when each record of `kind` was last set or deleted, in Unix nanoseconds."""
        with self.open_transaction():
            query = "SELECT key, time FROM facts WHERE kind = ?"
            return dict(self.connection.execute(query, [kind]))

    def apply_changes(
        self,
        changes: RecordChanges,
        undo_entry: UndoEntry | None = None,
        *,
        times: Mapping[RecordKey, int] | None = None,
    ) -> int | None:
        """Apply `changes` atomically. `times` sets their change times, which default to now.

        The changes can be undone only if `undo_entry` is given. Returns the ID of that undo step,
        or None if there is no `undo_entry` or nothing changed.
        """
        if not changes:
            return None
        with self.open_transaction(write=True):
            records, times = self._load_records(), times or {}
            old_values = {
                (kind, key): old_value
                for (kind, key), value in changes.items()
                if (old_value := records.get(kind, {}).get(key)) != value or (kind, key) in times
            }
            if not old_values:
                return None
            # Copy on write, so that the snapshots from `get_records` do not change.
            records |= {kind: dict(records.get(kind, {})) for kind in {kind for kind, _ in changes}}
            rows, now = [], time.time_ns()
            for kind, key in old_values:
                if (value := changes[kind, key]) is None:
                    records[kind].pop(key, None)
                else:
                    records[kind][key] = value
                rows.append((kind, key, json.dumps(value), times.get((kind, key), now)))
            # A deleted record keeps its row, so that a merge can tell which store is newer.
            self.connection.executemany("REPLACE INTO facts VALUES (?, ?, ?, ?)", rows)
            self._revision += 1
            return self._append_undo_step(UndoStep(undo_entry, old_values)) if undo_entry else None

    def get_last_undo_entry(self) -> UndoEntry | None:
        with self.open_transaction():
            query = "SELECT name, shape FROM steps ORDER BY id DESC LIMIT 1"
            rows = self.connection.execute(query).fetchall()
            return UndoEntry(*rows[0]) if rows else None

    def list_undo_steps(self, first_id: int = 0) -> dict[int, UndoStep]:
        """Return the steps of the undo log from `first_id` on, by ID, oldest first."""
        with self.open_transaction():
            query = "SELECT * FROM steps WHERE id >= ? ORDER BY id"
            return {
                step_id: UndoStep(
                    UndoEntry(name, shape_key),
                    {(kind, key): value for kind, key, value in json.loads(old_values)},
                )
                for step_id, name, shape_key, old_values in self.connection.execute(
                    query, [first_id]
                )
            }

    def replace_undo_log(self, steps: Sequence[UndoStep]) -> None:
        with self.open_transaction(write=True):
            self.connection.execute("DELETE FROM steps")
            for step in steps:
                self._append_undo_step(step)

    def undo_change(self, step_id: int | None = None) -> UndoEntry:
        """Revert the undo step `step_id`, by default the newest, and return its entry.

        Raises UserError if there is no such step, or if a later one changed the same records.
        """
        with self.open_transaction(write=True):
            if step_id is None:
                step_id = self.fetch_value("SELECT max(id) FROM steps")
                require(step_id, "there is nothing to undo: the annotation undo log is empty")
            later_steps = self.list_undo_steps(step_id)
            require(
                step_id in later_steps,
                f"step {step_id} is not in the undo log: it is already undone, or is older than "
                f"the last {_MAX_UNDO_ENTRIES} steps",
            )
            entry, old_values = later_steps.pop(step_id)
            for later_step in later_steps.values():
                require(
                    old_values.keys().isdisjoint(later_step.old_values),
                    f"cannot undo “{entry.name}”: the later change “{later_step.entry.name}” "
                    "modified the same records",
                    f"undo “{later_step.entry.name}” first",
                )
            self.connection.execute("DELETE FROM steps WHERE id = ?", [step_id])
            self.apply_changes(old_values)
            return entry

    def _append_undo_step(self, step: UndoStep) -> int:
        encoded = json.dumps(
            [[*record_key, value] for record_key, value in step.old_values.items()]
        )
        query = "INSERT INTO steps VALUES (NULL, ?, ?, ?) RETURNING id"
        step_id = self.fetch_value(query, step.entry.name, step.entry.shape, encoded)
        self.connection.execute(
            "DELETE FROM steps WHERE id <= (SELECT id FROM steps ORDER BY id DESC LIMIT ?, 1)",
            [_MAX_UNDO_ENTRIES],
        )
        return step_id

    def _copy_from_file(self) -> None:
        try:
            with closing(sqlite3.connect(self.path, timeout=30)) as source:
                source.backup(self.connection)
        except sqlite3.DatabaseError as error:
            raise self._convert_error(error) from error

    def _upgrade_schema(self, version: int, modification_time: int) -> None:
        """Create the tables if `version` is 0, or convert those of a version 1 store.

        `modification_time`, in Unix nanoseconds, becomes the change time of the converted records.
        """
        records, steps = read_version_1(self.connection) if version else ({}, [])
        for definition in _TABLE_DEFINITIONS:
            self.connection.execute(f"DROP TABLE IF EXISTS {definition.split()[0]}")
            self.connection.execute(f"CREATE TABLE {definition}")
        self.connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self.apply_changes(records, times=dict.fromkeys(records, modification_time))
        self.replace_undo_log([UndoStep(UndoEntry(*entry), values) for entry, values in steps])

    def _load_records(self) -> dict[str, dict[str, Any]]:
        """Return the cached records, reloading them if another connection has committed."""
        data_version = self.fetch_value("PRAGMA data_version")
        if self._cached_records is None or data_version != self._data_version:
            query = "SELECT kind, key, value FROM facts WHERE value != 'null'"
            rows = self.connection.execute(query).fetchall()
            # Parsing all rows as one JSON document is several times faster than one call per row.
            values = json.loads(f"[{','.join(row[2] for row in rows)}]")
            records: dict[str, dict[str, Any]] = defaultdict(dict)
            for (kind, key, _), value in zip(rows, values, strict=True):
                records[kind][key] = value
            self._cached_records, self._data_version = dict(records), data_version
            self._revision += 1
        return self._cached_records

    @contextmanager
    def open_transaction(self, *, write: bool = False) -> Iterator[None]:
        with self._lock:
            revision = self._revision
            try:
                with super().open_transaction(write=write):
                    yield
            except BaseException:
                if self._revision != revision:
                    self._cached_records = None  # it may hold changes that were rolled back
                raise

    def _convert_error(self, error: sqlite3.DatabaseError) -> Exception:
        self._cached_records = None
        return UserError(
            f"cannot use the annotation store {self.path}: {error}",
            "check the disk, or restore the file from a backup",
        )
