"""Reading and migration of version 1 and version 2 indexes.

An older index is read through temporary views that have the current table names, so a search
does not modify the file. The first write transaction migrates it.
"""

import json
import sqlite3
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from gluon_car.library.constants import IMAGENET, MODEL, PAIRS
from gluon_car.library.storage import schema
from gluon_car.library.storage.compression import PcaProjection

if TYPE_CHECKING:
    from gluon_car.store.model_file import StoredModel

# Defaults for values that version 1 did not store. They also apply after the migration, until an
# update extracts each shape's features again.
VERSION_1_PRECISION = "int8"
VERSION_1_UPRIGHT_ROTATION = np.eye(3, dtype="<f4").tobytes()
VERSION_1_SURFACE_POINTS = b""
# Version 1 rendered point clouds as spheres. While this setting exists, queries do the same.
SPHERE_RENDERING_SETTING = "clouds_as_balls"

_VERSION_1_TABLES = ("files", "outlines", "codes", "raw")
_UNCHANGED_SETTINGS = ("library", "library_relative", "pose", "model_sha256")


def _select_nulls(column_definitions: Iterable[str]) -> str:
    return ", ".join(f"NULL AS {definition.split()[0]}" for definition in column_definitions)


_NEW_ENTRY_COLUMNS = _select_nulls(schema.VERSION_3_ENTRY_COLUMNS)
_EMPTY_VIEWS = {
    name: f"SELECT {_select_nulls(columns.partition(', PRIMARY')[0].split(','))} WHERE 0"
    for name, columns in schema.VERSION_3_TABLES.items()
}
_VERSION_2_VIEWS = _EMPTY_VIEWS | {"entries": f"SELECT *, {_NEW_ENTRY_COLUMNS} FROM main.entries"}
_VERSION_1_VIEWS = _EMPTY_VIEWS | {
    "entries": f"""SELECT id, path AS name, sha256, stamp, size, radius, NULL AS unit,
        NULL AS faces, NULL AS profile, NULL AS profile_version, NULL AS reading,
        {_NEW_ENTRY_COLUMNS}
        FROM main.files JOIN main.outlines USING (id)""",
    "previews": "SELECT id, thumbnail, NULL AS upright, NULL AS points FROM main.files",
    "skipped": "SELECT NULL AS name, NULL AS cause, NULL AS entry_id WHERE 0",
}
# Each encoder's column in the tables `raw` and `codes`.
_EMBEDDING_COLUMNS = {IMAGENET: "views", PAIRS: "pairs", MODEL: "views"}
# Each encoder's pooled embedding, as a slice of `outlines.outline`.
_POOLED_EXPRESSIONS = {
    IMAGENET: "substr(outline, 1, 128)",
    PAIRS: "substr(outline, 129)",
    MODEL: "outline",
}


def adapt_schema(
    connection: sqlite3.Connection, *, schema_version: int, revision: int, write: bool
) -> None:
    """Expose the current schema on `connection`. Call at the start of every transaction.

    An older index gets compatibility views, which are rebuilt when `revision` changes. If
    `write` is true, it is migrated in the same transaction.
    """
    # The views' revision is stored in the temporary schema, so that a rollback reverts both.
    if connection.execute("PRAGMA temp.user_version").fetchone() != (revision,):
        _drop_compatibility_views(connection)
        if schema_version == 1:
            _create_version_1_views(connection)
        elif schema_version == 2:
            _create_views(connection, _VERSION_2_VIEWS)
        connection.execute(f"PRAGMA temp.user_version = {revision}")
    if schema_version == 1 and write:
        migrate_from_version_1(connection)
    elif schema_version == 2 and write:
        migrate_from_version_2(connection)


def migrate_from_version_2(connection: sqlite3.Connection) -> None:
    """Add the version 3 columns and tables to the index on `connection`. Call in a transaction."""
    _drop_compatibility_views(connection)
    statements = [
        *(f"ALTER TABLE entries ADD COLUMN {column}" for column in schema.VERSION_3_ENTRY_COLUMNS),
        "ALTER TABLE skipped ADD COLUMN entry_id INTEGER",
        *(f"CREATE TABLE {name} ({columns})" for name, columns in schema.VERSION_3_TABLES.items()),
        *schema.build_version_3_statements(),
    ]
    query = "SELECT value FROM settings WHERE name = 'encoders'"
    for (encoders_json,) in connection.execute(query).fetchall():
        for encoder_name in json.loads(encoders_json):
            statements += schema.build_block_triggers(f"{encoder_name}_summaries")
    for statement in statements:
        connection.execute(statement)


