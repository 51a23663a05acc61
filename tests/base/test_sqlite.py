"""Transactions, error conversion and the version check of SqliteDatabase."""

from contextlib import closing

import pytest

from gluon_car import UserError
from gluon_car.base.sqlite import SqliteDatabase


@pytest.fixture
def database(tmp_path):
    with closing(SqliteDatabase(tmp_path / "test.sqlite", timeout_seconds=0)) as database:
        database.connection.execute("CREATE TABLE records (value)")
        yield database


def test_nested_transaction_is_rolled_back_with_outer_transaction(database):
    with pytest.raises(KeyError), database.open_transaction(write=True):
        with database.open_transaction(write=True):
            database.connection.execute("INSERT INTO records VALUES (1)")
        raise KeyError
    assert database.fetch_value("SELECT value FROM records") is None


def test_write_transaction_blocks_other_writers_until_commit(database):
    with closing(SqliteDatabase(database.path, timeout_seconds=0)) as other_database:
        with database.open_transaction(write=True):
            with (
                pytest.raises(UserError, match=r"test\.sqlite: database is locked"),
                other_database.open_transaction(write=True),
            ):
                pass
            database.connection.execute("INSERT INTO records VALUES (1)")
        assert other_database.fetch_value("SELECT value FROM records") == 1


def test_newer_schema_version_raises_user_error(database):
    database.connection.execute("PRAGMA user_version = 3")
    assert database.require_schema_version(3) == 3
    with pytest.raises(UserError, match=r"format version 3, from a newer .* at most 2"):
        database.require_schema_version(2)
