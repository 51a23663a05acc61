"""The SQLite file of an index: creation, version check and settings."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any, override

from gluon_car.base.atomic_write import replace_atomically
from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Command, Option
from gluon_car.base.paths import get_canonical_path, is_ignored_name
from gluon_car.base.sqlite import SqliteDatabase
from gluon_car.library.storage import migrations, schema

DATABASE_FILE_NAME = "index.sqlite"


def is_index(directory: Path) -> bool:
    return (directory / DATABASE_FILE_NAME).is_file()


def create_database(directory: Path, option_name: str = "out") -> None:
    """Create an index with no shapes and no encoders in `directory`, unless one exists.

    The caller must hold the directory's lock. If `directory` contains other files, raises a
    UserError whose remediation names `option_name`.
    """
    if is_index(directory):
        return
    require(
        all(is_ignored_name(path.name) for path in directory.iterdir()),
        f"{directory} contains other files: expected an empty directory or an existing index",
        t"pass a new or empty directory as {Option(option_name)}",
    )
    with replace_atomically(directory / DATABASE_FILE_NAME) as temporary_path:
        try:
            with closing(SqliteDatabase(temporary_path)) as database:
                database.connection.executescript(";".join(schema.build_schema_statements()))
        except sqlite3.Error as error:
            raise OSError(str(error)) from error


class IndexDatabase(SqliteDatabase):
    """A connection to the index in `directory`. Call its methods inside `open_transaction`.

    Every change is one transaction, so neither a concurrent search nor a killed update exposes a
    partial one. A write transaction migrates an older index.
    """

    def __init__(self, directory: Path) -> None:
        require(
            is_index(directory),
            f"{directory} is not an index: it has no {DATABASE_FILE_NAME}",
            t"create one with {Command('index', 'LIBRARY', '--out', directory)}",
        )
        super().__init__(directory / DATABASE_FILE_NAME)
        self.directory = directory
        self.revision = 0  # changes when another connection commits
        self.connection.execute("PRAGMA temp_store = MEMORY")
        try:
            with self.open_transaction():
                pass  # validates the file and its version
        except UserError:
            self.close()
            raise

    def get_setting(self, name: str) -> Any:
        """Return the value of the setting `name`, or None if it is not set."""
        return self.fetch_value("SELECT value FROM settings WHERE name = ?", name)

    def get_settings(self) -> dict[str, Any]:
        return dict(self.connection.execute("SELECT name, value FROM settings"))

    def set_setting(self, name: str, value: Any) -> None:
        if value != self.get_setting(name):  # any write invalidates every reader's snapshot
            self.connection.execute("REPLACE INTO settings VALUES (?, ?)", [name, value])

    def get_library(self) -> Path:
        """Return the library directory, even if it was moved together with the index."""
        absolute_path = Path(os.fsdecode(self.get_setting("library") or b""))
        relative_path = os.fsdecode(self.get_setting("library_relative") or b"")
        moved_path = (self.directory.resolve() / relative_path).resolve()
        return moved_path if moved_path.is_dir() and not absolute_path.is_dir() else absolute_path

    def set_library(self, library: Path) -> None:
        """Store the path of `library`, both absolute and relative to the index."""
        library, directory = get_canonical_path(library), get_canonical_path(self.directory)
        is_same_drive = library.anchor == directory.anchor
        relative_path = os.path.relpath(library, directory) if is_same_drive else library
        self.set_setting("library", os.fsencode(library))
        self.set_setting("library_relative", os.fsencode(relative_path))

    @override
    def _prepare_transaction(self, write: bool) -> None:
        version = self.require_schema_version(schema.SCHEMA_VERSION, self.directory)
        if version <= 0:
            raise self._create_corruption_error(f"expected a format version above 0, got {version}")
        self.revision = self.fetch_value("PRAGMA data_version")
        migrations.adapt_schema(
            self.connection, schema_version=version, revision=self.revision, write=write
        )

    @override
    def _convert_error(self, error: sqlite3.DatabaseError) -> Exception:
        if isinstance(error, sqlite3.OperationalError):
            return UserError(f"cannot use the index {self.directory}: {error}")
        return self._create_corruption_error(str(error))

    def _create_corruption_error(self, detail: str) -> UserError:
        return UserError(
            f"the index {self.directory} is corrupt ({detail})", "delete it and index again"
        )