def migrate_from_version_1(connection: sqlite3.Connection) -> None:
    """Convert the version 1 index on `connection` to the current schema. Call in a transaction.

    The compatibility views are copied into new tables, and the old tables are dropped.
    """
    query = "SELECT value FROM temp.settings WHERE name = 'encoders'"
    (encoders_json,) = connection.execute(query).fetchone()
    connection.execute("DROP TABLE main.settings")
    statements = schema.build_schema_statements()
    for encoder_name in json.loads(encoders_json):
        statements += schema.build_encoder_statements(encoder_name)
    for statement in statements:
        connection.execute(statement)
    for _, name in _list_temporary_objects(connection):
        connection.execute(f"INSERT INTO main.{name} SELECT * FROM temp.{name}")
    _drop_compatibility_views(connection)
    for table in _VERSION_1_TABLES:
        connection.execute(f"DROP TABLE main.{table}")
    connection.execute("DELETE FROM settings WHERE name = ?", [SPHERE_RENDERING_SETTING])


def matches_version_1_model(index_model: StoredModel, model: StoredModel) -> bool:
    """Return whether `index_model` has the architecture, view settings and weights of `model`.

    The model file of a version 1 index has no identity hash, so its graph's weights are compared.
    """
    return (
        index_model.info.architecture == model.info.architecture
        and index_model.info.views == model.info.views
        and _read_graph_weights(index_model) == _read_graph_weights(model)
    )


def _read_graph_weights(model: StoredModel) -> dict[str, bytes]:
    import onnx

    return {
        tensor.name: onnx.numpy_helper.to_array(tensor).tobytes()
        for tensor in onnx.load_from_string(model.to_onnx()).graph.initializer
        if "." in tensor.name
    }


def _create_version_1_views(connection: sqlite3.Connection) -> None:
    old_settings = dict(connection.execute("SELECT name, value FROM main.settings"))
    if json.loads(old_settings["card"])["classes"]:  # only a user's model has classes
        vector_counts = {MODEL: 1}
    else:
        vector_counts = {IMAGENET: old_settings.get("view_count", 40), PAIRS: 1}
    views = dict(_VERSION_1_VIEWS)
    for encoder_name in vector_counts:
        column, pooled = _EMBEDDING_COLUMNS[encoder_name], _POOLED_EXPRESSIONS[encoder_name]
        views[f"{encoder_name}_raw"] = f"SELECT id, {column} AS data FROM main.raw"
        views[f"{encoder_name}_codes"] = f"SELECT id, {column} AS data FROM main.codes"
        views[f"{encoder_name}_summaries"] = f"SELECT id, {pooled} AS data FROM main.outlines"
    _create_views(connection, views)
    connection.execute(f"CREATE TEMP TABLE settings ({schema.TABLES['settings']})")
    settings = _convert_settings(old_settings, vector_counts)
    connection.executemany("INSERT INTO temp.settings VALUES (?, ?)", settings.items())


def _create_views(connection: sqlite3.Connection, views: dict[str, str]) -> None:
    for view_name, query in views.items():
        connection.execute(f"CREATE TEMP VIEW {view_name} AS {query}")


def _drop_compatibility_views(connection: sqlite3.Connection) -> None:
    for object_type, name in _list_temporary_objects(connection):
        connection.execute(f"DROP {object_type} IF EXISTS temp.{name}")


def _list_temporary_objects(connection: sqlite3.Connection) -> list[tuple[str, str]]:
    query = "SELECT type, name FROM temp.sqlite_master WHERE type != 'index'"
    return connection.execute(query).fetchall()


def _convert_settings(
    old_settings: dict[str, Any], vector_counts: dict[str, int]
) -> dict[str, Any]:
    settings = {name: old_settings[name] for name in _UNCHANGED_SETTINGS if name in old_settings}
    settings |= {"encoders": json.dumps(vector_counts), SPHERE_RENDERING_SETTING: True}
    if "basis" not in old_settings:
        return settings
    # Version 1 stored the projections of all encoders in one setting.
    for encoder_name in vector_counts:
        arrays = PcaProjection.from_bytes(old_settings["basis"]).arrays
        if encoder_name != MODEL:
            column = _EMBEDDING_COLUMNS[encoder_name]
            arrays = {"mean": arrays[f"{column}_mean"], "projection": arrays[column]}
        settings[f"{encoder_name}_basis"] = PcaProjection(arrays).to_bytes()
        settings[f"{encoder_name}_basis_shapes"] = old_settings["basis_shapes"]
    return settings
