"""SQLite connection setup, transactions and the format version check."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gluon_car.base.errors import UserError


class SqliteDatabase:
    """A thread-safe connection to the SQLite file `path`, which other processes may also open.

    A `path` of None opens an in-memory database. `timeout_seconds` limits the wait for another
    process's lock. Subclasses can override `_prepare_transaction` and `_convert_error`.
    """

    def __init__(self, path: Path | None, *, timeout_seconds: float = 120) -> None:
        self.path = path
        self._lock = threading.RLock()
        self.connection = sqlite3.connect(
            path or ":memory:",
            timeout=timeout_seconds,
            isolation_level=None,
            check_same_thread=False,
        )

    def close(self) -> None:
        with self._lock:
            self.connection.close()

    @contextmanager
    def open_transaction(self, *, write: bool = False) -> Iterator[None]:
        """Run the block in a transaction, which is rolled back if the block raises.

        Threads are serialized, and a nested transaction joins the outer one. `write` takes the
        write lock at the start. SQLite's errors are raised as `_convert_error` returns them.
        """
        with self._lock:
            if self.connection.in_transaction:
                yield
                return
            try:
                self.connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                with self.connection:
                    self._prepare_transaction(write)
                    yield
            except sqlite3.DatabaseError as error:
                raise self._convert_error(error) from error

    def fetch_value(self, query: str, *parameters: Any) -> Any:
        """Return the first column of the first row of `query`, or None if it has no rows."""
        row = self.connection.execute(query, parameters).fetchone()
        return row and row[0]

    def get_schema_version(self) -> int:
        """Return the stored format version, which is 0 for a new file."""
        return self.fetch_value("PRAGMA main.user_version")

    def require_schema_version(self, max_version: int, name: object = None) -> int:
        """Return the stored format version, or raise UserError if it exceeds `max_version`.

        The error identifies the database by `name`, by default its path.
        """
        version = self.get_schema_version()
        if version > max_version:
            raise UserError(
                f"{name or self.path} has format version {version}, from a newer gluon-car; "
                f"expected at most {max_version}",
                "upgrade gluon-car to open it",
            )
        return version

    def _prepare_transaction(self, write: bool) -> None:
        """Hook called at the start of each outermost transaction, with its `write` argument."""

    def _convert_error(self, error: sqlite3.DatabaseError) -> Exception:
        """Return the exception to raise for `error`. The transaction is already rolled back."""
        return UserError(f"cannot use {self.path}: {error}")
